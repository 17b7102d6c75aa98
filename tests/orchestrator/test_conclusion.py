"""How a run ends, whether a sweep, a merge or an import has supplied its facts."""

from datetime import datetime

import pytest

from cudasan_batch.orchestrator.judge.gate import Tally
from cudasan_batch.orchestrator.runs.conclusion import RunFacts, conclude
from cudasan_batch.orchestrator.runs.less_checking import LessChecking
from cudasan_batch.queries.store.errors import WriteError
from cudasan_batch.queries.store.records import (
    GateRules,
    ResultRow,
    RunRow,
    SuppressionUse,
    Verdict,
)
from cudasan_batch.workers.model.note import NoteKind


class StatedHistory:
    """It knows the defect "old", and its last full run also had the suite "gone"."""

    def known_defects(self, run):
        return {"old"}

    def less_checking(self, run, tally, *, expects_every_suite):
        return LessChecking(missing_suites=["gone"])


class UnreachableHistory(StatedHistory):
    def known_defects(self, run):
        raise WriteError("the server is away")


def tally_of(verdict=Verdict.CLEAN, defects=()):
    row = ResultRow(
        tool="memcheck",
        suite="suite",
        test="test",
        outcome="passed",
        verdict=verdict,
        complete=True,
        checked=True,
    )
    tally = Tally()
    tally.add([row], [])
    tally.defects.update(defects)
    return tally


def run_row(**fields):
    return RunRow(started_at=datetime(2026, 1, 1), **fields)


def kinds(run):
    return [note.kind for note in run.remarks]


@pytest.mark.parametrize(
    ("fail_on", "defects", "failing"),
    [
        ("any", ["new", "old"], ["new", "old"]),
        ("new", ["new", "old"], ["new"]),
        ("new", ["old"], []),
        ("never", ["new", "old"], []),
    ],
)
def test_history_excuses_a_defect_only_under_fail_on_new(fail_on, defects, failing):
    facts = RunFacts(tally=tally_of(defects=defects))
    run = conclude(run_row(gate=GateRules(fail_on=fail_on)), facts, StatedHistory())
    assert run.failing == failing
    assert run.exit_code == (1 if failing else 0)


@pytest.mark.parametrize(
    ("shard", "facts", "code", "notes", "left_to_merge"),
    [
        (None, {}, 3, [NoteKind.UNEXERCISED_SUITE], None),
        (None, {"may_be_idle": {"suite"}}, 0, [], None),
        (None, {"skipped_on_purpose": {("suite", "memcheck")}}, 0, [], None),
        (None, {"obstacles": ["no GPU"]}, 3, [NoteKind.STOPPED], None),
        (None, {"obstacles": ["SIGINT"], "asked_to_stop": True}, 130, [NoteKind.STOPPED], None),
        ("1/2", {}, 0, [], ["suite"]),
    ],
)
def test_an_idle_suite_is_a_problem_of_a_whole_run(shard, facts, code, notes, left_to_merge):
    facts = RunFacts(tally=tally_of(Verdict.NO_CUDA), **facts)
    run = conclude(run_row(shard=shard), facts, StatedHistory())
    assert (run.exit_code, kinds(run), run.unexercised) == (code, notes, left_to_merge)


@pytest.mark.parametrize(
    ("row", "facts", "missing", "code"),
    [
        ({}, {}, None, 0),
        ({}, {"expects_every_suite": True}, ["gone"], 0),
        (
            {"gate": GateRules(fail_on_missing_suites=True)},
            {"expects_every_suite": True},
            ["gone"],
            3,
        ),
        ({"filter": "A.*"}, {"expects_every_suite": True}, None, 0),
        ({}, {"expects_every_suite": True, "obstacles": ["no GPU"]}, None, 3),
    ],
)
def test_only_a_run_that_should_have_every_suite_misses_one(row, facts, missing, code):
    run = conclude(run_row(**row), RunFacts(tally=tally_of(), **facts), StatedHistory())
    assert (run.missing_suites, run.exit_code) == (missing, code)


def test_a_run_that_cannot_ask_history_does_not_finish():
    row = run_row(gate=GateRules(fail_on="new"))
    tally = tally_of(defects=["old"])
    run = conclude(row, RunFacts(tally=tally, can_resume=True), UnreachableHistory())
    assert (run.status, run.exit_code, kinds(run)) == ("interrupted", 3, [NoteKind.STOPPED])
    with pytest.raises(WriteError):
        conclude(row, RunFacts(tally=tally), UnreachableHistory())


def test_the_uses_of_suppressions_are_counted_from_the_runs_own_rows():
    tally = tally_of()
    tally.suppressed["used"] = 2
    rules = [SuppressionUse(name=name, reason="r", uses=9) for name in ("used", "unused")]
    run = conclude(run_row(), RunFacts(tally=tally, suppressions=rules), StatedHistory())
    assert [rule.uses for rule in run.suppressions] == [2, 0]
