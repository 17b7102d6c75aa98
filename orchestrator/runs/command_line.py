"""A repeat command in its parts.

The store keeps it with absolute paths, so that it runs from any directory of the machine that
made it. Reports print it relative to the repository, so that it runs in any checkout.
"""

import os
import re
import shlex
import shutil
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import PurePosixPath
from typing import Self

from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.frameworks.arguments import is_python
from cudasan_batch.workers.model.invocation import Invocation
from cudasan_batch.workers.python.hook import PLUGIN_DIRECTORY

_INHERITED = "${PYTHONPATH:+:$PYTHONPATH}"

_ASK_FOR_PLUGIN = "$(cudasan-batch --plugin-directory)"

#: Wherever the machine that ran the command had it.
_PLUGIN = re.compile(r"^PYTHONPATH=[^:]*/(?:frameworks/plugin|python/hook)(?=:|\$|$)")

_REMARK = re.compile(r"  # CTest also provides '[^']*'$")

_SYSTEM_DIRECTORIES = ("/bin", "/usr/bin", "/usr/local/bin")

_SETTINGS_FILES = ("cudasan.toml", "pyproject.toml")

_LAUNCHERS = ("compute-sanitizer", "pytest", "lit")

_DEFAULT_FLAG = "--leak-check=no"

#: Flags that find only one kind of defect.
_ONLY_FOR = {"--leak-check=full": "leak", "--track-stream-ordered-races=all": "stream-order"}


def paths_under(*directories: str) -> re.Pattern[str]:
    """Matches one of them where a path starts with it, also inside a longer text."""
    names = "|".join(map(re.escape, sorted(directories, key=len, reverse=True)))
    return re.compile(rf"""(?:(?<![\w./~+-])|(?<=^-[A-Za-z]))(?:{names})(?![^/:;,\s"'])""")


def split_env(words: list[str]) -> tuple[list[str], dict[str, str], list[str]]:
    """What a leading `env` removes and sets, and the command that it runs."""
    if words[:1] != ["env"]:
        return [], {}, words
    unset, rest = list[str](), words[1:]
    while rest[:1] == ["-u"]:
        unset, rest = [*unset, *rest[1:2]], rest[2:]
    pairs = list(takewhile(lambda word: "=" in word and not word.startswith("/"), rest))
    return unset, dict(pair.split("=", 1) for pair in pairs), rest[len(pairs) :]


@dataclass(frozen=True, kw_only=True)
class CommandLine:
    cwd: str
    unset: tuple[str, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)
    #: Whether Python must find our start-up hook.
    hook: bool = False
    sanitizer: str
    flags: tuple[str, ...]
    argv: tuple[str, ...]
    remark: str = ""

    @classmethod
    def parse(cls, command: str | None) -> Self | None:
        """A stored command, of this release or an earlier one. None for any other text."""
        remark = "".join(_REMARK.findall(command or ""))
        try:
            cd, cwd, then, *words = shlex.split((command or "").removesuffix(remark))
            unset, env, (sanitizer, *rest) = split_env(words)
        except ValueError:
            return None
        flags = tuple(takewhile(lambda word: word.startswith("--"), rest))
        if (cd, then) != ("cd", "&&") or not (argv := tuple(rest[len(flags) :])):
            return None
        if plugin := _PLUGIN.match(path := f"PYTHONPATH={env.get('PYTHONPATH')}"):
            env["PYTHONPATH"] = path[plugin.end() + 1 :]
            if path.endswith(_INHERITED):
                del env["PYTHONPATH"]
        return cls(
            cwd=cwd,
            unset=tuple(unset),
            env=env,
            hook=bool(plugin),
            sanitizer=sanitizer,
            flags=flags,
            argv=argv,
            remark=remark,
        )

    def _variables(self, plugin: str, quote: "_Quoter | None" = None) -> list[str]:
        word = quote.text if quote else shlex.quote
        values = {name: word(value) for name, value in self.env.items()}
        if self.hook:
            stated = values.get("PYTHONPATH")
            values["PYTHONPATH"] = plugin + (f":{stated}" if stated else f'"{_INHERITED}"')
        unset = [each for name in self.unset for each in ("-u", shlex.quote(name))]
        return [*unset, *(f"{shlex.quote(name)}={value}" for name, value in values.items())]

    def stored(self) -> str:
        variables = self._variables(shlex.quote(PLUGIN_DIRECTORY))
        command = shlex.join([self.sanitizer, *self.flags, *self.argv])
        words = ["env", *variables, command] if variables else [command]
        return f"cd {shlex.quote(self.cwd)} && {' '.join(words)}{self.remark}"

    def short(self, root: str, kind: str | None = None, here: bool = False) -> str:
        """To run from the root of any checkout, for a defect of this kind.

        With `here`, a program that this machine has, but not on its PATH, keeps its directory.
        """
        quote = _Quoter(root, self.cwd, here)
        words = self._variables(f'"{_ASK_FOR_PLUGIN}"', quote)
        if self.unset or not all(name.isidentifier() and name.isascii() for name in self.env):
            words.insert(0, "env")
        words.append(quote.program(self.sanitizer))
        words += [quote.argument(flag) for flag in self.flags if _is_needed(flag, kind)]
        argv = split_env(list(self.argv))[2]
        words += [quote.argument(word) for word in self.argv[: -len(argv) or None]]
        words += [*map(quote.program, argv[:1]), *map(quote.argument, argv[1:])]
        return quote.in_directory(words) + self.remark


def _is_needed(flag: str, kind: str | None) -> bool:
    return flag != _DEFAULT_FLAG and (not kind or _ONLY_FOR.get(flag, kind) == kind)


def _below(directory: str, path: str) -> str | None:
    """The path from that directory, in a form that cannot be taken for an option."""
    if not PurePosixPath(path).is_relative_to(directory):
        return None
    relative = path[len(directory) :].lstrip("/") or "."
    return f"./{relative}" if relative.startswith("-") else relative


class _Quoter:
    """Words for a shell that was in `root` before it went to `cwd`."""

    def __init__(self, root: str, cwd: str, here: bool) -> None:
        self._root, self._cwd, self._here = root, cwd, here
        self._variable = '"$PWD"' if cwd == root else '"$OLDPWD"'

    def in_directory(self, words: list[str]) -> str:
        if self._cwd == self._root:
            return " ".join(words)
        # In brackets, so that the reader's shell stays where the next command starts.
        directory = _below(self._root, self._cwd) or self._cwd
        return f"(cd {shlex.quote(directory)} && {' '.join(words)})"

    def text(self, text: str) -> str:
        parts = paths_under(self._root).split(text)
        return self._variable.join(part and shlex.quote(part) for part in parts) or "''"

    def _relative(self, word: str) -> str | None:
        inside = _below(self._root, self._cwd) and len(paths_under(self._root).findall(word)) == 1
        return _below(self._cwd, word) if inside else None

    def argument(self, word: str) -> str:
        if plugin := _PLUGIN.match(word):
            rest = word[plugin.end() :]
            return f'PYTHONPATH="{_ASK_FOR_PLUGIN}"{rest and self.text(rest)}'
        relative = self._relative(word)
        return shlex.quote(relative) if relative else self.text(word)

    def program(self, path: str) -> str:
        directory, name = os.path.split(path)
        shared = is_python([path]) or name in _LAUNCHERS or directory in _SYSTEM_DIRECTORIES
        if shared and (name == "compute-sanitizer" or not _below(self._root, path)):
            on_path = os.path.dirname(shutil.which(name) or "") == directory
            if on_path or not (self._here and os.path.exists(path)):
                return shlex.quote(name)
        if relative := self._relative(path):
            return shlex.quote(relative if "/" in relative else f"./{relative}")
        return self.text(path)


def _line(invocation: Invocation) -> CommandLine:
    left = " ".join(invocation.left_to_ctest)
    return CommandLine(
        cwd=invocation.directory,
        unset=tuple(invocation.unset),
        env={each.name: each.value for each in invocation.variables},
        hook=invocation.needs_hook,
        sanitizer=invocation.sanitizer,
        flags=tuple(invocation.flags),
        argv=tuple(invocation.arguments),
        remark=f"  # CTest also provides {left!a}" if left else "",
    )


def absolute_command(invocation: Invocation) -> str:
    """Return shell text that runs it from any directory of the machine that ran it."""
    return _line(invocation).stored()


def relative_command(
    invocation: Invocation, root: str | None, kind: str | None = None, here: bool = False
) -> str:
    """Return shell text that runs it from the root of any checkout, for a defect of this kind."""
    if not root or root == "/":
        return absolute_command(invocation)
    return _line(invocation).short(root, kind, here)


def short_command(
    command: str | None, root: str | None, kind: str | None = None, here: bool = False
) -> str | None:
    """A stored command as reports print it."""
    line = CommandLine.parse(command)
    return line.short(root, kind, here) if line and root and root != "/" else command


def submit_command(run: RunRow) -> str | None:
    """What sweeps the same tests from the root of any checkout."""
    if not ((how := run.submitted) and run.root and run.root != "/"):
        return None
    quote = _Quoter(run.root, how.cwd, here=False)
    config = PurePosixPath(how.config)
    found = config.name in _SETTINGS_FILES and _below(str(config.parent), how.cwd)
    words = [*how.suites, *([] if found else ["--config", how.config]), *how.options]
    return quote.in_directory(["cudasan-batch submit", *map(quote.argument, words)])
