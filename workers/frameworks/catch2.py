"""Catch2 v2 and v3. Their XML reporter is the only built-in one that prints starts and ends."""

import html
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cudasan_batch.workers.model.errors import Unlistable
from cudasan_batch.workers.model.test import Outcome, Program, Test, numbered

from .arguments import binary_holds
from .base import (
    Capture,
    CasesOf,
    Ended,
    EventReader,
    Framework,
    Started,
    TestEvent,
    listing_failed,
    with_unique_names,
)

_START = re.compile(r'<TestCase name="([^"]*)"')
_END = re.compile(r'<OverallResult success="(true|false)"(?: skips="(\d+)")?')
_MAY_FAIL = re.compile(r'tags="[^"]*\[!(?:mayfail|shouldfail)\]', re.IGNORECASE)
_FAILURE = re.compile(r'<(?:Expression success="false"|Failure |Exception |FatalErrorCondition )')
_LISTED_V2 = re.compile(r'^(?:"(#.*)"|(.*))\t@(.*)$', re.MULTILINE)
_LISTED_V3 = re.compile(r"<TestCase>\s*<Name>(.*?)</Name>(.*?)</TestCase>", re.DOTALL)
_LISTED_TAGS = re.compile(r"<Tags>(.*?)</Tags>", re.DOTALL)
_TAG = re.compile(r"\[([^\]]*)\]")
_WITHOUT_TAGS = re.compile(r"(?:~\[\w[\w-]*\] *)+", re.ASCII)
#: A name, and the class, tags and place that tell it from its namesakes.
_Case = tuple[str, str]
# Help texts for static links, and an imported symbol for shared ones.
_SIGNATURES = {
    2: (b"--list-test-names-only",),
    3: (b"--allow-running-no-tests", b"_ZN5Catch7AutoReg"),
}
_SHARDING = dict.fromkeys(["TEST_SHARD_INDEX", "TEST_TOTAL_SHARDS", "TESTBRIDGE_TEST_ONLY"])
# Each option that would hide tests or their events, and whether it takes a value.
_HIDING = {
    **dict.fromkeys(["-a", "--abort", "-b", "--break"], False),
    **dict.fromkeys(["-r", "--reporter", "-o", "--out", "-x", "--abortx", "--order"], True),
    **dict.fromkeys(["--shard-count", "--shard-index", "-v", "--verbosity"], True),
}
_SWITCHES = frozenset(
    [
        "-s",
        "--success",
        "-e",
        "--nothrow",
        "-i",
        "--invisibles",
        "-#",
        "--filenames-as-tags",
        "--skip-benchmarks",
        "--benchmark-no-analysis",
        "--allow-running-no-tests",
    ]
)


def read_event(line: str) -> TestEvent | None:
    if match := _START.search(line):
        return Started(html.unescape(match[1]))
    if match := _END.search(line):
        passed = Outcome.SKIPPED if int(match[2] or 0) else Outcome.PASSED
        return Ended(None, passed if match[1] == "true" else Outcome.FAILED)
    return None


class _Reader:
    """Also notices a case that passes because its failure is allowed."""

    def __init__(self) -> None:
        self._may_fail = self._failed = False

    def __call__(self, line: str) -> TestEvent | None:
        event = read_event(line)
        if isinstance(event, Started):
            self._may_fail, self._failed = bool(_MAY_FAIL.search(line)), False
        elif self._may_fail and _FAILURE.search(line):
            self._failed = True
        elif isinstance(event, Ended) and event.outcome is Outcome.PASSED:
            return replace(event, ended_early=self._failed)
        return event


def _split_arguments(arguments: Sequence[str]) -> tuple[list[str], list[str]]:
    """The options to keep, and the test specifications."""
    options: list[str] = []
    specifications: list[str] = []
    rest = iter(arguments)
    for argument in rest:
        name, joined, _ = argument.partition("=")
        if not argument.startswith("-"):
            specifications.append(argument)
            continue
        takes_value = _HIDING.get(name, name not in _SWITCHES) and not joined
        value = [next(rest, "")] if takes_value else []
        if name in ("-f", "--input-file"):
            specifications += [argument, *value]
        elif name not in _HIDING:
            options += [argument, *value]
    return options, specifications


def _unescape(specification: str) -> str:
    return re.sub(r"\\(.)", r"\1", specification)


def _escape(name: str) -> str:
    return re.sub(r'[\\,\[\]"]|^~', r"\\\g<0>", name)


def _quote(name: str) -> str:
    # No escape keeps "exclude:" from negating. A space does, and Catch2 then trims it.
    return f'"{" " if name.startswith("exclude:") else ""}{_escape(name)}"'


def _placed(tests: list[Test]) -> list[Test]:
    """Notes where asking for a test picks others too: Catch2 ignores case, and cannot escape *."""
    names = [test.own_name.encode().lower() for test in tests]
    picked: dict[bytes, list[int]] = defaultdict(list)
    for index, name in enumerate(names):
        picked[name].append(index)
    for name in picked:
        if name.startswith(b"*") or name.endswith(b"*"):
            pattern = re.compile(re.sub(rb"^\\\*|\\\*$", b".*", re.escape(name)), re.DOTALL)
            picked[name] = [index for index, other in enumerate(names) if pattern.fullmatch(other)]
    return [
        replace(test, occurrence=picked[name].index(index), among=len(picked[name]))
        for index, (test, name) in enumerate(zip(tests, names, strict=True))
    ]


def _shard(test: Test) -> list[str]:
    """Picks one of the tests that a name matches."""
    if test.among == 1:
        return []
    return ["--shard-count", str(test.among), "--shard-index", str(test.occurrence)]


def _listing(program: Program, capture: Capture, *arguments: str) -> tuple[int, str, str]:
    argv = (program.argv[0], *arguments, "--order", "decl")
    return capture(replace(program, argv=argv, env={**program.env, **_SHARDING}))


def _list_v2(program: Program, capture: Capture, *arguments: str) -> list[Test]:
    # At this verbosity each name is followed by its place, which tells it from a banner.
    how = "--list-test-names-only", "--verbosity", "high"
    status, output, errors = _listing(program, capture, *arguments, *how)
    # A name that starts with "#" is quoted, and the exit status is the number of tests.
    names = [(quoted or plain).strip() for quoted, plain, _ in _LISTED_V2.findall(output)]
    if status not in (min(len(names), 255), len(names) % 256, 0):
        raise listing_failed(status, output + errors)
    return [Test(name) for name in names]


def _list_v3(program: Program, capture: Capture, *arguments: str) -> list[_Case]:
    status, output, errors = _listing(program, capture, *arguments, "--list-tests", "-r", "xml")
    if status:
        raise listing_failed(status, output + errors)
    cases = _LISTED_V3.findall(output)
    if len(cases) != output.count("<TestCase>") or (cases and "</MatchingTests>" not in output):
        raise Unlistable("its listing is cut short, or is not understood")
    return [(html.unescape(name).strip(), details) for name, details in cases]


def _chosen_by_tags(cases: Sequence[_Case], specifications: Sequence[str]) -> set[_Case] | None:
    """None unless the filter does no more than leave out tags.

    This saves a listing, which starts CUDA in a program whose `main` picks a device, as CUB's do.
    """
    if not all(map(_WITHOUT_TAGS.fullmatch, specifications)):
        return None
    unwanted = {".", *_TAG.findall("".join(specifications).lower())}

    def tags(details: str) -> list[str]:
        return _TAG.findall("".join(_LISTED_TAGS.findall(details)).lower())

    return {case for case in cases if unwanted.isdisjoint(tags(case[1]))}


class Catch2(Framework):
    def __init__(self, major: int) -> None:
        self._major = major

    def detects(self, argv: Sequence[str]) -> bool:
        return binary_holds(argv[0], *_SIGNATURES[self._major])

    def list_tests(self, program: Program, capture: Capture) -> list[Test]:
        options, specifications = _split_arguments(program.argv[1:])
        if self._major == 2:
            return _list_v2(program, capture, *specifications, *options)
        # A name also picks the hidden cases that have it, and those outside the suite's filter.
        cases = _list_v3(program, capture, "*", *options)
        chosen = _chosen_by_tags(cases, specifications)
        if chosen is None:
            chosen = set(_list_v3(program, capture, *specifications, *options))
        if missing := chosen - set(cases):
            raise Unlistable(f"its tests change from one listing to the next: {min(missing)[0]}")
        tests = _placed(numbered([Test(name) for name, _ in cases]))
        return [test for test, case in zip(tests, cases, strict=True) if case in chosen]

    def split_entry(self, program: Program, cases_of: CasesOf) -> tuple[Program, list[Test]]:
        options, specifications = _split_arguments(program.argv[1:])
        whole = replace(program, argv=(program.argv[0], *options))
        named = len(specifications) == 1 and cases_of(whole).get(_unescape(specifications[0]))
        return whole, list(named) if named else super().split_entry(program, cases_of)[1]

    def select(self, program: Program, tests: Sequence[Test], scratch: Path) -> Program:
        options, selection = _split_arguments(program.argv[1:])
        if not program.needs_no_selection(tests):
            file = scratch / "tests"
            file.write_text("".join(f"{_quote(t.own_name)}\n" for t in tests), encoding="utf-8")
            selection = ["-f", str(file), *_shard(tests[0])]
        if self._major > 2 and "--allow-running-no-tests" not in options:
            options.append("--allow-running-no-tests")  # Or it fails when all of them skip.
        argv = (program.argv[0], *selection, *options, "--order", "decl", "-r", "xml")
        return replace(program, argv=argv, env={**program.env, **_SHARDING})

    def event_reader(self, program: Program, tests: Sequence[Test]) -> EventReader:
        return with_unique_names(_Reader(), tests)

    def repeat(self, program: Program, test: Test) -> list[str]:
        name = test.own_name
        word = _quote(name) if name.startswith(("exclude:", "-")) else _escape(name)
        shard = [*_shard(test), "--order", "decl"] if test.among > 1 else []
        return [program.argv[0], word, *shard, *_split_arguments(program.argv[1:])[0]]

    def undo_repeat(self, argv: Sequence[str]) -> tuple[str, ...]:
        return (argv[0], *_split_arguments(argv[1:])[0])

    def names_in_source(self, test: Test) -> Sequence[str]:
        # Catch2 adds " - TYPE" to the name of each test that a template makes.
        return [test.own_name, test.own_name.rpartition(" - ")[0]]
