"""Suites of the real lit."""

import subprocess

import pytest

from cudasan_batch.workers.frameworks.registry import framework
from standins import projects, suites
from standins.in_process import sweep


def test_each_of_lits_results_becomes_an_outcome(bench):
    tests = {
        "a passes": "RUN: %kernel",
        "b_leaks": "RUN: %kernel now memcheck.api_error",
        "c_fails": "RUN: %kernel\nRUN: false",
        "d_expected": "XFAIL: *\nRUN: false",
        "e_unexpected": "XFAIL: *\nRUN: %kernel",
        "f_unsupported": "REQUIRES: absent\nRUN: true",
        "g_unresolved": "nothing to run",
    }
    bench.env["LIT_FILTER"] = "passes"
    swept = sweep(bench, projects.lit_suite(bench, tests))
    assert swept.verdicts == {
        "mini :: a passes.test": ("passed", "clean"),
        "mini :: b_leaks.test": ("passed", "findings"),
        "mini :: c_fails.test": ("failed", "clean"),
        "mini :: d_expected.test": ("passed", "clean"),
        "mini :: e_unexpected.test": ("failed", "clean"),
        "mini :: f_unsupported.test": ("skipped", "skipped"),
        "mini :: g_unresolved.test": ("failed", "no-cuda"),
    }
    assert len(swept.batches[0]) == len(tests)
    assert swept.results["mini :: d_expected.test"].ended_early


def test_tests_get_the_sanitizers_variables_their_gpu_and_the_suites_env(bench):
    bench.env |= {"NV_SANITIZER_INJECTION_PORT_BASE": "49152", "INHERITED": "1"}
    projects.lit_suite(bench, {"env": "RUN: %kernel\nRUN: sh -c env"})
    log = sweep(bench, settings='[[suite]]\npath = "checks"\nenv = {OURS = "1"}').first_log
    assert all(each in log for each in ("PORT_BASE=49152", "CUDA_VISIBLE_DEVICES=0", "OURS=1"))
    assert "INHERITED" not in log


def test_listing_runs_nothing_and_a_repeat_command_runs_one_test(bench):
    projects.lit_suite(bench, dict.fromkeys(("a+", "aa", "other"), "RUN: touch '%s.ran'"))
    (group,) = suites.listings(bench, "lit checks --filter-out=other")[0].groups
    assert [test.name for test in group.tests] == ["mini :: a+.test", "mini :: aa.test"]
    repeat = framework("lit").repeat(group.program, group.tests[0])
    subprocess.run(repeat, cwd=bench.path, env=bench.env, check=True, capture_output=True)
    assert [each.name for each in bench.path.glob("checks/*.ran")] == ["a+.test.ran"]


def test_a_broken_configuration_is_unchecked_with_its_cause(bench):
    bench.write("checks/lit.cfg.py", "lit_config.fatal('no site configuration')")
    swept = sweep(bench, "checks")
    assert swept.code == 3 and "no site configuration" in swept.results["(listing)"].reason


def test_a_test_that_lit_excludes_is_skipped(bench):
    projects.lit_suite(bench, {"a": "XFAIL: *\nRUN: false"})
    if b"--exclude-xfail" not in subprocess.check_output(["lit", "--help"], env=bench.env):
        pytest.skip("this release of lit excludes no test once it has begun")
    (group,) = suites.groups(bench, "lit checks --exclude-xfail")
    status, (_, ended) = suites.run_natively(bench, group.program, group.tests)
    assert (status, ended.outcome) == (0, "skipped")
