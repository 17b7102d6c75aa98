"""Several sources may name one suite. Each of its tests still runs once under each tool."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cudasan_batch.workers.frameworks.base import suite_names
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.model.test import Group, Program, Test

from .model import Candidate, FoundBy, Source

#: None stands for every tool.
_Tools = tuple[str, ...] | None


def _share_a_tool(one: _Tools, other: _Tools) -> bool:
    return one is None or other is None or not set(one).isdisjoint(other)


def _includes(tools: _Tools, others: _Tools) -> bool:
    if tools is None:
        return True
    return others is not None and set(others) <= set(tools)


def _command_of(program: Program) -> tuple[object, ...]:
    """Return a value that is equal for two commands which differ only in their targets."""
    return program.kind, program.without_targets(), program.runner, program.launcher


def _setup_of(program: Program) -> tuple[object, ...]:
    """Return a value that is equal for two programs which would run a test in the same way."""
    return _command_of(program), program.cwd, sorted(program.env.items())


class _Precedence(NamedTuple):
    """The greater of two wins. The first field in which they differ decides."""

    has_settings: bool
    picks_some_tests: bool
    is_named_itself: bool
    #: This is negated, so that a source which stands for fewer suites wins.
    minus_siblings: int
    has_own_tools: bool


@dataclass(frozen=True)
class _Contender:
    """One of the candidates for a suite, with its source."""

    found: Candidate
    source: Source

    @property
    def selection(self) -> tuple[object, ...] | None:
        """The node ids and labels by which it picks tests, or None if it takes them all."""
        node_ids = [target for target in self.found.program.targets if "::" in target]
        if node_ids or self.source.labels or self.source.exclude_labels:
            return node_ids, self.source.labels, self.source.exclude_labels
        return None

    @property
    def precedence(self) -> _Precedence:
        return _Precedence(
            has_settings=bool(self.source.settings),
            picks_some_tests=self.selection is not None,
            is_named_itself=self.found.found_by is not FoundBy.SEARCH,
            minus_siblings=-self.found.siblings,
            has_own_tools=self.source.tools is not None,
        )

    def covers(self, other: "_Contender") -> bool:
        """Tell whether it runs every test of the other, under every tool of the other."""
        return (
            _includes(self.source.tools, other.source.tools)
            and self.selection is None
            and _command_of(self.found.program) == _command_of(other.found.program)
            and self.found.program.targets == other.found.program.targets
        )


def by_precedence(candidates: Sequence[Candidate], sources: Sequence[Source]) -> list[Candidate]:
    """Order the candidates of one suite, and drop those for which no test can be left.

    Raises NotFound if nothing tells which of two the user meant.
    """
    ranked = [_Contender(found, sources[found.source]) for found in _joined(candidates, sources)]
    ranked.sort(key=lambda each: (each.precedence, len(each.source.settings)), reverse=True)
    needed = [
        contender
        for place, contender in enumerate(ranked)
        if not any(better.covers(contender) for better in ranked[:place])
    ]
    for better, worse in itertools.combinations(ranked, 2):
        if better in needed:
            _refuse_if_ambiguous(better, worse)
    return [contender.found for contender in needed]


def _joined(candidates: Sequence[Candidate], sources: Sequence[Source]) -> list[Candidate]:
    """Make one candidate of those that differ only in their node ids."""
    joined: dict[str, Candidate] = {}
    for found in candidates:
        source = sources[found.source]
        targets = found.program.targets
        settings = (source.settings, source.tools, source.labels, source.exclude_labels)
        key = repr((_setup_of(found.program), bool(targets), settings))
        if key in joined:
            first = joined[key]
            joined[key] = replace(first, program=_with_targets(first.program, targets))
        else:
            joined[key] = found
    return list(joined.values())


def _with_targets(program: Program, more: Sequence[str]) -> Program:
    """Add targets to a program, and drop each target that lies inside another."""
    added = [target for target in dict.fromkeys(more) if target not in program.targets]
    targets = list(dict.fromkeys([*program.targets, *added]))
    prefixes = tuple(target + separator for target in targets for separator in ("::", "["))
    inside_another = {target for target in targets if target.startswith(prefixes)}
    return replace(
        program,
        argv=tuple(word for word in (*program.argv, *added) if word not in inside_another),
        targets=tuple(target for target in targets if target not in inside_another),
    )


def _refuse_if_ambiguous(better: _Contender, worse: _Contender) -> None:
    if not _share_a_tool(better.source.tools, worse.source.tools):
        return
    suite = better.found.name
    # Giving the path of a suite that a search also finds is how a user changes its settings.
    found_by = {better.found.found_by, worse.found.found_by}
    refines_a_search = found_by == {FoundBy.PATH, FoundBy.SEARCH}
    if not refines_a_search and _setup_of(better.found.program) != _setup_of(worse.found.program):
        # Both ways of running it may be wanted, and each needs a history of its own.
        raise NotFound(f"two suites are both {suite}: name them in cudasan.toml")
    winning = better.source.settings
    lost = [key for key, value in worse.source.settings.items() if winning.get(key) != value]
    is_tie = better.precedence == worse.precedence and better.selection == worse.selection
    if lost and is_tie:
        raise NotFound(
            f"two [[suite]] tables run the same tests of {suite} under the same tool, and differ"
            f" in {', '.join(lost)}: merge them, give them different tools, or name them"
        )


@dataclass(frozen=True)
class _Owner:
    """A group that has a test, and the tools of that group's source."""

    group: Group
    tools: _Tools


class TestOwners:
    """Gives each test of a suite, under each tool, to the first source that lists it."""

    def __init__(self) -> None:
        #: The keys are the names of a suite and a test.
        self._owners: dict[tuple[str, str], list[_Owner]] = defaultdict(list)

    def take(self, group: Group, tools: _Tools) -> list[Group]:
        """Return what earlier sources have left of a group, divided by the tools that they took."""
        first_entry = next(iter(group.entries.values()), "")
        names = suite_names(group.suite, first_entry)
        suite = next(name for name in names if not self._clashes(name, group, tools))

        left: dict[frozenset[str], list[Test]] = defaultdict(list)
        for test in group.tests:
            owners = self._owners[suite, test.name]
            taken = _tools_of(owners)
            if taken is not None and not (tools and _includes(taken, tools)):
                left[frozenset(taken)].append(test)
            owners.append(_Owner(group, tools))
        return [
            replace(group.with_only(tests), suite=suite, taken_tools=taken_tools)
            for taken_tools, tests in left.items()
        ]

    def _clashes(self, suite: str, group: Group, tools: _Tools) -> bool:
        """Tell whether this suite has a different test under the name of one of the group's."""
        return any(
            _share_a_tool(tools, owner.tools) and _is_another_test(test.name, group, owner.group)
            for test in group.tests
            for owner in self._owners[suite, test.name]
        )


def _tools_of(owners: Sequence[_Owner]) -> _Tools:
    tools: tuple[str, ...] = ()
    for owner in owners:
        if owner.tools is None:
            return None
        tools += owner.tools
    return tools


def _is_another_test(name: str, one: Group, other: Group) -> bool:
    """Tell whether two CTest entries run a case of this name in different ways."""
    if not one.entries:
        return False
    is_same_entry = (
        one.entries.get(name) == other.entries.get(name) and one.program.cwd == other.program.cwd
    )
    return not is_same_entry and _setup_of(one.program) != _setup_of(other.program)
