"""The answers of `bisect`. A store keeps the last one for each defect, with its log."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from pathlib import PurePosixPath

from cudasan_batch.queries.store.conversion import from_plain, to_plain
from cudasan_batch.queries.store.reader import Store

_DIRECTORY = "bisections"


class Mark(StrEnum):
    GOOD = "good"
    BAD = "bad"
    SKIPPED = "skipped"


@dataclass(frozen=True, kw_only=True)
class Suspect:
    commit: str
    subject: str
    author: str


@dataclass(frozen=True, kw_only=True)
class Step:
    commit: str
    mark: Mark
    reason: str | None = None
    tries: int = 0


@dataclass(frozen=True, kw_only=True)
class Bisection:
    fingerprint: str
    finished_at: datetime
    good: str
    bad: str
    #: The commits that may have brought it, oldest first. None are left if the search failed.
    suspects: Sequence[Suspect]
    remark: str | None
    steps: Sequence[Step]


def log_name(fingerprint: str) -> str:
    return f"{_DIRECTORY}/{fingerprint}.log"


def save(store: Store, bisection: Bisection, log: str) -> None:
    """Store a search's log, and its answer if it has one. A failed search keeps the old answer."""
    store.files.write(log_name(bisection.fingerprint), log.encode(errors="replace"))
    if bisection.suspects:
        text = json.dumps(bisection, default=to_plain)
        store.files.write(f"{_DIRECTORY}/{bisection.fingerprint}.json", text.encode())


def _answer_names(store: Store) -> dict[str, str]:
    """Return, for each defect that has an answer, the fingerprint that names the answer's file."""
    files = map(PurePosixPath, store.files.names(_DIRECTORY))
    names = {file.stem: file.stem for file in files if file.suffix == ".json"}
    if not names:
        return {}
    pairs = [*store.former_fingerprints.items(), *store.changed_fingerprints]
    renamed = {now: then for now, then in pairs if then in names}
    return renamed | names


def bisected(store: Store) -> set[str]:
    """Return the fingerprints that have an answer."""
    return set(_answer_names(store))


def load(store: Store, fingerprint: str) -> Bisection | None:
    """Return a defect's answer, or None if it has none or its file is damaged."""
    text = store.files.read(f"{_DIRECTORY}/{fingerprint}.json")
    if text is None and (name := _answer_names(store).get(fingerprint)):
        text = store.files.read(f"{_DIRECTORY}/{name}.json")
    try:
        return from_plain(Bisection, json.loads(text or b""))
    except (ValueError, TypeError):
        return None
