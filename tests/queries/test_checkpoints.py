import random
import shutil

import pytest

from cudasan_batch.queries.history import changes
from cudasan_batch.queries.history.branches import histories
from cudasan_batch.queries.history.changes import defect_rows
from cudasan_batch.queries.history.checkpoints import states_after
from cudasan_batch.queries.history.states import DefectStates
from cudasan_batch.queries.store.reader import Store
from standins.nights import night

pytestmark = pytest.mark.usefixtures("all_optimizers")

ENDINGS = ["clean", "clean", "clean", "timeout", "a", "a@2", "b", "-b", "a c"]


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    path, rng = tmp_path_factory.mktemp("store"), random.Random(1)
    for n in range(19):
        tests = {test: rng.choice(ENDINGS) for test in rng.sample("tuvw", 3)}
        night(path, tests, rng.choice(["L4", "H100"]), git_commit=f"c{n // 2}", git_branch="main")
        if n in (9, 17):
            defect_rows(Store(path, pytest.fail))
    return path


@pytest.fixture
def path(written, tmp_path):
    return shutil.copytree(written, tmp_path / "store")


def both_ways(path):
    store = Store(path, pytest.fail)
    (runs,) = histories(store.runs)
    one_by_one = DefectStates(store)
    for run in runs:
        one_by_one.add([run])
    one_by_one.keep()
    return [
        each.ask("SELECT unfixed, * FROM known ORDER BY ALL")
        for each in (states_after(store, [runs]), one_by_one)
    ]


def test_checkpoints_give_what_reading_every_run_gives(path):
    assert len(list(path.glob("cache/*"))) == 2
    saved, read = both_ways(path)
    assert saved == read
    assert {state[0] for state in read} == {True, False}


def test_runs_behind_a_checkpoint_are_not_read(path):
    store = Store(path, pytest.fail)
    changes.diff(store, store.run("latest"))
    assert [bool(run.intact) for run in store.catalog.runs.values()] == [False] * 16 + [True] * 3


@pytest.mark.parametrize("change", ["a run is removed", "they are damaged"])
def test_checkpoints_that_no_longer_hold_are_not_used(path, change):
    if change == "a run is removed":
        shutil.rmtree(sorted(path.glob("runs/*"))[3])
    else:
        for file in path.glob("cache/*"):
            file.write_bytes(file.read_bytes()[:-9])
    saved, read = both_ways(path)
    assert saved == read
