"""The remarks at the foot of a report."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from cudasan_batch.queries.store.records import RunRow, TimeSpent, TuningRow
from cudasan_batch.workers.model.wording import duration, listed

_WALL_CLOCK = ("start-up", "sweep", "shutdown")
_SUITES_NAMED = 2


def _timing(timing: Sequence[TimeSpent]) -> Iterator[str]:
    if wall := [f"{t.part} {duration(t.seconds)}" for t in timing if t.part in _WALL_CLOCK]:
        yield f"Time: {', '.join(wall)}."
    inside = [each for each in timing if each.part not in _WALL_CLOCK]
    if total := sum(each.seconds for each in inside):
        shares = ", ".join(f"{each.part} {each.seconds / total:.0%}" for each in inside)
        yield f"In the processes: {shares}."


def _by_level(levels: Iterable[tuple[int, TuningRow]]) -> str:
    suites: dict[int, set[str]] = defaultdict(set)
    for level, row in levels:
        suites[level].add(f"{row.suite} ({row.tool})")
    groups = sorted(suites.items(), reverse=True)
    return "; ".join(f"{n} for {listed(sorted(names), _SUITES_NAMED)}" for n, names in groups)


def _tuning(rows: Sequence[TuningRow]) -> Iterator[str]:
    if levels := _by_level((row.procs[0], row) for row in rows if row.procs):
        yield f"Processes per GPU: {levels}."
    if limits := _by_level((row.memory_limit, row) for row in rows if row.memory_limit):
        yield f"GPU memory allowed at most {limits}."


def run_notes(run: RunRow) -> list[str]:
    notes = list(run.notes or [])
    if run.source == "replay":
        notes.insert(0, "This run replayed recordings. No GPU was used.")
    for rule in run.suppressions or []:
        if rule.expired:
            notes.append(f"Expired suppression (on {rule.expires}): {rule.name}")
        elif not rule.uses:
            notes.append(f"Unused suppression: {rule.name}")
    lines = " ".join(_timing(run.timing or [])), " ".join(_tuning(run.tuning or []))
    return [*notes, *filter(None, lines)]
