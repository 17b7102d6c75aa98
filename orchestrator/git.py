"""Runs git."""

import os
import subprocess
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property

from cudasan_batch.queries.history.branches import Commit

from .errors import UsageError


@dataclass(frozen=True)
class Git:
    directory: str

    def ask(self, *arguments: str) -> str | None:
        return (self.output(*arguments) or "").strip() or None

    def output(self, *arguments: str) -> str | None:
        """For where an empty answer must be told from a failure."""
        command = ["git", "--no-optional-locks", "-C", self.directory, *arguments]
        try:
            answer = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True)
        except OSError:
            return None
        return None if answer.returncode else os.fsdecode(answer.stdout)

    def resolve(self, revision: str) -> str | None:
        return self.ask("rev-parse", "--verify", "-q", "--end-of-options", f"{revision}^{{commit}}")

    @cached_property
    def _shallow(self) -> bool:
        return self.ask("rev-parse", "--is-shallow-repository") != "false"

    def commit(self, revision: str) -> Commit | None:
        if not (id := self.resolve(revision)):
            return None
        seconds = self.ask("rev-list", "--timestamp", "-1", id, "--") or "0"
        time = datetime.fromtimestamp(int(seconds.split()[0]), UTC).replace(tzinfo=None)
        depth = None if self._shallow else self.ask("rev-list", "--count", id, "--")
        return Commit(id, time, int(depth) if depth else None)

    def parents(self, id: str) -> list[str]:
        """Also in a shallow checkout, which lacks them."""
        header = (self.ask("cat-file", "commit", id) or "").partition("\n\n")[0]
        return [line.split()[1] for line in header.splitlines() if line.startswith("parent ")]

    def is_dirty(self) -> bool:
        """Untracked files do not count: builds, reports and the store itself are such."""
        status = "status", "--porcelain", "--untracked-files=no", "--ignore-submodules=untracked"
        return bool(self.ask(*status))

    def default_branch(self) -> str | None:
        target = self.ask("symbolic-ref", "-q", "refs/remotes/origin/HEAD")
        return target and target.removeprefix("refs/remotes/origin/")

    def branches(self) -> dict[str, str]:
        """The name of each local and remote one, by its full reference."""
        listed = self.ask("for-each-ref", "--format=%(refname)", "refs/heads", "refs/remotes") or ""
        return {
            ref: ref.split("/", 2 if ref.startswith("refs/heads/") else 3)[-1]
            for ref in listed.splitlines()
            if not ref.endswith("/HEAD")
        }

    def was_tip_of(self, id: str, ref: str) -> bool:
        """Whether following first parents from `ref` leads to this commit."""
        later = self.ask("rev-list", "--first-parent", "--parents", f"{id}..{ref}", "--")
        return later.splitlines()[-1].split()[1:2] == [id] if later else self.resolve(ref) == id


#: Under a git hook these are set, and would turn any command on the user's own checkout.
_BOUND_TO_A_CHECKOUT = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


def unbound_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name not in _BOUND_TO_A_CHECKOUT}


def git(directory: str, *arguments: str) -> str:
    """Raises UsageError. The user's hooks are meant for the user's checkout, so none is run."""
    command = ["git", "-C", directory, "-c", "core.hooksPath=/dev/null", *arguments]
    try:
        answer = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, env=unbound_environment()
        )
    except OSError as error:
        raise UsageError(f"git cannot be run: {error.strerror}") from None
    if answer.returncode:
        said = answer.stderr.decode(errors="replace").strip()
        raise UsageError(f"git {arguments[0]} failed in {directory}: {said}")
    return os.fsdecode(answer.stdout).strip()
