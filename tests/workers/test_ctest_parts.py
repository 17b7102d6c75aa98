"""A CTest directory is listed in parts, so that its first tests need not wait for the others."""

import threading

import pytest

from cudasan_batch.orchestrator import events
from cudasan_batch.orchestrator.plan.contents import Contents
from cudasan_batch.workers.process.launcher import Processes
from standins import suites
from standins.bench import CLEAN
from standins.in_process import resume, sweep

TWO_BINARIES = "add_test(slow ../slow)\nadd_test(quick ../quick)\nadd_test(script true)\n"


@pytest.fixture
def directory(bench, monkeypatch):
    monkeypatch.setattr("cudasan_batch.workers.suites.listing.LISTING_THREADS", 4)
    bench.gtest({"Slow.One": CLEAN}, "slow")
    bench.gtest({"Quick.One": CLEAN}, "quick")

    def write(entries):
        bench.write("build/CTestTestfile.cmake", entries)
        return "build"

    return write


@pytest.fixture
def quick_has_run(monkeypatch):
    """The binary `slow` is not listed until this is set."""
    event = threading.Event()
    capture = Processes.capture

    def held(self, program):
        assert not program.argv[0].endswith("/slow") or event.wait(60)
        return capture(self, program)

    monkeypatch.setattr(Processes, "capture", held)
    return event


def test_a_test_runs_before_the_last_binary_is_listed(bench, directory, quick_has_run):
    def listen(event):
        if isinstance(event, events.TestsDecided):
            quick_has_run.set()

    build = directory(TWO_BINARIES)
    swept = sweep(bench, build, until=listen)
    assert swept.batches[0] == ["Quick.One"]
    assert swept.code == 0  # The script need not use the GPU, since the binaries before it do.
    assert swept.results.keys() == {"Quick.One", "Slow.One", "script"}

    in_another_order = Contents()
    for listing in suites.listings(bench, build):
        in_another_order.add(listing)
    assert swept.run.listing == in_another_order.listing
    assert swept.run.content == in_another_order.content


def test_a_sweep_that_stops_between_two_parts_is_resumed(bench, directory, quick_has_run):
    def listen(event):
        if isinstance(event, events.TestsDecided):
            quick_has_run.set()
            return True
        return False

    stopped = sweep(bench, directory(TWO_BINARIES), until=listen)
    assert stopped.results.keys() == {"Quick.One"}
    resumed = resume(bench)
    assert (resumed.code, sorted(resumed.batches)) == (0, [["Slow.One"], ["script"]])


@pytest.mark.parametrize(
    ("more", "early", "last"),
    [
        ("", ["slow", "quick"], ["build"]),
        ("add_test(again ../quick --x)", ["slow", "quick quick[again]"], ["build"]),
        ("set_tests_properties(quick PROPERTIES DEPENDS script)", ["slow"], ["quick", "build"]),
        ("set_tests_properties(script PROPERTIES DEPENDS quick)", ["slow"], ["quick", "build"]),
        (
            "set_tests_properties(slow PROPERTIES FIXTURES_REQUIRED f)",
            ["quick"],
            ["slow", "build"],
        ),
        ("add_test(broken ../quick --gtest_flagfile=x)", ["slow"], ["quick", "build", "build"]),
        (
            "set_tests_properties(script PROPERTIES ENVIRONMENT A_TOKEN=abc123def)",
            [],
            ["slow", "quick", "build"],
        ),
    ],
)
def test_only_a_binary_on_which_no_other_entry_bears_is_early(bench, directory, more, early, last):
    *parts, rest = suites.listings(bench, directory(TWO_BINARIES + more))
    assert [" ".join(group.suite for group in part.groups) for part in parts] == early
    assert [group.suite for group in rest.groups] == last
    assert [each.is_last for each in (*parts, rest)] == [False] * len(early) + [True]
