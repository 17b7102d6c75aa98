"""Tells two installations of one version apart."""

import hashlib
import os
from functools import cache
from pathlib import Path

import cudasan_batch

_PACKAGE = Path(cudasan_batch.__file__).parent


@cache
def source_digest(package: Path = _PACKAGE) -> str:
    """Return a digest of the Python modules, which is the same however they were installed."""
    # In a checkout, the package's folders are links.
    folders = os.walk(package, followlinks=True)
    paths = sorted(Path(folder, name) for folder, _, names in folders for name in names)
    digest = hashlib.sha256()
    for path in paths:
        if path.suffix == ".py" and path.stem.isidentifier():  # Not an editor's `.#name.py`.
            digest.update(f"{path.relative_to(package)}\0".encode())
            digest.update(path.read_bytes() + b"\0")
    return digest.hexdigest()[:12]
