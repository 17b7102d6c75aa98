"""Makes runs of successive commits of the main branch, by sweeping or from given rows."""

import itertools
from dataclasses import replace

import pytest

from cudasan_batch.orchestrator.judge.gate import Tally
from cudasan_batch.orchestrator.reports.report import Report
from cudasan_batch.orchestrator.runs.comparison import History
from cudasan_batch.orchestrator.runs.conclusion import RunFacts, conclude
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import (
    GateRules,
)

from .commands import command, command_on
from .nights import begin

PASSED = "Passed under memcheck"
_commits = itertools.count()


def submit(bench, *arguments, code=0):
    """Sweep a new commit of the main branch, and return the summary's lines."""
    commit = ["--branch=main", f"--commit={next(_commits):07x}"]
    return command_on(bench, "submit", *commit, *arguments, code=code)[0].splitlines()


def reports(bench):
    files = {each: bench.path / each for each in ("html", "junit", "sarif", "markdown")}
    command(bench.store, "report", *(f"--{kind}={path}" for kind, path in files.items()))
    return {kind: path.read_text().replace("\\", "") for kind, path in files.items()}


def concluded(store, results, findings=(), launches=None, suppressions=(), **run):
    """Conclude a run of these rows at a new commit, and return its report."""
    usual = {"git_branch": "main", "on_main": True, "git_commit": f"{next(_commits):07x}"}
    gate = run.pop("gate", GateRules(fail_on_missing_suites=True))
    tools = sorted({row.tool for row in results})
    writer = begin(store, **{**usual, "tools": tools, **run})
    writer.add_rows({"results": results, "findings": findings, **(launches or {})})
    tally = Tally()
    tally.add(results, findings)

    def opened():
        return Store(store, pytest.fail)

    facts = RunFacts(tally=tally, expects_every_suite=True, suppressions=suppressions)
    history = History(earlier_runs=opened, with_this_run=opened)
    writer.publish(conclude(replace(writer.run, gate=gate), facts, history))
    return Report(opened(), writer.run)
