"""Reads the syntax of the tests' Python files."""

import ast
from pathlib import Path


def parsed(path: str) -> ast.Module | None:
    """Return None if the file is gone, or is written for a newer Python than ours."""
    try:
        return ast.parse(Path(path).read_bytes())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return None


def covers(node: ast.expr | ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)
