"""Reads the kernels that are compiled into a program or a library."""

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

_HEADER = struct.Struct("<4s28xQQ8xH2xHH")

_SECTION = struct.Struct("<II16xQQI20x")

_SYMBOL = struct.Struct("<IxB18x")

_PROGRAM_HEADER_BYTES = 56

_NO_BITS, _ENTRY, _ELSEWHERE = 8, 0x10, 0xFFFF

#: Code and data, each with the function that it belongs to, if it is not the whole file's.
_CONTENT = re.compile(r"\.(?:text|nv\.(?:shared|local|constant\d+|global(?:\.init)?))(?:\.(.+))?")

_OCTAL = re.compile(rb"\\([0-3][0-7]{2})")

_COPY, _ADVANCE_LINE, _SET_FILE, _FIXED_ADVANCE = 1, 3, 4, 9


@dataclass(frozen=True, slots=True)
class Kernel:
    symbol: str
    #: Of its machine code and of the data and functions that it may use. None if it is only PTX.
    digest: str | None = None
    #: Where it is defined, if it was compiled with line information.
    file: str | None = None
    line: int | None = None


class _Section(NamedTuple):
    name: int
    type: int
    offset: int
    size: int
    link: int


def next_cubin(stream: IO[bytes]) -> bytes | None:
    """From a stream of them. Each ends with the later of its two tables of headers."""
    while (data := stream.read(1)) == b"\0":
        pass
    if not data:
        return None
    data += stream.read(_HEADER.size - 1)
    magic, programs_at, sections_at, programs, sections, _ = _HEADER.unpack(data)
    if magic != b"\x7fELF":
        raise ValueError("a cubin is not an ELF file")
    data += stream.read(sections_at + _SECTION.size - len(data))
    sections = sections or _Section(*_SECTION.unpack_from(data, sections_at)).size
    ends = sections_at + sections * _SECTION.size, programs_at + programs * _PROGRAM_HEADER_BYTES
    return data + stream.read(max(ends) - len(data))


def _text(data: bytes, at: int) -> str:
    return data[at : data.index(b"\0", at)].decode(errors="replace")


def _sections(data: bytes) -> dict[str, _Section]:
    _, _, start, _, count, names = _HEADER.unpack_from(data)
    first = _Section(*_SECTION.unpack_from(data, start))
    table = data[start : start + (count or first.size) * _SECTION.size]
    sections = [_Section(*each) for each in _SECTION.iter_unpack(table)]
    strings = sections[first.link if names == _ELSEWHERE else names].offset
    return {_text(data, strings + each.name): each for each in sections}


class _LineTable:
    """One unit of DWARF's `.debug_line`, in versions 2 to 4."""

    def __init__(self, data: bytes, start: int) -> None:
        length, version, header = struct.unpack_from("<IHI", data, start)
        self._data: bytes = data
        self.end, self.files = start + 4 + length, list[str]()
        if version > 4 or not header:
            return
        self._at: int = start + 12 + (version == 4)
        self._base, self._range, self._opcodes = struct.unpack_from("<bBB", data, self._at)
        self._operands: bytes = data[self._at + 3 : self._at + 2 + self._opcodes]
        self._at += 2 + self._opcodes
        directories = ["", *iter(self._string, "")]
        for name in iter(self._string, ""):
            directory, _, _ = self._number(), self._number(), self._number()
            self.files.append(os.path.normpath(os.path.join(directories[directory], name)))

    def _string(self) -> str:
        start, self._at = self._at, self._data.index(b"\0", self._at) + 1
        # nvcc writes each byte of a path that is not ASCII in octal.
        return os.fsdecode(
            _OCTAL.sub(lambda m: bytes([int(m[1], 8)]), self._data[start : self._at - 1])
        )

    def _number(self, signed: bool = False) -> int:
        value: int = 0
        shift: int = 0
        while True:
            byte, self._at = self._data[self._at], self._at + 1
            value, shift = value | (byte & 0x7F) << shift, shift + 7
            if byte < 0x80:
                return value - (1 << shift) if signed and byte & 0x40 else value

    def first_row(self, at: int) -> tuple[str, int]:
        """Of the sequence whose address ends here."""
        self._at, file, line = at, 1, 1
        while True:
            opcode, self._at = self._data[self._at], self._at + 1
            if opcode >= self._opcodes:
                line += self._base + (opcode - self._opcodes) % self._range
            if opcode >= self._opcodes or opcode == _COPY:
                return self.files[file - 1], line
            if opcode == _ADVANCE_LINE:
                line += self._number(signed=True)
            elif opcode == _SET_FILE:
                file = self._number()
            elif opcode in (0, _FIXED_ADVANCE):
                length = 2 if opcode else self._number()
                self._at += length
            else:
                for _ in range(self._operands[opcode - 1]):
                    self._number()


def _places(
    lines: bytes, addresses: list[tuple[int, str]]
) -> Iterator[tuple[str, tuple[str, int]]]:
    table = None
    for offset, symbol in sorted(addresses):
        while table is None or offset >= table.end:
            table = _LineTable(lines, table.end if table else 0)
        if table.files:
            yield symbol, table.first_row(offset + 8)


def kernels_in(data: bytes) -> list[Kernel]:
    sections = _sections(data)

    def content(name: str) -> bytes:
        section = sections.get(name)
        return data[section.offset : section.offset + section.size] if section else b""

    strings = content(".strtab")
    symbols = [
        _text(strings, name) if other & _ENTRY else None
        for name, other in _SYMBOL.iter_unpack(content(".symtab"))
    ]
    entries = {symbol for symbol in symbols if symbol and f".text.{symbol}" in sections}
    # A function that is not inlined, a constant or a variable may be any kernel's.
    parts: dict[str | None, list[bytes]] = defaultdict(list)
    for name, section in sections.items():
        if (match := _CONTENT.fullmatch(name)) and section.size:
            held = str(section.size).encode() if section.type == _NO_BITS else content(name)
            parts[match[1] if match[1] in entries else None].append(hashlib.sha256(held).digest())
    shared = hashlib.sha256(b"".join(sorted(parts[None]))).digest()
    relocations = [
        *struct.iter_unpack("<Q4xI8x", content(".rela.debug_line")),
        *struct.iter_unpack("<Q4xI", content(".rel.debug_line")),
    ]
    addresses = [(offset, name) for offset, index in relocations if (name := symbols[index])]
    places = dict(_places(content(".debug_line"), addresses))
    return [
        Kernel(
            symbol,
            hashlib.sha256(b"".join([shared, *sorted(parts[symbol])])).hexdigest()[:16],
            *places.get(symbol, (None, None)),
        )
        for symbol in sorted(entries)
    ]


_LISTED = re.compile(r"^ELF file +\d+: (.+)$", re.MULTILINE)

_PTX_ENTRY = re.compile(rb"\.entry ([\w$]+)")


def _output(*command: str) -> bytes:
    answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
    if answer.returncode and b"does not contain device code" not in answer.stderr:
        raise Unreadable(" ".join(answer.stderr.decode(errors="replace").split())[-300:])
    return answer.stdout


def _cubins(cuobjdump: str, path: str, names: list[str]) -> Iterator[bytes]:
    """cuobjdump names a cubin after its source file, and would write one `copy.cu` over another.

    So each name is a link to one pipe.
    """
    source, sink = os.pipe()
    with tempfile.TemporaryDirectory(prefix="cudasan-") as scratch, open(source, "rb") as stream:
        with open(sink, "wb"):
            for name in set(names):
                Path(scratch, os.path.basename(name)).symlink_to(f"/dev/fd/{sink}")
            quiet = subprocess.DEVNULL
            command = [cuobjdump, "--extract-elf", "all", path]
            process = subprocess.Popen(
                command, cwd=scratch, pass_fds=[sink], stdin=quiet, stdout=quiet, stderr=quiet
            )
        try:
            for _ in names:
                if not (cubin := next_cubin(stream)):
                    raise Unreadable("cuobjdump extracted fewer cubins than it lists")
                yield cubin
        finally:
            process.kill()
            process.wait()


def read_kernels(cuobjdump: str, path: str) -> list[Kernel]:
    """A kernel comes once for each architecture and object file. Raises Unreadable."""
    try:
        names = _LISTED.findall(os.fsdecode(_output(cuobjdump, "--list-elf", path)))
        kernels = [each for cubin in _cubins(cuobjdump, path, names) for each in kernels_in(cubin)]
        ptx = b"" if kernels else _output(cuobjdump, "--dump-ptx", path)
    except (OSError, ValueError, IndexError, struct.error) as error:
        raise Unreadable(str(error)) from None
    return kernels or [Kernel(name.decode()) for name in _PTX_ENTRY.findall(ptx)]
