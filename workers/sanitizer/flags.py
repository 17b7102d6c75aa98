"""Finds compute-sanitizer, and words its flags as that release takes them."""

import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches

from cudasan_batch.workers.model.errors import OptionError, SanitizerError

from .checks import DUMPS_LAUNCHES, LAUNCH_FILTERS, Checks, Option
from .releases import leaks_stream_ordered_memory

#: With these changed, the stream could not be read or a defect could pass unseen.
_RESERVED = frozenset(
    [
        "tool",
        "prefix",
        "print-limit",
        "print-level",
        "log-file",
        "quiet",
        "error-exitcode",
        "check-exit-code",
        "require-cuda-init",
        "target-processes",
        "demangle",
        "strip-paths",
        "mode",
        "read",
        "help",
        "version",
    ]
)

_SHORT = {"c": "launch-count", "s": "launch-skip", "q": "quiet", "h": "help", "v": "version"}

_REPEATABLE = ("kernel-name", "kernel-regex", "nvtx-")

#: The names that these options had before 2023.3.
_FORMERLY = {"kernel-name": "kernel-regex", "kernel-name-exclude": "kernel-regex-exclude"}


#: It came in 2026.4, with initcheck's tracking of what filtered kernels write.
_TRACKS_FILTERED = "initcheck-track-filtered-global-memory"


_HELP_OPTION = re.compile(r"^  (?:-\w \[ )?--([\w-]+)(?: \])?( arg)?", re.MULTILINE)


def _words_of(argument: str) -> list[str]:
    """Split an argument that holds both an option and its value, and keep any other whole."""
    if not re.match(r"-[\w-]+ ", argument):
        return [argument]
    try:
        return shlex.split(argument)
    except ValueError as error:
        raise OptionError(f"sanitizer argument {argument!r}: {error}") from None


def parse_options(arguments: Iterable[str]) -> tuple[Option, ...]:
    """Read `--name=value`, `--name value` in one argument or two, and `--switch`."""
    options: list[Option] = []
    words = (word for argument in arguments for word in _words_of(argument))
    for word in words:
        if word.startswith("-"):
            name, joined, value = word.lstrip("-").partition("=")
            options.append((_SHORT.get(name, name), value if joined else None))
        elif options and options[-1][1] is None:
            name, _ = options.pop()
            options.append((name, word))
        else:
            raise OptionError(f"sanitizer argument {word!r} is neither an option nor a value")
    for name, _ in options:
        if name in _RESERVED:
            raise OptionError(
                f"the sanitizer's --{name} is set by cudasan-batch and cannot be changed"
            )
    return tuple(options)


def filters_dropped(checks: Checks, flags: Sequence[str]) -> bool:
    """Tell whether these flags, made from `checks`, lack the filters that it asks for."""
    wanted = any(name.startswith(LAUNCH_FILTERS) for name, _ in checks.options)
    return wanted and not any(flag.lstrip("-").startswith(LAUNCH_FILTERS) for flag in flags)


@dataclass(frozen=True)
class Sanitizer:
    command: tuple[str, ...]
    version: str
    #: Each option that `--help` lists, and whether it takes a value.
    options: Mapping[str, bool]

    def _as_flags(self, options: Iterable[Option]) -> list[str]:
        flags = []
        for name, value in options:
            if self.options[name]:
                flags.append(f"--{name}={value or 'yes'}")
            elif value != "no":
                flags.append(f"--{name}")
        return flags

    def _known(self, name: str) -> str:
        """Return this release's name for an option. Raises OptionError if it has none."""
        if name in self.options:
            return name
        if _FORMERLY.get(name) in self.options:
            return _FORMERLY[name]
        problem = f"compute-sanitizer {self.version} has no option --{name}"
        nearest = get_close_matches(name, self.options, n=1)
        raise OptionError(f"{problem}; did you mean --{nearest[0]}?" if nearest else problem)

    @property
    def excludes_by_regex(self) -> bool:
        return "kernel-name-exclude" in self.options

    @property
    def dumps_launches(self) -> bool:
        return DUMPS_LAUNCHES in self.options

    def leaks_stream_ordered_memory(self, checks: Checks) -> bool:
        """Tell whether this release never frees its own share of a stream-ordered buffer."""
        return checks.tracks_writes and leaks_stream_ordered_memory(self.version)

    def require_support(self, checks: Checks) -> None:
        """Raise OptionError if this release lacks something that the user has asked for."""
        if (checks.coverage or checks.varies_streams) and not self.dumps_launches:
            asked = "coverage" if checks.coverage else "--vary streams"
            raise OptionError(
                f"{asked} needs compute-sanitizer 2026.3 or later, and {self.command[-1]} is"
                f" {self.version}: install 'nvidia-cuda-sanitizer-api>=13.4.92' with pip, and"
                " name its compute-sanitizer with --sanitizer if another comes first"
            )
        for name, _ in checks.options:
            self._known(name)

    def flags(self, checks: Checks, kernel_exclusions: Sequence[str] = ()) -> list[str]:
        """Return the flags that say what is checked. Raises OptionError for a bad option."""
        defaults = [
            (name, value) for name, value in checks.default_options.items() if name in self.options
        ]
        stated = [(self._known(name), value) for name, value in checks.options]
        if checks.tracks_writes and _TRACKS_FILTERED not in self.options:
            # Memory that a filtered kernel has written would be reported as uninitialized.
            stated = [
                (name, value) for name, value in stated if not name.startswith(LAUNCH_FILTERS)
            ]
        exclusions = [("kernel-name-exclude", each) for each in kernel_exclusions]
        # The sanitizer refuses most options twice, so the last value of each wins.
        unique: dict[Option, Option] = {}
        for name, value in [("tool", checks.tool), *defaults, *stated, *exclusions]:
            key = (name, value if name.startswith(_REPEATABLE) else None)
            unique[key] = (name, value)
        return self._as_flags(unique.values())

    def stream_flags(self, checks: Checks, prefix: str) -> list[str]:
        """Return the flags that say how it is reported."""
        wanted = [
            ("prefix", prefix),
            ("print-limit", "0"),
            ("strip-paths", "no"),
            ("target-processes", "all"),
            ("require-cuda-init", "no"),
            # Otherwise it gives up on a program that makes no CUDA call in its first minute.
            ("launch-timeout", "0"),
        ]
        if checks.records_launches:
            wanted.append((DUMPS_LAUNCHES, "yes"))
        if checks.defers_host_stacks:
            wanted.append(("show-backtrace", "device"))
        usable = self.options.keys() - dict(checks.options) - checks.default_options.keys()
        return self._as_flags((name, value) for name, value in wanted if name in usable)


def find_cuda_program(name: str, environment: Mapping[str, str]) -> str | None:
    """Look for a program on PATH, then in a CUDA toolkit, then in NVIDIA's wheel."""
    homes = [environment.get("CUDA_HOME"), environment.get("CUDA_PATH"), "/usr/local/cuda"]
    for directory in [environment.get("PATH"), *(f"{home}/bin" for home in homes if home)]:
        if found := shutil.which(name, path=directory):
            return os.path.abspath(found)
    from cuda.pathfinder import find_nvidia_binary_utility

    found = find_nvidia_binary_utility(name)
    return str(found) if found else None


def locate(stated: str | None, environment: Mapping[str, str]) -> str:
    if stated:
        if found := shutil.which(stated, path=environment.get("PATH")):
            return os.path.abspath(found)
        raise SanitizerError(f"the sanitizer {stated} does not exist or is not executable")
    if found := find_cuda_program("compute-sanitizer", environment):
        return found
    raise SanitizerError(
        "compute-sanitizer was not found on PATH, in a CUDA toolkit or in NVIDIA's wheel:"
        " name it with --sanitizer, or install this product's [sanitizer] extra"
    )


def describe(command: Sequence[str], environment: Mapping[str, str]) -> Sanitizer:
    """Learn a sanitizer's version and options from its `--help`. Raises SanitizerError."""
    try:
        answer = subprocess.run(
            [*command, "--help"],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=60,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SanitizerError(f"the sanitizer {command[-1]} cannot be run: {error}") from None
    text = (answer.stdout + answer.stderr).decode(errors="replace")
    options = {name: bool(value) for name, value in _HELP_OPTION.findall(text)}
    if not {"tool", "prefix"} <= options.keys():
        raise SanitizerError(
            f"{command[-1]} is not a working compute-sanitizer: its --help lists no --tool"
        )
    version = re.search(r"Version (\d+\.\d+(?:\.\d+)?)", text)
    return Sanitizer(tuple(command), version[1] if version else "unknown", options)
