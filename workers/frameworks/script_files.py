"""Tells a Python script from a module and from a pytest file, by reading and never by running."""

import ast
from collections.abc import Iterator
from pathlib import Path

from cudasan_batch.workers.python.syntax import parsed

#: These files belong to a project's tools. So do those whose names start with "_" or ".".
_NOT_SCRIPTS = ("setup.py", "conftest.py", "noxfile.py", "lit.cfg.py", "lit.site.cfg.py")
#: A directory with one of these is a project or a package, whose scripts may do anything.
_NOT_A_SUITE = ("setup.py", "pyproject.toml", "__init__.py")

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef, ast.Lambda)


def _is_main_guard(node: ast.AST) -> bool:
    return isinstance(node, ast.If) and "__name__" in ast.unparse(node.test)


def _run_at_top(node: ast.AST, *, as_main: bool) -> Iterator[ast.AST]:
    """Yield the nodes outside all functions and classes, and those definitions themselves."""
    for child in ast.iter_child_nodes(node):
        if _is_main_guard(child) and not as_main:
            continue
        yield child
        if not isinstance(child, _DEFINITIONS):
            yield from _run_at_top(child, as_main=as_main)


def _may_be_a_test(node: ast.AST) -> bool:
    """Tell whether pytest may find tests in anything other than a plain function."""
    if isinstance(node, ast.ClassDef):
        methods = (each.name for each in node.body if isinstance(each, _FUNCTIONS))
        names = [node.name, *methods, *map(ast.unparse, node.bases)]
        return any(name.startswith(("test", "Test")) or "TestCase" in name for name in names)
    if isinstance(node, ast.ImportFrom):
        return any(each.name.startswith(("test_", "Test")) for each in node.names)
    return False


def has_tests_for_pytest(file: Path) -> bool:
    """Tell whether a file may have a test that does not run as the file is imported."""
    module = parsed(file)
    if module is None or file.stem.startswith("test_") or file.stem.endswith("_test"):
        return True
    return _has_uncalled_test(module)


def _has_uncalled_test(module: ast.Module) -> bool:
    at_import = list(_run_at_top(module, as_main=False))
    if any(map(_may_be_a_test, at_import)):
        return True
    functions = {node.name: node for node in at_import if isinstance(node, _FUNCTIONS)}
    called: set[str] = set()
    waiting = at_import
    while waiting:
        node = waiting.pop()
        name = ast.unparse(node.func) if isinstance(node, ast.Call) else None
        if name in functions and name not in called:
            called.add(name)
            waiting += ast.walk(functions[name])
    return any(name.startswith("test") for name in functions.keys() - called)


def needs_pytest(script: Path) -> bool:
    """Tell whether a script has uncalled tests, and no `__main__` block that may call them."""
    module = parsed(script)
    if module is None or any(map(_is_main_guard, module.body)):
        return False
    return _has_uncalled_test(module)


def _is_script(file: Path) -> bool:
    """A file that only defines things, or that imports from its own package, is a module."""
    if file.name in _NOT_SCRIPTS or file.name.startswith(("_", ".")) or not file.is_file():
        return False
    module = parsed(file)
    if module is None:
        return True  # Its own Python will say what is wrong with it.
    nodes = list(_run_at_top(module, as_main=True))
    if any(isinstance(node, ast.ImportFrom) and node.level for node in nodes):
        return False
    return any(isinstance(node, ast.Call) for node in nodes)


def scripts_in(directory: Path) -> Iterator[Path]:
    """Yield the scripts that lie directly in a directory, in the order of their names."""
    return filter(_is_script, sorted(directory.glob("*.py")))


def may_be_a_suite(directory: Path) -> bool:
    return not any((directory / name).exists() for name in _NOT_A_SUITE)
