"""Counts the kernels that a run checked, and compares them with those of its base."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cudasan_batch.queries.history.branches import is_whole
from cudasan_batch.queries.read import coverage as stored
from cudasan_batch.queries.read.coverage import IdleTest, KernelCoverage, KernelState
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.note import NoteKind
from cudasan_batch.workers.model.wording import count, within

_KNOWN_BY_LAUNCH = "(known by launch)"
_NO_LINES = "(no line information)"

# How a kernel has changed since the base.
_NEW = "new"
_NEWLY_CHECKED = "newly checked"
_NO_LONGER_CHECKED = "no longer checked"

_JIT_NOTE = (
    "JIT kernels, and those of other libraries, are known only once launched:"
    " one that no test launches is not counted."
)
_PARTIAL_RUN_NOTE = "This is only a part of the tests, so others may launch what it did not."
_ONE_LAUNCH_NOTE = "A checked launch says nothing of a kernel's other sizes, inputs and branches."

#: Gives the names of the groups that a kernel is counted in, such as its libraries.
_Grouping = Callable[[KernelCoverage], Iterable[str]]


@dataclass(frozen=True, kw_only=True)
class KernelCount:
    """How many kernels of one library or source file one tool checked."""

    tool: str
    name: str
    checked: int
    kernels: int
    #: These two count the instances of a template as one, which is checked if any of them is.
    checked_folded: int
    kernels_folded: int
    #: How many more kernels were checked than in the base.
    change: int | None = None
    #: Whether the tests that did not run may launch kernels that no run has told of.
    may_be_more: bool = False

    def _out_of(self, checked: int, kernels: int) -> str:
        at_least = "at least " if self.may_be_more else ""
        return f"{checked:,} of {at_least}{kernels:,}"

    @property
    def ratio(self) -> str:
        return self._out_of(self.checked, self.kernels)

    @property
    def folded_ratio(self) -> str:
        return self._out_of(self.checked_folded, self.kernels_folded)

    @property
    def signed_change(self) -> str:
        return f"{self.change:+,}" if self.change else ""


@dataclass(frozen=True)
class UncheckedKernel:
    """A kernel that no tool checked."""

    kernel: str
    place: str
    libraries: Sequence[str]
    state: KernelState
    change: str | None


def _count_folded(kernels: Iterable[KernelCoverage]) -> int:
    return len({(kernel.function, kernel.file) for kernel in kernels})


def _count(kernels: Iterable[KernelCoverage], grouping: _Grouping) -> Iterator[KernelCount]:
    groups: dict[tuple[str, str], list[KernelCoverage]] = defaultdict(list)
    for kernel in kernels:
        for name in grouping(kernel):
            groups[kernel.tool, name].append(kernel)
    for (tool, name), members in sorted(groups.items()):
        checked = [kernel for kernel in members if kernel.state is KernelState.CHECKED]
        yield KernelCount(
            tool=tool,
            name=name,
            checked=len(checked),
            kernels=len(members),
            checked_folded=_count_folded(checked),
            kernels_folded=_count_folded(members),
        )


def _by_origin(kernel: KernelCoverage) -> Sequence[str]:
    return ["compiled" if kernel.libraries else _KNOWN_BY_LAUNCH]


def _by_library(kernel: KernelCoverage) -> Sequence[str]:
    return kernel.libraries or [_KNOWN_BY_LAUNCH]


def _by_file(kernel: KernelCoverage) -> Sequence[str]:
    return [kernel.file or (_NO_LINES if kernel.libraries else _KNOWN_BY_LAUNCH)]


def _describe_count(counted: KernelCount) -> str:
    what = "kernels known by launch" if counted.name == _KNOWN_BY_LAUNCH else "compiled kernels"
    details = []
    if counted.folded_ratio != counted.ratio:
        details.append(f"{counted.folded_ratio} with templates folded")
    if counted.change:
        details.append(f"{counted.signed_change} since the base")
    text = f"{counted.ratio} {what}"
    return f"{text} ({'; '.join(details)})" if details else text


class Coverage:
    """The kernels of one run, and what each tool checked of them."""

    def __init__(self, store: Store, run: RunRow) -> None:
        self._store = store
        self.run = run

    @property
    def is_published(self) -> bool:
        """A run that is live, or was killed, has its launches only in its journal."""
        return bool(self._store.catalog.runs[self.run.run_id].files)

    def _kernels_of(self, run: RunRow) -> list[KernelCoverage]:
        """Read a run's kernels, with paths that do not depend on where its checkout was."""
        kernels = stored.kernel_coverage(self._store, run.run_id)
        files = {kernel.file for kernel in kernels}
        paths = {file: within(run.root, file) if file else None for file in files}
        return [replace(kernel, file=paths[kernel.file]) for kernel in kernels]

    @cached_property
    def kernels(self) -> list[KernelCoverage]:
        own = self._kernels_of(self.run)
        return [*own, *self._kernels_left_out(own)] if self.run.filter else own

    def _kernels_left_out(self, own: Sequence[KernelCoverage]) -> Iterator[KernelCoverage]:
        """Yield the kernels of the whole suite of which a run of a part has no row.

        A run lists every compiled kernel, but only under the tools that it got to.
        """
        for tool in self.run.tools or ():
            names = {each.kernel for each in own if each.tool == tool}
            in_base = [each for each in self._base_kernels if each.tool == tool]
            compiled = [each for each in own if each.libraries]
            launched = [each for each in in_base or self._base_kernels if not each.libraries]
            missing = {
                (each.kernel, each.file, each.line): each
                for each in [*compiled, *launched]
                if each.kernel not in names
            }
            for each in missing.values():
                yield replace(each, tool=tool, state=KernelState.NOT_LAUNCHED, tests=0)

    @cached_property
    def idle_tests(self) -> list[IdleTest]:
        return stored.idle_tests(self._store, self.run.run_id)

    @cached_property
    def base(self) -> RunRow | None:
        return stored.coverage_base(self._store, self.run)

    @cached_property
    def _base_kernels(self) -> list[KernelCoverage]:
        return self._kernels_of(self.base) if self.base else []

    @cached_property
    def _base_states(self) -> dict[tuple[str, str, str | None], KernelState]:
        return {(each.tool, each.kernel, each.file): each.state for each in self._base_kernels}

    def _base_ran(self, tool: str) -> bool:
        return self.base is not None and tool in (self.base.tools or ())

    def change_of(self, kernel: KernelCoverage) -> str | None:
        if not self._base_ran(kernel.tool):
            return None
        base_state = self._base_states.get((kernel.tool, kernel.kernel, kernel.file))
        if base_state is None:
            return _NEW
        was_checked = base_state is KernelState.CHECKED
        if kernel.state is KernelState.CHECKED:
            return None if was_checked else _NEWLY_CHECKED
        # If only a part of the tests ran, the others may still launch the kernel.
        return _NO_LONGER_CHECKED if was_checked and is_whole(self.run) else None

    def _counts(self, grouping: _Grouping) -> list[KernelCount]:
        base_counts = _count(self._base_kernels, grouping)
        checked_in_base = {(each.tool, each.name): each.checked for each in base_counts}
        counts = []
        for counted in _count(self.kernels, grouping):
            if is_whole(self.run) and self._base_ran(counted.tool):
                before = checked_in_base.get((counted.tool, counted.name), 0)
                counted = replace(counted, change=counted.checked - before)
            if self.run.filter and not self.base and counted.name == _KNOWN_BY_LAUNCH:
                counted = replace(counted, may_be_more=True)
            counts.append(counted)
        return counts

    @cached_property
    def by_tool(self) -> list[KernelCount]:
        counts = self._counts(_by_origin)
        return sorted(counts, key=lambda each: (each.tool, each.name == _KNOWN_BY_LAUNCH))

    @property
    def by_library(self) -> list[KernelCount]:
        return self._counts(_by_library)

    @property
    def by_file(self) -> list[KernelCount]:
        return self._counts(_by_file)

    @cached_property
    def _unchecked(self) -> list[UncheckedKernel]:
        """The kernels that no tool checked: the repository's first, and of those the changed."""
        under_each_tool: dict[tuple[object, ...], list[KernelCoverage]] = defaultdict(list)
        for each in self.kernels:
            under_each_tool[each.kernel, each.file, each.line, *each.libraries].append(each)
        best_state_first = list(KernelState)
        unchecked = []
        for rows in under_each_tool.values():
            best = min(rows, key=lambda row: best_state_first.index(row.state))
            if best.state is KernelState.CHECKED:
                continue
            place = f"{best.file}:{best.line}" if best.file else ""
            change = next(filter(None, map(self.change_of, rows)), None)
            kernel = UncheckedKernel(best.kernel, place, best.libraries, best.state, change)
            unchecked.append(kernel)
        return sorted(unchecked, key=lambda each: (each.place.startswith("/"), not each.change))

    @property
    def unlaunched(self) -> list[UncheckedKernel]:
        return [each for each in self._unchecked if each.state is KernelState.NOT_LAUNCHED]

    @property
    def launched_unchecked(self) -> list[UncheckedKernel]:
        return [each for each in self._unchecked if each.state is not KernelState.NOT_LAUNCHED]

    @property
    def totals(self) -> list[str]:
        by_tool: dict[str, list[str]] = defaultdict(list)
        for counted in self.by_tool:
            by_tool[counted.tool].append(_describe_count(counted))
        lines = [f"{tool} checked {', and '.join(parts)}" for tool, parts in by_tool.items()]
        new_kernels = sum(1 for each in self._unchecked if each.change == _NEW)
        if new_kernels:
            lines.append(f"{count(new_kernels, 'new kernel')} unchecked")
        return lines or ["no kernel was launched"]

    @property
    def notes(self) -> list[str]:
        notes = []
        if not is_whole(self.run):
            notes.append(_PARTIAL_RUN_NOTE)
        notes += [note.sentence for note in self.run.notes_of(NoteKind.UNREADABLE_KERNELS)]
        notes += [_JIT_NOTE, _ONE_LAUNCH_NOTE]
        if self.base:
            notes.append(f"The base is run {self.base.run_id}.")
        return notes
