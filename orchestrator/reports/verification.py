"""What `verify` and `bisect` found."""

import os
from collections.abc import Iterator

from cudasan_batch.orchestrator.fix.verify import Answer, Verification, Verifier
from cudasan_batch.queries.read.bisections import Bisection
from cudasan_batch.queries.store.layout import Row
from cudasan_batch.workers.model.wording import count, within

from .follow_ups import describe_commit
from .formatting import Line, place

_REASONS = 20
_STYLES = {Answer.GONE: "green", Answer.STILL_THERE: "red", Answer.CANNOT_TELL: "yellow"}


def _tries(number: int) -> str:
    return f"{number:,} {'try' if number == 1 else 'tries'}"


def _is_newer(source: str, program: str) -> bool:
    try:
        return os.path.getmtime(source) > os.path.getmtime(program)
    except OSError:
        return False


def _still_there(verifier: Verifier, result: Verification) -> Iterator[str]:
    assert result.shown
    row, work = result.shown
    if (now := place(row, verifier.home)) != place(verifier.defect, verifier.defect.root):
        yield f"now in {now}"
    yield row.message
    yield f"{row.test or 'no single test'} ({row.suite}), on try {result.tries} of {verifier.tries}"
    program = work.program.argv[0]
    if row.file and not row.file.endswith(".py") and _is_newer(row.file, program):
        source, built = (within(verifier.home, each) for each in (row.file, program))
        yield f"{source} is newer than {built}: has it been built?"


def _gone(verifier: Verifier, result: Verification) -> Iterator[str]:
    for suite in dict.fromkeys(work.suite for work in result.work):
        works = [work for work in result.work if work.suite == suite]
        tests = count(len({test for work in works for test in work.tests}), "test")
        program = within(verifier.home, works[0].program.argv[0])
        yield f"{tests} of {suite} ({program}) under {works[0].tool}, in {_tries(result.tries)}"
    if verifier.rate < 1:
        yield (
            f"It is expected to show in {verifier.rate:.0%} of tries, so the chance that it was"
            f" only missed is {max(verifier.chance_of_a_miss, 0.001):.1%} at most."
        )
    if untried := sorted(set(verifier.defect.gpus or ()) - result.gpus):
        yield f"It also showed on {', '.join(untried)}, which was not tried."


def verification_lines(verifier: Verifier, result: Verification) -> Iterator[Line]:
    defect = verifier.defect
    what = f"{defect.fingerprint}, {defect.kind} in {place(defect, defect.root)}"
    yield f"{result.answer.capitalize()}: {what}", f"bold {_STYLES[result.answer]}"
    details = {Answer.STILL_THERE: _still_there, Answer.GONE: _gone}.get(result.answer)
    lines = list(details(verifier, result)) if details else result.reasons
    yield from ((f"  {line}", "") for line in lines[:_REASONS])
    if (more := len(lines) - _REASONS) > 0:
        yield f"  and {more:,} more, which --format json lists", ""
    for row in list(result.others.values())[:_REASONS]:
        yield f"Also seen: {row.fingerprint}, {row.kind} in {place(row, verifier.home)}", "yellow"


def verification_row(verifier: Verifier, result: Verification) -> Row:
    shown = result.shown[0] if result.shown else None
    return {
        "fingerprint": verifier.defect.fingerprint,
        "answer": result.answer,
        "tries": result.tries,
        "reasons": result.reasons,
        "test": shown and shown.test,
        "file": shown and shown.file,
        "line": shown and shown.line,
        "chance_of_a_miss": verifier.chance_of_a_miss if result.answer is Answer.GONE else None,
        "also_seen": list(result.others),
    }


def bisection_lines(found: Bisection) -> Iterator[Line]:
    if len(found.suspects) == 1:
        yield f"{found.fingerprint} came with {describe_commit(found.suspects[0])}", "bold green"
    elif found.suspects:
        yield f"{found.fingerprint} came with one of these commits:", "bold yellow"
        yield from ((f"  {describe_commit(each)}", "") for each in found.suspects)
    else:
        yield f"The commit that brought {found.fingerprint} was not found.", "bold red"
    if found.remark:
        yield found.remark, ""
