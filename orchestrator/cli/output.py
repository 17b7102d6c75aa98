"""Prints messages, styled lines, and rows in each format."""

import csv
import json
import math
import sys
from collections.abc import Iterable, Sequence
from dataclasses import fields
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from cudasan_batch.orchestrator.reports.formatting import Line, printable
from cudasan_batch.queries.store.layout import Row

from .options import Format

if TYPE_CHECKING:
    from cudasan_batch.queries.store.reader import Store


_JSON = json.JSONEncoder(ensure_ascii=False)
#: A spreadsheet would run a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_LONGEST_RULE = 60


def note(message: str) -> None:
    print(f"note: {printable(message)}", file=sys.stderr)


def tell(message: str) -> None:
    print(printable(message), file=sys.stderr)


def open_store(path: Path, refresh: bool = True, *, must_exist: bool = True) -> "Store":
    from cudasan_batch.queries.store.reader import Store

    store = Store(path, note, refresh)
    if must_exist:
        store.check_exists()
    return store


def column_names(record_type: type) -> list[str]:
    return [field.name for field in fields(record_type)]


def _plain(value: Any) -> Any:
    """Convert a value to one that JSON can hold."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, dict):
        return {str(key): _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, float) and not math.isfinite(value):
        return None
    if isinstance(value, date):
        return value.isoformat()
    return value if isinstance(value, float) else str(value)


def _cell(value: Any) -> str:
    if isinstance(value, datetime):
        return value.isoformat(" ", "seconds")
    if isinstance(value, list) and all(isinstance(each, str) for each in value):
        return ", ".join(value)
    value = _plain(value)
    if value is None:
        return ""
    return value if isinstance(value, str) else _JSON.encode(value)


def _csv_cell(value: Any) -> str:
    text = _cell(value)
    is_number = isinstance(value, int | float | Decimal)
    if not is_number and text.startswith(_FORMULA_STARTS):
        text = f"'{text}"
    return printable(text)


def write_csv(columns: Sequence[str], rows: Iterable[Row], file: TextIO) -> None:
    writer = csv.writer(file, lineterminator="\n")
    writer.writerow(map(_csv_cell, columns))
    writer.writerows([_csv_cell(row[name]) for name in columns] for row in rows)


def _padded_column(name: str, values: Sequence[Any]) -> list[str]:
    """Return a column's heading, the rule below it and its cells, all of one width."""
    from rich.cells import cell_len

    cells = [name, *map(_cell, values)]
    # Most cells of a long table repeat, so each distinct one is measured and padded once.
    texts = {cell: " ".join(printable(cell).splitlines()) for cell in set(cells)}
    width = max(map(cell_len, texts.values()))
    has_numbers = not {int, float, Decimal}.isdisjoint(map(type, values))

    def pad(text: str) -> str:
        padding = " " * (width - cell_len(text))
        return padding + text if has_numbers else text + padding

    padded = {cell: pad(text) for cell, text in texts.items()}
    heading, *body = [padded[cell] for cell in cells]
    rule = pad("-" * min(width, _LONGEST_RULE))
    return [heading, rule, *body]


def _print_table(columns: Sequence[str], rows: Iterable[Row]) -> None:
    """No line is wrapped or cut, so that ids can be copied and lines can be searched."""
    rows = list(rows)
    padded = (_padded_column(name, [row[name] for row in rows]) for name in columns)
    for line in zip(*padded, strict=True):
        print("  ".join(line).rstrip())


def _print_json(columns: Sequence[str], rows: Iterable[Row]) -> None:
    """Print an array with one row on each line, without holding all rows in memory."""
    print("[", end="")
    separator = "\n"
    for row in rows:
        print(separator + json.dumps({name: _plain(row[name]) for name in columns}), end="")
        separator = ",\n"
    print("\n]")


def _print_markdown(columns: Sequence[str], rows: Iterable[Row]) -> None:
    from cudasan_batch.orchestrator.reports.markdown import table

    cells = ([_cell(row[name]) for name in columns] for row in rows)
    print("\n".join(table(columns, cells)))


def print_rows(columns: Sequence[str], rows: Iterable[Row], format: Format) -> None:
    if format is Format.JSON:
        _print_json(columns, rows)
    elif format is Format.CSV:
        write_csv(columns, rows, sys.stdout)
    elif format is Format.MARKDOWN:
        _print_markdown(columns, rows)
    else:
        _print_table(columns, rows)


def print_lines(lines: Iterable[Line]) -> None:
    from rich.console import Console
    from rich.text import Text

    text = Text("\n").join(Text(printable(line), style) for line, style in lines)
    Console().print(text, soft_wrap=True)
