"""The time that a Python process spends on other things than running its tests' code."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Overhead:
    #: The name of its part in a run's timing, such as "imports".
    activity: str
    #: Whether these seconds are also among the seconds of a test.
    in_test: bool
    seconds: float
