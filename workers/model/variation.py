"""How `submit --vary` changes the conditions of a test."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum


class Mode(StrEnum):
    STREAMS = "streams"
    SHAPES = "shapes"


@dataclass(frozen=True, slots=True, kw_only=True)
class Variation:
    """The conditions under which a finding came. Only a changed size has more than a mode."""

    mode: str
    #: Where the size is among the test's parameters, such as `shape[1]`. Commas join the places
    #: of a size that several shapes share.
    size: str | None = None
    old: int | None = None
    new: int | None = None
    #: The names in the test's `parametrize`, and the values to add to it, as Python text.
    parameters: str | None = None
    values: str | None = None
    #: Something in the test that may have been made for the old size.
    fixed_data: str | None = None

    @property
    def distance(self) -> int:
        return abs((self.new or 0) - (self.old or 0))


@dataclass(frozen=True, slots=True)
class Change:
    size: str
    new: int

    def __str__(self) -> str:
        return f"{self.size}={self.new}"


@dataclass(frozen=True, kw_only=True)
class Vary:
    """What a worker is asked to vary."""

    mode: Mode
    seed: int = 0
    #: The changes that have shown a defect, each after the name of its test. They come first.
    repeats: Sequence[tuple[str, Change]] = ()
    #: Whether no other change is tried.
    only_repeats: bool = False


def varied_label(label: str | None, mode: str | None) -> str | None:
    """Return a run's label. A history has one label, so each mode has a history of its own."""
    if not mode:
        return label
    own = f"vary-{mode}"
    plain = ordinary_label(label, mode)
    return f"{plain}/{own}" if plain else own


def ordinary_label(label: str | None, mode: str) -> str | None:
    """Return the label that a varied run would have without `--vary`."""
    plain, _, last = (label or "").rpartition("/")
    return (plain or None) if last == f"vary-{mode}" else label
