"""Sets aside what a test may only have done because an earlier test's kernel was killed.

A Python process goes on to more tests after a memory fault. Such a test's try stands if it ends
well, or with defects that have also come in a clean process. Otherwise it runs again, alone.
"""

from collections.abc import Callable

from cudasan_batch.workers.process.batch import ProcessResult


def set_aside_doubtful(process: ProcessResult, is_known: Callable[[str], bool]) -> set[str]:
    """Take the findings of the doubtful tries out of a result, and return their tests."""
    following = {test for test, observed in process.tests.items() if observed.follows_fault}
    if not following:
        return set()
    clean = {each.finding.fingerprint for each in process.occurrences if each.test not in following}
    with_known = set()
    with_new = set()
    for occurrence in process.occurrences:
        fingerprint = occurrence.finding.fingerprint
        if fingerprint in clean or is_known(fingerprint):
            with_known.add(occurrence.test)
        else:
            with_new.add(occurrence.test)

    def is_doubtful(test: str) -> bool:
        observed = process.tests[test]
        is_explained = observed.fault and test in with_known
        return test in with_new or (observed.troubled and not is_explained)

    doubtful = set(filter(is_doubtful, following))
    process.occurrences = [each for each in process.occurrences if each.test not in doubtful]
    return doubtful
