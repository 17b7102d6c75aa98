"""Finds the program that a CMake script would start, by a trial run that starts nothing."""

import os
import re
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from cudasan_batch.workers.model.test import Changes, Program

from .base import Capture

# This runs a script with an `execute_process` that records its arguments and starts nothing.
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
    r"^\s*(?:file|include|configure_file|exec_program|cmake_language)\s*\(",
    re.IGNORECASE | re.MULTILINE,
)

#: These options of `execute_process` take one value, and leave the program and its output alone.
_HARMLESS = ("RESULT_VARIABLE", "COMMAND_ECHO", "COMMAND_ERROR_IS_FATAL")

#: This matches every keyword of `execute_process`.
_KEYWORD = re.compile(
    r"COMMAND(_\w+)?|(RESULTS?|INPUT|(ECHO_)?(OUTPUT|ERROR))_(VARIABLE|FILE|QUIET|STRIP_\w+)"
    r"|WORKING_DIRECTORY|TIMEOUT|ENCODING|ENVIRONMENT(_MODIFICATION)?"
)


@dataclass(frozen=True)
class ScriptCall:
    """A command of the form `cmake -DNAME=VALUE... -P SCRIPT`."""

    cmake: str
    #: Each is as it was written, without `-D`.
    definitions: tuple[str, ...]
    script: str

    @classmethod
    def parse(cls, argv: Sequence[str]) -> Self | None:
        """Return None for a command of any other form."""
        if not argv or os.path.basename(argv[0]) != "cmake":
            return None
        definitions: list[str] = []
        rest = iter(argv[1:])
        for word in rest:
            option = word[:2]
            value = word[2:].removeprefix("=") or next(rest, "")
            if option == "-D":
                definitions.append(value)
            elif option == "-P" and not list(rest):
                return cls(argv[0], tuple(definitions), value)
            else:
                return None
        return None

    @property
    def variables(self) -> Mapping[str, str]:
        variables = {}
        for definition in self.definitions:
            name_and_type, _, value = definition.partition("=")
            variables[name_and_type.partition(":")[0]] = value
        return variables

    @property
    def argv(self) -> tuple[str, ...]:
        options = [f"-D{definition}" for definition in self.definitions]
        return (self.cmake, *options, "-P", self.script)

    def defining(self, *definitions: str) -> Self:
        return replace(self, definitions=(*self.definitions, *definitions))


def started_by(call: ScriptCall, program: Program, capture: Capture) -> Program | None:
    """Return the program that a script starts, with the variables that the script gives it.

    The result is None unless the script starts just one program, and passes if that one does.
    """
    script = Path(program.cwd, call.script)
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        trial_script = scratch / "trial.cmake"
        trial_script.write_text(_TRIAL)
        trial = call.defining(f"CUDASAN_TRIAL={scratch}", f"CUDASAN_SCRIPT={script}")
        trial = replace(trial, script=str(trial_script))
        try:
            if _OTHER_WORK.search(script.read_text(errors="replace")):
                return None
            status, _, _ = capture(replace(program, argv=trial.argv))
            words = _read_items(scratch / "words", terminator="\x1f")
            before = _read_environment(scratch / "before")
            after = _read_environment(scratch / "after")
        except OSError:
            return None
    argv = _only_command(words)
    if status or not argv:
        return None
    return replace(program, argv=argv).with_variables(_changes(before, after))


def _read_items(file: Path, terminator: str) -> list[str]:
    return os.fsdecode(file.read_bytes()).split(terminator)[:-1]


def _read_environment(file: Path) -> dict[str, str]:
    assignments = [item.partition("=") for item in _read_items(file, terminator="\0")]
    return {name: value for name, _, value in assignments}


def _changes(before: Mapping[str, str], after: Mapping[str, str]) -> Changes:
    names = sorted(before.keys() | after.keys())
    return {name: after.get(name) for name in names if before.get(name) != after.get(name)}


def _only_command(arguments: Sequence[str]) -> tuple[str, ...] | None:
    """Return the command in the arguments of `execute_process`, if they ask for nothing else."""
    words = list(arguments)
    for option in _HARMLESS:
        if option in words:
            position = words.index(option)
            del words[position : position + 2]
    if words[:1] != ["COMMAND"]:
        return None
    command = tuple(words[1:])
    return None if any(_KEYWORD.fullmatch(word) for word in command) else command
