"""What a run records of its request, so that its tests can be run again."""

import os
from collections.abc import Sequence
from dataclasses import replace

from cudasan_batch.orchestrator.settings.request import Request
from cudasan_batch.queries.store.records import RunRow, Submitted
from cudasan_batch.workers.model.secrets import Secrets

#: The flags that choose tests and checks, by their fields in `Flags`.
_OPTIONS = {
    "tools": "--tool",
    "kind": "--kind",
    "filter": "--filter",
    "exclude": "--exclude",
    "timeout": "--timeout",
    "isolate": "--isolate",
    "sanitizer_args": "--sanitizer-arg",
    "shard": "--shard",
    "coverage": "--coverage",
    "budget": "--budget",
    "changed": "--changed",
}


def _words(option: str, value: object) -> list[str]:
    if isinstance(value, tuple | list):
        return [word for each in value for word in _words(option, each)]
    if not value or value is True:
        return [option] * bool(value)
    return [f"{option}={str(value).removesuffix('.0') if isinstance(value, float) else value}"]


def submitted(request: Request) -> Submitted:
    flags, mask = request.flags, Secrets(os.environ, *request.settings.environments).mask
    options = (_words(option, getattr(flags, name)) for name, option in _OPTIONS.items())
    return Submitted(
        cwd=flags.cwd,
        config=request.file.path,
        suites=[mask(each) for each in flags.suites],
        kind=flags.kind,
        python=flags.python,
        timeout=flags.timeout,
        options=[mask(word) for words in options for word in words],
    )


def submitted_together(first: RunRow, runs: Sequence[RunRow]) -> Submitted | None:
    """One request that covers all these runs. Its paths are those of the `first`."""
    parts = [run.submitted for run in runs if run.submitted]
    if not first.submitted or len(parts) < len(runs):
        return None
    tools = (f"--tool={tool}" for run in runs for tool in run.tools or ())
    common = (
        option
        for option in first.submitted.options
        if all(option in each.options for each in parts) and not option.startswith("--tool=")
    )
    # A part that names no suite has all those of the settings.
    named = all(each.suites for each in parts)
    return replace(
        first.submitted,
        suites=list(dict.fromkeys(suite for each in parts for suite in each.suites if named)),
        options=list(dict.fromkeys([*tools, *common])),
    )
