"""A GPU, and the worker that owns it."""

import math
from dataclasses import dataclass, field

SLICE_PREFIX = "MIG-"
DRIVER_LOG_VARIABLE = "CUDA_LOG_FILE"

#: CUDA 12.9 has the log too, but its lines for a device fault have not been seen.
_FIRST_WITH_LOG = (13, 0)


def version_numbers(version: str) -> tuple[int, ...]:
    """Return the numbers of one of NVIDIA's versions, or none if the version is unknown."""
    return tuple(int(part) for part in version.split(".") if part.isdecimal())


@dataclass(frozen=True)
class Gpu:
    uuid: str
    name: str
    driver_version: str
    cuda_version: str
    capability: tuple[int, int] | None = None
    #: In exclusive-process mode, only one process at a time can use it.
    exclusive: bool = False

    @property
    def is_slice(self) -> bool:
        """Whether it is a MIG device. A process sees only one of those."""
        return self.uuid.startswith(SLICE_PREFIX)

    @property
    def driver_has_log(self) -> bool:
        """Whether its driver logs errors to the file that CUDA_LOG_FILE names."""
        return version_numbers(self.cuda_version) >= _FIRST_WITH_LOG


@dataclass(frozen=True, slots=True)
class Memory:
    gpu: float = 0
    host: float = 0


@dataclass(frozen=True)
class WorkerInfo:
    """The host, the GPU and the sanitizer of one worker."""

    host: str
    cores: int
    gpu: Gpu
    sanitizer: str
    sanitizer_version: str
    gpus_on_host: int = 1
    #: The memory that was free when the worker joined.
    free: Memory = field(default=Memory(math.inf, math.inf), compare=False)
