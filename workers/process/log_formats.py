"""Names the format of a file that `import` cannot read, and says what to do about it."""

import re
from dataclasses import dataclass

from cudasan_batch.workers.model.errors import NotALog, Unreadable


@dataclass(frozen=True)
class _Format:
    name: str
    #: It matches the first bytes of such a file.
    signature: bytes
    #: How to get at the logs in it. It is None for a format that holds none.
    remedy: str | None = None


_UNPACK = "unpack it, and import the logs in it"
_DECOMPRESS = "decompress it first"
_CONVERT = "convert it to UTF-8, as `iconv -t UTF-8` does"

# The first format that matches wins.
_FORMATS = [
    _Format("a tar archive", rb".{257}ustar[\0 ]", _UNPACK),
    _Format("a zip archive", rb"PK(\x03\x04|\x05\x06)", _UNPACK),
    _Format("a 7z archive", rb"7z\xbc\xaf", _UNPACK),
    _Format("compressed with xz", rb"\xfd7zXZ", _DECOMPRESS),
    _Format("compressed with bzip2", rb"BZh\d1AY", _DECOMPRESS),
    _Format("compressed with zstd", rb"\x28\xb5\x2f\xfd", _DECOMPRESS),
    _Format("compressed with lz4", rb"\x04\x22\x4d\x18", _DECOMPRESS),
    _Format("compressed twice with gzip", rb"\x1f\x8b", _DECOMPRESS),
    _Format("UTF-32 text", rb"\xff\xfe\0\0|\0\0\xfe\xff", _CONVERT),
    _Format("UTF-16 text", rb"\xff\xfe|\xfe\xff|\0?([\t-~]\0){8}", _CONVERT),
    _Format("a program or a core dump", rb"\x7fELF"),
    _Format("an image", rb"\x89PNG|\xff\xd8\xff|GIF8[79]a"),
    _Format("a PDF document", rb"%PDF-"),
    _Format("a Parquet file", rb"PAR1"),
    _Format("a file of the macOS Finder", rb"\0\0\0\x01Bud1|\0\x05\x16\x07"),
    _Format("a web page", rb"(?i)\s*<(!doctype html|html)"),
]

# Text of these formats may quote the lines of a log.
_QUOTING_FORMATS = [
    _Format(
        "a Jupyter notebook",
        rb'\s*\{\s*"(cells|nbformat)"',
        "have its cell write the log to a file, and import that",
    ),
    _Format("JSON", rb'\s*(\[\s*)?\{\s*"', "import the log as plain text"),
    _Format("a script", rb"#! ?/"),
]

# What GoogleTest, pytest, CTest, Catch2, a shell and Python print of a run.
_SIGN_OF_A_RUN = re.compile(
    rb"\[==========\] | test session starts |\d (passed|failed).{0,80} in \d|Test project /"
    rb"|All tests passed|Segmentation fault|core dumped|Traceback \(most recent"
)

_SIGN_OF_THE_SANITIZER = re.compile(rb"COMPUTE-SANITIZER|(ERROR|RACECHECK) SUMMARY")

_NO_OUTPUT = "no sanitizer output in it, read as UTF-8 text"


def _format_among(formats: list[_Format], start: bytes) -> _Format | None:
    return next((each for each in formats if re.match(each.signature, start, re.DOTALL)), None)


def _refusal(format: _Format) -> Unreadable:
    if format.remedy is None:
        return NotALog(f"it is {format.name}, not a log")
    return Unreadable(f"it is {format.name}: {format.remedy}")


def refuse_other_formats(start: bytes) -> None:
    """Raise Unreadable if a file's first bytes show that it is neither a log nor a report."""
    format = _format_among(_FORMATS, start)
    if format:
        raise _refusal(format)


def refuse_quoted_log(start: bytes, *, has_sanitizer_output: bool) -> None:
    """Raise Unreadable for a notebook, other JSON or a script."""
    format = _format_among(_QUOTING_FORMATS, start)
    if format and has_sanitizer_output:
        raise _refusal(format)
    if format:
        raise NotALog(f"it is {format.name} with no sanitizer output")


def lack_of_output(start: bytes, *, has_tests: bool) -> Unreadable:
    """Say what a file is, given that it was read to its end and nothing was the sanitizer's."""
    if not start.strip():
        return NotALog("it is empty, so there is no sanitizer output in it")
    if b"\0" in start:
        return Unreadable(
            "it is binary data. If it is the sanitizer's --save file,"
            " import what `compute-sanitizer --read FILE` prints"
        )
    if b"<ComputeSanitizerOutput" in start:
        return Unreadable("it is an XML report with other text before it: remove that text")
    if _SIGN_OF_THE_SANITIZER.search(start):
        return Unreadable(f"{_NO_OUTPUT}: its lines must have the default prefix, and a space")
    if has_tests or _SIGN_OF_A_RUN.search(start):
        return Unreadable(
            "it is the log of a run, with no sanitizer output in it:"
            " if the sanitizer wrote to a file of its own, import only that"
        )
    return NotALog(_NO_OUTPUT)
