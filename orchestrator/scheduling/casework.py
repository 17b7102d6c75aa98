"""Drives the generators of `blame`."""

from collections.abc import Callable
from typing import Any

from .blame import Ask, Steps

Resume = Callable[[Any], None]


def drive(steps: Steps[Any], ask: Callable[[Ask, Resume], None], finish: Resume) -> None:
    """Run `steps` until it asks. `ask` is given the request, and what to call with its answer."""

    def resume(answer: Any) -> None:
        try:
            wanted = steps.send(answer)
            while wanted == []:
                wanted = steps.send([])
        except StopIteration as end:
            finish(end.value)
            return
        if isinstance(wanted, Ask):
            ask(wanted, resume)
            return
        answers: dict[int, Any] = {}

        def collector(index: int) -> Resume:
            def collect(value: Any) -> None:
                answers[index] = value
                if len(answers) == len(wanted):
                    resume([answers[each] for each in range(len(wanted))])

            return collect

        for index, inner in enumerate(wanted):
            drive(inner, ask, collector(index))

    resume(None)
