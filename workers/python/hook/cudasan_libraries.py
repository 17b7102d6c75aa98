"""The table of GPU libraries: how to tell that one is in use, and which variables it is given.

Both the worker and the tests' interpreter import this.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

#: Tells the start-up hook whose pools are off, and in which way: `PyTorch=uncached,JAX=off`.
POOLS_VARIABLE = "CUDASAN_POOLS_OFF"
AUTOTUNE_VARIABLE = "CUDASAN_AUTOTUNE"
#: Some libraries have no variable for line numbers. The start-up hook reads this one for them.
LINES_VARIABLE = "CUDASAN_LINE_NUMBERS"

#: PyTorch's releases differ in which of these two wins.
_TORCH_OPTIONS = "PYTORCH_CUDA_ALLOC_CONF"
_TORCH_GENERIC_OPTIONS = "PYTORCH_ALLOC_CONF"
_TORCH_NO_CACHING = "PYTORCH_NO_CUDA_MEMORY_CACHING"


@dataclass(frozen=True)
class PoolSwitch:
    """One way to turn a library's pool off, by giving a variable a value."""

    variable: str
    value: str
    stream_ordered: bool = False
    #: The library reads the variable at its first allocation, and not as it is imported.
    read_late: bool = False

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        """Return what must be set in this environment."""
        return {self.variable: self.value}

    def is_set(self, environment: Mapping[str, str]) -> bool:
        return environment.get(self.variable) == self.value

    def yields_to(self, stated: Mapping[str, str | None]) -> bool:
        """Tell whether the user's settings choose the allocator themselves."""
        return self.variable in stated


def _torch_options(value: str | None) -> list[str]:
    return [option for option in (value or "").replace(" ", "").split(",") if option]


def _torch_backends(environment: Mapping[str, str | None]) -> set[str]:
    options = _torch_options(environment.get(_TORCH_OPTIONS))
    options += _torch_options(environment.get(_TORCH_GENERIC_OPTIONS))
    return {option for option in options if option.startswith("backend:")}


def _with_torch_backend(environment: Mapping[str, str], backend: str) -> dict[str, str]:
    """Return PyTorch's variables with this backend, and with all of their other options."""
    replaced = _torch_backends(environment)

    def other_options(name: str) -> list[str]:
        return [each for each in _torch_options(environment.get(name)) if each not in replaced]

    own = other_options(_TORCH_OPTIONS)
    generic = other_options(_TORCH_GENERIC_OPTIONS)
    variables = {_TORCH_OPTIONS: ",".join([*(own or generic), backend])}
    if _TORCH_GENERIC_OPTIONS in environment:
        variables[_TORCH_GENERIC_OPTIONS] = ",".join([*(generic or own), backend])
    return variables


class _TorchSwitch(PoolSwitch):
    def yields_to(self, stated: Mapping[str, str | None]) -> bool:
        return bool(_torch_backends(stated)) or stated.get(_TORCH_NO_CACHING) is not None


class _TorchBackend(_TorchSwitch):
    """The backend is one option in a list, whose other options belong to the user."""

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        return _with_torch_backend(environment, self.value)

    def is_set(self, environment: Mapping[str, str]) -> bool:
        return _torch_backends(environment) == {self.value}


class _TorchNoCaching(_TorchSwitch):
    """Only PyTorch's native backend reads this variable."""

    def variables(self, environment: Mapping[str, str]) -> dict[str, str]:
        variables = super().variables(environment)
        if _torch_backends(environment):
            variables.update(_with_torch_backend(environment, "backend:native"))
        return variables

    def yields_to(self, stated: Mapping[str, str | None]) -> bool:
        return self.variable in stated or super().yields_to(stated)


@dataclass(frozen=True)
class PoolOption:
    """An option that turns the pool off in a library's own GoogleTest binaries."""

    name: str
    value: str
    #: A binary that holds this text has another library's `main`, which needs no option.
    unless_marked: str


@dataclass(frozen=True)
class Library:
    name: str
    package: str | None = None
    #: A program that uses it holds one of these, or a module on its stacks has one in its path.
    marks: tuple[str, ...] = ()
    #: The ways to turn its pool off. "off" is the usual one, and "uncached" is plain cudaMalloc.
    pool_switches: Mapping[str, PoolSwitch] = field(default_factory=dict)
    pool_option: PoolOption | None = None
    #: These are set whatever becomes of its pool.
    always: Mapping[str, str] = field(default_factory=dict)
    #: These are its defaults. They are set only to undo an inherited value, because setting
    #: them at all changes the key of its cache of compiled kernels.
    defaults: Mapping[str, str] = field(default_factory=dict)
    #: The start-up hook takes over its autotuner, and keeps the results out of its caches.
    autotunes: bool = False
    #: It is slow to import, and starts no CUDA as it is imported, so a fork server may load it.
    preloads: bool = False

    def way_set_in(self, environment: Mapping[str, str]) -> str | None:
        """Return the way in which this environment turns the pool off, if it does."""
        ways = (way for way, switch in self.pool_switches.items() if switch.is_set(environment))
        return next(ways, None)


PYTORCH = Library(
    "PyTorch",
    package="torch",
    marks=("libc10", "libtorch", "PYTORCH_"),
    pool_switches={
        "off": _TorchBackend(_TORCH_OPTIONS, "backend:cudaMallocAsync", stream_ordered=True),
        "uncached": _TorchNoCaching(_TORCH_NO_CACHING, "1", read_late=True),
    },
    preloads=True,
)
# CuPy has no variable for its pool. The start-up hook reads this one.
CUPY = Library(
    "CuPy",
    package="cupy",
    pool_switches={
        "off": PoolSwitch("CUDASAN_NO_CUPY_POOL", "1", stream_ordered=True),
        "uncached": PoolSwitch("CUDASAN_NO_CUPY_POOL", "uncached"),
    },
    always={LINES_VARIABLE: "1"},
    preloads=True,
)
# JAX has no uncached way: its `platform` allocator hides overruns.
JAX = Library(
    "JAX",
    package="jax",
    marks=("xla_cuda",),
    pool_switches={
        "off": PoolSwitch(
            "XLA_PYTHON_CLIENT_ALLOCATOR", "cuda_async", stream_ordered=True, read_late=True
        ),
    },
    # JAX and TensorFlow would each take most of a GPU that other tests share.
    always={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"},
)
TENSORFLOW = Library(
    "TensorFlow",
    package="tensorflow",
    marks=("libtensorflow",),
    pool_switches={
        "off": PoolSwitch(
            "TF_GPU_ALLOCATOR", "cuda_malloc_async", stream_ordered=True, read_late=True
        ),
        "uncached": PoolSwitch("TF_GPU_ALLOCATOR", "cuda_malloc", read_late=True),
    },
    always={"TF_FORCE_GPU_ALLOW_GROWTH": "true"},
)
CUDF_PANDAS = Library(
    "cudf.pandas",
    package="cudf",
    pool_switches={"off": PoolSwitch("CUDF_PANDAS_RMM_MODE", "cuda")},
)
CUDF = Library(
    "cuDF",
    marks=("libcudf", "GTEST_CUDF_RMM_MODE"),
    pool_switches={"off": PoolSwitch("GTEST_CUDF_RMM_MODE", "cuda")},
)
CUGRAPH = Library(
    "cuGraph",
    marks=("cugraph",),
    pool_option=PoolOption("rmm_mode", "cuda", unless_marked="GTEST_CUDF_RMM_MODE"),
)

LIBRARIES = (
    PYTORCH,
    CUPY,
    JAX,
    TENSORFLOW,
    CUDF_PANDAS,
    CUDF,
    CUGRAPH,
    # RMM and Warp start with allocators that the sanitizer can see into.
    Library("RMM", package="rmm"),
    Library("Warp", package="warp", always={LINES_VARIABLE: "1"}),
    Library("Numba", package="numba.cuda", always={LINES_VARIABLE: "1"}),
    Library("CuTe DSL", package="cutlass", always={"CUTE_DSL_LINEINFO": "1"}),
    Library(
        "Triton",
        package="triton",
        defaults={"TRITON_DISABLE_LINE_INFO": "0"},
        autotunes=True,
        preloads=True,
    ),
    Library("FlagGems", package="flag_gems", autotunes=True),
    Library("flash-linear-attention", package="fla", autotunes=True),
)


def library_name_of(module: str) -> str:
    """Return the name of a module's library, or its top package if the table lacks it."""
    for library in LIBRARIES:
        if library.package and f"{module}.".startswith(f"{library.package}."):
            return library.name
    return module.partition(".")[0]


def ways_set_in(environment: Mapping[str, str]) -> dict[str, str]:
    """Return, by library name, the way in which this environment turns each pool off."""
    ways = {library.name: library.way_set_in(environment) for library in LIBRARIES}
    return {name: way for name, way in ways.items() if way}


def format_ways(ways: Mapping[str, str]) -> str:
    return ",".join(f"{name}={way}" for name, way in ways.items())


def parse_ways(text: str) -> dict[str, str]:
    pairs = (entry.partition("=") for entry in text.split(","))
    return {name: way for name, _, way in pairs if way}
