"""Rules that accept a defect or a failing test, as TOML to paste into the settings."""

import glob
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from cudasan_batch.orchestrator.fix.checkout import checkout_for_reports
from cudasan_batch.orchestrator.settings.loading import PROJECT_FILE
from cudasan_batch.queries.read.defects import Defect
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import ResultRow, RunRow
from cudasan_batch.workers.sanitizer.rules import error_names

from .formatting import place


def _toml_string(text: str) -> str:
    """Quote the text, and escape what a terminal would not pass on unchanged."""
    escaped = re.sub(r'["\\]', r"\\\g<0>", text)
    characters = (each if each.isprintable() else f"\\U{ord(each):08X}" for each in escaped)
    return f'"{"".join(characters)}"'


def settings_in_use(store: Store, run: RunRow) -> Path:
    """Return the file that rules for this run belong in. It need not exist yet."""
    checkout = checkout_for_reports(run, store.path)
    return Path(checkout.settings(run, checkout.root, None).path)


def _block(file: Path, table: str, keys: Mapping[str, str | int | None]) -> str:
    prefix = "tool.cudasan." if file.name == PROJECT_FILE else ""
    lines = [f"[[{prefix}{table}]]"]
    for key, value in keys.items():
        if value is not None:
            lines.append(f"{key} = {_toml_string(value) if isinstance(value, str) else value}")
    return "\n".join(lines)


def _exact_glob(name: str) -> str:
    # A name always matches itself, so only a wildcard needs escaping, and brackets alone do not.
    return glob.escape(name) if re.search(r"[*?]", name) else name


def suppress_block(file: Path, defect: Defect, reason: str | None = None) -> str:
    keys = {
        "fingerprint": defect.fingerprint,
        "lines": len(defect.lines) or None,
        "reason": reason or f"Known {defect.kind} in {place(defect, defect.root)}",
    }
    return _block(file, "suppress", keys)


def known_failure_blocks(file: Path, failures: Sequence[ResultRow], run: RunRow) -> Iterator[str]:
    """Yield a rule for each test. It names a tool, unless the test failed under all of them."""
    by_test = defaultdict(list)
    for row in failures:
        by_test[row.suite, row.test].append(row)
    for (suite, test), rows in sorted(by_test.items()):
        under_every_tool = len(rows) == len(run.tools or ())
        for row in rows[:1] if under_every_tool else rows:
            keys = {
                "suite": _exact_glob(suite),
                "test": _exact_glob(test),
                "tool": None if under_every_tool else row.tool,
                "known_failure": f"Known to end as {row.outcome} since {run.started_at:%Y-%m-%d}",
            }
            yield _block(file, "override", keys)


def expect_blocks(file: Path, defect: Defect) -> list[str]:
    """Return a rule for each test among the defect's findings."""
    # A rule that names its error holds under every tool.
    names = error_names(defect.findings[0].finding.record)
    error = next((name for name in names if name.isidentifier() or name.isdigit()), None)
    tests = dict.fromkeys((row.suite, row.test) for row in defect.findings if row.test)
    return [
        _block(
            file,
            "expect",
            {
                "suite": _exact_glob(suite),
                "test": _exact_glob(test),
                "error": error,
                "fingerprint": defect.fingerprint,
                "reason": "Provoked on purpose",
            },
        )
        for suite, test in tests
    ]
