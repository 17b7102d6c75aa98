"""Where a record points in the user's code, and its fingerprint. docs/results.md says more."""

import hashlib
from dataclasses import replace
from typing import NamedTuple

from cudasan_batch.workers.model.finding import Finding, Frame, Kind, Record, Stack
from cudasan_batch.workers.model.names import is_ambiguous, library_name, stable_file, stable_name

from .launchers import in_launcher_library, launched_code
from .ownership import device_site, innermost, is_interpreter, name_of, own_host_frames
from .pytorch import assert_site, python_caller, uninitialized_use

#: Raise this with any change that gives a known defect another fingerprint.
FINGERPRINT_VERSION = 3
#: This is hashed in place of the version, so that a new version changes only what it must.
_SALT = "2"

#: Its kernels are named by numbers alone, which differ from run to run.
_NVFUSER_PREFIX = "nvfuser_"

_ASSERT_HANDLERS = ("__assertfail", "__assert_fail")


class _Identity(NamedTuple):
    #: The frame that is shown as the defect's place.
    site: Frame
    #: The names that tell the defect from others of its kind and subtype.
    parts: list[str]


def _name(frame: Frame) -> str:
    return stable_name(name_of(frame) or "")


def _name_and_file(frame: Frame) -> str:
    return f"{_name(frame)} {stable_file(frame.file or '')}"


def _device_part(site: Frame, kernel: Frame, record: Record) -> str:
    """Name a place on the device, and the code that its kernel ran if the place is vague."""
    words = [_name_and_file(site), _name(kernel)]
    # An overrun in a library's algorithm comes from the sizes that its caller gave.
    is_overrun = record.kind is Kind.INVALID_ACCESS and record.subtype.startswith("global")
    is_vague = site.line is None or (is_overrun and in_launcher_library(_name(site)))
    if is_vague and kernel.function:
        words.extend(launched_code(kernel.function))
    return " ".join(words)


def _host_part(frame: Frame) -> str:
    name = _name(frame)
    program = library_name(frame.module or "")
    if name == "main":
        return f"{_name_and_file(frame)} {program}"
    if is_ambiguous(name):
        return _name_and_file(frame) if frame.file else f"{name} {program}"
    return name or program


def _site_order(stack: Stack) -> tuple[str, int]:
    site = device_site(stack)
    return name_of(site) or "", site.line or 0


def _with_writes_in_order(record: Record) -> Record:
    """Order the sides of a race between two writes, which the sanitizer prints either way round."""
    if record.subtype != "write write":
        return record
    if _site_order(record.device_stack) <= _site_order(record.other_access):
        return record
    return replace(record, device_stack=record.other_access, other_access=record.device_stack)


def _race_identity(record: Record) -> _Identity:
    """Identify a race by its two sites alone, since only some forms of its report have stacks."""
    write = device_site(record.device_stack)
    other = device_site(record.other_access)
    parts = [_device_part(each, each, record) for each in (write, other)]
    if record.subtype == "write write":
        parts.sort()
    only_other_has_line = write.line is None and other.line is not None
    return _Identity(other if only_other_has_line else write, parts)


def _identity(record: Record, device_stack: Stack) -> _Identity:
    """Identify any other record by its place on the device, or else by its callers on the host."""
    site = device_site(device_stack)
    failed_operator = assert_site(record) if site.line is None else None
    if failed_operator:
        operator, caller = failed_operator
        return _Identity(replace(caller, function=operator), [operator, _name_and_file(caller)])
    # The operator is left out, since one line may hand a tensor to many kernels.
    use = uninitialized_use(record)
    if use:
        return _Identity(use, [_name_and_file(use)])
    if site.function:
        parts = [_device_part(site, device_stack[-1], record)]
        if site.line is None and _name(site).startswith(_NVFUSER_PREFIX):
            parts.append(_name_and_file(python_caller(record) or Frame()))
        return _Identity(site, parts)
    callers = [each for each in own_host_frames(record.host_stack) if not is_interpreter(each)]
    if not device_stack:
        site = innermost(callers) or Frame()
    return _Identity(site, [_host_part(frame) for frame in callers[:2]])


def _digest(record: Record, parts: list[str]) -> str:
    if record.variation:  # A varied run's defect must not share the history of an ordinary one.
        parts = [*parts, f"vary {record.variation.mode}"]
    text = "\n".join([record.kind, record.subtype, _SALT, *parts])
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def identify(record: Record) -> Finding:
    record = _with_writes_in_order(record)
    stack = tuple(each for each in record.device_stack if name_of(each) not in _ASSERT_HANDLERS)
    if record.kind is Kind.RACE and record.other_access:
        site, parts = _race_identity(record)
        # The only frame of a race's side may be any function that its kernel calls.
        shows_kernel = len(stack) > 1
    else:
        site, parts = _identity(record, stack)
        shows_kernel = bool(stack)
    return Finding(
        record=record,
        fingerprint=_digest(record, parts),
        function=name_of(site),
        kernel=name_of(stack[-1]) if shows_kernel else None,
        file=site.file,
        line=site.line,
    )
