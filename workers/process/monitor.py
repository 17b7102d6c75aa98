"""Listens to one process's output, and decides when that process must stop.

`follower.py` files what is printed under the tests, `findings.py` completes the findings,
`clock.py` has the time limits, and `endings.py` has the rules for whose fault an ending is.
"""

import re
import signal
from collections import deque
from collections.abc import Callable, Sequence

from cudasan_batch.workers.frameworks.base import (
    Ended,
    GpuWait,
    NativeLimit,
    SharedFixture,
    Started,
    Trouble,
    WantsAllFiles,
    WantsTests,
)
from cudasan_batch.workers.frameworks.capabilities import FindsTestsInStacks
from cudasan_batch.workers.frameworks.reasons import as_reason
from cudasan_batch.workers.frameworks.registry import framework
from cudasan_batch.workers.model.attempt import Condition, Observation, Occurrence
from cudasan_batch.workers.model.finding import Finding
from cudasan_batch.workers.model.gpu import DRIVER_LOG_VARIABLE
from cudasan_batch.workers.model.launches import Launch
from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.model.test import Outcome, Test
from cudasan_batch.workers.sanitizer.follow_on import STICKY_ERRORS, is_fault
from cudasan_batch.workers.sanitizer.messages import is_deadlock, is_use_before_allocation
from cudasan_batch.workers.sanitizer.notices import Notice
from cudasan_batch.workers.sanitizer.rules import OUT_OF_MEMORY, is_out_of_memory
from cudasan_batch.workers.sanitizer.text import TextParser
from cudasan_batch.workers.vary.cudasan_marks import read_mark
from cudasan_batch.workers.vary.watch import Watch

from .arguments import LaunchFinder
from .batch import (
    CAUSED_BY_THE_SWEEP,
    Batch,
    BatchProgress,
    Ending,
    ForkEnding,
    ProcessResult,
    likeness,
)
from .clock import Clock, Overdue
from .endings import (
    OUT_OF_MEMORY_WORDS,
    Interruption,
    crash_before_kill,
    fatal_signal,
    interruption_for_memory,
    judge_exit,
    may_have_lacked_memory,
    signal_reported_in,
)
from .findings import Annotator, FloodLimit, can_be_announced, without_consequences
from .follower import Follower, Session, mark_unchecked
from .parts import ResultParts
from .stalls import StallWatch
from .tokens import Tokens

PREFIX = "==cudasan=="

_CUDA_SUCCESS = 0

_DRIVER_LOG = re.compile(
    r"\[CUDA\]\[E\] (?:Returning (?P<code>\d{1,4}) \((?P<name>\w+)\)|Sticky error)"
)

#: How much of its output is quoted when a process starts no test.
_QUOTED_LINES = 3
_QUOTED_CHARS = 300


class OutputMonitor:
    """The parser's listener for one batch. The runner kills the process once `stopped` is set."""

    def __init__(self, batch: Batch, secrets: Secrets, *, driver_has_log: bool = False) -> None:
        self.secrets = secrets
        self.result = ProcessResult(batch.id, Ending.NORMAL, ran_past_faults=batch.runs_past_faults)
        self.tokens = Tokens(batch.tests)
        self.clock = Clock(batch.checks)
        self.parser = TextParser(self, PREFIX, past_faults=batch.runs_past_faults)
        self.parser.padding = batch.checks.padding
        self.parser.skips_information = batch.checks.records_launches
        #: Whether the process is to be killed. It may run on a little, and what it then prints is
        #: still evidence against its tests, though not for them.
        self.stopped = False
        #: How many tests had started by the time that it was stopped.
        self.tests_before_stop = 0
        #: The worker sets this to have the process ended.
        self.preempted = False
        #: The runner sets these two: the id of the process group, and a function that tells
        #: whether our switches are why the process of a finding allocates in stream order.
        self.group = 0
        self.uses_our_stream_order: Callable[[Finding], bool] = lambda finding: False
        #: The runner sets this too, once the process has a scratch directory.
        self.launch_finder: LaunchFinder | None = None
        #: Under `--vary`, the runner sets this as well.
        self.watch: Watch | None = None
        #: The worker sets this, to hear at once that the process waits for more tests.
        self.on_waiting: Callable[[], None] = lambda: None

        self._batch = batch
        self._checks = batch.checks
        adapter = framework(batch.program.kind)
        self._read_event = adapter.event_reader(batch.program, batch.tests)
        self._body_in = adapter.body_in if isinstance(adapter, FindsTestsInStacks) else None
        self._session = Session(tests=self.result.tests, outside=self.result.outside)
        self._follower = Follower(self.parser, self._session)
        self.parts = ResultParts(self.result, self._session, self.parser, batch.checks)
        self._annotator = Annotator(batch)
        self._flood = FloodLimit(batch.checks)
        self._preceding = {batch.tests[position].name for position in batch.preceding}
        self._not_started = {test.name for test in batch.tests}
        #: A test that runs although it was not selected, as when `main` sets a filter of its own.
        self._unselected: str | None = None
        self._has_begun = False
        #: What `progress` has yet to pass on. A pair is a test that has finished.
        self._news: deque[tuple[str, Observation] | Occurrence | WantsTests] = deque()
        self._last_lines: deque[str] = deque(maxlen=_QUOTED_LINES)
        #: Whether output is ignored, since anything may follow from a fault or a lack of memory.
        self._ignoring = False
        reads_driver_log = driver_has_log and DRIVER_LOG_VARIABLE not in batch.program.env
        self._hears_of_faults = batch.checks.reports_faults or reads_driver_log
        #: Whether a test has failed, and nothing would have told of a fault as its cause.
        self._may_have_faulted = False
        #: Whether a test has ended whose fault the context has survived.
        self._follows_fault = False
        #: The fingerprint of the first such fault.
        self._survived_fault: str | None = None
        self._begin_stretch()

    def _begin_stretch(self) -> None:
        """Reset what is kept for one test, or for the time between two tests."""
        self.clock.begin_stretch(is_test=bool(self.parser.place))
        self._spoke_of_memory = False
        #: One shared fixture may ask for another while it is set up.
        self._shared_fixtures_running = 0
        self._flood.reset()
        self._stalls = StallWatch()

    def progress(self) -> BatchProgress:
        """Return what has happened since the last call. Any thread may ask."""
        progress = BatchProgress(began=self._has_begun, released=self.tokens.released())
        for _ in range(len(self._news)):
            match self._news.popleft():
                case WantsTests():
                    progress.wants_tests = True
                case Occurrence(test=test) as occurrence if test not in self._preceding:
                    progress.occurrences.append(occurrence)
                case (str(test), observed) if test not in self._preceding:
                    progress.finished[test] = observed
        return progress

    def for_a_rank(self) -> "OutputMonitor":
        """Return a monitor for one of the ranks that this batch's launcher starts."""
        monitor = OutputMonitor(self._batch, self.secrets, driver_has_log=self._hears_of_faults)
        monitor.group = self.group
        monitor.uses_our_stream_order = self.uses_our_stream_order
        monitor.parser.hazard_cap = self.parser.hazard_cap
        monitor.clock.compiling_since = self.clock.compiling_since
        return monitor

    def relay(self, progress: BatchProgress) -> None:
        """Take the progress of a launcher's ranks for this batch's own."""
        self._has_begun = self._has_begun or progress.began
        self._news.extend([*progress.occurrences, *progress.finished.items()])

    def extend(self, tests: Sequence[Test]) -> None:
        """Give a waiting process more tests. With none, it ends."""
        self.clock.restart()
        if not tests:
            self.tokens.close()
            return
        self._not_started.update(test.name for test in tests)
        self._annotator.add_tests(tests)
        self.tokens.offer(tests)

    # What the program prints.

    def output(self, line: str) -> None:
        if self._ignoring:
            return
        if self.launch_finder:
            line = self.launch_finder.launches.without_mark(line)
        running = self.parser.place
        if self.watch and running and (mark := read_mark(line)):
            self.watch.on_mark(*mark, running)
            return
        match self._read_event(line):
            case Started(test) if test in self._not_started:
                if not running:  # Otherwise the running test has printed this line itself.
                    self._start_test(test)
            case Started(test) if not running:
                self._unselected = test
            case Ended() if not running:
                self._unselected = None
            case Ended(test) as ended if running and test in (None, running):
                self._end_test(running, ended)
            case NativeLimit(seconds) if running:
                self.clock.on_native_limit(seconds)
            case SharedFixture(begins):
                self._shared_fixtures_running += 1 if begins else -1
            case GpuWait(status) if running:
                self._read_gpu_wait(running, status)
            case WantsTests() if self._batch.is_open_ended and not (running or self.stopped):
                self._ask_for_tests()
            case WantsAllFiles():
                self._ask_for_all_files()
            case Trouble(reason) if not running:
                self.result.outside.outcome = Outcome.FAILED
                self.result.outside.reason = reason
            case _ if line.strip():
                self._read_other_line(line)

    def _start_test(self, test: str) -> None:
        if self.result.outside.fault:
            self.stop(Ending.BROKEN)
            return
        if self.tokens.is_waiting and not self.stopped and self.parts.can_split:
            self.parts.split()
        self.tokens.is_waiting = False
        self._has_begun = True
        self._not_started.remove(test)
        self._follower.start(test).follows_fault = self._follows_fault
        if self._follows_fault:
            self._annotator.first_fault = None
            self.parser.follow_on.forget_fault()
        self._begin_stretch()

    def _read_gpu_wait(self, test: str, status: int | None) -> None:
        self.clock.on_gpu_wait(begins=status is None)
        if status == _CUDA_SUCCESS:
            # The wait is for one GPU only.
            self.result.tests[test].waited_for_gpu = not self._batch.more_gpus
        elif status in STICKY_ERRORS:
            self._read_driver_error(status, f"CUDA error {status}")

    def _ask_for_tests(self) -> None:
        if self._may_have_faulted or not self.parts.may_go_on:
            self.tokens.close()
            return
        self.tokens.is_waiting = True
        self.clock.pause()
        self._news.append(WantsTests())
        self.on_waiting()

    def _ask_for_all_files(self) -> None:
        """After earlier tests, a fault or a lack of memory, the cause is likely another."""
        has_other_cause = self._has_begun or self.result.outside.troubled or self._spoke_of_memory
        if not has_other_cause and Condition.ALL_FILES not in self._checks.conditions:
            self._interrupt(Interruption(Ending.WRONG_CONDITIONS, Condition.ALL_FILES))

    def _end_test(self, test: str, ended: Ended) -> None:
        failed = ended.outcome in (Outcome.FAILED, Outcome.CRASHED)
        lacked_memory = may_have_lacked_memory(ended, spoke_of_memory=self._spoke_of_memory)
        if lacked_memory and self._interrupt_for_memory(test):
            return
        observed = self.result.tests[test]
        own_failure = failed and not self._may_have_faulted and observed.outcome is Outcome.NOT_RUN
        if own_failure or not self.stopped:
            observed.outcome = ended.outcome
            observed.ended_early = ended.ended_early
            observed.skipped_by_mark = ended.skipped_by_mark
            observed.failed_at_first = ended.failed_at_first
            observed.reason = as_reason(ended.reason, self.secrets)
            observed.seconds = self.clock.seconds
            self._news.append((test, observed))
        self._follower.end_all()
        self._begin_stretch()

        self.parts.on_test_ended(failed=failed)
        if failed and not (self._hears_of_faults or observed.waited_for_gpu):
            self._may_have_faulted = True
        context_is_dead = observed.fault and not self._goes_on_after_fault(observed)
        context_is_in_doubt = self._may_have_faulted or observed.unchecked_reason
        spoils_next_test = context_is_in_doubt and self.tokens.keeps_any_of(self._not_started)
        if context_is_dead or spoils_next_test:
            self.stop(Ending.STOPPED)
            if observed.fault:
                self._ignoring = True
        self._follows_fault = self._follows_fault or bool(observed.fault)
        # Only a test can run again alone, so a record between tests names the process's fault.
        self._survived_fault = self._survived_fault or self._annotator.first_fault
        self._annotator.first_fault = self._survived_fault

    def _goes_on_after_fault(self, observed: Observation) -> bool:
        """A process goes on to its exit in any case, but to more tests only with a live context."""
        is_alive = observed.waited_for_gpu and not self.parser.follow_on.context_is_dead
        return self._batch.runs_past_faults and (self._batch.has_one_test or is_alive)

    def _read_other_line(self, line: str) -> None:
        self._last_lines.append(line)
        if OUT_OF_MEMORY_WORDS.search(line):
            self._spoke_of_memory = True
        if killed_by := signal_reported_in(line):
            observed = self._follower.observation_at(self.parser.place)
            observed.child_signals = tuple(sorted({*observed.child_signals, killed_by}))
        logged = _DRIVER_LOG.search(line)
        if logged and logged["code"]:
            self._read_driver_error(int(logged["code"]), logged["name"])
        elif logged:
            self.notice(Notice.FAULT, "a sticky error", self.parser.place)

    def _read_driver_error(self, code: int, name: str) -> None:
        place = self.parser.place
        if code in STICKY_ERRORS:
            self.notice(Notice.FAULT, name, place)
        elif code != OUT_OF_MEMORY:
            return
        elif not self._checks.expects(place, code):
            self._interrupt_for_memory(place)
        observed = self._follower.observation_at(place)
        if code not in observed.logged_errors:
            observed.logged_errors += (code,)

    # What the sanitizer prints.

    def finding(self, finding: Finding, place: str | None) -> None:
        checks = self._checks
        if Condition.HOST_STACKS in checks.conditions:
            self.result.printed[likeness(finding, place)] += 1
        if self._ignoring or checks.silences(finding):
            return
        call = finding.record.api
        is_our_wait = self.clock.in_gpu_wait and call and call.name.startswith("cuCtxSynchronize")
        if is_our_wait and not is_fault(finding.record):
            return  # It fails if a test has left a stream's capture open.
        expected = checks.expects(place, finding)
        if not expected and self._interrupt_for_record(finding, place):
            return
        if self.launch_finder:
            finding = self.launch_finder.complete(finding, place)
        if self.watch:
            varied = self.watch.on_finding(finding, place)
            if not varied:
                return
            finding = varied
        body = self._body_in(finding.record.host_stack) if self._body_in else None
        occurrence, is_new = self._follower.add_finding(
            finding, place, body, counts=not self.stopped
        )
        if is_new:
            self._annotator.annotate(occurrence, body, self.group)
            if self._unselected and not place:
                occurrence.suspects = (self._unselected,)
            self.clock.on_new_record()
            is_certain = can_be_announced(occurrence, checks) and not self._follows_fault
            if is_certain and not expected:
                self._news.append(occurrence)
        if not self.stopped and self._flood.is_reached_by(occurrence):
            self.result.flooded = True
            self.abort(Outcome.FAILED, "stopped for flooding the log with records")

    def launch(self, launch: Launch, place: str | None) -> None:
        if self._checks.records_launches and not self._ignoring:
            self._follower.add_launch(launch, place)
            if place and self._shared_fixtures_running > 0:  # It is for other tests too.
                self._follower.add_launch(launch, None)

    def notice(self, notice: Notice, text: str, place: str | None) -> None:
        if self._ignoring:
            return
        if notice is Notice.OUT_OF_MEMORY and self._interrupt_for_memory(place, in_sanitizer=True):
            return
        bears_on_any_test = place is None and (notice.is_loss or notice is Notice.NO_CUDA)
        if bears_on_any_test and self.result.is_later_part:
            self.result.late_loss = self.result.late_loss or text
        self._follower.add_notice(notice, text, place)

    # What a mode of `--vary` tells.

    def leave_unchecked(self, test: str, reason: str) -> None:
        mark_unchecked(self.result.tests[test], reason)

    def begin_call(self) -> None:
        self.parser.forget_records()
        self._flood.reset()
        self.clock.on_new_record()

    # Stopping the process.

    def stop(self, ending: Ending) -> None:
        """Have the process killed. The first ending that is given stays."""
        if self.stopped:
            return
        self.stopped = True
        self.tests_before_stop = len(self.result.tests)
        self.result.ending = ending
        last_test = next(reversed(self.result.tests.values()), self.result.outside)
        self._ignoring = bool(last_test.fault or self.result.outside.fault)

    def abort(self, outcome: Outcome, reason: str) -> None:
        """Stop the process, and give this outcome to the running test, or else to the process."""
        if self.stopped:
            return
        running = self.parser.place
        observed = self._follower.observation_at(running)
        observed.outcome = outcome
        if self.watch:
            reason += self.watch.circumstances
        observed.reason = self.secrets.mask(reason)
        observed.seconds = self.clock.seconds
        explained_by_fault = observed.fault and outcome is not Outcome.TIMEOUT
        if not explained_by_fault:
            mark_unchecked(observed, observed.reason)
        self.stop(Ending.STOPPED if running else Ending.BROKEN)

    def _interrupt(self, interruption: Interruption) -> None:
        if not self.stopped:
            self.result.needs = interruption.needs
        self.stop(interruption.ending)
        self._ignoring = True

    def _interrupt_for_memory(self, place: str | None, *, in_sanitizer: bool = False) -> bool:
        """Stop the process if the sweep may be why memory ran out, and tell whether it may be."""
        if self._follower.observation_at(place).fault:
            return False
        interruption = interruption_for_memory(
            self._checks, crowded=self.result.crowded, in_sanitizer=in_sanitizer
        )
        if interruption:
            self._interrupt(interruption)
        return interruption is not None

    def _interrupt_for_record(self, finding: Finding, place: str | None) -> bool:
        """Stop the process if the sweep may have caused a record, and tell whether it may have."""
        record = finding.record
        if is_out_of_memory(record):
            return self._interrupt_for_memory(place)
        if self.result.crowded and is_deadlock(record):
            # Like any time-out beside other processes, it is tried again on an empty GPU.
            self.abort(Outcome.TIMEOUT, "a barrier timed out while others shared its GPU")
            self._ignoring = True
            return True
        if self._checks.can_unblock_launches and is_deadlock(record):
            # Its threads may be waiting for a kernel that we have kept from starting.
            self._interrupt(Interruption(Ending.WRONG_CONDITIONS, Condition.CONCURRENT_LAUNCHES))
            return True
        if (
            is_use_before_allocation(record)
            and self._checks.can_ignore_allocation_order
            and self.uses_our_stream_order(finding)
        ):
            # A pool has its memory before any stream uses it, and so would not have this defect.
            self._interrupt(Interruption(Ending.WRONG_CONDITIONS, Condition.NO_ALLOCATION_ORDER))
            return True
        return False

    def check_time(self) -> None:
        """Stop the process if it has run out of time."""
        running = self.parser.place
        may_deadlock = running and self._checks.can_drop_python_stacks
        if may_deadlock and self._stalls.sees_deadlock(self.group, self.clock.seconds):
            self._interrupt(Interruption(Ending.WRONG_CONDITIONS, Condition.NO_HOST_STACKS))
        # Users who ask to run past faults get the whole test.
        is_our_choice = self._checks.we_chose_to_run_past_faults
        is_past_fault = bool(is_our_choice and running and self._annotator.first_fault)
        match self.clock.overdue(is_past_fault=is_past_fault):
            case Overdue.STRETCH:
                where = "" if running else " outside any test"
                self.abort(Outcome.TIMEOUT, f"timed out after {self.clock.limit:g} s{where}")
            case Overdue.COMPILING:
                self._follower.observation_at(running).timed_out_compiling = True
                limit = f"{self.clock.limit:g} s"
                self.abort(
                    Outcome.TIMEOUT, f"timed out after {limit}, and {limit} more for compiling"
                )
            case Overdue.GPU_WAIT:
                self._interrupt(Interruption(Ending.WRONG_CONDITIONS, Condition.NO_GPU_WAIT))
            case Overdue.NEXT_RECORD:
                self.abort(Outcome.FAILED, "stopped, since no new record followed its fault")

    # After the process has ended.

    def on_fork_ended(self, ending: ForkEnding) -> None:
        if ending is ForkEnding.REFUSED:
            self._interrupt(Interruption(Ending.WRONG_CONDITIONS, Condition.NO_FORK))
            return
        self._session.notices.add(Notice.SUMMARY)  # The fork server's own is checked later.
        waited = any(test.waited_for_gpu for test in self.result.tests.values())
        has_other_sign = waited or self._session.occurrences or self.result.is_later_part
        self.result.cuda_is_in_doubt = ending is ForkEnding.NO_SIGN_OF_CUDA and not has_other_sign

    def finish(self, status: int, *, status_is_explained: bool = False) -> ProcessResult:
        """`status_is_explained` says that a test has failed on another rank."""
        if self.stopped or status < 0:
            self.parser.cut_off()
        else:
            self.parser.close()
        if self.stopped:  # The record that the parser has just ended may have stopped it, too.
            self._judge_kill()
        else:
            is_plain_exit = fatal_signal(self._session, status) is None and not self.parser.place
            self._judge_exit(0 if status_is_explained and is_plain_exit else status)

        result = self.result
        if result.outside.troubled and result.ending not in CAUSED_BY_THE_SWEEP:
            result.ending = Ending.BROKEN
        result.occurrences = without_consequences(self._session, was_killed=self.stopped)
        result.used_cuda = Notice.NO_CUDA not in self._session.notices
        result.hit_hazard_cap = Notice.HAZARD_CAP in self._session.notices
        return result

    def _exited_to_skip(self, status: int) -> bool:
        """Tell whether the status is CTest's SKIP_RETURN_CODE, and a test has skipped.

        That code ends the running test as skipped.
        """
        skip_code = self._batch.program.expectation.skip_code
        if status != skip_code or fatal_signal(self._session, status) is not None:
            return False
        if running := self.parser.place:
            reason = f"exited with its SKIP_RETURN_CODE {status}"
            self._end_test(running, Ended(None, Outcome.SKIPPED, reason))
        return any(each.outcome is Outcome.SKIPPED for each in self.result.tests.values())

    def _judge_exit(self, status: int) -> None:
        if self._exited_to_skip(status):
            status = 0
        running = self.parser.place
        if not self._checks.is_sanitized:
            self._session.notices.add(Notice.SUMMARY)  # No last line is to be expected.
        killed_by = fatal_signal(self._session, status)
        # The kernel's answer to a host out of memory is SIGKILL.
        killed_for_memory = killed_by == signal.SIGKILL and self.result.crowded
        lacked_memory = killed_for_memory or self._spoke_of_memory
        ended_early = killed_by is not None or running or not self.result.tests
        if lacked_memory and ended_early and self._interrupt_for_memory(running):
            return
        last_output = self.secrets.mask(" | ".join(self._last_lines))[-_QUOTED_CHARS:]
        failure = judge_exit(self._session, status, in_test=bool(running), last_output=last_output)
        if failure:
            self.abort(*failure)

    def _judge_kill(self) -> None:
        competed_for_memory = self._spoke_of_memory and self.result.crowded
        if competed_for_memory or self.result.ending is Ending.WRONG_CONDITIONS:
            return  # Any crash may be the sweep's own doing.
        running = self.parser.place
        crash = crash_before_kill(self._session, self.result.ending, running)
        if crash:
            observed = self._follower.observation_at(running)
            observed.outcome = Outcome.CRASHED
            observed.reason = crash
