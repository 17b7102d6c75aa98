"""A run as SARIF 2.1.0, within the rules of GitHub's code scanning."""

import gzip
import json
from collections.abc import Iterator, Sequence

from cudasan_batch import __version__
from cudasan_batch.queries.history.changes import Change, Status
from cudasan_batch.queries.read.runs import RunDefect
from cudasan_batch.queries.store.records import FindingRow
from cudasan_batch.workers.model.wording import count, listed, shortened

from .formatting import printable, tests_hit
from .overview import Overview
from .sarif_locations import Json, code_flows, location, message, source_frame, stacks, stand_in
from .sarif_rules import rule
from .sites import sites_of
from .troubles import grouped

#: GitHub keeps 5,000 results. It refuses 10 MB of gzip, which an upload sends as base64.
MAX_RESULTS, MAX_GZIP_BYTES = 5000, 7 * 10**6
_RELATED, _GROUPS, _TESTS_NAMED, _TEXT_LENGTH = 99, 100, 20, 1000


def _fingerprints(finding: FindingRow) -> Json:
    names: Json = {f"cudasan/v{finding.fingerprint_version}": finding.fingerprint}
    if finding.fingerprint_v1:
        names["cudasan/v1"] = finding.fingerprint_v1
    # GitHub reads this key alone. Left to itself, it would tell alerts apart by their line's text.
    return names | {"primaryLocationLineHash": f"{finding.fingerprint}:1"}


def _sentences(change: Change, first: FindingRow, defect: RunDefect | None) -> Iterator[str]:
    yield first.message.removesuffix(".")
    if defect:
        yield f"Found by {first.tool} in {tests_hit(defect)}"
    else:
        yield f"Last seen in run {change.last_run}, and not checked since: {change.reason}"
    if library := (defect or first).nvidia_library:
        yield f"It lies wholly inside NVIDIA's {library}"
    elif not first.file:
        yield "The sanitizer gave no source line, which needs -lineinfo and -g"
    yield f"Fingerprint {first.fingerprint}"


def _result(
    change: Change,
    rows: Sequence[FindingRow],
    defect: RunDefect | None,
    root: str | None,
    fails: bool,
) -> Json:
    """`defect` is None if this run did not see it."""
    first, frame = rows[0], source_frame(rows[0], root)
    sentences = _sentences(change, first, defect)
    properties: Json = {"status": change.status, "failsRun": fails}
    if library := (defect or first).nvidia_library:
        properties["nvidiaLibrary"] = printable(library)
    others = [row for row in rows[1:] if row.file][:_RELATED]
    result: Json = {
        "ruleId": first.kind,
        "level": first.severity,
        "message": message(" ".join(f"{shortened(each, _TEXT_LENGTH)}." for each in sentences)),
        "locations": [location(frame or stand_in(first), root)],
        "partialFingerprints": _fingerprints(first),
        "baselineState": "new" if change.status in (Status.NEW, Status.REOPENED) else "unchanged",
        "stacks": stacks(first, root),
        "properties": properties,
    }
    optional: Json = {
        "occurrenceCount": defect and defect.occurrences,
        "relatedLocations": [location(row, root) | {"id": n} for n, row in enumerate(others, 1)],
        "codeFlows": code_flows(first, root),
    }
    return result | {name: value for name, value in optional.items() if value}


def _notifications(overview: Overview, left_out: int) -> Iterator[tuple[str, str]]:
    """Levels and texts."""
    yield from (("warning", warning) for warning in overview.warnings)
    yield from (("error", problem) for problem in overview.problems)
    if overview.run.status == "running":
        yield "error", "the run has not finished"
    if overview.unchecked:
        yield "error", f"{count(len(overview.unchecked), 'result')} went unchecked"
    for group in grouped({"unchecked": overview.unchecked})[:_GROUPS]:
        named = listed([f"{r.test} ({r.suite}, {r.tool})" for r in group.rows], _TESTS_NAMED)
        yield "warning", f"Unchecked: {group.reason or group.outcome}: {named}"
    if failed := len(overview.troubles["failed"]):
        yield "error", f"{count(failed, 'result')} failed with no device fault to explain it"
    if overview.flaky:
        level = "error" if overview.run.fail_on_flaky else "warning"
        yield level, count(len(overview.flaky), "flaky result")
    if left_out:
        yield "warning", f"{count(left_out, 'defect')} did not fit within GitHub's limits"
    if suppressed := len(overview.defects) - len(overview.active_defects):
        yield "note", f"Left out: {count(suppressed, 'suppressed defect')}"
    yield from (("note", condition) for condition in overview.conditions)


def _document(overview: Overview, results: Sequence[Json], left_out: int) -> str:
    run = overview.run
    invocation: Json = {
        # GitHub discards a file that says false, with every finding in it.
        "executionSuccessful": True,
        "toolExecutionNotifications": [
            {"level": level, "message": message(shortened(text, 4 * _TEXT_LENGTH))}
            for level, text in _notifications(overview, left_out)
        ],
    }
    if run.exit_code is not None:
        invocation |= {
            "exitCode": run.exit_code,
            "exitCodeDescription": printable(overview.headline),
        }
    rules = [rule(kind) for kind in sorted({str(result["ruleId"]) for result in results})]
    sarif_run = {
        "tool": {"driver": {"name": "cudasan-batch", "version": __version__, "rules": rules}},
        "automationDetails": {"id": f"{printable(run.label or 'cudasan-batch')}/{run.run_id}"},
        "invocations": [invocation],
        "results": results,
    }
    schema = "https://json.schemastore.org/sarif-2.1.0.json"
    return json.dumps({"$schema": schema, "version": "2.1.0", "runs": [sarif_run]}) + "\n"


def _open_defects(overview: Overview) -> list[Change]:
    """GitHub closes an alert that a file lacks, so defects that were not checked stay in it.

    It would open an alert for a suppressed defect, so those stay out.
    """
    changes = {change.fingerprint: change for change in overview.changes}
    unchecked = (each for each in overview.no_longer_seen if each.status is Status.NOT_CHECKED)
    return [
        *(changes[defect.fingerprint] for defect in overview.new_first if not defect.suppressed_by),
        *(change for change in unchecked if not change.suppressed),
    ]


def render(overview: Overview) -> str:
    changes = _open_defects(overview)
    sites = sites_of(overview.store, changes[:MAX_RESULTS])
    seen = {defect.fingerprint: defect for defect in overview.defects}
    roots = {run.run_id: run.root for run in overview.store.runs}
    results = [
        _result(change, rows, seen.get(id), roots.get(change.last_run), id in overview.failing)
        for change in changes
        if (rows := sites.get(id := change.fingerprint))
    ]
    while True:
        text = _document(overview, results, len(changes) - len(results))
        if not results or len(gzip.compress(text.encode(), 6)) <= MAX_GZIP_BYTES:
            return text
        results = results[: len(results) * 2 // 3]
