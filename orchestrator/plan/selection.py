"""Which listed tests a run was asked for, and which of its globs and names found nothing."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from cudasan_batch.orchestrator.settings.resolved import ResolvedSettings
from cudasan_batch.workers.frameworks.capabilities import Trait
from cudasan_batch.workers.frameworks.registry import traits
from cudasan_batch.workers.model.names import matches
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.test import Group, Test, with_fixtures
from cudasan_batch.workers.suites.listing import UNLISTED, Listing
from cudasan_batch.workers.suites.masking import masked_groups

#: A group of tests, and the listing that it came from.
ListedGroup = tuple[Listing, Group]


def _has_match(group: Group, glob: str) -> bool:
    return any(matches(test.name, glob) for test in group.tests)


def _with_their_fixtures(
    listed: Sequence[ListedGroup], picked: Sequence[tuple[Test, ...]]
) -> list[tuple[Listing, Group, Group]]:
    """Cut each group down to its picked tests, but keep the fixtures that those tests need.

    Each group that is kept is followed by the whole one.
    """
    constraints = [group.constraints for _, group in listed]
    with_picked_tests = {index for index, tests in enumerate(picked) if tests}
    needed = with_fixtures(constraints, with_picked_tests)
    return [
        (listing, replace(group, tests=picked[index] or group.tests), group)
        for index, (listing, group) in enumerate(listed)
        if index in needed
    ]


class Selection:
    def __init__(self, request: ResolvedSettings) -> None:
        self._request = request
        self._filters = request.secrets.masked(request.flags.filters)
        self._excluded = request.secrets.masked(request.flags.exclude)
        self._unused_filters = list(self._filters)
        self._unused_overrides = {
            number: override
            for number, override in enumerate(request.settings.override, 1)
            if override.tool in ("all", *request.tools)
        }
        self._suites_seen: set[str] = set()
        #: Whether a suite could not be listed, so that any glob may have matched its tests.
        self._has_unlisted_tests = False
        #: Whether a directory of suites could not be listed, so that it may hold any suite.
        self._has_unlisted_suites = False

    def select(self, listings: Sequence[Listing]) -> list[ListedGroup]:
        """Return the wanted tests of one suite's listings, with the fixtures that they need."""
        # The worker that listed them may not know all of the driver's secrets.
        listed = [
            (listing, group)
            for listing in listings
            for group in masked_groups(listing.groups, self._request.secrets)
        ]
        picked = [self._pick(listing, group) for listing, group in listed]
        return [(listing, group) for listing, group, _ in _with_their_fixtures(listed, picked)]

    def _pick(self, listing: Listing, group: Group) -> tuple[Test, ...]:
        named_suites = self._request.secrets.masked(self._request.choice.only(listing.source))
        # Once such a directory has been listed, its groups have the kinds of its programs.
        is_unlisted_directory = Trait.NAMES_SUITES in traits(group.program.kind)
        if is_unlisted_directory:
            self._has_unlisted_suites = True
        elif named_suites and group.suite not in named_suites:
            return ()
        self._record_matches(group)
        if self._filters or self._excluded:
            return tuple(filter(self._is_wanted, group.tests))
        return group.tests

    def _is_wanted(self, test: Test) -> bool:
        if test.name != UNLISTED and any(matches(test.name, glob) for glob in self._excluded):
            return False
        if test.broken:  # What could not be listed may well have matched.
            return True
        return not self._filters or any(matches(test.name, glob) for glob in self._filters)

    def _record_matches(self, group: Group) -> None:
        self._suites_seen.add(group.suite)
        if group.tests and group.tests[0].name == UNLISTED:
            self._has_unlisted_tests = True
        self._unused_filters = [
            glob for glob in self._unused_filters if not _has_match(group, glob)
        ]
        self._unused_overrides = {
            number: override
            for number, override in self._unused_overrides.items()
            if not (matches(group.suite, override.suite) and _has_match(group, override.test))
        }

    def in_shard(self, selected: list[ListedGroup]) -> list[tuple[Listing, Group, Group]]:
        """Return this shard's tests, with their fixtures and whatever could not be listed.

        Each group is followed by the whole one that it was cut from.
        """
        shard = self._request.shard
        if not shard:
            return [(listing, group, group) for listing, group in selected]
        picked = []
        for _, group in selected:
            held = (
                test
                for test in group.tests
                if test.name == UNLISTED or shard.holds(group.suite, test.name)
            )
            picked.append(tuple(held))
        return _with_their_fixtures(selected, picked)

    @property
    def unknown_names(self) -> list[Note]:
        if self._has_unlisted_suites:
            return []
        names = self._request.secrets.masked(self._request.choice.names)
        return [
            Note(NoteKind.UNKNOWN_SUITE, name) for name in names if name not in self._suites_seen
        ]

    def notes(self) -> Iterator[Note]:
        """Yield a note for each glob that matched nothing. Ask once every suite has been listed."""
        if self._has_unlisted_tests:
            return
        if len(self._filters) > 1:  # A single unused filter leaves no test, which is a problem.
            for glob in self._unused_filters:
                yield Note(NoteKind.UNUSED_FILTER, glob)
        for number, override in self._unused_overrides.items():
            # In a run of some suites, an override may be meant for one of the others.
            if self._request.lists_everything or self._names_a_seen_suite(override.suite):
                globs = f"suite = {override.suite!r}, test = {override.test!r}"
                yield Note(NoteKind.UNUSED_OVERRIDE, globs, number=number)

    def _names_a_seen_suite(self, glob: str) -> bool:
        return glob != "*" and any(matches(suite, glob) for suite in self._suites_seen)
