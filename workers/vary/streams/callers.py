"""Tells from a launch's host stack whether the project is why it went to the default stream."""

import itertools
import re
from dataclasses import replace

from cudasan_batch.workers.model.finding import Frame, Record, Stack
from cudasan_batch.workers.model.names import library_name
from cudasan_batch.workers.sanitizer.ownership import (
    PYTEST_BODY_CALLER,
    PYTEST_FIXTURE_CALLER,
    is_inside_pytorch,
    name_of,
    nvidia_library,
    own_host_frames,
)

_COPY_OR_FILL = re.compile(r"cu(?:da)?Mem(?:set|cpy)\w*")

_AUTOGRAD = "torch::autograd::Engine::"
_PYTEST_CALLERS = (PYTEST_BODY_CALLER, PYTEST_FIXTURE_CALLER, "runtestprotocol")

#: These launch any kernel, on whichever stream their caller gives them.
_LAUNCHER_PACKAGE = re.compile(
    r"-packages/(?:cupy|cupy_backends|numba|numba_cuda|triton|cuda|pycuda|warp)/"
)
_LAUNCHER_MODULE = re.compile(r"__triton_launcher.*|cuda_utils.*")
#: CuPy's modules with kernels of their own.
_NO_LAUNCHER_MODULE = re.compile(r"(?:thrust|cub|_generator_api)\b.*")


def is_pytorchs(launch: Record) -> bool:
    """Tell whether PyTorch made the launch, whatever its kernel is called."""
    return is_inside_pytorch(replace(launch, device_stack=()))


def is_nvidias(launch: Record) -> bool:
    fills = any(_COPY_OR_FILL.fullmatch(name_of(frame) or "") for frame in launch.host_stack)
    return fills or bool(nvidia_library(launch))


def has_the_tests_stream(stack: Stack, outermost: Frame) -> bool:
    """Tell whether a thread had the test's stream. A new thread or process starts without it.

    Autograd's threads take the stream of the forward pass. If stacks show no Python, the test's
    own thread is known by `outermost`, its last frame.
    """
    functions = [frame.function or "" for frame in stack]
    if any(_AUTOGRAD in each or each in _PYTEST_CALLERS for each in functions):
        return True
    return outermost.file is None and stack[-1:] == (outermost,)


def _is_launcher(frame: Frame) -> bool:
    module = library_name(frame.module or "")
    if _NO_LAUNCHER_MODULE.fullmatch(module):
        return False
    path = frame.module or frame.file or ""
    return bool(_LAUNCHER_MODULE.fullmatch(module) or _LAUNCHER_PACKAGE.search(path))


def is_made_by_the_test(stack: Stack) -> bool:
    """Tell whether the test's own body launched a kernel, and so chose its stream."""
    bodies = (frame for frame, caller in itertools.pairwise(stack) if _calls_bodies(caller))
    body = next(bodies, None)
    callers = (frame for frame in own_host_frames(stack) if not _is_launcher(frame))
    return body is not None and next(callers, None) == body


def _calls_bodies(frame: Frame) -> bool:
    return frame.function in (PYTEST_BODY_CALLER, "_callTestMethod")
