"""Carries out a history's steps with real git and the product's commands."""

import contextlib
import io
import json
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from unittest.mock import patch

from cudasan_batch.orchestrator.cli.app import run_command

from ..bench import DATA
from .files import faulty_code, program, source_of, tracked_files
from .instant_gpu import GPU, InstantGpu, Killed
from .steps import (
    DEFECTS,
    MAIN,
    SHARDS,
    SUITES,
    Fact,
    Trait,
    function_of,
    subjects,
)

_RECORDINGS = {
    "overrun": ("memcheck.global_write", r"zoo::\w+"),
    "race": ("racecheck.race_read_write", r"zoo::\w+"),
    "leak": ("memcheck.leak", r"\bints\b|leak_here"),
}
_TEST_OF_FUNCTION = {function_of(test): test for test in DEFECTS}


class InternalError(Exception):
    """A command has printed one."""


@dataclass(frozen=True)
class Answer:
    """What came of one command."""

    #: None if the command was killed.
    code: int | None
    #: The first line of its summary, or else its error.
    line: str
    #: The defects that the sanitizer printed, and those that the command calls fixed.
    printed: frozenset = frozenset()
    closed: frozenset = frozenset()
    cut_short: bool = False


def _fixed_among(rows):
    fixed = (row for row in rows if row["status"] == "fixed")
    return frozenset(_TEST_OF_FUNCTION[row["function"]] for row in fixed)


class Checkout:
    def __init__(self, directory):
        self._directory = directory
        self._root = directory / "project"
        self._root.mkdir(parents=True)
        self._environment = {
            "PATH": os.environ["PATH"],
            "HOME": str(directory),
            "CUDASAN_LOCK_DIR": str(directory),
            "CUDA_VISIBLE_DEVICES": GPU.uuid,
            "STANDIN_STATE": str(directory),
        }
        self._ci_variables = {}
        #: Git's id for each commit of the graph, by its number.
        self._ids = []
        self._builds = 0
        self._git("init", "-q", "--template=", "-b", MAIN)
        self._recordings = {test: self._write_recording(test) for test in DEFECTS}

    def _git(self, *arguments, input=None):
        command = ["git", "-c", "core.logAllRefUpdates=false", *arguments]
        options = {"cwd": self._root, "env": self._environment, "text": True}
        return subprocess.check_output(command, input=input, **options).strip()

    def _write_recording(self, test):
        """Give a real record this test's function and file, and return the name to replay it by."""
        name, functions = _RECORDINGS[DEFECTS[test]]
        recorded = (DATA / "recordings" / "2025.3" / f"{name}.log").read_text()
        record = recorded.partition("========= \n")[0]
        record = re.sub(functions, function_of(test), record)
        record = record.replace("zoo.cu", str(self._root / source_of(test)))
        path = self._directory / f"{name}.{function_of(test)}"
        path.with_name(f"{path.name}.log").write_text(f"{record}========= \n")
        return path

    # The repository.

    def follow(self, graph, *, prune=False):
        """Make the repository's commits, branches and files those of the graph."""
        for node in graph.nodes[len(self._ids) :]:
            self._ids.append(self._import_commit(node, graph.branch))
        self._git("checkout", "-qf", "-B", graph.branch, self._ids[graph.head.number])
        if prune:
            self._git("prune")

    def _import_commit(self, node, branch):
        time = 1_700_000_000 + 60 * node.number
        lines = [f"commit refs/heads/{branch}", "mark :1"]
        lines += [f"committer test <test@example.com> {time} +0000", "data 0"]
        for word, parent in zip(("from", "merge"), node.parents, strict=False):
            lines.append(f"{word} {self._ids[parent]}")
        lines.append("deleteall")
        for path, text in tracked_files(node.facts).items():
            lines += [f"M 644 inline {path}", f"data {len(text)}", text]
        return self._git("fast-import", "--quiet", input="\n".join([*lines, "get-mark :1", ""]))

    # The build.

    @contextlib.contextmanager
    def built(self, job, graph):
        """Within this context, the suites are built and the job's files and variables are set."""
        self._builds += 1
        facts = graph.head.facts | job.mishaps
        untracked = None
        if job.untracked and Fact(job.untracked, Trait.FAULTY) not in facts:
            facts |= {Fact(job.untracked, Trait.FAULTY)}
            untracked = self._root / source_of(job.untracked)
            untracked.write_text(faulty_code(job.untracked))
        # Most checkouts have some untracked file that no build reads.
        (self._root / "notes.txt").touch()
        (self._root / "build").mkdir()
        for suite in SUITES.keys() - subjects(facts, Trait.NOT_BUILT):
            path = self._root / "build" / f"{suite}_test"
            path.write_text(program(suite, facts, self._builds, self._recordings))
            path.chmod(0o755)
        self._ci_variables = self._github_variables(graph) if job.in_ci else {}
        shallow = self._root / ".git" / "shallow"
        if job.shallow:
            shallow.write_text(f"{self._ids[graph.head.number]}\n")
        yield
        shallow.unlink(missing_ok=True)
        shutil.rmtree(self._root / "build")
        if untracked:
            untracked.unlink()

    def _github_variables(self, graph):
        variables = {
            "GITHUB_ACTIONS": "true",
            "GITHUB_RUN_ID": str(self._builds),
            "GITHUB_RUN_ATTEMPT": "1",
            "GITHUB_SHA": self._ids[graph.head.number],
            "GITHUB_REF_NAME": graph.branch,
        }
        if graph.branch != MAIN:
            variables |= {"GITHUB_HEAD_REF": graph.branch, "GITHUB_BASE_REF": MAIN}
        return variables

    # The commands.

    def _command(self, *arguments):
        """Return the exit code, standard output and standard error."""
        output = io.StringIO()
        errors = io.StringIO()
        with (
            contextlib.chdir(self._root),
            patch.dict(os.environ, self._environment | self._ci_variables, clear=True),
            contextlib.redirect_stdout(output),
            contextlib.redirect_stderr(errors),
        ):
            code = run_command(["--verbose", *arguments])
        if "internal error" in errors.getvalue():
            raise InternalError(errors.getvalue())
        return code, output.getvalue(), errors.getvalue()

    def _rows(self, *arguments):
        code, output, errors = self._command(*arguments, "--format=json")
        assert code == 0, errors
        return json.loads(output)

    def _verdict(self, *arguments):
        """Return the exit code, the first line and the closed defects of a run."""
        code, summary, errors = self._command(*arguments)
        if not summary:
            return code, errors.strip(), frozenset()
        # Only `diff` names them, and it costs too much to ask after every run.
        closed = _fixed_among(self._rows("diff")) if "fixed" in summary else frozenset()
        return code, summary.splitlines()[0], closed

    def submit(self, flags, attempt):
        words = ["submit", *flags.words(), "--procs-per-gpu=1"]
        if attempt.shard:
            words.append(f"--shard={attempt.shard}/{SHARDS}")
        if attempt.resumes:
            words = ["resume"]
        gpu = InstantGpu(attempt)
        try:
            with gpu.in_use():
                code, line, closed = self._verdict(*words)
        except Killed:
            code, line, closed = None, "", frozenset()
        return Answer(code, line, frozenset(gpu.shown), closed, cut_short=gpu.cut_short)

    def merge(self, graph):
        commit = self._ids[graph.head.number]
        code, line, closed = self._verdict("merge", ".cudasan", f"--commit={commit}")
        return Answer(code, line, closed=closed)

    def fixed_defects(self):
        """Return the defects that the store's history calls fixed."""
        return _fixed_among(self._rows("sql", "SELECT function, status FROM defects"))
