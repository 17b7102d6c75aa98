"""GoogleTest."""

import json
import re
import tempfile
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from cudasan_batch.workers.model.errors import Unlistable
from cudasan_batch.workers.model.finding import Stack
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
    Trouble,
    listing_failed,
    with_unique_names,
)

_SUITE = re.compile(r"(\S.*?\.)(?:  # TypeParam = .*)?")

_CASE = re.compile(r"  (.+?)(?:  # GetParam\(\) = .*)?")

#: A suite and its first case, spelt as no banner is likely to be.
_PLAIN_SUITE = re.compile(r"^([\w/]+\.)(?:  # .*)?\n  ([\w/]+)(?:  # .*)?$", re.MULTILINE)


def _from_json(file: Path) -> list[str] | None:
    try:
        # GoogleTest escapes the bytes of a name, not its characters.
        suites = json.loads(file.read_text(encoding="latin-1"), strict=False)["testsuites"]
        names = [f"{s['name']}.{case['name']}" for s in suites for case in s["testsuite"]]
        return [name.encode("latin-1").decode(errors="replace") for name in names]
    except (OSError, ValueError, KeyError):
        return None


def _from_text(output: str) -> list[str]:
    names: list[str] = []
    suite = None
    for line in filter(str.strip, output.splitlines()):
        if suite and (case := _CASE.fullmatch(line)):
            names.append(suite + case[1])
        elif names and line.startswith("  "):
            raise Unlistable(f"a line of its listing is not understood: {line.strip()[:200]}")
        else:
            heading = _SUITE.fullmatch(line)
            suite = heading[1] if heading else None
    return names


def list_names(program: Program, capture: Capture) -> list[str]:
    """From the JSON listing, which no banner can disturb, or else from the printed one."""
    listing = replace(program, argv=(*program.argv, "--gtest_list_tests"))
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "tests.json")
        to_file = replace(listing, env={**listing.env, "GTEST_OUTPUT": f"json:{file}"})
        status, output, errors = capture(to_file)
        names = _from_json(file)
    if status and names is None and str(file) in output + errors:  # It runs in a container.
        status, output, errors = capture(listing)
    if status:
        raise listing_failed(status, output + errors)
    # Behind a wrapper that runs several programs, the file holds only the last one's tests.
    if names is not None and {*map("".join, _PLAIN_SUITE.findall(output))} <= {*names}:
        return names
    return _from_text(output)


FILTER = "--gtest_filter="

RUN_DISABLED = "--gtest_also_run_disabled_tests"

#: Linux refuses a single argument of 128 KiB.
_MAX_ARGUMENT = 100_000

# These would hide tests or their events. They are removed, not overridden, because a GoogleTest
# that is too old for a flag prints its help and runs nothing.
_HIDING = (
    "brief",
    "repeat",
    "fail_fast",
    "shuffle",
    "break_on_failure",
    "throw_on_failure",
    "list_tests",
    "output",
)

_HIDING_VARIABLES = (
    *(f"GTEST_{flag.upper()}" for flag in _HIDING),
    "GTEST_FILTER",
    "GTEST_TOTAL_SHARDS",
    "GTEST_SHARD_INDEX",
    "TESTBRIDGE_TEST_ONLY",
    "TESTBRIDGE_TEST_RUNNER_FAIL_FAST",
)

# The help text for static links, and an imported symbol for shared ones.
_SIGNATURES = (
    b"This program contains tests written using",
    b"_ZN7testing8internal23MakeAndRegisterTestInfo",
)

_EVENT = re.compile(r"\[ (RUN     |      OK| FAILED | SKIPPED) \] (.*\S)")

_AFTER_NAME = re.compile(r", where (?:TypeParam|GetParam\(\)) = .*| \(\d+ ms\)$")

#: A filter cannot hold these literally, so each becomes a wildcard.
_SPECIAL = re.compile(r"[-:*?]")

_OUTCOMES = {"OK": Outcome.PASSED, "FAILED": Outcome.FAILED, "SKIPPED": Outcome.SKIPPED}

_BODY = re.compile(r"(\w+)_Test(?:<.*>)?::TestBody\b")


def read_event(line: str) -> TestEvent | None:
    match = _EVENT.search(line) if " ] " in line else None
    if not match:
        return None
    word, name = match[1].strip(), match[2]
    if word != "RUN":
        name = _AFTER_NAME.sub("", name, count=1)
    if name.endswith(("SetUpTestSuite or TearDownTestSuite", "SetUpTestCase or TearDownTestCase")):
        return Trouble(f"{name} failed")
    return Started(name) if word == "RUN" else Ended(name, _OUTCOMES[word])


def _matching(names: Mapping[str, Sequence[Test]], pattern: str) -> list[Test]:
    """The tests that GoogleTest's own filter would pick."""
    if pattern in names:
        return list(names[pattern])
    wanted, _, unwanted = pattern.replace("[", "[[]").partition("-")
    return [
        test
        for name, tests in names.items()
        if any(fnmatchcase(name, glob) for glob in (wanted or "*").split(":"))
        and not any(fnmatchcase(name, glob) for glob in unwanted.split(":"))
        for test in tests
    ]


def _filter(tests: Sequence[Test]) -> str:
    return FILTER + ":".join(_SPECIAL.sub("?", test.own_name) for test in tests)


def _placed(tests: list[Test], runnable: list[str]) -> list[Test]:
    """Notes where a test's filter picks others too, as `A.?1` for `A.-1` picks `A.11`."""
    names = [name.encode() for name in runnable]
    picked: dict[bytes, list[bytes]] = defaultdict(list)
    filters = [_SPECIAL.sub("?", test.own_name).encode() for test in tests]
    shapes: dict[int, set[tuple[int, ...]]] = defaultdict(set)
    for each in filters:
        shapes[len(each)].add(tuple(match.start() for match in re.finditer(rb"\?", each)))
    for name in names:
        for wildcards in shapes[len(name)]:
            masked = bytearray(name)
            for position in wildcards:
                masked[position] = ord("?")
            if masked.count(b"?") == len(wildcards):
                picked[bytes(masked)].append(name)
    placed = []
    earlier: dict[str, int] = defaultdict(int)
    for test, each in zip(tests, filters, strict=True):
        places = [i for i, name in enumerate(picked[each]) if name == test.own_name.encode()]
        if len(picked[each]) > 1 and earlier[test.own_name] < len(places):
            test = replace(test, occurrence=places[earlier[test.own_name]], among=len(picked[each]))
        earlier[test.own_name] += 1
        placed.append(test)
    return placed


def _shard(test: Test) -> dict[str, str]:
    """Picks one of the tests that a filter matches."""
    if test.among == 1:
        return {}
    return {"GTEST_TOTAL_SHARDS": str(test.among), "GTEST_SHARD_INDEX": str(test.occurrence)}


def _plain(program: Program, *extra: str) -> Program:
    hiding = tuple(f"--gtest_{flag}" for flag in _HIDING)
    kept = (argument for argument in program.argv if argument.partition("=")[0] not in hiding)
    env = {**program.env, **dict.fromkeys(_HIDING_VARIABLES)}
    return replace(program, argv=(*kept, *extra), env=env)


class GoogleTest(Framework):
    def detects(self, argv: Sequence[str]) -> bool:
        return binary_holds(argv[0], *_SIGNATURES)

    def list_tests(self, program: Program, capture: Capture) -> list[Test]:
        def skip(name: str) -> str | None:
            return "disabled" if RUN_DISABLED not in program.argv and _is_disabled(name) else None

        names = every_name = list_names(_plain(program), capture)
        filtered = any(word.startswith((FILTER, "--gtest_flagfile=")) for word in program.argv)
        if filtered and any(map(_SPECIAL.search, names)):
            every_name = list_names(_plain(program, f"{FILTER}*"), capture)
        tests = numbered([Test(name, skip=skip(name)) for name in names])
        return _placed(tests, [name for name in every_name if not skip(name)])

    def split_entry(self, program: Program, cases_of: CasesOf) -> tuple[Program, list[Test]]:
        filters = [each for each in program.argv if each.startswith(FILTER)]
        # With XML_OUTPUT_DIR, each entry names a report file of its own, which is never written.
        shared = (a for a in program.argv if not a.startswith((FILTER, "--gtest_output=")))
        whole = replace(program, argv=tuple(shared))
        pattern = filters[-1].removeprefix(FILTER) if filters else "*"
        return whole, _matching(cases_of(whole), pattern)

    def select(self, program: Program, tests: Sequence[Test], scratch: Path) -> Program:
        if program.needs_no_selection(tests):
            return _plain(program)
        selection = _filter(tests)  # The last filter wins, so this overrides the suite's own.
        if len(selection.encode()) > _MAX_ARGUMENT:
            (scratch / "flags").write_text(f"{selection}\n", encoding="utf-8")
            selection = f"--gtest_flagfile={scratch / 'flags'}"
        selected = _plain(program, selection)
        return replace(selected, env={**selected.env, **_shard(tests[0])})

    def event_reader(self, program: Program, tests: Sequence[Test]) -> EventReader:
        return with_unique_names(read_event, tests)

    def repeat(self, program: Program, test: Test) -> list[str]:
        argv = [*(each for each in program.argv if not each.startswith(FILTER)), _filter([test])]
        variables = [f"{name}={value}" for name, value in _shard(test).items()]
        return ["env", *variables, *argv] if variables else argv

    def undo_repeat(self, argv: Sequence[str]) -> tuple[str, ...]:
        return tuple(word for word in argv if not word.startswith(FILTER))

    def names_in_source(self, test: Test) -> Sequence[str]:
        body = self.body_of(test)
        return [body] if body else []

    def body_of(self, test: Test) -> str | None:
        suite, _, case = test.own_name.rpartition(".")
        named = [part for part in suite.split("/") if not part.isdigit()]
        return f"{named[-1]}_{case.partition('/')[0]}" if named else None

    def body_in(self, host_stack: Stack) -> str | None:
        matches = (_BODY.search(frame.function or "") for frame in host_stack)
        return next((match[1] for match in matches if match), None)


def _is_disabled(name: str) -> bool:
    return re.search(r"(?:^|[./])DISABLED_", name) is not None
