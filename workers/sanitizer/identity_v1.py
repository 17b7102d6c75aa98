"""The first version of a fingerprint, by which older stores and settings name their defects."""

import hashlib
from dataclasses import replace

from cudasan_batch.workers.model.finding import Kind, Record, Stack
from cudasan_batch.workers.model.names import library_name

from .ownership import device_site, name_of, own_host_frames

#: Version 1 took nvcc's prefix for a part of a static function's name, so it is disguised here.
_STATIC, _DISGUISED = "__nv_static_", "__nv_static_\2"


def _disguised(stack: Stack) -> Stack:
    return tuple(
        replace(frame, function=frame.function.replace(_STATIC, _DISGUISED, 1))
        if frame.function and frame.function.startswith(_STATIC)
        else frame
        for frame in stack
    )


def _names(record: Record) -> list[str]:
    stack = _disguised(record.device_stack)
    function = name_of(device_site(stack)) or ""
    if record.kind is Kind.RACE and record.other_access:
        sides = [function, name_of(device_site(_disguised(record.other_access))) or ""]
        return sorted(sides) if record.subtype == "write write" else sides
    if function:
        return [function, name_of(stack[-1]) or ""]
    host = list(own_host_frames(_disguised(record.host_stack)))
    return [name_of(frame) or library_name(frame.module or "") for frame in host[:2]]


def fingerprint_v1(record: Record) -> str:
    names = [name.replace(_DISGUISED, _STATIC) for name in _names(record)]
    identity = "\n".join([record.kind, record.subtype, *names])
    return hashlib.sha256(identity.encode(errors="replace")).hexdigest()[:16]
