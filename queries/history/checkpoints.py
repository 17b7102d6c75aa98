"""Saves the defects' states after every few runs of a history, so that few runs need be read.

A checkpoint is named by a digest of the runs and the SQL behind it, so it is never out of date.
It is only a cache: one that is missing, damaged or cannot be written costs time and nothing else.
"""

import contextlib
import hashlib
from collections.abc import Iterable, Sequence

from cudasan_batch.queries.store.connection import sql_file
from cudasan_batch.queries.store.errors import StoreError
from cudasan_batch.queries.store.layout import CACHE
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow

from .states import DefectStates

#: Raise this with any change to the rules that is not in those files of SQL.
_VERSION = 4

_EVERY = 4


def _names(store: Store, runs: Sequence[RunRow]) -> dict[int, str]:
    """By the number of runs behind each."""
    rules = [
        sql_file(name, "history/sql")
        for name in ("states", "heirs", "inherit", "observe", "advance")
    ]
    digest, names = hashlib.sha256(repr([_VERSION, *rules]).encode()), {}
    for count, run in enumerate(runs, 1):
        digest.update(f"{run.run_id} {store.catalog.versions[run.run_id]}\n".encode())
        if not count % _EVERY:
            names[count] = f"{CACHE}/{digest.hexdigest()[:32]}"
    return names


def _follow(store: Store, states: DefectStates, runs: Sequence[RunRow], save: bool) -> None:
    names, damaged = _names(store, runs), len(store.damaged)
    saved, last = set(store.files.names(CACHE)) if names else set(), max(names, default=0)
    for count, name in reversed(names.items()):
        if name in saved and states.restore(store.files.read(name) or b"", runs[:count]):
            break
    if save and len(states.runs) < last:
        states.add(runs[len(states.runs) : last])
        if len(store.damaged) == damaged:
            with contextlib.suppress(StoreError):
                store.files.write(names[last], states.dump())
    states.add(runs[len(states.runs) :])


def states_after(
    store: Store, histories: Iterable[Sequence[RunRow]], save: bool = True
) -> DefectStates:
    """With the states after each history kept."""
    states = DefectStates(store)
    for runs in histories:
        states.clear()
        _follow(store, states, runs, save)
        states.keep()
    return states
