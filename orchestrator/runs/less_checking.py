"""The notes that say where a run checked less than its baseline."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from cudasan_batch.orchestrator.judge.gate import Tally
from cudasan_batch.orchestrator.settings.suite_choice import leads_to_a_file
from cudasan_batch.queries.history.branches import same_revision
from cudasan_batch.queries.history.narrowing import narrower
from cudasan_batch.queries.read.baseline import Baseline, ComparedTests
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.note import EXAMPLES_SHOWN, Note, NoteKind
from cudasan_batch.workers.model.wording import shortened

#: A run fails if more than one in this many of the tests that a suite ran begin to skip.
_SKIPS_TOLERATED_ONE_IN = 10
_REASONS_SHOWN = 3
_REASON_LENGTH = 120

#: A tool, a suite, and whether lacking them can fail a run.
_EarlierSuites = Sequence[tuple[str, str, bool]]


@dataclass(frozen=True, kw_only=True)
class LessChecking:
    notes: Sequence[Note] = ()
    #: The suites that the run must have, unless the settings excuse them, and lacks.
    missing_suites: Collection[str] = ()


def less_checking(
    run: RunRow, tally: Tally, baseline: Baseline, *, expects_every_suite: bool
) -> LessChecking:
    compared = baseline.compared_with(tally.tests)
    earlier = compared.earlier_suites()
    notes: list[Note] = []
    missing: set[str] = set()
    if expects_every_suite:
        had = [(suite, required) for tool, suite, required in earlier if tool in (run.tools or ())]
        expected = {suite for suite, required in had if required} | _still_missing(run, baseline)
        if not any(_chose_other_suites(run, last) for last in baseline.last_runs.values()):
            missing = expected - tally.suites
        gone = missing | ({suite for suite, _ in had} - tally.suites)
        if gone:
            notes.append(Note(NoteKind.SUITES_GONE, names=sorted(gone)))
    notes += _dropped_tools(run, tally, earlier)
    notes += _lost_tests(compared)
    without_cuda = compared.suites_without_cuda()
    if without_cuda:
        notes.append(Note(NoteKind.SUITES_WITHOUT_CUDA, names=without_cuda))
    notes += _many_skipped(compared)
    notes += _narrower_flags(compared)
    notes += _newly_silenced(run, baseline)
    kernels = baseline.kernels_no_longer_launched(tally.suites)
    if kernels:
        examples = kernels[:EXAMPLES_SHOWN]
        notes.append(Note(NoteKind.FEWER_KERNELS, names=examples, number=len(kernels)))
    return LessChecking(notes=notes, missing_suites=missing)


def _chose_other_suites(run: RunRow, last: RunRow) -> bool:
    """Tell whether the command line has dropped a suite that it could still have named.

    A shell's glob also drops a program that was not built, and that is no choice.
    """
    if not (run.submitted and last.submitted):
        return False
    dropped = set(last.submitted.suites) - set(run.submitted.suites)
    directories = {run.submitted.cwd, last.submitted.cwd}
    return any(leads_to_a_file(argument, cwd) for argument in dropped for cwd in directories)


def _still_missing(run: RunRow, baseline: Baseline) -> set[str]:
    """Return the suites that the last run lacked, if it failed for that or this is its retry."""
    suites: set[str] = set()
    for last in baseline.last_runs.values():
        failed_for_it = bool(last.notes_of(NoteKind.MISSING_SUITES))
        if failed_for_it or same_revision(last, run):
            suites.update(last.missing_suites or ())
    return suites


def _dropped_tools(run: RunRow, tally: Tally, earlier: _EarlierSuites) -> Iterator[Note]:
    present = {(checking.tool, checking.suite) for checking in tally.tests}
    suites_now = tally.suites
    suites_by_tool: dict[str, list[str]] = defaultdict(list)
    for tool, suite, _ in earlier:
        if tool in (run.tools or ()):
            # A part of a run may have a suite's tests under only some of its tools.
            is_dropped = not run.filter and suite in suites_now and (tool, suite) not in present
        else:
            is_dropped = not run.filter or suite in suites_now
        if is_dropped:
            suites_by_tool[tool].append(suite)
    tools_by_suites: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for tool, suites in suites_by_tool.items():
        tools_by_suites[tuple(suites)].append(tool)
    for names, tools in tools_by_suites.items():
        yield Note(NoteKind.TOOL_DROPPED, ", ".join(tools), names=names)


def _lost_tests(compared: ComparedTests) -> Iterator[Note]:
    for loss in compared.losses(_REASONS_SHOWN):
        reason = shortened(" ".join(loss.reason.split()), _REASON_LENGTH) if loss.reason else None
        yield Note(NoteKind(loss.kind), names=loss.examples, number=loss.tests, detail=reason)


def _many_skipped(compared: ComparedTests) -> Iterator[Note]:
    most_by_suite: dict[str, int] = {}
    for suite, skipped, ran in compared.unaccepted_skips():
        if skipped * _SKIPS_TOLERATED_ONE_IN > ran:
            most_by_suite[suite] = max(skipped, most_by_suite.get(suite, 0))
    for suite, skipped in most_by_suite.items():
        yield Note(NoteKind.MANY_SKIPPED, suite, number=skipped)


def _narrower_flags(compared: ComparedTests) -> Iterator[Note]:
    by_tool: dict[str, set[str]] = defaultdict(set)
    for tool, flags, earlier_flags in compared.changed_flags():
        by_tool[tool].update(narrower(flags.split(" "), earlier_flags.split(" ")))
    for tool, differences in by_tool.items():
        if differences:
            yield Note(NoteKind.NARROWER_FLAGS, tool, names=sorted(differences))


def _newly_silenced(run: RunRow, baseline: Baseline) -> Iterator[Note]:
    # A run of an earlier release does not tell its rules.
    earlier = [each.silenced for each in baseline.runs if each.silenced is not None]
    added = [rule for rule in run.silenced or () if any(rule not in rules for rules in earlier)]
    names = [" ".join(filter(None, [rule.call, rule.error, rule.library])) for rule in added]
    if names:
        yield Note(NoteKind.NEWLY_SILENCED, names=names)
