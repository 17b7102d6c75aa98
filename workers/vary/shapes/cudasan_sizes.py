"""Finds the sizes among a test's parameters, and changes them. This keeps to Python 3.8."""

from __future__ import annotations

import re
import types
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

#: A parameter whose name ends in one of these words is no size.
_NO_SIZE = re.compile(
    r"(?:.*_)?(?:seed|axis|axes|index|indices|idx|id|offset|position|start|end|diagonal|perm"
    r"|permutation|order|ord|mode|kind|type|dtype|reduction|version|device|bits|flag|scalar"
    r"|value|val|alpha|beta|scale|eps|atol|rtol|threshold|correction|decimals|exponent|temperature"
    r"|iteration|iter|repeat|warp|stage|world_size|data|label|target)s?\d*"
    r"|(?:(?:start|end|src|dst|reduce|cat|split)_)?dims?(?:\d|_list)?|p|rank|expected.*"
)
#: A longer sequence of numbers is data, and no shape.
_MOST_ITEMS = 12
_LARGEST = 2**31 - 2
#: Numbers below this are in every test, and say nothing about its sizes.
_SMALLEST_TELLING = 4
_MOST_NUMBERS = 10_000

_PLACE = re.compile(r"(\w+)((?:\[\d+\])*)")


class Place(NamedTuple):
    parameter: str
    indices: tuple[int, ...] = ()

    def __str__(self) -> str:
        return self.parameter + "".join(f"[{index}]" for index in self.indices)


def places_in(size: str) -> list[Place]:
    """Read a size's name, such as `a[0],b[0]`."""
    return [
        Place(name, tuple(map(int, re.findall(r"\d+", indices))))
        for name, indices in _PLACE.findall(size)
    ]


def _is_sequence(value: Any) -> bool:
    return isinstance(value, (tuple, list))


def _numbers(value: Any, place: Place) -> Iterator[tuple[Place, int]]:
    if type(value) is int:
        if 0 < value <= _LARGEST:
            yield place, value
    elif _is_sequence(value) and len(value) <= _MOST_ITEMS:
        for index, item in enumerate(value):
            yield from _numbers(item, Place(place.parameter, (*place.indices, index)))


def _item(values: Mapping[str, Any], parameter: str, indices: Sequence[int]) -> Any:
    value = values[parameter]
    for index in indices:
        value = value[index]
    return value


def _are_one_size(one: Place, other: Place, values: Mapping[str, Any]) -> bool:
    """Tell whether two equal numbers are on the same axis of two shapes, from either end."""
    if not (one.indices and other.indices):
        return False
    if (one.parameter, one.indices[:-1]) == (other.parameter, other.indices[:-1]):
        return False
    from_end = [
        len(_item(values, each.parameter, each.indices[:-1])) - each.indices[-1]
        for each in (one, other)
    ]
    return one.indices[-1] == other.indices[-1] or from_end[0] == from_end[1]


def sizes_in(values: Mapping[str, Any]) -> dict[str, int]:
    """Return the sizes in one line of a `parametrize`, by name.

    Shapes that agree on an axis probably have to, so they change together.
    """
    groups: list[tuple[list[Place], int]] = []
    for parameter, value in values.items():
        if _NO_SIZE.fullmatch(parameter.lower()):
            continue
        for place, number in _numbers(value, Place(parameter)):
            for places, shared in groups:
                if shared == number and all(_are_one_size(place, p, values) for p in places):
                    places.append(place)
                    break
            else:
                groups.append(([place], number))
    return {",".join(map(str, places)): number for places, number in groups}


def _replaced(value: Any, indices: Sequence[int], new: int) -> Any:
    if not indices:
        return new
    items = list(value)
    items[indices[0]] = _replaced(items[indices[0]], indices[1:], new)
    return getattr(value, "_make", type(value))(items)


def with_size(values: Mapping[str, Any], size: str, new: int) -> dict[str, Any]:
    changed = dict(values)
    for parameter, indices in places_in(size):
        changed[parameter] = _replaced(changed[parameter], indices, new)
    return changed


def _text_of(value: Any) -> str:
    is_named = isinstance(value, (type, types.FunctionType, types.BuiltinFunctionType))
    return value.__name__ if is_named else repr(value)


def line_of(values: Mapping[str, Any]) -> str:
    """Return these values as a `parametrize` lists them."""
    text = ", ".join(map(_text_of, values.values()))
    return f"({text})" if len(values) > 1 else text


def _whole_numbers(value: Any) -> Iterator[int]:
    if type(value) is int:
        yield value
    elif _is_sequence(value):
        for item in value[:_MOST_NUMBERS]:
            yield from _whole_numbers(item)


def _is_made_for(value: Any, old: int, new: int) -> bool:
    """Tell whether a value has the old size, or may hold an index that the new size lacks."""
    if hasattr(type(value), "shape") and hasattr(type(value), "dtype"):
        return old in value.shape or (new < old and "int" in str(value.dtype))
    if old < _SMALLEST_TELLING:
        return False
    if not _is_sequence(value):
        return type(value) is int and (value == old or new <= value == old - 1)
    numbers = list(_whole_numbers(value))
    has_old_length = bool(numbers) and len(value) == old
    return has_old_length or any(each == old or max(new, 2) <= each < old for each in numbers)


def fixed_data(function: Any, others: Mapping[str, Any], old: int, new: int) -> str | None:
    """Name something of a test that stays as it is, and that seems made for the old size.

    `others` holds its arguments that are not changed.
    """
    for name, value in others.items():
        # A lone number beside a size is most often another size, unless its name says otherwise.
        is_other_size = type(value) is int and not _NO_SIZE.fullmatch(name.lower())
        if not is_other_size and _is_made_for(value, old, new):
            return f"its argument `{name}`"
    code = function.__code__
    for name in code.co_names:
        if _is_made_for(function.__globals__.get(name), old, new):
            return f"the global `{name}`"
    for constant in code.co_consts:
        if _is_made_for(constant, old, new):
            return f"the constant {constant!r:.40}"
    return None
