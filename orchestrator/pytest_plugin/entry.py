"""The plugin that every pytest loads. Without `--cudasan`, it only adds that option.

This module imports nothing else of ours until the option is given.
"""

from __future__ import annotations

import os
from collections.abc import Iterator

import pytest

from . import OPTION

#: A sweep sets the first of these in each of its processes, and the sanitizer sets the second.
_ALREADY_SANITIZED = ("CUDASAN_OWNER", "NV_SANITIZER_INJECTION_PORT_BASE")
_OFF = "off"
_SESSION = "cudasan-session"


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.getgroup("cudasan", "cudasan-batch").addoption(
        OPTION,
        nargs="?",
        const="",
        metavar="TOOL",
        help="Run the selected tests under compute-sanitizer. TOOL is memcheck, racecheck,"
        " initcheck, synccheck, all or off. By default, the tools of cudasan.toml, or memcheck.",
    )


def _is_wanted(tool: str | None) -> bool:
    """The option may be in `addopts`, where the sanitized processes meet it again."""
    if tool is None or tool == _OFF:
        return False
    return not any(name in os.environ for name in _ALREADY_SANITIZED)


@pytest.hookimpl(hookwrapper=True, tryfirst=True)
def pytest_load_initial_conftests(
    early_config: pytest.Config, parser: pytest.Parser, args: list[str]
) -> Iterator[None]:
    """Start the sweep before any conftest.py is imported, so that both take their time together."""
    options = early_config.known_args_namespace
    if OPTION in args:
        # A tool follows "=". pytest has taken the word after the bare option for one.
        args[:] = [f"{OPTION}=" if word == OPTION else word for word in args]
        parsed = parser.parse_known_args(args)
        options.cudasan = parsed.cudasan
        options.file_or_dir = parsed.file_or_dir
    if _is_wanted(options.cudasan):
        from .session import SanitizedSession

        early_config.pluginmanager.register(SanitizedSession(early_config), _SESSION)
    yield


def pytest_configure(config: pytest.Config) -> None:
    if _is_wanted(config.option.cudasan) and not config.pluginmanager.has_plugin(_SESSION):
        raise pytest.UsageError(f"{OPTION} must be on the command line or in addopts")
