"""The tests that `--changed` runs. Where it cannot tell what a change touches, it runs more."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from cudasan_batch.orchestrator.git import Git
from cudasan_batch.queries.read.past_tests import Cause
from cudasan_batch.queries.store.records import KernelRow
from cudasan_batch.workers.frameworks.capabilities import FindsTestsInSource
from cudasan_batch.workers.frameworks.registry import framework
from cudasan_batch.workers.model.names import matches
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.test import Group
from cudasan_batch.workers.model.wording import listed

from .candidates import Candidates, Reason, Why
from .cuda_source import read_source

_UNRELATED = ("*.md", "*.rst", "doc/*", "docs/*", "LICENSE*", "*.gitignore", "*CODEOWNERS")
_COMPILED = (".cu", ".cc", ".cpp", ".cxx", ".c")
_INCLUDED = (".cuh", ".h", ".hh", ".hpp", ".hxx", ".inl", ".inc")
_SOURCES = (*_COMPILED, *_INCLUDED, ".py")

#: A note names at most this many files.
_FILES_NAMED = 3

#: Why a test runs if it launched a kernel that may have changed. `{}` is the kernel.
_KERNEL_DETAILS = {
    Cause.SOURCE: (Reason.KERNEL_CHANGED, "the source of {}"),
    Cause.MACHINE_CODE: (Reason.KERNEL_CHANGED, "the machine code of {}"),
    Cause.UNKNOWN_CODE: (Reason.CANNOT_TELL, "device code changed, and that of {} is not known"),
    Cause.ANY: (Reason.CANNOT_TELL, "device code changed, and it launches {}"),
}

#: The name of a suite, and the name of one of its tests.
_TestName = tuple[str, str]


@dataclass(frozen=True)
class FileChange:
    #: The path starts at the root of the repository.
    path: str
    #: The kernels whose bodies have changed.
    kernels: frozenset[str] = frozenset()
    #: Whether any other function that only the device can run has changed.
    device_code: bool = False
    #: All the tests that the file defines, if any of them or any of its host code has changed.
    tests: frozenset[str] = frozenset()
    #: Whether anything has changed outside the bodies of device functions and tests.
    rest: bool = True


class WorkingTree:
    def __init__(self, root: str) -> None:
        self.root = root
        self.git = Git(root)

    def changed_paths(self, commit: str) -> list[str] | None:
        """List what differs from a commit, untracked sources included, or None if git fails."""
        options = ("--name-only", "-z", "--no-renames", "--ignore-submodules=untracked")
        tracked = self.git.output("diff", *options, commit, "--")
        if tracked is None:
            return None
        untracked = self.git.ask("ls-files", "-z", "--others", "--exclude-standard", "--directory")
        paths = {path for path in tracked.split("\0") if path}
        paths |= {path for path in (untracked or "").split("\0") if path.endswith(_SOURCES)}
        return sorted(paths)

    def is_used_elsewhere(self, path: str) -> bool:
        """Tell whether another source file may import or include this one."""
        file = PurePosixPath(path)
        if file.suffix in _INCLUDED:
            return True
        if file.suffix == ".py":
            users = self._files_that_mention(file.stem, [".py"])
        else:
            users = self._files_that_mention(file.name, _SOURCES)
        return any(user != path for user in users)

    def _files_that_mention(self, word: str, suffixes: Sequence[str]) -> list[str]:
        globs = [f"*{suffix}" for suffix in suffixes]
        found = self.git.ask("grep", "-lzwF", "-e", word, "--", *globs) or ""
        return [path for path in found.split("\0") if path]

    def change_in(self, path: str, commit: str) -> FileChange:
        if not path.endswith(_COMPILED + _INCLUDED):
            return FileChange(path)
        try:
            new = read_source(os.fsdecode(Path(self.root, path).read_bytes()))
        except OSError:
            return FileChange(path)
        old = read_source(self.git.ask("cat-file", "blob", f"{commit}:{path}") or "")
        kernels = [name for name, body in new.kernels.items() if old.kernels.get(name) != body]
        rest_changed = old.rest != new.rest
        tests_affected = rest_changed or old.tests != new.tests
        return FileChange(
            path,
            kernels=frozenset(kernels),
            device_code=old.device_code != new.device_code,
            tests=frozenset(new.tests if tests_affected else ()),
            rest=rest_changed,
        )


def _is_unrelated(path: str, globs: Sequence[str]) -> bool:
    return any(matches(path, glob) for glob in (*_UNRELATED, *globs))


def _tests_by_path(
    groups: Sequence[Group], root: str, paths: Sequence[str]
) -> dict[str, list[_TestName]]:
    """Return the tests in each of these files, for the frameworks that tell a test's file."""
    by_file: dict[str, list[_TestName]] = defaultdict(list)
    for group in groups:
        for test in group.tests:
            if test.file:
                by_file[test.file].append((group.suite, test.name))
    # Links are followed in a second pass, so once for each file and not once for each test.
    by_real_path: dict[str, list[_TestName]] = defaultdict(list)
    for file, tests in by_file.items():
        by_real_path[os.path.realpath(file)] += tests
    return {path: by_real_path[os.path.realpath(f"{root}/{path}")] for path in paths}


def _tests_by_source_name(groups: Sequence[Group], wanted: set[str]) -> dict[str, list[_TestName]]:
    """Return the listed tests for each of these names, which C++ files define."""
    found: dict[str, list[_TestName]] = {name: [] for name in wanted}
    if not wanted:
        return found
    for group in groups:
        adapter = framework(group.program.kind)
        if not isinstance(adapter, FindsTestsInSource):
            continue
        for test in group.tests:
            for name in wanted.intersection(adapter.names_in_source(test)):
                found[name].append((group.suite, test.name))
    return found


@dataclass(frozen=True)
class _Reach:
    """The tests that a set of changes can touch, apart from those that launch changed kernels."""

    #: The changed file that defines each test.
    tests: dict[_TestName, str]
    #: For each suite that must run whole, the file that has changed outside its tests.
    suites: dict[str, str]
    #: The changed files that may touch any test.
    unbounded: list[str]


def _reach_of(
    changes: Sequence[FileChange],
    groups: Sequence[Group],
    by_path: Mapping[str, Sequence[_TestName]],
    checkout: WorkingTree,
) -> _Reach:
    source_names = {name for change in changes for name in change.tests}
    by_source_name = _tests_by_source_name(groups, source_names)
    reach = _Reach(tests={}, suites={}, unbounded=[])
    for change in changes:
        path = change.path
        tests = list(by_path[path])
        for name in change.tests:
            tests += by_source_name[name]
        reach.tests.update(dict.fromkeys(tests, path))

        if not tests:
            if change.rest or change.tests:
                reach.unbounded.append(path)
        elif change.rest:
            if checkout.is_used_elsewhere(path):
                reach.unbounded.append(path)
            elif not by_path[path]:
                # Other files of the same program may call what a file of C++ tests defines.
                reach.suites.update({suite: path for suite, _ in tests})
    return reach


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
    def __init__(self, tests: Candidates, groups: Sequence[Group]) -> None:
        """`groups` holds every listed test, including those of other shards."""
        self._tests = tests
        self._groups = groups
        #: Why each test runs, by the test's number.
        self.chosen: dict[int, Why] = {}
        #: Why more tests run than a change is known to touch.
        self.notes: list[Note] = []

    def everything(self, cause: str) -> None:
        self.notes.append(Note(NoteKind.EVERY_TEST_RUNS, detail=cause))
        self._choose(range(len(self._tests)), Why(Reason.CANNOT_TELL, cause))

    def since(
        self,
        commit: str,
        checkout: WorkingTree,
        today: Sequence[KernelRow],
        unrelated: Sequence[str],
    ) -> None:
        """Choose the tests that the changes since a commit can touch.

        `today` holds the kernels of this build, and `unrelated` globs for files that touch no test.
        """
        paths = checkout.changed_paths(commit)
        if paths is None:
            self.everything(f"git cannot compare the checkout with {commit[:10]}")
            return
        by_path = _tests_by_path(self._groups, checkout.root, paths)
        related = [path for path in paths if by_path[path] or not _is_unrelated(path, unrelated)]
        changes = [checkout.change_in(path, commit) for path in related]
        reach = _reach_of(changes, self._groups, by_path, checkout)

        self._choose_in_changed_files(reach.tests)
        self._choose_launching(changes, today)
        self._choose_unrecorded()
        if reach.unbounded:
            files = listed(reach.unbounded, _FILES_NAMED)
            self.everything(f"nothing tells which tests {files} can touch")
        else:
            self._choose_whole_suites(reach.suites)

    def _choose(self, numbers: Iterable[int], why: Why) -> None:
        """Add these tests. One that is chosen already keeps its reason."""
        for number in numbers:
            self.chosen.setdefault(number, why)

    def _choose_in_changed_files(self, files: Mapping[_TestName, str]) -> None:
        if not files:
            return
        whys = {file: Why(Reason.FILE_CHANGED, file) for file in files.values()}
        for number in range(len(self._tests)):
            name = (self._tests.work[number].suite, self._tests.names[number])
            if name in files:
                self.chosen.setdefault(number, whys[files[name]])

    def _choose_launching(self, changes: Sequence[FileChange], today: Sequence[KernelRow]) -> None:
        """Choose the tests that have launched a kernel which may have changed."""
        changed_kernels = {name for change in changes for name in change.kernels}
        by_cause = self._tests.past.compare(today, changed_kernels)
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

    def _choose_unrecorded(self) -> None:
        recorded = self._tests.last.recorded
        numbers = (number for number, has_record in enumerate(recorded) if not has_record)
        self._choose(numbers, Why(Reason.NO_RECORD))

    def _choose_whole_suites(self, files: Mapping[str, str]) -> None:
        for work, numbers in self._tests.numbers.items():
            if work.suite in files:
                cause = f"{files[work.suite]} has changed outside its tests"
                self.notes.append(Note(NoteKind.WHOLE_SUITE_RUNS, work.suite, detail=cause))
                self._choose(numbers, Why(Reason.CANNOT_TELL, cause))
