"""Foresees the block shapes that a configuration's hook will give to tensor descriptors.

A block shape is part of a kernel's type, so it must be known before the kernel can be compiled. The
hook must not run an extra time, so its rule is learnt from the launches so far. A wrong guess only
compiles a kernel that nothing launches.
"""

from __future__ import annotations

import copy

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python process.
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any


def _block_shape(argument: Any) -> list[int]:
    shape = getattr(argument, "block_shape", None)
    return list(shape) if isinstance(shape, (list, tuple)) else []


class BlockShapes:
    """Each method takes a configuration's values, and the arguments by position or name."""

    def __init__(self) -> None:
        #: For each axis of each descriptor, the rules that have given its size in every launch.
        #: A rule is the name of one of a configuration's values, or else a constant size.
        self._rules: dict[tuple[Any, int], set[str | int]] = {}

    def learn(self, values: Mapping[str, Any], arguments: Mapping[Any, Any]) -> None:
        for key, argument in arguments.items():
            for axis, size in enumerate(_block_shape(argument)):
                fitting: set[str | int] = {name for name in values if values[name] == size}
                fitting.add(size)
                self._rules[key, axis] = self._rules.get((key, axis), fitting) & fitting

    def foreseen(
        self, values: Mapping[str, Any], arguments: Mapping[Any, Any]
    ) -> dict[Any, Any] | None:
        """Return the arguments as the hook will leave them, or None if that is still in doubt."""
        foreseen = dict(arguments)
        for key, argument in arguments.items():
            shape = _block_shape(argument)
            for axis in range(len(shape)):
                rules = self._rules.get((key, axis), ())
                sizes = {values[rule] if isinstance(rule, str) else rule for rule in rules}
                if len(sizes) != 1:
                    return None
                shape[axis] = sizes.pop()
            if shape:
                foreseen[key] = copy.copy(argument)
                foreseen[key].block_shape = type(argument.block_shape)(shape)
        return foreseen
