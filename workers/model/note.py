"""A note is something to tell the reader of a run. Its sentence is made when it is shown."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum

from .wording import count, listed


class NoteKind(StrEnum):
    """The values are stored, so they never change. The tables below give each its sentence."""

    # Problems.
    STOPPED = "stopped"
    NO_TESTS = "no-tests"
    UNLISTED_SUITE = "unlisted-suite"
    UNKNOWN_SUITE = "unknown-suite"
    UNEXERCISED_SUITE = "unexercised-suite"
    MISSING_SUITES = "missing-suites"
    MANY_SKIPPED = "many-skipped"
    BUDGET_TOO_SHORT = "budget-too-short"
    MISSING_SHARD = "missing-shard"
    MISSING_SHARDS = "missing-shards"
    SHARDS_DIFFER = "shards-differ"
    UNFINISHED_PART = "unfinished-part"
    NOTHING_TO_MERGE = "nothing-to-merge"
    PART_OF_OTHER_CI_RUN = "part-of-other-ci-run"
    PART_OF_OTHER_BUILD = "part-of-other-build"
    PART_USED_BEFORE = "part-used-before"
    CHANGE_OVER_BUDGET = "change-over-budget"
    NO_PART_HAS_TESTS = "no-part-has-tests"
    UNREADABLE_LOG = "unreadable-log"
    LATE_LOSS = "late-loss"
    NOTHING_VARIED = "nothing-varied"
    OLD_PROBLEM = "old-problem"

    # Less checking than in the baseline.
    SUITES_GONE = "suites-gone"
    TOOL_DROPPED = "tool-dropped"
    TESTS_GONE = "tests-gone"
    NEWLY_SKIPPED = "newly-skipped"
    NEWLY_WITHOUT_CUDA = "newly-without-cuda"
    SUITES_WITHOUT_CUDA = "suites-without-cuda"
    NEWLY_INCOMPLETE = "newly-incomplete"
    NEWLY_POOLED = "newly-pooled"
    NARROWER_FLAGS = "narrower-flags"
    NEWLY_SILENCED = "newly-silenced"
    FEWER_KERNELS = "fewer-kernels"

    # What was checked.
    NO_LEAK_CHECK = "no-leak-check"
    POOLS_OFF = "pools-off"
    POOLS_NEEDED = "pools-needed"
    POOL_PICKED = "pool-picked"
    SMALL_PADDING = "small-padding"
    ALLOCATION_ORDER_UNCHECKED = "allocation-order-unchecked"
    LIBRARY_KERNELS_LEFT_OUT = "library-kernels-left-out"
    CONFIGS_LEFT_OUT = "configs-left-out"
    UNRECOGNISED_LIBRARY = "unrecognised-library"
    FILTERS_DROPPED = "filters-dropped"
    UNREADABLE_KERNELS = "unreadable-kernels"
    TOOL_ASSUMED = "tool-assumed"

    # Which tests ran.
    UNKNOWN_WRAPPER = "unknown-wrapper"
    WRAPPER_MAY_PASS_ARGUMENTS = "wrapper-may-pass-arguments"
    ARGUMENTS_ADD_TESTS = "arguments-add-tests"
    UNUSED_FILTER = "unused-filter"
    UNUSED_OVERRIDE = "unused-override"
    UNUSED_EXPECTATION = "unused-expectation"
    NO_LAUNCHES_FOR_CHANGE = "no-launches-for-change"
    NO_LAUNCHES_FOR_BUDGET = "no-launches-for-budget"
    EVERY_TEST_RUNS = "every-test-runs"
    WHOLE_SUITE_RUNS = "whole-suite-runs"
    EVERY_LAUNCHING_TEST_RUNS = "every-launching-test-runs"
    TOO_LONG_FOR_BUDGET = "too-long-for-budget"
    KERNELS_OVER_BUDGET = "kernels-over-budget"

    # What `--vary` did.
    SEED = "seed"
    LEFT_TO_ORDINARY = "left-to-ordinary"
    NOISE = "noise"
    MAY_BE_NOISE = "may-be-noise"

    # How the run went.
    NEEDED_EARLIER_TESTS = "needed-earlier-tests"
    NEEDED_EMPTY_NODE = "needed-empty-node"
    CHILD_KILLED = "child-killed"
    GPU_INCIDENT = "gpu-incident"
    MERGED = "merged"
    EARLIER_TRIES = "earlier-tries"
    BUILT_SEPARATELY = "built-separately"
    OLD_NOTE = "old-note"


#: A problem means that something went unchecked, so its run cannot pass.
_PROBLEMS: dict[str, str] = {
    NoteKind.STOPPED: "{detail}",
    NoteKind.NO_TESTS: "no tests: {detail}",
    NoteKind.UNLISTED_SUITE: "{subject} cannot be listed: {detail}",
    NoteKind.UNKNOWN_SUITE: (
        "{subject}: no such file, directory or program, and no suite of that name"
    ),
    NoteKind.UNEXERCISED_SUITE: (
        "every test of {subject} was skipped or made no CUDA call"
        " (allow_unexercised = true accepts that)"
    ),
    NoteKind.MISSING_SUITES: (
        "{suites} of the last full run did not run (removed_suites accepts that)"
    ),
    NoteKind.MANY_SKIPPED: (
        "over a tenth of {subject} is newly skipped: {tests}"
        " (an [[override]] with skip accepts that)"
    ),
    NoteKind.BUDGET_TOO_SHORT: "the budget is too short: it ended before any test was checked",
    NoteKind.MISSING_SHARD: "shard {names} of {number} is missing for {subject}",
    NoteKind.MISSING_SHARDS: "shards {names} of {number} are missing for {subject}",
    NoteKind.SHARDS_DIFFER: "the other runs listed other tests than run {subject}",
    NoteKind.UNFINISHED_PART: "run {subject} has not finished: `resume` it, and merge again",
    NoteKind.NOTHING_TO_MERGE: "the store {subject} has no run{detail} to merge",
    NoteKind.PART_OF_OTHER_CI_RUN: (
        "run {subject} ({detail}) is of another CI run, and was not merged: run that job again"
    ),
    NoteKind.PART_OF_OTHER_BUILD: (
        "run {subject} ({detail}) checked another build, and was not merged: run that job again"
    ),
    NoteKind.PART_USED_BEFORE: (
        "run {subject} ({detail}) belongs to an earlier merge, and was not merged: run that job"
        " again"
    ),
    NoteKind.CHANGE_OVER_BUDGET: (
        "the budget did not get through {subject} of {tests} that the change can affect"
    ),
    NoteKind.NO_PART_HAS_TESTS: "no part has a test",
    NoteKind.UNREADABLE_LOG: "{subject} could not be read: {detail}",
    NoteKind.LATE_LOSS: (
        "some results may be wrong, since the sanitizer said this after they were stored: {names}"
    ),
    NoteKind.NOTHING_VARIED: "--vary {subject} found no pytest test that it could vary",
    NoteKind.OLD_PROBLEM: "{detail}",
}

#: Each of these is a clause of the verdict's line. `names` has a few of the `number` in all.
_LESS_CHECKING: dict[str, str] = {
    NoteKind.SUITES_GONE: "{suites} did not run ({examples})",
    NoteKind.TOOL_DROPPED: "{subject} no longer checked {examples}",
    NoteKind.TESTS_GONE: "the listing lost {tests} ({examples})",
    NoteKind.NEWLY_SKIPPED: "{tests} began to skip ({examples}: {detail})",
    NoteKind.NEWLY_WITHOUT_CUDA: "{tests} no longer made a CUDA call ({examples})",
    NoteKind.SUITES_WITHOUT_CUDA: "{examples} no longer made any CUDA call",
    NoteKind.NEWLY_INCOMPLETE: "{tests} became incomplete ({examples}: {detail})",
    NoteKind.NEWLY_POOLED: "{tests} newly ran with pool allocators on ({examples})",
    NoteKind.NARROWER_FLAGS: "{subject} had narrower flags ({examples})",
    NoteKind.NEWLY_SILENCED: "more API errors were silenced ({examples})",
    NoteKind.FEWER_KERNELS: "the tests stopped launching {kernels} ({examples})",
}

_REMARKS: dict[str, str] = {
    NoteKind.NO_LEAK_CHECK: (
        "Python suites were not checked for leaks (leak_check = true checks them)."
    ),
    NoteKind.POOLS_OFF: "Pool allocators were off for {names} (keep_pools = true keeps them).",
    NoteKind.POOLS_NEEDED: (
        "Some tests passed only with their pool allocators on, so overruns in them may be hidden"
        " (their results have needs_pools set)."
    ),
    NoteKind.POOL_PICKED: (
        "Code in {names} picked a pool allocator after it was turned off, so overruns may be"
        " hidden (those results are incomplete)."
    ),
    NoteKind.SMALL_PADDING: (
        "Some tests of {names} ran out of memory, and were then checked with less padding."
    ),
    NoteKind.ALLOCATION_ORDER_UNCHECKED: (
        "Some tests of {names} were not checked for using memory before its allocation, which"
        " they do only while their pool allocator is off."
    ),
    NoteKind.LIBRARY_KERNELS_LEFT_OUT: (
        "The kernels of PyTorch and of NVIDIA's libraries were left out under {names}"
        " (library_kernels = true checks them)."
    ),
    NoteKind.CONFIGS_LEFT_OUT: (
        "Some autotune configurations of {names} were not launched, and later nights take other"
        ' ones (autotune_configs = "all" launches them all).'
    ),
    NoteKind.UNRECOGNISED_LIBRARY: (
        "The installed version of {names} was not recognised, and was left alone. Its pool and"
        " its autotuner may hide defects."
    ),
    NoteKind.FILTERS_DROPPED: (
        "initcheck checked every kernel: before compute-sanitizer 2026.4, a kernel filter makes"
        " what the other kernels write look uninitialized."
    ),
    NoteKind.UNREADABLE_KERNELS: "The kernels in {names} are known only once launched: {detail}.",
    NoteKind.TOOL_ASSUMED: (
        "A log that does not tell its tool was taken for memcheck's (--tool states it)."
    ),
    NoteKind.UNKNOWN_WRAPPER: (
        "{subject} runs a test binary through an unknown wrapper, and so is one test. To batch"
        " its cases, give a [[suite]] path = {detail}, with the args, env and launcher that the"
        " wrapper would add."
    ),
    NoteKind.WRAPPER_MAY_PASS_ARGUMENTS: (
        "If the wrapper of {subject} passes arguments on, give it as command with"
        ' kind = "{detail}".'
    ),
    NoteKind.ARGUMENTS_ADD_TESTS: (
        "The args for {detail} add tests to {subject} that were not run, such as {names}."
        " To run them, put the args in a [[suite]] of their own."
    ),
    NoteKind.UNUSED_FILTER: "--filter {subject!r} matches no test.",
    NoteKind.UNUSED_OVERRIDE: "[[override]] number {number} ({subject}) matches no test.",
    NoteKind.UNUSED_EXPECTATION: (
        "[[expect]] number {number} ({subject}) matched no error of a passing test."
    ),
    NoteKind.NO_LAUNCHES_FOR_CHANGE: (
        "No earlier run recorded these tests' launches, so all of them run"
        " (`submit --coverage` does)."
    ),
    NoteKind.NO_LAUNCHES_FOR_BUDGET: (
        "No earlier run recorded these tests' launches, so the budget cannot aim at every kernel"
        " (`submit --coverage` does)."
    ),
    NoteKind.EVERY_TEST_RUNS: "Every test runs: {detail}.",
    NoteKind.WHOLE_SUITE_RUNS: "Every test of {subject} runs: {detail}.",
    NoteKind.EVERY_LAUNCHING_TEST_RUNS: (
        "Every test that launches a kernel runs: device code in {names} has changed, and no"
        " kernel's machine code shows where."
    ),
    NoteKind.TOO_LONG_FOR_BUDGET: "Too long for this budget: {tests}.",
    NoteKind.KERNELS_OVER_BUDGET: (
        "Some kernels may be unchecked: the budget did not get through {subject} of {tests} chosen"
        " to launch every kernel."
    ),
    NoteKind.NEEDED_EARLIER_TESTS: (
        "Some tests failed or crashed by themselves, and passed after the tests before them. They"
        " depend on those, or are flaky: {names}."
    ),
    NoteKind.NEEDED_EMPTY_NODE: (
        "Some tests failed beside others, and passed with nothing else on their node (an"
        " [[override]] with alone = true runs them so at once): {names}."
    ),
    NoteKind.CHILD_KILLED: (
        "A signal killed a child process of some tests, which are therefore incomplete (an"
        " [[expect]] rule with that signal as its error accepts that): {names}."
    ),
    NoteKind.SEED: "The sizes were chosen with --seed {number}.",
    NoteKind.LEFT_TO_ORDINARY: "Left to the ordinary sweep, and stored as suppressed: {defects}.",
    NoteKind.NOISE: "Put down to the tests' own data, and stored as suppressed: {defects}.",
    NoteKind.MAY_BE_NOISE: "Could not be told from the tests' own data: {defects} ({names}).",
    NoteKind.GPU_INCIDENT: "{detail}",
    NoteKind.MERGED: "Merged from {names}.",
    NoteKind.EARLIER_TRIES: "Some jobs were retried. What {names} found still counts.",
    NoteKind.BUILT_SEPARATELY: "The jobs of this CI run each made their own build of the commit.",
    NoteKind.OLD_NOTE: "{detail}",
}

_TEMPLATES = _PROBLEMS | _LESS_CHECKING | _REMARKS

#: How many of a note's names its sentence shows.
_NAMES_SHOWN = 20
EXAMPLES_SHOWN = 3


@dataclass(frozen=True)
class Note:
    #: A `NoteKind`, unless a later release wrote it.
    kind: str
    #: What it is about, such as a suite or a run.
    subject: str | None = None
    names: Sequence[str] = ()
    number: int | None = None
    #: A cause, in the words of whatever reported it.
    detail: str | None = None

    def __post_init__(self) -> None:
        # A stored note comes back with a list, and must equal the note that was stored.
        object.__setattr__(self, "names", tuple(self.names or ()))

    @property
    def is_problem(self) -> bool:
        return self.kind in _PROBLEMS

    @property
    def is_less_checking(self) -> bool:
        return self.kind in _LESS_CHECKING

    @property
    def _examples(self) -> str:
        shown = self.names[:EXAMPLES_SHOWN]
        more = (self.number or len(self.names)) - len(shown)
        return ", ".join(shown) + (f" and {more:,} more" if more > 0 else "")

    @property
    def sentence(self) -> str:
        template = _TEMPLATES.get(self.kind, self.kind)
        return template.format(
            subject=self.subject,
            names=listed(self.names, _NAMES_SHOWN),
            number=self.number,
            detail=self.detail or "",
            tests=count(self.number or 0, "test"),
            kernels=count(self.number or 0, "kernel"),
            defects=count(self.number or 0, "defect"),
            examples=self._examples,
            suites=count(len(self.names), "suite"),
        )
