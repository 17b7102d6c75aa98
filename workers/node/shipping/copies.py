"""One sweep's copies of its suites on one node. Its workers there share them."""

import contextlib
import glob
import hashlib
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.node.held_directory import held, remove_abandoned
from cudasan_batch.workers.process.batch import Batch
from cudasan_batch.workers.suites.files import LIBRARY_PATH, FileState, KnownFiles, Loader, is_elf
from cudasan_batch.workers.suites.listing import Listing
from cudasan_batch.workers.suites.model import Source

from .cache import Cache
from .model import File, FileChunk, Manifest, Shipment, ShippingError, libraries_of

_T = TypeVar("_T")

_START = re.compile(r"""(?:^|(?<=[\s"'`=:;,(\[<>|&!@])|(?<=-[IL]))/(?!/)""")

_END = re.compile(r"""[\s"'`=:;,()\[\]<>|&\\]|$""")

_NAME_END = re.compile(f"/|{_END.pattern}")

_LONGEST_NAME = 255


def with_strings(value: _T, change: Callable[[str], str]) -> _T:
    """Changes each string with a slash in it, at any depth. What has none is not copied."""
    old: Any = value
    if type(old) is str:
        return change(old) if "/" in old else old  # type: ignore[return-value]
    new = old
    if type(old) in (tuple, list, frozenset):
        new = type(old)(with_strings(each, change) for each in old)
    elif isinstance(old, Mapping):
        new = {with_strings(k, change): with_strings(v, change) for k, v in old.items()}
    elif is_dataclass(old) and not isinstance(old, type):
        pairs = ((each.name, getattr(old, each.name)) for each in fields(old))
        changed = {n: now for n, was in pairs if was and (now := with_strings(was, change)) != was}
        new = replace(old, **changed) if changed else old
    return new  # type: ignore[no-any-return]


def _with_parents(paths: Iterable[str]) -> set[str]:
    every: set[str] = set()
    for path in paths:
        while path not in every and path != "/":
            every.add(path)
            path = os.path.dirname(path)
    return every


class Paths:
    def __init__(self, prefix: str, manifests: Iterable[Manifest]) -> None:
        self.prefix = prefix
        #: The files, and the directories that are the suites' own and not merely above them.
        self._sent: set[str] = set()
        for manifest in manifests:
            self._sent |= {*manifest.files, *manifest.directories}
            self._sent |= {os.path.dirname(path) for path in manifest.files} - {"/"}
        self._copied = _with_parents(self._sent)

    def _names_at(self, text: str, start: int) -> Iterator[int]:
        """Where the name that starts there may end, since it may hold spaces and brackets."""
        for end in _NAME_END.finditer(text, start + 1, start + 1 + _LONGEST_NAME):
            yield end.start()
            if end[0] in ("/", "\n"):
                return

    def _is_copy(self, text: str, start: int) -> bool:
        end = start
        while text[end : end + 1] == "/":
            known = [e for e in self._names_at(text, end) if text[start:e] in self._copied]
            if not known:
                break
            end = known[-1]
        if end == start:
            return False
        nearest, rest = text[start:end], _END.search(text, end)
        whole = os.path.normpath(text[start : rest.start() if rest else None])
        if whole in self._sent:
            return True
        # What was not sent is the node's if it has it, as an interpreter or a shared data set is.
        # Otherwise it may be an output, which belongs beside the copies.
        return not os.path.exists(whole) and (nearest in self._sent or not os.path.exists(nearest))

    def to_copies(self, text: str) -> str:
        return _START.sub(lambda m: self.prefix * self._is_copy(text, m.start()) + "/", text)

    def to_originals(self, text: str) -> str:
        return text.replace(self.prefix, "")


class OutputRestorer:
    """Removes a prefix from a stream, wherever its reads happen to end."""

    def __init__(self, prefix: str) -> None:
        self._prefix, self._held = prefix.encode(), b""

    def __call__(self, data: bytes) -> bytes:
        """Empty data is the end of the stream."""
        text, self._held = (self._held + data).replace(self._prefix, b""), b""
        for size in range(min(len(text), len(self._prefix) - 1) if data else 0, 0, -1):
            if text.endswith(self._prefix[:size]):
                text, self._held = text[:-size], text[-size:]
                break
        return text


def _shared_directories(manifest: Manifest) -> list[str]:
    """Of libraries. Where two builds have a library of one name, neither's directory serves all."""
    libraries = {each for file in manifest.files.values() for each in file.libraries}
    contents = defaultdict(set)
    for path, file in manifest.files.items():
        contents[os.path.basename(path)].add(file.digest)
    clashing = {os.path.dirname(p) for p in libraries if len(contents[os.path.basename(p)]) > 1}
    return sorted({os.path.dirname(path) for path in libraries} - clashing)


class Copies:
    def __init__(
        self, shipment: Shipment, environment: Mapping[str, str], known: KnownFiles
    ) -> None:
        self._environment, self._known, self._home = environment, known, shipment.home
        self._manifests, self._files = shipment.manifests, shipment.files
        self._cache, self._stack = Cache(shipment.cache), contextlib.ExitStack()
        directory = self._stack.enter_context(held(self._cache.sweeps / shipment.name))
        remove_abandoned(self._cache.sweeps.iterdir())
        self._incoming, self._ready = directory / "incoming", directory / "ready"
        self.paths = Paths(str(directory / "files"), shipment.manifests)
        self._sizes = {file.digest: file.size for file in self._files.values()}
        #: For each source that runs from here, where any of its programs may find a library.
        self._library_directories = {
            source: directories
            for manifest in shipment.manifests
            for directories in [_shared_directories(manifest)]
            for source in manifest.sources
        }

    def close(self) -> None:
        self._stack.close()

    def lacking(self) -> list[str]:
        """The digests that must be sent."""
        if self._ready.exists():
            return []
        self._incoming.mkdir(exist_ok=True)
        lacking = [d for d in self._sizes if not self._cache.take(d, self._incoming / d)]
        self._cache.make_room(sum(self._sizes[digest] for digest in lacking), self._sizes)
        return lacking

    def receive(self, parts: Sequence[FileChunk], contents: Sequence[bytes]) -> None:
        for part, content in zip(parts, contents, strict=True):
            (path := self._incoming / part.digest).touch()
            with open(path, "r+b") as file:
                file.seek(part.offset)
                file.write(content)
            if part.offset + part.size < self._sizes[part.digest]:
                continue
            if self._known.state(str(path)).digest == part.digest:
                self._cache.keep(part.digest, path)
                continue
            # Any other file may be a log that is being written.
            for original, each in self._files.items():
                if each.digest == part.digest and (each.required or is_elf(path)):
                    raise ShippingError(f"{original} has changed since the sweep began")

    def assemble(self) -> None:
        if self._ready.exists():
            return
        shutil.rmtree(self.paths.prefix, ignore_errors=True)  # What a killed worker had begun.
        for directory in {each for manifest in self._manifests for each in manifest.directories}:
            os.makedirs(self.paths.prefix + directory, exist_ok=True)
        for path, file in self._files.items():
            self._place(Path(self.paths.prefix + path), file)
        for manifest in self._manifests:
            self._check_libraries(manifest)
        self._ready.touch()
        shutil.rmtree(self._incoming)

    def _place(self, path: Path, file: File) -> None:
        """Tests may write to their data, so only programs and libraries share the cache's file."""
        content = self._incoming / file.digest
        path.parent.mkdir(parents=True, exist_ok=True)
        if (file.executable or ".so" in path.suffixes) and is_elf(content):
            os.link(content, path)
        elif file.has_paths:
            path.write_bytes(os.fsencode(self.paths.to_copies(os.fsdecode(content.read_bytes()))))
        else:
            shutil.copyfile(content, path)
        if file.executable:
            path.chmod(0o755)
        # CTest lists a program again if that is newer than its list.
        os.utime(path, ns=(file.modified_ns, file.modified_ns))

    def _check_libraries(self, manifest: Manifest) -> None:
        loader, source = Loader(self._known), min(manifest.sources)
        for path, file in manifest.files.items():
            if not (wanted := libraries_of(file, manifest.files)):
                continue
            original = Program("", (path,), manifest.cwd, manifest.loader_variables, source=source)
            copy = self.program(original)
            env = copy.environment(self._environment)
            if library := loader.wrong_library(copy.argv[0], copy.cwd, env, wanted):
                raise ShippingError(
                    f"the copy of {path} would not load the copy of {library}, since its RPATH or"
                    " the library's whole path is built into it"
                )

    def runs(self, source: int | None) -> bool:
        return source in self._library_directories

    def loading(self, program: Program) -> Program:
        """A copy's program, with the copies of its libraries in the loader's path."""
        if program.source is None or not self.runs(program.source):
            return program
        words = (os.path.normpath(os.path.join(program.cwd, word)) for word in program.argv)
        files = filter(None, (self._files.get(self.paths.to_originals(word)) for word in words))
        own = [os.path.dirname(library) for file in files for library in file.libraries]
        directories = dict.fromkeys([*own, *self._library_directories[program.source]])
        ours = [self.paths.prefix + directory for directory in directories]
        if not ours:
            return program
        if LIBRARY_PATH in program.env:
            order = [program.env[LIBRARY_PATH], *ours]
        else:
            order = [*ours, self._environment.get(LIBRARY_PATH)]
        return replace(program, env={**program.env, LIBRARY_PATH: ":".join(filter(None, order))})

    def source(self, source: Source) -> Source:
        def located(word: str) -> str:
            whole = self._home + word[1:] if word.startswith("~/") else word
            return copy if (copy := self.paths.to_copies(whole)) != whole else word

        def program(word: str) -> str:
            """One that was not sent, such as `.venv/bin/python`, is looked for on the node."""
            whole = os.path.normpath(os.path.join(source.root, word))
            is_nodes = "/" in word and located(whole) == whole and os.path.isfile(whole)
            return whole if is_nodes else word

        def matching(pattern: str) -> str:
            copies = self.paths.prefix + pattern
            return copies if glob.glob(copies, recursive=True) else pattern

        command = (*map(program, source.command[:1]), *source.command[1:])
        globs = source.libraries and tuple(map(matching, source.libraries))
        return replace(with_strings(replace(source, command=command), located), libraries=globs)

    def program(self, program: Program) -> Program:
        return self.loading(with_strings(program, self.paths.to_copies))

    def batch(self, batch: Batch) -> Batch:
        copy = with_strings(replace(batch, files={}), self.paths.to_copies)
        return replace(copy, program=self.loading(copy.program))

    def state(self, path: str) -> FileState:
        """Of a file's copy. A script that differs only in naming the copies counts as the same."""
        file = self._files.get(os.path.normpath(path))
        if not file:
            return self._known.state(self.paths.to_copies(path))
        state = self._known.state(self.paths.prefix + path)
        if file.has_paths and state.digest:
            text = Path(self.paths.prefix + path).read_bytes()
            text = text.replace(self.paths.prefix.encode(), b"")
            return replace(state, digest=hashlib.sha256(text).hexdigest())
        return state

    def listing(self, listing: Listing) -> Listing:
        """As if the submitter had made it."""
        restored = with_strings(replace(listing, files={}), self.paths.to_originals)
        files = {}
        for copy, state in listing.files.items():
            path = self.paths.to_originals(copy)
            if file := self._files.get(os.path.normpath(path)):
                listed_as = with_strings(state.listed_as, self.paths.to_originals)
                libraries = libraries_of(file, self._files)
                state = replace(file.state, libraries=libraries, listed_as=listed_as)
            files[path] = state
        return replace(restored, files=files)
