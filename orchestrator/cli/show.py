"""`show`."""

from dataclasses import asdict

from .options import DEFAULT_STORE, Fingerprint, Format, OutputFormat, StorePath
from .output import open_store, print_lines, print_rows, tell, warn


def show(
    fingerprint: Fingerprint, store: StorePath = DEFAULT_STORE, format: OutputFormat = Format.TABLE
) -> None:
    """One defect: its stacks, source, tests and history, and how to repeat or suppress it.

    With --format markdown, it is ready to paste into an issue.
    """
    from cudasan_batch.orchestrator.reports.defect_detail import DefectReport
    from cudasan_batch.queries.read.defects import defect_detail

    opened = open_store(store)
    report = DefectReport(opened, defect_detail(opened, fingerprint))
    if not (current := report.defect.fingerprint).startswith(fingerprint):
        tell(f"{fingerprint} is a fingerprint of version 1. The defect is now {current}.")
    for problem in report.follow_ups.problems:
        warn(problem)
    if format is Format.TABLE:
        print_lines(report.lines())
    elif format is Format.MARKDOWN:
        print(report.markdown())
    else:
        follow_up = report.follow_up
        row = asdict(report.defect) | {
            "not_checked": report.not_checked,
            "reopened_in": report.reopened_in,
            "repeat": report.repeat(here=False),
            "owner": follow_up.owner,
            "issue": follow_up.issue,
            "bisection": follow_up.bisection and asdict(follow_up.bisection),
        }
        print_rows(list(row), [row], format)
