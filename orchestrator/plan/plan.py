"""From each suite's listing to work: what runs, under which tool, and after what."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from cudasan_batch.orchestrator.settings.resolved import ResolvedSettings
from cudasan_batch.orchestrator.settings.schema import Suite
from cudasan_batch.orchestrator.settings.treatments import Treatment, skip_of, treatments_of
from cudasan_batch.queries.store.records import TestId
from cudasan_batch.workers.frameworks.capabilities import Trait
from cudasan_batch.workers.frameworks.registry import traits
from cudasan_batch.workers.model.attempt import Observation
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.test import Group, Outcome, Test
from cudasan_batch.workers.suites.listing import UNLISTED, Listing
from cudasan_batch.workers.vary.modes import plugin_arguments

from .selection import Selection
from .work import SuiteKey, Work, set_order

_LEFT_OUT = "the args for this tool leave it out"
_IS_A_CHILD = "check_children = false would leave nothing checked, since a shell or lit starts it"
_WITHOUT_CHILDREN = ("target-processes", "application-only")


@dataclass
class Planned:
    """What some listings add to a plan."""

    work: list[Work] = field(default_factory=list)
    #: The tests that are skipped or broken, and so need no GPU.
    settled: list[tuple[Work, str, Observation]] = field(default_factory=list)


def _by_suite(listings: Sequence[Listing]) -> Iterator[list[Listing]]:
    """Yield each suite's listings together. Several settings tables may share one suite."""
    together: list[Listing] = []
    for listing in listings:
        together.append(listing)
        if not listing.continues:
            yield together
            together = []
    if together:
        yield together


def _is_one_test(group: Group) -> bool:
    return Trait.IS_ONE_TEST in traits(group.program.kind)


def _runs_tests_as_children(group: Group) -> bool:
    kinds = {Trait.IS_ONE_TEST, Trait.ISOLATES, Trait.RUNS_TESTS_IN_PARALLEL}
    return not kinds.isdisjoint(traits(group.program.kind))


def _constrained(group: Group, treatment: Treatment) -> Group:
    if treatment.alone is None and not treatment.locks:
        return group
    own = group.constraints
    serial = own.serial if treatment.alone is None else treatment.alone
    constraints = replace(own, serial=serial, locks=own.locks + treatment.locks)
    return replace(group, constraints=constraints)


def _results_of(work: Sequence[Work]) -> int:
    return sum(len(each.tests) for each in work if not each.unrecorded)


class Plan:
    """The work of a run. The plan grows as the suites are listed."""

    def __init__(self, request: ResolvedSettings, done: Container[TestId] = ()) -> None:
        self._request = request
        self._done = done
        self.work: list[Work] = []
        #: How many results the run should end with, including those that it already has.
        self.size = 0
        #: How many more it would have if all of the withheld tests were admitted.
        self.withheld = 0
        self._selection = Selection(request)
        self._candidates_added = 0
        #: The indices of the CTest directories of which a test binary has been selected.
        self._with_test_binaries: set[int] = set()
        self._any_selected = False
        self._notes: dict[Note, None] = {}
        self._listing_problems: list[Note] = []
        self._allowed_idle: set[str] = set()
        #: The suites and tools with a test that an override or CTest skips.
        self._with_stated_skips: set[SuiteKey] = set()
        #: The suites and tools with a test that the tool's args leave out.
        self._with_tests_left_out: set[SuiteKey] = set()
        #: The suites and tools with a test that runs.
        self._with_tests_to_run: set[SuiteKey] = set()

    @property
    def notes(self) -> list[Note]:
        return list(self._notes)

    def note(self, notes: Iterable[Note]) -> None:
        self._notes |= dict.fromkeys(notes)

    @property
    def skipped_on_purpose(self) -> set[SuiteKey]:
        """The suites and tools that have no test to run, because the user said so."""
        # Arguments that leave a tool no test in any suite are more likely a mistake.
        tools_in_use = {tool for _, tool in self._with_tests_to_run}
        left_out = {
            (suite, tool) for suite, tool in self._with_tests_left_out if tool in tools_in_use
        }
        return (self._with_stated_skips | left_out) - self._with_tests_to_run

    @property
    def exempt(self) -> set[str]:
        """The suites that may pass without exercising the GPU under any tool."""
        skipped = {suite for suite, _ in self.skipped_on_purpose}
        running = {suite for suite, _ in self._with_tests_to_run}
        return self._allowed_idle | (skipped - running)

    @property
    def problems(self) -> list[Note]:
        """What keeps the run from passing. Ask once every suite has been listed."""
        # A small suite may leave a shard nothing. `merge` sees to it that some shard had a test.
        other_shards_have_tests = self._request.shard and self._any_selected
        if self.size or self.withheld or other_shards_have_tests:
            return [*self._listing_problems, *self._selection.unknown_names]
        return [*self._listing_problems, Note(NoteKind.NO_TESTS, detail=self._why_no_tests())]

    def _why_no_tests(self) -> str:
        if self._any_selected:
            return "no suite uses these tools"
        flags = self._request.flags
        options = [f"--filter {glob!r}" for glob in flags.filters]
        options += [f"--exclude {glob!r}" for glob in flags.exclude]
        verb = "leaves" if flags.exclude else "matches"
        return f"{' '.join(options)} {verb} none"

    def add(self, listings: Sequence[Listing]) -> Planned:
        """Plan these listings. Raises NotFound if the run has only names of unknown suites."""
        added = Planned()
        for of_one_suite in _by_suite(listings):
            self._add_suite(added, of_one_suite)
        self.work += added.work
        if any(work.checks.python and work.checks.omits_leaks for work in added.work):
            self.note([Note(NoteKind.NO_LEAK_CHECK)])
        self._candidates_added += sum(listing.is_last for listing in listings)
        if listings and self._candidates_added == listings[-1].total:
            self.note(self._selection.notes())
            unknown = self._selection.unknown_names
            if unknown and not self.size:
                raise NotFound(unknown[0].sentence)
        return added

    def withhold(self) -> list[Work]:
        """Take all work out of the plan, and return it."""
        work = self.work
        self.work = []
        self.withheld = _results_of(work)
        self.size -= self.withheld
        return work

    def admit(self, work: Sequence[Work]) -> None:
        """Put slices of the withheld work back into the plan."""
        results = _results_of(work)
        self.work += work
        self.size += results
        self.withheld -= results

    def _add_suite(self, added: Planned, listings: Sequence[Listing]) -> None:
        request = self._request
        selected = self._selection.select(listings)
        self.note(note for listing, _ in selected for note in listing.notes)
        if selected:
            self._any_selected = True
        # A directory's scripts are in its last listing, and its binaries may have come before.
        directory = listings[0].index
        if any(group.entries and not _is_one_test(group) for _, group in selected):
            self._with_test_binaries.add(directory)
        has_test_binaries = directory in self._with_test_binaries
        first_new = len(added.work)
        for listing, group, whole in self._selection.in_shard(selected):
            _, suite = request.suites[listing.source]
            # A CTest directory's scripts and fixtures need not use the GPU if its binaries do.
            is_script = has_test_binaries and _is_one_test(group)
            if is_script or request.setting(suite, "allow_unexercised"):
                self._allowed_idle.add(group.suite)
            if group.tests[0].name == UNLISTED and not self._skip_of_unlisted(suite, group):
                problem = Note(NoteKind.UNLISTED_SUITE, group.suite, detail=group.tests[0].broken)
                self._listing_problems.append(problem)
            for tool in request.tools_of(suite):
                if tool not in group.taken_tools:
                    self._add_group(added, listing, suite, group, whole, tool)
        set_order(added.work[first_new:], request.tools)

    def _skip_of_unlisted(self, suite: Suite, group: Group) -> str | None:
        """Return why a suite that could not be listed is skipped whole, if it is."""
        if Trait.NAMES_SUITES in traits(group.program.kind):
            return None  # The directory may hold suites of other names.
        skips = [
            skip_of(self._request, group.suite, tool) for tool in self._request.tools_of(suite)
        ]
        return skips[0] if skips and all(skips) else None

    def _add_group(
        self, added: Planned, listing: Listing, suite: Suite, group: Group, whole: Group, tool: str
    ) -> None:
        """Plan one group under one tool. The tests that are treated alike become one work.

        `whole` is the group with the tests of the other shards too.
        """
        template = self._work_without_tests(listing, suite, group, tool)
        key = template.key
        accepted_skips = replace(template, skip_accepted=True)
        is_fixture = bool(group.constraints.sets_up or group.constraints.cleans_up)
        runs_again = False
        runnable = self._runnable(suite, whole, tool)
        tests_by_treatment: dict[Treatment, dict[str, Test]] = defaultdict(dict)
        self.size += len(group.tests)
        treatments = treatments_of(self._request, suite, group, tool)
        for test, treatment in zip(group.tests, treatments, strict=True):
            has_result = (tool, group.suite, test.name) in self._done
            not_run = self._why_not_run(suite, group, tool, test, treatment)
            if not_run:
                if not has_result:
                    is_accepted = treatment.skip or not_run.reason == _LEFT_OUT
                    work = accepted_skips if is_accepted else template
                    added.settled.append((work, test.name, not_run))
                continue
            self._with_tests_to_run.add(key)
            if not has_result:
                tests_by_treatment[treatment][test.name] = test
            elif is_fixture:  # The tests that are left after a `resume` need it again.
                tests_by_treatment[treatment][test.name] = test
                runs_again = True
        for treatment, tests in tests_by_treatment.items():
            work = self._treated(template, suite, treatment)
            added.work.append(replace(work, tests=tests, unrecorded=runs_again, runnable=runnable))

    def _runnable(self, suite: Suite, group: Group, tool: str) -> list[Test]:
        variant = group.variants.get(tool)
        treatments = treatments_of(self._request, suite, group, tool)
        return [
            test
            for test, treatment in zip(group.tests, treatments, strict=True)
            if not (treatment.skip or test.skip or test.broken)
            if not variant or test.own_name in variant.names
        ]

    def _why_not_run(
        self, suite: Suite, group: Group, tool: str, test: Test, treatment: Treatment
    ) -> Observation | None:
        """Return the outcome of a test that will not run, and record any intended skip."""
        if test.name == UNLISTED:
            skip = self._skip_of_unlisted(suite, group)
        else:
            skip = treatment.skip or test.skip
        if skip:
            is_disabled_entry = group.entries and test.is_disabled
            if treatment.skip or is_disabled_entry:
                self._with_stated_skips.add((group.suite, tool))
            return Observation(Outcome.SKIPPED, reason=skip)
        if test.broken:
            return Observation(unchecked_reason=test.broken)
        if not treatment.checks_children and _runs_tests_as_children(group):
            return Observation(unchecked_reason=_IS_A_CHILD)
        variant = group.variants.get(tool)
        if not variant or test.own_name in variant.names:
            return None
        if variant.broken:
            return Observation(unchecked_reason=variant.broken)
        self._with_tests_left_out.add((group.suite, tool))
        return Observation(Outcome.SKIPPED, reason=_LEFT_OUT)

    def _work_without_tests(self, listing: Listing, suite: Suite, group: Group, tool: str) -> Work:
        program = group.program
        variant = group.variants.get(tool)
        if variant:
            program = replace(program, argv=(*program.argv, *variant.args), listed=0)
        if self._request.flags.vary:
            program = program.with_arguments(*plugin_arguments(self._request.flags.vary))
        return Work(
            group=group,
            program=replace(program, env={**program.env, **self._request.env(suite, tool)}),
            checks=self._request.checks_of(suite, group, tool),
            tests={},
            files=listing.files,
            gpus=suite.gpus or group.constraints.gpus,
        )

    def _treated(self, template: Work, suite: Suite, treatment: Treatment) -> Work:
        """Return a copy of the work, with the overrides of some of its tests."""
        request = self._request
        program = template.program
        own_env = dict(treatment.env)
        checks = request.checks_of(suite, template.group, template.tool, treatment.sanitizer_args)
        stated = [*request.settings.env, *suite.env, *request.env(suite, template.tool), *own_env]
        if not treatment.checks_children:
            checks = replace(checks, options=(*checks.options, _WITHOUT_CHILDREN))
        return replace(
            template,
            group=_constrained(template.group, treatment),
            gpus=treatment.gpus or template.gpus,
            gpus_are_stated=bool(treatment.gpus),
            program=replace(program, env={**program.env, **own_env}),
            checks=replace(
                checks, timeout=treatment.timeout, timeout_is_firm=treatment.timeout_is_firm
            ),
            isolate=treatment.isolate or Trait.ISOLATES in traits(program.kind),
            stated_env=frozenset(stated),
            known_failure=treatment.known_failure,
            after=[],
            needs=[],
        )
