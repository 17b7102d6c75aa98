"""Real pytest suites, listed and run."""

import os
import re
import sys
import time
from contextlib import closing
from types import SimpleNamespace
from unittest.mock import patch

import hypothesis.strategies
import pytest

from cudasan_batch.workers.frameworks.base import TOKENS, Ended, Started, WantsAllFiles
from cudasan_batch.workers.frameworks.command import COMMAND
from cudasan_batch.workers.model.test import Outcome, Program
from cudasan_batch.workers.process.launcher import Processes
from cudasan_batch.workers.python.hook import cudasan_limits
from standins import suites
from standins.bench import DATA
from standins.in_process import sweep
from standins.marks import slow

PASSED = ("passed", "clean")
CUDA = """
import os, pytest, unittest
def cuda(cue=""):
    os.write(int(os.environ["STANDIN_FD"]), f"@cuda {cue}\\n".encode())
"""


@pytest.mark.parametrize(("tokens", "ran"), [(0, ""), (2, "c"), (3, "ca"), (5, "cab")])
def test_tests_run_in_the_order_given_while_tokens_last(bench, tokens, ran):
    fixture = """
import pytest
@pytest.fixture(scope="session", autouse=True)
def resource():
    yield
    open("torn down", "w")
"""
    bench.write("test_a.py", fixture + "".join(f"def test_{n}(): pass\n" for n in "abcx"))
    [group] = suites.listings(bench, "test_a.py")[0].groups
    a, b, c, gone = group.tests
    bench.write("test_a.py", fixture + "".join(f"def test_{n}(): pass\n" for n in "abc"))
    os.mkfifo(bench.state / TOKENS)
    with open(os.open(bench.state / TOKENS, os.O_RDWR | os.O_NONBLOCK), "r+b", 0) as pipe:
        pipe.write(b"." * tokens)
        status, events = suites.run_natively(bench, group.program, [c, gone, a, b])
        left = pipe.read(9) or b""
    names = [f"test_a.py::test_{n}" for n in ran]
    events = [event for event in events if isinstance(event, Started | Ended)]
    assert events == [e for name in names for e in (Started(name), Ended(name, Outcome.PASSED))]
    assert (status, len(left)) == (0, max(0, tokens - 4))
    assert (bench.path / "torn down").exists() == bool(ran)


def test_a_listing_tells_which_tests_may_depend_on_others(bench):
    marked = "@pytest.mark.dependency()\ndef test_b(): pass"
    bench.write("test_a.py", f"import pytest\ndef test_a(): pass\n{marked}")
    [group] = suites.listings(bench, "test_a.py")[0].groups
    assert [test.has_dependency_mark for test in group.tests] == [False, True]


def test_a_batch_imports_only_the_files_of_its_tests(bench):
    for name in "ab":
        bench.write(f"tests/test_{name}.py", f"open('{name}', 'a').write('.')\ndef test_it(): pass")
    [group] = suites.listings(bench, "tests")[0].groups
    assert suites.run_natively(bench, group.program, group.tests[1:])[0] == 0
    assert [(bench.path / name).read_text() for name in "ab"] == [".", ".."]


def test_files_that_were_collected_together_run_as_their_own_suites(bench):
    bench.write("project/pytest.ini", "")
    for name in "ab":
        bench.write(f"project/{name}/test_{name}.py", CUDA + "def test_it(): cuda()")
    assert sweep(bench, "project/*/test_*.py").verdicts == {
        "a/test_a.py::test_it": PASSED,
        "b/test_b.py::test_it": PASSED,
    }


def test_two_items_with_one_id_each_have_their_result(bench):
    twins = """
@pytest.mark.parametrize("b", ["2-3", "3"])
@pytest.mark.parametrize("a", ["1", "1-2"])
def test_it(a, b): cuda("now memcheck.global_write" if (a, b) == ("1-2", "3") else "")
"""
    bench.write("test_a.py", CUDA + twins)
    assert sweep(bench, "test_a.py").verdicts == {
        "test_a.py::test_it[1-2-3]": PASSED,
        "test_a.py::test_it[1-3]": PASSED,
        "test_a.py::test_it[1-2-2-3]": PASSED,
        "test_a.py::test_it[1-2-3] #2": ("passed", "findings"),
    }


OUTCOMES = """
import pytest, unittest
from unittest import mock
def test_subtest_skips(subtests):
    with subtests.test(): pytest.skip()
def test_subtest_fails(subtests):
    with subtests.test(): assert False
def test_skips_after_a_subtest(subtests):
    with subtests.test(): pass
    pytest.skip()
class TestUnit(unittest.TestCase):
    def test_unittest_subtest_skips(self):
        with self.subTest(n=1): self.skipTest("no")
    @unittest.expectedFailure
    def test_unittest_expects_failure(self): assert False
@pytest.mark.xfail
def test_xfail_by_mark(): assert False
@pytest.mark.xfail
def test_xpass(): pass
def test_xfail_by_call(): pytest.xfail()
@pytest.fixture
def broken(): assert False
def test_fixture_error(broken): pass
def test_left_out_by_a_plugin(): pass
@pytest.mark.parametrize("prompt", [1], ids=["word " * 8_000])
def test_long_id(prompt): pass
class TestWithoutFiles:
    @pytest.fixture(scope="class", autouse=True)
    @staticmethod
    def no_writes():
        with mock.patch("os.write", side_effect=OSError): yield
    def test_os_is_replaced(self): pass
"""
LEAVES_OUT = "def pytest_runtest_protocol(item): return 'left_out' in item.name or None"


def test_outcomes_are_what_pytest_says_and_an_expected_failure_ends_early(bench):
    bench.write("test_a.py", OUTCOMES)
    bench.write("conftest.py", LEAVES_OUT)
    [group] = suites.groups(bench, f"{sys.executable} -m pytest -- test_a.py")
    [long_id] = [test.name.rpartition("::test_")[2] for test in group.tests if test.shared_name]
    assert re.fullmatch(r"long_id\[\w{16}\]", long_id)
    ends = [
        each
        for each in suites.run_natively(bench, group.program, group.tests)[1]
        if isinstance(each, Ended)
    ]
    assert {end.test.rpartition("::test_")[2]: (end.outcome, end.ended_early) for end in ends} == {
        "subtest_skips": ("passed", False),
        "subtest_fails": ("failed", False),
        "skips_after_a_subtest": ("skipped", False),
        "unittest_subtest_skips": ("passed", False),
        "unittest_expects_failure": ("passed", True),
        "xfail_by_mark": ("passed", True),
        "xpass": ("passed", False),
        "xfail_by_call": ("passed", True),
        "fixture_error": ("failed", False),
        "left_out_by_a_plugin": ("skipped", False),
        long_id: ("passed", False),
        "os_is_replaced": ("passed", False),
    }


def test_a_set_of_parameters_has_one_order_in_every_process(bench):
    prints_a_set = Program(COMMAND, (sys.executable, "-S", "-c", "print({*'abcdefghijkl'})"), ".")
    bench.env.pop("PYTHONHASHSEED", None)
    with closing(Processes(bench.env)) as processes:
        assert processes.capture(prints_a_set) == processes.capture(prints_a_set)


def test_a_test_that_is_chosen_by_its_place_among_all_files_is_found(bench):
    hook = "def pytest_collection_modifyitems(items): del items[0]"
    bench.write("tests/conftest.py", hook)
    for name in "ab":
        bench.write(f"tests/test_{name}.py", CUDA + "def test_it(): cuda()")
    assert sweep(bench, "tests").verdicts == {"tests/test_b.py::test_it": PASSED}


def test_a_file_that_cannot_be_imported_without_another_asks_for_all_files(bench):
    bench.write("tests/a/helper.py", "")
    bench.write("tests/a/test_a.py", "")
    bench.write("tests/b/test_b.py", "import helper\ndef test_it(): pass")
    [group] = suites.groups(bench, "tests")
    assert suites.run_natively(bench, group.program, group.tests)[1] == [WantsAllFiles()]


def test_the_limits_of_hypothesis_and_faulthandler_are_lifted():
    @hypothesis.settings(deadline=1, max_examples=1)
    @hypothesis.given(hypothesis.strategies.none())
    def slow(_):
        time.sleep(0.01)

    config = SimpleNamespace(getini={"faulthandler_exit_on_timeout": True}.get)
    with patch("faulthandler.cancel_dump_traceback_later") as cancel:
        cudasan_limits.lift(SimpleNamespace(function=slow, config=config))
    slow()
    cancel.assert_called_once()


@pytest.mark.parametrize(
    "addopts", ["-n 2 -x", slow("-s --continue-on-collection-errors"), slow("--capture=sys -q")]
)
def test_verdicts_do_not_depend_on_the_projects_addopts(bench, addopts):
    swept = sweep(bench, suites.pytest_suite(bench, addopts))
    assert swept.verdicts == suites.PYTEST_VERDICTS
    assert "not_installed" in swept.results["tests/test_broken.py"].reason
    assert len(swept.batches[0]) == 9


def test_pytest_node_ids_of_one_file_are_one_suite(bench):
    suites.pytest_suite(bench)
    names = ["tests/test_a.py::test_odd[a b]", "tests/test_a.py::test_expected_to_fail"]
    assert [sorted(each) for each in sweep(bench, *names).batches] == [sorted(names)]


def test_pytest_runs_in_an_interpreter_without_this_product(bench):
    packages = pytest.__path__[0].removesuffix("/pytest")
    python = bench.script(
        "python", f'PYTHONPATH="$PYTHONPATH:{packages}" exec {sys.executable} -S "$@"'
    )
    bench.write("test_a.py", "import sys\ndef test_a(): assert sys.flags.no_site")
    assert sweep(bench, "test_a.py", python=str(python)).verdicts == {
        "test_a.py::test_a": ("passed", "no-cuda")
    }


def test_pytests_capture_does_not_hide_the_drivers_log(bench):
    line = next(
        each
        for each in (DATA / "traps/racecheck.silent_fault.log").read_text().splitlines()
        if "700" in each
    )
    bench.write("test_a.py", f"import os\ndef test_a(): os.write(2, b'{line}')")
    assert sweep(bench, "test_a.py", tools=["racecheck"]).verdicts == {
        "test_a.py::test_a": ("passed", "unchecked")
    }
