"""A cluster of one node, without Ray, that has other files than the submitter at the same paths."""

import contextlib
import math
import os
from unittest.mock import patch

from cudasan_batch.orchestrator.execute import listers
from cudasan_batch.orchestrator.execute.local import LocalExecutor
from cudasan_batch.orchestrator.execute.local_hosts import ThreadHost
from cudasan_batch.orchestrator.execute.local_worker import Gone
from cudasan_batch.orchestrator.runs import sweep as sweep_module
from cudasan_batch.workers.node.shipping.model import ShippingError
from cudasan_batch.workers.suites.files import file_state

from .bench import Bench
from .in_process import sweep


class OneNode:
    """The node's files lie in `own`, and change places with the project whenever the node acts."""

    def __init__(self, bench):
        self.project = Bench(bench.path / "project")
        self.project.env = bench.env
        self.project.store = bench.store
        self.own = bench.path / "own"
        self.cache = bench.path.parent / "cache"
        self._aside = bench.path / "aside"
        #: Called before each step of sending, with its name.
        self.before = lambda step: None

    @contextlib.contextmanager
    def _as_the_node(self):
        moves = [(self.project.path, self._aside)]
        if self.own.exists():
            moves.append((self.own, self.project.path))
        for old, new in moves:
            os.rename(old, new)
        try:
            yield
        finally:
            for old, new in reversed(moves):
                os.rename(new, old)

    @contextlib.contextmanager
    def _open(self, placement, *_, announce):
        executor = LocalExecutor(placement.setup, ["0"], ThreadHost, math.inf)

        def call(step, *arguments):
            self.before(step)
            with self._as_the_node():
                answer = executor._workers[0].host.polled.worker.supply(step, *arguments)
            if isinstance(answer, ShippingError):
                raise answer
            return answer

        with contextlib.closing(executor):
            if placement.sender:
                failure = placement.sender.send_to("node", "node", call, announce)
                if failure:
                    executor._reports.put((0, Gone(failure, died=False)))
            with (
                self._as_the_node(),
                patch.object(listers, "file_state", self._submitters_file_state),
            ):
                yield executor

    def _submitters_file_state(self, path, known):
        return file_state(path.replace(str(self.project.path), str(self._aside)), known)

    def sweep_here(self, settings, **flags):
        return sweep(self.project, settings=settings, store=self.project.store, **flags)

    def sweep(self, settings, **flags):
        """Sweep on the node. The result's `sent` is the number of files that were sent."""
        sent = []
        place = {"address": "node:6379", "in_process": False}

        def opened(*arguments, **_):
            return self._open(*arguments, announce=sent.append)

        with patch.object(sweep_module, "open_executor", opened):
            swept = self.sweep_here(f"cache_dir = '{self.cache}'\n{settings}", **place, **flags)
        swept.sent = sum(each.files for each in sent)
        return swept
