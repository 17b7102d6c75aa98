"""How tests are timed, by a clock that only the test moves, and what a report carries."""

import pickle
from dataclasses import fields
from types import SimpleNamespace

import pytest

from cudasan_batch.workers.frameworks import model
from cudasan_batch.workers.running import watch
from cudasan_batch.workers.running.model import Checks, Launch, Seen


def durations(monkeypatch, *reads):
    """A read is its time, how long it was put off, and marks: +A starts A, and -A ends it."""
    clock = SimpleNamespace(monotonic=lambda: 0)
    monkeypatch.setattr(watch, "time", clock)
    tests = tuple(map(model.Test, "ABCD"))
    watching = watch.Watch(Launch(1, model.Program("gtest", (), "/"), tests, Checks("memcheck")))
    words = {"+": "[ RUN      ]", "-": "[       OK ]"}
    for now, late, marks in reads:
        clock.monotonic = lambda now=now: now
        watching.read("".join(f"{words[sign]} {test}\n" for sign, test in marks.split()), late)
    return [seen.seconds for seen in watching.report(0).tests.values()]


@pytest.mark.parametrize(
    ("reads", "expected"),
    [
        ([(0, 0, "+A"), (1, 0, "-A +B"), (4, 0, "-B")], [1, 3]),
        ([(0, 0, "+A"), (1, 0, "-A +B"), (10, 9, "-B +C -C +D -D")], [1, 3, 3, 3]),
        ([(0, 0, "+A"), (1, 0, "-A"), (10, 9, "+B -B +C -C +D -D")], [1, 3, 3, 3]),
        ([(0, 0, "+A"), (1, 0, "-A +B"), (10, 9, ""), (50, 0, "-B")], [1, 49]),
        ([(0, 0, "+A"), (1, 0, "-A +B"), (50, 9, "-B")], [1, 49]),
    ],
)
def test_tests_that_end_unread_share_the_wait(monkeypatch, reads, expected):
    assert durations(monkeypatch, *reads) == expected


@pytest.mark.parametrize("kind", [model.Test, Seen])
def test_every_field_reaches_the_other_process(kind):
    sent = kind(*(field.name for field in fields(kind)))
    assert pickle.loads(pickle.dumps(sent)) == sent
