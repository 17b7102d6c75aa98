"""The sentences about a whole run that every report shares."""

import shlex
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from cudasan_batch.orchestrator.judge.gate import outgrown_rules
from cudasan_batch.queries.history.branches import base_runs, has_main_history, other_jobs
from cudasan_batch.queries.history.changes import Status
from cudasan_batch.queries.read.defects import Defect
from cudasan_batch.queries.read.runs import BriefResult, ResultCount
from cudasan_batch.queries.store.layout import run_directory
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import ResultRow, RunRow, Verdict
from cudasan_batch.queries.store.transfer import awaits_upload
from cudasan_batch.workers.model.note import EXAMPLES_SHOWN, NoteKind
from cudasan_batch.workers.model.wording import count, listed, shortened

from .formatting import short_commit

_FILTER_LENGTH = 80
_NAMES_IN_A_NOTE = 20
_VERDICTS = (Verdict.CLEAN, Verdict.FINDINGS, Verdict.UNCHECKED, Verdict.NO_CUDA, Verdict.SKIPPED)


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


# Problems, and the notes at the top of a report.


def failure_reasons(run: RunRow, failing: int, results: Mapping[str, int]) -> Iterator[str]:
    """Say why a run did not pass. `results` has the number in each category of `to_look_at`."""
    if failing:
        yield f"{count(failing, 'defect')} {'fails' if failing == 1 else 'fail'} the run"
    if results["unchecked"]:
        yield f"{_were(results['unchecked'], 'result')} unchecked"
    if results["failed"]:
        yield f"{count(results['failed'], 'result')} failed with no device fault to explain it"
    if results["flaky"] and run.fail_on_flaky:
        yield f"{_were(results['flaky'], 'result')} flaky, and fail_on_flaky is set"
    if run.status == "running":
        yield "the run has not finished"
    yield from problems(run)


def top_notes(store: Store, run: RunRow) -> list[str]:
    return [
        *_partial_run_notes(run),
        *_outgrown_rule_notes(run),
        *_other_run_notes(store, run),
        *_baseline_notes(store, run),
        *_upload_notes(store, run),
    ]


def _partial_run_notes(run: RunRow) -> Iterator[str]:
    if run.left_out is None:
        return
    planned = run.planned or 0
    noun = "result" if len(run.tools or ()) > 1 else "test"
    note = f"This run has {planned:,} of {count(planned + run.left_out, noun)}"
    if run.changed_since:
        note += f", going by the changes since {run.changed_since[:10]}"
    if run.chosen:
        note += ": " + ", ".join(f"{each.results:,} {each.reason}" for each in run.chosen)
    note += "."
    if run.left_out:
        note += " It says nothing of the others."
    yield note


def _outgrown_rule_notes(run: RunRow) -> Iterator[str]:
    defects = [
        f"{each.fingerprint} ({each.shown} lines, {each.accepted} accepted)"
        for each in outgrown_rules(run).values()
    ]
    if defects:
        yield (
            "A suppressed defect counts again when it shows on a further line:"
            f" {listed(defects, _NAMES_IN_A_NOTE)}."
        )


def _other_run_notes(store: Store, run: RunRow) -> Iterator[str]:
    if run.missing_suites:
        suites = count(len(run.missing_suites), "suite")
        names = listed(run.missing_suites, _NAMES_IN_A_NOTE)
        yield f"This run lacks {suites} that the last full run had: {names}"
    failed_jobs = [
        f"{job.run_id} (shard {job.shard})" if job.shard else job.run_id
        for job in other_jobs(store, run)
        if job.exit_code
    ]
    if failed_jobs:
        jobs = count(len(failed_jobs), "other job")
        yield (
            f"{jobs} of this commit did not pass: {listed(failed_jobs, _NAMES_IN_A_NOTE)}."
            " `cudasan-batch merge` gives one verdict for all."
        )


def _baseline_notes(store: Store, run: RunRow) -> Iterator[str]:
    if run.git_dirty and has_main_history(store, run):
        cause = "Tracked files differed from the commit"
        if run.untracked_sources:
            cause = f"Git does not track {listed(run.untracked_sources, EXAMPLES_SHOWN)}"
        yield f"{cause}, so this run changes no defect's status."
    fails_on_new = run.gate is not None and run.gate.fail_on == "new"
    if not (fails_on_new and run.failing) or run.baseline or base_runs(store, run):
        return
    base = run.against or "an earlier commit"
    if run.on_main is False and not run.against and not has_main_history(store, run):
        base = f"a main branch (main_branches has {', '.join(run.main_branches or ())})"
    other_labels = sorted({each.label for each in store.runs if each.label} - {run.label})
    if run.label:
        base += f" with the label {run.label}"
    elif other_labels:
        base += " without a label"
    yield f"The store has no run of {base}, so every defect counts as new."
    if other_labels and not has_main_history(store, run):
        labels = listed(other_labels, _NAMES_IN_A_NOTE)
        yield f"To compare with other runs, give their --label: {labels}."


def _upload_notes(store: Store, run: RunRow) -> Iterator[str]:
    if store.bucket and awaits_upload(run_directory(store.path, run.run_id)):
        command = f"cudasan-batch upload {run.run_id} --store {shlex.quote(store.bucket.url)}"
        yield f"This run is on this machine alone. `{command}` sends it."


def problems(run: RunRow) -> list[str]:
    lines = [note.sentence for note in run.problem_notes]
    if run.status == "interrupted" and run.source == "sweep":
        lines.append(f"unfinished: `cudasan-batch resume {run.run_id}` runs the rest")
    return lines


# Totals. The parts of each line add up to its first number.


def counted_as(result: ResultCount | BriefResult) -> Verdict:
    """An unchecked result with findings counts once, as unchecked."""
    return result.verdict if result.checked else Verdict.UNCHECKED


def verdict_counts(counts: Iterable[ResultCount]) -> dict[Verdict, int]:
    numbers: Counter[Verdict] = Counter()
    for each in counts:
        numbers[counted_as(each)] += each.results
    return {verdict: numbers[verdict] for verdict in _VERDICTS if numbers[verdict]}


def _results_by_verdict(run: RunRow, counts: Sequence[ResultCount]) -> str:
    numbers = verdict_counts(counts)
    parts = {verdict: f"{number:,} {verdict}" for verdict, number in numbers.items()}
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
        lines.append(f"{failed:,} failed with no device fault to explain it")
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
