"""Writes a store of a year's runs of a main branch.

Each defect shows in 5 tests, and in each run 4 defects give way to new ones. Results skip the
journal, which would take minutes, and are written with the options that the real writer uses.
"""

import json
import random
import subprocess
import sys
from datetime import datetime, timedelta
from pathlib import Path

TESTS_EACH = 5
TURNOVER = 4


def generated(directory, runs=365, results=50_000, defects=400):
    """Returns the store. It is made in a process of its own, whose memory no measurement counts."""
    store = Path(directory, f"{runs}-{results}-{defects}").absolute()
    if not store.exists():
        sizes = map(str, (runs, results, defects))
        subprocess.run([sys.executable, __file__, f"{store}.new", *sizes], check=True)
        Path(f"{store}.new").rename(store)
    return store


def generate(store, runs, results, defects):
    import pyarrow as pa
    import pyarrow.parquet as pq

    from cudasan_batch.queries.store.layout import checksum, key_of
    from cudasan_batch.queries.store.schema import parquet_options, to_table
    from standins.bench import DATA
    from standins.nights import begin, finding, finish

    rng = random.Random(0)
    names = [(f"suite{n % 50}", f"Typed{n // 40}/{n % 7}.Case{n}") for n in range(results)]
    raw = (DATA / "recordings/2025.3/memcheck.gtest_padding.log").read_text()[600:2200]
    common = {
        "tool": "memcheck",
        "outcome": "passed",
        "host": "node",
        "faulted": False,
        "flaky": False,
        "ended_early": False,
        "fails_run": False,
        "sanitizer_version": "2025.3.1",
    }
    base = to_table(
        "results",
        [{**common, "suite": s, "test": t, "test_key": key_of("memcheck", s, t)} for s, t in names],
    )
    for day in range(runs):
        started = datetime(2025, 1, 1) + timedelta(days=365 * day / runs)
        commit = {"git_commit": f"{day:040x}", "commit_time": started, "commit_depth": day + 1}
        writer = begin(store, started.isoformat(), git_branch="main", on_main=True, **commit)
        findings = []
        guilty = set()
        for defect in range(day * TURNOVER, day * TURNOVER + defects):
            for index in random.Random(defect).sample(range(results), TESTS_EACH):
                suite, test = names[index]
                spec = f"{defect * 2654435761:016x}@{defect % 900 + 1}"
                file = f"/repo/src/f{defect % 80}.cu"
                findings.append(
                    finding(
                        test,
                        spec,
                        suite=suite,
                        file=file,
                        raw=f"{raw}{rng.random()}",
                        command=f"run {test}",
                    )
                )
                guilty.add(index)
        writer.add([], findings)
        finish(writer, exit_code=1, failing=sorted({row.fingerprint for row in findings}))
        unchecked = set(rng.sample(range(results), 20)) - guilty
        columns = {
            "run_id": [writer.run.run_id] * results,
            "verdict": [
                "findings" if n in guilty else "unchecked" if n in unchecked else "clean"
                for n in range(results)
            ],
            "complete": [n not in guilty and n not in unchecked for n in range(results)],
            "checked": [n not in unchecked for n in range(results)],
            "duration_s": [rng.random() for _ in range(results)],
            "gpu_name": ["H100" if day % 3 else "A100"] * results,
        }
        columns["conclusive"] = columns["complete"]
        table = base
        for name, values in columns.items():
            table = table.set_column(base.column_names.index(name), name, pa.array(values))
        path = writer.directory / "results.parquet"
        manifest = writer.directory / "manifest.json"
        pq.write_table(table, path, **parquet_options("results"))
        listed = json.loads(manifest.read_text())
        listed["files"][path.name] = [path.stat().st_size, checksum(path)]
        manifest.write_text(json.dumps(listed))


if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    generate(Path(sys.argv[1]), *map(int, sys.argv[2:]))
