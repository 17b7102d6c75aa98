"""Gives mangled symbols their plain names."""

import ctypes
import re
import shutil
import subprocess
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from cudasan_batch.workers.model.finding import Finding, Record, Stack
from cudasan_batch.workers.model.names import bare_name, without_static_prefix

from .identity import identify
from .identity_v1 import fingerprint_v1

_SCOPES = re.compile(r"_ZN?L?")

_LENGTH = re.compile(r"L?(\d{1,6})")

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


def _demangled(symbol: str) -> str | None:
    """By the C++ runtime: a demangler program may be missing, and no two spell alike."""
    if not (address := _runtime().__cxa_demangle(symbol.encode(), None, None, None)):
        return None
    name = ctypes.string_at(address).decode(errors="replace")
    _runtime().free(ctypes.c_void_p(address))
    return name


def _leading_names(symbol: str, at: int) -> str:
    """The runtime refuses a symbol of over 1,024 characters, as many of CUB's are."""
    names: list[str] = []
    while (length := _LENGTH.match(symbol, at)) and (symbol[2] == "N" or not names):
        at = length.end() + int(length[1])
        names.append(symbol[length.end() : at])
    return "::".join(names) or symbol


def name_of_kernel(symbol: str) -> KernelName:
    symbol = without_static_prefix(symbol)
    if not (mangled := _SCOPES.match(symbol)):
        return KernelName(symbol, bare_name(symbol))
    if plain := _demangled(symbol):
        return KernelName(_MADE_UP_SCOPE.sub("", plain), bare_name(plain))
    return KernelName(symbol, bare_name(_leading_names(symbol, mangled.end())))


def _stacks(finding: Finding) -> tuple[Stack, Stack, Stack]:
    return finding.record.device_stack, finding.record.host_stack, finding.record.other_access


def _renamed(finding: Finding, names: Mapping[str, str]) -> Record:
    device, host, other = (
        tuple(replace(f, function=f.function and names.get(f.function, f.function)) for f in stack)
        for stack in _stacks(finding)
    )
    return replace(finding.record, device_stack=device, host_stack=host, other_access=other)


def demangler(findings: Iterable[Finding]) -> Callable[[Finding], Finding]:
    """Look up all of these findings' names in one call. With no demangler, they stay mangled."""
    names = {frame.function for each in findings for stack in _stacks(each) for frame in stack}
    symbols = {name: without_static_prefix(name) for name in names if name and name.isascii()}
    mangled = sorted(name for name, symbol in symbols.items() if symbol.startswith("_Z"))
    program = mangled and (shutil.which("cu++filt") or shutil.which("c++filt"))
    if not program:
        return lambda finding: finding
    text = "".join(f"{symbols[name]}\n" for name in mangled)
    answer = subprocess.run([program], input=text, capture_output=True, text=True).stdout
    plain = dict(zip(mangled, answer.splitlines(), strict=False))

    # Version 1 left a name with the prefix of a static function mangled.
    unprefixed = {name: each for name, each in plain.items() if name.startswith("_Z")}

    def demangle(finding: Finding) -> Finding:
        first = fingerprint_v1(_renamed(finding, unprefixed))
        return replace(identify(_renamed(finding, plain)), fingerprint_v1=first)

    return demangle
