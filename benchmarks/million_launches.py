"""Stores the launches of a million tests, then chooses among them. It needs no GPU.

Each step has a process of its own. Its CPU time and its peak memory are printed.
"""

import argparse
import itertools
import os
import random
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

from common import scratch_bench

from cudasan_batch.orchestrator.plan.choice import Listed, choose
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.orchestrator.reports.coverage import Coverage
from cudasan_batch.orchestrator.reports.coverage_tables import tables
from cudasan_batch.orchestrator.runs.chosen import ChosenTests
from cudasan_batch.orchestrator.runs.rows import LaunchRows
from cudasan_batch.orchestrator.settings.loading import SettingsFile
from cudasan_batch.orchestrator.settings.request import SweepRequest
from cudasan_batch.orchestrator.settings.resolved import ResolvedSettings
from cudasan_batch.queries.store.layout import kernel_key
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import KernelRow, RunRow
from cudasan_batch.queries.store.writer import utc_now
from cudasan_batch.workers.model.launches import Launched
from cudasan_batch.workers.model.test import Group, Program, Test
from cudasan_batch.workers.sanitizer.checks import Checks
from cudasan_batch.workers.sanitizer.demangle import name_of_kernel
from cudasan_batch.workers.sanitizer.launches import shape_bits
from standins.nights import begin, finish, result
from standins.repository import Repository

SUITES = 100
KERNELS = 20_000
BATCH = 500
BUDGET = 1200
SYMBOLS = [f"_ZN7library11kernel{n // 10:05d}ILi{n % 10}EEEvPKfPfi" for n in range(KERNELS)]


def names_in(suite):
    return (f"Sizes/Suite{suite}.ComputesTheResult/{n}" for n in range(options.tests // SUITES))


def compiled(changed=None):
    suites = [f"suite{n}" for n in range(SUITES)]
    return [
        KernelRow(
            kernel_key=kernel_key(name.kernel),
            **name._asdict(),
            symbol=symbol,
            library="library.so",
            suites=suites,
            file=f"/repo/src/file{n // 100}.cu",
            line=n % 100,
            digest=f"{n + 1 if n == changed else n:016x}",
        )
        for n, (symbol, name) in enumerate(zip(SYMBOLS, map(name_of_kernel, SYMBOLS), strict=True))
    ]


def launches_of_a_test(rng, weights, shapes):
    """A few kernels are in most tests, and most are in few. No two tests have the same ones."""
    symbols = {}
    while len(symbols) < options.kernels:
        symbols |= dict.fromkeys(rng.choices(SYMBOLS, cum_weights=weights, k=options.kernels))
    chosen = zip(symbols, rng.choices(shapes, k=options.kernels), strict=False)
    return {symbol: Launched(3, 0, shape) for symbol, shape in chosen}


def store(path, commit):
    rng = random.Random(1)
    inventing = 0.0
    weights = list(itertools.accumulate(1 / n for n in range(1, KERNELS + 1)))
    shapes = [shape_bits(str(2**n), str(threads)) for n in range(12) for threads in (32, 128, 256)]
    writer = begin(path / "store", coverage=True, git_commit=commit, git_branch="main")
    writer.add_rows({"kernels": compiled()})
    rows = LaunchRows()
    for suite in range(SUITES):
        names = names_in(suite)
        while batch := list(itertools.islice(names, BATCH)):
            began = time.process_time()
            launches = [launches_of_a_test(rng, weights, shapes) for _ in batch]
            inventing += time.process_time() - began
            seconds = (rng.lognormvariate(-2, 1.2) for _ in batch)
            results = [result(n, suite=f"suite{suite}", solo_s=next(seconds)) for n in batch]
            for each in zip(results, launches, strict=True):
                rows.add_test(*each)
            writer.add_rows({"results": results, **rows.take()})
    finish(writer)
    size = sum(each.stat().st_size for each in path.rglob("*.parquet")) / 1e6
    print(f"  {size:.0f} MB of Parquet; {inventing:.0f} s of the time went on inventing launches")


def chosen(path, commit, kernels=(), **flags):
    """Choose tests, up to the point where the first of them are handed to the scheduler."""
    work = []
    for suite in range(SUITES):
        tests = {name: Test(name) for name in names_in(suite)}
        program = Program("gtest", (f"suite{suite}",), "/")
        group = Group(f"suite{suite}", program, tuple(tests.values()))
        work.append(Work(group, program, Checks("memcheck"), tests))
    request = ResolvedSettings(
        SweepRequest(suites=("all",), **flags), SettingsFile(f"{path}/cudasan.toml", "")
    )
    run = RunRow(run_id="9", started_at=utc_now(), root=str(path), git_branch="topic")
    run = replace(run, on_main=False, base_commit=commit)
    listed = Listed(work, [each.group for each in work], kernels)
    choice = choose(request, listed, Store(path / "store", print), run, 1)
    queues = ChosenTests(choice, work, 1, request.flags.budget, lambda: BUDGET).take()
    first = sum(len(queue.work.tests) for queue in queues)
    print(f"  {len(choice.chosen):,} in order, {choice.essential:,} essential, {first:,} at first")


def report(path, commit):
    opened = Store(path / "store", print)
    coverage = Coverage(opened, opened.run("latest"))
    print(f"  {len(tables(coverage))} tables; {coverage.totals[0]}")


STEPS = {
    "store": store,
    "budget": lambda *where: chosen(*where, budget=BUDGET),
    "changed": lambda *where: chosen(*where, compiled(changed=500), changed=True),
    "coverage": report,
}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--tests", type=int, default=1_000_000)
parser.add_argument("--kernels", type=int, default=50, help="that each test launches")
parser.add_argument("--step", nargs=3, help=argparse.SUPPRESS)
options = parser.parse_args()
if options.step:
    STEPS[options.step[0]](Path(options.step[1]), options.step[2])
    sys.exit()
with scratch_bench(standins=False) as bench:
    commit = Repository(bench).commit()
    for step in STEPS:
        began = time.monotonic()
        process = subprocess.Popen([sys.executable, *sys.argv, "--step", step, bench.path, commit])
        _, status, usage = os.wait4(process.pid, 0)
        assert not status, f"{step} failed"
        cpu = usage.ru_utime + usage.ru_stime
        wall = time.monotonic() - began
        print(f"{step}: {cpu:.1f} s of CPU, {wall:.1f} s in all, {usage.ru_maxrss / 1024:.0f} MB")
