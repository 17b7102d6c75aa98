"""Launches empty kernels, from which the worker learns how the sanitizer prints each stream.

The sanitizer prints a stream as an address, and nothing says which one is the default stream's.
"""

from __future__ import annotations

import ctypes

ON_DEFAULT_STREAM = "cudasan_on_default_stream"
ON_TEST_STREAM = "cudasan_on_test_stream"

#: The null stream, and CU_STREAM_LEGACY.
DEFAULT_HANDLES = (0, 1)

_PTX = f"""
.version 6.3
.target sm_60
.address_size 64
.visible .entry {ON_DEFAULT_STREAM}() {{ ret; }}
.visible .entry {ON_TEST_STREAM}() {{ ret; }}
"""


class Markers:
    """The kernels are in the primary context of the first GPU, as those of PyTorch and CuPy are."""

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._context = ctypes.c_void_p()
        self._module = ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), 0)
        self._call("cuCtxSetCurrent", self._context)
        self._call("cuModuleLoadData", ctypes.byref(self._module), _PTX.encode())

    def _call(self, name: str, *arguments: object) -> None:
        status = getattr(self._driver, name)(*arguments)
        if status:
            raise RuntimeError(f"{name} returned CUDA error {status}")

    def _launch(self, kernel: str, stream: int) -> None:
        function = ctypes.c_void_p()
        self._call("cuModuleGetFunction", ctypes.byref(function), self._module, kernel.encode())
        one_thread = (1, 1, 1, 1, 1, 1)
        self._call("cuLaunchKernel", function, *one_thread, 0, ctypes.c_void_p(stream), None, None)

    def launch(self, test_stream: int) -> None:
        """Mark the streams, and wait for all that the default stream has been given so far."""
        self._call("cuCtxSetCurrent", self._context)
        for handle in DEFAULT_HANDLES:
            self._launch(ON_DEFAULT_STREAM, handle)
        self._launch(ON_TEST_STREAM, test_stream)
        self._call("cuCtxSynchronize")
