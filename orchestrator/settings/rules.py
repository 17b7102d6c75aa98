"""The `[[suppress]]` and `[[expect]]` rules that hold in a suite, and which went unused."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date

from cudasan_batch.queries.store.records import SuppressionUse
from cudasan_batch.workers.model.finding import Finding
from cudasan_batch.workers.model.names import matches
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.sanitizer.rules import PRESETS, ExpectedError, Pattern

from .schema import Expect, Settings, Suppression


def _name(rule: Suppression) -> str:
    return rule.name or ", ".join(f"{key}={value}" for key, value in rule.conditions.items())


class Suppressions:
    def __init__(self, rules: Sequence[Suppression], today: date) -> None:
        self._rules = rules
        self._today = today
        self._in_force = [
            (_name(rule), Pattern(**rule.conditions)) for rule in rules if not self._expired(rule)
        ]

    def _expired(self, rule: Suppression) -> bool:
        return rule.expires is not None and rule.expires < self._today

    def rule_for(self, finding: Finding, suite: str, test: str | None) -> str | None:
        """Return the name of the first rule that suppresses this finding."""
        for name, pattern in self._in_force:
            if pattern.matches(finding, suite, test):
                return name
        return None

    def patterns_in(self, suite: str) -> tuple[Pattern, ...]:
        """Return the rules that hold in a suite, for a worker, which knows no suite's name."""
        return tuple(
            replace(pattern, suite=None)
            for _, pattern in self._in_force
            if matches(suite, pattern.suite or "*")
        )

    def uses(self, counts: Mapping[str, int]) -> list[SuppressionUse]:
        # Rules that differ only in `lines` have one name, and a merge keeps one rule of each name.
        most_lines: dict[str, int] = {}
        for rule in self._rules:
            if rule.lines and not self._expired(rule):
                most_lines[_name(rule)] = max(rule.lines, most_lines.get(_name(rule), 0))
        return [
            SuppressionUse(
                name=_name(rule),
                reason=rule.reason,
                expires=rule.expires.isoformat() if rule.expires else None,
                expired=self._expired(rule),
                uses=0 if self._expired(rule) else counts.get(_name(rule), 0),
                fingerprint=rule.fingerprint,
                lines=most_lines.get(_name(rule)),
            )
            for rule in self._rules
        ]


def silencing_rules(settings: Settings, presets: Iterable[str] | None) -> tuple[Pattern, ...]:
    """Return the patterns of the records that are no findings. None stands for every preset."""
    names = PRESETS if presets is None else presets
    built_in = [pattern for name in names for pattern in PRESETS[name]]
    own = [rule.pattern for rule in settings.silence]
    return (*built_in, *own)


def _expected_error(rule: Expect) -> ExpectedError:
    pattern = Pattern(
        test=rule.test,
        error=None if rule.error is None else str(rule.error),
        fingerprint=rule.fingerprint,
        kind=rule.kind,
        function=rule.function,
        call=rule.call,
    )
    return ExpectedError(rule.name, pattern)


def expected_in(rules: Sequence[Expect], suite: str) -> tuple[ExpectedError, ...]:
    return tuple(_expected_error(rule) for rule in rules if matches(suite, rule.suite or "*"))


def unused_notes(rules: Sequence[Expect], used: Collection[str]) -> list[Note]:
    return [
        Note(NoteKind.UNUSED_EXPECTATION, rule.name, number=number)
        for number, rule in enumerate(rules, 1)
        if rule.name not in used
    ]
