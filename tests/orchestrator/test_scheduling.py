"""The scheduler against simulated GPUs. Every second here is a simulated one."""

import random
from collections import Counter
from dataclasses import replace

import pytest
from simulator import CURVES, Night, Workload, fixed_split, simulate, standard

from cudasan_batch.orchestrator.scheduling.blame import Ask
from cudasan_batch.orchestrator.scheduling.lanes import Past
from cudasan_batch.orchestrator.scheduling.profiles import Profile
from cudasan_batch.orchestrator.scheduling.sizing import worth_recalling
from cudasan_batch.orchestrator.scheduling.slots import Flight, Job
from cudasan_batch.orchestrator.scheduling.tuner import Tuner
from cudasan_batch.orchestrator.scheduling.tunings import REMEMBERED_RUNS, Tuning, recollect


@pytest.mark.parametrize(
    ("name", "best"), [("launch-bound", 1), ("host-bound", 13), ("racecheck", 3)]
)
def test_the_best_number_of_processes_is_found_and_remembered(name, best):
    workload = standard(name)
    first = simulate([workload])
    second = simulate([workload], last=first)
    assert (first.chosen, second.chosen, second.devices[0].most) == (best, best, best)
    assert first.seconds < 1.5 * fixed_split(workload, best)
    assert second.seconds < 1.15 * fixed_split(workload, best)


@pytest.mark.parametrize(
    ("name", "rounds"), [("launch-bound", 1), ("racecheck", 1), ("host-bound", 2)]
)
def test_a_short_sweep_has_a_second_round_only_if_processes_hardly_slow_one_another(name, rounds):
    night = simulate([standard(name)], last=simulate([standard(name)]))
    assert round(len(night.launches) / night.chosen) == rounds


def test_starts_take_turns_so_that_a_round_does_not_wait_for_all_of_them():
    workload = standard("host-bound")
    night = simulate([workload], last=simulate([workload]))
    assert max(Counter(now for now, *_ in night.launches).values()) == 4
    assert night.seconds < 1.05 * fixed_split(workload, 13)
    assert [now for now, *_ in simulate([workload], fixed=13).launches[:13]] == [0] * 13


@pytest.mark.parametrize(
    ("speedup", "seconds", "resumed"), [(2.8, 40, True), (1.5, 22, False), (1.5, 600, True)]
)
def test_an_unfinished_climb_is_resumed_only_if_it_may_repay_its_trial(speedup, seconds, resumed):
    tuner = Tuner(16, 500, prior=Tuning({3: speedup, 1: 1.0}), timed=True, weight=seconds)
    assert tuner.searching == resumed


def test_a_first_climb_that_has_been_linear_does_not_stop_to_repeat_a_modest_gain():
    for rng in map(random.Random, range(30)):
        seconds = [0.22 * rng.uniform(0.5, 1.5) for _ in range(760)]
        workload = replace(standard("host-bound"), seconds=seconds)
        assert simulate([workload]).seconds < 1.5 * fixed_split(workload, 13)


def test_a_remembered_number_that_has_stopped_being_right_is_dropped():
    workload = Workload("suite", "racecheck", [0.05] * 3000, CURVES["host-bound"])
    first = simulate([workload])
    changed = replace(workload, curve=CURVES["launch-bound"])
    assert first.chosen == 13
    assert simulate([changed], last=first).chosen == 1


def two_sizes(curve, seed):
    """One test in ten is a thousand times as long, as with tests over a range of sizes."""
    rng = random.Random(seed)
    seconds = [rng.uniform(0.5, 1.5) * rng.choice([1, *[0.001] * 9]) for _ in range(5000)]
    return Workload("suite", "racecheck", seconds, CURVES[curve])


def test_tests_of_two_sizes_seldom_lead_to_too_many_processes():
    choices = [simulate([two_sizes("launch-bound", seed)], tick=0.25).chosen for seed in range(8)]
    assert choices.count(1) >= 6


@pytest.mark.parametrize(
    ("workload", "nights"),
    [
        (two_sizes("host-bound", 0), 1),
        (Workload("suite", "racecheck", [0.05] * 1000, CURVES["host-bound"]), REMEMBERED_RUNS),
    ],
    ids=["uneven", "even"],
)
def test_a_wrong_choice_that_shows_no_drift_does_not_last(workload, nights):
    night = simulate([workload], fixed=1)
    night.tunings[workload.name, workload.tool, "model"] = [Tuning({1: 1.0, 3: 0.9})]
    choices = [(night := simulate([workload], last=night)).chosen for _ in range(nights)]
    assert choices == [*[1] * (nights - 1), 13]


def test_a_search_that_confirms_the_curve_exactly_is_not_repeated_every_night():
    old = Tuning({3: 3.0, 1: 1.0})
    workload = Workload("suite", "racecheck", [0.1] * 300, {1: 1, 3: 3.3})
    night = simulate([workload], fixed=1)
    night.tunings[workload.name, workload.tool, "model"] = [old] * REMEMBERED_RUNS
    (tunings,) = simulate([workload], last=night, cores=3).tunings.values()
    assert tunings[0].speedup == pytest.approx(old.speedup)
    assert not recollect(tunings, Past()).doubtful


def test_without_history_the_suite_that_starts_the_fewest_tests_at_once_ends_the_sweep():
    sizes = {"launch-bound": 6000, "racecheck": 5000, "host-bound": 4000}
    suites = [Workload(name, "racecheck", [0.2] * sizes[name], CURVES[name]) for name in sizes]
    launches = simulate(suites, gpus=3, tick=0.25).launches
    assert {launch.program.argv[0] for *_, launch in launches[:3]} == set(CURVES)
    gpus = {
        name: {gpu for _, gpu, each in launches if each.program.argv == (name,)} for name in sizes
    }
    assert gpus["host-bound"] < gpus["racecheck"] == {0, 1, 2}
    assert launches[-1][2].program.argv == ("launch-bound",)


def test_contention_does_not_inflate_remembered_durations():
    workload = standard("racecheck")
    (past,) = simulate([workload], last=simulate([workload])).pasts.values()
    assert sum(past.solo.values()) == pytest.approx(sum(workload.seconds), rel=0.15)


def test_each_test_is_corrected_for_the_company_that_it_had_itself():
    workload = Workload("suite", "memcheck", [4, 5, 6] * 33, CURVES["launch-bound"])
    night = simulate([workload])
    (past,) = night.pasts.values()
    assert night.devices[0].most == 3
    assert [past.solo[str(n)] for n in range(99)] == pytest.approx(workload.seconds, rel=0.3)


def test_last_nights_findings_go_first_and_then_the_longest():
    workload = Workload("suite", "memcheck", [0.1] * 200 + [30], CURVES["launch-bound"])
    first = simulate([workload])
    (key,) = first.pasts
    first.pasts[key] = Past(first.pasts[key].solo, frozenset(["150"]), frozenset(["150"]))
    launches = [
        [test.name for test in launch.tests]
        for *_, launch in simulate([workload], last=first).launches
    ]
    assert (launches[0], launches[1][0]) == (["150"], "200")


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_an_idle_gpu_takes_over_from_a_long_batch(tool):
    workload = Workload("suite", tool, [0.01] * 30 + [10] * 30, CURVES["launch-bound"])
    assert simulate([workload], gpus=2, fixed=1).seconds < 200


@pytest.mark.parametrize(
    ("tool", "longest", "recalled"),
    [("memcheck", 400, False), ("memcheck", 8, True), ("racecheck", 400, True)],
)
def test_a_long_test_is_not_run_again_to_share_out_the_short_ones_behind_it(
    tool, longest, recalled
):
    lane = Workload("suite", tool, [1] * 100, CURVES["launch-bound"]).lane()
    job = Job(lane, Ask(list(lane.tests)), print, follow_up=False)
    flight = Flight(1, job, Profile(Tuner(16, 100, timed=True)), began=0, heard=460, gpus=32)
    flight.ended, flight.ended_weight, flight.longest_silence = 60, 60, longest
    assert worth_recalling(flight, 460, 1, processes=32, idle=True, surplus=False) == recalled


def test_a_silent_test_keeps_its_gpu_longer_the_more_gpus_there_are():
    def company(gpus):
        workload = Workload("suite", "racecheck", [1] * 300 * gpus, CURVES["launch-bound"])
        workload.seconds[40] = 60
        return simulate([workload], gpus=gpus, last=last, tick=0.25).devices[0].most

    last = Night(0, [], {}, {("suite", "racecheck", "model"): [Tuning({1: 1.0, 3: 0.6})]}, [])
    assert (company(1), company(8)) == (2, 1)


@pytest.mark.parametrize(("listed", "size"), [(30_000, 30_000), (0, 7746)])
def test_a_batch_stays_short_enough_to_name_unless_it_is_the_whole_program(listed, size):
    lane = standard("launch-bound").lane()
    names = [f"{n:099}" for n in range(30_000)]
    lane = replace(lane, program=replace(lane.program, listed=listed), tests=dict.fromkeys(names))
    assert len(lane.take(lane.weight)) == size


def test_memory_and_cores_limit_the_processes():
    large = replace(standard("host-bound"), gpu_bytes=20 * 2**30)
    assert simulate([large]).devices[0].most == 3
    assert simulate([standard("host-bound")], cores=5).devices[0].most == 5


def test_many_small_suites_overlap_their_starts():
    suites = [
        Workload(f"suite{n}", "memcheck", [0.001] * 20, CURVES["launch-bound"]) for n in range(40)
    ]
    night = simulate(suites)
    assert (len(night.launches), night.devices[0].most) == (40, 4)


def test_a_suite_that_needs_two_gpus_gets_both_to_itself():
    pair, other = (
        Workload(name, "memcheck", [1] * 8, CURVES["racecheck"]) for name in ("pair", "other")
    )
    night = simulate([pair, other], gpus=2, lanes=[pair.lane(gpus=2), other.lane()])
    wide = [(now, gpu, launch) for now, gpu, launch in night.launches if launch.more_gpus]
    assert {launch.program.argv[0] for *_, launch in wide} == {"pair"}
    for began, gpu, launch in wide:
        assert launch.more_gpus == (f"GPU-{1 - gpu}",)
        assert [
            each for now, _, each in night.launches if began <= now < began + len(launch.tests)
        ] == [launch]
