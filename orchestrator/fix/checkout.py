"""The checkout in which a defect is sought, which need not be the one that was swept."""

import os
from dataclasses import dataclass
from pathlib import Path

from cudasan_batch.orchestrator.git import Git
from cudasan_batch.orchestrator.runs.command_line import paths_under
from cudasan_batch.orchestrator.settings.loading import SettingsFile, find_settings
from cudasan_batch.queries.store.records import RunRow


def _replace_roots(text: str, old_roots: set[str], new_root: str) -> str:
    return paths_under(new_root, *(old_roots - {"/"})).sub(lambda _: new_root, text)


@dataclass(frozen=True)
class Checkout:
    #: Where the suites have been built.
    root: str
    #: The user's own checkout, whose settings count. It is `root`, except in a bisection.
    home: str
    #: Where the run was made.
    swept: str

    def moved(self, text: str) -> str:
        """Make each path into one of the other checkouts lead into `root`."""
        return _replace_roots(text, {self.swept, self.home}, self.root)

    def _moved_home(self, text: str) -> str:
        return _replace_roots(text, {self.swept}, self.home)

    def leads_elsewhere(self, text: str) -> bool:
        return self.moved(text) != text

    def interpreter(self, path: str) -> str | None:
        """Find a run's Python in one of the checkouts.

        A virtual environment is not part of a commit, so that of any checkout will do.
        """
        candidates = [self.moved(path), self._moved_home(path), path]
        return next(filter(os.path.exists, candidates), None)

    def settings(self, run: RunRow, cwd: str, stated: Path | None) -> SettingsFile:
        """Read the stated settings file, or else today's text of the one that the run used."""
        if not stated and run.submitted:
            used = self._moved_home(run.submitted.config)
            if os.path.isfile(used):
                return find_settings(Path(used), Path(cwd))
        return find_settings(stated, Path(cwd))


def project_root(cwd: str) -> str:
    """Return the root of the repository or, outside git, the directory of the settings."""
    return Git(cwd).root() or find_settings(None, Path(cwd)).root


def _is_checkout_of(run: RunRow, directory: str, store: Path) -> bool:
    if run.root == directory or store.is_relative_to(directory):
        return True
    return bool(run.git_commit and Git(directory).resolve(run.git_commit))


def checkout_for_reports(run: RunRow, store: Path) -> Checkout:
    """Choose the current checkout, unless it is another project's and the swept one is at hand."""
    here = project_root(os.getcwd())
    swept = run.root or here
    root = swept if os.path.isdir(swept) and not _is_checkout_of(run, here, store) else here
    return Checkout(root=root, home=root, swept=swept)
