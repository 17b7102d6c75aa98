"""Rules that accept a defect, as TOML to paste into the settings."""

import glob
import re
from collections.abc import Mapping

from cudasan_batch.queries.read.defects import Defect
from cudasan_batch.workers.sanitizer.rules import error_names

from .formatting import place


def _toml_string(text: str) -> str:
    """Quote the text, and escape what a terminal would not pass on unchanged."""
    escaped = re.sub(r'["\\]', r"\\\g<0>", text)
    characters = (each if each.isprintable() else f"\\U{ord(each):08X}" for each in escaped)
    return f'"{"".join(characters)}"'


def _block(table: str, keys: Mapping[str, str | None]) -> str:
    lines = [f"{key} = {_toml_string(value)}" for key, value in keys.items() if value is not None]
    return "\n".join([f"[[{table}]]", *lines])


def _exact_glob(name: str) -> str:
    # A name always matches itself, so only a wildcard needs escaping, and brackets alone do not.
    return glob.escape(name) if re.search(r"[*?]", name) else name


def suppress_block(defect: Defect, reason: str | None = None) -> str:
    reason = reason or f"Known {defect.kind} in {place(defect, defect.root)}"
    return _block("suppress", {"fingerprint": defect.fingerprint, "reason": reason})


def expect_blocks(defect: Defect) -> list[str]:
    """Return a rule for each test among the defect's findings."""
    # A rule that names its error holds under every tool.
    names = error_names(defect.findings[0].finding.record)
    error = next((name for name in names if name.isidentifier() or name.isdigit()), None)
    tests = dict.fromkeys((row.suite, row.test) for row in defect.findings if row.test)
    return [
        _block(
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
