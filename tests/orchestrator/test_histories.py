"""Seeded random histories of a project, through real git and the real commands.

`pytest tests/orchestrator/test_histories.py --cases 500` runs many more than CI does, and
`--cases 500:1000` runs the next 500. standins/histories/rules.py has what must hold.
"""

from dataclasses import replace

import pytest

from standins.histories import rules
from standins.histories.generator import generate
from standins.histories.graph import Node
from standins.histories.playing import play, reduced
from standins.histories.steps import MAIN, NO_LEAK_CHECK, Fact, Flags, Trait
from standins.marks import slow

SEEDS = [*range(4), *map(slow, range(4, 8))]


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", metafunc.config.getoption("cases") or SEEDS)


def test_no_history_fools_the_gate_or_keeps_an_honest_run_red(seed):
    steps = generate(seed)
    played = play(steps)
    if played.broken:
        heading = f"The history of --cases {seed}:{seed + 1}, without the steps that do not matter:"
        pytest.fail("\n".join([heading, *reduced(steps, played).lines]), pytrace=False)


FIRST = Node(0, frozenset())
SECOND = Node(1, frozenset(), parents=(0,), ancestors=frozenset({0}))
UNRELATED = Node(2, frozenset())
MEMCHECK = Flags(tools=("memcheck",))
OVERRUN = Fact("Unit.Fill", Trait.FAULTY)


def run(commit, *facts, **columns):
    usual = {
        "commit": commit,
        "branch": MAIN,
        "main": commit,
        "facts": frozenset(facts),
        "clean": True,
        "flags": MEMCHECK,
        "complete": True,
        "shown": {"Unit.Fill"} if OVERRUN in facts else set(),
        "code": 0,
        "line": "Passed under memcheck",
        "closed": set(),
    }
    return rules.Run(**usual | columns)


GREEN = run(FIRST)
RED = run(FIRST, OVERRUN, code=1)
PASSED_OVER = run(SECOND, OVERRUN)
ONE_SKIP = Fact("Unit.Fill", Trait.SKIPS)
TWO_SKIPS = (ONE_SKIP, Fact("Unit.Sum", Trait.SKIPS))
TOLD = "Passed under memcheck, but it skips a test or lacks a suite"
UNKNOWN = rules.a_defect_fails_a_run_before_it_is_known
SILENT = rules.less_checking_is_never_silent


@pytest.mark.parametrize(
    ("before", "after", "broken"),
    [
        (RED, PASSED_OVER, None),
        (GREEN, PASSED_OVER, UNKNOWN),
        (replace(RED, code=130), PASSED_OVER, UNKNOWN),
        (replace(RED, clean=False), PASSED_OVER, UNKNOWN),
        (replace(RED, commit=UNRELATED), PASSED_OVER, UNKNOWN),
        (replace(RED, commit=SECOND), PASSED_OVER, UNKNOWN),
        (replace(RED, branch="feature"), replace(PASSED_OVER, branch="feature"), UNKNOWN),
        (GREEN, run(SECOND, complete=False), rules.a_part_proves_only_itself),
        (GREEN, run(SECOND, ONE_SKIP, line=TOLD), None),
        (GREEN, run(SECOND, ONE_SKIP), SILENT),
        (GREEN, run(SECOND, *TWO_SKIPS, line=TOLD), SILENT),
        (GREEN, run(SECOND, Fact("extra", Trait.NOT_BUILT), line=TOLD), SILENT),
        (GREEN, run(SECOND, NO_LEAK_CHECK), SILENT),
        (GREEN, run(SECOND, line="Passed"), SILENT),
        (
            RED,
            run(SECOND, ONE_SKIP, line=TOLD, closed={"Unit.Fill"}),
            rules.less_checking_closes_no_defect,
        ),
        (GREEN, run(SECOND, code=3), rules.an_honest_run_passes),
        (RED, replace(PASSED_OVER, code=1), rules.an_honest_run_passes),
        (RED, run(SECOND, closed={"Unit.Fill"}), None),
        (RED, run(SECOND), rules.an_honest_fix_closes_its_defect),
    ],
)
def test_each_rule_objects_to_a_wrong_answer(before, after, broken):
    objecting = [rule for rule in rules.RULES if any(rule([before], after))]
    assert objecting == ([broken] if broken else [])
