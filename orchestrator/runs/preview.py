"""`--dry-run`: the tests that would run, and how long history says that they will take."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from cudasan_batch.orchestrator.execute.listers import listing_here
from cudasan_batch.orchestrator.plan.candidates import Reason, Why
from cudasan_batch.orchestrator.plan.choice import Choice, Listed, choose
from cudasan_batch.orchestrator.plan.contents import CompiledKernels
from cudasan_batch.orchestrator.plan.pacing import Slices, fits
from cudasan_batch.orchestrator.plan.plan import Plan
from cudasan_batch.orchestrator.plan.timings import estimate_suite, load_history
from cudasan_batch.orchestrator.plan.work import SuiteKey, Work
from cudasan_batch.orchestrator.settings.resolved import ResolvedSettings
from cudasan_batch.queries.read.timings import last_sweep
from cudasan_batch.queries.store.layout import new_run_id
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.model.wording import count, duration, short_commit
from cudasan_batch.workers.suites.listing import Listing, in_order

from .planner import expected_gpus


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
    #: In seconds of a whole GPU.
    estimate_s: float | None = None


@dataclass
class ChosenTest:
    suite: str
    tool: str
    test: str
    #: In seconds of a whole GPU.
    estimate_s: float | None
    reason: str


def _list_here(request: ResolvedSettings) -> list[Listing]:
    request.every_checks()  # Bad settings are reported before any program is started.
    listings = []
    with listing_here(request.sources(), dict(os.environ)) as lister:
        while not lister.done:
            listings += lister.take(wait=0.02)
    return in_order(listings)


def _empty_row(work: Work) -> PlannedSuite:
    options = [f"--{name}={value}" if value else f"--{name}" for name, value in work.checks.options]
    return PlannedSuite(work.suite, work.program.kind, work.tool, sanitizer_args=" ".join(options))


def _rounded_up_to_tenths(seconds: float) -> float:
    # The inner rounding keeps an error of floating point from adding a tenth.
    return math.ceil(round(10 * seconds, 6)) / 10


def _costs_by_suite(store: Store, work: Sequence[Work]) -> dict[SuiteKey, float]:
    """Return the cost of each suite that has a history."""
    histories = load_history(store, {each.key for each in work})
    estimates = {
        key: estimate_suite(history.seconds.values(), history.tunings)
        for key, history in histories.items()
    }
    costs: dict[SuiteKey, float] = {}
    for each in work:
        cost = estimates[each.key].work_cost(each, histories[each.key])
        if cost is not None:
            costs[each.key] = costs.get(each.key, 0) + cost
    return costs


def preview(
    request: ResolvedSettings, store: Store, gpus: int | None
) -> tuple[Plan, list[PlannedSuite], str]:
    """Return the plan of a whole sweep, a row for each suite and tool, and a closing sentence."""
    plan = Plan(request)
    added = plan.add(_list_here(request))
    rows: dict[SuiteKey, PlannedSuite] = {}
    for work in plan.work:
        row = rows.setdefault(work.key, _empty_row(work))
        row.tests += len(work.tests)
        row.timeout_s = max(row.timeout_s or 0, work.checks.timeout)
    for work, _, observed in added.settled:
        row = rows.setdefault(work.key, _empty_row(work))
        if observed.outcome is Outcome.SKIPPED:
            row.skipped += 1
        else:
            row.broken += 1
    for key, cost in _costs_by_suite(store, plan.work).items():
        rows[key].estimate_s = _rounded_up_to_tenths(cost)
    suites = list(rows.values())
    return plan, suites, _forecast(store, suites, gpus)


def _forecast(store: Store, rows: list[PlannedSuite], stated_gpus: int | None) -> str:
    costs = [row.estimate_s for row in rows if row.estimate_s is not None]
    last = last_sweep(store) if costs else None
    if not last:
        return "No estimate: the store has no earlier sweep of these suites."
    gpus = stated_gpus or expected_gpus(last)
    sentence = _estimate_text(last.fixed_seconds, costs, gpus)
    without_history = sum(row.tests for row in rows if row.estimate_s is None)
    if without_history:
        sentence += f", not counting {count(without_history, 'test')} with no history"
    return f"{sentence}."


def _estimate_text(fixed_seconds: float, costs: Iterable[float], gpus: int) -> str:
    seconds = fixed_seconds + sum(costs) / gpus
    return f"Estimate: {duration(seconds)} on {count(gpus, 'GPU')}"


def _tests_that_fit(choice: Choice, seconds: float, gpus: int) -> Iterator[int]:
    tests = choice.tests
    spent = 0.0
    for number in choice.chosen:
        estimate = tests.estimate(number)
        if not fits(estimate, tests.seconds(number) or 0, seconds):
            continue
        cost = tests.cost(number)
        if spent and spent + cost > (seconds - estimate.startup) * gpus:
            return
        spent += cost
        yield number


def _with_fixtures(numbers: list[int], slices: Slices) -> list[int]:
    """Add the fixtures that these tests need, after them."""
    needed = [number for each in slices.with_fixtures(numbers).values() for number in each]
    return list(dict.fromkeys(numbers + needed))


def _chosen_row(choice: Choice, number: int) -> ChosenTest:
    tests = choice.tests
    has_history = tests.seconds(number) is not None
    return ChosenTest(
        suite=tests.work[number].suite,
        tool=tests.work[number].tool,
        test=tests.names[number],
        estimate_s=round(tests.cost(number), 3) if has_history else None,
        reason=str(choice.chosen.get(number, Why(Reason.FIXTURE))),
    )


def preview_choice(
    request: ResolvedSettings, store: Store, run: RunRow, gpus: int | None
) -> tuple[Plan, list[ChosenTest], str]:
    """Return the plan of `--changed` or `--budget`, a row for each test, and a closing text."""
    plan = Plan(request)
    listings = _list_here(request)
    plan.add(listings)
    compiled = CompiledKernels()
    for listing in listings:
        compiled.add(listing)
    groups = [group for listing in listings for group in listing.groups]

    last = last_sweep(store)
    gpus = gpus or expected_gpus(last)
    fixed_seconds = last.fixed_seconds if last else 0
    run = replace(run, run_id=new_run_id(store.path, run.started_at))
    choice = choose(request, Listed(plan.work, groups, compiled.rows()), store, run, gpus)
    plan.note([*compiled.notes, *choice.notes])

    seconds_for_tests = (request.flags.budget or math.inf) - fixed_seconds
    fitting = list(_tests_that_fit(choice, seconds_for_tests, gpus))
    numbers = _with_fixtures(fitting, Slices(plan.work, choice.tests))
    rows = [_chosen_row(choice, number) for number in numbers]

    since = f" since {short_commit(choice.since)}" if choice.since else ""
    text = f"{len(rows):,} of {count(len(choice.tests), 'test')} chosen{since}."
    if rows and all(row.estimate_s is not None for row in rows):
        costs = (choice.tests.cost(number) for number in numbers)
        text += f" {_estimate_text(fixed_seconds, costs, gpus)}."
    elif rows and request.flags.budget:
        text += " Some have no history, so fewer may fit."
    return plan, rows, text
