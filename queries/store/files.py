"""Whole files of a store, by their names within it, in a directory or in a bucket."""

import contextlib
import hashlib
import os
import re
import shutil
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from .aws_settings import AwsSettings
from .conversion import as_stored
from .errors import StoreError, WriteError
from .layout import written_aside
from .location import default_store
from .s3_client import client_variables, open_client


class Files(Protocol):
    def read(self, name: str) -> bytes | None:
        """Return a file's content, or None if there is no such file."""

    def write(self, name: str, data: bytes) -> None:
        """Write a file, so that a reader finds either all of it or what was there before."""

    def names(self, directory: str) -> list[str]:
        """List a directory's files and directories, each with `directory` in front."""

    def size(self, directory: str) -> int:
        """Return the size of all files below a directory."""

    def remove(self, name: str) -> None:
        """Remove a file or a whole directory, if it exists."""

    def where(self, name: str) -> str:
        """Return the path or the address by which a person would find it."""


class Directory:
    def __init__(self, path: Path) -> None:
        self._path = path

    @contextlib.contextmanager
    def _errors(self, action: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = error.strerror or error
            raise WriteError(f"cannot {action} {self.where(name)}: {cause}") from None

    def read(self, name: str) -> bytes | None:
        with self._errors("read", name), contextlib.suppress(FileNotFoundError):
            return (self._path / name).read_bytes()
        return None

    def write(self, name: str, data: bytes) -> None:
        with self._errors("write", name):
            (self._path / name).parent.mkdir(parents=True, exist_ok=True)
            with written_aside(self._path / name) as aside:
                aside.write_bytes(data)

    def names(self, directory: str) -> list[str]:
        with self._errors("list", directory), contextlib.suppress(FileNotFoundError):
            found = os.listdir(self._path / directory)
            return sorted(f"{directory}/{name}" for name in found if not name.startswith("."))
        return []

    def size(self, directory: str) -> int:
        files = filter(Path.is_file, (self._path / directory).rglob("*"))
        return sum(file.stat().st_size for file in files)

    def remove(self, name: str) -> None:
        path = self._path / name
        aside = path.with_name(f".{path.name}.pruned")
        with self._errors("remove", name), contextlib.suppress(FileNotFoundError):
            if path.is_file():
                path.unlink()
                return
            if aside.exists():  # An earlier removal stopped part-way.
                shutil.rmtree(aside)
            # Renamed first, so that no reader finds half a run.
            shutil.rmtree(path.rename(aside))

    def where(self, name: str) -> str:
        return str(self._path / name)


class Bucket:
    def __init__(self, url: str) -> None:
        self.url = url
        self._root = url.removeprefix("s3://")
        self._name = self._root.partition("/")[0]
        self._settings = AwsSettings()

    @cached_property
    def _client(self) -> Any:
        return open_client(self._settings, self._name)

    @contextlib.contextmanager
    def _s3(self, action: str, name: str) -> Iterator[Any]:
        """Yield the client. Its errors become a WriteError that names the action and the file."""
        try:
            with client_variables(self._settings):
                yield self._client
        except (OSError, ValueError) as error:
            cause = str(error).rpartition("AWS Error ")[2]
            raise WriteError(f"cannot {action} {self.where(name)}: {cause}") from None

    def _below(self, directory: str, *, recursive: bool) -> list[Any]:
        with self._s3("list", directory) as s3:
            from pyarrow.fs import FileSelector

            selector = FileSelector(
                f"{self._root}/{directory}", allow_not_found=True, recursive=recursive
            )
            return list(s3.get_file_info(selector))

    def check_exists(self) -> None:
        # Rights to a prefix alone do not allow the question.
        with self._s3("find", "") as s3, contextlib.suppress(OSError):
            if s3.get_file_info(self._name).type.name == "NotFound":
                service = self._settings.endpoint or "AWS"
                raise StoreError(f"there is no bucket {self._name} at {service}")

    def read(self, name: str) -> bytes | None:
        with (
            self._s3("read", name) as s3,
            contextlib.suppress(FileNotFoundError),
            s3.open_input_file(f"{self._root}/{name}") as file,
        ):
            return bytes(file.read())
        return None

    def write(self, name: str, data: bytes) -> None:
        with (
            self._s3("write", name) as s3,
            s3.open_output_stream(f"{self._root}/{name}", compression=None) as file,
        ):
            file.write(data)

    def names(self, directory: str) -> list[str]:
        found = self._below(directory, recursive=False)
        return sorted(f"{directory}/{each.base_name}" for each in found)

    def size(self, directory: str) -> int:
        return sum(each.size or 0 for each in self._below(directory, recursive=True))

    def remove(self, name: str) -> None:
        with self._s3("remove", name) as s3, contextlib.suppress(FileNotFoundError):
            path = f"{self._root}/{name}"
            if s3.get_file_info(path).is_file:
                s3.delete_file(path)
            else:
                s3.delete_dir(path)

    def where(self, name: str) -> str:
        return f"{self.url}/{name}".rstrip("/")


#: The local directory of a store on S3 has its address in this file.
_URL_FILE = "bucket"

#: A `Path` keeps only one of the two slashes.
_S3 = re.compile(r"s3:/{1,2}(?P<bucket>[^/]*)(?P<prefix>.*)", re.DOTALL)


def store_directory(stated: str | os.PathLike[str] | None, start: Path | None = None) -> Path:
    """Return the local directory of a store.

    `stated` is a directory, which may be relative to `start`, or s3://BUCKET/PREFIX. With None, it
    is the default store of `start`.
    """
    directory = _local_directory(stated, start)
    path = str(directory.absolute())
    if as_stored(path) != path:
        raise StoreError(f"DuckDB cannot read a store at {path}, since that path is not UTF-8")
    return directory


def _local_directory(stated: str | os.PathLike[str] | None, start: Path | None) -> Path:
    if stated is None:
        return default_store((start or Path()).absolute())
    text = os.fspath(stated)
    if address := _S3.fullmatch(text):
        return _bucket_directory(address)
    if re.match(r"[a-z][a-z0-9+]+://", text):
        raise StoreError(f"a store is a directory or s3://BUCKET/PREFIX, and not {text}")
    return start / text if start else Path(text)


def _bucket_directory(address: re.Match[str]) -> Path:
    parts = [address["bucket"], *filter(None, address["prefix"].split("/"))]
    if not re.fullmatch(r"[\w.-]+", parts[0], re.ASCII) or {".", ".."} & set(parts):
        raise StoreError(f"{address.string} is not of the form s3://BUCKET/PREFIX")
    url = "s3://" + "/".join(parts)
    digest = hashlib.sha256(ascii([AwsSettings().endpoint, url]).encode()).hexdigest()[:12]
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")).absolute()
    directory = cache / "cudasan-batch" / "stores" / f"{parts[0]}-{digest}"
    if not (directory / _URL_FILE).exists():
        Directory(directory).write(_URL_FILE, os.fsencode(url))
    return directory


def bucket_of(directory: Path) -> Bucket | None:
    path = directory / _URL_FILE
    return Bucket(os.fsdecode(path.read_bytes())) if os.path.isfile(path) else None
