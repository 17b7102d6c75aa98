"""Results, findings and launches, as rows of the store."""

from collections.abc import Iterable, Sequence

from cudasan_batch.orchestrator.judge.facts import AttributedFinding
from cudasan_batch.orchestrator.judge.results import Result
from cudasan_batch.orchestrator.settings.rules import Suppressions
from cudasan_batch.queries.store.layout import kernel_key
from cudasan_batch.queries.store.records import (
    AttemptRow,
    Attribution,
    FindingRow,
    KernelRow,
    LaunchListRow,
    ResultRow,
)
from cudasan_batch.workers.model.attempt import (
    BAD_OUTCOMES,
    Attempt,
    Condition,
    Observation,
    Occurrence,
    ProcessInfo,
)
from cudasan_batch.workers.model.finding import Kind, Severity
from cudasan_batch.workers.model.launches import Launched, Launches
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.sanitizer.demangle import name_of_kernel
from cudasan_batch.workers.sanitizer.follow_on import is_fault
from cudasan_batch.workers.sanitizer.identity import FINGERPRINT_VERSION
from cudasan_batch.workers.sanitizer.ownership import nvidia_library
from cudasan_batch.workers.sanitizer.releases import known_false_report


def as_printed(occurrence: Occurrence, test: str | None) -> AttributedFinding:
    """Attribute a finding by when it was printed: during this test, or else outside any."""
    attribution = Attribution.STREAM if test else Attribution.BATCH
    return AttributedFinding(occurrence.finding, occurrence.count, attribution)


def finding_row(
    tool: str, suite: str, test: str | None, found: AttributedFinding, rules: Suppressions
) -> FindingRow:
    finding = found.finding
    record = finding.record
    is_process_leak = found.per_process and record.kind is Kind.LEAK
    row = FindingRow(
        tool=tool,
        suite=suite,
        test=test,
        fingerprint=finding.fingerprint,
        fingerprint_version=FINGERPRINT_VERSION,
        kind=record.kind,
        severity=Severity.WARNING if is_process_leak else record.severity,
        message=record.message,
        function=finding.function,
        kernel=finding.kernel,
        file=finding.file,
        line=finding.line,
        occurrences=found.count,
        attribution=found.attribution,
        suppressed_by=rules.rule_for(finding, suite, test),
        device_stack=record.device_stack,
        host_stack=record.host_stack,
        raw=record.raw,
        nvidia_library=nvidia_library(record),
        after_fault=finding.after_fault,
        subtype=record.subtype,
        other_access=record.other_access or None,
        api_call=record.api,
        launch=record.launch,
        allocation_line=record.allocation_line,
        ranks=finding.ranks or None,
        variation=record.variation,
    )
    row.set_access(record.access)
    if found.batch:
        row.log = found.batch.log
        row.known_false_report = known_false_report(found.batch.worker.sanitizer_version, finding)
    return row


def folded(findings: Iterable[FindingRow]) -> list[FindingRow]:
    """Return one row for each result, fingerprint and line."""
    rows: dict[object, FindingRow] = {}
    for row in findings:
        first = rows.setdefault(row.site, row)
        if first is not row:
            first.occurrences += row.occurrences
    return list(rows.values())


def _is_own_failure(result: Result) -> bool:
    """Tell whether a test keeps its run from passing only by its failure, crash or time-out."""
    if result.checked:
        return result.fails_run
    attempt = result.attempt
    observed = attempt.observed
    if observed.outcome not in BAD_OUTCOMES or attempt.missing or attempt.process.flooded:
        return False
    # A fault that the sanitizer did not report is a defect of which no finding tells.
    if observed.fault and not any(is_fault(row.finding.record) for row in result.findings):
        return False
    # Any loss of checking before its end would have given the reason.
    return observed.unchecked_reason in (None, observed.reason)


def result_row(tool: str, suite: str, test: str, result: Result) -> ResultRow:
    attempt = result.attempt
    row = ResultRow(
        tool=tool,
        suite=suite,
        test=test,
        outcome=attempt.observed.outcome,
        verdict=result.verdict,
        complete=result.complete,
        reason=result.reason,
        checked=result.checked,
        faulted=bool(attempt.observed.fault),
        flaky=result.flaky,
        ended_early=result.ended_early,
        expected=result.expected or None,
        needs_pools=result.needs_pools,
        conclusive=result.conclusive,
        fails_run=result.fails_run,
        fails_without_sanitizer=result.fails_without_sanitizer,
        own_failure=_is_own_failure(result),
        log=attempt.process.log,
    )
    if worker := attempt.process.worker:
        row.host = worker.host
        row.gpu_uuid = worker.gpu.uuid
        row.gpu_name = worker.gpu.name
        row.driver_version = worker.gpu.driver_version
        row.cuda_version = worker.gpu.cuda_version
        row.sanitizer_version = worker.sanitizer_version
        row.sanitizer_args = " ".join(attempt.process.flags)
    if attempt.solo_seconds is not None:
        row.duration_s = attempt.observed.seconds
        row.solo_s = attempt.solo_seconds
    return row


def _attempt_row(attempt: Attempt) -> AttemptRow:
    observed = attempt.observed
    process = attempt.process
    return AttemptRow(
        outcome=observed.outcome,
        message=observed.reason,
        unchecked_reason=observed.unchecked_reason,
        missing=attempt.missing,
        fault=observed.fault,
        ended_early=observed.ended_early,
        logged_errors=observed.logged_errors,
        used_cuda=process.used_cuda,
        alone=process.alone,
        conditions=sorted(process.conditions),
        counts=attempt.counts,
        duration_s=observed.seconds or None,
        host=process.host,
        gpu_uuid=process.gpu_uuid,
        log=process.log,
    )


def attempt_of(row: AttemptRow) -> Attempt:
    """Return the attempt that a row stores, for a run that is resumed."""
    observed = Observation(
        outcome=Outcome(row.outcome),
        seconds=row.duration_s or 0.0,
        reason=row.message,
        unchecked_reason=row.unchecked_reason,
        fault=row.fault,
        ended_early=row.ended_early,
        logged_errors=tuple(row.logged_errors),
    )
    process = ProcessInfo(
        conditions=frozenset(map(Condition, row.conditions)),
        alone=row.alone,
        used_cuda=row.used_cuda,
        host=row.host,
        gpu_uuid=row.gpu_uuid,
        log=row.log,
    )
    return Attempt(observed, process, row.missing, row.counts)


def tries_of(attempts: Sequence[Attempt]) -> list[AttemptRow] | None:
    """Return the rows of a test's tries, or None if its result's own columns say it all.

    That is so for nearly every test, and halves what a large sweep writes.
    """
    if len(attempts) == 1:
        attempt = attempts[0]
        observed = attempt.observed
        unusual_process = attempt.process.alone or attempt.process.conditions
        if not (unusual_process or attempt.missing or observed.troubled or observed.logged_errors):
            return None
    return [_attempt_row(attempt) for attempt in attempts]


class LaunchRows:
    """Gathers the rows of launches, and of the kernels that they name, until they are taken."""

    def __init__(self) -> None:
        self._keys_by_symbol: dict[str, int] = {}
        self._lists: list[LaunchListRow] = []
        self._kernels: list[KernelRow] = []

    def _add_kernel(self, symbol: str) -> int:
        """Add a row for a kernel that is launched for the first time, and return its key."""
        kernel, function = name_of_kernel(symbol)
        key = kernel_key(kernel)
        self._keys_by_symbol[symbol] = key
        self._kernels.append(
            KernelRow(kernel_key=key, kernel=kernel, function=function, symbol=symbol)
        )
        return key

    def _row(self, tool: str, suite: str, launches: Launches, *, checked: bool) -> LaunchListRow:
        kernels: dict[int, Launched] = {}
        for symbol, each in launches.items():
            key = self._keys_by_symbol.get(symbol) or self._add_kernel(symbol)
            # Static kernels of several files may share a name, and so a key.
            kernels[key] = kernels[key] + each if key in kernels else each
        excluded = [each.excluded for each in kernels.values()]
        return LaunchListRow(
            tool=tool,
            suite=suite,
            test=None,
            checked=checked,
            complete=checked,
            kernel_keys=list(kernels),
            counts=[each.count for each in kernels.values()],
            shapes=[each.shapes for each in kernels.values()],
            excluded=excluded if any(excluded) else None,
        )

    def add_test(self, result: ResultRow, launches: Launches | None) -> None:
        """Add a test's row. An empty one tells that it launched nothing, and was recorded."""
        row = self._row(result.tool, result.suite, launches or {}, checked=bool(result.checked))
        row.test = result.test
        row.complete = result.complete and not result.ended_early
        self._lists.append(row)

    def add_outside(
        self, tool: str, suite: str, launches: Launches | None, *, checked: bool
    ) -> None:
        if launches:
            self._lists.append(self._row(tool, suite, launches, checked=checked))

    def take(self) -> dict[str, Sequence[object]]:
        """Return the rows gathered since the last call, by table."""
        if not self._lists:
            return {}
        tables: dict[str, Sequence[object]] = {
            "launch_lists": self._lists,
            "kernels": self._kernels,
        }
        self._lists = []
        self._kernels = []
        return tables
