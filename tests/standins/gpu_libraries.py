"""Stand-ins for Python's GPU libraries, with the modules and names that the start-up hook uses."""

import textwrap

#: A library that reads its variables as it is imported.
_READER = "import os\nseen = {k: v for k, v in os.environ.items() if k.startswith('%s')}\n"

FILES = {
    "torch/__init__.py": _READER % "PYTORCH_" + "from . import cuda",
    "torch/cuda/__init__.py": "from .memory import *",
    "torch/cuda/memory.py": """
        import contextlib
        def change_current_allocator(allocator): pass
        @contextlib.contextmanager
        def use_mem_pool(pool, device=None): yield
    """,
    "jax/__init__.py": _READER % "XLA_",
    "tensorflow/__init__.py": _READER % "TF_",
    "triton/__init__.py": "",
    "cupy/__init__.py": """
        from . import cuda
        default_pool = cuda.MemoryPool()
        cuda.set_allocator(default_pool.malloc)
    """,
    "cupy/cuda/__init__.py": """
        import contextlib
        from . import compiler, memory
        from .memory import *
        @contextlib.contextmanager
        def using_allocator(allocator=None):
            previous = memory.local
            memory._set_thread_local_allocator(allocator or memory._malloc)
            yield
            memory._set_thread_local_allocator(previous)
    """,
    "cupy/cuda/memory.py": """
        current = local = None
        def _malloc(size): pass
        def malloc_async(size): pass
        def malloc_managed(size): pass
        class MemoryPool:
            def malloc(self, size): pass
        class MemoryAsyncPool:
            def malloc(self, size): pass
        def get_allocator(): return local or current
        def set_allocator(allocator=None): globals()["current"] = allocator or _malloc
        def _set_thread_local_allocator(allocator): globals()["local"] = allocator
    """,
    "cupy/cuda/compiler.py": """
        def _compile_with_cache_cuda(source, options, arch): return source, options
        def compile(source, options=()): return _compile_with_cache_cuda(source, options, None)
    """,
    "rmm/__init__.py": "from . import mr\nfrom .rmm import reinitialize",
    "rmm/rmm.py": "def reinitialize(pool_allocator=False, managed_memory=False): pass",
    "rmm/mr.py": """
        class CudaMemoryResource: pass
        class CudaAsyncMemoryResource: pass
        class Adaptor:
            def __init__(self, upstream_mr=None): self.upstream_mr = upstream_mr
        class PoolMemoryResource(Adaptor): pass
        class ArenaMemoryResource(Adaptor): pass
        def set_current_device_resource(mr): pass
        def set_per_device_resource(device, mr): pass
    """,
    "rmm/allocators/__init__.py": "from . import cupy, torch",
    "rmm/allocators/cupy.py": "def rmm_cupy_allocator(size): pass",
    "rmm/allocators/torch.py": "rmm_torch_allocator = object()",
    "warp/__init__.py": """
        from . import config
        lineinfo_of_builtins = config.lineinfo
        def set_cuda_allocator(allocator): pass
        def set_device_allocator(device, allocator): pass
        class ScopedAllocator:
            def __init__(self, device, allocator): self.allocator = allocator
            def __enter__(self): self.saved = None
            def __exit__(self, kind, error, traceback): pass
    """,
    "warp/config.py": "lineinfo = False",
    "numba/__init__.py": "",
    "numba/cuda/__init__.py": """
        from .cudadrv.driver import set_memory_manager
        from .dispatcher import CUDACache, CUDADispatcher
    """,
    "numba/cuda/cudadrv/__init__.py": "",
    "numba/cuda/cudadrv/driver.py": "def set_memory_manager(mm_plugin): pass",
    "numba/cuda/dispatcher.py": """
        class CUDACache:
            def _index_key(self, sig, codegen): return (sig, codegen)
        class CUDADispatcher:
            def __init__(self, py_func, targetoptions): self.targetoptions = targetoptions
    """,
}


def install(directory):
    for name, source in FILES.items():
        path = directory / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(source))
