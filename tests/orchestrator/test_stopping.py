"""What a stop keeps, and what `resume` makes of it."""

import shutil

import pytest

from cudasan_batch.orchestrator import events
from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.queries.store.writer import RunWriter
from standins.bench import CLEAN, DATA, OVERRUN, RACE
from standins.in_process import resume, sweep
from standins.mixed_suite import library, with_library

WAITS = "sh test -e go || { touch waiting; sleep 600; }"
LATE = "@cuda late memcheck.global_write:A_Overruns_Test::TestBody"


def stopped(bench, *suites, done=0, **flags):
    """Stop the sweep once a test is waiting, and let that test pass from then on."""

    def until(event):
        counted = isinstance(event, events.Progress) and event.done >= done
        return counted and (bench.path / "waiting").exists()

    swept = sweep(bench, *suites, until=until, **flags)
    bench.write("go", "")
    assert (swept.code, swept.run.status) == (130, "interrupted")
    return swept


def only_before_the_stop(step):
    return f"sh test -e go || {{ {step}; }}"


def test_finished_tests_keep_their_results_and_resume_adds_the_leak_check(bench):
    cases = {
        "A.One": CLEAN,
        "A.Leaks": "@cuda leak lost",
        "A.Waits": [CLEAN, WAITS],
        "A.Last": CLEAN,
    }
    swept = stopped(bench, bench.gtest(cases), done=2)
    assert swept.verdicts == {
        **dict.fromkeys(["A.One", "A.Leaks"], ("passed", "unchecked")),
        **dict.fromkeys(["A.Waits", "A.Last"], ("not-run", "unchecked")),
    }
    assert "only the leak check is missing" in swept.results["A.One"].reason
    assert "[ RUN      ] A.Waits" in swept.log("A.One")
    resumed = resume(bench)
    assert (resumed.code, resumed.not_clean) == (1, {"A.Leaks": ("passed", "findings")})
    assert all(row.complete and not row.flaky for row in resumed.rows)
    assert not bench.test_processes()


def test_a_late_fault_that_names_its_test_is_not_held_against_the_next_on_resume(bench):
    waits_in_the_search = only_before_the_stop("test ! -e ran || { touch waiting; sleep 600; }")
    cases = {"A.Overruns": [waits_in_the_search, "sh touch ran", LATE], "A.Next": CLEAN}
    assert stopped(bench, bench.gtest(cases)).findings
    resumed = resume(bench)
    assert (resumed.code, resumed.not_clean) == (1, {"A.Overruns": ("passed", "findings")})
    assert not any(row.flaky for row in resumed.rows)


def test_a_driver_that_is_killed_after_any_write_resumes_to_the_same_rows(bench, monkeypatch):
    cases = {
        "A.Overruns": ["sh touch faulted.$PPID", LATE],
        "A.Next": [CLEAN, "sh test ! -e faulted.$PPID"],
        "A.Leaks": "@cuda leak lost",
        "A.Faults": [OVERRUN, "fail"],
        "A.Crashes": [CLEAN, "segv"],
    }
    stores = []
    add_rows = RunWriter.add_rows

    def add_and_copy(*arguments):
        add_rows(*arguments)
        stores.append(shutil.copytree(bench.store, bench.path / f"store{len(stores)}"))

    def rows(swept):
        assert not any(row.flaky for row in swept.rows)
        return swept.verdicts, {(row.test, row.fingerprint) for row in swept.findings}

    with monkeypatch.context() as patched:
        patched.setattr(RunWriter, "add_rows", add_and_copy)
        whole = sweep(bench, bench.gtest(cases))
    assert whole.not_clean.keys() == cases.keys() - {"A.Next"} and len(stores) > len(cases)
    for store in stores:
        shutil.rmtree(bench.store)
        store.rename(bench.store)
        assert rows(resume(bench)) == rows(whole), store.name


@pytest.mark.parametrize("budget", [None, 600])
def test_no_process_starts_after_a_stop(bench, budget):
    def until(event):
        return isinstance(event, events.TestsDecided)

    suite = bench.gtest({f"A.{n}": CLEAN for n in range(20)})
    swept = sweep(bench, suite, isolate=True, budget=budget, until=until)
    assert (swept.code, len(swept.batches)) == (130, 1)


def test_without_leak_checks_finished_tests_do_not_run_again(bench):
    cases = {f"A.{n}": CLEAN for n in range(5)} | {"A.Waits": [CLEAN, WAITS]}
    swept = stopped(bench, bench.gtest(cases), done=5, tools=["racecheck"])
    assert swept.not_clean == {"A.Waits": ("not-run", "unchecked")}
    resumed = resume(bench)
    assert (resumed.code, resumed.batches, len(resumed.rows)) == (0, [["A.Waits"]], 6)


def test_the_last_test_to_finish_runs_again_in_case_its_kernel_was_never_waited_for(bench):
    late = "@cuda late initcheck.uninit_read"
    cases = {"A.One": CLEAN, "A.Late": late, "A.Waits": [WAITS, CLEAN]}
    swept = stopped(bench, bench.gtest(cases), done=2, tools=["initcheck"])
    assert (swept.verdicts["A.One"][1], swept.verdicts["A.Late"][1]) == ("clean", "unchecked")
    assert resume(bench).not_clean == {"A.Late": ("passed", "findings")}


@pytest.mark.parametrize("during", [True, False], ids=["in the cut test", "in an earlier one"])
def test_a_race_that_was_printed_is_kept_although_it_does_not_repeat(bench, during):
    races = only_before_the_stop(f"echo {RACE}")
    cases = {"A.T": [CLEAN, races, WAITS], "A.U": CLEAN}
    if not during:
        cases = {"A.T": [CLEAN, races], "A.U": [CLEAN, WAITS]}
    swept = stopped(bench, bench.gtest(cases), tools=["racecheck"])
    assert swept.attributed == {("A.T", "race", "stream")}
    resumed = resume(bench)
    assert (resumed.code, resumed.not_clean) == (1, {"A.T": ("passed", "findings")})


def test_a_crash_before_the_stop_is_not_erased_by_a_pass_after_it(bench):
    cases = {"A.T": [CLEAN, only_before_the_stop("kill -SEGV $PPID")], "A.U": [CLEAN, WAITS]}
    assert stopped(bench, bench.gtest(cases)).verdicts["A.T"] == ("crashed", "unchecked")
    result = resume(bench).results["A.T"]
    assert (result.outcome, result.flaky, "Segmentation" in result.reason) == ("passed", True, True)


@pytest.mark.parametrize("ending", ["none", "a stop", "a killed driver"])
@pytest.mark.parametrize(
    ("trouble", "code", "flaky"), [("kill -SEGV $PPID", 0, 1), ("echo @cuda fault", 3, 0)]
)
def test_trouble_between_tests_is_kept_although_it_does_not_repeat(
    bench, ending, trouble, code, flaky
):
    once = f"sh test -e struck || {{ touch struck; {trouble}; }}"
    waits = "sh test -e go || test ! -e again || { touch waiting; sleep 600; }"
    cases = {"A.T": [CLEAN, waits, "sh touch again"], "B.SetUp": [CLEAN, once], "B.T": CLEAN}
    suite = bench.gtest(cases)
    left = bench.path / "left"

    def until(_):
        if (bench.path / "waiting").exists() and not left.exists():
            shutil.copytree(bench.store, left)
        return left.exists()

    if ending == "none":
        bench.write("go", "")
    swept = sweep(bench, suite, until=until, tools=["racecheck"])
    if ending == "a killed driver":
        shutil.rmtree(bench.store)
        left.rename(bench.store)
    if ending != "none":
        assert swept.code == 130
        bench.write("go", "")
        swept = resume(bench)
    assert (swept.code, sum(bool(row.flaky) for row in swept.rows)) == (code, flaky)
    assert len(swept.not_clean) == (code == 3)


def test_progress_never_runs_backwards(bench):
    cases = {f"A.{n}": [CLEAN, "sleep 30"] for n in range(30)}
    for n in (9, 19, 29):
        cases[f"A.{n}"].append(OVERRUN)
    done = [each.done for each in sweep(bench, bench.gtest(cases)).of(events.Progress)]
    assert done == sorted(done) and done[-1] <= 30
    assert any(0 < each < 30 for each in done)


def test_tests_start_as_soon_as_their_own_suite_is_listed(bench):
    bench.write(
        "test_late.py",
        "import os, time\nwhile not os.path.exists('ran'): time.sleep(0.05)\ndef test_a(): pass",
    )
    suite = bench.gtest({"A.T": [CLEAN, "sh touch ran"]})
    swept = sweep(bench, suite, "test_late.py", max_duration=60)
    assert swept.verdicts == {
        "A.T": ("passed", "clean"),
        "test_late.py::test_a": ("passed", "no-cuda"),
    }


def test_a_run_stopped_before_all_suites_were_listed_resumes_with_all(bench):
    bench.write(
        "test_late.py",
        "import os, time\nwhile not os.path.exists('go'): time.sleep(0.05)\ndef test_a(): pass",
    )
    swept = stopped(bench, bench.gtest({"A.T": [CLEAN, WAITS]}), "test_late.py")
    assert list(swept.results) == ["A.T"]
    assert sorted(resume(bench).results) == ["A.T", "test_late.py::test_a"]


def test_a_script_that_was_edited_is_not_resumed(bench):
    script = "import os, time\nprint('@cuda', flush=True)\nopen('waiting', 'w')\ntime.sleep(600)"
    bench.write("check.py", script)
    stopped(bench, "python3 check.py")
    bench.write("check.py", "print('@cuda')")
    with pytest.raises(UsageError, match=r"changed since this run began: .*check\.py"):
        resume(bench)


def test_a_program_that_is_rebuilt_during_its_sweep_is_noticed(bench):
    rebuilds = "sh cp suite new; echo >>new; mv new suite"
    suite = bench.gtest({"A.One": CLEAN, "A.Rebuilds": [CLEAN, rebuilds], "A.After": CLEAN})
    swept = sweep(bench, suite, isolate=True)
    assert (swept.code, sorted(swept.not_clean)) == (3, ["A.After", "A.Rebuilds"])
    assert swept.results["A.After"].reason == f"{suite} changed during the sweep"


def test_a_library_that_is_rebuilt_during_its_sweep_is_noticed(bench):
    rebuilds = "sh mv later.so lib/libanswer.so"
    cases = {"A.One": CLEAN, "A.Rebuilds": [CLEAN, rebuilds], "A.After": CLEAN}
    library(bench.path / "later.so", answer=41)
    swept = sweep(bench, settings=with_library(bench, cases, "."), isolate=True)
    assert (swept.code, sorted(swept.not_clean)) == (3, ["A.After", "A.Rebuilds"])
    reason = f"{bench.path}/lib/libanswer.so changed during the sweep"
    assert swept.results["A.After"].reason == reason


def test_a_run_is_not_resumed_with_another_build_of_its_library(bench):
    stopped(bench, settings=with_library(bench, {"A.One": CLEAN, "A.Waits": [CLEAN, WAITS]}, "."))
    library(bench.path / "lib/libanswer.so", answer=41)
    with pytest.raises(UsageError, match=r"changed since this run began: .*libanswer\.so"):
        resume(bench)
    library(bench.path / "lib/libanswer.so")
    assert resume(bench).code == 0


@pytest.mark.parametrize("name", ["stopped", "killed"])
def test_a_run_that_the_first_release_left_unfinished_resumes(bench, name):
    source = DATA / "interrupted-format-1" / name
    shutil.copytree(source, bench.store)
    (plan,) = bench.store.glob("runs/*/plan.json")
    plan.write_text(plan.read_text().replace("/project", str(bench.path)))
    shutil.copy(source.with_name("cases.sh"), bench.path)
    before = bench.latest("test, verdict, log", "results")
    bench.write("go", "")
    swept = resume(bench)
    assert (swept.code, swept.batches) == (1, [["A.Waits"], ["A.Last"]])
    assert (len(swept.rows), swept.not_clean) == (4, {"A.Overruns": ("passed", "findings")})
    assert swept.attributed == {("A.Overruns", "invalid-access", "confirmed")}
    kept = [row for row in before if row[1] != "unchecked"]
    assert len(kept) == 2 and set(kept) < set(bench.latest("test, verdict, log", "results"))
