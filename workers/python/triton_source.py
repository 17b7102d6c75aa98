"""Tells from a Triton kernel's source which parameters the access on a line may go through.

An address cannot tell two views of one buffer apart, and a far overrun of one buffer may land
beside another. The source settles both.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator

from cudasan_batch.workers.model.access import Direction

from .syntax import covers, parsed


def _direction_of(call: ast.Call) -> Direction | None:
    name = call.func.attr if isinstance(call.func, ast.Attribute) else ast.unparse(call.func)
    if name.startswith("atomic_"):
        return Direction.ATOMIC
    return {"load": Direction.READ, "store": Direction.WRITE}.get(name)


def _names_in(node: ast.AST) -> Iterator[str]:
    """Yield the variables of an expression. A value that is loaded is not its pointer."""
    if isinstance(node, ast.Name):
        yield node.id
    elif not (isinstance(node, ast.Call) and _direction_of(node)):
        for child in ast.iter_child_nodes(node):
            yield from _names_in(child)


def _assignments(function: ast.FunctionDef) -> Iterator[tuple[ast.expr, ast.expr]]:
    for node in ast.walk(function):
        match node:
            case ast.Assign(targets=targets, value=value):
                yield from ((target, value) for target in targets)
            case ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if node.value:
                yield node.target, node.value
            case ast.For(target=target, iter=values):
                yield target, values


def _origins(names: set[str], function: ast.FunctionDef) -> set[str]:
    """Return these variables, and all that any assignment computes them from."""
    sources: dict[str, set[str]] = defaultdict(set)
    for target, value in _assignments(function):
        for name in _names_in(target):
            sources[name].update(_names_in(value))
    found: set[str] = set()
    while names:
        found |= names
        names = {source for name in names for source in sources[name]} - found
    return found


def _pointers(function: ast.FunctionDef, line: int, direction: Direction) -> Iterator[ast.expr]:
    for call in ast.walk(function):
        if isinstance(call, ast.Call) and covers(call, line) and _direction_of(call) is direction:
            yield from call.args[:1]
            yield from (each.value for each in call.keywords if each.arg == "pointer")


def variables_behind(path: str, kernel: str, line: int, direction: Direction) -> set[str] | None:
    """Return the variables from which a line of a kernel computes the address of an access.

    Returns None if the source does not tell, as when the line is in another function.
    """
    module = parsed(path)
    if module is None:
        return None
    for function in ast.walk(module):
        if isinstance(function, ast.FunctionDef) and function.name == kernel:
            pointers = _pointers(function, line, direction)
            names = {name for pointer in pointers for name in _names_in(pointer)}
            if names:
                return _origins(names, function)
    return None
