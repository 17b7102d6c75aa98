"""Small models of the parts of PyTorch, TorchInductor and FlagGems that the autotune patches touch.

They have the libraries' names and order of calls. Each function returns new classes, since a patch
changes the classes that it is given.
"""

import types
from types import SimpleNamespace

#: How often the models' own benchmarks launch.
REPEATS = 5


def module(**contents):
    made = types.ModuleType("standin")
    vars(made).update(contents)
    return made


class OutOfMemoryError(Exception):
    pass


class Storage:
    def __init__(self, values, can_be_copied):
        self.values = list(values)
        self.can_be_copied = can_be_copied

    def data_ptr(self):
        return id(self)

    def nbytes(self):
        return len(self.values)

    def clone(self):
        if not self.can_be_copied:
            raise OutOfMemoryError
        return Storage(self.values, can_be_copied=True)

    def copy_(self, other):
        self.values[:] = other.values


class Tensor:
    def __init__(self, values, can_be_copied=True):
        self.storage = Storage(values, can_be_copied)
        self.values = self.storage.values

    def untyped_storage(self):
        return self.storage

    def zero_(self):
        self.values[:] = [0] * len(self.values)

    def clone(self):
        return Tensor(self.values)

    def copy_(self, other):
        self.storage.copy_(other.storage)


class Cuda:
    OutOfMemoryError = OutOfMemoryError
    capturing = False
    waits = 0

    def is_initialized(self):
        return True

    def is_current_stream_capturing(self):
        return self.capturing

    def synchronize(self):
        assert not self.capturing
        self.waits += 1


def torch():
    return module(Tensor=Tensor, cuda=Cuda())


def flag_gems(autotuner_class, database):
    """`database` is a dictionary that stands for the file under ~/.flaggems."""

    class BenchmarkCache:
        def get(self, config):
            return database.get(("time", config))

        def set(self, config, benchmark):
            database["time", config] = benchmark

    class LibTuner(autotuner_class):
        def __init__(self, *args):
            super().__init__(*args)
            self.config_table_name = "kernel"
            self.cache = database

        def run(self, *args):
            self.nargs = dict(zip(self.arg_names, args, strict=False))
            if "choice" not in self.cache:
                stored = BenchmarkCache()
                times = {}
                for config in self.prune_configs({}):
                    times[config] = stored.get(config) or self._bench(*args, config=config)
                    stored.set(config, times[config])
                self.cache["choice"] = min(times, key=times.get)
            self.fn.run(*args, **self.cache["choice"].all_kwargs())
            return self.cache["choice"]

    class LibEntry:
        def __init__(self, tuner):
            self.fn = tuner
            self.kernel_cache = ({},)

        def run(self, *args):
            kernels = self.kernel_cache[0]
            if "key" in kernels:
                self.fn.fn.run(*args, **kernels["key"].all_kwargs())
            else:
                kernels["key"] = self.fn.run(*args)

    return module(
        BenchmarkCache=BenchmarkCache, ConfigCache=dict, LibTuner=LibTuner, LibEntry=LibEntry
    )


class Launcher:
    def __init__(self, block, launches, spills=False):
        self.config = SimpleNamespace(block=block)
        self.launches = launches
        self.spills = spills

    def __call__(self):
        self.launches.append(self.config.block)


def benchmarking():
    class Benchmarker:
        def benchmark_gpu(self, *args, **kwargs):
            raise NotImplementedError

    class InductorBenchmarker(Benchmarker):
        def benchmark_gpu(self, _callable, **kwargs):
            for _ in range(REPEATS):
                _callable()
            return 0.25

    return module(
        Benchmarker=Benchmarker,
        InductorBenchmarker=InductorBenchmarker,
        benchmarker=InductorBenchmarker(),
    )


def triton_heuristics(benchmarker):
    class CachingAutotuner:
        def __init__(self, launchers, descends=False):
            self.launchers = launchers
            self.descends = descends
            self.coordesc_tuner = SimpleNamespace(cached_benchmark_results={})

        def bench(self, launcher):
            return float("inf") if launcher.spills else benchmarker.benchmark_gpu(launcher, rep=40)

        def autotune_to_one_config(self):
            times = {launcher: self.bench(launcher) for launcher in self.launchers}
            self.launchers = [min(times, key=times.get)]

        def coordinate_descent_tuning(self, launcher):
            times = self.coordesc_tuner.cached_benchmark_results
            neighbour = launcher.config.block // 2
            if neighbour not in times:
                times[neighbour] = self.bench(Launcher(neighbour, launcher.launches))
            launcher.config.found_by_coordesc = True
            return launcher

        def run(self):
            if len(self.launchers) > 1:
                self.autotune_to_one_config()
            if self.descends and not getattr(self.launchers[0].config, "found_by_coordesc", False):
                self.launchers = [self.coordinate_descent_tuning(self.launchers[0])]
            self.launchers[0]()

    return module(CachingAutotuner=CachingAutotuner, AutotuneCache=object)


def multi_kernel(benchmarker, disk):
    class MultiKernelCall:
        def __init__(self, kernels):
            self.kernels = kernels
            self.picked_kernel = None
            self.load_cache()

        def load_cache(self):
            self.picked_kernel = disk.get("picked")

        def store_cache(self):
            disk["picked"] = self.picked_kernel

        def benchmark_sub_kernels(self):
            return [benchmarker.benchmark_gpu(kernel) for kernel in self.kernels]

        def run(self):
            if self.picked_kernel is None:
                times = self.benchmark_sub_kernels()
                self.picked_kernel = times.index(min(times))
                self.store_cache()
            self.kernels[self.picked_kernel]()

    return module(MultiKernelCall=MultiKernelCall)


def autotune_cache(opened):
    """`opened` is a list that gets the name of each cache that is opened."""

    class AutotuneCache:
        @staticmethod
        def create(inductor_meta, filename, configs_hash):
            opened.append("best_config")
            return AutotuneCache()

    class AutotuneCacheBundler:
        @classmethod
        def begin_compile(cls, inductor_meta, *, code=None):
            opened.append("bundle")

    return module(AutotuneCache=AutotuneCache, AutotuneCacheBundler=AutotuneCacheBundler)


def codecache(disk):
    class CacheBase:
        def get_local_cache(self):
            return dict(disk)

        def update_local_cache(self, local_cache):
            disk.update(local_cache)

    class FxGraphHashDetails:
        def __init__(self, graph):
            self.graph = graph

    class FxGraphCache:
        @staticmethod
        def _check_can_cache(graph):
            pass

    class BypassFxGraphCache(Exception):
        pass

    return module(
        CacheBase=CacheBase,
        FxGraphHashDetails=FxGraphHashDetails,
        FxGraphCache=FxGraphCache,
        BypassFxGraphCache=BypassFxGraphCache,
        config=SimpleNamespace(max_autotune=False, triton=SimpleNamespace()),
    )
