"""Where a record points in the user's code, and its fingerprint. docs/fingerprints.md says how."""

from dataclasses import replace

from cudasan_batch.workers.model.finding import Finding, Frame, Kind, Record, Stack
from cudasan_batch.workers.model.names import is_ambiguous, library_name, stable_file, stable_name

from .identity_v1 import digest, fingerprint_v1
from .launchers import in_launcher_library, launched_code
from .ownership import assert_site, device_site, innermost, is_interpreter, name_of, own_host_frames

#: Raise this with any change that gives a known defect another fingerprint.
FINGERPRINT_VERSION = 2

_ASSERT_HANDLERS = ("__assertfail", "__assert_fail")


def _name(frame: Frame) -> str:
    return stable_name(name_of(frame) or "")


def _in_file(frame: Frame) -> str:
    return f"{_name(frame)} {stable_file(frame.file or '')}"


def _on_device(site: Frame, kernel: Frame, record: Record) -> str:
    """A launcher's name says nothing of what it ran, unless the site's line does."""
    # An overrun in a library's algorithm comes from the sizes that its caller gave.
    callers = record.kind is Kind.INVALID_ACCESS and record.subtype.startswith("global")
    vague = site.line is None or (callers and in_launcher_library(_name(site)))
    code = launched_code(kernel.function) if vague and kernel.function else ()
    return " ".join([_in_file(site), _name(kernel), *code])


def _on_host(frame: Frame) -> str:
    name, program = _name(frame), library_name(frame.module or "")
    if name == "main":
        return f"{_in_file(frame)} {program}"
    if is_ambiguous(name):
        return _in_file(frame) if frame.file else f"{name} {program}"
    return name or program


def _site_order(stack: Stack) -> tuple[str, int]:
    site = device_site(stack)
    return name_of(site) or "", site.line or 0


def _race(record: Record) -> tuple[Frame, list[str]]:
    """Only some forms of a race's report have stacks, and all must get one fingerprint."""
    write, other = device_site(record.device_stack), device_site(record.other_access)
    sides = [_on_device(each, each, record) for each in (write, other)]
    shown = other if write.line is None and other.line is not None else write
    return shown, sorted(sides) if record.subtype == "write write" else sides


def identify(record: Record) -> Finding:
    if record.subtype == "write write" and _site_order(record.other_access) < _site_order(
        record.device_stack
    ):
        record = replace(record, device_stack=record.other_access, other_access=record.device_stack)
    stack = tuple(each for each in record.device_stack if name_of(each) not in _ASSERT_HANDLERS)
    site, kernel = device_site(stack), name_of(stack[-1]) if stack else None
    if record.kind is Kind.RACE and record.other_access:
        site, parts = _race(record)
        kernel = kernel if len(stack) > 1 else None
    elif site.line is None and (called := assert_site(record)):
        operator, caller = called
        site, parts = replace(caller, function=operator), [operator, _in_file(caller)]
    elif site.function:
        parts = [_on_device(site, stack[-1], record)]
    else:
        host = [each for each in own_host_frames(record.host_stack) if not is_interpreter(each)]
        site = site if stack else innermost(host) or Frame()
        parts = [_on_host(frame) for frame in host[:2]]
    fingerprint = digest(record, [str(FINGERPRINT_VERSION), *parts])
    place = name_of(site), kernel, site.file, site.line
    return Finding(record, fingerprint, *place, fingerprint_v1(record))
