"""Patches Triton's benchmarks and autotuner, and the libraries that build on that autotuner.

The libraries' own code still prunes configurations, calls hooks, and passes over a configuration
that cannot run.
"""

from __future__ import annotations

import contextlib
import functools
import weakref

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python process.
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from . import cudasan_autotune_ahead as ahead
    from . import cudasan_autotune_loop as loop
    from . import cudasan_autotune_tensors as tensors
else:
    import cudasan_autotune_ahead as ahead
    import cudasan_autotune_loop as loop
    import cudasan_autotune_tensors as tensors

#: The last two are not in every release.
_BENCHMARKS = ("do_bench", "do_bench_cudagraph", "do_bench_proton", "do_bench_cudagraph_proton")
#: An autotuner asks for the median time and two more quantiles.
_QUANTILES = 3


def patch_benchmarks(testing: Any) -> None:
    loop.require(testing, "do_bench", "do_bench_cudagraph")
    present = [name for name in _BENCHMARKS if hasattr(testing, name)]
    replacements = {name: _untimed(getattr(testing, name)) for name in present}
    vars(testing).update(replacements)


def _untimed(benchmark: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function with the benchmark's signature and shape of result that launches once."""
    import inspect  # It is slow to load, and Triton has loaded it by now.

    signature = inspect.signature(benchmark)
    if "fn" not in signature.parameters:
        raise TypeError(f"{benchmark.__name__} has no parameter fn")

    @functools.wraps(benchmark)
    def launch_once(*args: Any, **kwargs: Any) -> Any:
        given = signature.bind(*args, **kwargs).arguments
        loop.launch_once(given["fn"], given.get("grad_to_none"))
        quantiles = given.get("quantiles")
        if quantiles is not None:
            times = [loop.MILLISECONDS for _ in quantiles]
            return times[0] if len(times) == 1 else times
        if given.get("return_mode") == "all":
            return [loop.MILLISECONDS] * loop.SAMPLES
        return loop.MILLISECONDS

    return launch_once


def patch_autotuner(module: Any) -> None:
    autotuner = module.Autotuner
    loop.require(autotuner, "run", "prune_configs", "_bench")
    if "cache_results" in autotuner.__init__.__code__.co_varnames:
        loop.require(autotuner, "check_disk_cache")
        autotuner.check_disk_cache = _tune_without_disk_cache
    _launch_each_config_once(autotuner)
    _tune_again_in_each_test(autotuner)


def _tune_without_disk_cache(
    tuner: Any, tuning_key: Any, configs: Any, bench_fn: Callable[[], None]
) -> bool:
    bench_fn()
    return False


def _launch_each_config_once(autotuner: Any) -> None:
    """Patch the two steps of tuning that subclasses with a `run` of their own also take."""
    original_prune = autotuner.prune_configs
    original_bench = autotuner._bench
    rounds: weakref.WeakKeyDictionary[Any, loop.Round] = weakref.WeakKeyDictionary()
    lookaheads: weakref.WeakKeyDictionary[Any, ahead.Lookahead] = weakref.WeakKeyDictionary()

    @functools.wraps(original_prune)
    def prune_configs(tuner: Any, /, *args: Any, **kwargs: Any) -> list[Any]:
        configs = list(original_prune(tuner, *args, **kwargs))
        rounds[tuner] = loop.Round("Triton", configs)
        lookaheads[tuner] = ahead.Lookahead(rounds[tuner].selected)
        return configs

    @functools.wraps(original_bench)
    def bench(tuner: Any, /, *args: Any, config: Any, **kwargs: Any) -> Any:
        current = rounds.get(tuner) or loop.Round("Triton", [config])
        if current.leaves_out(config):
            return [loop.NEVER] * _QUANTILES
        with _without_own_benchmark(tuner), tensors.restored([*args, *kwargs.values()]):
            times = original_bench(tuner, *args, config=config, **kwargs)
        current.record(times[0])
        if tuner in lookaheads:
            lookaheads[tuner].after_launch(tuner.fn, config, args, kwargs)
        return times

    autotuner.prune_configs = prune_configs
    autotuner._bench = bench


@contextlib.contextmanager
def _without_own_benchmark(tuner: Any) -> Iterator[None]:
    """Set aside the benchmark that a kernel's author chose, which may launch many times."""
    # Triton 3.1 has no `do_bench` here. It makes a side stream if `use_cuda_graph` is set.
    ours = {"do_bench": _launch_config, "use_cuda_graph": False}
    attributes = vars(tuner)
    theirs = {name: attributes[name] for name in ours if name in attributes}
    attributes.update(ours)
    try:
        yield
    finally:
        for name in ours:
            attributes.pop(name, None)
        attributes.update(theirs)


def _launch_config(launch: Callable[[], Any], **options: Any) -> list[float]:
    loop.launch_once(launch)
    return [loop.MILLISECONDS] * _QUANTILES


def _tune_again_in_each_test(autotuner: Any) -> None:
    original_run = autotuner.run

    @functools.wraps(original_run)
    def run(tuner: Any, /, *args: Any, **kwargs: Any) -> Any:
        loop.choices.forget_earlier_tests()
        cache = tuner.cache
        if not isinstance(cache, dict):  # A subclass keeps its choices in a way of its own.
            return original_run(tuner, *args, **kwargs)
        # An entry that the project wrote itself pins a configuration, and stays.
        known = set(cache)
        try:
            return original_run(tuner, *args, **kwargs)
        finally:
            for key in set(cache) - known:
                loop.choices.undo_after_test((tuner, key), functools.partial(cache.pop, key, None))

    autotuner.run = run


def patch_flag_gems(libentry: Any) -> None:
    """Keep FlagGems' tuners away from its database. Other uses of the database still work."""
    loop.require(libentry, "LibTuner", "LibEntry", "BenchmarkCache", "ConfigCache")
    loop.require(libentry.BenchmarkCache, "get", "set")
    loop.require(libentry.LibEntry, "run")
    assigned = libentry.LibTuner.__init__.__code__.co_names
    if "cache" not in assigned or "config_table_name" not in assigned:
        raise AttributeError("LibTuner has no cache or config_table_name")
    if "kernel_cache" not in libentry.LibEntry.__init__.__code__.co_names:
        raise AttributeError("LibEntry has no kernel_cache")

    def choices_of_this_test(tuner: Any) -> Any:
        return loop.choices.cache((tuner, tuner.config_table_name))

    libentry.LibTuner.cache = property(choices_of_this_test, lambda tuner, table: None)
    libentry.BenchmarkCache.get = lambda table, config: None
    libentry.BenchmarkCache.set = lambda table, config, benchmark: None
    _dispatch_again_in_each_test(libentry.LibEntry)


def _dispatch_again_in_each_test(entry_class: Any) -> None:
    """An entry remembers the chosen kernel and skips the tuner. Triton still has it compiled."""
    original_run = entry_class.run

    def forget_kernels(entry: Any) -> None:
        for kernels_of_one_gpu in entry.kernel_cache:
            kernels_of_one_gpu.clear()

    @functools.wraps(original_run)
    def run(entry: Any, /, *args: Any, **kwargs: Any) -> Any:
        loop.choices.forget_earlier_tests()
        loop.choices.undo_after_test(entry, functools.partial(forget_kernels, entry))
        return original_run(entry, *args, **kwargs)

    entry_class.run = run


def patch_flash_linear_attention(cache: Any) -> None:
    """Turn off its files of chosen configurations. Its other tuning cache is Triton's."""
    loop.require(cache, "FLA_CACHE_MODE")
    cache.FLA_CACHE_MODE = cache.FlaCacheMode.DISABLED
