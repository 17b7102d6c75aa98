"""Finds the operator and the user's Python line behind a record from inside PyTorch."""

import re

from cudasan_batch.workers.model.finding import Frame, Kind, Record

from .ownership import is_assert, is_inside_pytorch, name_of, own_host_frames

_OPERATOR = re.compile(r"(at::_ops::\w+)::(?:call|redispatch)")

_SUPPORT_DIRECTORY = re.compile(r"/torch/|/lib/python3[\d.]*t?/(?!(?:site|dist)-packages/)")

#: For logs without directories: the modules of PyTorch that lie between a caller and an operator.
_TORCH_FILE = re.compile(
    r"(?:functional|module|container|sparse|loss|overrides|graph|_tensor|_ops|_jit_internal"
    r"|_contextlib|_device|_python_dispatch|eval_frame|__init__|_comparison|_tensor_str)\.py"
)


def _is_users_python(frame: Frame) -> bool:
    if frame.module or not frame.file:
        return False
    path = frame.file.replace("\\", "/")
    is_python = path.endswith(".py") or path in ("<string>", "<stdin>")
    is_support = _SUPPORT_DIRECTORY.search(path) or _TORCH_FILE.fullmatch(path)
    return is_python and not is_support


def python_caller(record: Record) -> Frame | None:
    """Return the innermost Python frame outside PyTorch and the standard library."""
    return next(filter(_is_users_python, own_host_frames(record.host_stack)), None)


def operators(record: Record) -> list[str]:
    """Return the operators on the host stack, such as `at::_ops::add_Tensor`, innermost first."""
    matches = (_OPERATOR.fullmatch(name_of(frame) or "") for frame in record.host_stack)
    return [match[1] for match in matches if match]


def assert_site(record: Record) -> tuple[str, Frame] | None:
    """Return the operator whose kernel asserted, and the user's Python line that called it.

    The frame is empty if the record shows no such line.
    """
    called = operators(record) if is_assert(record) else []
    return (called[0], python_caller(record) or Frame()) if called else None


def uninitialized_use(record: Record) -> Frame | None:
    """Return the user's Python line that gave PyTorch a tensor with uninitialized elements."""
    if record.kind is not Kind.UNINITIALIZED_READ or record.subtype == "shared":
        return None
    return python_caller(record) if is_inside_pytorch(record) else None
