"""Stands in for as much of CuPy as turning its pool off takes."""

from . import cuda  # noqa: F401
