"""Finds the programs that the user's paths, globs and commands stand for, and runs nothing."""

import glob
import os
import re
import shlex
import shutil
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from cudasan_batch.workers.frameworks.base import Target, may_be_named
from cudasan_batch.workers.frameworks.capabilities import (
    ClaimsPaths,
    FindsTargets,
    OpensPaths,
    Trait,
)
from cudasan_batch.workers.frameworks.cases import with_runner
from cudasan_batch.workers.frameworks.command import empty_program
from cudasan_batch.workers.frameworks.launchers import with_launcher_apart
from cudasan_batch.workers.frameworks.pytests import PYTEST
from cudasan_batch.workers.frameworks.registry import (
    detect,
    framework,
    frameworks,
    is_recognised,
    traits,
)
from cudasan_batch.workers.frameworks.script_files import (
    may_be_a_suite,
    needs_pytest,
    scripts_in,
)
from cudasan_batch.workers.frameworks.scripts import SCRIPT
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.model.wording import file_name_as_text

from .model import Candidate, FoundBy, Source
from .overlaps import by_precedence


def find(sources: Sequence[Source], inherited: Mapping[str, str]) -> list[Candidate]:
    """Find every suite, given the inherited variables. Raises NotFound.

    The candidates of one suite follow each other, and the one with precedence comes first.
    """
    same_suite: dict[tuple[str, str], list[Candidate]] = defaultdict(list)
    for index, source in enumerate(sources):
        for found in _Finder(index, source, inherited).find():
            same_suite[found.name, found.origin].append(found)

    suites = []
    for candidates in same_suite.values():
        # A source that is wanted whole must not give way to one that is only searched for a name.
        wanted_whole = [found for found in candidates if not sources[found.source].only]
        suites.append(by_precedence(wanted_whole or candidates, sources))

    names = _distinct_names([suite[0] for suite in suites])
    return [
        replace(found, name=name)
        for name, suite in zip(names, suites, strict=True)
        for found in suite
        if Trait.NAMES_SUITES in traits(found.program.kind)
        or may_be_named(name, sources[found.source].only)
    ]


def _distinct_names(suites: Sequence[Candidate]) -> list[str]:
    """Put directories in front of the names that different suites share, until they differ."""
    names = [suite.name for suite in suites]
    # These are the directories above each suite, from the nearest and without the root.
    directories = [Path(suite.origin).parents[:-1] for suite in suites]
    for depth in range(max(map(len, directories), default=0)):
        uses = Counter(names)
        for index, above in enumerate(directories):
            if uses[names[index]] > 1 and depth < len(above):
                names[index] = f"{above[depth].name}/{names[index]}"
    names = [file_name_as_text(name) for name in names]
    for name, count in Counter(names).items():
        if count > 1:
            raise NotFound(f"two suites are both {Path(name).name}: name them in cudasan.toml")
    return names


def _is_program(path: Path) -> bool:
    return path.is_file() and os.access(path, os.X_OK) and ".so" not in path.suffixes


def _without_second_links(programs: Sequence[Path]) -> list[Path]:
    """Keep the shortest path to each program. Bazel links to one from its runfiles too."""
    shortest: dict[Path, Path] = {}
    for path in sorted(programs, key=lambda path: (len(path.parts), path.is_symlink())):
        shortest.setdefault(path.resolve(), path)
    return sorted(shortest.values())


def _is_suite_of_scripts(directory: Path, programs: Sequence[Path]) -> bool:
    """Beside other programs, a Python script is more likely their helper than a test."""
    if not may_be_a_suite(directory) or any(program.suffix != ".py" for program in programs):
        return False
    return any(
        script not in programs or not script.read_bytes().startswith(b"#!")
        for script in scripts_in(directory)
    )


def _claiming(path: Path, kinds: Iterable[str]) -> Iterator[str]:
    """Yield those kinds that claim a path. Each is asked only when needed, since it may search."""
    for kind in kinds:
        adapter = framework(kind)
        if isinstance(adapter, ClaimsPaths) and adapter.claims(path):
            yield kind


def _name_with_arguments(name: str, arguments: Sequence[str]) -> str:
    # Directories change from machine to machine, and a suite's name must not.
    words = [Path(word).name if word.startswith("/") else word for word in arguments]
    return " ".join([name, *words]).strip()


class _Finder:
    """Finds the suites of one source."""

    def __init__(self, index: int, source: Source, inherited: Mapping[str, str]) -> None:
        self._index = index
        self._source = source
        self._search_path = source.env.get("PATH") or inherited.get("PATH")
        self._home = inherited.get("HOME", "~")
        self._cwd = self._absolute(source.cwd or ".")

    def find(self) -> list[Candidate]:
        source = self._source
        self._check_settings()
        if source.command:
            found = [self._from_command(source.command)]
        else:
            found = self._from_text(source.path or "") or [self._empty_suite()]
        if source.launcher:
            found = [self._with_stated_launcher(each) for each in found]
        if len(found) == 1:
            return [replace(found[0], name=source.name or found[0].name)]
        prefix = f"{source.name}/" if source.name else ""
        return [replace(each, name=prefix + each.name, siblings=len(found) - 1) for each in found]

    def _with_stated_launcher(self, found: Candidate) -> Candidate:
        if found.program.launcher:
            raise NotFound(f"{found.name}: its command has a launcher, so it cannot state another")
        if traits(found.program.kind) & {Trait.NAMES_SUITES, Trait.RUNS_TESTS_IN_PARALLEL}:
            kind = found.program.kind
            raise NotFound(f"{found.name}: {kind} starts its own tests, so it takes no launcher")
        name, *options = self._source.launcher
        launcher = (self._which(name), *options)
        return replace(found, program=replace(found.program, launcher=launcher))

    def _check_settings(self) -> None:
        source = self._source
        if source.kind:
            framework(source.kind)  # This raises NotFound for an unknown kind.
        for pattern in (*source.labels, *source.exclude_labels):
            try:
                re.compile(pattern)
            except re.error as error:
                message = f"the label {pattern!r} is not a regular expression: {error}"
                raise NotFound(message) from None
        if not os.path.isdir(self._cwd):
            raise NotFound(f"{self._cwd}: no such working directory")

    def _from_text(self, text: str) -> list[Candidate]:
        """Take the text for a path, a node id, a glob or a command, whichever fits first."""
        path = self._absolute(text)
        if os.path.exists(path):
            return [
                each if each.origin == path else replace(each, found_by=FoundBy.SEARCH)
                for each in self._from_path(Path(path))
            ]
        file, _, node = text.partition("::")
        if node and os.path.isfile(self._absolute(file)):
            return self._from_node_id(Path(self._absolute(file)), node)
        matches = glob.glob(self._with_home(text), root_dir=self._source.root, recursive=True)
        if matches:
            return self._from_matches(matches)
        try:
            return [self._from_command(shlex.split(text) or [text])]
        except ValueError as error:
            raise NotFound(f"{text}: no such file, and not a command: {error}") from None

    def _from_path(self, path: Path) -> list[Candidate]:
        if path.is_dir():
            return self._from_directory(path)
        stated = self._source.kind
        opened = self._opened(path, [stated] if stated else _claiming(path, frameworks()))
        if opened:
            return opened
        if not os.access(path, os.X_OK):
            raise NotFound(f"{path} is not executable")
        return [self._from_program(str(path))]

    def _from_directory(self, directory: Path) -> list[Candidate]:
        stated = self._source.kind
        sharing = [kind for kind in frameworks() if Trait.SHARES_DIRECTORIES in traits(kind)]
        exclusive = [kind for kind in frameworks() if kind not in sharing]
        whole = self._opened(directory, [stated] if stated else _claiming(directory, exclusive))
        if whole:
            return whole

        programs = [file for file in sorted(directory.rglob("*")) if _is_program(file)]
        at_top = [file for file in programs if file.parent == directory]
        # Deeper down, only recognised binaries count: a stray script there is not a test.
        wanted = [
            file
            for file in programs
            if is_recognised([str(file)]) or (stated and file.parent == directory)
        ]
        found = [self._from_program(str(file)) for file in _without_second_links(wanted)]
        if not stated:
            found += self._opened(directory, _claiming(directory, sharing))
        if not (found or stated) and _is_suite_of_scripts(directory, at_top):
            return self._from_scripts(directory)
        return found or [self._from_program(str(file)) for file in at_top]

    def _from_scripts(self, directory: Path) -> list[Candidate]:
        """A script that would pass without calling its tests is a suite for pytest as well."""
        scripts = list(scripts_in(directory))
        for_pytest = list(filter(needs_pytest, scripts))
        found = [] if for_pytest == scripts else self._opened(directory, [SCRIPT])
        for file in for_pytest:
            found += self._opened(file, [PYTEST])
        return found

    def _from_node_id(self, file: Path, node: str) -> list[Candidate]:
        stated = [self._source.kind] if self._source.kind else []
        # For a file that no framework claims, ours are tried before those of other packages.
        kinds = [*stated, *_claiming(file, frameworks()), *reversed(frameworks())]
        able = [kind for kind in kinds if Trait.TAKES_NODE_IDS in traits(kind)]
        return self._opened(file, able, node)

    def _from_matches(self, matches: Sequence[str]) -> list[Candidate]:
        by_origin: dict[str, Candidate] = {}
        for match in sorted(matches):
            path = Path(self._absolute(match))
            if path.is_dir() or _is_program(path) or any(_claiming(path, frameworks())):
                for found in self._from_path(path):
                    by_origin[found.origin] = replace(found, found_by=FoundBy.SEARCH)
        return list(by_origin.values())

    def _from_command(self, words: Sequence[str]) -> Candidate:
        arguments = words[1:]
        found = self._from_program(self._which(words[0]), *arguments)
        program = found.program
        runner = self._source.runner
        if rank := with_launcher_apart(program, self._search_path):
            program = replace(rank, kind=detect(rank.argv, self._source.kind))
            words = program.argv[: len(program.argv) - len(self._source.args)]
        if runner:
            list_command = (self._which(runner.list_command[0]), *runner.list_command[1:])
            program = with_runner(program, replace(runner, list_command=list_command))
        adapter = framework(program.kind)
        if isinstance(adapter, FindsTargets):
            program = replace(program, targets=adapter.targets_in(words, self._cwd))
        name = found.name
        if Trait.IS_ONE_TEST in traits(program.kind) or (program.launcher and not runner):
            name = _name_with_arguments(name, arguments)
        return replace(found, name=name, program=program, found_by=FoundBy.COMMAND)

    def _from_program(self, *argv: str) -> Candidate:
        source = self._source
        program = Program(detect(argv, source.kind), (*argv, *source.args), self._cwd, source.env)
        return Candidate(self._index, Path(argv[0]).name, program, origin=argv[0])

    def _opened(self, path: Path, kinds: Iterable[str], node: str = "") -> list[Candidate]:
        """Return a path as one suite, of the first kind that has a program for it, if any has."""
        source = self._source
        for kind in kinds:
            adapter = framework(kind)
            if not isinstance(adapter, OpensPaths):
                continue
            template = Program(kind, source.args, self._cwd, source.env)
            program = adapter.program_for(Target(path, node, template, source.python, self._which))
            if program:
                return [Candidate(self._index, path.name, program, origin=str(path))]
        return []

    def _empty_suite(self) -> Candidate:
        """Stand in for a path that holds no tests, so that it cannot pass unnoticed."""
        origin = self._absolute(self._source.path or "")
        program = empty_program(self._cwd).with_variables(self._source.env)
        return Candidate(self._index, Path(origin).name, program, origin)

    def _with_home(self, path: str) -> str:
        return self._home + path[1:] if path.startswith("~/") else path

    def _absolute(self, path: str) -> str:
        return os.path.abspath(os.path.join(self._source.root, self._with_home(path)))

    def _which(self, name: str) -> str:
        found = shutil.which(self._absolute(name) if "/" in name else name, path=self._search_path)
        if not found:
            raise NotFound(f"{name}: no such file, directory or program")
        return os.path.abspath(found)
