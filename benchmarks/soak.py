"""Sweeps on three hosts made of namespaces, under seeded random faults, until 300 have struck.

The two with a GPU lack the suite, so it is sent to them. Every sweep must end, after `resume`
where needed, with exactly the rows of an undisturbed one. Only a test that was killed before it
could skip differs, since a skip does not make up for a crash.
"""

import argparse
import random
import re
import sys
import time
from collections import Counter
from signal import SIGCONT, SIGKILL, SIGSTOP

from common import scratch_bench

from standins.bench import wait_until
from standins.hosts import HEAD, running_hosts, why_no_namespaces
from standins.mixed_suite import contents, mixed_suite, with_library

FAULTS = {"test program": 12, "actor": 6, "node": 2, "frozen node": 1, "cut link": 1, "driver": 2}


class Soak:
    def __init__(self, bench, hosts, options):
        self.bench, self.hosts, self.rng = bench, hosts, random.Random(options.seed)
        self.outage = 1.5 * options.node_timeout
        self.log = bench.state / "drivers.log"
        self.nodes = [hosts.add_host("one"), hosts.add_host("two")]
        self.rays, self.calm_until = {}, 0
        self.struck = Counter()
        #: The tests of the batches whose program was killed in the latest sweep.
        self.in_killed_batches = set()

    def start_nodes(self):
        """Those that are down. Ray ends one that the head has given up on."""
        for index, host in enumerate(self.nodes):
            if host not in self.rays or self.rays[host].poll() is not None:
                self.rays[host] = self.hosts.start_ray(host, [index])

    def start(self, *arguments):
        place = "--address", f"{HEAD}:6379", "--store", self.bench.store
        with open(self.log, "a") as log:
            command = "cudasan_batch", *arguments, *place
            self.driver = self.hosts.start(self.hosts.head, *command, stdout=log, stderr=log)

    def strike(self, fault):
        """Returns whether there was anything to strike."""
        host = self.rng.choice(self.nodes)
        processes = host.processes()

        def matching(pattern):
            return [pid for pid, command in processes.items() if re.match(pattern, command)]

        # A test that is killed on both of its tries has rightly crashed, so only batches are hit.
        batches, actors = matching(r"[^\0]*/bin/suite\0.*:.*:"), matching("ray::GpuActor")
        if not (batches if fault == "test program" else actors):
            return False
        if fault == "test program":
            host.signal([victim := self.rng.choice(batches)], SIGKILL)
            self.in_killed_batches.update(re.findall(r"S\d+\.T\d+", processes[victim]))
            return True
        # A test that loses its worker four times in a row is rightly blamed for that.
        if time.monotonic() < self.calm_until:
            return False
        if fault == "actor":
            host.signal(actors, SIGKILL)
        elif fault == "node":  # It comes back with an empty disk, so the suite is sent again.
            host.signal(processes, SIGKILL)
            self.rays[host].wait()
            host.shell("rm -rf /var/tmp/cudasan-batch-*")
        elif fault == "frozen node":
            host.signal(frozen := matching(r"ray::|[^\0]*/raylet\0"), SIGSTOP)
            time.sleep(self.outage)
            host.signal(frozen, SIGCONT)
        elif fault == "cut link":
            self.hosts.link(host, "down")
            time.sleep(self.outage)
            self.hosts.link(host, "up")
        else:
            head = self.hosts.head
            drivers = [pid for pid, each in head.processes().items() if "-m\0cudasan_batch" in each]
            head.signal(drivers, SIGKILL)
            self.driver.wait()
            self.start("resume", "latest")
        self.calm_until = time.monotonic() + self.outage / 2
        return True

    def sweep(self, faults):
        self.in_killed_batches.clear()
        self.start_nodes()
        self.start("submit", "--procs-per-gpu", 2)
        while self.driver.poll() is None:
            time.sleep(self.rng.uniform(0.3, 1.5))
            (fault,) = self.rng.choices(list(FAULTS), list(FAULTS.values()))
            if self.struck.total() < faults and self.strike(fault):
                self.struck[fault] += 1
            self.start_nodes()
        assert self.driver.returncode == 1, self.log.read_text()[-6000:]
        wait_until(lambda: not self.bench.test_processes(), 4 * self.outage)
        return contents(self.bench)

    def with_killed_skips(self, results):
        """An undisturbed sweep's results, as the latest sweep must have them."""
        reasons = dict(self.bench.latest("test, reason", "results"))
        killed = {t for t in self.in_killed_batches if reasons.get(t) == "the process died: Killed"}
        return [
            (tool, suite, test, "crashed", "unchecked")
            if outcome == "skipped" and test in killed
            else (tool, suite, test, outcome, verdict)
            for tool, suite, test, outcome, verdict in results
        ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--node-timeout", type=float, default=4, help="more on a busy machine")
    options = parser.parse_args()
    if reason := why_no_namespaces():
        sys.exit(f"namespaces cannot be made here: {reason}")
    with scratch_bench(standins=True) as bench:
        bench.env["STANDIN_GPUS"] = "2"
        suite = with_library(bench, mixed_suite(600, 150, every=60))
        bench.write("project/cudasan.toml", f"node_timeout = {options.node_timeout}\n{suite}")
        (bench.path / "project/data/large").write_bytes(random.randbytes(10 * 2**20))
        with running_hosts(bench, bench.path / "project") as hosts:
            hosts.start_ray(hosts.head, [])
            soak = Soak(bench, hosts, options)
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
