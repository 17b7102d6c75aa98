"""Runs a search, which is written as a generator.

A search yields a request for one process and is sent the result. Or it yields a tuple of
searches, which run side by side, and is sent a list of what they return.
"""

from collections.abc import Callable, Generator
from functools import partial
from typing import Any, TypeVar

from cudasan_batch.orchestrator.schedule.queue import RunRequest

T = TypeVar("T")
Steps = Generator[Any, Any, T]
Resume = Callable[[Any], None]
#: It is given each request, and what to call with the result.
Run = Callable[[RunRequest, Resume], None]


def drive(steps: Steps[Any], run: Run, finish: Resume) -> None:
    """Start a search, and call `finish` with what it returns."""

    def resume(answer: Any) -> None:
        try:
            wanted = steps.send(answer)
            while wanted == ():
                wanted = steps.send([])
        except StopIteration as end:
            finish(end.value)
            return
        if isinstance(wanted, tuple):
            _drive_side_by_side(wanted, run, resume)
        else:
            run(wanted, resume)

    resume(None)


def _drive_side_by_side(searches: tuple[Steps[Any], ...], run: Run, finish: Resume) -> None:
    answers: dict[int, Any] = {}

    def collect(index: int, answer: Any) -> None:
        answers[index] = answer
        if len(answers) == len(searches):
            finish([answers[each] for each in range(len(searches))])

    for index, search in enumerate(searches):
        drive(search, run, partial(collect, index))
