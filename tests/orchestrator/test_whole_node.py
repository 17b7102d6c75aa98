"""Tests that need several GPUs, or nothing beside them."""

import sys

import pytest

from cudasan_batch.orchestrator import events
from cudasan_batch.orchestrator.errors import UsageError
from standins.bench import CLEAN, compiled
from standins.in_process import request_for, sweep
from standins.suites import CUDA_IN_PYTHON

PASSED = ("passed", "clean")
COUNTS_GPUS = """
visible = os.environ.get("CUDA_VISIBLE_DEVICES")
GPUS = len(visible.split(",")) if visible else 2
"""
SKIPPING = """
def test_one(): cuda()
@pytest.mark.skipif(GPUS < 2, reason="needs two")
def test_two(): cuda("now memcheck.global_write")
@pytest.mark.skip(reason="not on Linux")
def test_never(): pass
"""
BY_DEVICE = """
@pytest.mark.parametrize("device", range(GPUS))
def test_on(device): cuda()
"""
#: It fails unless it is the only test that runs, until another has tried or a second has passed.
HOLDS_THE_PORT = (
    "sh mkdir port || { touch collided; exit 1; }; for i in $(seq 10); do"
    " [ -e collided ] && break; sleep 0.03; done; rmdir port"
)


@pytest.fixture
def two_gpus(bench):
    bench.env |= {"STANDIN_GPUS": "2", "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    return bench


def pytest_sweep(bench, tests, **flags):
    bench.write("test_a.py", CUDA_IN_PYTHON + COUNTS_GPUS + tests)
    return sweep(bench, "test_a.py", python=sys.executable, **flags)


def on_all_gpus(bench):
    latest = "run_id = (SELECT max(run_id) FROM runs)"
    tries = bench.sql(f"SELECT test, conditions FROM attempts WHERE {latest} ORDER BY test, number")
    return [(test.partition("::")[2], "all-gpus" in conditions) for test, conditions in tries]


def test_a_skip_is_tried_with_all_gpus_and_history_remembers_the_answer(two_gpus):
    expected = {
        "test_a.py::test_two": ("passed", "findings"),
        "test_a.py::test_never": ("skipped", "skipped"),
    }
    first = pytest_sweep(two_gpus, SKIPPING)
    assert (first.not_clean, first.code) == (expected, 1)
    assert {("test_never", True), ("test_two", False)} <= set(on_all_gpus(two_gpus))

    second = sweep(two_gpus, "test_a.py", python=sys.executable)
    assert (second.not_clean, second.code) == (expected, 1)
    tries = set(on_all_gpus(two_gpus))
    assert tries == {("test_never", False), ("test_one", False), ("test_two", True)}
    assert second.results["test_a.py::test_never"].tried_gpus == 2


def test_a_skip_for_another_reason_is_tried_with_all_gpus_again(two_gpus):
    tries = []
    for reason in ("old", "old", "new"):
        two_gpus.gtest({"A.Skips": f"skip {reason}", "A.Runs": CLEAN})
        skipped = sweep(two_gpus, "suite").results["A.Skips"]
        tries.append(any("all-gpus" in each.conditions for each in skipped.tries or ()))
    assert tries == [True, False, True]


@pytest.mark.parametrize(("gpus", "devices"), [(None, [0, 1]), (1, [0])])
def test_what_is_listed_for_each_gpu_can_be_run(two_gpus, gpus, devices):
    swept = pytest_sweep(two_gpus, BY_DEVICE, gpus=gpus)
    assert swept.verdicts == {f"test_a.py::test_on[{device}]": PASSED for device in devices}
    assert swept.code == 0


def test_an_override_gives_gpus_and_too_many_are_a_reason_to_skip(two_gpus):
    counts = "sh echo $CUDA_VISIBLE_DEVICES | tr , '\\n' | wc -l >{}"
    two_gpus.gtest({f"A.N{n}": [CLEAN, counts.format(n)] for n in (1, 2, 4)})
    overrides = "".join(f'[[override]]\ntest = "A.N{n}"\ngpus = {n}\n' for n in (2, 4))
    swept = sweep(two_gpus, "suite", settings=overrides)
    assert [(two_gpus.path / name).read_text() for name in "12"] == ["1\n", "2\n"]
    assert (swept.not_clean, swept.code) == ({"A.N4": ("skipped", "skipped")}, 0)
    assert swept.results["A.N4"].reason == "it needs 4 GPUs, and the sweep has 2 on a node"


@pytest.mark.parametrize(
    ("in_cuda", "names"),
    [
        ("01 01", "0,1"),
        # The two count alike only in the order of the bus, and a test may choose the other order.
        ("10 01", "{0},{1}"),
        ("10 10", "{0},{1}"),
    ],
)
def test_an_index_is_used_only_if_cuda_has_the_same_gpu_there(two_gpus, in_cuda, names):
    library = compiled("libcuda.cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1")
    (two_gpus.state / "libcuda.so.1").symlink_to(library)
    two_gpus.env |= {"LD_LIBRARY_PATH": str(two_gpus.state), "STANDIN_ORDERS": in_cuda}
    two_gpus.gtest({"A.T": [CLEAN, "sh echo $CUDA_VISIBLE_DEVICES >seen"]})
    sweep(two_gpus, settings='[[suite]]\npath = "suite"\ngpus = 2')
    seen = sorted((two_gpus.path / "seen").read_text().strip().split(","))
    uuids = [f"GPU-{digit * 8}-{digit * 4}-{digit * 4}-{digit * 4}-{digit * 12}" for digit in "01"]
    assert ",".join(seen) == names.format(*uuids)


def test_the_only_gpu_has_the_index_0(bench):
    bench.gtest({"A.T": [CLEAN, "sh [ $CUDA_VISIBLE_DEVICES = 0 ]"]})
    assert sweep(bench, "suite").code == 0


@pytest.mark.parametrize("table", ["", "[memcheck]", "[[suite]]\npath = 'a'", "[[override]]"])
def test_a_choice_of_gpus_under_env_is_refused(bench, table):
    with pytest.raises(UsageError, match="setting it for cudasan-batch itself"):
        request_for(bench, f"{table}\nenv.CUDA_VISIBLE_DEVICES = '1'")


def test_tests_that_run_alone_do_not_collide(two_gpus):
    two_gpus.gtest({f"A.T{number}": [CLEAN, HOLDS_THE_PORT] for number in range(2)})
    swept = sweep(two_gpus, "suite", isolate=True, settings="[[override]]\nalone = true")
    assert (swept.code, len(swept.batches)) == (0, 2)
    assert not (two_gpus.path / "collided").exists()


def test_a_test_that_fails_only_beside_others_passes_and_gets_advice(two_gpus):
    # The server ends only once the client has failed three times, or nothing else is left to run.
    tries = "[ -e tries ] && [ $(wc -l <tries) -ge 3 ]"
    two_gpus.gtest(
        {
            "A.Server": [CLEAN, f"sh touch port; until {tries}; do sleep 0.02; done; sleep 0.2"],
            "A.Client": [CLEAN, "sh echo >>tries; [ $(wc -l <tries) -gt 3 ]"],
        }
    )
    swept = sweep(two_gpus, "suite", isolate=True)
    client = swept.results["A.Client"]
    assert (client.outcome, client.flaky, client.fails_alone) == ("passed", False, False)
    assert any("alone = true" in note and "A.Client" in note for note in swept.run.notes)
    assert swept.code == 0


def test_real_failures_cost_few_tries_on_an_empty_node_and_each_only_one(two_gpus):
    tries = "[ $(cat tries | wc -l) -ge 9 ]"
    cases = {f"A.T{number}": [CLEAN, "sh echo >>tries; false"] for number in range(3)}
    two_gpus.gtest({"A.Long": [CLEAN, f"sh until {tries}; do sleep 0.02; done"], **cases})
    tried_alone = []
    for _ in range(2):
        two_gpus.write("tries", "")
        swept = sweep(two_gpus, "suite", isolate=True, procs_per_gpu=2)
        conditions = [each.conditions for row in swept.rows for each in row.tries or ()]
        tried_alone.append(sum("empty-node" in each for each in conditions))
    assert tried_alone == [2, 1]
    assert [swept.results[test].fails_alone for test in cases] == [True] * 3


MARKED = """
def test_plain(): cuda()
@pytest.mark.serial
def test_serial(): cuda()
@pytest.mark.xdist_group("port")
def test_positional(): cuda()
@pytest.mark.xdist_group(name="port")
def test_named(): cuda()
"""


def test_pytests_marks_keep_tests_apart(two_gpus):
    swept = pytest_sweep(two_gpus, MARKED)
    constraints = {
        test.partition("::")[2]: (each.work.constraints.serial, each.work.constraints.locks)
        for each in swept.of(events.BatchStarted)
        for test in each.work.tests
    }
    assert constraints == {
        "test_plain": (False, ()),
        "test_serial": (True, ()),
        "test_positional": (False, ("xdist_group port",)),
        "test_named": (False, ("xdist_group port",)),
    }
    assert swept.code == 0
