"""`pytest --cudasan`, run as a user runs it."""

import signal
from xml.etree import ElementTree

import pytest

from standins.bench import wait_until
from standins.commands import command_on, rows
from standins.plugin import run_pytest, start_pytest
from standins.suites import CUDA_IN_PYTHON, with_driver

OVERRUNS = 'def test_overruns(): ran("overruns"); cuda("now memcheck.global_write")\n'
MIXED = f"""{CUDA_IN_PYTHON}
{OVERRUNS}
def test_passes(record_property): record_property("shape", (2, 3)); cuda()
def test_fails(): print("of two rows"); cuda(); assert 1 + 2 == 4
def test_exits(): cuda(); os._exit(0)
def test_skips(): pytest.skip("needs sm_90")
@pytest.mark.xfail(reason="bug 7")
def test_expected(): cuda(); assert False
@pytest.mark.slow
def test_marked(): ran("left out")
def test_unwanted(): ran("left out")
"""


@pytest.fixture(autouse=True)
def project(bench):
    # pytest cannot start without a path in a directory that has a bracket in its name.
    bench.path = bench.path.with_name("café project")
    bench.store = bench.path / ".cudasan"
    bench.write("pytest.ini", "[pytest]\nmarkers = slow")
    bench.env["COLUMNS"] = "200"


def ran(bench):
    """Return what the tests have noted, each with the id of its process."""
    path = bench.path / "ran"
    return [line.split(" ", 1) for line in path.read_text().splitlines()] if path.exists() else []


def junit_cases(bench):
    cases = ElementTree.parse(bench.path / "junit.xml").iter("testcase")
    return {case.get("name"): list(case) for case in cases}


def test_each_test_is_reported_as_pytest_would_and_a_defect_fails_its_test(bench):
    bench.write("tests/test_a.py", MIXED)
    selection = ["-k", "not unwanted", "-m", "not slow"]
    output = run_pytest(
        bench, "--cudasan", "tests/", *selection, "-n", "2", "--junitxml", "junit.xml", code=1
    )
    assert "2 failed, 1 passed, 1 skipped, 2 deselected, 1 xfailed, 1 error" in output
    assert ">   def test_fails()" in output and "of two rows" in output
    assert "left out" not in [name for _, name in ran(bench)]
    cases = {name: children[0] for name, children in junit_cases(bench).items()}
    assert {name: (child.tag, child.get("message")) for name, child in cases.items()} == {
        "test_overruns": ("failure", "4-byte write just past the end of a buffer of 512 bytes"),
        "test_passes": ("properties", None),
        "test_fails": ("failure", "assert (1 + 2) == 4"),
        "test_exits": ("error", cases["test_exits"].get("message")),
        "test_skips": ("skipped", "needs sm_90"),
        "test_expected": ("skipped", "bug 7"),
    }
    assert "unchecked under memcheck: the process exited" in cases["test_exits"].text
    defect = cases["test_overruns"].text
    assert "zoo.cu:13" in defect and "'not slow' tests/test_a.py::test_overruns" in defect
    assert not bench.store.exists() and not bench.processes()

    output = run_pytest(
        bench, "--cudasan", "--lf", "-x", "-k", "overruns or passes or fails", code=1
    )
    assert "stopping after 1 failures" in output and "1 failed, " in output
    assert " passed" not in output and " error" not in output.splitlines()[-1]


#: It has an option of syrupy's, adds to each report as pytest-html's users do, and always exits 0.
PLUGIN = """
import pytest
def pytest_addoption(parser):
    parser.addoption("--snapshot-update", action="store_true", dest="update_snapshots")
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().description = "of the test"
def pytest_runtest_logreport(report):
    assert report.description == "of the test"
def pytest_sessionfinish(session):
    session.exitstatus = 0
    if session.config.option.update_snapshots:
        open("snapshots deleted", "w")
"""


def test_another_plugin_neither_hides_a_defect_nor_deletes_snapshots(bench):
    bench.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    bench.write("conftest.py", PLUGIN)
    bench.write("test_a.py", CUDA_IN_PYTHON + OVERRUNS)
    output = run_pytest(bench, "-p", "cudasan", "--cudasan", "--snapshot-update", code=1)
    assert "1 failed" in output and "have not passed under the sanitizer" in output
    assert not (bench.path / "snapshots deleted").exists()


#: The import in pytest's own process ends only once the sanitized one has begun.
TORCH = """
import os, time
with open("ran", "a") as ran:
    ran.write(f"{os.getpid()} import\\n")
deadline = time.monotonic() + 60
while open("ran").read().count("import") < 2:
    assert time.monotonic() < deadline
    time.sleep(0.05)
"""


def test_both_imports_overlap_and_a_faulting_test_runs_once_with_the_flag_in_addopts(bench):
    (bench.state / "2026.4").touch()
    bench.write("site-packages/torch/__init__.py", TORCH)
    bench.env["PYTHONPATH"] += f":{bench.path / 'site-packages'}"
    bench.write("pytest.ini", "[pytest]\naddopts = --cudasan")
    bench.env["PYTEST_ADDOPTS"] += " --cudasan=memcheck"
    with_driver(bench, "tests")
    bench.write("tests/test_a.py", f"{CUDA_IN_PYTHON}import torch\n{OVERRUNS}")
    assert "1 failed" in run_pytest(bench, code=1, program=["pytest"])
    assert [name for _, name in ran(bench)] == ["import", "import", "overruns"]
    assert not bench.processes()


def test_the_projects_settings_and_store_are_used(bench):
    settings = """
        [[suite]]
        name = "kernels"
        path = "tests"
        env = { FROM_THE_TABLE = "yes" }
        [[suppress]]
        function = "zoo::write_past_end"
        reason = "bug 7"
        [[override]]
        suite = "kernels"
        test = "*test_known"
        known_failure = "bug 8"
    """
    bench.write("cudasan.toml", settings)
    (bench.store / "runs").mkdir(parents=True)
    bench.env["A_TOKEN"] = "hush-hush"
    more = """
def test_known(): cuda(); assert False
@pytest.mark.parametrize("token", ["hush-hush"])
def test_variable(token): cuda(); print("it is", os.environ["FROM_THE_TABLE"])
"""
    bench.write("tests/test_a.py", CUDA_IN_PYTHON + OVERRUNS + more)
    bench.write("test_b.py", CUDA_IN_PYTHON + "def test_outside(): cuda()")
    output = run_pytest(bench, "--cudasan", "-x", "-s", code=0)
    assert "3 passed, 1 xfailed" in output and "it is yes" in output
    assert bench.latest("suite, test", "results") == [
        (bench.path.name, "test_b.py::test_outside"),
        ("kernels", "tests/test_a.py::test_known"),
        ("kernels", "tests/test_a.py::test_overruns"),
        ("kernels", "tests/test_a.py::test_variable[%secret_A_TOKEN%]"),
    ]
    assert bench.latest("filter IS NOT NULL", "runs") == [(True,)]

    run_pytest(bench, "--cudasan", "-k", "no_such_test", code=pytest.ExitCode.NO_TESTS_COLLECTED)
    assert len(rows(bench.store, "runs")) == 1


def test_a_test_is_shown_once_every_suite_that_holds_it_has_run_it(bench):
    settings = """
        suite = [
            { name = "for races", path = "a", tools = ["racecheck"] },
            { name = "fine", path = "b", env = { CUE = "" } },
            { name = "overruns", path = "b", env = { CUE = "now memcheck.global_write" } },
        ]
    """
    bench.write("cudasan.toml", settings)
    bench.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for name in "ab":
        test = "def test_it(): cuda(os.environ['CUE'])"
        bench.write(f"{name}/test_{name}.py", CUDA_IN_PYTHON + test)
    output = run_pytest(bench, "-p", "cudasan", "--cudasan=memcheck", code=1)
    assert "1 failed, 1 skipped in" in output


def test_tests_that_never_call_cuda_do_not_pass(bench):
    bench.write("test_a.py", "def test_a(): pass")
    output = run_pytest(bench, "--cudasan=racecheck", code=1)
    assert "1 passed, 1 error" in output and "made no CUDA call" in output


def test_ctrl_c_shows_what_was_found_and_leaves_no_process(bench):
    (bench.store / "runs").mkdir(parents=True)
    hangs = 'def test_a(): cuda("now memcheck.api_error"); time.sleep(600)'
    bench.write("test_a.py", CUDA_IN_PYTHON + hangs)
    with start_pytest(bench, "--cudasan") as process:
        try:
            wait_until(
                lambda: any(p.stat().st_size for p in bench.store.glob("runs/*/provisional"))
            )
        finally:
            process.send_signal(signal.SIGINT)
        output, _ = process.communicate()
    assert process.returncode == pytest.ExitCode.INTERRUPTED
    assert "1 failed" in output and "KeyboardInterrupt" in output
    assert not bench.processes()
    _, errors = command_on(bench, "resume", code=2)
    assert "run pytest again" in errors


@pytest.mark.parametrize(
    ("option", "variables", "message"),
    [
        ("--cudasan", {"CUDA_VISIBLE_DEVICES": ""}, "no GPU"),
        ("--cudasan", {"PATH": "/usr/bin:/bin"}, "compute-sanitizer"),
        ("--cudasan=memchek", {}, "there is no tool 'memchek'"),
    ],
)
def test_what_keeps_every_test_from_running_is_a_usage_error(bench, option, variables, message):
    bench.write("test_a.py", CUDA_IN_PYTHON + OVERRUNS)
    bench.env |= variables
    output = run_pytest(bench, option, code=pytest.ExitCode.USAGE_ERROR)
    assert message in output.partition("ERROR: --cudasan: ")[2]
    assert "Traceback" not in output and not ran(bench)


def test_without_the_flag_nothing_more_of_ours_is_imported(bench):
    bench.write("pytest.ini", "[pytest]\naddopts = --cudasan")
    modules = 'import sys\ndef test_a(): print("modules:", *sys.modules)'
    bench.write("test_a.py", modules)
    output = run_pytest(bench, "--cudasan=off", "-s", code=0)
    loaded = output.partition("modules:")[2].splitlines()[0].split()
    assert sum(name.startswith("cudasan_batch") for name in loaded) == 4
    assert not {"duckdb", "pyarrow", "ray", "typer", "rich", "psutil"} & set(loaded)
