"""Divides the tests that the caller has collected among the suites, which then need no listing."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from cudasan_batch.workers.model.test import Group

from .model import Candidate, Collection


def collected_groups(
    found: Candidate, candidates: Sequence[Candidate], collection: Collection
) -> list[Group]:
    """Return a candidate's tests, run by the caller's command with the suite's variables.

    A test belongs to the suite that is nearest above its file, or else to the last.
    """
    origins = {Path(each.origin) for each in candidates}

    @cache
    def origin_of(file: str) -> Path:
        above = (Path(file), *Path(file).parents)
        return next((path for path in above if path in origins), Path(candidates[-1].origin))

    own = Path(found.origin)
    tests = tuple(test for test in collection.tests if origin_of(test.file) == own)
    program = replace(
        found.program, argv=collection.argv, cwd=collection.cwd, targets=collection.targets
    )
    return [Group(found.name, program, tests)] if tests else []
