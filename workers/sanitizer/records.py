"""Reads the lines of one text record, and the spellings of its stack frames."""

import re
from functools import lru_cache

from cudasan_batch.workers.model.finding import Frame, Record, Stack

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


def _source_frame(text: str, module: str | None = None) -> Frame:
    if match := _FILE_FIRST.fullmatch(text) or _FILE_LAST.fullmatch(text):
        return Frame(match["function"].strip() or None, match["file"], int(match["line"]), module)
    return Frame(text.strip() or None, module=module)


def _without_repeated_name(text: str) -> str:
    """`F (F` becomes `F`, where F has parentheses of its own."""
    depth = 0
    for index in range(len(text) - 1, -1, -1):
        depth += (text[index] == ")") - (text[index] == "(")
        if depth < 0:
            return text[:index].rstrip()
    return text


@lru_cache(maxsize=1024)
def device_frame(text: str) -> Frame:
    """Read what follows `at ` or `Device Frame:`."""
    text = text.strip()
    if match := _PC_FIRST.fullmatch(text):
        return _source_frame(match["rest"] or "")
    if match := _PC_IN_PARENTHESES.search(text):
        return _source_frame(_without_repeated_name(text[: match.start()]))
    frame = _source_frame(_PC_AFTER_NAME.sub("", _PC_IN_BRACKETS.sub("", text), count=1))
    return Frame() if frame.function == "NVIDIA Internal" else frame


@lru_cache(maxsize=1024)
def host_frame(text: str) -> Frame:
    """Read what follows `Host Frame:`, with any second line joined on."""
    module = None
    if match := _PC_IN_BRACKETS.search(text):
        text, module = text[: match.start()], match["module"]
    if module is None and not text.startswith(" "):
        if match := _MODULE_FIRST.fullmatch(text):
            return Frame(match["function"], module=match["module"])
        if _PATH.fullmatch(text) and not _FILE_FIRST.fullmatch(text):
            return Frame(module=text)
    return _source_frame(text, module or None)


def device_stack(frames: list[Frame]) -> Stack:
    """Drop cuda-memcheck's repeat of the first frame, and add a kernel that only a clone names."""
    if len(frames) > 1 and frames[0] == frames[1]:
        frames = frames[1:]
    if frames and (clone := re.match(r"\[clone (.+)\] \S", frames[-1].function or "")):
        frames = [*frames, Frame(clone[1])]
    return tuple(frames)


MAX_RAW_CHARS = 16_000

_RACE_SIDE = re.compile(
    r"(?:Race reported between |and )?(Read|Write) (?:access|Thread \(.*?\)) at (.*?)"
    r"(?: \[[\d,]+ hazards?\])?"
)

_REASON = re.compile(
    r"(?:Address|Access) \S.* is |(?:Uninitialized|Invalid) \w+ |during |Not written"
)

_DEADLOCK_SITE = re.compile(r"Deadlock detected.*? 0x[0-9a-f]+ at (.+)")


def read_record(lines: list[str]) -> list[Record]:
    """Read a header and its details. A race's report yields one record for each pair."""
    severity, header = split_level(lines[0].strip())
    reason = ""
    sides: list[tuple[str, list[Frame]]] = []
    device: list[Frame] = []
    host: list[list[str]] = []
    backtraces = 0
    if deadlock := _DEADLOCK_SITE.match(header):
        device.append(device_frame(deadlock[1]))
    for line in (header, *(each.strip() for each in lines[1:])):
        if line.startswith("Saved host backtrace"):
            backtraces += 1
        elif backtraces > 1:
            break  # A second backtrace is the allocation's, not the offending call's.
        elif line.startswith("Host Frame:"):
            host.append([line.removeprefix("Host Frame:")])
        elif line.startswith("in ") and host:
            host[-1].append(line)
        elif line.startswith(("at ", "Device Frame:")):
            location = line.removeprefix("at ").removeprefix("Device Frame:")
            (sides[-1][1] if sides else device).append(device_frame(location))
        elif side := _RACE_SIDE.fullmatch(line):
            sides.append((side[1].lower(), [device_frame(side[2])]))
        elif not reason and line is not header and _REASON.match(line):
            reason = f": {line}"
    record = make_record(
        severity,
        header + reason,
        device_stack(device),
        tuple(host_frame(" ".join(parts)) for parts in host),
        "\n".join(lines)[:MAX_RAW_CHARS],
    )
    if not sides:
        return [record]
    first, *other_accesses = ((access, device_stack(frames)) for access, frames in sides)
    if not other_accesses:  # Cut off after the first side.
        other_accesses = [("write" if first[0] == "read" else "read", ())]
    return [make_race(record, first, other_access) for other_access in other_accesses]
