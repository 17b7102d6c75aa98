"""Whole sweeps through the Python API, without Ray, for tests that are not about Ray."""

import contextlib
import gzip
import importlib.util
import os
import threading
import warnings
from dataclasses import dataclass, field
from unittest.mock import patch

import pyarrow.parquet as pq

from cudasan_batch.orchestrator import events
from cudasan_batch.orchestrator.api import Resources, SweepRequest, resume_sweep, run_sweep
from cudasan_batch.orchestrator.settings.loading import SettingsFile
from cudasan_batch.orchestrator.settings.resolved import ResolvedSettings
from cudasan_batch.queries.store.conversion import from_plain
from cudasan_batch.queries.store.layout import TABLES
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import ROW_TYPES
from cudasan_batch.workers.node import gpus

from .bench import HERE

_spec = importlib.util.spec_from_file_location("pynvml", HERE / "nvml" / "pynvml.py")
NVML = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(NVML)


@dataclass
class Swept:
    """A run's events, and its rows as they were stored."""

    bench: object
    #: The sweep is stopped at the first event for which this is true.
    until: object = None
    events: list = field(default_factory=list)
    stop: threading.Event = field(default_factory=threading.Event)

    def __call__(self, event):
        self.events.append(event)
        if self.until and self.until(event):
            self.stop.set()

    def read(self, result):
        # Straight from the files: a DuckDB connection would cost as much as a small sweep.
        (stored,) = Store(result.store, warnings.warn).catalog.load([result.run_id], TABLES)

        def rows(table):
            found = pq.ParquetFile(stored.path(table)).read(use_threads=False)
            return [from_plain(ROW_TYPES[table], row) for row in found.to_pylist()]

        (self.run,), self.rows, self.findings = rows("runs"), rows("results"), rows("findings")
        assert len({row.id for row in self.rows}) == len(self.rows), "a test has two results"
        assert len({row.site for row in self.findings}) == len(self.findings), (
            "a finding is doubled"
        )
        assert self.run.exit_code == result.exit_code
        self.code, self.results = result.exit_code, {row.test: row for row in self.rows}
        return self

    def of(self, kind):
        return [each for each in self.events if isinstance(each, kind)]

    @property
    def batches(self):
        return [list(each.tests) for each in self.of(events.BatchStarted)]

    @property
    def verdicts(self):
        return {test: (row.outcome, row.verdict) for test, row in self.results.items()}

    @property
    def not_clean(self):
        return {test: each for test, each in self.verdicts.items() if each != ("passed", "clean")}

    @property
    def attributed(self):
        return {(row.test, row.kind, row.attribution) for row in self.findings}

    @property
    def first_log(self):
        return self.log(self.batches[0][0])

    def log(self, test):
        return self.read_log(self.bench.store / self.results[test].log)

    @staticmethod
    def read_log(path):
        return gzip.decompress(path.read_bytes()).decode(errors="replace")


@contextlib.contextmanager
def standing_in(bench):
    with patch.object(gpus, "pynvml", NVML), patch.dict(os.environ, bench.env, clear=True):
        yield


def sweep(bench, *names, settings=None, until=None, **flags):
    """One process at a time, unless `procs_per_gpu` says otherwise."""
    if settings is not None:
        bench.write("cudasan.toml", settings)
    place = {"cwd": str(bench.path), "suites": tuple(map(str, names)), "in_process": True}
    request, swept = SweepRequest(**{"procs_per_gpu": 1, **place, **flags}), Swept(bench, until)
    with standing_in(bench):
        return swept.read(run_sweep(request, swept, swept.stop))


def request_for(bench, settings):
    return ResolvedSettings(
        SweepRequest(cwd=str(bench.path)), SettingsFile(str(bench.path / "cudasan.toml"), settings)
    )


def resume(bench, until=None):
    swept, resources = Swept(bench, until), Resources(in_process=True)
    with standing_in(bench):
        return swept.read(resume_sweep(bench.store, "latest", resources, swept, swept.stop))
