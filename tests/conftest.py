import contextlib
import gc
import os
import shutil
import sys

import psutil
import pytest
from hypothesis import settings

from cudasan_batch.orchestrator.runs.ci_run import CI_RUN_VARIABLES
from cudasan_batch.queries.store.connection import open_shared
from cudasan_batch.workers.model.errors import GpuError
from cudasan_batch.workers.node.gpus import visible_gpus
from standins.bench import Bench

# Container images often set this, and each program that a test starts would then compile afresh.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
# The runs that the tests make are of no CI run, wherever the tests themselves run.
for variable in CI_RUN_VARIABLES:
    os.environ.pop(variable, None)
gc.set_threshold(20_000)  # As the command has it.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def seeds(text):
    return range(*map(int, text.split(":", 1)))


def pytest_addoption(parser):
    parser.addoption(
        "--cases",
        type=seeds,
        metavar="[START:]END",
        help="the seeds of the property tests, from START or 0 up to but not including END",
    )
    parser.addoption(
        "--page-browser",
        choices=["chromium", "firefox"],
        default="chromium",
        help="the browser in which the page is tested",
    )


def pytest_collection_finish():
    gc.freeze()  # Or every full collection would walk all the modules and tests again.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        try:
            visible_gpus(None)
        except GpuError as error:
            pytest.skip(str(error))
        if missing := [name for name in ("nvcc", "cmake") if not shutil.which(name)]:
            pytest.skip(f"needs {missing}")


def disable_most_optimizers(connection):
    optimizers = {name for (name,) in connection.execute("FROM duckdb_optimizers()").fetchall()}
    needless = optimizers - {"unused_columns", "filter_pushdown", "cte_inlining"}
    connection.execute(f"SET disabled_optimizers = '{','.join(needless)}'")


@pytest.fixture(scope="session", autouse=True)
def duckdb_for_few_rows():
    """With so few rows, further threads and most optimizers only add to the CPU time.

    This holds for the product's own SQL in the tests' process. A started command has them all.
    """
    connection = open_shared([], [])
    connection.execute("SET threads = 1")
    disable_most_optimizers(connection)


@pytest.fixture(scope="module")
def all_optimizers():
    """Gives a module's tests the query plans that users get."""
    connection = open_shared([], [])
    connection.execute("RESET disabled_optimizers")
    yield
    disable_most_optimizers(connection)


@pytest.fixture
def bench(tmp_path):
    bench = Bench(tmp_path / "café bench [1]")
    yield bench
    for process in bench.processes():
        with contextlib.suppress(psutil.Error):
            process.kill()


@pytest.fixture(scope="module")
def window(pytestconfig):
    from standins.browser import PROGRAMS, browser

    name = pytestconfig.getoption("page_browser")
    if not PROGRAMS[name]:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {name}")
    with browser(name) as launched:
        page = launched.new_page()
        page.set_default_timeout(60_000)
        yield page


@pytest.fixture
def page(window):
    """A wide window of the browser. An error in the page's script fails the test."""
    errors = []

    def keep(error):
        errors.append(error)

    window.on("pageerror", keep)
    window.set_viewport_size({"width": 1200, "height": 800})
    yield window
    window.remove_listener("pageerror", keep)
    assert errors == []
