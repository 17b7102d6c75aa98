"""A cluster whose nodes share no address, and none of the suites' files, with the submitter."""

import importlib.util
import re
import shlex
import signal
from types import SimpleNamespace

import pytest

from standins.bench import CLEAN, COMMAND, Bench, wait_until
from standins.hosts import HEAD, running_hosts, why_no_namespaces
from standins.in_process import sweep
from standins.mixed_suite import mixed_suite, with_library

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("hosts")]
HAS_JOBS = bool(importlib.util.find_spec("aiohttp"))
#: While the file `armed` exists, the first host waits, and a test on the second stands still.
PAUSES = (
    'sh cd "$STANDIN_STATE"; if [ ! -e armed ]; then :; elif [ $(hostname) = one ]; then'
    " touch waits; until [ ! -e armed ]; do sleep 0.1; done; else touch paused; sleep 600; fi"
)


def rows(bench):
    results = "tool, suite, test, outcome, verdict, reason, command"
    findings = "test, fingerprint, file, line, host_stack"
    return bench.latest(results, "results"), bench.latest(findings, "findings")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if reason := why_no_namespaces():
        pytest.skip(f"namespaces cannot be made here: {reason}")
    bench = Bench(tmp_path_factory.mktemp("hosts") / "café bench [1]")
    cases = {name: [PAUSES, *steps] for name, steps in mixed_suite(20, 0).items()}
    cases["Data.Read"] = [CLEAN, "sh grep -q 42 data/input.txt"]
    # The finding's host stack passes through the directory that the test runs in.
    cases["Path.Leak"] = ['sh echo "@cuda leak in$PWD/caller"']
    settings = bench.write(
        "project/cudasan.toml", "node_timeout = 8\n" + with_library(bench, cases)
    )
    assert sweep(bench, config=settings).verdicts["Data.Read"] == ("passed", "clean")
    bench.env["STANDIN_GPUS"] = "2"
    with running_hosts(bench, bench.path / "project") as hosts:
        hosts.start_ray(
            hosts.head, [], f"--include-dashboard={HAS_JOBS}", f"--dashboard-host={HEAD}"
        )
        one = hosts.add_host("one")
        two = hosts.add_host("two")
        hosts.start_ray(one, [0])
        hosts.start_ray(two, [1])
        laptop = hosts.add_host("laptop", submits=True)
        yield SimpleNamespace(bench=bench, hosts=hosts, two=two, laptop=laptop, local=rows(bench))


def submit(site, host, address, **options):
    arguments = ["--address", address, "--store", site.bench.store, "--procs-per-gpu", 1]
    return site.hosts.start(host, "cudasan_batch", "submit", *arguments, **options)


def test_suites_are_sent_once_and_give_a_local_sweeps_rows_though_a_link_is_cut(site):
    bench = site.bench
    hosts = site.hosts
    armed = bench.write(".state/armed", "")
    with submit(site, hosts.head, f"{HEAD}:6379") as driver:
        try:
            paused = [bench.state / "paused", bench.state / "waits"]
            wait_until(lambda: all(each.exists() for each in paused) or driver.poll() is not None)
            hosts.link(site.two, "down")
        finally:
            armed.unlink()
        errors = driver.communicate(timeout=180)[1]
    hosts.link(site.two, "up")
    assert driver.returncode == 1, errors
    assert sorted(re.findall(r"sending (\d+) files .* to (\w+)", errors)) == [
        ("4", "one"),
        ("4", "two"),
    ]
    assert "two GPU 1 lost its worker" in errors
    assert rows(bench) == site.local
    assert str(bench.path / "project" / "caller") in str(site.local[1])

    with submit(site, site.laptop, f"ray://{HEAD}:10001") as driver:
        errors = driver.communicate(timeout=180)[1]
    assert driver.returncode == 1, errors
    assert "sending" not in errors
    assert rows(bench) == site.local
    assert {host for (host,) in bench.latest("host", "results")} <= {"one", "two"}


def test_a_machine_that_is_no_node_is_told_of_ray_client(site):
    with submit(site, site.laptop, f"{HEAD}:6379") as driver:
        output, errors = driver.communicate(timeout=180)
    assert driver.returncode == 3, errors
    assert f"ray://{HEAD}:10001" in output


def test_a_wrong_token_is_refused(site):
    env = {**site.bench.env, "RAY_AUTH_TOKEN_PATH": str(site.bench.write("wrong", "0" * 64))}
    with submit(site, site.hosts.head, f"{HEAD}:6379", env=env) as driver:
        output, errors = driver.communicate(timeout=180)
    assert driver.returncode == 3, errors
    assert re.search(r"(?is)cannot join.*token", output)


def test_ray_client_leaves_a_run_to_resume_when_its_server_dies(site):
    env = {**site.bench.env, "RAY_CLIENT_RECONNECT_GRACE_PERIOD": "0"}
    head = site.hosts.head
    with submit(site, site.laptop, f"ray://{HEAD}:10001", env=env) as driver:
        assert any("tests to run" in line for line in driver.stderr)
        servers = [pid for pid, each in head.processes().items() if "specific-server" in each]
        head.signal(servers, signal.SIGKILL)
        output, errors = driver.communicate(timeout=180)
    assert driver.returncode == 3, errors
    assert re.search(r"(?s)the connection to ray://\S+ was lost.*resume", output), errors


@pytest.mark.skipif(not HAS_JOBS, reason="Ray Jobs needs ray[default]")
def test_a_ray_job_sweeps_the_directory_that_it_uploads(site):
    suite = "path = 'bin/suite'\nenv.LD_LIBRARY_PATH = 'lib'\ndata = ['bin/*.tests', 'data']"
    site.bench.write("project/job.toml", f"[[suite]]\n{suite}")
    job = ["job", "submit", "--address", f"http://{HEAD}:8265", "--working-dir", ".", "--"]
    sweep = ["submit", "--config", "job.toml", "--label", "job", "--fail-on", "never"]
    command = shlex.join([*COMMAND, *sweep, "--store", str(site.bench.store)])
    with site.hosts.start(site.laptop, "ray.scripts.scripts", *job, "sh", "-c", command) as client:
        output = "".join(client.communicate(timeout=300))
    assert site.bench.latest("label", "runs") == [("job",)], output
    assert [row[:5] for row in rows(site.bench)[0]] == [row[:5] for row in site.local[0]]
