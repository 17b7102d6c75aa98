"""A launcher starts this as each rank. It runs the rank's command, with output of its own.

Run by path as `rank.py DIRECTORY COMMAND...`. The output goes to a pipe that it makes in that
directory, under the name `RANK_RANKS_PID`. With `-` for the directory, only rank 0 has any output.
"""

import contextlib
import os
import select
import signal
import subprocess
import sys
import threading

#: The variables in which each launcher gives a rank its number, and the number of ranks.
RANK_VARIABLES = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("RANK", "WORLD_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
#: A launcher may change CUDA_VISIBLE_DEVICES, and this variable has the value to restore.
GPUS_VARIABLE = "CUDASAN_GPUS"
#: It is set for each rank but the first, while a suite is listed.
SILENT_VARIABLE = "CUDASAN_SILENT_RANK"
LISTING = "-"
STATUS_SUFFIX = ".status"

_NOT_STARTED = 127


def _rank_and_size() -> tuple[str, str]:
    """Each is empty if the launcher does not tell."""
    for rank, size in RANK_VARIABLES:
        if rank in os.environ:
            return os.environ[rank], os.environ.get(size, "")
    return "", ""


def _list(command: list[str]) -> None:
    rank, _ = _rank_and_size()
    if rank not in ("", "0"):
        os.environ[SILENT_VARIABLE] = "1"
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    os.execvp(command[0], command)


def _end_with_pipe(pipe: int, has_exited: threading.Event) -> None:
    """Wait until the worker closes the pipe. It cannot itself kill a rank that Slurm started."""
    closing = select.poll()
    closing.register(pipe, select.POLLERR)
    closing.poll()
    if not has_exited.is_set():
        os.killpg(0, signal.SIGKILL)


def _run(directory: str, command: list[str]) -> None:
    if GPUS_VARIABLE not in os.environ:
        sys.exit("the launcher must pass its environment on to each rank")
    path = os.path.join(directory, "_".join([*_rank_and_size(), str(os.getpid())]))
    os.mkfifo(path)
    pipe = os.open(path, os.O_WRONLY)
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ[GPUS_VARIABLE]
    has_exited = threading.Event()
    # This process stays until that thread ends, since a launcher kills all ranks when one leaves
    # early. The worker decides when they have had their time.
    threading.Thread(target=_end_with_pipe, args=(pipe, has_exited)).start()
    try:
        # The rank reaches its launcher through a descriptor that it inherits.
        status = subprocess.call(command, stdout=pipe, stderr=pipe, close_fds=False)
    except OSError as error:
        os.write(pipe, f"{error}\n".encode())
        status = _NOT_STARTED
    has_exited.set()
    os.symlink(str(status), path + STATUS_SUFFIX)  # A link appears with all of its text at once.
    with contextlib.suppress(BrokenPipeError):
        os.write(pipe, b"\n")  # This wakes the worker, unless it has seen the link already.


if __name__ == "__main__":
    if sys.argv[1] == LISTING:
        _list(sys.argv[2:])
    else:
        _run(sys.argv[1], sys.argv[2:])
