"""What one tool is asked to check in one suite."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

from cudasan_batch.workers.model.attempt import USUAL, Condition, Conditions
from cudasan_batch.workers.model.finding import Finding, Kind
from cudasan_batch.workers.model.variation import Mode, Vary

from .ownership import is_in_library_kernel
from .rules import ExpectedError, Pattern

#: A sanitizer option's name without its dashes, and its value.
Option = tuple[str, str | None]

#: The options that choose among kernels or launches start with one of these.
LAUNCH_FILTERS = ("kernel-name", "kernel-regex", "launch-count", "launch-skip")

#: The bytes of padding after each buffer. A Triton kernel tends to overrun by a whole row.
SMALL_PADDING = 512
LARGE_PADDING = 2**20

#: A limit that a suite chose for native speed is multiplied by this. Contention alone has slowed
#: tests 25 times.
NATIVE_LIMIT_FACTOR = 25

DUMPS_LAUNCHES = "dump-kernel-launches"
_STREAM_ORDER = "track-stream-ordered-races"
_ON_FAULT = "destroy-on-device-error"
_BLOCKING = "force-blocking-launches"


@dataclass(frozen=True)
class _Abilities:
    """What one of the sanitizer's tools can do."""

    #: Whether it tracks buffers. If so, a pool hides defects from it, and it needs to see every
    #: kernel, since a library's kernel may misuse the project's buffer.
    tracks_buffers: bool
    #: Whether it reports every device fault. Otherwise only the driver's log tells of one.
    reports_faults: bool = False
    #: Whether it remembers which bytes of each buffer have been written.
    tracks_writes: bool = False


_ABILITIES = {
    "memcheck": _Abilities(tracks_buffers=True, reports_faults=True),
    "racecheck": _Abilities(tracks_buffers=False),
    "initcheck": _Abilities(tracks_buffers=True, tracks_writes=True),
    "synccheck": _Abilities(tracks_buffers=False),
}
TOOLS = tuple(_ABILITIES)


@dataclass(frozen=True)
class Checks:
    """How one suite is run under one tool."""

    tool: str
    timeout: float = 900
    #: Starting up and exiting are not held to a time-out shorter than this.
    min_timeout_outside_tests: float = 60
    #: The options that the user states. Each wins over our default for it.
    options: tuple[Option, ...] = ()
    silenced: tuple[Pattern, ...] = ()
    #: Device records that one test may print before it is stopped.
    max_records: int = 2_000
    #: Records that do not count towards that.
    suppressed: tuple[Pattern, ...] = ()
    expected: tuple[ExpectedError, ...] = ()
    #: Whether all launches are recorded, if the sanitizer can do that.
    coverage: bool = False
    #: Whether the suite's tests run in Python.
    python: bool = False
    #: These three hold the settings of the same names. None leaves `leak_check` to the suite's
    #: language: an interpreter frees next to nothing when it exits.
    leak_check: bool | None = None
    keep_pools: bool = False
    library_kernels: bool = False
    #: Which configurations an autotuner launches, as the value of CUDASAN_AUTOTUNE.
    autotune: str = "all"
    conditions: Conditions = USUAL
    #: Whether `timeout` holds even for a test whose own limit, once scaled, is longer.
    timeout_is_firm: bool = False
    vary: Vary | None = None

    def under(self, conditions: Conditions) -> Self:
        return replace(self, conditions=conditions) if conditions != self.conditions else self

    @cached_property
    def default_options(self) -> dict[str, str]:
        """The options that we choose. A release that lacks one runs without it."""
        defaults: dict[str, str] = {}
        if self.tool == "memcheck":
            defaults |= self._memcheck_defaults()
        if self.tool == "racecheck":
            # racecheck never reports a kernel that the program does not wait for.
            if Condition.CONCURRENT_LAUNCHES not in self.conditions:
                defaults[_BLOCKING] = "yes"
            # In milliseconds. The report must come before the test's own time-out.
            defaults["racecheck-deadlock-timeout"] = str(int(1000 * self.timeout / 2))
        if self.varies_streams:
            defaults |= self._streams_defaults()
        if Condition.SYNCHRONIZED in self.conditions:
            defaults["force-synchronization-limit"] = "1"
        if Condition.NO_HOST_STACKS in self.conditions:
            defaults["show-backtrace"] = "device"
        return defaults

    @property
    def varies_streams(self) -> bool:
        return self.vary is not None and self.vary.mode is Mode.STREAMS

    def _streams_defaults(self) -> dict[str, str]:
        defaults = {DUMPS_LAUNCHES: "yes"}
        # A kernel on the wrong stream then races with nothing, and its test ends as it always does.
        if Condition.CONCURRENT_LAUNCHES not in self.conditions:
            defaults[_BLOCKING] = "yes"
        if self.tool == "memcheck":  # Buffers from before the test are used on another stream.
            defaults[_STREAM_ORDER] = "no"
        return defaults

    def _memcheck_defaults(self) -> dict[str, str]:
        large = self.python and Condition.SMALL_PADDING not in self.conditions
        leaks = self.leak_check
        if leaks is None:
            leaks = not self.python
        # With its pools kept, a process allocates in stream order only by its own choice.
        any_order = Condition.NO_ALLOCATION_ORDER in self.conditions and self.turns_pools_off
        defaults = {
            "padding": str(LARGE_PADDING if large else SMALL_PADDING),
            "leak-check": "full" if leaks else "no",
            _STREAM_ORDER: "use-after-free" if any_order else "all",
            "check-tensor-ops": "yes",
        }
        # A Python process is slow to replace. But a test that expects an error may be waiting for
        # that of a fault, and a killed kernel may cause leaks in any later test.
        spares_process = self.python and not (leaks or self.expected or self._states("leak-check"))
        if spares_process or Condition.PAST_FAULTS in self.conditions:
            defaults[_ON_FAULT] = "kernel"
        return defaults

    @cached_property
    def _values(self) -> dict[str, str | None]:
        return {**self.default_options, **dict(self.options)}

    def _states(self, *names: str) -> bool:
        """Tell whether the user states an option whose name starts with one of these."""
        return any(name.startswith(names) for name, _ in self.options)

    @cached_property
    def _silenced_by_kind(self) -> dict[str, list[Pattern]]:
        """The rules that silence each kind of record. One without a kind is for API errors."""
        rules: dict[str, list[Pattern]] = {}
        for rule in self.silenced:
            if Condition.NO_HOST_STACKS in self.conditions and rule.call:
                rule = replace(rule, library=None)  # Only a host stack would name the library.
            rules.setdefault(rule.kind or Kind.API_ERROR, []).append(rule)
        return rules

    def silences(self, finding: Finding) -> bool:
        """Tell whether a record is no finding at all."""
        record = finding.record
        reads_shared_memory = record.kind is Kind.UNINITIALIZED_READ and record.subtype == "shared"
        if reads_shared_memory and is_in_library_kernel(record):
            return True  # Shared memory is a kernel's own, so its caller cannot be at fault.
        return any(rule.matches(finding) for rule in self._silenced_by_kind.get(record.kind, ()))

    def expects(self, test: str | None, evidence: Finding | int) -> bool:
        return any(rule.covers(test, evidence) for rule in self.expected)

    def accepts(self, test: str | None, finding: Finding) -> bool:
        """Tell whether a rule suppresses or expects a finding in this test."""
        suppressed = any(rule.matches(finding, test=test) for rule in self.suppressed)
        return suppressed or self.expects(test, finding)

    @property
    def reports_faults(self) -> bool:
        return _ABILITIES[self.tool].reports_faults

    @property
    def tracks_writes(self) -> bool:
        return _ABILITIES[self.tool].tracks_writes

    @property
    def is_sanitized(self) -> bool:
        return Condition.NO_SANITIZER not in self.conditions

    @property
    def turns_pools_off(self) -> bool:
        kept = self.keep_pools or self.varies_streams or Condition.POOLS_KEPT in self.conditions
        return _ABILITIES[self.tool].tracks_buffers and self.is_sanitized and not kept

    @property
    def padding(self) -> int:
        """The bytes that the sanitizer leaves free after each buffer."""
        stated = self._values.get("padding") or ""
        return int(stated) if stated.isdecimal() else 0

    @property
    def has_large_padding(self) -> bool:
        """Whether our own choice of padding may be why memory runs out."""
        chosen = self.default_options.get("padding")
        return chosen == str(LARGE_PADDING) and not self._states("padding")

    @property
    def can_ignore_allocation_order(self) -> bool:
        """Whether `Condition.NO_ALLOCATION_ORDER` would change what is checked."""
        return self.default_options.get(_STREAM_ORDER) == "all" and not self._states(_STREAM_ORDER)

    @property
    def skips_library_kernels(self) -> bool:
        wanted = self.library_kernels or Condition.LIBRARY_KERNELS in self.conditions
        # An exclusion would win over the kernels that the user names, and shift launch numbers.
        names = {name for name, _ in self.options}
        chosen = names.intersection(LAUNCH_FILTERS)
        return self.python and not (_ABILITIES[self.tool].tracks_buffers or wanted or chosen)

    @property
    def records_launches(self) -> bool:
        wanted = self.coverage or self.varies_streams or Condition.LAUNCHES in self.conditions
        return wanted and Condition.NO_LAUNCHES not in self.conditions

    @property
    def defers_host_stacks(self) -> bool:
        """Whether host stacks take a second process, because they make recording launches slow.

        NVIDIA's suppressions may need them in the first.
        """
        wanted = self.vary or Condition.HOST_STACKS in self.conditions
        return self.coverage and not (wanted or self._states("show-backtrace", "suppressions"))

    @property
    def can_drop_python_stacks(self) -> bool:
        """Whether `Condition.NO_HOST_STACKS` would keep the sanitizer from taking Python's lock."""
        is_chosen = self.defers_host_stacks or "show-backtrace" in self._values
        return self.python and self.is_sanitized and not is_chosen

    @property
    def checks_leaks(self) -> bool:
        return self.tool == "memcheck" and self._values["leak-check"] != "no"

    @property
    def omits_leaks(self) -> bool:
        """Whether its tool could check for leaks, and does not."""
        return self.tool == "memcheck" and not self.checks_leaks

    @property
    def reports_at_exit(self) -> bool:
        """Whether a process must end normally for its tests to be checked."""
        tracks_unused = self._values.get("track-unused-memory", "no") != "no"
        return self.checks_leaks or (self.tool == "initcheck" and tracks_unused)

    @property
    def can_share_a_sanitizer(self) -> bool:
        """Whether processes that follow one another under one sanitizer are checked alike."""
        spans_processes = self._states("launch-count", "launch-skip", "save", "target-processes")
        is_wanted = self.is_sanitized and Condition.NO_FORK not in self.conditions
        return is_wanted and not (spans_processes or self.reports_at_exit)

    @property
    def runs_past_faults(self) -> bool:
        """Whether a memory fault ends only its kernel, and leaves the context alive."""
        return self.tool == "memcheck" and self._values.get(_ON_FAULT) == "kernel"

    @property
    def we_chose_to_run_past_faults(self) -> bool:
        return _ON_FAULT in self.default_options and not self._states(_ON_FAULT)

    @property
    def blocks_launches(self) -> bool:
        """Whether every kernel is reported during the test that launched it."""
        return self._values.get(_BLOCKING, "no") != "no"

    @property
    def can_unblock_launches(self) -> bool:
        """Whether our own choice keeps kernels from running side by side."""
        return _BLOCKING in self.default_options and not self._states(_BLOCKING)
