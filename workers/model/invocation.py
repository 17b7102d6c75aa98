"""An invocation is a command as a value. It becomes shell text only when it is printed."""

from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Variable:
    name: str
    value: str
    #: Whether the sweep set it, such as to turn a pool off. Otherwise the settings state it.
    is_switch: bool = False


@dataclass(frozen=True, kw_only=True)
class Invocation:
    """Runs one test, or a whole suite, under the sanitizer. Its paths are absolute.

    It holds no secret, but a reference to the variable of each one that it needs.
    """

    directory: str
    #: The variables to remove from the reader's environment.
    unset: Sequence[str] = ()
    variables: Sequence[Variable] = ()
    #: Whether Python must find our start-up hook, which acts on some of the variables.
    needs_hook: bool = False
    sanitizer: str
    flags: Sequence[str]
    #: The words that follow the sanitizer's flags.
    arguments: Sequence[str]
    #: The file that defines the test, if its framework tells.
    test_file: str | None = None
    #: The variables and fixtures that only CTest gives the test, if this command bypasses CTest.
    left_to_ctest: Sequence[str] = ()
