"""The launch of a Triton or CuPy kernel that made a record, as the start-up hook noted it."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Constant:
    name: str
    value: str


@dataclass(frozen=True, slots=True, kw_only=True)
class Tensor:
    dtype: str
    shape: Sequence[int]
    #: In elements.
    strides: Sequence[int]
    #: How many elements the access's first bad byte is from the tensor's first element.
    element: int


@dataclass(frozen=True, slots=True, kw_only=True)
class KernelLaunch:
    """The launch that made a record. If several may have, this holds what they have in common."""

    library: str
    grid: Sequence[int] | None = None
    #: The values of its `constexpr` parameters, an autotuner's included.
    constants: Sequence[Constant] = ()
    #: The rest of an autotuner's configuration, such as `num_warps`.
    options: Sequence[Constant] = ()
    #: The argument that the access was meant for.
    tensor: Tensor | None = None
