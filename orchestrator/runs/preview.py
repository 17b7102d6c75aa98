"""`--dry-run`: the tests that would run, and how long history says that they will take."""

import math
import os
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, replace

from cudasan_batch.orchestrator.execute.listers import listing_here
from cudasan_batch.orchestrator.plan.candidates import Reason, Why
from cudasan_batch.orchestrator.plan.choice import Choice, Listed, choose
from cudasan_batch.orchestrator.plan.contents import CompiledKernels
from cudasan_batch.orchestrator.plan.pacing import Slices, fits
from cudasan_batch.orchestrator.plan.plan import Plan
from cudasan_batch.orchestrator.plan.timings import SuiteHistory, load_history, rate_of
from cudasan_batch.orchestrator.plan.work import SuiteKey, Work
from cudasan_batch.orchestrator.settings.request import Request
from cudasan_batch.queries.read.timings import last_sweep
from cudasan_batch.queries.store.layout import new_run_id
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.model.wording import count, duration
from cudasan_batch.workers.suites.listing import Listing


@dataclass
class PlannedSuite:
    suite: str
    kind: str
    tool: str
    tests: int = 0
    skipped: int = 0
    broken: int = 0
    timeout_s: float | None = None
    sanitizer_args: str = ""
    estimate_s: float | None = None


def _seconds(work: Work, history: SuiteHistory) -> float | None:
    """On one GPU of the model that it last ran on."""
    if not (history.seconds and history.tunings):
        return None
    rate, usual = rate_of(history.tunings), statistics.fmean(history.seconds.values())
    weights = [history.seconds.get(test, usual) for test in work.tests]
    seconds = sum(weights) * rate.gpu_seconds
    # A test that has a process to itself was timed with its start.
    alone = work.isolate or len(weights) == 1
    return max(seconds, len(weights) * rate.start_cost) if alone else seconds + rate.start_cost


def list_here(request: Request) -> list[Listing]:
    request.every_checks()
    listings = []
    with listing_here(request.sources(), dict(os.environ)) as lister:
        while not lister.done:
            listings += lister.take(wait=0.02)
    return sorted(listings, key=lambda each: each.index)


def preview(
    request: Request, store: Store, gpus: int | None
) -> tuple[Plan, list[PlannedSuite], str]:
    plan, rows = Plan(request), dict[SuiteKey, PlannedSuite]()
    part = plan.add(list_here(request))
    histories = load_history(store, {work.key for work in plan.work})

    def row_of(work: Work) -> PlannedSuite:
        options = (
            f"--{name}" + (f"={value}" if value else "") for name, value in work.checks.options
        )
        new = PlannedSuite(
            work.suite, work.program.kind, work.tool, sanitizer_args=" ".join(options)
        )
        return rows.setdefault(work.key, new)

    for work in plan.work:
        row = row_of(work)
        row.tests += len(work.tests)
        row.timeout_s = max(row.timeout_s or 0, work.checks.timeout)
        if (seconds := _seconds(work, histories[work.key])) is not None:
            row.estimate_s = (row.estimate_s or 0) + seconds
    for row in rows.values():
        row.estimate_s = row.estimate_s and math.ceil(round(10 * row.estimate_s, 6)) / 10
    for work, _, observed in part.settled:
        row_of(work).skipped += observed.outcome is Outcome.SKIPPED
        row_of(work).broken += observed.outcome is not Outcome.SKIPPED
    return plan, list(rows.values()), _forecast(store, list(rows.values()), gpus)


def _forecast(store: Store, rows: list[PlannedSuite], gpus: int | None) -> str:
    known = [row.estimate_s for row in rows if row.estimate_s is not None]
    if not known or not (last := last_sweep(store)):
        return "No estimate: the store has no earlier sweep of these suites."
    gpus = gpus or max(1, last.gpus)
    unknown = sum(row.tests for row in rows if row.estimate_s is None)
    apart = f", not counting {count(unknown, 'test')} with no history" if unknown else ""
    seconds = last.fixed_seconds + sum(known) / gpus
    return f"Estimate: {duration(seconds)} on {gpus} GPU{'s' * (gpus > 1)}{apart}."


@dataclass
class ChosenTest:
    suite: str
    tool: str
    test: str
    #: Of a whole GPU.
    estimate_s: float | None
    reason: str


def _within(choice: Choice, seconds: float, gpus: int) -> Iterator[int]:
    tests, spent = choice.tests, 0.0
    for number in choice.chosen:
        rate = tests.rate(tests.work[number])
        if fits(rate, tests.seconds(number) or 0, seconds):
            if spent and spent + tests.cost(number) > (seconds - rate.startup) * gpus:
                return
            spent += tests.cost(number)
            yield number


def preview_choice(
    request: Request, store: Store, run: RunRow, gpus: int | None
) -> tuple[Plan, list[ChosenTest], str]:
    plan, compiled, listings = Plan(request), CompiledKernels(), list_here(request)
    plan.add(listings)
    for listing in listings:
        compiled.add(listing)
    last = last_sweep(store)
    gpus, fixed = gpus or max(1, last.gpus if last else 1), last.fixed_seconds if last else 0
    listed = Listed(plan.work, [g for each in listings for g in each.groups], compiled.rows())
    run = replace(run, run_id=new_run_id(store.path, run.started_at))
    tests = (choice := choose(request, listed, store, run, gpus)).tests
    plan.note([*compiled.notes, *choice.notes])
    numbers = dict.fromkeys(_within(choice, (request.flags.budget or math.inf) - fixed, gpus))
    needed = Slices(plan.work, tests).with_fixtures(numbers)
    numbers |= dict.fromkeys(number for each in needed.values() for number in each)
    rows = [
        ChosenTest(
            *tests.work[number].key,
            tests.names[number],
            round(tests.cost(number), 3) if tests.seconds(number) else None,
            str(choice.chosen.get(number) or Why(Reason.FIXTURE)),
        )
        for number in numbers
    ]
    since = f" since {choice.since[:10]}" if choice.since else ""
    said = f"{len(rows):,} of {count(len(tests), 'test')} chosen{since}."
    if rows and all(row.estimate_s is not None for row in rows):
        seconds = fixed + sum(map(tests.cost, numbers)) / gpus
        said += f" Estimate: {duration(seconds)} on {count(gpus, 'GPU')}."
    elif rows and request.flags.budget:
        said += " Some have no history, so fewer may fit."
    return plan, rows, said
