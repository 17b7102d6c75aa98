"""Seeded random suites, settings and stops, through the real loop.

`pytest tests/orchestrator/test_never_green.py --cases 2000` runs many more than CI does.
"""

import json
import random
import re
import shutil
from dataclasses import dataclass

import junitparser

from cudasan_batch.orchestrator import events
from cudasan_batch.orchestrator.schedule import batching
from cudasan_batch.workers.model.note import NoteKind
from standins.bench import CLEAN
from standins.commands import command
from standins.in_process import resume, sweep
from standins.marks import slow
from standins.suites import scripted_pytest

RECORDS = {
    "memcheck": "memcheck.global_write",
    "racecheck": "racecheck.race_read_write",
    "initcheck": "initcheck.uninit_read",
}
NAMES = ["T{}", "m={} n=256", "<half{}>", "-{}", "é{}", "a:b*{}"]
KINDS = [
    "record",
    "late",
    "leak",
    "handle",
    "fault",
    "dropped",
    "segv",
    "exit",
    "fail",
    "skip",
    "hang",
]
ENDS_ITS_PROCESS = {"segv": "kill -SEGV $PPID", "exit": "kill -TERM $PPID", "hang": "sleep 600"}


SEEDS = [*range(8), *map(slow, range(8, 12))]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", metafunc.config.getoption("cases") or SEEDS)


@dataclass
class Planted:
    """Something that one test does, each time or only the first time that it gets there."""

    test: str
    kind: str
    once: bool
    id: str

    def step(self, tool):
        cues = {
            "record": f"now {RECORDS[tool]}:{self.id}",
            "late": f"late {RECORDS[tool]}:{self.id}",
            "leak": f"leak {self.id}",
            "handle": "handle library",
            "fault": "fault",
            "dropped": "say 7 errors were skipped (error buffer overflow).",
        }
        if self.kind == "skip":
            return "skip"
        action = f"echo '@cuda {cues[self.kind]}'" if self.kind in cues else "false"
        action = ENDS_ITS_PROCESS.get(self.kind, action)
        first_time = f"mkdir once.{self.id} 2>/dev/null || exit 0; " * self.once
        return f"sh {first_time}{action}"


def generate(rng, in_pytest):
    tool, planted, cases = rng.choice(list(RECORDS)), [], {}
    kinds = rng.sample(KINDS, rng.randint(1, 4))
    for index in range(rng.randint(2, 12)):
        test = f"S{index // 5}.{rng.choice(NAMES).format(index)}"
        if in_pytest:
            test = f"tests/test_{index // 5}.py::test_{index}"
        own = [
            Planted(test, kind, rng.random() < 0.4, f"k{index}x{n}")
            for n, kind in enumerate(rng.choices(kinds, k=rng.choice([0, 0, 0, 1, 1, 2])))
        ]
        planted += own
        cases[test] = [CLEAN, f"sleep {rng.choice([0, 0, 40])}", *(each.step(tool) for each in own)]
    return tool, planted, cases


def choose_settings(rng, planted):
    rules = [f"function = '{each.id}'" for each in planted if rng.random() < 0.3]
    rules += ["kind = '*'"] * (rng.random() < 0.3)
    switches = ("fail_on_flaky", "fail_on_batch_leaks", "isolate")
    lines = [f"{name} = true" for name in switches if rng.random() < 0.2]
    lines += ["leak_check = false"] * (rng.random() < 0.2)
    return "\n".join([*lines, *(f"[[suppress]]\nreason = 'known'\n{rule}" for rule in rules)])


def stop_at(rng):
    """At the start of some batch, or at some finding or report of progress."""
    kind = rng.choice([events.BatchStarted, events.FindingSeen, events.Progress])
    countdown = iter(range(rng.randint(0, 3), -1, -1))
    return lambda event: isinstance(event, kind) and not next(countdown, 0)


def killed(bench, run):
    """Leaves the store as a driver would that was killed at a report of progress, if one came."""
    left = bench.path / "left"

    def copy_the_store(event):
        if isinstance(event, events.Progress) and event.done and not left.exists():
            shutil.copytree(bench.store, left)
        return left.exists()

    swept = run(copy_the_store)
    if not left.exists():
        return swept
    shutil.rmtree(bench.store)
    left.rename(bench.store)
    return resume(bench)


def logs_of(swept):
    directory = swept.bench.store / "runs" / swept.run.run_id / "logs"
    return [swept.read_log(path) for path in directory.iterdir()]


def check_reports(bench, code):
    files = {kind: bench.path / f"report.{kind}" for kind in ("junit", "sarif", "markdown", "html")}
    command(bench.store, "report", *(f"--{kind}={path}" for kind, path in files.items()))
    junit = junitparser.JUnitXml.fromfile(str(files["junit"]))
    assert bool(junit.failures or junit.errors) == bool(code)
    (invocation,) = json.loads(files["sarif"].read_text())["runs"][0]["invocations"]
    levels = {each["level"] for each in invocation["toolExecutionNotifications"]}
    assert invocation["exitCode"] == code
    assert ("error" in levels) == bool(code) or (code == 1 and not junit.errors)
    assert files["markdown"].read_text().startswith("## cudasan-batch: Passed") == (not code)
    assert ("<h1>Passed" in files["html"].read_text()) == (not code)
    assert command(bench.store, "summary")[0].splitlines()[-1].startswith("Passed") == (not code)


def trusted_parts(swept):
    """Each test and its part of each log, up to the end of a test that had a device fault."""
    for log in logs_of(swept):
        for part in re.split(r"\[ RUN      \] |##cudasan## started ", log)[1:]:
            test = part.partition("\n")[0].strip('"')
            faulted = re.search("Invalid __|Returning 700", part)
            yield test, part.partition("========= Leaked")[0] if faulted else part
            if faulted:
                break


def unconfirmed_after_a_fault(swept):
    """The kernels that faulted only once, in a pytest process in which another test faulted too.

    Such a process has several logs with one heading. Its later defects must come again alone.
    """
    faults_by_process = {}
    for log in logs_of(swept):
        heading, _, output = log.partition("\n")
        if "--cudasan-open-ended" in heading:
            kernels = re.findall(r"Invalid __.*\n.*\b(k\d+x\d)\b", output)
            faults_by_process.setdefault(heading, set()).update(kernels)
    return {
        kernel
        for kernels in faults_by_process.values()
        for kernel in kernels
        if (swept.bench.path / f"once.{kernel}").exists()
        and any(not other.startswith(kernel[:-1]) for other in kernels)
    }


def check_nothing_printed_is_lost(swept, cases):
    assert swept.results.keys() == cases.keys() or swept.code == 130
    stored = "".join([*(row.raw for row in swept.findings), *unconfirmed_after_a_fault(swept)])
    notes = (note for note in swept.run.remarks if note.kind == NoteKind.NEEDED_EARLIER_TESTS)
    named = {test for note in notes for test in note.names}
    named |= {row.test for row in swept.rows if row.flaky}
    for test, part in trusted_parts(swept):
        assert all(each in stored for each in re.findall(r"===== .*\b(k\d+x\d)\b", part))
        result = swept.results[test]
        if "Returning 700" in part:
            assert not result.checked, test
        if "didn't terminate" in part and not re.search(
            r"Invalid __|\] .* ms\)|## (passed|failed|skipped)", part
        ):
            assert not result.checked or test in named, test
    for log in logs_of(swept):
        failure = r'\[  FAILED  \] (.*) \(\d+ ms\)|##cudasan## failed "(.*)"'
        first = re.search(f"Invalid __|Returning 700|{failure}", log)
        if first and (result := swept.results.get(first[1] or first[2])):
            is_told = result.test in named or result.outcome == "failed"
            assert not result.checked or is_told, result.test
    done = [each.done for each in swept.of(events.Progress)]
    assert done == sorted(done)


def check_what_was_planted(swept, tool, planted, leaks_checked, in_pytest):
    """What a test does every time must show, up to the first thing that ends its checks."""
    barriers = {
        *ENDS_ITS_PROCESS,
        "skip",
        *(["record", "late"] if tool == "memcheck" else ["fault"]),
    }
    for test, result in swept.results.items():
        own = [each for each in planted if each.test == test]
        for position, each in enumerate(own):
            earlier_kinds = {earlier.kind for earlier in own[:position]}
            # A failure ends a test of pytest, and not one of GoogleTest.
            if earlier_kinds & barriers or (in_pytest and "fail" in earlier_kinds):
                break
            if each.once:
                continue
            cut_later = any(later.kind in barriers for later in own[position + 1 :])
            at_exit = each.kind == "late" or (each.kind == "leak" and leaks_checked)
            if each.kind == "record" or (at_exit and not cut_later):
                # A search that a stop cuts off, or whose budget is spent, names no test.
                owners = {row.test for row in swept.findings if each.id in row.raw}
                assert owners & {test, None}, each
                assert result.verdict != "clean", each
            if each.kind in (*ENDS_ITS_PROCESS, "dropped") or (
                each.kind == "fault" and tool != "memcheck"
            ):
                assert not result.checked, each
            if each.kind == "fail" and not cut_later:
                assert result.outcome == "failed", each


def test_nothing_is_lost_and_green_means_checked(bench, seed, monkeypatch):
    # Even so small a suite is to reach a long-lived process in several batches.
    monkeypatch.setattr(batching, "_PART_SECONDS", 0)
    monkeypatch.setattr(batching, "_PART_SECONDS_ALONE", 0)
    rng = random.Random(seed)
    in_pytest = seed % 4 == 3
    tool, planted, cases = generate(rng, in_pytest)
    settings, gate = choose_settings(rng, planted), rng.choice(["any", "new", "never"])
    flags = {
        "tools": [tool],
        "timeout": 2,
        "fail_on": gate,
        "procs_per_gpu": rng.choice([1, 1, 2, 3]),
    }
    suite = scripted_pytest(bench, cases) if in_pytest else bench.gtest(cases)
    checks_leaks = rng.random() < 0.3 if in_pytest else "leak_check" not in settings
    if in_pytest and checks_leaks:
        settings = "leak_check = true\n" + settings.replace("leak_check = false", "")
    if gate == "new":  # A night before, so that some defects are known.
        sweep(bench, suite, settings=settings, filter=rng.choice(["*", "*0.*"]), **flags)
        for path in bench.path.glob("once.*"):
            path.rmdir()
    until = stop_at(rng) if rng.random() < 0.4 else None
    if not until and rng.random() < 0.3:
        swept = killed(bench, lambda at: sweep(bench, suite, settings=settings, until=at, **flags))
    else:
        swept = sweep(bench, suite, settings=settings, until=until, **flags)
    while swept.code == 130:
        check_nothing_printed_is_lost(swept, cases)
        check_reports(bench, 130)
        before = {row.fingerprint for row in swept.findings}
        swept = resume(bench, stop_at(rng) if rng.random() < 0.3 else None)
        assert before <= {row.fingerprint for row in swept.findings}
    check_nothing_printed_is_lost(swept, cases)
    check_what_was_planted(swept, tool, planted, tool == "memcheck" and checks_leaks, in_pytest)
    check_reports(bench, swept.code)
    if swept.code == 0:
        assert all(row.checked and (row.faulted or row.outcome != "failed") for row in swept.rows)
    if gate == "any" and any(not (f.suppressed_by or f.is_process_leak) for f in swept.findings):
        assert swept.code == 1
    if not planted:
        assert (swept.code, swept.not_clean) == (0, {})
    assert not bench.test_processes()
