"""A bad address gets the name of a kernel's argument only if the launches bear that out."""

import os
from dataclasses import replace
from pathlib import Path

import pytest

from cudasan_batch.orchestrator.judge.facts import AttributedFinding, _merged
from cudasan_batch.orchestrator.reports.explanation import explain
from cudasan_batch.queries.store.records import Attribution
from cudasan_batch.workers.model.access import Allocation, Direction
from cudasan_batch.workers.model.kernel_launch import Constant
from cudasan_batch.workers.process.arguments import LaunchFinder, with_launch
from cudasan_batch.workers.python.hook.cudasan_parameters import parameters_of
from cudasan_batch.workers.python.hook.cudasan_ring import Ring
from cudasan_batch.workers.python.recent_launches import NotedLaunch, NotedTensor, RecentLaunches
from cudasan_batch.workers.python.triton_source import variables_behind
from cudasan_batch.workers.sanitizer.identity import identify
from cudasan_batch.workers.sanitizer.records import read_record
from standins.in_process import sweep
from standins.logs import prefixed

MIB = 2**20
#: Three buffers, each after the padding of the one before.
A = Allocation(0x3_0200_0000, 4000)
B = Allocation(A.start + 4096 + MIB, 4000)
C = Allocation(B.start + 4096 + MIB, 4000)


def record_lines(address, nearest, what="Invalid __global__ write of size 4 bytes", line=31):
    gap = max(nearest.start - address, address - nearest.end + 1)
    side = "before" if address < nearest.start else "after"
    where = f"{gap} bytes {side}" if gap > 0 else "inside"
    return [
        what,
        f"    at row_sums+0x80 in sums.py:{line}",
        "    by thread (5,0,0) in block (7,0,0)",
        f"    Access to {address:#x} is out of bounds",
        f"    and is {where} the nearest allocation at {nearest.start:#x} of size {nearest.size}",
    ]


def finding_of(lines):
    (record,) = read_record(lines, MIB)
    return identify(record)


def tensor(name, storage, **fields):
    whole = NotedTensor(name, "float32", 4, (storage.size // 4,), (1,), storage.start, storage)
    return replace(whole, **fields)


def launch(*tensors, block=128, **fields):
    usual = {"round": 0, "test": None, "library": "Triton", "symbol": "row_sums"}
    constants = (Constant("N", "1000"), Constant("BLOCK", str(block)))
    return NotedLaunch(
        **usual | {"grid": (8, 1, 1), "constants": constants, "tensors": tensors} | fields
    )


def explained(lines, *launches):
    return explain(with_launch(finding_of(lines), launches, MIB))


USUAL = launch(tensor("values", A), tensor("totals", B))
LARGE = Allocation(A.start - 8 * MIB, 4 * MIB)


@pytest.mark.parametrize(
    ("address", "nearest", "launches", "headline"),
    [
        (B.end + 32, B, [USUAL], "write past the end of `totals` (float32[1000]), at element 1008"),
        (
            B.start - 4,
            B,
            [USUAL],
            "write before the start of `totals` (float32[1000]), at element -1",
        ),
        pytest.param(
            B.end + 1_000_000,
            C,
            [USUAL],
            "write past the end of `totals` (float32[1000]), at element 251000",
            id="the nearest allocation is a neighbour",
        ),
        pytest.param(
            B.start - 4,
            Allocation(0x7F7A_8480_0000, 1),
            [USUAL],
            "write before the start of `totals` (float32[1000]), at element -1",
            id="the buffer has been freed in stream order",
        ),
        pytest.param(
            C.end,
            C,
            [USUAL],
            "4-byte write just past the end of a buffer of 4,000 bytes",
            id="the buffer is no argument",
        ),
        pytest.param(
            B.end + 400,
            Allocation(B.start, 4400),
            [USUAL],
            "4-byte write just past the end of a buffer of 4,400 bytes",
            id="another tensor has the address by now",
        ),
        pytest.param(
            B.end,
            B,
            [USUAL, launch(tensor("values", B), tensor("totals", A))],
            "4-byte write just past the end of a buffer of 4,000 bytes",
            id="two launches disagree",
        ),
        pytest.param(
            B.end,
            B,
            [USUAL, launch(tensor("values", B), tensor("totals", A), grid=(7, 1, 1))],
            "write past the end of `totals` (float32[1000]), at element 1000",
            id="the other launch has no such block",
        ),
        pytest.param(
            B.end,
            B,
            [USUAL, launch(tensor("totals", B, shape=(10, 100), strides=(100, 1)))],
            "4-byte write just past the end of `totals`, a buffer of 4,000 bytes",
            id="two launches agree on the name alone",
        ),
        pytest.param(
            B.end,
            B,
            [launch(tensor("values", B), tensor("totals", B))],
            "4-byte write just past the end of a buffer of 4,000 bytes",
            id="two arguments share the buffer",
        ),
        pytest.param(
            B.end,
            B,
            [launch(tensor("totals", B, address=B.start + 3600, shape=(50,)))],
            "write past the end of `totals` (float32[50]), at element 100",
            id="a view",
        ),
        pytest.param(
            LARGE.end + 2 * MIB,
            Allocation(LARGE.end + 2 * MIB - 100_000, 400),
            [
                launch(
                    tensor("x", LARGE), tensor("y", Allocation(LARGE.end + 2 * MIB - 100_000, 400))
                )
            ],
            "4-byte write outside every buffer",
            id="a large argument may be overrun from afar",
        ),
        pytest.param(
            16,
            A,
            [launch(tensor("values", A), tensor("totals", Allocation(0, 0)))],
            "4-byte write through `totals` (float32[0]), which is a null pointer",
            id="an empty tensor",
        ),
    ],
)
def test_which_argument_an_address_bears_out(address, nearest, launches, headline):
    assert explained(record_lines(address, nearest), *launches).headline == headline


def test_an_offset_below_a_null_pointer_is_a_negative_element():
    empty = launch(tensor("totals", Allocation(0, 0)))
    finding = with_launch(finding_of(record_lines(2**64 - 8, A)), [empty], MIB)
    assert finding.record.launch.tensor.element == -2


def test_a_try_that_confirms_a_finding_does_not_lose_its_configuration():
    found = finding_of(record_lines(B.end, B))
    first = with_launch(found, [USUAL], MIB)
    past_the_fault = with_launch(found, [USUAL, launch(*USUAL.tensors, block=256)], MIB)
    merged = _merged(
        AttributedFinding(first, 1, Attribution.STREAM, batch=object()),
        AttributedFinding(past_the_fault, 1, Attribution.CONFIRMED, batch=object()),
    )
    assert merged.attribution is Attribution.CONFIRMED
    assert explain(merged.finding).place.endswith("BLOCK=128")


def test_a_wide_access_is_named_at_its_first_bad_element():
    lines = record_lines(B.end - 8, B, "Invalid __global__ read of size 16 bytes")
    assert explained(lines, USUAL).headline == (
        "16-byte read across the end of `totals` (float32[1000]), at element 1000"
    )


def test_an_uninitialized_read_is_named_by_the_tensor_that_holds_it():
    header, at, thread, *_ = record_lines(0, A, "Uninitialized __global__ memory read of size 4")
    assert explained([header, at, thread, f"    Address {A.start + 12:#x}"], USUAL).headline == (
        "read of uninitialized memory in `values` (float32[1000]), at element 3"
    )


def test_only_the_constants_that_all_possible_launches_share_are_given():
    lines = record_lines(B.end, B)
    other = replace(launch(block=256), tensors=USUAL.tensors, grid=(9, 1, 1))
    assert explained(lines, USUAL).place.endswith("sums.py:31, program 7 of 8, N=1000, BLOCK=128")
    assert explained(lines, USUAL, other).place == "in row_sums at sums.py:31, N=1000"


@pytest.mark.parametrize(
    ("strides", "detail"),
    [
        ((100, 1), "`totals` has the strides (100, 1), so that element has the index [10, 8]."),
        (
            (1, 10),
            "`totals` has the strides (1, 10). The element is counted in memory, from its first.",
        ),
    ],
)
def test_the_strides_of_a_matrix_are_given(strides, detail):
    matrix = launch(tensor("totals", B, shape=(10, 100), strides=strides))
    assert explained(record_lines(B.end + 32, B), matrix).details == (detail,)


SOURCE = """\
def row_sums(values, index, totals, N: tl.constexpr):
    rows = tl.load(index + tl.arange(0, N))
    target = totals
    target += rows
    tl.store(target, tl.load(values + rows))
    tl.atomic_cas(
        totals + 1, 0, 1
    )
    helper(values)
"""


@pytest.mark.parametrize(
    ("line", "direction", "parameters"),
    [
        (2, Direction.READ, {"index"}),
        (5, Direction.READ, {"values"}),
        (5, Direction.WRITE, {"totals"}),
        (6, Direction.ATOMIC, {"totals"}),
        (7, Direction.ATOMIC, {"totals"}),
        (9, Direction.READ, set()),
    ],
)
def test_the_source_tells_which_pointers_a_line_goes_through(tmp_path, line, direction, parameters):
    (tmp_path / "sums.py").write_text(SOURCE)
    variables = variables_behind(str(tmp_path / "sums.py"), "row_sums", line, direction) or set()
    assert variables & {"values", "index", "totals"} == parameters


def test_the_source_picks_among_views_and_rules_out_a_neighbour(tmp_path):
    file = tmp_path / "sums.py"
    file.write_text(SOURCE)
    lines = record_lines(B.end, B, line=5)
    in_place = launch(tensor("values", B), tensor("totals", B), file=str(file))
    assert "past the end of `totals`" in explained(lines, in_place).headline
    neighbours = launch(tensor("totals", A), tensor("values", B), file=str(file))
    assert explained(lines, neighbours).headline == "4-byte write outside every buffer"


@pytest.mark.parametrize(
    ("symbol", "source", "names"),
    [
        ("f", 'extern "C" __global__ void f(const int* __restrict__ a, int n[2]) {', ("a", "n")),
        ("f", "__global__ void f(CArray<int, 1, 1> _raw_x, /* b, */ CIndexer<1> i)\n{", ("x", "i")),
        (
            "_Z1fIfEvPT_",
            "template <class T> __global__ void __launch_bounds__(8) f(T *p) {",
            ("p",),
        ),
        ("f", "__global__ void of(int* a) {}\n__global__ void f(int* b) {}", ("b",)),
        ("f", "__global__ void f(int* a) {}\n__global__ void f(float* b) {}", ()),
        ("f", "__global__ void f(POINTERS, int n) {", ()),
        ("f", "__global__ void f(int* a,\n#if X\nint* b\n#endif\n) {", ()),
    ],
)
def test_the_parameters_of_a_cuda_kernel(symbol, source, names):
    assert parameters_of(symbol, source) == names


def note(ring, test=None, block=128):
    kernel = {"library": "Triton", "name": "row_sums", "constants": [["BLOCK", str(block)]]}
    ring.add(
        test, kernel, [8, 1, 1], [["totals", "float32", 4, [1000], [1], B.start, B.start, 4000]]
    )


def test_a_ring_keeps_the_last_launches_whole(tmp_path):
    ring = Ring(lambda: str(tmp_path))
    for number in range(5000):
        note(ring, test=str(number))
    numbers = sorted(int(each.test) for each in RecentLaunches(tmp_path).holding("row_sums"))
    assert len(numbers) > 500
    assert numbers == list(range(5000 - len(numbers), 5000))


def test_a_forked_child_that_is_killed_leaves_launches_of_its_own(tmp_path):
    ring = Ring(lambda: str(tmp_path))
    note(ring, "before")
    child = os.fork()
    if not child:
        note(ring, "child")
        os.kill(os.getpid(), 9)
    os.waitpid(child, 0)
    note(ring, "after")
    tests = {each.test for each in RecentLaunches(tmp_path).holding("row_sums")}
    assert tests == {"before", "child", "after"}


def test_a_record_belongs_to_the_round_in_which_it_is_printed(tmp_path):
    ring = Ring(lambda: str(tmp_path))
    marks = []
    ring.announce = marks.append
    for block in (64, 128, 256):
        note(ring, "test", block)
        note(ring, "another test", block=512)
        ring.end_round()
        ring.end_round()
    assert len(marks) == 3
    finder = LaunchFinder(tmp_path, MIB)
    assert finder.launches.without_mark(f"output{marks[0]}") == "output"
    record = finder.complete(finding_of(record_lines(B.end, B)), "test").record
    assert (record.access.argument, record.launch.constants[0].value) == ("totals", "128")


TUNED = """\
import os, sys
import triton, triton.language as tl

@triton.autotune([triton.Config(dict(BLOCK=block)) for block in (8, 128, 4)], key=[])
@triton.jit
def row_sums(values, totals, one, BLOCK: tl.constexpr):
    tl.store(totals + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.load(values) + one)

def test_sums():
    sys.path.append({standins!r})
    import autotuners, triton_gpu

    sys.modules["torch"] = autotuners.torch()
    cues = iter(["", "now {log}", "", ""])
    cue = lambda: os.write(int(os.environ["STANDIN_FD"]), f"@cuda {{next(cues)}}\\n".encode())
    triton_gpu.use_real_launcher(cue)
    tensors = triton_gpu.Tensor({A.start}, 1000), triton_gpu.Tensor({B.start}, 1000)
    row_sums[lambda meta: (triton.cdiv(1000, meta["BLOCK"]),)](*tensors, 1)
"""


def test_a_sweep_names_the_argument_and_the_configuration_of_a_real_triton_launch(bench):
    record = prefixed(*record_lines(B.end + 32, B, line=7), "").replace("sums.py", "test_sums.py")
    log = bench.write("memcheck.sums.log", record).with_suffix("")
    standins = str(Path(__file__).parents[1] / "standins")
    suite = bench.write("test_sums.py", TUNED.format(standins=standins, log=log, A=A, B=B))
    bench.env["TRITON_CACHE_DIR"] = str(bench.path / "cache")
    (row,) = sweep(bench, suite).findings
    assert (row.argument, row.distance_bytes, row.allocation_bytes) == ("totals", 32, 4000)
    explanation = explain(row.finding)
    assert explanation.headline == "write past the end of `totals` (float32[1000]), at element 1008"
    assert explanation.place == "in row_sums at test_sums.py:7, program 7 of 8, BLOCK=128"
    assert explanation.details == ("It was launched with num_warps=4, num_stages=3.",)
