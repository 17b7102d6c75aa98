"""The stored columns. Any change to them raises `layout.FORMAT`. Times are UTC."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

import pyarrow as pa

from .layout import FORMAT, Row

_TEXT, _WHOLE, _REAL, _FLAG = pa.string(), pa.int64(), pa.float64(), pa.bool_()
_STACK = pa.list_(pa.struct({"function": _TEXT, "file": _TEXT, "line": _WHOLE, "module": _TEXT}))
_TEST = dict.fromkeys(["run_id", "tool", "suite", "test"], _TEXT)
_COLUMNS: dict[str, dict[str, Any]] = {
    "runs": {
        "run_id": _TEXT,
        "label": _TEXT,
        "started_at": pa.timestamp("us"),
        "finished_at": pa.timestamp("us"),
        **dict.fromkeys(["status", "source", "git_commit", "git_branch", "root", "filter"], _TEXT),
        "tools": pa.list_(_TEXT),
        "planned": _WHOLE,
        "exit_code": _WHOLE,
        "baseline": _TEXT,
        "problems": pa.list_(_TEXT),
        "notes": pa.list_(_TEXT),
        "environment": pa.list_(_TEXT),
        "whole_suites": pa.list_(_WHOLE),
        "suppressions": pa.list_(
            pa.struct(
                {"name": _TEXT, "reason": _TEXT, "expires": _TEXT, "expired": _FLAG, "uses": _WHOLE}
            )
        ),
        "timing": pa.list_(pa.struct({"part": _TEXT, "seconds": _REAL})),
        "tuning": pa.list_(
            pa.struct(
                {
                    **dict.fromkeys(["suite", "tool", "gpu_name"], _TEXT),
                    "procs": pa.list_(_WHOLE),
                    "speedup": pa.list_(_REAL),
                    **dict.fromkeys(["startup_s", "gpu_bytes", "host_bytes"], _REAL),
                }
            )
        ),
    },
    "results": {
        **_TEST,
        "outcome": _TEXT,
        "verdict": _TEXT,
        "complete": _FLAG,
        "reason": _TEXT,
        "duration_s": _REAL,
        **dict.fromkeys(["host", "gpu_uuid", "gpu_name", "driver_version", "cuda_version"], _TEXT),
        **dict.fromkeys(["sanitizer_version", "sanitizer_args", "log", "command"], _TEXT),
        "solo_s": pa.float32(),
        "test_key": _WHOLE,
    },
    "findings": {
        **_TEST,
        "fingerprint": _TEXT,
        "fingerprint_version": _WHOLE,
        **dict.fromkeys(["kind", "severity", "message", "function", "kernel", "file"], _TEXT),
        "line": _WHOLE,
        "occurrences": _WHOLE,
        "attribution": _TEXT,
        "suppressed_by": _TEXT,
        "device_stack": _STACK,
        "host_stack": _STACK,
        **dict.fromkeys(["raw", "log", "command"], _TEXT),
        "test_key": _WHOLE,
    },
}
SCHEMAS = {
    name: pa.schema(columns, metadata={"cudasan_format": str(FORMAT)})
    for name, columns in _COLUMNS.items()
}


def parquet_options(name: str) -> dict[str, Any]:
    distinct = ("test_key", "duration_s", "solo_s")
    repeating = [column for column in SCHEMAS[name].names if column not in distinct]
    return {"compression": "zstd", "use_dictionary": repeating}


def to_table(name: str, rows: Sequence[Row]) -> pa.Table:
    if name == "runs":
        times = ("started_at", "finished_at")
        rows = [
            {**row, **{t: datetime.fromisoformat(row[t]) for t in times if row.get(t)}}
            for row in rows
        ]
    return pa.Table.from_pylist(rows, SCHEMAS[name])
