"""The launches of kernels, folded to one entry for each kernel."""

import sys
from dataclasses import dataclass
from typing import NamedTuple


class Launch(NamedTuple):
    #: As the sanitizer prints it, which is mangled.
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
        counts = self.count + other.count, self.excluded + other.excluded
        return Launched(*counts, self.shapes | other.shapes)

    def __reduce__(self) -> tuple[object, ...]:
        return Launched, (self.count, self.excluded, self.shapes)


#: By symbol.
Launches = dict[str, Launched]


def with_launch(launches: Launches | None, launch: Launch) -> Launches:
    launches = launches or {}
    if (launched := launches.get(launch.symbol)) is None:
        launched = launches[sys.intern(launch.symbol)] = Launched()
    if launch.excluded:
        launched.excluded += 1
    else:
        launched.count += 1
        launched.shapes |= launch.shape
    return launches
