"""All that the rest of the product asks of the modes."""

import contextlib
from collections.abc import Container, Iterator
from pathlib import Path

from cudasan_batch.workers.model.finding import Finding
from cudasan_batch.workers.model.variation import Change, Mode, Variation, Vary

from .shapes import noise
from .shapes.watch import ShapesWatch, answers_in
from .streams.watch import StreamsWatch
from .watch import Monitor, Watch, with_variation

#: This is stored in place of the name of a `[[suppress]]` rule.
ORDINARY = "the ordinary sweep's to report"


def plugin_arguments(mode: str) -> tuple[str, ...]:
    """Return the arguments with which pytest varies its tests."""
    return "-p", f"cudasan_vary.{mode}.cudasan_{mode}"


def change_in(variation: Variation | None) -> Change | None:
    if variation and variation.size and variation.new is not None:
        return Change(variation.size, variation.new)
    return None


def repeat_arguments(variation: Variation | None) -> list[str]:
    """Return the further arguments with which pytest repeats one finding."""
    change = change_in(variation)
    return [f"--cudasan-size={change}"] if change else []


@contextlib.contextmanager
def watching(vary: Vary, monitor: Monitor, scratch: Path, timeout: float) -> Iterator[Watch]:
    if vary.mode is Mode.STREAMS:
        yield StreamsWatch(monitor)
        return
    with answers_in(scratch) as answer:
        yield ShapesWatch(monitor, vary, answer, timeout)


def why_set_aside(finding: Finding, ordinary: Container[str]) -> str | None:
    """Return why a finding of a varied run is no defect of that run, if it is none.

    `ordinary` holds the fingerprints that the ordinary sweep has.
    """
    variation = finding.record.variation
    if not variation or StreamsWatch.is_own(finding):
        return None
    if not variation.size or with_variation(finding, None).fingerprint in ordinary:
        return ORDINARY
    return noise.cause_of(finding)
