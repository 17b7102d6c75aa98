"""The node's GPUs, through NVML."""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import pynvml

from cudasan_batch.workers.model.errors import GpuError
from cudasan_batch.workers.model.gpu import SLICE_PREFIX, Gpu

T = TypeVar("T")


@contextlib.contextmanager
def _nvml(failure: str) -> Iterator[None]:
    try:
        yield
    except pynvml.NVMLError as error:
        raise GpuError(f"{failure}: {error}") from None


def _if_supported(query: Callable[..., T], *arguments: Any) -> T | None:
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in (
            pynvml.NVML_ERROR_NOT_SUPPORTED,
            pynvml.NVML_ERROR_NO_PERMISSION,
            pynvml.NVML_ERROR_INVALID_ARGUMENT,  # A question that is only for whole GPUs.
            pynvml.NVML_ERROR_NOT_FOUND,  # A place for a slice that has none.
        ):
            return None
        raise


def _whole_gpu(handle: Any) -> Any:
    if pynvml.nvmlDeviceGetUUID(handle).startswith(SLICE_PREFIX):
        return pynvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(handle)
    return handle


def _describe(handle: Any) -> Gpu:
    cuda = pynvml.nvmlSystemGetCudaDriverVersion()
    mode = _if_supported(pynvml.nvmlDeviceGetComputeMode, handle)
    return Gpu(
        pynvml.nvmlDeviceGetUUID(handle),
        pynvml.nvmlDeviceGetName(handle),
        pynvml.nvmlSystemGetDriverVersion(),
        f"{cuda // 1000}.{cuda % 1000 // 10}",
        _if_supported(pynvml.nvmlDeviceGetCudaComputeCapability, _whole_gpu(handle)),
        mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
    )


def _usable_parts(handle: Any) -> list[Gpu]:
    """The GPU itself or, in MIG mode, its slices."""
    current, _ = _if_supported(pynvml.nvmlDeviceGetMigMode, handle) or (None, None)
    if current != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [_describe(handle)]
    places = range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle))
    slices = (_if_supported(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, n) for n in places)
    return [_describe(each) for each in slices if each is not None]


def _all_gpus() -> dict[tuple[str, str], list[Gpu]]:
    """By NVML's index and UUID. One that has fallen off the bus does not hide the others."""
    with _nvml("no GPU: NVML is not available"):
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    gpus = {}
    for index in range(count):
        with contextlib.suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            gpus[str(index), pynvml.nvmlDeviceGetUUID(handle)] = _usable_parts(handle)
    return gpus


def _selected(selection: str, gpus: dict[tuple[str, str], list[Gpu]]) -> list[list[Gpu]]:
    chosen: list[list[Gpu]] = []
    for word in map(str.strip, selection.split(",")):
        if word.startswith(SLICE_PREFIX):
            with _nvml(f"no GPU: NVML does not know {word}"):
                matches = [[_describe(pynvml.nvmlDeviceGetHandleByUUID(word))]]
        else:
            matches = [
                parts
                for (index, uuid), parts in gpus.items()
                if word == index or (word.startswith("GPU-") and uuid.startswith(word))
            ]
        if len(matches) != 1 or (matches[0] and matches[0] in chosen):
            break  # As CUDA does, ignore everything from the first bad entry on.
        chosen += matches
    if not chosen:
        raise GpuError(f"no GPU: CUDA_VISIBLE_DEVICES={selection!r} admits none of the {len(gpus)}")
    return chosen


def visible_gpus(selection: str | None) -> list[Gpu]:
    """The GPUs that this value of CUDA_VISIBLE_DEVICES admits: indices, UUIDs or their starts.

    A GPU in MIG mode stands for all of its slices.
    """
    gpus = _all_gpus()
    if not gpus:
        raise GpuError("no GPU: NVML lists none")
    chosen = gpus.values() if selection is None else _selected(selection, gpus)
    if not any(chosen):
        raise GpuError("no GPU: MIG mode is on, and there is no slice that this process may use")
    return list(dict.fromkeys(gpu for parts in chosen for gpu in parts))


def check_health(gpu: Gpu) -> None:
    with _nvml("NVML reports the GPU lost or in error"):
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        _if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle)
        mode = _if_supported(pynvml.nvmlDeviceGetComputeMode, handle)
        if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
            raise GpuError("the GPU's compute mode is `prohibited`, so no process can use it")
        uncorrected = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC
        if errors := _if_supported(pynvml.nvmlDeviceGetTotalEccErrors, handle, *uncorrected):
            raise GpuError(f"NVML reports {errors} uncorrected memory errors on the GPU")


def memory(gpu: Gpu) -> tuple[int | None, dict[int, int]]:
    """Free bytes, and bytes in use by each process id."""
    with _nvml("NVML reports the GPU lost or in error"):
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        total = _if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle)
        users = _if_supported(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
        return total and total.free, {user.pid: user.usedGpuMemory or 0 for user in users}


#: For a killed process to lose its context, or for another user's short job to end.
WAIT_SECONDS = 30

_POLL_SECONDS = 0.05


class ExclusiveGpu:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        #: Processes that outlasted a wait. An MPS server never leaves, and lets others in.
        self._staying: set[int] = set()

    def _holders(self) -> set[int]:
        return set(memory(self._gpu)[1]) if self._gpu.exclusive else set()

    def wait(self) -> bool:
        """False if a process has stayed that had not before. Only a canary tells what that does."""
        deadline = time.monotonic() + WAIT_SECONDS
        while new := self._holders() - self._staying:
            if time.monotonic() > deadline:
                self._staying |= new
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def explain(self, failure: str) -> str:
        if not (holders := self._holders()):
            return failure
        return f"the GPU is in exclusive-process mode and process {min(holders)} has it: {failure}"
