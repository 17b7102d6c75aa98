"""From what the user named to the programs that it stands for. Nothing is run."""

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
from cudasan_batch.workers.frameworks.cases import CASES
from cudasan_batch.workers.frameworks.command import COMMAND
from cudasan_batch.workers.frameworks.registry import detect, framework, frameworks
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.model.test import Program

from .model import Candidate, Naming
from .model import Source as Source
from .overlaps import by_precedence


def _is_program(path: Path) -> bool:
    return path.is_file() and os.access(path, os.X_OK) and ".so" not in path.suffixes


def _claimants(path: Path) -> Iterator[str]:
    return (kind for kind, each in frameworks().items() if each.claims(path))


def _check(source: Source) -> None:
    if source.kind:
        framework(source.kind)
    for pattern in (*source.labels, *source.exclude_labels):
        try:
            re.compile(pattern)
        except re.error as error:
            raise NotFound(f"the label {pattern!r} is not a regular expression: {error}") from None


class _Finder:
    def __init__(self, index: int, source: Source, base: Mapping[str, str]) -> None:
        self._index, self._source = index, source
        self._search_path = source.env.get("PATH") or base.get("PATH")
        self._home = base.get("HOME", "~")
        self._cwd = self._absolute(source.cwd or ".")

    def _expanded(self, path: str) -> str:
        return self._home + path[1:] if path.startswith("~/") else path

    def _absolute(self, path: str) -> str:
        return os.path.abspath(os.path.join(self._source.root, self._expanded(path)))

    def _executable(self, name: str) -> str:
        found = shutil.which(self._absolute(name) if "/" in name else name, path=self._search_path)
        if not found:
            raise NotFound(f"{name}: no such file, directory or program")
        return os.path.abspath(found)

    def _template(self, kind: str) -> Program:
        return Program(kind, self._source.args, self._cwd, self._source.env)

    def _program(self, kind: str | None, *argv: str) -> Candidate:
        program = replace(self._template(detect(argv, kind)), argv=(*argv, *self._source.args))
        return Candidate(self._index, Path(argv[0]).name, program, argv[0])

    def _opened(self, kinds: Iterable[str], path: Path, node: str = "") -> list[Candidate]:
        """The path as a suite of the first kind that has a program for it."""
        for kind in kinds:
            target = Target(path, node, self._template(kind), self._source.python, self._executable)
            if program := framework(kind).program_for(target):
                return [Candidate(self._index, path.name, program, str(path))]
        return []

    def _command(self, words: Sequence[str]) -> Candidate:
        runner = self._source.runner
        kind = CASES if runner else self._source.kind
        found = self._program(kind, self._executable(words[0]), *words[1:])
        program, name = found.program, found.name
        if runner:
            listing = (self._executable(runner.list_command[0]), *runner.list_command[1:])
            program = replace(program, runner=replace(runner, list_command=listing))
        if program.kind == COMMAND:
            # Directories change from machine to machine, and a suite's name must not.
            rest = " ".join(Path(word).name if word.startswith("/") else word for word in words[1:])
            name = f"{name} {rest}".strip()
        program = replace(program, targets=framework(program.kind).targets_in(words, self._cwd))
        return replace(found, name=name, program=program, naming=Naming.COMMAND)

    def _directory(self, path: Path) -> list[Candidate]:
        kind = self._source.kind
        sharing = [name for name, each in frameworks().items() if each.shares_directories]
        owners = (n for n, each in frameworks().items() if n not in sharing and each.claims(path))
        if whole := self._opened([kind] if kind else owners, path):
            return whole
        # Only recognised binaries are searched for at depth: a stray script is not a test.
        found_here = [
            self._program(kind, str(file))
            for file in sorted(path.rglob("*"))
            if _is_program(file)
            and (detect([str(file)]) != COMMAND or (kind and file.parent == path))
        ]
        if not kind:
            found_here += self._opened((n for n in sharing if framework(n).claims(path)), path)
        return found_here or [
            self._program(COMMAND, str(file))
            for file in sorted(path.iterdir())
            if _is_program(file)
        ]

    def _path(self, path: Path) -> list[Candidate]:
        if path.is_dir():
            return self._directory(path)
        kind = self._source.kind
        if opened := self._opened([kind] if kind else _claimants(path), path):
            return opened
        if not os.access(path, os.X_OK):
            raise NotFound(f"{path} is not executable")
        return [self._program(kind, str(path))]

    def _node(self, path: Path, node: str) -> list[Candidate]:
        kinds = filter(None, [self._source.kind, *_claimants(path), *reversed(frameworks())])
        return self._opened((kind for kind in kinds if framework(kind).takes_node_ids), path, node)

    def _named(self, text: str) -> list[Candidate]:
        file, _, node = text.partition("::")
        if os.path.exists(path := self._absolute(text)):
            return [
                each if each.origin == path else replace(each, naming=Naming.SEARCH)
                for each in self._path(Path(path))
            ]
        if node and os.path.isfile(self._absolute(file)):
            return self._node(Path(self._absolute(file)), node)
        matches = glob.glob(self._expanded(text), root_dir=self._source.root, recursive=True)
        if matches:
            paths = [Path(self._absolute(match)) for match in sorted(matches)]
            usable = [p for p in paths if p.is_dir() or _is_program(p) or any(_claimants(p))]
            found = {each.origin: each for path in usable for each in self._path(path)}
            return [replace(each, naming=Naming.SEARCH) for each in found.values()]
        try:
            return [self._command(shlex.split(text) or [text])]
        except ValueError as error:
            raise NotFound(f"{text}: no such file, and not a command: {error}") from None

    def find(self) -> list[Candidate]:
        source = self._source
        _check(source)
        if not os.path.isdir(self._cwd):
            raise NotFound(f"{self._cwd}: no such working directory")
        found = (
            [self._command(source.command)] if source.command else self._named(source.path or "")
        )
        if not found:  # Listed as a suite with no tests, so that it cannot pass unnoticed.
            origin = self._absolute(source.path or "")
            nothing = replace(self._template(COMMAND), argv=())
            found = [Candidate(self._index, Path(origin).name, nothing, origin)]
        found = [replace(each, siblings=len(found) - 1) for each in found]
        if source.name and len(found) == 1:
            return [replace(found[0], name=source.name)]
        return [replace(c, name=f"{source.name}/{c.name}") if source.name else c for c in found]


def _distinct(named: list[Candidate]) -> list[Candidate]:
    """Lengthens the names that different suites share."""
    for depth in range(max((len(Path(each.origin).parents) for each in named), default=0)):
        uses = Counter(each.name for each in named)
        named = [
            replace(each, name=f"{Path(each.origin).parents[depth].name}/{each.name}")
            if uses[each.name] > 1 and depth < len(Path(each.origin).parents) - 1
            else each
            for each in named
        ]
    if repeated := [name for name, uses in Counter(c.name for c in named).items() if uses > 1]:
        raise NotFound(f"two suites are both {Path(repeated[0]).name}: name them in cudasan.toml")
    return named


def find(sources: Sequence[Source], base: Mapping[str, str]) -> list[Candidate]:
    """The candidates of one suite follow each other, the one with precedence first."""
    finders = (_Finder(index, source, base) for index, source in enumerate(sources))
    same: dict[tuple[str, str], list[Candidate]] = defaultdict(list)
    for finder in finders:
        for found in finder.find():
            same[found.name, found.origin].append(found)
    # A suite that is wanted outright must not give way to a source that is only searched by name.
    wanted = ([c for c in each if not sources[c.source].only] or each for each in same.values())
    suites = [by_precedence(each, sources) for each in wanted]
    names = [found.name for found in _distinct([suite[0] for suite in suites])]
    return [
        replace(found, name=name)
        for name, suite in zip(names, suites, strict=True)
        for found in suite
        if framework(found.program.kind).names_suites
        or may_be_named(name, sources[found.source].only)
    ]
