"""Takes over from lit once it has found its tests, to list them or to run some, one at a time.

lit by itself does not say when a test starts, and keeps from its tests the variables through
which the sanitizer attaches and a GPU is chosen. This runs in lit's own interpreter.
"""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from typing import Any

_SANITIZER_VARIABLES = ("NV", "CUDA_INJECTION", "CUDA_VISIBLE_DEVICES", "CUDA_LOG_FILE")
_ENDINGS = {"PASS": "passed", "FLAKYPASS": "passed", "XFAIL": "xfailed", "UNSUPPORTED": "skipped"}


def _announce(event: str, test: str) -> None:
    print(f"\n##cudasan## {event} {json.dumps(test)}", flush=True)


def _take_token(pipe: int | None) -> bool:
    try:
        return pipe is None or bool(os.read(pipe, 1))
    except BlockingIOError:
        return False


def _run_one(test: Any, lit_config: Any, stated: list[str]) -> bool:
    """Whether it failed."""
    environment = test.config.environment
    for name, value in os.environ.items():
        if name.startswith(_SANITIZER_VARIABLES):
            environment[name] = value
        elif name in stated:
            environment.setdefault(name, value)
    _announce("started", test.getFullName())
    test.setResult(importlib.import_module("lit.worker")._execute(test, lit_config))
    sys.stdout.buffer.write((test.result.output or "").encode(errors="replace"))
    ending = _ENDINGS.get(test.result.code.name, "failed")
    _announce(ending, test.getFullName())
    return ending == "failed"


def _take_over(run: Any, orders: dict[str, Any]) -> int:
    """Returns the exit status."""
    if "list_to" in orders:
        with open(orders["list_to"], "w") as file:
            json.dump(sorted((t.getFullName(), t.getFilePath()) for t in run.tests), file)
        return 0
    tests = {test.getFullName(): test for test in run.tests}
    names, pipe, failed = list(tests), None, False
    if "tests" in orders:
        with open(orders["tests"]) as selection:
            names = json.load(selection)
    if os.path.exists(orders.get("tokens", "")):
        pipe = os.open(orders["tokens"], os.O_RDONLY | os.O_NONBLOCK)
    for name in names:
        if not _take_token(pipe):
            break
        if name in tests:
            failed |= _run_one(tests[name], run.lit_config, orders["variables"])
    return 2 if run.lit_config.numErrors else int(failed)


class _LitFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != "lit.run":
            return None
        sys.meta_path.remove(self)
        spec: Any = importlib.util.find_spec(name)
        load = spec.loader.exec_module
        # A lit that one of the tests starts is left as it is.
        orders = json.loads(os.environ.pop("CUDASAN_LIT"))

        def load_and_take_over(module: Any) -> None:
            load(module)
            module.Run.execute = lambda run: sys.exit(_take_over(run, orders))

        spec.loader.exec_module = load_and_take_over
        return spec


def install() -> None:
    sys.meta_path.insert(0, _LitFinder())
