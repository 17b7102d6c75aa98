"""A project that the first release swept is swept again, with fingerprints of version 2."""

import json
import shutil

import pytest

from standins.bench import CLEAN, DATA, OVERRUN, RACE
from standins.commands import command, rows
from standins.in_process import sweep

LAUNCHED = (DATA / "wild-logs/more/launcher-merge.log").read_text()
#: The rule names the misaligned access by its fingerprint of version 1.
SETTINGS = """
tools = ["memcheck", "racecheck"]
[[suppress]]
fingerprint = "c1d9cfd90f010865"
reason = "known"
"""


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
    bench.write("cudasan.toml", SETTINGS)
    return bench.gtest({f"{group}.{name}": steps for name, steps in cases.items()})


@pytest.fixture
def old(bench):
    """The first release's fingerprint in each test. It gave both launched kernels one."""
    shutil.copytree(DATA / "upgrade-format-1", bench.store)
    return dict(bench.sql("SELECT test, fingerprint_v1 FROM findings WHERE suppressed_by IS NULL"))


def statuses(bench):
    return [row["status"] for row in rows(bench.store, "diff")]


def test_the_upgrade_makes_nothing_new_or_fixed(bench, old):
    swept = sweep(bench, project(bench), fail_on="new")
    assert (swept.code, statuses(bench)) == (0, ["persisting"] * len(swept.findings))
    assert {row.fingerprint for row in swept.findings}.isdisjoint(old.values())
    assert [row.fingerprint_v1 for row in swept.findings if row.suppressed_by] == [
        "c1d9cfd90f010865"
    ]
    # The first release stored no record of the second launched kernel.
    later = "SELECT function FROM defects WHERE first_run = last_run"
    assert bench.sql(later) == [("gridkit::run_functor",)]

    (overrun,) = (row for row in swept.findings if row.test == "A.Overruns")
    (shown,) = rows(bench.store, "show", old["A.Overruns"])
    assert (shown["fingerprint"], shown["runs"]) == (overrun.fingerprint, 2)
    command(bench.store, "report", "--sarif", sarif := bench.path / "report.sarif")
    results = json.loads(sarif.read_text())["runs"][0]["results"]
    assert {each["partialFingerprints"]["cudasan/v1"] for each in results} >= set(old.values())

    another = LAUNCHED.replace("meadow::StackHay", "orchard::PickPears")
    rebuilt = project(bench, another, catch2_number=56)
    rebuilt.write_bytes(rebuilt.read_bytes() + b"\0")  # Or this run would count as a retry.
    later = sweep(bench, rebuilt, fail_on="new")
    (new,) = (row for row in later.findings if row.fingerprint in later.run.failing)
    assert "PickPears" in new.raw
    assert sorted(set(statuses(bench))) == ["fixed", "new", "persisting"]


def test_a_defect_is_not_new_although_the_upgrade_renames_its_test(bench, old):
    swept = sweep(bench, project(bench, group="Renamed"), fail_on="new")
    assert (swept.code, set(statuses(bench))) == (0, {"persisting"})
