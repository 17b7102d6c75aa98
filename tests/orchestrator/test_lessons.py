"""What the next sweep reads from the store."""

import pytest
from simulator import standard

from cudasan_batch.orchestrator.sweep.lessons import learn
from cudasan_batch.queries.store import Store
from cudasan_batch.queries.writer import RunWriter

KEY = {"suite": "racecheck", "tool": "racecheck"}


@pytest.mark.parametrize(
    ("gains", "solo", "doubtful"),
    [
        ([1.5], [1, 1, 1, 2], False),
        ([1.5], [1, 1, 1, 99], True),
        ([1.4, 1.5], [1, 1, 1, 99], False),
        ([1.4, *[1.5] * 6], [1, 1], False),
        ([1.4, *[1.5] * 7], [1, 1], True),
        ([*[1.4] * 7, 1.5], [1, 1], False),
    ],
)
def test_the_latest_tuning_is_doubted_if_it_was_rough_or_is_old(tmp_path, gains, solo, doubtful):
    for night, gain in enumerate(gains, 1):
        run = {"source": "sweep", "tools": ["racecheck"], "started_at": f"2026-01-{night:02}T00:00"}
        writer = RunWriter.create(tmp_path, run)
        writer.add([{**KEY, "test": str(n), "solo_s": each} for n, each in enumerate(solo)], [])
        tuning = {**KEY, "gpu_name": "H100", "procs": [3, 1], "speedup": [gain, 1.0]}
        writer.publish("finished", tuning=[tuning])
    (tuning,) = learn(Store(tmp_path, pytest.fail), [standard("racecheck").lane()]).tunings.values()
    assert (list(tuning.speedup.items()), tuning.doubtful) == ([(3, 1.5), (1, 1.0)], doubtful)
