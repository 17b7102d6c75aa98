"""What every report says of the kernels that a run checked."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from cudasan_batch.queries.history.branches import is_whole
from cudasan_batch.queries.read import coverage
from cudasan_batch.queries.read.coverage import IdleTest, KernelCoverage, KernelState
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.wording import count, within

ONCE_LAUNCHED = "(known by launch)"
NO_LINES = "(no line information)"
NEW, NEWLY_CHECKED, NO_LONGER_CHECKED = "new", "newly checked", "no longer checked"
_JIT = (
    "JIT kernels, and those of other libraries, are known only once launched:"
    " one that no test launches is not counted."
)
_PART = "This is only a part of the tests, so others may launch what it did not."
_ONE_LAUNCH = "A checked launch says nothing of a kernel's other sizes, inputs and branches."


@dataclass(frozen=True)
class Share:
    """The kernels of one library or source file under one tool."""

    tool: str
    name: str
    checked: int
    kernels: int
    #: With the instances of a template as one, which is checked if any of them is.
    checked_folded: int
    kernels_folded: int
    #: In the checked kernels since the base.
    change: int | None = None

    @property
    def apart(self) -> str:
        return f"{self.checked:,} of {self.kernels:,}"

    @property
    def folded(self) -> str:
        return f"{self.checked_folded:,} of {self.kernels_folded:,}"

    @property
    def signed_change(self) -> str:
        return f"{self.change:+,}" if self.change else ""


@dataclass(frozen=True)
class Gap:
    """A kernel that no tool checked."""

    kernel: str
    place: str
    libraries: Sequence[str]
    state: KernelState
    change: str | None


def _shares(
    kernels: Iterable[KernelCoverage], names: Callable[[KernelCoverage], Iterable[str]]
) -> Iterator[Share]:
    groups: dict[tuple[str, str], list[KernelCoverage]] = defaultdict(list)
    for each in kernels:
        for name in names(each):
            groups[each.tool, name].append(each)
    for key, members in sorted(groups.items()):
        checked = [each for each in members if each.state is KernelState.CHECKED]
        folded = (len({(k.function, k.file) for k in part}) for part in (checked, members))
        yield Share(*key, len(checked), len(members), *folded)


def _origin(kernel: KernelCoverage) -> list[str]:
    return ["compiled" if kernel.libraries else ONCE_LAUNCHED]


def _library(kernel: KernelCoverage) -> Sequence[str]:
    return kernel.libraries or [ONCE_LAUNCHED]


def _file(kernel: KernelCoverage) -> list[str]:
    return [kernel.file or (NO_LINES if kernel.libraries else ONCE_LAUNCHED)]


@dataclass
class Coverage:
    store: Store
    run: RunRow

    @property
    def published(self) -> bool:
        """A run that is live, or was killed, has its launches only in its journal."""
        return bool(self.store.catalog.runs[self.run.run_id].files)

    def _of(self, run: RunRow) -> list[KernelCoverage]:
        """With paths that do not depend on where the checkout was."""
        kernels = coverage.kernel_coverage(self.store, run.run_id)
        paths = {file: within(run.root, file) for file in {k.file for k in kernels} if file}
        return [replace(each, file=paths.get(each.file or "")) for each in kernels]

    @cached_property
    def kernels(self) -> list[KernelCoverage]:
        return self._of(self.run)

    @cached_property
    def idle_tests(self) -> list[IdleTest]:
        return coverage.idle_tests(self.store, self.run.run_id)

    @cached_property
    def base(self) -> RunRow | None:
        return coverage.coverage_base(self.store, self.run)

    @cached_property
    def _before(self) -> list[KernelCoverage]:
        return self._of(self.base) if self.base else []

    @cached_property
    def _checked_before(self) -> dict[tuple[str, str, str | None], bool]:
        return {(k.tool, k.kernel, k.file): k.state is KernelState.CHECKED for k in self._before}

    def _comparable(self, tool: str) -> bool:
        return bool(self.base and tool in (self.base.tools or ()))

    def change_of(self, kernel: KernelCoverage) -> str | None:
        """A part of the tests tells nothing by what it leaves unchecked."""
        if not self._comparable(kernel.tool):
            return None
        before = self._checked_before.get((kernel.tool, kernel.kernel, kernel.file))
        if before is None:
            return NEW
        if kernel.state is KernelState.CHECKED:
            return None if before else NEWLY_CHECKED
        return NO_LONGER_CHECKED if before and is_whole(self.run) else None

    def _by(self, names: Callable[[KernelCoverage], Iterable[str]]) -> list[Share]:
        before = {(each.tool, each.name): each.checked for each in _shares(self._before, names)}
        return [
            replace(each, change=each.checked - before.get((each.tool, each.name), 0))
            if is_whole(self.run) and self._comparable(each.tool)
            else each
            for each in _shares(self.kernels, names)
        ]

    @cached_property
    def by_tool(self) -> list[Share]:
        return sorted(self._by(_origin), key=lambda each: (each.tool, each.name == ONCE_LAUNCHED))

    @property
    def by_library(self) -> list[Share]:
        return self._by(_library)

    @property
    def by_file(self) -> list[Share]:
        return self._by(_file)

    @cached_property
    def gaps(self) -> list[Gap]:
        """The repository's own come before those of installed headers, and changed ones first."""
        alike: dict[tuple[object, ...], list[KernelCoverage]] = defaultdict(list)
        for each in self.kernels:
            alike[each.kernel, each.file, each.line, *each.libraries].append(each)
        gaps = []
        for same in alike.values():
            best = min(same, key=lambda each: list(KernelState).index(each.state))
            if best.state is not KernelState.CHECKED:
                place = f"{best.file}:{best.line}" if best.file else ""
                change = next(filter(None, map(self.change_of, same)), None)
                gaps.append(Gap(best.kernel, place, best.libraries, best.state, change))
        return sorted(gaps, key=lambda gap: (gap.place.startswith("/"), not gap.change))

    @property
    def unlaunched(self) -> list[Gap]:
        return [gap for gap in self.gaps if gap.state is KernelState.NOT_LAUNCHED]

    @property
    def launched_unchecked(self) -> list[Gap]:
        return [gap for gap in self.gaps if gap.state is not KernelState.NOT_LAUNCHED]

    @property
    def unlaunched_title(self) -> str:
        return f"Kernels that no test {'' if is_whole(self.run) else 'of this part '}launched"

    @property
    def totals(self) -> list[str]:
        parts: dict[str, list[str]] = defaultdict(list)
        for each in self.by_tool:
            what = "kernels known by launch" if each.name == ONCE_LAUNCHED else "compiled kernels"
            details = [f"{each.folded} with templates folded"] * (each.folded != each.apart)
            details += [f"{each.signed_change} since the base"] * bool(each.change)
            more = f" ({'; '.join(details)})" if details else ""
            parts[each.tool].append(f"{each.apart} {what}{more}")
        lines = [f"{tool} checked {', and '.join(each)}" for tool, each in parts.items()]
        if new := sum(gap.change == NEW for gap in self.gaps):
            lines.append(f"{count(new, 'new kernel')} not checked")
        return lines or ["no kernel was launched"]

    @property
    def notes(self) -> list[str]:
        base = [f"The base is run {self.base.run_id}."] if self.base else []
        unread = [note for note in self.run.notes or () if note.startswith("The kernels in ")]
        return [*[_PART] * (not is_whole(self.run)), *unread, _JIT, _ONE_LAUNCH, *base]
