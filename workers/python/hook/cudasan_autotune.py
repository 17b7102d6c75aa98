"""Turns the autotuners of GPU libraries into loops that launch each configuration once.

Times mean nothing under the sanitizer, and every configuration is a kernel that some user will run.
The start-up hook calls each patch right after the module of that name has been executed. A patch
that does not recognise the module raises an exception before it changes anything.
"""

from __future__ import annotations

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python process.
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from . import cudasan_autotune_inductor as inductor
    from . import cudasan_autotune_triton as triton
else:
    import cudasan_autotune_inductor as inductor
    import cudasan_autotune_triton as triton

PATCHES: dict[str, Callable[[Any], None]] = {
    "triton.testing": triton.patch_benchmarks,
    "triton.runtime.autotuner": triton.patch_autotuner,
    "flag_gems.utils.libentry": triton.patch_flag_gems,
    "fla.ops.utils.cache": triton.patch_flash_linear_attention,
    "torch._inductor.runtime.benchmarking": inductor.patch_benchmarkers,
    "torch._inductor.utils": inductor.patch_profiling_benchmark,
    "torch._inductor.runtime.triton_heuristics": inductor.patch_autotuner,
    "torch._inductor.codegen.multi_kernel": inductor.patch_multi_kernel,
    "torch._inductor.runtime.autotune_cache": inductor.patch_autotune_cache,
    "torch._inductor.runtime.caching.config": inductor.patch_memoizers,
    "torch._inductor.codecache": inductor.patch_code_caches,
}
