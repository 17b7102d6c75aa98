"""The order in which `--vary shapes` spends a budget. Tests are known by their numbers."""

import random
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import replace

from cudasan_batch.queries.history.branches import base_runs
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.frameworks.registry import function_of
from cudasan_batch.workers.model.variation import ordinary_label

from .candidates import Candidates, Reason, Why


def runs_so_far(store: Store, run: RunRow) -> list[RunRow]:
    """Return a run's base, followed by the other earlier runs of its label and its branch."""
    base = base_runs(store, run, retries=True)
    base_ids = {each.run_id for each in base}
    own = [
        each
        for each in store.runs
        if (each.label, each.git_branch) == (run.label, run.git_branch)
        and each.run_id < run.run_id
        and each.run_id not in base_ids
        and not each.on_main
    ]
    return base + own


def ordinary_runs(store: Store, varied: RunRow) -> list[RunRow]:
    """Return the runs that a varied run would follow without `--vary`."""
    return runs_so_far(
        store, replace(varied, label=ordinary_label(varied.label, varied.vary or ""))
    )


def by_fewest_shapes(
    tests: Candidates, shapes: Mapping[tuple[str, str], int], seed: int
) -> dict[int, Why]:
    """Put open defects first, and then one case of each function before any has a second.

    Within a round, the test whose kernel has the fewest `shapes` comes first. A case without
    a record takes the least of its function's, and a function without any counts as having none.
    """
    functions = []
    recorded: dict[object, list[int]] = defaultdict(list)
    for work, name in zip(tests.work, tests.names, strict=True):
        function = (work.key, function_of(work.program, work.tests[name]))
        functions.append(function)
        if (work.suite, name) in shapes:
            recorded[function].append(shapes[work.suite, name])
    least = {function: min(counts) for function, counts in recorded.items()}

    def need(number: int) -> tuple[int, bool]:
        own = shapes.get((tests.work[number].suite, tests.names[number]))
        fewest = least.get(functions[number], 0) if own is None else own
        return fewest, bool(tests.last.checked[number])

    # Only a test with parameters has sizes, and pytest puts those in brackets.
    numbers = [number for number, name in enumerate(tests.names) if name.endswith("]")]
    random.Random(seed).shuffle(numbers)
    numbers.sort(key=need)
    cases_so_far: Counter[object] = Counter()
    rounds = {}
    for number in numbers:
        cases_so_far[functions[number]] += 1
        rounds[number] = cases_so_far[functions[number]]
    numbers.sort(key=rounds.__getitem__)
    chosen = {each: Why(Reason.OPEN_DEFECT) for each in numbers if tests.last.has_open_defect[each]}
    return chosen | {each: Why(Reason.SHAPES) for each in numbers if each not in chosen}
