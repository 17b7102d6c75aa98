"""The defects that `close` has ended. They lie beside the runs, which never change.

Each closure is a file whose name says all that history needs, so a gate only lists them.
"""

import json
from dataclasses import dataclass
from datetime import datetime
from pathlib import PurePosixPath

from .conversion import to_plain
from .files import Files

_DIRECTORY = "closures"


@dataclass(frozen=True)
class Closure:
    fingerprint: str
    #: It ends what this run and earlier ones showed. A later run reopens the defect.
    last_run: str

    @property
    def file_name(self) -> str:
        return f"{_DIRECTORY}/{self.fingerprint}.{self.last_run}.json"


def save(files: Files, closure: Closure, reason: str, closed_at: datetime) -> None:
    text = json.dumps({"reason": reason, "closed_at": closed_at}, default=to_plain)
    files.write(closure.file_name, text.encode())


def closures_in(files: Files) -> list[Closure]:
    parts = (PurePosixPath(name).name.split(".") for name in files.names(_DIRECTORY))
    return [Closure(each[0], each[1]) for each in parts if each[2:] == ["json"]]


def reason_for(files: Files, closure: Closure) -> str:
    """Return why a defect was closed, or that its file cannot be read. It is closed either way."""
    try:
        return str(json.loads(files.read(closure.file_name) or b"")["reason"])
    except (ValueError, KeyError, TypeError):
        return f"{files.where(closure.file_name)} cannot be read"
