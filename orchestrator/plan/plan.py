"""From each suite's listing to work: what runs, under which tool, and after what."""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, field, replace

from cudasan_batch.orchestrator.settings.request import Request, Treatment
from cudasan_batch.orchestrator.settings.schema import Suite
from cudasan_batch.queries.store.records import TestId
from cudasan_batch.workers.frameworks.command import COMMAND
from cudasan_batch.workers.frameworks.ctest_entries import DISABLED
from cudasan_batch.workers.frameworks.registry import framework
from cudasan_batch.workers.model.attempt import Observation
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.test import Group, Outcome, Program, Test
from cudasan_batch.workers.suites.listing import UNLISTED, Listing

from .selection import Selection
from .work import HostAffinity, SuiteKey, Work

_LEFT_OUT = "the args for this tool leave it out"


@dataclass
class Planned:
    """What some listings add to a plan."""

    work: list[Work] = field(default_factory=list)
    #: Tests that are skipped or broken, and so need no GPU.
    settled: list[tuple[Work, str, Observation]] = field(default_factory=list)


def _under_tool(group: Group, tool: str) -> tuple[Sequence[Test], Program]:
    """Its tests and its program, as that tool's own arguments leave them."""
    if not (variant := group.variants.get(tool)):
        return group.tests, group.program
    tests = [
        test
        if test.skip or test.broken or test.own_name in variant.names
        else replace(test, broken=variant.broken, skip=None if variant.broken else _LEFT_OUT)
        for test in group.tests
    ]
    return tests, replace(group.program, argv=(*group.program.argv, *variant.args), listed=0)


def _order(work: list[Work], tools: tuple[str, ...]) -> None:
    """CTest's fixtures and DEPENDS. One tool is done with a fixture before the next sets it up."""
    users: dict[str, list[Work]] = defaultdict(list)
    entries: dict[tuple[str, str], list[Work]] = defaultdict(list)
    affinity = HostAffinity()
    for each in work:
        for name in each.constraints.fixtures:
            users[name].append(each)
            each.affinity = affinity
        for entry in set(each.group.entries.values()):
            entries[each.tool, entry].append(each)
    for each in work:
        own, tool = each.constraints, each.tool
        each.after += [other for name in own.depends for other in entries[tool, name]]
        for name in own.fixtures:
            for other in users[name]:
                same_tool = other.tool == tool and other is not each
                if same_tool and name in own.requires and name in other.constraints.sets_up:
                    each.needs.append(other)
                cleans_after = (
                    same_tool and name in own.cleans_up and name not in other.constraints.cleans_up
                )
                if cleans_after or tools.index(other.tool) < tools.index(tool):
                    each.after.append(other)
        each.after += each.needs


class Plan:
    """It grows as the suites are listed."""

    def __init__(self, request: Request, done: Container[TestId] = ()) -> None:
        self._request, self._done = request, done
        self.work: list[Work] = []
        #: Every result that the run should end with, including those that it already has.
        self.size = 0
        #: Those of the tests that are held back, and are not in the plan unless they are chosen.
        self.withheld = 0
        self._notes: dict[Note, None] = {}
        self._selection, self._listings = Selection(request), 0
        self._allowed_idle: set[str] = set()
        #: Those with a test that an override or CTest skips, that a tool's args leave out, and
        #: that runs.
        self._skipping: set[SuiteKey] = set()
        self._narrowed: set[SuiteKey] = set()
        self._running: set[SuiteKey] = set()
        self._unlisted: list[Note] = []
        self._any_selected = False

    @property
    def notes(self) -> list[Note]:
        return list(self._notes)

    def note(self, notes: Sequence[Note]) -> None:
        self._notes |= dict.fromkeys(notes)

    @property
    def skipped_on_purpose(self) -> set[SuiteKey]:
        # Arguments that leave a tool no test in any suite are more likely a mistake.
        busy = {tool for _, tool in self._running}
        return (self._skipping | {key for key in self._narrowed if key[1] in busy}) - self._running

    @property
    def exempt(self) -> set[str]:
        """Suites that may pass without exercising the GPU under any tool."""
        skipped = {suite for suite, _ in self.skipped_on_purpose}
        return self._allowed_idle | (skipped - {suite for suite, _ in self._running})

    @property
    def problems(self) -> list[Note]:
        """Once every suite has been listed."""
        # A small suite may leave a shard nothing. `merge` sees to it that some shard had a test.
        if self.size or self.withheld or (self._request.shard and self._any_selected):
            return [*self._unlisted, *self._selection.unknown_names]
        flags = self._request.flags
        globs = [f"--filter {each!r}" for each in flags.filters]
        globs += [f"--exclude {each!r}" for each in flags.exclude]
        unmatched = f"{' '.join(globs)} {'leaves' if flags.exclude else 'matches'} none"
        why = "no suite uses these tools" if self._any_selected else unmatched
        return [*self._unlisted, Note(NoteKind.NO_TESTS, detail=why)]

    def add(self, listings: Sequence[Listing]) -> Planned:
        part, together = Planned(), []
        for position, listing in enumerate(listings, 1):
            together.append(listing)
            if not listing.continues or position == len(listings):
                self._add_suite(part, together)
                together = []
        self.work += part.work
        for work in part.work:
            if work.checks.python and work.checks.omits_leaks:
                self._notes[Note(NoteKind.NO_LEAK_CHECK)] = None
        self._listings += len(listings)
        if listings and self._listings == listings[-1].total:
            self._notes |= dict.fromkeys(self._selection.notes())
            if not self.size and (unknown := self._selection.unknown_names):
                raise NotFound(unknown[0].sentence)
        return part

    def withhold(self) -> list[Work]:
        """Takes all work out of the plan."""
        work, self.work = self.work, []
        self.withheld = sum(len(each.tests) for each in work if not each.unrecorded)
        self.size -= self.withheld
        return work

    def admit(self, work: Sequence[Work]) -> None:
        """Parts of the work that was withheld."""
        results = sum(len(each.tests) for each in work if not each.unrecorded)
        self.work += work
        self.size, self.withheld = self.size + results, self.withheld - results

    def _add_suite(self, part: Planned, listings: Sequence[Listing]) -> None:
        """Several settings tables may each have a share of one suite, and of its fixtures."""
        request, first = self._request, len(part.work)
        selected = self._selection.select(listings)
        self._notes |= dict.fromkeys(note for listing, _ in selected for note in listing.notes)
        # A CTest directory's scripts and fixtures need not use the GPU if its test binaries do.
        batched = any(group.entries and group.program.kind != COMMAND for _, group in selected)
        self._any_selected |= bool(selected)
        for listing, group in self._selection.in_shard(selected):
            suite = request.suites[listing.source][1]
            script = batched and group.program.kind == COMMAND
            if script or request.setting(suite, "allow_unexercised"):
                self._allowed_idle.add(group.suite)
            tools = request.tools_of(suite)
            if group.tests[0].name == UNLISTED and not self._skip_of_unlisted(group, tools):
                cause = group.tests[0].broken
                self._unlisted.append(Note(NoteKind.UNLISTED_SUITE, group.suite, detail=cause))
            for tool in tools:
                if tool not in group.taken_tools:
                    self._add_group(part, listing, suite, group, tool)
        _order(part.work[first:], request.tools)

    def _skip_of_unlisted(self, group: Group, tools: Sequence[str]) -> str | None:
        """A suite need not be listed if none of it would run. A CTest directory holds others."""
        skips = [self._request.skip_of(group.suite, tool) for tool in tools]
        needless = skips and all(skips) and not framework(group.program.kind).names_suites
        return skips[0] if needless else None

    def _add_group(
        self, part: Planned, listing: Listing, suite: Suite, group: Group, tool: str
    ) -> None:
        request = self._request
        tests, program = _under_tool(group, tool)
        program = replace(program, env={**program.env, **request.env(suite, tool)})
        checks, gpus = request.checks_of(suite, group, tool), suite.gpus or group.constraints.gpus
        empty = Work(group, program, checks, {}, listing.files, gpus=gpus)
        alike: dict[Treatment, dict[str, Test]] = defaultdict(dict)
        fixture, again = bool(group.constraints.sets_up or group.constraints.cleans_up), False
        self.size += len(tests)
        for test, treatment in zip(tests, request.treatments(suite, group, tool), strict=True):
            skip = treatment.skip or test.skip
            if test.name == UNLISTED:
                skip = self._skip_of_unlisted(group, request.tools_of(suite))
            has_result = (tool, group.suite, test.name) in self._done
            if skip and (treatment.skip or (group.entries and skip == DISABLED)):
                self._skipping.add(empty.key)
            elif skip == _LEFT_OUT:
                self._narrowed.add(empty.key)
            if not (skip or test.broken):
                again |= has_result and fixture
                if fixture or not has_result:
                    alike[treatment][test.name] = test
                self._running.add(empty.key)
            elif skip and not has_result:
                part.settled.append((empty, test.name, Observation(Outcome.SKIPPED, reason=skip)))
            elif not has_result:
                part.settled.append((empty, test.name, Observation(unchecked_reason=test.broken)))
        for treatment, named in alike.items():
            work = replace(empty, tests=named, after=[], needs=[], unrecorded=again)
            work.isolate = treatment.isolate or framework(program.kind).isolates
            work.program = replace(program, env={**program.env, **dict(treatment.env)})
            stated = request.settings.env, suite.env, request.env(suite, tool), dict(treatment.env)
            work.stated_env = frozenset(name for env in stated for name in env)
            work.checks = replace(
                request.checks_of(suite, group, tool, treatment.sanitizer_args),
                timeout=treatment.timeout,
            )
            part.work.append(work)
