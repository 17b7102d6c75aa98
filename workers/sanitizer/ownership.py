"""Tells whose code a frame is in.

Only base names are consulted: releases differ in whether they print directories, and a
fingerprint must not.
"""

import re
from collections.abc import Iterator, Sequence

from cudasan_batch.workers.model.finding import Frame, Kind, Record, Stack
from cudasan_batch.workers.model.names import bare_name, base_name, library_name

_CUDA_HEADER = re.compile(
    r"(?:sm_\d+_\w+|device_(?:atomic_|double_)?functions|math_functions|common_functions"
    r"|(?:texture|surface)_\w*functions|cuda_(?:runtime|device_runtime|fp\d+|bf16|pipeline"
    r"|awbarrier)\w*|mma|cooperative_groups)\.(?:h|hpp)|.*\.cudafe1\.stub\.c"
)

_CUDA_FUNCTION = re.compile(
    r"(?:cuda|nvcuda|cooperative_groups)::.*|(?:__cuda|__nv_|\$?__internal|libcudart_static"
    r"|__device_stub_|__wrapper__device_stub_).*|__sync\w+|__shfl\w*|__ld[gc]\w*"
    r"|(?:__[a-z]+A|a)tomic(?:Add|Sub|Exch|Min|Max|Inc|Dec|CAS|And|Or|Xor)\w*"
)

_CUDA_API = re.compile(r"cu(?:da|blas|blasLt|dnn|fft|rand|solver|sparse)?[A-Z]\w*")

_CUDA_LIBRARY = re.compile(
    r"(?:lib)?(?:cuda|cudart|cublas|cublasLt|cudnn\w*|cufft|curand|cusolver|cusparse|nvcuda"
    r"|sanitizer-\w+)(?:64\w*)?"
)

_CUDA_ITSELF = re.compile(r"(?:lib)?(?:cuda|cudart|nvcuda|sanitizer-\w+)(?:64\w*)?")

_CLOSED_LIBRARY = re.compile(
    r"(?:lib)?(?:cu(?:blas|dnn|fft|rand|solver|sparse|tensor|dss)(?:Lt|Mg|Mp|w)?|cudnn_\w+"
    r"|npp(?:[cs]|i[a-z]{2,4}|if|ig|im)|nvjpeg|nvinfer)(?:64\w*)?"
)

_PYTORCH_KERNELS = re.compile(r"libtorch_cuda(?:_\w+)?")

_PYTORCH_CALLS = re.compile(r"lib(?:torch|c10)_cuda(?:_\w+)?")

_GRAPH_LAUNCH = re.compile(r"cu(?:da)?GraphLaunch\w*|at::cuda::CUDAGraph::replay")

_ALLOCATOR = re.compile(
    r"rmm::(?:mr::|device_(?:buffer|uvector|scalar)\b).*|c10::.*Alloc.*"
    r"|at::(?:detail::|native::|_ops::)?empty\w*(?:::.*)?"
    r"|thrust::.*(?:alloc|memory_resource|contiguous_storage|vector_base|device_vector).*"
    r"|cub::CachingDeviceAllocator::.*|std::.*|__gnu_cxx::.*"
)

#: The functions through which other languages call CUDA: cuda-python, CuPy, PyCUDA and Rust's.
_BINDING = re.compile(
    r"__pyx_[a-z]+_(?:4cuda_(?:8bindings|[4-7]c?cuda(?:rt)?)|13cupy_backends)_\w+"
    r"|(?:pycuda|cudarc|cust|cust_raw)::.*|safe_cuda_api_call"
)

#: The extension modules of cuda-python and CuPy, whose wheels name no functions.
_BINDING_MODULE = re.compile(r"(?:(?:cy)?(?:driver|runtime)|c?cuda(?:rt)?)\.cpython-.*")

_RUNTIME_LIBRARY = re.compile(r"libc|libpthread|libffi|_ctypes|(?:lib)?python[\d.]*|ld-linux.*")

_RUNTIME_FUNCTION = re.compile(r"_?Py[A-Z_]\w*|_start|__libc_start\w*|start_thread|clone3?")

_INTERPRETER = re.compile(r"libjulia(?:-\w+)?")

#: Our patches for autotuners and allocators stand between a test and its library.
_OUR_HOOK = re.compile(r"cudasan_\w+\.py")
#: pytest's functions that call the body of a test, and of a fixture.
PYTEST_BODY_CALLER = "pytest_pyfunc_call"
PYTEST_FIXTURE_CALLER = "call_fixture_func"
_TEST_RUNNER = re.compile(rf"(?:testing|Catch)::.*|{PYTEST_BODY_CALLER}|{PYTEST_FIXTURE_CALLER}")


def _matches(pattern: re.Pattern[str], text: str | None) -> bool:
    return text is not None and pattern.fullmatch(text) is not None


def name_of(frame: Frame) -> str | None:
    return bare_name(frame.function) if frame.function else None


def _is_cuda_code(frame: Frame) -> bool:
    file = frame.file and base_name(frame.file)
    return _matches(_CUDA_HEADER, file) or _matches(_CUDA_FUNCTION, name_of(frame))


def is_test_runner(function: str | None) -> bool:
    return function is not None and _matches(_TEST_RUNNER, bare_name(function))


def is_interpreter(frame: Frame) -> bool:
    """Tell whether the frame is in a language's interpreter, which is no place to show."""
    return _matches(_INTERPRETER, frame.module and library_name(frame.module))


def is_closed_library(path: str) -> bool:
    return _matches(_CLOSED_LIBRARY, library_name(path))


def shows_source(record: Record) -> bool:
    return any(frame.file for frame in (*record.device_stack, *record.other_access))


def _calling_library(stack: Stack) -> str | None:
    """Return the library of the innermost frame that is outside CUDA's driver and runtime."""
    libraries = (library_name(frame.module or "") for frame in stack)
    return next((each for each in libraries if not _matches(_CUDA_ITSELF, each)), None)


def nvidia_library(record: Record) -> str | None:
    """Return the closed library that made the call or the launch, if the kernel shows no source.

    Without a host stack, it is the library that holds the kernel.
    """
    if shows_source(record):
        return None
    caller = _calling_library(record.host_stack or record.device_stack)
    return caller if _matches(_CLOSED_LIBRARY, caller) else None


def is_in_library_kernel(record: Record) -> bool:
    """Tell whether a kernel of NVIDIA's closed libraries or of PyTorch made the record.

    The library that launched the kernel decides. Its name cannot, since a project may compile
    PyTorch's templates itself. In doubt, the kernel is the project's.
    """
    if not record.device_stack or shows_source(record):
        return False
    # A graph holds anybody's kernels, whoever launches it.
    if any(_matches(_GRAPH_LAUNCH, name_of(frame)) for frame in record.host_stack):
        return False
    if nvidia_library(record):
        return True
    # PyTorch can also launch Triton's kernels, which have no C++ signature.
    is_cpp = "(" in (record.device_stack[-1].function or "")
    return is_cpp and _matches(_PYTORCH_KERNELS, _calling_library(record.host_stack))


def is_inside_pytorch(record: Record) -> bool:
    """Tell whether one of PyTorch's own kernels, or a CUDA call of PyTorch's, made the record."""
    if record.device_stack:
        return is_in_library_kernel(record) and not nvidia_library(record)
    return _matches(_PYTORCH_CALLS, _calling_library(record.host_stack))


def innermost(frames: Sequence[Frame]) -> Frame | None:
    """Return the first frame that has a source line, or else the first that has a name."""
    with_line = (frame for frame in frames if frame.line is not None)
    with_name = (frame for frame in frames if frame.function)
    return next(with_line, None) or next(with_name, None)


def device_site(stack: Stack) -> Frame:
    """Return the frame to show for a device stack, outside CUDA's own headers if there is one."""
    own = [frame for frame in stack if frame.function and not _is_cuda_code(frame)]
    return innermost(own) or innermost(stack) or Frame()


def _is_binding(frame: Frame) -> bool:
    if frame.function:
        return _matches(_BINDING, name_of(frame))
    return _matches(_BINDING_MODULE, frame.module and base_name(frame.module))


def _is_own_host_frame(frame: Frame) -> bool:
    name = name_of(frame)
    library = frame.module and library_name(frame.module)
    if not (name or library):
        return False
    is_foreign = (
        _is_cuda_code(frame)
        # A user's own cudaCheck() has a source line; CUDA's entry points have none.
        or (frame.line is None and _matches(_CUDA_API, name))
        or _matches(_CUDA_LIBRARY, library)
        or _is_binding(frame)
        or _matches(_ALLOCATOR, name)
        or _matches(_RUNTIME_LIBRARY, library)
        or _matches(_RUNTIME_FUNCTION, name)
        or _matches(_OUR_HOOK, frame.file and base_name(frame.file))
    )
    return not is_foreign


def own_host_frames(stack: Stack) -> Iterator[Frame]:
    """Yield the frames outside CUDA, its bindings, allocators and runtimes, up to the runner."""
    for frame in stack:
        if is_test_runner(frame.function):
            return
        if _is_own_host_frame(frame):
            yield frame


def is_assert(record: Record) -> bool:
    return record.kind is Kind.HARDWARE_EXCEPTION and "assert" in record.subtype
