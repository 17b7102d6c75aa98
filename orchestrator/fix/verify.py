"""Tells whether a defect is still there in one checkout's build."""

import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum

from cudasan_batch.orchestrator.errors import Exit
from cudasan_batch.orchestrator.execute.placement import Placement, choose_placement
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.orchestrator.settings.request import SweepRequest
from cudasan_batch.queries.read.defects import Defect
from cudasan_batch.queries.read.reruns import DefectInSuite, DefectTests, tests_of_defect
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import Attribution, FindingRow
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.model.finding import Kind
from cudasan_batch.workers.model.secrets import MissingSecret, Secrets
from cudasan_batch.workers.node.gpus import visible_gpus
from cudasan_batch.workers.sanitizer.checks import Checks

from .checkout import Checkout, project_root
from .doubts import doubts_about
from .evidence import Evidence, Sighting, gather_evidence
from .request import DefectSettings, checks_for_defect
from .suites import requests_for

#: The default number of tries accepts this chance of missing a defect that comes and goes.
_ACCEPTED_MISS = 0.01

_MAX_TRIES = 100

#: These depend on timing, however steadily they have shown.
_RACES = (Kind.RACE, Kind.STREAM_ORDER)
_MIN_TRIES_OF_A_RACE = 3


class Answer(StrEnum):
    GONE = "gone"
    STILL_THERE = "still there"
    CANNOT_TELL = "cannot tell"

    @property
    def exit_code(self) -> Exit:
        codes = {
            Answer.GONE: Exit.OK,
            Answer.STILL_THERE: Exit.FINDINGS,
            Answer.CANNOT_TELL: Exit.UNCHECKED,
        }
        return codes[self]


class CannotCheck(Exception):
    """No build can be checked here, since a GPU, the sanitizer or a secret is missing."""


@dataclass
class Verification:
    """What all tries of one build showed."""

    tries: int = 0
    sighting: Sighting | None = None
    #: Why the defect may be there although it did not show.
    doubts: list[str] = field(default_factory=list)
    #: Whether the suites are there, and have none of the defect's tests.
    lacks_the_tests: bool = False
    #: The doubts which say that a test ran, and did not launch the defect's kernel.
    missing_launches: set[str] = field(default_factory=set)
    launches_unknown: bool = False
    work: list[Work] = field(default_factory=list)
    #: The models of GPU that ran a test.
    gpus: set[str] = field(default_factory=set)
    other_defects: dict[str, FindingRow] = field(default_factory=dict)

    @property
    def answer(self) -> Answer:
        if self.sighting:
            return Answer.STILL_THERE
        return Answer.GONE if self.gpus and not self.doubts else Answer.CANNOT_TELL

    @property
    def lacks_the_launches(self) -> bool:
        """Whether the only doubt is that tests did not launch the defect's kernel."""
        return bool(self.doubts) and self.missing_launches.issuperset(self.doubts)

    def add(self, evidence: Evidence, placement_doubts: Sequence[str]) -> None:
        self.work += evidence.work
        self.lacks_the_tests &= evidence.lacks_the_tests
        self.gpus.update(row.gpu_name for row in evidence.results if row.gpu_name)
        if evidence.sighting and not evidence.foreign_path:
            self.sighting = evidence.sighting
            self.doubts = []
            return
        doubts = [*self.doubts, *doubts_about(evidence), *placement_doubts]
        self.doubts = list(dict.fromkeys(doubts))
        self.missing_launches.update(evidence.missing_launches)
        self.launches_unknown |= evidence.launches_unknown
        self.other_defects |= {row.fingerprint: row for row in evidence.findings}


def _expected_rate(tests: DefectTests) -> float:
    """Estimate the share of tries in which a defect shows.

    The rate is halved if the defect's own sweep tried again, and did not see it.
    """
    rows = [row for suite in tests.suites for row in suite.findings]
    repeated = any(row.attribution == Attribution.CONFIRMED or row.is_process_leak for row in rows)
    return tests.rate if repeated else tests.rate / 2


def usual_tries(kind: str, rate: float) -> int:
    """Return how often to try a defect that shows in this share of tries."""
    needed = math.ceil(math.log(_ACCEPTED_MISS) / math.log1p(-rate)) if rate < 1 else 1
    least = _MIN_TRIES_OF_A_RACE if kind in _RACES else 1
    return max(least, min(needed, _MAX_TRIES))


class Verifier:
    """Tries builds for one defect. `flags` holds what the user says about how to run its tests."""

    def __init__(
        self,
        store: Store,
        defect: Defect,
        flags: SweepRequest,
        *,
        repeat: int | None = None,
        any_gpu: bool = False,
    ) -> None:
        tests = tests_of_defect(store, defect)
        self.defect = defect
        #: The root of the user's own checkout.
        self.home = project_root(flags.cwd)
        #: The share of tries in which the defect is expected to show.
        self.rate = _expected_rate(tests)
        self.tries = repeat or usual_tries(defect.kind, self.rate)
        self._suites = tests.suites
        self._flags = flags
        self._any_gpu = any_gpu

    @property
    def chance_of_a_miss(self) -> float:
        return (1 - self.rate) ** self.tries

    def secrets(self, *commands: str) -> Secrets:
        """Return the secrets that the tries, or these shell commands, may give away."""
        flags = self._flags
        files = [
            self._checkout(self.home, suite).settings(suite.run, flags.cwd, flags.config)
            for suite in self._suites
        ]
        stated = [env for file in files for env in file.parse().environments]
        texts = [*commands, *flags.suites, *(file.text for file in files)]
        return Secrets(os.environ, *stated, texts=texts)

    def _checkout(self, root: str, suite: DefectInSuite) -> Checkout:
        return Checkout(root=root, home=self.home, swept=suite.run.root or self.home)

    def verify(self, root: str, on_try: Callable[[int], None] = lambda _: None) -> Verification:
        """Try the build in the checkout at `root`. Raises CannotCheck."""
        requests, missing = self._requests(root)
        result = Verification(doubts=missing, lacks_the_tests=not missing)
        while requests and result.tries < self.tries:
            result.tries += 1
            on_try(result.tries)
            for request in list(requests):
                evidence, placement_doubts = self._try(request)
                result.add(evidence, placement_doubts)
                if result.sighting:
                    return result
                if not evidence.is_worth_repeating:
                    requests.remove(request)
        return result

    def _requests(self, root: str) -> tuple[list[DefectSettings], list[str]]:
        """Return the sweeps that make up one try, and a sentence for each suite that is missing."""
        requests = []
        missing = []
        for suite in self._suites:
            try:
                requests += requests_for(suite, self._checkout(root, suite), self._flags)
            except MissingSecret as error:
                raise CannotCheck(str(error)) from None
            except NotFound as error:
                missing.append(f"{error} (build it, or name it after the fingerprint)")
        return requests, missing

    def _try(self, request: DefectSettings) -> tuple[Evidence, list[str]]:
        try:
            placement, doubts = self._place(request)
        except NotFound as error:
            return Evidence(request, problems=[str(error)]), []
        evidence = gather_evidence(request, placement)
        if evidence.lacks_the_tests and request.fallback:
            return self._try(request.fallback)
        return evidence, doubts

    def _place(self, request: DefectSettings) -> tuple[Placement, list[str]]:
        """Choose the GPUs, and say if they can show the defect but not that it is gone."""
        placement = replace(choose_placement(request, None, None), in_process=True)
        if placement.obstacles:
            raise CannotCheck("; ".join(placement.obstacles))
        if placement.sanitizer:  # It may lack an option that the sweep's sanitizer had.
            defect = request.defect
            placement.sanitizer.flags(checks_for_defect(Checks(defect.first.tool), defect))
        models = self.defect.gpus
        if self._any_gpu or not models:
            return placement, []
        gpus = visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
        of_those_models = tuple(gpu.uuid for gpu in gpus if gpu.name in models)
        if of_those_models:
            return replace(placement, gpus=of_those_models), []
        difference = f"it showed on {', '.join(models)}, and this is {gpus[0].name}"
        return placement, [f"{difference} (--any-gpu accepts that)"]
