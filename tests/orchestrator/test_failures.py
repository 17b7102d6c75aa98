"""No command ends in a traceback, and none exits 1 without findings."""

import errno
import os
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from cudasan_batch.orchestrator import api
from cudasan_batch.orchestrator.errors import Exit
from cudasan_batch.orchestrator.reports import summary
from cudasan_batch.queries.read import runs
from standins.bench import DATA
from standins.commands import command
from standins.nights import night


def raising(error):
    def call(*arguments, **options):
        raise error

    return call


def test_prune_on_a_read_only_store(tmp_path, monkeypatch):
    run = night(tmp_path, {})
    monkeypatch.setattr(Path, "rename", raising(OSError(errno.EROFS, "Read-only file system")))
    errors = command(tmp_path, "prune", "--keep", 0, "--yes", code=3)[1]
    assert errors == f"error: cannot remove {tmp_path}/runs/{run}/logs: Read-only file system\n"


def test_prune_finishes_a_removal_that_stopped_part_way(tmp_path):
    run = tmp_path / "runs" / night(tmp_path, {})
    (run / ".logs.pruned" / "left").mkdir(parents=True)
    command(tmp_path, "prune", "--keep", 0, "--yes")
    assert not list(run.glob("*logs*"))


@pytest.mark.parametrize(
    "error", [KeyError("x"), EOFError("x"), OSError(errno.EPIPE, "x"), SystemExit(1)]
)
def test_an_internal_error_exits_3_and_has_a_traceback_only_on_request(
    tmp_path, monkeypatch, error
):
    monkeypatch.setattr(runs, "latest_runs", raising(error))
    (line,) = command(tmp_path, "runs", code=3)[1].splitlines()
    assert line.startswith(f"internal error: {type(error).__name__}")
    assert "Traceback" in command(tmp_path, "--verbose", "runs", code=3)[1]


@pytest.mark.parametrize(("swept", "code"), [(0, 3), (4, 3), (3, 3), (1, 1), (130, 130)])
def test_an_internal_error_after_a_sweep_keeps_the_worse_code(tmp_path, monkeypatch, swept, code):
    result = api.RunResult(tmp_path, night(tmp_path, {}), Exit(swept))
    monkeypatch.setattr(api, "run_sweep", lambda *arguments: result)
    monkeypatch.setattr(summary, "summary_lines", raising(KeyError("x")))
    assert "internal error: KeyError" in command(tmp_path, "submit", code=code)[1]


@contextmanager
def unwritable(kind):
    if kind == "full disk":
        descriptor = os.open("/dev/full", os.O_WRONLY)
    else:
        reader, descriptor = os.pipe()
        os.close(reader)
    yield descriptor
    os.close(descriptor)


#: Runs each command as `main` does, with fresh streams, and without a start-up for each.
EACH_COMMAND = """
import shlex, sys
from cudasan_batch.orchestrator.cli.app import main
for line in sys.argv[1:]:
    sys.argv[1:], sys.stdout, sys.stderr = shlex.split(line), sys.__stdout__, sys.__stderr__
    try:
        main()
    except SystemExit as ending:
        print("exit", int(ending.code), file=sys.stderr)
"""


@pytest.mark.parametrize("kind", ["full disk", "closed pipe"])
def test_commands_whose_standard_output_cannot_be_written(bench, kind):
    night(bench.store, {"t": "a"})
    bench.script("check", "")
    codes = {
        "resume": 1,  # The run has finished, with findings.
        **dict.fromkeys(["runs", "summary", "diff", "show a", "query trend", "prune --keep 0"], 3),
        **dict.fromkeys(["doctor", "submit --dry-run ./check", "--help", "--version"], 3),
        "sql 'FROM range(100000)' --format csv": 3,
        f"import '{DATA}/recordings/2025.3/memcheck.leak.log' --fail-on never": 3,
    }
    with unwritable(kind) as output:
        process = subprocess.run(
            [sys.executable, "-c", EACH_COMMAND, *codes],
            cwd=bench.path,
            env=bench.env,
            stdout=output,
            stderr=subprocess.PIPE,
            text=True,
        )
    lines = process.stderr.splitlines()
    assert [line for line in lines if line.startswith("exit")] == [
        f"exit {code}" for code in codes.values()
    ]
    message = "error: cannot write to standard output: No space left on device"
    assert [line for line in lines if "error" in line.lower()] == [message] * (
        len(codes) if kind == "full disk" else 0
    )
    assert process.returncode == 0, "the flush at exit failed"


@pytest.mark.parametrize("kind", ["full disk", "closed pipe"])
def test_losing_standard_error_changes_no_exit_code(bench, kind):
    night(bench.store, {"t": "clean"})
    with unwritable(kind) as errors, bench.start("resume", stderr=errors) as process:
        assert "Passed" in process.communicate()[0]
    assert process.returncode == 0
