"""Runs git. No other module does."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

from cudasan_batch.queries.history.branches import Commit, is_main

from .errors import UsageError

#: Git sets these for its hooks. Each would turn a command on another repository, or part of one.
#: The variables that carry settings stay, since CI jobs give `safe.directory` that way.
_REPOSITORY_VARIABLES = frozenset(
    {
        "GIT_ALTERNATE_OBJECT_DIRECTORIES",
        "GIT_COMMON_DIR",
        "GIT_DIR",
        "GIT_GRAFT_FILE",
        "GIT_IMPLICIT_WORK_TREE",
        "GIT_INDEX_FILE",
        "GIT_NAMESPACE",
        "GIT_OBJECT_DIRECTORY",
        "GIT_PREFIX",
        "GIT_QUARANTINE_PATH",
        "GIT_SHALLOW_FILE",
        "GIT_WORK_TREE",
    }
)

#: A question must not lock the user's index, and the user's hooks are not meant for our worktrees.
_OPTIONS = ("--no-optional-locks", "-c", "core.hooksPath=/dev/null")


def environment_without_repository() -> dict[str, str]:
    """Return our environment, without the variables that point git at a particular repository."""
    return {name: value for name, value in os.environ.items() if name not in _REPOSITORY_VARIABLES}


class GitError(UsageError):
    """Git failed, or could not be started."""


@dataclass(frozen=True)
class Git:
    directory: str

    def _run(self, *arguments: str, offline: bool = False) -> bytes:
        environment = environment_without_repository()
        if offline:
            environment["GIT_NO_LAZY_FETCH"] = "1"
        command = ["git", *_OPTIONS, "-C", self.directory, *arguments]
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, env=environment
            )
        except (OSError, ValueError) as error:  # A null byte in an argument is a ValueError.
            raise GitError(f"git cannot be run: {error}") from None
        if done.returncode:
            message = done.stderr.decode(errors="replace").strip()
            raise GitError(f"git {arguments[0]} failed in {self.directory}: {message}")
        return done.stdout

    def run(self, *arguments: str) -> str:
        """Return what git prints, stripped. Raises GitError."""
        return os.fsdecode(self._run(*arguments)).strip()

    def output(self, *arguments: str) -> str | None:
        """Return exactly what git prints, or None if it fails."""
        try:
            return os.fsdecode(self._run(*arguments))
        except GitError:
            return None

    def ask(self, *arguments: str) -> str | None:
        """Return what git prints, stripped, or None if it fails or prints nothing."""
        return (self.output(*arguments) or "").strip() or None

    def require_trust(self) -> None:
        """Raise GitError if git refuses to read this checkout because another user owns it.

        Git's own message is passed on, since it has the command that lifts the refusal.
        A directory that is no repository passes, and so does a machine without git.
        """
        try:
            self._run("rev-parse", "--git-dir")
        except GitError as error:
            # The name of the setting is the same in every language and version of git.
            if "safe.directory" in str(error):
                raise

    def file_at(self, commit: str, path: str) -> bytes | None:
        """Return a file as it was committed, or None. `path` starts at the repository's root.

        A partial clone is not made to fetch a file that it lacks.
        """
        try:
            return self._run(
                "cat-file", "blob", "--end-of-options", f"{commit}:{path}", offline=True
            )
        except GitError:
            return None

    def root(self) -> str | None:
        return self.ask("rev-parse", "--show-toplevel")

    def resolve(self, revision: str) -> str | None:
        return self.ask("rev-parse", "--verify", "-q", "--end-of-options", f"{revision}^{{commit}}")

    def resolve_here_or_at_origin(self, ref: str) -> str | None:
        """Resolve a name, or else origin's branch of that name, as a CI job's checkout needs."""
        return self.resolve(ref) or self.resolve(f"refs/remotes/origin/{ref}")

    @cached_property
    def has_whole_history(self) -> bool:
        return self.ask("rev-parse", "--is-shallow-repository") == "false"

    def commit(self, revision: str) -> Commit | None:
        id = self.resolve(revision)
        if not id:
            return None
        seconds_and_id = self.ask("rev-list", "--timestamp", "-1", id, "--") or "0"
        time = _utc(int(seconds_and_id.split()[0]))
        depth = self.ask("rev-list", "--count", id, "--") if self.has_whole_history else None
        return Commit(id, time, int(depth) if depth else None)

    def parents(self, id: str) -> list[str]:
        """Read the parents from the commit itself, which names them even in a shallow checkout."""
        header = (self.ask("cat-file", "commit", id) or "").partition("\n\n")[0]
        return [line.split()[1] for line in header.splitlines() if line.startswith("parent ")]

    def ancestry(self, id: str, limit: int) -> tuple[list[str], datetime | None]:
        """Return a commit and its latest ancestors, and the time after which none is missing.

        The time is None if these are all of its ancestors.
        """
        lines = self.run("rev-list", "--timestamp", f"--max-count={limit}", id, "--").splitlines()
        times = {commit: int(seconds) for seconds, commit in map(str.split, lines)}
        if self.has_whole_history and len(times) < limit:
            return list(times), None
        oldest = next(reversed(times))
        return list(dict.fromkeys([*times, *self.parents(oldest)])), _utc(times[oldest])

    def untracked_files(self) -> list[str]:
        """Return the files below this directory that git neither tracks nor ignores."""
        listed = self.output("ls-files", "--others", "--exclude-standard", "-z") or ""
        return listed.split("\0")[:-1]

    def is_dirty(self) -> bool:
        """Tell whether tracked files differ from the commit."""
        tracked_only = ("--untracked-files=no", "--ignore-submodules=untracked")
        return bool(self.ask("status", "--porcelain", *tracked_only))

    def default_branch(self) -> str | None:
        target = self.ask("symbolic-ref", "-q", "refs/remotes/origin/HEAD")
        return target and target.removeprefix("refs/remotes/origin/")

    def branches(self) -> dict[str, str]:
        """Map the full reference of each local and remote branch to the branch's name."""
        listed = self.ask("for-each-ref", "--format=%(refname)", "refs/heads", "refs/remotes") or ""
        return {ref: _branch_name(ref) for ref in listed.splitlines() if not ref.endswith("/HEAD")}

    def branch_named(self, ref: str, main_branches: Sequence[str]) -> str | None:
        """Return the branch that a reference names, without its remote, or None for a commit."""
        branches = self.branches()
        name = branches.get(f"refs/remotes/{ref}", ref)
        return name if name in branches.values() or is_main(name, main_branches) else None

    def was_tip_of(self, id: str, ref: str) -> bool:
        """Tell whether following first parents from `ref` leads to the commit."""
        later = self.ask("rev-list", "--first-parent", "--parents", f"{id}..{ref}", "--")
        if not later:
            return self.resolve(ref) == id
        _oldest, *its_parents = later.splitlines()[-1].split()
        return its_parents[:1] == [id]


def _utc(seconds: int) -> datetime:
    return datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None)


def _branch_name(ref: str) -> str:
    if ref.startswith("refs/heads/"):
        return ref.removeprefix("refs/heads/")
    remote_and_name = ref.removeprefix("refs/remotes/")
    return remote_and_name.split("/", 1)[-1]
