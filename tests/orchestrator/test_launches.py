"""Recording launches changes nothing else about a run."""

import gzip
from dataclasses import replace

import pytest

from cudasan_batch.orchestrator import events
from cudasan_batch.orchestrator.api import UsageError
from cudasan_batch.workers.process.logs import CappedLog
from cudasan_batch.workers.sanitizer.launches import shape_bits
from standins.bench import CLEAN, DATA, OVERRUN, RACE
from standins.commands import command, command_on, rows
from standins.in_process import resume, sweep
from standins.launches import ZOO, covered, launch
from standins.logs import prefixed

MORE = DATA / "recordings" / "more"
API_ERRORS = "@cuda malloc"
UNINITIALIZED = "@cuda now initcheck.uninit_read"


def findings_of(swept):
    own = {"run_id": "", "log": None, "command": None, "invocation": None}
    return sorted((replace(row, **own) for row in swept.findings), key=lambda row: str(row.site))


def once(cue):
    return f'sh [ -e seen ] || {{ touch seen; echo "{cue}"; }}'


def commands_in(log):
    return [line for line in log.splitlines() if line.startswith("$ ")]


def test_launches_are_folded_and_reach_no_cap_log_or_verdict(bench):
    cases = {
        "A.SetUp": launch("prepare"),
        "A.Many": [launch("_Z4fillIfEvPT_", times=300), launch("_Z4fillIiEvPT_")],
        "A.Filtered": [launch("unwanted", times=2), launch("scan")],
        "A.None": CLEAN,
    }
    settings = 'coverage = true\nmax_records = 5\nexclude_kernels = ["unwanted"]'
    swept = covered(bench, bench.gtest(cases), settings=settings, coverage=None)
    assert (swept.code, swept.not_clean, swept.run.coverage) == (0, {}, True)
    assert bench.latest("test, kernel, function, count, excluded, checked", "launches") == [
        ("A.Filtered", "scan(int*)", "scan", 1, 0, True),
        ("A.Filtered", "unwanted(int*)", "unwanted", 0, 2, False),
        ("A.Many", "void fill<float>(float*)", "fill", 300, 0, True),
        ("A.Many", "void fill<int>(int*)", "fill", 1, 0, True),
        (None, "prepare(int*)", "prepare", 1, 0, True),
    ]
    (started,) = commands_in(swept.first_log)
    assert "--show-backtrace=device" in started
    assert "Launch" not in swept.first_log and "Kernel:" not in swept.first_log
    assert "ERROR SUMMARY: 305 errors" in swept.first_log


def test_findings_have_the_same_stacks_and_fingerprints_with_coverage(bench):
    cases = {
        "A.Clean": launch("scan"),
        "A.Calls": [launch("scan"), API_ERRORS],
        "A.Leaks": ["@cuda leak first", "@cuda leak second", launch("scan")],
        "A.Races": [launch("scan"), RACE],
        "A.Overruns": [launch(ZOO), OVERRUN],
    }
    tools = ("memcheck", "racecheck")
    plain = covered(bench, bench.gtest(cases), tools=tools, coverage=False)
    swept = covered(bench, "suite", tools=tools)
    assert len(plain.findings) == 5 and sum(bool(row.host_stack) for row in plain.findings) == 4
    assert findings_of(swept) == findings_of(plain)
    assert {r.id: (r.verdict, r.complete, r.sanitizer_args) for r in swept.rows} == {
        r.id: (r.verdict, r.complete, r.sanitizer_args) for r in plain.rows
    }
    shown = {each.occurrence.finding.fingerprint for each in swept.of(events.FindingSeen)}
    assert shown == {each.occurrence.finding.fingerprint for each in plain.of(events.FindingSeen)}
    assert len(bench.latest("tool, test", "launches")) == 10


def test_records_that_are_printed_only_with_launches_are_no_findings(bench):
    information = "@cuda say INFO: Potential WAW hazard detected at __shared__ 0x0 in block (0,0,0)"
    assert covered(bench, bench.gtest({"A.Informs": information})).code == 0


def test_only_the_tests_with_findings_run_again_for_their_stacks(bench):
    cases = {"A.One": launch("scan"), "A.Two": API_ERRORS, "A.Three": launch("scan")}
    swept = covered(bench, bench.gtest(cases), settings='[[silence]]\nlibrary = "zoo"')
    assert (swept.code, swept.findings) == (0, [])
    assert swept.batches == [list(cases), ["A.Two"]]
    logs = [swept.read_log(bench.store / each.log) for each in swept.results["A.Two"].tries]
    first, second = (commands_in(log)[0] for log in logs)
    assert "--dump-kernel-launches" in first and "backtrace" not in second and "dump" not in second
    assert second.endswith("--gtest_filter=A.Two")


@pytest.mark.parametrize(
    ("steps", "tool", "kinds"),
    [
        ([once(RACE)], "racecheck", ["race"]),
        (["@cuda leak always", once("@cuda leak sometimes")], "memcheck", ["leak", "leak"]),
    ],
)
def test_a_finding_that_does_not_come_again_is_kept(bench, steps, tool, kinds):
    swept = covered(bench, bench.gtest({"A.Rare": steps}), tools=(tool,))
    assert (swept.code, [row.kind for row in swept.findings]) == (1, kinds)


def without_coverage(command):
    """A step that runs this only in the processes that take host stacks."""
    sanitizer = "/proc/$(cut -d' ' -f4 /proc/$PPID/stat)/cmdline"
    return f"sh grep -q dump-kernel-launches {sanitizer} || {{ {command}; }}"


@pytest.mark.parametrize("cue", [UNINITIALIZED, API_ERRORS, "@cuda leak lost"])
def test_a_second_process_that_times_out_is_tried_again(bench, cue):
    tools = ("initcheck" if cue == UNINITIALIZED else "memcheck",)
    plain = sweep(bench, bench.gtest({"A.Test": cue}), tools=tools)
    stalls = without_coverage("[ -e stalled ] || { touch stalled; sleep 600; }")
    swept = covered(bench, bench.gtest({"A.Test": [stalls, cue]}), tools=tools, timeout=2)
    assert (bench.path / "stalled").exists() and all(row.host_stack for row in plain.findings)
    assert findings_of(swept) == findings_of(plain) != []
    assert swept.not_clean == plain.not_clean


def test_a_leak_whose_second_process_always_times_out_gets_no_other_fingerprint(bench):
    suite = bench.gtest({"A.Test": [without_coverage("sleep 600"), "@cuda leak lost"]})
    swept = covered(bench, suite, timeout=1)
    assert (swept.code, swept.findings) == (3, [])
    assert "the run for its host stack was cut short" in swept.results["A.Test"].reason


def test_confirming_a_finding_does_not_take_away_its_host_stack(bench):
    """The fourth process is the one for the host stack of the test's run alone."""
    cue = f'sh echo >>runs; [ $(wc -l <runs) = 4 ] || echo "{UNINITIALIZED}"'
    suite = bench.gtest({"A.Reads": [CLEAN, cue], "A.Next": CLEAN})
    (found,) = covered(bench, suite, tools=("initcheck",)).findings
    assert (bench.path / "runs").read_text() == "\n" * 4
    assert found.attribution == "confirmed" and found.host_stack


def test_records_that_only_a_host_stack_silences_are_no_flood(bench):
    cases = {"A.Probes": [*[API_ERRORS] * 30, launch("late")], "A.Next": launch("scan")}
    settings = 'max_records = 1\n[[silence]]\nlibrary = "zoo"'
    swept = covered(bench, bench.gtest(cases), settings=settings)
    assert (swept.code, swept.not_clean) == (0, {})
    assert bench.latest("function", "launches") == [("late",), ("scan",)]


def test_a_stop_during_the_second_process_neither_invents_nor_forgets_a_finding(bench):
    wait = "sh [ -e resumed ] || { [ -e first ] && touch second && sleep 600; touch first; }"
    suite = bench.gtest({"A.Calls": [wait, launch("scan"), API_ERRORS], "A.Next": launch("scan")})
    stopped = covered(bench, suite, until=lambda _: (bench.path / "second").exists())
    assert (stopped.code, stopped.findings) == (130, [])
    assert stopped.results["A.Calls"].verdict == "unchecked"
    bench.write("resumed", "")
    (found,) = resume(bench).findings
    assert (found.function, found.line) == ("main", 104)
    assert bench.latest("test, count", "launches") == [("A.Calls", 1), ("A.Next", 1)]


def test_an_older_sanitizer_is_refused_with_what_to_install(bench):
    with pytest.raises(UsageError, match=r"2026\.3 or later.* is 2025\.3.*nvidia-cuda-sanitizer"):
        sweep(bench, bench.gtest({"A.One": CLEAN}), coverage=True)
    bench.write("cudasan.toml", "coverage = true")
    command_on(bench, "submit", "suite", "--no-coverage")


def test_verify_says_gone_only_if_the_kernel_was_launched(bench):
    suite = bench.gtest({"A.Test": [launch(ZOO), OVERRUN]})
    (found,) = covered(bench, suite, settings="coverage = true").findings
    for steps, code in (([launch(ZOO), OVERRUN], 1), ([launch(ZOO)], 0), ([launch("scan")], 3)):
        bench.gtest({"A.Test": steps})
        output = command_on(bench, "verify", found.fingerprint, code=code)[0]
    assert "zoo::write_past_end was not launched and checked" in output


def test_a_defect_is_fixed_only_by_a_run_that_checked_its_kernel(bench):
    def night(*steps, **flags):
        covered(bench, bench.gtest({"A.Test": list(steps), f"A.Night{len(steps)}": CLEAN}), **flags)
        ((status, reason),) = ((row["status"], row["reason"]) for row in rows(bench.store, "diff"))
        return status, reason

    assert night(launch(ZOO), OVERRUN) == ("new", None)
    reason = "a test that showed it ran, but zoo::write_past_end was not launched and checked"
    assert night(launch("another")) == ("not-checked", reason)
    excluding = ("--kernel-name-exclude=kns=past_end",)
    assert night(launch(ZOO), CLEAN, CLEAN, sanitizer_args=excluding) == ("not-checked", reason)
    assert night(launch(ZOO), CLEAN, CLEAN, CLEAN) == ("fixed", None)


def test_import_reads_launches(tmp_path):
    marked = (MORE / "memcheck.launches.log").read_text()
    marked = marked.replace("MARK plain", "[ RUN      ] A.Plain")
    marked = marked.replace("MARK graph", "[       OK ] A.Plain (1 ms)")
    (tmp_path / "marked.log").write_text(marked, newline="\r\n")
    logs = tmp_path / "marked.log", MORE / "racecheck.launches.log"
    command(tmp_path, "import", *logs, MORE / "memcheck.launches_excluded.log")
    sql = "SELECT tool, test, kernel, count, excluded, checked FROM launches ORDER BY ALL"
    floats, ints = "void fill<float>(float*)", "void fill<int>(int*)"
    assert [tuple(row.values()) for row in rows(tmp_path, "sql", sql)] == [
        ("memcheck", "A.Plain", floats, 1, 0, True),
        ("memcheck", "memcheck.launches_excluded", floats, 0, 1, False),
        ("memcheck", "memcheck.launches_excluded", ints, 0, 1, False),
        ("memcheck", None, ints, 1, 0, True),
        ("racecheck", "racecheck.launches", floats, 1, 0, True),
        ("racecheck", "racecheck.launches", ints, 1, 0, True),
    ]
    assert rows(tmp_path, "sql", "SELECT coverage, exit_code FROM runs") == [
        {"coverage": True, "exit_code": 0}
    ]


@pytest.mark.parametrize(
    "ending",
    [
        ["ERROR SUMMARY: 3 errors"],
        ["ERROR SUMMARY: 102 errors", "ERROR SUMMARY: 100 errors were not printed."],
        ["RACECHECK SUMMARY: 3 hazards displayed (1 error, 0 warnings)"],
    ],
)
def test_launches_in_a_summary_hide_no_missing_record(tmp_path, ending):
    launches = (MORE / "memcheck.launches.log").read_text().rpartition("=========")[0]
    (tmp_path / "a.log").write_text(launches + prefixed(*ending))
    command(tmp_path, "import", tmp_path / "a.log", code=3)
    assert rows(tmp_path, "sql", "SELECT exit_code FROM runs") == [{"exit_code": 3}]
    assert rows(tmp_path, "sql", "SELECT DISTINCT checked FROM launches") == [{"checked": False}]


def test_a_log_loses_its_launches_and_nothing_else_however_it_is_cut():
    finding = (DATA / "recordings" / "2026.4" / "memcheck.global_write.log").read_bytes()
    data = (MORE / "memcheck.launches.log").read_bytes() + finding + b"no newline"
    kept = b"========= COMPUTE-SANITIZER\nMARK plain\nMARK graph\nMARK replay\nMARK end\n"
    kept += b"========= ERROR SUMMARY: 2 errors\n" + finding + b"no newline"
    for size in (1, 7, 100, len(data)):
        log = CappedLog(without_launches=True)
        for start in range(0, len(data), size):
            log.write(data[start : start + size])
        assert gzip.decompress(log.gzipped()) == kept


def test_shapes_differ_by_powers_of_two_dimensions_and_whole_warps():
    usual = shape_bits("(4, 1, 1)", "(128, 1, 1)")
    assert shape_bits("(7, 1, 1)", "(160, 1, 1)") == usual
    others = [("8, 1", "128"), ("2, 2", "128"), ("4", "256"), ("4", "129"), ("4", "16, 8")]
    assert all(shape_bits(*each) & ~usual for each in others)
    assert shape_bits("(2147483647, 65535, 65535)", "(1024, 1, 1)") < 2**63
