"""Where a SARIF result points. GitHub rejects a whole file for one result that has no file."""

import posixpath
import re
from functools import lru_cache
from urllib.parse import quote

from cudasan_batch.queries.store.records import FindingRow
from cudasan_batch.workers.model.finding import Frame
from cudasan_batch.workers.model.wording import shortened, within

from .formatting import Located, printable
from .stacks import is_installed, own_frames, short_place

Json = dict[str, object]
_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_STEPS, _NAME_LENGTH = 100, 300


@lru_cache(maxsize=2**14)
def _path(file: str, root: str | None) -> str:
    """Relative to the repository if it lies there, and otherwise absolute."""
    path = printable(file).replace("\\", "/")
    return within(root, path if _ABSOLUTE.match(path) else posixpath.join(root or "", path))


def _artifact(file: str, root: str | None) -> Json:
    if _ABSOLUTE.match(path := _path(file, root)):
        return {"uri": "file:///" + quote(path.lstrip("/"), safe="/:")}
    return {"uri": quote(path), "uriBaseId": "%SRCROOT%"}


def _in_repository(file: str | None, root: str | None) -> bool:
    return bool(file and not is_installed(file) and not _ABSOLUTE.match(_path(file, root)))


def location(frame: Located, root: str | None) -> Json:
    found: Json = {}
    if frame.file:
        found["physicalLocation"] = {
            "artifactLocation": _artifact(frame.file, root),
            "region": {"startLine": frame.line or 1},
        }
    if frame.function:
        name = shortened(printable(frame.function), _NAME_LENGTH)
        found["logicalLocations"] = [{"fullyQualifiedName": name, "kind": "function"}]
    return found


def _own_frames(finding: FindingRow) -> list[Frame]:
    return [*own_frames(finding.device_stack), *own_frames(finding.host_stack)]


def source_frame(finding: FindingRow, root: str | None) -> Frame | None:
    """GitHub can show only the repository's own lines, so the nearest of those is preferred."""
    site = Frame(function=finding.function, file=finding.file, line=finding.line)
    frames = [frame for frame in (site, *_own_frames(finding)) if frame.file]
    inside = (frame for frame in frames if _in_repository(frame.file, root))
    return next(inside, frames[0] if frames else None)


def stand_in(finding: FindingRow) -> Frame:
    """For a finding with no source line at all: its test's file, or else its suite's name."""
    file = (finding.test or "").partition("::")[0]
    name = file if file.endswith(".py") else finding.suite
    return Frame(function=finding.function, file=name.strip("./") or "suite")


@lru_cache(maxsize=2**16)
def _stack_frame(frame: Frame, root: str | None) -> Json:
    return {"location": location(frame, root)}


def stacks(finding: FindingRow, root: str | None) -> list[Json]:
    return [
        {
            "message": {"text": f"{side} stack"},
            "frames": [_stack_frame(frame, root) for frame in frames],
        }
        for side, frames in [("device", finding.device_stack), ("host", finding.host_stack)]
        if frames
    ]


def code_flows(finding: FindingRow, root: str | None) -> list[Json]:
    """GitHub ignores stacks, and shows these: the repository's frames, from the test inwards."""
    frames = [frame for frame in _own_frames(finding) if _in_repository(frame.file, root)]
    steps = [
        {"location": location(f, root) | {"message": message(short_place(f, root))}}
        for f in reversed(frames[:_STEPS])
    ]
    return [{"threadFlows": [{"locations": steps}]}] if len(steps) > 1 else []


def message(text: str) -> Json:
    """In a SARIF message, square brackets would make links."""
    return {"text": re.sub(r"[\\\[\]]", r"\\\g<0>", printable(text))}
