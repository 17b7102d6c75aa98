"""Reads the lines of one text record, and the spellings of its stack frames."""

import re
from dataclasses import dataclass, field, replace
from functools import lru_cache

from cudasan_batch.workers.model.finding import Frame, Record, Stack

from .accesses import USUAL_PADDING, located, with_details
from .messages import make_race, make_record, split_level

_PC = r"0x[0-9a-fA-F]+"

_LINE = r"(?P<line>\d{1,9})"

_FILE_FIRST = re.compile(rf"(?P<file>.+?):{_LINE}:(?P<function>.*)")

# The atomic groups keep these two from trying every later " in " or " (" of a long signature.
_FILE_LAST = re.compile(rf"(?>(?P<function>.*?) in )(?P<file>.+):{_LINE}")

_MODULE_FIRST = re.compile(rf"(?>(?P<module>.+?) \()(?P<function>.+) \+ {_PC}\)")

_PC_FIRST = re.compile(rf"{_PC}(?: in (?P<rest>.+))?")

_PC_AFTER_NAME = re.compile(rf"[+:]{_PC}(?= in |$)")

_PC_IN_BRACKETS = re.compile(rf" ?\[{_PC}\](?: in (?P<module>.*)| in)?$")

_PC_IN_PARENTHESES = re.compile(rf" : {_PC}\)$")

_PATH = re.compile(r"(?:\.{0,2}/|[A-Za-z]:[\\/]).*|\S+\.(?:so[.\d]*|dll|exe)")


_CLONE = re.compile(r"\[clone (?P<kernel>.+)\] \S")

MAX_RAW_CHARS = 16_000

_RACE_SIDE = re.compile(
    r"(?:Race reported between |and )?(?P<access>Read|Write) (?:access|Thread \(.*?\))"
    r" at (?P<site>.*?)(?: \[[\d,]+ hazards?\])?"
)

_REASON = re.compile(
    r"(?:Address|Access) \S.* is |(?:Uninitialized|Invalid) \w+ |during |Not written"
)

_DEADLOCK_SITE = re.compile(r"Deadlock detected.*? 0x[0-9a-f]+\)? at (?P<site>.+)")


def _source_frame(text: str, module: str | None = None) -> Frame:
    match = _FILE_FIRST.fullmatch(text) or _FILE_LAST.fullmatch(text)
    if not match:
        return Frame(text.strip() or None, module=module)
    return Frame(match["function"].strip() or None, match["file"], int(match["line"]), module)


def _without_repeated_name(text: str) -> str:
    """Turn `F (F` into `F`, where F has parentheses of its own."""
    depth = 0
    for index in reversed(range(len(text))):
        if text[index] == ")":
            depth += 1
        elif text[index] == "(":
            depth -= 1
        if depth < 0:
            return text[:index].rstrip()
    return text


@lru_cache(maxsize=1024)
def device_frame(text: str) -> Frame:
    """Read what follows `at ` or `Device Frame:`."""
    text = text.strip()
    pc_first = _PC_FIRST.fullmatch(text)
    if pc_first:
        return _source_frame(pc_first["rest"] or "")
    pc_last = _PC_IN_PARENTHESES.search(text)
    if pc_last:
        return _source_frame(_without_repeated_name(text[: pc_last.start()]))
    text = _PC_IN_BRACKETS.sub("", text)
    text = _PC_AFTER_NAME.sub("", text, count=1)
    frame = _source_frame(text)
    return Frame() if frame.function == "NVIDIA Internal" else frame


@lru_cache(maxsize=1024)
def host_frame(text: str) -> Frame:
    """Read what follows `Host Frame:`, with any second line joined on."""
    module = None
    pc = _PC_IN_BRACKETS.search(text)
    if pc:
        text = text[: pc.start()]
        module = pc["module"]
    # cuda-memcheck starts a frame with its module, and puts no space before it.
    if module is None and not text.startswith(" "):
        module_first = _MODULE_FIRST.fullmatch(text)
        if module_first:
            return Frame(module_first["function"], module=module_first["module"])
        if _PATH.fullmatch(text) and not _FILE_FIRST.fullmatch(text):
            return Frame(module=text)
    return _source_frame(text, module or None)


def _device_stack(frames: list[Frame]) -> Stack:
    """Drop cuda-memcheck's repeat of the first frame, and add a kernel that only a clone names."""
    if not frames:
        return ()
    if len(frames) > 1 and frames[0] == frames[1]:
        frames = frames[1:]
    clone = _CLONE.match(frames[-1].function or "")
    if clone:
        frames = [*frames, Frame(clone["kernel"])]
    return tuple(frames)


@dataclass
class _Details:
    """The lines of a record, sorted by what they tell."""

    #: The first line that says what was wrong with the access.
    reason: str | None = None
    device_frames: list[Frame] = field(default_factory=list)
    #: The text of each host frame.
    host_frames: list[str] = field(default_factory=list)
    #: Each side of a race, as "read" or "write" and its frames.
    sides: list[tuple[str, list[Frame]]] = field(default_factory=list)


def _read_details(header: str, lines: list[str]) -> _Details:
    details = _Details()
    # A race's side takes the device frames that follow it.
    frames = details.device_frames
    deadlock = _DEADLOCK_SITE.match(header)
    if deadlock:
        frames.append(device_frame(deadlock["site"]))
    in_backtrace = False
    for index, line in enumerate([header, *map(str.strip, lines)]):
        if line.startswith("Saved host backtrace"):
            if in_backtrace:
                break  # A second backtrace is the allocation's, not the offending call's.
            in_backtrace = True
        elif line.startswith("Host Frame:"):
            details.host_frames.append(line.removeprefix("Host Frame:"))
        elif line.startswith("in ") and details.host_frames:
            details.host_frames[-1] += f" {line}"
        elif line.startswith(("at ", "Device Frame:")):
            frames.append(device_frame(line.removeprefix("at ").removeprefix("Device Frame:")))
        elif side := _RACE_SIDE.fullmatch(line):
            frames = [device_frame(side["site"])]
            details.sides.append((side["access"].lower(), frames))
        elif index > 0 and not details.reason and _REASON.match(line):
            details.reason = line
    return details


def read_record(lines: list[str], padding: int = USUAL_PADDING) -> list[Record]:
    """Read a header and its details. A race's report yields one record for each pair."""
    severity, header = split_level(lines[0].strip())
    details = _read_details(header, lines[1:])
    record = make_record(
        severity,
        message=f"{header}: {details.reason}" if details.reason else header,
        device=_device_stack(details.device_frames),
        host=tuple(map(host_frame, details.host_frames)),
        raw="\n".join(lines)[:MAX_RAW_CHARS],
    )
    if not details.sides:
        access = located(with_details(record.access, lines[1:]), record.message, padding)
        return [replace(record, access=access)]
    first, *others = [(access, _device_stack(frames)) for access, frames in details.sides]
    if not others:  # The record was cut off after its first side.
        first_access, _ = first
        others = [("write" if first_access == "read" else "read", ())]
    return [make_race(record, first, other) for other in others]
