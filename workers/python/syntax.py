"""Reads the syntax of the tests' Python files."""

import ast
import warnings
from pathlib import Path

_FILE_NAME = "<a file of the tests>"

# What Python finds odd in a user's file is for the tests' own interpreter to say.
warnings.filterwarnings("ignore", module=_FILE_NAME)


def parsed(path: str | Path) -> ast.Module | None:
    """Return None if the file is gone, or is written for a newer Python than ours."""
    try:
        return ast.parse(Path(path).read_bytes(), _FILE_NAME)
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None


def covers(node: ast.expr | ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)
