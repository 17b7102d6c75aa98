"""What the listed suites hold: their files, their tests and their kernels."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Mapping

from cudasan_batch.queries.store.layout import kernel_key
from cudasan_batch.queries.store.records import KernelRow
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.sanitizer.demangle import name_of_kernel
from cudasan_batch.workers.sanitizer.kernels import Kernel
from cudasan_batch.workers.suites.files import with_libraries
from cudasan_batch.workers.suites.listing import Listing

_TESTS = "the tests of "


def digest_of(parts: Iterable[str]) -> str:
    return hashlib.sha256(ascii(sorted(parts)).encode()).hexdigest()


class Contents:
    def __init__(self) -> None:
        self.digests: dict[str, str | None] = {}
        self._names: dict[str, list[str]] = defaultdict(list)

    def add(self, listing: Listing) -> None:
        files = with_libraries(listing.files)
        self.digests |= {path: state.digest for path, state in files.items()}
        for group in listing.groups:
            self._names[group.suite] += (test.name for test in group.tests)
        for suite in {group.suite for group in listing.groups}:
            self.digests[_TESTS + suite] = digest_of(self._names[suite])

    @property
    def content(self) -> str:
        """Without the files' paths, which differ from one runner to the next."""
        return digest_of(map(str, self.digests.values()))

    @property
    def listing(self) -> str:
        return digest_of(f"{name} {self.digests[_TESTS + name]}" for name in self._names)

    def changes_since(self, before: Mapping[str, str | None], all_listed: bool) -> list[str]:
        """If not all suites had been listed before, a further one is no change."""
        changed = [name for name, digest in before.items() if self.digests.get(name) != digest]
        added = [name for name in self.digests.keys() - before if name.startswith(_TESTS)]
        return sorted(changed + added * all_listed)


class CompiledKernels:
    def __init__(self) -> None:
        self._suites: dict[str, set[str]] = defaultdict(set)
        self._kernels: dict[str, list[Kernel]] = defaultdict(list)
        #: For each cause, the files that could not be read.
        self._unreadable: dict[str, set[str]] = defaultdict(set)

    def add(self, listing: Listing) -> None:
        for binary in listing.binaries:
            self._suites[binary.name].update(binary.suites)
            self._kernels[binary.name] += binary.kernels
            if binary.unreadable:
                self._unreadable[binary.unreadable].add(binary.name)

    @property
    def notes(self) -> list[Note]:
        return [
            Note(NoteKind.UNREADABLE_KERNELS, names=sorted(files), detail=cause)
            for cause, files in self._unreadable.items()
        ]

    def rows(self) -> list[KernelRow]:
        """One for each file and name, whatever its architectures and object files."""
        rows = []
        for library, kernels in self._kernels.items():
            suites, alike = sorted(self._suites[library]), defaultdict(list)
            names = {symbol: name_of_kernel(symbol) for symbol in {k.symbol for k in kernels}}
            for each in kernels:
                alike[names[each.symbol]].append(each)
            for (kernel, function), same in alike.items():
                digests = {each.digest for each in same if each.digest}
                placed = next((each for each in same if each.file), same[0])
                row = KernelRow(
                    kernel_key=kernel_key(kernel),
                    kernel=kernel,
                    function=function,
                    symbol=placed.symbol,
                    library=library,
                    suites=suites,
                    file=placed.file,
                    line=placed.line,
                    digest=digest_of(digests)[:16] if digests else None,
                )
                rows.append(row)
        return rows
