"""The sentences that qualify a run's verdict, give its reasons, and name its commits."""

from collections.abc import Iterator, Mapping, Sequence

from cudasan_batch.queries.history.branches import base_runs
from cudasan_batch.queries.history.changes import Status
from cudasan_batch.queries.read.defects import Defect
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import ResultRow, RunRow
from cudasan_batch.workers.model.note import EXAMPLES_SHOWN, NoteKind
from cudasan_batch.workers.model.wording import count, listed, short_commit, shortened

from .result_groups import Category

UNFINISHED = "the run has not finished"
UNEXPLAINED_FAILURE = "failed with no device fault to explain it"

_FILTER_LENGTH = 80


# The conditions of a verdict.


def less_checking(run: RunRow) -> list[str]:
    return [note.sentence for note in run.remarks or () if note.is_less_checking]


def _were(number: int, noun: str) -> str:
    return f"{count(number, noun)} {'was' if number == 1 else 'were'}"


def _test_names(results: Sequence[ResultRow]) -> list[str]:
    return [test for _, test in dict.fromkeys((row.suite, row.test) for row in results)]


def flaky(results: Sequence[ResultRow]) -> Iterator[str]:
    tests = _test_names(results)
    if tests:
        yield f"{_were(len(tests), 'test')} flaky ({listed(tests, EXAMPLES_SHOWN)})"


def needed_earlier_tests(run: RunRow) -> Iterator[str]:
    notes = run.notes_of(NoteKind.NEEDED_EARLIER_TESTS)
    tests = sorted({test for note in notes for test in note.names})
    if tests:
        examples = listed(tests, EXAMPLES_SHOWN)
        yield f"{count(len(tests), 'test')} passed only after the earlier tests ({examples})"


def excused(results: Sequence[ResultRow]) -> Iterator[str]:
    tests = _test_names(results)
    if tests:
        yield f"{_were(len(tests), 'failing test')} passed over ({listed(tests, EXAMPLES_SHOWN)})"


def left_out(run: RunRow) -> Iterator[str]:
    choices = []
    if run.filter:
        choices.append(shortened(run.filter, _FILTER_LENGTH))
    if run.shard and not any(f"shard {run.shard}" in choice for choice in choices):
        choices.append(f"shard {run.shard}")
    if run.left_out:
        choices.append(f"{count(run.left_out, 'result')} left out")
    if choices:
        yield f"only a part of the tests ran ({', '.join(choices)})"
    if run.notes_of(NoteKind.CONFIGS_LEFT_OUT):
        yield "only some autotune configurations were launched"


def passed_over(defects: Sequence[Defect]) -> Iterator[str]:
    leaks = [defect for defect in defects if defect.is_process_leak]
    others = [defect for defect in defects if not defect.is_process_leak]
    all_known = all(defect.status is Status.PERSISTING for defect in others)
    numbers = {
        "known defect" if all_known else "defect": len(others),
        "per-process leak": len(leaks),
    }
    for noun, number in numbers.items():
        if number:
            yield f"{_were(number, noun)} passed over"


def still_open(unseen: Sequence[Defect]) -> Iterator[str]:
    """Tell of the earlier defects that a run neither showed nor proved to be fixed."""
    number = sum(each.status is Status.NOT_CHECKED and not each.suppressed_by for each in unseen)
    if number:
        yield f"{_were(number, 'earlier defect')} not shown to be fixed"


# Why a run did not pass.


def failure_reasons(run: RunRow, failing: int, results: Mapping[Category, int]) -> Iterator[str]:
    """Say why a run did not pass. `failing` counts defects, and `results` counts results."""
    if failing:
        yield f"{count(failing, 'defect')} {'fails' if failing == 1 else 'fail'} the run"
    if results[Category.UNCHECKED]:
        yield f"{_were(results[Category.UNCHECKED], 'result')} unchecked"
    if results[Category.FAILED]:
        yield f"{count(results[Category.FAILED], 'result')} {UNEXPLAINED_FAILURE}"
    if results[Category.FLAKY] and run.fail_on_flaky:
        yield f"{_were(results[Category.FLAKY], 'result')} flaky, and fail_on_flaky is set"
    if run.status == "running":
        yield UNFINISHED
    yield from problems(run)


def problems(run: RunRow) -> list[str]:
    lines = [note.sentence for note in run.problem_notes]
    if run.status == "interrupted" and run.source == "sweep":
        lines.append(f"unfinished: `cudasan-batch resume {run.run_id}` runs the rest")
    return lines


# The commits that a run checked.


def _previous_commit(store: Store, run: RunRow) -> str | None:
    """Return the commit of the last run that this one is compared with."""
    baseline = [each for each in store.runs if each.run_id == run.baseline]
    for earlier in reversed(baseline or base_runs(store, run)):
        if earlier.git_commit:
            return earlier.git_commit
    return run.base_commit


def commits(store: Store, run: RunRow) -> str | None:
    if not run.git_commit:
        return None
    previous = _previous_commit(store, run)
    if previous and previous != run.git_commit:
        line = f"Commits {short_commit(previous)}..{short_commit(run.git_commit)}"
    else:
        line = f"Commit {short_commit(run.git_commit)}"
    if run.git_branch:
        line += f" on {run.git_branch}"
    if run.git_dirty:
        line += ", with uncommitted changes"
    return line
