"""Finds the settings that fit the schema, but can never do what they were written for."""

import re
from collections.abc import Iterator

from cudasan_batch.workers.model.finding import Kind
from cudasan_batch.workers.model.names import matches

from .schema import Expect, Settings, Suppression, Triage
from .tables import Mistake, belongs_at_the_top, keys_of

_FINGERPRINT = re.compile("[0-9a-f]{16}")
_GLOB_CHARACTERS = frozenset("*?[")


def _mistakes_in_rule(rule: Suppression | Expect | Triage, where: str) -> Iterator[Mistake]:
    if rule.kind is not None and not any(matches(kind, rule.kind) for kind in Kind):
        yield Mistake(f"{where} has the kind {rule.kind!r}, which is none of {', '.join(Kind)}")
    fingerprint = rule.fingerprint
    is_literal = fingerprint is not None and _GLOB_CHARACTERS.isdisjoint(fingerprint)
    if is_literal and not _FINGERPRINT.fullmatch(fingerprint or ""):
        yield Mistake(
            f"{where} has the fingerprint {fingerprint!r}, which matches no defect:"
            " give all 16 characters, as `show` prints them"
        )


def idle_settings(settings: Settings) -> Iterator[Mistake]:
    for table in ("suppress", "expect", "triage"):
        for number, rule in enumerate(getattr(settings, table), 1):
            yield from _mistakes_in_rule(rule, f"{table}[{number}]")
    # A key that is written below an `[env]` heading would become a variable of the tests.
    for env in settings.environments:
        yield from (belongs_at_the_top(name, "env") for name in env if name in keys_of(Settings))
