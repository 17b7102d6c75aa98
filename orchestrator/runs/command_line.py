"""Turns an invocation into shell text.

The absolute form runs from any directory of the machine that was swept. The relative form, which
reports print, runs from the root of any checkout.
"""

import os
import re
import shlex
import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import takewhile
from pathlib import PurePosixPath

from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.frameworks.launchers import start_of_command
from cudasan_batch.workers.model.finding import Kind
from cudasan_batch.workers.model.invocation import Invocation
from cudasan_batch.workers.model.secrets import REFERENCE
from cudasan_batch.workers.python.hook import PLUGIN_DIRECTORY
from cudasan_batch.workers.python.programs import is_python

_INHERITED_PATH = '"${PYTHONPATH:+:$PYTHONPATH}"'

_ASK_FOR_HOOK = '"$(cudasan-batch --plugin-directory)"'

#: The directory of our start-up hook, wherever the machine that ran the command had it.
_HOOK_ON_PATH = re.compile(r"^PYTHONPATH=[^:]*/(?:frameworks/plugin|python/hook)(?=:|\$|$)")

_SANITIZER = "compute-sanitizer"

_SYSTEM_DIRECTORIES = ("/bin", "/usr/bin", "/usr/local/bin")

#: Like Python itself, these are in another directory on each machine.
_PYTHON_TOOLS = ("lit",)

_SETTINGS_FILES = ("cudasan.toml", "pyproject.toml")

_SANITIZER_DEFAULTS = ("--leak-check=no",)

#: Each of these flags finds only one kind of defect.
_KIND_FOUND_BY = {
    "--leak-check=full": Kind.LEAK,
    "--track-stream-ordered-races=all": Kind.STREAM_ORDER,
}


def _quote(word: str) -> str:
    """Quote a word. The shell fills in each secret, or stops and names the variable it lacks."""
    if not REFERENCE.search(word):
        return shlex.quote(word)
    quoted = []
    for index, part in enumerate(REFERENCE.split(word)):
        is_variable = index % 2 == 1
        if is_variable:
            quoted.append(f'"${{{part}:?}}"')
        elif part:
            quoted.append(shlex.quote(part))
    return "".join(quoted)


def paths_under(*directories: str) -> re.Pattern[str]:
    """Match one of the directories where a path starts with it, also inside a longer text."""
    names = "|".join(map(re.escape, sorted(directories, key=len, reverse=True)))
    start_of_path = r"(?:(?<![\w./~+-])|(?<=^-[A-Za-z]))"  # The second is for such as -I/path.
    end_of_name = r"""(?![^/:;,\s"'])"""
    return re.compile(f"{start_of_path}(?:{names}){end_of_name}")


def split_env(arguments: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Return the variables that a leading `env` sets, and the command that follows them."""
    if not arguments or arguments[0] != "env":
        return {}, list(arguments)
    rest = list(arguments[1:])
    while rest[:1] == ["-u"]:
        rest = rest[2:]
    assignments = list(takewhile(_is_assignment, rest))
    return dict(each.split("=", 1) for each in assignments), rest[len(assignments) :]


def _is_assignment(word: str) -> bool:
    return "=" in word and not word.startswith("/")


def _path_from(directory: str, path: str) -> str | None:
    """Return a relative path that cannot be taken for an option, or None if it lies outside."""
    if not PurePosixPath(path).is_relative_to(directory):
        return None
    relative = path[len(directory) :].lstrip("/") or "."
    return f"./{relative}" if relative.startswith("-") else relative


@dataclass(frozen=True)
class _Shell:
    """Quotes words for a shell that starts in a checkout's `root`, and then goes to `directory`."""

    root: str
    directory: str

    def line(self, words: list[str]) -> str:
        command = " ".join(words)
        if self.directory == self.root:
            return command
        directory = _path_from(self.root, self.directory) or self.directory
        # The brackets leave the reader's shell in the root, where the next command starts.
        return f"(cd {_quote(directory)} && {command})"

    def text(self, text: str) -> str:
        """Quote any text, with a variable of the shell in place of the root."""
        root = '"$PWD"' if self.directory == self.root else '"$OLDPWD"'
        parts = paths_under(self.root).split(text)
        return root.join(_quote(part) if part else "" for part in parts) or "''"

    def _relative(self, word: str) -> str | None:
        runs_in_checkout = _path_from(self.root, self.directory) is not None
        is_one_path = len(paths_under(self.root).findall(word)) == 1
        return _path_from(self.directory, word) if runs_in_checkout and is_one_path else None

    def argument(self, word: str) -> str:
        if hook := _HOOK_ON_PATH.match(word):
            rest = word[hook.end() :]
            return f"PYTHONPATH={_ASK_FOR_HOOK}{self.text(rest) if rest else ''}"
        relative = self._relative(word)
        return _quote(relative) if relative else self.text(word)

    def _is_installed_tool(self, path: str) -> bool:
        directory, name = os.path.split(path)
        if name == _SANITIZER:
            return True
        if _path_from(self.root, path):
            return False
        return is_python([path]) or name in _PYTHON_TOOLS or directory in _SYSTEM_DIRECTORIES

    def program(self, path: str, *, here: bool) -> str:
        """Leave an installed tool to the reader's PATH, unless that is known to lack it."""
        directory, name = os.path.split(path)
        if self._is_installed_tool(path):
            on_path = os.path.dirname(shutil.which(name) or "") == directory
            needs_directory = here and os.path.exists(path) and not on_path
            if not needs_directory:
                return _quote(name)
        if relative := self._relative(path):
            return _quote(relative if "/" in relative else f"./{relative}")
        return self.text(path)


def _environment(invocation: Invocation, hook: str, quote: Callable[[str], str]) -> list[str]:
    """Return the arguments of `env`. `hook` is shell text for the start-up hook's directory."""
    values = {each.name: quote(each.value) for each in invocation.variables}
    if invocation.needs_hook:
        stated = values.get("PYTHONPATH")
        values["PYTHONPATH"] = f"{hook}:{stated}" if stated else f"{hook}{_INHERITED_PATH}"
    removals = [f"-u {_quote(name)}" for name in invocation.unset]
    assignments = [f"{_quote(name)}={value}" for name, value in values.items()]
    return [*removals, *assignments]


def _needs_env(invocation: Invocation) -> bool:
    """Tell whether the shell's own `NAME=value` cannot make these changes."""
    names = (each.name for each in invocation.variables)
    has_plain_names = all(name.isidentifier() and name.isascii() for name in names)
    return bool(invocation.unset) or not has_plain_names


def _comment(invocation: Invocation) -> str:
    names = " ".join(invocation.left_to_ctest)
    return f"  # CTest also provides {names!a}" if names else ""


def _is_needed(flag: str, kind: str | None) -> bool:
    if flag in _SANITIZER_DEFAULTS:
        return False
    finds_another_kind = flag in _KIND_FOUND_BY and _KIND_FOUND_BY[flag] != kind
    return not (kind and finds_another_kind)


def absolute_command(invocation: Invocation) -> str:
    """Return shell text that runs it from any directory of the machine that ran it."""
    words = [invocation.sanitizer, *invocation.flags, *invocation.arguments]
    command = " ".join(map(_quote, words))
    environment = _environment(invocation, _quote(PLUGIN_DIRECTORY), _quote)
    if environment:
        command = " ".join(["env", *environment, command])
    return f"cd {_quote(invocation.directory)} && {command}{_comment(invocation)}"


def relative_command(
    invocation: Invocation, root: str | None, kind: str | None = None, *, here: bool = False
) -> str:
    """Return shell text that runs it from the root of any checkout, for a defect of this kind.

    With `here`, a program that this machine has, but not on its PATH, keeps its directory.
    """
    if not root or root == "/":
        return absolute_command(invocation)
    shell = _Shell(root, invocation.directory)
    words = ["env"] if _needs_env(invocation) else []
    words += _environment(invocation, _ASK_FOR_HOOK, shell.text)
    words.append(shell.program(invocation.sanitizer, here=here))
    words += [shell.argument(flag) for flag in invocation.flags if _is_needed(flag, kind)]

    _, command = split_env(invocation.arguments)
    program_index = len(invocation.arguments) - len(command)
    rank_index = start_of_command(invocation.arguments, os.path.isabs)
    for index, word in enumerate(invocation.arguments):
        is_program = index in (program_index, rank_index)
        words.append(shell.program(word, here=here) if is_program else shell.argument(word))
    return shell.line(words) + _comment(invocation)


def submit_command(run: RunRow) -> str | None:
    """Return shell text that sweeps the same tests from the root of any checkout."""
    submitted = run.submitted
    if not submitted or not run.root or run.root == "/":
        return None
    config = PurePosixPath(submitted.config)
    is_above = _path_from(str(config.parent), submitted.cwd) is not None
    arguments = list(submitted.suites)
    if not (is_above and config.name in _SETTINGS_FILES):
        arguments += ["--config", submitted.config]
    arguments += submitted.options
    if submitted.args:
        arguments += ["--", *submitted.args]
    shell = _Shell(run.root, submitted.cwd)
    return shell.line(["cudasan-batch submit", *map(shell.argument, arguments)])
