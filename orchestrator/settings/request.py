"""What a user asks of a sweep."""

import os
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, get_args

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.workers.model.variation import Mode
from cudasan_batch.workers.sanitizer.checks import TOOLS

from .schema import FailOn

_T = TypeVar("_T")

#: A seed is short enough to be typed.
LARGEST_SEED = 999_999_999

EngineName = Literal["auto", "ray", "local"]


def _repeated_as(option: str, default: _T) -> _T:
    """Declare a field that chooses tests or checks, so that repeating a run takes its option."""
    return field(default=default, metadata={"option": option})


def _as_words(option: str, value: object) -> list[str]:
    if isinstance(value, tuple | list):
        return [word for each in value for word in _as_words(option, each)]
    if not value:
        return []
    if value is True:
        return [option]
    if isinstance(value, float):
        value = str(value).removesuffix(".0")
    return [f"{option}={value}"]


@dataclass(frozen=True, kw_only=True)
class Resources:
    """The machines and the time that a sweep may use. A resumed sweep is given them anew."""

    address: str | None = None
    gpus: int | None = None
    max_duration: float | None = None
    #: Whether this machine's workers run in the calling process, without Ray.
    in_process: bool = False
    #: Whether the run is sent to a store on S3 when it ends.
    upload: bool = True
    #: What runs the workers. `auto` is Ray, unless the sweep has just one GPU, on this machine.
    engine: EngineName = "auto"


@dataclass(frozen=True, kw_only=True)
class SweepRequest(Resources):
    """The flags of `submit`. A field that is left out is taken from the settings.

    A new flag needs a field here, and a parameter of the same name in the command `submit`.
    """

    #: Relative paths, and the search for settings, start here.
    cwd: str = field(default_factory=os.getcwd)
    config: Path | None = None
    #: A directory, or s3://BUCKET/PREFIX. By default, `.cudasan` beside the settings.
    store: Path | str | None = None
    suites: tuple[str, ...] = ()
    tools: tuple[str, ...] = _repeated_as("--tool", default=())
    kind: str | None = _repeated_as("--kind", default=None)
    python: str | None = None
    #: One glob, or several.
    filter: str | tuple[str, ...] | None = _repeated_as("--filter", default=None)
    exclude: tuple[str, ...] = _repeated_as("--exclude", default=())
    timeout: float | None = _repeated_as("--timeout", default=None)
    isolate: bool = _repeated_as("--isolate", default=False)
    sanitizer: str | None = None
    sanitizer_args: tuple[str, ...] = _repeated_as("--sanitizer-arg", default=())
    label: str | None = None
    fail_on: str | None = None
    baseline: str | None = None
    procs_per_gpu: int | str | None = None
    against: str | None = None
    commit: str | None = None
    branch: str | None = None
    base: str | None = None
    #: Such as "2/3".
    shard: str | None = _repeated_as("--shard", default=None)
    coverage: bool | None = _repeated_as("--coverage", default=None)
    #: In seconds.
    budget: float | None = _repeated_as("--budget", default=None)
    #: A branch or a commit, or True for the run's base.
    changed: str | bool = _repeated_as("--changed", default=False)
    #: "streams" or "shapes".
    vary: str | None = _repeated_as("--vary", default=None)
    #: It chooses the sizes of `vary="shapes"`. By default, each run draws a new one.
    seed: int | None = _repeated_as("--seed", default=None)
    #: Further arguments for every suite.
    args: tuple[str, ...] = ()

    @classmethod
    def from_values(cls, values: Mapping[str, Any]) -> Self:
        """Build a request from JSON or a command line, which have lists and leave values unset."""
        stated: dict[str, Any] = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in values.items()
            if value is not None
        }
        return cls(**stated)

    def to_json(self) -> dict[str, Any]:
        """Return the fields that a resumed run keeps. Its plan holds the settings themselves."""
        given_anew = {"store", "config", *(each.name for each in fields(Resources))}
        given_anew.remove("upload")  # A run that began with --no-upload stays on its machine.
        return {name: value for name, value in asdict(self).items() if name not in given_anew}

    def options_to_repeat(self) -> list[str]:
        """Return the flags that choose tests and checks, as `submit` takes them."""
        words = []
        for each in fields(self):
            if "option" in each.metadata:
                words += _as_words(each.metadata["option"], getattr(self, each.name))
        return words

    @property
    def filters(self) -> tuple[str, ...]:
        return (self.filter,) if isinstance(self.filter, str) else tuple(self.filter or ())

    def check(self) -> None:
        """Raise UsageError for a value that makes no sense, whatever the settings are."""
        for each in fields(self):
            if each.default == () and isinstance(getattr(self, each.name), str):
                raise UsageError(f"{each.name} must be a list or a tuple, not a string")
        for tool in self.tools:
            if tool not in (*TOOLS, "all"):
                raise UsageError(f"there is no tool {tool!r}, only {', '.join(TOOLS)} and all")
        if self.fail_on not in (None, *get_args(FailOn)):
            raise UsageError(f"fail_on must be one of {', '.join(get_args(FailOn))}")
        is_count = re.fullmatch(r"0*[1-9]\d*", str(self.procs_per_gpu))
        if self.procs_per_gpu not in (None, "auto") and not is_count:
            raise UsageError("procs_per_gpu must be auto or a whole number above 0")
        for name in ("timeout", "budget"):
            seconds = getattr(self, name)
            is_valid = isinstance(seconds, int | float) and 0 < seconds < float("inf")
            if seconds is not None and not is_valid:
                raise UsageError(f"{name} must be a number of seconds above 0")
        if self.vary not in (None, *Mode):
            raise UsageError(f"vary must be {' or '.join(Mode)}")
        if self.seed is not None and self.vary != Mode.SHAPES:
            raise UsageError("--seed only goes with --vary shapes")
        if self.seed is not None and not 0 < self.seed <= LARGEST_SEED:
            raise UsageError(f"--seed must be from 1 to {LARGEST_SEED:,}")
        if self.baseline and self.against:
            raise UsageError("--baseline and --against both say what is new: give one of them")
