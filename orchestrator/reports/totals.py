"""A run's totals. The parts of each line add up to its first number."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from cudasan_batch.queries.history.changes import Change, Status
from cudasan_batch.queries.read.runs import BriefResult, ResultCount, RunDefect
from cudasan_batch.queries.store.records import RunRow, Verdict
from cudasan_batch.workers.model.wording import count

_VERDICTS = (Verdict.CLEAN, Verdict.FINDINGS, Verdict.UNCHECKED, Verdict.NO_CUDA, Verdict.SKIPPED)


def counted_as(result: ResultCount | BriefResult) -> Verdict:
    """An unchecked result with findings counts once, as unchecked."""
    return result.verdict if result.checked else Verdict.UNCHECKED


def by_verdict(counts: Iterable[ResultCount]) -> dict[Verdict, int]:
    verdicts: Counter[Verdict] = Counter()
    for each in counts:
        verdicts[counted_as(each)] += each.results
    return {verdict: verdicts[verdict] for verdict in _VERDICTS if verdicts[verdict]}


def result_lines(run: RunRow, counts: Sequence[ResultCount], failed: int) -> Iterator[str]:
    verdicts = by_verdict(counts)
    parts = {verdict: f"{number:,} {verdict}" for verdict, number in verdicts.items()}
    if both := sum(c.results for c in counts if c.verdict == Verdict.FINDINGS and not c.checked):
        parts[Verdict.UNCHECKED] += f" ({both:,} with findings)"
    total, planned = sum(verdicts.values()), run.planned or 0
    of = f" of {planned:,} planned" if planned > total else ""
    yield count(total, "result") + of + (f": {', '.join(parts.values())}" if parts else "")
    if incomplete := sum(each.results for each in counts if not each.complete):
        yield f"{incomplete:,} incomplete, where a further defect may be hidden"
    if failed:
        yield f"{failed:,} failed with no device fault to explain it"
    if flaky := sum(each.results for each in counts if each.flaky):
        yield f"{flaky:,} flaky" + ", which fails the run" * bool(run.fail_on_flaky)


def _by_status(statuses: Iterable[Status]) -> str:
    numbers = Counter(statuses)
    parts = [f"{numbers[status]:,} {status}" for status in Status if numbers[status]]
    return f" ({', '.join(parts)})" if parts else ""


def defect_lines(
    defects: Sequence[RunDefect], statuses: Mapping[str, Status], unseen: Sequence[Change]
) -> Iterator[str]:
    active = [defect for defect in defects if not defect.suppressed_by]
    suppressed = len(defects) - len(active)
    yield (
        count(len(active), "defect")
        + _by_status(statuses[defect.fingerprint] for defect in active)
        + (f", and {suppressed:,} suppressed" if suppressed else "")
    )
    if inside := sum(bool(defect.nvidia_library) for defect in active):
        yield f"{inside:,} of the defects inside NVIDIA's libraries"
    if unseen:
        parts = _by_status(change.status for change in unseen)
        yield f"{count(len(unseen), 'earlier defect')} not seen{parts}"
