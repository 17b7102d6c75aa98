"""Results, findings and launches, as rows of the store."""

from collections.abc import Iterable, Sequence

from cudasan_batch.orchestrator.judge.facts import AttributedFinding
from cudasan_batch.orchestrator.judge.results import Judgement
from cudasan_batch.orchestrator.settings.rules import Suppressions
from cudasan_batch.queries.store.layout import kernel_key
from cudasan_batch.queries.store.records import FindingRow, KernelRow, LaunchListRow, ResultRow
from cudasan_batch.workers.model.finding import Kind, Severity
from cudasan_batch.workers.model.launches import Launched, Launches
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.sanitizer.demangle import name_of_kernel
from cudasan_batch.workers.sanitizer.identity import FINGERPRINT_VERSION
from cudasan_batch.workers.sanitizer.ownership import nvidia_library


def finding_row(
    tool: str, suite: str, test: str | None, found: AttributedFinding, rules: Suppressions
) -> FindingRow:
    finding, record = found.finding, found.finding.record
    process_leak = found.per_process and record.kind is Kind.LEAK
    return FindingRow(
        tool=tool,
        suite=suite,
        test=test,
        fingerprint=finding.fingerprint,
        fingerprint_version=FINGERPRINT_VERSION,
        kind=record.kind,
        severity=Severity.WARNING if process_leak else record.severity,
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
        log=found.batch.log if found.batch else None,
        nvidia_library=nvidia_library(record),
        fingerprint_v1=finding.fingerprint_v1,
        after_fault=finding.after_fault,
        subtype=record.subtype,
        other_access=record.other_access or None,
        api_call=record.api,
    )


def folded(findings: Iterable[FindingRow]) -> list[FindingRow]:
    """One row for each result, fingerprint and line."""
    rows: dict[object, FindingRow] = {}
    for row in findings:
        if (first := rows.setdefault(row.site, row)) is not row:
            first.occurrences += row.occurrences
    return list(rows.values())


def result_row(tool: str, suite: str, test: str, judgement: Judgement) -> ResultRow:
    observed, batch = judgement.attempt.observed, judgement.attempt.batch
    row = ResultRow(
        tool=tool,
        suite=suite,
        test=test,
        outcome=observed.outcome,
        verdict=judgement.verdict,
        complete=judgement.complete,
        reason=judgement.reason,
        checked=judgement.checked,
        faulted=bool(observed.fault),
        flaky=judgement.flaky,
        ended_early=observed.ended_early or observed.outcome is Outcome.FAILED,
        expected=judgement.expected or None,
        needs_pools=judgement.needs_pools,
    )
    row.conclusive = row.complete and not row.ended_early and row.verdict in ("clean", "findings")
    row.fails_run = row.outcome == Outcome.FAILED and not row.faulted
    if batch:
        worker, gpu = batch.worker, batch.worker.gpu
        row.host, row.gpu_uuid, row.gpu_name = worker.host, gpu.uuid, gpu.name
        row.driver_version, row.cuda_version = gpu.driver_version, gpu.cuda_version
        row.sanitizer_version = worker.sanitizer_version
        row.sanitizer_args, row.log = " ".join(batch.process.flags), batch.log
    if batch and test in batch.process.tests and observed.outcome is not Outcome.NOT_RUN:
        row.duration_s, row.solo_s = observed.seconds, batch.solo_seconds(test)
    return row


class LaunchRows:
    """Gathers rows until they are taken."""

    def __init__(self) -> None:
        self._keys: dict[str, int] = {}
        self._lists: list[LaunchListRow] = []
        self._kernels: list[KernelRow] = []

    def _key(self, symbol: str) -> int:
        kernel, function = name_of_kernel(symbol)
        self._keys[symbol] = key = kernel_key(kernel)
        self._kernels.append(
            KernelRow(kernel_key=key, kernel=kernel, function=function, symbol=symbol)
        )
        return key

    def _row(self, tool: str, suite: str, launches: Launches, checked: bool) -> LaunchListRow:
        """Static kernels of several files may share a name."""
        kernels: dict[int, Launched] = {}
        for symbol, each in launches.items():
            key = self._keys.get(symbol) or self._key(symbol)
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
        """A test that launched nothing has a row too, which tells it from one with no record."""
        row = self._row(result.tool, result.suite, launches or {}, bool(result.checked))
        row.test, row.complete = result.test, result.complete and not result.ended_early
        self._lists.append(row)

    def add_outside(self, tool: str, suite: str, launches: Launches | None, checked: bool) -> None:
        if launches:
            self._lists.append(self._row(tool, suite, launches, checked))

    def take(self) -> dict[str, Sequence[object]]:
        lists, kernels, self._lists, self._kernels = self._lists, self._kernels, [], []
        return {"launch_lists": lists, "kernels": kernels} if lists else {}
