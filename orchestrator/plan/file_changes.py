"""What has changed in the checkout since a commit, and which tests those files can touch."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from cudasan_batch.orchestrator.git import Git
from cudasan_batch.orchestrator.source_files import (
    COMPILED_ENDINGS,
    HEADER_ENDINGS,
    SOURCE_ENDINGS,
    untracked_sources,
)
from cudasan_batch.workers.frameworks.capabilities import FindsTestsInSource
from cudasan_batch.workers.frameworks.registry import framework
from cudasan_batch.workers.model.names import matches
from cudasan_batch.workers.model.test import Group

from .cuda_source import read_source

_UNRELATED = ("*.md", "*.rst", "doc/*", "docs/*", "LICENSE*", "*.gitignore", "*CODEOWNERS")

#: The name of a suite, and the name of one of its tests.
TestName = tuple[str, str]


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
        paths = {path for path in tracked.split("\0") if path}
        paths.update(untracked_sources(self.git))
        return sorted(paths)

    def is_used_elsewhere(self, path: str) -> bool:
        """Tell whether another source file may import or include this one."""
        file = PurePosixPath(path)
        if file.suffix in HEADER_ENDINGS:
            return True
        if file.suffix == ".py":
            users = self._files_that_mention(file.stem, [".py"])
        else:
            users = self._files_that_mention(file.name, SOURCE_ENDINGS)
        return any(user != path for user in users)

    def _files_that_mention(self, word: str, suffixes: Sequence[str]) -> list[str]:
        globs = [f"*{suffix}" for suffix in suffixes]
        found = self.git.ask("grep", "-lzwF", "-e", word, "--", *globs) or ""
        return [path for path in found.split("\0") if path]

    def change_in(self, path: str, commit: str) -> FileChange:
        if not path.endswith(COMPILED_ENDINGS + HEADER_ENDINGS):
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
) -> dict[str, list[TestName]]:
    """Return the tests in each of these files, for the frameworks that tell a test's file."""
    by_file: dict[str, list[TestName]] = defaultdict(list)
    for group in groups:
        for test in group.tests:
            if test.file:
                by_file[test.file].append((group.suite, test.name))
    # Links are followed in a second pass, so once for each file and not once for each test.
    by_real_path: dict[str, list[TestName]] = defaultdict(list)
    for file, tests in by_file.items():
        by_real_path[os.path.realpath(file)] += tests
    return {path: by_real_path[os.path.realpath(f"{root}/{path}")] for path in paths}


def _tests_by_source_name(groups: Sequence[Group], wanted: set[str]) -> dict[str, list[TestName]]:
    """Return the listed tests for each of these names, which C++ files define."""
    found: dict[str, list[TestName]] = {name: [] for name in wanted}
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
class Reach:
    """The tests that a set of changes can touch, apart from those that launch changed kernels."""

    changes: Sequence[FileChange]
    #: The changed file that defines each test.
    tests: dict[TestName, str]
    #: For each suite that must run whole, the file that has changed outside its tests.
    suites: dict[str, str]
    #: The changed files that may touch any test.
    unbounded: list[str]

    def file_that_touches(self, test: TestName) -> str | None:
        suite, _ = test
        return self.tests.get(test) or self.suites.get(suite) or next(iter(self.unbounded), None)


def reach_since(
    commit: str, checkout: WorkingTree, groups: Sequence[Group], unrelated: Sequence[str]
) -> Reach | None:
    """Return what the changes since a commit can touch, or None if git cannot tell them.

    `unrelated` holds globs for files that touch no test.
    """
    paths = checkout.changed_paths(commit)
    if paths is None:
        return None
    by_path = _tests_by_path(groups, checkout.root, paths)
    related = [path for path in paths if by_path[path] or not _is_unrelated(path, unrelated)]
    changes = [checkout.change_in(path, commit) for path in related]
    source_names = {name for change in changes for name in change.tests}
    by_source_name = _tests_by_source_name(groups, source_names)
    reach = Reach(changes=changes, tests={}, suites={}, unbounded=[])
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
