"""Shows a sweep's events on standard error: live on a terminal, and as plain lines otherwise."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from cudasan_batch.orchestrator import events
from cudasan_batch.orchestrator.reports.formatting import printable
from cudasan_batch.workers.model.names import base_name
from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.model.wording import count, duration

_PLAIN_SECONDS = 30
_GPU_LINES = 16


def _gpu_line(activity: events.GpuActivity) -> Text:
    work = sorted({f"{each.tool} {each.suite}" for each in activity.running})
    doing = f"{len(activity.running)} running: {', '.join(work)}" if work else "idle"
    gpu = activity.worker.gpu
    line = f"{activity.worker.host} {gpu.name} ({gpu.uuid[:12]})  {doing}"
    return Text(printable(line), style="dim", no_wrap=True, overflow="ellipsis")


class _Display(logging.Handler):
    def __init__(self) -> None:
        super().__init__()
        self.console = Console(stderr=True, highlight=False)
        self.live = Live(Text("Starting"), console=self.console, transient=True, auto_refresh=False)
        self._created = self._shown = time.monotonic()
        self._announced: set[str] = set()
        self._secrets = Secrets(os.environ)

    def _say(self, message: str, style: str = "") -> None:
        text = printable(self._secrets.mask(message))
        self.console.print(Text(text, style=style), soft_wrap=True)

    def emit(self, record: logging.LogRecord) -> None:
        self._say(f"[{time.monotonic() - self._created:7.1f} s] {record.getMessage()}", "dim")

    def show(self, event: events.Event) -> None:
        match event:
            case events.RunStarted(run_id):
                self._say(f"Run {run_id}")
            case events.SuitesListed(tests, tools, at_most):
                number = f"Up to {count(tests, 'test')}" if at_most else count(tests, "test")
                self._say(f"{number} to run under {', '.join(tools)}")
            case events.SendingFiles(host, files, size):
                self._say(f"sending {count(files, 'file')} ({size / 1e6:,.1f} MB) to {host}")
            case events.Incident(message):
                self._say(message, "red")
            case events.FindingSeen():
                self._finding(event)
            case events.Progress():
                self._progress(event)

    def _finding(self, event: events.FindingSeen) -> None:
        finding = event.occurrence.finding
        test = event.occurrence.test
        if finding.fingerprint not in self._announced:
            self._announced.add(finding.fingerprint)
            place = f" at {base_name(finding.file)}:{finding.line}" if finding.file else ""
            during = f", during {test}" if test else ""
            what = f"{finding.record.kind} in {finding.function or 'an unnamed function'}"
            self._say(f"{event.work.tool}: {what}{place}{during}", "yellow")

    def _progress(self, progress: events.Progress) -> None:
        status = f"{progress.done:,} of {progress.total:,} done"
        if progress.seconds_left and progress.seconds_left >= 1:
            status += f", about {duration(progress.seconds_left)} left"
        status += f", {count(len(self._announced), 'distinct finding')}"
        if self.console.is_terminal:
            self._draw_bar(progress, status)
        elif time.monotonic() - self._shown > _PLAIN_SECONDS:
            self._shown = time.monotonic()
            processes = sum(len(gpu.running) for gpu in progress.gpus)
            running = "1 process" if processes == 1 else f"{processes} processes"
            self._say(f"{status}, {running} on {count(len(progress.gpus), 'GPU')}")

    def _draw_bar(self, progress: events.Progress, status: str) -> None:
        bar = Table.grid(padding=(0, 1))
        bar.add_row(ProgressBar(progress.total, progress.done, width=30), status)
        lines = [_gpu_line(gpu) for gpu in progress.gpus[:_GPU_LINES]]
        more = len(progress.gpus) - len(lines)
        if more:
            lines.append(Text(f"and {count(more, 'more GPU')}", "dim"))
        self.live.update(Group(bar, *lines), refresh=True)


@contextmanager
def progress_display(verbose: bool = False) -> Iterator[events.Listener]:
    display = _Display()
    logger = logging.getLogger("cudasan_batch")
    if verbose:
        logger.addHandler(display)
        logger.setLevel(logging.INFO)
    if display.console.is_terminal:
        display.live.start(refresh=True)
    try:
        yield display.show
    finally:
        display.live.stop()
        logger.removeHandler(display)
