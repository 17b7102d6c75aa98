"""The tests that `--changed` runs. Where it cannot tell what a change touches, it runs more."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PurePosixPath

from cudasan_batch.orchestrator.git import Git
from cudasan_batch.queries.read.past_tests import Cause
from cudasan_batch.queries.store.records import KernelRow
from cudasan_batch.workers.frameworks.registry import framework
from cudasan_batch.workers.model.names import matches
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.test import Group, Test
from cudasan_batch.workers.model.wording import listed

from .candidates import Candidates, Reason, Why
from .cuda_source import read_source

_UNRELATED = ("*.md", "*.rst", "doc/*", "docs/*", "LICENSE*", "*.gitignore", "*CODEOWNERS")

_COMPILED = (".cu", ".cc", ".cpp", ".cxx", ".c")

_INCLUDED = (".cuh", ".h", ".hh", ".hpp", ".hxx", ".inl", ".inc")

_SOURCES = (*_COMPILED, *_INCLUDED, ".py")


@dataclass(frozen=True)
class FileChange:
    #: From the root of the repository.
    path: str
    #: The kernels whose bodies have changed.
    kernels: frozenset[str] = frozenset()
    #: Whether other code has that only the device can run.
    device_code: bool = False
    #: If any of its tests or its host code has changed, the tests that it defines.
    tests: frozenset[str] = frozenset()
    #: Whether anything has changed outside the bodies of device functions and tests.
    rest: bool = True


@dataclass
class WorkingTree:
    root: str
    git: Git = field(init=False)

    def __post_init__(self) -> None:
        self.git = Git(self.root)

    def changed_paths(self, commit: str) -> list[str] | None:
        """With uncommitted changes, and untracked sources. None if git fails."""
        options = "--name-only", "-z", "--no-renames", "--ignore-submodules=untracked"
        if (tracked := self.git.output("diff", *options, commit, "--")) is None:
            return None
        others = self.git.ask("ls-files", "-z", "--others", "--exclude-standard", "--directory")
        untracked = (path for path in (others or "").split("\0") if path.endswith(_SOURCES))
        return sorted(filter(None, {*tracked.split("\0"), *untracked}))

    def is_used_elsewhere(self, path: str) -> bool:
        """Whether another source file may import or include it."""
        file = PurePosixPath(path)
        word, suffixes = (file.stem, [".py"]) if file.suffix == ".py" else (file.name, _SOURCES)
        found = self.git.ask("grep", "-lzwF", "-e", word, "--", *(f"*{s}" for s in suffixes)) or ""
        return file.suffix in _INCLUDED or bool(set(found.split("\0")) - {path, ""})

    def change_in(self, path: str, commit: str) -> FileChange:
        if not path.endswith(_COMPILED + _INCLUDED):
            return FileChange(path)
        try:
            new = read_source(os.fsdecode(Path(self.root, path).read_bytes()))
        except OSError:
            return FileChange(path)
        old = read_source(self.git.ask("cat-file", "blob", f"{commit}:{path}") or "")
        rest = old.rest != new.rest
        return FileChange(
            path,
            frozenset(name for name, body in new.kernels.items() if old.kernels.get(name) != body),
            old.device_code != new.device_code,
            frozenset(new.tests if rest or old.tests != new.tests else ()),
            rest,
        )


def related(paths: Sequence[str], unrelated: Sequence[str]) -> Iterator[str]:
    return (p for p in paths if not any(matches(p, glob) for glob in (*_UNRELATED, *unrelated)))


_FILES_NAMED = 3

_KERNEL_DETAILS = {
    Cause.SOURCE: (Reason.KERNEL_CHANGED, "the source of {}"),
    Cause.MACHINE_CODE: (Reason.KERNEL_CHANGED, "the machine code of {}"),
    Cause.UNKNOWN_CODE: (Reason.CANNOT_TELL, "device code changed, and that of {} is not known"),
    Cause.ANY: (Reason.CANNOT_TELL, "device code changed, and it launches {}"),
}

#: A suite and a test.
_Name = tuple[str, str]


def _names_in_source(group: Group, test: Test) -> Iterator[str]:
    """Catch2 adds the type to the name of a test of a template."""
    if body := framework(group.program.kind).body_of(test):
        yield body
    elif group.program.kind == "catch2":
        yield from (test.own_name, test.own_name.rpartition(" - ")[0])


class ChangedTests:
    def __init__(self, tests: Candidates, groups: Sequence[Group]) -> None:
        """`groups` are all that were listed, also those of other shards."""
        self._tests, self._groups = tests, groups
        #: For each test's number, the first reason that was found.
        self.chosen: dict[int, Why] = {}
        #: Why more tests run than a change is known to touch.
        self.notes: list[Note] = []

    @cached_property
    def _in_files(self) -> dict[str, list[_Name]]:
        """For the frameworks that tell each test's file."""
        files: dict[str, list[_Name]] = defaultdict(list)
        for group in self._groups:
            for test in (test for test in group.tests if test.file):
                files[test.file].append((group.suite, test.name))
        real: dict[str, list[_Name]] = defaultdict(list)
        for file, names in files.items():
            real[os.path.realpath(file)] += names
        return real

    def _defined(self, changes: Sequence[FileChange]) -> dict[str, list[_Name]]:
        """The listed tests that these C++ files define, by their names in the source."""
        wanted = {name for change in changes for name in change.tests}
        found: dict[str, list[_Name]] = defaultdict(list)
        for group in self._groups if wanted else ():
            for test in group.tests:
                for name in wanted.intersection(_names_in_source(group, test)):
                    found[name].append((group.suite, test.name))
        return found

    def _choose(self, numbers: Iterable[int], why: Why) -> None:
        for number in numbers:
            self.chosen.setdefault(number, why)

    def _choose_named(self, whys: dict[_Name, Why]) -> None:
        tests = self._tests
        for number in range(len(tests)) if whys else ():
            if why := whys.get((tests.work[number].suite, tests.names[number])):
                self.chosen.setdefault(number, why)

    def _choose_launching(self, changes: Sequence[FileChange], today: Sequence[KernelRow]) -> None:
        names = {name for change in changes for name in change.kernels}
        found = self._tests.past.compare(today, names)
        files = [change.path for change in changes if change.device_code]
        # A macro may have given a kernel another name than its source shows.
        matched = {name.rpartition("::")[2] for name in found.get(Cause.SOURCE, ())}
        matched |= {row.function.rpartition("::")[2] for row in today}
        files += [c.path for c in changes if c.kernels - matched and not c.device_code]
        up_to = Cause.MACHINE_CODE
        if files and Cause.MACHINE_CODE in found:
            up_to = Cause.UNKNOWN_CODE
        elif files:
            up_to = Cause.ANY
            self.notes.append(Note(NoteKind.EVERY_LAUNCHING_TEST_RUNS, names=files))
        whys: dict[tuple[Cause, str], Why] = {}
        for number, cause, kernel in self._tests.past.launching(up_to):
            reason, detail = _KERNEL_DETAILS[cause]
            why = whys.setdefault((cause, kernel), Why(reason, detail.format(kernel)))
            if reason is Reason.KERNEL_CHANGED or number not in self.chosen:
                self.chosen[number] = why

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
        tests = self._tests
        if (paths := checkout.changed_paths(commit)) is None:
            self.everything(f"git cannot compare the checkout with {commit[:10]}")
            return
        own = {p: self._in_files.get(os.path.realpath(f"{checkout.root}/{p}"), []) for p in paths}
        kept = {*related(paths, unrelated), *(path for path in paths if own[path])}
        changes = [checkout.change_in(path, commit) for path in sorted(kept)]
        defined, direct = self._defined(changes), dict[_Name, Why]()
        suites: dict[str, str] = {}
        untold = []
        for change in changes:
            path = change.path
            names = [*own[path], *(each for name in change.tests for each in defined.get(name, ()))]
            direct |= dict.fromkeys(names, Why(Reason.FILE_CHANGED, path))
            if change.rest and names and not checkout.is_used_elsewhere(path):
                # Other files of a program may call what a file of C++ tests defines.
                suites |= {} if own[path] else {suite: path for suite, _ in names}
            elif change.rest or (change.tests and not names):
                untold.append(path)
        self._choose_named(direct)
        self._choose_launching(changes, today)
        unrecorded = (number for number, each in enumerate(tests.last.recorded) if not each)
        self._choose(unrecorded, Why(Reason.NO_RECORD))
        if untold:
            self.everything(f"nothing tells which tests {listed(untold, _FILES_NAMED)} can touch")
            return
        for work, numbers in tests.numbers.items():
            if work.suite in suites:
                cause = f"{suites[work.suite]} has changed outside its tests"
                self.notes.append(Note(NoteKind.WHOLE_SUITE_RUNS, work.suite, detail=cause))
                self._choose(numbers, Why(Reason.CANNOT_TELL, cause))
