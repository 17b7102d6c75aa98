"""On how many source lines a rule accepts the defect whose fingerprint it names.

A fingerprint has no line, so that it survives edits. A second overrun in the same function
therefore has the fingerprint of the first, and only the number of lines tells of it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from cudasan_batch.orchestrator.judge.gate import Tally
from cudasan_batch.queries.store.records import AcceptedLines, SuppressionUse
from cudasan_batch.workers.model.names import matches


class FingerprintRules:
    """The suppressions in force that name a fingerprint. Any other accepts a whole class."""

    def __init__(self, rules: Sequence[SuppressionUse]) -> None:
        self._names: set[str] = set()
        #: The most lines that a rule for each fingerprint or glob states, or 0 if none does.
        self._stated: dict[str, int] = {}
        for rule in rules:
            if rule.fingerprint and rule.fingerprint.strip("*") and not rule.expired:
                self._names.add(rule.name)
                most = max(rule.lines or 0, self._stated.get(rule.fingerprint, 0))
                self._stated[rule.fingerprint] = most
        self._globs = [each for each in self._stated if not each.isalnum()]

    @property
    def need_history(self) -> bool:
        return not all(self._stated.values())

    def _stated_for(self, fingerprint: str) -> list[int]:
        matching = [fingerprint, *(each for each in self._globs if matches(fingerprint, each))]
        return [self._stated[each] for each in matching if each in self._stated]

    def accepted_lines(self, tally: Tally, earlier: Mapping[str, int]) -> list[AcceptedLines]:
        """Return on how many lines each suppressed defect showed, and how many are accepted.

        A rule that states no number accepts as many lines as `earlier` has for its defect. A defect
        that did not show is listed too, so that its number reaches the next run.
        """
        shown: dict[str, set[int]] = defaultdict(set)
        for (rule, fingerprint), lines in tally.suppressed_lines.items():
            if rule in self._names:
                shown[fingerprint] |= lines
        counts = []
        for fingerprint in sorted({*shown, *earlier}):
            stated = self._stated_for(fingerprint)
            if stated:
                number = len(shown[fingerprint])
                accepted = max(stated) or earlier.get(fingerprint) or number
                counts.append(
                    AcceptedLines(fingerprint=fingerprint, accepted=accepted, shown=number)
                )
        return counts
