"""Sends each node of a cluster the suites that it lacks. This module knows nothing of Ray.

Ray's `working_dir` is not used, because it sends a whole directory again when one file changes,
and cannot keep the submitter's paths.
"""

import logging
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.events import SendingFiles
from cudasan_batch.orchestrator.settings.resolved import ResolvedSettings
from cudasan_batch.orchestrator.settings.schema import Suite
from cudasan_batch.workers.node.shipping.manifests import ProjectFiles, paths_matching
from cudasan_batch.workers.node.shipping.model import (
    CacheSettings,
    FileChunk,
    Shipment,
    ShippingError,
)
from cudasan_batch.workers.suites.files import is_installed

_log = logging.getLogger(__name__)

#: Calls a method of one worker's `Site` by its name, and waits for the answer.
Call = Callable[..., Any]

#: One call carries at most this much. More would hold up the worker's updates on a slow link.
_CALL_BYTES = 4 * 2**20


def _declared_files(request: ResolvedSettings, suite: Suite) -> list[str]:
    """Return the paths that the settings name, which reading a suite's files would not reveal."""
    file = request.file
    paths = []
    for pattern in (*request.settings.data, *suite.data):
        found = paths_matching(file.root, pattern)
        if not found:
            raise UsageError(f"{file.path}: data: {pattern} matches no file")
        paths += found
    for pattern in (*request.settings.libraries, *suite.libraries):
        paths += [path for path in paths_matching(file.root, pattern) if not is_installed(path)]
    for tool in request.tools_of(suite):
        for name, value in request.checks(suite, tool).options:
            if name == "suppressions" and value and os.path.isabs(value):
                paths.append(os.path.normpath(value))
    return paths


def _chunks_by_call(sizes: Mapping[str, int]) -> Iterator[list[FileChunk]]:
    """Yield the chunks of each call. Small files share a call, and a large one takes many."""
    chunks: list[FileChunk] = []
    room = _CALL_BYTES
    for digest, size in sizes.items():
        for offset in range(0, size or 1, _CALL_BYTES):  # An empty file has one empty chunk.
            chunk = FileChunk(digest, offset, min(_CALL_BYTES, size - offset))
            if chunk.size > room:
                yield chunks
                chunks = []
                room = _CALL_BYTES
            chunks.append(chunk)
            room -= chunk.size
    yield chunks


def _read(path: str, chunk: FileChunk) -> bytes:
    with open(path, "rb") as file:
        file.seek(chunk.offset)
        return file.read(chunk.size)


def _send_files(shipment: Shipment, sizes: Mapping[str, int], call: Call) -> None:
    """Send the contents that `sizes` has the digests of."""
    paths = {file.digest: path for path, file in shipment.files.items()}
    for chunks in _chunks_by_call(sizes):
        contents = [_read(paths[chunk.digest], chunk) for chunk in chunks]
        call("receive", chunks, contents)


class SuiteSender:
    def __init__(self, request: ResolvedSettings) -> None:
        """Raises UsageError if declared data is missing. No file is read until a node needs it."""
        declared = [_declared_files(request, suite) for _, suite in request.suites]
        self._project_files = ProjectFiles(request.sources(), declared, dict(os.environ))
        self._project_files_lock = threading.Lock()
        self._cache = CacheSettings(request.settings.cache_dir, request.settings.cache_gb * 1e9)
        self._shipment_name = secrets.token_hex(6)
        self._home = os.path.expanduser("~")
        self._node_locks: dict[str, threading.Lock] = {}
        #: Each node's shipment, or None if its own files will do.
        self._shipments: dict[str, Shipment | None] = {}

    def send_to(
        self, node: str, host: str, call: Call, announce: Callable[[SendingFiles], None]
    ) -> str | None:
        """See that one worker has the suites, or return why it cannot have them.

        This is called for each worker, in a thread of its own. The first worker of a node receives
        the files, and the others then share them.
        """
        try:
            with self._node_locks.setdefault(node, threading.Lock()):
                if node not in self._shipments:
                    self._shipments[node] = self._shipment_for(host, call)
                shipment = self._shipments[node]
                if not shipment:
                    return None
                if lacking := call("expect", shipment):
                    all_sizes = shipment.sizes
                    sizes = {digest: all_sizes[digest] for digest in lacking}
                    announce(SendingFiles(host, len(sizes), sum(sizes.values())))
                    _send_files(shipment, sizes, call)
                call("assemble")
        except (ShippingError, OSError) as error:
            return f"the suites cannot be sent to it: {error}"
        return None

    def _shipment_for(self, host: str, call: Call) -> Shipment | None:
        """Ask a node what it has, with the cheapest question first."""
        with self._project_files_lock:
            signatures = self._project_files.signatures()
        if call("shares", signatures):
            return None
        with self._project_files_lock:
            manifests = self._project_files.manifests
        differences = call("survey", manifests)
        if not differences:
            return None
        _log.info("%s runs copies, since there %s", host, next(iter(differences.values())))
        with self._project_files_lock:
            complete = self._project_files.complete_manifests(differences, self._cache.limit)
        return Shipment(self._shipment_name, complete, self._cache, self._home)
