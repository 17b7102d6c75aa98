"""Saved queries. A first comment describes one, and `-- $name = default` is a parameter."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from cudasan_batch.queries.store.errors import StoreError

#: For a new user to try.
EXAMPLE_SQL = "SELECT tool, kind, test, file, line FROM findings"

_PARAMETER = re.compile(r"^--\s*\$(\w+)\s*=[ \t]*(.*?)\s*$", re.MULTILINE)


@dataclass(frozen=True)
class SavedQuery:
    name: str
    description: str
    defaults: dict[str, str]
    sql: str
    built_in: bool

    def bind(self, given: Mapping[str, str]) -> dict[str, str]:
        if unknown := given.keys() - self.defaults.keys():
            takes = ", ".join(self.defaults) or "none"
            raise StoreError(f"{self.name} has no parameter {min(unknown)!r}; it takes {takes}")
        return {**self.defaults, **given}


def read_sql(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise StoreError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise StoreError(f"{path} is not UTF-8 text") from None


def _read(path: Path, built_in: bool) -> SavedQuery:
    sql = read_sql(path)
    description = re.match(r"\s*--\s*([^$\s].*)", sql)
    defaults = dict(_PARAMETER.findall(sql))
    return SavedQuery(
        path.stem, description[1].strip() if description else "", defaults, sql, built_in
    )


def saved_queries(directories: Iterable[Path]) -> dict[str, SavedQuery]:
    """The built-in ones, then the user's, which replace any of the same name."""
    built_in = Path(__file__).with_name("saved")
    return {
        path.stem: _read(path, directory is built_in)
        for directory in (built_in, *directories)
        for path in sorted(directory.glob("*.sql"))
    }


def find(name: str, known: Mapping[str, SavedQuery]) -> SavedQuery:
    if name not in known:
        nearest = "".join(f"; did you mean {each}?" for each in get_close_matches(name, known, 1))
        raise StoreError(f"there is no saved query {name!r}{nearest}")
    return known[name]
