"""Gives the tests whose names hold a secret other names, by which the driver knows them."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.model.test import Group, Test, numbered


@dataclass(frozen=True, slots=True, kw_only=True)
class _RenamedTest(Test):
    listed_name: str

    def __reduce__(self) -> tuple[object, ...]:
        return partial(_RenamedTest, **_values_of(self), listed_name=self.listed_name), ()

    @property
    def own_name(self) -> str:
        return self.shared_name or self.listed_name


def _values_of(test: Test) -> dict[str, Any]:
    return {each.name: getattr(test, each.name) for each in fields(Test)}


def as_listed(test: Test) -> Test:
    """Return a test under the name that its framework knows."""
    if not isinstance(test, _RenamedTest):
        return test
    return replace(Test(**_values_of(test)), name=test.listed_name)


def _masked_names(tests: Sequence[Test], secrets: Secrets) -> dict[str, str]:
    """Return each test's new name. Names that differ only in a secret are numbered."""
    masked = {test.name: secrets.mask(test.name) for test in tests}
    # The tests that keep their names come first, so that none of those gets a number.
    in_order = sorted(masked, key=lambda name: masked[name] != name)
    unique = numbered([Test(masked[name]) for name in in_order])
    return {name: test.name for name, test in zip(in_order, unique, strict=True)}


def _masked_test(test: Test, name: str, secrets: Secrets) -> Test:
    if test.skip or test.broken:
        test = replace(test, skip=secrets.masked(test.skip), broken=secrets.masked(test.broken))
    if name == test.name:
        return test
    return _RenamedTest(**_values_of(replace(test, name=name)), listed_name=as_listed(test).name)


def _masked_group(group: Group, names: Mapping[str, str], secrets: Secrets) -> Group:
    return replace(
        group,
        suite=secrets.mask(group.suite),
        tests=tuple(_masked_test(test, names[test.name], secrets) for test in group.tests),
        entries={names.get(test, test): entry for test, entry in group.entries.items()},
        variants={
            tool: replace(variant, broken=secrets.masked(variant.broken))
            for tool, variant in group.variants.items()
        },
    )


def _may_hold_secret(group: Group, secrets: Secrets) -> bool:
    reasons = {test.broken for test in group.tests} | {test.skip for test in group.tests}
    reasons |= {variant.broken for variant in group.variants.values()}
    names = [test.name for test in group.tests]
    text = "\n".join([group.suite, *filter(None, reasons), *names])
    return secrets.may_be_in(text.encode(errors="replace"))


def masked_groups(groups: Sequence[Group], secrets: Secrets) -> tuple[Group, ...]:
    """Mask names and reasons. A program stays as it is, since it has to run."""
    if not any(_may_hold_secret(group, secrets) for group in groups):
        return tuple(groups)
    tests_by_suite: dict[str, list[Test]] = defaultdict(list)
    for group in groups:
        tests_by_suite[group.suite] += group.tests
    names = {suite: _masked_names(tests, secrets) for suite, tests in tests_by_suite.items()}
    return tuple(_masked_group(group, names[group.suite], secrets) for group in groups)
