"""Turns what the store knows of a defect's suite into a sweep of its tests in this checkout."""

import copy
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from cudasan_batch.orchestrator.runs.command_line import CommandLine, split_env
from cudasan_batch.orchestrator.settings.loading import SettingsFile
from cudasan_batch.orchestrator.settings.request import POOLS_OFF, Flags, Request
from cudasan_batch.orchestrator.settings.schema import Suite
from cudasan_batch.orchestrator.settings.suite_choice import Rooted, SuiteChoice
from cudasan_batch.queries.read.reruns import SuiteFindings
from cudasan_batch.queries.store.records import Attribution, FindingRow, Submitted
from cudasan_batch.workers.frameworks.arguments import is_python
from cudasan_batch.workers.frameworks.command import COMMAND
from cudasan_batch.workers.frameworks.registry import detect, framework
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.suites.model import Candidate
from cudasan_batch.workers.suites.search import find

from .checkout import Checkout
from .same_checks import SameChecks

#: Matching more names than this against a listing takes longer than running the others too.
_MAX_NAMED = 1_000

#: Only a process of its own shows that a test made no CUDA call, but each takes time to start.
_MAX_ISOLATED = 16

_SELECTING = {"gtest": "--gtest_filter=", "lit": "--filter="}


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What the user says about how to run the tests. The rest is taken from the run."""

    cwd: str = field(default_factory=os.getcwd)
    suites: tuple[str, ...] = ()
    config: Path | None = None
    python: str | None = None
    sanitizer: str | None = None
    timeout: float | None = None
    repeat: int | None = None
    any_gpu: bool = False


@dataclass(frozen=True)
class Rerun:
    #: Ways to run the tests, the quickest first. The next is tried if one lists none of them.
    requests: Sequence[Request]
    #: Each must be checked in full. None stands for every test of the suite.
    tests: Sequence[str | None]


def _restricted(request: Request, tables: list[Rooted], name: str | None) -> Request:
    """With these tables in place of its own, and from them only the suite of this name."""
    request = copy.copy(request)
    searched = frozenset(range(len(tables) if name else 0))
    request.suites, request.choice = tables, SuiteChoice(tables, (name,) if name else (), searched)
    return request


def _present(request: Request) -> tuple[list[Rooted], list[str]]:
    """The tables whose suites have been built, and why the others are left out."""
    tables, missing = [], []
    for table, source in zip(request.suites, request.sources(), strict=True):
        try:
            find([replace(source, only=())], os.environ)
            tables.append(table)
        except NotFound as error:
            missing.append(str(error))
    return tables, missing


class _Planner:
    def __init__(self, seen: SuiteFindings, checkout: Checkout, choices: Choices) -> None:
        self._seen, self._checkout, self._choices = seen, checkout, choices
        self._first = seen.findings[0]
        self._tests = [row.test for row in seen.findings]
        # What never came from a test alone may need the tests that ran before it.
        alone = any(row.attribution == Attribution.CONFIRMED for row in seen.findings)
        self._whole = None in self._tests or not alone
        self._settings = checkout.settings(seen.run, choices.cwd, choices.config)

    def _command(self, row: FindingRow) -> CommandLine | None:
        line = CommandLine.parse(row.command)
        if not line:
            return None
        moved, argv = self._checkout.moved, split_env(list(line.argv))[2]
        program = moved(argv[0])
        if is_python(argv):
            stated = self._choices.python and self._from_cwd(self._choices.python)
            program = stated or self._checkout.interpreter(argv[0]) or "python3"
        env = {name: moved(value) for name, value in sorted(line.env.items() - POOLS_OFF.items())}
        return replace(line, cwd=moved(line.cwd), env=env, argv=(program, *map(moved, argv[1:])))

    def _from_cwd(self, path: str) -> str:
        return os.path.join(self._choices.cwd, os.path.expanduser(path)) if "/" in path else path

    def _request(self, how: Submitted) -> Request:
        choices, checkout, file = self._choices, self._checkout, self._settings
        python = how.python
        if python and "/" in python:
            python = checkout.interpreter(os.path.join(how.cwd, os.path.expanduser(python)))
        sanitizer = file.parse().sanitizer
        if sanitizer and "/" in sanitizer:
            sanitizer = os.path.join(file.root, os.path.expanduser(sanitizer))
        named = not self._whole and len(self._tests) <= _MAX_NAMED
        flags = Flags(
            cwd=checkout.moved(how.cwd),
            suites=tuple(map(checkout.moved, how.suites)),
            tools=(self._first.tool,),
            kind=how.kind,
            python=self._from_cwd(choices.python) if choices.python else python,
            filter=tuple(filter(None, self._tests)) if named else None,
            timeout=choices.timeout or how.timeout,
            sanitizer=self._from_cwd(choices.sanitizer) if choices.sanitizer else sanitizer,
            fail_on="never",
            isolate=named and len(self._tests) <= _MAX_ISOLATED,
            # Side by side, the tests that a defect depends on might run in different processes.
            procs_per_gpu=1 if self._whole and not self._first.is_process_leak else None,
        )
        moved = SettingsFile(checkout.moved(file.path), checkout.moved(file.text))
        return SameChecks(flags, moved, self._seen.findings)

    def _named(self, request: Request) -> tuple[list[Rooted], list[Candidate], list[str]]:
        """The built tables, the candidates that may be the suite, and what is missing."""
        tables, missing = _present(request)
        found = find(_restricted(request, tables, self._first.suite).sources(), os.environ)
        suite = self._first.suite
        fitting = [c for c in found if c.name == suite or framework(c.program.kind).names_suites]
        return tables, fitting, missing

    def _only_its_files(self, table: Rooted, found: Candidate) -> Rooted | None:
        """Listing a large Python suite takes minutes, and one of its files seconds."""
        program, lines = found.program, list(map(self._command, self._seen.findings))
        if self._whole or not (framework(program.kind).takes_node_ids and program.targets):
            return None
        files = dict.fromkeys(line.argv[-1].partition("::")[0] for line in lines if line)
        if not files or not all(os.path.isfile(os.path.join(program.cwd, each)) for each in files):
            return None
        argv = (*(word for word in program.argv if word not in program.targets), *files)
        root, suite = table
        return root, replace(
            suite, path=None, command=argv, args=(), name=found.name, kind=program.kind
        )

    def _as_submitted(self, how: Submitted) -> Rerun:
        request, suite = self._request(how), self._first.suite
        tables, found, missing = self._named(request)
        if not found:
            raise NotFound("; ".join(missing[:3]) or f"there is no suite {suite} here")
        choices = [tables]
        if len(found) == 1 and (quick := self._only_its_files(tables[found[0].source], found[0])):
            choices.insert(0, [quick])
        return Rerun([_restricted(request, each, suite) for each in choices], self._tests)

    def _table_in_settings(self) -> Suite:
        """A command does not tell its suite's time-out, GPUs or secrets."""
        if self._settings.parse().suite:
            tables, found, _ = self._named(self._request(self._here()))
            for each in found:
                return tables[each.source][1]
        return Suite(path=".")

    def _from_commands(self) -> Iterator[Rerun]:
        """For a run that did not record what it was asked for."""
        alike: dict[str, tuple[Suite, list[str | None]]] = {}
        known = self._table_in_settings()
        for row in self._seen.findings:
            if not (line := self._command(row)):
                raise NotFound(f"nothing tells how {row.suite} is run")
            suite = _suite_of(line, row)
            env = {**known.env, **line.env}
            suite = replace(suite, env=env, gpus=known.gpus, timeout=known.timeout)
            alike.setdefault(repr(suite), (suite, []))[1].append(row.test)
        request = self._request(self._here(self._checkout.root))
        for suite, tests in alike.values():
            chosen = _restricted(request, [(self._checkout.root, suite)], None)
            find(chosen.sources(), os.environ)
            yield Rerun([chosen], tests)

    def _here(self, *suites: str) -> Submitted:
        return Submitted(cwd=self._choices.cwd, config=self._settings.path, suites=suites)

    def reruns(self) -> list[Rerun]:
        how, stated = self._seen.run.submitted, self._choices.suites
        has_tables = bool(self._settings.parse().suite)
        if stated:
            before = how or self._here()
            request = self._request(replace(before, cwd=self._choices.cwd, suites=stated))
            find(request.sources(), os.environ)
            return [Rerun([request], self._tests)]
        if self._first.command and not how:
            return list(self._from_commands())
        if (how and how.suites) or has_tables:
            return [self._as_submitted(how or self._here())]
        raise NotFound(f"nothing tells how {self._first.suite} is run")


def _suite_of(line: CommandLine, row: FindingRow) -> Suite:
    """The suite that a command runs one test of."""
    argv = list(line.argv)
    if argv[:3] == ["ctest", "-V", "-R"]:
        return Suite(path=line.cwd)
    kind = detect([os.path.join(line.cwd, argv[0]) if "/" in argv[0] else argv[0], *argv[1:]])
    if row.test and kind in _SELECTING:
        argv = [word for word in argv if not word.startswith(_SELECTING[kind])]
    elif row.test and kind.startswith("catch2"):
        del argv[1]
    elif row.test and framework(kind).takes_node_ids:
        argv[-1] = argv[-1].partition("::")[0]
    name = row.test if row.test and kind == COMMAND else row.suite
    return Suite(command=tuple(argv), name=name, cwd=line.cwd)


def reruns_of(seen: SuiteFindings, checkout: Checkout, choices: Choices) -> list[Rerun]:
    """Raises NotFound if the suite is not here, and UsageError for bad settings."""
    return _Planner(seen, checkout, choices).reruns()
