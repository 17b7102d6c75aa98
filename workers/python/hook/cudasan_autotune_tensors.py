"""Undoes what a tuning launch does to a kernel's tensors.

Triton restores only the arguments that a kernel's author has listed. An in-place kernel with no
such list still passes its tests whenever a cached choice spares it the tuning. A sweep uses no
cached choice, so it has to restore the arguments itself.
"""

from __future__ import annotations

import contextlib
import os
import sys

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python process.
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator
    from typing import Any

    from . import cudasan_autotune_loop as loop
else:
    import cudasan_autotune_loop as loop

#: initcheck would report the copy of an output that is not written yet as a read of it.
_TOOLS_THAT_ALLOW_COPIES = ("memcheck", "racecheck", "synccheck")


@contextlib.contextmanager
def restored(arguments: Iterable[Any]) -> Iterator[None]:
    """Give the tensors among the arguments their contents back, unless the block raises."""
    copies = _copy_storages(arguments)
    yield
    for storage, copy in copies:
        storage.copy_(copy)


def _copy_storages(arguments: Iterable[Any]) -> list[tuple[Any, Any]]:
    """Copy each tensor's storage: that suits any strides, and autograd sees no change to it."""
    torch = sys.modules.get("torch")
    if torch is None or os.environ.get("CUDASAN_TOOL") not in _TOOLS_THAT_ALLOW_COPIES:
        return []
    storages = [tensor.untyped_storage() for tensor in _tensors(arguments, torch.Tensor)]
    distinct = {(storage.data_ptr(), storage.nbytes()): storage for storage in storages}
    loop.wait_for_gpu()  # Restoring must not undo what another stream is still writing.
    copies = []
    for storage in distinct.values():
        # A test must not fail for lack of room for a copy that few kernels need.
        with contextlib.suppress(torch.cuda.OutOfMemoryError):
            copies.append((storage, storage.clone()))
    return copies


def _tensors(arguments: Iterable[Any], tensor_class: type) -> Iterator[Any]:
    for argument in arguments:
        if isinstance(argument, tensor_class):
            yield argument
        elif isinstance(argument, (tuple, list)):
            yield from _tensors(argument, tensor_class)
        elif isinstance(getattr(argument, "base", None), tensor_class):
            yield argument.base  # It is a tensor descriptor, or a reinterpreted tensor.
