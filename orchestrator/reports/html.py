"""A run as one self-contained page. Its script draws rows from embedded data, a page at a time."""

from jinja2 import Environment, PackageLoader, StrictUndefined

from cudasan_batch import __version__
from cudasan_batch.orchestrator.errors import Exit
from cudasan_batch.orchestrator.runs.command_line import submit_command
from cudasan_batch.queries.history import changes
from cudasan_batch.queries.read import runs
from cudasan_batch.workers.model.wording import duration

from . import page_coverage, page_defects, page_results
from .commits import commit_line
from .follow_ups import FollowUps
from .formatting import printable
from .overview import Overview
from .page_texts import Json, Texts
from .totals import by_verdict

_TREND_RUNS = 60
_STYLES = ("base", "header", "defects", "results", "coverage")
#: They share one scope, in this order. Each view adds its own tab, as data.js describes.
_SCRIPTS = (
    "data",
    "elements",
    "address",
    "defect",
    "defects",
    "troubles",
    "results",
    "coverage",
    "report",
)


def _runs_named(overview: Overview) -> Json:
    """Those in which a defect was first or last seen."""
    named = {id for change in overview.changes for id in (change.first_run, change.last_run)}
    return {
        run.run_id: {
            "time": f"{run.started_at:%Y-%m-%d %H:%M} UTC",
            "commit": printable((run.git_commit or "")[:12]),
            "branch": printable(run.git_branch or ""),
        }
        for run in overview.store.runs
        if run.run_id in named
    }


def _data(overview: Overview, follow_ups: FollowUps) -> Json:
    texts = Texts()
    about_tests = overview.run.exit_code in (Exit.UNCHECKED, Exit.TEST_FAILED)
    return {
        "runId": overview.run.run_id,
        "troublesFirst": about_tests,
        "runs": _runs_named(overview),
        "defects": page_defects.defects(overview, follow_ups, texts),
        **page_results.results(overview, texts),
        "coverage": page_coverage.coverage(overview.coverage, texts),
        "texts": texts.all(),
    }


def _tone(overview: Overview) -> str:
    if overview.passed:
        return "good"
    return "bad" if overview.run.exit_code in (Exit.FINDINGS, Exit.TEST_FAILED) else "warn"


def render(overview: Overview) -> str:
    store, run = overview.store, overview.run
    follow_ups = FollowUps(store, run)
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"printable": printable, "duration": duration}
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("report.html").render(
        overview=overview,
        run=run,
        version=__version__,
        styles=_STYLES,
        scripts=_SCRIPTS,
        tone=_tone(overview),
        verdicts=by_verdict(overview.result_counts),
        trend=changes.trend(store, run, _TREND_RUNS),
        platforms=runs.platforms(store, run.run_id),
        commits=commit_line(store, run),
        command=submit_command(run),
        notes=[*follow_ups.problems, *overview.notes],
        data=_data(overview, follow_ups),
    )
