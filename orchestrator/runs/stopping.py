"""Turns signals, a deadline and the caller's event into a request to stop."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

#: This share of a budget is kept for shutting down and publishing, up to a limit.
_RESERVE_SHARE = 0.1
_MAX_RESERVE_SECONDS = 15


def _signals_to_handle() -> list[signal.Signals]:
    if threading.current_thread() is not threading.main_thread():
        return []  # Only the main thread may set handlers.
    signals = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # Under nohup, a hang-up is not for us.
        signals.append(signal.SIGHUP)
    return signals


class Stop:
    """Tells a sweep whether it must stop, and why."""

    def __init__(self, max_duration: float | None, asked: threading.Event | None) -> None:
        self._asked = asked
        self._began = time.monotonic()
        self._deadline = self._began + (max_duration or math.inf)
        self._budget_ends = math.inf
        self._signals = _signals_to_handle()
        self._received_signal: int | None = None

    @property
    def _interruption(self) -> str | None:
        """Why the sweep must stop, or None while it may go on."""
        if self._received_signal:
            return f"interrupted by {signal.Signals(self._received_signal).name}"
        if self._asked and self._asked.is_set():
            return "stopped by the caller"
        if time.monotonic() > self._deadline:
            return "stopped at --max-duration"
        return None

    @property
    def reason(self) -> str | None:
        return self._interruption or ("the budget was spent" if self.budget_spent else None)

    @property
    def budget_spent(self) -> bool:
        """Whether the budget is the only reason to stop, so that the run counts as finished."""
        return self.budget_left() <= 0 and not self._interruption

    def set_budget(self, seconds: float) -> None:
        reserve = min(_RESERVE_SHARE * seconds, _MAX_RESERVE_SECONDS)
        self._budget_ends = self._began + seconds - reserve

    def budget_left(self) -> float:
        return self._budget_ends - time.monotonic()

    def request(self, number: int, frame: object = None) -> None:
        """Handle a signal."""
        self._received_signal = number

    def listen(self) -> None:
        """Install the handlers. Call this again after starting Ray, which replaces SIGTERM's."""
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
