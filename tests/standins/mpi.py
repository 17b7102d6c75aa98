"""MPICH for the tests of launchers. Its ranks talk through pipes and shared memory alone."""

import os
import shutil
from pathlib import Path

import pytest

#: Unlike MPICH's default launcher, this one listens on no port.
_LAUNCHER = "mpiexec.gforker"
#: It takes `-n COUNT COMMAND...`. gforker spins for a second if a rank's pipes close before that
#: rank's exit is known, so a `sleep` holds them open a little longer.
_MPIEXEC = f"""
count=$2
shift 2
exec {_LAUNCHER} -n "$count" sh -c '"$@"; status=$?; sleep 0.03 & exit $status' sh "$@"
"""

#: Like scripted_gtest.cc, it unlinks MPICH's shared memory as soon as every rank has that open.
MPI_IN_PYTHON = """
import atexit, contextlib, ctypes, os, re
_mpi = ctypes.CDLL(os.environ["STANDIN_MPI"], ctypes.RTLD_GLOBAL)
_mpi.MPI_Init(None, None)
for _file in re.findall(r"/dev/shm/mpich_\\w+", open("/proc/self/maps").read()):
    with contextlib.suppress(FileNotFoundError): os.unlink(_file)
atexit.register(_mpi.MPI_Finalize)
"""


def with_mpi(bench):
    """Put `mpiexec` on the bench's PATH, and make its GoogleTest programs MPI programs."""
    launcher = shutil.which(_LAUNCHER)
    if not launcher:
        problem = f"needs MPICH's {_LAUNCHER}"
        if os.environ.get("CI"):
            pytest.fail(problem)
        pytest.skip(problem)
    bench.script(".state/bin/mpiexec", _MPIEXEC)
    bench.env["STANDIN_MPI"] = str(Path(launcher).parents[1] / "lib/libmpi.so")
    bench.env["MPIR_CVAR_CH4_NETMOD"] = "ucx"
    bench.env["UCX_TLS"] = "self,posix"
    # Without these, a rank takes a second to start.
    bench.env |= {"UCX_MODULES": "none", "UCX_MEM_EVENTS": "n", "HWLOC_SYNTHETIC": "pu:2"}
    # A rank that waits would otherwise keep a core busy.
    bench.env["MPIR_CVAR_CH4_PROGRESS_THROTTLE"] = "1"
    bench.env["MPIR_CVAR_CH4_PROGRESS_THROTTLE_NO_PROGRESS_COUNT"] = "1"
    bench.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    return bench
