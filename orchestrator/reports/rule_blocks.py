"""Settings to paste, that accept a defect."""

import glob
import re
from collections.abc import Iterator, Mapping

from cudasan_batch.queries.read.defects import Defect
from cudasan_batch.workers.model.finding import Severity
from cudasan_batch.workers.sanitizer.messages import make_record
from cudasan_batch.workers.sanitizer.rules import error_names

from .formatting import place
from .overview import Overview


def _quoted(text: str) -> str:
    """A TOML string that comes through a terminal unchanged."""
    escaped = re.sub(r'["\\]', r"\\\g<0>", text)
    return '"' + "".join(c if c.isprintable() else f"\\U{ord(c):08X}" for c in escaped) + '"'


def _block(table: str, keys: Mapping[str, str | None]) -> str:
    lines = (f"{key} = {_quoted(value)}" for key, value in keys.items() if value is not None)
    return "\n".join([f"[[{table}]]", *lines])


def _literal(name: str) -> str:
    """A name matches itself. Only a wildcard would make it match much else."""
    return glob.escape(name) if re.search(r"[*?]", name) else name


def suppress_blocks(overview: Overview) -> Iterator[str]:
    for defect in overview.active_defects:
        reason = f"Known {defect.kind} in {place(defect, overview.run.root)}"
        yield _block("suppress", {"fingerprint": defect.fingerprint, "reason": reason})


def expect_blocks(defect: Defect) -> Iterator[str]:
    """One for each of its tests. With its error named, a rule holds under every tool."""
    names = error_names(make_record(Severity.ERROR, defect.message, (), (), ""))
    error = next((name for name in names if name.isidentifier() or name.isdigit()), None)
    for suite, test in dict.fromkeys((each.suite, each.test) for each in defect.tests):
        if test:
            where = {"suite": _literal(suite), "test": _literal(test)}
            what = {"error": error, "fingerprint": defect.fingerprint}
            yield _block("expect", {**where, **what, "reason": "Provoked on purpose"})
