"""The hidden line by which an issue names its defect. The store keeps nothing about issues."""

import re
from dataclasses import dataclass

_MARK = re.compile(r"<!-- cudasan-batch (?P<fingerprint>\w+)(?: (?P<ending>[\w-]+))? -->")


@dataclass(frozen=True)
class Mark:
    fingerprint: str
    #: The end of the defect for which we closed the issue, unless we have reopened it since.
    ending: str | None = None

    def __str__(self) -> str:
        return f"<!-- cudasan-batch {' '.join(filter(None, [self.fingerprint, self.ending]))} -->"


def mark_in(body: str) -> Mark | None:
    """Return the first mark. A later one can only be part of a test's name or of a quotation."""
    found = _MARK.search(body)
    return Mark(found["fingerprint"], found["ending"]) if found else None


def with_mark(body: str, mark: Mark) -> str:
    """Replace the mark, and keep whatever else people have written."""
    return _MARK.sub(str(mark), body, count=1)
