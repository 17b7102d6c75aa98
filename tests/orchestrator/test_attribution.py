"""Which test answers for what, with real GoogleTest processes."""

import random

import pytest

from cudasan_batch.orchestrator.judge import attribution as search
from cudasan_batch.orchestrator.judge import tracker
from standins.bench import CLEAN, OVERRUN, RACE
from standins.commands import command
from standins.in_process import NVML, sweep
from standins.marks import slow

PASSED = ("passed", "clean")


def among_clean(*guilty, count=4):
    """Each guilty test is named G.n, with clean tests before, between and after them."""
    cases = {f"Before.{n}": CLEAN for n in range(count)}
    for index, steps in enumerate(guilty):
        cases |= {f"G{index}.T": steps, f"After{index}.T": CLEAN}
    return cases


def test_clean_tests_share_one_process(bench):
    swept = sweep(bench, bench.gtest(among_clean(count=30)))
    assert len(swept.batches) == 1
    assert list(swept.verdicts.values()) == [PASSED] * 30


def test_a_fault_costs_one_test_and_leaves_it_incomplete(bench):
    swept = sweep(bench, bench.gtest(among_clean([OVERRUN, "fail"], f"{OVERRUN}:other")))
    assert swept.not_clean == {"G0.T": ("failed", "findings"), "G1.T": ("passed", "findings")}
    assert swept.attributed == {(t, "invalid-access", "confirmed") for t in ("G0.T", "G1.T")}
    assert {row.test for row in swept.rows if not row.complete} == {"G0.T", "G1.T"}


def test_one_test_confirms_a_fingerprint_for_all(bench):
    swept = sweep(bench, bench.gtest(among_clean(RACE, RACE, RACE)), tools=["racecheck"])
    assert sorted(attribution for *_, attribution in swept.attributed) == [
        "confirmed",
        "stream",
        "stream",
    ]
    assert len(swept.batches) == 2


def test_an_overrun_into_the_next_allocation_is_seen_by_default(bench):
    suite = bench.gtest(among_clean("@cuda edge memcheck.global_write"))
    assert sweep(bench, suite).not_clean == {"G0.T": ("passed", "findings")}
    assert sweep(bench, suite, sanitizer_args=["--padding 0"]).not_clean == {}


def test_the_defect_after_the_hundredth_record_is_seen(bench):
    swept = sweep(bench, bench.gtest({"A.T": "@cuda now memcheck.flood_no_limit"}))
    found = {row.function: row.occurrences for row in swept.findings}
    assert found == {"zoo::write_past_end": 128, "zoo::load_inlined": 2}


def test_a_search_goes_on_after_one_of_its_processes_is_killed_at_its_start(bench):
    second_dies = "sh echo >>starts; [ $(wc -l <starts) != 2 ] || kill -9 $PPID"
    cases = {"A.SetUp": second_dies, "A.Leaks": "@cuda leak lost"}
    swept = sweep(bench, bench.gtest(cases | {f"A.{n}": CLEAN for n in range(5)}))
    assert swept.attributed == {("A.Leaks", "leak", "confirmed")}


def test_a_leak_before_a_fault_is_not_lost(bench):
    swept = sweep(bench, bench.gtest(among_clean("@cuda leak lost", OVERRUN)))
    assert swept.attributed == {
        ("G0.T", "leak", "confirmed"),
        ("G1.T", "invalid-access", "confirmed"),
    }


@pytest.mark.parametrize(
    ("tool", "recording", "kind"),
    [
        ("memcheck", "global_write", "invalid-access"),
        ("initcheck", "uninit_read", "uninitialized-read"),
        ("racecheck", "race_read_write", "race"),
    ],
)
@pytest.mark.parametrize("last", [False, True])
def test_an_unawaited_kernel_is_pinned_on_the_test_that_launched_it(
    bench, tool, recording, kind, last
):
    cases = among_clean(f"@cuda late {tool}.{recording}")
    if last:
        del cases["After0.T"]
    swept = sweep(bench, bench.gtest(cases), tools=[tool])
    assert swept.attributed == {("G0.T", kind, "confirmed")}
    assert swept.not_clean == {"G0.T": ("passed", "findings")}


@pytest.mark.parametrize("ending", [["fail"], []])
def test_a_fault_that_racecheck_does_not_report_hides_no_later_race(bench, ending):
    swept = sweep(
        bench, bench.gtest(among_clean(["@cuda fault", *ending], RACE)), tools=["racecheck"]
    )
    assert {t: v for t, (_, v) in swept.not_clean.items()} == {
        "G0.T": "unchecked",
        "G1.T": "findings",
    }
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in swept.results["G0.T"].reason


@pytest.mark.parametrize(("cuda", "processes"), [(13000, 3), (12080, 4)])
def test_a_mere_failure_ends_no_process_if_the_driver_would_log_a_fault(
    bench, monkeypatch, cuda, processes
):
    monkeypatch.setattr(NVML, "nvmlSystemGetCudaDriverVersion", lambda: cuda)
    swept = sweep(
        bench, bench.gtest({"A.Fails": [CLEAN, "fail"], "A.Next": CLEAN}), tools=["synccheck"]
    )
    assert (swept.not_clean, len(swept.batches)) == ({"A.Fails": ("failed", "clean")}, processes)


def test_without_the_drivers_log_a_failure_still_ends_the_process(bench):
    suite = bench.gtest(among_clean(["@cuda fault", "fail"], RACE))
    swept = sweep(bench, suite, tools=["racecheck"], settings='env = {CUDA_LOG_FILE = ""}')
    assert swept.not_clean == {"G0.T": ("failed", "clean"), "G1.T": ("passed", "findings")}


def test_a_hang_keeps_its_findings_and_is_timed_alone(bench):
    cases = among_clean(["@cuda now initcheck.uninit_read", "hang"], [CLEAN, "hang"])
    cases |= {f"Slow.{n}": [CLEAN, "sleep 400"] for n in range(5)}
    swept = sweep(bench, bench.gtest(cases), tools=["initcheck"], timeout=1.5)
    assert swept.not_clean == {"G0.T": ("timeout", "findings"), "G1.T": ("timeout", "unchecked")}
    assert not bench.test_processes()


@pytest.mark.parametrize("step", ["segv", "exit", "atexit segv"])
def test_a_test_that_ends_its_process_is_unchecked_and_alone_in_that(bench, step):
    swept = sweep(bench, bench.gtest(among_clean([CLEAN, step], "@cuda leak lost")))
    assert swept.not_clean == {"G0.T": ("crashed", "unchecked"), "G1.T": ("passed", "findings")}


@pytest.mark.parametrize("step", ["segv", "fail"])
def test_a_broken_fixture_leaves_only_its_own_tests_unchecked(bench, step):
    cases = {"A.SetUp": [CLEAN, step], "A.One": CLEAN, "A.Two": CLEAN, "B.T": CLEAN, "C.T": CLEAN}
    swept = sweep(bench, bench.gtest(cases))
    assert {t: v for t, (_, v) in swept.not_clean.items()} == {
        "A.One": "unchecked",
        "A.Two": "unchecked",
    }


def test_a_program_that_never_starts_a_test_is_given_up_on(bench):
    swept = sweep(bench, bench.gtest({"A.SetUp": "segv", **{f"A.{n}": CLEAN for n in range(300)}}))
    assert {result.verdict for result in swept.results.values()} == {"unchecked"}
    assert len(swept.results) == 300
    assert len(swept.batches) <= 2 * tracker.PROCESSES_PER_BREAKAGE


def test_a_flood_is_stopped(bench):
    swept = sweep(bench, bench.gtest(among_clean("@cuda flood memcheck.global_write")))
    assert swept.not_clean == {"G0.T": ("failed", "findings")}
    assert [row.occurrences for row in swept.findings] == [2000]


def test_a_failure_without_a_finding_gets_one_more_try_and_one_without_the_sanitizer(bench):
    flaky, failing = "sh test -e once || ! touch once", "sh echo >>tries; false"
    swept = sweep(bench, bench.gtest(among_clean([CLEAN, flaky], [CLEAN, failing])))
    assert swept.not_clean == {"G1.T": ("failed", "clean")}
    assert (bench.path / "tries").read_text() == "\n\n\n"


def test_a_librarys_handle_belongs_to_no_test_and_a_real_leak_beside_it_does(bench):
    cases = {f"A.{n}": "@cuda handle library" for n in range(12)}
    cases["A.5"] = ["@cuda handle library", "@cuda leak lost"]
    swept = sweep(bench, bench.gtest(cases))
    assert swept.attributed == {("A.5", "leak", "confirmed"), (None, "leak", "batch")}
    assert {row.test: row.severity for row in swept.findings} == {"A.5": "error", None: "warning"}


def test_one_leak_in_both_halves_is_not_mistaken_for_a_librarys(bench):
    cases = {f"A.{n}": "@cuda leak helper" if n in (1, 10) else CLEAN for n in range(12)}
    swept = sweep(bench, bench.gtest(cases))
    assert swept.attributed == {("A.1", "leak", "confirmed"), ("A.10", "leak", "confirmed")}


DIES_ON_ITS_SECOND_RUN = [CLEAN, "sh echo >>runs; [ $(wc -l <runs) != 2 ] || kill -9 $PPID"]


def test_a_crash_during_the_search_does_not_turn_a_tests_leak_into_a_warning(bench):
    cases = {f"A.{n}": CLEAN for n in range(12)}
    cases |= {"A.1": DIES_ON_ITS_SECOND_RUN, "A.4": "@cuda leak lost"}
    swept = sweep(bench, bench.gtest(cases))
    assert swept.attributed == {("A.4", "leak", "confirmed")}


def test_a_crash_during_a_rerun_does_not_leave_a_finding_on_the_batch(bench):
    error = "@cuda now memcheck.api_error"
    cases = {"A.First": error, "A.Faults": [OVERRUN, "segv"], "B.Dies": DIES_ON_ITS_SECOND_RUN}
    swept = sweep(bench, bench.gtest({**cases, "B.Again": error, "B.Faults": OVERRUN}))
    assert {test for test, *_ in swept.attributed} == {"A.First", "A.Faults", "B.Again", "B.Faults"}


def test_a_host_stack_that_names_the_test_saves_the_search(bench):
    cases = {f"A.T{n}": CLEAN for n in range(60)} | {"A.T41": "@cuda leak A_T41_Test::TestBody"}
    swept = sweep(bench, bench.gtest(cases))
    assert swept.attributed == {("A.T41", "leak", "confirmed")}
    assert len(swept.batches) == 3


def test_a_leak_that_the_budget_cannot_place_stays_an_error(bench, monkeypatch):
    monkeypatch.setattr(search, "PROCESSES_PER_FINGERPRINT", 4)
    swept = sweep(
        bench, bench.gtest({f"A.{n}": CLEAN for n in range(40)} | {"A.7": "@cuda leak lost"})
    )
    assert [(row.test, row.severity) for row in swept.findings] == [(None, "error")]
    assert len(swept.batches) == 5
    assert swept.not_clean == {f"A.{n}": ("passed", "findings") for n in range(10)}


def test_a_finding_that_never_repeats_stays_with_the_test_that_was_running(bench):
    once = f"sh test -e once || {{ touch once; echo '{RACE}'; }}"
    swept = sweep(bench, bench.gtest(among_clean([CLEAN, once])), tools=["racecheck"])
    assert swept.attributed == {("G0.T", "race", "stream")}


@pytest.mark.parametrize(
    "message",
    [
        "Warning: Error buffer overflow has been detected. Some records have been dropped",
        "Internal Sanitizer Error: a launch was not tracked",
    ],
)
def test_a_test_during_which_the_sanitizer_falters_is_not_clean(bench, message):
    swept = sweep(bench, bench.gtest(among_clean(f"@cuda say {message}")))
    assert swept.not_clean == {"G0.T": ("passed", "unchecked")}


def test_a_test_cannot_print_its_way_to_a_verdict(bench):
    lies = [
        "[       OK ] After0.T (0 ms)",
        "[ RUN      ] After0.T",
        "========= Invalid __global__ read",
    ]
    swept = sweep(bench, bench.gtest(among_clean([CLEAN, *lies]) | {"After0.T": OVERRUN}))
    assert swept.not_clean == {"After0.T": ("passed", "findings")}


def test_a_test_that_runs_out_of_memory_beside_others_runs_again_with_the_gpu_to_itself(bench):
    meets = "sh until [ -e busy ] || [ -e crowded ]; do sleep 0.05; done"
    crowded = "sh ! test -e busy || { touch crowded; echo CUDA out of memory; false; }"
    big = bench.gtest({"Big.T": [CLEAN, meets, crowded]}, "big")
    # It stays on for a while, so that a second try beside it would fail too.
    stays = "sh touch busy; until [ -e crowded ]; do sleep 0.05; done; sleep 1; rm busy"
    other = bench.gtest({"Other.T": [CLEAN, stays]}, "other")
    assert sweep(bench, big, other, procs_per_gpu=2, timeout=60).not_clean == {}


@pytest.mark.parametrize("seed", [0, 1, *map(slow, range(2, 6))])
def test_batches_find_what_isolation_finds(bench, seed):
    rng = random.Random(seed)
    tool, recording = rng.choice([("memcheck", "global_write"), ("initcheck", "uninit_read")])

    def steps(n):
        kinds = [f"@cuda now {tool}.{recording}:k{n % 3}", f"@cuda late {tool}.{recording}:late{n}"]
        return [
            CLEAN,
            rng.choice([CLEAN] * 7 + [*kinds, f"@cuda leak l{n % 2}", "segv", "fail", "skip"]),
        ]

    def findings(swept):
        return {(row.test, row.fingerprint) for row in swept.findings}

    suite = bench.gtest({f"A.{n}": steps(n) for n in range(24)})
    batched = sweep(bench, suite, tools=[tool], procs_per_gpu=2)
    isolated = sweep(bench, suite, tools=[tool], procs_per_gpu=2, isolate=True)
    assert all(len(launch) == 1 for launch in isolated.batches)
    assert findings(batched) == findings(isolated) != set()
    assert batched.verdicts == isolated.verdicts


@pytest.mark.parametrize("budget", [48, 0])
def test_a_late_fault_whose_host_stack_names_its_test_costs_the_next_test_nothing(
    bench, monkeypatch, budget
):
    monkeypatch.setattr(search, "PROCESSES_PER_FINGERPRINT", budget)
    swept = sweep(
        bench, bench.gtest(among_clean("@cuda late memcheck.global_write:G0_T_Test::TestBody"))
    )
    assert swept.not_clean == {"G0.T": ("passed", "findings")}
    assert all(row.checked for row in swept.rows)


#: No pipe holds this unfinished line, so once it is written the earlier cues have been obeyed.
KILLED = "sh head -c 200000 /dev/zero; kill -9 0"


@pytest.mark.parametrize("ending", ["hang", KILLED], ids=["time-out", "killed"])
def test_a_record_that_is_cut_off_is_no_defect_of_its_own(bench, ending):
    cases = {"A.T": [OVERRUN, "@cuda half memcheck.global_write", ending]}
    swept = sweep(bench, bench.gtest(cases), timeout=1.5 if ending == "hang" else 60)
    assert [row.function for row in swept.findings] == ["zoo::write_past_end"]


def test_a_failure_or_a_hardware_exception_is_tried_without_the_sanitizer(bench):
    only_sanitized = 'sh test -z "$STANDIN_FD"'
    cases = {
        "A.Always": [CLEAN, "fail"],
        "A.OnlySanitized": [CLEAN, only_sanitized],
        "A.Traps": ["@cuda now memcheck.trap", only_sanitized],
        "A.Overruns": [OVERRUN, "fail"],
        "A.Passes": CLEAN,
    }
    swept = sweep(bench, bench.gtest(cases))
    assert {row.test: (row.outcome, row.fails_without_sanitizer) for row in swept.rows} == {
        "A.Always": ("failed", True),
        "A.OnlySanitized": ("failed", False),
        "A.Traps": ("failed", False),
        "A.Overruns": ("failed", None),
        "A.Passes": ("passed", None),
    }
    assert not any(row.flaky for row in swept.rows)
    summary, _ = command(bench.store, "summary")
    assert summary.count("(also fails without the sanitizer)") == 1
    assert summary.count("(passes without the sanitizer)") == 1
    assert summary.count("The test passes without the sanitizer") == 1
