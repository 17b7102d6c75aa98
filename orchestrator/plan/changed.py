"""The tests that `--changed` runs. Where it cannot tell what a change touches, it runs more."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from cudasan_batch.queries.read.past_tests import Cause
from cudasan_batch.queries.store.records import KernelRow
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.test import Group
from cudasan_batch.workers.model.wording import listed, short_commit

from .candidates import Candidates, Reason, Why
from .file_changes import FileChange, Reach, TestName, WorkingTree, reach_since

#: The checkout is compared with this many of the records' commits. Older records are not used.
_RECORD_COMMITS = 10

#: A note names at most this many files.
_FILES_NAMED = 3

_OUTDATED = "{} has changed since its launches were recorded"

#: Why a test runs if it launched a kernel that may have changed. `{}` is the kernel.
_KERNEL_DETAILS = {
    Cause.SOURCE: (Reason.KERNEL_CHANGED, "the source of {}"),
    Cause.MACHINE_CODE: (Reason.KERNEL_CHANGED, "the machine code of {}"),
    Cause.UNKNOWN_CODE: (Reason.CANNOT_TELL, "device code changed, and that of {} is not known"),
    Cause.ANY: (Reason.CANNOT_TELL, "device code changed, and it launches {}"),
}


def _unqualified(function: str) -> str:
    return function.rpartition("::")[2]


def _files_with_untraced_device_code(changes: Sequence[FileChange], known: set[str]) -> list[str]:
    """Return the files whose change to device code cannot be put down to known kernels."""
    files = [change.path for change in changes if change.device_code]
    # A macro may have given a kernel another name than its source shows.
    files += [
        change.path for change in changes if change.kernels - known and not change.device_code
    ]
    return files


class ChangedTests:
    def __init__(
        self,
        tests: Candidates,
        groups: Sequence[Group],
        checkout: WorkingTree,
        unrelated: Sequence[str],
    ) -> None:
        """`groups` holds every listed test, including those of other shards."""
        self._checkout = checkout
        self._unrelated = unrelated
        self._tests = tests
        self._groups = groups
        #: Why each test runs, by the test's number.
        self.chosen: dict[int, Why] = {}
        #: Why more tests run than a change is known to touch.
        self.notes: list[Note] = []

    def everything(self, cause: str) -> None:
        self.notes.append(Note(NoteKind.EVERY_TEST_RUNS, detail=cause))
        self._choose(range(len(self._tests)), Why(Reason.CANNOT_TELL, cause))

    def since(self, commit: str, today: Sequence[KernelRow]) -> None:
        """Choose the tests that the changes since a commit can touch.

        `today` holds the kernels of this build.
        """
        reach = self._reach_since(commit)
        if reach is None:
            self.everything(f"git cannot compare the checkout with {short_commit(commit)}")
            return
        changed_kernels = {name for change in reach.changes for name in change.kernels}
        by_cause = self._tests.past.compare(today, changed_kernels)
        has_new_device_code = any(change.device_code for change in reach.changes)

        self._choose_in_changed_files(reach.tests)
        self._choose_launching(reach.changes, today, by_cause)
        self._choose_unrecorded()
        if has_new_device_code:
            self._choose_with_records_of_other_tools(commit)
        if changed_kernels or has_new_device_code or Cause.MACHINE_CODE in by_cause:
            self._choose_with_outdated_records(commit)
        if reach.unbounded:
            files = listed(reach.unbounded, _FILES_NAMED)
            self.everything(f"nothing tells which tests {files} can touch")
        else:
            self._choose_whole_suites(reach.suites)
        self._choose_users_of_fixtures()

    def _reach_since(self, commit: str) -> Reach | None:
        return reach_since(commit, self._checkout, self._groups, self._unrelated)

    def _name_of(self, number: int) -> TestName:
        return self._tests.work[number].suite, self._tests.names[number]

    def _choose(self, numbers: Iterable[int], why: Why) -> None:
        """Add these tests. One that is chosen already keeps its reason."""
        for number in numbers:
            self.chosen.setdefault(number, why)

    def _choose_in_changed_files(self, files: Mapping[TestName, str]) -> None:
        if not files:
            return
        whys = {file: Why(Reason.FILE_CHANGED, file) for file in files.values()}
        for number in range(len(self._tests)):
            name = self._name_of(number)
            if name in files:
                self.chosen.setdefault(number, whys[files[name]])

    def _choose_launching(
        self,
        changes: Sequence[FileChange],
        today: Sequence[KernelRow],
        by_cause: Mapping[Cause, set[str]],
    ) -> None:
        """Choose the tests that have launched a kernel which may have changed."""
        known = {_unqualified(name) for name in by_cause.get(Cause.SOURCE, ())}
        known |= {_unqualified(row.function) for row in today}
        untraced = _files_with_untraced_device_code(changes, known)
        if not untraced:
            weakest_cause = Cause.MACHINE_CODE
        elif Cause.MACHINE_CODE in by_cause:
            weakest_cause = Cause.UNKNOWN_CODE
        else:
            weakest_cause = Cause.ANY
            self.notes.append(Note(NoteKind.EVERY_LAUNCHING_TEST_RUNS, names=untraced))

        # A million tests may launch one kernel, so they share one object.
        whys: dict[tuple[Cause, str], Why] = {}
        for number, cause, kernel in self._tests.past.launching(weakest_cause):
            reason, detail = _KERNEL_DETAILS[cause]
            why = whys.setdefault((cause, kernel), Why(reason, detail.format(kernel)))
            if reason is Reason.KERNEL_CHANGED or number not in self.chosen:
                self.chosen[number] = why

    def _has_record(self, number: int) -> bool:
        last = self._tests.last
        # With arguments for one tool, a test may launch other kernels under it.
        differs_by_tool = bool(self._tests.work[number].group.variants)
        if differs_by_tool and not last.recorded_under_own_tool[number]:
            return False
        return bool(last.recorded[number])

    def _choose_unrecorded(self) -> None:
        numbers = (number for number in range(len(self._tests)) if not self._has_record(number))
        self._choose(numbers, Why(Reason.NO_RECORD))

    def _unchosen_by_commit_of_record(self) -> dict[str | None, list[int]]:
        """The newest commit comes first. A record of no commit's own files is under None."""
        by_position: dict[int, list[int]] = defaultdict(list)
        for number, position in enumerate(self._tests.last.record_position):
            if position is not None and number not in self.chosen:
                by_position[position].append(number)
        by_commit: dict[str | None, list[int]] = defaultdict(list)
        for position in sorted(by_position, reverse=True):
            run = self._tests.past.runs[position]
            by_commit[None if run.git_dirty else run.git_commit] += by_position[position]
        return by_commit

    def _choose_with_records_of_other_tools(self, base: str) -> None:
        """Another tool's record may have the changed machine code, which then shows no change."""
        own_tool = self._tests.last.recorded_under_own_tool
        why = Why(Reason.CANNOT_TELL, "device code changed, and its record is of another tool")
        for commit, numbers in self._unchosen_by_commit_of_record().items():
            if commit != base:
                self._choose((number for number in numbers if not own_tool[number]), why)

    def _choose_with_outdated_records(self, base: str) -> None:
        """Choose the tests that may have begun to launch a kernel since their record was made."""
        by_commit = self._unchosen_by_commit_of_record()
        by_commit.pop(base, None)
        for index, (commit, numbers) in enumerate(by_commit.items()):
            known = commit and index < _RECORD_COMMITS and self._checkout.git.resolve(commit)
            reach = self._reach_since(known) if known else None
            if reach is None:
                cause = "nothing tells what has changed since its launches were recorded"
                self._choose(numbers, Why(Reason.CANNOT_TELL, cause))
                continue
            paths = {*reach.tests.values(), *reach.suites.values(), *reach.unbounded}
            whys = {path: Why(Reason.CANNOT_TELL, _OUTDATED.format(path)) for path in paths}
            for number in numbers:
                path = reach.file_that_touches(self._name_of(number))
                if path:
                    self.chosen[number] = whys[path]

    def _choose_users_of_fixtures(self) -> None:
        """Choose the tests that require a CTest fixture whose setup the change can touch."""
        all_work = self._tests.numbers
        waiting = [
            work
            for work, numbers in all_work.items()
            if work.constraints.sets_up and any(number in self.chosen for number in numbers)
        ]
        followed = set(waiting)
        while waiting:
            setup = waiting.pop()
            for work, numbers in all_work.items():
                if setup not in work.needs:
                    continue
                self._choose(numbers, Why(Reason.CANNOT_TELL, "the setup of its fixture"))
                if work.constraints.sets_up and work not in followed:
                    followed.add(work)
                    waiting.append(work)

    def _choose_whole_suites(self, files: Mapping[str, str]) -> None:
        for work, numbers in self._tests.numbers.items():
            if work.suite in files:
                cause = f"{files[work.suite]} has changed outside its tests"
                self.notes.append(Note(NoteKind.WHOLE_SUITE_RUNS, work.suite, detail=cause))
                self._choose(numbers, Why(Reason.CANNOT_TELL, cause))
