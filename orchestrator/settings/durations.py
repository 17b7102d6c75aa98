"""A duration, as flags and settings spell it."""

import re

_SECONDS_BY_UNIT = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}


def seconds_in(text: str) -> float | None:
    """Return None if the text is not a duration above 0."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?)([smhd]?)", text.strip())
    if not match:
        return None
    number, unit = match.groups()
    return float(number) * _SECONDS_BY_UNIT[unit] or None
