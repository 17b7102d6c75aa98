"""What a run with `--changed` or `--budget` says of the part of its tests that it ran."""

from dataclasses import replace

from cudasan_batch.orchestrator.settings.request import Request
from cudasan_batch.queries.records import RunRow, Verdict

from .gate import Tally
from .intake import Intake

_TOO_SHORT = "the budget is too short: it ended before any test was checked"


def as_part(run: RunRow, request: Request, intake: Intake, tally: Tally) -> tuple[RunRow, set[str]]:
    """With the suites that need not have used the GPU, since so little of them ran."""
    feed, plan, results = intake.feed, intake.plan, tally.verdicts.total()
    ran = results - tally.verdicts[Verdict.SKIPPED] or (feed and feed.decided)
    finished = run.status == "finished"
    if finished and not ran and (not feed or feed.choice.chosen):
        run = replace(run, problems=[*(run.problems or ()), _TOO_SHORT])
    if not feed:
        return run, set()
    # What an interrupted `--changed` has not run is still planned.
    planned = results if request.flags.budget else plan.size
    run = replace(
        run,
        planned=planned,
        left_out=plan.size + plan.withheld - planned,
        chosen=feed.counts(run.chosen or ()),
        changed_since=feed.choice.since,
        notes=list(dict.fromkeys([*feed.notes(finished), *(run.notes or ())])),
    )
    # A change may well touch no kernel, but a budget that did not reach the GPU checked nothing.
    return run, feed.exempt if tally.exercised or request.flags.changed or not ran else set()
