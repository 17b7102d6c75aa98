"""The lines by which a fork server and its processes tell the worker how they fare."""

from __future__ import annotations

import os
from typing import NoReturn

#: Each message starts with this, and goes on with one of the words below.
MARK = "##cudasan## fork server:"
READY = "ready"
#: A fork would not behave as a plain start does. The reason follows.
REFUSED = "refused"
USED_CUDA = "used-cuda"
#: The forked process has ended. Its exit status follows, or minus the number of its signal.
ENDED = "ended"


class Output:
    """Writes to the sanitizer's pipe, even while a test's output is captured."""

    def __init__(self) -> None:
        self._descriptor = os.dup(1)

    def write_line(self, text: str) -> None:
        os.write(self._descriptor, f"{text}\n".encode(errors="replace"))

    def say(self, word: str, detail: object = "") -> None:
        self.write_line(f"{MARK} {word} {detail}")

    def refuse(self, reason: str) -> NoReturn:
        self.say(REFUSED, " ".join(reason.split())[:300])
        os._exit(1)
