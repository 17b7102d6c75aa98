"""Saves the defects' states after every few runs of a history, so that few runs need be read.

A checkpoint is named by a digest of the runs and the SQL behind it, so it is never out of date,
and no release finds one that was made under other rules. It is only a cache: one that is missing,
damaged or cannot be written costs time and nothing else.
"""

import contextlib
import hashlib
from collections.abc import Iterable, Sequence

from cudasan_batch.queries.store.errors import StoreError
from cudasan_batch.queries.store.layout import CACHE
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow

from .states import DefectStates, history_sql

#: The files of SQL by which the states follow from the runs.
_RULES = ("states", "observe", "advance")

#: Raise this with any change to the rules that is not in those files.
_VERSION = 8

_RUNS_BETWEEN_CHECKPOINTS = 4


def _checkpoint_names(store: Store, runs: Sequence[RunRow]) -> dict[int, str]:
    """Return the name of each possible checkpoint, by the number of runs behind it."""
    rules = [_VERSION, *map(history_sql, _RULES)]
    digest = hashlib.sha256(repr(rules).encode())
    names = {}
    for count, run in enumerate(runs, 1):
        digest.update(f"{run.run_id} {store.catalog.versions[run.run_id]}\n".encode())
        if count % _RUNS_BETWEEN_CHECKPOINTS == 0:
            names[count] = f"{CACHE}/{digest.hexdigest()[:32]}"
    return names


def _restore_latest(
    store: Store, states: DefectStates, runs: Sequence[RunRow], names: dict[int, str]
) -> None:
    saved = set(store.files.names(CACHE)) if names else set()
    for count, name in reversed(names.items()):
        if name in saved and states.restore(store.files.read(name) or b"", runs[:count]):
            return


def _follow(store: Store, states: DefectStates, runs: Sequence[RunRow], *, save: bool) -> None:
    names = _checkpoint_names(store, runs)
    _restore_latest(store, states, runs, names)
    latest = max(names, default=0)
    if save and len(states.runs) < latest:
        damaged_before = len(store.damaged)
        states.add(runs[len(states.runs) : latest])
        if len(store.damaged) == damaged_before:
            with contextlib.suppress(StoreError):
                store.files.write(names[latest], states.dump())
    states.add(runs[len(states.runs) :])


def states_after(
    store: Store, histories: Iterable[Sequence[RunRow]], save: bool = True
) -> DefectStates:
    """Follow each history, and keep the states at its end. With `save`, write checkpoints."""
    states = DefectStates(store)
    for runs in histories:
        states.clear()
        _follow(store, states, runs, save=save)
        states.keep()
    return states
