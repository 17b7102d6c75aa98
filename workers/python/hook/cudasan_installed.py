"""Tells which installed packages were built from files on this machine, as by `pip install .`."""

from __future__ import annotations

import functools
import json
import os

_PACKAGE_DIRECTORIES = ("/site-packages/", "/dist-packages/")


def package_directory_of(path: str) -> str | None:
    """Return the directory of installed packages that holds a file, with a slash at its end."""
    for name in _PACKAGE_DIRECTORIES:
        before, found, _ = path.rpartition(name)
        if found:
            return before + name
    return None


@functools.lru_cache(maxsize=None)  # noqa: UP033 The tests' Python may be older than `cache`.
def _local_origins(directory: str) -> dict[str, str]:
    origins = {}
    for name in os.listdir(directory):
        if not name.endswith(".dist-info"):
            continue
        try:
            with open(f"{directory}{name}/direct_url.json", encoding="utf-8") as file:
                url = json.load(file)["url"]
            if url.startswith("file://"):
                with open(f"{directory}{name}/RECORD", encoding="utf-8") as file:
                    origins.update({directory + line.rsplit(",", 2)[0]: url for line in file})
        except (OSError, ValueError, KeyError):  # A package from an index has no such file.
            continue
    return origins


def local_origin_of(path: str) -> str | None:
    """Return the file:// address of the directory or wheel that a file was installed from."""
    directory = package_directory_of(path)
    try:
        return _local_origins(directory).get(path) if directory else None
    except OSError:
        return None
