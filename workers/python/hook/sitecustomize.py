"""The start-up hook. Python imports this in the tests' interpreter, before any of their code."""

import importlib.machinery
import importlib.util
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from . import (
        cudasan_children,
        cudasan_imports,
        cudasan_libraries,
        cudasan_pools,
        cudasan_report,
        cudasan_timing,
        cudasan_usage,
    )
else:
    import cudasan_children
    import cudasan_imports
    import cudasan_libraries
    import cudasan_pools
    import cudasan_report
    import cudasan_timing
    import cudasan_usage


def _apply_patches_of(module: str) -> None:
    cudasan_imports.after_imports(importlib.import_module(module).PATCHES)


def _run_the_sitecustomize_that_this_hides() -> None:
    here = os.path.dirname(__file__)
    elsewhere = [entry for entry in sys.path if entry != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", elsewhere)
    if spec and spec.loader:
        spec.loader.exec_module(importlib.util.module_from_spec(spec))


cudasan_imports.go_first()
cudasan_pools.install()
if cudasan_report.PATH:
    cudasan_children.install()
    _apply_patches_of("cudasan_compile_once")  # Its waits are then timed as compiling.
    cudasan_timing.install()
    cudasan_usage.install()
    _apply_patches_of("cudasan_launches")
if os.environ.get(cudasan_libraries.LINES_VARIABLE) == "1":
    _apply_patches_of("cudasan_lines")
if os.environ.get(cudasan_libraries.AUTOTUNE_VARIABLE):
    _apply_patches_of("cudasan_autotune")
if "CUDASAN_LIT" in os.environ:
    _apply_patches_of("cudasan_lit")
_run_the_sitecustomize_that_this_hides()
