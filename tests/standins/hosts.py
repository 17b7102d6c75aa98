"""Hosts made of Linux namespaces: each has its own address, name, processes and /var/tmp.

Their network is a bridge in a namespace of its own, which has no way out.
"""

import contextlib
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from cudasan_batch.orchestrator.execute.ray_session import private_variables

from .bench import HERE

RAY_NODE = HERE.parents[1] / "deploy" / "ray-node.sh"
HEAD = "198.51.100.2"
#: When `unshare` is killed, so is every process of its host.
_UNSHARE = ["unshare", "--net", "--mount", "--uts", "--pid", "--mount-proc", "--kill-child"]
#: On a busy machine, a raylet now and then fails to register, and `ray start` gives up.
_START_TRIES = 4
_AS_ROOT = ["--user", "--map-root-user"]
_SMALL = ["--num-cpus=0", "--object-store-memory=80000000", "--include-log-monitor=false"]


def why_no_namespaces():
    command = [*_UNSHARE, *_AS_ROOT, "ip", "link", "add", "name", "a", "type", "veth"]
    try:
        done = subprocess.run(command, capture_output=True, text=True)
    except OSError as error:
        return str(error)
    return (done.stderr.strip() or "unshare failed") if done.returncode else None


class Host:
    def __init__(self, name, unshare):
        self.name = name
        # The shell reaps orphans. It ends with its input, should this process be killed.
        script = f"hostname {name} && ip link set lo up && echo ready && read -r _"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self._starter = subprocess.Popen([*unshare, "bash", "-c", script], **pipes)
        assert self._starter.stdout.readline() == b"ready\n"
        family = psutil.Process(self._starter.pid).children(recursive=True)
        self.init = next(each for each in family if each.name() == "bash")
        self._proc = Path(f"/proc/{self.init.pid}/root/proc")
        spaces = ["--user", "--net", "--mount", "--uts", "--pid", "--preserve-credentials"]
        #: These words run the command that follows them on this host.
        self.enter = ["nsenter", f"--target={self.init.pid}", *spaces]

    def shell(self, script):
        subprocess.run([*self.enter, "sh", "-ec", script], check=True)

    def processes(self):
        """Return the command line of each process, by its id on this host."""
        found = {}
        for directory in self._proc.glob("[0-9]*"):
            with contextlib.suppress(OSError):
                found[int(directory.name)] = (directory / "cmdline").read_text().rstrip("\0")
        del found[1]
        return found

    def signal(self, pids, number):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError, FileNotFoundError):
                descriptor = os.open(self._proc / str(pid), os.O_RDONLY)
                try:
                    signal.pidfd_send_signal(descriptor, number)
                finally:
                    os.close(descriptor)

    def close(self):
        self._starter.communicate()


class Hosts:
    """Only the hosts that submit see what is in the `hidden` directory."""

    def __init__(self, bench, hidden, stack):
        self._bench = bench
        self._hidden = hidden
        self._stack = stack
        variables = stack.enter_context(private_variables())
        token = bench.write("token", variables["RAY_AUTH_TOKEN"])
        kept = ["HOME", "PYTHONUSERBASE", "RAY_TMPDIR", "RAY_AUTH_MODE", "RAY_USAGE_STATS_ENABLED"]
        bench.env |= {name: variables[name] for name in kept} | {"RAY_AUTH_TOKEN_PATH": str(token)}
        bench.env["RAY_raylet_start_wait_time_s"] = "60"
        self._switch = stack.enter_context(contextlib.closing(Host("switch", _UNSHARE + _AS_ROOT)))
        self._switch.shell("ip link add name switch type bridge; ip link set dev switch up")
        self._count = 1
        self._ray_files = Path(variables["RAY_TMPDIR"], "ray")
        self._ray_files.mkdir()
        self.head = self.add_host("head", submits=True)

    def add_host(self, name, submits=False):
        self._count += 1
        host = Host(name, [*self._switch.enter, *_UNSHARE])
        self._stack.callback(host.close)
        with open(f"/proc/{host.init.pid}/status") as status:
            pids = next(line for line in status if line.startswith("NSpid:")).split()
        self._switch.shell(
            f"ip link add name {name} type veth peer name eth0 netns {pids[-2]};"
            f" ip link set dev {name} master switch up"
        )
        own = ["/var/tmp", "/dev/shm", self._ray_files]
        if not submits:
            own.append(self._hidden)
        host.shell(
            f"ip address add 198.51.100.{self._count}/24 dev eth0; ip link set eth0 up;"
            + "".join(f" mount -t tmpfs none {shlex.quote(str(each))};" for each in own)
        )
        return host

    def start_ray(self, host, gpus, *options):
        """Start Ray on a host, and return once the node has joined."""
        role = ["head", HEAD, "--no-monitor"] if host is self.head else ["worker", HEAD]
        command = [*host.enter, RAY_NODE, *role, f"--num-gpus={len(gpus)}", *_SMALL, *options]
        visible = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, gpus)), "PYTHONUNBUFFERED": "1"}
        log = self._bench.state / f"{host.name}.log"
        env = {**self._bench.env, **visible}
        for _ in range(_START_TRIES):
            host.signal(host.processes(), signal.SIGKILL)  # What an earlier one left holds ports.
            with open(log, "w") as output:
                node = subprocess.Popen(command, env=env, stdout=output, stderr=output)
            while node.poll() is None:
                if "Ray runtime started" in log.read_text():
                    return node
                time.sleep(0.1)
        raise AssertionError(log.read_text())

    def link(self, host, state):
        self._switch.shell(f"ip link set dev {host.name} {state}")

    def start(self, host, *arguments, **options):
        """Run a module of this Python on a host, in the hidden directory."""
        command = [*host.enter, "env", f"--chdir={self._hidden}", sys.executable, "-m"]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
        options.setdefault("env", self._bench.env)
        return subprocess.Popen([*command, *map(str, arguments)], text=True, **options)


@contextlib.contextmanager
def running_hosts(bench, hidden):
    with contextlib.ExitStack() as stack:
        yield Hosts(bench, hidden, stack)
