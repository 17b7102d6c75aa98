"""What a run records of its request, so that its tests can be run again."""

from collections.abc import Sequence
from dataclasses import replace

from cudasan_batch.orchestrator.settings.resolved import ResolvedSettings
from cudasan_batch.queries.store.records import RunRow, Submitted


def submitted(request: ResolvedSettings) -> Submitted:
    flags = request.flags
    return Submitted(
        cwd=flags.cwd,
        config=request.file.path,
        suites=list(flags.suites),
        kind=flags.kind,
        python=flags.python,
        timeout=flags.timeout,
        options=flags.options_to_repeat(),
        args=list(flags.args) or None,
    )


def submitted_together(first: RunRow, runs: Sequence[RunRow]) -> Submitted | None:
    """Return one request that covers all these runs. Its paths are those of `first`."""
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
    all_name_suites = all(part.suites for part in parts)
    suites = [suite for part in parts for suite in part.suites] if all_name_suites else []
    return replace(
        first.submitted,
        suites=list(dict.fromkeys(suites)),
        options=list(dict.fromkeys([*tools, *common])),
    )
