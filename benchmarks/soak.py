"""Sweeps under seeded random faults, until 300 have struck. It needs no GPU.

With `--engine ray`, the sweeps run on three hosts made of namespaces. The two with a GPU lack the
suite, so it is sent to them. With `--engine local`, they run on two GPUs of this machine. The
suite is GoogleTest's, unless `--pytest` puts the same tests in long-lived pytest processes.

Every sweep must end, after `resume` where needed, with exactly the rows of an undisturbed one. Only
a test that was killed before it could skip differs, since a skip does not make up for a crash.
"""

import argparse
import contextlib
import os
import random
import re
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP

from common import scratch_bench

from cudasan_batch.workers.frameworks.base import OPEN_ENDED
from standins.bench import COMMAND, wait_until
from standins.hosts import HEAD, running_hosts, why_no_namespaces
from standins.mixed_suite import contents, mixed_suite, with_library
from standins.suites import scripted_pytest

#: How often each fault is drawn, relative to the others.
FAULTS = {
    "ray": {
        "test program": 12,
        "worker": 6,
        "node": 2,
        "frozen node": 1,
        "cut link": 1,
        "driver": 2,
    },
    "local": {"test program": 12, "worker": 6, "frozen worker": 2, "driver": 2},
}

#: These match the start of a command line.
BATCH = r"[^\0]*/bin/suite\0.*:.*:"
PYTEST = r"[^\0]*\0-m\0pytest\0.*--cudasan-select=(?P<scratch>[^\0]*)/"
WORKER = r"ray::GpuActor|.*\.local_worker\0"
DRIVER = r".*-m\0cudasan_batch\0"
RAY = r"ray::|[^\0]*/raylet\0"

#: These start the reason of a test whose process was killed. The signal is not always known.
KILLED = ("the process died: Killed", "the process died of a signal")


def matching(pattern, processes):
    return [pid for pid, command in processes.items() if re.match(pattern, command)]


def batches(processes):
    """Return the programs of several tests. A test that is killed twice has rightly crashed."""

    def is_long_lived(command):
        found = re.match(PYTEST, command)
        return found and Path(found["scratch"], OPEN_ENDED).exists()

    long_lived = [pid for pid, command in processes.items() if is_long_lived(command)]
    return matching(BATCH, processes) + long_lived


class Cluster:
    """A Ray cluster of a head and two nodes."""

    def __init__(self, hosts):
        self.hosts = hosts
        self.head = hosts.head
        hosts.start_ray(hosts.head, [])
        self.nodes = [hosts.add_host("one"), hosts.add_host("two")]
        self.rays = {}

    def start_nodes(self):
        """Start those that are down. Ray ends one that the head has given up on."""
        for index, host in enumerate(self.nodes):
            if host not in self.rays or self.rays[host].poll() is not None:
                self.rays[host] = self.hosts.start_ray(host, [index])

    def start_driver(self, arguments, log):
        command = "cudasan_batch", *arguments, "--address", f"{HEAD}:6379"
        return self.hosts.start(self.head, *command, stdout=log, stderr=log)


class ThisMachine:
    """The local engine's one host, which is both the head and the only node."""

    def __init__(self, bench):
        self.bench = bench
        self.head = self
        self.nodes = [self]

    def start_nodes(self):
        pass

    def start_driver(self, arguments, log):
        command = [*COMMAND, *map(str, arguments), "--engine", "local"]
        project = self.bench.path / "project"
        return subprocess.Popen(command, cwd=project, env=self.bench.env, stdout=log, stderr=log)

    def processes(self):
        return {each.pid: "\0".join(each.info["cmdline"]) for each in self.bench.processes()}

    def signal(self, pids, number):
        for pid in pids:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)


class Soak:
    def __init__(self, bench, site, options):
        self.bench = bench
        self.site = site
        self.rng = random.Random(options.seed)
        self.faults = FAULTS[options.engine]
        self.outage = 1.5 * options.node_timeout
        self.log = bench.state / "drivers.log"
        self.calm_until = 0
        self.struck = Counter()

    def start(self, *arguments):
        with open(self.log, "a") as log:
            self.driver = self.site.start_driver([*arguments, "--store", self.bench.store], log)

    def strike(self, fault):
        """Returns whether there was anything to strike."""
        site = self.site
        host = self.rng.choice(site.nodes)
        processes = host.processes()
        victims = batches(processes) if fault == "test program" else matching(WORKER, processes)
        if not victims:
            return False
        victim = self.rng.choice(victims)
        if fault == "test program":
            host.signal([victim], SIGKILL)
            return True
        # A test that loses its worker four times in a row is rightly blamed for that.
        if time.monotonic() < self.calm_until:
            return False
        if fault == "worker":
            host.signal([victim], SIGKILL)
        elif fault == "frozen worker":
            host.signal([victim], SIGSTOP)  # The driver kills it.
            time.sleep(self.outage)
        elif fault == "node":  # It comes back with an empty disk, so the suite is sent again.
            host.signal(processes, SIGKILL)
            site.rays[host].wait()
            host.shell("rm -rf /var/tmp/cudasan-batch-*")
        elif fault == "frozen node":
            frozen = matching(RAY, processes)
            host.signal(frozen, SIGSTOP)
            time.sleep(self.outage)
            host.signal(frozen, SIGCONT)
        elif fault == "cut link":
            site.hosts.link(host, "down")
            time.sleep(self.outage)
            site.hosts.link(host, "up")
        else:
            site.head.signal(matching(DRIVER, site.head.processes()), SIGKILL)
            self.driver.wait()
            self.start("resume", "latest")
        self.calm_until = time.monotonic() + self.outage / 2
        return True

    def sweep(self, faults):
        self.site.start_nodes()
        self.start("submit", "--procs-per-gpu", 2)
        while self.driver.poll() is None:
            time.sleep(self.rng.uniform(0.3, 1.5))
            (fault,) = self.rng.choices(list(self.faults), list(self.faults.values()))
            if self.struck.total() < faults and self.strike(fault):
                self.struck[fault] += 1
            self.site.start_nodes()
        assert self.driver.returncode == 1, self.log.read_text()[-6000:]
        wait_until(lambda: not self.bench.test_processes(), 4 * self.outage)
        return contents(self.bench)

    def with_killed_skips(self, results):
        """An undisturbed sweep's results, as the latest sweep must have them."""
        reasons = self.bench.latest("test, coalesce(reason, '')", "results")
        killed = {test for test, reason in reasons if reason.startswith(KILLED)}
        return [
            (tool, suite, test, "crashed", "unchecked")
            if outcome == "skipped" and test in killed
            else (tool, suite, test, outcome, verdict)
            for tool, suite, test, outcome, verdict in results
        ]


@contextlib.contextmanager
def running_site(bench, engine):
    if engine == "local":
        yield ThisMachine(bench)
        return
    if reason := why_no_namespaces():
        sys.exit(f"namespaces cannot be made here: {reason}")
    with running_hosts(bench, bench.path / "project") as hosts:
        yield Cluster(hosts)


def as_pytest(bench, cases):
    """Write the cases as files of ten tests, and return the settings."""
    names = (f"tests/test_{n // 10}.py::test_{n}" for n in range(len(cases)))
    scripted_pytest(bench, dict(zip(names, cases.values(), strict=True)))
    return "[[suite]]\npath = '../tests'\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=FAULTS, default="ray")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--tests", type=int, default=600, help="in each sweep")
    parser.add_argument("--node-timeout", type=float, default=4, help="more on a busy machine")
    parser.add_argument("--pytest", action="store_true", help="needs --engine local")
    options = parser.parse_args()
    if options.pytest and options.engine != "local":
        parser.error("--pytest needs --engine local")
    with scratch_bench(standins=True) as bench:
        bench.env["STANDIN_GPUS"] = "2"
        cases = mixed_suite(options.tests, 150, every=60)
        if options.pytest:
            suite = as_pytest(bench, cases)
        else:
            suite = with_library(bench, cases)
            (bench.path / "project/data/large").write_bytes(random.randbytes(10 * 2**20))
        bench.write("project/cudasan.toml", f"node_timeout = {options.node_timeout}\n{suite}")
        with running_site(bench, options.engine) as site:
            soak = Soak(bench, site, options)
            results, findings = soak.sweep(faults=0)
            killed_skips = 0
            while soak.struck.total() < options.faults:
                found = soak.sweep(options.faults)
                expected = soak.with_killed_skips(results), findings
                killed_skips += len(set(expected[0]) - set(results))
                differences = [set(a) ^ set(b) for a, b in zip(found, expected, strict=True)]
                assert found == expected, f"{differences}\n{soak.log.read_text()[-6000:]}"
                sent = soak.log.read_text().count("sending")
                print(f"equal after {dict(soak.struck)} and {sent} transfers", flush=True)
            print(f"{soak.struck.total()} faults, {killed_skips} tests killed before their skip")


main()
