"""Runs `cudasan-batch ARGUMENTS...`, and writes to FILE when its progress called tests done.

python submit_with_progress.py FILE ARGUMENTS...
"""

import json
import sys
import time
from pathlib import Path

from cudasan_batch.orchestrator import api, events
from cudasan_batch.orchestrator.cli.app import main

run_sweep = api.run_sweep


def run_and_record(request, display):
    progress = []

    def listen(event):
        if isinstance(event, events.Progress):
            progress.append((time.monotonic(), event.done))
        display(event)

    result = run_sweep(request, listen)
    file.write_text(json.dumps(progress))
    return result


if __name__ == "__main__":
    file = Path(sys.argv.pop(1))
    api.run_sweep = run_and_record
    main()
