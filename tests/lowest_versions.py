"""One pass through the product, for `.ci/lowest`. The other tests cover it at today's versions."""

import subprocess
import sys

import pyarrow.parquet
import pytest
from cuda.pathfinder import find_nvidia_binary_utility

from cudasan_batch.queries import connect
from cudasan_batch.queries.read.saved_queries import saved_queries
from standins.bench import CLEAN, DATA, OVERRUN, RACE
from standins.commands import command, rows
from standins.in_process import sweep

pytestmark = pytest.mark.usefixtures("all_optimizers")


def test_a_sweep_on_ray_and_every_kind_of_query(bench):
    store, tools = bench.store, ["memcheck", "racecheck"]
    sweep(bench, bench.gtest({"A.Clean": CLEAN, "A.One": OVERRUN, "A.Two": CLEAN}), tools=tools)
    suite = bench.gtest({"A.Clean": CLEAN, "A.One": CLEAN, "A.Two": RACE})
    suite.write_bytes(suite.read_bytes() + b"\0")  # Or this run would be a retry of the first.
    flags = "--tool", tools[0], "--tool", tools[1], "--fail-on", "new", "--engine", "ray"
    assert "Warning" not in bench.run("submit", suite, *flags, code=1)[1]

    changes = {(row["status"], row["kind"]) for row in rows(store, "diff")}
    assert changes == {("fixed", "invalid-access"), ("new", "race")}
    assert len(rows(store, "runs")) == 2
    assert "A.Two" in command(store, "summary")[0]
    (defect,) = rows(store, "sql", "FROM defects WHERE status = 'open'")
    assert "A.Two" in command(store, "show", defect["fingerprint"])[0]

    answers = {name: rows(store, "query", name) for name in saved_queries([])}
    assert [row["fingerprint"] for row in answers["open-defects"]] == [defect["fingerprint"]]
    for report in ("html", "junit", "sarif", "markdown"):
        command(store, "report", f"--{report}", bench.path / report)
        assert defect["function"] in (bench.path / report).read_text()

    command(store, "sql", "FROM results", "--output", bench.path / "results.parquet")
    assert pyarrow.parquet.read_table(bench.path / "results.parquet").num_rows == 12
    command(store, "import", DATA / "recordings/2025.3/memcheck.leak.log", code=1)
    assert connect(store).sql("SELECT count(*) FROM runs").fetchall() == [(3,)]
    command(store, "prune", "--keep", "1", "--runs", "--yes")
    # The run that last saw the open race is spared.
    assert len(rows(store, "runs")) == 2


def test_one_process_can_start_a_private_ray_twice(bench):
    bench.gtest({"A.T": CLEAN})
    program = (
        "from cudasan_batch.orchestrator.api import SweepRequest, run_sweep\n"
        "request = SweepRequest(suites=('suite',), engine='ray')\n"
        "print(*(int(run_sweep(request).exit_code) for _ in range(2)))"
    )
    codes = subprocess.check_output([sys.executable, "-c", program], cwd=bench.path, env=bench.env)
    assert codes.split() == [b"0", b"0"]


def test_nvidias_programs_are_found_in_their_wheels():
    assert (find_nvidia_binary_utility("cuobjdump") or "").startswith(sys.prefix)


def test_a_store_of_the_first_format_opens():
    assert connect(DATA / "store-format-1").sql("FROM defects").fetchall()


def test_the_commands_parse_and_explain_themselves(bench):
    assert "--procs-per-gpu" in command(bench.store, "submit", "--help")[0]
    assert "--gpus" in command(bench.store, "submit", "--gpus", "none", code=2)[1]
    assert {row["status"] for row in bench.json("doctor")} <= {"ok", "absent"}
