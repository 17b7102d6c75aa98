"""Situations that must not end green, or lose what was printed."""

import subprocess

import pytest

from standins.bench import CLEAN, DATA, OVERRUN, RACE
from standins.commands import command, rows
from standins.in_process import sweep
from standins.logs import prefixed

API_ERROR = "@cuda now memcheck.api_error"


UNINITIALIZED = "@cuda now initcheck.uninit_read"


def suppressing(kind, more=""):
    return f"{more}\n[[suppress]]\nreason = 'known'\nkind = '{kind}'\n"


def test_a_suppressed_error_before_any_test_does_not_make_the_tests_checked(bench):
    suite = bench.gtest({"A.SetUp": [API_ERROR, "exit"], "A.One": CLEAN, "A.Two": CLEAN})
    swept = sweep(bench, suite, settings=suppressing("api-error"))
    assert (swept.code, set(swept.verdicts.values())) == (3, {("not-run", "unchecked")})
    assert {row.test for row in swept.findings} == {None}


def test_suppressed_records_do_not_use_up_the_limit(bench):
    suite = bench.gtest({"A.T": [*[API_ERROR] * 300, OVERRUN]})
    swept = sweep(bench, suite, settings=suppressing("api-error", "max_records = 10"))
    # A process that is stopped for flooding may still get as far as the overrun.
    assert (swept.code, swept.results["A.T"].outcome) == (1, "passed")
    assert [row.kind for row in swept.findings if not row.suppressed_by] == ["invalid-access"]


def test_a_known_flood_that_is_no_fault_leaves_its_test_unchecked(bench):
    suite = bench.gtest({"A.T": "@cuda flood initcheck.uninit_read"})
    swept = sweep(bench, suite, tools=["initcheck"], fail_on="never")
    assert (swept.code, len(swept.batches)) == (3, 1)


XLA_COPY = prefixed(
    "Use-after-free on allocation of size 4,356 bytes at 0x2a9a002c00",
    "    Saved host backtrace up to driver entry point at error",
    "        Host Frame: stream_executor::gpu::Stream::Memcpy(void*) [0x1] in xla_cuda_plugin.so",
    "",
)


@pytest.mark.parametrize(
    ("steps", "tool", "settings", "verdict", "code"),
    [
        (
            [UNINITIALIZED, "sh kill -SEGV $PPID"],
            "initcheck",
            suppressing("uninit*"),
            "unchecked",
            3,
        ),
        ([OVERRUN], "memcheck", suppressing("inv*"), "findings", 0),
        ([OVERRUN], "memcheck", "", "findings", 1),
        (["@cuda now {copy}"], "memcheck", "", "clean", 0),
        (["@cuda now {copy}"], "memcheck", "silence_presets = []", "findings", 1),
    ],
)
def test_an_import_is_judged_as_a_sweep_is(bench, steps, tool, settings, verdict, code):
    copy = bench.write("memcheck.copy.log", XLA_COPY).with_suffix("")
    suite = bench.gtest({"A.T": [step.format(copy=copy) for step in steps]})
    swept = sweep(bench, suite, tools=[tool], settings=settings)
    (row,) = swept.rows
    # The sweep's own log may be cut short, since a sweep kills a process that has faulted.
    by_hand = f"CUDA_VISIBLE_DEVICES=0 compute-sanitizer --tool={tool} ./suite >by-hand.log"
    subprocess.run(by_hand, shell=True, cwd=bench.path, env=bench.env)
    log = bench.path / "by-hand.log"
    command(bench.store, "import", log, "--config", bench.path / "cudasan.toml", code=code)
    assert (row.verdict, swept.code) == (verdict, code)
    assert bench.latest("verdict, checked", "results") == [(verdict, row.checked)]
    assert bench.latest("exit_code", "runs") == [(code,)]


def test_a_silent_fault_that_does_not_repeat_is_not_forgotten(bench):
    once = "sh test -e once || { touch once; echo @cuda fault; }"
    suite = bench.gtest({"A.T": [RACE, once], "A.U": CLEAN})  # The race has it run again alone.
    swept = sweep(bench, suite, tools=["racecheck"], settings=suppressing("race"))
    assert ["A.T"] in swept.batches
    assert (swept.code, swept.not_clean) == (3, {"A.T": ("passed", "unchecked")})


def test_a_crash_is_not_made_up_for_by_a_skip(bench):
    bench.write(
        "test_a.py",
        "import os, pytest\ndef test_b(): os.write(int(os.environ['STANDIN_FD']), b'@cuda\\n')\n"
        "def test_a():\n  if os.path.exists('once'): pytest.skip()\n"
        "  open('once', 'w'); os.abort()",
    )
    swept = sweep(bench, "test_a.py")
    assert (swept.code, swept.not_clean) == (3, {"test_a.py::test_a": ("crashed", "unchecked")})


@pytest.mark.parametrize("count", [1, 50])
def test_one_suites_cache_does_not_excuse_another_suites_leaks_through_one_helper(bench, count):
    cached = bench.gtest({f"A.{n}": "@cuda handle helper" for n in range(8)}, "cached")
    leaking = bench.gtest({"B.T": CLEAN, "B.Leaks": ["@cuda leak helper"] * count}, "leaking")
    swept = sweep(bench, cached, leaking)
    assert (swept.code, swept.not_clean) == (1, {"B.Leaks": ("passed", "findings")})
    assert {(row.suite, row.severity, row.occurrences) for row in swept.findings} == {
        ("cached", "warning", 1),
        ("leaking", "error", count),
    }


def test_a_cache_does_not_excuse_leaks_through_the_same_helper_in_its_own_suite(bench):
    cases = {
        f"A.{n}": ["@cuda handle helper", *["@cuda leak helper"] * 5 * (n == 6)] for n in range(8)
    }
    swept = sweep(bench, bench.gtest(cases))
    assert (swept.code, swept.not_clean) == (1, {"A.6": ("passed", "findings")})


@pytest.mark.parametrize(
    "leaks",
    [
        "sh test ! -e first.$PPID || echo @cuda leak lost",
        "sh test -e once || { touch once; echo @cuda leak lost; }",
    ],
    ids=["after an earlier test", "only once"],
)
def test_a_leak_that_no_test_shows_alone_is_an_error(bench, leaks):
    swept = sweep(bench, bench.gtest({"A.First": [CLEAN, "sh touch first.$PPID"], "A.Then": leaks}))
    assert (swept.code, [(row.test, row.severity) for row in swept.findings]) == (
        1,
        [(None, "error")],
    )
    assert not any(row.complete or row.verdict == "clean" for row in swept.rows)


def test_a_leak_that_by_chance_comes_once_in_the_whole_and_in_each_half_is_an_error(bench):
    first_three = (
        "sh mkdir in.$PPID && [ $(ls -d in.* | wc -l) -le 3 ] && echo @cuda leak lost; true"
    )
    swept = sweep(bench, bench.gtest({f"A.{n}": [CLEAN, first_three] for n in range(4)}))
    assert (swept.code, {row.severity for row in swept.findings}) == (1, {"error"})


def test_when_every_test_leaks_none_is_clean(bench):
    swept = sweep(bench, bench.gtest({f"A.{n}": "@cuda leak lost" for n in range(100)}))
    assert (swept.code, set(swept.verdicts.values())) == (1, {("passed", "findings")})


def test_an_imported_leak_of_no_known_test_leaves_none_clean(bench):
    lines = (DATA / "recordings/2025.3/memcheck.leak.log").read_text().splitlines(True)
    tests = "".join(f"[ RUN      ] A.{n}\n[       OK ] A.{n} (0 ms)\n" for n in range(2))
    log = bench.write("a.log", lines[0] + tests + "".join(lines[1:]))
    command(bench.store, "import", log, code=1)
    assert bench.latest("verdict", "results") == [("findings",)] * 2


@pytest.mark.parametrize(
    ("fixture", "body", "status"),
    [
        ("assert False", "pass", "not-checked"),
        ("pass", "pytest.xfail()", "not-checked"),
        ("pass", "pass", "fixed"),
    ],
)
def test_a_test_that_does_not_get_to_its_kernel_fixes_nothing(bench, fixture, body, status):
    source = """
import os, pytest
def cuda(cue=""): os.write(int(os.environ["STANDIN_FD"]), f"@cuda {{cue}}\\n".encode())
@pytest.fixture
def data():
    cuda(); {}
def test_a(data): {}
"""
    for steps in [("pass", "cuda('now memcheck.global_write')"), (fixture, body)]:
        bench.write("test_a.py", source.format(*steps))
        sweep(bench, "test_a.py")
    assert [row["status"] for row in rows(bench.store, "diff")] == [status]


def test_a_program_that_is_slow_to_make_its_first_cuda_call_is_checked(bench):
    assert sweep(bench, bench.gtest({"A.T": "@cuda slowly"})).verdicts == {
        "A.T": ("passed", "clean")
    }


@pytest.mark.parametrize(("hazards", "checked"), [(2 * 10**7, True), (10**9, False)])
def test_at_racechecks_cap_on_hazards_a_higher_one_is_tried(bench, hazards, checked):
    cases = {"A.T": [RACE, f"@cuda hazards {hazards}"], "A.After": CLEAN}
    swept = sweep(bench, bench.gtest(cases), tools=["racecheck"], fail_on="never")
    assert (swept.results["A.T"].checked, swept.code) == (checked, 0 if checked else 3)
    assert (swept.attributed, list(swept.not_clean)) == ({("A.T", "race", "confirmed")}, ["A.T"])


@pytest.mark.parametrize(
    ("first", "settings"),
    [(10**7, ""), (10**7 - 1, ""), (500, "env.NV_COMPUTE_SANITIZER_MAX_RACECHECK_HAZARDS = '100'")],
)
def test_a_cap_that_racecheck_reaches_without_a_warning_hides_no_race(bench, first, settings):
    cases = {
        "A.First": f"@cuda races {first} known",
        "A.Second": ["@cuda races 1 known", "@cuda races 1 hidden"],
        "A.Third": "@cuda races 1 hidden",
    }
    settings += "\n[[suppress]]\nfunction = 'known'\nreason = 'harmless'"
    swept = sweep(bench, bench.gtest(cases), tools=["racecheck"], settings=settings)
    assert len(swept.batches[0]) == 3
    assert {row.test for row in swept.findings if row.function == "hidden"} == {
        "A.Second",
        "A.Third",
    }
    assert (swept.code, all(row.complete for row in swept.rows)) == (1, True)


def test_a_test_that_silently_reaches_the_higher_cap_too_is_unchecked(bench):
    suite = bench.gtest({"A.T": f"@cuda races {10**9} known"})
    swept = sweep(bench, suite, tools=["racecheck"], fail_on="never")
    assert (swept.code, swept.rows[0].checked) == (3, False)
    assert "cap of 100,000,000 hazards" in swept.rows[0].reason


def test_no_test_of_a_process_whose_sanitizer_was_disabled_counts(bench):
    lines = (DATA / "wild-logs/more/tool-disabled.log").read_text().splitlines()
    said = next(line for line in lines if "disabled" in line).removeprefix("========= ")
    suite = bench.gtest({"A.One": CLEAN, "A.Disables": f"@cuda say {said}", "A.Two": CLEAN})
    swept = sweep(bench, suite, tools=["racecheck"])  # Leak checks would rerun A.One anyway.
    assert (swept.code, swept.findings) == (3, [])
    assert swept.not_clean == {"A.Disables": ("passed", "unchecked")}
    assert said not in swept.log("A.One") + swept.log("A.Two")


def test_a_ctest_pattern_is_sought_in_all_of_a_very_long_line(bench):
    bench.write("line", "".join(letter + "x" * 40_000 for letter in "WRONG"))
    bench.script("check", "echo @cuda; cat ../line; echo")
    entry = f'add_test(t "{bench.path}/check")\n'
    entry += "set_tests_properties(t PROPERTIES FAIL_REGULAR_EXPRESSION W.*R.*O.*N.*G)"
    bench.write("build/CTestTestfile.cmake", entry)
    assert sweep(bench, "build").verdicts == {"t": ("failed", "clean")}
