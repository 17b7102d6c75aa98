"""GoogleTest."""

import contextlib
import json
import re
import tempfile
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path

from cudasan_batch.workers.model.errors import Unlistable
from cudasan_batch.workers.model.finding import Stack
from cudasan_batch.workers.model.names import base_name
from cudasan_batch.workers.model.test import Outcome, Program, Test, numbered
from cudasan_batch.workers.python.programs import binary_holds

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
from .expectations import with_skip_patterns
from .reasons import may_be_quoted

_FILTER = "--gtest_filter="
_FILTER_VARIABLE = "GTEST_FILTER"
_FLAG_FILE = "--gtest_flagfile="
_RUN_DISABLED = "--gtest_also_run_disabled_tests"
_RUN_DISABLED_VARIABLE = "GTEST_ALSO_RUN_DISABLED_TESTS"

#: Linux refuses a single argument of 128 KiB.
_MAX_ARGUMENT_BYTES = 100_000

#: A static link holds the help text, and a shared one imports the symbol.
_SIGNATURES = (
    b"This program contains tests written using",
    b"_ZN7testing8internal23MakeAndRegisterTestInfo",
)

#: These would hide tests or their events. They are removed and not overridden, because a
#: GoogleTest that is too old for a flag prints its help and runs nothing.
_HIDING_FLAGS = (
    "--gtest_brief",
    "--gtest_repeat",
    "--gtest_fail_fast",
    "--gtest_shuffle",
    "--gtest_break_on_failure",
    "--gtest_throw_on_failure",
    "--gtest_list_tests",
    "--gtest_output",
)
_SHARD = ("GTEST_SHARD_INDEX", "GTEST_TOTAL_SHARDS")
_HIDING_VARIABLES = (
    *(flag.removeprefix("--").upper() for flag in _HIDING_FLAGS),
    _FILTER_VARIABLE,
    *_SHARD,
    "TESTBRIDGE_TEST_ONLY",
    "TESTBRIDGE_TEST_RUNNER_FAIL_FAST",
)

_LISTED_SUITE = re.compile(r"(\S.*?\.)(?:  # TypeParam = .*)?")
_LISTED_CASE = re.compile(r"  (.+?)(?:  # GetParam\(\) = .*)?")
#: This matches a suite and its first case, and is too strict to match a program's banner.
_FIRST_CASE = re.compile(r"^([\w/]+\.)(?:  # .*)?\n  ([\w/]+)(?:  # .*)?$", re.MULTILINE)
_DISABLED = re.compile(r"(?:^|[./])DISABLED_")
#: A filter cannot hold these characters literally, so each becomes a wildcard.
_SPECIAL = re.compile(r"[-:*?]")

_EVENT = re.compile(r"\[ (RUN     |      OK| FAILED | SKIPPED) \] (.*\S)")
_AFTER_NAME = re.compile(r", where (?:TypeParam|GetParam\(\)) = .*| \(\d+ ms\)$")
_OUTCOMES = {"OK": Outcome.PASSED, "FAILED": Outcome.FAILED, "SKIPPED": Outcome.SKIPPED}
_OUTSIDE_TESTS = ("SetUpTestSuite or TearDownTestSuite", "SetUpTestCase or TearDownTestCase")
#: A message follows a line that ends in one of these, after a file and a line.
_HEADINGS = {"Failure": Outcome.FAILED, "Skipped": Outcome.SKIPPED}
_PLACE = re.compile(r".*:\d+")
_NO_PLACE = "unknown file"
_MAX_MESSAGE_LINES = 10
_BODY = re.compile(r"(\w+)_Test(?:<.*>)?::TestBody\b")


class GoogleTest(Framework):
    appends_arguments = True

    def detects(self, argv: Sequence[str]) -> bool:
        return binary_holds(argv[0], *_SIGNATURES)

    def list_tests(self, program: Program, capture: Capture) -> list[Test]:
        def is_disabled(name: str) -> bool:
            return not runs_disabled and bool(_DISABLED.search(name))

        runs_disabled = _runs_disabled_tests(program)
        plain = _without_hiding(program)
        names = _list_names(plain, capture)
        all_names = names
        has_filter = any(word.startswith((_FILTER, _FLAG_FILE)) for word in program.argv)
        if has_filter and any(_SPECIAL.search(name) for name in names):
            # A wildcard in our filter also picks the tests that the suite's filter leaves out.
            all_names = _list_names(plain.with_arguments(f"{_FILTER}*"), capture)
        tests = [Test(name).as_disabled() if is_disabled(name) else Test(name) for name in names]
        runnable = [name for name in all_names if not is_disabled(name)]
        return _with_occurrences(numbered(tests), runnable)

    def select(self, program: Program, tests: Sequence[Test], scratch: Path) -> Program:
        plain = _without_hiding(program)
        if program.needs_no_selection(tests):
            return plain
        selection = _filter_for(tests)  # The last filter wins, so this overrides the suite's own.
        if len(selection.encode()) > _MAX_ARGUMENT_BYTES:
            file = scratch / "flags"
            file.write_text(f"{selection}\n", encoding="utf-8")
            selection = f"{_FLAG_FILE}{file}"
        return plain.with_arguments(selection).with_variables(_shard_variables(tests[0]))

    def event_reader(self, program: Program, tests: Sequence[Test]) -> EventReader:
        return with_unique_names(with_skip_patterns(Reader(), program.expectation), tests)

    def repeat(self, program: Program, test: Test) -> list[str]:
        argv = [*_without_filters(program.argv), _filter_for([test])]
        variables = [f"{name}={value}" for name, value in _shard_variables(test).items()]
        return ["env", *variables, *argv] if variables else argv

    def undo_repeat(self, argv: Sequence[str]) -> tuple[str, ...]:
        return _without_filters(argv)

    def has_filter(self, argv: Sequence[str]) -> bool:
        return any(word.startswith(_FILTER) for word in argv)

    def split_entry(self, program: Program, cases_of: CasesOf) -> tuple[Program, list[Test]]:
        filters = [word for word in program.argv if word.startswith(_FILTER)]
        pattern = (
            filters[-1].removeprefix(_FILTER) if filters else program.env.get(_FILTER_VARIABLE)
        )
        # With XML_OUTPUT_DIR, each entry names a report file of its own, which is never written.
        shared = (word for word in program.argv if not word.startswith("--gtest_output="))
        # The entries of one program's shards become one group, which has each test once.
        selecting = (_FILTER_VARIABLE, *_SHARD)
        variables = {name: value for name, value in program.env.items() if name not in selecting}
        whole = replace(program, argv=_without_filters(tuple(shared)), env=variables)
        return whole, _in_shard(_chosen_by(pattern, whole, cases_of), program)

    def body_of(self, test: Test) -> str | None:
        # The full form of a name is PREFIX/SUITE/TYPE_NUMBER.CASE/PARAMETER.
        suite, _, case = test.own_name.rpartition(".")
        named_parts = [part for part in suite.split("/") if not part.isdigit()]
        if not named_parts:
            return None
        return f"{named_parts[-1]}_{case.partition('/')[0]}"

    def body_in(self, host_stack: Stack) -> str | None:
        for frame in host_stack:
            if match := _BODY.search(frame.function or ""):
                return match[1]
        return None

    def names_in_source(self, test: Test) -> Sequence[str]:
        body = self.body_of(test)
        return [body] if body else []


def read_event(line: str) -> TestEvent | None:
    if " ] " not in line:  # This rejects most lines faster than the pattern does.
        return None
    match = _EVENT.search(line)
    if not match:
        return None
    status = match[1].strip()
    name = match[2] if status == "RUN" else _AFTER_NAME.sub("", match[2], count=1)
    if name.endswith(_OUTSIDE_TESTS):
        return Trouble(f"{name} failed")
    return Started(name) if status == "RUN" else Ended(name, _OUTCOMES[status])


class Reader:
    """Reads events, and adds to a test's end the message of its first failure or of its skip."""

    def __init__(self) -> None:
        self._messages: dict[Outcome, list[str]] = {}
        #: The lines of the message that is being printed, if one is.
        self._open: list[str] | None = None

    def __call__(self, line: str) -> TestEvent | None:
        event = read_event(line)
        if event is None:
            self._read_message(line)
            return None
        if isinstance(event, Ended) and self._messages.get(event.outcome):
            event = replace(event, reason="\n".join(self._messages[event.outcome]))
        self._messages = {}
        self._open = None
        return event

    def _read_message(self, line: str) -> None:
        place, _, word = line.rstrip().rpartition(": ")
        if word in _HEADINGS and (place.endswith(_NO_PLACE) or _PLACE.fullmatch(place)):
            self._begin_message(_HEADINGS[word], place)
        elif self._open is None or not may_be_quoted(line):
            return
        elif line.strip() and line != "Stack trace:" and len(self._open) < _MAX_MESSAGE_LINES:
            self._open.append(line)
        else:
            self._open = None

    def _begin_message(self, outcome: Outcome, place: str) -> None:
        if outcome in self._messages:
            self._open = None
            return
        names_place = outcome is Outcome.FAILED and not place.endswith(_NO_PLACE)
        self._open = [f"{base_name(place)}:"] if names_place else []
        self._messages[outcome] = self._open


def _flags_of(program: Program) -> Iterator[str]:
    """Yield a program's words, with the lines of each flag file in its place."""
    for word in program.argv:
        if not word.startswith(_FLAG_FILE):
            yield word
            continue
        file = Path(program.cwd, word.removeprefix(_FLAG_FILE))
        with contextlib.suppress(OSError):  # The listing then fails, in GoogleTest's own words.
            yield from file.read_text(errors="replace").splitlines()


def _runs_disabled_tests(program: Program) -> bool:
    """The last flag wins over the variable. GoogleTest takes most values for true."""
    for word in reversed(list(_flags_of(program))):
        flag, _, value = word.partition("=")
        if flag == _RUN_DISABLED:
            return not value.startswith(("0", "f", "F"))
    return program.env.get(_RUN_DISABLED_VARIABLE) not in (None, "0")


def _without_hiding(program: Program) -> Program:
    kept = tuple(word for word in program.argv if word.partition("=")[0] not in _HIDING_FLAGS)
    if _RUN_DISABLED_VARIABLE not in program.env:  # The listing does not know of the shell's.
        program = program.without_variables([_RUN_DISABLED_VARIABLE])
    return replace(program, argv=kept).without_variables(_HIDING_VARIABLES)


def _without_filters(argv: Sequence[str]) -> tuple[str, ...]:
    return tuple(word for word in argv if not word.startswith(_FILTER))


def _list_names(program: Program, capture: Capture) -> list[str]:
    """Read the JSON listing, which no banner can disturb, or else the printed one."""
    listing = program.with_arguments("--gtest_list_tests")
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch, "tests.json")
        status, output, errors = capture(listing.with_variables({"GTEST_OUTPUT": f"json:{file}"}))
        names = _names_in_json(file)
    if status and names is None and str(file) in output + errors:
        # The program could not write the file, as when it runs in a container.
        status, output, errors = capture(listing)
    if status:
        raise listing_failed(status, output + errors)
    # Behind a wrapper that runs several programs, the file holds only the last one's tests.
    printed = {suite + case for suite, case in _FIRST_CASE.findall(output)}
    if names is not None and printed.issubset(names):
        return names
    return _names_in_text(output)


def _names_in_json(file: Path) -> list[str] | None:
    # GoogleTest escapes the bytes of a name and not its characters. Latin-1 keeps them as they are.
    try:
        suites = json.loads(file.read_text(encoding="latin-1"), strict=False)["testsuites"]
        names = [
            f"{suite['name']}.{case['name']}" for suite in suites for case in suite["testsuite"]
        ]
        return [name.encode("latin-1").decode(errors="replace") for name in names]
    except (OSError, ValueError, KeyError):
        return None


def _names_in_text(output: str) -> list[str]:
    names: list[str] = []
    suite = None
    for line in output.splitlines():
        if not line.strip():
            continue
        case = _LISTED_CASE.fullmatch(line)
        if suite and case:
            names.append(suite + case[1])
        elif names and line.startswith("  "):
            raise Unlistable(f"a line of its listing is not understood: {line.strip()[:200]}")
        else:
            heading = _LISTED_SUITE.fullmatch(line)
            suite = heading[1] if heading else None
    return names


def _chosen_by(pattern: str | None, whole: Program, cases_of: CasesOf) -> list[Test]:
    """Return the tests that a program runs with this filter, or with none."""
    by_default = cases_of(whole)
    if pattern is None:
        return [test for tests in by_default.values() for test in tests]
    if pattern in by_default:
        return list(by_default[pattern])
    # The filter replaces any that `main` or a flag file sets, and so may pick further tests.
    return _matching(cases_of(whole.with_arguments(f"{_FILTER}*")), pattern)


def _matching(cases: Mapping[str, Sequence[Test]], pattern: str) -> list[Test]:
    """Return the tests that GoogleTest would pick for a filter, which is WANTED-UNWANTED."""
    if pattern in cases:
        return list(cases[pattern])
    # To GoogleTest, a bracket is an ordinary character.
    wanted, _, unwanted = pattern.replace("[", "[[]").partition("-")

    def matches_any(name: str, globs: str) -> bool:
        return any(fnmatchcase(name, glob) for glob in globs.split(":"))

    return [
        test
        for name, tests in cases.items()
        if matches_any(name, wanted or "*") and not matches_any(name, unwanted)
        for test in tests
    ]


def _in_shard(tests: list[Test], program: Program) -> list[Test]:
    """Return the tests that GoogleTest would run in the shard that a program's variables state."""
    index, total = (program.env.get(name) or "" for name in _SHARD)
    if not (tests and (index or total)):
        return tests
    if not (index.isdecimal() and total.isdecimal() and int(index) < int(total)):
        raise Unlistable(f"GTEST_SHARD_INDEX={index} and GTEST_TOTAL_SHARDS={total} name no shard")
    # Disabled tests are not counted when the others are dealt out.
    enabled = [test for test in tests if not test.skip]
    dealt = set(enabled[int(index) :: int(total)])
    held = [test for test in tests if test.skip or test in dealt]
    return held or [Test(f"(shard {index} of {total})", skip="there are more shards than tests")]


def _pattern_for(test: Test) -> str:
    return _SPECIAL.sub("?", test.own_name)


def _filter_for(tests: Sequence[Test]) -> str:
    return _FILTER + ":".join(_pattern_for(test) for test in tests)


def _masked(name: bytes, positions: Sequence[int]) -> bytes:
    masked = bytearray(name)
    for position in positions:
        masked[position] = ord("?")
    return bytes(masked)


def _names_picked_by(patterns: Sequence[bytes], names: Sequence[str]) -> dict[bytes, list[str]]:
    """Return the names that each pattern matches, in order. A `?` matches any one byte.

    Trying every pattern on every name would take too long in a large suite. Few patterns differ
    in where their wildcards are, so each name is masked in those few ways and then looked up.
    """
    layouts_by_length: dict[int, set[tuple[int, ...]]] = defaultdict(set)
    for pattern in patterns:
        wildcards = tuple(match.start() for match in re.finditer(rb"\?", pattern))
        layouts_by_length[len(pattern)].add(wildcards)
    picked: dict[bytes, list[str]] = {pattern: [] for pattern in patterns}
    for name in names:
        encoded = name.encode()
        # A name that has a `?` of its own can give one pattern in two ways, hence the set.
        masks = {_masked(encoded, layout) for layout in layouts_by_length[len(encoded)]}
        for pattern in masks:
            if pattern in picked:
                picked[pattern].append(name)
    return picked


def _with_occurrences(tests: Sequence[Test], runnable: Sequence[str]) -> list[Test]:
    """Mark each test whose filter picks others too, as `A.?1` for `A.-1` also picks `A.11`."""
    patterns = [_pattern_for(test).encode() for test in tests]
    picked_by = _names_picked_by(patterns, runnable)
    namesakes_seen: Counter[str] = Counter()
    marked = []
    for test, pattern in zip(tests, patterns, strict=True):
        picked = picked_by[pattern]
        places = [place for place, name in enumerate(picked) if name == test.own_name]
        earlier = namesakes_seen[test.own_name]
        namesakes_seen[test.own_name] += 1
        if len(picked) > 1 and earlier < len(places):
            test = replace(test, occurrence=places[earlier], among=len(picked))
        marked.append(test)
    return marked


def _shard_variables(test: Test) -> dict[str, str]:
    """Return the variables that pick this test from all those that its filter matches."""
    if test.among == 1:
        return {}
    return {"GTEST_TOTAL_SHARDS": str(test.among), "GTEST_SHARD_INDEX": str(test.occurrence)}
