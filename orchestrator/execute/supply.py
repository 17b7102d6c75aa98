"""Sees that each node of a cluster has the submitter's suites. It knows nothing of Ray."""

import logging
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.events import SendingFiles
from cudasan_batch.orchestrator.settings.request import Request
from cudasan_batch.orchestrator.settings.schema import Suite
from cudasan_batch.workers.node.shipping.manifests import ProjectFiles, matches
from cudasan_batch.workers.node.shipping.model import (
    CacheSettings,
    FileChunk,
    Shipment,
    ShippingError,
)
from cudasan_batch.workers.suites.files import is_installed

_log = logging.getLogger(__name__)

#: Calls a method of one worker's `Site`, and waits for its answer.
Call = Callable[..., Any]

#: In one call. Larger ones would hold up the worker's updates on a slow link.
_CALL_BYTES = 4 * 2**20


def _declared_for(request: Request, suite: Suite) -> list[str]:
    """What the settings name, and no program's own files would reveal."""
    file, settings, paths = request.file, request.settings, []
    for pattern in (*settings.data, *suite.data):
        if not (found := matches(file.root, pattern)):
            raise UsageError(f"{file.path}: data: {pattern} matches no file")
        paths += found
    for pattern in (*settings.libraries, *suite.libraries):
        paths += (each for each in matches(file.root, pattern) if not is_installed(each))
    options = (o for tool in request.tools_of(suite) for o in request.checks(suite, tool).options)
    rules = (path for name, path in options if name == "suppressions" and path)
    return paths + [os.path.normpath(path) for path in rules if os.path.isabs(path)]


def _calls(sizes: Mapping[str, int]) -> Iterator[list[FileChunk]]:
    """Small files share a call, and a large one takes many."""
    parts, room = list[FileChunk](), _CALL_BYTES
    for digest, size in sizes.items():
        for offset in range(0, size or 1, _CALL_BYTES):
            part = FileChunk(digest, offset, min(_CALL_BYTES, size - offset))
            if part.size > room:
                yield parts
                parts, room = [], _CALL_BYTES
            parts.append(part)
            room -= part.size
    yield parts


def _read(path: str, part: FileChunk) -> bytes:
    with open(path, "rb") as file:
        file.seek(part.offset)
        return file.read(part.size)


class Supplier:
    def __init__(self, request: Request) -> None:
        """Raises UsageError. Nothing is read until a node needs it."""
        data = [_declared_for(request, suite) for _, suite in request.suites]
        self._inventory = ProjectFiles(request.sources(), data, dict(os.environ))
        self._cache = CacheSettings(request.settings.cache_dir, request.settings.cache_gb * 1e9)
        self._name, self._home = secrets.token_hex(6), os.path.expanduser("~")
        self._reading = threading.Lock()
        self._node_locks: dict[str, threading.Lock] = {}
        #: For each node, its shipment. None is for one whose own files will do.
        self._shipments: dict[str, Shipment | None] = {}

    def supply(
        self, node: str, host: str, call: Call, announce: Callable[[SendingFiles], None]
    ) -> str | None:
        """For each worker, in a thread of its own. Returns why it cannot have the suites."""
        try:
            # The first worker of a node receives the files, and the others then share them.
            with self._node_locks.setdefault(node, threading.Lock()):
                if node not in self._shipments:
                    self._shipments[node] = self._shipment(host, call)
                if shipment := self._shipments[node]:
                    if lacking := call("expect", shipment):
                        self._send(shipment, lacking, host, call, announce)
                    call("assemble")
        except (ShippingError, OSError) as error:
            return f"the suites cannot be sent to it: {error}"
        return None

    def _shipment(self, host: str, call: Call) -> Shipment | None:
        with self._reading:
            signatures = self._inventory.signatures()
        if call("shares", signatures):
            return None
        with self._reading:
            manifests = self._inventory.manifests
        if not (causes := call("survey", manifests)):
            return None
        _log.info("%s runs copies, since there %s", host, next(iter(causes.values())))
        with self._reading:
            whole = self._inventory.whole(causes, self._cache.limit)
        return Shipment(self._name, whole, self._cache, self._home)

    @staticmethod
    def _send(
        shipment: Shipment,
        digests: Sequence[str],
        host: str,
        call: Call,
        announce: Callable[[SendingFiles], None],
    ) -> None:
        files = {file.digest: (path, file.size) for path, file in shipment.files.items()}
        sizes = {digest: files[digest][1] for digest in digests}
        announce(SendingFiles(host, len(sizes), sum(sizes.values())))
        for parts in _calls(sizes):
            call("receive", parts, [_read(files[part.digest][0], part) for part in parts])
