"""Which sizes `--vary shapes` changes, to what, and which of its findings are noise."""

import collections
import random

import pytest

from cudasan_batch.workers.model.finding import Frame, Kind, Record, Severity
from cudasan_batch.workers.model.kernel_launch import KernelLaunch, Tensor
from cudasan_batch.workers.model.variation import Change, Variation
from cudasan_batch.workers.sanitizer.identity import identify
from cudasan_batch.workers.vary.shapes import noise
from cudasan_batch.workers.vary.shapes.cudasan_sizes import fixed_data, sizes_in, with_size
from cudasan_batch.workers.vary.shapes.search import changes_to_try, other_sizes, search


@pytest.mark.parametrize(
    ("values", "sizes"),
    [
        ({"M": 32, "N": 32}, {"M": 32, "N": 32}),
        ({"shape": (8, 8, 0, -1)}, {"shape[0]": 8, "shape[1]": 8}),
        (
            {"shapes": [(16, 4), (16, 5)]},
            {"shapes[0][0],shapes[1][0]": 16, "shapes[0][1]": 4, "shapes[1][1]": 5},
        ),
        ({"x_shape": (2, 7), "bias_shape": (7,)}, {"x_shape[0]": 2, "x_shape[1],bias_shape[0]": 7}),
        ({"head_dim": 64, "dim": 1, "dims": (1, 2), "dim0": 1}, {"head_dim": 64}),
        ({"seed": 42, "ignore_index": 3, "world_size": 2, "scalar": 2}, {}),
        ({"causal": True, "n": 2.0, "name": "3", "big": 2**40, "many": [5] * 13}, {}),
    ],
)
def test_which_parameters_are_sizes(values, sizes):
    assert sizes_in(values) == sizes


def test_a_change_keeps_types_and_leaves_the_original_alone():
    Case = collections.namedtuple("Case", "rows columns")
    values = {"a": [(1, 2)], "b": Case(2, 3)}
    changed = with_size(values, "a[0][1],b[0]", 9)
    assert repr(changed) == "{'a': [(1, 9)], 'b': Case(rows=9, columns=3)}"
    assert values == {"a": [(1, 2)], "b": (2, 3)}


@pytest.mark.parametrize("old", [1, 2, 3, 64, 4096, 2**30])
def test_no_size_grows_by_more_than_one(old):
    others = other_sizes(old, random.Random(1))
    assert {old - 1, old + 1, 1} - {old} <= set(others)
    assert all(0 <= each <= old + 1 and each != old for each in others)


def test_a_large_size_gets_a_prime_and_a_ragged_one():
    *_, prime, ragged = other_sizes(4096, random.Random(1))
    assert all(prime % each for each in range(2, prime))
    assert ragged % 2 == 0
    assert ragged % 16 != 0


def test_the_seed_decides_and_every_size_has_its_turn():
    sizes = {"a": 512, "b": 300, "c": 64, "d": 4096}
    changes = changes_to_try(sizes, "1")
    assert changes == changes_to_try(sizes, "1")
    assert set(changes) != set(changes_to_try(sizes, "2"))
    assert {change.size for change in changes[:4]} == sizes.keys()


def test_an_input_may_become_empty_but_a_stride_may_not():
    changes = changes_to_try({"batch": 1, "stride[0]": 1}, "1")
    assert sorted(map(str, changes)) == ["batch=0", "batch=2", "stride[0]=2"]


def tried(shows, others, repeats=(), has_time=True):
    changes = [[Change("n", new) for new in each] for each in (repeats, others)]
    steps = search({"n": 64}, *changes, lambda: has_time)
    made = []
    try:
        change = next(steps)
        while True:
            made.append(change.new)
            change = steps.send(frozenset(shows(change.new)))
    except StopIteration:
        return made


@pytest.mark.parametrize(
    ("shows", "others", "calls"),
    [
        (lambda n: "", [1, 65], [1, 65]),
        (lambda n: "a", [65, 1], [65]),
        (lambda n: "a", [1, 65], [1, 63]),
        (lambda n: "a" * (n < 32), [63, 1], [63, 1, 32, 16, 24, 28, 30, 31]),
        (lambda n: "a" if n == 60 else "b", [60], [60, 63, 61]),
    ],
)
def test_a_hit_is_moved_towards_the_old_size(shows, others, calls):
    assert tried(shows, others) == calls


def test_known_changes_are_made_even_without_time():
    assert tried(lambda n: "", [1], repeats=[5, 6], has_time=False) == [5, 6]


class Array:
    shape = (4,)
    dtype = "int64"


ROWS = [0, 30]


@pytest.mark.parametrize(
    ("function", "others", "new", "named"),
    [
        (lambda: (1, 2, 1e-3), {"M": 32, "dim": 1}, 31, None),
        (lambda: None, {"names": ["a"] * 32}, 33, None),
        (lambda: 32, {}, 33, "the constant 32"),
        (lambda: 31, {}, 31, "the constant 31"),
        (lambda: 31, {}, 33, None),
        (lambda: ROWS, {}, 17, "the global `ROWS`"),
        (lambda: ROWS, {}, 31, None),
        (lambda: None, {"index": Array()}, 31, "its argument `index`"),
        (lambda: None, {"index": Array()}, 33, None),
    ],
)
def test_what_may_have_been_made_for_the_old_size(function, others, new, named):
    assert fixed_data(function, others, 32, new) == named


TORCH = Frame("at::native::index", module="libtorch_cuda.so")
TEST = (Frame("test_a", "test_a.py", 3), Frame("pytest_pyfunc_call", "python.py", 167))
PROJECT = Frame("gather", "ops.py", 7)


def finding(*host, kind=Kind.INVALID_ACCESS, subtype="", shape=None, fixed=None):
    tensor = shape and Tensor(dtype="float32", shape=shape, strides=(1,), element=32)
    record = Record(
        kind,
        Severity.ERROR,
        "",
        subtype,
        device_stack=(Frame("kernel(float*)"),),
        host_stack=(*host, *TEST),
        launch=KernelLaunch(library="Triton", tensor=tensor),
        variation=Variation(mode="shapes", size="n", old=32, new=33, fixed_data=fixed),
    )
    return identify(record)


@pytest.mark.parametrize(
    ("found", "cause"),
    [
        (finding(PROJECT), None),
        (finding(TORCH, PROJECT), None),
        (finding(TORCH), noise.TESTS_OWN_CALL),
        (finding(PROJECT, kind=Kind.HARDWARE_EXCEPTION, subtype="assert"), noise.REFUSED),
        (finding(PROJECT, shape=(32,), fixed="the constant 32"), noise.OLD_TENSOR),
        (finding(PROJECT, shape=(33,), fixed="the constant 32"), None),
        (finding(PROJECT, shape=(32,)), None),
    ],
)
def test_which_faults_are_noise(found, cause):
    assert noise.cause_of(found) == cause
