"""Gives mangled symbols their plain names.

The C++ runtime does the work, since every machine has it. A demangler program may be missing,
and NVIDIA's and GNU's spell a name differently, so a fingerprint would depend on the machine.
"""

import ctypes
import re
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from cudasan_batch.workers.model.finding import Finding, Frame
from cudasan_batch.workers.model.names import bare_name, without_static_prefix

from .identity import identify

_MANGLED_START = re.compile(r"_Z(?P<nested>N)?L?")

_NAME_LENGTH = re.compile(r"L?(\d{1,6})")

#: nvcc puts a static kernel of a separately compiled file in a namespace of its own.
_MADE_UP_SCOPE = re.compile(r"\b_INTERNAL_\w+::")


class KernelName(NamedTuple):
    #: Such as `void zoo::fill<int>(int*)`.
    kernel: str
    #: Such as `zoo::fill`, which is how a finding names it.
    function: str


@cache
def _runtime() -> Any:
    library = ctypes.CDLL("libstdc++.so.6")
    library.__cxa_demangle.restype = ctypes.c_void_p
    return library


@cache
def _program() -> Any:
    """Return this program's symbols. Their `free` is that of a preloaded allocator, if any."""
    return ctypes.CDLL(None)


def _signature(symbol: str) -> str | None:
    """Return None for a symbol that is malformed, or longer than the runtime's 1,024 characters."""
    address = _runtime().__cxa_demangle(symbol.encode(), None, None, None)
    if not address:
        return None
    signature = ctypes.string_at(address).decode(errors="replace")
    _program().free(ctypes.c_void_p(address))
    return signature


def _leading_names(symbol: str, start: re.Match[str]) -> str:
    """Read the function's name from a symbol that the runtime refuses, as many of CUB's are."""
    names = []
    position = start.end()
    while length := _NAME_LENGTH.match(symbol, position):
        position = length.end() + int(length[1])
        names.append(symbol[length.end() : position])
        if not start["nested"]:
            break
    return "::".join(names) or symbol


def name_of_kernel(symbol: str) -> KernelName:
    symbol = without_static_prefix(symbol)
    start = _MANGLED_START.match(symbol)
    if not start:
        return KernelName(symbol, bare_name(symbol))
    signature = _signature(symbol)
    if not signature:
        return KernelName(symbol, bare_name(_leading_names(symbol, start)))
    return KernelName(_MADE_UP_SCOPE.sub("", signature), bare_name(signature))


def _demangled_frame(frame: Frame) -> Frame:
    symbol = without_static_prefix(frame.function or "")
    if not (symbol.startswith("_Z") and symbol.isascii()):
        return frame
    return replace(frame, function=_signature(symbol) or symbol)


def demangled(finding: Finding) -> Finding:
    """Give a finding the plain names of its functions, and the fingerprint that goes with them."""
    record = finding.record
    renamed = replace(
        record,
        device_stack=tuple(map(_demangled_frame, record.device_stack)),
        host_stack=tuple(map(_demangled_frame, record.host_stack)),
        other_access=tuple(map(_demangled_frame, record.other_access)),
    )
    return finding if renamed == record else identify(renamed)
