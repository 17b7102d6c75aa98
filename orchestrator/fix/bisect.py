"""Finds the commit that brought a defect, by building and verifying commits between two ends."""

import contextlib
import os
import random
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from typing import IO

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.git import Git, GitError, environment_without_repository
from cudasan_batch.queries.read.bisections import Bisection, Mark, Step, Suspect
from cudasan_batch.queries.read.returns import last_return
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.writer import utc_now
from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.model.wording import short_commit
from cudasan_batch.workers.python.programs import is_python

from .verify import Answer, Verification, Verifier

_MARKS = {Answer.GONE: Mark.GOOD, Answer.STILL_THERE: Mark.BAD, Answer.CANNOT_TELL: Mark.SKIPPED}

_MAX_DOUBTS_NAMED = 3

_ADDS_THE_TEST = "This commit adds the test that shows it, so its cause may be older."
_ADDS_THE_LAUNCH = (
    "The tests launch its kernel from this commit on. If the kernel is older, so may its cause be."
)

#: The log keeps this much of the end of each build's output.
_BUILD_LOG_CHARS = 16 * 2**10


@contextlib.contextmanager
def _worktree(repository: Git, commit: str) -> Iterator[Git]:
    with tempfile.TemporaryDirectory(prefix="cudasan-bisect-") as scratch:
        # Some builds depend on the name of their directory.
        path = os.path.join(os.path.realpath(scratch), os.path.basename(repository.directory))
        try:
            repository.run("worktree", "add", "--detach", "--quiet", path, commit)
            yield Git(path)
        finally:
            with contextlib.suppress(GitError):
                repository.run("worktree", "remove", "--force", "--force", path)


def _run_build(
    command: str, directory: str, output: IO[bytes], timeout: float | None
) -> str | None:
    """Return why the build failed, or None if it did not."""
    process = subprocess.Popen(
        command,
        shell=True,
        cwd=directory,
        env=environment_without_repository(),
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=output,
        start_new_session=True,
    )
    try:
        status = process.wait(timeout)
    except subprocess.TimeoutExpired:
        return "the build timed out"
    finally:
        if process.returncode is None:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    return f"the build exited with status {status}" if status else None


def _end_of(output: IO[bytes], secrets: Secrets) -> str:
    """Return the end of a build's output, with its secrets masked.

    Masking comes before the last cut, which could leave a part of a secret.
    """
    size = output.seek(0, os.SEEK_END)
    output.seek(max(0, size - 2 * _BUILD_LOG_CHARS))
    return secrets.mask(output.read().decode(errors="replace"))[-_BUILD_LOG_CHARS:]


def _resolve(repository: Git, name: str, flag: str) -> str:
    commit = repository.resolve(name)
    if not commit:
        advice = f"fetch it (`git fetch --unshallow` in a shallow clone), or give {flag}"
        raise UsageError(f"the repository has no commit {name}: {advice}")
    return commit


def commit_range(
    store: Store, verifier: Verifier, good: str | None, bad: str | None
) -> tuple[str, str]:
    """Return a good commit and a bad one that descends from it.

    An end that the user does not give comes from the defect's history.
    """
    defect = verifier.defect
    repository = Git(verifier.home)
    repository.run("rev-parse", "--git-dir")  # Git says best why it cannot work here.
    came_back = last_return(store, defect)
    stored_range = (came_back and came_back.commits) or defect.introduced_in or ""
    last_without, _, first_with = stored_range.partition("..")
    good = good or last_without
    if not good:
        raise UsageError(
            f"no run checked the tests of {defect.fingerprint} before it showed:"
            " name a commit without it with --good"
        )
    bad = _resolve(repository, bad or first_with or defect.first_commit or "HEAD", "--bad")
    good = _resolve(repository, good, "--good")
    if not repository.run("rev-list", "-1", f"{good}..{bad}"):
        raise UsageError(
            f"no commit lies after {short_commit(good)} and up to {short_commit(bad)}, so the"
            " defect may be intermittent or come from outside the repository: give an earlier"
            " --good"
        )
    ancestor = repository.ask("merge-base", good, bad)
    if not ancestor:
        ends = f"{short_commit(good)} and {short_commit(bad)}"
        raise UsageError(f"{ends} have no common ancestor in this clone")
    return ancestor, bad


class Bisector:
    """Builds and verifies commits in a worktree of its own. `say` is told of each step."""

    def __init__(
        self,
        verifier: Verifier,
        build_command: str,
        build_timeout: float | None,
        say: Callable[[str], None],
    ) -> None:
        self._log: list[str] = []
        self._secrets = verifier.secrets(build_command)
        self._verifier = verifier
        self._build_command = build_command
        self._build_timeout = build_timeout
        self._say = say
        self._repository = Git(verifier.home)
        self._steps: list[Step] = []
        #: For each commit that is good only because it cannot show the defect, the remark to make
        #: if its child is the answer.
        self._remarks_after: dict[str, str] = {}
        self._built_programs: set[str] = set()

    @property
    def log(self) -> str:
        return self._secrets.mask("\n".join(self._log))

    def run(self, good: str, bad: str) -> Bisection:
        with _worktree(self._repository, bad) as tree:
            suspects, remark = self._search(tree, good, bad)
        later = self._repository.run("rev-list", "--topo-order", "--reverse", f"{good}..{bad}")
        oldest_first = [good, *later.split()]
        found = Bisection(
            fingerprint=self._verifier.defect.fingerprint,
            finished_at=utc_now(),
            good=good,
            bad=bad,
            suspects=[self._describe(commit) for commit in oldest_first if commit in suspects],
            remark=remark,
            steps=self._steps,
        )
        return self._secrets.masked(found)

    def _search(self, tree: Git, good: str, bad: str) -> tuple[list[str], str | None]:
        """Return the commits that may have brought the defect, and what must be said of them."""
        bad_end = self._test(tree, bad)
        if bad_end.mark is not Mark.BAD:
            why = bad_end.reason or "it did not show"
            end = short_commit(bad)
            return [], f"The defect must show at {end} for the search to start, but {why}."
        suspects = self._narrow(tree, good, bad)
        # With no good commit yet, the suite may not be the one that the command builds.
        if not self._marked(Mark.GOOD):
            good_end = self._test(tree, good)
            if good_end.mark is Mark.BAD:
                return [], (
                    f"The defect shows at {short_commit(good)} too. Give an earlier --good, or see"
                    " that --build builds the suite inside its working directory."
                )
            if good_end.mark is Mark.SKIPPED:
                remark = f"It may be older, since {short_commit(good)} could not be checked."
                return [*suspects, good], remark
        if len(suspects) > 1:
            return suspects, "All but the last of them were skipped."
        for parent in self._repository.parents(suspects[0]):
            if parent in self._remarks_after:
                return suspects, self._remarks_after[parent]
        return suspects, None

    def _narrow(self, tree: Git, good: str, bad: str) -> list[str]:
        """Test commits until every remaining suspect has been tested, and return those."""
        chance = random.Random(bad)
        while True:
            suspects = self._suspects(good)
            tested = {step.commit for step in self._steps}
            untested = [commit for commit in suspects if commit not in tested]
            if not untested:
                return suspects
            # The neighbours of a commit that does not build are likely to fail too.
            last_was_skipped = self._steps[-1].mark is Mark.SKIPPED
            self._test(tree, chance.choice(untested) if last_was_skipped else untested[0])

    def _marked(self, mark: Mark) -> list[str]:
        return [step.commit for step in self._steps if step.mark is mark]

    def _suspects(self, good: str) -> list[str]:
        """Return the commits that may be the first bad one. The first halves the others best."""
        oldest_bad = self._marked(Mark.BAD)[-1]
        known_good = [good, *self._marked(Mark.GOOD)]
        listed = self._repository.run("rev-list", "--bisect-all", oldest_bad, "--not", *known_good)
        return [line.split()[0] for line in listed.splitlines()]

    def _describe(self, commit: str) -> Suspect:
        shown = self._repository.run(
            "log", "-1", "--no-show-signature", "--format=%an%x00%s", commit
        )
        author, _, subject = shown.partition("\0")
        return Suspect(commit=commit, subject=subject, author=author)

    def _test(self, tree: Git, commit: str) -> Step:
        title = f"{short_commit(commit)} {self._describe(commit).subject}"
        self._say(self._secrets.mask(f"Building {title}"))
        self._log.append(f"\n== {title}")
        if failure := self._build(tree, commit):
            step = Step(commit=commit, mark=Mark.SKIPPED, reason=failure)
        else:
            step = self._verify(tree, commit)
        self._steps.append(step)
        outcome = f"{step.mark}: {step.reason}" if step.reason else str(step.mark)
        self._say(self._secrets.mask(f"  {outcome}"))
        self._log.append(outcome)
        return step

    def _build(self, tree: Git, commit: str) -> str | None:
        """Return why the build failed, or None if it did not."""
        tree.run("checkout", "--quiet", "--force", "--detach", commit)
        # A commit that does not build a program must not be judged by that of another commit.
        if self._built_programs:
            tree.run("--literal-pathspecs", "clean", "--quiet", "-fx", "--", *self._built_programs)
        with tempfile.TemporaryFile() as output:
            failure = _run_build(self._build_command, tree.directory, output, self._build_timeout)
            self._log.append(f"$ {self._build_command}\n{_end_of(output, self._secrets)}".rstrip())
        return failure

    def _verify(self, tree: Git, commit: str) -> Step:
        result = self._verifier.verify(tree.directory)
        self._built_programs.update(_programs_built_in(tree.directory, result))
        if result.sighting:
            self._log.append(result.sighting.finding.record.raw)
        if result.lacks_the_tests:
            self._remarks_after[commit] = _ADDS_THE_TEST
            reason = "it has none of the defect's tests"
            return Step(commit=commit, mark=Mark.GOOD, reason=reason, tries=result.tries)
        if result.lacks_the_launches:  # So it is with every commit from before the kernel.
            self._remarks_after[commit] = _ADDS_THE_LAUNCH
            reason = "its tests do not launch the defect's kernel"
            return Step(commit=commit, mark=Mark.GOOD, reason=reason, tries=result.tries)
        doubts = "; ".join(result.doubts[:_MAX_DOUBTS_NAMED])
        mark = _MARKS[result.answer]
        return Step(commit=commit, mark=mark, reason=doubts or None, tries=result.tries)


def _programs_built_in(directory: str, result: Verification) -> Iterator[str]:
    for work in result.work:
        path = work.program.argv[0]
        leads_through_link = os.path.realpath(path) != path
        if path.startswith(f"{directory}/") and not leads_through_link and not is_python([path]):
            yield path
