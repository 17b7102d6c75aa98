"""Which listed tests a run was asked for, and which of its globs and names found nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cudasan_batch.orchestrator.settings.request import Request
from cudasan_batch.workers.frameworks.registry import framework
from cudasan_batch.workers.model.names import matches
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.test import Group, Test, with_fixtures
from cudasan_batch.workers.suites.listing import UNLISTED, Listing


def _matches_any(group: Group, glob: str) -> bool:
    return any(matches(test.name, glob) for test in group.tests)


def _with_their_fixtures(
    listed: Sequence[tuple[Listing, Group]], picked: Sequence[tuple[Test, ...]]
) -> list[tuple[Listing, Group]]:
    constraints = [group.constraints for _, group in listed]
    chosen = with_fixtures(constraints, {i for i, tests in enumerate(picked) if tests})
    return [
        (listing, replace(group, tests=picked[index] or group.tests))
        for index, (listing, group) in enumerate(listed)
        if index in chosen
    ]


class Selection:
    def __init__(self, request: Request) -> None:
        self._request, self._flags = request, request.flags
        self._idle_filters = list(request.flags.filters)
        self._idle_overrides = {
            number: each
            for number, each in enumerate(request.settings.override, 1)
            if each.tool in (None, *request.tools)
        }
        self._suites: set[str] = set()
        #: Whether some test could not be listed, and so may have matched anything.
        self._blind = False
        #: The same for the names of suites, if a CTest directory could not be listed.
        self._blind_to_names = False

    def _wants(self, test: Test) -> bool:
        filters = self._flags.filters
        if test.name != UNLISTED and any(matches(test.name, g) for g in self._flags.exclude):
            return False
        # What could not be listed may well have matched.
        return bool(test.broken) or not filters or any(matches(test.name, g) for g in filters)

    def _picked(self, group: Group, only: Sequence[str]) -> tuple[Test, ...]:
        unlisted_directory = framework(group.program.kind).names_suites
        self._blind_to_names |= unlisted_directory
        if only and group.suite not in only and not unlisted_directory:
            return ()
        self._note(group)
        if self._flags.filters or self._flags.exclude:
            return tuple(filter(self._wants, group.tests))
        return group.tests

    def _note(self, group: Group) -> None:
        self._suites.add(group.suite)
        self._blind |= any(test.name == UNLISTED for test in group.tests[:1])
        self._idle_filters = [g for g in self._idle_filters if not _matches_any(group, g)]
        self._idle_overrides = {
            number: each
            for number, each in self._idle_overrides.items()
            if not (matches(group.suite, each.suite) and _matches_any(group, each.test))
        }

    def select(self, listings: Sequence[Listing]) -> list[tuple[Listing, Group]]:
        """The wanted tests of one suite's listings, with the fixtures that they need."""
        listed = [(listing, group) for listing in listings for group in listing.groups]
        picked = [self._picked(g, self._request.choice.only(each.source)) for each, g in listed]
        return _with_their_fixtures(listed, picked)

    def in_shard(self, selected: list[tuple[Listing, Group]]) -> list[tuple[Listing, Group]]:
        """Every shard has the fixtures that it needs, and fails for what cannot be listed."""
        if not (shard := self._request.shard):
            return selected
        picked = [
            tuple(t for t in group.tests if t.name == UNLISTED or shard.holds(group.suite, t.name))
            for _, group in selected
        ]
        return _with_their_fixtures(selected, picked)

    @property
    def unknown_names(self) -> list[Note]:
        return [
            Note(NoteKind.UNKNOWN_SUITE, name)
            for name in self._request.choice.names
            if name not in self._suites and not self._blind_to_names
        ]

    def notes(self) -> Iterator[Note]:
        """Once every suite has been listed."""
        if self._blind:
            return
        for glob in self._idle_filters if len(self._flags.filters) > 1 else ():
            yield Note(NoteKind.UNUSED_FILTER, glob)
        for number, each in self._idle_overrides.items():
            # It may be meant for a suite that this run does not include.
            meant_here = each.suite != "*" and any(matches(s, each.suite) for s in self._suites)
            if meant_here or self._request.lists_everything:
                globs = f"suite = {each.suite!r}, test = {each.test!r}"
                yield Note(NoteKind.UNUSED_OVERRIDE, globs, number=number)
