"""Whether a defect is still there in one checkout's build."""

import math
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import StrEnum

from cudasan_batch.orchestrator.errors import Exit
from cudasan_batch.orchestrator.execute.target import Placement, choose_placement
from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.orchestrator.settings.request import Request
from cudasan_batch.queries.read.defects import Defect
from cudasan_batch.queries.read.reruns import SuiteFindings, tests_of_defect
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import Attribution, FindingRow
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.model.finding import Kind
from cudasan_batch.workers.node.gpus import visible_gpus

from .checkout import Checkout, project_root
from .evidence import Try
from .requests import Choices, Rerun, reruns_of

#: The chance of missing an intermittent defect that the default number of tries accepts.
_MISS = 0.01

_MAX_TRIES = 100

#: These depend on timing, however steady their history.
_RACES, _RACE_TRIES = (Kind.RACE, Kind.STREAM_ORDER), 3


class Answer(StrEnum):
    GONE = "gone"
    STILL_THERE = "still there"
    CANNOT_TELL = "cannot tell"

    @property
    def exit_code(self) -> Exit:
        return {Answer.GONE: Exit.OK, Answer.STILL_THERE: Exit.FINDINGS}.get(self, Exit.UNCHECKED)


class CannotCheck(Exception):
    """This machine can check no build."""


@dataclass
class Verification:
    answer: Answer = Answer.CANNOT_TELL
    tries: int = 0
    #: Why it cannot tell.
    reasons: list[str] = field(default_factory=list)
    shown: tuple[FindingRow, Work] | None = None
    #: Whether the suites are there, and have none of the defect's tests.
    tests_absent: bool = False
    #: What was run, and the other defects that it showed.
    work: list[Work] = field(default_factory=list)
    others: dict[str, FindingRow] = field(default_factory=dict)
    gpus: set[str] = field(default_factory=set)

    def add(self, attempt: Try) -> None:
        self.work += attempt.work
        self.tests_absent &= attempt.lacks_its_tests
        self.gpus.update(row.gpu_name for row in attempt.results if row.gpu_name)
        if attempt.shown and not attempt.elsewhere:
            self.shown = attempt.shown
        else:
            self.reasons = list(dict.fromkeys([*self.reasons, *attempt.doubts()]))
            self.others |= {row.fingerprint: row for row in attempt.findings}


@dataclass(frozen=True, eq=False)
class _Part:
    """Those of a defect's tests that one sweep runs."""

    seen: SuiteFindings
    checkout: Checkout
    rerun: Rerun


class Verifier:
    def __init__(self, store: Store, defect: Defect, choices: Choices) -> None:
        self.defect, self._choices = defect, choices
        known = tests_of_defect(store, defect)
        self._seen = known.suites
        self.home = project_root(choices.cwd)
        rows = [row for seen in self._seen for row in seen.findings]
        #: The share of tries in which it is expected to show.
        self.rate = known.rate
        if not any(row.attribution == Attribution.CONFIRMED or row.is_process_leak for row in rows):
            self.rate /= 2  # Its own sweep tried again, and did not see it.
        needed = math.ceil(math.log(_MISS) / math.log1p(-self.rate)) if self.rate < 1 else 1
        usual = max(min(needed, _MAX_TRIES), _RACE_TRIES if defect.kind in _RACES else 1)
        self.tries = choices.repeat or usual

    @property
    def chance_of_a_miss(self) -> float:
        return (1 - self.rate) ** self.tries

    def _target(self, request: Request) -> tuple[Placement, str | None]:
        """With why its GPUs can show the defect, but not that it is gone."""
        target = replace(choose_placement(request, None, None), in_process=True)
        if target.obstacles:
            raise CannotCheck("; ".join(target.obstacles))
        if self._choices.any_gpu or not (showed := self.defect.gpus):
            return target, None
        gpus = visible_gpus(os.environ.get("CUDA_VISIBLE_DEVICES"))
        if alike := tuple(gpu.uuid for gpu in gpus if gpu.name in showed):
            return replace(target, gpus=alike), None
        kinds = f"it showed on {', '.join(showed)}, and this is {gpus[0].name}"
        return target, f"{kinds} (--any-gpu accepts that)"

    def _try(self, part: _Part) -> Try:
        for request in part.rerun.requests:
            attempt = Try(part.seen, part.checkout, part.rerun.tests)
            try:
                target, attempt.other_gpu = self._target(request)
                attempt.run(request, target)
            except NotFound as error:
                attempt.problems = [str(error)]
            if not attempt.lacks_its_tests:
                break
        return attempt

    def _plan(self, root: str) -> tuple[list[_Part], list[str]]:
        """With the suites that are not here."""
        parts, missing = [], []
        for seen in self._seen:
            checkout = Checkout(root, self.home, seen.run.root or self.home)
            try:
                parts += [
                    _Part(seen, checkout, r) for r in reruns_of(seen, checkout, self._choices)
                ]
            except NotFound as error:
                missing.append(f"{error} (build it, or name it after the fingerprint)")
        return parts, missing

    def verify(self, root: str, on_try: Callable[[int], None] = lambda _: None) -> Verification:
        """`root` is the checkout that has the build. Raises CannotCheck."""
        parts, missing = self._plan(root)
        result = Verification(reasons=missing, tests_absent=not missing)
        while parts and result.tries < self.tries:
            result.tries += 1
            on_try(result.tries)
            for part in list(parts):
                result.add(attempt := self._try(part))
                if result.shown:
                    return replace(result, answer=Answer.STILL_THERE, reasons=[])
                if not attempt.worth_repeating:
                    parts.remove(part)
        # Only evidence makes it gone: a try that left no doubt.
        return result if result.reasons or not result.gpus else replace(result, answer=Answer.GONE)
