"""The keys of cudasan.toml. These classes are its schema: `loading` reads them by their types."""

import re
from dataclasses import dataclass, field
from datetime import date
from typing import Annotated, Literal

from cudasan_batch.workers.frameworks.arguments import inline_code
from cudasan_batch.workers.frameworks.cases import CASES, PLACEHOLDER
from cudasan_batch.workers.model.finding import Kind
from cudasan_batch.workers.model.test import Runner
from cudasan_batch.workers.sanitizer.flags import TOOLS
from cudasan_batch.workers.sanitizer.rules import Pattern

Tool = Literal["memcheck", "racecheck", "initcheck", "synccheck"]
FailOn = Literal["any", "new", "never"]
Seconds = Annotated[float, "positive"]
Count = Annotated[int, "positive"]


@dataclass(frozen=True, kw_only=True)
class Tunables:
    """Set for everything, for a tool, for a suite, or for a tool in a suite."""

    timeout: Seconds | None = None
    sanitizer_args: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    exclude_kernels: tuple[str, ...] = ()
    nvidia_suppressions: str | None = None
    leak_check: bool | None = None
    max_records: Count | None = None
    isolate: bool | None = None
    env: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ToolTable(Tunables):
    args: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Scope(Tunables):
    """Set for everything or for a suite."""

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


@dataclass(frozen=True, kw_only=True)
class Suite(Scope):
    path: str | None = None
    command: tuple[str, ...] = ()
    name: str | None = None
    kind: str | None = None
    args: tuple[str, ...] = ()
    cwd: str | None = None
    labels: tuple[str, ...] = ()
    exclude_labels: tuple[str, ...] = ()
    tools: tuple[Tool, ...] | None = None
    gpus: Count | None = None
    list_command: tuple[str, ...] = ()
    list_pattern: str | None = None
    list_ignore: str | None = None
    ran_pattern: str | None = None

    def __post_init__(self) -> None:
        if bool(self.path) == bool(self.command):
            raise ValueError("needs either path or command")
        for key in ("list_pattern", "list_ignore", "ran_pattern"):
            self._check_pattern(key)
        if self.list_command:
            self._check_runner()
        elif self.kind == CASES:
            raise ValueError(f"needs list_command, since its kind is {CASES}")

    def _check_pattern(self, key: str) -> None:
        if (pattern := getattr(self, key)) is None:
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
        if not (self.command and any(PLACEHOLDER in word for word in words[1:])):
            raise ValueError(f"has list_command, so it needs a command with {PLACEHOLDER} in it")
        if any(PLACEHOLDER in code for code in inline_code(words)):
            raise ValueError(
                f"would run a case's name as code: give {PLACEHOLDER} as an argument after the code"
            )

    @property
    def runner(self) -> Runner | None:
        patterns = self.list_pattern, self.list_ignore, self.ran_pattern
        return Runner(self.list_command, *patterns) if self.list_command else None


@dataclass(frozen=True, kw_only=True)
class Override:
    test: str = "*"
    suite: str = "*"
    tool: Tool | None = None
    skip: str | None = None
    isolate: bool | None = None
    timeout: Seconds | None = None
    env: dict[str, str] = field(default_factory=dict)
    sanitizer_args: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.skip == "":
            raise ValueError("needs a reason as the value of skip")


@dataclass(frozen=True, kw_only=True)
class Silence:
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
    reason: str
    name: str | None = None
    expires: date | None = None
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
        if not self.conditions:
            raise ValueError(
                "needs fingerprint, kind, function, file, library, nvidia_library, test or suite"
            )

    @property
    def conditions(self) -> dict[str, str]:
        about = ("reason", "name", "expires")
        return {k: v for k, v in vars(self).items() if v is not None and k not in about}


@dataclass(frozen=True, kw_only=True)
class Expect:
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
        if not (self.test + (self.suite or "")).strip("*?"):
            raise ValueError("would hold for every test: name its tests, or their suite")
        if not (self.error or self.kind or self.fingerprint):
            raise ValueError("needs error, kind or fingerprint, to say what its tests provoke")
        for key in ("error", "fingerprint"):
            if not re.fullmatch(r"\w+", str(getattr(self, key))):
                raise ValueError(f"needs one whole {key}, not {getattr(self, key)!r}")
        if self.kind not in (None, *Kind):
            raise ValueError(f"has the kind {self.kind!r}, which is none of {', '.join(Kind)}")

    @property
    def name(self) -> str:
        stated = ((k, v) for k, v in vars(self).items() if v is not None and k != "reason")
        return ", ".join(f"{key}={value}" for key, value in stated)


@dataclass(frozen=True, kw_only=True)
class Triage:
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
    tools: tuple[Tool, ...] = ("memcheck",)
    label: str | None = None
    fail_on: FailOn = "any"
    fail_on_batch_leaks: bool = False
    fail_on_flaky: bool = False
    coverage: bool = False
    unrelated_files: tuple[str, ...] = ()
    fail_on_missing_suites: bool = False
    removed_suites: tuple[str, ...] = ()
    main_branches: tuple[str, ...] = ()
    sanitizer: str | None = None
    procs_per_gpu: Count | Literal["auto"] = "auto"
    record_env: tuple[str, ...] = ()
    gpu_wait: Seconds = 300
    node_timeout: Seconds = 60
    ship: bool = True
    cache_dir: str | None = None
    cache_gb: Annotated[float, "positive"] = 20
    suite: tuple[Suite, ...] = ()
    override: tuple[Override, ...] = ()
    silence: tuple[Silence, ...] = ()
    suppress: tuple[Suppression, ...] = ()
    expect: tuple[Expect, ...] = ()
    triage: tuple[Triage, ...] = ()

    @property
    def environments(self) -> list[dict[str, str]]:
        """Every `env` in the file."""
        scopes = [self, *self.suite]
        tools = [getattr(scope, tool) for scope in scopes for tool in TOOLS]
        return [table.env for table in (*scopes, *tools, *self.override)]
