"""History compares two runs' checks only where a digest differs, so the digest must cover all."""

import pytest

from cudasan_batch.queries.history.changes import defect_rows, diff
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.workers.model.finding import ApiCall
from standins.nights import begin, finding, finish, result

FLAGS = "--tool=memcheck --padding=32"
OVERRUN = {"kind": "invalid-access"}
API_ERROR = {"kind": "api-error", "api_call": ApiCall("cudaFree", "cudaErrorInvalidValue", 1)}


def add_run(store, findings, of_result, of_run):
    writer = begin(store, **{"pools_kept": [], "silenced": []} | of_run)
    row = result("t", "a" if findings else "clean", **{"sanitizer_args": FLAGS} | of_result)
    writer.add([row], findings)
    finish(writer)


@pytest.mark.parametrize(
    ("defect", "of_result", "of_run", "is_fixed"),
    [
        (OVERRUN, {}, {}, True),
        (OVERRUN, {"sanitizer_args": "--tool=memcheck --padding=64"}, {}, True),
        (OVERRUN, {"sanitizer_args": "--tool=memcheck --padding=0"}, {}, False),
        (OVERRUN, {"needs_pools": True}, {}, False),
        (OVERRUN, {"expected": ["a rule"]}, {}, False),
        (OVERRUN, {}, {"pools_kept": ["unit"]}, False),
        (API_ERROR, {}, {"silenced": [{"call": "cudaFree"}]}, False),
    ],
)
def test_narrower_checks_fix_nothing_within_a_step_or_after_it(
    tmp_path, defect, of_result, of_run, is_fixed
):
    add_run(tmp_path, [finding("t", "a", **defect)], {}, {})
    add_run(tmp_path, [], of_result, of_run)
    store = Store(tmp_path, pytest.fail)
    (in_one_step,) = defect_rows(store)
    (in_two_steps,) = diff(store, store.run("latest"))
    expected = ("fixed", "fixed") if is_fixed else ("open", "not-checked")
    assert (in_one_step.status, in_two_steps.status) == expected
