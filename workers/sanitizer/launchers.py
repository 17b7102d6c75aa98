"""The code that a kernel template was given to run, as opposed to its sizes and types of data.

`for_each<Policy, long, join::probe<int>>` runs `join::probe`. Without line information, nothing
else tells it from every other use of `for_each`.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from cudasan_batch.workers.model.names import bare_name, bracketed, stable_name

_LIBRARIES = frozenset({"thrust", "cub", "at", "Kokkos", "cutlass", "RAJA"})

#: How many levels of a launcher's own types name its algorithm. Deeper ones are its tuning.
_OWN_LEVELS = 2

_MAX_NESTING = 24

_NOISE = re.compile(
    r"<unnamed>::|\(anonymous namespace\)::| ?\b(?:const|volatile)\b|^\[clone .*?\] "
)

_POINTER = re.compile(r"thrust::(?:\w+::)*(?:device_ptr|pointer)")

_CALLABLE = re.compile(r".*(?:Op|Ops|Fn|Func|Functor\w*|_op|_fn|_func|functor|::lambda)")

#: These say nothing themselves, but may hold something that does.
_WRAPPER = re.compile(
    r"(?:std|cuda|cute|c10|cutlass::(?:arch|layout))::.*|(?:thrust|cub|Kokkos)::\w+|__nv_h?dl_\w+"
    r"|(?i:.*(?:iterator|tuple|array|pair|offsetcalculator|(?:load|store)with(?:out)?cast)\w*)"
)

_DATA_OR_TUNING = re.compile(
    r"(?:bool|void|u?(?:char|short|int|long|longlong|float|double)\d?|unsigned|\w*int\d+(?:_t)?)"
    r"|(?:c2h|numeric)::.*|(?i:.*(?:policy|tuning).*)|.*(?:_view|dictionary_wrapper)"
    r"|(?i:(?:.*::)?_*(?:nv_|cu|cu_?float|cu_?double)?"
    r"(?:half|bfloat|tfloat|float_?e?\d|fp\d|complex)\w*)"
    r"|(?i:.*(?:traits|shape|config|tag|use_default|null_type|nulltype))"
)


@dataclass(frozen=True)
class _Type:
    #: Empty for a number or an enumerator.
    name: str
    arguments: tuple["_Type", ...] = ()
    pointer: bool = False
    #: A lambda or a function's address.
    code: bool = False


def _split(text: str) -> list[str]:
    """At each comma outside brackets."""
    outside = list(text)
    for start, end in bracketed(text):
        outside[start:end] = " " * (end - start)
    commas = [index for index, char in enumerate(outside) if char == ","]
    return [text[a + 1 : b].strip() for a, b in zip([-1, *commas], [*commas, None], strict=True)]


def _listed(text: str, bracket: str) -> list[str]:
    groups = (text[start + 1 : end - 1] for start, end in bracketed(text) if text[start] == bracket)
    return [each for group in groups for each in _split(group)]


def _read(text: str, depth: int = 0) -> _Type:
    if address := text.startswith("&"):
        text = text[2:-1] if text.startswith("&(") else text[1:]
    literal = not re.match(r"[A-Za-z_\[{]", text) or re.fullmatch(r"true|false|[\w ]+=.*", text)
    if literal or (text.endswith(")") and not address) or depth > _MAX_NESTING:
        return _Type("")
    # One lambda is nested in others for each type that is dispatched on.
    name, is_lambda, _ = stable_name(bare_name(text.rstrip("*& "))).partition("::lambda")
    arguments = tuple(_read(each, depth + 1) for each in _listed(text, "<"))
    return _Type(name + is_lambda, arguments, text.endswith("*"), address or bool(is_lambda))


def _pointed_to(types: tuple[_Type, ...], through_pointer: bool = False) -> Iterator[str]:
    for position, each in enumerate(types):
        if each.pointer or (through_pointer and not position):
            yield each.name
        yield from _pointed_to(each.arguments, bool(_POINTER.fullmatch(each.name)))


def _namespace(name: str) -> str:
    return name.rpartition("::")[0].partition("::")[0]


def in_launcher_library(name: str) -> bool:
    return _namespace(name) in _LIBRARIES


def _code_in(type_: _Type, kernel: str, data: set[str], levels: int | None) -> Iterator[str]:
    """With `levels` of None, only what is plainly code counts. Otherwise so do foreign types."""
    name = type_.name
    own = in_launcher_library(name) or _namespace(name) == _namespace(kernel) != ""
    if type_.code or (_CALLABLE.fullmatch(name) and not _WRAPPER.fullmatch(name)):
        yield name
        levels = levels and levels - 1 if own else None
    elif not name or name in data or _DATA_OR_TUNING.fullmatch(name):
        return
    elif levels is not None and not _WRAPPER.fullmatch(name):
        if levels or not own:
            yield name
        levels = max(levels - 1, 0) if own else None
    for each in type_.arguments:
        yield from _code_in(each, kernel, data, levels)


@lru_cache(maxsize=1024)
def launched_code(signature: str) -> tuple[str, ...]:
    """The sorted names of the functors, lambdas and functions among its template arguments."""
    text, kernel = _NOISE.sub("", signature), bare_name(signature)
    spelled, parameters = _listed(text, "<"), _listed(text, "(")
    types = tuple(map(_read, spelled))
    data = set(_pointed_to(types))
    passed: set[int] = set()
    # NVIDIA's demangler writes a parameter's type as T1, T2 and so on. GNU's spells it out.
    positions = {each: position for position, each in enumerate(spelled)}
    for parameter in parameters:
        numbered = re.match(r"T(\d{1,4})\b", parameter)
        plain = parameter.removesuffix("::Params").rstrip("*& ")
        position = int(numbered[1]) - 1 if numbered else positions.get(plain, -1)
        if 0 <= position < len(types) and parameter.endswith("*"):
            data.add(types[position].name)
        elif position >= 0:
            passed.update(range(position, len(types)) if "..." in parameter else [position])
    names: set[str] = set()
    for position, each in enumerate(types):
        launched = position in passed or in_launcher_library(kernel)
        names.update(_code_in(each, kernel, data, _OWN_LEVELS if launched else None))
    return tuple(sorted(names))
