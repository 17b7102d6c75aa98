"""A finding is one record of the sanitizer, with its identity and its place in the code."""

from dataclasses import dataclass, field, replace
from enum import StrEnum

from .access import Access
from .kernel_launch import KernelLaunch, Tensor
from .variation import Variation


class Kind(StrEnum):
    INVALID_ACCESS = "invalid-access"
    MISALIGNED_ACCESS = "misaligned-access"
    HARDWARE_EXCEPTION = "hardware-exception"
    MALLOC_FREE = "malloc-free"
    LEAK = "leak"
    STREAM_ORDER = "stream-order"
    DEFAULT_STREAM = "default-stream"
    API_ERROR = "api-error"
    RACE = "race"
    BARRIER = "barrier"
    UNINITIALIZED_READ = "uninitialized-read"
    UNUSED_MEMORY = "unused-memory"
    OTHER = "other"


class Severity(StrEnum):
    ERROR = "error"
    WARNING = "warning"


@dataclass(frozen=True, slots=True)
class Frame:
    function: str | None = None
    file: str | None = None
    line: int | None = None
    module: str | None = None


Stack = tuple[Frame, ...]


@dataclass(frozen=True, slots=True)
class ApiCall:
    name: str
    error: str
    code: int


@dataclass(frozen=True, slots=True)
class Record:
    """One thing that the sanitizer reported. Stacks are innermost first."""

    kind: Kind
    severity: Severity
    message: str
    #: What tells two defects of one kind at one place apart, such as "global write".
    subtype: str = ""
    device_stack: Stack = ()
    host_stack: Stack = ()
    #: The other side of a race, whose write is in `device_stack`.
    other_access: Stack = ()
    api: ApiCall | None = None
    raw: str = field(default="", compare=False)
    access: Access = field(default_factory=Access)
    #: Only a sweep knows it, from the start-up hook.
    launch: KernelLaunch | None = None
    #: For an uninitialized read, the line of the finding's file that allocated the tensor.
    allocation_line: int | None = None
    #: Every record of a run with `--vary` has one.
    variation: Variation | None = None

    @property
    def tensor(self) -> Tensor | None:
        """The kernel's argument that the access was meant for."""
        return self.launch.tensor if self.launch else None


@dataclass(frozen=True, slots=True)
class Finding:
    """A record with its identity and its place in the user's code."""

    record: Record
    fingerprint: str
    function: str | None
    kernel: str | None
    file: str | None
    line: int | None
    #: The fingerprint of a fault that its process was let run past, and that may be its cause.
    after_fault: str | None = None
    #: For a hardware exception, whether its test failed in a try without the sanitizer.
    fails_without_sanitizer: bool | None = None
    #: The ranks that printed it, if a launcher started them and told their numbers.
    ranks: tuple[int, ...] = ()

    @property
    def site(self) -> tuple[str, str | None, int | None]:
        return self.fingerprint, self.file, self.line

    def with_ranks_of(self, other: "Finding") -> "Finding":
        return replace(self, ranks=tuple(sorted({*self.ranks, *other.ranks})))

    def or_nearer(self, repeat: "Finding") -> "Finding":
        """Take the record of a repeat at this site, if its access is nearer to a buffer.

        Threads are reported in any order, and the nearest shows best which buffer was overrun.
        Under changed sizes, the smallest change wins.
        """
        varied = self.record.variation
        other_varied = repeat.record.variation
        if varied and other_varied and varied != other_varied:
            return self._with_access_of(repeat) if other_varied.distance < varied.distance else self
        own = self.record.access
        other = repeat.record.access
        loses_argument = own.argument and not other.argument
        if loses_argument or not other.is_nearer_than(own):
            return self
        return self._with_access_of(repeat)

    def or_better_explained(self, repeat: "Finding") -> "Finding":
        """Take the record of another try at this site, if more is known of its launch."""
        if _launch_facts(repeat.record) > _launch_facts(self.record):
            return self._with_access_of(repeat)
        return self

    def _with_access_of(self, repeat: "Finding") -> "Finding":
        new = repeat.record
        record = replace(
            self.record,
            message=new.message,
            raw=new.raw,
            access=new.access,
            launch=new.launch,
            variation=new.variation,
        )
        return replace(self, record=record)


def _launch_facts(record: Record) -> int:
    """Count what is known of the launch that made a record."""
    launch = record.launch
    if launch is None:
        return 0
    facts = [record.access.argument, launch.tensor, launch.grid, *launch.constants, *launch.options]
    return sum(fact is not None for fact in facts)
