"""Tells when racecheck has reached its cap on hazards, of which it often gives no warning.

The cap holds for a whole process, and no race is reported after it.
"""

import re

CAP_VARIABLE, DEFAULT_CAP = "NV_COMPUTE_SANITIZER_MAX_RACECHECK_HAZARDS", 10_000_000
_COUNT = re.compile(r" \[(\d[\d,]{0,20}) hazards?\]$")


def capped(total: int, cap: int | None) -> str | None:
    """With no cap known, a total beyond the default shows that it was raised."""
    reached = total == DEFAULT_CAP if cap is None else total >= cap
    return f"racecheck reached its cap of {cap or total:,} hazards" if reached else None


def hazards_in(line: str) -> int:
    found = _COUNT.search(line)
    return int(found[1].replace(",", "")) if found else 0
