"""What pytest and the driver of its sweep tell each other.

pytest sends `Start`, and then `Selection` once it has collected its tests. Anything further, or a
closed connection, stops the sweep. The driver's last message is `End` or `Refusal`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum, auto

from cudasan_batch.workers.model.test import Outcome
from cudasan_batch.workers.suites.model import Collection


@dataclass(frozen=True)
class Start:
    #: Empty for the tools of the settings.
    tool: str
    #: The deepest file or directory that holds all that pytest was asked to collect.
    path: str
    #: pytest's other arguments. They are stored, so that `verify` runs a test in the same way.
    args: tuple[str, ...]
    #: A directory that lasts as long as pytest does.
    scratch: str


@dataclass(frozen=True)
class Selection:
    collection: Collection
    #: After how many failures the sweep stops, or 0 if it goes on.
    max_failures: int


class Showing(Enum):
    """How pytest shows a test."""

    #: As it passed, skipped or failed in the sanitized pytest.
    AS_IT_RAN = auto()
    FAILURE = auto()
    ERROR = auto()
    #: As an expected failure, since it went wrong in a way that the verdict accepts.
    EXCUSED = auto()


@dataclass(frozen=True)
class Decision:
    """What has become of one test, under all tools together."""

    test: str
    showing: Showing
    #: How the try that stands for the test ended.
    outcome: Outcome
    #: One line for pytest's short summary.
    summary: str = ""
    text: str = ""
    seconds: float = 0.0


@dataclass(frozen=True)
class Remark:
    """The user should hear this at once, such as that another sweep has the GPU."""

    text: str


@dataclass(frozen=True)
class End:
    #: The tests that have not been announced yet.
    decisions: Sequence[Decision]
    passed: bool
    #: What keeps the run from passing and belongs to no test. It may be empty.
    trouble: str
    #: The verdict and the totals.
    lines: Sequence[str]


@dataclass(frozen=True)
class Refusal:
    """No test has run, for want of a GPU, a sanitizer or valid settings."""

    reason: str
