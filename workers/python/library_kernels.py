"""Tells whether the filters for libraries' kernels may skip a kernel of the project's."""

import functools
import mmap
import os
import re
import struct
import subprocess
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from cudasan_batch.workers.model.library_filters import PATTERNS

# Each pattern is searched for alone, because `re` is only fast when it starts with plain text.
_SEARCHES = tuple(re.compile(pattern.encode()) for pattern in PATTERNS.values())
#: In the name of a type, this comes before a host function that is a template's argument.
_ADDRESS_OF = b"XadL"

#: All but CUDA itself need a version, since a project's own `libcudnn_helpers.so` has none.
_CLOSED_LIBRARY = re.compile(
    r"lib(?:cu(?:blas|dnn|fft|rand|solver|sparse|tensor|dss)(?:Lt|Mg|Mp|w)?|cudnn_\w+|nvinfer\w*"
    r"|cuda|cudart|cupti|nvrtc|nvJitLink|nvidia-[\w-]+)(?:-[0-9a-f]{8})?\.so(?:\.\d+)+"
    r"|libcuda(?:rt)?\.so"
)
_SYSTEM_NCCL = re.compile(r"/usr/lib(?:64|/\w+-linux-gnu)/libnccl\.so[.\d]*")
#: Wheels of open code. A project may build the same libraries itself.
_TORCH_WHEEL = "torch-*.dist-info"
_NCCL_WHEEL = "nvidia_nccl_*.dist-info"

_ELF_HEADER = struct.Struct("<6s34xQ12xHH")
_ELF_SECTION = struct.Struct("<IIQ8xQQ24x")
_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_PROGBITS = 1
_LOADED = 0x2
_EXECUTABLE = 0x4
#: These are most of a library's size, and also name device functions that are not kernels.
_DEVICE_CODE = (b".nv_fatbin", b"__nv_relfatbin")

_LINKED = re.compile(r"^\t\S+ => (/.*) \(0x[0-9a-f]+\)$|^\t(/.*) \(0x[0-9a-f]+\)$", re.MULTILINE)
_NOT_FOUND = re.compile(r"^\t(\S+) => not found$", re.MULTILINE)


@dataclass(frozen=True)
class _File:
    """The key of the caches, which changes when a library is rebuilt."""

    path: str
    inode: int
    size: int
    changed_ns: int


def _file_at(path: str) -> _File:
    status = os.stat(path)
    return _File(path, status.st_ino, status.st_size, status.st_ctime_ns)


def _data_sections(image: mmap.mmap) -> Iterator[tuple[int, int]]:
    """Yield the start and the end of each section that holds the host code's constants."""
    magic, table_start, count, names_index = _ELF_HEADER.unpack_from(image)
    if magic != _ELF_64_LITTLE_ENDIAN or count == 0:
        raise ValueError("not a 64-bit ELF file with sections")
    table = image[table_start : table_start + count * _ELF_SECTION.size]
    sections = list(_ELF_SECTION.iter_unpack(table))
    _, _, _, names_start, _ = sections[names_index]
    for name_offset, kind, flags, start, size in sections:
        name_start = names_start + name_offset
        name = image[name_start : image.find(b"\0", name_start)]
        is_data = kind == _PROGBITS and flags & _LOADED and not flags & _EXECUTABLE
        if is_data and name not in _DEVICE_CODE:
            yield start, start + size


def _finds_kernel(search: re.Pattern[bytes], image: mmap.mmap, start: int, end: int) -> bool:
    offsets = [match.start() for match in search.finditer(image, start, end)]
    return any(image[offset - len(_ADDRESS_OF) : offset] != _ADDRESS_OF for offset in offsets)


@functools.cache
def _holds_skipped_kernel(file: _File) -> bool:
    """Host code passes each kernel's name to CUDA, so the name is among its constants.

    That holds even if the library is stripped and its device code is compressed. The names of
    the host functions that it calls are only in its symbol tables, which are not searched.
    """
    with (
        open(file.path, "rb") as stream,
        mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as image,
    ):
        for start, end in _data_sections(image):
            if any(_finds_kernel(search, image, start, end) for search in _SEARCHES):
                return True
    return False


@functools.cache
def _linked_to(file: _File, library_path: str) -> tuple[str, ...]:
    """Return the path of each library that the file needs, or its name if it is not found."""
    environment = {"LD_LIBRARY_PATH": library_path, "PATH": os.defpath}
    answer = subprocess.run(["ldd", file.path], env=environment, capture_output=True, timeout=60)
    answer.check_returncode()
    listing = os.fsdecode(answer.stdout)
    paths = [by_name or by_path for by_name, by_path in _LINKED.findall(listing)]
    return (*paths, *_NOT_FOUND.findall(listing))


@functools.cache
def _came_in_wheel(file: _File, wheel: str) -> bool:
    """Tell whether a ready-made wheel installed the file. One built from source does not count."""
    path = Path(file.path)
    for site in path.parents:
        for metadata in site.glob(wheel):
            origin = metadata / "direct_url.json"
            if origin.exists() and b'"archive_info"' not in origin.read_bytes():
                return False
            row_start = b"\n" + os.fsencode(path.relative_to(site)) + b","
            return row_start in b"\n" + (metadata / "RECORD").read_bytes()
    return False


def _is_in_pytorch_repository(directory: str) -> bool:
    start = Path(directory).resolve()
    return any((each / "aten/src/ATen").is_dir() for each in (start, *start.parents))


def _is_dependency(file: _File, *, project_is_pytorch: bool) -> bool:
    name = os.path.basename(file.path)
    if _CLOSED_LIBRARY.fullmatch(name):
        return True
    if name.startswith("libnccl."):
        return bool(_SYSTEM_NCCL.fullmatch(file.path)) or _came_in_wheel(file, _NCCL_WHEEL)
    if name.startswith("libtorch"):
        return not project_is_pytorch and _came_in_wheel(file, _TORCH_WHEEL)
    return False


def _with_linked_libraries(native_files: Iterable[str], root: str, library_path: str) -> set[str]:
    """Return their real paths. Raises FileNotFoundError if one that may matter is not found."""
    libraries = set(native_files)
    for path in [os.path.join(root, each) for each in libraries if "/" in each]:
        libraries.update(_linked_to(_file_at(path), library_path))
    paths = {os.path.join(root, each) for each in libraries if "/" in each}
    bare_names = {each for each in libraries if "/" not in each}
    # An extension often cannot find a library by itself, and uses the copy that is already loaded.
    for name in bare_names - {os.path.basename(path) for path in paths}:
        if not _CLOSED_LIBRARY.fullmatch(name):
            raise FileNotFoundError(name)
    return {os.path.realpath(path) for path in paths}


def hides_own_kernels(native_files: Iterable[str], root: str, library_path: str = "") -> bool:
    """Tell whether `EXCLUSIONS` may skip a kernel that the project compiled. In doubt, they may.

    `native_files` are the libraries that a process's Python code loaded, each as a path or as
    the bare name that ctypes was given. `root` is the suite's working directory, and
    `library_path` is the process's LD_LIBRARY_PATH.
    """
    directories = [os.path.join(root, each) for each in library_path.split(":") if each]
    try:
        project_is_pytorch = _is_in_pytorch_repository(root)
        paths = _with_linked_libraries(native_files, root, ":".join(directories))
        return any(
            _holds_skipped_kernel(file)
            for file in map(_file_at, paths)
            if not _is_dependency(file, project_is_pytorch=project_is_pytorch)
        )
    except (OSError, ValueError, IndexError, struct.error, subprocess.SubprocessError):
        return True
