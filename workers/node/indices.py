"""Names GPUs in CUDA_VISIBLE_DEVICES by their indices, which many tests take it to hold.

CUDA and NVML may count differently: in a container, under Slurm, or where models are mixed. So an
index is used only if it is sure to lead to the GPU that NVML means. Otherwise the UUID is.
"""

import subprocess
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from .gpus import uuids_by_index

#: The values of CUDA_DEVICE_ORDER. A test may choose either, so the index must hold under both.
_ORDERS = ("FASTEST_FIRST", "PCI_BUS_ID")
_PROBE = (sys.executable, "-I", "-S", str(Path(__file__).with_name("device_at.py")))
_PROBE_SECONDS = 60


def _uuid_in_cuda(index: int, environment: Mapping[str, str], order: str) -> str | None:
    variables = {**environment, "CUDA_VISIBLE_DEVICES": str(index), "CUDA_DEVICE_ORDER": order}
    try:
        answer = subprocess.run(_PROBE, env=variables, capture_output=True, timeout=_PROBE_SECONDS)
    except subprocess.TimeoutExpired:
        return None
    return answer.stdout.decode().strip()


class GpuNames:
    """Turns UUIDs into entries of CUDA_VISIBLE_DEVICES. It asks CUDA about each GPU once."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self._environment = environment
        self._indices: dict[str, int | None] = {}

    def of(self, uuids: Sequence[str]) -> list[str]:
        """Return the GPUs' indices, or else their UUIDs, since CUDA takes no mixture of the two."""
        for uuid in uuids:
            if uuid not in self._indices:
                self._indices[uuid] = self._verified_index(uuid)
        indices = [self._indices[uuid] for uuid in uuids]
        return list(uuids) if None in indices else [str(index) for index in indices]

    def _verified_index(self, uuid: str) -> int | None:
        in_nvml = uuids_by_index()
        if uuid not in in_nvml:  # It is a MIG slice.
            return None
        index = in_nvml.index(uuid)
        if len(in_nvml) == 1:  # There is no other GPU that the index could lead to.
            return index
        with ThreadPoolExecutor() as pool:
            in_cuda = set(pool.map(partial(_uuid_in_cuda, index, self._environment), _ORDERS))
        return index if in_cuda == {uuid} else None
