"""The notes at the foot of a report."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from enum import Enum, auto

from cudasan_batch.queries.store.records import RunRow, TimeSpent, TuningRow
from cudasan_batch.workers.model.note import NoteKind
from cudasan_batch.workers.model.wording import count, duration, listed

_TESTS_NAMED = 20
_SUITES_IN_A_NOTE = 2
_WALL_CLOCK_PARTS = ("start-up", "sweep", "shutdown")
_IDLE_CORES = "idle cores"


class Topic(Enum):
    """The notes on these are the same every night, so a short report may leave them out."""

    POOLS = auto()
    LEAKS = auto()
    TIME = auto()


_TOPICS: dict[str, Topic] = {NoteKind.POOLS_OFF: Topic.POOLS, NoteKind.NO_LEAK_CHECK: Topic.LEAKS}


def passing_again(tests: Sequence[str]) -> Iterator[str]:
    if tests:
        names = listed(tests, _TESTS_NAMED)
        yield f"{count(len(tests), 'test')} with known_failure passed, and may not need it: {names}"


def notes(run: RunRow, topics: Container[Topic]) -> list[str]:
    """Return the notes on these topics, and all that have no topic."""
    lines = []
    if run.source == "replay":
        lines.append("This run replayed recordings. No GPU was used.")
    for note in run.remarks or ():
        is_said_above = note.is_problem or note.is_less_checking
        is_wanted = note.kind not in _TOPICS or _TOPICS[note.kind] in topics
        if is_wanted and not is_said_above:
            lines.append(note.sentence)
    lines += _idle_suppressions(run)
    if Topic.TIME in topics:
        lines.append(" ".join(_timing(run.timing or ())))
        lines.append(" ".join(_concurrency(run.tuning or ())))
    return [line for line in lines if line]


def _idle_suppressions(run: RunRow) -> Iterator[str]:
    """Yield a note for each rule that has expired, or that a whole run did not use.

    An unused rule may still be needed for other suites, or under another tool.
    """
    ran_every_test = not (run.filter or run.vary) and run.status == "finished"
    tools = ", ".join(run.tools or ())
    for rule in run.suppressions or ():
        if rule.expired:
            yield f"Expired suppression (on {rule.expires}): {rule.name}"
        elif ran_every_test and not rule.uses:
            yield f"Unused suppression (by these suites under {tools}): {rule.name}"


def _timing(timing: Sequence[TimeSpent]) -> Iterator[str]:
    wall_clock = [each for each in timing if each.part in _WALL_CLOCK_PARTS]
    if wall_clock:
        times = ", ".join(f"{each.part} {duration(each.seconds)}" for each in wall_clock)
        yield f"Time: {times}."
    in_processes = [each for each in timing if each.part not in (*_WALL_CLOCK_PARTS, _IDLE_CORES)]
    total = sum(each.seconds for each in in_processes)
    if total:
        shares = ", ".join(f"{each.part} {each.seconds / total:.0%}" for each in in_processes)
        yield f"In the processes: {shares}."
    seconds = {each.part: each.seconds for each in timing}
    if _IDLE_CORES in seconds and seconds["sweep"]:
        idle = seconds[_IDLE_CORES] / seconds["sweep"]
        yield f"Cores without a process: {idle:.1f} on average."


def _concurrency(rows: Sequence[TuningRow]) -> Iterator[str]:
    chosen = [(row.procs[0], row) for row in rows if row.procs]
    if chosen:
        yield f"Processes per GPU: {_suites_by_processes(chosen)}."
    limits = [(row.memory_limit, row) for row in rows if row.memory_limit]
    if limits:
        yield f"GPU memory allowed at most {_suites_by_processes(limits)}."


def _suites_by_processes(pairs: Iterable[tuple[int, TuningRow]]) -> str:
    suites: dict[int, set[str]] = defaultdict(set)
    for processes, row in pairs:
        suites[processes].add(f"{row.suite} ({row.tool})")
    return "; ".join(
        f"{processes} for {listed(sorted(suites[processes]), _SUITES_IN_A_NOTE)}"
        for processes in sorted(suites, reverse=True)
    )
