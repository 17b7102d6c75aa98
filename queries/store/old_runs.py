"""Brings the runs of the releases ec39dc2 and 6108659 to today's shape, as they are read.

No stored file is changed, and only this module and `old_findings.py` know how they differed.

- They stored notes as sentences, commands as shell text, and only a part of each record.
- 6108659 made fingerprints of version 2, a few of which have changed since.
- ec39dc2 also lacks the conclusions about a result, and the defects that failed the gate. Its
  fingerprints are of version 1. A run that 6108659 resumed or merged may hold such rows too.

A year of results is too much for Python, so SQL converts the rows. What needs a parser is worked
out once for each distinct command and record, and joined to them.
`old_cache.py` keeps the converted findings.
"""

import itertools
import posixpath
import re
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from cudasan_batch.workers.model.invocation import Invocation, Variable
from cudasan_batch.workers.model.note import Note, NoteKind

from .layout import Entry, Row
from .old_findings import parse_findings, todays_findings
from .records import AttemptRow
from .sql_values import add_table, sql_literal

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

#: Raise this with any change to what an old run shows, so that `cache/` is made anew.
_RULES_VERSION = 3

#: For each table that has changed, a column that neither release had.
_NEW_COLUMN = {"runs": "remarks", "results": "tries", "findings": "subtype"}


def is_old(manifest: Row) -> bool:
    return "findings.fingerprint_v2" not in manifest.get("columns", ())


def rules_version() -> str:
    """Return a text that changes whenever an old run would show other rows."""
    from cudasan_batch.workers.sanitizer.identity import FINGERPRINT_VERSION

    return f"{_RULES_VERSION}.{FINGERPRINT_VERSION}"


# Notes.

#: The notes on whose kind today's code acts. Any other keeps only its sentence.
_SENTENCES = {
    NoteKind.UNUSED_OVERRIDE: (
        r"\[\[override\]\] number (?P<number>\d+) \((?P<subject>.*)\) matches no test\."
    ),
    NoteKind.UNUSED_EXPECTATION: (
        r"\[\[expect\]\] number (?P<number>\d+) \((?P<subject>.*)\)"
        r" matched no error of a passing test\."
    ),
    NoteKind.UNREADABLE_KERNELS: (
        r"The kernels in (?P<names>.*?) are known only once launched: (?P<detail>.*)\."
    ),
}

_MISSING_SUITES = " of the last full run did not run (removed_suites accepts that)"


def _note(sentence: str) -> Note:
    for kind, pattern in _SENTENCES.items():
        if match := re.fullmatch(pattern, sentence, re.DOTALL):
            parts = match.groupdict()
            return Note(
                kind,
                subject=parts.get("subject"),
                names=parts["names"].split(", ") if "names" in parts else (),
                number=int(parts["number"]) if "number" in parts else None,
                detail=parts.get("detail"),
            )
    return Note(NoteKind.OLD_NOTE, detail=sentence)


def _problem(sentence: str, run: Row) -> Note:
    if run.get("missing_suites") and sentence.endswith(_MISSING_SUITES):
        return Note(NoteKind.MISSING_SUITES, names=run["missing_suites"])
    return Note(NoteKind.OLD_PROBLEM, detail=sentence)


def _unsharded_filter(run: Row) -> str | None:
    """Return an old run's filter without the shard's flag, which came last."""
    text: str = run.get("filter") or ""
    if run.get("shard"):
        text = text.removesuffix(f"--shard {run['shard']}").rstrip()
    return text or None


def todays_run(run: Row) -> Row:
    """Return a row of `runs` with its remarks. `set_failing` adds what takes its findings."""
    if _NEW_COLUMN["runs"] in run:
        return run
    problems = [_problem(sentence, run) for sentence in run.get("problems") or ()]
    notes = [_note(sentence) for sentence in run.get("notes") or ()]
    remarks = [asdict(note) for note in [*problems, *notes]]
    return run | {"remarks": remarks, "unsharded_filter": _unsharded_filter(run)}


# Commands.

#: The variables by which those releases turned pool allocators off.
_SWITCHES = frozenset(
    {
        "PYTORCH_NO_CUDA_MEMORY_CACHING",
        "XLA_PYTHON_CLIENT_ALLOCATOR",
        "XLA_PYTHON_CLIENT_PREALLOCATE",
        "GTEST_CUDF_RMM_MODE",
        "CUDF_PANDAS_RMM_MODE",
        "CUDASAN_NO_CUPY_POOL",
        "PYTORCH_CUDA_ALLOC_CONF",
    }
)

_LEFT_TO_CTEST = re.compile(r"  # CTest also provides '([^']*)'$")

#: A PYTHONPATH that starts with our hook, and goes on with the settings' or the reader's own.
_HOOK_PATH = re.compile(
    r"[^:]*/frameworks/plugin(?::(?P<stated>.*)|\$\{PYTHONPATH:\+:\$PYTHONPATH\})?", re.DOTALL
)


_WORD = re.compile(r"""(?:[^\s'"]+|'[^']*'|"[^"]*")+|\S""")


def _words(command: str) -> Iterator[str]:
    """Split as the shell does. `shlex` is slow, so it gets only the words that have quotes."""
    for word in _WORD.findall(command):
        yield shlex.split(word)[0] if "'" in word or '"' in word else word


def _split_env(words: list[str]) -> tuple[list[str], dict[str, str], list[str]]:
    """Return what a leading `env` removes, what it sets, and the command that it runs."""
    rest = words[1:] if words[:1] == ["env"] else words
    unset = []
    while rest[:1] == ["-u"]:
        unset += rest[1:2]
        rest = rest[2:]
    pairs = list(itertools.takewhile(lambda word: "=" in word and word[0] != "/", rest))
    return unset, dict(pair.split("=", 1) for pair in pairs), rest[len(pairs) :]


def _test_file(directory: str, arguments: Sequence[str]) -> str | None:
    """Return the file of the pytest node id with which a command ends, if it ends with one."""
    file, separator, _ = arguments[-1].partition("::")
    if not (separator and file.endswith(".py")):
        return None
    return posixpath.normpath(posixpath.join(directory, file))


@lru_cache(maxsize=2**14)
def invocation_of(command: str) -> Invocation | None:
    """Parse `cd DIRECTORY && [env ...] SANITIZER FLAGS PROGRAM ...`. Other text gives None."""
    comment = _LEFT_TO_CTEST.search(command)
    try:
        cd, directory, then, *words = _words(_LEFT_TO_CTEST.sub("", command))
        unset, variables, (sanitizer, *rest) = _split_env(words)
    except ValueError:
        return None
    flags = list(itertools.takewhile(lambda word: word.startswith("--"), rest))
    arguments = rest[len(flags) :]
    if (cd, then) != ("cd", "&&") or not arguments:
        return None
    hook = _HOOK_PATH.fullmatch(variables.get("PYTHONPATH", ""))
    if hook and hook["stated"]:
        variables["PYTHONPATH"] = hook["stated"]
    elif hook:
        del variables["PYTHONPATH"]
    return Invocation(
        directory=directory,
        unset=unset,
        variables=[
            Variable(name=name, value=value, is_switch=name in _SWITCHES)
            for name, value in variables.items()
        ],
        needs_hook=hook is not None,
        sanitizer=sanitizer,
        flags=flags,
        arguments=arguments,
        test_file=_test_file(directory, arguments),
        left_to_ctest=comment[1].split() if comment else [],
    )


@dataclass(frozen=True)
class _ParsedCommand:
    command: str
    invocation: Invocation | None


# Tables.

# ec39dc2 let any finding explain a failure. Today only a fault does, which `reason` tells.
# A run that passed by the old rule still has no test that fails it.
_RESULTS = """
SELECT old.* REPLACE (
    coalesce(conclusive, verdict IN ('clean', 'findings') AND complete AND NOT ended_early)
        AS conclusive,
    coalesce(
        fails_run, outcome = 'failed' AND NOT faulted AND NOT list_contains([{passed}], run_id))
        AS fails_run,
    coalesce(old.invocation, parsed.invocation) AS invocation)
FROM (
    SELECT * REPLACE (
        coalesce(checked, verdict <> 'unchecked') AS checked,
        coalesce(faulted, starts_with(reason, 'a device fault ended the checks'), false) AS faulted,
        coalesce(flaky, false) AS flaky,
        coalesce(ended_early, outcome = 'failed') AS ended_early)
    FROM {rows}) old
LEFT JOIN old_runs.commands_of_results parsed ON parsed.command = old.command"""

# ec39dc2 stored only the exit code. Unless that rules it out, every defect failed the gate.
# A process's own leak did so only if nothing else can explain the code 1.
_SET_FAILING = """
UPDATE runs SET failing = coalesce(found.failing, [])
FROM (
    SELECT run_id, CASE
        WHEN any_value(has_failing) THEN
            list(DISTINCT fingerprint ORDER BY fingerprint) FILTER (failed)
        WHEN exit_code NOT IN (0, 3, 4) THEN coalesce(
            list(DISTINCT fingerprint ORDER BY fingerprint) FILTER (active AND NOT process_leak),
            list(DISTINCT fingerprint ORDER BY fingerprint) FILTER (active AND exit_code = 1))
        END AS failing
    FROM (SELECT run_id, exit_code, failing IS NOT NULL AS has_failing FROM runs) LEFT JOIN (
        WITH stored AS (SELECT run_id || unnest(failing) FROM runs)
        SELECT run_id, fingerprint,
               run_id || fingerprint IN (FROM stored)
                   OR run_id || fingerprint_v1 IN (FROM stored)
                   OR run_id || fingerprint_v2 IN (FROM stored) AS failed,
               suppressed_by IS NULL AS active,
               test IS NULL AND kind = 'leak' AND severity = 'warning' AS process_leak
        FROM findings) USING (run_id)
    WHERE list_contains($run_ids, run_id) AND exit_code IS NOT NULL
    GROUP BY run_id, exit_code) found
WHERE runs.run_id = found.run_id"""

#: Earlier releases named the files of `bisect` by these.
FORMER_FINGERPRINTS = """
SELECT fingerprint, min(fingerprint_v1) FROM findings
WHERE fingerprint_v1 IS NOT NULL GROUP BY ALL"""
CHANGED_FINGERPRINTS = """
SELECT DISTINCT fingerprint, fingerprint_v2 FROM findings WHERE fingerprint_v2 IS NOT NULL"""

# ec39dc2 gave all functors behind one launcher the same fingerprint. If a test showed several, it
# counted them in one row, with the record of the first. Today each is a defect of its own.
COUNTED_WITH_ANOTHER = """
SELECT DISTINCT new.fingerprint
FROM findings new JOIN findings old USING (tool, suite, kind, subtype, function)
WHERE new.run_id = $run_id AND list_contains($last_seen, [old.run_id, old.fingerprint])
  AND old.occurrences > 1 AND old.suppressed_by IS NULL AND len(old.device_stack) > 0
  AND (old.kernel, old.line) IS NOT DISTINCT FROM (new.kernel, new.line)
  AND (kind <> 'race' OR old.message = new.message)"""


def lacks_some_records(run: Row) -> bool:
    """Tell whether ec39dc2 wrote this row of `runs`."""
    return "failing" not in run


def parse_commands(connection: "DuckDBPyConnection", table: str, rows: str) -> None:
    found = connection.execute(f"SELECT DISTINCT command FROM {rows} WHERE command IS NOT NULL")
    parsed = [_ParsedCommand(command, invocation_of(command)) for (command,) in found.fetchall()]
    # Lookups have a schema of their own, so that SHOW TABLES lists only the user's views.
    connection.execute("CREATE SCHEMA IF NOT EXISTS old_runs")
    add_table(connection, f"old_runs.commands_of_{table}", _ParsedCommand, parsed)


def todays_rows(
    connection: "DuckDBPyConnection", table: str, rows: str, runs: Iterable[Row]
) -> str:
    """Return SQL for a table's rows in today's shape. `rows` is SQL that reads them as stored."""
    if table == "results":
        parse_commands(connection, table, rows)
        passed = ", ".join(sql_literal(run["run_id"]) for run in runs if run["exit_code"] == 0)
        return f"({_RESULTS.format(rows=rows, passed=passed)})"
    if table == "findings":
        parse_commands(connection, table, rows)
        parse_findings(connection, rows)
        return todays_findings(rows)
    return rows


def set_failing(connection: "DuckDBPyConnection", run_ids: Collection[str]) -> None:
    """Give these rows of `runs` today's fingerprints of the defects that failed their gate."""
    connection.execute(_SET_FAILING, {"run_ids": list(run_ids)})


# Journals.


def _has_old_rows(entry: Entry) -> bool:
    return any(
        column not in row
        for table, column in _NEW_COLUMN.items()
        for row in entry.get(table, [])[:1]
    )


def _converted(table: str, rows: list[Row]) -> list[Row]:
    import duckdb

    from .schema import to_table

    if not rows:
        return []
    with duckdb.connect() as connection:
        connection.register("stored", to_table(table, rows))
        converted = connection.sql("FROM " + todays_rows(connection, table, "stored", runs=[]))
        return list(converted.to_arrow_table().to_pylist())


def _provisional_tries(result: Row) -> list[AttemptRow]:
    """Return tries that count against the test. Only a later try can make it checked."""
    outcome = result["outcome"]
    if outcome == "not-run" and not result["faulted"]:
        return []
    last = AttemptRow(
        outcome=outcome,
        message=result["reason"],
        missing=result["reason"] or "it was not finished",
        fault="seen before the run was resumed" if result["faulted"] else None,
    )
    if not result["flaky"]:
        return [last]
    went_wrong = outcome in ("failed", "crashed", "timeout") and not result["faulted"]
    return [replace(last, outcome="passed" if went_wrong else "failed", fault=None), last]


def todays_entries(entries: Iterable[Entry], *, provisional: bool) -> Iterator[Entry]:
    """Yield a journal's entries. Old results and findings come together, as SQL converts them."""
    for old, group in itertools.groupby(entries, _has_old_rows):
        if not old:
            yield from group
            continue
        results: dict[int, Row] = {}
        findings: dict[object, Row] = {}
        for entry in group:
            # A later provisional row replaces an earlier one, and SQL keeps no order.
            results |= {row["test_key"]: row for row in entry.pop("results", [])}
            for row in entry.pop("findings", []):
                findings[row["test_key"], row["fingerprint"], row["line"]] = row
            if "runs" in entry:
                entry["runs"] = [todays_run(run) for run in entry["runs"]]
            yield entry
        converted = _converted("results", list(results.values()))
        if provisional:
            for result in converted:
                result["tries"] = [asdict(each) for each in _provisional_tries(result)]
        yield {"results": converted, "findings": _converted("findings", list(findings.values()))}


def results_not_run(run: Path) -> list[Row]:
    """ec39dc2 had no provisional rows, and kept these in a stopped run's Parquet file alone."""
    import pyarrow.parquet as pq

    with open(run / "results.parquet", "rb") as file:
        return list(pq.read_table(file, filters=[("outcome", "=", "not-run")]).to_pylist())
