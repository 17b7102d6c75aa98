"""The totals of a run's results and defects. The parts of each line add up to its first number."""

from collections import Counter
from collections.abc import Iterable, Sequence

from cudasan_batch.queries.history.changes import Status
from cudasan_batch.queries.read.defects import Defect
from cudasan_batch.queries.read.runs import BriefResult, ResultCount
from cudasan_batch.queries.store.records import RunRow, Verdict
from cudasan_batch.workers.model.wording import count

from .sentences import UNEXPLAINED_FAILURE

_VERDICTS = (Verdict.CLEAN, Verdict.FINDINGS, Verdict.UNCHECKED, Verdict.NO_CUDA, Verdict.SKIPPED)


def counted_as(result: ResultCount | BriefResult) -> Verdict:
    """Return the verdict under which a result is counted. Unchecked wins over findings."""
    return result.verdict if result.checked else Verdict.UNCHECKED


def verdict_counts(counts: Iterable[ResultCount]) -> dict[Verdict, int]:
    numbers: Counter[Verdict] = Counter()
    for each in counts:
        numbers[counted_as(each)] += each.results
    return {verdict: numbers[verdict] for verdict in _VERDICTS if numbers[verdict]}


def _results_by_verdict(run: RunRow, counts: Sequence[ResultCount]) -> str:
    numbers = verdict_counts(counts)
    parts = {verdict: f"{number:,} {verdict}" for verdict, number in numbers.items()}
    if Verdict.FINDINGS in numbers:
        parts[Verdict.FINDINGS] = f"{numbers[Verdict.FINDINGS]:,} with findings"
    unchecked_with_findings = sum(
        each.results for each in counts if each.verdict == Verdict.FINDINGS and not each.checked
    )
    if unchecked_with_findings:
        parts[Verdict.UNCHECKED] += f" ({unchecked_with_findings:,} with findings)"
    total = sum(numbers.values())
    line = count(total, "result")
    if run.planned and run.planned > total:
        line += f" of {run.planned:,} planned"
    if parts:
        line += f": {', '.join(parts.values())}"
    return line


def result_totals(run: RunRow, counts: Sequence[ResultCount], failed: int) -> list[str]:
    incomplete = sum(each.results for each in counts if each.checked and not each.complete)
    flaky = sum(each.results for each in counts if each.flaky)
    lines = [_results_by_verdict(run, counts)]
    if incomplete:
        lines.append(f"{incomplete:,} incomplete, where a further defect may be hidden")
    if failed:
        lines.append(f"{failed:,} {UNEXPLAINED_FAILURE}")
    if flaky:
        consequence = ", which fails the run" if run.fail_on_flaky else ""
        lines.append(f"{flaky:,} flaky{consequence}")
    return lines


def _by_status(defects: Sequence[Defect]) -> str:
    numbers = Counter(defect.status for defect in defects)
    parts = [f"{numbers[status]:,} {status}" for status in Status if numbers[status]]
    return f" ({', '.join(parts)})" if parts else ""


def defect_totals(seen: Sequence[Defect], unseen: Sequence[Defect]) -> list[str]:
    unsuppressed = [defect for defect in seen if not defect.suppressed_by]
    suppressed = len(seen) - len(unsuppressed)
    in_libraries = sum(1 for defect in unsuppressed if defect.nvidia_library)
    first_line = count(len(unsuppressed), "defect") + _by_status(unsuppressed)
    if suppressed:
        first_line += f", and {suppressed:,} suppressed"
    lines = [first_line]
    if in_libraries:
        lines.append(f"{in_libraries:,} of the defects inside NVIDIA's libraries")
    if unseen:
        lines.append(f"{count(len(unseen), 'earlier defect')} not seen{_by_status(unseen)}")
    return lines
