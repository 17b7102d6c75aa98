"""Finds the commit that brought a defect, by building and verifying commits between two ends."""

import contextlib
import os
import random
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import IO

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.git import Git, environment_without_repository
from cudasan_batch.queries.read.bisections import Bisection, Mark, Step, Suspect
from cudasan_batch.queries.read.defects import reopened_in
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.writer import utc_now
from cudasan_batch.workers.frameworks.arguments import is_python

from .verify import Answer, Verification, Verifier


@contextlib.contextmanager
def worktree(repository: str, commit: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="cudasan-bisect-") as scratch:
        # Some builds depend on the name of their directory.
        path = os.path.join(os.path.realpath(scratch), os.path.basename(repository))
        try:
            Git(repository).run("worktree", "add", "--detach", "--quiet", path, commit)
            yield path
        finally:
            with contextlib.suppress(UsageError):
                Git(repository).run("worktree", "remove", "--force", "--force", path)


def build(command: str, directory: str, output: IO[bytes], timeout: float | None) -> str | None:
    """Returns why it failed, if it did."""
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


_MARKS = {Answer.GONE: Mark.GOOD, Answer.STILL_THERE: Mark.BAD, Answer.CANNOT_TELL: Mark.SKIPPED}

_NO_TEST = "it has none of the defect's tests"

#: Of each build's output, the log keeps this much of the end.
_BUILD_BYTES = 16 * 2**10


def _resolve(repository: str, name: str, flag: str) -> str:
    try:
        return Git(repository).run(
            "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}"
        )
    except UsageError:
        advice = f"fetch it (`git fetch --unshallow` in a shallow clone), or give {flag}"
        raise UsageError(f"the repository has no commit {name}: {advice}") from None


def commit_range(
    store: Store, verifier: Verifier, good: str | None, bad: str | None
) -> tuple[str, str]:
    """Its good end is an ancestor of its bad end. Those that are not given come from history."""
    defect, repository = verifier.defect, verifier.home
    Git(repository).run("rev-parse", "--git-dir")
    before, _, first = (reopened_in(store, defect) or defect.introduced_in or "").partition("..")
    if not (good := good or before):
        raise UsageError(
            f"no run checked the tests of {defect.fingerprint} before it showed:"
            " name a commit without it with --good"
        )
    bad = _resolve(repository, bad or first or defect.first_commit or "HEAD", "--bad")
    good = _resolve(repository, good, "--good")
    bases = Git(repository).run("rev-list", "--boundary", f"{good}..{bad}")
    if not bases:
        raise UsageError(
            f"no commit lies after {good[:12]} and up to {bad[:12]}, so the defect may be"
            " intermittent or come from outside the repository: give an earlier --good"
        )
    if "-" not in bases:
        raise UsageError(f"{good[:12]} and {bad[:12]} have no common ancestor in this clone")
    return Git(repository).run("merge-base", good, bad), bad


@dataclass
class Bisector:
    verifier: Verifier
    command: str
    build_timeout: float | None
    #: Is told what is being done.
    say: Callable[[str], None]
    steps: list[Step] = field(default_factory=list)
    log: list[str] = field(default_factory=list)
    _programs: set[str] = field(default_factory=set)

    def _describe(self, commit: str) -> Suspect:
        shown = Git(self.verifier.home).run(
            "log", "-1", "--no-show-signature", "--format=%H%n%an%n%s", commit
        )
        whole, author, subject = [*shown.split("\n"), "", ""][:3]
        return Suspect(commit=whole, subject=subject, author=author)

    def _build(self, tree: str, commit: str) -> str | None:
        Git(tree).run("checkout", "--quiet", "--force", "--detach", commit)
        if self._programs:  # A commit that does not build them must not be judged by another's.
            Git(tree).run("--literal-pathspecs", "clean", "--quiet", "-fx", "--", *self._programs)
        with tempfile.TemporaryFile() as output:
            failure = build(self.command, tree, output, self.build_timeout)
            output.seek(max(0, output.seek(0, os.SEEK_END) - _BUILD_BYTES))
            self.log.append(f"$ {self.command}\n{output.read().decode(errors='replace')}".rstrip())
        return failure

    def _remember_programs(self, tree: str, result: Verification) -> None:
        for program in (work.program for work in result.work):
            path = os.path.realpath(program.argv[0])
            if path == program.argv[0] and path.startswith(f"{tree}/") and not is_python([path]):
                self._programs.add(path)

    def _test(self, tree: str, commit: str) -> Step:
        title = f"{commit[:12]} {self._describe(commit).subject}"
        self.say(f"Building {title}")
        self.log.append(f"\n== {title}")
        if failure := self._build(tree, commit):
            step = Step(commit=commit, mark=Mark.SKIPPED, reason=failure)
        else:
            result = self.verifier.verify(tree)
            self._remember_programs(tree, result)
            mark, reason = _MARKS[result.answer], "; ".join(result.reasons[:3]) or None
            if result.tests_absent:
                mark, reason = Mark.GOOD, _NO_TEST
            step = Step(commit=commit, mark=mark, reason=reason, tries=result.tries)
            self.log += [result.shown[0].raw or ""] if result.shown else []
        self.steps.append(step)
        said = step.mark + (f": {step.reason}" if step.reason else "")
        self.say(f"  {said}")
        self.log.append(said)
        return step

    def _marked(self, mark: Mark) -> list[str]:
        return [step.commit for step in self.steps if step.mark == mark]

    def _suspects(self, good: str) -> list[str]:
        """The commits that may be the first bad one. The first of them halves the rest best."""
        ends = self._marked(Mark.BAD)[-1], "--not", good, *self._marked(Mark.GOOD)
        lines = Git(self.verifier.home).run("rev-list", "--bisect-all", *ends).splitlines()
        return [line.split()[0] for line in lines]

    def _search(self, tree: str, good: str, bad: str) -> tuple[list[str], str | None]:
        """The suspects that are left, and what must be said of them."""
        last = self._test(tree, bad)
        if last.mark != Mark.BAD:
            why = last.reason or "it did not show"
            return [], f"The defect must show at {bad[:12]} for the search to start, but {why}."
        chance = random.Random(bad)
        while True:
            suspects, tested = self._suspects(good), {step.commit for step in self.steps}
            if not (untested := [each for each in suspects if each not in tested]):
                break
            # The neighbours of a commit that does not build are likely to fail too.
            skipped = self.steps[-1].mark is Mark.SKIPPED
            self._test(tree, chance.choice(untested) if skipped else untested[0])
        # With no good commit yet, the suite may not be the one that the command builds.
        if not self._marked(Mark.GOOD) and (end := self._test(tree, good)).mark != Mark.GOOD:
            if end.mark == Mark.BAD:
                return [], (
                    f"The defect shows at {good[:12]} too. Give an earlier --good, or see that"
                    " --build builds the suite inside its working directory."
                )
            return [*suspects, good], f"It may be older, since {good[:12]} could not be checked."
        if len(suspects) > 1:
            return suspects, "All but the last of them were skipped."
        parents = Git(tree).run("rev-parse", f"{suspects[0]}^@").split()
        if any(step.commit in parents and step.reason == _NO_TEST for step in self.steps):
            return suspects, "This commit adds the test that shows it, so its cause may be older."
        return suspects, None

    def run(self, good: str, bad: str) -> Bisection:
        home = self.verifier.home
        with worktree(home, bad) as tree:
            suspects, remark = self._search(tree, good, bad)
        order = Git(home).run("rev-list", "--topo-order", "--reverse", f"{good}..{bad}").split()
        return Bisection(
            fingerprint=self.verifier.defect.fingerprint,
            finished_at=utc_now(),
            good=good,
            bad=bad,
            suspects=[self._describe(each) for each in [good, *order] if each in suspects],
            remark=remark,
            steps=self.steps,
        )
