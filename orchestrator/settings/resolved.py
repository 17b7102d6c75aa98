"""Resolves the settings against a request: for the sweep, a suite and a tool."""

import glob
import os
import shlex
from collections.abc import Sequence
from dataclasses import asdict, replace
from datetime import date
from pathlib import Path
from typing import Any, Self

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.workers.frameworks.registry import (
    may_select_some_tests,
    runs_python,
    selects_some_tests,
)
from cudasan_batch.workers.model.attempt import USUAL, Condition, Conditions
from cudasan_batch.workers.model.secrets import Secrets, is_secret
from cudasan_batch.workers.model.test import Group
from cudasan_batch.workers.model.variation import Mode, Vary, varied_label
from cudasan_batch.workers.sanitizer.checks import TOOLS, Checks, Option
from cudasan_batch.workers.sanitizer.flags import parse_options
from cudasan_batch.workers.suites.model import Collect, Source

from .loading import SettingsFile, find_settings
from .request import SweepRequest
from .rules import Suppressions, expected_in, silencing_rules
from .schema import Override, Settings, Suite, Tunables
from .suite_choice import Shard, choose_suites

#: These keys of a `[[suite]]` choose its tests. The others say how the tests run.
_CHOOSING_KEYS = ("path", "command", "name", "labels", "exclude_labels", "tools")


def first_set(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def program_from(directory: str, program: str | None) -> str | None:
    """Make a program's path absolute. A bare name is left for PATH."""
    if program and "/" in program:
        return os.path.join(directory, os.path.expanduser(program))
    return program


def _stated_keys(suite: Suite) -> dict[str, Any]:
    """Return what a table says about how its tests run."""
    defaults = asdict(Suite(path="any"))
    return {
        key: value
        for key, value in asdict(suite).items()
        if key not in _CHOOSING_KEYS and value != defaults[key]
    }


def _with_masked_globs(settings: Settings, secrets: Secrets) -> Settings:
    """Mask the secrets in the rules' globs, since the names that they must match are masked too."""
    overrides = [
        replace(each, test=secrets.mask(each.test), suite=secrets.mask(each.suite))
        for each in settings.override
    ]
    return replace(
        settings,
        override=tuple(overrides),
        suppress=secrets.masked(settings.suppress),
        expect=secrets.masked(settings.expect),
    )


class ResolvedSettings:
    """The settings of one sweep, resolved against its flags.

    Each setting resolves alone. A flag wins, then the first matching `[[override]]` that has the
    key, then the most specific table. `collect` gives the tests of `pytest --cudasan`.
    """

    def __init__(
        self, flags: SweepRequest, file: SettingsFile, collect: Collect | None = None
    ) -> None:
        self._collect = collect
        self.flags = flags
        self.file = file
        settings = file.parse()
        stated = [file.text, *flags.suites, *flags.args, *flags.sanitizer_args]
        self.secrets = Secrets(os.environ, *settings.environments, texts=stated)
        self.settings = _with_masked_globs(settings, self.secrets)
        self.tools = self._tools()
        self.shard = None if flags.shard is None else Shard.parse(flags.shard)
        self.suppressions = Suppressions(self.settings.suppress, date.today())
        tables = [(file.root, suite) for suite in self.settings.suite]
        self.choice = choose_suites(flags.suites, flags.cwd, tables, self._source)
        self.suites = self.choice.suites
        if not self.suites:
            raise UsageError("no suites: name one, or add a [[suite]] to cudasan.toml")

    def to_json(self) -> dict[str, Any]:
        """Settings that hold a secret are not stored, so `resume` reads their file again."""
        if self._collect:
            return {"collected": True}
        flags = self.flags.to_json()
        states_one = any(is_secret(name) for env in self.settings.environments for name in env)
        if states_one or self.secrets.mask(self.file.text) != self.file.text:
            return {"flags": flags, "file": {"path": self.file.path}, "digest": self.file.digest}
        return {"flags": flags, "file": {"path": self.file.path, "text": self.file.text}}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> Self:
        if "collected" in stored:
            raise UsageError("a run of `pytest --cudasan` cannot be resumed: run pytest again")
        file = SettingsFile(**stored["file"])
        file = replace(file, path=Secrets(os.environ).unmasked(file.path))
        if "digest" in stored:
            file = find_settings(Path(file.path))
            if file.digest != stored["digest"]:
                raise UsageError(f"{file.path} has changed since this run began")
        file = replace(file, is_of_resumed_run=True)
        secrets = Secrets(os.environ, *file.parse().environments)
        return cls(SweepRequest.from_values(secrets.unmasked(stored["flags"])), file)

    # The settings of the whole sweep.

    def _tools(self) -> tuple[str, ...]:
        if "all" in self.flags.tools:
            return tuple(TOOLS)
        tools = self.flags.tools or self.settings.tools
        if not tools:
            raise UsageError(f"{self.file.path}: tools is empty")
        return tuple(dict.fromkeys(tools))

    @property
    def label(self) -> str | None:
        stated = self.settings.label if self.flags.label is None else self.flags.label
        return varied_label(stated, self.flags.vary)

    @property
    def vary(self) -> Vary | None:
        mode = self.flags.vary
        return Vary(mode=Mode(mode), seed=self.flags.seed or 0) if mode else None

    @property
    def _conditions(self) -> Conditions:
        """Later budgets need to know which shapes each kernel has had."""
        aims_at_shapes = self.flags.vary == Mode.SHAPES and self.flags.budget
        return frozenset({Condition.LAUNCHES}) if aims_at_shapes else USUAL

    @property
    def fail_on(self) -> str:
        if self.flags.fail_on:
            return self.flags.fail_on
        return "new" if self.flags.baseline or self.flags.against else self.settings.fail_on

    @property
    def coverage(self) -> bool:
        return self.settings.coverage if self.flags.coverage is None else self.flags.coverage

    @property
    def sanitizer(self) -> str | None:
        stated = program_from(self.flags.cwd, self.flags.sanitizer)
        return stated or program_from(self.file.root, self.settings.sanitizer)

    @property
    def procs_per_gpu(self) -> int | None:
        """None leaves the number to the scheduler."""
        procs = self.flags.procs_per_gpu or self.settings.procs_per_gpu
        return None if procs == "auto" else int(procs)

    # Which of the tests the sweep covers.

    @property
    def narrowing(self) -> str | None:
        """Return the arguments that make this run cover only a part of a suite, if any do."""
        words = [self.unsharded_narrowing, self.shard.flag if self.shard else None]
        return " ".join(word for word in words if word) or None

    @property
    def unsharded_narrowing(self) -> str | None:
        """Return those of the arguments that all shards of a sweep have in common."""
        words = [*self.flags.filters, *(f"--exclude {each}" for each in self.flags.exclude)]
        if not words:
            words = [*self._partial_suites, *self.choice.names]
        words += self.choosing
        return " ".join(words) or None

    @property
    def choosing(self) -> list[str]:
        """Return the flags by which history chooses a part of the tests."""
        words = []
        changed = self.flags.changed
        if changed:
            words.append("--changed" if changed is True else f"--changed {changed}")
        budget = self.flags.budget
        if budget:
            words.append(f"--budget {budget:g}s" if budget % 60 else f"--budget {budget / 60:g}m")
        return words

    @property
    def _partial_suites(self) -> list[str]:
        if self._collect:
            return ["those that pytest selected"]
        partial = [each for each in self.flags.suites if selects_some_tests(each)]
        if may_select_some_tests(self.flags.args):
            partial.append(shlex.join(["--", *self.flags.args]))
        return partial

    @property
    def lists_everything(self) -> bool:
        """Tell whether every test that the settings could mean is listed."""
        listed = [suite for _, suite in self.suites]
        has_every_suite = all(suite in listed for suite in self.settings.suite)
        return has_every_suite and not (self.choice.names or self._partial_suites)

    # The settings of one suite.

    def setting(self, suite: Suite, name: str) -> Any:
        return first_set(getattr(suite, name), getattr(self.settings, name))

    def tools_of(self, suite: Suite) -> list[str]:
        return [tool for tool in self.tools if suite.tools is None or tool in suite.tools]

    def _python(self, suite: Suite) -> str:
        stated = program_from(self.flags.cwd, self.flags.python)
        return stated or program_from(self.file.root, self.setting(suite, "python")) or "python3"

    def _libraries(self, suite: Suite) -> tuple[str, ...] | None:
        """Return the globs of the libraries whose kernels are listed, or None to list no kernel."""
        if not (self.coverage or self.flags.changed):
            return None
        root = glob.escape(self.file.root)
        patterns = (*self.settings.libraries, *suite.libraries)
        return tuple(os.path.join(root, pattern) for pattern in patterns)

    def _tool_args(self, suite: Suite) -> dict[str, tuple[str, ...]]:
        by_tool = {}
        for tool in self.tools_of(suite):
            args = self.settings.for_tool(tool).args + suite.for_tool(tool).args
            if args:
                by_tool[tool] = args
        return by_tool

    def _autotune(self, suite: Suite) -> str:
        """Return CUDASAN_AUTOTUNE, whose offset takes other configurations each day."""
        configs = self.setting(suite, "autotune_configs")
        return f"{configs}:{date.today().toordinal()}" if isinstance(configs, int) else "all"

    def _source(self, root: str, suite: Suite) -> Source:
        return Source(
            root=root,
            path=suite.path,
            command=suite.command,
            name=suite.name,
            kind=self.flags.kind or suite.kind,
            args=(*suite.args, *self.flags.args),
            launcher=suite.launcher,
            cwd=suite.cwd,
            env={**self.settings.env, **suite.env},
            python=self._python(suite),
            labels=suite.labels,
            exclude_labels=suite.exclude_labels,
            runner=suite.runner,
            libraries=self._libraries(suite),
            tool_args=self._tool_args(suite),
            tools=suite.tools,
            settings=_stated_keys(suite),
            collect=self._collect,
        )

    def sources(self) -> list[Source]:
        return [
            replace(self._source(root, suite), only=self.choice.only(index))
            for index, (root, suite) in enumerate(self.suites)
        ]

    # The settings of one suite under one tool.

    def _tables(self, suite: Suite, tool: str) -> list[Tunables]:
        """Return the tables that apply, from the most general to the most specific."""
        return [self.settings, self.settings.for_tool(tool), suite, suite.for_tool(tool)]

    def most_specific(self, suite: Suite, tool: str, name: str) -> Any:
        return first_set(*(getattr(table, name) for table in reversed(self._tables(suite, tool))))

    def env(self, suite: Suite, tool: str) -> dict[str, str]:
        """Return what this tool changes in the environment that the suite was listed in."""
        for_all_suites = self.settings.for_tool(tool).env
        general = {name: value for name, value in for_all_suites.items() if name not in suite.env}
        return {**general, **suite.for_tool(tool).env}

    def _nvidia_suppressions(self, suite: Suite, tool: str) -> str | None:
        stated = self.most_specific(suite, tool, "nvidia_suppressions")
        if not stated:
            return None
        path: str = os.path.join(self.file.root, stated)
        if not os.path.isfile(path):
            raise UsageError(f"{self.file.path}: nvidia_suppressions: {path} does not exist")
        return path

    def _sanitizer_options(
        self, suite: Suite, tool: str, overriding: Sequence[str]
    ) -> list[Option]:
        """Return the options of all tables and flags, from the weakest to the strongest."""
        options: list[Option] = []
        suppressions = self._nvidia_suppressions(suite, tool)
        if suppressions:
            options.append(("suppressions", suppressions))
        for table in self._tables(suite, tool):
            options += [("kernel-name", f"kns={part}") for part in table.kernels]
            options += [("kernel-name-exclude", f"kns={part}") for part in table.exclude_kernels]
            options += parse_options(table.sanitizer_args)
        options += parse_options(overriding)
        options += parse_options(self.flags.sanitizer_args)
        return options

    def checks(self, suite: Suite, tool: str, overriding: Sequence[str] = ()) -> Checks:
        """Return what a tool checks in a suite. `overriding` has the arguments of overrides."""
        return Checks(
            tool,
            options=tuple(self._sanitizer_options(suite, tool, overriding)),
            silenced=silencing_rules(self.settings, self.setting(suite, "silence_presets")),
            max_records=self.most_specific(suite, tool, "max_records") or Checks.max_records,
            coverage=self.coverage,
            leak_check=self.most_specific(suite, tool, "leak_check"),
            keep_pools=bool(self.setting(suite, "keep_pools")),
            library_kernels=bool(self.setting(suite, "library_kernels")),
            autotune=self._autotune(suite),
            conditions=self._conditions,
            vary=self.vary,
        )

    def checks_of(
        self, suite: Suite, group: Group, tool: str, overriding: Sequence[str] = ()
    ) -> Checks:
        """Return `checks`, with what is known only once the suite has been listed."""
        return replace(
            self.checks(suite, tool, overriding),
            python=runs_python(group.program),
            suppressed=self.suppressions.patterns_in(group.suite),
            expected=expected_in(self.settings.expect, group.suite),
        )

    def every_checks(self) -> tuple[Checks, ...]:
        """Return all checks that the sweep may use, to refuse bad ones before it starts."""
        every = []
        for _, suite in self.suites:
            for tool in self.tools_of(suite):
                overriding = [(), *(each.sanitizer_args for each in self.overrides(tool))]
                every += [self.checks(suite, tool, args) for args in dict.fromkeys(overriding)]
        return tuple(dict.fromkeys(every))

    def overrides(self, tool: str) -> list[Override]:
        return [each for each in self.settings.override if each.tool in ("all", tool)]
