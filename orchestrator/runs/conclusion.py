"""Compares an ended run with its baseline, and gives it its status, notes and exit code.

A sweep, a merge and an import each fill in `RunFacts` and call `conclude`. The baseline is the
earlier runs that a run is compared with. The parts of a merge are the runs that it joins.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from cudasan_batch.orchestrator.judge.gate import Tally, concluded, gating_defects, outgrown_rules
from cudasan_batch.orchestrator.plan.work import SuiteKey
from cudasan_batch.orchestrator.settings.rules import unused_notes
from cudasan_batch.orchestrator.settings.schema import Expect, Settings
from cudasan_batch.queries.history.branches import is_finished
from cudasan_batch.queries.store.errors import WriteError
from cudasan_batch.queries.store.records import GateRules, RunRow, SilenceRule, SuppressionUse
from cudasan_batch.workers.model.names import matches
from cudasan_batch.workers.model.note import Note, NoteKind

from .accepted_lines import FingerprintRules
from .comparison import History
from .less_checking import LessChecking

#: One part of a merge may lack a suite or a tool that another part has.
_NOTES_ABOUT_ONE_PART_ONLY = (NoteKind.SUITES_GONE, NoteKind.TOOL_DROPPED)


@dataclass(frozen=True, kw_only=True)
class RunFacts:
    """What is known at the end of a run, besides its row."""

    tally: Tally
    #: The notes, problems included, that the sweep, the merge or the import has gathered itself.
    notes: Sequence[Note] = ()
    #: The `[[suppress]]` rules. `conclude` fills in how often each was used.
    suppressions: Sequence[SuppressionUse] = ()
    #: The `[[expect]]` rules. Each one that matched no error gets a note.
    expectations: Sequence[Expect] = ()
    #: The suites that may pass without having used the GPU.
    may_be_idle: Collection[str] = ()
    #: The pairs of a suite and a tool whose tests were all skipped on purpose.
    skipped_on_purpose: Collection[SuiteKey] = ()
    #: Whether the run, unless it has a filter, should have every suite of the last full run.
    expects_every_suite: bool = False
    #: Why the run ended with tests still to run. Empty if it finished.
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
    """Return the `[[silence]]` rules of the settings, in the form in which a run stores them."""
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
    except WriteError as error:  # The history is on a server that cannot be reached.
        if not facts.can_resume:
            raise
        run = run.with_further_remarks(Note(NoteKind.STOPPED, detail=str(error)))
        run = replace(run, status="interrupted")
        if only_new_defects_fail:
            failing = set()  # `resume` will work out which defects are new.
    if _rules_of(run).fail_on != "never":
        failing = failing | outgrown_rules(run).keys()
    interrupted = bool(facts.obstacles) and facts.asked_to_stop
    return concluded(run, facts.tally, _suppression_uses(facts), failing, interrupted=interrupted)


def _rules_of(run: RunRow) -> GateRules:
    return run.gate or GateRules()


def _with_status_and_notes(run: RunRow, facts: RunFacts) -> RunRow:
    if facts.obstacles:
        stopped = [Note(NoteKind.STOPPED, detail=reason) for reason in facts.obstacles]
        return replace(run, status="interrupted").with_remarks([*stopped, *facts.notes])
    unused = unused_notes(facts.expectations, facts.tally.expected)
    return replace(run, status="finished").with_remarks([*facts.notes, *unused])


def _with_idle_suites(run: RunRow, facts: RunFacts) -> RunRow:
    """Record the suites in which, under some tool, every test skipped or made no CUDA call."""
    idle = facts.tally.idle_suites(facts.may_be_idle, facts.skipped_on_purpose)
    if run.shard:  # Only all shards together tell whether a suite used the GPU.
        return replace(run, unexercised=idle)
    if facts.obstacles:  # The tests that have not run yet may use the GPU.
        return run
    notes = [Note(NoteKind.UNEXERCISED_SUITE, suite) for suite in idle]
    return run.with_further_remarks(*notes)


def _with_less_checking(run: RunRow, facts: RunFacts, history: History) -> RunRow:
    """Record where the run checked less than its baseline."""
    if facts.obstacles:  # An unfinished run always checks less, so comparing it says nothing.
        return run
    expects_every_suite = facts.expects_every_suite and not run.filter
    comparison = None
    if is_finished(run):  # A merge that lacks a part is unfinished too.
        tally = facts.tally
        comparison = history.less_checking(run, tally, expects_every_suite=expects_every_suite)
    kept_notes = [note for note in run.remarks or () if not _is_superseded(note, comparison)]
    new_notes = comparison.notes if comparison else ()
    run = run.with_remarks([*kept_notes, *new_notes])
    if not expects_every_suite:
        return run
    return _with_missing_suites(run, comparison.missing_suites if comparison else ())


def _is_superseded(note: Note, comparison: LessChecking | None) -> bool:
    """Tell whether a merge drops a note that it took over from one of its parts.

    Each part was compared with its own baseline. The merge's `comparison` replaces those
    comparisons, unless it is None because the merge has no baseline or lacks a part.
    """
    if note.kind in _NOTES_ABOUT_ONE_PART_ONLY:
        return True
    if comparison is None:
        return False
    is_restated = any(
        new.kind == note.kind and new.subject == note.subject for new in comparison.notes
    )
    return note.is_less_checking or is_restated


def _with_missing_suites(run: RunRow, lacking: Collection[str]) -> RunRow:
    rules = _rules_of(run)
    missing = [
        suite
        for suite in sorted(lacking)
        if not any(matches(suite, glob) for glob in rules.removed_suites)
    ]
    if missing and rules.fail_on_missing_suites:
        run = run.with_further_remarks(Note(NoteKind.MISSING_SUITES, names=missing))
    return replace(run, missing_suites=missing)


def _with_old_failures(run: RunRow, facts: RunFacts, history: History) -> RunRow:
    """Under `--fail-on new`, record the tests that failed as they did in the baseline."""
    failures = facts.tally.own_failures
    if not failures or _rules_of(run).fail_on != "new":
        return replace(run, failed_before=None)
    keys = history.failed_before(run, failures)
    if keys is None:  # There is no baseline. A merge then keeps what its parts recorded.
        return run
    return replace(run, failed_before=sorted(keys))


def _with_accepted_lines(run: RunRow, facts: RunFacts, history: History) -> RunRow:
    """Record on how many source lines each suppressed defect appears, and how many are accepted."""
    rules = FingerprintRules(facts.suppressions)
    from_baseline = history.accepted_lines(run) if rules.need_history else {}
    # A part of a merge may have had a baseline that the merge lacks.
    from_parts = {fingerprint: lines.accepted for fingerprint, lines in outgrown_rules(run).items()}
    accepted_before = from_parts | from_baseline
    return replace(run, accepted_lines=rules.accepted_lines(facts.tally, accepted_before))


def _suppression_uses(facts: RunFacts) -> list[SuppressionUse]:
    counts = facts.tally.suppressed
    return [
        replace(rule, uses=0 if rule.expired else counts[rule.name]) for rule in facts.suppressions
    ]
