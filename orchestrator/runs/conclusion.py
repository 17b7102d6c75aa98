"""Concludes a run. A sweep, a merge and an import all end here, and only supply the facts."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from cudasan_batch.orchestrator.judge.gate import Tally, concluded, gating_defects, outgrown_rules
from cudasan_batch.orchestrator.plan.work import SuiteKey
from cudasan_batch.orchestrator.settings.rules import unused_notes
from cudasan_batch.orchestrator.settings.schema import Expect, Settings
from cudasan_batch.queries.store.errors import WriteError
from cudasan_batch.queries.store.records import GateRules, RunRow, SilenceRule, SuppressionUse
from cudasan_batch.workers.model.names import matches
from cudasan_batch.workers.model.note import Note, NoteKind

from .accepted_lines import FingerprintRules
from .comparison import History
from .less_checking import LessChecking

_MADE_UP_FOR_BY_OTHER_PARTS = (NoteKind.SUITES_GONE, NoteKind.TOOL_DROPPED)


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    """What is known at the end of a run, besides its row."""

    tally: Tally
    #: The notes and problems that only the run's source can know of.
    notes: Sequence[Note] = ()
    #: The rules that were in force. Their uses are counted from the tally.
    suppressions: Sequence[SuppressionUse] = ()
    #: The `[[expect]]` rules, if all of the tests that they could match were meant to run.
    expectations: Sequence[Expect] = ()
    #: The suites that may pass without having used the GPU.
    may_be_idle: Collection[str] = ()
    #: The pairs of a suite and a tool whose tests were all skipped on purpose.
    skipped_on_purpose: Collection[SuiteKey] = ()
    #: Whether the run, unless it has a filter, should have every suite of the last full run.
    expects_every_suite: bool = False
    #: The reasons why work is left undone.
    obstacles: Sequence[str] = ()
    #: Whether a signal, the caller or a time limit asked the run to stop.
    asked_to_stop: bool = False
    #: Whether `resume` can finish the run later.
    can_resume: bool = False


def gate_rules(settings: Settings, fail_on: str) -> GateRules:
    return GateRules(
        fail_on=fail_on,
        fail_on_batch_leaks=settings.fail_on_batch_leaks,
        fail_on_missing_suites=settings.fail_on_missing_suites,
        removed_suites=list(settings.removed_suites),
    )


def stated_silences(settings: Settings) -> list[SilenceRule]:
    return [
        SilenceRule(call=rule.call, error=rule.pattern.error, library=rule.library)
        for rule in settings.silence
    ]


def conclude(run: RunRow, facts: RunFacts, history: History) -> RunRow:
    """Return the run as it is to be published, with its status, its notes and its exit code."""
    run = _with_status_and_notes(run, facts)
    run = _with_idle_suites(run, facts)
    failing = gating_defects(run, facts.tally)
    only_new_defects_fail = _rules_of(run).fail_on == "new"
    try:
        run = _with_less_checking(run, facts, history)
        run = _with_old_failures(run, facts, history)
        run = _with_accepted_lines(run, facts, history)
        if failing and only_new_defects_fail:
            failing = failing - history.known_defects(run)
    except WriteError as error:  # The store's server is away.
        if not facts.can_resume:
            raise
        run = _noting(run, Note(NoteKind.STOPPED, detail=str(error)))
        run = replace(run, status="interrupted")
        if only_new_defects_fail:
            failing = set()  # `resume` asks again which of them are new.
    if _rules_of(run).fail_on != "never":
        failing = failing | outgrown_rules(run).keys()
    interrupted = bool(facts.obstacles) and facts.asked_to_stop
    return concluded(run, facts.tally, _suppression_uses(facts), failing, interrupted=interrupted)


def _rules_of(run: RunRow) -> GateRules:
    return run.gate or GateRules()


def _noting(run: RunRow, *notes: Note) -> RunRow:
    return run.with_remarks([*(run.remarks or ()), *notes])


def _with_status_and_notes(run: RunRow, facts: RunFacts) -> RunRow:
    if facts.obstacles:
        stopped = [Note(NoteKind.STOPPED, detail=reason) for reason in facts.obstacles]
        return replace(run, status="interrupted").with_remarks([*stopped, *facts.notes])
    unused = unused_notes(facts.expectations, facts.tally.expected)
    return replace(run, status="finished").with_remarks([*facts.notes, *unused])


def _with_idle_suites(run: RunRow, facts: RunFacts) -> RunRow:
    """Record the suites that gave some tool nothing to check."""
    idle = facts.tally.idle_suites(facts.may_be_idle, facts.skipped_on_purpose)
    if run.shard:  # Only all shards together tell whether a suite used the GPU.
        return replace(run, unexercised=idle)
    if facts.obstacles:  # The tests that are left may yet use it.
        return run
    return _noting(run, *(Note(NoteKind.UNEXERCISED_SUITE, suite) for suite in idle))


def _with_less_checking(run: RunRow, facts: RunFacts, history: History) -> RunRow:
    """Record where the run checked less than its baseline."""
    if facts.obstacles:  # The tests that are left may yet make up for it.
        return run
    expects_every_suite = facts.expects_every_suite and not run.filter
    less = history.less_checking(run, facts.tally, expects_every_suite=expects_every_suite)
    kept = [note for note in run.remarks or () if not _is_superseded(note, less)]
    run = run.with_remarks([*kept, *(less.notes if less else ())])
    if not expects_every_suite:
        return run
    return _with_missing_suites(run, less.missing_suites if less else ())


def _is_superseded(note: Note, less: LessChecking | None) -> bool:
    """Tell whether a merge drops a note of one of its parts, which had a baseline of its own."""
    if note.kind in _MADE_UP_FOR_BY_OTHER_PARTS:
        return True
    if less is None:
        return False
    is_restated = any((each.kind, each.subject) == (note.kind, note.subject) for each in less.notes)
    return note.is_less_checking or is_restated


def _with_missing_suites(run: RunRow, lacking: Collection[str]) -> RunRow:
    rules = _rules_of(run)
    missing = [
        suite
        for suite in sorted(lacking)
        if not any(matches(suite, glob) for glob in rules.removed_suites)
    ]
    if missing and rules.fail_on_missing_suites:
        run = _noting(run, Note(NoteKind.MISSING_SUITES, names=missing))
    return replace(run, missing_suites=missing)


def _with_old_failures(run: RunRow, facts: RunFacts, history: History) -> RunRow:
    """Under `--fail-on new`, record the tests that failed as they did in the baseline."""
    failures = facts.tally.own_failures
    if not failures or _rules_of(run).fail_on != "new":
        return replace(run, failed_before=None)
    keys = history.failed_before(run, failures)
    if keys is None:  # A merge with no baseline of its own keeps the answers of its parts.
        return run
    return replace(run, failed_before=sorted(keys))


def _with_accepted_lines(run: RunRow, facts: RunFacts, history: History) -> RunRow:
    rules = FingerprintRules(facts.suppressions)
    earlier = history.accepted_lines(run) if rules.need_history else {}
    # A part of a merge may have had a baseline that the merge lacks.
    of_parts = {name: each.accepted for name, each in outgrown_rules(run).items()}
    return replace(run, accepted_lines=rules.accepted_lines(facts.tally, of_parts | earlier))


def _suppression_uses(facts: RunFacts) -> list[SuppressionUse]:
    counts = facts.tally.suppressed
    return [
        replace(rule, uses=0 if rule.expired else counts[rule.name]) for rule in facts.suppressions
    ]
