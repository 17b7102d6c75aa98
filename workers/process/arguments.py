"""Finds the launch that made a record, and the argument that its address belongs to.

Kernels run asynchronously and addresses are used again, so any of a kernel's recent launches may be
the one. A fact is given only if all launches that fit the record agree on it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import TypeVar

from cudasan_batch.workers.model.access import Access, Allocation, Miss
from cudasan_batch.workers.model.finding import Finding, Kind, Record
from cudasan_batch.workers.model.kernel_launch import Constant, KernelLaunch, Tensor
from cudasan_batch.workers.model.names import base_name
from cudasan_batch.workers.python.recent_launches import NotedLaunch, NotedTensor, RecentLaunches
from cudasan_batch.workers.python.triton_source import variables_behind
from cudasan_batch.workers.sanitizer.accesses import ADDRESS_SPACE, is_within_reach, measured_from
from cudasan_batch.workers.sanitizer.demangle import name_of_kernel

_T = TypeVar("_T")

#: A far overrun of one buffer seldom lands this close to another by chance.
_CLOSE_BYTES = 4096


def _agreed(values: Iterable[_T]) -> _T | None:
    distinct = set(values)
    return distinct.pop() if len(distinct) == 1 else None


def _shared(lists: Sequence[Sequence[Constant]]) -> tuple[Constant, ...]:
    return tuple(each for each in lists[0] if all(each in other for other in lists))


def _gap(address: int, buffer: Allocation) -> int:
    return max(buffer.start - address, address - buffer.end + 1, 0)


def _could_exist(buffer: Allocation, access: Access) -> bool:
    """Tell whether a buffer can have been allocated when a kernel made an access outside it.

    The sanitizer names the nearest allocation only when it reports. By then, the host may have
    freed a nearer one in stream order, as it does with a temporary tensor.
    """
    nearest = access.nearest
    if buffer == nearest:
        return True
    address = access.address or 0
    holds_access = buffer.start <= address and address + (access.size or 1) <= buffer.end
    overlaps = nearest is not None and buffer.start < nearest.end and nearest.start < buffer.end
    return not (holds_access or overlaps)


def _missed(tensors: Sequence[NotedTensor], access: Access, padding: int) -> list[NotedTensor]:
    """Return the tensors that an access which is out of bounds may have been meant for."""
    address = access.address or 0
    if access.miss is Miss.NULL:
        return [each for each in tensors if each.address == 0]
    existing = [each for each in tensors if _could_exist(each.storage, access)]
    close = [each for each in existing if _gap(address, each.storage) <= _CLOSE_BYTES]
    reached = [
        each for each in close or existing if is_within_reach(address, each.storage, padding)
    ]
    # An index that is wrong by a row or a batch can take an access past the padding of its buffer.
    overrun_from_afar = [
        each
        for each in existing
        if each not in reached and 0 <= address - each.storage.end < each.storage.size
    ]
    return [] if overrun_from_afar and not close else reached


def _fitting(tensors: Sequence[NotedTensor], record: Record, padding: int) -> list[NotedTensor]:
    """Return the tensors that the address of a record bears out."""
    access = record.access
    if access.address is None or not record.subtype.startswith("global"):
        return []
    if record.kind is Kind.INVALID_ACCESS:
        return _missed(tensors, access, padding) if access.miss else []
    return [
        each
        for each in tensors
        if _gap(access.address, each.storage) == 0 and access.nearest in (None, each.storage)
    ]


def _has_block(launch: NotedLaunch, block: Sequence[int] | None) -> bool:
    return all(index < size for index, size in zip(block or (), launch.grid, strict=False))


def _described(tensor: NotedTensor, access: Access) -> Tensor:
    first_bad_byte = tensor.storage.end if access.miss is Miss.ACROSS_END else access.address or 0
    if access.miss is Miss.NULL and first_bad_byte > ADDRESS_SPACE // 2:
        first_bad_byte -= ADDRESS_SPACE  # A negative offset has wrapped around.
    return Tensor(
        dtype=tensor.dtype,
        shape=tensor.shape,
        strides=tensor.strides,
        element=(first_bad_byte - tensor.address) // tensor.element_bytes,
    )


def _in_buffer(record: Record, buffer: Allocation | None) -> Access:
    """Measure an access from an argument's buffer, which may not be the nearest one."""
    access = record.access
    if buffer is None or access.address is None or access.miss is Miss.NULL:
        return access
    if record.kind is Kind.INVALID_ACCESS:
        return measured_from(access, access.address, buffer)
    return replace(access, buffer_size=buffer.size)


class _Source:
    """Reads which arguments the line of one finding may access."""

    def __init__(self, finding: Finding) -> None:
        self._finding = finding
        self._variables_in = cache(self._read)

    def _read(self, file: str | None) -> set[str] | None:
        finding = self._finding
        direction = finding.record.access.direction
        if not (file and finding.file and finding.line and finding.kernel and direction):
            return None
        if base_name(file) != base_name(finding.file):
            return None
        return variables_behind(file, finding.kernel, finding.line, direction)

    def possible_tensors(self, launch: NotedLaunch) -> list[NotedTensor]:
        variables = self._variables_in(launch.file) or ()
        # If it names none, the pointer may have been loaded from memory, and be any of them.
        return [each for each in launch.tensors if each.name in variables] or list(launch.tensors)


def with_launch(finding: Finding, launches: Sequence[NotedLaunch], padding: int) -> Finding:
    """Add what these launches of a finding's kernel tell of it."""
    record = finding.record
    access = record.access
    launches = [each for each in launches if _has_block(each, access.block)]
    if not launches:
        return finding
    source = _Source(finding)
    matches = [
        (launch, tensor)
        for launch in launches
        for tensor in _fitting(source.possible_tensors(launch), record, padding)
    ]
    tensors = [tensor for _, tensor in matches]
    if matches:
        launches = [launch for launch, _ in matches]
        access = _in_buffer(record, _agreed(each.storage for each in tensors))
        access = replace(access, argument=_agreed(each.name for each in tensors))
    elif access.distance is not None and _is_argument(access.nearest, launches):
        # The nearest buffer is an argument that this access cannot be shown to be meant for.
        access = replace(access, miss=Miss.BETWEEN_BUFFERS, distance=None, buffer_size=None)
    described = [_described(each, access) for each in tensors if access.argument]
    launch = KernelLaunch(
        library=launches[0].library,
        grid=_agreed(each.grid for each in launches),
        constants=_shared([each.constants for each in launches]),
        options=_shared([each.options for each in launches]),
        tensor=_agreed(described),
    )
    return replace(finding, record=replace(record, access=access, launch=launch))


def _is_argument(buffer: Allocation | None, launches: Sequence[NotedLaunch]) -> bool:
    return any(each.storage == buffer for launch in launches for each in launch.tensors)


class LaunchFinder:
    """Completes the findings of one process from the launches in its scratch directory."""

    def __init__(self, scratch: Path, padding: int) -> None:
        self.launches = RecentLaunches(scratch)
        self._padding = padding
        self._test: str | None = None
        #: The parser repeats one object for a whole flood. Each is kept here by its `id`, together
        #: with its completion.
        self._completed: dict[int, tuple[Finding, Finding]] = {}

    def complete(self, finding: Finding, test: str | None) -> Finding:
        if not finding.record.device_stack:
            return finding
        if test != self._test:
            self._test = test
            self._completed.clear()
        if id(finding) not in self._completed:
            completed = with_launch(finding, self._launches_behind(finding), self._padding)
            self._completed[id(finding)] = finding, completed
        _, completed = self._completed[id(finding)]
        return completed

    def _launches_behind(self, finding: Finding) -> list[NotedLaunch]:
        # The only frame of a race's side is often its kernel.
        kernel = finding.kernel or finding.function
        if not kernel:
            return []
        _, _, last_name = kernel.rpartition("::")
        noted = self.launches.holding(last_name)
        launches = [each for each in noted if name_of_kernel(each.symbol).function == kernel]
        in_test = [each for each in launches if each.test == self._test]
        # The start-up hook is told the names of pytest's tests only.
        return in_test or [each for each in launches if each.test is None]
