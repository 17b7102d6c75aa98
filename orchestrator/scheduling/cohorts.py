"""Which lanes share a tuner: all of a suite's, and those of suites too small to measure."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass

from .lanes import Lane, SuiteKey
from .profiles import Profile
from .tuner import ENOUGH_TESTS, LONG_SECONDS, Tuner
from .tunings import Tuning


@dataclass
class _Suite:
    lane: Lane
    prior: Tuning | None
    tests: int = 0
    weight: float = 0

    def likeness(self) -> Hashable:
        """Small suites are alike if their climbs, such as they are, have gone the same way.

        It takes history to pool them: a count of tests cannot compare one suite with another.
        """
        lane, prior = self.lane, self.prior or Tuning({1: 1.0})
        if not lane.timed or (self.tests >= ENOUGH_TESTS and self.weight > LONG_SECONDS):
            return lane.key
        return lane.checks.tool, lane.program.kind, prior.best, max(prior.speedup)


def _pools(lanes: Iterable[Lane], priors: Mapping[SuiteKey, Tuning]) -> Iterable[list[_Suite]]:
    """Each has its heaviest suite first."""
    suites: dict[SuiteKey, _Suite] = {}
    for lane in lanes:
        suite = suites.setdefault(lane.key, _Suite(lane, priors.get(lane.key)))
        suite.tests += len(lane.tests)
        suite.weight += lane.weight
    pools: dict[Hashable, list[_Suite]] = defaultdict(list)
    for suite in sorted(suites.values(), key=lambda suite: -suite.weight):
        pools[suite.likeness()].append(suite)
    return pools.values()


def make_profiles(
    lanes: Iterable[Lane], priors: Mapping[SuiteKey, Tuning], limit: int, fixed: int | None
) -> dict[SuiteKey, Profile]:
    """For one GPU model, whose cores allow `limit` processes."""
    profiles = {}
    for pool in _pools(lanes, priors):
        tests, weight = sum(each.tests for each in pool), sum(each.weight for each in pool)
        tuner = Tuner(limit, tests, fixed, pool[0].prior, pool[0].lane.timed, weight)
        for suite in pool:
            profile = profiles[suite.lane.key] = Profile(tuner, pooled=len(pool) > 1)
            if suite.prior:
                profile.hold(suite.prior.footprint)
    return profiles
