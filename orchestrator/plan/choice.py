"""The tests of a run with `--changed` or `--budget`, in order, each with its reason."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.git import Git
from cudasan_batch.orchestrator.runs.provenance import against
from cudasan_batch.orchestrator.settings.request import Request
from cudasan_batch.queries.history.branches import base_runs, is_main, is_whole
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import KernelRow, RunRow
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.test import Group

from .candidates import Candidates, Reason, Why
from .changed import ChangedTests, WorkingTree
from .priorities import by_priority
from .work import Work


def _resolved(git: Git, ref: str) -> str | None:
    return git.resolve(ref) or git.resolve(f"refs/remotes/origin/{ref}")


def check_reference(git: Git, ref: str) -> None:
    """A shallow checkout lacks most commits, so there every test runs instead."""
    if git.ask("rev-parse", "--is-shallow-repository") == "false" and not _resolved(git, ref):
        raise UsageError(f"--changed {ref}: git knows no such branch or commit")


def budget_history(store: Store, run: RunRow) -> list[RunRow]:
    """With its own branch's runs, so that successive budgets there get round the suite too."""
    base = base_runs(store, run, retries=True)
    ids = {each.run_id for each in base}
    return base + [
        each
        for each in store.runs
        if (each.label, each.git_branch) == (run.label, run.git_branch)
        and each.run_id < run.run_id
        and each.run_id not in ids
        and not each.on_main
    ]


def _last_whole_commit(runs: Sequence[RunRow]) -> str | None:
    whole = (run for run in reversed(runs) if is_whole(run) and not run.git_dirty)
    return next((run.git_commit for run in whole if run.git_commit and run.coverage), None)


def changed_since(
    store: Store, run: RunRow, git: Git, ref: str | None
) -> tuple[str | None, list[RunRow]]:
    """The commit, if git has it, and the runs up to that commit."""
    # A pull request from a fork is often of a branch named main.
    named_main = is_main(run.git_branch or "", run.main_branches or ())
    on_main = run.on_main or (named_main and run.base_commit == run.git_commit)
    if ref and _resolved(git, ref):
        run = against(run, git, ref, lambda: store.runs)
    elif ref:
        return None, base_runs(store, run, retries=True)
    elif not run.against and (on_main or not run.base_commit):
        runs = base_runs(store, run, retries=True)
        return (id := _last_whole_commit(runs)) and git.resolve(id), runs
    fork = run.base_commit and git.ask("merge-base", "HEAD", run.base_commit)
    # Two commits of a shallow checkout can be compared, though nothing joins them.
    if commit := git.commit(fork or run.base_commit or ""):
        run = replace(run, base_commit=commit.id, base_time=commit.time, base_depth=commit.depth)
    return commit.id if commit else None, base_runs(store, run, retries=True)


@dataclass(frozen=True)
class Listed:
    """What there is to choose from."""

    work: Sequence[Work]
    groups: Sequence[Group]
    kernels: Sequence[KernelRow]


@dataclass
class Choice:
    tests: Candidates
    #: By number, in order. A budget may end before they do.
    chosen: dict[int, Why]
    #: This many of them come before any test that only adds a shape or takes its turn.
    essential: int
    notes: list[Note] = field(default_factory=list)
    #: The commit from which `--changed` measured.
    since: str | None = None


def _changed(request: Request, listed: Listed, store: Store, run: RunRow) -> Choice:
    checkout, flag = WorkingTree(run.root or request.file.root), request.flags.changed
    ref = flag if isinstance(flag, str) else None
    commit, runs = changed_since(store, run, checkout.git, ref)
    changed = ChangedTests(tests := Candidates(listed.work, store, runs), listed.groups)
    if len(tests) and all(each is None for each in tests.last.recorded):
        notes = [Note(NoteKind.NO_LAUNCHES_FOR_CHANGE)]
        everything = dict.fromkeys(range(len(tests)), Why(Reason.NO_RECORD))
        return Choice(tests, everything, len(tests), notes, commit)
    if commit:
        changed.since(commit, checkout, listed.kernels, request.settings.unrelated_files)
    else:
        base = ref or run.against or run.base_commit or "a commit to compare with"
        changed.everything(f"git does not have {base}")
    chosen = dict(sorted(changed.chosen.items()))
    return Choice(tests, chosen, len(chosen), list(dict.fromkeys(changed.notes)), commit)


def _in_order(choice: Choice, gpu_seconds: float) -> None:
    """The tests that a change is known to touch come before those that it only may."""
    before, choice.chosen, choice.essential = choice.chosen, {}, 0
    doubtful = [number for number, why in before.items() if why.reason is Reason.CANNOT_TELL]
    rest = [number for number, why in before.items() if why.reason is not Reason.CANNOT_TELL]
    for numbers in filter(None, [rest, doubtful]):
        for reason, ordered in by_priority(choice.tests, numbers, gpu_seconds):
            choice.chosen |= {number: before[number] for number in ordered}
            if reason is Reason.KERNELS and not choice.essential:
                choice.essential = len(choice.chosen)


def _for_budget(listed: Listed, store: Store, run: RunRow, gpu_seconds: float) -> Choice:
    tests = Candidates(listed.work, store, budget_history(store, run))
    choice = Choice(tests, {}, 0)
    for reason, ordered in by_priority(tests, range(len(tests)), gpu_seconds):
        choice.chosen |= dict.fromkeys(ordered, Why(reason))
        if reason is Reason.KERNELS:
            choice.essential = len(choice.chosen)
    if len(tests) and all(each is None for each in tests.last.recorded):
        choice.notes.append(Note(NoteKind.NO_LAUNCHES_FOR_BUDGET))
    return choice


def choose(request: Request, listed: Listed, store: Store, run: RunRow, gpus: int) -> Choice:
    gpu_seconds = (request.flags.budget or 0) * gpus
    if not request.flags.changed:
        return _for_budget(listed, store, run, gpu_seconds)
    choice = _changed(request, listed, store, run)
    if gpu_seconds:
        _in_order(choice, gpu_seconds)
    return choice
