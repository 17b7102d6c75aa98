"""Says in plain words what a finding is and where it happened. Every report lays out these words.

The texts hold users' names as they are, so a report must escape them. None holds an address,
which differs from run to run and means nothing to a reader.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from cudasan_batch.workers.model.access import Miss
from cudasan_batch.workers.model.finding import Finding, Frame, Kind, Record
from cudasan_batch.workers.model.kernel_launch import Constant, KernelLaunch, Tensor
from cudasan_batch.workers.model.variation import Variation
from cudasan_batch.workers.model.wording import within
from cudasan_batch.workers.sanitizer.ownership import device_site, is_inside_pytorch, name_of
from cudasan_batch.workers.sanitizer.pytorch import python_caller, uninitialized_use

from .headlines import comma_separated, headline_of, operator_name

#: A kernel with more constants than this gets a line of its own for them.
_CONSTANTS_IN_PLACE = 4


_CAUSES = {
    Miss.WILD: (
        "The address is far from every buffer. The pointer is invalid, its offset overflowed,"
        " or its buffer was freed."
    ),
    Miss.BETWEEN_BUFFERS: (
        "No buffer is close enough to be named. The index is far out of range, or the buffer was"
        " freed."
    ),
}


@dataclass(frozen=True)
class Site:
    """A line of source to quote. Its `function` is short, and its `file` is as stored."""

    #: What happened there, such as "write". It is empty if the finding has only one site.
    label: str
    frame: Frame


@dataclass(frozen=True)
class Explanation:
    #: Such as "write past the end of `totals` (float32[1000]), at element 1008".
    headline: str
    #: Such as "in row_sums at sums.py:31, program 7 of 8, BLOCK=128". It is empty if unknown.
    place: str
    #: The finding's own line, and any other that bears on it, such as the other access of a race.
    sites: tuple[Site, ...] = ()
    #: Further sentences, each for a line of its own.
    details: tuple[str, ...] = ()


def _where(frame: Frame, root: str | None) -> str:
    """Word a frame, as in "in fill at fill.cu:12"."""
    function = f"in {frame.function}" if frame.function else ""
    source = f"at {within(root, frame.file)}:{frame.line}" if frame.file else ""
    return f"{function} {source}".strip()


def _sites(finding: Finding) -> list[Site]:
    record = finding.record
    own = Frame(finding.function, finding.file, finding.line)
    if record.allocation_line:
        return [Site("read", own), Site("allocated", replace(own, line=record.allocation_line))]
    if not record.other_access:
        return [Site("", own)]
    frames = map(device_site, (record.device_stack, record.other_access))
    return [
        Site(label, replace(frame, function=name_of(frame)))
        for label, frame in zip(record.subtype.split(" "), frames, strict=False)
    ]


def _block(record: Record, launch: KernelLaunch) -> str | None:
    """Word an access's block, as in "program 7 of 8". Like the kernel, this counts from 0."""
    block = record.access.block
    grid = launch.grid
    if not (block and grid):
        return None
    noun = "program" if launch.library == "Triton" else "block"
    axes = max((axis + 1 for axis, size in enumerate(grid) if size > 1), default=1)
    if axes == 1:
        return f"{noun} {block[0]} of {grid[0]}"
    return f"{noun} ({comma_separated(block[:axes])}) of ({comma_separated(grid[:axes])})"


def _assigned(constants: Sequence[Constant]) -> str:
    return ", ".join(f"{each.name}={each.value}" for each in constants)


def _constants_fit_in_place(launch: KernelLaunch) -> bool:
    return len(launch.constants) <= _CONSTANTS_IN_PLACE


def _place_parts(finding: Finding, sites: list[Site], root: str | None) -> Iterator[str | None]:
    for site in sites:
        yield f"{site.label} {_where(site.frame, root)}".strip()
    if finding.kernel and finding.kernel != finding.function:
        yield f"kernel {finding.kernel}"
    launch = finding.record.launch
    if launch:
        yield _block(finding.record, launch)
        if _constants_fit_in_place(launch):
            yield _assigned(launch.constants)


def _is_contiguous(tensor: Tensor) -> bool:
    return all(
        size == 1 or stride == math.prod(tensor.shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.strides, strict=False))
    )


def _index(tensor: Tensor) -> list[int]:
    """Return the element's index in a contiguous tensor. Only its first axis is out of range."""
    rest = tensor.element
    index = []
    for size in reversed(tensor.shape[1:]):
        rest, position = divmod(rest, size)
        index.append(position)
    return [rest, *reversed(index)]


def _layout(name: str, tensor: Tensor) -> Iterator[str]:
    strides = f"`{name}` has the strides ({comma_separated(tensor.strides)})"
    if not _is_contiguous(tensor):
        yield f"{strides}. The element is counted in memory, from its first."
    elif len(tensor.shape) > 1 and 0 not in tensor.shape:
        yield f"{strides}, so that element has the index [{comma_separated(_index(tensor))}]."


def _launch_details(record: Record, launch: KernelLaunch) -> Iterator[str]:
    if launch.tensor and record.access.argument:
        yield from _layout(record.access.argument, launch.tensor)
    constants = [] if _constants_fit_in_place(launch) else launch.constants
    settings = _assigned([*constants, *launch.options])
    if settings:
        yield f"It was launched with {settings}."


def _pytorch_details(record: Record, root: str | None) -> Iterator[str]:
    caller = python_caller(record)
    if uninitialized_use(record):
        yield "Look for a tensor from `torch.empty` that an earlier kernel left partly unwritten."
    elif caller:
        yield f"{operator_name(record)} was called {_where(caller, root)}."


def _size_details(variation: Variation) -> Iterator[str]:
    yield f"It came when {variation.size} was changed from {variation.old} to {variation.new}."
    if variation.values:
        yield f'To keep this case, add to parametrize("{variation.parameters}"): {variation.values}'
    if variation.fixed_data:
        yield f"The test may be at fault: {variation.fixed_data} seems made for the old size."


def _details(finding: Finding, root: str | None) -> Iterator[str]:
    record = finding.record
    if record.variation and record.variation.size:
        yield from _size_details(record.variation)
    if record.kind is Kind.DEFAULT_STREAM:
        yield "It races with the work of any other stream. Give the launch the current stream."
    if finding.fails_without_sanitizer:
        yield "The test also fails without the sanitizer."
    elif finding.fails_without_sanitizer is not None:
        yield "The test passes without the sanitizer, whose checks may be what raises this."
    if is_inside_pytorch(record):
        yield from _pytorch_details(record, root)
    if record.access.miss in _CAUSES:
        yield _CAUSES[record.access.miss]
    if record.launch:
        yield from _launch_details(record, record.launch)


def explain(finding: Finding, root: str | None = None) -> Explanation:
    """Explain a finding, such as `FindingRow.finding`. Paths under `root` are shortened."""
    sites = _sites(finding)
    return Explanation(
        headline=headline_of(finding.record),
        place=", ".join(filter(None, _place_parts(finding, sites, root))),
        sites=tuple(site for site in sites if site.frame.file),
        details=tuple(_details(finding, root)),
    )
