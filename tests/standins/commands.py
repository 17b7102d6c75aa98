"""Runs a command in the test's own process."""

import contextlib
import io
import json
from dataclasses import replace
from unittest.mock import patch

from cudasan_batch.orchestrator.cli.app import run_command
from cudasan_batch.orchestrator.execute.opening import open_executor
from cudasan_batch.orchestrator.runs import sweep

from .in_process import standing_in


def command(store, *arguments, code=0):
    """Returns standard output and standard error."""
    output, errors = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(output), contextlib.redirect_stderr(errors):
        status = run_command([*map(str, arguments), "--store", str(store)])
    assert status == code, errors.getvalue()
    return output.getvalue(), errors.getvalue()


def without_ray():
    """Within this context, a sweep on this machine has its workers in this process."""

    def in_process(target, *rest):
        assert not target.address, "joining a cluster would import Ray into the tests' process"
        return open_executor(replace(target, in_process=True), *rest)

    return patch.object(sweep, "open_executor", in_process)


def command_on(bench, *arguments, code=0):
    """As `bench.run`, but without Ray."""
    with contextlib.chdir(bench.path), standing_in(bench), without_ray():
        return command(bench.store, *arguments, code=code)


def rows(store, *arguments):
    return json.loads(command(store, *arguments, "--format", "json")[0])
