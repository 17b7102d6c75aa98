"""What the scheduler and the tuner decide. No process runs here, and every second is modelled."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from cudasan_batch.orchestrator.plan.timings import TRUSTED_RUNS, SuiteHistory
from cudasan_batch.orchestrator.runs.progress import Forecast
from cudasan_batch.orchestrator.schedule.orders import Extend, Preempt, Release, Start
from cudasan_batch.orchestrator.schedule.queue import SuiteQueue
from cudasan_batch.orchestrator.schedule.scheduler import Scheduler
from cudasan_batch.workers.model import test as model
from standins.model_gpus import GIB, Night, Suite, host_bound, launch_bound, model_worker

LAUNCH_BOUND = Suite([0.0005] * 24_000, launch_bound)


def orders(night, kind):
    return [(moment, order) for moment, order in night.orders if isinstance(order, kind)]


@pytest.fixture(scope="module")
def stepped_down():
    return Night(LAUNCH_BOUND)


@pytest.mark.parametrize(
    "suites",
    [
        [Suite([1] * 300)],
        [Suite([5] * 15)],
        [Suite([5], name=f"program{n}") for n in range(40)],
        [Suite([2] * 5, name=f"small{n}") for n in range(12)],
    ],
    ids=["a large suite", "a small one", "plain executables", "many small suites"],
)
def test_a_first_night_fills_the_machine(suites):
    assert max(Night(*suites).processes) == 15


def test_cores_and_memory_limit_the_processes():
    assert max(Night(Suite([1] * 100), cores=4).processes) == 4
    large = Suite([1] * 100, gpu_bytes=20 * GIB)
    assert max(Night(large, last=Night(large, cores=3)).processes) == 4


@pytest.mark.parametrize(
    "suites",
    [
        [Suite([1] * 100 + [30])],
        [Suite([5], name=f"locked{n}", locks=("disk",)) for n in range(3)],
    ],
    ids=["full", "waiting for a lock"],
)
def test_room_is_spare_only_once_every_test_has_a_process_that_has_begun(suites):
    night = Night(*suites)
    assert night.spare[0] >= orders(night, Start)[-1][0] + suites[0].startup


def test_four_processes_start_at_a_time_unless_their_number_is_fixed():
    def most_at_once(night):
        return max(Counter(moment for moment, _ in orders(night, Start)).values())

    suite = Suite([1] * 100)
    assert (most_at_once(Night(suite)), most_at_once(Night(suite, fixed=13))) == (4, 13)


def test_one_process_is_chosen_on_clear_evidence_and_remembered(stepped_down):
    assert (stepped_down.tuning().procs, stepped_down.processes[-1]) == ([1, 15], 1)
    assert stepped_down.tuning().speedup == pytest.approx([1, 0.55], rel=0.1)
    second = Night(LAUNCH_BOUND, last=stepped_down)
    assert [len(batch.tests) for batch in second.batches] == [24_000]


def test_a_small_gain_is_no_reason_to_step_down():
    night = Night(replace(LAUNCH_BOUND, speed=lambda processes: 1 if processes == 1 else 0.9))
    assert night.tuning().procs == [15, 1]


def test_a_fixed_number_is_never_probed_or_changed():
    night = Night(LAUNCH_BOUND, fixed=3)
    assert (set(night.processes[:100]), night.tuning().procs) == ({3}, [3])


def test_quick_tests_in_the_probe_do_not_keep_a_host_bound_suite_at_one_process():
    night = Night(Suite([0.02] * 12_000 + [0.0005] * 12_000))
    assert (night.tuning().procs[0], bool(orders(night, Preempt))) == (15, True)
    assert night.seconds < sum([0.02] * 12_000) / 4


def test_a_stored_level_of_one_is_dropped_when_the_suite_has_changed(stepped_down):
    night = Night(Suite([0.005] * 24_000, host_bound), last=stepped_down)
    assert (night.processes[0], max(night.processes), night.tuning().procs[0]) == (1, 15, 15)


def test_a_stored_level_is_measured_again_after_a_week(stepped_down):
    night = Night(LAUNCH_BOUND, last=stepped_down)
    night.histories["suite"].tunings = [night.tuning()] * TRUSTED_RUNS
    assert max(Night(replace(LAUNCH_BOUND, seconds=[0.0005] * 24_000), last=night).processes) > 1


def test_a_suite_with_too_few_tests_to_tell_is_not_probed():
    assert Night(Suite([0.1] * 2000)).processes[0] == 4


def test_running_out_of_memory_halves_the_level_and_the_next_night_starts_there():
    suite = Suite([1] * 600, kind="pytest", stands=dict.fromkeys(range(10, 600, 50), 7))
    first = Night(suite)
    assert first.tuning().memory_limit <= 7
    assert sum(len(batch.tests) == 1 for batch in first.batches) < 12
    assert 1 < max(Night(suite, last=first).processes) <= 7


def test_a_test_that_always_runs_out_of_memory_runs_last_and_gives_the_level_back():
    night = Night(Suite([1] * 3000, kind="pytest", stands={10: 1}))
    assert [test.name for test in night.batches[-1].tests] == ["10"]
    assert (night.processes[-1], night.tuning().memory_limit) == (1, None)
    assert 15 in night.processes[len(night.processes) // 2 :]


def test_last_nights_findings_go_first_and_then_the_longest():
    suite = Suite([0.1] * 200 + [30])
    first = Night(suite)
    first.histories["suite"].had_findings = first.histories["suite"].ended_process = {"150"}
    one, two, *_ = ([test.name for test in each.tests] for each in Night(suite, last=first).batches)
    assert (one, two[0]) == (["150"], "200")


def test_batches_shrink_as_a_long_sweep_nears_its_end():
    suite = Suite([0.5] * 6000)
    sizes = [len(batch.tests) for batch in Night(suite, last=Night(suite)).batches]
    assert sizes[0] > 4 * sizes[-16]


@pytest.mark.parametrize(
    ("kind", "tool", "order"),
    [
        ("lit", "racecheck", Release),
        ("gtest", "racecheck", Preempt),
        ("gtest", "memcheck", Preempt),
    ],
)
def test_idle_gpus_take_over_from_a_long_batch(kind, tool, order):
    suite = Suite([0.01] * 90 + [10] * 30, kind=kind, tool=tool)
    night = Night(suite, gpus=4, fixed=1)
    assert orders(night, order)
    assert night.seconds < sum(suite.seconds) / 2


def test_a_batch_is_not_ended_when_its_leak_check_would_lose_more_than_is_gained():
    night = Night(Suite([0.5] * 20 + [1] * 20), fixed=2)
    assert (len(night.batches), orders(night, Preempt)) == (2, [])


@pytest.mark.parametrize(("listed", "size"), [(30_000, 30_000), (0, 7745)])
def test_a_batch_stays_short_enough_to_name_unless_it_is_the_whole_program(listed, size):
    work = Suite([]).work()
    work.program = replace(work.program, listed=listed)
    work.tests = {f"{n:099}": model.Test(f"{n:099}") for n in range(30_000)}
    assert len(SuiteQueue(work, SuiteHistory()).take(30_000).tests) == size


def test_a_suite_that_needs_two_gpus_gets_both_to_itself():
    pair = Suite([1] * 8, name="pair", options={"gpus": 2})
    other = Suite([1] * 8, name="other")
    starts = orders(Night(pair, other, gpus=2), Start)
    wide = [(moment, order) for moment, order in starts if order.batch.more_gpus]
    assert {order.batch.program.argv[0] for _, order in wide} == {"pair"}
    for began, order in wide:
        assert order.batch.more_gpus == (f"GPU-{1 - order.worker}",)
        meanwhile = [o for moment, o in starts if began <= moment < began + len(order.batch.tests)]
        assert meanwhile == [order]


def test_nothing_starts_on_a_gpu_while_it_is_unavailable():
    scheduler = Scheduler(procs_per_gpu=1)
    scheduler.add_queues([SuiteQueue(Suite([1] * 8).work(), SuiteHistory())])
    for id in range(2):
        scheduler.add_gpu(id, model_worker(id, gpus=2), "node", now=0)
    scheduler.set_unavailable(["GPU-0"])
    assert [order.worker for order in scheduler.assign(now=0)] == [1]
    scheduler.set_unavailable([])
    assert [order.worker for order in scheduler.assign(now=0)] == [0]


@pytest.mark.parametrize("seed", range(5))
def test_every_test_of_uneven_suites_gets_one_result(seed):
    rng = random.Random(seed)
    suites = [
        Suite(
            [rng.lognormvariate(-3, 2) for _ in range(rng.choice([1, 20, 900]))],
            rng.choice([host_bound, launch_bound]),
            f"suite{n}",
            rng.choice(["gtest", "pytest"]),
            stands={rng.randrange(20): rng.choice([1, 4])},
        )
        for n in range(5)
    ]
    night = Night(*suites, gpus=3, last=Night(*suites, gpus=3))
    assert [len(night.histories[s.name].seconds) for s in suites] == [
        len(s.seconds) for s in suites
    ]


@pytest.mark.parametrize(("fall", "shown"), [(1, True), (0.2, False), (3, False)])
def test_the_time_left_is_shown_only_while_it_falls_as_fast_as_time_passes(fall, shown):
    forecast = Forecast(0)
    said = [forecast.if_believable(100 - fall * now, now) for now in range(20)]
    assert said[:10] == [None] * 10
    assert (said[-1] == 100 - fall * 19) is shown


def given(night):
    """Return the tests of each order that gave a process any, as numbers."""
    batches = (order.batch for _, order in orders(night, Start | Extend))
    return [[int(test.name) for test in batch.tests] for batch in batches if batch.tests]


def test_pytest_processes_live_for_the_whole_of_an_uneven_sweep_and_end_together():
    rng = random.Random(1)
    seconds = [min(10, rng.lognormvariate(-1, 1.5)) for _ in range(2000)]
    night = Night(Suite(seconds, kind="pytest", startup=10, cases=8))
    assert len(night.batches) == 15
    assert night.seconds < 10 + 1.2 * sum(seconds) / 15


def test_a_waiting_process_takes_over_the_cases_of_a_slow_function():
    suite = Suite([0.1] * 60 + [10] * 20 + [0.1] * 320, kind="pytest", startup=10, cases=20)
    night = Night(suite, fixed=4)
    assert len(night.batches) == 4 and orders(night, Release)
    assert night.seconds < 10 + 1.25 * sum(suite.seconds) / 4


def test_a_long_test_does_not_hold_up_the_other_functions_of_its_batch():
    suite = Suite([60, 60] + [0.2] * 1200, kind="pytest")
    night = Night(suite, fixed=4)
    assert [order.batch_id for _, order in orders(night, Release)] == [1, 2]
    assert night.seconds < 1.1 * sum(suite.seconds) / 4


def test_a_long_test_keeps_the_other_cases_of_its_function_while_other_tests_wait():
    suite = Suite([1] * 400, kind="pytest", cases=10)
    suite.seconds[101] = 20
    night = Night(suite, fixed=2)
    assert [tests for tests in given(night) if 102 in tests] == [list(range(101, 110))]


def test_a_first_sweep_runs_one_case_of_each_function_and_then_keeps_the_rest_together():
    in_order = given(Night(Suite([1] * 400, kind="pytest", cases=10), fixed=2))
    assert [test for tests in in_order for test in tests][:40] == list(range(0, 400, 10))
    assert list(range(101, 110)) in in_order


def test_the_cases_of_a_parameterised_googletest_wait_for_the_first_of_every_other():
    names = ["In/A.Sum/0", "In/A.Sum/1", "B/0.Typed", "B/1.Typed", "C.Plain"]
    work = Suite([]).work()
    work.tests = {name: model.Test(name) for name in names}
    assert SuiteQueue(work, SuiteHistory()).take(3).tests == names[::2]


def test_no_process_is_started_that_would_be_ready_only_after_the_last_test():
    suite = Suite([0.1] * 300, kind="pytest", startup=10)
    assert len(Night(suite, last=Night(suite)).batches) <= 4


@pytest.mark.parametrize(
    ("memory", "processes"), [({"gpu_bytes": 50 * GIB}, 1), ({"leaked_bytes": 0.4 * GIB}, 3)]
)
def test_a_process_is_replaced_if_it_has_grown_to_more_memory_than_is_left(memory, processes):
    assert len(Night(Suite([1] * 300, kind="pytest", **memory), fixed=1).batches) == processes


@pytest.mark.parametrize(
    ("test", "skipped", "earlier"),
    [
        ("b1", False, ["a0", "a1", "b0"]),
        ("b1", True, ["b0"]),
        ("c0", True, ["a1"]),
        ("d1", False, ["a1", "c0", "d0"]),
    ],
    ids=["an early failure", "a skip", "a skip with a mark", "a late test with a mark"],
)
def test_the_earlier_tests_of_a_large_suite(test, skipped, earlier):
    names = ["a0", "a1", "b0", "b1", "c0", *(f"x{n}" for n in range(300)), "d0", "d1"]
    work = Suite([]).work()
    work.tests = {
        name: model.Test(name, file=name[0], has_dependency_mark=name in ("a1", "c0", "d1"))
        for name in names
    }
    order = SuiteQueue(work, SuiteHistory()).order
    order.note_ending(test, skipped=skipped)
    assert order.before(test) == earlier


def test_a_test_that_waits_for_an_empty_gpu_keeps_no_long_batch_from_being_split():
    def seconds(stands):
        times = [0.1] * 300 + [20] * 12
        suite = Suite(times, kind="pytest", stands=stands, cases=12, startup=2)
        return Night(suite, fixed=8).seconds

    assert seconds({290: 1}) < seconds({}) + 20
