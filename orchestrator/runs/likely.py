"""Guesses a sweep's first batches, so that their libraries are imported while it is listed."""

import contextlib
import itertools
import math
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from cudasan_batch.orchestrator.execute.placement import Placement
from cudasan_batch.orchestrator.schedule.gpus import concurrency_for
from cudasan_batch.orchestrator.settings.resolved import ResolvedSettings
from cudasan_batch.orchestrator.settings.treatments import treatments_of
from cudasan_batch.workers.cgroups import usable_cores
from cudasan_batch.workers.frameworks.capabilities import Trait
from cudasan_batch.workers.frameworks.registry import traits
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.model.test import Group, Test
from cudasan_batch.workers.process.batch import Batch
from cudasan_batch.workers.suites.files import FileState
from cudasan_batch.workers.suites.model import Candidate, Source
from cudasan_batch.workers.suites.search import find

#: Returns at most that many batches.
Guess = Callable[[ResolvedSettings, int], tuple[Batch, ...]]

#: This many test files tell which libraries a suite imports, and whether it is large.
_FILES_SAMPLED = 32
#: A suite is expected to keep one process busy for each so many test functions.
_FUNCTIONS_PER_PROCESS = 4


def _looks_like_python(source: Source) -> bool:
    """Searching a directory of test programs takes too long to be done twice."""
    text = source.path or " ".join(source.command)
    directory = Path(source.root, text)
    if os.path.isdir(directory):
        return any(directory.glob("conftest.py")) or any(directory.glob("test*.py"))
    return ".py" in text or "pytest" in text


def _test_files(paths: Iterable[Path]) -> Iterator[Path]:
    for path in paths:
        yield from path.rglob("test_*.py") if path.is_dir() else [path]


def _functions_in(files: Iterable[str]) -> int:
    functions = 0
    for file in files:
        with contextlib.suppress(OSError):
            functions += Path(file).read_bytes().count(b"def test")
    return functions


def batches_like(
    found: Candidate, paths: Iterable[Path], settings: ResolvedSettings, most: int
) -> tuple[Batch, ...]:
    """Return a batch without tests for each process that the tests in these paths will need."""
    _, suite = settings.suites[found.source]
    tool = settings.tools_of(suite)[0]
    group = Group(found.name, found.program, (Test(""),))
    treatment = next(treatments_of(settings, suite, group, tool))
    checks = replace(settings.checks_of(suite, group, tool), timeout=treatment.timeout)
    program = found.program.with_variables(settings.env(suite, tool))

    sample = itertools.islice(_test_files(paths), _FILES_SAMPLED)
    files = {str(file): FileState(None, ()) for file in sample}
    processes = min(most, math.ceil(_functions_in(files) / _FUNCTIONS_PER_PROCESS))
    return (Batch(0, program, (), checks, files=files),) * processes


def likely_batches(settings: ResolvedSettings, most: int) -> tuple[Batch, ...]:
    """Guess from the first suite, if that is slow to list because it has to import its tests."""
    sources = settings.sources()[:1]
    if not (sources and _looks_like_python(sources[0])):
        return ()
    _, suite = settings.suites[0]
    if not settings.tools_of(suite):
        return ()
    try:
        candidates = find(sources, os.environ)
    except NotFound:  # The listing will say so.
        return ()
    for found in candidates:
        program = found.program
        if Trait.TAKES_MORE_TESTS in traits(program.kind) and not program.launcher:
            targets = (target.partition("::")[0] for target in program.targets or (".",))
            paths = (Path(program.cwd, target) for target in targets)
            return batches_like(found, paths, settings, most)
    return ()


def with_likely_batches(
    placement: Placement, settings: ResolvedSettings, guess: Guess
) -> Placement:
    """Have each worker on this machine prepare for its share of the first batches."""
    if placement.address or not placement.gpus:
        return placement
    gpus = len(placement.gpus)
    per_gpu = settings.procs_per_gpu or concurrency_for(usable_cores() // gpus)
    batches = guess(settings, per_gpu * gpus)
    share = batches[: math.ceil(len(batches) / gpus)]
    return replace(placement, setup=replace(placement.setup, likely_batches=share))
