"""The wrappers through which CTest entries start their test programs."""

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from cudasan_batch.workers.model.test import Program

from .base import Capture
from .command import COMMAND

# CMake keeps a command that a function replaces, under its name with an underscore in front.
_TRIAL = r"""
cmake_policy(VERSION 3.15)
function(execute_process)
  string(ASCII 31 separator)
  math(EXPR last "${ARGC} - 1")
  foreach(index RANGE ${last})
    file(APPEND "${CUDASAN_TRIAL}/words" "${ARGV${index}}${separator}")
  endforeach()
  _execute_process(COMMAND /usr/bin/env -0 OUTPUT_FILE "${CUDASAN_TRIAL}/after")
  cmake_parse_arguments(PARSE_ARGV 0 call "" RESULT_VARIABLE "")
  if(call_RESULT_VARIABLE)
    set(${call_RESULT_VARIABLE} 0 PARENT_SCOPE)
  endif()
endfunction()
_execute_process(COMMAND /usr/bin/env -0 OUTPUT_FILE "${CUDASAN_TRIAL}/before")
include("${CUDASAN_SCRIPT}")
"""

#: With these, a script may prepare for its program or judge it in ways that a trial cannot see.
_OTHER_WORK = re.compile(
    r"^\s*(?:file|include|configure_file|exec_program|cmake_language)\s*\(", re.I | re.M
)

#: Options of `execute_process` that take one value, and leave the program and its output alone.
_HARMLESS = ("RESULT_VARIABLE", "COMMAND_ECHO", "COMMAND_ERROR_IS_FATAL")

_KEYWORD = re.compile(
    r"COMMAND(_\w+)?|(RESULTS?|INPUT|(ECHO_)?(OUTPUT|ERROR))_(VARIABLE|FILE|QUIET|STRIP_\w+)"
    r"|WORKING_DIRECTORY|TIMEOUT|ENCODING|ENVIRONMENT(_MODIFICATION)?"
)


@dataclass(frozen=True)
class ScriptCall:
    """`cmake -DNAME=VALUE... -P SCRIPT`."""

    cmake: str
    #: As they were written, without `-D`.
    definitions: tuple[str, ...]
    script: str

    @classmethod
    def parse(cls, argv: Sequence[str]) -> Self | None:
        if not argv or os.path.basename(argv[0]) != "cmake":
            return None
        definitions: list[str] = []
        rest = iter(argv[1:])
        for word in rest:
            value = word[2:].removeprefix("=") or next(rest, "")
            if word.startswith("-P") and next(rest, None) is None:
                return cls(argv[0], tuple(definitions), value)
            if not word.startswith("-D"):
                break
            definitions.append(value)
        return None

    @property
    def variables(self) -> Mapping[str, str]:
        pairs = (each.partition("=") for each in self.definitions)
        return {name.partition(":")[0]: value for name, _, value in pairs}

    @property
    def argv(self) -> tuple[str, ...]:
        return self.cmake, *(f"-D{each}" for each in self.definitions), "-P", self.script

    def defining(self, *definitions: str) -> Self:
        return replace(self, definitions=(*self.definitions, *definitions))


def _only_command(words: list[str]) -> tuple[str, ...]:
    """Empty unless these arguments of `execute_process` start one program, and do no more."""
    for option in _HARMLESS:
        if option in words:
            del words[words.index(option) : words.index(option) + 2]
    plain = words[:1] == ["COMMAND"] and not any(map(_KEYWORD.fullmatch, words[1:]))
    return tuple(words[1:]) if plain else ()


def _environment(file: Path) -> dict[str, str]:
    pairs = os.fsdecode(file.read_bytes()).split("\0")[:-1]
    return dict(each.partition("=")[::2] for each in pairs)


def started_by(call: ScriptCall, program: Program, capture: Capture) -> Program | None:
    """None unless the script starts one program, and passes if that exits with status 0."""
    script = Path(program.cwd, call.script)
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        (scratch / "trial.cmake").write_text(_TRIAL)
        trial = call.defining(f"CUDASAN_TRIAL={scratch}", f"CUDASAN_SCRIPT={script}")
        trial = replace(trial, script=str(scratch / "trial.cmake"))
        try:
            if _OTHER_WORK.search(script.read_text(errors="replace")):
                return None
            status, _, _ = capture(replace(program, argv=trial.argv))
            words = os.fsdecode((scratch / "words").read_bytes()).split("\x1f")[:-1]
            before, after = _environment(scratch / "before"), _environment(scratch / "after")
        except OSError:
            return None
    if status or not (argv := _only_command(words)):
        return None
    names = sorted(before.keys() | after.keys())
    changes = {name: after.get(name) for name in names if before.get(name) != after.get(name)}
    return replace(program, argv=argv, env={**program.env, **changes})


Detect = Callable[[Sequence[str]], str]


@dataclass(frozen=True)
class _Script:
    #: The CMake variable that holds the test program.
    program: str
    #: The definition that keeps it from starting a sanitizer of its own.
    without_sanitizer: str | None = None
    #: A variable that tells it from other projects' scripts of that name.
    mark: str | None = None


_SCRIPTS = {
    "run_gpu_test.cmake": _Script("command_to_run"),  # rapids_test_add
    "run_test.cmake": _Script("TEST", "MODE=none", mark="CCCL_SOURCE_DIR"),  # CUB
}

_ASSIGNMENT = re.compile(r"--unset=(\w+)|(\w+)=(.*)", re.DOTALL)


def _known(call: ScriptCall) -> _Script | None:
    script = _SCRIPTS.get(os.path.basename(call.script))
    if script and {script.program, script.mark or script.program} <= call.variables.keys():
        return script
    return None


def without_sanitizer(program: Program) -> Program:
    """A known wrapper is told to start its program directly, since ours is the only sanitizer."""
    for start in range(len(program.argv)):  # Another wrapper may come before it.
        call = ScriptCall.parse(program.argv[start:])
        if call and (script := _known(call)) and script.without_sanitizer:
            told = call.defining(script.without_sanitizer)
            return replace(program, argv=(*program.argv[:start], *told.argv))
    return program


def _behind_env(program: Program) -> Program | None:
    """`env NAME=VALUE... COMMAND`, or the same after `cmake -E`."""
    name, words = os.path.basename(program.argv[0]), list(program.argv[1:])
    if name == "cmake" and words[:2] == ["-E", "env"]:
        del words[:2]
    elif name != "env":
        return None
    env = dict(program.env)
    while words and (match := _ASSIGNMENT.fullmatch(words[0])):
        env[match[1] or match[2]] = match[3]
        del words[0]
    if words[:1] == ["--"]:
        del words[0]
    return replace(program, argv=tuple(words), env=env) if words else None


@dataclass(frozen=True)
class Unwrapper:
    detect: Detect
    capture: Capture
    #: What a program's `env` changes.
    environment: Mapping[str, str]

    def _located(self, name: str, program: Program) -> str | None:
        if "/" in name:
            return shutil.which(os.path.join(program.cwd, name))
        return shutil.which(name, path=program.env.get("PATH") or self.environment.get("PATH"))

    def _behind_script(self, program: Program) -> Program | None:
        call = ScriptCall.parse(program.argv)
        if not (call and (script := _known(call))):
            return None
        binary = self._located(call.variables[script.program], program)
        if not binary or self.detect([binary]) == COMMAND:
            return None
        return started_by(call, program, self.capture)

    def unwrapped(self, program: Program) -> Program | None:
        """The framework's program behind known wrappers, with all that they would give it."""
        inner = _behind_env(program) or self._behind_script(program)
        if not (inner and (path := self._located(inner.argv[0], inner))):
            return None
        argv = (path, *inner.argv[1:])
        inner = replace(inner, kind=self.detect(argv), argv=argv)
        return self.unwrapped(inner) if inner.kind == COMMAND else inner
