"""The checkout in which a defect is sought, which need not be the one that was swept."""

import os
from dataclasses import dataclass
from pathlib import Path

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.git import Git
from cudasan_batch.orchestrator.runs.command_line import paths_under
from cudasan_batch.orchestrator.settings.loading import SettingsFile, find_settings
from cudasan_batch.queries.store.records import RunRow


def _moved(text: str, origins: set[str], target: str) -> str:
    return paths_under(target, *origins).sub(lambda _: target, text)


@dataclass(frozen=True)
class Checkout:
    #: Where the suites have been built.
    root: str
    #: The user's own checkout, whose settings count. It is `root`, except in a bisection.
    home: str
    #: Where the run was made.
    swept: str

    def moved(self, text: str) -> str:
        """With each path into another checkout leading into this one."""
        return _moved(text, {self.swept, self.home, self.root} - {"/"}, self.root)

    def at_home(self, text: str) -> str:
        return _moved(text, {self.swept} - {"/"}, self.home)

    def leads_elsewhere(self, text: str) -> bool:
        return self.moved(text) != text

    def interpreter(self, path: str) -> str | None:
        """A virtual environment is not part of a commit, so any checkout's will do."""
        return next(filter(os.path.exists, [self.moved(path), self.at_home(path), path]), None)

    def settings(self, run: RunRow, cwd: str, stated: Path | None) -> SettingsFile:
        """Today's text of the file that the run used, before it is moved to `root`."""
        if not stated and run.submitted:
            used = Path(self.at_home(run.submitted.config))
            stated = used if os.path.isfile(used) else None
        return find_settings(stated, Path(cwd))


def project_root(cwd: str) -> str:
    """Outside git, a project starts where its settings are."""
    try:
        return Git(cwd).run("rev-parse", "--show-toplevel")
    except UsageError:
        return find_settings(None, Path(cwd)).root


def _has_commit(directory: str, commit: str | None) -> bool:
    try:
        return bool(commit and Git(directory).run("cat-file", "-t", "--end-of-options", commit))
    except UsageError:
        return False


def checkout_for_reports(run: RunRow, store: Path) -> Checkout:
    """The current one, unless it seems to be another project's and the run's own is at hand."""
    here = project_root(os.getcwd())
    swept = run.root or here
    related = swept == here or store.is_relative_to(here) or _has_commit(here, run.git_commit)
    root = here if related or not os.path.isdir(swept) else swept
    return Checkout(root, root, swept)
