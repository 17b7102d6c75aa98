"""Words what `verify` and `bisect` found."""

import os
from collections.abc import Iterator

from cudasan_batch.orchestrator.fix.evidence import Sighting
from cudasan_batch.orchestrator.fix.verify import Answer, Verification, Verifier
from cudasan_batch.queries.read.bisections import Bisection
from cudasan_batch.queries.store.layout import Row
from cudasan_batch.workers.model.wording import count, within

from .explanation import explain
from .formatting import Line, describe_commit, place

_MAX_LISTED = 20

#: A smaller chance would be printed as 0.0%.
_SMALLEST_CHANCE = 0.001

_STYLES = {Answer.GONE: "green", Answer.STILL_THERE: "red", Answer.CANNOT_TELL: "yellow"}


def _tries(number: int) -> str:
    return f"{number:,} {'try' if number == 1 else 'tries'}"


def _is_newer(source: str, program: str) -> bool:
    try:
        return os.path.getmtime(source) > os.path.getmtime(program)
    except OSError:
        return False


def _still_there(verifier: Verifier, sighting: Sighting, tries: int) -> Iterator[str]:
    finding = sighting.finding
    place_now = place(finding, verifier.home)
    if place_now != place(verifier.defect, verifier.defect.root):
        yield f"now in {place_now}"
    yield explain(finding).headline
    test = sighting.test or "no single test"
    yield f"{test} ({sighting.work.suite}), on try {tries} of {verifier.tries}"
    source = finding.file
    program = sighting.work.program.argv[0]
    if source and not source.endswith(".py") and _is_newer(source, program):
        home = verifier.home
        yield f"{within(home, source)} is newer than {within(home, program)}: has it been built?"


def _gone(verifier: Verifier, result: Verification) -> Iterator[str]:
    for suite in dict.fromkeys(work.suite for work in result.work):
        of_suite = [work for work in result.work if work.suite == suite]
        tests = count(len({test for work in of_suite for test in work.tests}), "test")
        program = within(verifier.home, of_suite[0].program.argv[0])
        yield f"{tests} of {suite} ({program}) under {of_suite[0].tool}, in {_tries(result.tries)}"
    if verifier.rate < 1:
        yield (
            f"It is expected to show in {verifier.rate:.0%} of tries, so the chance that it was"
            f" only missed is {max(verifier.chance_of_a_miss, _SMALLEST_CHANCE):.1%} at most."
        )
    if result.launches_unknown:
        yield "This sanitizer is too old to tell whether the kernel is still launched."
    untried = sorted(set(verifier.defect.gpus or ()) - result.gpus)
    if untried:
        yield f"It also showed on {', '.join(untried)}, which was not tried."


def _details(verifier: Verifier, result: Verification) -> list[str]:
    if result.sighting:
        return list(_still_there(verifier, result.sighting, result.tries))
    if result.answer is Answer.GONE:
        return list(_gone(verifier, result))
    return result.doubts


def verification_lines(verifier: Verifier, result: Verification) -> Iterator[Line]:
    defect = verifier.defect
    what = f"{defect.fingerprint}, {defect.kind} in {place(defect, defect.root)}"
    yield f"{result.answer.capitalize()}: {what}", f"bold {_STYLES[result.answer]}"
    details = _details(verifier, result)
    for detail in details[:_MAX_LISTED]:
        yield f"  {detail}", ""
    if len(details) > _MAX_LISTED:
        yield f"  and {len(details) - _MAX_LISTED:,} more, which --format json lists", ""
    for row in list(result.other_defects.values())[:_MAX_LISTED]:
        yield f"Also seen: {row.fingerprint}, {row.kind} in {place(row, verifier.home)}", "yellow"


def verification_row(verifier: Verifier, result: Verification) -> Row:
    sighting = result.sighting
    return {
        "fingerprint": verifier.defect.fingerprint,
        "answer": result.answer,
        "tries": result.tries,
        "reasons": result.doubts,
        "test": sighting.test if sighting else None,
        "file": sighting.finding.file if sighting else None,
        "line": sighting.finding.line if sighting else None,
        "chance_of_a_miss": verifier.chance_of_a_miss if result.answer is Answer.GONE else None,
        "also_seen": list(result.other_defects),
        "launches_unknown": result.launches_unknown,
    }


def bisection_lines(found: Bisection) -> Iterator[Line]:
    if len(found.suspects) == 1:
        yield f"{found.fingerprint} came with {describe_commit(found.suspects[0])}", "bold green"
    elif found.suspects:
        yield f"{found.fingerprint} came with one of these commits:", "bold yellow"
        for suspect in found.suspects:
            yield f"  {describe_commit(suspect)}", ""
    else:
        yield f"The commit that brought {found.fingerprint} was not found.", "bold red"
    if found.remark:
        yield found.remark, ""
