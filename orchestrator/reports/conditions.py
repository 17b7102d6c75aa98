"""What a passing run does not vouch for. Each phrase can follow "Passed, but"."""

from collections.abc import Iterator, Mapping, Sequence

from cudasan_batch.queries.history.changes import Status
from cudasan_batch.queries.read.runs import RunDefect
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.wording import count, shortened

_FILTER_SHOWN = 80


def left_out(run: RunRow) -> Iterator[str]:
    chosen = [shortened(run.filter, _FILTER_SHOWN)] if run.filter else []
    if run.shard and f"shard {run.shard}" not in "".join(chosen):
        chosen.append(f"shard {run.shard}")
    if run.left_out:
        chosen.append(f"{count(run.left_out, 'result')} left out")
    if chosen:
        yield f"only a part of the tests ran ({', '.join(chosen)})"


def _were(number: int, noun: str) -> str:
    return f"{count(number, noun)} {'was' if number == 1 else 'were'} passed over"


def passed_over(
    run: RunRow, defects: Sequence[RunDefect], statuses: Mapping[str, Status]
) -> Iterator[str]:
    """`defects` are the unsuppressed ones of a run that passed."""
    own = [defect for defect in defects if not defect.is_process_leak]
    if any(statuses[defect.fingerprint] is not Status.PERSISTING for defect in own):
        yield _were(len(own), "defect")
    elif own:
        yield _were(len(own), "known defect")
    if leaks := len(defects) - len(own):
        yield _were(leaks, "per-process leak")
