"""Tells the user of a test binary that runs as one test because a wrapper hides it."""

import json
import os
import re
from collections.abc import Iterator, Sequence

from cudasan_batch.workers.frameworks.capabilities import Trait
from cudasan_batch.workers.frameworks.ctest_entries import must_run_whole
from cudasan_batch.workers.frameworks.launchers import stated_ranks
from cudasan_batch.workers.frameworks.registry import detect, is_recognised, traits
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.test import Group

from .files import is_elf


def notes_on_wrappers(groups: Sequence[Group]) -> Iterator[Note]:
    """Name the first of a suite's commands that hides a test binary, and count the others."""
    wrapped = []
    for group in groups:
        if binary := _binary_behind(group):
            wrapped.append((group, binary))
    if not wrapped:
        return
    group, binary = wrapped[0]
    test = group.tests[0].name
    others = len(wrapped) - 1
    subject = f"{test} (and {others} more of {group.suite})" if others else test
    yield Note(NoteKind.UNKNOWN_WRAPPER, subject, detail=json.dumps(binary, ensure_ascii=False))

    kind = detect([binary])
    binary_comes_last = binary.endswith(group.program.argv[-1].lstrip("."))
    if binary_comes_last and Trait.APPENDS_ARGUMENTS in traits(kind):
        yield Note(NoteKind.WRAPPER_MAY_PASS_ARGUMENTS, test, detail=kind)


def _binary_behind(group: Group) -> str | None:
    """Find a test binary among a command's arguments, as in `run.sh BINARY` or `-DTEST=BINARY`."""
    program = group.program
    if Trait.IS_ONE_TEST not in traits(program.kind):
        return None
    if program.launcher or stated_ranks(program.argv) > 1:
        return None  # To name the binary would leave the ranks out.
    if must_run_whole(program.expectation, group.constraints):
        return None
    if all(test.skip or test.broken for test in group.tests):
        return None
    for word in program.argv[1:]:
        for part in (word, *re.split(r"[=;]", word)):
            path = os.path.normpath(os.path.join(program.cwd, part))
            if os.path.isfile(path) and is_elf(path) and is_recognised([path]):
                return path
    return None
