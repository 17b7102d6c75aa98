"""Which commits a run checked that its history had not."""

from cudasan_batch.queries.history.branches import base_runs
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow


def short_range(commits: str) -> str:
    return "..".join(commit[:12] for commit in commits.split(".."))


def commit_line(store: Store, run: RunRow) -> str | None:
    """The range starts at the last run that this one is measured against."""
    if not run.git_commit:
        return None
    stated = [each for each in store.runs if each.run_id == run.baseline]
    earlier = (each.git_commit for each in reversed(stated or base_runs(store, run)))
    before = next(filter(None, earlier), None) or run.base_commit
    if before and before != run.git_commit:
        line = f"Commits {short_range(f'{before}..{run.git_commit}')}"
    else:
        line = f"Commit {short_range(run.git_commit)}"
    line += f" on {run.git_branch}" if run.git_branch else ""
    return line + ", with uncommitted changes" * bool(run.git_dirty)
