"""Masks what leaves a worker, so that no name, reason or finding in the driver holds a secret.

Programs run and their output is parsed unmasked. So a secret changes no outcome or fingerprint.
"""

import pickle
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from cudasan_batch.workers.model.attempt import Observation
from cudasan_batch.workers.model.secrets import Secrets, map_texts
from cudasan_batch.workers.model.test import Program, Test
from cudasan_batch.workers.process.batch import Batch, BatchProgress, ProcessResult
from cudasan_batch.workers.suites.listing import Listing
from cudasan_batch.workers.suites.masking import as_listed, masked_groups

_T = TypeVar("_T")


def secrets_of(programs: Sequence[Program], inherited: Mapping[str, str]) -> Secrets:
    words = {word for program in programs for word in (*program.launcher, *program.argv)}
    return Secrets(inherited, *(program.env for program in programs), texts=words)


def masked_listing(listing: Listing, inherited: Mapping[str, str]) -> Listing:
    secrets = secrets_of([group.program for group in listing.groups], inherited)
    groups = masked_groups(listing.groups, secrets)
    return replace(listing, groups=groups, notes=secrets.masked(listing.notes))


class BatchMask:
    """Translates between the driver's view of one batch and its process's."""

    def __init__(self, batch: Batch, inherited: Mapping[str, str]) -> None:
        self.secrets = secrets_of([batch.program], inherited)
        #: The driver's names of the tests, where those differ from the listed ones.
        self._masked_names: dict[str, str] = {}
        tests = self._listed(batch.tests)
        checks = replace(
            batch.checks,
            suppressed=self.secrets.unmasked_where_set(batch.checks.suppressed),
            expected=self.secrets.unmasked_where_set(batch.checks.expected),
        )
        #: The batch as it is run.
        self.batch = replace(batch, tests=tests, checks=checks)

    def _listed(self, tests: Sequence[Test]) -> tuple[Test, ...]:
        listed = tuple(map(as_listed, tests))
        for own, known in zip(listed, tests, strict=True):
            if own.name != known.name:
                self._masked_names[own.name] = known.name
        return listed

    def extend(self, more: Batch) -> Batch:
        """Return a further batch of the same process, as it is run."""
        self.batch = replace(self.batch, files={**self.batch.files, **more.files})
        return replace(self.batch, tests=self._listed(more.tests))

    def progress(self, progress: BatchProgress) -> BatchProgress:
        return self._masked(progress, progress.finished.values(), progress.occurrences)

    def result(self, result: ProcessResult) -> ProcessResult:
        return self._masked(
            result, result.tests.values(), result.occurrences, result.outside, result.late_loss
        )

    def _masked(self, news: _T, tests: Iterable[Observation], *other_parts: object) -> _T:
        """Mask a batch's progress or result.

        Only the parts that hold text are searched, so a clean test costs next to nothing.
        """
        reasons = [each for each in tests if each.reason or each.unchecked_reason]
        searched = pickle.dumps([reasons, other_parts])
        if not (self._masked_names or self.secrets.may_be_in(searched)):
            return news
        names = self._masked_names
        masked: _T = map_texts(news, lambda text: names.get(text) or self.secrets.mask(text))
        return masked
