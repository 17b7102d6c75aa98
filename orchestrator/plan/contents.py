"""What the listed suites hold: their files, their tests and their kernels."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from cudasan_batch.queries.store.layout import kernel_key
from cudasan_batch.queries.store.records import KernelRow
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.sanitizer.demangle import name_of_kernel
from cudasan_batch.workers.sanitizer.kernels import Kernel
from cudasan_batch.workers.suites.files import with_libraries
from cudasan_batch.workers.suites.listing import Listing

#: With a suite's name after it, this names the digest of its test names. Stored plans have it.
_TESTS_OF = "the tests of "


def digest_of(texts: Iterable[str]) -> str:
    """Return a digest that does not depend on the order of the texts."""
    return hashlib.sha256(ascii(sorted(texts)).encode()).hexdigest()


class Contents:
    """Digests that tell whether two runs had the same suites."""

    def __init__(self) -> None:
        #: The digest of each file, and of each suite's test names.
        self.digests: dict[str, str | None] = {}
        self._tests_by_suite: dict[str, list[str]] = defaultdict(list)

    def add(self, listing: Listing) -> None:
        for path, state in with_libraries(listing.files).items():
            self.digests[path] = state.digest
        for group in listing.groups:
            self._tests_by_suite[group.suite].extend(test.name for test in group.tests)
        for suite in {group.suite for group in listing.groups}:
            self.digests[_TESTS_OF + suite] = digest_of(self._tests_by_suite[suite])

    @property
    def content(self) -> str:
        """A digest of all files and tests. It leaves out paths, which differ between runners."""
        return digest_of(str(digest) for digest in self.digests.values())

    @property
    def listing(self) -> str:
        """A digest of the names of all suites and tests."""
        suites = self._tests_by_suite
        return digest_of(f"{suite} {self.digests[_TESTS_OF + suite]}" for suite in suites)

    def changes_since(self, before: Mapping[str, str | None], all_listed: bool) -> list[str]:
        """Name what differs from `before`. A new suite counts only if `before` had `all_listed`."""
        changed = [name for name, digest in before.items() if self.digests.get(name) != digest]
        if all_listed:
            tests_of_suites = (_TESTS_OF + suite for suite in self._tests_by_suite)
            changed += [name for name in tests_of_suites if name not in before]
        return sorted(changed)


class CompiledKernels:
    """The kernels in the suites' programs and libraries."""

    def __init__(self) -> None:
        self._suites_by_binary: dict[str, set[str]] = defaultdict(set)
        self._kernels_by_binary: dict[str, list[Kernel]] = defaultdict(list)
        self._unreadable_by_cause: dict[str, set[str]] = defaultdict(set)

    def add(self, listing: Listing) -> None:
        for binary in listing.binaries:
            self._suites_by_binary[binary.name].update(binary.suites)
            self._kernels_by_binary[binary.name] += binary.kernels
            if binary.unreadable:
                self._unreadable_by_cause[binary.unreadable].add(binary.name)

    @property
    def notes(self) -> list[Note]:
        return [
            Note(NoteKind.UNREADABLE_KERNELS, names=sorted(binaries), detail=cause)
            for cause, binaries in self._unreadable_by_cause.items()
        ]

    def rows(self) -> list[KernelRow]:
        """Return one row for each kernel of each binary, however often it was compiled into it."""
        return [row for binary in self._kernels_by_binary for row in self._rows_of(binary)]

    def _rows_of(self, binary: str) -> Iterator[KernelRow]:
        suites = sorted(self._suites_by_binary[binary])
        kernels = self._kernels_by_binary[binary]
        names = {symbol: name_of_kernel(symbol) for symbol in {each.symbol for each in kernels}}
        copies_by_name = defaultdict(list)
        for kernel in kernels:
            copies_by_name[names[kernel.symbol]].append(kernel)
        for name, copies in copies_by_name.items():
            digests = {copy.digest for copy in copies if copy.digest}
            located = next((copy for copy in copies if copy.file), copies[0])
            yield KernelRow(
                kernel_key=kernel_key(name.kernel),
                kernel=name.kernel,
                function=name.function,
                symbol=located.symbol,
                library=binary,
                suites=suites,
                file=located.file,
                line=located.line,
                digest=digest_of(digests)[:16] if digests else None,
            )
