"""The commands that report on stored runs, and the report that ends a sweep."""

import importlib
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn

import typer

from cudasan_batch.orchestrator.errors import Exit, UsageError
from cudasan_batch.queries.store.layout import Row
from cudasan_batch.workers.model.wording import short_commit, shortened

from .failures import CommandFailed
from .options import (
    DEFAULT_STORE,
    Fingerprint,
    Format,
    HtmlFile,
    JsonFile,
    JunitFile,
    MarkdownFile,
    OutputFormat,
    Run,
    SarifFile,
    StorePath,
)
from .output import column_names, note, open_store, print_lines, print_rows, tell

if TYPE_CHECKING:
    from cudasan_batch.orchestrator.reports.coverage import Coverage
    from cudasan_batch.orchestrator.reports.report import Report
    from cudasan_batch.orchestrator.reports.selection import Selection
    from cudasan_batch.orchestrator.reports.summary import Request

_CoverageList = Literal[
    "kernels", "tools", "libraries", "files", "unlaunched", "unchecked", "idle-tests"
]
_STANDARD_OUTPUT = Path("-")
_COVERAGE_ROWS_SHOWN = 20
_COVERAGE_CELL_LENGTH = 120


class DefectStatus(StrEnum):
    NEW = "new"
    REOPENED = "reopened"
    PERSISTING = "persisting"
    SUPPRESSED = "suppressed"
    NOT_CHECKED = "not-checked"
    FIXED = "fixed"
    CLOSED = "closed"


def open_report(store: Path, run: str) -> "Report":
    from cudasan_batch.orchestrator.reports.report import Report

    opened = open_store(store)
    return Report(opened, opened.run(run))


def _tell_verdict(report: "Report") -> None:
    tell("\n".join([*report.top_notes, *report.totals, *report.problems, report.headline]))


def _print_defect_rows(report: "Report", selection: "Selection", format: Format) -> None:
    from cudasan_batch.orchestrator.reports.defect_rows import COLUMNS, defect_rows

    for problem in report.owner_problems:
        note(problem)
    print_rows(COLUMNS, defect_rows(report, selection.of(report, report.defects)), format)
    # No rows does not mean that all is well.
    if report.result_groups:
        tell("These rows are only the defects. --json FILE also has the tests that went wrong.")
    _tell_verdict(report)


def print_summary(report: "Report", format: Format, request: "Request | None" = None) -> None:
    from cudasan_batch.orchestrator.reports.summary import Request, summary_lines

    request = request or Request()
    if format is Format.TABLE:
        print_lines(summary_lines(report, request))
    else:
        _print_defect_rows(report, request.selection, format)


def _can_write(path: Path) -> bool:
    if os.path.exists(path):
        return not path.is_dir() and os.access(path, os.W_OK)
    nearest = next(parent for parent in path.absolute().parents if os.path.exists(parent))
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def report_files(**paths: Path | None) -> dict[str, Path]:
    """Return the report files that were asked for, by the name of their layout's module.

    They are checked now, so that a night's sweep does not end in a file that cannot be written.
    """
    wanted = {layout: path for layout, path in paths.items() if path}
    layouts_by_path: dict[str, str] = {}
    for layout, path in wanted.items():
        if path != _STANDARD_OUTPUT and not _can_write(path):
            raise UsageError(f"--{layout}: cannot write {path}")
        first = layouts_by_path.setdefault(os.path.abspath(path), layout)
        if first != layout and not path.is_char_device():
            raise UsageError(f"--{first} and --{layout} cannot both write {path}")
    return wanted


def _write_files(report: "Report", files: Mapping[str, Path]) -> None:
    for layout, path in files.items():
        module = importlib.import_module(f"cudasan_batch.orchestrator.reports.{layout}")
        text = module.render(report)
        if path == _STANDARD_OUTPUT:
            print(text, end="")
            continue
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text, encoding="utf-8", errors="replace")
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None
        tell(f"Wrote {path}")


def report_and_exit(
    code: Exit,
    store: Path,
    run_id: str,
    format: Format,
    files: Mapping[str, Path],
    *,
    verbose: bool = False,
) -> NoReturn:
    """Report on a run that has just ended. An error in that never hides a worse exit code."""
    try:
        from cudasan_batch.orchestrator.reports.summary import Request

        report = open_report(store, run_id)
        _write_files(report, files)
        if _STANDARD_OUTPUT in files.values():
            _tell_verdict(report)
        else:
            print_summary(report, format, Request(verbose=verbose))
        sys.stdout.flush()
    except Exception as error:
        raise CommandFailed(error, code) from error
    raise typer.Exit(code)


def runs(
    limit: Annotated[
        int, typer.Option(min=1, max=10**9, metavar="N", help="List the latest N runs.")
    ] = 50,
    store: StorePath = DEFAULT_STORE,
    format: OutputFormat = Format.TABLE,
) -> None:
    """List the stored runs. A sweep that was killed is shown as interrupted."""
    from cudasan_batch.queries.read.runs import ListedRun, latest_runs

    columns = column_names(ListedRun)
    listed = latest_runs(open_store(store), limit)
    if format is Format.TABLE:
        columns.remove("finished_at")
        listed = [replace(run, git_commit=short_commit(run.git_commit or "")) for run in listed]
    print_rows(columns, map(vars, listed), format)


def _is_standard_output(path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(sys.stdout.fileno()), path.stat())
    except OSError:
        return False


def _print_rules(report: "Report", selection: "Selection") -> None:
    from cudasan_batch.orchestrator.reports.rule_blocks import known_failure_blocks, suppress_block
    from cudasan_batch.orchestrator.settings.loading import OWN_FILE

    file = report.settings_path()
    own = Path(OWN_FILE)
    is_new_output = _is_standard_output(own) and not own.stat().st_size
    if is_new_output and file.exists() and not file.samefile(own):
        raise UsageError(
            f"a new {OWN_FILE} would hide the settings in {file}: delete it, and add to that file"
        )
    defects = selection.of(report, report.unsuppressed_defects)
    blocks = [
        suppress_block(file, each) for each in defects if not (each.suppressed_by or each.is_unseen)
    ]
    if not selection:
        blocks += known_failure_blocks(file, report.failures_without_a_rule, report.run)
    # Each rule begins on a new line, since the file that it is added to may not end in one.
    for block in blocks:
        print(f"\n{block}")


def summary(
    run: Run = "latest",
    statuses: Annotated[
        list[DefectStatus] | None,
        typer.Option("--status", help="Only such defects. new includes reopened. Repeatable."),
    ] = None,
    owners: Annotated[
        list[str] | None,
        typer.Option("--owner", metavar="NAME", help="Only this owner's defects. Repeatable."),
    ] = None,
    everything: Annotated[
        bool, typer.Option("--all", help="Print each list in full, and not only its top.")
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Also print the notes on pools, leaks and time.")
    ] = False,
    store: StorePath = DEFAULT_STORE,
    format: OutputFormat = Format.TABLE,
    suppressions: Annotated[
        bool, typer.Option("--suppressions", help="Print the settings that accept its defects.")
    ] = False,
) -> None:
    """Print a run's verdict and defects. The defect to fix first is on top."""
    from cudasan_batch.orchestrator.reports.selection import Selection
    from cudasan_batch.orchestrator.reports.summary import NO_LIMITS, Limits, Request

    if suppressions and format is not Format.TABLE:
        raise UsageError("--suppressions prints TOML, so it takes no --format")
    selection = Selection(statuses or (), owners or ())
    if suppressions:
        _print_rules(open_report(store, run), selection)
        return
    limits = NO_LIMITS if everything else Limits()
    request = Request(selection=selection, limits=limits, verbose=verbose)
    print_summary(open_report(store, run), format, request)


def report(
    run: Run = "latest",
    html: HtmlFile = None,
    junit: JunitFile = None,
    sarif: SarifFile = None,
    markdown: MarkdownFile = None,
    json: JsonFile = None,
    store: StorePath = DEFAULT_STORE,
) -> None:
    """Write a run as files for people and for CI."""
    files = report_files(html=html, junit=junit, sarif=sarif, markdown=markdown, json=json)
    if not files:
        raise UsageError("name at least one of --html, --junit, --sarif, --markdown and --json")
    _write_files(open_report(store, run), files)


def diff(
    base: Annotated[
        str,
        typer.Argument(
            metavar="[BASE]",
            help="A run, or history: the earlier runs that RUN is compared with.",
        ),
    ] = "history",
    run: Run = "latest",
    store: StorePath = DEFAULT_STORE,
    format: OutputFormat = Format.TABLE,
) -> None:
    """Tell which defects are new, known or fixed."""
    from cudasan_batch.queries.history import changes as history

    opened = open_store(store)
    changes = history.diff(opened, opened.run(run), None if base == "history" else base)
    print_rows(column_names(history.Change), map(vars, changes), format)


def show(
    fingerprint: Fingerprint, store: StorePath = DEFAULT_STORE, format: OutputFormat = Format.TABLE
) -> None:
    """Print all that is known of one defect, and how to accept it.

    With --format markdown, it is ready to paste into an issue.
    """
    from cudasan_batch.orchestrator.reports import show as layouts

    found = layouts.read_defect_report(open_store(store), fingerprint)
    for problem in found.owner_problems:
        note(problem)
    if format is Format.TABLE:
        print_lines(layouts.as_lines(found))
    elif format is Format.MARKDOWN:
        print(layouts.as_markdown(found))
    else:
        row = layouts.as_row(found)
        print_rows(list(row), [row], format)


def _coverage_list(found: "Coverage", name: _CoverageList) -> tuple[Sequence[str], Iterable[Row]]:
    """Return the columns and the rows of one list."""
    from cudasan_batch.orchestrator.reports.coverage import KernelCount, UncheckedKernel
    from cudasan_batch.queries.read.coverage import IdleTest, KernelCoverage

    if name == "kernels":
        rows = ({**asdict(each), "change": found.change_of(each)} for each in found.kernels)
        return [*column_names(KernelCoverage), "change"], rows
    # The type of each list's records, and the property of `Coverage` that has them.
    lists: dict[str, tuple[type, str]] = {
        "tools": (KernelCount, "by_tool"),
        "libraries": (KernelCount, "by_library"),
        "files": (KernelCount, "by_file"),
        "unlaunched": (UncheckedKernel, "unlaunched"),
        "unchecked": (UncheckedKernel, "launched_unchecked"),
        "idle-tests": (IdleTest, "idle_tests"),
    }
    record_type, attribute = lists[name]
    records: list[Any] = getattr(found, attribute)
    return column_names(record_type), map(asdict, records)


def _print_coverage(found: "Coverage") -> None:
    from cudasan_batch.orchestrator.reports.coverage_tables import tables

    print_lines([(f"Kernels of run {found.run.run_id}", "bold")])
    print_lines((total, "") for total in found.totals)
    for table in tables(found):
        print_lines([(f"\n{table.title}:", "bold")])
        rows = []
        for row in table.rows[:_COVERAGE_ROWS_SHOWN]:
            cells = [shortened(text, _COVERAGE_CELL_LENGTH) for text in row]
            rows.append(dict(zip(table.columns, cells, strict=True)))
        print_rows(table.columns, rows, Format.TABLE)
        more = len(table.rows) - len(rows)
        if more:
            print(f"and {more:,} more, which `coverage --list {table.name}` lists")
    print_lines((line, "dim") for line in ["", *found.notes])


def coverage(
    run: Run = "latest",
    listed: Annotated[
        _CoverageList | None,
        typer.Option("--list", help="Print all rows of one list. --format alone lists kernels."),
    ] = None,
    store: StorePath = DEFAULT_STORE,
    format: OutputFormat = Format.TABLE,
) -> None:
    """List the kernels that were checked, and those that were not."""
    from cudasan_batch.orchestrator.reports.coverage import Coverage

    opened = open_store(store)
    found = Coverage(opened, opened.run(run))
    if not found.run.coverage:
        others = [each.run_id for each in opened.runs if each.coverage]
        advice = f"the last that did is {others[-1]}" if others else "`submit --coverage` does"
        raise UsageError(f"run {found.run.run_id} recorded no kernel launches: {advice}")
    if not found.is_published:
        raise UsageError(f"run {found.run.run_id} has not ended, so its launches cannot be read")
    if listed or format is not Format.TABLE:
        columns, rows = _coverage_list(found, listed or "kernels")
        print_rows(columns, rows, format)
        tell("\n".join(found.notes))
    else:
        _print_coverage(found)
