"""Lists a program again with each tool's own arguments, since those may change its tests."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from cudasan_batch.workers.frameworks.base import LISTING_THREADS, ListRequest
from cudasan_batch.workers.frameworks.capabilities import Trait
from cudasan_batch.workers.frameworks.registry import framework, is_recognised, traits
from cudasan_batch.workers.model.errors import Unlistable
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.test import Group, Program, Variant


def with_variants(
    groups: Sequence[Group], request: ListRequest, tool_args: Mapping[str, tuple[str, ...]]
) -> list[Group]:
    """Fill in `Group.variants`. A program is listed once for each distinct set of arguments."""
    if not tool_args:
        return list(groups)
    programs = {repr(group.program): group.program for group in groups if _takes_arguments(group)}
    with ThreadPoolExecutor(LISTING_THREADS) as pool:
        jobs = {
            (key, args): pool.submit(_list_variant, request, program, args)
            for key, program in programs.items()
            for args in set(tool_args.values())
        }
    variants = {
        key: {tool: jobs[key, args].result() for tool, args in tool_args.items()}
        for key in programs
    }
    return [replace(group, variants=variants.get(repr(group.program), {})) for group in groups]


def notes_on_added_tests(groups: Sequence[Group]) -> Iterator[Note]:
    """Name a test that a suite has only when it is given a tool's arguments."""
    # A CTest entry selects from its binary, so there the other cases are no surprise.
    if not groups or groups[0].entries:
        return
    known = {test.own_name for group in groups for test in group.tests}
    for tool, variant in groups[0].variants.items():
        added = variant.names - known
        if added:
            yield Note(NoteKind.ARGUMENTS_ADD_TESTS, groups[0].suite, [min(added)], detail=tool)


def _takes_arguments(group: Group) -> bool:
    if all(test.broken for test in group.tests):
        return False
    if not group.entries:
        return True
    # Of a CTest directory's entries, only test binaries get them. A script would not know them.
    program = group.program
    return Trait.IS_ONE_TEST not in traits(program.kind) and is_recognised(program.argv[:1])


def _list_variant(request: ListRequest, program: Program, args: tuple[str, ...]) -> Variant:
    request = replace(request, program=program.with_arguments(*args))
    try:
        groups = framework(program.kind).list_groups(request)
    except Unlistable as error:
        return Variant(args, broken=str(error))
    names = frozenset(test.own_name for group in groups for test in group.tests)
    return Variant(args, names)
