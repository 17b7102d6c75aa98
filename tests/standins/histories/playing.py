"""Plays a history against the product, holds each run to the rules, and tells what happened."""

import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path

from .checkout import Checkout, InternalError
from .graph import Graph
from .rules import RULES, Run, may_be_fixed
from .steps import MAIN, SHARDS, Ending, Fact, ForcePush, Job, Trait


@dataclass
class Played:
    runs: list = field(default_factory=list)
    #: Each step and what came of it, for a person to read.
    lines: list = field(default_factory=list)
    #: The names of the rules that were broken.
    broken: list = field(default_factory=list)

    def object_to(self, rule, sentence):
        self.broken.append(rule)
        self.lines.append(f"      WRONG: {sentence} ({rule})")

    def add(self, what, run):
        answer = "" if run.code is None else f": exit {run.code:d}, {run.line!r}"
        self.lines.append(f"    {what}{answer}")
        if run.shown:
            self.lines.append(f"      the sanitizer showed {', '.join(sorted(run.shown))}")
        if run.closed:
            self.lines.append(f"      it calls fixed {', '.join(sorted(run.closed))}")
        for rule in RULES:
            for sentence in rule(self.runs, run):
                self.object_to(rule.__name__, sentence)
        self.runs.append(run)


def _play_job(job, graph, checkout, played):
    if not graph.parent:  # Nothing has changed yet.
        job = replace(job, flags=replace(job.flags, changed=False))
    played.lines.append(f"  {job}")
    committed = graph.head.facts
    untracked = {Fact(job.untracked, Trait.FAULTY)} - committed if job.untracked else set()

    def run_of(answer, **truth):
        return Run(
            commit=graph.head,
            parent=graph.parent,
            branch=graph.branch,
            main=graph.tips[MAIN],
            facts=committed | job.mishaps | untracked,
            clean=not untracked,
            flags=job.flags,
            shallow=job.shallow,
            code=answer.code,
            line=answer.line,
            closed=answer.closed,
            **truth,
        )

    shown = frozenset()
    finished_shards = set()
    for attempt in job.tries:
        if attempt.resumes and finished_shards:
            break
        answer = checkout.submit(job.flags, attempt)
        shown |= answer.printed
        if not answer.cut_short:
            finished_shards.add(attempt.shard)
        run = run_of(
            answer,
            is_shard=job.sharded,
            complete=not answer.cut_short,
            shown=shown if attempt.resumes else answer.printed,
            quiet=attempt.quiet,
        )
        played.add(attempt if answer.cut_short else replace(attempt, ending=Ending.FINISHES), run)
    if job.sharded:
        quiet = any(each.quiet for each in job.tries)
        answer = checkout.merge(graph)
        complete = len(finished_shards) == SHARDS
        merged = run_of(answer, is_merge=True, complete=complete, shown=shown, quiet=quiet)
        played.add("merge", merged)


def _check_what_the_store_calls_fixed(checkout, played):
    """The question is costly, so it is asked only if some answer would be wrong."""
    shown = {defect for run in played.runs[:-1] for defect in run.shown}
    not_shown_last = shown - played.runs[-1].shown if shown else set()
    still_open = {defect for defect in not_shown_last if not may_be_fixed(defect, played.runs)}
    if still_open:
        for defect in sorted(still_open & checkout.fixed_defects()):
            sentence = f"the view `defects` calls the defect of {defect} fixed"
            played.object_to("less_checking_closes_no_defect", sentence)


def _play_steps(steps, checkout, played):
    graph = Graph()
    checkout.follow(graph)
    for step in steps:
        if isinstance(step, Job):
            with checkout.built(step, graph):
                _play_job(step, graph, checkout, played)
        else:
            graph.take(step)
            checkout.follow(graph, prune=step == ForcePush(forgets=True))
            played.lines.append(f"{step}: {graph.branch} is at c{graph.head.number}")
    _check_what_the_store_calls_fixed(checkout, played)


def play(steps):
    played = Played()
    with tempfile.TemporaryDirectory() as directory:
        try:
            _play_steps(steps, Checkout(Path(directory).resolve()), played)
        except InternalError as error:
            played.object_to("no_internal_error", str(error))
    return played


def reduced(steps, played):
    """Leave out each step without which the history still breaks the rule that it broke first."""
    rule = played.broken[0]
    for index in reversed(range(len(steps))):
        fewer = [*steps[:index], *steps[index + 1 :]]
        again = play(fewer)
        if rule in again.broken:
            steps = fewer
            played = again
    return played
