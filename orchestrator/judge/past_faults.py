"""Sets aside what a test may only have done because an earlier test's kernel was killed.

A Python process goes on to more tests after a memory fault. Such a test's try stands if it ends
well, or with defects that have also come in a clean process. Otherwise it runs again, alone.
"""

from typing import NamedTuple

from cudasan_batch.workers.model.attempt import Occurrence
from cudasan_batch.workers.process.batch import ProcessResult


class _Defect(NamedTuple):
    fingerprint: str
    #: A defect that has only come behind a fault may be the work of that fault's killed kernel.
    is_behind_a_fault: bool


def _defect(occurrence: Occurrence) -> _Defect:
    finding = occurrence.finding
    return _Defect(finding.fingerprint, is_behind_a_fault=finding.after_fault is not None)


class PastFaults:
    """Follows the processes of one suite under one tool."""

    def __init__(self) -> None:
        #: The defects that have come with no fault of an earlier test in their process.
        self._known: set[_Defect] = set()

    def set_aside_doubtful(self, process: ProcessResult) -> set[str]:
        """Take the findings of the doubtful tries out of a result, and return their tests."""
        following = {test for test, observed in process.tests.items() if observed.follows_fault}
        occurrences = process.occurrences
        self._known.update(_defect(each) for each in occurrences if each.test not in following)
        with_defect = {each.test for each in occurrences}
        with_new_defect = {each.test for each in occurrences if _defect(each) not in self._known}

        doubtful = set()
        for test in following:
            observed = process.tests[test]
            has_own_fault = observed.fault and test in with_defect
            if test in with_new_defect or (observed.troubled and not has_own_fault):
                doubtful.add(test)
        process.occurrences = [each for each in occurrences if each.test not in doubtful]
        return doubtful
