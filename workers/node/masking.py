"""Masks what leaves a worker, so that no name, reason or finding in the driver holds a secret.

Programs run and their output is parsed unmasked. So a secret changes no outcome or fingerprint.
"""

import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from cudasan_batch.workers.model.attempt import Observation
from cudasan_batch.workers.model.secrets import Secrets, map_texts
from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.process.batch import Batch, BatchProgress, ProcessResult
from cudasan_batch.workers.suites.listing import Listing
from cudasan_batch.workers.suites.masking import as_listed, masked_groups

_T = TypeVar("_T")


def secrets_of(programs: Sequence[Program], inherited: Mapping[str, str]) -> Secrets:
    words = {word for program in programs for word in program.argv}
    return Secrets(inherited, *(program.env for program in programs), texts=words)


def masked_listing(listing: Listing, inherited: Mapping[str, str]) -> Listing:
    secrets = secrets_of([group.program for group in listing.groups], inherited)
    groups = masked_groups(listing.groups, secrets)
    return replace(listing, groups=groups, notes=secrets.masked(listing.notes))


class BatchMask:
    """Translates between the driver's view of one batch and its process's."""

    def __init__(self, batch: Batch, inherited: Mapping[str, str]) -> None:
        self.secrets = secrets_of([batch.program], inherited)
        tests = tuple(map(as_listed, batch.tests))
        self._has_masked_names = tests != batch.tests
        checks = replace(
            batch.checks,
            suppressed=self.secrets.unmasked_where_set(batch.checks.suppressed),
            expected=self.secrets.unmasked_where_set(batch.checks.expected),
        )
        #: The batch as it is run.
        self.batch = replace(batch, tests=tests, checks=checks)
        self._drivers_tests = batch.tests

    def progress(self, progress: BatchProgress) -> BatchProgress:
        return self._masked(progress, progress.finished.values(), progress.occurrences)

    def result(self, result: ProcessResult) -> ProcessResult:
        return self._masked(result, result.tests.values(), result.occurrences, result.outside)

    def _masked(self, news: _T, tests: Iterable[Observation], *other_parts: object) -> _T:
        """Only the parts that hold text are searched, so a clean test costs next to nothing."""
        reasons = [each for each in tests if each.reason or each.unchecked_reason]
        searched = pickle.dumps([reasons, other_parts])
        if not (self._has_masked_names or self.secrets.may_be_in(searched)):
            return news
        pairs = zip(self.batch.tests, self._drivers_tests, strict=True)
        names = {listed.name: known.name for listed, known in pairs}
        masked: _T = map_texts(news, lambda text: names.get(text) or self.secrets.mask(text))
        return masked
