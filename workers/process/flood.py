"""When a test has printed too many records to be worth waiting for."""

from cudasan_batch.workers.model.attempt import Occurrence
from cudasan_batch.workers.sanitizer.checks import Checks

#: Host records are slower to pile up, and a large batch may well leak thousands of buffers.
_HOST_RECORDS_FACTOR = 25
#: A defect may follow suppressed records, so they get a minute: 1,700 are printed in a second.
_MAX_SUPPRESSED = 100_000


class FloodLimit:
    def __init__(self, checks: Checks) -> None:
        self._checks = checks
        self._limits = {False: checks.max_records, True: max(checks.max_records, _MAX_SUPPRESSED)}
        self._suppressed: dict[int, bool] = {}
        self.reset()

    def reset(self) -> None:
        self._counts = {False: 0, True: 0}

    def _is_suppressed(self, occurrence: Occurrence) -> bool:
        test = occurrence.test
        finding = occurrence.finding
        suppressed = any(rule.matches(finding, test=test) for rule in self._checks.suppressed)
        return suppressed or self._checks.expects(test, finding)

    def is_reached_by(self, occurrence: Occurrence) -> bool:
        """Counts one more record of it."""
        if occurrence.count == 1:
            self._suppressed[id(occurrence)] = self._is_suppressed(occurrence)
        suppressed = self._suppressed[id(occurrence)]
        on_device = occurrence.finding.record.device_stack
        self._counts[suppressed] += _HOST_RECORDS_FACTOR if on_device else 1
        return self._counts[suppressed] >= self._limits[suppressed] * _HOST_RECORDS_FACTOR
