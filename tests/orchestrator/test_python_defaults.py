"""The defaults for Python suites find more, and never report what the sweep itself caused."""

import textwrap

import pytest

from cudasan_batch.orchestrator import events
from cudasan_batch.workers.process import clock
from standins.bench import OVERRUN, RACE
from standins.in_process import resume, sweep
from standins.logs import prefixed

TORCH = "import os\nfrom . import memory\n"
HEADER = """\
import os, time
import pytest, torch

def cue(text):
    os.write(int(os.environ["STANDIN_FD"]), f"{text}\\n".encode())

def allocator():
    if os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING"):
        return "uncached"
    return "async" if "Async" in os.environ.get("PYTORCH_CUDA_ALLOC_CONF", "") else "pool"

def test_first():
    cue("@cuda")
"""


def python_suite(bench, source=""):
    (bench.state / "2026.4").touch()
    bench.write("torch/__init__.py", TORCH)
    bench.write("torch/memory.py", "")
    return bench.write("test_it.py", HEADER + textwrap.dedent(source))


def swept_with(bench, body, **flags):
    source = f"def test_it():\n{textwrap.indent(textwrap.dedent(body), '    ')}\n"
    swept = sweep(bench, python_suite(bench, source), **flags)
    return swept, swept.results["test_it.py::test_it"]


def conditions_of(row):
    return [(each.outcome, *each.conditions) for each in row.tries]


def test_python_gets_a_row_of_padding_and_cpp_does_not(bench):
    swept = sweep(bench, python_suite(bench), bench.gtest({"A.T": "@cuda"}))
    flags = {row.suite: row.sanitizer_args.split() for row in swept.rows}
    assert "--padding=1048576" in flags["test_it.py"] and "--padding=512" in flags["suite"]
    for each in flags.values():
        assert {"--check-tensor-ops=yes", "--track-stream-ordered-races=all"} <= set(each)


def test_an_early_use_that_only_our_allocator_has_is_no_defect(bench):
    swept, row = swept_with(bench, 'cue("@cuda early")', settings="fail_on_flaky = true")
    assert (swept.code, swept.findings, swept.not_clean, row.complete) == (0, [], {}, True)
    assert "--track-stream-ordered-races=use-after-free" in row.sanitizer_args
    assert conditions_of(row) == [
        ("passed", "no-allocation-order", "pools-kept"),
        ("passed", "no-allocation-order"),
    ]
    assert any("before its allocation" in note for note in swept.run.notes)


def test_an_overrun_behind_such_an_early_use_is_found(bench):
    swept, _ = swept_with(bench, f'cue("@cuda early")\nif allocator() != "pool": cue("{OVERRUN}")')
    assert swept.attributed == {("test_it.py::test_it", "invalid-access", "confirmed")}


@pytest.mark.parametrize(
    ("cue", "inherited"),
    [("early own", {}), ("early", {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"})],
    ids=["its own code allocates in stream order", "its own environment chooses that"],
)
def test_an_early_use_of_the_projects_own_allocation_is_a_defect(bench, cue, inherited):
    bench.env |= inherited
    swept, _ = swept_with(bench, f'cue("@cuda {cue}")')
    assert (swept.code, swept.attributed) == (
        1,
        {("test_it.py::test_it", "stream-order", "confirmed")},
    )


def test_an_early_use_in_cpp_is_a_defect_at_once(bench):
    swept = sweep(bench, bench.gtest({"A.T": "@cuda early own"}))
    assert [row.kind for row in swept.findings] == ["stream-order"]
    assert conditions_of(swept.rows[0]) == [("passed",), ("passed", "past-faults")]


def test_a_suite_full_of_early_uses_does_not_pay_for_each(bench):
    source = """
        @pytest.mark.parametrize("n", range(30))
        def test_it(n):
            cue("@cuda early")
    """
    swept = sweep(bench, python_suite(bench, source))
    assert (swept.code, swept.not_clean, len(swept.rows)) == (0, {}, 31)
    assert len(swept.batches) < 15


@pytest.mark.parametrize("ending", ["assert False", "pytest.skip('no memory')", "pass"])
def test_a_test_that_lacks_memory_only_for_our_padding_gets_less(bench, ending):
    body = f"""
        cue("@cuda large")
        if b"--padding=512" not in open(f"/proc/{{os.getppid()}}/cmdline", "rb").read():
            {ending}
    """
    swept, row = swept_with(bench, body, settings="fail_on_flaky = true")
    assert (swept.code, swept.not_clean, swept.findings) == (0, {}, [])
    assert conditions_of(row) == [("passed", "small-padding")]
    assert "--padding=1048576" in swept.results["test_it.py::test_first"].sanitizer_args


def test_stated_padding_is_never_lowered(bench):
    body = 'cue("@cuda large")\nassert False'
    swept, row = swept_with(bench, body, sanitizer_args=["--padding=4096"])
    assert (swept.code, row.outcome) == (1, "failed") and "--padding=4096" in row.sanitizer_args


def test_a_sanitizer_that_lacks_memory_is_made_to_synchronize(bench):
    (bench.state / "2026.4").touch()
    swept = sweep(bench, bench.gtest({"A.Greedy": "@cuda greedy"}))
    assert (swept.code, swept.not_clean) == (0, {})
    assert "--force-synchronization-limit=1" in swept.rows[0].sanitizer_args


@pytest.mark.parametrize(
    ("tool", "release", "expected"),
    [
        ("memcheck", "2026.4", "async"),
        ("initcheck", "2026.4", "async"),
        ("initcheck", "2025.3", "uncached"),
        ("racecheck", "2026.4", "pool"),
        ("synccheck", "2026.4", "pool"),
    ],
)
def test_pools_are_off_only_for_the_tools_that_gain(bench, tool, release, expected):
    suite = python_suite(bench, "def test_it(): open('seen', 'w').write(allocator())")
    if release != "2026.4":
        (bench.state / "2026.4").unlink()
    assert sweep(bench, suite, tools=[tool]).code == 0
    assert (bench.path / "seen").read_text() == expected


def test_a_test_that_shares_a_tensor_is_checked_in_full_under_the_other_allocator(bench):
    body = """
        cue("@cuda")
        if allocator() == "async":
            assert False, "cudaMallocAsync does not yet support shareIpcHandle"
    """
    swept, row = swept_with(bench, body, settings="fail_on_flaky = true")
    assert (swept.code, row.outcome, row.complete, row.needs_pools) == (0, "passed", True, False)
    assert conditions_of(row)[-2:] == [("passed", "pools-kept"), ("passed", "other-allocator")]


def test_an_overrun_in_such_a_test_is_found(bench):
    body = f'assert allocator() != "async"\nif allocator() == "uncached": cue("{OVERRUN}")'
    swept, _ = swept_with(bench, body)
    (finding,) = swept.findings
    assert swept.code == 1 and "PYTORCH_NO_CUDA_MEMORY_CACHING=1" in finding.command


def test_an_api_error_that_only_our_allocators_cause_is_no_defect(bench):
    record = prefixed(
        'Program hit cudaErrorStreamCaptureUnsupported (error 900) due to "operation not permitted'
        ' when stream is capturing" on CUDA API call to cudaMalloc.',
        "    Saved host backtrace up to driver entry point at error",
        "        Host Frame: capture() [0x1] in app.so",
        "",
    )
    log = bench.write("memcheck.capture.log", record).with_suffix("")
    bench.env["CUE"] = f"@cuda now {log}"  # pytest prints the source of a test that fails.
    body = 'cue("@cuda")\nif allocator() != "pool":\n    cue(os.environ["CUE"])\n    assert False'
    swept, row = swept_with(bench, body)
    assert (swept.code, swept.findings, row.needs_pools, row.flaky) == (0, [], True, False)


@pytest.mark.parametrize(
    ("tool", "settings", "left_out"),
    [
        ("racecheck", "", True),
        ("synccheck", "", True),
        ("racecheck", "library_kernels = true", False),
        ("racecheck", "kernels = ['gemm']", False),
        ("memcheck", "", False),
        ("initcheck", "", False),
    ],
)
def test_libraries_kernels_are_left_out_only_where_that_is_said(bench, tool, settings, left_out):
    swept = sweep(bench, python_suite(bench), tools=[tool], settings=settings)
    assert ("--kernel-name-exclude=regex=" in swept.rows[0].sanitizer_args) == left_out
    assert any("library_kernels = true" in note for note in swept.run.notes) == left_out


def test_a_repeat_command_has_no_filters_for_libraries(bench):
    swept, _ = swept_with(bench, f'cue("{RACE}")', tools=["racecheck"])
    assert "--kernel-name-exclude" not in swept.findings[0].command


def test_nothing_is_left_out_where_the_projects_own_kernels_might_be(bench):
    """Without our hook, nothing tells which libraries a process has loaded."""
    python_suite(bench)
    bench.write("run.py", "print('@cuda')")
    swept = sweep(bench, "python -I run.py", tools=["racecheck"])
    (row,) = swept.rows
    assert (swept.code, row.complete) == (0, True) and "exclude" not in row.sanitizer_args
    assert conditions_of(row) == [("passed",), ("passed", "library-kernels")]


@pytest.mark.parametrize(("procs", "kinds"), [(1, ["barrier"]), (2, [])])
def test_a_deadlock_counts_only_on_a_gpu_that_the_test_has_to_itself(bench, procs, kinds):
    (bench.state / "2026.4").touch()
    record = prefixed(
        "Deadlock detected in Cuda::barrier wait called by threads starting at (0,0,0) in block"
        " (0,0,0), (active mask: 0xffffffff), barrier address: 0x0 at wait+0x1190 in app.cu:98",
        "",
    )
    log = bench.write("racecheck.deadlock.log", record).with_suffix("")
    # Sharing the GPU accounts for one report, and blocking launches for another.
    slow_twice = f"sh (mkdir once || mkdir twice) 2>/dev/null || exit 0; echo '@cuda now {log}'"
    cases = {"A.Slow": ["@cuda", slow_twice], "A.Other": "@cuda"}
    flags = {"tools": ["racecheck"], "isolate": True, "timeout": 100}
    swept = sweep(bench, bench.gtest(cases), procs_per_gpu=procs, **flags)
    assert [row.kind for row in swept.findings] == kinds
    assert "--racecheck-deadlock-timeout=50000" in swept.rows[0].sanitizer_args


def test_fewer_configurations_leave_results_incomplete_also_after_a_resume(bench):
    source = """
        def test_tunes():
            import cudasan_report
            assert os.environ["CUDASAN_AUTOTUNE"].startswith("2:")
            cudasan_report.note("configs-left-out", "Triton")
            cue("@cuda")

        def test_last():
            cue("@cuda")
    """

    def tuned(event):
        return isinstance(event, events.TestsDecided) and "test_it.py::test_tunes" in event.tests

    suite = python_suite(bench, source)
    flags = {"settings": "autotune_configs = 2", "isolate": True}
    stopped = sweep(bench, suite, until=tuned, **flags)
    assert stopped.code == 130
    swept = resume(bench)
    assert [row.test for row in swept.rows if not row.conclusive] == ["test_it.py::test_tunes"]
    assert swept.code == 0 and any("autotune configurations" in note for note in swept.run.notes)


def test_a_try_past_a_fault_ends_soon_after_its_last_record(bench, monkeypatch):
    monkeypatch.setattr(clock, "QUIET_SECONDS_PAST_A_FAULT", 0.5)
    sanitizer = "/proc/$(cut -d' ' -f4 /proc/$PPID/stat)/cmdline"
    spins = f"sh if grep -q destroy-on-device-error {sanitizer}; then sleep 600; fi"
    swept = sweep(bench, bench.gtest({"A.Spins": [OVERRUN, spins]}), timeout=600)
    (row,) = swept.rows
    assert (swept.code, row.checked, row.flaky) == (1, True, False)
    assert "no new record" in row.tries[-1].message
