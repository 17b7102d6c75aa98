"""A finding is one record of the sanitizer, with its identity and its place in the code."""

from dataclasses import dataclass, field, replace
from enum import StrEnum

from .access import Access
from .kernel_launch import KernelLaunch


class Kind(StrEnum):
    INVALID_ACCESS = "invalid-access"
    MISALIGNED_ACCESS = "misaligned-access"
    HARDWARE_EXCEPTION = "hardware-exception"
    MALLOC_FREE = "malloc-free"
    LEAK = "leak"
    STREAM_ORDER = "stream-order"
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
    #: For an uninitialised read, the line of the finding's file that allocated the tensor.
    allocation_line: int | None = None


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

    @property
    def site(self) -> tuple[str, str | None, int | None]:
        return self.fingerprint, self.file, self.line

    def or_nearer(self, repeat: "Finding") -> "Finding":
        """Take the record of a repeat at this site, if its access is nearer to a buffer.

        Threads are reported in any order, and the nearest shows best which buffer was overrun.
        """
        old = self.record
        new = repeat.record
        if not new.access.is_nearer_than(old.access):
            return self
        if old.access.argument and not new.access.argument:
            return self
        record = replace(
            old, message=new.message, raw=new.raw, access=new.access, launch=new.launch
        )
        return replace(self, record=record)
