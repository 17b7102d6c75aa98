"""Turns pools off as their libraries are imported, and notes code that picks a pool later.

An allocator that we do not know counts as a pool, since it may hide an overrun. One that draws
on RMM does not count by itself, because RMM's own resource is watched. Nothing here calls CUDA.
"""

from __future__ import annotations

import _thread
import atexit
import contextlib
import functools
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from typing import Any

    from . import cudasan_imports, cudasan_libraries, cudasan_report
else:
    import cudasan_imports
    import cudasan_libraries
    import cudasan_report

#: These hand out parts of a larger allocation, or may do so.
_RMM_POOLS = {
    "PoolMemoryResource",
    "ArenaMemoryResource",
    "FixedSizeMemoryResource",
    "BinningMemoryResource",
    "CallbackMemoryResource",
}
#: The classes of allocators, in any library, that are plain, stream-ordered or draw on RMM.
_NOT_POOLS = {
    "MemoryAsyncPool",
    "NumbaCUDAMemoryManager",
    "RMMNumbaManager",
    "CudaDefaultAllocator",
    "CudaMempoolAllocator",
    "CudaManagedAllocator",
    "AllocatorRmm",
}
_PLAIN_IN_CUPY = ("_malloc", "malloc_async", "malloc_managed", "malloc_system")

#: The pools in force, each as its library and its scope, such as a device or a thread.
_in_force: set[tuple[str, object]] = set()
#: The imported libraries whose variable can still put their pool back.
_reading_late: list[cudasan_libraries.Library] = []


@contextlib.contextmanager
def watching_test() -> Iterator[None]:
    """Note the pools that are in force as the running test starts, and as it ends."""
    # At exit, a pool that the last test picked would count against all tests.
    atexit.unregister(_note_pools_in_force)
    _note_pools_in_force()
    yield
    _note_pools_in_force()


def _note_pools_in_force() -> None:
    names = {name for name, _ in _in_force.copy()}
    names.update(each.name for each in _reading_late if not each.way_set_in(os.environ))
    for name in names:
        cudasan_report.note(cudasan_report.POOL_PICKED, name)


def _record_pick(library: str, scope: object, *, is_pool: bool) -> None:
    if is_pool:
        _in_force.add((library, scope))
        cudasan_report.note(cudasan_report.POOL_PICKED, library)
    else:
        _in_force.discard((library, scope))


def _observe(owner: Any, name: str, observer: Callable[..., None]) -> None:
    """Call `observer` with the arguments of each call of a function that returned."""
    function = getattr(owner, name)

    @functools.wraps(function)
    def observed(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        try:
            observer(*args, **kwargs)
        except Exception:  # Another release of the library may take other arguments.
            library = cudasan_libraries.library_name_of(function.__module__)
            cudasan_report.note(cudasan_report.UNRECOGNISED, library)
        return result

    setattr(owner, name, observed)


def _is_named(allocator: Any, module: str, name: str) -> bool:
    return allocator is getattr(sys.modules.get(module), name, None)


def _is_cupy_pool(allocator: Any) -> bool:
    owner = getattr(allocator, "__self__", None)
    return not (
        allocator is None
        or type(owner).__name__ in _NOT_POOLS
        or any(_is_named(allocator, "cupy.cuda.memory", name) for name in _PLAIN_IN_CUPY)
        or _is_named(allocator, "rmm.allocators.cupy", "rmm_cupy_allocator")
    )


def _watch_cupy(memory: Any) -> None:
    def set_allocator(allocator: Any = None) -> None:
        # CuPy picks its own pool while it is imported, and we replace that one at once.
        if not cudasan_imports.is_executing("cupy"):
            _record_pick("CuPy", "process", is_pool=_is_cupy_pool(allocator))

    def set_thread_allocator(allocator: Any) -> None:
        _record_pick("CuPy", _thread.get_ident(), is_pool=_is_cupy_pool(allocator))

    _observe(memory, "set_allocator", set_allocator)
    # `using_allocator` calls this as it is entered and as it is left.
    _observe(memory, "_set_thread_local_allocator", set_thread_allocator)


def _is_rmm_pool(resource: Any) -> bool:
    while resource is not None:
        if any(each.__name__ in _RMM_POOLS for each in type(resource).__mro__):
            return True
        resource = getattr(resource, "upstream_mr", None)
    return False


def _watch_rmm_resources(module: Any) -> None:
    def set_per_device_resource(device: int, mr: Any) -> None:
        _record_pick("RMM", device, is_pool=_is_rmm_pool(mr))

    _observe(module, "set_per_device_resource", set_per_device_resource)
    # Only CUDA knows the current device. A test with one GPU sees it as device 0.
    _observe(module, "set_current_device_resource", lambda mr: set_per_device_resource(0, mr))


def _watch_rmm_reinitialize(module: Any) -> None:
    def reinitialize(pool_allocator: bool = False, *args: Any, **kwargs: Any) -> None:
        _in_force.difference_update([pick for pick in _in_force.copy() if pick[0] == "RMM"])
        _record_pick("RMM", 0, is_pool=pool_allocator)

    _observe(module, "reinitialize", reinitialize)


def _watch_torch(memory: Any) -> None:
    def change_current_allocator(allocator: Any) -> None:
        is_rmm = _is_named(allocator, "rmm.allocators.torch", "rmm_torch_allocator")
        _record_pick("PyTorch", "process", is_pool=not is_rmm)

    _observe(memory, "change_current_allocator", change_current_allocator)
    if not hasattr(memory, "use_mem_pool"):  # Older releases lack it.
        return
    use_mem_pool = memory.use_mem_pool

    @functools.wraps(use_mem_pool)
    @contextlib.contextmanager
    def use_and_note(*args: Any, **kwargs: Any) -> Iterator[Any]:
        block = object()
        with use_mem_pool(*args, **kwargs) as value:
            _record_pick("PyTorch", block, is_pool=True)
            try:
                yield value
            finally:
                _record_pick("PyTorch", block, is_pool=False)

    memory.use_mem_pool = use_and_note


def _watch_numba(driver: Any) -> None:
    def set_memory_manager(mm_plugin: type) -> None:
        _record_pick("Numba", "process", is_pool=mm_plugin.__name__ not in _NOT_POOLS)

    _observe(driver, "set_memory_manager", set_memory_manager)


def _watch_warp(warp: Any) -> None:
    if not hasattr(warp, "set_cuda_allocator"):  # Older releases take no other allocator.
        return

    def set_allocator(allocator: Any) -> None:
        is_pool = allocator is not None and type(allocator).__name__ not in _NOT_POOLS
        _record_pick("Warp", "process", is_pool=is_pool)

    _observe(warp, "set_cuda_allocator", set_allocator)
    _observe(warp, "set_device_allocator", lambda device, allocator: set_allocator(allocator))
    _observe(warp.ScopedAllocator, "__enter__", lambda scope: set_allocator(scope.allocator))
    _observe(warp.ScopedAllocator, "__exit__", lambda scope, *_: set_allocator(scope.saved))


def _set_variables_again(
    library: cudasan_libraries.Library, switch: cudasan_libraries.PoolSwitch, module: Any
) -> None:
    # Many a conftest.py assigns these variables before it imports the library.
    os.environ.update(switch.variables(os.environ))
    if switch.read_late:
        _reading_late.append(library)


def _turn_off_cupy_pool(switch: cudasan_libraries.PoolSwitch, cupy: Any) -> None:
    cupy.cuda.set_allocator(cupy.cuda.malloc_async if switch.stream_ordered else None)


def _ways() -> dict[str, str]:
    """Return, by library name, the way in which each pool is meant to be off."""
    listed = os.environ.get(cudasan_libraries.POOLS_VARIABLE)
    if listed is None:  # A repeat command has only the libraries' own variables.
        return cudasan_libraries.ways_set_in(os.environ)
    return cudasan_libraries.parse_ways(listed)


def _watch_picks(ways: dict[str, str]) -> None:
    """Watch each library, unless its pool is on by the user's choice."""
    if cudasan_libraries.PYTORCH.name in ways:
        cudasan_imports.after_import("torch.cuda.memory", _watch_torch)
    if cudasan_libraries.CUPY.name in ways:
        cudasan_imports.after_import("cupy.cuda.memory", _watch_cupy)
    if cudasan_libraries.CUDF_PANDAS.name in ways:  # Its variable chooses RMM's resource.
        cudasan_imports.after_import("rmm.mr", _watch_rmm_resources)
        cudasan_imports.after_import("rmm.rmm", _watch_rmm_reinitialize)
    cudasan_imports.after_import("numba.cuda.cudadrv.driver", _watch_numba)
    cudasan_imports.after_import("warp", _watch_warp)
    # A script has no tests, so its variables are checked as it ends.
    atexit.register(_note_pools_in_force)


def install() -> None:
    ways = _ways()
    for library in cudasan_libraries.LIBRARIES:
        switch = library.pool_switches.get(ways.get(library.name, ""))
        if switch and library.package:
            action = functools.partial(_set_variables_again, library, switch)
            cudasan_imports.before_import(library.package, action)

    cupy = cudasan_libraries.CUPY
    cupy_way = cupy.way_set_in(os.environ)
    if cupy_way:
        patch = functools.partial(_turn_off_cupy_pool, cupy.pool_switches[cupy_way])
        cudasan_imports.after_import("cupy", patch)

    if ways and cudasan_report.PATH:
        _watch_picks(ways)
