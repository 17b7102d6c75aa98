"""Selects PyTorch's and JAX's stream-ordered allocators, and keeps the user's other options.

Both the worker and the suite's own interpreter import this.
"""

from __future__ import annotations

from collections.abc import Mapping

#: PyTorch's releases differ in which of these wins.
TORCH_VARIABLES = TORCH, TORCH_GENERIC = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"
TORCH_BACKEND = "backend:cudaMallocAsync"
JAX, JAX_ALLOCATOR = "XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async"
#: CuPy has no variable of its own. Our start-up hook for Python reads this one.
CUPY = "CUDASAN_NO_CUPY_POOL"


def torch_options(value: str | None) -> list[str]:
    return list(filter(None, (value or "").replace(" ", "").split(",")))


def is_backend(option: str) -> bool:
    return option.startswith("backend:")


def with_torch_backend(environment: Mapping[str, str | None]) -> dict[str, str]:
    """The variables to set, with our backend in place of any other."""
    own, generic = (
        [option for option in torch_options(environment.get(name)) if not is_backend(option)]
        for name in TORCH_VARIABLES
    )
    merged = {TORCH: own or generic}
    if environment.get(TORCH_GENERIC) is not None:
        merged[TORCH_GENERIC] = generic or own
    return {name: ",".join([*options, TORCH_BACKEND]) for name, options in merged.items()}
