"""Which flags check less, and which findings that may hide."""

import pytest

from cudasan_batch.queries.history.hiding import CheckedWith, what_hides
from cudasan_batch.queries.history.narrowing import narrower
from cudasan_batch.workers.model.finding import Frame
from cudasan_batch.workers.model.library_filters import EXCLUSIONS
from standins.nights import finding

LIBRARIES = " ".join(f"--kernel-name-exclude={each}" for each in EXCLUSIONS)
ALL_ORDER = "--track-stream-ordered-races=all"
AFTER_FREE = "--track-stream-ordered-races=use-after-free"


@pytest.mark.parametrize(
    ("flags", "than", "ways"),
    [
        ("--leak-check=no", "--leak-check=full", ["no leak checks"]),
        ("--padding=512", "--padding=1048576", ["less padding"]),
        (AFTER_FREE, ALL_ORDER, ["no checks for use before allocation"]),
        ("--kernel-name=kns=a", "", ["a kernel filter"]),
        ("--kernel-name=kns=a", "--kernel-name=kns=a --kernel-name=kns=b", ["a kernel filter"]),
        ("--kernel-regex-exclude=kns=a", "", ["a kernel filter"]),
        ("--launch-count=2", "--launch-count=3", ["a limit on launches"]),
        ("--launch-skip=1", "", ["a limit on launches"]),
        (LIBRARIES, "", ["libraries' kernels left out"]),
        ("--suppressions=/a b/new.xml", "", ["other NVIDIA suppressions"]),
        ("--report-api-errors=no", "", ["fewer API errors reported"]),
        ("--check-device-heap=no", "", ["a check turned off"]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_flags_are_narrower_in_one_direction_only(flags, than, ways):
    assert narrower(flags.split(), than.split()) == ways
    assert narrower(than.split(), flags.split()) == []
    assert narrower(flags.split(), flags.split()) == []


def on_device(function, **columns):
    kernel = function.removeprefix("void ").partition("<")[0].partition("(")[0]
    return finding("t", "a", kernel=kernel, device_stack=[Frame(function)], **columns)


RACE = {"tool": "racecheck", "kind": "race"}
OWN = on_device("void zoo::scan<float>(float*)")
OWN_RACE = on_device("reduce(float*)", **RACE)
TORCH_RACE = on_device("void at::native::reduce_kernel<512>(int)", **RACE)
LEAK = finding("t", "a", kind="leak", kernel=None, device_stack=[])
EARLY_USE = on_device("copy(int*)", kind="stream-order", subtype="use-before-alloc")


def checks(flags="", **facts):
    return CheckedWith(flags=("--tool=any", *flags.split()), **facts)


EXCUSED = checks(AFTER_FREE, excused_allocator=True)
CASES = {
    "no leak checks, and an overrun": (OWN, checks(), checks("--leak-check=full"), False),
    "less padding": (OWN, checks("--padding=0"), checks("--padding=512"), True),
    "more padding": (OWN, checks("--padding=1048576"), checks("--padding=512"), False),
    "its kernel is excluded": (OWN, checks("--kernel-name-exclude=kns=scan"), checks(), True),
    "another is excluded": (OWN, checks("--kernel-name-exclude=kns=sort"), checks(), False),
    "a mangled exclusion": (OWN, checks("--kernel-name-exclude=kns=3zoo"), checks(), True),
    "its kernel is chosen": (OWN, checks("--kernel-name=kns=scan"), checks(), False),
    "another is chosen": (OWN, checks("--kernel-name=kns=sort"), checks(), True),
    "a limit on launches": (OWN, checks("--launch-count=1"), checks(), True),
    "filters, and a leak": (LEAK, checks("--launch-count=1 --kernel-name=kns=a"), checks(), False),
    "libraries left out, and its own race": (OWN_RACE, checks(LIBRARIES), checks(), False),
    "libraries left out, and theirs": (TORCH_RACE, checks(LIBRARIES), checks(), True),
    "NVIDIA's suppressions": (OWN_RACE, checks("--suppressions=a.xml"), checks(), True),
    "pools kept under racecheck": (OWN_RACE, checks(pools_kept=True), checks(), False),
    "pools kept both times": (OWN, checks(pools_kept=True), checks(pools_kept=True), False),
    "a new expected error": (OWN, checks(expected=frozenset({"rule"})), checks(), True),
    "a log that tells no flags": (LEAK, CheckedWith(flags=None), checks("--leak-check=full"), True),
    "a leak from a log": (LEAK, checks("--leak-check=no"), CheckedWith(flags=None), True),
    "the user stops tracking": (EARLY_USE, checks(AFTER_FREE), checks(ALL_ORDER), True),
    "the last release's allocator": (EARLY_USE, EXCUSED, checks(ALL_ORDER, pools_kept=None), False),
    "a real early use, whose check is skipped": (EARLY_USE, EXCUSED, checks(ALL_ORDER), True),
}


@pytest.mark.parametrize("case", CASES)
def test_less_checking_hides_only_what_it_could_have_missed(case):
    row, now, then, is_hidden = CASES[case]
    assert bool(what_hides(row, now, then)) == is_hidden
