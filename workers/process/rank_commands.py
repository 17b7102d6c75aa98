"""Makes the command by which a suite's launcher starts `rank.py` for each rank."""

import re
import socket
import sys
from dataclasses import replace

from cudasan_batch.workers.frameworks.launchers import for_any_program, is_torchrun
from cudasan_batch.workers.model.test import Program

from . import rank

_LOOPBACK = "127.0.0.1"
_RENDEZVOUS_OPTION = re.compile(r"--(standalone|master[-_]|rdzv[-_])")


def _own_rendezvous() -> tuple[str, ...]:
    """Without these options, all of a node's torchrun jobs would meet at one port."""
    with socket.socket() as unused:
        unused.bind((_LOOPBACK, 0))
        _, port = unused.getsockname()
    return f"--master-addr={_LOOPBACK}", f"--master-port={port}"


def launched(program: Program, directory: str = rank.LISTING) -> Program:
    """Return the program that starts all ranks. They make their pipes in the directory."""
    launcher = for_any_program(program.launcher)
    if is_torchrun(launcher) and not any(map(_RENDEZVOUS_OPTION.match, launcher)):
        launcher += _own_rendezvous()
    argv = (*launcher, sys.executable, "-I", "-S", rank.__file__, directory, *program.argv)
    # The sweep may itself be a rank of some launcher.
    inherited = [number for number, _ in rank.RANK_VARIABLES]
    return replace(program, argv=argv, launcher=()).without_variables(inherited)
