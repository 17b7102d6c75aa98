"""The time that the start-up hook notes, and how it reaches a process's results."""

import json
import os
import subprocess
import sys
import textwrap
import time
from types import SimpleNamespace

import pytest

from cudasan_batch.workers.model.attempt import Doubt, Observation
from cudasan_batch.workers.model.test import Outcome, Program
from cudasan_batch.workers.process.batch import Ending, ProcessResult
from cudasan_batch.workers.process.libraries import ProcessLibraries
from cudasan_batch.workers.python.hook import PLUGIN_DIRECTORY
from cudasan_batch.workers.python.overheads import OverheadCounter, Span
from cudasan_batch.workers.python.report import ReportReader
from cudasan_batch.workers.sanitizer.checks import Checks

EXITS = "process starts and exits"


def importing(began, ended, in_test=True):
    return Span("importing", began, ended, in_test)


def compiling(began, ended, in_test=True):
    return Span("compiling", began, ended, in_test)


def running(began, ended):
    return Span("running", began, ended, in_test=True)


def seconds_of(overheads):
    return {(each.activity, each.in_test): each.seconds for each in overheads}


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([importing(1, 3), importing(5, 6)], {("imports", True): 3}),
        ([importing(1, 3, False), importing(5, 6)], {("imports", False): 2, ("imports", True): 1}),
        ([compiling(2, 5), compiling(1, 4), compiling(3, 4)], {("compiling", True): 4}),
        ([compiling(2, 3), importing(1, 5)], {("imports", True): 3, ("compiling", True): 1}),
        ([importing(2, 3), compiling(1, 5)], {("compiling", True): 4}),
        ([running(1, 1), running(1, 9)], {}),
    ],
    ids=["apart", "outside tests", "threads", "in an import", "in a compiler", "no script"],
)
def test_each_moment_counts_once(spans, expected):
    assert seconds_of(OverheadCounter().count(spans)) == expected


def test_a_span_that_is_noted_late_adds_only_what_has_not_been_counted():
    counter = OverheadCounter()
    counter.count([importing(2, 4)])
    assert seconds_of(counter.count([importing(3, 7)])) == {("imports", True): 3}


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        ([running(1, 1), running(2, 2), running(2, 3), running(1, 8)], {(EXITS, True): 3}),
        ([running(1, 1), running(2, 2), running(2, 3)], {}),
        ([], {}),
    ],
    ids=["ended", "killed after its child ended", "no hook"],
)
def test_a_scripts_start_and_exit_are_known_only_if_it_ended(spans, expected):
    assert seconds_of(OverheadCounter().count(spans, script_seconds=10)) == expected


def line(event, subject, test=None):
    return json.dumps({"event": event, "subject": subject, "test": test}) + "\n"


def test_each_result_gets_the_new_seconds_and_all_else_that_was_noted(tmp_path):
    program = Program("pytest", ("python", "-m", "pytest"), str(tmp_path))
    sanitizer = SimpleNamespace(leaks_stream_ordered_memory=bool, excludes_by_regex=False)
    libraries = ProcessLibraries(program, Checks("memcheck"), sanitizer, {}, tmp_path)
    report = tmp_path / "report"

    def result_after(text):
        # What has been read is blanked, so that a second reading would lose it.
        blanked, line_break, unfinished = report.read_text().rpartition("\n")
        report.write_text(" " * len(blanked) + line_break + unfinished + text)
        result = ProcessResult(1, Ending.NORMAL, tests={"test": Observation(Outcome.PASSED)})
        libraries.add_to(result)
        assert result.libraries.pools_off == ("PyTorch",)
        assert result.tests["test"].doubts == (Doubt.POOL_PICKED,)
        return seconds_of(result.overheads)

    report.write_text("")
    start = line("started", "Python") + line("imported", "PyTorch") + line("pool-picked", "PyTorch")
    compiled = line("compiling", [5, 7], "test")
    assert result_after(start + line("importing", [1, 4]) + compiled[:9]) == {("imports", False): 3}
    assert result_after(compiled[9:]) == {("compiling", True): 2}
    assert result_after("") == {}


def spans_of_script(directory, files, status=0):
    """Run `script.py` with the start-up hook. `pause()` prints a moment in the middle of a wait."""
    pause = """
        import time
        def pause():
            time.sleep(0.002)
            print(time.monotonic(), flush=True)
    """
    for name, text in {**files, "pausing.py": pause}.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(textwrap.dedent(text))
    report = directory / "report"
    program = Program("command", (sys.executable, "script.py"), str(directory))
    variables = {"PYTHONPATH": PLUGIN_DIRECTORY, "CUDASAN_REPORT": str(report)}
    done = subprocess.run(
        program.argv, cwd=directory, env=os.environ | variables, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (status, "")
    spans = ReportReader(report, program).take_spans()
    assert all(span.began <= span.ended <= time.monotonic() for span in spans)
    moments = map(float, done.stdout.split())
    return [[span.event for span in spans if span.began < at < span.ended] for at in moments]


@pytest.mark.parametrize(
    ("module", "function"),
    [
        ("triton.compiler.compiler", "compile"),
        ("cupy.cuda.compiler", "_compile_with_cache_cuda"),
        ("torch._inductor.compile_fx", "compile_fx"),
    ],
)
def test_a_killed_process_has_noted_its_outermost_imports_and_its_compiling(
    tmp_path, module, function
):
    script = f"""
        import os, outer, pausing, {module}
        pausing.pause()
        {module}.{function}()
        os.kill(os.getpid(), 9)
    """
    files = {
        "script.py": script,
        "outer.py": "import inner",
        "inner.py": "import pausing; pausing.pause()",
        module.partition(".")[0] + "/__init__.py": "",
        module.replace(".", "/") + ".py": f"from pausing import pause as {function}",
    }
    spans = spans_of_script(tmp_path, files, status=-9)
    assert spans == [["importing"], [], ["compiling"]]


def test_timing_changes_neither_a_modules_warnings_nor_a_tests_mocks(tmp_path):
    script = """
        import warnings
        from unittest import mock
        with warnings.catch_warnings(record=True) as caught, mock.patch("os.write") as write:
            import old
        assert [each.filename for each in caught] == [__file__]
        write.assert_not_called()
    """
    old = "import pausing, warnings; pausing.pause(); warnings.warn('old', stacklevel=2)"
    files = {"script.py": script, "old.py": old}
    assert spans_of_script(tmp_path, files) == [["importing", "running"]]
