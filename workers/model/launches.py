"""The launches of kernels, folded to one entry for each kernel."""

import sys
from dataclasses import dataclass
from typing import NamedTuple


class Launch(NamedTuple):
    #: The kernel's mangled name, as the sanitizer prints it.
    symbol: str
    shape: int
    #: Whether a filter kept it from being checked.
    excluded: bool


@dataclass(slots=True)
class Launched:
    """The launches of one kernel. Only `excluded` counts those that a filter left unchecked."""

    count: int = 0
    excluded: int = 0
    shapes: int = 0

    def __add__(self, other: "Launched") -> "Launched":
        return Launched(
            count=self.count + other.count,
            excluded=self.excluded + other.excluded,
            shapes=self.shapes | other.shapes,
        )

    def __reduce__(self) -> tuple[object, ...]:
        return Launched, (self.count, self.excluded, self.shapes)


#: The launches of each kernel, by its symbol.
Launches = dict[str, Launched]


def with_launch(launches: Launches | None, launch: Launch) -> Launches:
    """Add a launch to these, in place unless they are empty, and return them."""
    launches = launches or {}
    launched = launches.get(launch.symbol)
    if launched is None:
        launched = Launched()
        # Thousands of tests launch the same kernels, and their symbols are long.
        launches[sys.intern(launch.symbol)] = launched
    if launch.excluded:
        launched.excluded += 1
    else:
        launched.count += 1
        launched.shapes |= launch.shape
    return launches
