"""Reads the kernels that are compiled into a program or a library.

cuobjdump extracts the cubins, which are ELF files. The few fields that we need are unpacked here,
since pyelftools takes several times as long and cannot apply a cubin's relocations.
"""

import hashlib
import os
import re
import struct
import subprocess
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, NamedTuple

from cudasan_batch.workers.model.errors import Unreadable

from .line_table import first_lines

_ELF_MAGIC = b"\x7fELF"
_HEADER = struct.Struct("<4s28xQQ8xH2xHH")
_SECTION = struct.Struct("<II16xQQI20x")
_PROGRAM_HEADER_BYTES = 56

#: The offset of a symbol's name, and its field `st_other`.
_SYMBOL = struct.Struct("<IxB18x")
#: NVIDIA sets this bit of `st_other` for a kernel.
_IS_KERNEL = 0x10

#: The offset that a relocation changes, and the index of its symbol.
_LINE_RELOCATIONS = {
    ".rela.debug_line": struct.Struct("<Q4xI8x"),
    ".rel.debug_line": struct.Struct("<Q4xI"),
}

#: A section of this type has a size and no content.
_NO_BITS = 8
#: The header has this in place of an index that is too large. The first section then holds it.
_EXTENDED_INDEX = 0xFFFF

#: Code and data, each with the function that it belongs to, if it is not the whole file's.
_CONTENT = re.compile(r"\.(?:text|nv\.(?:shared|local|constant\d+|global(?:\.init)?))(?:\.(.+))?")

_LISTED_CUBIN = re.compile(r"^ELF file +\d+: (.+)$", re.MULTILINE)

_PTX_ENTRY = re.compile(rb"\.entry ([\w$]+)")


@dataclass(frozen=True, slots=True)
class Kernel:
    symbol: str
    #: It covers the machine code, and the data and functions that it may use. PTX has none.
    digest: str | None = None
    #: Where it is defined, if it was compiled with line information.
    file: str | None = None
    line: int | None = None


class _Header(NamedTuple):
    magic: bytes
    programs_offset: int
    sections_offset: int
    program_count: int
    section_count: int
    #: The index of the section that holds the names of sections.
    names_index: int


class _Section(NamedTuple):
    name_offset: int
    type: int
    offset: int
    size: int
    link: int


def _header(data: bytes) -> _Header:
    """Read an ELF header, with the numbers that were too large for it and are in section 0."""
    header = _Header(*_HEADER.unpack_from(data))
    first = _Section(*_SECTION.unpack_from(data, header.sections_offset))
    return header._replace(
        section_count=header.section_count or first.size,
        names_index=first.link if header.names_index == _EXTENDED_INDEX else header.names_index,
    )


def _next_cubin(stream: IO[bytes]) -> bytes | None:
    """Read one cubin from a stream of them. It ends with the later of its two tables of headers."""
    data = stream.read(1)
    while data == b"\0":
        data = stream.read(1)
    if not data:
        return None
    data += stream.read(_HEADER.size - 1)
    start = _Header(*_HEADER.unpack(data))
    if start.magic != _ELF_MAGIC:
        raise ValueError("a cubin is not an ELF file")
    data += stream.read(start.sections_offset + _SECTION.size - len(data))
    header = _header(data)
    sections_end = header.sections_offset + header.section_count * _SECTION.size
    programs_end = header.programs_offset + header.program_count * _PROGRAM_HEADER_BYTES
    return data + stream.read(max(sections_end, programs_end) - len(data))


def _string_at(data: bytes, offset: int) -> str:
    return data[offset : data.index(b"\0", offset)].decode(errors="replace")


class _Cubin:
    def __init__(self, data: bytes) -> None:
        header = _header(data)
        table_end = header.sections_offset + header.section_count * _SECTION.size
        table = data[header.sections_offset : table_end]
        sections = [_Section(*each) for each in _SECTION.iter_unpack(table)]
        names = sections[header.names_index].offset
        self.sections = {_string_at(data, names + each.name_offset): each for each in sections}
        self._data = data

    def content(self, name: str) -> bytes:
        """Return a section's bytes, or none if the cubin has no such section."""
        section = self.sections.get(name)
        return self._data[section.offset : section.offset + section.size] if section else b""


def _kernel_symbols(cubin: _Cubin) -> dict[int, str]:
    """Return the name of each kernel in the symbol table, by its index."""
    strings = cubin.content(".strtab")
    symbols = _SYMBOL.iter_unpack(cubin.content(".symtab"))
    return {
        index: _string_at(strings, name_offset)
        for index, (name_offset, other) in enumerate(symbols)
        if other & _IS_KERNEL
    }


def _digests(cubin: _Cubin, kernels: set[str]) -> dict[str, str]:
    own: dict[str, list[bytes]] = defaultdict(list)
    # A function that is not inlined, a constant or a variable may be any kernel's.
    shared: list[bytes] = []
    for name, section in cubin.sections.items():
        match = _CONTENT.fullmatch(name)
        if not match or not section.size:
            continue
        content = str(section.size).encode() if section.type == _NO_BITS else cubin.content(name)
        owner = match[1]
        parts = own[owner] if owner in kernels else shared
        parts.append(hashlib.sha256(content).digest())
    shared_digest = hashlib.sha256(b"".join(sorted(shared))).digest()
    return {
        kernel: hashlib.sha256(shared_digest + b"".join(sorted(own[kernel]))).hexdigest()[:16]
        for kernel in kernels
    }


def kernels_in(data: bytes) -> list[Kernel]:
    """Return the kernels that one cubin defines."""
    cubin = _Cubin(data)
    symbols = _kernel_symbols(cubin)
    defined = {symbol for symbol in symbols.values() if f".text.{symbol}" in cubin.sections}
    digests = _digests(cubin, defined)
    addresses = [
        (offset, symbols[index])
        for section, layout in _LINE_RELOCATIONS.items()
        for offset, index in layout.iter_unpack(cubin.content(section))
        if index in symbols
    ]
    lines = first_lines(cubin.content(".debug_line"), addresses)
    kernels = []
    for symbol in sorted(defined):
        file, line = lines.get(symbol, (None, None))
        kernels.append(Kernel(symbol, digests[symbol], file, line))
    return kernels


def _output(*command: str) -> bytes:
    answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if answer.returncode and b"does not contain device code" not in answer.stderr:
        complaint = " ".join(answer.stderr.decode(errors="replace").split())
        raise Unreadable(complaint[-300:])
    return answer.stdout


def _cubins(cuobjdump: str, path: str) -> Iterator[bytes]:
    """Yield each cubin in a program or a library.

    cuobjdump names a cubin after its source file, and would write one `copy.cu` over another.
    So each name is made a link to one pipe.
    """
    names = _LISTED_CUBIN.findall(os.fsdecode(_output(cuobjdump, "--list-elf", path)))
    read_end, write_end = os.pipe()
    with tempfile.TemporaryDirectory(prefix="cudasan-") as scratch, open(read_end, "rb") as stream:
        # Our copy of the write end is closed, so that the stream ends when cuobjdump does.
        with open(write_end, "wb"):
            for name in set(names):
                Path(scratch, os.path.basename(name)).symlink_to(f"/dev/fd/{write_end}")
            process = subprocess.Popen(
                [cuobjdump, "--extract-elf", "all", path],
                cwd=scratch,
                pass_fds=[write_end],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
            )
        try:
            for _ in names:
                cubin = _next_cubin(stream)
                if not cubin:
                    raise Unreadable("cuobjdump extracted fewer cubins than it lists")
                yield cubin
        finally:
            process.kill()
            process.wait()


def read_kernels(cuobjdump: str, path: str) -> list[Kernel]:
    """Return each kernel once for each architecture and object file. Raises Unreadable."""
    try:
        kernels = [each for cubin in _cubins(cuobjdump, path) for each in kernels_in(cubin)]
        if kernels:
            return kernels
        ptx = _output(cuobjdump, "--dump-ptx", path)
    except (OSError, ValueError, IndexError, struct.error) as error:
        raise Unreadable(str(error)) from None
    return [Kernel(name.decode()) for name in _PTX_ENTRY.findall(ptx)]
