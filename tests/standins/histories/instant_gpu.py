"""A GPU whose processes run at once, inside the driver's own process.

The driver, the listing, the reading of the output and the stand-in sanitizer are those of any other
sweep. Only starting a process is left out: a program is a text file of scripted_gtest.cc's steps.
"""

import contextlib
import os
import signal
from functools import cache
from pathlib import Path
from unittest.mock import patch

from cudasan_batch.orchestrator.execute import placement
from cudasan_batch.orchestrator.execute.executor import Joined, Updated
from cudasan_batch.orchestrator.execute.listers import Lister
from cudasan_batch.orchestrator.runs import sweep
from cudasan_batch.orchestrator.schedule.orders import Start
from cudasan_batch.workers.model.gpu import Gpu, WorkerInfo
from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.node.worker import WorkerUpdate
from cudasan_batch.workers.process.monitor import OutputMonitor
from cudasan_batch.workers.process.runner import run_batch
from cudasan_batch.workers.sanitizer.flags import describe
from cudasan_batch.workers.suites.listing import list_suites

from .. import sanitizer
from ..bench import DATA
from .files import source_of
from .steps import DEFECTS, Ending

GPU = Gpu("GPU-instant", "NVIDIA H100", "580.65", "13.0", (9, 0))

#: A sweep that is to end early does so after this many processes, if none has shown a defect.
_PROCESSES_BEFORE_THE_END = 2


class Killed(BaseException):
    """Ends the driver with no chance to store anything more."""


@cache
def _sanitizer():
    return describe(["sh", "-c", 'cat "$0"', str(DATA / "help-2026.4.txt")], os.environ)


def _script_of(program):
    """Return the steps of each test. The first line of a program tells its build."""
    _build, *lines = Path(program).read_text().splitlines()
    return {test: steps for test, *steps in (line.split("\t") for line in lines)}


class _Process(sanitizer.Session):
    """A program that has run to its end under the stand-in sanitizer."""

    group = 0

    def __init__(self, argv, *, quiet):
        *options, program, selection = argv[len(_sanitizer().command) :]
        super().__init__(dict(option.partition("=")[::2] for option in options))
        self._quiet = quiet
        self._output = []
        self.say("COMPUTE-SANITIZER")
        wanted = selection.removeprefix("--gtest_filter=").split(":")
        for test, steps in _script_of(program).items():
            if test in wanted:
                self._run_test(test, steps)
        self._status = self.finish(0)
        self.text = "".join(self._output)

    def _run_test(self, test, steps):
        self.write(f"[ RUN      ] {test}\n")
        if steps == ["skip"]:
            self.write(f"[  SKIPPED ] {test} (0 ms)\n")
            return
        for step in steps:
            self.cue(*step.removeprefix("@cuda").split(maxsplit=1))
        self.write(f"[       OK ] {test} (0 ms)\n")

    def replay(self, cue):
        excluded = self.flags.get("--kernel-name-exclude", "").removeprefix("kns=")
        is_excluded = excluded and cue.endswith(excluded)
        if not (is_excluded or (self._quiet and self.tool == "racecheck")):
            super().replay(cue)

    def write(self, text):
        self._output.append(text.replace(sanitizer.PREFIX, self.flags["--prefix"]))

    def read(self, wait):
        data = "".join(self._output).encode()
        self._output.clear()
        return data

    def exit_status(self):
        return self._status

    end = exit_status


class _Listed(Lister):
    def __init__(self, sources, environment):
        self._listings = sorted(
            list_suites(sources, environment, self._capture), key=lambda listing: listing.index
        )

    @staticmethod
    def _capture(program):
        tests = (test.partition(".") for test in _script_of(program.argv[0]))
        return 0, "".join(f"{suite}.\n  {case}\n" for suite, _, case in tests), ""

    def take(self, wait=0):
        self.done = True
        return self._listings


class InstantGpu:
    """The executor of one sweep, and the launcher of its processes."""

    can_grow = False
    expecting = False
    largest_node = 1
    sending_suites = False
    environment = os.environ

    def __init__(self, attempt):
        self._attempt = attempt
        self._processes = 0
        worker = WorkerInfo("host", 1, GPU, "compute-sanitizer", _sanitizer().version)
        self._events = [Joined(0, "the GPU", "here", worker)]
        #: The tests whose defects were printed. A test that ran only to precede others is left out,
        #: since it may be another shard's.
        self.shown = set()
        self._process = None
        #: Whether the sweep was cancelled or killed. A small one may finish before that.
        self.cut_short = False
        self._has_shown_a_defect = False

    @contextlib.contextmanager
    def in_use(self):
        def listing_here(sources, environment):
            return contextlib.nullcontext(_Listed(sources, environment))

        with (
            patch.object(placement, "visible_gpus", lambda *_: [GPU]),
            patch.object(placement, "locate", lambda *_: "compute-sanitizer"),
            patch.object(placement, "describe", lambda *_: _sanitizer()),
            patch.object(sweep, "listing_here", listing_here),
            patch.object(sweep, "open_executor", lambda *_: contextlib.nullcontext(self)),
        ):
            yield

    @contextlib.contextmanager
    def start(self, program):
        self._process = _Process(program.argv, quiet=self._attempt.quiet)
        yield self._process

    def send(self, order):
        if not isinstance(order, Start):
            return  # Every process has ended by the time that another order could reach it.
        monitor = OutputMonitor(order.batch, Secrets({}))
        (result,) = run_batch(order.batch, monitor, _sanitizer(), [GPU.uuid], self)
        preceding = {order.batch.tests[position].name for position in order.batch.preceding}
        printed = {test for test in DEFECTS if source_of(test) in self._process.text}
        self.shown |= printed - preceding
        self._processes += 1
        self._has_shown_a_defect |= bool(result.occurrences)
        self._events.append(Updated(0, WorkerUpdate({order.batch.id: monitor.progress()})))
        self._events.append(Updated(0, WorkerUpdate(results=[result])))

    def listen(self, timeout):
        events = self._events[:1]
        del self._events[:1]
        is_time_to_end = self._has_shown_a_defect or self._processes >= _PROCESSES_BEFORE_THE_END
        # By now the driver has stored what that process printed, and waits for its result.
        if is_time_to_end and not self._events and self._attempt.ending is not Ending.FINISHES:
            self.cut_short = True
            if self._attempt.ending is Ending.KILLED:
                raise Killed
            signal.raise_signal(signal.SIGINT)
        return events
