"""Patches TorchInductor's benchmarks, its autotuners, and the caches that hold their choices.

TorchInductor itself gives each tuning launch a copy of the tensors that the kernel changes.
"""

from __future__ import annotations

import functools
import weakref

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python process.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from . import cudasan_autotune_loop as loop
else:
    import cudasan_autotune_loop as loop

#: With any of these options, TorchInductor puts choices into the graph that it caches. Loading
#: such a graph would launch none of the other candidates.
_TUNING_OPTIONS = (
    "max_autotune",
    "max_autotune_gemm",
    "coordinate_descent_tuning",
    "benchmark_fusion",
    "benchmark_combo_kernel",
    "cpp_wrapper",
)


def _do_nothing(*args: Any, **kwargs: Any) -> None:
    return None


def patch_benchmarkers(benchmarking: Any) -> None:
    """Replace the GPU benchmarks that templates, fusions, padding and autotuners all use."""
    base = benchmarking.Benchmarker
    loop.require(base, "benchmark_gpu")
    classes = [each for each in vars(benchmarking).values() if isinstance(each, type)]
    for benchmarker in classes:
        if issubclass(benchmarker, base):
            for name in {"benchmark_gpu", "benchmark_gpu_with_cuda_graph"} & set(vars(benchmarker)):
                setattr(benchmarker, name, _benchmark_gpu)


def _benchmark_gpu(
    benchmarker: Any, _callable: Callable[[], Any], *args: Any, **options: Any
) -> Any:
    loop.launch_once(_callable, options.get("grad_to_none"))
    if options.get("return_mode") == "all":
        return [loop.MILLISECONDS] * loop.SAMPLES
    return loop.MILLISECONDS


def patch_profiling_benchmark(utils: Any) -> None:
    loop.require(utils, "do_bench_using_profiling")

    def do_bench_using_profiling(fn: Callable[[], Any], *args: Any, **options: Any) -> Any:
        loop.launch_once(fn)
        return loop.MILLISECONDS

    utils.do_bench_using_profiling = do_bench_using_profiling


def patch_autotuner(heuristics: Any) -> None:
    # Releases without AutotuneCache store their choices in a way that no patch here prevents.
    loop.require(heuristics, "AutotuneCache", "CachingAutotuner")
    autotuner = heuristics.CachingAutotuner
    loop.require(autotuner, "run", "bench", "autotune_to_one_config", "coordinate_descent_tuning")
    _launch_selected_configs(autotuner)
    _descend_again_in_each_test(autotuner)
    _forget_before_running(autotuner)
    # Releases after 2.11 drop the kernels that were not chosen, which the next test launches.
    for name in ("_release_static_launchers_except", "_prune_compile_results_to_launcher"):
        if hasattr(autotuner, name):
            setattr(autotuner, name, _do_nothing)


def _launch_selected_configs(autotuner: Any) -> None:
    original_tune = autotuner.autotune_to_one_config
    original_bench = autotuner.bench
    rounds: weakref.WeakKeyDictionary[Any, loop.Round] = weakref.WeakKeyDictionary()

    @functools.wraps(original_tune)
    def autotune_to_one_config(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        loop.choices.undo_after_test((tuner, "configs"), _restorer_of_launchers(tuner))
        rounds[tuner] = loop.Round("TorchInductor", tuner.launchers)
        return original_tune(tuner, *args, **kwargs)

    @functools.wraps(original_bench)
    def bench(tuner: Any, launcher: Any, /, *args: Any, **kwargs: Any) -> Any:
        current = rounds.get(tuner) or loop.Round("TorchInductor", [launcher])
        if current.leaves_out(launcher):
            return loop.NEVER
        milliseconds = original_bench(tuner, launcher, *args, **kwargs)
        current.record(milliseconds)
        return milliseconds

    autotuner.autotune_to_one_config = autotune_to_one_config
    autotuner.bench = bench


def _restorer_of_launchers(tuner: Any) -> Callable[[], None]:
    """Return a function that gives the tuner back the compiled candidates that it has now."""
    launchers = list(tuner.launchers)

    def restore() -> None:
        tuner.launchers = launchers
        if hasattr(tuner, "_cached_launcher"):  # Releases after 2.11 launch this one at once.
            tuner._cached_launcher = None

    return restore


def _descend_again_in_each_test(autotuner: Any) -> None:
    """With equal times, coordinate descent launches each neighbour once and stays where it is."""
    original_descend = autotuner.coordinate_descent_tuning

    @functools.wraps(original_descend)
    def coordinate_descent_tuning(tuner: Any, launcher: Any, /, *args: Any, **kwargs: Any) -> Any:
        restore_launchers = _restorer_of_launchers(tuner)

        def undo() -> None:
            restore_launchers()
            launcher.config.found_by_coordesc = False
            tuner.coordesc_tuner.cached_benchmark_results.clear()

        loop.choices.undo_after_test((tuner, "descent"), undo)
        return original_descend(tuner, launcher, *args, **kwargs)

    autotuner.coordinate_descent_tuning = coordinate_descent_tuning


def _forget_before_running(kernel_class: Any) -> None:
    original_run = kernel_class.run

    @functools.wraps(original_run)
    def run(kernel: Any, /, *args: Any, **kwargs: Any) -> Any:
        loop.choices.forget_earlier_tests()
        return original_run(kernel, *args, **kwargs)

    kernel_class.run = run


def patch_multi_kernel(multi_kernel: Any) -> None:
    """Patch the choice between two kernels for one reduction, which has a cache file of its own."""
    call_class = multi_kernel.MultiKernelCall
    loop.require(call_class, "run", "load_cache", "store_cache", "benchmark_sub_kernels")
    original_benchmark = call_class.benchmark_sub_kernels

    @functools.wraps(original_benchmark)
    def benchmark_sub_kernels(call: Any, /, *args: Any, **kwargs: Any) -> Any:
        loop.choices.undo_after_test(call, functools.partial(setattr, call, "picked_kernel", None))
        return original_benchmark(call, *args, **kwargs)

    call_class.benchmark_sub_kernels = benchmark_sub_kernels
    call_class.load_cache = _do_nothing
    call_class.store_cache = _do_nothing
    _forget_before_running(call_class)


def patch_autotune_cache(module: Any) -> None:
    """Turn off the .best_config files, the remote cache, and the remote bundles of those files."""
    loop.require(module.AutotuneCache, "create")
    module.AutotuneCache.create = staticmethod(_do_nothing)
    if hasattr(module, "AutotuneCacheBundler"):
        module.AutotuneCacheBundler.begin_compile = staticmethod(_do_nothing)


def patch_memoizers(config: Any) -> None:
    """Turn off the optional cache of decisions to pad matrices, which rest on times."""
    loop.require(config, "IS_CACHING_MODULE_ENABLED")
    config.IS_CACHING_MODULE_ENABLED = lambda: False


def patch_code_caches(codecache: Any) -> None:
    loop.require(codecache, "CacheBase", "FxGraphCache", "FxGraphHashDetails", "BypassFxGraphCache")
    loop.require(codecache.CacheBase, "get_local_cache", "update_local_cache")
    loop.require(codecache.FxGraphCache, "_check_can_cache")
    loop.require(codecache.config, "triton")
    _keep_times_in_memory(codecache.CacheBase)
    _keep_cached_graphs_apart(codecache.FxGraphHashDetails)
    _cache_no_tuned_graph(codecache)


def _keep_times_in_memory(cache_class: Any) -> None:
    """Replace the one file in which the times of templates and of padded matrices are kept."""

    def get_local_cache(cache: Any) -> Any:
        return loop.choices.cache(cache_class)

    def update_local_cache(cache: Any, local_cache: dict[str, Any]) -> None:
        get_local_cache(cache).update(local_cache)

    cache_class.get_local_cache = get_local_cache
    cache_class.update_local_cache = update_local_cache


def _keep_cached_graphs_apart(details_class: Any) -> None:
    """Give a sweep's graphs keys of their own, in the FX graph cache and the AOTAutograd cache.

    Even with default options, times decide whether a graph pads its matrices.
    """
    original_init = details_class.__init__

    @functools.wraps(original_init)
    def init(details: Any, /, *args: Any, **kwargs: Any) -> None:
        original_init(details, *args, **kwargs)
        details.compiled_under_cudasan = True  # The key is a hash of all attributes.

    details_class.__init__ = init


def _cache_no_tuned_graph(codecache: Any) -> None:
    """Have such graphs lowered anew. Their kernels still come from the cache of compiled ones."""
    original_check = codecache.FxGraphCache._check_can_cache

    @functools.wraps(original_check)
    def check_can_cache(*args: Any, **kwargs: Any) -> Any:
        config = codecache.config
        tunes = any(getattr(config, option, False) for option in _TUNING_OPTIONS)
        if tunes or getattr(config.triton, "autotune_at_compile_time", False):
            raise codecache.BypassFxGraphCache("cudasan-batch launches every candidate")
        return original_check(*args, **kwargs)

    codecache.FxGraphCache._check_can_cache = staticmethod(check_can_cache)
