"""The rules for how a process ends: what the sweep itself caused, and what an exit means."""

import re
import signal
from dataclasses import dataclass

from cudasan_batch.workers.frameworks.base import Ended
from cudasan_batch.workers.model.attempt import Condition
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.sanitizer.checks import Checks
from cudasan_batch.workers.sanitizer.notices import Notice

from .batch import Ending
from .follower import Session

OUT_OF_MEMORY_WORDS = re.compile(
    r"out.?of.?memory|bad_alloc|ErrorMemoryAllocation|ALLOC_FAILED", re.I
)
_TOO_LITTLE_MEMORY = re.compile(
    r"out.?of.?memory|\bOOM\b|(?:not enough|insufficient) (?:(?!shared)\w+ ){0,2}memory", re.I
)
#: What a shell prints when a signal has killed one of its commands.
_SHELL_WORDS = {
    "Segmentation fault": "SIGSEGV",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Aborted": "SIGABRT",
    "Killed": "SIGKILL",
}
_SHELL_REPORT = re.compile(
    rf"(?:[^:]*: line \d+: +\d+ )?({'|'.join(_SHELL_WORDS)})(?: +\(core dumped\).*|  .*)?"
)
_DIED_OF_A_SIGNAL = "the process died of a signal"


@dataclass(frozen=True)
class Interruption:
    """A cause for ending a process that lies with the sweep, and says nothing about its tests."""

    ending: Ending
    #: The condition under which the running test is to be tried again.
    needs: Condition | None = None


def may_have_lacked_memory(ended: Ended, *, spoke_of_memory: bool) -> bool:
    """Tell whether a test failed or skipped, and its output or its reason blames memory."""
    if ended.outcome is Outcome.SKIPPED:
        says_so = spoke_of_memory or _TOO_LITTLE_MEMORY.search(ended.reason or "")
        return bool(says_so) and not ended.skipped_by_mark
    failed = ended.outcome in (Outcome.FAILED, Outcome.CRASHED) or ended.failed_at_first
    return failed and spoke_of_memory


def interruption_for_memory(
    checks: Checks, *, crowded: bool, in_sanitizer: bool
) -> Interruption | None:
    """Return how the sweep may have caused a lack of memory, or None if it cannot have."""
    if crowded:
        return Interruption(Ending.OUT_OF_MEMORY)
    if checks.has_large_padding:
        return Interruption(Ending.WRONG_CONDITIONS, Condition.SMALL_PADDING)
    if in_sanitizer and Condition.SYNCHRONIZED not in checks.conditions:
        return Interruption(Ending.WRONG_CONDITIONS, Condition.SYNCHRONIZED)
    return None


def signal_reported_in(line: str) -> str | None:
    """Return the name of the signal that killed a command, if this line is a shell's word of it."""
    report = _SHELL_REPORT.fullmatch(line)
    return _SHELL_WORDS[report[1]] if report else None


def fatal_signal(session: Session, status: int) -> int | None:
    """Return the number of the signal that killed the program or the sanitizer, if one did."""
    if status < 0 or Notice.DIED in session.notices:
        return abs(status)  # The sanitizer exits with the number of its program's signal.
    return None


def judge_exit(
    session: Session, status: int, *, in_test: bool, last_output: str
) -> tuple[Outcome, str] | None:
    """Return the outcome and the reason for a process that exited badly, or None if it did not."""
    number = fatal_signal(session, status)
    if number is not None:
        cause = signal.strsignal(number) if 0 < number < signal.SIGRTMIN else None
        return Outcome.CRASHED, f"the process died: {cause}" if cause else _DIED_OF_A_SIGNAL
    if in_test:
        return Outcome.CRASHED, f"the process exited with status {status} in mid-test"
    if not session.tests:
        reason = f"no test started (exit status {status})"
        return Outcome.NOT_RUN, f"{reason}: {last_output}" if last_output else reason
    if not session.whole:
        return Outcome.CRASHED, "the sanitizer printed no summary"
    if status and not any(each.outcome is Outcome.FAILED for each in session.tests.values()):
        return Outcome.FAILED, session.outside.reason or f"exit status {status} after its tests"
    return None


def crash_before_kill(session: Session, ending: Ending, test: str | None) -> str | None:
    """Say how the program crashed just before we killed it, if it did. `test` was running."""
    died = Notice.DIED in session.notices
    if test:
        has_outcome = session.tests[test].outcome is not Outcome.NOT_RUN
        crashed = (died or session.whole) and not has_outcome
    else:
        crashed = died and ending is Ending.PREEMPTED
    if not crashed:
        return None
    return _DIED_OF_A_SIGNAL if died else "the process exited in mid-test"
