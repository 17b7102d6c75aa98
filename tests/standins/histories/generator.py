"""Makes a short history from a seed.

Few things go wrong in each history, and most of them to one test, so that they meet.
"""

import random
from dataclasses import replace

from .steps import (
    BOTH_TOOLS,
    DEFECTS,
    MAIN,
    NO_LEAK_CHECK,
    SHARDS,
    SUITE_OF,
    SUITES,
    Commit,
    Ending,
    Fact,
    Flags,
    ForcePush,
    Job,
    Land,
    Switch,
    Trait,
    Try,
)

THEMES = (
    "branches",
    "force pushes",
    "untracked files",
    "cancelled runs",
    "shards",
    "flags",
    "skips",
    "partial sweeps",
    "lost tests",
    "changed tests",
)


def generate(seed):
    return _Generator(seed).history()


class _Generator:
    def __init__(self, seed):
        self._random = random.Random(seed)
        # The first theme goes round, so that a few seeds have every theme.
        further = self._random.sample(THEMES, self._random.choice([0, 1, 1, 2]))
        self._themes = {THEMES[seed % len(THEMES)], *further}
        self._test = self._random.choice(list(DEFECTS))
        own_tool = "racecheck" if DEFECTS[self._test] == "race" else "memcheck"
        self._usual = Flags(
            tools=self._random.choice([(own_tool,), (own_tool,), BOTH_TOOLS]),
            fail_on="new" if self._chance(0.9) else "any",
            coverage="changed tests" in self._themes or self._happens("lost tests", 0.4),
        )
        self._in_ci = self._chance(0.5)
        # A shallow checkout cannot compare two commits, nor always tell that one was dropped.
        needs_history = self._themes & {"changed tests", "force pushes"}
        self._shallow = self._in_ci and not needs_history and self._chance(0.5)
        self._branch = MAIN
        #: What the commits so far have added, on whichever branch.
        self._added = []
        #: Whether the last job had the defect.
        self._has_been_swept = False

    def _chance(self, probability):
        return self._random.random() < probability

    def _happens(self, theme, probability):
        return theme in self._themes and self._chance(probability)

    def history(self):
        steps = []
        runs = 0
        wanted = self._random.choice([3, 3, 4])
        while runs < wanted:
            steps += self._moves()
            is_first = runs == 0
            if self._chance(0.6 if "shards" in self._themes and not is_first else 0.85):
                steps.append(self._commit(is_first=is_first))
            job = self._job(is_first=is_first)
            steps.append(job)
            runs += 2 if job.sharded else 1
        return steps

    def _moves(self):
        moves = []
        if self._happens("branches", 0.5):
            if self._branch == MAIN:
                self._branch = "feature"
                moves.append(Switch(self._branch))
            else:
                self._branch = MAIN
                moves.append(self._random.choice([Switch(MAIN), Land(), Land(fast_forward=True)]))
        if self._added and self._happens("force pushes", 0.5):
            moves.append(ForcePush(forgets=self._chance(0.5)))
            # What was dropped may well come back in the commit that replaces it.
            self._added.pop()
        return moves

    def _commit(self, *, is_first):
        defect = Fact(self._test, Trait.FAULTY)
        losses = self._losses()
        waits = is_first and "untracked files" in self._themes
        if defect not in self._added and self._chance(0.2 if waits else 0.6):
            adds = [defect]
        elif losses and self._chance(0.15 if is_first else 0.7):
            adds = self._random.choice(losses)
        elif self._added and self._chance(0.35):
            undone = self._added.pop(self._random.randrange(len(self._added)))
            return Commit(removes=frozenset([undone]))
        elif self._chance(0.2):
            adds = [Fact(self._random.choice(list(DEFECTS)), Trait.FAULTY)]
        else:
            adds = []
        self._added += adds
        return Commit(adds=frozenset(adds))

    def _mishaps(self):
        """Return the ways to check less that need no change to the sources."""
        ways = []
        if "skips" in self._themes:
            others = self._random.sample(SUITES["unit"], 3)
            ways.append([Fact(self._test, Trait.SKIPS)])
            ways.append([Fact(others[0], Trait.SKIPS)])
            ways.append([Fact(test, Trait.SKIPS) for test in others])
        if "lost tests" in self._themes:
            ways.append([Fact(SUITE_OF[self._test], Trait.NOT_BUILT)])
        return ways

    def _losses(self):
        """Return the ways in which a commit can check less."""
        ways = self._mishaps()
        if "lost tests" in self._themes:
            ways.append([Fact(self._test, Trait.DELETED)])
            if DEFECTS[self._test] != "leak":
                ways.append([Fact(self._test, Trait.IDLE)])
        if "flags" in self._themes and DEFECTS[self._test] == "leak":
            ways.append([NO_LEAK_CHECK])
        return ways

    def _flags(self, *, is_first):
        flags = self._usual
        probability = 0.15 if is_first else 0.5
        if self._happens("flags", probability):
            if self._chance(0.5):
                flags = replace(flags, unchecked_kernel=self._test)
            else:
                tools = self._random.choice([("memcheck",), ("racecheck",), BOTH_TOOLS])
                flags = replace(flags, tools=tools)
        if self._happens("partial sweeps", probability):
            if self._chance(0.5):
                flags = replace(flags, excluded_test=self._random.choice([self._test, "Unit.Sum"]))
            else:
                flags = replace(flags, only_suite=self._random.choice(list(SUITES)))
        if not is_first and self._happens("changed tests", 0.6):
            flags = replace(flags, changed=True)
        return flags

    def _job(self, *, is_first):
        job = Job(self._flags(is_first=is_first), in_ci=self._in_ci, shallow=self._shallow)
        mishaps = self._mishaps()
        if mishaps and self._chance(0.15):
            job = replace(job, mishaps=frozenset(self._random.choice(mishaps)))
        # A run that must not count matters most if it is the first to show the defect.
        is_planted = Fact(self._test, Trait.FAULTY) in self._added
        is_first_to_show = is_planted and not self._has_been_swept
        self._has_been_swept = is_planted
        if self._happens("untracked files", 0.1 if is_planted else 0.8):
            job = replace(job, untracked=self._test)
        if self._happens("shards", 0.7):
            return replace(job, sharded=True, tries=self._shards())
        if self._happens("cancelled runs", 0.8 if is_first_to_show else 0.2):
            tries = [Try(ending=self._early_ending())]
            if self._chance(0.3):
                tries.append(Try(resumes=True))
            return replace(job, tries=tuple(tries))
        return job

    def _early_ending(self):
        return self._random.choice([Ending.CANCELLED, Ending.KILLED])

    def _shards(self):
        # Outside CI, nothing tells a job that ran no shard from a repeat of the last merge.
        if self._in_ci and self._chance(0.08):
            return ()
        tries = [Try(shard) for shard in range(1, SHARDS + 1)]
        self._random.shuffle(tries)
        last = tries[-1]
        broken = replace(last, ending=self._early_ending())
        retry = replace(last, quiet=self._chance(0.7))
        fates = [[last], [last], [], [broken], [broken, last], [last, retry]]
        return (*tries[:-1], *self._random.choice(fates))
