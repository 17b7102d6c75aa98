"""A CUDA test program that needs only Python and the driver: the canary, and the demo's suite.

It is run by path, and speaks as much of GoogleTest's protocol as a sweep uses.
"""

import ctypes
import os
import sys
from collections.abc import Callable

GENERATE_LINE_INFO = 13
BUFFER_BYTES = 128 * 4


class DriverError(Exception):
    pass


class Device:
    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._context, self._module = ctypes.c_void_p(), ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(self._context), 0)
        self._call("cuCtxSetCurrent", self._context)
        with open(os.path.join(os.path.dirname(__file__), "kernels.ptx"), "rb") as ptx:
            options, values = (ctypes.c_int * 1)(GENERATE_LINE_INFO), (ctypes.c_void_p * 1)(1)
            module = ctypes.byref(self._module)
            self._call("cuModuleLoadDataEx", module, ptx.read(), 1, options, values)

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise DriverError(f"{name} returned CUDA error {status}")

    def allocate(self) -> ctypes.c_void_p:
        buffer = ctypes.c_void_p()
        size = ctypes.c_size_t(BUFFER_BYTES)
        if status := self._driver.cuMemAlloc_v2(ctypes.byref(buffer), size):
            raise DriverError(f"cuMemAlloc returned CUDA error {status}")
        return buffer

    def launch(self, kernel: bytes, threads: int) -> None:
        function, buffer = ctypes.c_void_p(), self.allocate()
        self._call("cuModuleGetFunction", ctypes.byref(function), self._module, kernel)
        parameters = (ctypes.c_void_p * 1)(ctypes.addressof(buffer))
        self._call("cuLaunchKernel", function, 1, 1, 1, threads, 1, 1, 0, None, parameters, None)
        self._call("cuCtxSynchronize")
        self._call("cuMemFree_v2", buffer)

    def close(self) -> None:
        self._driver.cuDevicePrimaryCtxRelease_v2(0)


def forget_to_free(gpu: Device) -> None:
    gpu.allocate()


TESTS: dict[str, Callable[[Device], None]] = {
    "Fills": lambda gpu: gpu.launch(b"fill", 128),
    "ForgetsToFree": forget_to_free,
    "WritesPastTheEnd": lambda gpu: gpu.launch(b"overrun", 128),
    "ReversesWithoutABarrier": lambda gpu: gpu.launch(b"reverse", 128),
    "ReadsWhatNobodyWrote": lambda gpu: gpu.launch(b"increment", 2),
    "WaitsAtTwoBarriers": lambda gpu: gpu.launch(b"diverge", 33),
}


def main(arguments: list[str]) -> int:
    flags = {name: value for name, _, value in (each.partition("=") for each in arguments)}
    if "--gtest_list_tests" in flags:
        print("Demo.", *TESTS, sep="\n  ")
        return 0
    wanted = flags["--gtest_filter"].split(":")
    gpu, failed = Device(), False
    for name, test in TESTS.items():
        if f"Demo.{name}" not in wanted:
            continue
        print(f"[ RUN      ] Demo.{name}", flush=True)
        try:
            test(gpu)
            print(f"[       OK ] Demo.{name} (0 ms)", flush=True)
        except DriverError as error:
            print(f"{error}\n[  FAILED  ] Demo.{name} (0 ms)", flush=True)
            failed = True
    gpu.close()
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main(sys.argv[1:]))
    except (DriverError, OSError) as problem:
        sys.exit(str(problem))
