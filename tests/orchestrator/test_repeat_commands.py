"""The commands that reports print are short, and run in any checkout."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from cudasan_batch.orchestrator.runs.command_line import absolute_command, relative_command
from cudasan_batch.workers.model.invocation import Invocation, Variable
from standins.bench import CLEAN, COMMAND, OVERRUN
from standins.commands import command_on, rows
from standins.in_process import sweep

FLAGS = "--tool=memcheck --leak-check=full"
SANITIZER = "/opt/cuda/bin/compute-sanitizer"
SHORT = "compute-sanitizer --tool=memcheck"


def run_in_a_copy(bench, line):
    """The project is moved, so that no path into the one that was swept can work."""
    copy = bench.path.with_name("other's copy")
    copy.mkdir()
    for path in set(bench.path.iterdir()) - {bench.state}:
        shutil.move(path, copy)
    bench.script(".state/bin/cudasan-batch", f'exec {shlex.join(COMMAND)} "$@"')
    env = {**bench.env, "CUDA_VISIBLE_DEVICES": "0"}
    return subprocess.run(
        line, shell=True, cwd=copy, env=env, capture_output=True, text=True
    ).stdout


def printed(bench):
    return re.search(r"  repeat  (.*)", command_on(bench, "summary")[0])[1]


def invocation(*arguments, directory="/r", env=None, **fields):
    return Invocation(
        directory=directory,
        variables=[Variable(name=name, value=value) for name, value in (env or {}).items()],
        sanitizer=SANITIZER,
        flags=FLAGS.split(),
        arguments=arguments,
        **fields,
    )


HOOK = 'PYTHONPATH="$(cudasan-batch --plugin-directory)"'
RELATIVE = [
    (invocation("/r/unit"), f"{SHORT} ./unit"),
    (
        invocation("/r/b/t/u", "/r/data", directory="/r/b"),
        f'(cd b && {SHORT} t/u "$OLDPWD"/data)',
    ),
    (invocation("/r2/u", env={"D": "/r/a:/rest"}), f'D="$PWD"/a:/rest {SHORT} /r2/u'),
    (invocation("/opt/env/bin/python", "-m", "pytest"), f"{SHORT} python -m pytest"),
    (invocation("/r/.venv/bin/python", "a $b"), f"{SHORT} .venv/bin/python 'a $b'"),
    (invocation("ctest", "-V", unset=["X"]), f"env -u X {SHORT} ctest -V"),
    (invocation("/r/u", env={"a.b": ""}), f"env a.b='' {SHORT} ./u"),
    (invocation("/r/u", left_to_ctest=["A", "b"]), f"{SHORT} ./u  # CTest also provides 'A b'"),
    (
        invocation("/r/u", env={"PYTHONPATH": "/r/src"}, needs_hook=True),
        f'{HOOK}:"$PWD"/src {SHORT} ./u',
    ),
    (
        invocation("env", "PYTHONPATH=/site/workers/python/hook", "/opt/env/bin/lit", "/r/test"),
        f"{SHORT} env {HOOK} lit test",
    ),
]


@pytest.mark.parametrize(("stored", "text"), RELATIVE)
def test_paths_into_the_repository_become_relative(stored, text):
    assert relative_command(stored, "/r", "invalid-access") == text


def test_a_leak_keeps_the_flag_that_finds_it():
    assert FLAGS in relative_command(invocation("/r/unit"), "/r", "leak")


@pytest.mark.parametrize("root", [None, "/"])
def test_without_a_root_a_command_stays_absolute(root):
    stored = invocation("/r/u", "a b", env={"D": "$x"}, unset=["X"])
    text = f"cd /r && env -u X D='$x' {SANITIZER} {FLAGS} /r/u 'a b'"
    assert relative_command(stored, root) == absolute_command(stored) == text


def test_a_program_is_repeated_in_another_checkout(bench):
    reads = 'sh cat "$DATA"'
    bench.gtest({"A.It's $x": reads, "A.Other": f"{OVERRUN}:other"}, "build/unit")
    bench.write("data/cue", f"{OVERRUN}\n")
    settings = f"[[suite]]\npath = 'build/unit'\ncwd = 'build'\nenv.DATA = '{bench.path}/data/cue'"
    sweep(bench, settings=settings, filter="A.It*")
    line = printed(bench)
    assert line.startswith('(cd build && DATA="$OLDPWD"/data/cue compute-sanitizer --tool=memcheck')
    assert line == rows(bench.store, "summary")[0]["repeat"]
    output = run_in_a_copy(bench, line)
    assert "zoo::write_past_end" in output and "A.Other" not in output


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_python_test_gets_the_variables_of_the_libraries_that_it_imports(bench, library):
    bench.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    start = "import os\nfrom . import memory\npooled = "
    bench.write("torch/__init__.py", f"{start}not any('PYTORCH' in name for name in os.environ)")
    allocator = "class cuda:\n malloc_async = 0\n def set_allocator(_): globals()['pooled'] = 0"
    bench.write("cupy/__init__.py", f"{start}True\n{allocator}")
    bench.write(f"{library}/memory.py", "")
    cue = f"b'{CLEAN}\\n' if getattr({library}, 'pooled', False) else b'{OVERRUN}\\n'"
    write = f"os.write(int(os.environ['STANDIN_FD']), {cue})"
    bench.write("test_a.py", f"import os, {library}\ndef test_a(): {write}")
    sweep(bench, "test_a.py", python=sys.executable)
    line = printed(bench)
    variables = {name.partition("_")[0] for name in re.findall(r"\b([A-Z_]+)=", line)}
    assert variables == {"torch": {"PYTORCH"}, "cupy": {"CUDASAN", "PYTHONPATH"}}[library]
    assert "/" not in line
    assert "zoo::write_past_end" in run_in_a_copy(bench, line)


@pytest.mark.parametrize(
    ("strings", "variable"), [(b"libc10.so", "PYTORCH_"), (b"GTEST_CUDF_RMM_MODE", "GTEST_CUDF_")]
)
def test_a_binary_gets_the_variables_of_the_libraries_that_it_holds(bench, strings, variable):
    suite = bench.gtest({"A.T": OVERRUN})
    suite.write_bytes(suite.read_bytes() + strings)
    sweep(bench, suite)
    assert re.match(rf"{variable}\w+=\S+ compute-sanitizer ", printed(bench))


def test_the_markdown_summary_repeats_each_defect_and_the_sweep(bench):
    bench.gtest({"A.T": OVERRUN, "B.T": CLEAN})
    bench.write("night.toml", "")
    arguments = shlex.split("suite --config night.toml --tool=memcheck --filter=A.* --timeout=90")
    command_on(bench, "submit", *arguments, "--markdown", "summary.md", code=1)
    repeat, again = re.findall(r"```sh\n(.*)\n```", (bench.path / "summary.md").read_text())
    assert repeat == "compute-sanitizer --tool=memcheck --padding=512 ./suite --gtest_filter=A.T"
    assert shlex.split(again) == ["cudasan-batch", "submit", *arguments]
