"""A pytest plugin for the xdist side: it limits each test's time, and notes when each ends."""

import faulthandler
import json
import os
import time

import pytest

#: xdist reports a test whose worker died under this phase.
CRASH = "???"


def note(**fields):
    if "PYTEST_XDIST_WORKER" not in os.environ:
        with open(os.environ["TIMED_PEER_FILE"], "a") as file:
            print(json.dumps(fields), file=file)


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_protocol():
    # Only an exit ends a test that waits for the GPU. xdist then starts another worker.
    limit = int(os.environ["TIMED_PEER_LIMIT"])
    with open(os.devnull, "w") as nowhere:
        faulthandler.dump_traceback_later(limit, file=nowhere, exit=True)
        yield
        faulthandler.cancel_dump_traceback_later()


def pytest_xdist_node_collection_finished(ids):
    note(collected=len(ids))


def pytest_runtest_logreport(report):
    outcome = "crashed or timed out" if report.when == CRASH else report.outcome
    ends = report.when in ("teardown", CRASH)
    note(test=report.nodeid, outcome=outcome, ended=time.monotonic() if ends else None)
