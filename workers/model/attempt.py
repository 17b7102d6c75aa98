"""An attempt is one try of one test."""

from dataclasses import dataclass
from enum import StrEnum

from .finding import Finding
from .launches import Launches
from .test import Outcome

BAD_OUTCOMES = frozenset({Outcome.FAILED, Outcome.CRASHED, Outcome.TIMEOUT})


class Pools(StrEnum):
    """What is done to the memory pools of GPU libraries, inside which an overrun is no error."""

    #: Each library uses its usual allocator without a pool, which is mostly cudaMallocAsync.
    OFF = "off"
    #: Libraries that can do so call cudaMalloc and cudaFree for every buffer.
    UNCACHED = "uncached"
    KEPT = "kept"


@dataclass(slots=True)
class Observation:
    """What happened during one test, or outside all of them.

    The outcome of a test that was interrupted through no fault of its own is `not-run`.
    """

    outcome: Outcome = Outcome.NOT_RUN
    seconds: float = 0.0
    reason: str | None = None
    #: Why the sanitizer may have missed a defect, a device fault aside.
    unchecked_reason: str | None = None
    #: The device fault that killed its CUDA context.
    fault: str | None = None
    #: It counts as passed, but stopped at a failure that was expected.
    ended_early: bool = False
    #: The faults and the failed allocations in the driver's log, by CUDA's numbers for them.
    logged_errors: tuple[int, ...] = ()
    launches: Launches | None = None

    def __reduce__(self) -> tuple[object, ...]:
        """As for `Test`."""
        notes = self.reason, self.unchecked_reason, self.fault, self.ended_early
        return Observation, (self.outcome, self.seconds, *notes, self.logged_errors, self.launches)

    @property
    def troubled(self) -> bool:
        return self.outcome in BAD_OUTCOMES or bool(self.unchecked_reason or self.fault)


@dataclass(slots=True)
class Occurrence:
    finding: Finding
    #: The test that was running.
    test: str | None
    #: The tests whose body is on the finding's host stack.
    suspects: tuple[str, ...] = ()
    count: int = 1

    @property
    def in_test(self) -> str | None:
        """The test that was running, unless the host stack names another."""
        return self.test if self.test in (self.suspects or [self.test]) else None
