"""Findings that are not the user's to fix, and what the summary says of how a run was made."""

import subprocess
import textwrap
from dataclasses import replace

import pytest

from cudasan_batch.orchestrator.events import FindingSeen
from cudasan_batch.workers.model.finding import Frame, Severity
from cudasan_batch.workers.sanitizer.checks import Checks
from cudasan_batch.workers.sanitizer.flags import Sanitizer
from cudasan_batch.workers.sanitizer.identity import identify
from cudasan_batch.workers.sanitizer.messages import make_record
from cudasan_batch.workers.sanitizer.ownership import nvidia_library
from cudasan_batch.workers.sanitizer.rules import PRESETS
from standins import projects
from standins.bench import CLEAN, DATA, OVERRUN
from standins.commands import command, rows
from standins.in_process import sweep
from standins.launches import covered, launch
from standins.logs import prefixed

XLA_COPY = "stream_executor::gpu::CudaStream::Memcpy"
ODD_NAME = "A.it's \"é\\[1]*\x1b"


def called_from(*modules, message="Uninitialized __global__ memory read", device=()):
    host = tuple(Frame(module=f"/usr/lib/{each}") for each in modules)
    return make_record(Severity.ERROR, message, device, host, "")


def test_a_first_runs_suppressions_can_be_pasted(bench):
    recording = (DATA / "recordings/2025.3/memcheck.global_write.log").read_text()
    odd = bench.write("memcheck.odd.log", recording.replace("zoo.cu", 'z"o\\o\x7f.cu'))
    suite = bench.gtest({"A.Odd": f"@cuda now {odd.with_suffix('')}", "A.Leaks": "@cuda leak f"})
    assert sweep(bench, suite).code == 1
    assert "summary --suppressions" in command(bench.store, "summary")[0]
    pasted = command(bench.store, "summary", "--suppressions")[0]
    assert (pasted.count("[[suppress]]"), 'z\\"o' in pasted) == (2, True)
    assert sweep(bench, suite, settings="timeout = 60" + pasted).code == 0
    assert command(bench.store, "summary", "--suppressions")[0] == ""


def test_the_rule_that_show_offers_can_be_pasted(bench):
    suite = bench.gtest({ODD_NAME: "@cuda now memcheck.api_error"})
    (finding,) = sweep(bench, suite).findings
    shown = command(bench.store, "show", finding.fingerprint)[0]
    pasted = textwrap.dedent(shown.partition("on purpose\n")[2].partition("To suppress")[0])
    assert 'error = "cudaErrorInvalidValue"' in pasted
    swept = sweep(bench, suite, settings=pasted)
    assert (swept.code, swept.not_clean) == (0, {})


@pytest.mark.parametrize(
    ("record", "library"),
    [
        (called_from("libcuda.so.1", "libcublasLt.so.12", "app"), "libcublasLt"),
        (called_from("libcudart.so.13", "libcudnn_ops.so.9"), "libcudnn_ops"),
        (called_from("libcuda.so.1", "app", "libcublas.so.12"), None),
        (called_from("libcuda.so.1", "libcudf.so"), None),
        (called_from("libcufft.so.11", device=(Frame("callback", "mine.cu", 3),)), None),
        (called_from(), None),
    ],
)
def test_only_what_a_closed_library_does_itself_is_marked(record, library):
    assert nvidia_library(record) == library


def test_defects_in_closed_libraries_are_marked_and_one_rule_accepts_them(bench):
    closed = (DATA / "wild-logs/leaks-two-line-frames.log").read_text().split("========= \n")[0]
    own = (DATA / "recordings/2025.3/memcheck.global_write.log").read_text()
    log = bench.write("night.log", f"{closed}========= \n{own}")
    command(bench.store, "import", log, code=1)
    assert [each["nvidia_library"] for each in rows(bench.store, "summary")] == [None, "libcublas"]
    command(bench.store, "report", "--markdown", bench.path / "report.md")
    for text in command(bench.store, "summary")[0], (bench.path / "report.md").read_text():
        assert text.index("invalid-access") < text.index("open_backend") < text.index("libcublas")
    assert bench.latest("len(failing)", "runs") == [(2,)]
    config = bench.write("cudasan.toml", "[[suppress]]\nnvidia_library = '*'\nreason = 'theirs'")
    command(bench.store, "import", log, "--config", config, code=1)
    assert bench.latest("kind, suppressed_by", "findings") == [
        ("invalid-access", None),
        ("leak", "nvidia_library=*"),
    ]


@pytest.mark.parametrize(
    ("kernel", "libraries", "marked"),
    [
        ("csrgeam_windowBased_core", ["libcusparse.so.12"], "libcusparse"),
        ("cusparse::merge", ["libcusparse.so.12"], "libcusparse"),
        ("csrgeam_windowBased_core", ["libcusparse.so.12", "libmine.so"], None),
        ("csrgeam_windowBased_core", ["libmine.so"], None),
        ("csrgeam_windowBased", ["libcusparse.so.12"], None),
        ("cub::DeviceScanKernel", ["libcusparse.so.12"], None),
    ],
)
def test_a_race_is_marked_if_only_a_closed_library_holds_its_kernel(
    bench, kernel, libraries, marked
):
    source = """
        template <class T> void csrgeam_windowBased_core(T) {}
        template void csrgeam_windowBased_core(float);
        namespace cusparse { void merge(int) {} }
        namespace cub { void DeviceScanKernel(int) {} }
    """
    for name in libraries:
        build = ["g++", "-shared", bench.write("kernels.cc", source), "-o", name]
        subprocess.run(build, cwd=bench.path, check=True)
    recording = (DATA / "traps/racecheck.in_cusparse.log").read_text()
    bench.write("racecheck.race.log", recording.replace("csrgeam_windowBased_core", kernel))
    waits = "sh until [ -e seen ]; do sleep 0.05; done"
    bench.gtest({"A.Races": [f"@cuda now {bench.path}/racecheck.race", waits]})
    loaded = ":".join(f"./{name}" for name in libraries)
    settings = f"""
        suite = [{{ path = "suite", env = {{ LD_PRELOAD = "{loaded}" }} }}]
        suppress = [{{ nvidia_library = "*", reason = "theirs" }}]
    """

    def let_it_end(event):
        if isinstance(event, FindingSeen):
            bench.write("seen", "")

    swept = sweep(bench, settings=settings, tools=("racecheck",), until=let_it_end)
    assert [each.nvidia_library for each in swept.findings] == [marked]
    assert swept.code == (0 if marked else 1)


@pytest.mark.parametrize(("library", "silenced"), [("libnccl.so.2", True), ("libmine.so", False)])
def test_nccls_look_at_the_last_error_is_silenced(library, silenced):
    message = (
        "Program hit cudaErrorPeerAccessAlreadyEnabled (error 704) due to"
        ' "peer access is already enabled" on CUDA API call to cudaGetLastError.'
    )
    finding = identify(called_from(library, message=message))
    assert any(each.matches(finding) for each in PRESETS["nccl"]) == silenced


@pytest.mark.parametrize("coverage", [False, True])
@pytest.mark.parametrize(
    ("caller", "settings", "code"),
    [(XLA_COPY, "", 0), (XLA_COPY, "silence_presets = ['mpi']", 1), ("my::Stream::Memcpy", "", 1)],
)
def test_a_stream_ordered_race_in_xlas_own_copy_is_silenced(
    bench, caller, settings, code, coverage
):
    record = prefixed(
        "Use-after-free on allocation of size 4,356 bytes at 0x2a9a002c00",
        "    Address 0x2a9a002c00 is potentially accessed after it is free'd",
        "    Saved host backtrace up to driver entry point at error",
        f"        Host Frame: {caller}(void*, unsigned long) [0x1] in xla_cuda_plugin.so",
        "",
    )
    log = bench.write("memcheck.copy.log", record).with_suffix("")
    suite = bench.gtest({"A.T": [launch("scan"), f"@cuda now {log}"]})
    swept = covered(bench, suite, settings=settings, coverage=coverage)
    assert (swept.code, [row.kind for row in swept.findings]) == (code, ["stream-order"] * code)


def test_initcheck_gets_kernel_filters_only_if_it_tracks_filtered_kernels(bench):
    tools = ["memcheck", "initcheck"]
    swept = sweep(bench, bench.gtest({"A.T": CLEAN}), settings="kernels = ['k']", tools=tools)
    assert [row.tool for row in swept.rows if "kns=k" in row.sanitizer_args] == ["memcheck"]
    assert any("initcheck checked every kernel" in note for note in swept.run.notes)
    older = Sanitizer(("sanitizer",), "2026.3", {"tool": True, "launch-skip": True})
    newer = replace(
        older, options={**older.options, "initcheck-track-filtered-global-memory": True}
    )
    checks = Checks("initcheck", options=(("launch-skip", "2"),))
    assert ["--launch-skip=2" in each.flags(checks) for each in (older, newer)] == [False, True]


@pytest.mark.parametrize(
    ("strings", "settings", "library", "argument"),
    [
        (b"", "", None, False),
        (b"rmm_mode\0GTEST_CUDF_RMM_MODE", "", "cuDF", False),
        (b"rmm_mode\0GTEST_CUDF_RMM_MODE", "env.GTEST_CUDF_RMM_MODE = 'pool'", None, False),
        (b"rmm_mode\0cugraph", "", "cuGraph", True),
        (b"rmm_mode\0cugraph", "keep_pools = true", None, False),
    ],
)
def test_the_note_on_pools_is_true_of_the_suite(bench, strings, settings, library, argument):
    suite = bench.gtest({"A.T": [CLEAN, "sh cat /proc/$PPID/cmdline > arguments"]})
    suite.write_bytes(suite.read_bytes() + strings)
    notes = [note for note in sweep(bench, suite, settings=settings).run.notes if "Pool" in note]
    assert [f"off for {library} " in note for note in notes] == [True] * bool(library)
    assert ("--rmm_mode=cuda" in (bench.path / "arguments").read_text()) == argument


@pytest.mark.parametrize("args", ["", "memcheck.args = ['--size=small']"])
def test_a_repeat_keeps_what_the_settings_add_and_starts_one_sanitizer(bench, args):
    seen = f"sh echo $SEED $(tr '\\0' ' ' < /proc/$PPID/cmdline) > '{bench.path}/seen'"
    bench.gtest({"A.T": [seen, OVERRUN]}, "source/cub.test.a")
    listfile = "cub_test(cub.test.a)\nset_tests_properties(cub.test.a PROPERTIES ENVIRONMENT OWN=x)"
    build = projects.cub(bench, listfile)
    settings = f"{args}\n[[override]]\ntest = 'A.T'\nenv.SEED = 'seven'"
    (finding,) = sweep(bench, build, settings=settings).findings
    (bench.path / "seen").unlink()
    env = {**bench.env, "CUDA_VISIBLE_DEVICES": "0", "CCCL_TEST_MODE": "compute-sanitizer-memcheck"}
    subprocess.run(finding.command, shell=True, env=env, check=True, capture_output=True)
    words = (bench.path / "seen").read_text().split()
    assert (words[0], "--size=small" in words) == ("seven", bool(args))
    assert "OWN=x" not in finding.command
    assert finding.command.endswith("# CTest also provides 'OWN'") == bool(args)
