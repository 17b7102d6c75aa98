"""Projects that earlier releases swept are resumed, merged and swept again."""

import shutil

import pytest

from standins.bench import CLEAN, DATA, OVERRUN, RACE
from standins.commands import command, rows
from standins.in_process import resume, sweep
from standins.marks import slow

SECOND = DATA / "release-6108659"
LAUNCHED = (DATA / "wild-logs/more/launcher-merge.log").read_text()
#: The fingerprint of version 1 by which the swept project's rule named the misaligned access.
SUPPRESSED = "c1d9cfd90f010865"
SETTINGS = """
tools = ["memcheck", "racecheck"]
[[suppress]]
fingerprint = "{}"
reason = "known"
"""


def replacement(bench, old):
    """Take the step that CHANGELOG.md gives for a rule with a fingerprint of version 1."""
    query = f"SELECT DISTINCT fingerprint FROM findings WHERE fingerprint_v1 = '{old}'"
    return [row["fingerprint"] for row in rows(bench.store, "sql", query)]


def project(bench, launched=LAUNCHED, catch2_number=54, group="A"):
    """With these defaults, it is what upgrade-format-1 is a sweep of."""
    log = bench.write("racecheck.launched.log", launched)
    cases = {
        "Overruns": OVERRUN,
        "Races": RACE,
        "Launches": f"@cuda now {log.with_suffix('')}",
        "Leaks": ["@cuda handle library", f"@cuda leak CATCH2_INTERNAL_TEST_{catch2_number}"],
        "Suppressed": "@cuda now memcheck.misaligned",
        "UsesALibrary": "@cuda handle library",
        "UsesItToo": "@cuda handle library",
        "Clean": CLEAN,
    }
    (fingerprint,) = replacement(bench, SUPPRESSED)
    bench.write("cudasan.toml", SETTINGS.format(fingerprint))
    return bench.gtest({f"{group}.{name}": steps for name, steps in cases.items()})


@pytest.fixture
def first_release(bench):
    shutil.copytree(DATA / "upgrade-format-1", bench.store)


@pytest.fixture
def both_releases(bench, first_release):
    shutil.copytree(SECOND / "on-first-release", bench.store, dirs_exist_ok=True)


def statuses(bench):
    return [row["status"] for row in rows(bench.store, "diff")]


def second_release(bench, store):
    shutil.copytree(SECOND / "project", bench.path, dirs_exist_ok=True)
    shutil.copytree(SECOND / store, bench.store)
    for plan in bench.store.glob("runs/*/plan.json"):
        plan.write_text(plan.read_text().replace("/project", str(bench.path)))
    bench.write("go", "")
    bench.write("tried", "")


@pytest.mark.parametrize("store", [slow("first_release"), "both_releases"])
def test_the_upgrade_makes_nothing_new_or_fixed(bench, request, store):
    request.getfixturevalue(store)
    swept = sweep(bench, project(bench), fail_on="new")
    assert (swept.code, statuses(bench)) == (0, ["persisting"] * len(swept.findings))
    assert [row.test for row in swept.findings if row.suppressed_by] == ["A.Suppressed"]
    # The first release counted the second launched kernel, but stored no record of it.
    unrecorded = [("gridkit::run_functor",)] if store == "first_release" else []
    assert bench.sql("SELECT function FROM defects WHERE first_run = last_run") == unrecorded

    (overrun,) = (row for row in swept.findings if row.test == "A.Overruns")
    (shown,) = rows(bench.store, "show", overrun.fingerprint)
    assert shown["runs"] == len(rows(bench.store, "runs"))

    another = LAUNCHED.replace("meadow::StackHay", "orchard::PickPears")
    rebuilt = project(bench, another, catch2_number=56)
    rebuilt.write_bytes(rebuilt.read_bytes() + b"\0")  # Or this run would count as a retry.
    later = sweep(bench, rebuilt, fail_on="new")
    (new,) = (row for row in later.findings if row.fingerprint in later.run.failing)
    assert "PickPears" in new.raw
    assert sorted(set(statuses(bench))) == ["fixed", "new", "persisting"]


@pytest.mark.slow
def test_a_defect_is_not_new_although_the_upgrade_renames_its_test(bench, first_release):
    swept = sweep(bench, project(bench, group="Renamed"), fail_on="new")
    assert (swept.code, set(statuses(bench))) == (0, {"persisting"})


def test_another_defect_is_new_in_the_first_sweep_after_the_upgrade(bench, first_release):
    another_kernel = LAUNCHED.replace("gridkit::run_functor<gridkit::Scan", "other<gridkit::Scan")
    swept = sweep(bench, project(bench, another_kernel), fail_on="new")
    failing = [row.function for row in swept.findings if row.fingerprint in swept.run.failing]
    assert failing == ["other"]


def test_an_old_fingerprint_is_replaced_by_each_defect_that_shared_it(bench, both_releases):
    launched = bench.sql("SELECT DISTINCT fingerprint FROM findings WHERE test = 'A.Launches'")
    assert len(launched) == 2
    assert sorted(replacement(bench, "c9346eba48465d92")) == sorted(name for (name,) in launched)


def test_a_store_of_the_second_release_takes_a_new_sweep(bench):
    second_release(bench, "finished")
    with open(bench.path / "cases.sh", "a") as script:
        script.write("\n")  # Or this run would count as a retry.
    swept = sweep(bench, fail_on="new")
    assert swept.run.failing == []
    assert statuses(bench) == ["persisting"] * 5


@pytest.mark.parametrize("store", ["stopped", "killed"])
def test_a_run_that_the_second_release_left_unfinished_resumes(bench, store):
    second_release(bench, store)
    swept = resume(bench)
    assert (swept.code, swept.run.status, len(swept.rows)) == (1, "finished", 10)
    assert {(row.test, row.kind) for row in swept.findings} == {
        ("A.Overruns", "invalid-access"),
        ("A.CallsBadly", "api-error"),
        ("A.Leaks", "leak"),
        ("check_pool.py::test_reads_badly", "invalid-access"),
    }
    assert [row.test for row in swept.rows if row.flaky] == ["A.Flaky"]
    assert [row.test for row in swept.rows if row.fails_run] == ["A.Fails"]
    assert all(row.subtype is not None and row.invocation for row in swept.findings)


def test_a_merge_of_an_old_run_stores_todays_fingerprints(bench):
    command(bench.store, "merge", DATA / "upgrade-format-1", code=1)
    ((failing,),) = bench.sql("SELECT failing FROM runs")
    overruns = bench.sql("SELECT fingerprint, subtype FROM findings WHERE test = 'A.Overruns'")
    assert overruns == [("55b7a128bc1534fa", "global write")]
    assert "55b7a128bc1534fa" in failing
