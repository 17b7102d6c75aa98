"""Replaces the values of secrets by references to their variables, and puts them back.

A reference such as `%secret_HF_TOKEN%` has no character that a glob, a regular expression or a
framework's filter gives a meaning. So it is still whole in a command that selects a test.
"""

import dataclasses
import json
import pickle
import re
from collections.abc import Callable, Iterable, Mapping
from enum import Enum
from functools import cached_property, lru_cache
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from .errors import NotFound

_T = TypeVar("_T")

#: This stands for a secret that no command needs again.
MASK = "***"

#: Its group is the name of the variable.
REFERENCE = re.compile(r"%secret_(\w+)%", re.ASCII)

#: The variable that stands for a URL's password which no other variable holds.
URL_PASSWORD = "URL_PASSWORD"

#: Masking a shorter value would garble ordinary words and numbers.
_MIN_LENGTH = 6

#: Such a value may well be the name of a directory, a file or a namespace too.
_PLAIN_WORD = re.compile(r"[a-z]{1,12}")

_SECRET = re.compile(
    r"SECRET|PASSW(?:OR)?D|PASSPHRASE|CREDENTIAL|(?:TOKEN|APIKEY)(?:_|$)"
    r"|(?:^|_)(?:KEY|PASS|AUTH|PAT)(?:_|$)|_PWD$",
    re.IGNORECASE,
)
_ABOUT_A_SECRET = re.compile(r"_(?:PATH|FILE|DIR|MODE|SOCK)$", re.IGNORECASE)
_OTHER_KEY = re.compile(r"(?:CACHE|CONFIG|PARTITION|PRIMARY|PUBLIC|SORT)_KEY", re.IGNORECASE)

#: A password that is a reference, a mask or a variable of the shell gives nothing away.
_URL = r"""(?P<user>://[^\s/:@"']*:)(?!(?:%secret_\w+%|\*+|\$\{?\w+\}?)@)(?P<password>[^\s/"']+)@"""
_URL_IN_TEXT = re.compile(_URL)
_URL_IN_BYTES = re.compile(_URL.encode())

#: JSON or pickle may change these characters.
_ESCAPED = re.compile(r'[\\"\x00-\x1f\ud800-\udfff]')

#: These fields hold our own words and what we look things up by. A secret that happens to have
#: the same value must not change them.
_NEVER_MASKED = frozenset(
    {"tool", "tools", "status", "source", "kind", "outcome", "severity", "conditions"}
    | {"run_id", "log", "fingerprint", "failing", "changed_file"}
    | {"root", "git_commit", "git_branch", "base_commit", "base_branch"}
)


class MissingSecret(NotFound):
    def __init__(self, name: str) -> None:
        super().__init__(f"the run used a secret that is not stored: set the variable {name}")


def is_secret(name: str) -> bool:
    if _ABOUT_A_SECRET.search(name):
        return False
    return bool(_SECRET.search(_OTHER_KEY.sub("", name)))


def _shell_name(name: str) -> str:
    return re.sub(r"\W", "_", name, flags=re.ASCII)


def reference_to(variable: str) -> str:
    return f"%secret_{_shell_name(variable)}%"


def _url_passwords(text: str) -> list[str]:
    return [url["password"] for url in _URL_IN_TEXT.finditer(text)]


@lru_cache(maxsize=4096)
def _secrets_in(name: str, value: str) -> dict[str, str]:
    """Return a variable's secret, and each part or encoding of it under a name of its own."""
    passwords = _url_passwords(value)
    if not (passwords or is_secret(name)):
        return {}
    name = _shell_name(name)
    value = value.strip()
    found = {name: value}
    if passwords:
        found[f"{name}_PASSWORD"] = passwords[0]
    elif quote(value, safe="", errors="replace") != value:
        found[f"{name}_URL_ENCODED"] = quote(value, safe="", errors="replace")
    if "\n" in value:  # A key of several lines is printed, and read by us, a line at a time.
        for number, line in enumerate(value.splitlines(), 1):
            found[f"{name}_LINE_{number}"] = line.strip()
    return found


def _spellings(value: str) -> set[str]:
    """Return the ways in which tests and their commands write a value."""
    if len(value) < _MIN_LENGTH:
        return set()
    in_python = value.encode("unicode_escape").decode()
    in_json = (json.dumps(each)[1:-1] for each in (value, in_python))
    in_single_quotes = value.replace("'", "'\"'\"'")
    in_gtest_filter = re.sub(r"[-:*]", "?", value)
    return {value, in_python, *in_json, in_single_quotes, in_gtest_filter, re.escape(value)}


def _needle_for(spelling: str) -> bytes:
    """Return a part that any text with this spelling has, even as JSON or a pickle."""
    # A long word is the same in every spelling of a value, so one search serves them all.
    word = max(re.split(r"\W", spelling), key=len)
    if len(word) >= 2 * _MIN_LENGTH:
        return word.encode()
    return max(_ESCAPED.split(spelling), key=len).encode()


def _pattern_of(spelling: str) -> str:
    if _PLAIN_WORD.fullmatch(spelling):
        return rf"(?<![\w/]){spelling}(?![\w/]|[.:]+\w)"
    return re.escape(spelling)


def map_texts(value: Any, convert: Callable[[str], str]) -> Any:
    """Return a copy of a record or a collection, with every text in it converted."""

    def field(name: str) -> Any:
        content = getattr(value, name)
        return content if name in _NEVER_MASKED else map_texts(content, convert)

    if isinstance(value, str):
        return value if isinstance(value, Enum) else convert(value)
    if type(value) in (list, tuple, set, frozenset):
        return type(value)(map_texts(each, convert) for each in value)
    if isinstance(value, dict):
        converted = value.copy()  # A `Counter` must stay one.
        converted.clear()
        for key, each in value.items():
            converted[map_texts(key, convert)] = map_texts(each, convert)
        return converted
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [each.name for each in dataclasses.fields(value) if each.init]
        return dataclasses.replace(value, **{name: field(name) for name in names})
    return value


class Secrets:
    """The secrets of some environments, and the password of any URL.

    The passwords of the URLs in `texts` are also masked where they stand alone. The `unnamed`
    values have no variable.
    """

    def __init__(
        self,
        *environments: Mapping[str, str | None],
        texts: Iterable[str] = (),
        unnamed: Iterable[str] = (),
    ) -> None:
        replacements = dict.fromkeys(unnamed, MASK)
        for text in texts:
            replacements |= dict.fromkeys(_url_passwords(text), reference_to(URL_PASSWORD))
        self._by_variable: dict[str, str] = {}
        named: list[tuple[str, str]] = []
        for environment in environments:
            for name, value in environment.items():
                found = _secrets_in(name, value) if value else {}
                self._by_variable |= found
                named += found.items()
        # Of two variables with one value, the same must win in every run.
        for name, value in sorted(named, reverse=True):
            replacements[value] = reference_to(name)
            replacements.setdefault(unquote(value), reference_to(name))

        self.values = [value for value in replacements if len(value) >= _MIN_LENGTH]
        self._replacements = {
            spelling: replacement
            for value, replacement in replacements.items()
            for spelling in _spellings(value)
        }
        self._needles = set(map(_needle_for, self._replacements))

    @cached_property
    def _pattern(self) -> re.Pattern[str]:
        # References come first so that they stay, and a value before any shorter one inside it.
        longest_first = sorted(self._replacements, key=len, reverse=True)
        return re.compile("|".join([REFERENCE.pattern, *map(_pattern_of, longest_first)]))

    def may_be_in(self, data: bytes) -> bool:
        """Search UTF-8 text, JSON or a pickle. That is far quicker than masking it."""
        if b"://" in data and _URL_IN_BYTES.search(data):
            return True
        return any(needle in data for needle in self._needles)

    def mask(self, text: str) -> str:
        text = self._pattern.sub(lambda found: self._replacements.get(found[0], found[0]), text)
        return _URL_IN_TEXT.sub(rf"\g<user>{reference_to(URL_PASSWORD)}@", text)

    def masked(self, value: _T) -> _T:
        """Mask every text in a record or a collection."""
        if not self.may_be_in(pickle.dumps(value)):
            return value
        result: _T = map_texts(value, self.mask)
        return result

    def missing_from(self, value: object) -> list[str]:
        """Name the variables that a record refers to, and that are not set."""
        names = REFERENCE.findall(repr(value))
        return [name for name in dict.fromkeys(names) if name not in self._by_variable]

    def unmasked_where_set(self, value: _T) -> _T:
        """Put back the secrets that are set, and leave the references to any others."""

        def unmask(text: str) -> str:
            return REFERENCE.sub(lambda found: self._by_variable.get(found[1], found[0]), text)

        result: _T = map_texts(value, unmask)
        return result

    def unmasked(self, value: _T) -> _T:
        """Put back the secrets that a record refers to. Raises MissingSecret."""
        missing = self.missing_from(value)
        if missing:
            raise MissingSecret(missing[0])
        return self.unmasked_where_set(value)
