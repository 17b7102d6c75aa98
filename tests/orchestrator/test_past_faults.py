"""A test with a memory fault runs once more, with the fault ending only its kernel."""

import pytest

from standins.bench import CLEAN, DATA, OVERRUN
from standins.commands import command
from standins.in_process import sweep

FLAG = "--destroy-on-device-error=kernel"
ON_THE_RERUN = "sh ! grep -qa device-error=kernel /proc/$(cut -d' ' -f4 /proc/$PPID/stat)/cmdline"
#: What the program does once it has a killed kernel's results.
WRONG_RESULTS = {"fails": ON_THE_RERUN, "crashes": f"{ON_THE_RERUN} || kill -SEGV $PPID"}


def defects(swept):
    first = {row.fingerprint: row.function for row in swept.findings}
    return {(row.test, row.function, first.get(row.after_fault)) for row in swept.findings}


def test_each_test_shows_the_defects_behind_its_fault_in_one_more_process(bench):
    cases = {"A.Two": ["@cuda now memcheck.two_bugs", "@cuda leak lost"], "A.Clean": CLEAN}
    swept = sweep(bench, bench.gtest(cases | {"B.Same": [OVERRUN, f"{OVERRUN}:other"]}))
    assert defects(swept) == {
        ("A.Two", "zoo::write_past_end", None),
        ("A.Two", "zoo::load_inlined", "zoo::write_past_end"),
        ("A.Two", "ints", "zoo::write_past_end"),
        ("B.Same", "zoo::write_past_end", None),
        ("B.Same", "other", "zoo::write_past_end"),
    }
    assert all(FLAG in row.command for row in swept.findings if row.after_fault)
    later = next(row for row in swept.findings if row.function == "other")
    assert (
        f"after the fault {later.after_fault}" in command(bench.store, "show", later.fingerprint)[0]
    )
    assert (swept.batches.count(["A.Two"]), swept.batches.count(["B.Same"])) == (1, 1)
    assert {row.test for row in swept.rows if not row.complete} == {"A.Two", "B.Same"}


def test_a_known_fault_that_is_reported_late_is_not_pinned_on_the_next_test(bench):
    late = "@cuda late memcheck.global_write"
    swept = sweep(bench, bench.gtest({"A.Now": OVERRUN, "A.Late": late, "A.Next": CLEAN}))
    assert set(swept.not_clean) == {"A.Now", "A.Late"}


@pytest.mark.parametrize("ending", WRONG_RESULTS)
def test_a_rerun_that_goes_wrong_adds_only_memory_faults(bench, ending):
    later = ["@cuda now memcheck.api_error", "@cuda leak lost", f"{OVERRUN}:other"]
    swept = sweep(bench, bench.gtest({"A.T": [OVERRUN, *later, WRONG_RESULTS[ending]]}))
    assert {row.function for row in swept.findings} == {"zoo::write_past_end", "other"}
    assert (swept.verdicts["A.T"], swept.results["A.T"].flaky) == (("passed", "findings"), False)


def test_leaks_are_no_defects_if_the_context_dies_after_all(bench):
    steps = [OVERRUN, "@cuda leak lost", "@cuda now memcheck.trap"]
    swept = sweep(bench, bench.gtest({"A.T": steps}))
    assert {row.kind for row in swept.findings} == {"invalid-access", "hardware-exception"}


def test_the_recorded_rerun_of_a_test_keeps_its_leak(bench):
    recording = DATA / "recordings/2025.3/memcheck.gtest_keep_going.log"
    lines = [line for line in recording.read_text().splitlines(True) if line.startswith("=" * 9)]
    log = bench.write("memcheck.own.log", "".join(lines).replace("LEAK SUMMARY", "ERROR SUMMARY"))
    swept = sweep(bench, bench.gtest({"A.T": f"@cuda now {log.with_suffix('')}"}))
    assert {(row.kind, bool(row.after_fault)) for row in swept.findings} == {
        ("invalid-access", False),
        ("leak", True),
    }


@pytest.mark.parametrize(
    ("step", "settings"),
    [
        ("@cuda now memcheck.trap", ""),
        ("@cuda flood memcheck.global_write", "max_records = 5"),
        (OVERRUN, "sanitizer_args = ['--destroy-on-device-error=context']"),
        (OVERRUN, f"sanitizer_args = ['{FLAG}']"),
        (OVERRUN, "[[expect]]\ntest = 'A.T'\nkind = 'invalid-access'\nreason = 'on purpose'"),
    ],
    ids=["a trap", "a flood", "turned off", "already on", "expected"],
)
def test_no_rerun_is_made_that_could_show_nothing(bench, step, settings):
    (row,) = sweep(bench, bench.gtest({"A.T": step}), settings=settings).rows
    later_tries = (row.tries or ())[1:]
    assert all(list(each.conditions) == ["no-sanitizer"] for each in later_tries)
