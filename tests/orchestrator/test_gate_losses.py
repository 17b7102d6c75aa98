"""Less checking is never silent."""

import pytest

from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import (
    AttemptRow,
    GateRules,
    KernelRow,
    LaunchListRow,
)
from standins.bench import CLEAN
from standins.main_branch import PASSED, concluded, reports, submit
from standins.nights import finding, result


def twenty(*changed, **columns):
    """Return the results of the tests t0 to t19, which are clean but for these."""
    rows = {f"t{number}": result(f"t{number}", **columns) for number in range(20)}
    return list((rows | {row.test: row for row in changed}).values())


def skipped(test, reason="no NCCL", **columns):
    return result(test, "skipped", reason=reason, **columns)


def test_a_suite_that_is_not_built_fails_every_night_until_it_is_removed(bench):
    suites = "[[suite]]\npath = '*_test'\n"
    bench.write("cudasan.toml", suites)
    for name in ("a_test", "b_test"):
        bench.gtest({"A.One": CLEAN}, name)
    assert submit(bench)[0] == PASSED
    (bench.path / "b_test").unlink()
    for _ in range(2):
        assert submit(bench, code=3)[0].endswith(", and 1 suite did not run (b_test)")
    assert all("1 suite did not run (b_test)" in text for text in reports(bench).values())
    bench.write("cudasan.toml", f"removed_suites = ['b_*']\n{suites}")
    assert submit(bench)[0] == f"{PASSED}, but 1 suite did not run (b_test)"
    assert submit(bench)[0] == PASSED


def test_a_suite_that_the_command_line_drops_is_missing_only_if_its_file_is_gone(bench):
    for name in ("a_test", "b_test"):
        bench.gtest({"A.One": CLEAN}, name)
    submit(bench, "a_test")
    assert submit(bench, "b_test")[0] == f"{PASSED}, but 1 suite did not run (a_test)"
    submit(bench, "a_test", "b_test")
    (bench.path / "b_test").unlink()
    for _ in range(2):
        submit(bench, "a_test", code=3)


def test_tests_that_begin_to_skip_fail_every_night_until_an_override_accepts_that(bench):
    names = [f"A.T{number:02}" for number in range(50)]
    suite = bench.gtest(dict.fromkeys(names, CLEAN))
    submit(bench, suite)
    bench.gtest(dict.fromkeys(names, "skip") | {"B.Runs": CLEAN})
    for _ in range(2):
        line = submit(bench, suite, code=3)[0]
        assert "50 tests began to skip (A.T00, A.T01, A.T02 and 47 more: " in line
    settings = "leak_check = false\nkeep_pools = true\n[[override]]\ntest = 'A.*'\nskip = 'no NCCL'"
    bench.write("cudasan.toml", settings)
    assert submit(bench, suite)[0] == (
        f"{PASSED}, but 50 tests began to skip (A.T00, A.T01, A.T02 and 47 more: no NCCL),"
        " and 1 test newly ran with pool allocators on (B.Runs),"
        " and memcheck had narrower flags (no leak checks)"
    )
    assert submit(bench, suite)[0] == PASSED


@pytest.mark.parametrize(
    ("results", "code", "said"),
    [
        (twenty(result("new")), 0, None),
        (twenty(skipped("t1"), skipped("t2")), 0, "2 tests began to skip (t1, t2: no NCCL)"),
        (
            twenty(*map(skipped, ["t1", "t2", "t3"])),
            3,
            "3 tests began to skip (t1, t2, t3: no NCCL)",
        ),
        (twenty()[1:], 0, "the listing lost 1 test (t0)"),
        (
            twenty(result("t1", complete=False, reason="a pool")),
            0,
            "1 test became incomplete (t1: a pool)",
        ),
        (twenty(result("t1", "xfail")), 0, "1 test became incomplete (t1: no reason given)"),
        (twenty(tool="racecheck"), 0, "memcheck no longer checked unit"),
        (twenty(result("t1", "flaky")), 0, "1 test was flaky (t1)"),
    ],
)
def test_each_loss_is_in_the_verdicts_line(tmp_path, results, code, said):
    concluded(tmp_path, twenty())
    report = concluded(tmp_path, results)
    assert (report.run.exit_code, report.conditions) == (code, [said] if said else [])
    assert report.headline.endswith(said or PASSED)


@pytest.mark.parametrize(
    ("ending", "headline"),
    [
        ("clean", "Passed under memcheck, racecheck"),
        ("a", "Failed: findings under racecheck"),
        ("timeout", "Failed: not everything was checked under racecheck"),
        ("failed", "Failed: tests failed under racecheck"),
    ],
)
def test_a_failure_names_only_the_tools_under_which_it_came(tmp_path, ending, headline):
    results = [result("t"), result("t", ending, tool="racecheck")]
    findings = [finding("t", "a", tool="racecheck")] if ending == "a" else []
    assert concluded(tmp_path, results, findings).headline == headline


NO_CUDA = {"verdict": "no-cuda"}
ALONE = {"tries": [AttemptRow(outcome="passed", alone=True)]}
STOPPED = ["1 test no longer made a CUDA call (t)"]


@pytest.mark.parametrize(
    ("before", "said"),
    [
        (result("t"), []),
        (result("t", tries=[AttemptRow(outcome="passed", conditions=["launches"])]), []),
        (result("t", tries=[AttemptRow(outcome="passed", alone=True, used_cuda=False)]), []),
        (result("t", "timeout"), []),
        (result("t", "a leak of its batch", complete=False), []),
        (result("t", **ALONE), STOPPED),
        (result("t", "a"), STOPPED),
        (result("t", "a!"), STOPPED),
    ],
)
def test_a_test_stops_calling_cuda_only_if_the_calls_were_its_own(tmp_path, before, said):
    concluded(tmp_path, [before, result("gpu")])
    assert concluded(tmp_path, [result("t", **NO_CUDA), result("gpu")]).checked_less == said


@pytest.mark.parametrize(
    ("tests", "run", "said"),
    [
        (["host", "gpu"], {}, ["unit no longer made any CUDA call"]),
        (["host"], {"filter": "--filter host"}, []),
    ],
)
def test_a_suite_stops_calling_cuda_if_all_of_its_earlier_tests_make_no_call(
    tmp_path, tests, run, said
):
    concluded(tmp_path, [result("host"), result("gpu")])
    report = concluded(tmp_path, [result(test, **NO_CUDA) for test in tests], **run)
    assert (report.run.exit_code, report.checked_less) == (3, said)


def test_a_file_that_skips_as_it_is_imported_skips_its_tests(tmp_path):
    concluded(tmp_path, [result("a.py::one"), result("a.py::two"), result("b.py::one")])
    report = concluded(tmp_path, [skipped("a.py", "no triton"), result("b.py::one")])
    assert report.run.exit_code == 3
    assert report.conditions == ["2 tests began to skip (a.py::one, a.py::two: no triton)"]


def test_what_was_lost_on_a_red_night_is_said_by_the_next_pass(tmp_path):
    concluded(tmp_path, twenty())
    for _ in range(2):
        assert not concluded(tmp_path, twenty(skipped("t1"), result("t2", "failed"))).passed
    for said in (["1 test began to skip (t1: no NCCL)"], []):
        report = concluded(tmp_path, twenty(skipped("t1")))
        assert (report.passed, report.conditions) == (True, said)


def test_a_suite_that_came_on_a_red_night_is_held_to_that_night(tmp_path):
    concluded(tmp_path, twenty())
    concluded(tmp_path, [*twenty(result("t2", "failed")), *twenty(suite="late")])
    skips = [skipped(f"t{number}", suite="late") for number in range(19)]
    for results in (twenty(), *[[*twenty(), *twenty(*skips, suite="late")]] * 2):
        assert concluded(tmp_path, results).run.exit_code == 3


def test_a_missing_suite_that_may_not_fail_is_named_for_the_first_commit_that_lacks_it(tmp_path):
    concluded(tmp_path, [result("t"), result("t", suite="other")])
    for commit, missing in (("aaaaaaa", ["other"]), ("aaaaaaa", ["other"]), ("bbbbbbb", [])):
        lenient = GateRules(fail_on_missing_suites=False)
        report = concluded(tmp_path, [result("t")], gate=lenient, git_commit=commit)
        assert (report.passed, report.run.missing_suites) == (True, missing)
        assert ("other" in report.headline) == bool(missing)


def test_a_part_is_compared_only_in_the_tests_that_it_has(tmp_path):
    concluded(tmp_path, twenty())
    report = concluded(tmp_path, [result("t0"), skipped("t1")], filter="t?")
    assert report.headline == (
        f"{PASSED}, but 1 test began to skip (t1: no NCCL), and only a part of the tests ran (t?)"
    )


def test_a_new_silencing_rule_is_said_once(tmp_path):
    concluded(tmp_path, twenty(), silenced=[])
    for said in (["more API errors were silenced (cuda*)"], []):
        assert concluded(tmp_path, twenty(), silenced=[{"call": "cuda*"}]).conditions == said


def launching(kernels_by_test):
    place = {"tool": "memcheck", "suite": "unit", "checked": True, "complete": True}
    lists = []
    for test, keys in kernels_by_test.items():
        ones = [1] * len(keys)
        lists.append(LaunchListRow(**place, test=test, kernel_keys=keys, counts=ones, shapes=ones))
    kernels = [
        KernelRow(kernel_key=key, kernel="", function=f"k{key}", symbol="") for key in (1, 2)
    ]
    return {"launch_lists": lists, "kernels": kernels}


@pytest.mark.parametrize(
    ("launched", "said"),
    [
        ({"t0": [1], "t1": []}, ["the tests stopped launching 1 kernel (k2)"]),
        ({"t0": [1, 2], "t1": []}, []),
        ({"t0": [1]}, []),
    ],
)
def test_a_kernel_is_lost_if_its_tests_are_known_not_to_launch_it(tmp_path, launched, said):
    concluded(tmp_path, twenty(), launches=launching({"t0": [1], "t1": [2]}))
    assert concluded(tmp_path, twenty(), launches=launching(launched)).conditions == said


def test_a_first_run_reads_no_table(tmp_path, monkeypatch):
    monkeypatch.setattr(Store, "only", lambda *_: pytest.fail("a table was opened"))
    assert concluded(tmp_path, twenty()).passed
