"""The ways in which one list of the sanitizer's flags checks less than another."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import StrEnum

from cudasan_batch.workers.model.finding import Kind
from cudasan_batch.workers.model.library_filters import EXCLUSIONS


class Narrowing(StrEnum):
    """A way of checking less. Each value fits into a sentence after the word "with"."""

    LEAKS = "no leak checks"
    PADDING = "less padding"
    STREAM_ORDER = "less tracking of stream order"
    ALLOCATION_ORDER = "no checks for use before allocation"
    KERNELS = "a kernel filter"
    LAUNCHES = "a limit on launches"
    LIBRARY_KERNELS = "libraries' kernels left out"
    SUPPRESSIONS = "other NVIDIA suppressions"
    API_ERRORS = "fewer API errors reported"
    RACES = "fewer races reported"
    UNUSED_MEMORY = "less tracking of unused memory"
    ADDRESS_SPACES = "fewer address spaces checked"
    OTHER_CHECKS = "a check turned off"


_BAD_ACCESSES = (Kind.INVALID_ACCESS, Kind.MISALIGNED_ACCESS)

#: The options that turn a check on or off, each with the kinds of defect that it may find.
_SWITCHES: dict[str, tuple[Kind, ...]] = {
    "check-api-memory-access": (Kind.UNINITIALIZED_READ,),
    "check-bulk-copy": (*_BAD_ACCESSES, Kind.OTHER),
    "check-cache-control": _BAD_ACCESSES,
    "check-device-heap": (*_BAD_ACCESSES, Kind.MALLOC_FREE, Kind.LEAK),
    "check-optix": (Kind.UNINITIALIZED_READ,),
    "check-optix-leaks": (Kind.LEAK, Kind.OTHER),
    "check-tensor-ops": (*_BAD_ACCESSES, Kind.OTHER),
    "check-warpgroup-mma": (*_BAD_ACCESSES, Kind.BARRIER, Kind.OTHER),
    "detect-missing-module-unload": (Kind.LEAK, Kind.OTHER),
    "racecheck-memcpy-async": (Kind.RACE,),
}
_ON_BY_DEFAULT = frozenset(
    {
        "check-api-memory-access",
        "check-bulk-copy",
        "check-device-heap",
        "check-warpgroup-mma",
        "racecheck-memcpy-async",
    }
)

#: These choose among launches by where they happen, and not by their kernels' names.
_PLACE_FILTERS = ("nvtx-include", "nvtx-exclude", "racecheck-filter-cluster-id")

#: What each value of an option checks. The first is the sanitizer's own default.
_LEVELS: dict[str, dict[str, set[str]]] = {
    "leak-check": {"no": set(), "full": {"leaks"}},
    "track-stream-ordered-races": {
        "no": set(),
        "use-before-alloc": {"before"},
        "use-after-free": {"after"},
        "all": {"before", "after"},
    },
    "report-api-errors": {"explicit": {"explicit"}, "no": set(), "all": {"explicit", "implicit"}},
    "racecheck-detect-level": {
        "warn": {"error", "warn"},
        "error": {"error"},
        "info": {"error", "warn", "info"},
    },
    "initcheck-address-space": {
        "global": {"global"},
        "shared": {"shared"},
        "all": {"global", "shared"},
    },
}


class Flags:
    """Flags as the product words them: `--name=value` or `--name`."""

    def __init__(self, flags: Sequence[str]) -> None:
        self._values: dict[str, list[str]] = defaultdict(list)
        name = ""
        for flag in flags:
            if flag.startswith("--"):
                name, joined, value = flag.removeprefix("--").partition("=")
                name = name.replace("kernel-regex", "kernel-name")  # Its name before 2023.3.
                self._values[name].append(value if joined else "yes")
            elif name:  # A value that holds a space was split there.
                self._values[name][-1] += f" {flag}"

    def every(self, name: str) -> set[str]:
        return set(self._values.get(name, ()))

    def last(self, name: str, default: str) -> str:
        return self._values.get(name, [default])[-1]

    def number(self, name: str) -> int:
        value = self.last(name, "0")
        return int(value) if value.isdecimal() else 0

    def is_on(self, name: str) -> bool:
        return self.last(name, "yes" if name in _ON_BY_DEFAULT else "no") != "no"

    def checked_by(self, name: str) -> set[str]:
        levels = _LEVELS[name]
        return levels.get(self.last(name, next(iter(levels))), set())

    @property
    def exclusions(self) -> set[str]:
        """The kernels that the user excludes."""
        return self.every("kernel-name-exclude").difference(EXCLUSIONS)

    @property
    def filters_by_place(self) -> set[tuple[str, str]]:
        return {(name, value) for name in _PLACE_FILTERS for value in self.every(name)}

    @property
    def skips_library_kernels(self) -> bool:
        return not self.every("kernel-name-exclude").isdisjoint(EXCLUSIONS)


def _lost(name: str, now: Flags, then: Flags) -> set[str]:
    return then.checked_by(name) - now.checked_by(name)


def _chooses_fewer(name: str, now: Flags, then: Flags) -> bool:
    """Tell whether an option now leaves out something that it used to choose.

    Each of its values chooses a part, and without the option everything is chosen.
    """
    chosen_then = then.every(name)
    return bool(now.every(name)) and not (chosen_then and chosen_then <= now.every(name))


def _filters_kernels(now: Flags, then: Flags) -> bool:
    return (
        _chooses_fewer("kernel-name", now, then)
        or not now.exclusions <= then.exclusions
        or not now.filters_by_place <= then.filters_by_place
    )


def _limits_launches(now: Flags, then: Flags) -> bool:
    skipped = now.number("launch-skip")
    if skipped > then.number("launch-skip"):
        return True
    if not now.number("launch-count"):
        return False
    last_then = then.number("launch-skip") + then.number("launch-count")
    return not then.number("launch-count") or skipped + now.number("launch-count") < last_then


def _suppresses_more(now: Flags, then: Flags) -> bool:
    """Tell whether a suppressions file was added, by name alone, since checkouts move."""

    def names(flags: Flags) -> set[str]:
        return {path.rpartition("/")[2] for path in flags.every("suppressions")}

    return not names(now) <= names(then)


def _tracks_less_unused_memory(now: Flags, then: Flags) -> bool:
    threshold = "unused-memory-threshold"
    is_laxer = not now.is_on("track-unused-memory") or now.number(threshold) > then.number(
        threshold
    )
    return then.is_on("track-unused-memory") and is_laxer


def kinds_turned_off(now: Flags, then: Flags) -> set[Kind]:
    """Return the kinds of defect that a check which is no longer on may find."""
    turned_off = (name for name in _SWITCHES if then.is_on(name) and not now.is_on(name))
    return {kind for name in turned_off for kind in _SWITCHES[name]}


_STREAM_ORDER = "track-stream-ordered-races"

_TESTS: dict[Narrowing, Callable[[Flags, Flags], object]] = {
    Narrowing.LEAKS: lambda now, then: _lost("leak-check", now, then),
    Narrowing.PADDING: lambda now, then: now.number("padding") < then.number("padding"),
    Narrowing.STREAM_ORDER: lambda now, then: "after" in _lost(_STREAM_ORDER, now, then),
    Narrowing.ALLOCATION_ORDER: lambda now, then: "before" in _lost(_STREAM_ORDER, now, then),
    Narrowing.KERNELS: _filters_kernels,
    Narrowing.LAUNCHES: _limits_launches,
    Narrowing.LIBRARY_KERNELS: lambda now, then: (
        now.skips_library_kernels and not then.skips_library_kernels
    ),
    Narrowing.SUPPRESSIONS: _suppresses_more,
    Narrowing.API_ERRORS: lambda now, then: _lost("report-api-errors", now, then),
    Narrowing.RACES: lambda now, then: _lost("racecheck-detect-level", now, then),
    Narrowing.UNUSED_MEMORY: _tracks_less_unused_memory,
    Narrowing.ADDRESS_SPACES: lambda now, then: _lost("initcheck-address-space", now, then),
    Narrowing.OTHER_CHECKS: kinds_turned_off,
}


def narrowings(now: Flags, then: Flags) -> list[Narrowing]:
    return [way for way, applies in _TESTS.items() if applies(now, then)]


def narrower(flags: Sequence[str], than: Sequence[str]) -> list[str]:
    """Return a short name for each way in which the first flags check less than the second."""
    return [way.value for way in narrowings(Flags(flags), Flags(than))]
