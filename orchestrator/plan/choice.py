"""Chooses and orders the tests of a run with `--changed` or `--budget`."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.git import Git
from cudasan_batch.orchestrator.settings.resolved import ResolvedSettings
from cudasan_batch.queries.history.branches import Commit, base_runs, is_main, is_whole
from cudasan_batch.queries.read.variations import fewest_shapes
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import KernelRow, RunRow
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.model.test import Group
from cudasan_batch.workers.model.variation import Mode

from .candidates import Candidates, Reason, Why
from .changed import ChangedTests
from .file_changes import WorkingTree
from .priorities import by_priority
from .varied import by_fewest_shapes, ordinary_runs, runs_so_far
from .work import Work


@dataclass(frozen=True)
class Listed:
    """What there is to choose from."""

    work: Sequence[Work]
    groups: Sequence[Group]
    kernels: Sequence[KernelRow]


@dataclass
class Choice:
    tests: Candidates
    #: The numbers of the chosen tests, in order. A budget may end before all of them have run.
    chosen: dict[int, Why]
    #: This many of them come before any test that only adds a shape or takes its turn.
    essential: int
    notes: list[Note] = field(default_factory=list)
    #: The commit from which `--changed` measured.
    since: str | None = None
    #: Whether the run can pass only once all of them have run, as with `--changed`.
    needs_all: bool = False


def choose(
    request: ResolvedSettings, listed: Listed, store: Store, run: RunRow, gpus: int
) -> Choice:
    gpu_seconds = (request.flags.budget or 0) * gpus
    if not request.flags.changed:
        return _choose_for_budget(listed, store, run, gpu_seconds)
    choice = replace(_choose_changed(request, listed, store, run), needs_all=True)
    return _ordered_for_budget(choice, gpu_seconds) if gpu_seconds else choice


def _choose_for_budget(listed: Listed, store: Store, run: RunRow, gpu_seconds: float) -> Choice:
    if run.vary == Mode.SHAPES:
        return _choose_for_shapes(listed, store, run)
    # With the branch's own runs, successive budgets get round the suite.
    tests = Candidates(listed.work, store, runs_so_far(store, run))
    chosen: dict[int, Why] = {}
    essential = 0
    for reason, numbers in by_priority(tests, range(len(tests)), gpu_seconds):
        chosen |= dict.fromkeys(numbers, Why(reason))
        if reason is Reason.KERNELS:
            essential = len(chosen)
    notes = [Note(NoteKind.NO_LAUNCHES_FOR_BUDGET)] if tests.lack_launch_records else []
    return Choice(tests, chosen, essential, notes)


def _choose_for_shapes(listed: Listed, store: Store, run: RunRow) -> Choice:
    earlier = runs_so_far(store, run)
    tests = Candidates(listed.work, store, earlier)
    shapes = fewest_shapes(store, ordinary_runs(store, run), earlier)
    return Choice(tests, by_fewest_shapes(tests, shapes, run.seed or 0), essential=0)


def _choose_changed(request: ResolvedSettings, listed: Listed, store: Store, run: RunRow) -> Choice:
    tree = WorkingTree(run.root or request.file.root)
    ref = request.flags.changed if isinstance(request.flags.changed, str) else None
    commit, runs = _changed_since(store, run, tree.git, ref)
    tests = Candidates(listed.work, store, runs)
    if tests.lack_launch_records:
        everything = dict.fromkeys(range(len(tests)), Why(Reason.NO_RECORD))
        notes = [Note(NoteKind.NO_LAUNCHES_FOR_CHANGE)]
        return Choice(tests, everything, essential=len(everything), notes=notes, since=commit)
    changed = ChangedTests(tests, listed.groups, tree, request.settings.unrelated_files)
    if commit:
        changed.since(commit, listed.kernels)
    elif not ref and _follows_own_history(run):
        changed.everything("git has no commit at which each tool checked all tests")
    else:
        base = ref or run.against or run.base_commit or "a commit to compare with"
        changed.everything(f"git does not have {base}")
    chosen = dict(sorted(changed.chosen.items()))
    notes = list(dict.fromkeys(changed.notes))
    return Choice(tests, chosen, essential=len(chosen), notes=notes, since=commit)


def _ordered_for_budget(choice: Choice, gpu_seconds: float) -> Choice:
    """Put the tests that a change is known to touch before those that it only may touch."""
    doubtful = [number for number, why in choice.chosen.items() if why.reason is Reason.CANNOT_TELL]
    sure = [number for number, why in choice.chosen.items() if why.reason is not Reason.CANNOT_TELL]
    ordered: dict[int, Why] = {}
    essential = 0
    for group in (sure, doubtful):
        if not group:
            continue
        for reason, numbers in by_priority(choice.tests, group, gpu_seconds):
            ordered |= {number: choice.chosen[number] for number in numbers}
            if reason is Reason.KERNELS and not essential:
                essential = len(ordered)
    return replace(choice, chosen=ordered, essential=essential)


def check_reference(git: Git, ref: str) -> None:
    """Refuse a `--changed REF` that git does not know.

    A shallow checkout lacks most commits, so there every test runs instead.
    """
    git.require_trust()
    if git.has_whole_history and not git.resolve_here_or_at_origin(ref):
        raise UsageError(f"--changed {ref}: git knows no such branch or commit")


def _changed_since(
    store: Store, run: RunRow, git: Git, ref: str | None
) -> tuple[str | None, list[RunRow]]:
    """Return the commit to measure changes from, if git has it, and the runs up to that commit."""
    if ref:
        commit = git.resolve_here_or_at_origin(ref)
        if not commit:
            return None, base_runs(store, run, retries=True)
        branch = git.branch_named(ref, run.main_branches or ())
        run = replace(run, against=ref, base_branch=branch, base_commit=commit)
    elif _follows_own_history(run):
        runs = base_runs(store, run, retries=True)
        last_commit = _last_whole_commit(runs, run.tools or ())
        return (git.resolve(last_commit) if last_commit else None), runs
    fork = _fork_point(git, run.base_commit) if run.base_commit else None
    if not fork:
        return None, base_runs(store, run, retries=True)
    run = replace(run, base_commit=fork.id, base_time=fork.time, base_depth=fork.depth)
    return fork.id, base_runs(store, run, retries=True)


def _follows_own_history(run: RunRow) -> bool:
    """Return whether a run is compared with earlier runs of its branch, and not with a base."""
    if run.against:
        return False
    # A pull request from a fork is often of a branch named main, so the name alone is not enough.
    named_main = is_main(run.git_branch or "", run.main_branches or ())
    on_main = run.on_main or (named_main and run.base_commit == run.git_commit)
    return on_main or not run.base_commit


def _last_whole_commit(runs: Sequence[RunRow], tools: Sequence[str]) -> str | None:
    """Return the last commit since which each tool, and coverage, has had a whole run."""
    tools_left = set(tools)
    has_coverage = False
    for run in reversed(runs):
        if is_whole(run) and run.git_commit and not run.git_dirty:
            tools_left.difference_update(run.tools or ())
            has_coverage = has_coverage or bool(run.coverage)
            if has_coverage and not tools_left:
                return run.git_commit
    return None


def _fork_point(git: Git, base_commit: str) -> Commit | None:
    # Two commits of a shallow checkout can be compared, though nothing joins them.
    return git.commit(git.ask("merge-base", "HEAD", base_commit) or base_commit)
