"""Rules that pick out findings, to silence, suppress or expect them."""

from collections.abc import Iterable
from dataclasses import dataclass

from cudasan_batch.workers.model.finding import Finding, Record
from cudasan_batch.workers.model.names import base_name, matches

from .ownership import device_site, is_assert, name_of, nvidia_library

# CUDA's numbers for two of its errors.
OUT_OF_MEMORY = 2
FAILED_ASSERT = 710

#: The runtime's name and the driver's, for errors that come under either, or as a bare number.
_NAMES = {
    OUT_OF_MEMORY: ("cudaErrorMemoryAllocation", "CUDA_ERROR_OUT_OF_MEMORY"),
    700: ("cudaErrorIllegalAddress", "CUDA_ERROR_ILLEGAL_ADDRESS"),
    FAILED_ASSERT: ("cudaErrorAssert", "CUDA_ERROR_ASSERT"),
    715: ("cudaErrorIllegalInstruction", "CUDA_ERROR_ILLEGAL_INSTRUCTION"),
    716: ("cudaErrorMisalignedAddress", "CUDA_ERROR_MISALIGNED_ADDRESS"),
    719: ("cudaErrorLaunchFailure", "CUDA_ERROR_LAUNCH_FAILED"),
}


def _spellings(code: int) -> tuple[str, ...]:
    return *_NAMES.get(code, ()), str(code)


def error_names(record: Record) -> tuple[str, ...]:
    """Return every name of the CUDA error that a record stands for, the most familiar first."""
    if record.api:
        return record.api.error, *_spellings(record.api.code)
    return _spellings(FAILED_ASSERT) if is_assert(record) else ()


def is_out_of_memory(record: Record) -> bool:
    return record.api is not None and record.api.code == OUT_OF_MEMORY


def _any_match(glob: str | None, values: Iterable[str | None]) -> bool:
    """Tell whether a value matches the glob. A rule that has no such glob matches anything."""
    return glob is None or any(value is not None and matches(value, glob) for value in values)


def _path_endings(path: str | None) -> list[str]:
    parts = path.replace("\\", "/").split("/") if path else []
    return ["/".join(parts[start:]) for start in range(len(parts))]


@dataclass(frozen=True, kw_only=True)
class Pattern:
    """The globs of a rule, all of which must match. Every kind of rule is matched here."""

    fingerprint: str | None = None
    kind: str | None = None
    function: str | None = None
    file: str | None = None
    #: It matches any frame of the host stack.
    library: str | None = None
    nvidia_library: str | None = None
    call: str | None = None
    error: str | None = None
    suite: str | None = None
    test: str | None = None

    def holds_in(self, suite: str | None, test: str | None) -> bool:
        return _any_match(self.suite, [suite]) and _any_match(self.test, [test])

    def matches(self, finding: Finding, suite: str | None = None, test: str | None = None) -> bool:
        record = finding.record
        modules = (frame.module for frame in record.host_stack if frame.module)
        # A race may show its read's function, and an assert its operator. A rule may name either.
        on_device = name_of(device_site(record.device_stack))
        return (
            self.holds_in(suite, test)
            and _any_match(self.call, [record.api.name] if record.api else [])
            and _any_match(self.error, error_names(record))
            and _any_match(self.fingerprint, [finding.fingerprint])
            and _any_match(self.kind, [record.kind])
            and _any_match(self.function, [finding.function, finding.kernel, on_device])
            and _any_match(self.file, _path_endings(finding.file))
            and _any_match(self.library, map(base_name, modules))
            and (
                self.nvidia_library is None
                or _any_match(self.nvidia_library, [nvidia_library(record)])
            )
        )


@dataclass(frozen=True)
class ExpectedError:
    """An error that some tests of one suite provoke on purpose."""

    name: str
    pattern: Pattern

    def covers(self, test: str | None, evidence: Finding | int | str) -> bool:
        """Tell whether this rule expects a finding, an error or a signal in this test.

        A number is an error in the driver's log, and a text is a signal that killed a child.
        """
        if isinstance(evidence, Finding):
            return self.pattern.matches(evidence, test=test)
        names = (evidence,) if isinstance(evidence, str) else _spellings(evidence)
        return self.pattern.holds_in(None, test) and self.pattern.error in names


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
