"""Sweeps of many lanes or many small suites. Every second here is a simulated one."""

from dataclasses import replace

import pytest
from simulator import (
    CURVES,
    Workload,
    best_split,
    brief,
    executables,
    lower_bound,
    nights,
    simulate,
    small,
    standard,
)

from cudasan_batch.orchestrator.scheduling.scheduler import Scheduler
from cudasan_batch.workers.frameworks.model import Constraints

BEST = [("launch-bound", 1), ("host-bound", 13), ("racecheck", 3)]


def choices(night):
    return {suite: tunings[0].best for (suite, *_), tunings in night.tunings.items()}


@pytest.mark.parametrize(("name", "best"), BEST)
def test_one_test_with_settings_of_its_own_does_not_mistune_its_suite(name, best):
    workload = standard(name)
    workload.seconds[0], workload.parts = 3, (1, len(workload.seconds) - 1)
    first, second = nights([workload], 2, tick=0.25)
    assert (first.chosen, second.chosen) == (best, best)
    assert second.seconds < 1.15 * best_split(workload, tick=0.25)


@pytest.mark.parametrize(("name", "best"), BEST)
def test_plain_executables_are_tuned_on_their_second_night(name, best):
    first, second = nights([executables(name, 120)], 2, tick=0.25)
    assert (first.devices[0].most, second.chosen) == (4, best)


def test_executables_whose_crowded_durations_look_like_mere_starts_are_tuned_too():
    workload = replace(executables("host-bound", 200), seconds=[1.5] * 200)
    assert nights([workload], 2, tick=0.25)[-1].chosen == 13


def test_an_isolated_suite_is_tuned():
    workload, night = small("host-bound", 120), None
    for _ in range(2):
        night = simulate([workload], last=night, lanes=[workload.lane(isolate=True)], tick=0.25)
    assert night.chosen == 13


@pytest.mark.parametrize(("name", "best"), BEST)
def test_suites_too_small_to_measure_are_tuned_together(name, best):
    workloads = [small(name, 12, seed) for seed in range(12)]
    _, second, third = nights(workloads, 3, tick=0.25)
    assert set(choices(second).values()) == {best}
    assert third.seconds < 1.2 * lower_bound(workloads, 1)


def test_suites_too_brief_to_finish_a_climb_finish_it_together():
    workloads = [brief("host-bound", seed) for seed in range(40)]
    workloads += [replace(brief("host-bound", n), seconds=[0.03] * 300) for n in range(40, 70)]
    first, second = nights(workloads, 2, tick=0.25)
    assert set(choices(first).values()) == {1, 3}
    assert set(choices(second).values()) == {13}


def test_suites_that_do_not_fit_their_pool_form_another():
    names = ("launch-bound", "host-bound")
    workloads = [small(name, 12, seed) for name in names for seed in range(12)]
    night = nights(workloads, 3, tick=0.25)[-1]
    assert [choices(night)[each.name] for each in workloads] == [1] * 12 + [13] * 12


def test_a_pool_stays_whole_on_a_night_when_all_of_it_is_slow():
    workloads = [small("host-bound", 12, seed) for seed in range(12)]
    settled = nights(workloads, 3, tick=0.25)[-1]
    slow = [replace(each, seconds=[3 * test for test in each.seconds]) for each in workloads]
    assert set(choices(simulate(slow, last=settled, tick=0.25)).values()) == {13}


def test_a_pooled_suite_keeps_its_own_footprint():
    workloads = [small("host-bound", 12, seed) for seed in range(16)]
    workloads[0].gpu_bytes = 40 * 2**30
    night = nights(workloads, 3, tick=0.25)[-1]
    held = [tunings[0].footprint.gpu / 2**30 for tunings in night.tunings.values()]
    assert (sorted(held), night.devices[0].most) == ([1] * 15 + [40], 13)


def test_a_suite_that_alone_grows_slower_leaves_a_settled_pool():
    workloads = [small("host-bound", 12, seed) for seed in range(16)]
    settled = nights(workloads, 3, tick=0.25)[-1]
    workloads[5] = replace(workloads[5], seconds=[4 * each for each in workloads[5].seconds])
    after = choices(simulate(workloads, last=settled, tick=0.25))
    assert [suite for suite, best in after.items() if best != 13] == [workloads[5].name]


@pytest.mark.parametrize("seed", range(4))
def test_a_pool_of_few_tests_gets_to_the_top_despite_a_first_night_in_uneven_company(seed):
    swept = nights([small("host-bound", 10, 5 * seed + n) for n in range(5)], 5, tick=0.25)
    curves = [tunings[0].speedup for night in swept for tunings in night.tunings.values()]
    assert all(speedup <= n for curve in curves for n, speedup in curve.items())
    assert min(choices(swept[-1]).values()) >= 7


def test_lanes_that_wait_for_the_same_room_are_not_each_tried_on_every_tick(monkeypatch):
    workload = replace(executables("host-bound", 300), seconds=[0.01] * 300)
    last, tries, place = nights([workload], 2, tick=0.25)[-1], [], Scheduler._place_batch
    monkeypatch.setattr(Scheduler, "_place_batch", lambda *args: tries.append(1) or place(*args))
    night = simulate([workload], last=last, tick=0.25)
    assert len(tries) <= len(night.launches) + night.seconds / 0.25


def test_a_lane_that_waits_for_a_lock_does_not_hold_up_the_rest_of_its_suite():
    workload = Workload("suite", "memcheck", [5] * 4, CURVES["host-bound"], parts=(1,) * 4)
    lanes = workload.lanes()
    for lane in lanes[:2]:
        lane.group = replace(lane.group, constraints=Constraints(locks=("port",)))
    launches = simulate([workload], lanes=lanes).launches
    assert [launch.tests[0].name for now, _, launch in launches if now == 0] == ["0", "2", "3"]
