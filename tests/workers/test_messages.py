"""What a record means: its kind, whether it ends the context, and whose kernel made it.

The messages are put together from the sanitizer's manual and strings, and are model-labelled.
"""

import pytest

from cudasan_batch.workers.sanitizer.follow_on import is_fault, is_memory_fault
from cudasan_batch.workers.sanitizer.messages import is_deadlock, is_use_before_allocation
from cudasan_batch.workers.sanitizer.ownership import is_in_library_kernel
from cudasan_batch.workers.sanitizer.releases import known_false_report, leaks_stream_ordered_memory
from standins.bench import DATA
from standins.logs import findings, prefixed

AT = "at k(int *)+0x10 in a.cu:7"
READ = "Invalid __global__ read of size 4 bytes"
UNWRITTEN = "Uninitialized __global__ memory read of size 4 bytes"
UNWRITTEN_SHARED = "Uninitialized __shared__ memory read of size 4 bytes"
TOO_EARLY = "Access to 0x1 is potentially made before memory is allocated"
DEADLOCK = (
    "Deadlock detected in Cuda::barrier wait called by threads starting at (0,0,0) in block"
    " (0,0,0), (active mask: 0xf)"
)


def finding(header, *details):
    (found,) = findings(prefixed("COMPUTE-SANITIZER", header, *(f"    {d}" for d in details)))
    return found


ENDS_THE_CONTEXT = {
    "barrier": [
        "Warpgroup MMA sequence error detected. Mismatching warpgroup instruction pc between warps",
        "Warpgroup MMA sequence error detected. Warpgroup instruction executed with an incomplete"
        " warpgroup",
        f"{DEADLOCK}, barrier address: 0x8 {AT}",
    ],
    "invalid-access": [
        "Tensor Memory column 32 being accessed by instruction tcgen05.ld is out of bounds.",
        "Tensor Memory column 32 being deallocated by instruction tcgen05.dealloc is not allocated."
        " Columns allocated are: 0-31.",
        "Instruction tcgen05.st of the warp 1 can only access lanes 32-63 but the instruction"
        " tried to access the lane 0.",
    ],
    "misaligned-access": [
        "tcgen05.mma for matrix D is invoked on datapath lane 8 has invalid datapath lane"
        " alignment, supported alignment is 0 or 16",
    ],
    "malloc-free": [
        "Illegal for a CTA to perform tcgen05.alloc after executing"
        " tcgen05.relinquish_alloc_permit.",
        "Invalid column allocation granularity 48 specified at the instruction tcgen05.alloc.",
        "Columns 0-31 were freed by an unrelated tcgen05.free instruction with an incorrect size"
        " (different than the one passed to tcgen05.alloc).",
        "Internal system error during the TMEM allocation.",
        "Tensor Memory is not deallocated before CTA exit (tensor memory leak). Columns allocated"
        " are: 0-31.",
    ],
    "hardware-exception": [
        "Invalid parameter passed to TMA tensor operation",
        "Shared address is not located in remote CTA",
        "Barrier is not located in destination CTA",
        "Cluster needs to have at least 2 blocks",
        'The instruction descriptor to tcgen05.mma.sp must have the "Sparsity" bit (bit #2) unset',
        "Instruction tcgen05.mma with sparsity bit enabled in the instruction descriptor 0x4 does"
        " not support the MMA kind .kind::mxf4 on sm_103f.",
        "Invalid values for sparse mode",
        "Unknown TCMMA exception.",
    ],
    "stream-order": ["Invalid use-before-alloc access"],
}


@pytest.mark.parametrize(
    ("kind", "header"),
    [(kind, each) for kind in ENDS_THE_CONTEXT for each in ENDS_THE_CONTEXT[kind]],
)
def test_a_fault_that_memcheck_cannot_confine_has_a_kind(kind, header):
    record = finding(header, AT).record
    assert (record.kind, is_fault(record), is_memory_fault(record)) == (kind, True, False)


def test_each_of_those_faults_is_a_defect_of_its_own():
    headers = [each for group in ENDS_THE_CONTEXT.values() for each in group]
    assert len({finding(each, AT).fingerprint for each in headers}) == len(headers)


@pytest.mark.parametrize(
    ("access", "reason", "kind", "subtype"),
    [
        ("tensor load", "is out of bounds", "invalid-access", "global tensor load"),
        ("tensor store", "is misaligned", "misaligned-access", "global tensor store"),
        ("tensor load", "is potentially made before", "stream-order", "global tensor load before"),
        ("system-scoped atomic", "is bad", "invalid-access", "global system-scoped atomic"),
    ],
)
def test_an_access_of_two_words_is_a_memory_fault(access, reason, kind, subtype):
    header = f"Invalid __global__ {access} of size 128 bytes"
    record = finding(header, AT, f"Access to 0x1 {reason}").record
    assert (record.kind, record.subtype, is_memory_fault(record)) == (kind, subtype, True)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([READ, AT, TOO_EARLY], True),
        ([READ, AT, "Address 0x1 is potentially accessed before it is allocated"], True),
        (["Use-before-alloc on allocation of size 4 bytes at 0x1"], True),
        (["Free-before-alloc on allocation of size 4 bytes at 0x1"], True),
        (["Invalid use-before-alloc access", AT], True),
        (["Use-after-free on allocation of size 4 bytes at 0x1"], False),
        ([READ, AT, "Address 0x1 is potentially accessed after it is free'd"], False),
        ([READ, AT, "Access to 0x1 is out of bounds", "and is 4 bytes before the nearest"], False),
        (["Something new that came before", AT], False),
    ],
)
def test_a_use_before_allocation_is_told_from_other_reports(lines, expected):
    assert is_use_before_allocation(finding(*lines).record) == expected


@pytest.mark.parametrize("suffix", ["log", "xml"])
@pytest.mark.parametrize("version", ["2025.3", "2026.4"])
def test_a_recorded_use_before_allocation_is_one(version, suffix):
    (found,) = findings((DATA / f"recordings/{version}/memcheck.stream_order.{suffix}").read_text())
    assert is_use_before_allocation(found.record)


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ([f"{DEADLOCK}, barrier address: 0x8 {AT}"], True),
        ([f"Error: {DEADLOCK}"], True),
        (["Barrier error detected. Missing wait", AT], False),
    ],
)
def test_a_deadlock_is_told_from_other_barrier_faults(lines, expected):
    record = finding(*lines).record
    assert (is_deadlock(record), is_fault(record)) == (expected, True)


ATEN = "void at::native::reduce_kernel<float>(T1)+0x10"
TORCH = "at::native::sum() [0x1] in libtorch_cuda.so"
CUBLAS = " [0x1] in libcublasLt.so.13"


@pytest.mark.parametrize(
    ("kernel", "callers", "expected"),
    [
        ("nvjet_tst_128x256+0x10", [CUBLAS, TORCH], True),
        (ATEN, ["cudaLaunchKernel [0x1] in libcudart.so.13", TORCH], True),
        (f"{ATEN} in mine.cu:7", [TORCH], False),
        (ATEN, ["mine() [0x1] in _C.so", TORCH], False),
        (ATEN, ["at::cuda::CUDAGraph::replay() [0x1] in libtorch_cuda.so"], False),
        (ATEN, [], False),
        ("softmax_kernel+0x10", [TORCH], False),
        ("callback(float *)+0x10 in mine.cu:7", [CUBLAS], False),
        (None, [CUBLAS], False),
    ],
)
def test_a_kernel_is_a_librarys_only_beyond_doubt(kernel, callers, expected):
    device = [f"at {kernel}"] if kernel else []
    host = [f"Host Frame: {each}" for each in callers]
    assert is_in_library_kernel(finding(UNWRITTEN_SHARED, *device, *host).record) == expected


def through(header, function):
    return [header, f"at {function}(int *)+0x10 in a.h:1", "Device Frame: k()+0x10 in a.cu:7"]


HOST_COPY = [
    "Host API memory access error at host access to 0x1 of size 8 bytes",
    "Uninitialized access at 0x5 on access by cudaMemcpy source",
]
DIVERGENT = "Barrier error detected. Divergent thread(s) in block."


@pytest.mark.parametrize(
    ("lines", "words", "affected", "unaffected"),
    [
        ([READ, AT, TOO_EARLY], "null stream", "2025.4.0", ["2025.4.1"]),
        (through(READ, "cutlass::arch::cp_async_zfill"), "zeros", "2026.3.0", ["2026.4.0"]),
        (through(UNWRITTEN, "__pipeline_memcpy_async"), "zeros", "2026.3.0", ["2026.4.0"]),
        (through(READ, "cuda::ptx::cp_async_bulk"), "ignore_oob", "2026.2.0", ["2026.2.1"]),
        (through(UNWRITTEN, "cuda::ptx::cp_async_bulk"), "bulk", "2025.4.1", ["2025.3", "2026.1"]),
        (through(UNWRITTEN, "__iAtomicExch"), "exchange", "2026.2.1", ["2026.3.0"]),
        (through(UNWRITTEN, "cuda::ptx::tensormap_replace"), "tensormap", "2026.4.0", ["2027.1"]),
        ([UNWRITTEN_SHARED, AT], "was written", "2026.2.0", ["2025.3.1", "2026.4.0"]),
        ([UNWRITTEN_SHARED, AT], "Cluster Launch", "2026.2.1", ["2026.4.0"]),
        (HOST_COPY, "padding", "2026.4.0", ["2027.1"]),
        (through(DIVERGENT, "cooperative_groups::__v1::sync"), "13.0", "2026.4.0", ["2025.2"]),
    ],
)
def test_a_known_false_report_says_so_in_its_releases_only(lines, words, affected, unaffected):
    found = finding(*lines)
    assert words in known_false_report(affected, found)
    assert {known_false_report(each, found) for each in [*unaffected, "unknown"]} == {None}


@pytest.mark.parametrize(
    "lines",
    [
        [READ, AT, "Access to 0x1 is out of bounds"],
        [READ, "at void k<cp_async_zfill>(int *)+0x10 in a.cu:7"],
        [READ, AT, "Address 0x1 is potentially accessed after it is free'd"],
        through(READ.replace("read", "write"), "cp_async_zfill"),
        [UNWRITTEN, AT],
        [DIVERGENT, AT],
    ],
)
def test_an_ordinary_defect_is_doubted_in_no_release(lines):
    versions = ["2024.4.0", "2025.3.1", "2025.4.0", "2026.1.1", "2026.3.0", "2026.4.0"]
    assert {known_false_report(each, finding(*lines)) for each in versions} == {None}


@pytest.mark.parametrize(
    ("version", "leaks"),
    [("2026.3.0", True), ("unknown", True), ("2026.4.0.0", False), ("2027.1", False)],
)
def test_initcheck_leaks_stream_ordered_memory_until_its_fix(version, leaks):
    assert leaks_stream_ordered_memory(version) == leaks


def test_a_deadlock_with_no_barrier_address_has_its_place():
    header = (
        "Deadlock detected in Syncthreads called by threads starting at (0,0,0) in block (0,0,0),"
        " (active mask: 0xffffffff) at wait+0x1190 in app.cu:98"
    )
    (finding,) = findings(prefixed("COMPUTE-SANITIZER", header, ""))
    assert (finding.function, finding.line) == ("wait", 98)


def test_our_own_python_frames_are_no_part_of_a_fingerprint():
    def api_error(*frames):
        lines = [f"        Host Frame: {frame}" for frame in frames]
        header = (
            'Program hit cudaErrorInvalidValue (error 1) due to "x" on CUDA API call to cudaFree.'
        )
        backtrace = "    Saved host backtrace up to driver entry point at error"
        return findings(prefixed("COMPUTE-SANITIZER", header, backtrace, *lines, ""))[0]

    own = ["launch in /p/ops.py:3", "forward in /p/model.py:9"]
    hooked = api_error(own[0], "run in /x/cudasan_autotune_triton.py:40", own[1])
    assert hooked.fingerprint == api_error(*own).fingerprint
