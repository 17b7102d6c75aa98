"""Lifts the time limits that pytest and Hypothesis put on a test, which are for native speed."""

from __future__ import annotations

import contextlib
import faulthandler
import sys
from typing import Any


def _lift_hypothesis_deadline(item: Any) -> None:
    function = getattr(item, "function", None)
    # Hypothesis has no public way to change the settings of a test that is already defined.
    settings = getattr(function, "_hypothesis_internal_use_settings", None)
    if function and settings:
        hypothesis = sys.modules["hypothesis"]
        suppressed = [*settings.suppress_health_check, hypothesis.HealthCheck.too_slow]
        function._hypothesis_internal_use_settings = hypothesis.settings(
            settings, deadline=None, suppress_health_check=suppressed
        )


def lift(item: Any) -> None:
    """Call this as a test is set up. The sweep has a time limit of its own."""
    _lift_hypothesis_deadline(item)
    with contextlib.suppress(ValueError):  # The setting came with pytest 9.
        if item.config.getini("faulthandler_exit_on_timeout"):
            faulthandler.cancel_dump_traceback_later()
