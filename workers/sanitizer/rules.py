"""Rules that pick out findings, to silence, suppress or expect them."""

from collections.abc import Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase

from cudasan_batch.workers.model.finding import Finding, Record
from cudasan_batch.workers.model.names import base_name, matches

from .ownership import device_site, is_assert, name_of, nvidia_library


def _any_match(pattern: str | None, values: Iterable[str | None]) -> bool:
    return pattern is None or any(
        value is not None and (value == pattern or fnmatchcase(value, pattern)) for value in values
    )


def _path_endings(path: str | None) -> list[str]:
    parts = path.replace("\\", "/").split("/") if path else []
    return ["/".join(parts[start:]) for start in range(len(parts))]


@dataclass(frozen=True, kw_only=True)
class Pattern:
    """Globs, all of which must match. `library` matches any frame of the host stack."""

    fingerprint: str | None = None
    kind: str | None = None
    function: str | None = None
    file: str | None = None
    library: str | None = None
    nvidia_library: str | None = None
    call: str | None = None
    error: str | None = None

    def matches(self, finding: Finding) -> bool:
        record = finding.record
        api = record.api
        modules = (frame.module for frame in record.host_stack if frame.module)
        # A race may show its read's function, and an assert its operator. A rule may name either.
        on_device = name_of(device_site(record.device_stack))
        return (
            _any_match(self.call, [api.name] if api else [])
            and _any_match(self.error, [api.error, str(api.code)] if api else [])
            and _any_match(self.fingerprint, [finding.fingerprint, finding.fingerprint_v1])
            and _any_match(self.kind, [record.kind])
            and _any_match(self.function, [finding.function, finding.kernel, on_device])
            and _any_match(self.file, _path_endings(finding.file))
            and _any_match(self.library, map(base_name, modules))
            and (
                self.nvidia_library is None
                or _any_match(self.nvidia_library, [nvidia_library(record)])
            )
        )


def _probes(libraries: list[str], calls: list[str], errors: list[str]) -> tuple[Pattern, ...]:
    return tuple(
        Pattern(library=library, call=call, error=error)
        for library in libraries
        for call in calls
        for error in errors
    )


_POINTER_PROBES = [
    "cuPointerGetAttribute*",
    "cudaPointerGetAttributes",
    "cuMemRetainAllocationHandle",
    "cuMemGetAddressRange",
]

_CONTEXT_PROBES = ["cuCtxGetDevice", "cuCtxGetApiVersion", "cuCtxGetFlags"]

_MPI = ["libmpi*", "libuc[pst]*", "libopen-pal*", "mca_*", "libfabric*"]

#: API errors that libraries cause on purpose. Codes: 1 invalid value, 3 not initialised,
#: 201 invalid context, 209 no kernel image, 500 not found, 704 peer access already enabled.
PRESETS = {
    "cuda-python": (
        *(Pattern(call="cuGetProcAddress", error=code) for code in ("1", "500")),
        *_probes(["*.cpython-*"], _CONTEXT_PROBES, ["3", "201"]),
    ),
    "nccl": (
        *_probes(["libnccl*"], _POINTER_PROBES, ["1"]),
        *_probes(["libnccl*"], ["cudaFuncGetAttributes", "cudaGetLastError"], ["209"]),
        *_probes(["libnccl*"], ["cudaDeviceEnablePeerAccess", "cudaGetLastError"], ["704"]),
    ),
    "mpi": _probes(_MPI, _POINTER_PROBES + _CONTEXT_PROBES, ["1", "3", "201"]),
    # With the allocator that we select, memcheck reports this of correct JAX code.
    "jax": (Pattern(kind="stream-order", function="stream_executor::gpu::*::Memcpy*"),),
}

OUT_OF_MEMORY = 2

#: The runtime's name and the driver's, for errors that come under either, or as a bare number.
_NAMES = {
    OUT_OF_MEMORY: ("cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY"),
    700: ("cudaErrorIllegalAddress", "CUDA_ERROR_ILLEGAL_ADDRESS"),
    710: ("cudaErrorAssert", "CUDA_ERROR_ASSERT"),
    715: ("cudaErrorIllegalInstruction", "CUDA_ERROR_ILLEGAL_INSTRUCTION"),
    716: ("cudaErrorMisalignedAddress", "CUDA_ERROR_MISALIGNED_ADDRESS"),
    719: ("cudaErrorLaunchFailure", "CUDA_ERROR_LAUNCH_FAILED"),
}


def _spellings(code: int) -> tuple[str, ...]:
    return *_NAMES.get(code, ()), str(code)


def error_names(record: Record) -> tuple[str, ...]:
    """Every name of the CUDA error that a record stands for, the most familiar first."""
    if record.api:
        return record.api.error, *_spellings(record.api.code)
    return _spellings(710) if is_assert(record) else ()


def is_out_of_memory(record: Record) -> bool:
    return record.api is not None and record.api.code == OUT_OF_MEMORY


@dataclass(frozen=True)
class ExpectedError:
    name: str
    #: A glob.
    test: str
    error: str | None
    pattern: Pattern

    def covers(self, test: str | None, evidence: Finding | int) -> bool:
        """A number is an error in the driver's log, which tells nothing more about it."""
        if test is None or not matches(test, self.test):
            return False
        if isinstance(evidence, int):
            return self.error in _spellings(evidence)
        named = self.error is None or self.error in error_names(evidence.record)
        return named and self.pattern.matches(evidence)
