"""Which node's listing a cluster uses."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from cudasan_batch.orchestrator.execute.executor import Joined, Left, Updated
from cudasan_batch.orchestrator.execute.listers import ClusterLister
from cudasan_batch.workers.model import test as model
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.node.worker import WorkerUpdate
from cudasan_batch.workers.suites.files import FileState, file_state
from cudasan_batch.workers.suites.listing import UNLISTED, Listing


def listing(index, test="A.T", total=2, files=None):
    group = model.Group(f"suite{index}", model.Program("gtest", (), "/"), (model.Test(test),))
    return Listing(index, total, 0, (group,), files or {})


@pytest.fixture
def lister():
    """Workers 1 and 2 have joined from two nodes, and the first has been asked to list."""
    asked = []
    executor = SimpleNamespace(expecting=False, list_suites=lambda id, sources: asked.append(id))
    lister = ClusterLister([], executor)
    for id in (1, 2):
        lister.on_event(Joined(id, "name", f"node{id}", None))
    lister.asked = asked
    assert (lister.take(), asked) == ([], [1])
    return lister


def hear(lister, id, *items):
    return lister.on_event(Updated(id, WorkerUpdate(listings=list(items))))


def test_each_listing_is_passed_on_as_it_comes(lister):
    hear(lister, 1, listing(1))
    assert (lister.take(), lister.done) == ([listing(1)], False)
    hear(lister, 1, listing(0), None)
    assert (lister.take(), lister.done, lister.asked) == ([listing(0)], True, [1])


@pytest.mark.parametrize("second", ["A.T", UNLISTED])
def test_what_one_node_cannot_list_the_next_one_tries(lister, second):
    hear(lister, 1, listing(0), listing(1, UNLISTED), None)
    assert (lister.take(), lister.asked) == ([listing(0)], [1, 2])
    hear(lister, 2, listing(0), listing(1, second), None)
    assert (lister.take(), lister.done) == ([listing(1, second)], True)


def test_a_worker_that_dies_while_it_lists_costs_no_suite_and_doubles_none(lister):
    hear(lister, 1, listing(0))
    lister.on_event(Left(1, "name", "it died", died=True))
    assert (lister.take(), lister.asked) == ([listing(0)], [1, 2])
    hear(lister, 2, listing(0), listing(1), None)
    assert (lister.take(), lister.done) == ([listing(1)], True)


@pytest.mark.parametrize("rest", ["A.T", UNLISTED])
def test_a_worker_that_dies_between_the_parts_of_a_directory_doubles_no_suite(lister, rest):
    def part(share, *suites):
        whole = listing(0, rest if share == 1 else "A.T", total=1)
        groups = tuple(replace(whole.groups[0], suite=suite) for suite in suites)
        return replace(whole, groups=groups, share=share)

    def suites_taken():
        return [group.suite for each in lister.take() for group in each.groups]

    hear(lister, 1, part(0.25, "one", "one"), part(0.5, "two"))
    lister.on_event(Left(1, "name", "it died", died=True))
    assert (suites_taken(), lister.done) == (["one", "one", "two"], False)
    hear(lister, 2, part(0.25, "three"), part(0.5, "one", "one"), part(1, "two", "build"), None)
    assert (suites_taken(), lister.done) == (["three", "build"], True)


def test_a_node_with_other_suites_or_other_content_is_refused(lister, tmp_path):
    program = tmp_path / "suite"
    program.write_text("ours")
    ours = {str(program): file_state(program)}
    theirs = {str(program): FileState("0", ())}
    assert "has other content" in hear(lister, 1, listing(0, files=theirs))
    assert hear(lister, 1, listing(0, files=ours)) is None
    assert "other suites" in hear(lister, 1, listing(1, total=3))


def test_a_suite_that_no_node_has_is_not_found(lister):
    hear(lister, 1, NotFound("absent"))
    assert lister.take() == []
    hear(lister, 2, NotFound("absent"))
    with pytest.raises(NotFound, match="absent"):
        lister.take()
