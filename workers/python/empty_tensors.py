"""Finds in Python source where a tensor that some line reads was allocated without values.

PyTorch's stream-ordered allocator keeps no record of its callers, so only the source can tell.
"""

import ast
from collections.abc import Iterator

from .syntax import covers, parsed

_WITHOUT_VALUES = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
#: These methods write the tensor that they are called on, and do not read it.
_OVERWRITING = {"copy_", "fill_", "zero_"}

_Scope = ast.Module | ast.FunctionDef | ast.AsyncFunctionDef


def _own_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes of a scope, without those of the functions that are defined in it."""
    for node in ast.iter_child_nodes(scope):
        yield node
        if not isinstance(node, _Scope):
            yield from _own_nodes(node)


def _scope_of(scope: _Scope, line: int) -> _Scope:
    for node in _own_nodes(scope):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and covers(node, line):
            return _scope_of(node, line)
    return scope


def _variables_read(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Name(id=name):
            yield name
        case ast.keyword(arg="out"):
            return
        case ast.Attribute(attr=method) if method in _OVERWRITING:
            return
        case ast.Assign(value=value):
            yield from _variables_read(value)
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _variables_read(child)


def _allocations(nodes: list[ast.AST]) -> dict[str, int]:
    """Return the line of each variable whose only assignment makes a tensor without values."""
    assigned = [
        node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)
    ]
    lines = {}
    for node in nodes:
        match node:
            case ast.Assign(
                targets=[ast.Name(id=name)], value=ast.Call(func=ast.Attribute(attr=function))
            ) if function in _WITHOUT_VALUES and assigned.count(name) == 1:
                lines[name] = node.lineno
    return lines


def allocation_line(path: str, line: int) -> int | None:
    """Return where the one such tensor that a line reads was allocated, in the same function."""
    module = parsed(path)
    if module is None:
        return None
    nodes = list(_own_nodes(_scope_of(module, line)))
    statements = [
        node
        for node in nodes
        if isinstance(node, ast.Assign | ast.AugAssign | ast.Expr | ast.Assert | ast.Return)
        and covers(node, line)
    ]
    allocations = _allocations(nodes)
    read = {name for each in statements for name in _variables_read(each)}
    lines = [allocations[name] for name in read & allocations.keys()]
    return lines[0] if len(lines) == 1 else None
