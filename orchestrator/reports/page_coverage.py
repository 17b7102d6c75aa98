"""The coverage of a run, as the page's script reads it."""

from cudasan_batch.workers.model.wording import shortened

from .coverage import Coverage
from .coverage_tables import tables
from .formatting import printable
from .page_texts import Json, Texts

#: A template library has tens of thousands of kernels, with names of several kilobytes.
_MAX_ROWS, _MAX_CELL = 2_000, 400


def coverage(found: Coverage | None, texts: Texts) -> Json | None:
    if not found:
        return None
    return {
        "totals": [printable(line) for line in found.totals],
        "notes": [printable(note) for note in found.notes],
        "tables": [
            {
                "name": table.name,
                "title": table.title,
                "columns": table.columns,
                "total": len(table.rows),
                "rows": [
                    [texts.add(shortened(cell, _MAX_CELL)) for cell in row]
                    for row in table.rows[:_MAX_ROWS]
                ],
            }
            for table in tables(found)
        ],
    }
