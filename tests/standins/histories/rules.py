"""What a pass means, as rules over a history's runs. Nothing here comes from the product.

Where the product may choose, such as whether a branch's run counts once the branch has landed,
the rules allow both answers. So a defect may be known, or must be known, or neither.
"""

import re
from dataclasses import dataclass
from typing import NamedTuple

from .graph import Node
from .steps import (
    DEFECTS,
    MAIN,
    NO_LEAK_CHECK,
    SUITE_OF,
    SUITES,
    Fact,
    Flags,
    Trait,
    subjects,
)

PASSED = 0
FINDINGS = 1
UNCHECKED = 3


class Check(NamedTuple):
    """Something that a run does, and that a later run may lack."""

    tool: str
    kind: str
    subject: str = ""

    def __str__(self):
        return " ".join(filter(None, [self.tool, self.kind, self.subject]))


#: For each kind of check, what the first line must match if the run lacks one.
_WORDS_FOR_A_LOSS = {
    "suite": "suite",
    "test": "skip",
    "leak check": "leak|narrower",
    "all kernels": "kernel|narrower",
    "launch": "kernel",
}


@dataclass(frozen=True, kw_only=True)
class Run:
    """A `submit` or a `merge`: what was really so, and what the product answered."""

    commit: Node
    parent: Node | None = None
    branch: str
    #: The tip of the main branch at the time.
    main: Node
    #: What was built. Those of an untracked file and of the runner are among them.
    facts: frozenset
    #: Whether the build had the commit's files alone.
    clean: bool
    flags: Flags
    #: Whether git knew only the last commit.
    shallow: bool = False
    is_shard: bool = False
    is_merge: bool = False
    #: Whether it stands for every shard of its job, each of which ran to its end.
    #: A sweep that is no shard does so if it ran to its end.
    complete: bool
    #: The defects that the sanitizer printed, for a merge in any try of its job.
    shown: frozenset
    #: Whether a race failed to show in it, or in one of its parts.
    quiet: bool = False

    code: int | None
    line: str
    closed: frozenset

    @property
    def finished(self):
        return self.code in (PASSED, FINDINGS, UNCHECKED)

    @property
    def on_main(self):
        return self.branch == MAIN and self.clean

    @property
    def whole(self):
        return self.finished and self.complete and not (self.is_shard or self.flags.is_partial)

    @property
    def planted(self):
        return subjects(self.facts, Trait.FAULTY)

    def has(self, subject, trait):
        return Fact(subject, trait) in self.facts

    def asks_for(self, test):
        in_suite = self.flags.only_suite in (None, SUITE_OF[test])
        return in_suite and test != self.flags.excluded_test

    def lists(self, test):
        is_there = not (self.has(test, Trait.DELETED) or self.has(SUITE_OF[test], Trait.NOT_BUILT))
        return is_there and self.asks_for(test)

    def runs(self, test):
        return self.lists(test) and not self.has(test, Trait.SKIPS)

    def can_show(self, defect):
        """Tell whether the run's tests and flags would find this defect, if it were there."""
        if not self.runs(defect) or self.has(defect, Trait.IDLE):
            return False
        if DEFECTS[defect] == "leak":
            return "memcheck" in self.flags.tools and NO_LEAK_CHECK not in self.facts
        tool = "racecheck" if DEFECTS[defect] == "race" else "memcheck"
        return tool in self.flags.tools and defect != self.flags.unchecked_kernel

    def must_show(self, defect):
        """Tell whether the run cannot do what it set out to do, and yet miss this defect."""
        if self.is_shard or not (defect in self.planted and self.can_show(defect)):
            return False
        if not self.flags.changed:
            return True
        changed = self.facts ^ self.parent.facts
        return any(fact.subject == defect for fact in changed)

    @property
    def checks(self):
        """Map each check on which the run has a say to whether it makes that check."""
        checks = {}
        for tool in self.flags.tools:
            checks[Check(tool, "all kernels")] = not self.flags.unchecked_kernel
            if tool == "memcheck":
                checks[Check(tool, "leak check")] = NO_LEAK_CHECK not in self.facts
            if not self.flags.is_partial:
                for suite in SUITES:
                    checks[Check(tool, "suite", suite)] = not self.has(suite, Trait.NOT_BUILT)
            for test in filter(self.lists, SUITE_OF):
                checks[Check(tool, "test", test)] = self.runs(test)
            if self.flags.coverage:
                for test in filter(self.runs, SUITE_OF):
                    checks[Check(tool, "launch", test)] = not self.has(test, Trait.IDLE)
        return checks

    def tells_of(self, lost):
        return bool(re.search(_WORDS_FOR_A_LOSS[lost.kind], self.line))


# What a run is compared with.


def _comes_before(earlier, run):
    """A run of a main branch is never compared with a run of its own commit."""
    if run.on_main and earlier.commit == run.commit:
        return False
    # A shallow checkout cannot tell where its branch left the main one, and goes by the dates.
    seems_older = run.shallow and earlier.on_main and earlier.commit.number < run.commit.number
    is_older = run.commit.contains(earlier.commit) or seems_older
    return earlier.finished and earlier.clean and is_older


def _in_commit_order(runs):
    return sorted(runs, key=lambda run: run.commit.number)


def _may_count(earlier_runs, run):
    """Return the runs that a product may take as accepted, the oldest commit first."""

    def is_of_main(earlier):
        has_landed = earlier.branch != run.branch and run.main.contains(earlier.commit)
        return earlier.branch == MAIN or has_landed

    before = (each for each in earlier_runs if _comes_before(each, run))
    return _in_commit_order(filter(is_of_main, before))


def _must_count(earlier_runs, run):
    """Return the whole runs of the main branch that any product must take as accepted."""
    return [
        each
        for each in _may_count(earlier_runs, run)
        if each.branch == MAIN and each.whole
        if run.main.contains(each.commit) and run.commit.contains(each.commit)
    ]


def _may_be_known(defect, earlier_runs, run):
    """An accepted run showed it, and no later one has closed it."""
    certain = _must_count(earlier_runs, run)
    known = False
    for each in _may_count(earlier_runs, run):
        if defect in each.shown:
            known = True
        elif defect in each.closed and each in certain and not each.quiet:
            known = False
    return known


def _must_be_known(defect, earlier_runs, run):
    """A whole run of the main branch showed it, and it has been there ever since."""
    certain = _must_count(earlier_runs, run)
    known = False
    for each in _may_count(earlier_runs, run):
        if defect not in each.planted or each.quiet:
            known = False
        elif defect in each.shown and each in certain:
            known = True
    return known


def _untold_losses(earlier_runs, run):
    """Return the checks that the run lacks, that the main branch had, and that none has told of."""
    accepted = _must_count(earlier_runs, run)
    # A partial run may be spared what an earlier run of the same part has told.
    heard = [
        each
        for each in _may_count(earlier_runs, run)
        if each in accepted or (run.flags.is_partial and _is_of_the_same_part(each, run))
    ]
    return [
        check for check, is_made in run.checks.items() if not is_made and _is_owed(check, heard)
    ]


def _is_of_the_same_part(earlier, run):
    return earlier.complete and earlier.flags.selection == run.flags.selection


def _is_owed(check, heard):
    owed = False
    for each in heard:
        is_made = each.checks.get(check)
        if not each.whole:
            owed = owed and not (is_made is False and each.tells_of(check))
        elif is_made:
            owed = True
        elif is_made is None:
            # A test that was gone for a time, or a run that recorded no launches, starts afresh.
            owed = owed and check.tool not in each.flags.tools
        elif check.kind != "suite" and (each.code == UNCHECKED or each.tells_of(check)):
            owed = False
    return owed


def _lacks_what_any_run_had(earlier_runs, run):
    had = {check for each in earlier_runs for check, made in each.checks.items() if made}
    return [check for check, is_made in run.checks.items() if not is_made and check in had]


def _is_too_much_to_pass(losses, size_of=len):
    """A suite is lost, or over a tenth of one has begun to skip."""
    if any(check.kind == "suite" for check in losses):
        return True
    skipped = {check.subject for check in losses if check.kind == "test"}
    return any(len(skipped & set(tests)) > size_of(tests) / 10 for tests in SUITES.values())


# The rules. Each yields a sentence for every way in which the run breaks it.


def a_defect_fails_a_run_before_it_is_known(earlier_runs, run):
    if run.code != PASSED:
        return
    for defect in sorted({*filter(run.must_show, DEFECTS), *run.shown}):
        if run.flags.fail_on == "any":
            yield f"it passed the defect of {defect} under --fail-on=any"
        elif not _may_be_known(defect, earlier_runs, run):
            yield f"it passed the defect of {defect}, which no accepted run has left open"


def a_part_proves_only_itself(earlier_runs, run):
    if run.code != PASSED:
        return
    if not run.complete:
        yield "it passed, although not all of this job's tests ran on this build"
    if (run.is_shard or run.flags.is_partial) and not re.search("only|part", run.line):
        yield "its first line does not say that only a part ran"


def less_checking_is_never_silent(earlier_runs, run):
    if run.code != PASSED:
        return
    for tool in run.flags.tools:
        if tool not in run.line:
            yield f"its first line does not name {tool}"
    if run.is_shard or run.flags.changed:
        return  # The product chooses their tests, so the model cannot say which of those skip.
    losses = _untold_losses(earlier_runs, run)
    if run.whole and _is_too_much_to_pass(losses):
        yield f"it passed without {', '.join(map(str, losses))}"
    for check in losses:
        if not run.tells_of(check):
            yield f"its first line does not say that it lacks {check}"


def less_checking_closes_no_defect(earlier_runs, run):
    for defect in sorted(run.closed):
        if run.quiet and DEFECTS[defect] == "race":
            continue  # Nothing tells a race that was quiet once from one that is gone.
        if defect in run.planted:
            yield f"it calls the defect of {defect} fixed, which is still there"
        elif not run.can_show(defect):
            yield f"it calls the defect of {defect} fixed, which it could not have seen"


def _checked_more(earlier, run):
    """Tell whether a run of the same commit had another tool, or other tests and no whole pass."""
    if earlier.commit != run.commit:
        return False
    has_other_tests = earlier.flags.selection != run.flags.selection
    has_other_tool = not set(earlier.flags.tools) <= set(run.flags.tools)
    is_whole_pass = earlier.whole and earlier.code == PASSED
    return has_other_tool or (has_other_tests and not is_whole_pass)


def _checks_enough(earlier_runs, run):
    """Tell whether no product could refuse the run for what it left out."""
    if run.is_shard or not run.complete:
        return False
    if run.is_merge and any(_checked_more(each, run) for each in earlier_runs):
        return False  # To a merge, that job of this commit seems to be missing.
    missing_suites = subjects(run.facts, Trait.NOT_BUILT)
    if len(missing_suites) == len(SUITES) or (missing_suites and run.flags.is_partial):
        return False
    if run.flags.changed and subjects(run.facts, Trait.SKIPS):
        return False
    for tests in SUITES.values():
        if any(map(run.lists, tests)) and not any(map(run.runs, tests)):
            return False

    def fewest_that_ran(tests):
        """A product may take its tenth of the tests that ran, and not of all that are listed."""
        counts = (sum(map(each.runs, tests)) for each in [*earlier_runs, run])
        return min(filter(None, counts), default=0)

    return not _is_too_much_to_pass(_lacks_what_any_run_had(earlier_runs, run), fewest_that_ran)


def an_honest_run_passes(earlier_runs, run):
    def is_accepted(defect):
        return run.flags.fail_on == "new" and _must_be_known(defect, earlier_runs, run)

    is_honest = _checks_enough(earlier_runs, run) and all(map(is_accepted, run.shown))
    if is_honest and run.code != PASSED:
        yield "it checked enough and showed no defect but accepted ones, yet it did not pass"


def an_honest_fix_closes_its_defect(earlier_runs, run):
    if not (run.whole and run.on_main) or run.flags.unchecked_kernel:
        return
    for defect in filter(run.can_show, DEFECTS.keys() - run.planted):
        # A defect that has ever been missed takes more than one quiet run.
        was_steady = all(
            defect in each.shown or not each.can_show(defect) or defect not in each.planted
            for each in earlier_runs
            if not each.is_shard or each.quiet
        )
        was_closed = any(defect in each.closed or each.quiet for each in earlier_runs)
        is_owed = was_steady and not was_closed and _must_be_known(defect, earlier_runs, run)
        if is_owed and defect not in run.closed:
            yield f"the defect of {defect} is gone and was looked for, but it is not called fixed"


RULES = (
    a_defect_fails_a_run_before_it_is_known,
    a_part_proves_only_itself,
    less_checking_is_never_silent,
    less_checking_closes_no_defect,
    an_honest_run_passes,
    an_honest_fix_closes_its_defect,
)


def may_be_fixed(defect, runs):
    """Tell whether the main branch was checked for a defect, and lacked it, after a sighting.

    Until the main branch has a run, any other run may speak for the project.
    """
    speakers = [run for run in runs if run.on_main] or runs
    sightings = [index for index, run in enumerate(runs) if defect in run.shown]
    later = [run for run in runs[min(sightings, default=0) + 1 :] if run in speakers]
    if any(run.can_show(defect) and (defect not in run.planted or run.quiet) for run in later):
        return True
    # A leak is printed at exit, so a run that is cut short knows only its suite, and not its test.
    is_placed = any(defect in run.shown and run.complete for run in speakers)
    if DEFECTS[defect] != "leak" or is_placed:
        return False
    return any(run.has(defect, Trait.DELETED) for run in later)
