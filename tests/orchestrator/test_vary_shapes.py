"""`--vary shapes` calls tests with other sizes, and keeps a history of its own."""

import os
import subprocess

import pytest

from cudasan_batch.orchestrator.api import SweepRequest, UsageError
from cudasan_batch.queries.read.timings import recent_results
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.workers.model.variation import ordinary_label, varied_label
from cudasan_batch.workers.vary.modes import ORDINARY
from standins.commands import command, command_on
from standins.in_process import sweep
from standins.nights import night
from standins.suites import with_bad_call, with_driver

HEAD = """
import os, pytest
from conftest import cuda, ran

def overrun(kernel):
    cuda(f"now memcheck.global_write:{kernel}")
"""
RAGGED = """
@pytest.mark.parametrize("dim", [1])
@pytest.mark.parametrize("shape, name", [((1, 64), "wide")])
def test_ragged(shape, name, dim):
    ran(f"{shape[1]}")
    assert dim == 1
    if shape[1] > 64:
        raise ValueError("too wide")
    cuda("launch _ZN3zoo6raggedIiLi1EEEvPT_i")
    if shape[1] <= 50 and not os.path.exists("fixed"):
        overrun("zoo::ragged")
    assert shape == (1, 64)
"""
OTHERS = """
@pytest.mark.parametrize("n", [8])
def test_always(n):
    overrun("zoo::always")

@pytest.mark.parametrize("n", [8])
def test_known_elsewhere(n):
    cuda() if n == 8 else overrun("zoo::always")

@pytest.fixture
def one_call():
    calls = []
    yield calls
    assert len(calls) == 1

@pytest.mark.parametrize("n", [8])
def test_refuses(n, one_call):
    one_call.append(n)
    cuda() if n == 8 else cuda(f"now {os.getcwd()}/memcheck.bad_call")
    if n != 8:
        pytest.skip()

@pytest.mark.parametrize("n", [8])
def test_has_an_index(n):
    index = [0, 3, 7]
    cuda() if max(index) < n else overrun("zoo::gather")

@pytest.mark.parametrize("n", [8])
def test_fails(n):
    cuda() if n == 8 else overrun("zoo::never")
    assert False

@pytest.fixture
def tensor(n): return n

@pytest.mark.parametrize("n", [8])
def test_has_a_fixture(n, tensor):
    cuda() if n == tensor else overrun("zoo::never")
"""


@pytest.fixture
def project(bench):
    (bench.state / "2026.4").touch()
    with_driver(bench, ".")
    with_bad_call(bench)
    return bench


def calls(bench):
    """Return and forget what the tests have noted."""
    path = bench.path / "ran"
    noted = [line.split()[1] for line in path.read_text().splitlines()]
    path.unlink()
    return noted


def test_a_hit_is_reduced_repeated_and_followed_until_it_is_fixed(project):
    project.write("test_a.py", HEAD + RAGGED)
    swept = sweep(project, "test_a.py", vary="shapes")
    (found,) = swept.findings
    assert (swept.code, swept.run.label) == (1, "vary-shapes")
    assert f"The sizes were chosen with --seed {swept.run.seed}." in swept.run.notes
    shown = command_on(project, "show", found.fingerprint)[0]
    assert "shape[1] was changed from 64 to 50" in shown
    assert """parametrize("shape, name"): ((1, 50), 'wide')""" in shown

    calls(project)
    env = {**project.env, "CUDA_VISIBLE_DEVICES": "0"}
    repeated = subprocess.run(found.command, shell=True, env=env, capture_output=True, text=True)
    assert "Invalid __global__ write" in repeated.stdout
    assert calls(project) == ["50"]

    command_on(project, "verify", found.fingerprint, code=1)
    assert calls(project)[:2] == ["64", "50"]
    project.write("fixed", "")
    command_on(project, "verify", found.fingerprint, code=0)
    assert set(calls(project)) == {"64", "50"}

    assert sweep(project, "test_a.py").code == 0
    assert calls(project) == ["64"]
    assert project.sql("SELECT status FROM defects") == [("open",)]
    assert sweep(project, "test_a.py", vary="shapes", seed=7).code == 0
    assert calls(project)[:2] == ["64", "50"]
    assert project.sql("SELECT status FROM defects") == [("fixed",)]


def test_what_is_no_defect_of_a_varied_run(project):
    project.write("test_a.py", HEAD + OTHERS)
    (ordinary,) = sweep(project, "test_a.py::test_always").findings
    swept = sweep(project, "test_a.py", vary="shapes", seed=1)
    found = {row.test.removeprefix("test_a.py::"): row for row in swept.findings}
    assert {test: row.suppressed_by for test, row in found.items()} == {
        "test_always[8]": ORDINARY,
        "test_known_elsewhere[8]": ORDINARY,
        "test_has_an_index[8]": None,
    }
    doubtful = found["test_has_an_index[8]"]
    assert (doubtful.variation.new, doubtful.variation.fixed_data) == (7, "the constant (0, 3, 7)")
    assert swept.run.failing == [doubtful.fingerprint]
    note = f"Could not be told from the tests' own data: 1 defect ({doubtful.fingerprint})."
    assert note in swept.run.notes
    skipped = {row.test: row.reason for row in swept.rows if row.outcome == "skipped"}
    assert skipped == {
        "test_a.py::test_fails[8]": "it fails with its own sizes",
        "test_a.py::test_has_a_fixture[8]": "it has no size among its parameters",
    }
    assert swept.verdicts["test_a.py::test_refuses[8]"] == ("passed", "clean")

    still_open = dict(
        project.sql("SELECT fingerprint, last_run FROM defects WHERE status = 'open'")
    )
    assert still_open == {row.fingerprint: row.run_id for row in (ordinary, doubtful)}
    assert "zoo::always" not in command_on(project, "summary")[0]


BUDGETED = """
@pytest.mark.parametrize("n", [64, 128])
def test_many(n):
    cuda(f"launch many {n}")

@pytest.mark.parametrize("n", [2])
def test_few(n):
    cuda("launch few")

def test_no_sizes():
    cuda("launch few")
"""


def test_a_budget_begins_with_the_kernel_that_has_had_fewest_shapes(project):
    project.write("test_a.py", HEAD + BUDGETED)
    swept = sweep(project, "test_a.py", vary="shapes", budget=600.0)
    assert (swept.code, len(swept.rows)) == (0, 3)
    arguments = ["submit", "test_a.py", "--vary", "shapes", "--budget", "10m", "--dry-run"]
    planned = command_on(project, *arguments, "--format", "csv")[0].splitlines()[1:]
    assert ["test_few" in line for line in planned] == [True, False, False]


def test_a_crash_names_its_size(project):
    crashes = "@pytest.mark.parametrize('n', [1])\ndef test_a(n): cuda(); n or os.abort()"
    project.write("test_a.py", HEAD + crashes)
    swept = sweep(project, "test_a.py", vary="shapes")
    assert (swept.code, swept.rows[0].outcome) == (3, "crashed")
    assert "(with n=0)" in swept.rows[0].reason


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"vary": "sizes"}, "vary must be streams or shapes"),
        ({"seed": 3}, "--seed only goes with --vary shapes"),
        ({"vary": "shapes", "seed": 0}, "--seed must be from 1"),
    ],
)
def test_bad_flags_are_refused(flags, message):
    with pytest.raises(UsageError, match=message):
        SweepRequest(cwd=os.curdir, **flags).check()


@pytest.mark.parametrize("label", [None, "h100", "nightly/h100"])
def test_a_varied_label_leads_back_to_its_ordinary_one(label):
    varied = varied_label(label, "shapes")
    assert varied != label
    assert varied_label(varied, "shapes") == varied
    assert ordinary_label(varied, "shapes") == label


def test_a_varied_run_changes_no_estimate_and_is_not_merged_with_an_ordinary_one(tmp_path):
    night(tmp_path / "a", {"t": "a"}, source="sweep", tools=["memcheck"])
    night(tmp_path / "b", {"t": "a"}, source="sweep", tools=["memcheck"], vary="shapes")

    def timed(name):
        store = Store(tmp_path / name, print)
        suites = store.only([store.runs[0].run_id]).values("SELECT suite FROM results")
        return [each.test for each in recent_results(store, suites, "memcheck")]

    assert (timed("a"), timed("b")) == (["t"], [])
    errors = command(tmp_path / "c", "merge", tmp_path / "a", tmp_path / "b", code=2)[1]
    assert "differ in --vary" in errors
