"""Every known spelling of the sanitizer's messages, from cuda-memcheck to 2026."""

import pytest

from cudasan_batch.workers.model.finding import Frame
from cudasan_batch.workers.model.names import bare_name
from cudasan_batch.workers.sanitizer.records import device_frame, host_frame
from cudasan_batch.workers.sanitizer.rules import Pattern
from standins.logs import findings, prefixed, verdict

AT = "at k(int *)+0x10 in a.cu:7"
HOST = ["Saved host backtrace up to driver entry point", "Host Frame: f in a.cu:7 [0x1] in app"]
IN_FILE = Frame("f(int)", "/a b/c.cu", 12)
READ, WRITE = (f"{side} Thread (1,0,0) (block rank 1) {AT}" for side in ("Read", "Write"))


def log(header, *details):
    return prefixed(header, *(f"    {each}" for each in details), "")


@pytest.mark.parametrize(
    ("text", "frame"),
    [
        ("0x00000e88 in f(int)", Frame("f(int)")),
        ("0x310 in /a b/c.cu:12:f(int)", IN_FILE),
        ("f(int)+0x120", Frame("f(int)")),
        ("f(int)+0xffffffffffffff10 in /a b/c.cu:12", IN_FILE),
        ("f(int):0x160 in /a b/c.cu:12", IN_FILE),
        ("0x79d8", Frame()),
        ("/a b/c.cu:12:f(int) (f(int) : 0x98d0)", IN_FILE),
        ("f(int) (k(char) : 0x98d0)", Frame("f(int)")),
        ("/a b/c.cu:12:f(int) [0x10]", IN_FILE),
        ("NVIDIA Internal [0x520]", Frame()),
        ("0x1 in C:\\in here\\c.cu:3:a::b()", Frame("a::b()", "C:\\in here\\c.cu", 3)),
        ("f()+0x1 in C:/built in place/../c.cu:3", Frame("f()", "C:/built in place/../c.cu", 3)),
    ],
)
def test_device_frames(text, frame):
    assert device_frame(text) == frame


@pytest.mark.parametrize(
    ("text", "frame"),
    [
        (
            "/lib/libx.so.1 (cuProfilerStop + 0x97c18) [0x2c]",
            Frame("cuProfilerStop", module="/lib/libx.so.1"),
        ),
        ("./app [0x1e46b]", Frame(module="./app")),
        ("C:\\bin\\app.exe [0x1]", Frame(module="C:\\bin\\app.exe")),
        ("[0x7c4e]", Frame()),
        ("f(int) [0x1] in /bin/app", Frame("f(int)", module="/bin/app")),
        ("f(int) [0x1] in", Frame("f(int)")),
        ("/a b/c.cu:12:f(int) [0x1]", IN_FILE),
        ("f(int) in /a b/c.cu:12 [0x1]", IN_FILE),
        (" f(int) in c.cu:12 [0x1] in app", Frame("f(int)", "c.cu", 12, "app")),
        ("  [0x15c2f] in libcudart.so.13", Frame(module="libcudart.so.13")),
        (" <lambda> in jit.py:370", Frame("<lambda>", "jit.py", 370)),
    ],
)
def test_host_frames(text, frame):
    assert host_frame(text) == frame


@pytest.mark.parametrize(
    ("signature", "name"),
    [
        ("void a::f<(int)256>(T1 *, int)", "a::f"),
        ("void a::f<int=256>(int*)", "a::f"),
        ("std::enable_if<(N > 0), unsigned int>::type *a::f<x<y>>(int) const", "a::f"),
        ("a::<unnamed>::f()", "a::f"),
        ("a::(anonymous namespace)::f() [clone .isra.0]", "a::f"),
        ("a::_GLOBAL__N__52_tmpxft_00000a1c_7be01c44::f()", "a::f"),
        ("f.part.0", "f"),
        ("[clone k(int)] a::f()", "a::f"),
        ("cub::CUB_200500_600_700_800_NS::f<x>()", "cub::f"),
        (
            "f(int)::[lambda(T1, T2) (instance 2)]::operator ()<int>(T1) const",
            "f::lambda::operator()",
        ),
        ("f(int) const::{lambda(int)#1}::operator()(int) const", "f::lambda::operator()"),
        ("bool a::operator< <int>(a, a)", "a::operator<"),
        ("a::operator new(unsigned long)", "a::operator new"),
        ("void a::f<thrust::tuple<int, flo", "a::f"),
        ("kernel_4d8b33a106dceb3c", "kernel"),
        ("conv_2d", "conv_2d"),
        ("__nv_static_6__a_b_c_grind", "grind"),
        ("__nv_static_60__cut_short", "__nv_static_60__cut_short"),
        ("$__internal_0_$__cuda_sm10x", "$__internal_0_$__cuda_sm10x"),
    ],
)
def test_names_lose_what_varies(signature, name):
    assert bare_name(signature) == name


SHAPES = {
    "invalid-access": [
        *(
            [f"Invalid __{space}__ {access} of size 1,024", AT, reason]
            for space, access, reason in [
                ("global", "atomic", "Address 0x1 is out of bounds"),
                ("local", "read", "Access at 0x1 is out of bounds"),
                ("shared", "?", "Access to 0x1 is out of bounds"),
                ("global", "write", "Address 0x1 is not writable"),
                ("global", "atomic", "Address 0x1 is not readable/writable with atomic operations"),
            ]
        ),
        [
            "Tensor Memory column 32 being accessed by instruction tcgen05.ld is not allocated.",
            "at $__internal_1_$__cuda_guard+0x1 in x.h:1",
            "Device Frame: k(int *)+0x10 in a.cu:7",
        ],
    ],
    "misaligned-access": [["Invalid __global__ read of size 4", AT, "Address 0x1 is misaligned"]],
    "hardware-exception": [
        ["Illegal instruction", AT],
        ["Out-of-range shared or local address", AT],
        [
            "Fatal UVM GPU fault of type invalid pde due to invalid address",
            "during read access to address 0x1",
            *HOST,
        ],
        [
            "Fatal UVM CPU fault due to invalid operation",
            "during write access to address 0x1",
            *HOST,
        ],
    ],
    "malloc-free": [
        ["Malloc/Free error encountered : Invalid pointer to free", AT],
        ["Malloc/Free Error encountered : Heap corruption", AT],
    ],
    "leak": [
        ["Leaked 1,024 bytes at 0x1 called Rows", *HOST],
        ["Leaked an OptixProgramGroup with handle 0x1", *HOST],
    ],
    "api-error": [
        [
            'Program hit CUDA_ERROR_NOT_FOUND (error 500) due to "x"'
            " on CUDA API call to cuModuleGetGlobal_v2.",
            *HOST,
        ],
        ["Program hit invalid argument (error 1) on CUDA API call to cudaFree.", *HOST],
        ["CUDA API Error: Copy is larger than memobj size, for destination operand", *HOST],
    ],
    "stream-order": [
        [
            f"{kind} on allocation of size 4 bytes at 0x1",
            f"Address 0x1 is potentially {ending}",
            "",
            *HOST,
            "",
            HOST[0],
            "Host Frame: g in b.cu:9",
        ]
        for kind, ending in [
            ("Use-before-alloc", "accessed before it is allocated"),
            ("Use-after-free", "accessed after it is free'd"),
        ]
    ],
    "race": [
        *(
            [
                f"{level} Race reported between Read access at g()+0x1 in b.cu:9",
                f"and Write access {AT} [1 hazard]",
            ]
            for level in ("WARN:", "WARNING:", "ERROR:", "Warning:", "Error:", "INFO:")
        ),
        [
            "Warning: (Warp Level Programming) Potential WAR hazard detected"
            " at __shared__ 0x1 in block (0,0,0) :",
            READ,
            WRITE,
        ],
        [
            "Error: Potential WAW hazard detected (CUDA barrier operation)"
            " at __shared__ 0x1 in block (0,0,0) :",
            "Write Thread (0,0,0) at __syncwarp()+0x1 in sm_30_intrinsics.hpp:1",
            "Device Frame: k(int *)+0x10 in a.cu:7",
            WRITE,
            "Current Value : 1, Incoming Value : 2",
        ],
        [
            "Potential invalid __shared__ read of size 4 bytes",
            AT,
            "Address 0x1 is located in a block that might not have entered yet",
        ],
    ],
    "barrier": [
        ["Barrier error detected.", AT],
        ["Barrier error detected. Missing init", AT],
        ["Barrier error detected. Missing wait.", AT, "Barrier is located at shared address 0x1"],
        [
            "Deadlock detected in Cuda::barrier wait called by threads starting at (0,0,0) in block"
            f" (0,0,0), (active mask: 0xf), barrier address: 0x8 {AT}"
        ],
    ],
    "uninitialized-read": [
        ["Uninitialized __shared__ memory read of size 4", AT],
        [
            "Host API memory access error at host access to 0x1 of size 4 bytes",
            "Uninitialized access at 0x1 on access by cudaMemcopy source.",
            *HOST,
        ],
    ],
    "unused-memory": [
        [" Unused memory in allocation 0x1 of size 8", "Not written any memory.", *HOST],
        [
            " Unused __shared__ memory in allocation of size 8 bytes in block (0,0,0)",
            "These unused bytes represent 80% of the shared memory.",
            *HOST,
        ],
    ],
    "other": [["Something that no release has said yet", AT]],
}


@pytest.mark.parametrize(
    ("kind", "lines"), [(kind, each) for kind in SHAPES for each in SHAPES[kind]]
)
def test_records(kind, lines):
    (finding,) = findings(log(*lines))
    assert (finding.record.kind, finding.file, finding.line) == (kind, "a.cu", 7)
    assert (finding.record.severity == "warning") == lines[0].lower().startswith(("warn", "info"))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("Barrier called by threads starting at (0,0,0)", "clean"),
        ("Syncwarp called by threads starting at (0,0,0)", "clean"),
        ("Sync mask of thread 3: 0xff", "clean"),
        ("LEAK SUMMARY: 0 bytes leaked in 0 allocations", "clean"),
        ("Target application returned an error", "unchecked"),
        ("No CUDA-MEMCHECK results found", "clean"),
        ("Target application terminated before first instrumented API call", "no-cuda"),
        ("Error: process didn't terminate successfully", "unchecked"),
        ("Unable to find injection library libsanitizer-collection.so", "unchecked"),
        ("Error: No attachable process found. compute-sanitizer timed-out.", "unchecked"),
        ("Internal Sanitizer Error: a hardware exception was not handled", "unchecked"),
        ("Internal Memcheck Error: Initialization failed", "unchecked"),
        ("Internal error", "unchecked"),
        ("Warning: Detected overflow of tracked cuda::barrier structures.", "unchecked"),
        ("7 errors were skipped (error buffer overflow).", "unchecked"),
        ("ERROR SUMMARY: 1,024 errors", "unchecked"),
        ("RACECHECK SUMMARY: 0 hazards displayed (0 errors, 1 warning)", "unchecked"),
    ],
)
def test_the_tools_own_messages_are_no_findings(line, expected):
    assert verdict(log(line, *HOST) + log("ERROR SUMMARY: 0 errors")) == expected


def call(name, code):
    return log(f'Program hit anError (error {code}) due to "x" on CUDA API call to {name}.', *HOST)


def test_follow_on_errors_are_dropped_and_the_first_error_is_not():
    explanation = log("CUDA API Error: Copy is larger than memobj size", *HOST)
    text = (
        explanation
        + call("cudaMemcpy", 1)
        + call("cudaGetLastError", 1)
        + call("cudaPeekAtLastError", 9)
    )
    text += (
        call("cudaDeviceSynchronize", 710)
        + call("cudaFree", 710)
        + log("Leaked 4 bytes at 0x1", *HOST)
    )
    assert [f.record.api.name for f in findings(text)] == [
        "cudaMemcpy",
        "cudaPeekAtLastError",
        "cudaDeviceSynchronize",
    ]


def test_a_second_run_in_one_file_starts_afresh():
    text = (
        log("Illegal instruction", AT)
        + log("COMPUTE-SANITIZER")
        + log("Leaked 4 bytes at 0x1", *HOST)
    )
    assert [f.record.kind for f in findings(text)] == ["hardware-exception", "leak"]


def test_a_paste_may_be_wrapped_snipped_and_begin_in_mid_record():
    text = prefixed("    by thread (0,0,0)", "Illegal instruction", "    at k(int *)+0x10 \\")
    assert [(f.function, f.line) for f in findings(f"{text}  in a.cu:7\n<snip>\n")] == [("k", 7)]


def test_leaks_are_told_apart_beyond_an_allocator():
    def leak(caller):
        names = [
            "cudaMalloc",
            "rmm::mr::cuda_memory_resource::do_allocate()",
            "rmm::device_buffer::device_buffer()",
            caller,
        ]
        return log("Leaked 4 bytes at 0x1", *(f"Host Frame: {name} [0x1] in app" for name in names))

    assert [f.function for f in findings(leak("join()") + leak("sort()"))] == ["join", "sort"]


@pytest.mark.parametrize(
    ("write", "read", "place"),
    [
        ("", " in a.cu:7", ("load", "a.cu", 7)),
        (" in b.cu:9", " in a.cu:7", ("store", "b.cu", 9)),
        ("", "", ("store", None, None)),
    ],
)
def test_a_race_shows_its_read_only_where_the_write_has_no_line(write, read, place):
    header = f"Race reported between Write access at store()+0x1{write}"
    (finding,) = findings(log(header, f"and Read access at load()+0x2{read}"))
    assert (finding.function, finding.file, finding.line) == place


def test_a_rule_on_the_writing_function_matches_a_race_that_shows_its_read():
    header = "Race reported between Write access at store()+0x1"
    (finding,) = findings(log(header, "and Read access at load()+0x2 in a.cu:7"))
    names = ["store", "load", "other"]
    assert [Pattern(function=name).matches(finding) for name in names] == [True, True, False]
