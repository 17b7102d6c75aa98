"""Reads the names of a kernel's parameters from its CUDA source."""

from __future__ import annotations

import re

_COMMENT = r"//[^\n]*|/\*.*?\*/"
#: The start of a function's symbol, up to the end of the length of its name.
_MANGLED = r"_Z(\d+)"
_INNERMOST_TEMPLATE_ARGUMENTS = r"<[^<>]*>"
#: A parameter's type, its name, and any sizes of an array.
_PARAMETER = r"(?s).*[\s*&](\w+)\s*(?:\[[^\]]*\]\s*)*"
#: CuPy gives the array behind an element `x` of an ElementwiseKernel the name `_raw_x`.
_ARRAY_PREFIX = r"^_raw_"


def _plain_name(symbol: str) -> str:
    mangled = re.match(_MANGLED, symbol)
    return symbol[mangled.end() :][: int(mangled[1])] if mangled else symbol


def _names_in(parameters: str) -> tuple[str, ...]:
    removed = 1
    while removed:
        parameters, removed = re.subn(_INNERMOST_TEMPLATE_ARGUMENTS, " ", parameters)
    matches = [re.fullmatch(_PARAMETER, each.strip()) for each in parameters.split(",")]
    names = [re.sub(_ARRAY_PREFIX, "", match[1]) for match in matches if match]
    return tuple(names) if len(names) == len(matches) else ()


def parameters_of(symbol: str, source: str) -> tuple[str, ...]:
    """Return no names unless all definitions of the kernel agree, and no macro is in the way."""
    code = re.sub(_COMMENT, " ", source, flags=re.DOTALL)
    name = re.escape(_plain_name(symbol))
    definition = r"__global__[^;{}]{0,200}?\b" + name + r"\s*\(([^()#]*)\)\s*\{"
    variants = {_names_in(parameters) for parameters in re.findall(definition, code)}
    return variants.pop() if len(variants) == 1 else ()
