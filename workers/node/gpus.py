"""The node's GPUs, through NVML."""

import contextlib
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import pynvml

from cudasan_batch.workers.model.errors import GpuError
from cudasan_batch.workers.model.gpu import SLICE_PREFIX, Gpu

T = TypeVar("T")

#: On an exclusive GPU, a killed process or another user's short job has this long to leave.
WAIT_SECONDS = 30

_POLL_SECONDS = 0.05

_FIND_THE_DRIVER = "see that `nvidia-smi` lists a GPU, and start a container with `--gpus all`"
_CORRECT_THE_SELECTION = "unset CUDA_VISIBLE_DEVICES, or set it to what `nvidia-smi -L` lists"

_LOST = "NVML reports the GPU lost or in error"


@contextlib.contextmanager
def _nvml(failure: str, remedy: str = "") -> Iterator[None]:
    """Turn an error of NVML into a GpuError that starts with `failure` and ends with `remedy`."""
    try:
        yield
    except pynvml.NVMLError as error:
        message = f"{failure} ({error}): {remedy}" if remedy else f"{failure}: {error}"
        raise GpuError(message) from None


def _if_supported(query: Callable[..., T], *arguments: Any) -> T | None:
    try:
        return query(*arguments)
    except pynvml.NVMLError as error:
        if error.value in (
            pynvml.NVML_ERROR_NOT_SUPPORTED,
            pynvml.NVML_ERROR_NO_PERMISSION,
            pynvml.NVML_ERROR_INVALID_ARGUMENT,  # The question is only for whole GPUs.
            pynvml.NVML_ERROR_NOT_FOUND,  # There is no slice at that index.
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
        uuid=pynvml.nvmlDeviceGetUUID(handle),
        name=pynvml.nvmlDeviceGetName(handle),
        driver_version=pynvml.nvmlSystemGetDriverVersion(),
        cuda_version=f"{cuda // 1000}.{cuda % 1000 // 10}",
        capability=_if_supported(pynvml.nvmlDeviceGetCudaComputeCapability, _whole_gpu(handle)),
        exclusive=mode == pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS,
    )


@dataclass(frozen=True)
class _Device:
    """A physical GPU, as NVML lists it."""

    index: int
    uuid: str
    #: The GPU itself or, in MIG mode, its slices.
    usable: list[Gpu]

    def is_named_by(self, word: str) -> bool:
        return word == str(self.index) or (word.startswith("GPU-") and self.uuid.startswith(word))


def _usable_gpus(handle: Any) -> list[Gpu]:
    current_mode, _ = _if_supported(pynvml.nvmlDeviceGetMigMode, handle) or (None, None)
    if current_mode != pynvml.NVML_DEVICE_MIG_ENABLE:
        return [_describe(handle)]
    slices = []
    for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(handle)):
        slice_handle = _if_supported(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, handle, index)
        if slice_handle is not None:
            slices.append(_describe(slice_handle))
    return slices


def _devices() -> list[_Device]:
    with _nvml("no GPU: NVML is not available", _FIND_THE_DRIVER):
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    devices = []
    for index in range(count):
        # A GPU that has fallen off the bus must not hide the others.
        with contextlib.suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            devices.append(_Device(index, pynvml.nvmlDeviceGetUUID(handle), _usable_gpus(handle)))
    return devices


def _named_by(word: str, devices: list[_Device]) -> list[Gpu] | None:
    """Return what an entry of CUDA_VISIBLE_DEVICES stands for, or None if the entry is bad."""
    if word.startswith(SLICE_PREFIX):
        with _nvml(f"no GPU: NVML does not know {word}", _CORRECT_THE_SELECTION):
            return [_describe(pynvml.nvmlDeviceGetHandleByUUID(word))]
    matches = [device for device in devices if device.is_named_by(word)]
    return matches[0].usable if len(matches) == 1 else None


def _selected(selection: str, devices: list[_Device]) -> list[Gpu]:
    entries: list[list[Gpu]] = []
    for word in selection.split(","):
        gpus = _named_by(word.strip(), devices)
        if gpus is None or (gpus and gpus in entries):
            break  # As CUDA does, ignore everything from the first bad or repeated entry on.
        entries.append(gpus)
    if not entries:
        raise GpuError(
            f"no GPU: CUDA_VISIBLE_DEVICES={selection!r} admits none of the {len(devices)}:"
            f" {_CORRECT_THE_SELECTION}"
        )
    return [gpu for gpus in entries for gpu in gpus]


def visible_gpus(selection: str | None) -> list[Gpu]:
    """Return the GPUs that this value of CUDA_VISIBLE_DEVICES admits.

    An entry is an index, a UUID or the start of one. A GPU in MIG mode stands for all its slices.
    """
    devices = _devices()
    if not devices:
        raise GpuError(f"no GPU: NVML lists none: {_FIND_THE_DRIVER}")
    if selection is None:
        gpus = [gpu for device in devices for gpu in device.usable]
    else:
        gpus = _selected(selection, devices)
    if not gpus:
        raise GpuError(
            "no GPU: MIG mode is on, and there is no slice that this process may use:"
            " create one with `nvidia-smi mig`, or give the container one"
        )
    return list(dict.fromkeys(gpus))


def uuids_by_index() -> list[str | None]:
    """Return the UUID of each physical GPU, or None for one that does not answer."""
    uuids = {device.index: device.uuid for device in _devices()}
    with _nvml(_LOST):
        return [uuids.get(index) for index in range(pynvml.nvmlDeviceGetCount())]


def check_health(gpu: Gpu) -> None:
    with _nvml(_LOST):
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        _if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle)
        mode = _if_supported(pynvml.nvmlDeviceGetComputeMode, handle)
        if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
            raise GpuError("the GPU's compute mode is `prohibited`, so no process can use it")
        errors = _if_supported(
            pynvml.nvmlDeviceGetTotalEccErrors,
            handle,
            pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
            pynvml.NVML_VOLATILE_ECC,
        )
        if errors:
            raise GpuError(f"NVML reports {errors} uncorrected memory errors on the GPU")


class GpuMemory(NamedTuple):
    """A reading of a GPU's memory, in bytes."""

    #: None if NVML does not tell.
    free: int | None
    used_by_pid: dict[int, int]


def memory(gpu: Gpu) -> GpuMemory:
    with _nvml(_LOST):
        handle = pynvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
        info = _if_supported(pynvml.nvmlDeviceGetMemoryInfo, handle)
        processes = _if_supported(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or []
    return GpuMemory(
        free=info.free if info else None,
        used_by_pid={process.pid: process.usedGpuMemory or 0 for process in processes},
    )


class ExclusiveGpu:
    """Watches who holds a GPU in exclusive-process mode. No process holds any other GPU."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        #: Processes that outlasted a wait. An MPS server never leaves, but it lets others in.
        self._staying: set[int] = set()

    def _holders(self) -> set[int]:
        return set(memory(self._gpu).used_by_pid) if self._gpu.exclusive else set()

    def wait(self) -> bool:
        """Wait for the GPU to be free, and return False if a new process stays on it.

        Only a canary can tell whether that process keeps others out.
        """
        deadline = time.monotonic() + WAIT_SECONDS
        while new_holders := self._holders() - self._staying:
            if time.monotonic() > deadline:
                self._staying |= new_holders
                return False
            time.sleep(_POLL_SECONDS)
        return True

    def explain(self, failure: str) -> str:
        """Add to a failure's message that another process has the GPU, if one does."""
        holders = self._holders()
        if not holders:
            return failure
        return f"the GPU is in exclusive-process mode and process {min(holders)} has it: {failure}"
