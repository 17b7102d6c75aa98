"""What the patches of all autotuners share: which configurations to launch, and when to forget.

Every launch reports the same time. An autotuner keeps the first of equal times, so it chooses the
first configuration that can run.
"""

from __future__ import annotations

import os
import sys
import threading

TYPE_CHECKING = False  # Importing `typing` would slow the start of every Python process.
if TYPE_CHECKING:
    from collections.abc import Callable, Hashable, Iterable, Sequence
    from typing import Any

    from . import cudasan_launches, cudasan_report
else:
    import cudasan_launches
    import cudasan_report

#: It is not zero, because tests divide by it.
MILLISECONDS = 1.0
#: The time that autotuners give to a configuration that cannot run.
NEVER = float("inf")
#: How many times a benchmark returns when it is asked for all. A deviation needs several.
SAMPLES = 10


def require(owner: Any, *names: str) -> None:
    """Raise an exception if a library's module or class lacks a name that a patch relies on."""
    missing = [name for name in names if not hasattr(owner, name)]
    if missing:
        raise AttributeError(f"{owner.__name__} has no {', '.join(missing)}")


def selected(count: int, setting: str) -> set[int]:
    """Return the positions of the configurations to launch, for a setting of `all` or `N:OFFSET`.

    The first is always among them, since it is the one that gets chosen. The others take turns,
    at least one at a time.
    """
    if setting == "all" or count <= 1:
        return set(range(count))
    limit, offset = map(int, setting.split(":"))
    others = count - 1
    turn = min(max(limit - 1, 1), others)
    return {0} | {1 + (offset * turn + step) % others for step in range(turn)}


class Round:
    """One pass of an autotuner over a kernel's configurations."""

    def __init__(self, library: str, configs: Sequence[Hashable]) -> None:
        positions = selected(len(configs), os.environ.get("CUDASAN_AUTOTUNE", "all"))
        self._library = library
        self.selected = [configs[position] for position in sorted(positions)]
        self._not_selected = set(configs) - set(self.selected)
        self._one_has_run = False

    def leaves_out(self, config: Hashable) -> bool:
        """Decide on the next configuration, and tell the worker if it is left out."""
        if config not in self._not_selected:
            return False
        self._not_selected.remove(config)
        if not self._one_has_run:  # This may be the one that a full round would choose.
            return False
        cudasan_report.note(cudasan_report.CONFIGS_LEFT_OUT, self._library)
        return True

    def record(self, milliseconds: float) -> None:
        if milliseconds != NEVER:
            self._one_has_run = True


def launch_once(launch: Callable[[], Any], grad_to_none: Iterable[Any] | None = None) -> None:
    """Do what callers of a benchmark rely on: clear the gradients, launch, and wait."""
    for tensor in grad_to_none or ():
        tensor.grad = None
    launch()
    wait_for_gpu()


def wait_for_gpu() -> None:
    cuda = _cuda_in_use()
    if cuda is not None and not cuda.is_current_stream_capturing():
        cuda.synchronize()
        cudasan_launches.end_round()


def _cuda_in_use() -> Any:
    """Return `torch.cuda` if the tests have begun to use it, and otherwise None."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.cuda.is_initialized():
        return None
    return torch.cuda


class Choices:
    """Keeps what autotuners have chosen until the next test, which must launch everything again."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._test: str | None = None
        self._undo: dict[Hashable, Callable[[], Any]] = {}
        self._caches: dict[Hashable, dict[Any, Any]] = {}

    def undo_after_test(self, choice: Hashable, undo: Callable[[], Any]) -> None:
        """Have `undo` called once. If a test makes the same choice again, the first one stands."""
        self._undo.setdefault(choice, undo)

    def cache(self, name: Hashable) -> dict[Any, Any]:
        """Return the running test's own dictionary of that name."""
        self.forget_earlier_tests()
        return self._caches.setdefault(name, {})

    def forget_earlier_tests(self) -> None:
        test = os.environ.get(cudasan_report.TEST_VARIABLE)
        if test == self._test:
            return
        cuda = _cuda_in_use()
        if cuda is not None and cuda.is_current_stream_capturing():
            # Tuning launches would become part of the test's CUDA graph.
            return
        with self._lock:
            if test == self._test:  # Another thread was first.
                return
            while self._undo:
                _, undo = self._undo.popitem()
                undo()
            self._caches.clear()
            self._test = test


choices = Choices()
