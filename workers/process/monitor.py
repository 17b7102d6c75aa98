"""Follows one process's output: which test is running, what was found, and when to stop."""

import re
import signal
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import islice

from cudasan_batch.workers.frameworks.base import Ended, Started, Trouble
from cudasan_batch.workers.frameworks.registry import framework
from cudasan_batch.workers.model.attempt import Condition, Observation, Occurrence
from cudasan_batch.workers.model.finding import Finding
from cudasan_batch.workers.model.launches import Launch, with_launch
from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.sanitizer.demangle import demangled
from cudasan_batch.workers.sanitizer.follow_on import STICKY_ERRORS, is_memory_fault
from cudasan_batch.workers.sanitizer.messages import is_deadlock, is_use_before_allocation
from cudasan_batch.workers.sanitizer.notices import Notice
from cudasan_batch.workers.sanitizer.ownership import shows_source
from cudasan_batch.workers.sanitizer.rules import OUT_OF_MEMORY, is_out_of_memory
from cudasan_batch.workers.sanitizer.text import TextParser

from .batch import CAUSED_BY_THE_SWEEP, Batch, BatchProgress, Ending, ProcessResult, likeness
from .closed_kernels import ClosedKernels
from .flood import FloodLimit
from .tokens import Tokens

PREFIX = "==cudasan=="
_DRIVER_LOG = re.compile(r"\[CUDA\]\[E\] (?:Returning (\d{1,4}) \((\w+)\)|Sticky error)")
_OUT_OF_MEMORY = re.compile(r"out.?of.?memory|bad_alloc|ErrorMemoryAllocation|ALLOC_FAILED", re.I)

#: A process that runs past a fault is ended after this many seconds without a new record. A
#: kernel whose faulting access is skipped may never end, as in a compare-and-swap loop.
QUIET_SECONDS_PAST_A_FAULT = 10


def _may_only_follow(occurrence: Occurrence) -> bool:
    """A test that fails for want of a killed kernel's results may leak, assert or misuse a call."""
    finding = occurrence.finding
    return bool(finding.after_fault) and not is_memory_fault(finding.record)


class OutputMonitor:
    def __init__(self, batch: Batch, secrets: Secrets) -> None:
        #: Other tests would have to share what a killed kernel leaves behind.
        self._past_faults = batch.checks.runs_past_faults and len(batch.tests) == 1
        self._first_fault: str | None = None
        self.parser = TextParser(self, PREFIX, self._past_faults)
        self.parser.skips_information = batch.checks.records_launches
        self.secrets = secrets
        self.result = ProcessResult(batch.id, Ending.NORMAL)
        self.tokens = Tokens([test.name for test in batch.tests])
        #: Set once the process is to be killed. It may run on a little, and what it then prints is
        #: still evidence against its tests, though not for them.
        self.stopped = False
        #: Set after a fault or a lack of memory, from which anything may follow.
        self._ignoring = False
        #: Set by the worker, to have the process ended.
        self.preempted = False
        #: The id of the process group, once it has been started.
        self.group = 0
        self._batch, self._checks = batch, batch.checks
        self._framework = framework(batch.program.kind)
        self._read_event = self._framework.event_reader(batch.program, batch.tests)
        self._waiting = {test.name for test in batch.tests}
        self._occurrences: dict[tuple[object, ...], Occurrence] = {}
        self._news: deque[str | Occurrence] = deque()
        #: Set by the runner. It is given a record that the running process has just printed.
        self.uses_our_stream_order: Callable[[Finding], bool] = lambda finding: False
        self._last_new_record = 0.0
        self._notices: set[Notice] = set()
        self._last_lines: deque[str] = deque(maxlen=3)
        self._flood, self._closed = FloodLimit(batch.checks), ClosedKernels()
        self._since = time.monotonic()
        self._spoke_of_memory = False
        #: Only memcheck reports every fault, so under other tools a failure may have been one.
        self._may_have_faulted = False

    @property
    def _time_out_at(self) -> float:
        floor = 0 if self.parser.place else self._checks.min_timeout_outside_tests
        return self._since + max(self._checks.timeout, floor)

    @property
    def deadline(self) -> float:
        if self._first_fault and self.parser.place:
            return min(self._time_out_at, self._last_new_record + QUIET_SECONDS_PAST_A_FAULT)
        return self._time_out_at

    def restart_clock(self) -> None:
        """The time that a batch has waited for its GPU does not count towards a time-out."""
        self._since = time.monotonic()

    @cached_property
    def _bodies(self) -> dict[str | None, list[str]]:
        """The tests that have each function as their body."""
        bodies: dict[str | None, list[str]] = defaultdict(list)
        for test in self._batch.tests:
            if body := self._framework.body_of(test):
                bodies[body].append(test.name)
        return bodies

    def progress(self) -> BatchProgress:
        """What has happened since the last call. Any thread may ask."""
        progress = BatchProgress(bool(self.result.tests), released=self.tokens.released())
        for news in [self._news.popleft() for _ in range(len(self._news))]:
            if isinstance(news, str):
                progress.finished[news] = self.result.tests[news]
            else:
                progress.occurrences.append(news)
        return progress

    def launch(self, launch: Launch, place: str | None) -> None:
        if self._checks.records_launches and not self._ignoring:
            observed = self._observation(place)
            observed.launches = with_launch(observed.launches, launch)

    def _observation(self, place: str | None) -> Observation:
        return self.result.outside if place is None else self.result.tests[place]

    def output(self, line: str) -> None:
        if self._ignoring:
            return
        running = self.parser.place
        match self._read_event(line):
            case Started(test) if test in self._waiting:
                self._start(test)
            case Ended(test) as ended if running and test in (None, running):
                self._end(running, ended)
            case Trouble(reason) if not running:
                self.result.outside.outcome, self.result.outside.reason = Outcome.FAILED, reason
            case _ if line.strip():
                self._read_output(line)

    def _read_output(self, line: str) -> None:
        self._last_lines.append(line)
        self._spoke_of_memory |= bool(_OUT_OF_MEMORY.search(line))
        if logged := _DRIVER_LOG.search(line):
            if logged[1]:
                self._driver_error(int(logged[1]), logged[2])
            else:
                self.notice(Notice.FAULT, "a sticky error", self.parser.place)

    def _driver_error(self, code: int, name: str) -> None:
        place = self.parser.place
        if code in STICKY_ERRORS:
            self.notice(Notice.FAULT, name, place)
        elif code != OUT_OF_MEMORY:
            return
        elif not self._checks.expects(place, code):
            self._out_of_memory(place)
        if code not in (observed := self._observation(place)).logged_errors:
            observed.logged_errors += (code,)

    def _start(self, test: str) -> None:
        if self.parser.place:  # A test is running, so this line is one that it printed.
            return
        if self.result.outside.fault:
            self.stop(Ending.BROKEN)
            return
        self._waiting.remove(test)
        self.result.tests[test] = Observation()
        self._enter(test)

    def _end(self, test: str, ended: Ended) -> None:
        failed = ended.outcome in (Outcome.FAILED, Outcome.CRASHED)
        if failed and self._spoke_of_memory and self._out_of_memory(test):
            return
        observed = self.result.tests[test]
        own_failure = failed and not self._may_have_faulted and observed.outcome is Outcome.NOT_RUN
        if own_failure or not self.stopped:
            observed.outcome, observed.ended_early = ended.outcome, ended.ended_early
            observed.reason = ended.reason and self.secrets.mask(ended.reason)
            observed.seconds = time.monotonic() - self._since
            self._news.append(test)
        self._enter(None)
        self._may_have_faulted |= failed and not self._checks.reports_faults
        more = len(self.result.tests) < self.tokens.kept
        dead = observed.fault and not self._past_faults
        if dead or (more and (self._may_have_faulted or observed.unchecked_reason)):
            self.stop(Ending.STOPPED)
            self._ignoring |= bool(observed.fault)

    def _enter(self, place: str | None) -> None:
        self.parser.place = place
        self._since, self._spoke_of_memory = time.monotonic(), False
        self._flood.reset()

    def _stop_for(self, ending: Ending, needs: Condition | None = None) -> None:
        """End the process for a cause that says nothing about its tests, and spoils the rest."""
        if not self.stopped:
            self.result.needs = needs
        self.stop(ending)
        self._ignoring = True

    def _out_of_memory(self, place: str | None) -> bool:
        """End the process if the sweep may be why memory ran out. Returns whether it is ending."""
        if self._observation(place).fault:
            return self._ignoring
        if self.result.crowded:
            self._stop_for(Ending.OUT_OF_MEMORY)
        elif self._checks.has_large_padding:
            self._stop_for(Ending.WRONG_CONDITIONS, Condition.SMALL_PADDING)
        return self._ignoring

    def _sanitizer_out_of_memory(self, place: str | None) -> bool:
        if self._out_of_memory(place) or self._observation(place).fault:
            return self._ignoring
        if Condition.SYNCHRONIZED not in self._checks.conditions:
            self._stop_for(Ending.WRONG_CONDITIONS, Condition.SYNCHRONIZED)
        return self._ignoring

    def _may_be_our_doing(self, finding: Finding, place: str | None) -> bool:
        """End the process if the sweep itself may have caused a record, which is then dropped."""
        record = finding.record
        if is_out_of_memory(record):
            return self._out_of_memory(place)
        if is_deadlock(record) and self.result.crowded:
            # Like any time-out beside other processes, it is tried again on an empty GPU.
            self.abort(Outcome.TIMEOUT, "a barrier timed out while others shared its GPU")
            self._ignoring = True
        elif self._is_early_use_of_our_allocation(finding):
            self._stop_for(Ending.WRONG_CONDITIONS, Condition.NO_ALLOCATION_ORDER)
        return self._ignoring

    def _is_early_use_of_our_allocation(self, finding: Finding) -> bool:
        """A pool has its memory before any stream uses it, and so would not have this defect."""
        return (
            is_use_before_allocation(finding.record)
            and self._checks.can_ignore_allocation_order
            and self.uses_our_stream_order(finding)
        )

    def finding(self, finding: Finding, place: str | None) -> None:
        record = finding.record
        if Condition.HOST_STACKS in self._checks.conditions:
            self.result.printed[likeness(finding, place)] += 1
        if self._ignoring or self._checks.silences(finding):
            return
        expected = self._checks.expects(place, finding)
        if not expected and self._may_be_our_doing(finding, place):
            return
        body = self._framework.body_in(record.host_stack)
        key = (place, body, *finding.site)
        if occurrence := self._occurrences.get(key):
            occurrence.count += not self.stopped
        else:
            suspects = tuple(self._bodies.get(body, ()))
            named = self._closed.placed(demangled(finding), self.group)
            occurrence = Occurrence(self._marked(named), place, suspects)
            self._occurrences[key] = occurrence
            # Whether these are findings at all depends on how their test ends.
            doubted = (place and is_out_of_memory(record)) or _may_only_follow(occurrence)
            # Without its host stack, only a record with a source line has its final identity.
            provisional = self._checks.defers_host_stacks and not shows_source(record)
            if not (expected or doubted or provisional):
                self._news.append(occurrence)
            self._last_new_record = time.monotonic()
        if not self.stopped and self._flood.is_reached_by(occurrence):
            self.result.flooded = True
            self.abort(Outcome.FAILED, "stopped for flooding the log with records")

    def _marked(self, finding: Finding) -> Finding:
        if self._past_faults and not self._first_fault and is_memory_fault(finding.record):
            self._first_fault = finding.fingerprint
        first = self._first_fault
        return (
            finding if first in (None, finding.fingerprint) else replace(finding, after_fault=first)
        )

    def notice(self, notice: Notice, text: str, place: str | None) -> None:
        if self._ignoring:
            return
        if notice is Notice.OUT_OF_MEMORY and self._sanitizer_out_of_memory(place):
            return
        self._notices.add(notice)
        observed = self._observation(None if notice is Notice.PROCESS_UNCHECKED else place)
        if notice is Notice.FAULT:
            observed.fault = observed.fault or text
        elif notice.is_loss:
            observed.unchecked_reason = observed.unchecked_reason or text

    def stop(self, ending: Ending) -> None:
        if not self.stopped:
            self.result.ending, self.stopped = ending, True
            observed = [self.result.outside, *islice(reversed(self.result.tests.values()), 1)]
            self._ignoring = any(each.fault for each in observed)

    def abort(self, outcome: Outcome, reason: str) -> None:
        """End the running test, or the process if none is running."""
        if self.stopped:
            return
        observed = self._observation(self.parser.place)
        observed.outcome, observed.reason = outcome, self.secrets.mask(reason)
        if not observed.fault or outcome is Outcome.TIMEOUT:
            observed.unchecked_reason = observed.unchecked_reason or observed.reason
        observed.seconds = time.monotonic() - self._since
        self.stop(Ending.STOPPED if self.parser.place else Ending.BROKEN)

    def time_out(self) -> None:
        """End the process, whose `deadline` has passed."""
        if self.deadline < self._time_out_at:
            self.abort(Outcome.FAILED, "stopped, since no new record followed its fault")
            return
        where = "" if self.parser.place else " outside any test"
        limit = self._time_out_at - self._since
        self.abort(Outcome.TIMEOUT, f"timed out after {limit:g} s{where}")

    def _judge_exit(self, status: int) -> None:
        tests, outside, place = self.result.tests, self.result.outside, self.parser.place
        died = status < 0 or Notice.DIED in self._notices
        number = abs(status)  # The sanitizer exits with the number of its program's signal.
        # The kernel's answer to a host out of memory is SIGKILL.
        killed = died and number == signal.SIGKILL and self.result.crowded
        short = killed or self._spoke_of_memory
        if short and (died or place or not tests) and self._out_of_memory(place):
            return
        if died:
            cause = signal.strsignal(number) if 0 < number < signal.SIGRTMIN else None
            self.abort(Outcome.CRASHED, f"the process died: {cause or 'of a signal'}")
        elif place:
            self.abort(Outcome.CRASHED, f"the process exited with status {status} in mid-test")
        elif not tests:
            said = self.secrets.mask(" | ".join(self._last_lines))[-300:]
            reason = f"no test started (exit status {status})" + (f": {said}" if said else "")
            self.abort(Outcome.NOT_RUN, reason)
        elif not self._notices & {Notice.SUMMARY, Notice.NO_CUDA}:
            self.abort(Outcome.CRASHED, "the sanitizer printed no summary")
        elif status and not any(each.outcome is Outcome.FAILED for each in tests.values()):
            self.abort(Outcome.FAILED, outside.reason or f"exit status {status} after its tests")

    def _judge_kill(self) -> None:
        """The program may have crashed just before the sanitizer was killed."""
        place, died = self.parser.place, Notice.DIED in self._notices
        observed = self._observation(place)
        if place:
            ended = died or bool(self._notices & {Notice.SUMMARY, Notice.NO_CUDA})
            crashed = ended and observed.outcome is Outcome.NOT_RUN
        else:
            crashed = died and self.result.ending is Ending.PREEMPTED
        excused = self.result.ending is Ending.WRONG_CONDITIONS
        if crashed and not (excused or (self._spoke_of_memory and self.result.crowded)):
            observed.outcome = Outcome.CRASHED
            observed.reason = f"the process {'died of a signal' if died else 'exited in mid-test'}"

    def finish(self, status: int) -> ProcessResult:
        result = self.result
        if self.stopped or status < 0:
            self.parser.cut_off()
        else:
            self.parser.close()
        if self.stopped:
            self._judge_kill()
        else:
            self._judge_exit(status)
        if result.outside.troubled and result.ending not in CAUSED_BY_THE_SWEEP:
            result.ending = Ending.BROKEN
        went_well = not self.stopped and all(
            each.outcome is Outcome.PASSED for each in result.tests.values()
        )
        result.occurrences = [
            each for each in self._occurrences.values() if went_well or not _may_only_follow(each)
        ]
        result.used_cuda = Notice.NO_CUDA not in self._notices
        result.hit_hazard_cap = Notice.HAZARD_CAP in self._notices
        return result
