"""Who takes a defect on: its owner, its issue, and the commit that `bisect` found.

Owners and issues are read from a checkout when a report is made, so a change shows at once.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path, PurePosixPath

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.fix.checkout import checkout_for_reports
from cudasan_batch.orchestrator.settings.codeowners import CodeOwners, read_codeowners
from cudasan_batch.orchestrator.settings.loading import OWN_FILE
from cudasan_batch.orchestrator.settings.schema import Triage
from cudasan_batch.queries.read import bisections
from cudasan_batch.queries.read.defects import Defect, brief_findings, stack_files
from cudasan_batch.queries.store.errors import StoreError
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.wording import within
from cudasan_batch.workers.sanitizer.rules import Pattern

from .stacks import is_installed


def _pattern(rule: Triage) -> Pattern:
    return Pattern(
        fingerprint=rule.fingerprint,
        kind=rule.kind,
        function=rule.function,
        file=rule.file,
        test=rule.test,
        suite=rule.suite,
    )


def _path_in_repository(file: str | None, root: str | None) -> str | None:
    if not file or is_installed(file):
        return None
    path = PurePosixPath(within(root, file))
    return None if path.is_absolute() or ".." in path.parts else str(path)


class Owners:
    """Finds the owner, the issue and the bisection of each of a run's defects."""

    def __init__(self, store: Store, run: RunRow) -> None:
        self._store = store
        #: Why something may be missing. A report is made all the same.
        self.problems: list[str] = []
        self._bisected: set[str] = set()
        self._rules: Sequence[Triage] = ()
        #: The settings file, from which the `[[triage]]` rules come.
        self.settings = Path(OWN_FILE)
        self._codeowners = CodeOwners("")
        try:
            self._bisected = bisections.bisected(store)
        except StoreError as error:
            self.problems.append(f"The answers of `bisect` are missing: {error}")
        try:
            checkout = checkout_for_reports(run, store.path)
            self._codeowners = read_codeowners(checkout.root)
            file = checkout.settings(run, checkout.root, None)
            self.settings = Path(file.path)
            self._rules = file.parse().triage
        except (UsageError, OSError) as error:
            self.problems.append(f"Owners and issues may be missing: {error}")

    def assign(self, defects: Sequence[Defect]) -> list[Defect]:
        """Fill in `owner`, `issue` and `bisection`. A `[[triage]]` rule overrides CODEOWNERS."""
        matching_rules = self._matching_rules(defects)
        file_owners = self._file_owners(defects)
        assigned = []
        for defect in defects:
            fingerprint = defect.fingerprint
            rules = matching_rules.get(fingerprint, [])
            owner = next((rule.owner for rule in rules if rule.owner), file_owners.get(fingerprint))
            issue = next((rule.issue for rule in rules if rule.issue), None)
            is_bisected = fingerprint in self._bisected
            bisection = bisections.load(self._store, fingerprint) if is_bisected else None
            if owner or issue or bisection:
                defect = replace(defect, owner=owner, issue=issue, bisection=bisection)
            assigned.append(defect)
        return assigned

    def _matching_rules(self, defects: Sequence[Defect]) -> dict[str, list[Triage]]:
        """Return the rules that match any finding of each defect."""
        if not self._rules:
            return {}
        patterns = [(rule, _pattern(rule)) for rule in self._rules]
        matching = {}
        for fingerprint, rows in brief_findings(self._store, defects).items():
            findings = [(row.finding, row.suite, row.test) for row in rows]
            matching[fingerprint] = [
                rule
                for rule, pattern in patterns
                if any(pattern.matches(finding, suite, test) for finding, suite, test in findings)
            ]
        return matching

    def _file_owners(self, defects: Sequence[Defect]) -> dict[str, str]:
        """Return the owners of each defect's file, or of its nearest caller in the repository."""
        if not self._codeowners.rules:
            return {}
        # Many defects share their files.
        owners_of = cache(self._codeowners.of)
        path_in_repository = cache(_path_in_repository)
        outside = [each for each in defects if not path_in_repository(each.file, each.root)]
        callers = stack_files(self._store, outside)
        owners = {}
        for defect in defects:
            files = [defect.file, *callers.get(defect.fingerprint, ())]
            paths = (path_in_repository(file, defect.root) for file in files)
            nearest = next(filter(None, paths), None)
            if nearest and owners_of(nearest):
                owners[defect.fingerprint] = ", ".join(owners_of(nearest))
        return owners
