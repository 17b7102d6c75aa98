"""Marks for single cases of a parametrised test."""

import pytest


def slow(*values):
    """A further case of a costly test, which only `tests/run -m slow` runs."""
    return pytest.param(*values, marks=pytest.mark.slow)
