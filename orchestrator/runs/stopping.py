"""Turns signals, a deadline and the caller's event into a request to stop."""

import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)

BUDGET_SPENT = "the budget was spent"

#: Of a budget, this share is kept for shutting down and publishing, up to this many seconds.
_RESERVE_SHARE, _MAX_RESERVE = 0.1, 15


class Stop:
    def __init__(self, max_duration: float | None, asked: threading.Event | None) -> None:
        self._asked = asked
        self._began = time.monotonic()
        self._deadline = self._began + (max_duration or float("inf"))
        self._budget_ends = float("inf")
        self._signal: int | None = None
        # Under nohup, a hang-up is not meant for us.
        self._signals = [
            n for n in _SIGNALS if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN
        ]
        if threading.current_thread() is not threading.main_thread():
            self._signals = []

    @property
    def reason(self) -> str | None:
        if self._signal:
            return f"interrupted by {signal.Signals(self._signal).name}"
        if self._asked and self._asked.is_set():
            return "stopped by the caller"
        if time.monotonic() > self._deadline:
            return "stopped at --max-duration"
        return BUDGET_SPENT if self.budget_left() <= 0 else None

    def set_budget(self, seconds: float) -> None:
        self._budget_ends = self._began + seconds - min(_RESERVE_SHARE * seconds, _MAX_RESERVE)

    def budget_left(self) -> float:
        return self._budget_ends - time.monotonic()

    def request(self, number: int, frame: object = None) -> None:
        self._signal = number

    def listen(self) -> None:
        """Ray installs its own SIGTERM handler when it starts, so this is called again then."""
        for number in self._signals:
            signal.signal(number, self.request)

    @contextmanager
    def listening(self) -> Iterator[None]:
        before = {number: signal.getsignal(number) for number in self._signals}
        self.listen()
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, handler)
