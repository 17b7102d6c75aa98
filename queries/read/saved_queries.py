"""Saved queries. A first comment describes one, and `-- $name = default` is a parameter."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

from cudasan_batch.queries.store.errors import StoreError

#: Messages offer this to a new user.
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


def _read(path: Path, *, built_in: bool) -> SavedQuery:
    sql = read_sql(path)
    first_comment = re.match(r"\s*--\s*([^$\s].*)", sql)
    return SavedQuery(
        name=path.stem,
        description=first_comment[1].strip() if first_comment else "",
        defaults=dict(_PARAMETER.findall(sql)),
        sql=sql,
        built_in=built_in,
    )


def saved_queries(directories: Iterable[Path]) -> dict[str, SavedQuery]:
    """Return the built-in queries and the user's, which replace any of the same name."""
    built_in = Path(__file__).with_name("saved")
    return {
        path.stem: _read(path, built_in=directory is built_in)
        for directory in (built_in, *directories)
        for path in sorted(directory.glob("[!.]*.sql"))  # Not the ._name.sql of macOS.
    }


def find(name: str, known: Mapping[str, SavedQuery]) -> SavedQuery:
    if name in known:
        return known[name]
    nearest = get_close_matches(name, known, n=1)
    hint = f"; did you mean {nearest[0]}?" if nearest else ""
    raise StoreError(f"there is no saved query {name!r}{hint}")
