"""The `[[suppress]]` and `[[expect]]` rules that hold in a suite, and which went unused."""

from collections.abc import Collection, Mapping, Sequence
from datetime import date

from cudasan_batch.queries.store.records import SuppressionUse
from cudasan_batch.workers.model.finding import Finding
from cudasan_batch.workers.model.names import matches
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.sanitizer.rules import ExpectedError, Pattern

from .schema import Expect, Suppression


def _name(rule: Suppression) -> str:
    return rule.name or ", ".join(f"{key}={value}" for key, value in rule.conditions.items())


def _pattern(rule: Suppression) -> Pattern:
    return Pattern(**{k: v for k, v in rule.conditions.items() if k not in ("test", "suite")})


class Suppressions:
    def __init__(self, rules: Sequence[Suppression], today: date) -> None:
        self._rules, self._today = rules, today
        self._in_force = [(rule, _pattern(rule)) for rule in rules if not self._expired(rule)]

    def _expired(self, rule: Suppression) -> bool:
        return rule.expires is not None and rule.expires < self._today

    def rule_for(self, finding: Finding, suite: str, test: str | None) -> str | None:
        for rule, pattern in self._in_force:
            in_test = rule.test is None or (test is not None and matches(test, rule.test))
            if in_test and matches(suite, rule.suite or "*") and pattern.matches(finding):
                return _name(rule)
        return None

    def patterns_in(self, suite: str) -> tuple[tuple[Pattern, str | None], ...]:
        """Each with the glob of the tests that it holds for, if not for all."""
        return tuple(
            (p, rule.test) for rule, p in self._in_force if matches(suite, rule.suite or "*")
        )

    def uses(self, counts: Mapping[str, int]) -> list[SuppressionUse]:
        return [
            SuppressionUse(
                name=_name(rule),
                reason=rule.reason,
                expires=rule.expires.isoformat() if rule.expires else None,
                expired=self._expired(rule),
                uses=0 if self._expired(rule) else counts.get(_name(rule), 0),
            )
            for rule in self._rules
        ]


def expected_in(rules: Sequence[Expect], suite: str) -> tuple[ExpectedError, ...]:
    return tuple(
        ExpectedError(
            rule.name,
            rule.test,
            None if rule.error is None else str(rule.error),
            Pattern(
                fingerprint=rule.fingerprint, kind=rule.kind, function=rule.function, call=rule.call
            ),
        )
        for rule in rules
        if matches(suite, rule.suite or "*")
    )


def unused_notes(rules: Sequence[Expect], used: Collection[str]) -> list[Note]:
    return [
        Note(NoteKind.UNUSED_EXPECTATION, rule.name, number=number)
        for number, rule in enumerate(rules, 1)
        if rule.name not in used
    ]
