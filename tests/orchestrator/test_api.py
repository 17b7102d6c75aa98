"""The Python API, as docs/reference/commands.md describes it."""

import inspect
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields, replace

import pytest

from cudasan_batch.orchestrator import api, events
from cudasan_batch.orchestrator.cli.sweeps import submit
from standins.bench import CLEAN, RACE
from standins.in_process import sweep
from standins.manual import page


def test_the_manuals_example_runs(bench):
    bench.gtest({"A.Clean": CLEAN, "A.Races": RACE}, "build/unit_test")
    example = page("docs/reference/commands.md").blocks("python")[0]
    program = [sys.executable, "-c", f"{example}\nimport sys; assert 'ray' not in sys.modules"]
    output = subprocess.check_output(program, cwd=bench.path, env=bench.env, text=True)
    assert output.splitlines()[0] == "race during A.Races"
    assert output.endswith("exit code 1\n[('A.Clean', 'clean'), ('A.Races', 'findings')]\n")


def test_a_sweep_may_run_in_any_thread(bench):
    with ThreadPoolExecutor() as pool:
        swept = pool.submit(sweep, bench, bench.gtest({"A.T": CLEAN})).result()
    assert (swept.code, type(swept.events[0])) == (0, events.RunStarted)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ({"suites": ("absent",)}, "absent: no such"),
        ({"suites": "suite"}, "suites must be a list"),
        ({"tools": ("racechek",)}, "no tool 'racechek'"),
        ({"fail_on": "sometimes"}, "fail_on must be"),
        ({"procs_per_gpu": 0}, "procs_per_gpu must be"),
        ({"sanitizer_args": ("--pading=1",)}, "did you mean --padding"),
        ({"address": "127.0.0.1:1"}, "takes no address"),
        ({"engine": "threads"}, "engine must be one of auto, ray, local"),
        ({"engine": "ray"}, "in_process runs without Ray"),
    ],
)
def test_a_bad_request_is_a_usage_error_and_stores_nothing(bench, flags, cause):
    bench.gtest({"A.T": CLEAN})
    with pytest.raises(api.UsageError, match=cause):
        sweep(bench, "suite", **flags)
    assert not bench.store.exists()


def test_submit_has_a_parameter_for_each_field_of_a_request():
    names = {field.name for field in fields(api.SweepRequest)}
    assert names - set(inspect.signature(submit).parameters) == {"cwd", "in_process", "upload"}


def test_a_stored_request_keeps_its_flags_and_not_its_resources(tmp_path):
    kept = api.SweepRequest(
        suites=("a", "b"), filter="A.*", coverage=False, changed=True, upload=False
    )
    request = replace(kept, gpus=2, engine="local", config=tmp_path, store=tmp_path)
    stored = json.loads(json.dumps(request.to_json()))
    assert api.SweepRequest.from_values(stored) == kept


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ({"label": "nightly", "gpus": 2, "isolate": False}, []),
        ({"tools": ("memcheck", "racecheck")}, ["--tool=memcheck", "--tool=racecheck"]),
        ({"timeout": 90.0, "budget": 0.5}, ["--timeout=90", "--budget=0.5"]),
        ({"isolate": True, "changed": "main"}, ["--isolate", "--changed=main"]),
    ],
)
def test_only_flags_that_choose_tests_or_checks_are_repeated(flags, options):
    assert api.SweepRequest(**flags).options_to_repeat() == options
