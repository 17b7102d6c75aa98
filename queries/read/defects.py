"""Everything that the store knows about one defect."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import pairwise

from cudasan_batch.queries.history.branches import base_runs, histories
from cudasan_batch.queries.history.changes import Change, Status, defect_rows, diff
from cudasan_batch.queries.store.errors import StoreError
from cudasan_batch.queries.store.reader import Reader, Store
from cudasan_batch.queries.store.records import Attribution, FindingRow, RunRow
from cudasan_batch.workers.model.finding import Frame

#: How far back its platforms, and the run before it first showed, are sought.
_RUNS_CONSULTED = 30


@dataclass(frozen=True)
class DefectTest:
    suite: str
    test: str | None
    line: int | None
    attribution: Attribution


@dataclass(frozen=True, kw_only=True)
class Defect:
    """As it was last seen. The fields are in the order that `show` prints them."""

    fingerprint: str
    tool: str
    kind: str
    severity: str
    message: str
    function: str | None
    kernel: str | None
    file: str | None
    line: int | None
    suppressed_by: str | None
    device_stack: Sequence[Frame]
    host_stack: Sequence[Frame]
    raw: str | None
    log: str | None
    command: str | None
    root: str | None
    tests: Sequence[DefectTest]
    runs: int
    first_seen: datetime
    first_run: str
    first_commit: str | None
    last_seen: datetime
    last_run: str
    last_commit: str | None
    introduced_in: str | None
    gpus: Sequence[str] | None
    driver_versions: Sequence[str] | None
    sanitizer_versions: Sequence[str] | None
    #: The settings that would suppress it.
    suppression: str
    nvidia_library: str | None = None
    #: As in the view `defects`. All are None for a defect that no main branch has shown.
    status: str | None = None
    fixed_run: str | None = None
    fixed_at: datetime | None = None
    fixed_in: str | None = None
    seen_rate: float | None = None
    fingerprint_v1: str | None = None
    #: A fault that came before it wherever it was last seen, and that may be its cause.
    after_fault: str | None = None


@dataclass(frozen=True)
class _Occurrence:
    run_id: str
    test_keys: Sequence[int]


@dataclass(frozen=True)
class _Platforms:
    gpus: Sequence[str] | None
    drivers: Sequence[str] | None
    sanitizers: Sequence[str] | None


def _whole_fingerprint(findings: Reader, prefix: str) -> str:
    """One of version 1 stands for the first that replaced it."""
    found: list[str] = findings.values(
        """SELECT DISTINCT name FROM (
               SELECT unnest([fingerprint, fingerprint_v1]) AS name FROM findings
               WHERE starts_with(fingerprint, $p) OR starts_with(fingerprint_v1, $p)
           ) WHERE starts_with(name, $p)""",
        p=prefix,
    )
    if len(found) != 1:
        what = f"{len(found)} fingerprints start" if found else "no fingerprint starts"
        raise StoreError(f"{what} with {prefix!r}")
    (newer,) = findings.values(
        """SELECT arg_min(fingerprint, (run_id, fingerprint)) FROM findings
           WHERE fingerprint_v1 = $f""",
        f=found[0],
    )
    return newer or found[0]


def _occurrences(store: Store, findings: Reader, fingerprint: str) -> list[_Occurrence]:
    """Those in the histories of the main branches, if it has shown there."""
    seen = findings.records(
        _Occurrence,
        """WITH own AS MATERIALIZED (
               SELECT run_id, test_key, fingerprint_v1 FROM findings WHERE fingerprint = $f
           )
           SELECT run_id, list(DISTINCT test_key) AS test_keys FROM (
               SELECT run_id, test_key FROM own
               UNION ALL
               SELECT run_id, test_key FROM findings
               WHERE (fingerprint, test_key) IN (SELECT (fingerprint_v1, test_key) FROM own)
           ) GROUP BY run_id ORDER BY run_id""",
        f=fingerprint,
    )
    on_main = {run.run_id for history in histories(store) for run in history}
    return [each for each in seen if each.run_id in on_main] or seen


def commit_before(store: Store, first: RunRow, test_keys: Sequence[int]) -> str | None:
    """Of the last run that fully checked one of its tests before the defect first showed."""
    for run in reversed(base_runs(store, first)[-_RUNS_CONSULTED:]):
        if store.only([run.run_id], ["results"]).values(
            """SELECT 1 FROM results WHERE test_key IN (SELECT unnest($keys::BIGINT[]))
                 AND fully_checked(verdict, complete, ended_early) LIMIT 1""",
            keys=test_keys,
        ):
            return run.git_commit
    return None


def _platforms(store: Store, seen: Sequence[_Occurrence]) -> _Platforms:
    return store.only((each.run_id for each in seen), ["results"]).records(
        _Platforms,
        """SELECT list_sort(list_distinct(list(gpu_name))) AS gpus,
                  list_sort(list_distinct(list(driver_version))) AS drivers,
                  list_sort(list_distinct(list(sanitizer_version))) AS sanitizers
           FROM results SEMI JOIN (
               SELECT unnest($runs::VARCHAR[]) AS run_id, unnest($keys::BIGINT[]) AS test_key
           ) USING (run_id, test_key)""",
        runs=[each.run_id for each in seen for _ in each.test_keys],
        keys=[key for each in seen for key in each.test_keys],
    )[0]


def defect_detail(store: Store, prefix: str) -> Defect:
    every = store.only(list(store.catalog.runs), ["findings"])
    fingerprint = _whole_fingerprint(every, prefix)
    seen = _occurrences(store, every, fingerprint)
    names: list[str] = every.values(
        """SELECT DISTINCT fingerprint_v1 FROM findings
           WHERE fingerprint = $f AND fingerprint_v1 IS NOT NULL ORDER BY 1""",
        f=fingerprint,
    )
    states = {row.fingerprint: row for row in defect_rows(store)}
    state = next(filter(None, map(states.get, [fingerprint, *names])), None)
    by_id = {each.run_id: each for each in seen}
    first = store.run(state.first_run if state and state.first_run in by_id else seen[0].run_id)
    last = store.run(state.last_run if state and state.last_run in by_id else seen[-1].run_id)
    before = commit_before(store, first, by_id[first.run_id].test_keys)
    findings = store.only([last.run_id], ["findings"]).records(
        FindingRow,
        """FROM findings WHERE list_contains($names::VARCHAR[], fingerprint)
           ORDER BY attribution <> 'confirmed', line, suite, test""",
        names=[fingerprint, *names],
    )
    best, platforms = findings[0], _platforms(store, seen[-_RUNS_CONSULTED:])
    return Defect(
        fingerprint=fingerprint,
        tool=best.tool,
        kind=best.kind,
        severity=best.severity,
        message=best.message,
        function=best.function,
        kernel=best.kernel,
        file=best.file,
        line=best.line,
        suppressed_by=best.suppressed_by,
        device_stack=best.device_stack,
        host_stack=best.host_stack,
        raw=best.raw,
        log=best.log,
        command=best.command,
        root=last.root,
        tests=[DefectTest(row.suite, row.test, row.line, row.attribution) for row in findings],
        runs=len(seen),
        first_seen=first.started_at,
        first_run=first.run_id,
        first_commit=first.git_commit,
        last_seen=last.started_at,
        last_run=last.run_id,
        last_commit=last.git_commit,
        introduced_in=f"{before}..{first.git_commit}" if before and first.git_commit else None,
        gpus=platforms.gpus,
        driver_versions=platforms.drivers,
        sanitizer_versions=platforms.sanitizers,
        nvidia_library=best.nvidia_library,
        status=state.status if state else None,
        fixed_run=state.fixed_run if state else None,
        fixed_at=state.fixed_at if state else None,
        fixed_in=state.fixed_in if state else None,
        seen_rate=state.seen_rate if state else None,
        fingerprint_v1=min(names, default=None),
        after_fault=best.after_fault if all(row.after_fault for row in findings) else None,
        suppression=f'[[suppress]]\nfingerprint = "{fingerprint}"\nreason = "Known defect"',
    )


#: Each costs a comparison of two runs. An intermittent defect has many that are no return.
_RETURNS_CONSULTED = 10


def history_of(store: Store, defect: Defect) -> Sequence[RunRow]:
    own = (runs for runs in histories(store) if any(r.run_id == defect.last_run for r in runs))
    return next(own, ())


def _change(store: Store, run: RunRow, defect: Defect) -> Change | None:
    names = defect.fingerprint, defect.fingerprint_v1
    return next((each for each in diff(store, run) if each.fingerprint in names), None)


def why_not_checked(store: Store, defect: Defect) -> str | None:
    """If the last run of its history neither showed it nor counted it as fixed."""
    history = history_of(store, defect)
    if not history or history[-1].run_id == defect.last_run or defect.status == "fixed":
        return None
    change = _change(store, history[-1], defect)
    return f"in run {history[-1].run_id}, {change.reason}" if change and change.reason else None


def reopened_in(store: Store, defect: Defect) -> str | None:
    """The commits with which it last came back after a fix, as `introduced_in` gives them."""
    history = history_of(store, defect)
    showing = store.only([run.run_id for run in history], ["findings"]).rows(
        """SELECT run_id, list(DISTINCT test_key) FROM findings
           WHERE fingerprint IN ($new, $old) GROUP BY run_id""",
        new=defect.fingerprint,
        old=defect.fingerprint_v1,
    )
    test_keys: dict[str, list[int]] = dict(showing)
    returns = [
        run
        for before, run in pairwise(history)
        if run.run_id in test_keys
        and run.run_id != defect.first_run
        and before.run_id not in test_keys
    ]
    for run in reversed(returns[-_RETURNS_CONSULTED:]):
        if (change := _change(store, run, defect)) and change.status is Status.REOPENED:
            before = commit_before(store, run, test_keys[run.run_id])
            return f"{before}..{run.git_commit}" if before and run.git_commit else None
    return None


@dataclass(frozen=True)
class DefectSite:
    """One defect in one suite."""

    fingerprint: str
    suite: str
    kind: str
    #: Its fingerprints of version 1.
    formerly: Sequence[str]
    functions: Sequence[str]
    tests: Sequence[str]
    file: str | None
    #: Of the frames of its stacks, innermost first.
    callers: Sequence[str]


def defect_sites(store: Store, run_id: str, fingerprints: Collection[str]) -> list[DefectSite]:
    return store.only([run_id], ["findings"]).records(
        DefectSite,
        """SELECT fingerprint, suite, min(kind) AS kind,
                  list_distinct(list(fingerprint_v1)) AS formerly,
                  list_distinct(list(function) || list(kernel)) AS functions,
                  list_distinct(list(test)) AS tests,
                  first(file ORDER BY line, test) AS file,
                  first([frame.file FOR frame IN device_stack || host_stack
                         IF frame.file IS NOT NULL] ORDER BY line, test) AS callers
           FROM findings WHERE fingerprint IN (SELECT unnest($wanted::VARCHAR[]))
           GROUP BY fingerprint, suite ORDER BY fingerprint, suite""",
        wanted=list(fingerprints),
    )
