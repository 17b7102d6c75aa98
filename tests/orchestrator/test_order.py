"""The order of defects, and the groups of defects and of failures."""

import pytest

from cudasan_batch.orchestrator.reports.order import in_order
from cudasan_batch.orchestrator.reports.result_groups import group_results
from cudasan_batch.queries.history.changes import Status
from cudasan_batch.queries.read.defects import Defect, SourceFrames
from cudasan_batch.workers.model.finding import Frame
from standins.nights import result

KNOWN = {"status": Status.PERSISTING}
TRITON = "/venv/site-packages/triton"


def defect(name, **fields):
    usual = {
        "tool": "memcheck",
        "kind": "invalid-access",
        "severity": "error",
        "access": "read",
        "function": name,
        "file": "/repo/a.cu",
        "line": 1,
        "root": "/repo",
        "suppressed_by": None,
        "status": Status.NEW,
        "fails_run": True,
        "tests": ["t"],
    }
    return Defect(fingerprint=name, first_run="1", last_run="1", **usual | fields)


def ordered(*defects, stacks=None):
    def read_frames(wanted):
        none = SourceFrames([], [])
        return {each.fingerprint: (stacks or {}).get(each.fingerprint, none) for each in wanted}

    return in_order(defects, read_frames)


def names(order):
    return "".join(each.fingerprint for each in order.defects)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"fails_run": False, **KNOWN}, {"suppressed_by": "a rule", "fails_run": False}),
        (KNOWN, {"fails_run": False}),
        ({"kind": "leak", "nvidia_library": "libcublas"}, {"access": "write", **KNOWN}),
        ({"status": Status.REOPENED}, KNOWN),
        ({"access": "write", "file": f"{TRITON}/a.py"}, {"tests": ["t", "u"]}),
        ({"access": "atomic", "kind": "misaligned-access"}, {}),
        ({}, {"kind": "race", "access": "write"}),
        ({"kind": "race"}, {"kind": "leak"}),
        ({}, {"severity": "warning"}),
        ({}, {"nvidia_library": "libcublas", "tests": ["t", "u"]}),
        ({}, {"file": f"{TRITON}/a.py", "tests": ["t", "u"]}),
        ({"tests": ["t", "u"], "line": 9}, {}),
        ({"line": 2}, {"line": 10}),
    ],
)
def test_which_of_two_defects_is_to_be_fixed_first(first, second):
    assert names(ordered(defect("a", **second), defect("z", **first))) == "za"


@pytest.mark.parametrize(
    ("fault", "behind", "expected"),
    [
        ({}, {"kind": "leak"}, "fbm"),
        ({"kind": "leak"}, {"kind": "leak"}, "mfb"),
        (KNOWN, {}, "fbm"),
        ({"suppressed_by": "a rule"}, {"kind": "leak"}, "mbf"),
        ({"after_fault": "b", "kind": "leak"}, {}, "bmf"),
    ],
)
def test_a_defect_behind_a_fault_is_listed_under_it(fault, behind, expected):
    defects = defect("b", after_fault="f", **behind), defect("m", kind="race"), defect("f", **fault)
    assert names(ordered(*defects)) == expected


def python(*frames):
    """A host stack, on which a name with a slash is of that file in Triton."""
    stack = []
    for frame in frames:
        file, _, function = frame.rpartition("/")
        stack.append(Frame(function, f"{TRITON}/{file}" if file else "/repo/ops.py"))
    return SourceFrames([], stack)


LAUNCH = ("driver.py/launch", "jit.py/run", "jit.py/<lambda>")


@pytest.mark.parametrize(
    ("stack", "helper"),
    [
        (SourceFrames([Frame("load<4>(int)", "/repo/a.cuh")], []), "load"),
        (python(*LAUNCH, "inner_op", "outer_op", "test_a"), "inner_op"),
        (python(*LAUNCH, "<lambda>", "testing.py/do_bench", "test_a"), "do_bench"),
        (python(*LAUNCH, "run", "test_a"), None),
        (python("module.py/_call_impl", "test_a"), None),
        (python(*LAUNCH, "test_a", "python.py/pytest_pyfunc_call", "conftest_hook"), None),
        (python(*LAUNCH), None),
    ],
)
def test_what_counts_as_a_helper(stack, helper):
    order = ordered(*map(defect, "abc"), stacks=dict.fromkeys("abc", stack))
    assert [group.helper.function for group in order.groups.values()] == [helper] * 3 * bool(helper)


def test_a_group_stays_together_and_takes_no_defect_of_another_rank():
    defects = [*map(defect, "abcde"), defect("k", **KNOWN), defect("w", access="write")]
    order = ordered(*defects, stacks=dict.fromkeys("acekw", python("tile", "test_a")))
    assert (names(order), set(order.groups)) == ("wacebdk", set("ace"))
    assert order.groups["a"].sentence.startswith("3 invalid-access defects have tile (ops.py) on")
    assert ordered(*defects, stacks=dict.fromkeys("ack", python("tile", "test_a"))).groups == {}


@pytest.mark.parametrize(
    ("outcome", "reasons", "groups"),
    [
        ("failed", ["max error 0.25 at 0x7f00", "max error -1e-05 at 0x80"], 1),
        ("failed", ["float16 is wrong", "float32 is wrong"], 2),
        ("failed", ["sum.cu:41: Failed", "sum.cu:52: Failed"], 2),
        ("crashed", ["exited with 3", "exited with 4"], 2),
    ],
)
def test_failures_that_differ_only_in_numbers_are_one_group(outcome, reasons, groups):
    rows = [result(reason, outcome=outcome, reason=reason) for reason in reasons]
    assert len(group_results({"failed": rows})) == groups
