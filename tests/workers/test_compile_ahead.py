"""An autotuner's configurations are compiled in threads, by Triton's real compiler."""

import os
import sys
import threading
import uuid
from types import SimpleNamespace

import pytest

from cudasan_batch.workers import cgroups
from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.process.libraries import ProcessLibraries
from cudasan_batch.workers.python.hook import cudasan_autotune_room as room
from cudasan_batch.workers.python.hook.cudasan_autotune_blocks import BlockShapes
from cudasan_batch.workers.sanitizer.checks import Checks
from standins.hooked import hooked_process

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")

BLOCKS = [16, 32, 64, 128]
GIB = 2**30


def fill(data, BLOCK: "tl.constexpr"):  # noqa: F821
    tl.static_assert(BLOCK != 512)  # noqa: F821
    tl.static_assert(tl.target_info.is_cuda())  # noqa: F821 This asks the driver.
    tl.store(data + tl.arange(0, BLOCK), 1)  # noqa: F821


def clear(tile, BLOCK: "tl.constexpr"):  # noqa: F821
    tile.store([0], tl.zeros([BLOCK], tl.float32))  # noqa: F821


class Tuning:
    """Tunes a kernel on a machine with `spare` cores, and records which thread compiled what."""

    def __init__(self, process, monkeypatch):
        import triton
        from triton.backends.nvidia.compiler import CUDABackend

        from standins.triton_gpu import Driver, Pointer

        self.triton = triton
        self.setenv = process.setenv
        self.data = Pointer(triton.language.float32)
        self.driver = Driver()
        self.spare = 3
        self.compiled = []
        self._autotuner = process.patched("triton.runtime.autotuner")
        monkeypatch.setitem(globals(), "tl", triton.language)
        monkeypatch.setattr(triton.runtime.driver, "_active", self.driver)
        # The real key reads all of Triton's files.
        monkeypatch.setattr(triton.runtime.cache, "triton_key", lambda: "release")

        hooks_room = sys.modules["cudasan_autotune_room"]
        hooks_room._SOCKET_NAME = f"\0{uuid.uuid4()}-{{}}"
        hooks_room._FRESH_SECONDS = hooks_room._FRESH_FACTOR = 0
        hooks_room.measure_spare_cores = lambda: list(range(self.spare))

        make_cubin = CUDABackend.make_cubin

        def record(*args):
            is_own = threading.current_thread() in self.driver.calling_threads
            self.compiled.append("launch" if is_own else "thread")
            return make_cubin(*args)

        monkeypatch.setattr(CUDABackend, "make_cubin", record)

    def run(self, kernel=None, blocks=BLOCKS, argument=None, pre_hook=None):
        configs = [self._autotuner.Config({"BLOCK": each}, pre_hook=pre_hook) for each in blocks]
        tuner = self._autotuner.autotune(configs, key=[])(kernel or self.triton.jit(fill))
        tuner[(1,)](argument or self.data)


@pytest.fixture
def tuning(monkeypatch, tmp_path):
    with hooked_process(monkeypatch, tmp_path) as process:
        yield Tuning(process, monkeypatch)


def test_threads_change_no_launch_and_run_no_hook_and_no_cuda_call(tuning, tmp_path):
    def observed(spare):
        tuning.spare = spare
        tuning.setenv("TRITON_CACHE_DIR", str(tmp_path / str(spare)))
        events = tuning.driver.launches = []
        kernel = tuning.triton.jit(fill)
        kernel.add_pre_run_hook(lambda *args, **kwargs: events.append("kernel's hook"))
        tuning.run(kernel, pre_hook=lambda arguments: events.append(arguments["BLOCK"]))
        return events

    threads_before = set(threading.enumerate())
    assert observed(spare=3) == observed(spare=1)
    assert tuning.compiled == ["launch", *["thread"] * 3, *["launch"] * 4]
    assert tuning.driver.calling_threads == {threading.current_thread()}
    assert set(threading.enumerate()) <= threads_before


def test_a_configuration_that_does_not_compile_fails_in_its_turn(tuning):
    # The autotuner passes over the failed assertion for 512. No block can have the size 48.
    with pytest.raises(tuning.triton.CompilationError, match="power of 2"):
        tuning.run(blocks=[16, 512, 32, 48, 64])
    assert tuning.compiled == ["launch", "thread", "thread"]
    assert len(tuning.driver.launches) == 2


def test_configurations_that_are_left_out_are_not_compiled(tuning):
    tuning.setenv("CUDASAN_AUTOTUNE", "3:0")
    tuning.run()
    assert tuning.compiled == ["launch", "thread", "thread"]


def test_a_configuration_that_another_process_is_compiling_is_left_to_it(tuning):
    def is_being_compiled(source, options):
        return 64 in source.constants.values()

    sys.modules["cudasan_compile_once"].is_being_compiled = is_being_compiled
    tuning.run()
    assert tuning.compiled == ["launch", "thread", "thread", "launch"]


def test_cores_that_become_spare_during_a_round_are_used(tuning):
    tuning.run(pre_hook=lambda arguments: setattr(tuning, "spare", arguments["BLOCK"] // 16))
    assert tuning.compiled == ["launch", "launch", "thread", "thread"]


def test_a_descriptor_is_compiled_with_the_block_shape_that_its_hook_will_set(tuning):
    from triton.tools.tensor_descriptor import TensorDescriptor

    def set_shape(arguments):
        arguments["tile"].block_shape = [arguments["BLOCK"]]

    tile = TensorDescriptor(tuning.data, [1024], [1], [8])
    tuning.run(tuning.triton.jit(clear), argument=tile, pre_hook=set_shape)
    assert tuning.compiled == ["launch", "launch", "thread", "thread"]


@pytest.mark.parametrize("obstacle", ["release", "heuristics", "own run", "listener"])
def test_nothing_is_compiled_ahead_where_that_could_be_noticed(tuning, monkeypatch, obstacle):
    triton = tuning.triton
    kernel = triton.jit(fill)
    if obstacle == "release":
        monkeypatch.setattr(triton, "__version__", "3.50.0")
    elif obstacle == "heuristics":
        kernel = triton.heuristics({"num_warps": lambda arguments: 4})(kernel)
    elif obstacle == "own run":
        plain_run = triton.JITFunction.run
        monkeypatch.setattr(triton.JITFunction, "run", lambda *a, **named: plain_run(*a, **named))
    else:
        monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **event: None)
    tuning.run(kernel, blocks=BLOCKS[:3])
    assert tuning.compiled == ["launch"] * 3


@pytest.mark.parametrize(
    ("launches", "values", "expected"),
    [
        ([(32, 32, [32, 32])], (32, 32), [32, 32]),
        ([(32, 32, [32, 32])], (64, 32), None),
        ([(32, 32, [32, 32]), (32, 64, [64, 32])], (32, 128), [128, 32]),
        ([(32, 32, [32, 32]), (32, 64, [64, 32])], (64, 128), None),
        ([(32, 32, [32, 1]), (64, 16, [16, 1])], (128, 256), [256, 1]),
        ([(32, 32, [16]), (64, 64, [32])], (128, 128), None),
    ],
)
def test_a_block_shape_is_foreseen_only_if_all_rules_that_fit_agree(launches, values, expected):
    shapes = BlockShapes()
    for m, n, shape in launches:
        tile = SimpleNamespace(block_shape=shape)
        shapes.learn({"M": m, "N": n}, {0: tile})
    foreseen = shapes.foreseen(dict(zip("MN", values, strict=True)), {0: tile})
    assert (foreseen and foreseen[0].block_shape) == expected
    assert tile.block_shape == launches[-1][2]


@pytest.fixture
def machine(monkeypatch, tmp_path):
    """Return a function that describes a machine with 16 cores, of which the sweep may use 8."""
    monkeypatch.setattr(room, "_PROC", str(tmp_path))
    monkeypatch.setattr(room, "_SOCKET_NAME", f"\0{uuid.uuid4()}-{{}}")
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(16)))
    monkeypatch.setenv(room.CORES_VARIABLE, "8")
    monkeypatch.setenv(room.CGROUPS_VARIABLE, str(tmp_path))

    def describe(processes=(), files=None):
        contents = {"meminfo": "MemAvailable: 99000000 kB", **(files or {})}
        for number, (name, state, parent, core) in enumerate(processes, start=10**8):
            parent = os.getpid() if parent == "own" else 1
            contents[f"{number}/stat"] = f"{number} ({name}) {state} {parent} {'0 ' * 34}{core} 0"
        for name, text in contents.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)

    return describe


@pytest.mark.parametrize(
    ("processes", "files", "spare"),
    [
        ([], {}, 8),
        ([("a) b", "R", "other", 3), ("ptxas", "R", "other", 4), ("child", "R", "own", 5)], {}, 5),
        ([("idle", "S", "other", 3), ("far", "R", "other", 40), ("ptxas", "R", "own", 5)], {}, 8),
        ([("busy", "R", "other", 0)] * 15, {}, 0),
        ([], {"meminfo": f"MemAvailable: {3 * 2**20} kB"}, 3),
        ([], {"memory.max": str(6 * GIB), "memory.stat": f"anon {4 * GIB}\nfile {2 * GIB}"}, 2),
        ([], {"memory.max": "max", "memory.stat": f"anon {4 * GIB}"}, 8),
        ([], {"memory.limit_in_bytes": str(5 * GIB), "memory.stat": f"total_rss {GIB}"}, 4),
    ],
)
def test_a_core_is_spare_if_no_process_needs_it_and_memory_allows(machine, processes, files, spare):
    machine(processes, files)
    assert len(room.measure_spare_cores()) == spare


def test_fifteen_borrowers_together_take_only_the_spare_cores(machine):
    machine([("busy", "R", "other", 0)] * 3)
    borrowers = [room.Room() for _ in range(15)]
    held = [core for each in borrowers * 2 if (core := each.take_core())]
    assert len(held) == 5
    held.pop().close()
    assert not borrowers[0].has_two_cores()
    for core in held:
        core.close()
    assert borrowers[0].has_two_cores()


@pytest.mark.parametrize("stated", [None, "0"])
def test_a_process_may_use_the_sweeps_cores_unless_its_suite_says_otherwise(tmp_path, stated):
    variables = {room.CORES_VARIABLE: stated} if stated else {}
    program = Program("command", ("python", "run.py"), "/", variables)
    sanitizer = SimpleNamespace(leaks_stream_ordered_memory=bool, excludes_by_regex=False)
    given = ProcessLibraries(program, Checks("memcheck"), sanitizer, {}, tmp_path).program.env
    assert given[room.CORES_VARIABLE] == (stated or str(cgroups.usable_cores()))
