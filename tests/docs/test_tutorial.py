"""Runs the tutorial's commands, and compares what they print with what it shows."""

import contextlib
import io
import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from cudasan_batch.orchestrator.cli.app import run_command
from standins import zoo
from standins.bench import DATA, Bench
from standins.commands import without_ray
from standins.in_process import standing_in
from standins.manual import ROOT, page
from standins.plugin import environment_with_plugin

#: What differs from one run to the next: ids of runs, times, commits and durations.
VARYING = re.compile(
    r"\d{8}-\d{6}-[0-9a-f]{8}|\d{4}-\d\d-\d\d \d\d:\d\d(:\d\d)?|\b[0-9a-f]{10,12}\b|\d+\.\d+ ?s"
)
#: A slow machine prints this every half minute.
PROGRESS = re.compile(r"^\d+ of \d+ done.*\n", re.MULTILINE)
TRITON_WITH_POOL = DATA / "recordings/2026.4/memcheck.py_triton_past_end"
TRITON_WITHOUT_POOL = DATA / "recordings/2026.4/memcheck.py_triton_no_pool_print_3"
GIT_USER = {
    f"GIT_{role}_{part}": value
    for role in ("AUTHOR", "COMMITTER")
    for part, value in [("NAME", "Test"), ("EMAIL", "test@example.invalid")]
}


def matches(shown, printed):
    """A line of `...` stands for any number of lines."""
    shown, printed = (VARYING.sub("*", text) for text in (shown, PROGRESS.sub("", printed)))
    lines = (r"(?:.*\n)*?" if s == "..." else re.escape(s) + " *\n" for s in shown.splitlines())
    return re.fullmatch("".join(lines), printed) is not None


def parts():
    """The tutorial's start and its two paths, each of which begins in a checkout."""
    tutorial = page("docs/tutorial.md")
    first = tutorial.tokens.index(tutorial.section("the-pytest-path").tokens[0])
    second = tutorial.tokens.index(tutorial.section("the-c-path").tokens[0])
    return {
        "start": tutorial.tokens[:first],
        "pytest": tutorial.tokens[first:second],
        "C++": tutorial.tokens[second:],
    }


def steps(part):
    """Each command with its output and its exit code, which is 0 unless `echo $?` follows."""
    for token in parts()[part]:
        if token.info == "toml":
            yield f"printf %s {shlex.quote(token.content)} > cudasan.toml", "", 0
        elif token.info == "console":
            for each in re.split(r"^\$ (?!echo \$\?)", token.content, flags=re.MULTILINE)[1:]:
                shown, _, code = each.partition("$ echo $?\n")
                command, _, output = shown.partition("\n")
                yield command, output, int(code or 0)


def in_a_shell(command):
    if command.startswith("cd "):
        os.chdir(command.removeprefix("cd "))
        return 0, ""
    done = subprocess.run(
        command, shell=True, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    return done.returncode, done.stdout


def with_stand_ins(bench, command):
    program, *arguments = shlex.split(command)
    if program == "nvcc":
        zoo.build(bench, Path("zoo_gtest.cu").absolute())
        return 0, ""
    if program != "cudasan-batch":
        return in_a_shell(command)
    os.environ["STANDIN_GPUS"] = "0" if arguments == ["demo"] else "1"
    if arguments[0] == "submit":  # Or the batches would depend on this machine's cores.
        arguments.append("--procs-per-gpu=1")
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.redirect_stderr(output):
        return run_command(arguments), output.getvalue()


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """The working directory, with the one part of a checkout that the tutorial reads."""
    (tmp_path / "checkout").mkdir()
    (tmp_path / "checkout/tests").symlink_to(ROOT / "tests")
    monkeypatch.chdir(tmp_path / "checkout")
    return tmp_path / "checkout"


def follow(bench, part):
    """Run a part with the stand-ins, and return all that it has printed."""
    bench.env |= GIT_USER
    printed = ""
    with standing_in(bench), without_ray():
        for command, shown, expected in steps(part):
            code, output = with_stand_ins(bench, command)
            assert matches(shown, output), f"$ {command}\n{output}"
            assert code == expected, command
            printed += output
    assert printed
    return printed


@pytest.mark.parametrize("part", ["start", "C++"])
def test_the_tutorial_shows_what_the_commands_print(checkout, part):
    follow(Bench(checkout), part)


def test_the_pytest_path_and_the_readme_show_what_pytest_prints(checkout):
    bench = Bench(checkout)
    bench.write(".state/site/torch.py", "from standins.frameworks_torch import *\n")
    bench.env = environment_with_plugin(bench)
    bench.env["PYTHONPATH"] += f":{ROOT / 'tests'}"
    bench.env["TRITON_CACHE_DIR"] = str(bench.state / "triton")
    bench.env["STANDIN_OVERRUN"] = str(zoo.excerpt(bench, TRITON_WITHOUT_POOL, "Invalid"))
    printed = follow(bench, "pytest")
    (defect,) = page("README.md").blocks("text")
    assert matches(f"...\n{defect}...\n", printed)


def test_the_plain_sanitizer_missed_the_defect_of_the_readme():
    recorded = Path(f"{TRITON_WITH_POOL}.log").read_text()
    assert "1 passed" in recorded and "ERROR SUMMARY: 0 errors" in recorded
    assert "ERROR SUMMARY: 0 errors" in page("README.md").code


@pytest.mark.gpu
@pytest.mark.parametrize("part", ["start", "pytest", "C++"])
def test_the_tutorials_commands_exit_as_shown_on_a_gpu(checkout, part):
    if part == "pytest":
        pytest.importorskip("torch")
    bench = Bench(checkout, standins=False)
    bench.env = environment_with_plugin(bench) | GIT_USER
    with standing_in(bench):
        for command, _, expected in steps(part):
            code, output = in_a_shell(command)
            assert code == expected, f"$ {command}\n{output}"


@pytest.mark.parametrize("printed", ["a\n", "a\nb\nd\n", "x\na\nc\n", "a\nc\nd\n"])
def test_other_output_does_not_match(printed):
    assert matches("a\n...\nc\n", "a\nb\nb\nc\n")
    assert not matches("a\n...\nc\n", printed)
