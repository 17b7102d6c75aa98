"""`--budget`. The clock is the tests' own, so that none of them depends on speed."""

import json
import random
from unittest.mock import patch

import pytest

from cudasan_batch.orchestrator import events
from cudasan_batch.orchestrator.plan.choice import Listed, choose
from cudasan_batch.orchestrator.plan.pacing import Pacing
from cudasan_batch.orchestrator.runs.rows import LaunchRows
from cudasan_batch.orchestrator.runs.stopping import Stop
from cudasan_batch.orchestrator.settings.loading import SettingsFile
from cudasan_batch.orchestrator.settings.request import SweepRequest
from cudasan_batch.orchestrator.settings.resolved import ResolvedSettings
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.queries.store.writer import utc_now
from cudasan_batch.workers.model.launches import Launched
from cudasan_batch.workers.sanitizer.launches import shape_bits
from standins.bench import CLEAN, OVERRUN
from standins.commands import command, command_on
from standins.in_process import resume, sweep
from standins.launches import covered, launch
from standins.nights import begin, finding, finish, result
from standins.suites import ctest_directory
from standins.work import work_of


def store_run(store, tests, defects=(), **run):
    """`tests` gives each its seconds, and the blocks of each kernel that it launched."""
    writer = begin(store, coverage=True, **run)
    launches = LaunchRows()
    results = [
        result(name, "f" if name in defects else "clean", solo_s=seconds)
        for name, (seconds, _) in tests.items()
    ]
    for row in results:
        shapes = {kernel: shape_bits(str(n), "32") for kernel, n in tests[row.test][1].items()}
        launches.add_test(row, {kernel: Launched(1, 0, bits) for kernel, bits in shapes.items()})
    findings = [finding(name, "f") for name in defects]
    writer.add_rows({"results": results, "findings": findings, **launches.take()})
    finish(writer)


def choice_of(store, names, budget):
    request = ResolvedSettings(
        SweepRequest(suites=("unit",), budget=budget), SettingsFile("/cudasan.toml", "")
    )
    run = RunRow(run_id="9", started_at=utc_now())
    return choose(request, Listed([work_of(names)], [], []), Store(store, pytest.fail), run, 1)


def spend(choice, budget, seconds_of):
    """Runs the slices one test at a time. Returns the tests that ended, and the time it took."""
    pacing = Pacing(choice, 1)
    now = 0
    ended = []
    waiting = pacing.take(budget, spare_room=False)
    while waiting:
        number = waiting.pop(0)
        name = choice.tests.names[number]
        now += seconds_of(name)
        pacing.decided(number, seconds_of(name))
        ended.append(name)
        waiting += pacing.take(budget - now, spare_room=False)
    return ended, now


def test_the_time_goes_to_defects_new_tests_kernels_shapes_and_then_the_oldest(tmp_path):
    tests = {
        "old": (1, {}),
        "recent": (1, {"a": 1}),
        "costly": (50, {"a": 1, "b": 1, "c": 1}),
        "wide": (2, {"a": 1024}),
        "cheap": (1.5, {"a": 1, "b": 1}),
        "rare": (9, {"c": 1}),
        "defective": (3, {"d": 1}),
        "needless": (1, {"d": 1}),
    }
    store_run(tmp_path, tests, ["defective"])
    store_run(tmp_path, {"recent": tests["recent"]}, filter="recent")
    choice = choice_of(tmp_path, [*tests, "new"], 100)
    assert [(choice.tests.names[n], str(why)) for n, why in choice.chosen.items()] == [
        ("defective", "with an open defect"),
        ("new", "not checked before"),
        ("cheap", "to launch every kernel"),
        ("rare", "to launch every kernel"),
        ("wide", "for more launch shapes"),
        *((name, "longest unchecked") for name in ("old", "costly", "needless", "recent")),
    ]


@pytest.mark.parametrize(
    ("checked", "expected"),
    [
        ("", "P/A.Many/0 A.Plain T/0.Typed P/A.Many/1 T/1.Typed P/A.Many/2"),
        ("P/A.Many/0", "A.Plain T/0.Typed P/A.Many/1 T/1.Typed P/A.Many/2 P/A.Many/0"),
    ],
)
def test_every_function_has_one_case_checked_before_any_has_two(tmp_path, checked, expected):
    if checked:
        store_run(tmp_path, {checked: (1, {})}, filter="--budget")
    names = ["P/A.Many/0", "P/A.Many/1", "P/A.Many/2", "A.Plain", "T/0.Typed", "T/1.Typed"]
    choice = choice_of(tmp_path, names, 100)
    assert [choice.tests.names[number] for number in choice.chosen] == expected.split()


def test_successive_budgets_each_launch_every_kernel_end_in_time_and_get_round_the_suite(tmp_path):
    rng = random.Random(1)
    tests = {
        f"t{n}": (rng.uniform(0.2, 1.8), {f"k{int(rng.paretovariate(1))}": n for _ in range(4)})
        for n in range(1, 400)
    }
    store_run(tmp_path, tests)
    unchecked = set(tests)
    kernels = {kernel for _, each in tests.values() for kernel in each}
    for _ in range(7):
        ended, took = spend(choice_of(tmp_path, tests, 150), 150, lambda name: tests[name][0])
        assert 140 < took <= 150
        assert {kernel for name in ended for kernel in tests[name][1]} == kernels
        store_run(tmp_path, {name: tests[name] for name in ended}, filter="--budget")
        unchecked -= set(ended)
    assert not unchecked


@pytest.mark.parametrize(("history", "actual"), [(None, 0.01), (None, 9), (1, 1.8), (1, 0.2)])
def test_a_budget_is_used_and_kept_though_history_is_missing_or_wrong(tmp_path, history, actual):
    names = [f"t{n}" for n in range(3000)]
    if history:
        store_run(tmp_path, dict.fromkeys(names, (history, {})))
    budget = 20 if actual < 0.1 else 300
    _, took = spend(choice_of(tmp_path, names, budget), budget, lambda _: actual)
    assert 0.9 * budget < took <= budget


def ending_when(condition):
    """A budget of ten minutes, all of which has passed once the condition holds."""
    return patch.object(Stop, "budget_left", lambda _: 0 if condition() else 600)


def test_what_the_end_of_a_budget_cuts_off_is_left_out_and_the_exit_code_is_ordinary(bench):
    cases = {f"A.T{n}": CLEAN for n in range(8)} | {"B.Hangs": ["sh touch hung", "hang"]}
    with ending_when((bench.path / "hung").exists):
        swept = sweep(bench, bench.gtest(cases | {"B.Last": CLEAN}), budget=600)
    assert (swept.code, swept.run.status, swept.not_clean) == (0, "finished", {})
    assert (len(swept.results), swept.run.planned, swept.run.left_out) == (8, 8, 2)
    assert {each.work.checks.timeout for each in swept.of(events.BatchStarted)} == {300}
    summary = command(bench.store, "summary")[0]
    part = "only a part of the tests ran (--budget 10m, 2 results left out)"
    assert f"Passed under memcheck, but {part}" in summary
    assert (
        "8 of 10 tests: 8 not checked before" in summary and "cannot aim at every kernel" in summary
    )


def test_the_end_of_a_budget_hides_no_finding_and_no_empty_run_passes(bench):
    suite = bench.gtest({"A.Overruns": [OVERRUN, "hang"], "A.Next": CLEAN})
    seen = []

    def note(event):
        if isinstance(event, events.FindingSeen):
            seen.append(event)

    with ending_when(lambda: seen):
        swept = sweep(bench, suite, budget=600, until=note)
    assert (swept.code, swept.run.status, list(swept.results)) == (1, "finished", ["A.Overruns"])
    with ending_when(lambda: True):
        swept = sweep(bench, suite, budget=600)
    assert swept.code == 3 and "the budget is too short" in swept.run.problems[0]


def test_an_interrupted_budget_resumes(bench):
    cases = {f"A.T{n}": launch("scan") for n in range(20)}
    stopped = covered(
        bench, bench.gtest(cases), budget=600, until=lambda e: isinstance(e, events.TestsDecided)
    )
    assert (stopped.code, len(stopped.results)) == (130, 8)
    swept = resume(bench)
    assert (swept.code, len(swept.results), swept.run.left_out) == (0, 20, 0)
    assert [each.results for each in swept.run.chosen] == [20]
    assert len(bench.latest("test", "launches")) == 20


def test_each_slice_has_its_fixtures_around_it(bench):
    listfile = """
        cue(up "mkdir ready" FIXTURES_SETUP data)
        cue(down "rmdir ready" FIXTURES_CLEANUP data)
        foreach(n RANGE 1 3)
          cue(use${n} "test -d ready" FIXTURES_REQUIRED data)
        endforeach()
    """
    build = ctest_directory(bench, listfile)
    with patch.object(Pacing, "_slice", lambda self, *_: [self._waiting.pop()]):
        swept = sweep(bench, build, budget=600, procs_per_gpu=3)
    assert (swept.code, swept.not_clean, len(swept.results)) == (0, {}, 5)
    assert swept.batches[:6] == [["up"], ["use3"], ["down"], ["up"], ["use2"], ["down"]]
    assert not (bench.path / "build/ready").exists()


def test_a_dry_run_lists_what_fits_with_reasons(bench):
    bench.gtest({"A.Long": CLEAN, "A.Other": CLEAN, "A.Scans": CLEAN}, "unit")
    store_run(bench.store, {"A.Long": (500, {}), "A.Other": (9, {}), "A.Scans": (5, {"scan": 1})})
    output, errors = command_on(
        bench, "submit", "unit", "--budget=1m", "--dry-run", "--format=json"
    )
    assert [(row["test"], row["estimate_s"], row["reason"]) for row in json.loads(output)] == [
        ("A.Scans", 5, "to launch every kernel"),
        ("A.Other", 9, "longest unchecked"),
    ]
    assert "2 of 3 tests chosen. Estimate: 14.0 s on 1 GPU." in errors


def suites_with_few_kernels(bench, **launching):
    """Only the small suite launches kernels. The large one has the longest test."""
    quick = {f"Plain.T{n}": CLEAN for n in range(8)}
    bench.gtest({**quick, "Plain.Long": [CLEAN, "sh sleep 0.2"]}, "large")
    bench.gtest({f"Kernel.{k}": [launch(k), *steps] for k, steps in launching.items()}, "small")
    assert covered(bench, "large", "small").code == 0


def test_the_kernels_are_launched_before_a_larger_suite_takes_its_turn(bench):
    suites_with_few_kernels(bench, scan=[], sort=[])
    swept = covered(bench, "large", "small", budget=600)
    assert sorted(swept.batches[0]) == ["Kernel.scan", "Kernel.sort"]
    assert len(swept.results) == 11 and "Some kernels" not in command(bench.store, "summary")[0]


def test_other_tests_run_beside_a_long_one_and_a_kernel_that_is_missed_is_told_of(bench):
    suites_with_few_kernels(bench, scan=["sh test ! -e slow || sleep 600"])
    bench.write("slow", "")
    done = []

    def note(event):
        if isinstance(event, events.TestsDecided):
            done.extend(event.tests)

    with ending_when(lambda: len(done) == 9):
        swept = covered(bench, "large", "small", budget=600, procs_per_gpu=2, until=note)
    assert (swept.code, swept.batches[0], swept.run.left_out) == (0, ["Kernel.scan"], 1)
    assert "did not get through 1 of 1 test chosen to launch" in command(bench.store, "summary")[0]
