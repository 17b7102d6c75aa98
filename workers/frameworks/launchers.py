"""Reads the command of a launcher, such as `mpiexec -n 2 ./test`, which starts several ranks."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.python.forking import interpreter_of
from cudasan_batch.workers.python.programs import is_python

#: torchrun can be told to start a rank for each GPU that it sees.
ONE_FOR_EACH_GPU = sys.maxsize

NO_PYTHON = "--no-python"

_TORCH_MODULE = ("-m", "torch.distributed.run")
_MODULE_OPTIONS = ("-m", "--module")


@dataclass(frozen=True)
class _Launcher:
    """Each field is a pattern. An option that is not named here may still have one value."""

    name: str
    #: The options whose value is the number of ranks.
    ranks: str
    #: The options whose value could be taken for a program.
    valued: str
    #: The options that have two values.
    twice_valued: str = "(?!)"


_MPI = _Launcher(
    name=r"mpi(exec|run)(\.\w+)?|orterun|prterun",
    ranks=r"--?(n|np|c)",
    valued=r"-x|--?(H|hosts?|launcher(-exec)?|bootstrap|wdir|(map|bind|rank)-(by|to)|g?envlist)",
    twice_valued=r"--?(g?env|(g|o|prte|pmix)?mca)",
)
_SLURM = _Launcher(
    name="srun",
    ranks="-n|--ntasks",
    valued=r"-[AJpqwD]|--(account|job-name|partition|qos|nodelist|(task-)?(pro|epi)log)",
)
_TORCH = _Launcher(
    name="torchrun",
    ranks=r"--nproc[-_]per[-_]node",
    # It takes a value for every option but these.
    valued=r"-(?!(m|-(module|standalone|no[-_]python|virtual[-_]local[-_]rank))$)[\w-]+",
)


def _launcher_of(words: Sequence[str]) -> tuple[_Launcher, int] | None:
    """Return the launcher that a command starts with, and the position of its first option."""
    if not words:
        return None
    if is_python(words) and tuple(words[1:3]) == _TORCH_MODULE:
        return _TORCH, 3
    for launcher in (_MPI, _SLURM, _TORCH):
        if re.fullmatch(launcher.name, os.path.basename(words[0])):
            return launcher, 1
    return None


def is_torchrun(words: Sequence[str]) -> bool:
    found = _launcher_of(words)
    return found is not None and found[0] is _TORCH


def is_srun(words: Sequence[str]) -> bool:
    found = _launcher_of(words)
    return found is not None and found[0] is _SLURM


def stated_ranks(words: Sequence[str]) -> int:
    """Return how many ranks a command's words ask for. That is 1 if they do not tell."""
    found = _launcher_of(words)
    if not found:
        return 1
    launcher, _ = found
    # The number may follow its option at once, after an equals sign, or as the next word.
    stated = re.search(rf"\0(?:{launcher.ranks})[\0=]?(?P<count>\d+|gpu|auto)\0", _joined(words))
    if not stated:
        return 1
    return max(1, int(stated["count"])) if stated["count"].isdecimal() else ONE_FOR_EACH_GPU


def _joined(words: Sequence[str]) -> str:
    return "".join(f"{word}\0" for word in words)


def _executable(word: str, cwd: str, search_path: str | None) -> str | None:
    found = shutil.which(os.path.join(cwd, word))
    if "/" not in word:
        found = shutil.which(word, path=search_path) or found
    return found and os.path.abspath(found)


def start_of_command(argv: Sequence[str], is_program: Callable[[str], object]) -> int | None:
    """Return the position of the first word after a known launcher's own, if there is one."""
    found = _launcher_of(argv)
    if not found or ":" in argv:  # After a colon, other ranks get another program.
        return None
    launcher, position = found
    while position < len(argv):
        word = argv[position]
        if re.fullmatch(launcher.twice_valued, word):
            position += 2
        elif re.fullmatch(launcher.valued, word) or re.fullmatch(launcher.ranks, word):
            position += 1
        elif not word.startswith("-") and (launcher is _TORCH or is_program(word)):
            return position
        position += 1
    return None


def _python_of_torchrun(words: Sequence[str]) -> str:
    """Return the interpreter in which torchrun would start its ranks."""
    for program in (words[0], interpreter_of(words[0])):
        if program and is_python([program]):
            return program
    return os.path.join(os.path.dirname(words[0]), "python")


def with_launcher_apart(program: Program, search_path: str | None) -> Program | None:
    """Move a known launcher's words from `argv` to `launcher`. Returns None if there is none."""
    start = start_of_command(program.argv, lambda word: _executable(word, program.cwd, search_path))
    if start is None or program.launcher:
        return None
    launcher = program.argv[:start]
    command = program.argv[start:]
    if is_torchrun(launcher) and {NO_PYTHON, "--no_python"}.isdisjoint(launcher):
        own_words = 3 if launcher[1:3] == _TORCH_MODULE else 1
        options = [word for word in launcher[own_words:] if word not in _MODULE_OPTIONS]
        as_module = ("-m",) if own_words + len(options) < len(launcher) else ()
        command = (_python_of_torchrun(launcher), *as_module, *command)
        launcher = (*launcher[:own_words], *options)
    executable = _executable(command[0], program.cwd, search_path)
    if not executable:
        return None
    return replace(program, launcher=launcher, argv=(executable, *command[1:]))


def for_any_program(launcher: Sequence[str]) -> tuple[str, ...]:
    """Return the words after which a launcher takes a whole command. torchrun expects a script."""
    if is_torchrun(launcher) and {NO_PYTHON, "--no_python"}.isdisjoint(launcher):
        return (*launcher, NO_PYTHON)
    return tuple(launcher)
