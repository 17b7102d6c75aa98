"""A small project, and the steps that its team can take. Any list of steps is a history."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

MAIN = "main"
BOTH_TOOLS = ("memcheck", "racecheck")

#: One skipped test of `unit` is less than a tenth of that suite, and two are more.
SUITES = {
    "unit": ["Unit.Fill", "Unit.Sum", "Unit.Pool", *(f"Unit.Plain{n}" for n in range(8))],
    "extra": ["Extra.Copy", "Extra.Plain"],
}
SUITE_OF = {test: suite for suite, tests in SUITES.items() for test in tests}

#: The one defect that each of these tests can have. A defect goes by the name of its test.
DEFECTS = {"Unit.Fill": "overrun", "Unit.Sum": "race", "Unit.Pool": "leak", "Extra.Copy": "overrun"}


def function_of(test):
    """Return the name of the kernel that a test launches, which no other test does."""
    return test.lower().replace(".", "_")


class Trait(StrEnum):
    FAULTY = "has its defect"
    SKIPS = "skips"
    IDLE = "does not launch its kernel"
    DELETED = "is deleted"
    NOT_BUILT = "is not built"
    OFF = "is off in the settings"


class Fact(NamedTuple):
    """A way in which the project differs from its first commit. A set of these is a tree."""

    subject: str
    trait: Trait

    def __str__(self):
        return f"{self.subject} {self.trait}"


NO_LEAK_CHECK = Fact("leak_check", Trait.OFF)


def subjects(facts, trait):
    return {fact.subject for fact in facts if fact.trait is trait}


def _listed(facts):
    return ", ".join(map(str, sorted(facts)))


@dataclass(frozen=True)
class Commit:
    adds: frozenset = frozenset()
    removes: frozenset = frozenset()

    def __str__(self):
        changes = []
        if self.adds:
            changes.append(f"now {_listed(self.adds)}")
        if self.removes:
            changes.append(f"no longer true: {_listed(self.removes)}")
        return f"commit ({'; '.join(changes) or 'no change'})"


@dataclass(frozen=True)
class Switch:
    """A branch that does not exist yet starts at the current commit."""

    branch: str

    def __str__(self):
        return f"switch to {self.branch}"


@dataclass(frozen=True)
class ForcePush:
    #: Whether git then forgets the commit, as it does in a fresh clone.
    forgets: bool = False

    def __str__(self):
        return "drop the branch's last commit" + (", and prune it" if self.forgets else "")


@dataclass(frozen=True)
class Land:
    fast_forward: bool = False

    def __str__(self):
        how = "by a fast-forward if possible" if self.fast_forward else "with a merge commit"
        return f"merge the branch into {MAIN}, {how}"


@dataclass(frozen=True)
class Flags:
    tools: tuple = BOTH_TOOLS
    fail_on: str = "new"
    coverage: bool = False
    #: The sanitizer is told to leave out this test's kernel.
    unchecked_kernel: str | None = None
    excluded_test: str | None = None
    only_suite: str | None = None
    #: Whether it runs only the tests that the last commit can touch.
    changed: bool = False

    @property
    def selection(self):
        return self.excluded_test, self.only_suite, self.changed

    @property
    def is_partial(self):
        return any(self.selection)

    def words(self):
        words = [f"{self.only_suite}_test"] if self.only_suite else []
        words += [f"--tool={tool}" for tool in self.tools]
        words.append(f"--fail-on={self.fail_on}")
        if self.coverage:
            words.append("--coverage")
        if self.unchecked_kernel:
            kernel = function_of(self.unchecked_kernel)
            words.append(f"--sanitizer-arg=--kernel-name-exclude=kns={kernel}")
        if self.excluded_test:
            words.append(f"--exclude={self.excluded_test}")
        if self.changed:
            words.append("--changed=HEAD^")
        return words


class Ending(StrEnum):
    FINISHES = "runs to its end"
    CANCELLED = "is cancelled"
    KILLED = "is killed"


@dataclass(frozen=True)
class Try:
    """One `submit`. If it does not finish, it ends at its first defect or after a few processes."""

    shard: int | None = None
    ending: Ending = Ending.FINISHES
    #: Whether the race fails to show this time.
    quiet: bool = False
    #: Whether it is a `resume` of the try before it.
    resumes: bool = False

    def __str__(self):
        what = f"shard {self.shard}/{SHARDS}" if self.shard else "the sweep"
        if self.resumes:
            what += " is resumed and"
        return f"{what} {self.ending}" + (", and no race shows" if self.quiet else "")


SHARDS = 2


@dataclass(frozen=True)
class Job:
    """A new build of the checkout, and its sweep. A job in shards ends with `merge`."""

    flags: Flags = Flags()
    tries: tuple = (Try(),)
    sharded: bool = False
    #: Whether it has the variables of a GitHub Actions run. A branch is then a pull request.
    in_ci: bool = False
    #: Whether git knows only the last commit.
    shallow: bool = False
    #: What holds for this build or this runner alone, with no change to the sources.
    mishaps: frozenset = frozenset()
    #: The test whose defect comes from a source file that git does not track.
    untracked: str | None = None

    def __str__(self):
        text = f"build and submit {' '.join(self.flags.words())}"
        if self.sharded:
            text += f", in {SHARDS} shards"
        if self.in_ci:
            text += ", in CI"
        if self.shallow:
            text += ", in a shallow checkout"
        if self.mishaps:
            text += f"; this once, {_listed(self.mishaps)}"
        if self.untracked:
            text += f"; an untracked file gives {self.untracked} its defect"
        return text
