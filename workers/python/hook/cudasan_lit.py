"""Takes over from lit once it has found its tests, to list them or to run some, one at a time.

lit by itself does not say when a test starts, and keeps from its tests the variables through
which the sanitizer attaches and a GPU is chosen. This runs in lit's own interpreter.
"""

from __future__ import annotations

import importlib
import json
import os
import shlex
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import cudasan_options, cudasan_report
    from .cudasan_events import event_line
else:
    import cudasan_options
    import cudasan_report
    from cudasan_events import event_line

#: Every test gets the variables whose names start with one of these.
_ALWAYS_PASSED = (
    "NV",
    "CUDA_INJECTION",
    "CUDA_VISIBLE_DEVICES",
    "CUDA_LOG_FILE",
    cudasan_report.REPORT_VARIABLE,
    cudasan_report.TEST_VARIABLE,
)
_SKIPS = ("UNSUPPORTED", "EXCLUDED", "SKIPPED")
_ENDINGS = {
    "PASS": "passed",
    "FLAKYPASS": "flaky",
    "XFAIL": "xfailed",
    **dict.fromkeys(_SKIPS, "marked"),
}


def _announce(event: str, test: str, reason: str = "") -> None:
    print(f"\n{event_line(event, test, reason)}", flush=True)


def _reason(result: Any) -> str:
    """Return what lit itself says about a result. The worker finds the error of a failed test."""
    if result.code.name == "XPASS":
        return "it passed, although it is marked XFAIL"
    if result.code.name in _SKIPS:
        return result.output or ""
    return ""


def _take_limit(test: Any, lit_config: Any) -> float:
    """Turn off lit's time limit for a test, and return it. Older releases have one for all."""
    holder = test.config if hasattr(test.config, "maxIndividualTestTime") else lit_config
    if not hasattr(holder, "cudasan_limit"):
        holder.cudasan_limit = holder.maxIndividualTestTime or 0
        holder.maxIndividualTestTime = 0
    return float(holder.cudasan_limit)


def _take_token(pipe: int | None) -> bool:
    try:
        return pipe is None or bool(os.read(pipe, 1))
    except BlockingIOError:
        return False


def _pass_variables(environment: dict[str, str], stated: list[str]) -> None:
    for name, value in os.environ.items():
        if name.startswith(_ALWAYS_PASSED):
            environment[name] = value
        elif name in stated:
            environment.setdefault(name, value)


def _run_test(test: Any, lit_config: Any, stated: list[str]) -> str:
    """Run one test, and return how it ended."""
    name = test.getFullName()
    environment = test.config.environment
    _announce("started", name)
    limit = _take_limit(test, lit_config)
    if limit:
        print(f"##cudasan## limit {limit:f}", flush=True)
    with cudasan_report.running_test(name):
        _pass_variables(environment, stated)
        test.setResult(importlib.import_module("lit.worker")._execute(test, lit_config))
    environment.pop(cudasan_report.TEST_VARIABLE, None)  # The tests of a directory share it.
    sys.stdout.buffer.write((test.result.output or "").encode(errors="replace"))
    ending = _ENDINGS.get(test.result.code.name, "failed")
    _announce(ending, name, _reason(test.result))
    return ending


def _list_tests(run: Any, path: str) -> None:
    with open(path, "w") as file:
        json.dump(sorted((test.getFullName(), test.getFilePath()) for test in run.tests), file)


def _run_tests(run: Any, orders: dict[str, Any]) -> int:
    """Run the selected tests, and return lit's exit status."""
    tests = {test.getFullName(): test for test in run.tests}
    names = list(tests)
    if "tests" in orders:
        with open(orders["tests"]) as selection:
            names = json.load(selection)
    pipe = None
    if os.path.exists(orders.get("tokens", "")):
        pipe = os.open(orders["tokens"], os.O_RDONLY | os.O_NONBLOCK)
    endings = set()
    for name in names:
        if not _take_token(pipe):
            break
        if name in tests:
            endings.add(_run_test(tests[name], run.lit_config, orders["variables"]))
    if run.lit_config.numErrors:
        return 2
    return 1 if "failed" in endings else 0


def _take_over(module: Any) -> None:
    # The variable is removed, so that a lit that one of the tests starts is left as it is.
    orders = json.loads(os.environ.pop("CUDASAN_LIT"))
    if "LIT_OPTS" in os.environ and "LIT_OPTS" not in orders["variables"]:
        inherited = shlex.split(os.environ["LIT_OPTS"])
        kept = cudasan_options.without_selection(inherited, cudasan_options.LIT)
        os.environ["LIT_OPTS"] = shlex.join(kept)

    def execute(run: Any) -> None:
        if "list_to" in orders:
            _list_tests(run, orders["list_to"])
            sys.exit(0)
        sys.exit(_run_tests(run, orders))

    module.Run.execute = execute


PATCHES = {"lit.run": _take_over}
