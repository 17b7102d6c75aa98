"""Several sources may name one suite. Each of its tests still runs once under each tool."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

from cudasan_batch.workers.frameworks.base import suite_names
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.model.test import Group, Program, Test

from .model import Candidate, Naming, Source

#: None is every tool.
_Tools = tuple[str, ...] | None


def _share_a_tool(one: _Tools, other: _Tools) -> bool:
    return one is None or other is None or bool({*one} & {*other})


def _options(program: Program) -> tuple[object, ...]:
    words = [word for word in program.argv if word not in program.targets]
    return program.kind, words, program.runner


def _how(program: Program) -> tuple[object, ...]:
    return _options(program), program.cwd, sorted(program.env.items())


def _part(found: Candidate, source: Source) -> tuple[object, ...]:
    """What it picks from its suite. Empty if it takes every test."""
    nodes = [target for target in found.program.targets if "::" in target]
    labels = source.labels, source.exclude_labels
    return (nodes, labels) if nodes or any(labels) else ()


def _precedence(found: Candidate, source: Source) -> tuple[int, ...]:
    """A source with settings beats one with none, and then the more specific one wins."""
    return (
        bool(source.settings),
        bool(_part(found, source)),
        found.naming is not Naming.SEARCH,
        -found.siblings,
        source.tools is not None,
    )


def _with_targets(found: Candidate, more: Sequence[str]) -> Candidate:
    program = found.program
    both = dict.fromkeys([*program.targets, *more])
    inside = {t for t in both if t.startswith(tuple(u + end for u in both for end in ("::", "[")))}
    argv = (*program.argv, *(target for target in both if target not in program.targets))
    argv, targets = (tuple(word for word in each if word not in inside) for each in (argv, both))
    return replace(found, program=replace(program, argv=argv, targets=targets))


def _joined(same: list[Candidate], sources: Sequence[Source]) -> list[Candidate]:
    """Those that differ only in their node ids become one."""
    joined: dict[str, Candidate] = {}
    for found in same:
        source, targets = sources[found.source], found.program.targets
        settings = source.settings, source.tools, source.labels, source.exclude_labels
        key = repr((_how(found.program), bool(targets), settings))
        joined[key] = _with_targets(joined[key], targets) if key in joined else found
    return list(joined.values())


def _refuse_if_ambiguous(one: Candidate, other: Candidate, sources: Sequence[Source]) -> None:
    """`one` has precedence."""
    first, second = sources[one.source], sources[other.source]
    if not _share_a_tool(first.tools, second.tools):
        return
    refines = {one.naming, other.naming} == {Naming.PATH, Naming.SEARCH}
    # Both ways of running it may be wanted, and each needs a history of its own.
    if _how(one.program) != _how(other.program) and not refines:
        raise NotFound(f"two suites are both {one.name}: name them in cudasan.toml")
    lost = [key for key, value in second.settings.items() if first.settings.get(key) != value]
    tied = _precedence(one, first) == _precedence(other, second)
    if lost and tied and _part(one, first) == _part(other, second):
        raise NotFound(
            f"two [[suite]] tables run the same tests of {one.name} under the same tool, and differ"
            f" in {', '.join(lost)}: merge them, give them different tools, or name them"
        )


def by_precedence(same: list[Candidate], sources: Sequence[Source]) -> list[Candidate]:
    """The candidates of one suite, without those for which no test can be left."""

    def rank(found: Candidate) -> tuple[int, ...]:
        source = sources[found.source]
        return *_precedence(found, source), len(source.settings)

    def covers(one: Candidate, other: Candidate) -> bool:
        has, needs = sources[one.source].tools, sources[other.source].tools
        return (
            (has is None or (needs is not None and {*needs} <= {*has}))
            and not _part(one, sources[one.source])
            and _options(one.program) == _options(other.program)
            and one.program.targets == other.program.targets
        )

    ranked = sorted(_joined(same, sources), key=rank, reverse=True)
    needed = [each for i, each in enumerate(ranked) if not any(covers(o, each) for o in ranked[:i])]
    for one, other in itertools.combinations(ranked, 2):
        if one in needed:
            _refuse_if_ambiguous(one, other, sources)
    return needed


def _is_another_test(test: str, one: Group, other: Group) -> bool:
    """Two CTest entries may run a case of one name in different ways."""
    entries = ((group.entries.get(test), group.program.cwd) for group in (one, other))
    return bool(one.entries) and len(set(entries)) > 1 and _how(one.program) != _how(other.program)


class Claims:
    """Gives each test of a suite, under each tool, to the first source that lists it."""

    def __init__(self) -> None:
        self._claims: dict[tuple[str, str], list[tuple[Group, _Tools]]] = defaultdict(list)

    def _clashes(self, suite: str, group: Group, tools: _Tools) -> bool:
        return any(
            _share_a_tool(tools, theirs) and _is_another_test(test.name, group, other)
            for test in group.tests
            for other, theirs in self._claims[suite, test.name]
        )

    def claim(self, group: Group, tools: _Tools) -> Iterator[Group]:
        """What is left of the group, split by the tools that its tests already have."""
        names = suite_names(group.suite, next(iter(group.entries.values()), ""))
        suite = next(name for name in names if not self._clashes(name, group, tools))
        left: dict[frozenset[str], list[Test]] = defaultdict(list)
        for test in group.tests:
            claims = self._claims[suite, test.name]
            taken = frozenset(tool for _, theirs in claims for tool in theirs or ())
            if all(theirs is not None for _, theirs in claims) and not (
                tools and taken >= {*tools}
            ):
                left[taken].append(test)
            claims.append((group, tools))
        for taken, tests in left.items():
            entries = {t.name: group.entries[t.name] for t in tests if group.entries}
            yield replace(
                group, suite=suite, tests=tuple(tests), entries=entries, taken_tools=taken
            )
