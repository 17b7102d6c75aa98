"""A stop, a kill or a later try erases no crash, failure, fault or loss of checking."""

import shutil

import pytest

from cudasan_batch.orchestrator import events
from cudasan_batch.workers.model import test as model
from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.process.batch import Batch, Ending
from cudasan_batch.workers.process.monitor import PREFIX, OutputMonitor
from cudasan_batch.workers.sanitizer.checks import Checks
from standins.bench import CLEAN, OVERRUN, RACE
from standins.in_process import resume, sweep

ACCEPTING = "fail_on_flaky = true\n[[suppress]]\nreason = 'known'\nkind = '*'"
DROPPED = "7 errors were skipped (error buffer overflow)."
DIED = "Error: process didn't terminate successfully"


def once(step):
    return f"sh mkdir once 2>/dev/null || exit 0; {step}"


def at_batch(number):
    return lambda event: isinstance(event, events.BatchStarted) and event.batch_id == number


def at_finding(event):
    return isinstance(event, events.FindingSeen)


def test_a_fault_before_a_stop_does_not_make_up_for_dropped_records(bench):
    suite = bench.gtest({"A.T": [f"@cuda say {DROPPED}", OVERRUN]})
    assert sweep(bench, suite, settings=ACCEPTING, until=at_batch(2)).code == 130
    resumed = resume(bench)
    assert (resumed.code, resumed.results["A.T"].checked) == (3, False)


def test_a_crash_just_before_a_stop_is_kept(bench):
    suite = bench.gtest({"A.T": [CLEAN, once(f'echo "@cuda say {DIED}"; echo {RACE}; sleep 600')]})
    swept = sweep(bench, suite, settings=ACCEPTING, until=at_finding, tools=["racecheck"])
    assert swept.results["A.T"].outcome == "crashed"
    resumed = resume(bench)
    assert (resumed.code, resumed.results["A.T"].flaky) == (4, True)


def test_a_defect_that_a_stop_leaves_unattributed_has_its_command(bench):
    suite = bench.gtest({"A.First": CLEAN, "A.T": [RACE, "hang"]})
    assert sweep(bench, suite, until=at_finding, tools=["racecheck"], procs_per_gpu=1).code == 130
    ((attribution, command),) = bench.sql("SELECT attribution, command FROM findings")
    assert (attribution, command.split()[-1]) == ("stream", "--gtest_filter=A.T")


def test_a_silent_fault_in_the_test_that_a_stop_cuts_off_is_kept(bench):
    step = once("echo @cuda driver 700; echo @cuda now initcheck.uninit_read; sleep 600")
    suite = bench.gtest({"A.T": [CLEAN, step]})
    assert (
        sweep(bench, suite, settings=ACCEPTING, until=at_finding, tools=["initcheck"]).code == 130
    )
    resumed = resume(bench)
    assert (resumed.code, resumed.results["A.T"].checked) == (3, False)


def test_a_fault_on_one_try_does_not_explain_a_crash_on_another(bench):
    suite = bench.gtest({"A.T": [CLEAN, once("kill -SEGV $PPID"), OVERRUN]})
    swept = sweep(bench, suite, settings=ACCEPTING)
    assert (swept.code, "another try: crashed" in swept.results["A.T"].reason) == (4, True)


@pytest.mark.parametrize(
    ("step", "code"), [("kill -SEGV $PPID", 4), ("echo @cuda fault", 3)], ids=["crash", "fault"]
)
def test_trouble_between_tests_that_does_not_repeat_is_kept(bench, step, code):
    cases = {"A.T": CLEAN, "B.SetUp": once(step), "B.T": CLEAN, "B.U": CLEAN}
    swept = sweep(bench, bench.gtest(cases), settings=ACCEPTING, tools=["racecheck"])
    (shown,) = (row for row in swept.rows if row.reason)
    assert (swept.code, "outside the tests of a process" in shown.reason) == (code, True)


def test_a_crash_outlasts_a_driver_that_is_killed_before_the_next_try(bench):
    left = bench.path / "left"

    def copy_the_store(event):
        if at_batch(2)(event):
            shutil.copytree(bench.store, left)

    suite = bench.gtest({"A.T": [CLEAN, once("kill -SEGV $PPID")]})
    sweep(bench, suite, settings=ACCEPTING, until=copy_the_store)
    shutil.rmtree(bench.store)
    left.rename(bench.store)
    resumed = resume(bench)
    assert (resumed.code, resumed.results["A.T"].flaky) == (4, True)


@pytest.mark.parametrize("before", [True, False], ids=["before the stop", "after it"])
@pytest.mark.parametrize(
    ("line", "outcome", "lost"),
    [
        (f"{PREFIX} {DIED}", "crashed", False),
        (f"{PREFIX} ERROR SUMMARY: 0 errors", "crashed", False),
        ("[  FAILED  ] A.T (0 ms)", "failed", False),
        (f"{PREFIX} {DROPPED}", "not-run", True),
    ],
)
def test_the_last_lines_of_a_preempted_process_count_against_its_test(before, line, outcome, lost):
    program = model.Program("gtest", ("suite",), ".")
    monitor = OutputMonitor(
        Batch(1, program, (model.Test("A.T"),), Checks("memcheck")), Secrets({})
    )
    monitor.parser.feed("[ RUN      ] A.T\n" + f"{line}\n" * before)
    monitor.stop(Ending.PREEMPTED)
    monitor.parser.feed(f"{line}\n" * (not before))
    observed = monitor.finish(-9).tests["A.T"]
    assert (observed.outcome, bool(observed.unchecked_reason)) == (outcome, lost)


def test_a_user_who_runs_past_faults_does_not_have_a_quiet_test_cut_short(bench, monkeypatch):
    monkeypatch.setattr("cudasan_batch.workers.process.clock.QUIET_SECONDS_PAST_A_FAULT", 0)
    suite = bench.gtest({"A.T": [OVERRUN, "sleep 500", "@cuda now memcheck.shared_write"]})
    swept = sweep(bench, suite, settings="sanitizer_args = ['--destroy-on-device-error=kernel']")
    assert swept.verdicts == {"A.T": ("passed", "findings")}
    assert len({row.fingerprint for row in swept.findings}) == 2
