"""One defect, for the terminal or for an issue."""

import posixpath
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from cudasan_batch.orchestrator.runs.command_line import short_command
from cudasan_batch.queries.read import bisections
from cudasan_batch.queries.read.defects import Defect, reopened_in, why_not_checked
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import RunRow
from cudasan_batch.workers.model.finding import Frame
from cudasan_batch.workers.model.wording import count

from .follow_ups import FollowUp, FollowUps, describe_commit
from .formatting import Line, markdown, place
from .markdown import code_block, link
from .rule_blocks import expect_blocks
from .sources import source_of
from .stacks import folded, short_place

_TESTS, _FRAMES, _RECORD_LINES, _SUSPECTS = 20, 30, 40, 20
_REPEAT = "To repeat it, from the root of a checkout"


@dataclass(frozen=True)
class _Section:
    title: str
    lines: Sequence[str]
    limit: int | None = None
    #: What Markdown shows it as. None is a list.
    language: str | None = "text"

    @property
    def shown(self) -> list[str]:
        more = len(self.lines) - (self.limit or len(self.lines))
        return [*self.lines[: self.limit], *[f"and {more:,} more"] * (more > 0)]


def _frames(stack: Sequence[Frame], root: str | None) -> list[str]:
    return [
        line
        for fold, frames in folded(stack)
        for line in (
            [f"({len(frames)} frames of libraries and the test runner)"]
            if fold
            else [short_place(frame, root) for frame in frames]
        )
    ]


@dataclass
class DefectReport:
    store: Store
    defect: Defect

    @cached_property
    def _run(self) -> RunRow:
        return self.store.run(self.defect.last_run)

    @cached_property
    def follow_ups(self) -> FollowUps:
        return FollowUps(self.store, self._run)

    @cached_property
    def follow_up(self) -> FollowUp:
        names = [self.defect.fingerprint, *filter(None, [self.defect.fingerprint_v1])]
        found = self.follow_ups.of(names).values()
        return next((each for each in found if each != FollowUp()), FollowUp())

    @cached_property
    def not_checked(self) -> str | None:
        return why_not_checked(self.store, self.defect)

    @cached_property
    def reopened_in(self) -> str | None:
        return reopened_in(self.store, self.defect)

    def repeat(self, here: bool) -> str | None:
        return short_command(self.defect.command, self.defect.root, self.defect.kind, here)

    def _facts(self) -> dict[str, str]:
        defect = self.defect
        facts = {
            "in": place(defect, defect.root),
            "inside": defect.nvidia_library and f"NVIDIA's {defect.nvidia_library}",
            "seen after": defect.after_fault and f"the fault {defect.after_fault}: fix that first",
            "status": defect.status or "seen on no main branch",
            "not checked": self.not_checked,
            "suppressed by": defect.suppressed_by,
            "brought by": self.follow_up.commit,
            "owner": self.follow_up.owner,
            "issue": self.follow_up.issue,
        }
        return {name: text for name, text in facts.items() if text}

    def _history(self) -> Iterator[str]:
        defect = self.defect
        for end, time, run, commit in [
            ("first", defect.first_seen, defect.first_run, defect.first_commit),
            ("last", defect.last_seen, defect.last_run, defect.last_commit),
        ]:
            at_commit = f", commit {commit[:12]}" if commit else ""
            yield f"{end} seen {time:%Y-%m-%d %H:%M} UTC, run {run}{at_commit}"
        if defect.introduced_in:
            yield f"introduced in {defect.introduced_in}"
        if self.reopened_in:
            yield f"came back in {self.reopened_in}"
        if defect.fixed_at:
            yield f"fixed {defect.fixed_at:%Y-%m-%d %H:%M} UTC, run {defect.fixed_run}"
        if defect.fixed_in:
            yield f"fixed in {defect.fixed_in}"
        if defect.seen_rate and defect.seen_rate < 1:
            yield f"intermittent: it showed in {defect.seen_rate:.0%} of its runs"
        for label, names in [
            ("GPUs", defect.gpus),
            ("drivers", defect.driver_versions),
            ("sanitizers", defect.sanitizer_versions),
        ]:
            if names:
                yield f"{label}: {', '.join(names)}"

    def _bisection(self) -> Iterator[_Section]:
        if found := self.follow_up.bisection:
            ends = f"{found.good[:12]}..{found.bad[:12]}"
            title = f"Bisection of {ends}, {found.finished_at:%Y-%m-%d}"
            suspects = _Section("", [*map(describe_commit, found.suspects)], _SUSPECTS).shown
            yield _Section(title, [*suspects, *filter(None, [found.remark])], language=None)

    def _evidence(self) -> Iterator[_Section]:
        defect, root = self.defect, self.defect.root
        excerpt = source_of(defect, self._run)
        source = [f"{'>' if n == defect.line else ' '} {n:5} {text}" for n, text in excerpt.lines]
        yield _Section("Source", [*source, *filter(None, [excerpt.notice])])
        yield _Section("Device stack", _frames(defect.device_stack, root), _FRAMES)
        yield _Section("Host stack", _frames(defect.host_stack, root), _FRAMES)
        tests = [f"{t.test or 'no single test'} ({t.suite}, {t.attribution})" for t in defect.tests]
        yield _Section("Tests, when last seen", list(dict.fromkeys(tests)), _TESTS, None)
        yield _Section(f"History ({count(defect.runs, 'run')})", [*self._history()], language=None)
        yield from self._bisection()
        yield _Section("Record", (defect.raw or "").splitlines(), _RECORD_LINES)

    def _commands(self, here: bool) -> Iterator[_Section]:
        yield _Section(_REPEAT, [*filter(None, [self.repeat(here)])], language="sh")
        verify = f"cudasan-batch verify {self.defect.fingerprint}"
        yield _Section("To check a fix", [verify], language="sh")

    def _logs(self) -> list[str]:
        found, files = self.follow_up.bisection, self.store.files
        names = [self.defect.log, bisections.log_name(found.fingerprint) if found else None]
        return [files.where(n) for n in names if n and n in files.names(posixpath.dirname(n))]

    def lines(self) -> Iterator[Line]:
        defect = self.defect
        yield f"{defect.fingerprint}  {defect.tool} {defect.kind} ({defect.severity})", "bold red"
        yield defect.message, ""
        yield from ((f"{name} {text}", "") for name, text in self._facts().items())
        rules = "\n\n".join(islice(expect_blocks(defect), _TESTS))
        for section in [
            *self._evidence(),
            _Section("Log", self._logs()),
            *self._commands(here=True),
            _Section("If a passing test provokes it on purpose", rules.splitlines()),
            _Section("To suppress it, in cudasan.toml", defect.suppression.splitlines()),
        ]:
            if section.lines:
                yield f"\n{section.title}", "bold"
                yield from ((f"  {line}", "") for line in section.shown)

    def markdown(self) -> str:
        """It holds nothing that only this machine can use."""
        defect, facts = self.defect, self._facts()
        lines = [
            f"## {markdown(f'{defect.kind} in ' + facts.pop('in'))}\n",
            f"{markdown(f'{defect.tool} {defect.severity}: {defect.message}')}\n",
            f"- **Fingerprint:** {markdown(defect.fingerprint)}",
        ]
        for name, text in facts.items():
            lines.append(
                f"- **{name.capitalize()}:** {(link if name == 'issue' else markdown)(text)}"
            )
        for section in (*self._evidence(), *self._commands(here=False)):
            if section.lines:
                lines.append(f"\n### {markdown(section.title)}\n")
            if section.language is None:
                lines += [f"- {markdown(line)}" for line in section.shown]
            elif section.lines:
                lines.append(code_block(section.shown, section.language))
        return "\n".join(lines)
