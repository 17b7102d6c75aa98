"""The pure rules: what a test's tries prove, and whether it runs again."""

import pytest

from cudasan_batch.orchestrator.judge import facts
from cudasan_batch.orchestrator.judge.reruns import add_try, next_try
from cudasan_batch.orchestrator.judge.results import most_severe, settle
from cudasan_batch.orchestrator.runs.rows import attempt_of, tries_of
from cudasan_batch.workers.model.attempt import (
    Attempt,
    Condition,
    Doubt,
    LibraryUse,
    Observation,
    ProcessInfo,
)
from cudasan_batch.workers.model.test import Outcome
from standins.nights import finding, result


def attempt(spec):
    """`spec` is an outcome, and then words that say how the try differed from a plain one."""
    outcome, *words = spec.split()
    observed = Observation(Outcome(outcome), fault="a fault" if "fault" in words else None)
    if outcome == "crashed":
        observed.reason = "it died"
    if outcome == "timeout" or "unwatched" in words:
        observed.unchecked_reason = "it was not watched"
    if "after-it" in words:
        observed.unchecked_reason = "its process ended early"
    observed.ended_early = "xfail" in words
    observed.timed_out_compiling = "compiling" in words
    observed.skipped_by_mark = "marked" in words
    observed.doubts = tuple(doubt for doubt in Doubt if doubt in words)
    process = ProcessInfo(
        conditions=frozenset(each for each in Condition if each in words),
        alone="alone" in words,
        crowded="crowded" in words,
        used_cuda="no-cuda" not in words,
        libraries=LibraryUse(
            pools_off=("PyTorch",) if "torch" in words else (),
            has_other_allocator="torch" in words,
        ),
    )
    missing = "its process ended early" if "cut" in words else None
    return Attempt(observed, process, missing, counts="void" not in words)


def attempts(specs):
    return [attempt(spec) for spec in specs.split(",") if spec]


ANSWERS = ("checked", "complete", "conclusive", "flaky", "fails_run", "needs_pools")
WHOLE = "checked complete conclusive"
RESULTS = [
    ("passed", "", "passed clean", WHOLE),
    ("passed no-cuda", "", "passed no-cuda", "checked complete"),
    ("skipped", "", "skipped skipped", "checked complete"),
    ("passed xfail", "", "passed clean", "checked complete"),
    ("failed, failed", "", "failed clean", "checked complete fails_run"),
    ("failed, passed", "", "passed clean", f"{WHOLE} flaky"),
    ("crashed, skipped", "", "crashed unchecked", ""),
    ("timeout", "", "timeout unchecked", ""),
    ("passed cut", "", "passed unchecked", ""),
    ("passed cut, passed", "", "passed clean", WHOLE),
    ("passed unwatched", "a", "passed findings", ""),
    ("passed unwatched", "-a", "passed unchecked", ""),
    ("failed fault", "a", "failed findings", "checked"),
    ("failed fault", "-a", "failed findings", "checked"),
    ("failed fault", "", "failed unchecked", ""),
    ("failed fault, passed", "a", "failed findings", "checked"),
    ("failed fault void, passed", "", "passed clean", WHOLE),
    ("failed, failed, passed pools-kept", "", "passed clean", "checked needs_pools"),
    ("failed, passed pools-kept, passed other-allocator", "", "passed clean", WHOLE),
    ("failed, failed pools-kept", "", "failed clean", "checked complete fails_run"),
    ("crashed, failed cut", "", "crashed unchecked", "flaky"),
    ("passed cut, failed after-it", "", "failed unchecked", "fails_run"),
    ("passed concurrent-launches", "", "passed clean", "checked"),
    ("passed pool-picked", "", "passed clean", "checked"),
    ("passed configs-left-out", "", "passed clean", "checked"),
]


@pytest.mark.parametrize(("tries", "found", "ending", "answers"), RESULTS)
def test_what_the_tries_prove(tries, found, ending, answers):
    settled = settle("t", attempts(tries), [finding("t", spec) for spec in found.split()])
    assert f"{settled.attempt.observed.outcome} {settled.verdict}" == ending
    assert [name for name in ANSWERS if getattr(settled, name)] == answers.split()
    assert settled.complete or settled.reason


@pytest.mark.parametrize("tries", [row[0] for row in RESULTS if "," in row[0]])
def test_stored_tries_prove_the_same_again(tries):
    def answers(made):
        settled = settle("t", made)
        return settled.verdict, settled.reason, [getattr(settled, name) for name in ANSWERS]

    made = attempts(tries)
    assert answers([attempt_of(row) for row in tries_of(made)]) == answers(made)


@pytest.mark.parametrize(
    ("tries", "expected"),
    [
        ("", "BATCH"),
        ("failed fault void", "BATCH"),
        ("passed", None),
        ("failed fault", None),
        ("passed cut", "RECHECK"),
        ("passed cut," * 4, "ALONE"),
        ("failed", "ALONE"),
        ("failed, failed", None),
        ("failed cut, failed cut", "ALONE"),
        ("crashed", "ALONE"),
        ("timeout", None),
        ("timeout crowded", "EXCLUSIVE"),
        ("timeout crowded compiling", None),
        ("failed torch, failed torch, timeout crowded pools-kept", "EXCLUSIVE pools-kept"),
        ("failed torch, timeout crowded pools-kept, timeout pools-kept", None),
        ("failed torch", "ALONE"),
        ("failed torch, failed torch", "ALONE pools-kept"),
        ("crashed torch, crashed torch", None),
        ("failed torch, failed torch, failed pools-kept", None),
        ("failed torch, failed torch, passed pools-kept", "ALONE other-allocator"),
        ("failed torch, passed pools-kept, failed other-allocator void", None),
    ],
)
def test_how_a_test_runs_next(tries, expected):
    again = next_try(facts.TestFacts(attempts(tries), order_is_ruled_out=True))
    assert (again and " ".join([again.need.name, *again.conditions])) == expected


def facts_after(tries):
    known = facts.TestFacts()
    for each in attempts(tries):
        add_try(known, each)
    return known


@pytest.mark.parametrize(
    ("tries", "expected"),
    [
        ("skipped marked", None),
        ("skipped", "RECHECK in-order"),
        ("skipped, skipped in-order", None),
        ("passed, skipped alone", None),
        ("passed cut, skipped", "RECHECK in-order"),
        ("skipped, passed cut in-order", "RECHECK"),
        ("skipped, failed in-order", "ALONE"),
        ("failed, failed alone", "RECHECK in-order"),
        ("crashed, crashed alone", "RECHECK in-order"),
        ("failed, failed alone, failed in-order", None),
        ("failed, passed alone", None),
        ("passed, failed", "ALONE"),
        ("passed, failed, failed alone", "RECHECK in-order"),
        ("timeout crowded", "EXCLUSIVE"),
        ("timeout crowded, timeout", "EXCLUSIVE concurrent-launches"),
        ("timeout, timeout concurrent-launches", None),
    ],
)
def test_what_the_sweep_may_have_caused_gets_a_try_without_that_cause(tries, expected):
    again = next_try(facts_after(tries), can_unblock=True)
    assert (again and f"{again.need.name} {again.lasting or ''}".strip()) == expected


@pytest.mark.parametrize(
    ("tries", "outcome", "flaky"),
    [
        ("skipped, passed in-order", "passed", False),
        ("skipped, failed in-order", "failed", False),
        ("failed, failed alone, passed in-order", "passed", False),
        ("crashed, crashed alone, passed in-order", "passed", False),
        ("crashed, crashed alone, skipped in-order", "crashed", False),
        ("crashed, passed alone", "passed", True),
        ("crashed, passed alone, passed in-order", "passed", True),
        ("skipped, failed in-order, passed alone in-order", "passed", True),
        ("timeout crowded, passed", "passed", False),
        ("timeout crowded, skipped", "timeout", False),
        ("timeout, passed", "passed", True),
        ("timeout crowded, timeout, passed concurrent-launches", "passed", False),
    ],
)
def test_only_what_the_sweep_is_shown_to_have_caused_loses_its_say(tries, outcome, flaky):
    settled = settle("t", facts_after(tries).attempts)
    assert (settled.attempt.observed.outcome, settled.flaky) == (outcome, flaky)


@pytest.mark.parametrize(
    ("endings", "verdict", "checked", "fails_run"),
    [
        (["clean", "skipped"], "clean", True, False),
        (["clean", "timeout"], "unchecked", False, False),
        (["a", "timeout"], "findings", False, False),
        (["failed", "timeout"], "unchecked", False, True),
        (["a!", "failed"], "findings", True, True),
    ],
)
def test_no_job_or_log_makes_up_for_another(endings, verdict, checked, fails_run):
    for ordered in (endings, endings[::-1]):
        row = most_severe([result("t", ending) for ending in ordered])
        assert (row.verdict, row.checked, row.fails_run) == (verdict, checked, fails_run)
