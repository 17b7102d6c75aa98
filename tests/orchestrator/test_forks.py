"""Python processes that are forked from one which has imported the GPU libraries."""

import json
import re
import sys

import pytest

from cudasan_batch.orchestrator import events
from cudasan_batch.workers.process.fork_server import ForkedProcess
from cudasan_batch.workers.python.forking import can_be_forked, packages_to_preload
from standins.bench import compiled
from standins.in_process import sweep
from standins.suites import CUDA_IN_PYTHON

PASSED = ("passed", "clean")
OVERRUN = 'cuda("now memcheck.global_write")'
#: It notes each time that it is really imported, and the variable that it then finds.
TORCH = """
import ctypes, os
MODE = os.environ.get("TORCH_MODE")
with open("imports", "a") as imports:
    imports.write("torch ")

def start_cuda():
    ctypes.CDLL({driver!r})
    os.write(int(os.environ["STANDIN_FD"]), b"@cuda\\n")
"""
USES_TORCH = "import torch; torch.start_cuda()"


@pytest.fixture(autouse=True)
def installed_torch(bench):
    (bench.state / "2026.4").touch()
    driver = compiled("libcuda.cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1")
    bench.write("site-packages/torch/__init__.py", TORCH.format(driver=str(driver)))
    bench.write("site-packages/torch/nn.py", "")
    bench.env["PYTHONPATH"] += f":{bench.path / 'site-packages'}"
    bench.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"


def scripts(bench, settings="", **bodies):
    """Return the settings for a suite of each script. They run in any order."""
    for name, body in bodies.items():
        bench.write(f"{name}.py", f"{CUDA_IN_PYTHON}ran({name!r})\n{body}\n")
        command = json.dumps([sys.executable, f"{name}.py", "an argument"])
        settings += f"\n[[suite]]\nname = '{name}'\ncommand = {command}\n"
    return settings


def imports(bench):
    return (bench.path / "imports").read_text().count("torch")


def runs(bench):
    return "".join(line.split()[1] for line in (bench.path / "ran").read_text().splitlines())


def test_scripts_share_one_import_and_each_has_its_own_result(bench):
    settings = scripts(
        bench,
        a=f'{USES_TORCH}; cuda("now racecheck.race_read_write")',
        b=f"{USES_TORCH}; torch.spoiled = True",
        c=f"{USES_TORCH}; assert not hasattr(torch, 'spoiled')",
        d=f"{USES_TORCH}; raise SystemExit(3)",
    )
    swept = sweep(bench, settings=settings, tools=("synccheck",))
    assert swept.not_clean == {"d": ("failed", "clean")}
    assert (imports(bench), sorted(runs(bench))) == (
        2,
        list("abcddd"),
    )
    assert not bench.test_processes()


def test_a_fault_in_one_script_leaves_the_next_one_checked(bench):
    other = 'cuda("now memcheck.global_write:other")'
    settings = scripts(bench, a=f"{USES_TORCH}; {OVERRUN}", b=f"{USES_TORCH}; {other}")
    swept = sweep(bench, settings=settings)
    found = {(row.test, row.function, row.after_fault) for row in swept.findings}
    assert found == {("a", "zoo::write_past_end", None), ("b", "other", None)}
    assert all("cudaMallocAsync" in row.command for row in swept.findings)


SEES = """
import json, sys, __main__
had_torch = "torch" in sys.modules
import torch.nn
torch.start_cuda()
seen = [sys.argv, sys.orig_argv[1:], sys.path, __file__, __name__, __spec__, had_torch]
seen += [vars(__main__) is globals(), sorted(globals()), torch.__file__, os.getcwd()]
start = "forked" if "cudasan_fork_server" in open("/proc/self/cmdline").read() else "plain"
atexit.register(lambda: json.dump(seen, open(start, "w")))
"""


def test_a_forked_script_sees_what_it_sees_after_a_plain_start(bench):
    assert sweep(bench, settings=scripts(bench, a=SEES)).code == 0
    (bench.state / "2026.4").unlink()  # No earlier release is known to check a forked process.
    assert sweep(bench).code == 0
    assert (bench.path / "forked").read_text() == (bench.path / "plain").read_text()


STARTS_A_THREAD = "import _thread, time; _thread.start_new_thread(time.sleep, (600,))"


@pytest.mark.parametrize(
    "in_import", [STARTS_A_THREAD, "gpu = open('nvidiactl', 'w')"], ids=["a thread", "CUDA"]
)
def test_no_fork_follows_an_import_that_has_started_something(bench, in_import):
    torch = bench.path / "site-packages/torch/__init__.py"
    torch.write_text(f"{torch.read_text()}\nIMPORTED_BY = os.getpid()\n{in_import}\n")
    body = f"{USES_TORCH}; assert torch.IMPORTED_BY == os.getpid()"
    swept = sweep(bench, settings=scripts(bench, a=body, b=body))
    assert (swept.code, sorted(runs(bench)), imports(bench)) == (0, ["a", "b"], 3)


@pytest.mark.parametrize(
    "before_import",
    ["os.environ['TORCH_MODE'] = 'own'", "import sys; sys.path.insert(0, 'vendored')"],
    ids=["a variable", "another copy"],
)
def test_a_script_that_prepares_its_import_gets_a_plain_start(bench, before_import):
    installed = (bench.path / "site-packages/torch/__init__.py").read_text()
    bench.write("vendored/torch/__init__.py", f"{installed}\nMODE = 'own'")
    body = f"{before_import}\n{USES_TORCH}; assert torch.MODE == 'own'"
    swept = sweep(bench, settings=scripts(bench, a=body))
    assert (swept.code, swept.verdicts, swept.rows[0].flaky) == (0, {"a": PASSED}, False)


def with_first_line(bench, line):
    torch = bench.path / "site-packages/torch/__init__.py"
    torch.write_text(f"{line}\n{torch.read_text()}")


def passes_at_once(swept):
    return set(swept.verdicts.values()) == {PASSED} and len(swept.batches) == len(swept.rows)


def test_a_library_comes_whole_although_another_library_imported_it_or_its_modules_first(bench):
    bench.write("site-packages/arrays.py", "")
    bench.write("site-packages/triton/__init__.py", "import arrays\njit = True")
    with_first_line(bench, "import arrays, triton")
    body = f"import sys, triton\nassert triton.jit and 'arrays' in sys.modules\n{USES_TORCH}"
    assert passes_at_once(sweep(bench, settings=scripts(bench, a=body)))


def test_a_module_that_a_script_has_replaced_is_the_one_that_its_library_gets(bench):
    bench.write("site-packages/arrays.py", "")
    with_first_line(bench, "import arrays")
    body = f"import sys; sys.modules['arrays'] = os\n{USES_TORCH}; assert torch.arrays is os"
    swept = sweep(bench, settings=scripts(bench, a=body))
    assert [each.outcome for each in swept.rows[0].tries] == ["passed"]


def test_a_script_finds_a_directory_that_was_made_after_the_server_started(bench):
    bench.env["PYTHONPATH"] += f":{bench.path / 'generated'}"
    makes = "os.mkdir('generated'); open('generated/kernels.py', 'w')"
    body = f"{USES_TORCH}\nif os.path.exists('generated'): import kernels\nelse: {makes}"
    settings = scripts(bench, a=body, b=body)
    assert passes_at_once(sweep(bench, settings=settings))


@pytest.mark.parametrize(
    ("fails_if", "outcome"),
    [("torch.IMPORTED_BY != os.getpid()", "passed"), ("is_sanitized", "failed")],
    ids=["forked", "sanitized"],
)
def test_a_failure_that_may_be_the_forks_doing_gets_a_plain_start(bench, fails_if, outcome):
    with_first_line(bench, "import os; IMPORTED_BY = os.getpid()")
    body = f"""import torch
is_sanitized = "STANDIN_FD" in os.environ
is_sanitized and torch.start_cuda()
assert not {fails_if}"""
    (row,) = sweep(bench, settings=scripts(bench, a=body), tools=("synccheck",)).rows
    assert (row.outcome, row.flaky, row.tries[-1].conditions) == (outcome, False, ["no-fork"])


CHILD_SETS_A_VARIABLE = """
import multiprocessing

def child():
    os.environ["RANK"] = "0"
    import torch

def test_a():
    cuda()
    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    process.join()
    assert process.exitcode == 0
"""


def test_a_test_whose_child_needs_a_plain_start_is_not_flaky(bench, monkeypatch):
    bench.write("test_it.py", CUDA_IN_PYTHON + CHILD_SETS_A_VARIABLE)
    read = ForkedProcess.read

    def read_on_a_busy_machine(process, wait):
        """The test has failed by the time that the worker reads of its child's refusal."""
        output = b""
        while not process.is_over:
            output += read(process, 0.1) or b""
        return output

    monkeypatch.setattr(ForkedProcess, "read", read_on_a_busy_machine)
    (row,) = sweep(bench, "test_it.py").rows
    assert (row.outcome, row.flaky) == ("passed", False)


def test_a_traceback_starts_in_the_script(bench):
    swept = sweep(bench, settings=scripts(bench, a=f"{USES_TORCH}; {OVERRUN}; 1 / 0"))
    assert swept.rows[0].outcome == "failed"
    assert re.findall(r'File ".*/(.*)", line', swept.log("a")) == ["a.py"]


def test_a_variable_that_is_set_after_the_import_does_not_matter(bench):
    body = f"{USES_TORCH}; os.environ['TORCH_MODE'] = 'late'; import torch.nn"
    assert sweep(bench, settings=scripts(bench, a=body, b=body)).code == 0
    assert imports(bench) == 1


def test_a_script_that_never_uses_cuda_is_not_taken_for_clean(bench):
    swept = sweep(bench, settings=scripts(bench, a=USES_TORCH, b="import torch"))
    assert swept.verdicts == {"a": PASSED, "b": ("passed", "no-cuda")}


@pytest.mark.parametrize(
    ("body", "outcome"),
    [
        ("import subprocess; subprocess.call(['setsid', 'sleep', '600'])", "timeout"),
        ("os.kill(os.getpid(), 11)", "crashed"),
        ("os.kill(os.getppid(), 9)", "crashed"),
    ],
    ids=["hangs", "crashes", "kills the server"],
)
def test_a_script_that_ends_badly_costs_no_other_its_result(bench, body, outcome):
    settings = scripts(bench, a=f"{USES_TORCH}; {body}", b=USES_TORCH)
    swept = sweep(bench, settings=settings, timeout=1)
    assert swept.verdicts == {"a": (outcome, "unchecked"), "b": PASSED}
    assert not bench.test_processes()


def test_a_stop_ends_the_forked_process_and_its_server(bench):
    settings = scripts(bench, a=f"{USES_TORCH}; {OVERRUN}; time.sleep(600)")
    swept = sweep(bench, settings=settings, until=lambda each: isinstance(each, events.FindingSeen))
    assert (swept.run.status, len(swept.findings)) == ("interrupted", 1)
    assert not bench.test_processes()


def test_a_record_that_the_sanitizer_counted_and_never_printed_keeps_the_run_from_passing(bench):
    swept = sweep(bench, settings=scripts(bench, a=f'{USES_TORCH}; cuda("unprinted")'))
    assert (swept.code, swept.verdicts) == (3, {"a": PASSED})
    assert "counted 1 record and printed 0" in swept.run.problems[0]


def test_isolated_tests_and_a_replaced_process_share_one_import(bench):
    tests = "def test_a(): torch.start_cuda()\ndef test_b(): torch.start_cuda(); time.sleep(600)\n"
    bench.write("test_it.py", f"{CUDA_IN_PYTHON}import torch\n{tests}def test_c(): test_a()\n")
    swept = sweep(bench, "test_it.py", isolate=True, timeout=1)
    assert swept.not_clean == {"test_it.py::test_b": ("timeout", "unchecked")}
    assert imports(bench) == 2  # The listing has one too.


def test_the_first_processes_import_their_libraries_while_the_suite_is_listed(bench):
    waits = "while open('imports').read().count('torch') < 3: time.sleep(0.01)"
    tests = "".join(f"def test_{number}(): torch.start_cuda()\n" for number in range(8))
    bench.write("tests/test_it.py", f"{CUDA_IN_PYTHON}import torch\n{waits}\n{tests}")
    assert sweep(bench, "tests", procs_per_gpu=2).code == 0
    assert imports(bench) == 3


@pytest.mark.parametrize(
    ("command", "forks"),
    [
        ("python3.12 a.py -x", True),
        ("/venv/bin/python -m pytest", True),
        ("python -O a.py", False),
        ("python -c pass", False),
        ("python missing.py", False),
        ("python", False),
        ("mpirun -n 2 python a.py", False),
    ],
)
def test_only_a_script_or_a_module_is_forked(bench, command, forks):
    bench.write("a.py", "")
    assert can_be_forked(command.split(), str(bench.path)) is forks


@pytest.mark.parametrize(
    ("source", "packages"),
    [
        ("import triton.language as tl\r\nimport os, torch\r\n", ("torch", "triton")),
        ("def test():\n    from cupy import testing", ("cupy",)),
        ("import torchvision\n# import torch\nimport jax", ()),
    ],
)
def test_the_libraries_that_a_file_imports_are_preloaded(bench, source, packages):
    assert packages_to_preload([str(bench.write("a.py", source)), "gone.py"]) == packages
