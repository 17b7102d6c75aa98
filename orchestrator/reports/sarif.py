"""A run as SARIF 2.1.0, within the rules of GitHub's code scanning."""

import gzip
import json
import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from urllib.parse import quote

from cudasan_batch import __version__
from cudasan_batch.orchestrator.judge.gate import is_unexpectedly_flaky
from cudasan_batch.queries.history.changes import Status
from cudasan_batch.queries.read.defects import Defect
from cudasan_batch.queries.store.records import FindingRow, RunRow
from cudasan_batch.workers.model.finding import Frame, Kind
from cudasan_batch.workers.model.wording import count, listed, shortened, within

from .defect_text import explanation_of
from .explanation import Explanation
from .formatting import Json, Located, printable, tests_hit
from .order import Group
from .report import Report
from .result_groups import Category
from .sentences import UNEXPLAINED_FAILURE
from .sources import source_of
from .stacks import is_installed, own_callers, short_place

#: GitHub keeps 5,000 results.
MAX_RESULTS = 5000
#: GitHub refuses 10 MB of gzip, which an upload sends as base64.
MAX_GZIP_BYTES = 7 * 10**6
_MAX_RELATED_LOCATIONS = 99
_MAX_FLOW_STEPS = 100
_MAX_UNCHECKED_GROUPS = 100
_TESTS_NAMED = 20
_NAME_LENGTH = 300
_SENTENCE_LENGTH = 1000
_NOTIFICATION_LENGTH = 4000

_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"
_ABSOLUTE_PATH = re.compile(r"/|[A-Za-z]:/")

_MEANINGS: dict[str, str] = {
    Kind.INVALID_ACCESS: "A kernel read or wrote memory outside any live allocation.",
    Kind.MISALIGNED_ACCESS: "A kernel used an address that is not aligned for the access's size.",
    Kind.HARDWARE_EXCEPTION: "The GPU stopped a kernel, as for a trap or an illegal instruction.",
    Kind.MALLOC_FREE: "Device code freed memory twice, or freed what it had not allocated.",
    Kind.LEAK: "Device memory was still allocated when its CUDA context ended.",
    Kind.STREAM_ORDER: "Stream-ordered memory was used before it was allocated, or after its free.",
    Kind.DEFAULT_STREAM: "A kernel was launched on the default stream, and not on the current one.",
    Kind.API_ERROR: "A call to the CUDA API returned an error.",
    Kind.RACE: "Threads accessed the same shared memory, one writing, with no barrier between.",
    Kind.BARRIER: "Threads used a barrier or a warp synchronization in a way that is undefined.",
    Kind.UNINITIALIZED_READ: "Device memory was read before anything had written it.",
    Kind.UNUSED_MEMORY: "A part of an allocation was never written.",
    Kind.OTHER: "compute-sanitizer printed a record of no known kind.",
}
_HELP = (
    "`cudasan-batch show FINGERPRINT` prints its stacks, its history, the command that repeats it"
    " and the settings that accept it. The alert's message ends with the fingerprint."
)


def rule(kind: str) -> Json:
    """Describe a kind of defect. GitHub requires all three texts."""
    meaning = _MEANINGS.get(kind, _MEANINGS[Kind.OTHER])
    return {
        "id": kind,
        "shortDescription": {"text": f"CUDA {kind.replace('-', ' ')}"},
        "fullDescription": {"text": meaning},
        "help": {"text": f"{meaning} {_HELP}", "markdown": f"{meaning}\n\n{_HELP}"},
        "properties": {"tags": ["correctness", "cuda"]},
    }


def _message(text: str) -> Json:
    # In a SARIF message, square brackets would make links.
    return {"text": re.sub(r"[\\\[\]]", r"\\\g<0>", printable(text))}


# Where a result points.


@lru_cache(maxsize=2**14)
def _path(file: str, root: str | None) -> str:
    """Return a path relative to the repository if the file lies there, and else an absolute one."""
    path = printable(file).replace("\\", "/")
    if not _ABSOLUTE_PATH.match(path):
        path = posixpath.join(root or "", path)
    return within(root, path)


def _is_in_repository(frame: Frame, root: str | None) -> bool:
    if not frame.file or is_installed(frame.file):
        return False
    return not _ABSOLUTE_PATH.match(_path(frame.file, root))


def _artifact(file: str, root: str | None) -> Json:
    path = _path(file, root)
    if _ABSOLUTE_PATH.match(path):
        return {"uri": "file:///" + quote(path.lstrip("/"), safe="/:")}
    return {"uri": quote(path), "uriBaseId": "%SRCROOT%"}


def _location(where: Located, root: str | None, source: str | None = None) -> Json:
    location: Json = {}
    if where.file:
        region: Json = {"startLine": where.line or 1}
        if source:
            region["snippet"] = {"text": printable(source)}
        location["physicalLocation"] = {
            "artifactLocation": _artifact(where.file, root),
            "region": region,
        }
    if where.function:
        name = shortened(printable(where.function), _NAME_LENGTH)
        location["logicalLocations"] = [{"fullyQualifiedName": name, "kind": "function"}]
    return location


def _alert_frame(finding: FindingRow, root: str | None) -> Frame:
    """Choose the line of an alert. GitHub rejects a whole file for one result that has none."""
    site = Frame(function=finding.function, file=finding.file, line=finding.line)
    frames = [frame for frame in (site, *own_callers(finding)) if frame.file]
    # GitHub can show only the repository's own lines.
    for frame in frames:
        if _is_in_repository(frame, root):
            return frame
    if frames:
        return frames[0]
    test_file = (finding.test or "").partition("::")[0]
    name = test_file if test_file.endswith(".py") else finding.suite
    return Frame(function=finding.function, file=name.strip("./") or "suite")


def _alert_location(finding: FindingRow, run: RunRow) -> Json:
    frame = _alert_frame(finding, run.root)
    return _location(frame, run.root, source_of(frame, run).text_of(frame.line))


def _related_locations(defect: Defect, explanation: Explanation) -> list[Json]:
    """Return both accesses of a race, and the defect's other lines."""
    accesses = [
        _location(site.frame, defect.root) | {"message": _message(site.label)}
        for site in explanation.sites
        if site.label
    ]
    other_lines = [_location(each, defect.root) for each in defect.findings[1:] if each.file]
    locations = [*accesses, *other_lines][:_MAX_RELATED_LOCATIONS]
    return [location | {"id": number} for number, location in enumerate(locations, 1)]


@lru_cache(maxsize=2**16)
def _stack_frame(frame: Frame, root: str | None) -> Json:
    return {"location": _location(frame, root)}


def _stacks(finding: FindingRow, root: str | None) -> list[Json]:
    stacks = {"device stack": finding.device_stack, "host stack": finding.host_stack}
    return [
        {"message": {"text": name}, "frames": [_stack_frame(frame, root) for frame in frames]}
        for name, frames in stacks.items()
        if frames
    ]


def _code_flows(finding: FindingRow, root: str | None) -> list[Json]:
    """GitHub ignores stacks, and shows these: the repository's frames, from the test inwards."""
    frames = [frame for frame in own_callers(finding) if _is_in_repository(frame, root)]
    if len(frames) < 2:
        return []
    steps = [
        {"location": _location(frame, root) | {"message": _message(short_place(frame, root))}}
        for frame in reversed(frames[:_MAX_FLOW_STEPS])
    ]
    return [{"threadFlows": [{"locations": steps}]}]


# A result for each open defect.


def _nvidia_library(defect: Defect) -> str | None:
    return defect.findings[0].nvidia_library if defect.is_unseen else defect.nvidia_library


def _description(defect: Defect, explanation: Explanation, group: Group | None) -> str:
    finding = defect.findings[0]
    what = ", ".join(filter(None, [explanation.headline, explanation.place]))
    sentences = [each.removesuffix(".") for each in (what, *explanation.details)]
    if defect.after_fault:
        sentences.append(f"It was seen only after the fault {defect.after_fault}: fix that first")
    if group:
        sentences.append(group.sentence)
    if defect.is_unseen:
        reason = defect.not_checked
        sentences.append(f"Last seen in run {defect.last_run}, and not shown to be fixed: {reason}")
    else:
        sentences.append(f"Found by {finding.tool} in {tests_hit(defect)}")
    library = _nvidia_library(defect)
    if library:
        sentences.append(f"It lies wholly inside NVIDIA's {library}")
    elif not finding.file:
        sentences.append("The sanitizer gave no source line, which needs -lineinfo and -g")
    sentences.append(f"Fingerprint {defect.fingerprint}")
    return " ".join(f"{shortened(sentence, _SENTENCE_LENGTH)}." for sentence in sentences)


def _result(defect: Defect, report: Report) -> Json:
    finding = defect.findings[0]
    explanation = explanation_of(defect)
    group = report.group_of(defect)
    properties: Json = {"status": defect.status, "failsRun": defect.fails_run}
    library = _nvidia_library(defect)
    if library:
        properties["nvidiaLibrary"] = printable(library)
    result: Json = {
        "ruleId": finding.kind,
        "level": finding.severity,
        "message": _message(_description(defect, explanation, group)),
        "locations": [_alert_location(finding, report.last_run_of(defect))],
        "partialFingerprints": {
            "cudasan/v2": defect.fingerprint,
            # GitHub reads this key alone. Without it, it tells alerts apart by their line's text.
            "primaryLocationLineHash": f"{defect.fingerprint}:1",
        },
        "baselineState": "new" if defect.is_new else "unchanged",
        "stacks": _stacks(finding, defect.root),
        "properties": properties,
    }
    optional: Json = {
        "occurrenceCount": defect.occurrences,
        "relatedLocations": _related_locations(defect, explanation),
        "codeFlows": _code_flows(finding, defect.root),
    }
    return result | {name: value for name, value in optional.items() if value}


def _open_defects(report: Report) -> list[Defect]:
    # GitHub closes an alert that a file lacks, so a defect that was not checked stays in the file.
    not_checked = [each for each in report.unseen_defects if each.status is Status.NOT_CHECKED]
    # It would open an alert for a suppressed defect, so those stay out.
    return [each for each in [*report.defects, *not_checked] if not each.suppressed_by]


# The run as a whole.


def _result_notifications(report: Report) -> Iterator[tuple[str, str]]:
    unchecked = report.to_look_at[Category.UNCHECKED]
    if unchecked:
        yield "error", f"{count(len(unchecked), 'result')} went unchecked"
    for group in report.groups_of(Category.UNCHECKED)[:_MAX_UNCHECKED_GROUPS]:
        tests = [f"{row.test} ({row.suite}, {row.tool})" for row in group.rows]
        reason = group.reason or group.outcome
        yield "warning", f"Unchecked: {reason}: {listed(tests, _TESTS_NAMED)}"
    failed = report.to_look_at[Category.FAILED]
    if failed:
        yield "error", f"{count(len(failed), 'result')} {UNEXPLAINED_FAILURE}"
    flaky = report.to_look_at[Category.FLAKY]
    if flaky:
        fails_run = report.run.fail_on_flaky and any(map(is_unexpectedly_flaky, flaky))
        level = "error" if fails_run else "warning"
        yield level, count(len(flaky), "flaky result")


def _notifications(report: Report, left_out: int) -> Iterator[tuple[str, str]]:
    """Yield the level and the text of each notification."""
    yield from (("warning", note) for note in report.top_notes)
    yield from (("error", problem) for problem in report.obstacles)
    yield from _result_notifications(report)
    if left_out:
        yield "warning", f"{count(left_out, 'defect')} did not fit within GitHub's limits"
    suppressed = len(report.defects) - len(report.unsuppressed_defects)
    if suppressed:
        yield "note", f"Left out: {count(suppressed, 'suppressed defect')}"
    yield from (("note", condition) for condition in report.conditions)


def _document(report: Report, results: Sequence[Json], left_out: int) -> str:
    run = report.run
    invocation: Json = {
        # GitHub discards a file that says false, with every finding in it.
        "executionSuccessful": True,
        "toolExecutionNotifications": [
            {"level": level, "message": _message(shortened(text, _NOTIFICATION_LENGTH))}
            for level, text in _notifications(report, left_out)
        ],
    }
    if run.exit_code is not None:
        invocation["exitCode"] = run.exit_code
        invocation["exitCodeDescription"] = printable(report.headline)
    kinds = sorted({str(result["ruleId"]) for result in results})
    rules = [rule(kind) for kind in kinds]
    sarif_run = {
        "tool": {"driver": {"name": "cudasan-batch", "version": __version__, "rules": rules}},
        "automationDetails": {"id": f"{printable(run.label or 'cudasan-batch')}/{run.run_id}"},
        "invocations": [invocation],
        "results": results,
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [sarif_run]}) + "\n"


def render(report: Report) -> str:
    defects = _open_defects(report)
    shown = report.with_findings(defects[:MAX_RESULTS])
    results = [_result(defect, report) for defect in shown]
    while True:
        text = _document(report, results, left_out=len(defects) - len(results))
        gzip_bytes = len(gzip.compress(text.encode(), compresslevel=6))
        if gzip_bytes <= MAX_GZIP_BYTES or not results:
            return text
        results = results[: len(results) * 2 // 3]
