"""Finds the source line at which each function of a cubin starts, in DWARF's `.debug_line`.

Only the first row of each function is decoded, which is why no DWARF library is used.
"""

import os
import re
import struct
from typing import NamedTuple

#: A unit starts with its length, its version and the length of its header.
_UNIT_START = struct.Struct("<IHI")
_LENGTH_BYTES = 4
_ADDRESS_BYTES = 8
_LAST_KNOWN_VERSION = 4

#: The line base, the line range and the first special opcode.
_SPECIAL_OPCODES = struct.Struct("<bBB")

_EXTENDED = 0
_COPY = 1
_ADVANCE_LINE = 3
_SET_FILE = 4
_FIXED_ADVANCE_PC = 9

#: nvcc writes each byte of a path that is not ASCII in octal.
_OCTAL = re.compile(rb"\\([0-3][0-7]{2})")


class SourceLine(NamedTuple):
    file: str
    line: int


class _Cursor:
    def __init__(self, data: bytes, position: int) -> None:
        self._data = data
        self._position = position

    def take(self, count: int) -> bytes:
        start = self._position
        self._position += count
        return self._data[start : self._position]

    def byte(self) -> int:
        value = self._data[self._position]
        self._position += 1
        return value

    def path(self) -> str:
        length = self._data.index(b"\0", self._position) - self._position
        escaped = self.take(length + 1)[:-1]
        return os.fsdecode(_OCTAL.sub(lambda match: bytes([int(match[1], 8)]), escaped))

    def number(self, *, signed: bool = False) -> int:
        """Read a LEB128 number, which has seven bits in each byte."""
        value = 0
        bits = 0
        while True:
            byte = self.byte()
            value |= (byte & 0x7F) << bits
            bits += 7
            if byte < 0x80:
                is_negative = signed and byte & 0x40
                return value - (1 << bits) if is_negative else value


def _read_files(cursor: _Cursor) -> list[str]:
    """Read a unit's directories and then its files. An empty name ends each list."""
    directories = ["", *iter(cursor.path, "")]
    files = []
    for name in iter(cursor.path, ""):
        directory = directories[cursor.number()]
        cursor.number()  # The file's time.
        cursor.number()  # The file's size.
        files.append(os.path.normpath(os.path.join(directory, name)))
    return files


class _Unit:
    """One unit of the section. It has no files unless its version is 2, 3 or 4."""

    def __init__(self, data: bytes, start: int) -> None:
        length, version, header_length = _UNIT_START.unpack_from(data, start)
        self._data = data
        self.end: int = start + _LENGTH_BYTES + length
        self.files: list[str] = []
        if version > _LAST_KNOWN_VERSION or not header_length:
            return
        cursor = _Cursor(data, start + _UNIT_START.size)
        cursor.take(3 if version == 4 else 2)  # These fields bear on addresses and statements.
        special = _SPECIAL_OPCODES.unpack(cursor.take(_SPECIAL_OPCODES.size))
        self._line_base, self._line_range, self._first_special = special
        self._operand_counts = cursor.take(self._first_special - 1)
        self.files = _read_files(cursor)

    def first_row(self, position: int) -> SourceLine:
        """Run the unit's program from this position until it emits a row."""
        cursor = _Cursor(self._data, position)
        file = 1
        line = 1
        while True:
            opcode = cursor.byte()
            if opcode >= self._first_special:
                line += self._line_base + (opcode - self._first_special) % self._line_range
                break
            if opcode == _COPY:
                break
            if opcode == _ADVANCE_LINE:
                line += cursor.number(signed=True)
            elif opcode == _SET_FILE:
                file = cursor.number()
            elif opcode == _EXTENDED:
                cursor.take(cursor.number())
            elif opcode == _FIXED_ADVANCE_PC:
                cursor.take(2)
            else:
                for _ in range(self._operand_counts[opcode - 1]):
                    cursor.number()
        return SourceLine(self.files[file - 1], line)


def first_lines(section: bytes, addresses: list[tuple[int, str]]) -> dict[str, SourceLine]:
    """Return each function's first line, given where in the section its address is written."""
    if not addresses:
        return {}
    lines = {}
    unit = _Unit(section, 0)
    for offset, symbol in sorted(addresses):
        while offset >= unit.end:
            unit = _Unit(section, unit.end)
        if unit.files:
            lines[symbol] = unit.first_row(offset + _ADDRESS_BYTES)
    return lines
