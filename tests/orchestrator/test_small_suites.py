"""Suites with too few tests to tune in one run. Every second here is a simulated one."""

from dataclasses import replace

import pytest
from simulator import CURVES, best_split, lower_bound, nights, simulate, small

from cudasan_batch.orchestrator.scheduling.lanes import Past
from cudasan_batch.orchestrator.scheduling.tuner import Tuner
from cudasan_batch.orchestrator.scheduling.tunings import REMEMBERED_RUNS, Tuning, recollect


@pytest.mark.parametrize(
    ("name", "processes", "choices"),
    [
        ("launch-bound", [1, 3, 1, 1, 1], [1, 1, 1, 1, 1]),
        ("racecheck", [1, 3, 7, 3, 3], [1, 3, 3, 3, 3]),
        ("host-bound", [1, 3, 7, 13, 13], [1, 3, 7, 13, 13]),
    ],
)
def test_it_climbs_one_rung_a_night_and_stays_at_the_best(name, processes, choices):
    workload = small(name, 14)
    swept = nights([workload], 5)
    assert [night.devices[0].most for night in swept] == processes
    assert [night.chosen for night in swept] == choices
    assert swept[-1].seconds < 1.1 * best_split(workload, tick=0.1)


@pytest.mark.parametrize("name", CURVES)
@pytest.mark.parametrize("tests", [40, 100])
def test_a_climb_that_its_first_night_left_unfinished_goes_on(name, tests):
    workload = small(name, tests)
    assert nights([workload], 5)[-1].seconds < 1.15 * best_split(workload, tick=0.1)


def test_long_tests_stay_in_company_during_a_trial():
    workload = replace(small("host-bound", 13), seconds=[30] * 13)
    assert [night.chosen for night in nights([workload], 4, tick=0.25)] == [1, 3, 7, 13]


def test_a_settled_suite_of_few_tests_has_no_trial_in_every_run():
    assert nights([small("launch-bound", 100)], 3)[-1].devices[0].most == 1


def test_a_night_of_trial_leaves_the_remembered_durations_alone():
    first, second = nights([small("launch-bound", 14)], 2)
    assert [past.solo for past in second.pasts.values()] == [p.solo for p in first.pasts.values()]


def test_a_long_first_test_is_not_taken_for_the_cost_of_a_start():
    workload = replace(small("launch-bound", 12), seconds=[30] * 12)
    ((tuning,),) = simulate([workload]).tunings.values()
    assert tuning.startup < 2


def test_a_choice_that_has_stopped_being_right_is_tried_again():
    workload = small("launch-bound", 14)
    settled = nights([workload], 2)[-1]
    later = nights([replace(workload, curve=CURVES["host-bound"])], REMEMBERED_RUNS, settled)
    assert [night.chosen for night in later] == [*[1] * (REMEMBERED_RUNS - 1), 3]


def test_a_trial_that_confirms_the_curve_exactly_is_not_repeated_every_night():
    swept = nights([small("launch-bound", 12, seed=1)], 4 + 3 * REMEMBERED_RUNS)[4:]
    trials = [night.seconds > 1.2 * min(each.seconds for each in swept) for night in swept]
    assert sum(trials) == 3


def test_a_speedup_that_is_capped_again_still_counts_as_a_trial():
    old = Tuning({13: 12.0, 1: 1.0, 7: 7.0})
    past = Past({"test": 5.0})
    prior = recollect([old] * REMEMBERED_RUNS, past)
    tuner = Tuner(13, 14, prior=prior, timed=True, weight=70)
    assert tuner.level == 7
    tuner.night_trial.weight, tuner.night_trial.gpu_seconds = 70, 9
    new = tuner.tuning()
    assert (new.best, new.speedup) == (13, pytest.approx(old.speedup))
    assert not recollect([new, *[old] * REMEMBERED_RUNS], past).doubtful


def test_durations_from_a_crowded_night_are_no_baseline():
    workload = small("host-bound", 14)
    assert simulate([workload], last=simulate([workload], fixed=4)).chosen == 1


def test_a_trial_that_ran_nothing_changes_nothing():
    prior = Tuning({1: 1.0}, calibrated=True)
    tuner = Tuner(16, 14, prior=prior, timed=True, weight=70)
    assert (tuner.level, tuner.tuning()) == (3, prior)


def test_suites_that_share_a_sweep_each_keep_tests_for_their_own_trial():
    workloads = [small("host-bound", 40, seed) for seed in range(12)]
    assert nights(workloads, 4, tick=0.25)[-1].seconds < 1.3 * lower_bound(workloads, 1)
