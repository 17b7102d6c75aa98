"""Three nights of a small project and a filtered run, with the findings of real recordings."""

import subprocess
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from pathlib import Path
from unittest.mock import patch

from cudasan_batch.orchestrator.judge.gate import Tally, concluded
from cudasan_batch.orchestrator.runs.command_line import absolute_command
from cudasan_batch.queries import connect
from cudasan_batch.queries.read import bisections
from cudasan_batch.queries.read.bisections import Bisection, Suspect
from cudasan_batch.queries.store.conversion import from_plain
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import FindingRow
from cudasan_batch.workers.model.invocation import Invocation

from .commands import command
from .nights import begin, result

DATA = Path(__file__).parents[1] / "data"
SOURCES = {"zoo.cu": "src/zoo.cu", "test_frameworks.py": "python/test_frameworks.py"}
PACKAGES = "/opt/venv/lib/python3.12/site-packages"
FIRST_NIGHT = datetime(2026, 3, 2, 1, 30)
LOGS = {
    "overrun": "recordings/2026.4/memcheck.global_write.log",
    "read": "recordings/2026.4/memcheck.global_read.log",
    "race": "recordings/2026.4/racecheck.race_read_write.log",
    "misaligned": "recordings/2026.4/memcheck.misaligned.log",
    "uninitialized": "recordings/2026.4/initcheck.uninit_read.log",
    "triton": "recordings/2026.4/memcheck.py_triton_no_pool_print_3.log",
    "torch": "recordings/more/memcheck.py_torch_assert_in_child.log",
    "accepted": "recordings/2026.4/memcheck.stream_order.log",
    "cublas": "wild-logs/leaks-two-line-frames.log",
}
OVERRUNS = [f"Fill/Sizes.WritesEveryElement/{n}" for n in range(40)]
TRITON = "python/test_frameworks.py::test_triton_past_end"
ISSUE = "https://example.invalid/issues/12"
MISMATCH = "transpose_test.cu:41: Expected equality of these values: out[7], which is 0, and 7"
LOST = "its node was lost"


def recorded(scratch):
    """One finding of each log."""
    command(scratch, "import", *(DATA / name for name in LOGS.values()), code=1)
    rows = connect(scratch).sql("FROM findings ORDER BY nvidia_library DESC NULLS FIRST")
    findings = [from_plain(FindingRow, row) for row in rows.to_arrow_table().to_pylist()]
    return {
        name: [row for row in findings if row.suite.startswith(Path(log).stem)][-1]
        for name, log in LOGS.items()
    }


def repeated_by(program, directory="/repo", tool="memcheck"):
    """The columns of a result or a finding that hold its command."""
    invocation = Invocation(
        directory=directory,
        sanitizer="/usr/local/cuda/bin/compute-sanitizer",
        flags=[f"--tool={tool}"],
        arguments=program,
    )
    return {"invocation": invocation, "command": absolute_command(invocation)}


@dataclass
class Story:
    """`padding` is a number of clean results to add to the last night and to the filtered run."""

    path: Path
    recorded: dict
    padding: int = 0
    runs: list = field(default_factory=list)

    def __post_init__(self):
        self.root, self.store = self.path / "repo", self.path / "store"
        for name, place in SOURCES.items():
            (self.root / place).parent.mkdir(parents=True)
            (self.root / place).write_bytes((DATA / "recordings" / name).read_bytes())
        (self.root / "CODEOWNERS").write_text("/src/ @kernels\n/python/ @bindings\n")
        rule = f"[[triage]]\nkind = 'race'\nissue = '{ISSUE}'\n"
        (self.root / "cudasan.toml").write_text(rule)
        self.git("init", "-q", "-b", "main")
        self.ids = {name: row.fingerprint for name, row in self.recorded.items()}
        known = [
            *(self.found("overrun", test) for test in OVERRUNS),
            self.found("race", "Reduce.SharedSum"),
            self.found("read", "Gather.LastRow"),
            self.found("accepted", "Streams.Fill", suppressed_by="the pool frees late"),
        ]
        older = [self.found("misaligned", "Pack.Odd"), self.found("uninitialized", "Scan.Large")]
        self.run([*known, *older])
        known += [self.found("triton", TRITON, suite="python"), self.found("cublas", "Gemm.Small")]
        self.run([*known, *older])
        new = [
            self.found("read", "Gather.Strided", line=16),
            self.found("torch", "python/test_index.py::test_select", suite="python"),
        ]
        to_look_at = [replace(row, **self.command_columns(*row.id)) for row in self.to_look_at()]
        self.last = self.run([*known, *new], [*to_look_at, result("Pack.Odd")], padded=True)
        self.passing = self.run(known[:2], padded=True, failing=[], filter="Fill*")
        self.bisect("triton", self.runs[0], self.runs[1])

    def bisect(self, name, good, bad):
        answer = Bisection(
            fingerprint=self.ids[name],
            finished_at=bad.started_at,
            good=good.git_commit,
            bad=bad.git_commit,
            suspects=[Suspect(commit=bad.git_commit, subject="Copy in one block", author="test")],
            remark=None,
            steps=[],
        )
        bisections.save(Store(self.store, print), answer, "")

    def git(self, *arguments):
        who = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *who, *arguments], cwd=self.root, text=True).strip()

    def commit(self):
        self.git("add", ".")
        self.git("commit", "-q", "--allow-empty", "-m", f"Change {len(self.runs)}")
        return self.git("rev-parse", "HEAD")

    def located(self, item):
        """With a full path, which a sweep asks the sanitizer for."""
        if item.file == "<string>":  # The PyTorch recording ran its two lines with python -c.
            item = replace(item, function="test_torch", file="test_frameworks.py", line=11)
        if item.file and item.file.startswith("/home/"):
            return replace(item, file=str(self.root / "src" / Path(item.file).name))
        if item.file in SOURCES:
            return replace(item, file=str(self.root / SOURCES[item.file]))
        if item.file and item.file.endswith(".py") and not Path(item.file).name.startswith("test"):
            return replace(item, file=f"{PACKAGES}/{Path(item.file).name}")
        return item

    def command_columns(self, tool, suite, test):
        gtest = [f"{self.root}/build/unit", f"--gtest_filter={test}"]
        program = ["/opt/venv/bin/python", "-m", "pytest", test] if suite == "python" else gtest
        return repeated_by(program, str(self.root), tool)

    def found(self, name, test, suite="unit", **columns):
        row = self.recorded[name]
        return replace(
            self.located(row),
            suite=suite,
            test=test,
            test_key=0,
            attribution="confirmed",
            log=None,
            **self.command_columns(row.tool, suite, test),
            device_stack=[self.located(frame) for frame in row.device_stack],
            host_stack=[self.located(frame) for frame in row.host_stack],
            other_access=[self.located(frame) for frame in row.other_access or ()],
            **columns,
        )

    @staticmethod
    def to_look_at():
        def unchecked(test, outcome, reason, **columns):
            return result(test, "timeout", outcome=outcome, reason=reason, **columns)

        return [
            *(unchecked(f"Allreduce.Ring/{n}", "not-run", LOST) for n in range(600)),
            unchecked("Scan.Large", "timeout", "timed out", tool="initcheck", duration_s=300.0),
            unchecked("Sort.Empty", "crashed", "killed by SIGSEGV"),
            result("Transpose.Square", "failed", duration_s=2.5, reason=MISMATCH),
            result("Streams.Overlap", "flaky", duration_s=41.0),
            result("Fp8.Convert", "skipped", reason="needs sm_89"),
        ]

    def run(self, findings, results=(), padded=False, failing=None, **columns):
        gpu = {"gpu_name": "NVIDIA H100", "sanitizer_version": "2026.4.0"}
        clean = range(900 + self.padding * padded)
        results = [
            *(
                result(f.test, "found", tool=f.tool, suite=f.suite, duration_s=0.8)
                for f in findings
            ),
            *(result(f"Fill.Case{n}", duration_s=n % 997 / 1000) for n in clean),
            *results,
        ]
        for row in results:
            row.gpu_name, row.sanitizer_version = gpu.values()
        started = FIRST_NIGHT + timedelta(days=len(self.runs))
        git = {"git_commit": self.commit(), "git_branch": "main", "git_dirty": False}
        tools = ["memcheck", "racecheck", "initcheck"]
        place = {"root": str(self.root), "on_main": True, "tools": tools}
        writer, tally = begin(self.store, str(started), **git, **place, **columns), Tally()
        writer.add(results, findings)
        tally.add(results, findings)
        failing = tally.defects if failing is None else failing
        ended = concluded(writer.run, tally, [], failing)
        with patch(
            "cudasan_batch.queries.store.writer.utc_now", lambda: started + timedelta(minutes=23)
        ):
            writer.publish(replace(ended, status="finished"))
        self.runs.append(ended)
        return ended

    def report(self, kind, run):
        path = self.path / f"{run.run_id}.{kind}"
        command(self.store, "report", run.run_id, f"--{kind}", path)
        return path
