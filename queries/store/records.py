"""The rows of a store. These classes are its schema, which docs/reference/formats.md explains.

A new column or nested field goes last, with a default of None: runs written before it show null,
unless old_runs.py derives a value. A new table is a record in `ROW_TYPES`. Times are UTC.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from enum import StrEnum
from typing import Annotated, Self

from cudasan_batch.workers.model.access import Access, Direction, Miss
from cudasan_batch.workers.model.finding import ApiCall, Finding, Frame, Kind, Record, Severity
from cudasan_batch.workers.model.invocation import Invocation
from cudasan_batch.workers.model.kernel_launch import KernelLaunch
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.variation import Variation

#: A tool, a suite and a test. The test is None for a finding of no single test.
TestId = tuple[str, str, str | None]

Float32 = Annotated[float, "float32"]


class Verdict(StrEnum):
    CLEAN = "clean"
    FINDINGS = "findings"
    NO_CUDA = "no-cuda"
    SKIPPED = "skipped"
    UNCHECKED = "unchecked"


class Attribution(StrEnum):
    CONFIRMED = "confirmed"
    STREAM = "stream"
    BATCH = "batch"


@dataclass(frozen=True, kw_only=True)
class SuppressionUse:
    name: str
    reason: str
    expires: str | None = None
    expired: bool = False
    uses: int = 0
    #: As in the rule.
    fingerprint: str | None = None
    lines: int | None = None


@dataclass(frozen=True, kw_only=True)
class AcceptedLines:
    """On how many lines a defect that is suppressed by its fingerprint may show, and did show."""

    fingerprint: str
    accepted: int
    shown: int


@dataclass(frozen=True, kw_only=True)
class SilenceRule:
    call: str | None = None
    error: str | None = None
    library: str | None = None


@dataclass(frozen=True, kw_only=True)
class TimeSpent:
    part: str
    seconds: float


@dataclass(frozen=True, kw_only=True)
class TuningRow:
    suite: str
    tool: str
    gpu_name: str
    #: Numbers of processes, the chosen one first. There are several only if the run compared them.
    procs: Sequence[int]
    #: The speed at each of them, over the speed of one process.
    speedup: Sequence[float]
    startup_s: float | None = None
    gpu_bytes: float | None = None
    host_bytes: float | None = None
    #: The most processes that the GPU's memory allowed, if it ran out in this run.
    memory_limit: int | None = None


@dataclass(frozen=True, kw_only=True)
class ChosenCount:
    reason: str
    results: int


@dataclass(frozen=True, kw_only=True)
class GateRules:
    """The settings by which a run passes or fails. `merge` applies those of its parts."""

    fail_on: str = "any"
    fail_on_batch_leaks: bool = False
    fail_on_missing_suites: bool = False
    removed_suites: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class Submitted:
    """What a sweep was asked for, as far as running its tests again takes."""

    cwd: str
    #: The settings file, which need not exist.
    config: str
    suites: Sequence[str] = ()
    kind: str | None = None
    python: str | None = None
    timeout: float | None = None
    #: The flags that chose its tests and checks, as `submit` takes them.
    options: Sequence[str] = ()
    #: The arguments that it passed on to every suite.
    args: Sequence[str] | None = None


@dataclass(frozen=True, kw_only=True)
class RunRow:
    run_id: str = ""
    label: str | None = None
    started_at: datetime
    finished_at: datetime | None = None
    status: str = "running"
    source: str | None = None
    git_commit: str | None = None
    git_branch: str | None = None
    root: str | None = None
    filter: str | None = None
    tools: Sequence[str] | None = None
    planned: int | None = None
    exit_code: int | None = None
    baseline: str | None = None
    problems: Sequence[str] | None = None
    notes: Sequence[str] | None = None
    environment: Sequence[str] | None = None
    whole_suites: Sequence[int] | None = None
    suppressions: Sequence[SuppressionUse] | None = None
    timing: Sequence[TimeSpent] | None = None
    tuning: Sequence[TuningRow] | None = None
    #: The fingerprints that failed the gate.
    failing: Sequence[str] | None = None
    fail_on_flaky: bool | None = None
    #: Whether tracked files differed from the commit, or there were untracked source files.
    git_dirty: bool | None = None
    commit_time: datetime | None = None
    #: The number of commits up to it, unless the checkout was shallow.
    commit_depth: int | None = None
    #: Whether it checked a commit of a main branch. None if nothing told.
    on_main: bool | None = None
    #: The globs that named the main branches.
    main_branches: Sequence[str] | None = None
    against: str | None = None
    #: Where it left a main branch, or what `against` stood for.
    base_branch: str | None = None
    base_commit: str | None = None
    base_time: datetime | None = None
    base_depth: int | None = None
    #: A digest of the suites' files and tests.
    content: str | None = None
    #: The suites that the last full run had, and this one lacks.
    missing_suites: Sequence[str] | None = None
    #: Such as "2/3".
    shard: str | None = None
    merged_from: Sequence[str] | None = None
    #: Whether it recorded which kernels each test launched.
    coverage: bool | None = None
    #: With `--budget` or `--changed`: the results that it has no row for, and why it has the rest.
    left_out: int | None = None
    chosen: Sequence[ChosenCount] | None = None
    #: The commit from which `--changed` measured.
    changed_since: str | None = None
    #: A digest of the names of the suites and of all their tests, which shards must agree on.
    listing: str | None = None
    gate: GateRules | None = None
    #: In a shard, the suites that exercised no GPU, although some shard of each must.
    unexercised: Sequence[str] | None = None
    submitted: Submitted | None = None
    #: Every note, problems included. `problems` and `notes` have their sentences, for users' SQL.
    remarks: Sequence[Note] | None = None
    #: Its commit and that commit's latest ancestors, in short, if git had them.
    ancestors: Sequence[str] | None = None
    #: The time after which no ancestor is missing there. None if none is missing at all.
    ancestors_since: datetime | None = None
    #: The first few source files that git neither tracked nor ignored.
    untracked_sources: Sequence[str] | None = None
    #: The suites in which `keep_pools` left the pool allocators on.
    pools_kept: Sequence[str] | None = None
    #: The `[[silence]]` rules.
    silenced: Sequence[SilenceRule] | None = None
    #: The CI run that made it. A retried job belongs to the same one.
    ci_run: str | None = None
    #: What `filter` would be if the run were no shard.
    unsharded_filter: str | None = None
    accepted_lines: Sequence[AcceptedLines] | None = None
    #: Under `--fail-on new`, the keys of the tests that failed as they did in the baseline.
    failed_before: Sequence[int] | None = None
    #: The mode of `--vary`, and the seed with which it chose sizes.
    vary: str | None = None
    seed: int | None = None

    @property
    def problem_notes(self) -> list[Note]:
        return [note for note in self.remarks or () if note.is_problem]

    def notes_of(self, kind: NoteKind) -> list[Note]:
        return [note for note in self.remarks or () if note.kind == kind]

    def with_further_remarks(self, *remarks: Note) -> Self:
        return self.with_remarks([*(self.remarks or ()), *remarks])

    def with_remarks(self, remarks: Iterable[Note]) -> Self:
        """Return this row with these notes in place of its own."""
        unique = list(dict.fromkeys(remarks))
        return replace(
            self,
            remarks=unique,
            problems=[note.sentence for note in unique if note.is_problem],
            notes=[note.sentence for note in unique if not note.is_problem],
        )


@dataclass(slots=True, kw_only=True)
class AttemptRow:
    """One try of one test."""

    outcome: str
    #: What its framework, or the worker, said of how it ended.
    message: str | None = None
    #: Why the sanitizer may have missed a defect during the test.
    unchecked_reason: str | None = None
    #: What the end of its process left unchecked, through no fault of the test.
    missing: str | None = None
    #: The device fault that ended its checks.
    fault: str | None = None
    #: Whether it counts as passed, but stopped at a failure that was expected.
    ended_early: bool = False
    #: CUDA's numbers for the faults and the failed allocations in the driver's log.
    logged_errors: Sequence[int] = ()
    used_cuda: bool = True
    #: Whether it had a process to itself.
    alone: bool = False
    #: How it differed from a usual try. Each is a `Condition`.
    conditions: Sequence[str] = ()
    #: Whether it has a say in the test's outcome. If not, it could only add findings.
    counts: bool = True
    duration_s: float | None = None
    host: str | None = None
    gpu_uuid: str | None = None
    log: str | None = None


@dataclass(slots=True, kw_only=True)
class ResultRow:
    run_id: str = ""
    tool: str
    suite: str
    test: str
    outcome: str
    verdict: Verdict
    complete: bool
    reason: str | None = None
    duration_s: float | None = None
    host: str | None = None
    gpu_uuid: str | None = None
    gpu_name: str | None = None
    driver_version: str | None = None
    cuda_version: str | None = None
    sanitizer_version: str | None = None
    sanitizer_args: str | None = None
    log: str | None = None
    command: str | None = None
    solo_s: Float32 | None = None
    test_key: int = 0
    #: Whether the sanitizer watched it to its end, or to a device fault that it reported.
    checked: bool | None = None
    #: Whether a device fault killed its CUDA context, which explains a failure or a crash.
    faulted: bool | None = None
    #: Whether it failed, crashed or timed out on one try and passed on another.
    flaky: bool | None = None
    #: Whether it failed, even as expected, and so may not have reached all of its kernels.
    ended_early: bool | None = None
    #: The rules that declared errors of it as expected, and whether it handled a lack of memory.
    expected: Sequence[str] | None = None
    #: Whether it failed with its pool allocators off, and passed with them on.
    needs_pools: bool | None = None
    #: Whether it is evidence that a defect which it did not show is not there.
    conclusive: bool | None = None
    #: Whether it failed with no device fault to explain that, which fails its run.
    fails_run: bool | None = None
    #: What repeats it, unless it passed and is complete. `command` is its text, for users' SQL.
    invocation: Invocation | None = None
    #: Every try, in order. None stands for the one usual try that the other columns describe.
    tries: Sequence[AttemptRow] | None = None
    #: Whether it was skipped because the settings say so.
    skip_accepted: bool | None = None
    #: Whether pool allocators were left on, under a tool from which they hide defects.
    pools_kept: bool | None = None
    #: The reason that an `[[override]]` gives for why it may fail.
    known_failure: str | None = None
    #: Whether it failed, crashed or timed out, and nothing but that kept it from being checked.
    own_failure: bool | None = None
    #: Whether it failed or crashed in a try without the sanitizer, if it had such a try.
    fails_without_sanitizer: bool | None = None
    #: If it skipped or was not found with fewer: the GPUs of the node that it was given whole.
    tried_gpus: int | None = None
    #: If it failed beside other tests: whether it failed with nothing else on its node too.
    fails_alone: bool | None = None

    @property
    def id(self) -> TestId:
        return self.tool, self.suite, self.test


@dataclass(slots=True, kw_only=True)
class FindingRow:
    run_id: str = ""
    tool: str
    suite: str
    test: str | None
    fingerprint: str
    fingerprint_version: int
    kind: str
    severity: str
    message: str
    function: str | None = None
    kernel: str | None = None
    file: str | None = None
    line: int | None = None
    occurrences: int = 1
    attribution: Attribution
    suppressed_by: str | None = None
    device_stack: Sequence[Frame] = ()
    host_stack: Sequence[Frame] = ()
    raw: str | None = None
    log: str | None = None
    command: str | None = None
    test_key: int = 0
    #: The closed library of NVIDIA's that it lies wholly inside.
    nvidia_library: str | None = None
    #: In an old run, the fingerprint that the first release gave it.
    fingerprint_v1: str | None = None
    #: The fingerprint of a fault that its test was let run past, and that may be its cause.
    after_fault: str | None = None
    #: The rest of its record, so that nothing needs `raw` again.
    subtype: str | None = None
    other_access: Sequence[Frame] | None = None
    api_call: ApiCall | None = None
    #: What repeats it. `command` is its text, for users' SQL.
    invocation: Invocation | None = None
    #: Why it may be false, if NVIDIA's release notes say so of the sanitizer that printed it.
    known_false_report: str | None = None
    #: The fields of its `Access`.
    access: Direction | None = None
    access_bytes: int | None = None
    distance_bytes: int | None = None
    allocation_bytes: int | None = None
    argument: str | None = None
    miss: Miss | None = None
    block_index: Sequence[int] | None = None
    launch: KernelLaunch | None = None
    allocation_line: int | None = None
    #: In an old run, the fingerprint that the second release gave it, if that was another.
    fingerprint_v2: str | None = None
    #: For a hardware exception, whether its test failed in a try without the sanitizer.
    fails_without_sanitizer: bool | None = None
    #: The ranks that printed it, if a launcher started them and told their numbers.
    ranks: Sequence[int] | None = None
    #: How `--vary` had changed its test.
    variation: Variation | None = None

    def set_access(self, access: Access) -> None:
        self.access = access.direction
        self.access_bytes = access.size
        self.distance_bytes = access.distance
        self.allocation_bytes = access.buffer_size
        self.argument = access.argument
        self.miss = access.miss
        self.block_index = access.block

    def _access(self) -> Access:
        return Access(
            direction=self.access,
            size=self.access_bytes,
            distance=self.distance_bytes,
            buffer_size=self.allocation_bytes,
            argument=self.argument,
            miss=self.miss,
            block=self.block_index and tuple(self.block_index),
        )

    @property
    def finding(self) -> Finding:
        """The finding that this row stores."""
        record = Record(
            kind=Kind(self.kind),
            severity=Severity(self.severity),
            message=self.message,
            subtype=self.subtype or "",
            device_stack=tuple(self.device_stack),
            host_stack=tuple(self.host_stack),
            other_access=tuple(self.other_access or ()),
            api=self.api_call,
            raw=self.raw or "",
            access=self._access(),
            launch=self.launch,
            allocation_line=self.allocation_line,
            variation=self.variation,
        )
        return Finding(
            record=record,
            fingerprint=self.fingerprint,
            function=self.function,
            kernel=self.kernel,
            file=self.file,
            line=self.line,
            after_fault=self.after_fault,
            fails_without_sanitizer=self.fails_without_sanitizer,
            ranks=tuple(self.ranks or ()),
        )

    @property
    def id(self) -> TestId:
        return self.tool, self.suite, self.test

    @property
    def site(self) -> tuple[TestId, str, int | None]:
        """A run has one row for each."""
        return self.id, self.fingerprint, self.line

    @property
    def is_process_leak(self) -> bool:
        """A leak that comes once in every process, whichever tests it runs."""
        return (self.test, self.kind, self.severity) == (None, "leak", "warning")


@dataclass(slots=True, kw_only=True)
class LaunchListRow:
    """What one test launched, or one process outside its tests. The lists run in step."""

    run_id: str = ""
    tool: str
    suite: str
    test: str | None
    test_key: int = 0
    #: As in its result.
    checked: bool
    #: Whether the test ran to its end, so that no kernel of it is missing here.
    complete: bool
    kernel_keys: Sequence[int]
    counts: Sequence[int]
    #: A bit for each class of grid and of block, which `shape_bits` sets.
    shapes: Sequence[int]
    #: The launches that a filter kept from being checked, which `counts` leaves out.
    excluded: Sequence[int] | None = None


@dataclass(slots=True, kw_only=True)
class KernelRow:
    """A kernel in one of the project's files or, with no `library`, one that was launched."""

    run_id: str = ""
    kernel_key: int
    #: With its template arguments and parameters, and without them.
    kernel: str
    function: str
    symbol: str
    library: str | None = None
    #: Those that load the library.
    suites: Sequence[str] | None = None
    file: str | None = None
    line: int | None = None
    #: Of its machine code.
    digest: str | None = None


ROW_TYPES: dict[str, type] = {
    "runs": RunRow,
    "results": ResultRow,
    "findings": FindingRow,
    "launch_lists": LaunchListRow,
    "kernels": KernelRow,
}
