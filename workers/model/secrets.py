"""Keeps the values of variables that look like secrets out of logs and messages."""

import re
from collections.abc import Mapping

MASK = "***"

#: Masking a shorter value would garble ordinary words and numbers.
_MIN_LENGTH = 6

_SECRET = re.compile(
    r"SECRET|PASSW(?:OR)?D|PASSPHRASE|CREDENTIAL|(?:TOKEN|APIKEY)(?:_|$)"
    r"|(?:^|_)(?:KEY|PASS|AUTH|PAT)(?:_|$)|_PWD$",
    re.IGNORECASE,
)

_ABOUT_A_SECRET = re.compile(r"_(?:PATH|FILE|DIR|MODE|SOCK)$", re.IGNORECASE)


def is_secret(name: str) -> bool:
    return bool(_SECRET.search(name)) and not _ABOUT_A_SECRET.search(name)


class Secrets:
    def __init__(self, *environments: Mapping[str, str | None]) -> None:
        values = (v for each in environments for name, v in each.items() if v and is_secret(name))
        # A key of several lines is printed, and read by us, a line at a time.
        lines = {line.strip() for value in values for line in value.splitlines()}
        #: The longest first, in case one holds another.
        self.values = sorted((v for v in lines if len(v) >= _MIN_LENGTH), key=len, reverse=True)

    def mask(self, text: str) -> str:
        for value in self.values:
            text = text.replace(value, MASK)
        return text
