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

_NAME_START = re.compile(r"[A-Za-z_\[{]")

#: A boolean, or a value as old releases spell it: `int=256`.
_VALUE = re.compile(r"true|false|[\w ]+=.*")

#: NVIDIA's demangler writes a parameter's type as T1, T2 and so on. GNU's spells it out.
_NUMBERED_TYPE = re.compile(r"T(\d{1,4})\b")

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
    """One argument of a template."""

    #: It is empty for a number or an enumerator.
    name: str
    arguments: tuple["_Type", ...] = ()
    is_pointer: bool = False
    #: Whether it is a lambda or a function's address.
    is_code: bool = False


def _split_at_commas(text: str) -> Iterator[str]:
    """Split at each comma that is outside brackets."""
    outside = list(text)
    for start, end in bracketed(text):
        outside[start:end] = " " * (end - start)
    start = 0
    for index, char in enumerate(outside):
        if char == ",":
            yield text[start:index].strip()
            start = index + 1
    yield text[start:].strip()


def _listed(text: str, bracket: str) -> list[str]:
    """Return the items of each outermost list that opens with this bracket."""
    items: list[str] = []
    for start, end in bracketed(text):
        if text[start] == bracket:
            items.extend(_split_at_commas(text[start + 1 : end - 1]))
    return items


def _read_type(text: str, depth: int = 0) -> _Type:
    is_address = text.startswith("&")
    if is_address:
        text = text[2:-1] if text.startswith("&(") else text[1:]
    is_value = not _NAME_START.match(text) or _VALUE.fullmatch(text)
    is_function_type = text.endswith(")") and not is_address
    if is_value or is_function_type or depth > _MAX_NESTING:
        return _Type("")
    full_name = stable_name(bare_name(text.rstrip("*& ")))
    # One lambda is nested in others for each type that is dispatched on, so only the first counts.
    scope, first_lambda, _ = full_name.partition("::lambda")
    return _Type(
        name=scope + first_lambda,
        arguments=tuple(_read_type(each, depth + 1) for each in _listed(text, "<")),
        is_pointer=text.endswith("*"),
        is_code=is_address or bool(first_lambda),
    )


def _pointed_to(types: tuple[_Type, ...]) -> Iterator[str]:
    """Yield the name of each type that a plain pointer or one of Thrust's points to."""
    for each in types:
        if each.is_pointer:
            yield each.name
        if each.arguments and _POINTER.fullmatch(each.name):
            yield each.arguments[0].name
        yield from _pointed_to(each.arguments)


def _namespace(name: str) -> str:
    """Return the outermost namespace, which is empty for a global name."""
    outermost, separator, _ = name.partition("::")
    return outermost if separator else ""


def in_launcher_library(name: str) -> bool:
    return _namespace(name) in _LIBRARIES


def _belongs_to_launcher(name: str, kernel: str) -> bool:
    namespace = _namespace(name)
    return in_launcher_library(name) or (namespace != "" and namespace == _namespace(kernel))


def _code_in(type_: _Type, kernel: str, data: set[str], levels: int | None) -> Iterator[str]:
    """Yield the names of the code in a type and in its arguments.

    What is plainly code always counts. Unless `levels` is None, so does a type from outside the
    launcher's library, and so do that many levels of the library's own types.
    """
    name = type_.name
    is_own = _belongs_to_launcher(name, kernel)
    is_wrapper = _WRAPPER.fullmatch(name)
    inner_levels = max(levels - 1, 0) if is_own and levels is not None else None
    if type_.is_code or (_CALLABLE.fullmatch(name) and not is_wrapper):
        yield name
    elif not name or name in data or _DATA_OR_TUNING.fullmatch(name):
        return
    elif is_wrapper or levels is None:
        inner_levels = levels
    elif levels > 0 or not is_own:
        yield name
    for each in type_.arguments:
        yield from _code_in(each, kernel, data, inner_levels)


def _argument_position(parameter: str, positions: dict[str, int]) -> int:
    """Return the position of the template argument that is a parameter's type, or -1."""
    numbered = _NUMBERED_TYPE.match(parameter)
    if numbered:
        return int(numbered[1]) - 1
    return positions.get(parameter.removesuffix("::Params").rstrip("*& "), -1)


@lru_cache(maxsize=1024)
def launched_code(signature: str) -> tuple[str, ...]:
    """Return the sorted names of the functors, lambdas and functions in a kernel's template."""
    kernel = bare_name(signature)
    text = _NOISE.sub("", signature)
    arguments = _listed(text, "<")
    positions = {argument: position for position, argument in enumerate(arguments)}
    types = tuple(map(_read_type, arguments))

    # A type that the kernel gets a pointer to is data. One that it gets by value may be code.
    data = set(_pointed_to(types))
    passed_by_value: set[int] = set()
    for parameter in _listed(text, "("):
        position = _argument_position(parameter, positions)
        if not 0 <= position < len(types):
            continue
        if parameter.endswith("*"):
            data.add(types[position].name)
        elif "..." in parameter:
            passed_by_value.update(range(position, len(types)))
        else:
            passed_by_value.add(position)

    names: set[str] = set()
    for position, each in enumerate(types):
        may_be_run = position in passed_by_value or in_launcher_library(kernel)
        levels = _OWN_LEVELS if may_be_run else None
        names.update(_code_in(each, kernel, data, levels))
    return tuple(sorted(names))
