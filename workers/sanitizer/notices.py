"""What the sanitizer says about its own run, as opposed to the program's defects.

A message that is not in this table is a finding.
"""

import re
from dataclasses import dataclass
from enum import Enum, auto

from cudasan_batch.workers.model.wording import count


class Notice(Enum):
    BANNER = auto()
    SUMMARY = auto()
    NO_CUDA = auto()
    #: The program died of a signal.
    DIED = auto()
    #: The program's exit code was not 0.
    RETURNED_ERROR = auto()
    #: The CUDA context is dead, so nothing later in the process is checked.
    FAULT = auto()
    #: A launch or some records of the running test went unchecked or unprinted.
    TEST_UNCHECKED = auto()
    #: A launch went unchecked, because the sanitizer itself was short of GPU memory.
    OUT_OF_MEMORY = auto()
    #: Races went unprinted, because racecheck reached its cap on hazards.
    HAZARD_CAP = auto()
    #: No test of this process can be taken as checked.
    PROCESS_UNCHECKED = auto()
    #: Advice or information, with no bearing on what was checked.
    REMARK = auto()

    @property
    def is_loss(self) -> bool:
        """Tell whether a defect may have gone unseen, although the program ran on."""
        return self in (
            Notice.TEST_UNCHECKED,
            Notice.OUT_OF_MEMORY,
            Notice.HAZARD_CAP,
            Notice.PROCESS_UNCHECKED,
        )


_TOTAL = re.compile(r"(\d[\d,]{0,20}) (?:error|warning)")


class Counted(Enum):
    """How a message shows in the summary."""

    NO = auto()
    #: Among its errors or its warnings.
    AS_ERROR = auto()
    #: Among the errors of ERROR SUMMARY, but only among the hazards of RACECHECK SUMMARY.
    AS_INFORMATION = auto()


class RecordCount:
    """Counts the records that were printed, to compare them with the summary's total."""

    def __init__(self) -> None:
        self._errors = 0
        self._information = 0

    def add(self, counted: Counted) -> None:
        if counted is Counted.AS_ERROR:
            self._errors += 1
        elif counted is Counted.AS_INFORMATION:
            self._information += 1

    def include(self, other: "RecordCount") -> None:
        self._errors += other._errors
        self._information += other._information

    def settle(self, summary: str) -> str | None:
        """Say what is missing, if anything. Any surplus is left for another process's summary."""
        total = sum(int(number.replace(",", "")) for number in _TOTAL.findall(summary))
        printed = self._errors
        if not summary.startswith("RACECHECK"):
            printed += self._information
        self._errors = max(printed - total, 0)
        self._information = 0
        if total > printed:
            return f"the sanitizer counted {count(total, 'record')} and printed {printed}"
        return None


#: racecheck reports no further race once a process has had this many hazards.
DEFAULT_CAP = 10_000_000
CAP_VARIABLE = "NV_COMPUTE_SANITIZER_MAX_RACECHECK_HAZARDS"

_HAZARD_COUNT = re.compile(r" \[(\d[\d,]{0,20}) hazards?\]$")


def capped(total: int, cap: int | None) -> str | None:
    """Say that racecheck has reached its cap, if this total of hazards does.

    Releases 2025.3.1 and 2026.4 reached caps of 1 to 1,000 without saying so themselves.
    """
    # Where the cap is unknown, a total beyond the default shows that it was raised.
    reached = total == DEFAULT_CAP if cap is None else total >= cap
    return f"racecheck reached its cap of {cap or total:,} hazards" if reached else None


def hazards_in(line: str) -> int:
    found = _HAZARD_COUNT.search(line)
    return int(found[1].replace(",", "")) if found else 0


@dataclass(frozen=True)
class NoticeRule:
    notice: Notice
    counted: Counted
    pattern: re.Pattern[str]


def _rule(notice: Notice, counted: Counted, *starts: str) -> NoticeRule:
    return NoticeRule(notice, counted, re.compile("|".join(starts)))


_UNTRACKED_LAUNCH = r"(?>Internal Sanitizer Error: .*?launch|The Sanitizer encountered an error)"

# Matched against the start of a header, after its level. The first rule that matches wins.
_RULES = [
    _rule(Notice.BANNER, Counted.NO, "COMPUTE-SANITIZER$", "CUDA-MEMCHECK$"),
    _rule(
        Notice.TEST_UNCHECKED,
        Counted.NO,
        r"(?:\w+ SUMMARY: )?[\d,]+ \w+ (?:were|was) (?:not printed|skipped)",
    ),
    _rule(Notice.SUMMARY, Counted.NO, "(?:ERROR|RACECHECK) SUMMARY"),
    _rule(Notice.NO_CUDA, Counted.NO, "Target application terminated before first instrumented"),
    _rule(Notice.DIED, Counted.NO, "[Pp]rocess didn't terminate successfully"),
    _rule(Notice.RETURNED_ERROR, Counted.NO, "Target application returned an error"),
    _rule(Notice.HAZARD_CAP, Counted.AS_ERROR, "Maximum number of hazards reached"),
    _rule(
        Notice.OUT_OF_MEMORY,
        Counted.AS_ERROR,
        rf"{_UNTRACKED_LAUNCH}.*\(Unable to allocate enough memory",
    ),
    _rule(
        Notice.TEST_UNCHECKED,
        Counted.AS_ERROR,
        _UNTRACKED_LAUNCH,
        "Error buffer overflow",
        "Detected overflow of tracked",
        "Detected possible deadlock",  # The deadlock has a record of its own.
        "Not all records were printed",
        "Error in printing record",
        "Unknown record type",
        "Inconsistent record",
        "Failed to check if record should be suppressed",
    ),
    _rule(
        Notice.REMARK,
        Counted.AS_ERROR,
        "Failed to generate coredump",
        # memcheck passes on the driver's log. A call that fails has a record of its own.
        "CUDA API (?:Warning|Error): Selective device code recompilation in progress",
        "CUDA API (?:Warning|Error): Fabric handle support is dependent on IMEX channels",
    ),
    _rule(
        Notice.REMARK,
        Counted.AS_INFORMATION,
        r"Launch #\d",
        # --racecheck-trace-sync
        r"(?:Barrier|Syncwarp|Cuda::barrier|Cluster barrier|Tensor core barr|Bulk copy)"
        r"[\w -]{0,40} called by ",
    ),
    _rule(
        Notice.REMARK,
        Counted.NO,
        "LEAK SUMMARY",
        "No CUDA-MEMCHECK results",
        "Sync mask of thread",
        # Advice, which follows the message that it is about.
        "Tracking kernels launched",
        "Default timeout can be adjusted",
        "Try using --",
        "Ensure that /tmp is writable",
        "This tool is deprecated",
        "Please use the compute-sanitizer",
        # Coredumps, report files and the locale.
        r"Variable environment \w+ is not supported",
        "A coredump name was provided",
        "Generating coredump",
        "The coredump is saved",
        "It can be loaded in the debugger",
        "cuda-gdb -ex",
        "Failed to (?:create|write) (?:XML )?report file",
        "Failed to initialize (?:default )?locale",
        # --print-session-details
        "(?:Process ID|Created|System OS|OS build|System CPU|CPU architecture|Computer Name"
        "|Target application|CUDA version|Display Driver version):",
        # Where a person cut a log short.
        r"\.\.\.",
        "<snip>",
    ),
    _rule(
        Notice.PROCESS_UNCHECKED,
        Counted.AS_ERROR,
        # The sanitizer is off.
        "CUDA initialized before the Sanitizer",
        "Device not supported",
        "GPU debugging features are disabled",
        "(?:Confidential compute|Protected memory) mode detected",
        "Detected an unsupported driver",
        "Failed to initialize",
        "Sanitizer injection library failed",
        # One of its checks is off, and nothing says that each later test is told so again.
        "CUDA Dynamic Parallelism is not supported",
        "Confidential compute developer mode detected",
        "Stream-ordered allocations race detection is not supported",
        "Detected an OptiX workload",
        "Detected a failure to track a kernel launch",
        "The Sanitizer failed to handle",
        r"Internal (?:[A-Z]\w+ )?[Ee]rror",
    ),
    _rule(
        Notice.PROCESS_UNCHECKED,
        Counted.NO,
        # The program was not started, or runs without the sanitizer.
        "Target application doesn't exist",
        "Error launching target app",
        "Unable to find (?:32bit )?injection",
        "Failed to setup the support for 32bit",
        "Failed to access the temporary directory",
        "Failed to read suppression file",
        "Unable to create log-file",
        "No attachable process",
        "Could not connect to target",
        "Could not load report file",
        "(?:Options|Some options are) not supported by",
    ),
]

# Nearly every header is a finding's, and one match tells so sooner than one for each rule.
_ANY_RULE = re.compile("|".join(rule.pattern.pattern for rule in _RULES))


def notice_rule(header: str) -> NoticeRule | None:
    """Return the rule for a message about the sanitizer, or None for a finding's header."""
    if not _ANY_RULE.match(header):
        return None
    return next(rule for rule in _RULES if rule.pattern.match(header))
