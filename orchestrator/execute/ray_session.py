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

_QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Under `uv run`, Ray would upload the directory and build a new environment.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Otherwise Ray 2.52 warns at every start that this default will change.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}

#: Despite its name, this is what keeps Ray on 127.0.0.1 on Linux.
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
    """Ray keeps the first token that a process reads, and each private Ray has a new one."""
    with contextlib.suppress(ImportError, AttributeError):  # It has no public way to do this.
        importlib.import_module("ray._raylet").AuthenticationTokenLoader.instance().reset_cache()


@contextlib.contextmanager
def _connected(failure: str, **options: Any) -> Iterator[None]:
    import ray  # Only now: it reads its variables when it is imported.

    _forget_token()
    # Ray prints the death of a worker or node to standard output, whatever `log_to_driver` says.
    with contextlib.redirect_stdout(sys.stderr):
        try:
            try:
                ray.init(log_to_driver=False, logging_level=logging.ERROR, **options)
            except Exception as error:  # Ray raises many kinds, Exception itself among them.
                cause = str(error) or "it refused the connection, as it does for a wrong token"
                raise ClusterError(f"{failure}: {cause}") from None
            yield
        finally:
            ray.shutdown()


@contextlib.contextmanager
def private_variables() -> Iterator[dict[str, str]]:
    """For a Ray that speaks to nothing beyond this machine, with its files under $RAY_TMPDIR."""
    short = len(tempfile.gettempdir()) <= _MAX_TEMPORARY_PATH
    home = tempfile.mkdtemp(prefix="cs", dir=None if short else "/tmp")
    remove_abandoned(Path(home).parent.glob("cs????????"))  # Those of drivers that were killed.
    with contextlib.ExitStack() as stack:
        stack.callback(shutil.rmtree, home, ignore_errors=True)
        stack.enter_context(held(Path(home)))
        # Without this file in HOME, Ray asks the clouds' metadata addresses where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        yield {
            **_QUIET,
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
    """Ray looks for the same process, but for a minute."""
    return any(each.info["name"] == "raylet" for each in psutil.process_iter(["name"]))


@contextlib.contextmanager
def cluster_ray(address: str) -> Iterator[None]:
    failure = f"cannot join the Ray cluster at {address}"
    scheme, _, place = address.rpartition("://")
    if scheme in ("http", "https"):
        raise ClusterError(f"{failure}: that is its dashboard. Give ray://HEAD:10001, or HEAD:6379")
    if scheme == "ray" and not importlib.util.find_spec("grpc"):
        raise ClusterError(f"{failure}: Ray Client needs pip install 'cudasan-batch[client]'")
    host, _, port = place.rpartition(":")
    if port.isdecimal() and scheme in ("", "ray"):
        try:  # Ray would try again and again for many minutes, deaf to Ctrl-C.
            with socket.create_connection((host.strip("[]"), int(port)), timeout=10) as link:
                is_head = link.getsockname()[0] == link.getpeername()[0]
        except (OSError, OverflowError, UnicodeError) as error:
            raise ClusterError(f"{failure}: {error}") from None
        if not (scheme or is_head or _is_a_node()):
            advice = f"this machine is not one of its nodes, so give ray://{host}:10001"
            raise ClusterError(f"{failure}: {advice}")
    here = place.startswith(("127.", "localhost:"))
    with (
        _environment({**_QUIET, **(_LOOPBACK if here else {})}),
        _connected(failure, address=address),
    ):
        import ray

        try:
            yield
        except Exception:
            if ray.is_initialized():
                raise
            raise ClusterError(f"the connection to {address} was lost") from None
