"""The wrappers through which CTest entries start their test programs."""

import os
import re
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from cudasan_batch.workers.model.test import Program

from .base import Capture
from .command import COMMAND
from .ctest_scripts import ScriptCall, started_by
from .launchers import with_launcher_apart

#: Returns the kind of the program that a command runs.
Detect = Callable[[Sequence[str]], str]

_ENV_ARGUMENT = re.compile(r"--unset=(?P<unset>\w+)|(?P<name>\w+)=(?P<value>.*)", re.DOTALL)


@dataclass(frozen=True)
class _KnownScript:
    #: The CMake variable that holds the test program.
    program_variable: str
    #: The definition that keeps the script from starting a sanitizer of its own.
    without_sanitizer: str | None = None
    #: The variables that tell it from other projects' scripts of the same name.
    marks: tuple[str, ...] = ()


_KNOWN_SCRIPTS = {
    # rapids_test_add uses this one.
    "run_gpu_test.cmake": _KnownScript("command_to_run"),
    # CUB uses this one.
    "run_test.cmake": _KnownScript(
        "TEST", without_sanitizer="MODE=none", marks=("CCCL_SOURCE_DIR",)
    ),
}


@dataclass(frozen=True)
class Unwrapper:
    detect: Detect
    capture: Capture
    #: The variables that a program inherits.
    environment: Mapping[str, str]

    def unwrapped(self, program: Program) -> Program | None:
        """Return the test binary behind known wrappers, with all that they would give it."""
        inner = (
            _behind_env(program) or self._behind_script(program) or self.behind_launcher(program)
        )
        if not inner:
            return None
        executable = self._which(inner.argv[0], inner)
        if not executable:
            return None
        argv = (executable, *inner.argv[1:])
        inner = replace(inner, kind=self.detect(argv), argv=argv)
        return self.unwrapped(inner) if inner.kind == COMMAND else inner

    def behind_launcher(self, program: Program) -> Program | None:
        return with_launcher_apart(program, program.environment(self.environment).get("PATH"))

    def _which(self, name: str, program: Program) -> str | None:
        if "/" in name:
            return shutil.which(os.path.join(program.cwd, name))
        return shutil.which(name, path=program.env.get("PATH") or self.environment.get("PATH"))

    def _behind_script(self, program: Program) -> Program | None:
        call = ScriptCall.parse(program.argv)
        if not call:
            return None
        script = _known_script(call)
        if not script:
            return None
        binary = self._which(call.variables[script.program_variable], program)
        if not binary or self.detect([binary]) == COMMAND:
            return None
        return started_by(call, program, self.capture)


def without_sanitizer(program: Program) -> Program:
    """Tell a known wrapper to start its program directly, since ours must be the only sanitizer."""
    for start in range(len(program.argv)):  # Another wrapper may come before it.
        call = ScriptCall.parse(program.argv[start:])
        if not call:
            continue
        script = _known_script(call)
        if script and script.without_sanitizer:
            direct = call.defining(script.without_sanitizer)
            return replace(program, argv=(*program.argv[:start], *direct.argv))
    return program


def _known_script(call: ScriptCall) -> _KnownScript | None:
    script = _KNOWN_SCRIPTS.get(os.path.basename(call.script))
    if script and all(name in call.variables for name in (script.program_variable, *script.marks)):
        return script
    return None


def _behind_env(program: Program) -> Program | None:
    """Return the command in `env NAME=VALUE... COMMAND`, which may also follow `cmake -E`."""
    name = os.path.basename(program.argv[0])
    if name == "env":
        words = program.argv[1:]
    elif name == "cmake" and program.argv[1:3] == ("-E", "env"):
        words = program.argv[3:]
    else:
        return None
    changes: dict[str, str | None] = {}
    while words and (match := _ENV_ARGUMENT.fullmatch(words[0])):
        if match["unset"]:
            changes[match["unset"]] = None
        else:
            changes[match["name"]] = match["value"]
        words = words[1:]
    if words[:1] == ("--",):
        words = words[1:]
    if not words:
        return None
    return replace(program, argv=words).with_variables(changes)
