"""The autotune patches, on Triton's real autotuner and on models of the other libraries.

A kernel here records its launches instead of running, so no GPU is needed.
"""

import enum
import inspect
import sys
from types import SimpleNamespace

import pytest

from standins import autotuners
from standins.autotuners import Launcher, Tensor
from standins.hooked import hooked_process, private_copy

BLOCKS = [16, 32, 64, 128]


@pytest.fixture
def process(monkeypatch, tmp_path):
    with hooked_process(monkeypatch, tmp_path) as process:
        yield process


def increment(data, size, BLOCK):
    pass


def recording_kernel(errors=None):
    """A Triton kernel that adds one to its first tensor. `errors` says which blocks cannot run."""
    import triton

    class Kernel(triton.JITFunction):
        def run(self, data, size, *, BLOCK, **options):
            if BLOCK in (errors or {}):
                raise errors[BLOCK]
            self.launches.append(BLOCK)
            if data is not None:
                getattr(data, "base", data).values[0] += 1

    kernel = Kernel(increment)
    kernel.launches = []
    return kernel


def configs_of(module, blocks=BLOCKS):
    return [module.Config({"BLOCK": block}) for block in blocks]


def tuned(module, kernel, **options):
    return module.autotune(configs_of(module), key=["size"], **options)(kernel)


def out_of_resources():
    import triton

    return triton.OutOfResources(2, 1, "shared memory")


def repeating_benchmark(launch, quantiles):
    """Launches often, and finds each configuration faster than the one before it."""
    for _ in range(autotuners.REPEATS):
        launch()
    repeating_benchmark.time = getattr(repeating_benchmark, "time", 1) / 2
    return [repeating_benchmark.time for _ in quantiles]


@pytest.fixture
def autotuner(process):
    return process.patched("triton.runtime.autotuner")


@pytest.mark.parametrize(
    ("count", "setting", "positions"),
    [
        (4, "all", {0, 1, 2, 3}),
        (0, "2:0", set()),
        (1, "2:5", {0}),
        (4, "4:7", {0, 1, 2, 3}),
        (4, "99:1", {0, 1, 2, 3}),
        (6, "3:0", {0, 1, 2}),
        (6, "3:1", {0, 3, 4}),
        (6, "3:2", {0, 5, 1}),
        (6, "1:3", {0, 4}),
    ],
)
def test_a_limit_selects_the_first_configuration_and_others_in_turn(
    process, count, setting, positions
):
    assert sys.modules["cudasan_autotune_loop"].selected(count, setting) == positions


def test_successive_nights_get_round_all_configurations(process):
    selected = sys.modules["cudasan_autotune_loop"].selected
    for count in range(2, 20):
        for limit in range(1, 8):
            nights = range(20_000, 20_000 + count - 1)
            seen = set().union(*(selected(count, f"{limit}:{night}") for night in nights))
            assert seen == set(range(count))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "options",
    [{}, {"do_bench": repeating_benchmark}, {"use_cuda_graph": True}, {"warmup": 5, "rep": 10}],
    ids=["default", "do_bench", "use_cuda_graph", "rep"],
)
def test_tuning_launches_each_configuration_once_and_chooses_the_first(process, autotuner, options):
    kernel = recording_kernel()
    tuned(autotuner, kernel, **options).run(None, 8)
    assert kernel.launches == [*BLOCKS, 16]
    assert process.notes() == []


def test_a_kernel_keeps_the_benchmark_that_its_author_gave_it(autotuner):
    tuner = tuned(autotuner, recording_kernel(), do_bench=repeating_benchmark)
    tuner.run(None, 8)
    assert tuner.do_bench is repeating_benchmark


def test_each_test_tunes_each_key_once(process, autotuner):
    kernel = recording_kernel()
    tuner = tuned(autotuner, kernel)
    for test in ("first", "second"):
        process.start_test(test)
        kernel.launches.clear()
        for size in (8, 8, 9):
            tuner.run(None, size)
        assert kernel.launches == [*BLOCKS, 16, 16, *BLOCKS, 16]


def test_a_configuration_that_the_project_pinned_stays(process, autotuner):
    kernel = recording_kernel()
    tuner = tuned(autotuner, kernel)
    tuner.cache[(8,)] = tuner.configs[2]
    for test in ("first", "second"):
        process.start_test(test)
        tuner.run(None, 8)
    assert kernel.launches == [64, 64]


def test_tuning_again_waits_until_a_cuda_graph_has_been_captured(process, autotuner):
    kernel = recording_kernel()
    tuner = tuned(autotuner, kernel)
    tuner.run(None, 8)
    kernel.launches.clear()
    process.start_test("second")
    process.torch.cuda.capturing = True
    tuner.run(None, 8)
    assert kernel.launches == [16]
    process.torch.cuda.capturing = False
    tuner.run(None, 8)
    assert kernel.launches == [16, *BLOCKS, 16]


def test_configurations_that_cannot_run_are_passed_over(autotuner):
    from triton.compiler.errors import CompileTimeAssertionFailure

    errors = {16: out_of_resources(), 64: CompileTimeAssertionFailure(None, None, "too large")}
    kernel = recording_kernel(errors)
    tuned(autotuner, kernel).run(None, 8)
    assert kernel.launches == [32, 128, 32]


def test_any_other_error_of_a_configuration_reaches_the_test(autotuner):
    with pytest.raises(ZeroDivisionError):
        tuned(autotuner, recording_kernel({128: ZeroDivisionError()})).run(None, 8)


def test_pruned_configurations_are_neither_launched_nor_left_out(process, autotuner):
    process.setenv("CUDASAN_AUTOTUNE", "2:0")
    kernel = recording_kernel()
    pruning = {"early_config_prune": lambda configs, arguments, **named: configs[2:]}
    tuned(autotuner, kernel, prune_configs_by=pruning).run(None, 8)
    assert kernel.launches == [64, 128, 64]
    assert process.notes() == []


@pytest.mark.parametrize(
    ("setting", "cannot_run", "launches", "left_out"),
    [
        ("2:0", [], [16, 32, 16], True),
        ("2:2", [], [16, 128, 16], True),
        ("2:2", [16], [32, 128, 32], True),
        ("2:2", [16, 32], [64, 128, 64], False),
        ("4:1", [], [*BLOCKS, 16], False),
    ],
)
def test_a_limit_keeps_the_choice_and_says_when_it_left_some_out(
    process, autotuner, setting, cannot_run, launches, left_out
):
    process.setenv("CUDASAN_AUTOTUNE", setting)
    kernel = recording_kernel({block: out_of_resources() for block in cannot_run})
    tuned(autotuner, kernel).run(None, 8)
    assert kernel.launches == launches
    assert process.notes() == ([("configs-left-out", "Triton", "first")] if left_out else [])


def test_hooks_run_around_each_launch(autotuner):
    kernel = recording_kernel()
    calls = kernel.launches
    hooks = {
        "pre_hook": lambda arguments, reset_only=False: calls.append(f"pre {reset_only}"),
        "post_hook": lambda arguments, exception: calls.append("post"),
    }
    configs = configs_of(autotuner, [16, 32])
    autotuner.autotune(configs, key=["size"], **hooks)(kernel).run(None, 8)
    assert calls == ["pre False", 16, "post", "pre False", 32, "post", "pre True", 16]


@pytest.mark.parametrize(
    ("tool", "options", "result"),
    [
        ("memcheck", {}, 11),
        ("racecheck", {}, 11),
        ("memcheck", {"reset_to_zero": ["data"]}, 1),
        ("initcheck", {"reset_to_zero": ["data"]}, 1),
        ("initcheck", {"restore_value": ["data"]}, 11),
    ],
)
def test_an_in_place_kernel_changes_its_tensor_once(process, autotuner, tool, options, result):
    process.setenv("CUDASAN_TOOL", tool)
    data = Tensor([10])
    tuned(autotuner, recording_kernel(), **options).run(data, 8)
    assert data.values == [result]


def test_the_tensor_behind_a_descriptor_is_restored(autotuner):
    descriptor = SimpleNamespace(base=Tensor([10]))
    tuned(autotuner, recording_kernel()).run(data=descriptor, size=8)
    assert descriptor.base.values == [11]


def test_initcheck_sees_no_copy_of_a_tensor(process, autotuner):
    process.setenv("CUDASAN_TOOL", "initcheck")
    data = Tensor([0])
    data.storage.clone = lambda: pytest.fail("the tensor was read")
    tuned(autotuner, recording_kernel()).run(data, 8)


def test_a_tensor_that_is_too_large_to_copy_stops_no_launch(autotuner):
    kernel = recording_kernel()
    tuned(autotuner, kernel).run(Tensor([0], can_be_copied=False), 8)
    assert kernel.launches == [*BLOCKS, 16]


def test_tritons_tuning_cache_is_neither_read_nor_written(process, tmp_path):
    from triton.backends.compiler import GPUTarget

    def launches_of(module, size):
        gpu = SimpleNamespace(get_current_target=lambda: GPUTarget("cuda", 90, 32))
        module.driver = SimpleNamespace(active=gpu)
        module.triton_key = lambda: "release"  # The real one reads all of Triton's files.
        kernel = recording_kernel()
        tuned(module, kernel, do_bench=repeating_benchmark, cache_results=True).run(None, size)
        return kernel.launches

    def stored():
        return {path: path.read_text() for path in tmp_path.rglob("*.autotune.json")}

    plain = private_copy("triton.runtime.autotuner")
    launches_of(plain, 8)
    assert launches_of(plain, 8) == [128]
    before = stored()
    assert len(before) == 1

    patched = process.patched("triton.runtime.autotuner")
    assert launches_of(patched, 8) == [*BLOCKS, 16]
    assert launches_of(patched, 9) == [*BLOCKS, 16]
    assert stored() == before


@pytest.mark.parametrize("name", ["do_bench", "do_bench_cudagraph"])
@pytest.mark.parametrize(
    ("options", "result"),
    [
        ({}, 1.0),
        ({"return_mode": "median", "rep": 500}, 1.0),
        ({"return_mode": "all"}, [1.0] * 10),
        ({"quantiles": [0.5]}, 1.0),
        ({"quantiles": (0.5, 0.2, 0.8), "return_mode": "all"}, [1.0, 1.0, 1.0]),
    ],
)
def test_a_benchmark_launches_once_and_keeps_the_shape_of_its_result(
    process, name, options, result
):
    launches = []
    benchmark = getattr(process.patched("triton.testing"), name)
    assert benchmark(lambda: launches.append(process.torch.cuda.waits), **options) == result
    assert launches == [0]
    assert process.torch.cuda.waits == 1


def test_a_benchmark_keeps_its_parameters(process):
    plain = private_copy("triton.testing").do_bench
    patched = process.patched("triton.testing").do_bench
    assert inspect.signature(patched) == inspect.signature(plain)
    weight = SimpleNamespace(grad="old")
    assert patched(lambda: None, 25, 100, [weight], [0.2, 0.8]) == [1.0, 1.0]
    assert weight.grad is None


def test_flag_gems_tunes_in_each_test_and_leaves_its_database_alone(process, autotuner):
    configs = configs_of(autotuner)
    database = {"choice": configs[3], ("time", configs[1]): [0.5, 0.5, 0.5]}
    before = dict(database)
    gems = autotuners.flag_gems(autotuner.Autotuner, database)
    process.patched("flag_gems.utils.libentry", gems)
    kernel = recording_kernel()
    entry = gems.LibEntry(gems.LibTuner(kernel, kernel.arg_names, configs, ["size"], None, None))
    for test in ("first", "second"):
        process.start_test(test)
        kernel.launches.clear()
        entry.run(None, 8)
        entry.run(None, 8)
        assert kernel.launches == [*BLOCKS, 16, 16]
    assert database == before


def test_flash_linear_attention_loads_no_chosen_configurations(process):
    modes = enum.Enum("FlaCacheMode", ["DISABLED", "FULL"])
    cache = autotuners.module(FlaCacheMode=modes, FLA_CACHE_MODE=modes.FULL)
    assert process.patched("fla.ops.utils.cache", cache).FLA_CACHE_MODE is modes.DISABLED


@pytest.fixture
def benchmarker(process):
    name = "torch._inductor.runtime.benchmarking"
    return process.patched(name, autotuners.benchmarking()).benchmarker


@pytest.fixture
def caching_autotuner(process, benchmarker):
    heuristics = autotuners.triton_heuristics(benchmarker)
    return process.patched("torch._inductor.runtime.triton_heuristics", heuristics).CachingAutotuner


@pytest.mark.parametrize(
    ("descends", "expected"), [(False, [*BLOCKS, 16, 16]), (True, [*BLOCKS, 8, 16, 16])]
)
def test_inductor_tunes_once_in_each_test(process, caching_autotuner, descends, expected):
    launches = []
    tuner = caching_autotuner([Launcher(block, launches) for block in BLOCKS], descends=descends)
    for test in ("first", "second"):
        process.start_test(test)
        launches.clear()
        tuner.run()
        tuner.run()
        assert launches == expected
    assert process.notes() == []


def test_a_limit_keeps_inductors_choice(process, caching_autotuner):
    process.setenv("CUDASAN_AUTOTUNE", "2:2")
    launches = []
    caching_autotuner([Launcher(block, launches, spills=block == 16) for block in BLOCKS]).run()
    assert launches == [32, 128, 32]
    assert process.notes() == [("configs-left-out", "TorchInductor", "first")]


def test_inductor_launches_both_kernels_of_a_reduction_in_each_test(process, benchmarker):
    disk = {"picked": 1}
    module = autotuners.multi_kernel(benchmarker, disk)
    process.patched("torch._inductor.codegen.multi_kernel", module)
    launches = []
    call = module.MultiKernelCall([Launcher(16, launches), Launcher(32, launches)])
    for test in ("first", "second"):
        process.start_test(test)
        call.run()
    assert launches == [16, 32, 16, 16, 32, 16]
    assert disk == {"picked": 1}


def test_inductor_opens_no_autotune_cache(process):
    opened = []
    module = autotuners.autotune_cache(opened)
    process.patched("torch._inductor.runtime.autotune_cache", module)
    module.AutotuneCacheBundler.begin_compile({}, code="")
    assert module.AutotuneCache.create({}, "kernel.py", "hash") is None
    assert opened == []


def test_the_times_of_inductors_templates_last_for_one_test(process):
    disk = {"mm": 0.5}
    cache = process.patched("torch._inductor.codecache", autotuners.codecache(disk)).CacheBase()
    assert cache.get_local_cache() == {}
    cache.update_local_cache({"addmm": 1.0})
    assert cache.get_local_cache() == {"addmm": 1.0}
    process.start_test("second")
    assert cache.get_local_cache() == {}
    assert disk == {"mm": 0.5}


def test_a_sweep_and_a_real_run_share_no_cached_graph(process):
    codecache = autotuners.codecache({})
    real = vars(codecache.FxGraphHashDetails("graph"))
    process.patched("torch._inductor.codecache", codecache)
    assert vars(codecache.FxGraphHashDetails("graph")) != real


def test_only_a_graph_with_tuned_templates_is_kept_out_of_the_cache(process):
    codecache = process.patched("torch._inductor.codecache", autotuners.codecache({}))
    codecache.FxGraphCache._check_can_cache("graph")
    codecache.config.max_autotune = True
    with pytest.raises(codecache.BypassFxGraphCache):
        codecache.FxGraphCache._check_can_cache("graph")


def test_every_patch_refuses_a_module_that_it_does_not_know(process):
    for patch in process.patches.values():
        unknown = autotuners.module()
        before = dict(vars(unknown))
        with pytest.raises(AttributeError):
            patch(unknown)
        assert vars(unknown) == before


@pytest.mark.parametrize("missing", ["_bench", "prune_configs", "check_disk_cache"])
def test_an_autotuner_that_lacks_one_step_is_left_as_it_was(process, missing):
    module = private_copy("triton.runtime.autotuner")
    delattr(module.Autotuner, missing)
    before = dict(vars(module.Autotuner))
    with pytest.raises(AttributeError, match=missing):
        process.patched("triton.runtime.autotuner", module)
    assert dict(vars(module.Autotuner)) == before
