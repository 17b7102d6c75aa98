"""The keys of cudasan.toml. Each class is a table, which `tables` reads by its fields' types.

A table that is wrong as a whole raises ValueError. The message continues a sentence that starts
with the table's place in the file, as in "suite[2] needs either path or command".
"""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from typing import Annotated, Any, Literal

from cudasan_batch.workers.frameworks.cases import CASES, PLACEHOLDER
from cudasan_batch.workers.model.finding import Kind
from cudasan_batch.workers.model.test import Runner
from cudasan_batch.workers.python.programs import inline_code
from cudasan_batch.workers.sanitizer.checks import TOOLS
from cudasan_batch.workers.sanitizer.rules import Pattern

from . import durations

Tool = Literal["memcheck", "racecheck", "initcheck", "synccheck"]
FailOn = Literal["any", "new", "never"]


@dataclass(frozen=True)
class Spelling:
    """How a value may be written, where its type alone does not tell."""

    description: str
    #: Turns what was written into a value of the type, or into None if it is wrong.
    plain: Callable[[Any], Any]


def _count(written: Any) -> int | None:
    return written if type(written) is int and written > 0 else None


def _amount(written: Any) -> float | None:
    number = float(written) if isinstance(written, Decimal) else written
    return number if type(number) in (int, float) and 0 < number < math.inf else None


def _seconds(written: Any) -> float | None:
    return durations.seconds_in(written) if isinstance(written, str) else _amount(written)


def _tools(written: Any) -> list[Any] | None:
    if not isinstance(written, list):
        return None
    return [tool for name in written for tool in (TOOLS if name == "all" else [name])]


Count = Annotated[int, Spelling("a whole number above 0", _count)]
Gigabytes = Annotated[float, Spelling("a number above 0", _amount)]
Seconds = Annotated[float, Spelling('a duration above 0, such as 90, "15m" or "6h"', _seconds)]
Tools = Annotated[tuple[Tool, ...], Spelling('a list, such as ["racecheck"] or ["all"]', _tools)]


def _stated_keys(table: object, *, ignoring: tuple[str, ...]) -> dict[str, Any]:
    return {
        key: value
        for key, value in vars(table).items()
        if value is not None and key not in ignoring
    }


def _refuse_choice_of_gpus(env: dict[str, str]) -> None:
    if "CUDA_VISIBLE_DEVICES" in env:
        raise ValueError(
            "has CUDA_VISIBLE_DEVICES under env, but the sweep sets that for each test: choose the"
            " sweep's GPUs by setting it for cudasan-batch itself, and a test's number with gpus"
        )


@dataclass(frozen=True, kw_only=True)
class Tunables:
    """The keys that can be set for everything, a tool, a suite, or a tool in a suite."""

    timeout: Seconds | None = None
    sanitizer_args: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    exclude_kernels: tuple[str, ...] = ()
    nvidia_suppressions: str | None = None
    leak_check: bool | None = None
    max_records: Count | None = None
    isolate: bool | None = None
    env: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        _refuse_choice_of_gpus(self.env)


@dataclass(frozen=True, kw_only=True)
class ToolTable(Tunables):
    args: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Scope(Tunables):
    """The keys that can be set for everything or for a suite."""

    memcheck: ToolTable = field(default_factory=ToolTable)
    racecheck: ToolTable = field(default_factory=ToolTable)
    initcheck: ToolTable = field(default_factory=ToolTable)
    synccheck: ToolTable = field(default_factory=ToolTable)
    python: str | None = None
    libraries: tuple[str, ...] = ()
    keep_pools: bool | None = None
    library_kernels: bool | None = None
    autotune_configs: Count | Literal["all"] | None = None
    allow_unexercised: bool | None = None
    data: tuple[str, ...] = ()
    silence_presets: tuple[Literal["cuda-python", "nccl", "mpi", "jax"], ...] | None = None

    def for_tool(self, tool: str) -> ToolTable:
        table: ToolTable = getattr(self, tool)
        return table


@dataclass(frozen=True, kw_only=True)
class Suite(Scope):
    """A `[[suite]]` table says where some tests are, and how they run."""

    path: str | None = None
    command: tuple[str, ...] = ()
    name: str | None = None
    kind: str | None = None
    args: tuple[str, ...] = ()
    launcher: tuple[str, ...] = ()
    cwd: str | None = None
    labels: tuple[str, ...] = ()
    exclude_labels: tuple[str, ...] = ()
    tools: Tools | None = None
    gpus: Count | None = None
    list_command: tuple[str, ...] = ()
    list_pattern: str | None = None
    list_ignore: str | None = None
    ran_pattern: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.path) == bool(self.command):
            raise ValueError("needs either path or command")
        for key in ("list_pattern", "list_ignore", "ran_pattern"):
            self._check_pattern(key)
        if self.list_command:
            self._check_runner()
        elif self.kind == CASES:
            raise ValueError(f"needs list_command, since its kind is {CASES}")

    def _check_pattern(self, key: str) -> None:
        pattern = getattr(self, key)
        if pattern is None:
            return
        if not self.list_command:
            raise ValueError(f"needs list_command, since it has {key}")
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"has a {key} that is not a regular expression: {error}") from None

    def _check_runner(self) -> None:
        words = (*self.command, *self.args)
        if self.kind not in (None, CASES):
            raise ValueError(f"has list_command, so its kind cannot be {self.kind}")
        has_placeholder = any(PLACEHOLDER in argument for argument in words[1:])
        if not (self.command and has_placeholder):
            raise ValueError(f"has list_command, so it needs a command with {PLACEHOLDER} in it")
        if any(PLACEHOLDER in code for code in inline_code(words)):
            raise ValueError(
                f"would run a case's name as code: give {PLACEHOLDER} as an argument after the code"
            )

    @property
    def runner(self) -> Runner | None:
        if not self.list_command:
            return None
        return Runner(self.list_command, self.list_pattern, self.list_ignore, self.ran_pattern)


@dataclass(frozen=True, kw_only=True)
class Override:
    """An `[[override]]` table changes how the tests that match its globs are run."""

    test: str = "*"
    suite: str = "*"
    tool: Tool | Literal["all"] = "all"
    skip: str | None = None
    known_failure: str | None = None
    isolate: bool | None = None
    timeout: Seconds | None = None
    env: dict[str, str] = field(default_factory=dict)
    sanitizer_args: tuple[str, ...] = ()
    gpus: Count | None = None
    alone: bool | None = None
    check_children: bool | None = None

    def __post_init__(self) -> None:
        _refuse_choice_of_gpus(self.env)
        if self.skip == "":
            raise ValueError("needs a reason as the value of skip")
        if self.known_failure is not None and not self.known_failure.strip():
            raise ValueError("needs a reason as the value of known_failure")


@dataclass(frozen=True, kw_only=True)
class Silence:
    """A `[[silence]]` table names errors of CUDA calls that are not findings."""

    call: str | None = None
    error: str | int | None = None
    library: str | None = None

    def __post_init__(self) -> None:
        if self.pattern == Pattern():
            raise ValueError("needs call, error or library")

    @property
    def pattern(self) -> Pattern:
        error = None if self.error is None else str(self.error)
        return Pattern(call=self.call, error=error, library=self.library)


@dataclass(frozen=True, kw_only=True)
class Suppression:
    """A `[[suppress]]` table names known defects that do not fail a run."""

    reason: str
    name: str | None = None
    expires: date | None = None
    lines: Count | None = None
    fingerprint: str | None = None
    kind: str | None = None
    function: str | None = None
    file: str | None = None
    library: str | None = None
    nvidia_library: str | None = None
    test: str | None = None
    suite: str | None = None

    def __post_init__(self) -> None:
        if not self.reason.strip():
            raise ValueError("needs a reason")
        if self.lines and not self.fingerprint:
            raise ValueError("needs fingerprint, since it has lines")
        if not self.conditions:
            raise ValueError(
                "needs fingerprint, kind, function, file, library, nvidia_library, test or suite"
            )

    @property
    def conditions(self) -> dict[str, str]:
        return _stated_keys(self, ignoring=("reason", "name", "expires", "lines"))


@dataclass(frozen=True, kw_only=True)
class Expect:
    """An `[[expect]]` table names errors that some tests provoke on purpose."""

    reason: str
    test: str
    suite: str | None = None
    error: str | int | None = None
    kind: str | None = None
    fingerprint: str | None = None
    call: str | None = None
    function: str | None = None

    def __post_init__(self) -> None:
        if not self.reason.strip():
            raise ValueError("needs a reason")
        globs = self.test + (self.suite or "")
        has_only_wildcards = not globs.strip("*?")
        if has_only_wildcards:
            raise ValueError("would hold for every test: name its tests, or their suite")
        if not (self.error or self.kind or self.fingerprint):
            raise ValueError("needs error, kind or fingerprint, to say what its tests provoke")
        for key, value in (("error", self.error), ("fingerprint", self.fingerprint)):
            if value is not None and not re.fullmatch(r"\w+", str(value)):
                raise ValueError(f"needs one whole {key}, not {value!r}")
        if self.kind not in (None, *Kind):
            raise ValueError(f"has the kind {self.kind!r}, which is none of {', '.join(Kind)}")

    @property
    def name(self) -> str:
        stated = _stated_keys(self, ignoring=("reason",))
        return ", ".join(f"{key}={value}" for key, value in stated.items())


@dataclass(frozen=True, kw_only=True)
class Triage:
    """A `[[triage]]` table gives the defects that it matches an owner or an issue."""

    owner: str | None = None
    issue: str | None = None
    fingerprint: str | None = None
    kind: str | None = None
    function: str | None = None
    file: str | None = None
    test: str | None = None
    suite: str | None = None

    def __post_init__(self) -> None:
        if not (self.owner or self.issue):
            raise ValueError("needs owner or issue")
        if not any((self.fingerprint, self.kind, self.function, self.file, self.test, self.suite)):
            raise ValueError("needs fingerprint, kind, function, file, test or suite")
        if self.issue and not re.fullmatch(r"https?://\S+", self.issue):
            raise ValueError(f"needs an http or https address as its issue, not {self.issue!r}")


@dataclass(frozen=True, kw_only=True)
class Settings(Scope):
    """The top level of the settings file."""

    tools: Tools = ("memcheck",)
    label: str | None = None
    fail_on: FailOn = "any"
    fail_on_batch_leaks: bool = False
    fail_on_flaky: bool = False
    coverage: bool = False
    unrelated_files: tuple[str, ...] = ()
    fail_on_missing_suites: bool = True
    removed_suites: tuple[str, ...] = ()
    main_branches: tuple[str, ...] = ()
    sanitizer: str | None = None
    procs_per_gpu: Count | Literal["auto"] = "auto"
    record_env: tuple[str, ...] = ()
    gpu_wait: Seconds = 300
    node_timeout: Seconds = 60
    ship: bool = True
    cache_dir: str | None = None
    cache_gb: Gigabytes = 20
    suite: tuple[Suite, ...] = ()
    override: tuple[Override, ...] = ()
    silence: tuple[Silence, ...] = ()
    suppress: tuple[Suppression, ...] = ()
    expect: tuple[Expect, ...] = ()
    triage: tuple[Triage, ...] = ()

    @property
    def environments(self) -> list[dict[str, str]]:
        """Return every `env` table in the file."""
        scopes = [self, *self.suite]
        tools = [scope.for_tool(tool) for scope in scopes for tool in TOOLS]
        tables: list[Tunables | Override] = [*scopes, *tools, *self.override]
        return [table.env for table in tables]
