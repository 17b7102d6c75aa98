"""Which tests of an imported log count as checked, and whose its findings are."""

import pytest

from standins.bench import DATA
from standins.logs import occurrences, prefixed, sessions, verdict

BANNER, SUMMARY = prefixed("COMPUTE-SANITIZER"), prefixed("ERROR SUMMARY: 0 errors")
RACE = prefixed("Error: Race reported between Write access at k()+0x1 in a.cu:7")
FAULT = prefixed("Illegal instruction", "    at k()+0x1 in a.cu:7")
UNTRACKED = "Internal Sanitizer Error: The Sanitizer encountered an error while launching k"
NATIVE = "it ran without the sanitizer"


def gtest(name, during=""):
    return f"[ RUN      ] {name}\n{during}[       OK ] {name} (1 ms)\n"


def verbose_pytest(name):
    return f"{name} PASSED [100%]\n"


def unchecked(text):
    """Each test's reason, or None if it was checked."""
    return {
        test: observation.unchecked_reason or session.outside.unchecked_reason
        for session in sessions(text)
        for test, observation in session.tests.items()
    }


@pytest.mark.parametrize("run", [gtest, verbose_pytest])
@pytest.mark.parametrize("banner", [BANNER, ""])
def test_a_test_after_the_summary_is_not_checked(run, banner):
    text = banner + run("t.py::inside") + SUMMARY + run("t.py::after")
    assert unchecked(text) == {"t.py::inside": None, "t.py::after": NATIVE}


def test_a_test_before_the_banner_or_between_two_runs_is_not_checked():
    text = gtest("A.Before") + BANNER + gtest("A.First") + SUMMARY
    text += gtest("A.Between") + BANNER + gtest("A.Second") + SUMMARY
    expected = {"A.Before": NATIVE, "A.First": None, "A.Between": NATIVE, "A.Second": None}
    assert unchecked(text) == expected


def test_a_ctest_entry_without_the_sanitizer_is_not_checked():
    entries = {1: BANNER + gtest("A.Inside") + SUMMARY, 2: gtest("A.Native")}
    text = "".join(f"{n}: {line}" for n in entries for line in entries[n].splitlines(True))
    assert unchecked(text) == {"A.Inside": None, "A.Native": NATIVE}


def test_a_test_that_ran_both_ways_is_checked():
    assert verdict(gtest("A.B") + BANNER + gtest("A.B") + SUMMARY + gtest("A.B")) == "clean"


def test_a_native_test_is_stored_under_the_logs_tool_and_owns_no_finding(bench):
    summary = prefixed("RACECHECK SUMMARY: 1 hazard displayed (1 error, 0 warnings)")
    bench.write("job.log", BANNER + RACE + summary + gtest("A.After"))
    bench.run("import", "job.log", code=1)
    assert bench.latest("tool, test, verdict, complete", "results") == [
        ("racecheck", "A.After", "unchecked", False),
        ("racecheck", "job", "findings", True),
    ]


def test_runs_without_banners_are_judged_one_by_one():
    disabled = prefixed("Error: Device not supported.")
    text = gtest("A.First") + SUMMARY + disabled + gtest("A.Second") + SUMMARY
    text += gtest("A.Third") + SUMMARY
    expected = {"A.First": None, "A.Second": "Error: Device not supported.", "A.Third": None}
    assert unchecked(text) == expected


@pytest.mark.parametrize(
    ("message", "affected"),
    [
        (UNTRACKED, "B"),
        (f"{UNTRACKED} (Unable to allocate enough memory)", "B"),
        ("Warning: Maximum number of hazards reached.", "BC"),
        ("Error: CUDA Dynamic Parallelism is not supported", "ABC"),
    ],
)
def test_a_loss_of_checking_reaches_as_far_as_its_class(message, affected):
    text = BANNER + gtest("A") + gtest("B", prefixed(message)) + gtest("C") + SUMMARY
    text += BANNER + gtest("D") + SUMMARY
    assert unchecked(text) == {test: message if test in affected else None for test in "ABCD"}


@pytest.mark.parametrize(
    "ending",
    [
        prefixed(UNTRACKED) + SUMMARY,
        SUMMARY + prefixed("ERROR SUMMARY: 5 errors were not printed."),
        "[ RUN      ] B\n" + prefixed("ERROR SUMMARY: 5 errors"),
        "",
    ],
)
def test_a_loss_that_names_no_test_holds_for_all(ending):
    assert unchecked(BANNER + gtest("A") + ending)["A"]


def test_a_test_that_died_with_its_process_is_not_checked_despite_its_finding():
    recording = (DATA / "recordings/2025.3/initcheck.bug_then_segv.log").read_text()
    (unmarked,) = sessions(recording)
    (marked,) = sessions(recording.replace(BANNER, f"{BANNER}[ RUN      ] A.Dies\n"))
    for observation in (unmarked.outside, marked.tests["A.Dies"]):
        assert "didn't terminate successfully" in observation.unchecked_reason
        assert not observation.fault


def test_a_test_without_an_end_is_not_checked():
    text = BANNER + gtest("A") + "[ RUN      ] B\n" + SUMMARY
    assert unchecked(text) == {"A": None, "B": "the log does not show this test's end"}


def xdist(record, *outcomes):
    """Tests that all overlap, with a record in their midst."""
    tests = {f"t.py::test_{n}": outcome for n, outcome in enumerate(outcomes)}
    starts = "".join(f"{test} \n" for test in tests)
    ends = "".join(f"[gw0] [ 50%] {outcome} {test} \n" for test, outcome in tests.items())
    return f"{BANNER}scheduling tests via LoadScheduling\n{starts}{record}{ends}{SUMMARY}"


@pytest.mark.parametrize(
    ("record", "outcomes", "owner"),
    [
        (RACE, ["PASSED"], "t.py::test_0"),
        (RACE, ["PASSED", "FAILED"], None),
        (FAULT, ["PASSED", "FAILED"], "t.py::test_1"),
        (FAULT, ["FAILED", "FAILED"], None),
        (FAULT, ["PASSED", "PASSED"], None),
    ],
)
def test_among_overlapping_tests_a_finding_gets_an_owner_only_on_evidence(record, outcomes, owner):
    assert [each.test for each in occurrences(xdist(record, *outcomes))] == [owner]


def test_a_loss_holds_for_every_test_that_was_running():
    text = xdist(prefixed(UNTRACKED), "PASSED", "PASSED")
    assert unchecked(text) == {"t.py::test_0": UNTRACKED, "t.py::test_1": UNTRACKED}


def test_xdist_tests_are_found_without_their_start_lines():
    text = xdist("", "PASSED", "PASSED").replace(" \n", "\n")
    assert unchecked(text) == {"t.py::test_0": None, "t.py::test_1": None}


def test_a_test_is_found_after_a_long_name_with_colons():
    text = BANNER + "a::b<c>::" * 3000 + "\n" + verbose_pytest("t.py::T::test[a::b c]") + SUMMARY
    assert unchecked(text + "0.5s call     t.py::other \n") == {"t.py::T::test[a::b c]": None}


@pytest.mark.parametrize(("total", "capped"), [(10**7, True), (10**7 - 1, False), (10**8, False)])
def test_hazards_that_add_up_to_the_default_cap_leave_later_tests_unchecked(total, capped):
    """A higher total shows that the cap had been raised."""
    banner, *races, summary = (DATA / "traps/racecheck.silent_cap.log").read_text().splitlines(True)
    during = "".join(races).replace("[488 ", f"[{total - 512} ")
    run = banner + gtest("A.Before") + gtest("A.Races", during) + gtest("A.After") + summary
    reasons = unchecked(run)
    assert [test for test in reasons if reasons[test]] == ["A.Races", "A.After"] * capped
    assert unchecked(run + banner + gtest("B.T", "".join(races)) + summary)["B.T"] is None
