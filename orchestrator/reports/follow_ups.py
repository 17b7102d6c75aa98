"""What is known of a defect beyond its runs: its owners, its issue, and what `bisect` found.

Owners and issues are read from a checkout when a report is made, so a change shows at once.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import PurePosixPath

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.fix.checkout import checkout_for_reports
from cudasan_batch.orchestrator.settings.codeowners import CodeOwners, read_codeowners
from cudasan_batch.orchestrator.settings.schema import Triage
from cudasan_batch.queries.read import bisections
from cudasan_batch.queries.read.bisections import Bisection, Suspect
from cudasan_batch.queries.read.defects import DefectSite, defect_sites
from cudasan_batch.queries.store.errors import StoreError
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.names import matches
from cudasan_batch.workers.model.wording import within

from .stacks import is_installed

_SUSPECTS_NAMED = 5


@dataclass(frozen=True)
class FollowUp:
    owners: Sequence[str] = ()
    #: An http or https address.
    issue: str | None = None
    bisection: Bisection | None = None

    @property
    def owner(self) -> str | None:
        return ", ".join(self.owners) or None

    @property
    def commit(self) -> str | None:
        return brought_by(self.bisection) if self.bisection else None


def describe_commit(suspect: Suspect) -> str:
    return f"{suspect.commit[:12]} {suspect.subject} ({suspect.author})"


def brought_by(bisection: Bisection) -> str:
    suspects = bisection.suspects
    if len(suspects) == 1:
        return describe_commit(suspects[0])
    if len(suspects) <= _SUSPECTS_NAMED:
        return f"one of {', '.join(each.commit[:12] for each in suspects)}"
    first, last = suspects[0].commit[:12], suspects[-1].commit[:12]
    return f"one of {len(suspects):,} commits, from {first} to {last}"


def _covers(rule: Triage, site: DefectSite) -> bool:
    parts = (site.file or "").split("/")
    conditions: list[tuple[str | None, Iterable[str]]] = [
        (rule.fingerprint, [site.fingerprint, *site.formerly]),
        (rule.kind, [site.kind]),
        (rule.function, site.functions),
        (rule.file, ("/".join(parts[start:]) for start in range(len(parts)) if site.file)),
        (rule.test, site.tests),
        (rule.suite, [site.suite]),
    ]
    return all(any(matches(n, glob) for n in names) for glob, names in conditions if glob)


def _files_in_repository(site: DefectSite, root: str | None) -> Iterator[str]:
    for file in filter(None, [site.file, *site.callers]):
        path = PurePosixPath(within(root, file))
        if not (path.is_absolute() or ".." in path.parts or is_installed(file)):
            yield str(path)


class FollowUps:
    def __init__(self, store: Store, run: RunRow) -> None:
        self._store, self._run = store, run
        #: Why something may be missing. A report is made all the same.
        self.problems: list[str] = []
        self._bisected: set[str] = set()
        try:
            self._bisected = bisections.bisected(store)
        except StoreError as error:
            self.problems.append(f"The answers of `bisect` are missing: {error}")
        self._rules: Sequence[Triage] = ()
        codeowners = CodeOwners("")
        try:
            checkout = checkout_for_reports(run, store.path)
            codeowners = read_codeowners(checkout.root)
            self._rules = checkout.settings(run, checkout.root, None).parse().triage
        except (UsageError, OSError) as error:
            self.problems.append(f"Owners and issues may be missing: {error}")
        self._has_owners = bool(self._rules or codeowners.rules)
        self._owners_of = cache(codeowners.of)

    def _follow_up(self, sites: Sequence[DefectSite]) -> FollowUp:
        first = sites[0]
        rules = [rule for rule in self._rules if any(_covers(rule, each) for each in sites)]
        owners = [rule.owner for rule in rules if rule.owner][:1]
        if not owners and (file := next(_files_in_repository(first, self._run.root), None)):
            owners = self._owners_of(file)
        name = next(filter(self._bisected.__contains__, [first.fingerprint, *first.formerly]), None)
        return FollowUp(
            owners,
            next((rule.issue for rule in rules if rule.issue), None),
            bisections.load(self._store, name) if name else None,
        )

    def of(self, fingerprints: Collection[str], seen_in: str | None = None) -> dict[str, FollowUp]:
        """For each of them. `seen_in` is a run that showed them, if this one did not."""
        sites = defaultdict(list)
        if fingerprints and (self._has_owners or self._bisected):
            for site in defect_sites(self._store, seen_in or self._run.run_id, fingerprints):
                sites[site.fingerprint].append(site)
        return {f: self._follow_up(sites[f]) if f in sites else FollowUp() for f in fingerprints}
