"""What a command runs. These functions live in `workers.python.programs`."""

from cudasan_batch.workers.python.programs import binary_holds, files_run_by, inline_code, is_python

__all__ = ["binary_holds", "files_run_by", "inline_code", "is_python"]
