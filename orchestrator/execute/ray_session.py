"""Starts a private Ray on this machine, or joins a cluster."""

import contextlib
import importlib.util
import logging
import os
import secrets
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import psutil

from cudasan_batch.workers.node.held_directory import held, remove_abandoned

_COMMON_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the directory and build a new environment.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Otherwise Ray 2.52 warns at every start that this default will change.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}

#: Despite its name, this variable is what keeps Ray on 127.0.0.1 on Linux.
_LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

#: Ray's sockets lie some 70 bytes below its directory, and their paths are limited to 107.
_MAX_TEMPORARY_PATH = 20


class ClusterError(Exception):
    """Ray could not be started or reached."""


@contextlib.contextmanager
def _environment(changes: Mapping[str, str]) -> Iterator[None]:
    before = dict(os.environ)
    os.environ.update(changes)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def _forget_token() -> None:
    """Make Ray read its token again. It keeps the first, and each private Ray has a new one."""
    with contextlib.suppress(ImportError, AttributeError):  # It has no public way to do this.
        importlib.import_module("ray._raylet").AuthenticationTokenLoader.instance().reset_cache()


def _initialize(failure: str, options: Mapping[str, Any]) -> None:
    import ray

    try:
        ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)
    except Exception as error:  # Ray raises many kinds, Exception itself among them.
        cause = str(error) or "it refused the connection, as it does for a wrong token"
        raise ClusterError(f"{failure}: {cause}") from None


@contextlib.contextmanager
def _connected(failure: str, **options: Any) -> Iterator[None]:
    try:
        import ray  # Ray reads its variables when it is imported, so that must not happen earlier.
    except ImportError as error:
        raise ClusterError(f"{failure}: {error}") from None

    _forget_token()
    # Ray prints the death of a worker or node to standard output, whatever `log_to_driver` says.
    with contextlib.redirect_stdout(sys.stderr):
        try:
            _initialize(failure, options)
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def private_variables() -> Iterator[dict[str, str]]:
    """Yield the variables for a Ray that stays on this machine and in a temporary directory."""
    is_short_enough = len(tempfile.gettempdir()) <= _MAX_TEMPORARY_PATH
    home = tempfile.mkdtemp(prefix="cs", dir=None if is_short_enough else "/tmp")
    remove_abandoned(Path(home).parent.glob("cs????????"))  # Killed drivers leave theirs behind.
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, home, ignore_errors=True)
        stack.enter_context(held(Path(home)))
        # Without this file in HOME, Ray asks the clouds' metadata addresses where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield {
            **_COMMON_VARIABLES,
            **_LOOPBACK,
            "HOME": home,
            "PYTHONUSERBASE": os.environ.get("PYTHONUSERBASE", os.path.expanduser("~/.local")),
            "RAY_TMPDIR": home,
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_worker_niceness": "0",
            # The scheduler watches memory. Ray would kill a worker for its tests' use.
            "RAY_memory_monitor_refresh_ms": "0",
        }


@contextlib.contextmanager
def local_ray(gpus: Sequence[str]) -> Iterator[None]:
    with (
        private_variables() as variables,
        _environment({**variables, "CUDA_VISIBLE_DEVICES": ",".join(gpus)}),
        _connected(
            "Ray did not start",
            address="local",
            num_gpus=len(gpus),
            num_cpus=len(gpus),  # Ray starts a worker ahead of time for each.
            include_dashboard=False,
            object_store_memory=256 * 2**20,
        ),
    ):
        yield


def _is_a_node() -> bool:
    """Look for a raylet on this machine. Ray would look for one too, but for a whole minute."""
    return any(each.info["name"] == "raylet" for each in psutil.process_iter(["name"]))


def _why_unreachable(scheme: str, place: str) -> str | None:
    """Try an address quickly. Ray would try again and again for many minutes, deaf to Ctrl-C."""
    if scheme in ("http", "https"):
        return "that is its dashboard. Give ray://HEAD:10001, or HEAD:6379"
    if scheme == "ray" and not importlib.util.find_spec("grpc"):
        return "Ray Client needs pip install 'cudasan-batch[client]'"
    host, _, port = place.rpartition(":")
    if not port.isdecimal() or scheme not in ("", "ray"):
        return None
    try:
        with socket.create_connection((host.strip("[]"), int(port)), timeout=10) as connection:
            is_head = connection.getsockname()[0] == connection.getpeername()[0]
    except (OSError, OverflowError, UnicodeError) as error:
        return str(error)
    if scheme == "ray" or is_head or _is_a_node():
        return None
    return f"this machine is not one of its nodes, so give ray://{host}:10001"


@contextlib.contextmanager
def cluster_ray(address: str) -> Iterator[None]:
    failure = f"cannot join the Ray cluster at {address}"
    scheme, _, place = address.rpartition("://")
    if cause := _why_unreachable(scheme, place):
        raise ClusterError(f"{failure}: {cause}")
    variables = dict(_COMMON_VARIABLES)
    if place.startswith(("127.", "localhost:")):
        variables |= _LOOPBACK
    with _environment(variables), _connected(failure, address=address):
        import ray

        try:
            yield
        except Exception:
            if ray.is_initialized():
                raise
            raise ClusterError(f"the connection to {address} was lost") from None
