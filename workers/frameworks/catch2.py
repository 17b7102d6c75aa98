"""Catch2 v2 and v3. Their XML reporter is the only built-in one that prints starts and ends."""

import html
import re
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from cudasan_batch.workers.model.errors import Unlistable
from cudasan_batch.workers.model.test import Program, Test, numbered
from cudasan_batch.workers.python.programs import binary_holds

from .base import Capture, CasesOf, EventReader, Framework, listing_failed, with_unique_names
from .catch2_events import Reader, without_markup
from .expectations import with_skip_patterns

#: By major version. A static link holds the help text, and a shared one imports the symbol.
_SIGNATURES = {
    2: (b"--list-test-names-only",),
    3: (b"--allow-running-no-tests", b"_ZN5Catch7AutoReg"),
}

_ALLOW_NO_TESTS = "--allow-running-no-tests"
_IN_DECLARED_ORDER = ("--order", "decl")
_INPUT_FILE_OPTIONS = ("-f", "--input-file")

#: These would hide tests or their events.
_HIDING_VARIABLES = ("TEST_SHARD_INDEX", "TEST_TOTAL_SHARDS", "TESTBRIDGE_TEST_ONLY")
_HIDING_OPTIONS = {
    *("-a", "--abort"),
    *("-x", "--abortx"),
    *("-b", "--break"),
    *("-r", "--reporter"),
    *("-o", "--out"),
    *("-v", "--verbosity"),
    "--order",
    "--shard-count",
    "--shard-index",
}

#: Every other option takes a value, unless the program has added it.
_SWITCHES = {
    *("-a", "--abort"),
    *("-b", "--break"),
    *("-s", "--success"),
    *("-e", "--nothrow"),
    *("-i", "--invisibles"),
    *("-#", "--filenames-as-tags"),
    "--skip-benchmarks",
    "--benchmark-no-analysis",
    _ALLOW_NO_TESTS,
}

#: Any of these may join an option to its value. catch_discover_tests uses a space.
_BEFORE_VALUE = re.compile(r"[ :=]")
#: Only these options take a value that may look like tags.
_NAMING_OPTIONS = ("-c", "--section", "-n", "--name")

_LISTED_V2 = re.compile(r'^(?:"(#.*)"|(.*))\t@.*$', re.MULTILINE)
_LISTED_V3 = re.compile(r"<TestCase>\s*<Name>(.*?)</Name>(.*?)</TestCase>", re.DOTALL)
_LISTED_TAGS = re.compile(r"<Tags>(.*?)</Tags>", re.DOTALL)
_TAG = re.compile(r"\[([^\]]*)\]")
_ONLY_EXCLUDES_TAGS = re.compile(r"(?:~\[\w[\w-]*\] *)+", re.ASCII)
_HIDDEN_TAG = "."


@dataclass(frozen=True)
class _Arguments:
    #: The options that are kept, with their values.
    options: list[str]
    #: The words that choose tests, which Catch2 calls test specifications.
    specifications: list[str]


@dataclass(frozen=True)
class _ListedCase:
    name: str
    #: The XML for its class, tags and line, which tells it from other cases of the same name.
    details: str

    def tags(self) -> list[str]:
        return _TAG.findall("".join(_LISTED_TAGS.findall(self.details)).lower())


class Catch2(Framework):
    def __init__(self, major: int) -> None:
        self._major = major

    def detects(self, argv: Sequence[str]) -> bool:
        return binary_holds(argv[0], *_SIGNATURES[self._major])

    def list_tests(self, program: Program, capture: Capture) -> list[Test]:
        return _list_v2(program, capture) if self._major == 2 else _list_v3(program, capture)

    def select(self, program: Program, tests: Sequence[Test], scratch: Path) -> Program:
        arguments = _parse(program.argv)
        selection = arguments.specifications
        if not program.needs_no_selection(tests):
            file = scratch / "tests"
            lines = [f"{_quote(self._pattern_for(test))}\n" for test in tests]
            file.write_text("".join(lines), encoding="utf-8")
            selection = ["-f", str(file), *_shard_options(tests[0])]
        options = arguments.options
        if self._major > 2 and _ALLOW_NO_TESTS not in options:
            options = [*options, _ALLOW_NO_TESTS]  # Without it, v3 fails when every test skips.
        return _called_with(program, *selection, *options, *_IN_DECLARED_ORDER, "-r", "xml")

    def _pattern_for(self, test: Test) -> str:
        """Return the name by which to ask for a test. A `*` at either end is a wildcard.

        v2 has no shards to pick among the matches. A second `*` makes the first one literal, so
        that `sum - float*` does not bring in `sum - float`.
        """
        return re.sub(r"^\*|\*$", "**", test.own_name) if self._major == 2 else test.own_name

    def event_reader(self, program: Program, tests: Sequence[Test]) -> EventReader:
        read = with_skip_patterns(Reader(), program.expectation, without_markup)
        return with_unique_names(read, tests)

    def repeat(self, program: Program, test: Test) -> list[str]:
        name = self._pattern_for(test)
        selection = [_quote(name) if name.startswith(("exclude:", "-")) else _escape(name)]
        if test.among > 1:
            selection += [*_shard_options(test), *_IN_DECLARED_ORDER]
        return [program.argv[0], *selection, *_parse(program.argv).options]

    def undo_repeat(self, argv: Sequence[str]) -> tuple[str, ...]:
        return (argv[0], *_parse(argv).options)

    def split_entry(self, program: Program, cases_of: CasesOf) -> tuple[Program, list[Test]]:
        arguments = _parse(program.argv)
        whole = replace(program, argv=(program.argv[0], *arguments.options))
        if len(arguments.specifications) == 1:
            named = cases_of(whole).get(_unescape(arguments.specifications[0]))
            if named:
                return whole, list(named)
        # Only Catch2 itself can tell what any other specification selects.
        return whole, [test for tests in cases_of(program).values() for test in tests]

    def names_in_source(self, test: Test) -> Sequence[str]:
        # Catch2 adds " - TYPE" to the name of each test that a template makes.
        return [test.own_name, test.own_name.rpartition(" - ")[0]]


def _parse(argv: Sequence[str]) -> _Arguments:
    """Sort the words after the program's name, and drop the options that would hide tests."""
    parsed = _Arguments(options=[], specifications=[])
    rest = deque(argv[1:])
    while rest:
        word = rest.popleft()
        if not word.startswith("-"):
            parsed.specifications.append(word)
            continue
        name = _BEFORE_VALUE.split(word)[0]
        option = [word]
        if name == word and rest and _is_value_of(name, rest[0]):
            option.append(rest.popleft())
        if name in _INPUT_FILE_OPTIONS:
            parsed.specifications.extend(option)
        elif name not in _HIDING_OPTIONS:
            parsed.options.extend(option)
    return parsed


def _is_value_of(option: str, word: str) -> bool:
    """Tell whether a word belongs to the option before it, which may be a switch of `main`."""
    if option in _SWITCHES or word.startswith("-"):
        return False
    return option in _NAMING_OPTIONS or not word.startswith(("[", "~["))


def _called_with(program: Program, *arguments: str) -> Program:
    """Replace all of a program's arguments, and remove the variables that would hide tests."""
    return replace(program, argv=(program.argv[0], *arguments)).without_variables(_HIDING_VARIABLES)


def _escape(name: str) -> str:
    return re.sub(r'[\\,\[\]"]|^~', r"\\\g<0>", name)


def _unescape(specification: str) -> str:
    return re.sub(r"\\(.)", r"\1", specification)


def _quote(name: str) -> str:
    # No escape keeps "exclude:" from negating. A space does, and Catch2 then trims the space.
    space = " " if name.startswith("exclude:") else ""
    return f'"{space}{_escape(name)}"'


def _shard_options(test: Test) -> list[str]:
    """Return the options that pick this test from all those that its name matches."""
    if test.among == 1:
        return []
    return ["--shard-count", str(test.among), "--shard-index", str(test.occurrence)]


def _list_v2(program: Program, capture: Capture) -> list[Test]:
    arguments = _parse(program.argv)
    listing = _called_with(program, *arguments.specifications, *arguments.options)
    # At this verbosity each name is followed by its file and line, which tells it from a banner.
    options = ("--list-test-names-only", "--verbosity", "high", *_IN_DECLARED_ORDER)
    status, output, errors = capture(listing.with_arguments(*options))
    # Catch2 quotes a name that starts with "#".
    names = [(quoted or plain).strip() for quoted, plain in _LISTED_V2.findall(output)]
    # The exit status may be the number of tests, capped or cut to one byte.
    if status not in (0, min(len(names), 255), len(names) % 256):
        raise listing_failed(status, output + errors)
    return [Test(name) for name in names]


def _list_v3(program: Program, capture: Capture) -> list[Test]:
    arguments = _parse(program.argv)
    # A name also picks the hidden cases that have it, and those outside the suite's filter.
    every_case = _cases_v3(program, capture, ["*", *arguments.options])
    chosen = _chosen_by_tags(every_case, arguments.specifications)
    if chosen is None:
        chosen = set(_cases_v3(program, capture, arguments.specifications + arguments.options))
    unexpected = [case.name for case in chosen.difference(every_case)]
    if unexpected:
        raise Unlistable(f"its tests change from one listing to the next: {min(unexpected)}")
    tests = _with_occurrences(numbered([Test(case.name) for case in every_case]))
    return [test for test, case in zip(tests, every_case, strict=True) if case in chosen]


def _cases_v3(program: Program, capture: Capture, arguments: Sequence[str]) -> list[_ListedCase]:
    listing = _called_with(program, *arguments, "--list-tests", "-r", "xml", *_IN_DECLARED_ORDER)
    status, output, errors = capture(listing)
    if status:
        raise listing_failed(status, output + errors)
    cases = [
        _ListedCase(html.unescape(name).strip(), details)
        for name, details in _LISTED_V3.findall(output)
    ]
    is_cut_short = bool(cases) and "</MatchingTests>" not in output
    if is_cut_short or len(cases) != output.count("<TestCase>"):
        raise Unlistable("its listing is cut short, or is not understood")
    return cases


def _chosen_by_tags(
    cases: Sequence[_ListedCase], specifications: Sequence[str]
) -> set[_ListedCase] | None:
    """Apply specifications that only leave out tags. For any others, return None.

    This saves a listing, which starts CUDA in a program whose `main` picks a device, as CUB's do.
    """
    if not all(_ONLY_EXCLUDES_TAGS.fullmatch(each) for each in specifications):
        return None
    unwanted = {_HIDDEN_TAG, *_TAG.findall("".join(specifications).lower())}
    return {case for case in cases if unwanted.isdisjoint(case.tags())}


def _with_occurrences(tests: Sequence[Test]) -> list[Test]:
    """Mark each test whose name picks others too.

    Catch2 ignores the case of ASCII letters, and nothing escapes a `*` at either end of a name.
    """
    names = [test.own_name.encode().lower() for test in tests]
    picked_by: dict[bytes, list[int]] = defaultdict(list)
    for index, name in enumerate(names):
        picked_by[name].append(index)
    for name in picked_by:
        if name.startswith(b"*") or name.endswith(b"*"):
            picked_by[name] = _indices_matching(name, names)
    marked = []
    for index, test in enumerate(tests):
        picked = picked_by[names[index]]
        marked.append(replace(test, occurrence=picked.index(index), among=len(picked)))
    return marked


def _indices_matching(wildcard_name: bytes, names: Sequence[bytes]) -> list[int]:
    stars_at_ends = rb"^\\\*|\\\*$"
    pattern = re.compile(re.sub(stars_at_ends, b".*", re.escape(wildcard_name)), re.DOTALL)
    return [index for index, name in enumerate(names) if pattern.fullmatch(name)]
