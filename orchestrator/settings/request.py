"""One `submit`: its flags and its settings, and each value that they resolve to."""

import glob
import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from datetime import date
from pathlib import Path
from typing import Any, Self

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.workers.frameworks.arguments import is_python
from cudasan_batch.workers.model.names import matches
from cudasan_batch.workers.model.secrets import is_secret
from cudasan_batch.workers.model.test import Group
from cudasan_batch.workers.sanitizer.checks import Checks, Option
from cudasan_batch.workers.sanitizer.flags import TOOLS, parse_options
from cudasan_batch.workers.suites.model import Source

from .loading import SettingsFile, find_settings
from .rules import Suppressions, expected_in, silencing_rules
from .schema import Override, Settings, Suite, Tunables
from .suite_choice import Shard, choose_suites


@dataclass(frozen=True, kw_only=True)
class Flags:
    """The flags that decide what runs and how it is judged. None leaves it to the settings."""

    cwd: str = field(default_factory=os.getcwd)
    suites: tuple[str, ...] = ()
    tools: tuple[str, ...] = ()
    kind: str | None = None
    python: str | None = None
    #: One glob, or several.
    filter: str | tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    timeout: float | None = None
    isolate: bool = False
    sanitizer: str | None = None
    sanitizer_args: tuple[str, ...] = ()
    label: str | None = None
    fail_on: str | None = None
    baseline: str | None = None
    procs_per_gpu: int | str | None = None
    against: str | None = None
    commit: str | None = None
    branch: str | None = None
    base: str | None = None
    #: Such as "2/3".
    shard: str | None = None
    coverage: bool | None = None
    #: In seconds.
    budget: float | None = None
    #: A branch or a commit, or True for the run's base.
    changed: str | bool = False

    @property
    def filters(self) -> tuple[str, ...]:
        return (self.filter,) if isinstance(self.filter, str) else tuple(self.filter or ())


@dataclass(frozen=True)
class Treatment:
    """How one test is run under one tool."""

    skip: str | None
    isolate: bool
    timeout: float
    #: What overrides add.
    env: tuple[tuple[str, str], ...] = ()
    sanitizer_args: tuple[str, ...] = ()


def _first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def _from(root: str, path: str | None) -> str | None:
    """A bare name is left for PATH."""
    return os.path.join(root, os.path.expanduser(path)) if path and "/" in path else path


def _autotune(configs: int | str | None) -> str:
    """Return the value of CUDASAN_AUTOTUNE, whose offset takes other configurations each day."""
    return f"{configs}:{date.today().toordinal()}" if isinstance(configs, int) else "all"


def _digest(file: SettingsFile) -> str:
    return hashlib.sha256(file.text.encode()).hexdigest()


class Request:
    def __init__(self, flags: Flags, file: SettingsFile) -> None:
        self.flags, self.file = flags, file
        self.settings: Settings = file.parse()
        stated = TOOLS if "all" in flags.tools else flags.tools
        self.tools: tuple[str, ...] = tuple(dict.fromkeys(stated or self.settings.tools))
        self.label: str | None = _first(flags.label, self.settings.label)
        only_new = flags.baseline or flags.against
        self.fail_on: str = flags.fail_on or ("new" if only_new else self.settings.fail_on)
        self.shard = None if flags.shard is None else Shard.parse(flags.shard)
        self.coverage: bool = _first(flags.coverage, self.settings.coverage)
        self.sanitizer = _from(flags.cwd, flags.sanitizer) or _from(
            file.root, self.settings.sanitizer
        )
        self.suppressions = Suppressions(self.settings.suppress, date.today())
        procs = flags.procs_per_gpu or self.settings.procs_per_gpu
        self.procs_per_gpu = None if procs == "auto" else int(procs)
        if not self.tools:
            raise UsageError(f"{file.path}: tools is empty")
        tables = [(file.root, suite) for suite in self.settings.suite]
        self.choice = choose_suites(flags.suites, flags.cwd, tables, self._source)
        self.suites = self.choice.suites
        if not self.suites:
            raise UsageError("no suites: name one, or add a [[suite]] to cudasan.toml")

    @property
    def narrowing(self) -> str | None:
        """What, if anything, makes this run cover only a part of a suite."""
        globs = [*self.flags.filters, *(f"--exclude {each}" for each in self.flags.exclude)]
        shard = [self.shard.flag] if self.shard else []
        named = globs or [*self._parts, *self.choice.names]
        return " ".join([*named, *self.choosing, *shard]) or None

    @property
    def choosing(self) -> list[str]:
        """The flags by which history chooses a part of the tests."""
        changed, budget = self.flags.changed, self.flags.budget
        words = ["--changed" if changed is True else f"--changed {changed}"] if changed else []
        if budget:
            words.append(f"--budget {budget:g}s" if budget % 60 else f"--budget {budget / 60:g}m")
        return words

    @property
    def _parts(self) -> list[str]:
        return [each for each in self.flags.suites if "::" in each or "--gtest_filter" in each]

    @property
    def lists_everything(self) -> bool:
        """Whether every test that the settings could mean is listed."""
        listed = [suite for _, suite in self.suites]
        every_suite = all(suite in listed for suite in self.settings.suite)
        return every_suite and not (self.choice.names or self._parts)

    def to_json(self) -> dict[str, Any]:
        """Settings that hold a secret are not stored. `resume` reads their file again."""
        flags = {each.name: getattr(self.flags, each.name) for each in fields(Flags)}
        if any(is_secret(name) for env in self.settings.environments for name in env):
            return {"flags": flags, "file": {"path": self.file.path}, "digest": _digest(self.file)}
        return {"flags": flags, "file": asdict(self.file)}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        flags = {k: tuple(v) if isinstance(v, list) else v for k, v in stored["flags"].items()}
        file = SettingsFile(**stored["file"])
        if "digest" in stored:
            file = find_settings(Path(file.path))
            if _digest(file) != stored["digest"]:
                raise UsageError(f"{file.path} has changed since this run began")
        return cls(Flags(**flags), file)  # type: ignore[arg-type]

    def setting(self, suite: Suite, name: str) -> Any:
        return _first(getattr(suite, name), getattr(self.settings, name))

    def _libraries(self, suite: Suite) -> tuple[str, ...] | None:
        globs = (*self.settings.libraries, *suite.libraries)
        wanted = self.coverage or self.flags.changed
        return (
            tuple(os.path.join(glob.escape(self.file.root), g) for g in globs) if wanted else None
        )

    def _source(self, root: str, suite: Suite) -> Source:
        unset = asdict(Suite(path="unset"))
        choosing = ("path", "command", "name", "labels", "exclude_labels", "tools")
        return Source(
            root=root,
            path=suite.path,
            command=suite.command,
            name=suite.name,
            kind=self.flags.kind or suite.kind,
            args=suite.args,
            cwd=suite.cwd,
            env={**self.settings.env, **suite.env},
            python=_from(self.flags.cwd, self.flags.python)
            or _from(self.file.root, self.setting(suite, "python"))
            or "python3",
            labels=suite.labels,
            exclude_labels=suite.exclude_labels,
            runner=suite.runner,
            libraries=self._libraries(suite),
            tool_args={
                tool: args
                for tool in self.tools_of(suite)
                if (args := getattr(self.settings, tool).args + getattr(suite, tool).args)
            },
            tools=suite.tools,
            settings={
                key: value
                for key, value in asdict(suite).items()
                if key not in choosing and value != unset[key]
            },
        )

    def sources(self) -> list[Source]:
        return [
            replace(self._source(*each), only=self.choice.only(index))
            for index, each in enumerate(self.suites)
        ]

    def _layers(self, suite: Suite, tool: str) -> list[Tunables]:
        """The most general first."""
        return [self.settings, getattr(self.settings, tool), suite, getattr(suite, tool)]

    def _tunable(self, suite: Suite, tool: str, name: str) -> Any:
        return _first(*(getattr(layer, name) for layer in reversed(self._layers(suite, tool))))

    def tools_of(self, suite: Suite) -> list[str]:
        return [tool for tool in self.tools if suite.tools is None or tool in suite.tools]

    def env(self, suite: Suite, tool: str) -> dict[str, str]:
        """What this tool changes in the environment that the suite was listed in."""
        general = {k: v for k, v in getattr(self.settings, tool).env.items() if k not in suite.env}
        return {**general, **getattr(suite, tool).env}

    def checks(
        self, suite: Suite, tool: str, python: bool = False, overriding: Sequence[str] = ()
    ) -> Checks:
        options: list[Option] = []
        if path := self._tunable(suite, tool, "nvidia_suppressions"):
            if not os.path.isfile(path := os.path.join(self.file.root, path)):
                raise UsageError(f"{self.file.path}: nvidia_suppressions: {path} does not exist")
            options.append(("suppressions", path))
        for layer in self._layers(suite, tool):
            options += [("kernel-name", f"kns={part}") for part in layer.kernels]
            options += [("kernel-name-exclude", f"kns={part}") for part in layer.exclude_kernels]
            options += parse_options(layer.sanitizer_args)
        options += parse_options(overriding)
        options += parse_options(self.flags.sanitizer_args)
        silenced = silencing_rules(self.settings, self.setting(suite, "silence_presets"))
        return Checks(
            tool,
            options=tuple(options),
            silenced=silenced,
            max_records=self._tunable(suite, tool, "max_records") or Checks.max_records,
            coverage=self.coverage,
            python=python,
            leak_check=self._tunable(suite, tool, "leak_check"),
            keep_pools=bool(self.setting(suite, "keep_pools")),
            library_kernels=bool(self.setting(suite, "library_kernels")),
            autotune=_autotune(self.setting(suite, "autotune_configs")),
        )

    def checks_of(
        self, suite: Suite, group: Group, tool: str, overriding: Sequence[str] = ()
    ) -> Checks:
        python = bool(group.program.argv) and is_python(group.program.argv)
        checks = self.checks(suite, tool, python, overriding)
        return replace(
            checks,
            suppressed=self.suppressions.patterns_in(group.suite),
            expected=expected_in(self.settings.expect, group.suite),
        )

    def every_checks(self) -> tuple[Checks, ...]:
        every = (
            self.checks(suite, tool, overriding=args)
            for _, suite in self.suites
            for tool in self.tools_of(suite)
            for args in dict.fromkeys(
                [(), *(each.sanitizer_args for each in self._overrides(tool))]
            )
        )
        return tuple(dict.fromkeys(every))

    def _overrides(self, tool: str) -> list[Override]:
        return [each for each in self.settings.override if each.tool in (None, tool)]

    def skip_of(self, suite: str, tool: str) -> str | None:
        """Why every test of a suite is skipped, whatever its tests are."""
        whole = (o for o in self._overrides(tool) if o.test == "*" and matches(suite, o.suite))
        return next((each.skip for each in whole if each.skip), None)

    def treatments(self, suite: Suite, group: Group, tool: str) -> Iterator[Treatment]:
        """For each test. A flag wins, then the first override that has the key, then the rest."""
        overrides = [each for each in self._overrides(tool) if matches(group.suite, each.suite)]
        own = _first(getattr(suite, tool).timeout, suite.timeout, group.timeout)
        timeout = _first(own, self._tunable(suite, tool, "timeout"), Checks.timeout)

        def treatment(found: list[Override]) -> Treatment:
            isolate = _first(*(o.isolate for o in found), self._tunable(suite, tool, "isolate"))
            return Treatment(
                _first(*(o.skip for o in found)),
                self.flags.isolate or bool(isolate),
                _first(self.flags.timeout, *(o.timeout for o in found), timeout),
                tuple({k: v for o in reversed(found) for k, v in o.env.items()}.items()),
                tuple(word for o in reversed(found) for word in o.sanitizer_args),
            )

        usual = treatment([])
        for test in group.tests:
            found = [each for each in overrides if matches(test.name, each.test)]
            yield treatment(found) if found else usual
