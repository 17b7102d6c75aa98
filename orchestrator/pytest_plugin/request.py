"""What `pytest --cudasan` asks of a sweep, as far as that is known before pytest has collected."""

import glob
import os
import sys
from collections import Counter
from pathlib import Path

from cudasan_batch.orchestrator.api import SweepRequest
from cudasan_batch.orchestrator.runs.likely import batches_like
from cudasan_batch.orchestrator.settings.loading import SettingsFile, find_settings
from cudasan_batch.orchestrator.settings.resolved import ResolvedSettings
from cudasan_batch.queries.store.location import default_store, holds_store
from cudasan_batch.workers.frameworks.pytests import PYTEST, Pytest
from cudasan_batch.workers.process.batch import Batch
from cudasan_batch.workers.suites.collected import collected_groups
from cudasan_batch.workers.suites.model import Candidate, Collect, Collection
from cudasan_batch.workers.suites.search import find

from .messages import Start


def projects_store() -> Path | str | None:
    usual = default_store(Path.cwd())
    return os.environ.get("CUDASAN_STORE") or (usual if holds_store(usual) else None)


def _suites(path: Path, file: SettingsFile) -> tuple[str, ...]:
    """Return the tables that have pytest's tests in or around a path, and the path for the rest."""
    tables = []
    is_in_a_table = False
    for table in file.parse().suite:
        if not table.path or table.kind not in (None, PYTEST):
            continue
        for match in glob.glob(table.path, root_dir=file.root, recursive=True):
            found = Path(os.path.abspath(os.path.join(file.root, match)))
            holds_path = path.is_relative_to(found)
            if holds_path or (found.is_relative_to(path) and Pytest().claims(found)):
                tables.append(os.path.join(file.root, table.path))
                is_in_a_table = is_in_a_table or holds_path
    return tuple(dict.fromkeys(tables if is_in_a_table else [*tables, str(path)]))


def settings_for(start: Start, collect: Collect) -> ResolvedSettings:
    file = find_settings(None, Path.cwd())
    request = SweepRequest(
        suites=_suites(Path(start.path), file),
        args=start.args,
        tools=(start.tool,) if start.tool else (),
        kind=PYTEST,
        python=sys.executable,
        store=projects_store() or Path(start.scratch, "store"),
        engine="local",
    )
    request.check()
    return ResolvedSettings(request, file, collect)


def _tools_of(found: Candidate, settings: ResolvedSettings) -> list[str]:
    _, suite = settings.suites[found.source]
    return settings.tools_of(suite)


def result_counts(settings: ResolvedSettings, collection: Collection) -> Counter[str]:
    """Return how many results each test will have. Several suites may hold one test."""
    candidates = find(settings.sources(), os.environ)
    results = {
        (test.name, found.name, tool)
        for found in candidates
        for group in collected_groups(found, candidates, collection)
        for test in group.tests
        for tool in _tools_of(found, settings)
    }
    return Counter(test for test, _, _ in results)


def likely_batches(start: Start, settings: ResolvedSettings, most: int) -> tuple[Batch, ...]:
    """Guess the first batches, so that their processes import their libraries while pytest does."""
    found = find(settings.sources(), os.environ)[0]
    if not _tools_of(found, settings):
        return ()
    path = Path(start.path)
    tests = path if path.is_relative_to(found.origin) else Path(found.origin)
    return batches_like(found, [tests], settings, most)
