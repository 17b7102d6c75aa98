"""Waits for the GPU through NVIDIA's driver, whichever library the tests use it with."""

from __future__ import annotations

import ctypes
import os

NO_WAIT_VARIABLE = "CUDASAN_NO_GPU_WAIT"

_SUCCESS = 0


class Driver:
    """It never loads the driver, and never starts CUDA."""

    def __init__(self) -> None:
        self._library: ctypes.CDLL | None = None

    def has_context(self) -> bool:
        """Tell whether this thread has begun to use a GPU."""
        if self._library is None:
            try:
                self._library = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
            except OSError:
                return False
        context = ctypes.c_void_p()
        status = self._library.cuCtxGetCurrent(ctypes.byref(context))
        return status == _SUCCESS and bool(context)

    def synchronize(self) -> int:
        """Wait for every kernel of that context, and return CUDA's status."""
        assert self._library
        return int(self._library.cuCtxSynchronize())
