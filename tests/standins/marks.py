"""Marks single cases of a parametrised test."""

import pytest


def slow(*values):
    """Return a case of a costly test that only `tests/run -m slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)
