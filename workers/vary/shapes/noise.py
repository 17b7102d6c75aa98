"""Recognises a fault that a test causes itself, when a changed size does not fit its data."""

import itertools

from cudasan_batch.workers.model.finding import Finding, Record
from cudasan_batch.workers.sanitizer.ownership import (
    PYTEST_BODY_CALLER,
    is_assert,
    is_in_library_kernel,
)
from cudasan_batch.workers.sanitizer.pytorch import python_caller
from cudasan_batch.workers.sanitizer.rules import FAILED_ASSERT

#: Each of these is stored in place of the name of a `[[suppress]]` rule.
REFUSED = "an assertion on the GPU refused the changed size"
TESTS_OWN_CALL = "the test itself gave a library the changed size"
OLD_TENSOR = "the tensor that was overrun still had the old size"
CAUSES = (REFUSED, TESTS_OWN_CALL, OLD_TENSOR)


def _is_called_by_the_test(record: Record) -> bool:
    """Tell whether the nearest Python caller is in the test's file, as a reference would be."""
    caller = python_caller(record)
    test_files = [
        frame.file
        for frame, runner in itertools.pairwise(record.host_stack)
        if runner.function == PYTEST_BODY_CALLER
    ]
    return caller is not None and caller.file in test_files


def _overran_an_old_tensor(record: Record) -> bool:
    """Tell whether a size grew past a tensor that the test makes from a fixed number.

    Without such a number, the project may have sized the tensor wrongly itself.
    """
    variation = record.variation
    tensor = record.tensor
    if not (variation and variation.fixed_data and tensor):
        return False
    grew = (variation.new or 0) > (variation.old or 0)
    return grew and variation.old in tensor.shape and variation.new not in tensor.shape


def cause_of(finding: Finding) -> str | None:
    """Return why a finding under a changed size is noise, or None if it may be a defect."""
    record = finding.record
    if is_assert(record) or (record.api and record.api.code == FAILED_ASSERT):
        return REFUSED
    if is_in_library_kernel(record) and _is_called_by_the_test(record):
        return TESTS_OWN_CALL
    return OLD_TENSOR if _overran_an_old_tensor(record) else None
