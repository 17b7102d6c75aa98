"""A GPU, and the worker that owns it."""

import math
from dataclasses import dataclass, field

SLICE_PREFIX = "MIG-"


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


@dataclass(frozen=True, slots=True)
class Memory:
    gpu: float = 0
    host: float = 0


@dataclass(frozen=True)
class WorkerInfo:
    """Where results come from."""

    host: str
    cores: int
    gpu: Gpu
    sanitizer: str
    sanitizer_version: str
    gpus_on_host: int = 1
    #: When it joined.
    free: Memory = field(default=Memory(math.inf, math.inf), compare=False)
