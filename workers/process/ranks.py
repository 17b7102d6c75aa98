"""Follows a job: the ranks that a launcher starts, each under a sanitizer and on a pipe of its own.

Ranks wait for one another. So once a test has gone wrong on one of them, no later test counts, and
the job is ended as soon as the others have finished that test or have had their time to.
"""

import codecs
import contextlib
import os
import select
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from cudasan_batch.workers.frameworks.launchers import ONE_FOR_EACH_GPU, stated_ranks
from cudasan_batch.workers.model.attempt import BAD_OUTCOMES, Observation
from cudasan_batch.workers.model.test import Outcome

from .batch import Batch, Ending, ProcessResult
from .launcher import Process
from .monitor import OutputMonitor
from .rank import STATUS_SUFFIX
from .rank_results import RankResult, merge_into, with_rank, worst_of

#: After a test has gone wrong on one rank, the others get this long to finish it. If the test took
#: longer on that rank, they get that long.
GRACE_SECONDS = 10.0

_TICK = 0.05
_READ_BYTES = 2**20
_QUOTED_CHARS = 300


class _Rank:
    def __init__(self, path: Path, monitor: OutputMonitor) -> None:
        number, size, _ = path.name.split("_")
        self.number = int(number) if number.isdecimal() else None
        #: How many ranks its launcher says that there are.
        self.size = int(size) if size.isdecimal() else 1
        self.monitor = monitor
        self.pipe = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        #: Its exit status, once it has exited and all of its output has been read.
        self.status: int | None = None
        self.finished: dict[str, Observation] = {}
        self.decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._status_link = f"{path}{STATUS_SUFFIX}"
        self._unfinished_line = b""
        self.is_released = False

    def release(self) -> None:
        """Close its pipe, upon which it tells its launcher that it has exited."""
        self.is_released = True
        os.close(self.pipe)

    def read(self) -> bytes:
        """Return the whole lines that it has printed since the last call."""
        status = None
        with contextlib.suppress(FileNotFoundError):
            status = int(os.readlink(self._status_link))
        data = b""
        with contextlib.suppress(BlockingIOError):
            data = os.read(self.pipe, _READ_BYTES)
        data = self._unfinished_line + data
        is_whole = status is not None or len(data) >= _READ_BYTES
        end = len(data) if is_whole else data.rfind(b"\n") + 1
        self._unfinished_line = data[end:]
        self.status = status
        return data[:end]

    @property
    def tests(self) -> dict[str, Observation]:
        return self.monitor.result.tests

    def trouble(self) -> int | None:
        """Return how many tests it had started when it could no longer be counted on."""
        monitor = self.monitor
        if monitor.stopped:
            return monitor.tests_before_stop
        running = monitor.parser.place
        context_is_dead = monitor.parser.follow_on.context_is_dead
        ended_badly = self.status is not None and (self.status or running or not self.tests)
        return len(self.tests) if context_is_dead or ended_badly else None

    def is_past(self, tests: int) -> bool:
        """Tell whether it has nothing more to say of that many tests."""
        return self.status is not None or self.monitor.stopped or len(self.tests) > tests


class Job:
    """`monitor` gets the job's progress and its result. The ranks make their pipes in `directory`.

    `record` puts output in the log, and returns it as it is to be parsed.
    """

    def __init__(
        self,
        batch: Batch,
        monitor: OutputMonitor,
        directory: Path,
        record: Callable[[bytes], bytes],
    ) -> None:
        self._batch = batch
        self._monitor = monitor
        self._directory = directory
        self._record = record
        self._ranks: dict[str, _Rank] = {}
        self._last_speaker: _Rank | None = None
        self._launcher_said = b""
        #: Once something has gone wrong: how many tests count, and when the job is ended anyway.
        self._tests_kept: int | None = None
        self._deadline = 0.0

    def run(self, process: Process) -> ProcessResult:
        try:
            was_killed = self._follow(process)
            status = process.end()
            self._read(process)
        finally:
            self._release_ranks()
        if not was_killed:
            self._on_ended_by_launcher(status)
        return self._result(status, was_killed=was_killed)

    @property
    def _missing(self) -> int:
        """How many ranks have yet to start."""
        stated = stated_ranks(self._batch.program.launcher)
        sizes = [rank.size for rank in self._ranks.values()]
        return max(1 if stated == ONE_FOR_EACH_GPU else stated, 1, *sizes) - len(self._ranks)

    @property
    def _all_have_exited(self) -> bool:
        return self._missing <= 0 and all(rank.status is not None for rank in self._ranks.values())

    def _follow(self, process: Process) -> bool:
        """Read until the launcher exits by itself, or else return True to have it killed."""
        while process.exit_status() is None:
            if not self._read(process):
                self._wait()
            if self._all_have_exited:
                self._release_ranks()
            self._check_time()
            if self._monitor.preempted or self._monitor.stopped or self._has_no_more_to_tell():
                return True
        return False

    def _wait(self) -> None:
        readable = select.poll()
        for rank in self._ranks.values():
            if rank.status is None:
                readable.register(rank.pipe, select.POLLIN)
        events = readable.poll(_TICK * 1000)
        if events and not any(event & select.POLLIN for _, event in events):
            time.sleep(_TICK)  # The pipe of a rank that was killed is always ready.

    def _release_ranks(self) -> None:
        for rank in self._ranks.values():
            if not rank.is_released:
                rank.release()
                self._monitor.clock.restart()  # It now times the launcher's own exit.

    def _check_time(self) -> None:
        running = [rank for rank in self._ranks.values() if rank.status is None]
        for rank in running:
            rank.monitor.check_time()
        if self._missing > 0 or not running:
            self._monitor.check_time()

    def _read(self, process: Process) -> bool:
        """Take in what the launcher and the ranks have printed, and tell whether there was any."""
        own = process.read(0)
        if own:
            self._launcher_said = (self._launcher_said + self._logged(own, None))[-_READ_BYTES:]
        self._open_new_pipes()
        any_output = bool(own)
        for rank in self._ranks.values():
            rank.monitor.result.crowded = self._monitor.result.crowded
            lines = rank.read() if rank.status is None else b""
            if lines:
                any_output = True
                rank.monitor.parser.feed(rank.decoder.decode(self._logged(lines, rank)))
        for rank in self._ranks.values():
            self._take_progress(rank)
        return any_output

    def _open_new_pipes(self) -> None:
        for name in sorted(os.listdir(self._directory)):
            if name not in self._ranks and not name.endswith(STATUS_SUFFIX):
                self._ranks[name] = _Rank(self._directory / name, self._monitor.for_a_rank())

    def _logged(self, data: bytes, speaker: _Rank | None) -> bytes:
        if speaker is not self._last_speaker:
            self._last_speaker = speaker
            heading = f"rank {speaker.number}" if speaker else "launcher"
            self._record(f"--- {heading} ---\n".encode())
        return self._record(data)

    def _take_progress(self, rank: _Rank) -> None:
        progress = rank.monitor.progress()
        rank.finished |= progress.finished
        for test, observed in progress.finished.items():
            if observed.outcome in BAD_OUTCOMES:
                self._keep_only(list(rank.tests).index(test) + 1, rank)
        trouble = rank.trouble()
        if trouble is not None:
            self._keep_only(trouble, rank)

        if self._tests_kept is not None:
            kept = {None, *list(rank.tests)[: self._tests_kept]}
            progress.occurrences = [each for each in progress.occurrences if each.test in kept]
            progress.finished = {}
        progress.occurrences = [with_rank(each, rank.number) for each in progress.occurrences]
        progress.finished = dict(self._finished_everywhere(progress.finished))
        self._monitor.relay(progress)

    def _finished_everywhere(
        self, tests: dict[str, Observation]
    ) -> Iterator[tuple[str, Observation]]:
        ranks = self._ranks.values()
        for test in tests if self._missing <= 0 else ():
            if all(test in rank.finished for rank in ranks):
                yield test, worst_of([("a rank", rank.finished[test]) for rank in ranks])

    def _keep_only(self, tests: int, rank: _Rank) -> None:
        if self._tests_kept is None or tests < self._tests_kept:
            self._tests_kept = tests
            seconds = list(rank.tests.values())[tests - 1].seconds if tests else 0
            self._deadline = time.monotonic() + max(GRACE_SECONDS, seconds)

    def _has_no_more_to_tell(self) -> bool:
        kept = self._tests_kept
        if kept is None or self._all_have_exited:
            return False
        ranks = self._ranks.values()
        all_are_past = self._missing <= 0 and all(rank.is_past(kept) for rank in ranks)
        return all_are_past or time.monotonic() > self._deadline

    def _on_ended_by_launcher(self, status: int) -> None:
        """Judge the ranks that were killed with no warning, as after MPI_Abort."""
        killed = [rank for rank in self._ranks.values() if rank.status is None]
        if not killed or self._tests_kept is not None:
            return
        progress = {len(rank.tests) for rank in killed}
        # If they were in different tests, only a try by itself shows whether the first is to blame.
        is_in_doubt = len(progress) > 1 and not self._batch.has_one_test
        outcome = Outcome.UNKNOWN if is_in_doubt else Outcome.CRASHED
        self._tests_kept = min(progress) if is_in_doubt else max(progress)
        for rank in killed:
            if len(rank.tests) <= self._tests_kept:
                rank.monitor.abort(outcome, f"its launcher ended it: {self._last_words(status)}")

    def _finish(self, rank: _Rank) -> RankResult:
        monitor = rank.monitor
        if rank.status is None:
            monitor.stop(Ending.PREEMPTED)
        failed_somewhere = any(
            observed.outcome is Outcome.FAILED
            for each in self._ranks.values()
            for observed in each.tests.values()
        )
        # Many programs give every rank the exit status of the one that failed.
        result = monitor.finish(rank.status or 0, status_is_explained=failed_somewhere)
        return RankResult(rank.number, result)

    def _last_words(self, status: int) -> str:
        said = self._monitor.secrets.mask(self._launcher_said.decode(errors="replace"))
        return " ".join(said.split())[-_QUOTED_CHARS:] or f"exit status {status}"

    def _result(self, status: int, *, was_killed: bool) -> ProcessResult:
        monitor = self._monitor
        result = monitor.result
        ranks = sorted(self._ranks.values(), key=lambda rank: rank.number or 0)
        finished = [self._finish(rank) for rank in ranks]
        launcher_hung = result.outside if monitor.stopped else None
        all_went_well = self._tests_kept is None
        if finished:
            merge_into(result, finished, self._tests_kept)
        if self._missing > 0 and monitor.preempted:
            result.ending = Ending.PREEMPTED
            result.tests = {test: Observation() for test in result.tests}
        elif self._missing > 0:
            total = len(ranks) + self._missing
            reason = f"{len(ranks)} of {total} ranks started: {self._last_words(status)}"
            result.ending = Ending.BROKEN
            result.outside = Observation(Outcome.NOT_RUN, reason=reason, unchecked_reason=reason)
        elif launcher_hung:
            result.ending = Ending.BROKEN
            result.outside = launcher_hung
        elif status and not was_killed and result.ending is Ending.NORMAL and all_went_well:
            # It may have failed to start a rank that no other rank knows of.
            reason = f"its launcher failed: {self._last_words(status)}"
            result.ending = Ending.BROKEN
            result.outside = Observation(Outcome.FAILED, reason=reason, unchecked_reason=reason)
        return result
