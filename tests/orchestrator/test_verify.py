"""`verify` reruns a defect's tests, and says "gone" only on evidence."""

import json
import re
import shutil
import sys
from unittest.mock import patch

import pytest

from cudasan_batch.orchestrator.fix.request import checks_for_defect
from cudasan_batch.orchestrator.fix.verify import usual_tries
from cudasan_batch.orchestrator.runs import sweep as sweeps
from cudasan_batch.queries.read.reruns import DefectInSuite
from cudasan_batch.queries.store.records import Attribution, FindingRow, RunRow
from cudasan_batch.queries.store.writer import utc_now
from cudasan_batch.workers.model.finding import Frame
from cudasan_batch.workers.model.invocation import Invocation, Variable
from cudasan_batch.workers.model.note import Note, NoteKind
from cudasan_batch.workers.sanitizer.checks import Checks
from cudasan_batch.workers.sanitizer.flags import parse_options
from standins.bench import CLEAN, DATA, OVERRUN, RACE, Bench
from standins.built_project import OVERRUNS, SOUND, BuiltProject
from standins.commands import command_on, rows
from standins.in_process import NVML, sweep
from standins.suites import ctest_directory

GONE, STILL_THERE, CANNOT_TELL = 0, 1, 3
API_ERROR, LEAK = "@cuda now memcheck.api_error", "@cuda leak make_buffer"


def verify(bench, fingerprint, code, *arguments):
    output = command_on(bench, "verify", fingerprint, *arguments, "--format", "json", code=code)[0]
    return json.loads(output)[0]


def found(bench, cases, **flags):
    return sweep(bench, bench.gtest(cases), **flags).findings[0].fingerprint


def colleague(bench):
    """A copy of the project and its store at another path."""
    other = Bench(bench.path.parent / "other's copy")
    ignored = shutil.ignore_patterns(".state")
    shutil.copytree(bench.path, other.path, symlinks=True, dirs_exist_ok=True, ignore=ignored)
    return other


def test_each_answer_from_a_real_build_in_another_checkout(bench):
    project = BuiltProject(bench)
    project.commit(OVERRUNS)
    fingerprint = project.sweep()
    copy = BuiltProject(colleague(bench))
    before = rows(copy.bench.store, "sql", "FROM defects"), rows(copy.bench.store, "runs")

    output = command_on(copy.bench, "verify", fingerprint[:6], code=STILL_THERE)[0]
    assert output.startswith(f"Still there: {fingerprint}, invalid-access in zoo::write_past_end")
    assert "fills (unit), on try 1 of 1" in output

    copy.write(SOUND)  # The checkout that was swept still has the defect.
    copy.build()
    output = command_on(copy.bench, "verify", fingerprint, code=GONE)[0]
    assert "1 test of unit (build/unit) under memcheck, in 1 try" in output

    copy.write(SOUND, tests=["other"])
    copy.build()
    output = command_on(copy.bench, "verify", fingerprint, code=CANNOT_TELL)[0]
    assert output.splitlines()[1:] == ["  unit has no test fills"]

    shutil.rmtree(copy.bench.path / "build")
    assert "build it" in verify(copy.bench, fingerprint, CANNOT_TELL)["reasons"][0]
    assert (rows(copy.bench.store, "sql", "FROM defects"), rows(copy.bench.store, "runs")) == before


def test_a_test_that_may_not_have_reached_the_defect_proves_nothing(bench):
    today = {
        "A.Crashes": [CLEAN, "segv"],
        "A.Fails": [CLEAN, "fail"],
        "A.Fixed": CLEAN,
        "A.Idle": [],
        "A.Renamed": f"{RACE}:renamed",
        "A.Skips": "skip",
    }
    fingerprint = found(bench, dict.fromkeys(today, RACE), tools=("racecheck",))
    bench.gtest(today)
    reasons = verify(bench, fingerprint, CANNOT_TELL, "--repeat", 1)["reasons"]
    assert [re.split("[:,]| in ", reason)[0] for reason in reasons] == [
        "A.Crashes was unchecked",
        "A.Fails failed",
        "A.Idle made no CUDA call",
        "A.Skips was skipped",
        "there is a new race",
    ]


def test_a_machine_that_cannot_check_cannot_tell(bench):
    fingerprint = found(bench, {"A.T": OVERRUN})
    blind = bench.write(".state/GPU-00-standin.blind", "")
    assert "canary" in verify(bench, fingerprint, CANNOT_TELL)["reasons"][0]
    blind.unlink()
    with patch.object(NVML, "nvmlDeviceGetName", lambda _: "NVIDIA L4"):
        bench.gtest({"A.T": CLEAN})
        assert "this is NVIDIA L4" in verify(bench, fingerprint, CANNOT_TELL)["reasons"][0]
        assert "H100" in command_on(bench, "verify", fingerprint, "--any-gpu")[0].splitlines()[-1]
    bench.env["STANDIN_GPUS"] = "0"
    assert verify(bench, fingerprint, CANNOT_TELL)["tries"] == 0


@pytest.mark.parametrize(
    ("cue", "settings"),
    [
        (
            "@cuda edge memcheck.global_write",
            """sanitizer_args = ['--padding=0']
            suppress = [{kind = '*', reason = 'r'}]
            expect = [{test = 'A.T', kind = 'invalid-access', reason = 'r'}]""",
        ),
        (API_ERROR, "[[silence]]\ncall = '*'"),
        (LEAK, "leak_check = false"),
    ],
)
def test_settings_that_hide_a_defect_do_not_fix_it(bench, cue, settings):
    fingerprint = found(bench, {"A.T": cue})
    bench.write("cudasan.toml", settings)
    verify(bench, fingerprint, STILL_THERE)


def stored(flags="", *, kind="invalid-access", tool="memcheck", env=None, argv=(), notes=(), **row):
    """A defect as the store has it. `flags=None` stands for an imported one."""
    invocation = Invocation(
        directory="/r",
        variables=[Variable(name=name, value=value) for name, value in (env or {}).items()],
        sanitizer="compute-sanitizer",
        flags=[f"--tool={tool}", *(flags or "").split()],
        arguments=["unit", *argv],
    )
    finding = FindingRow(
        tool=tool,
        suite="unit",
        test="A.T",
        fingerprint="f",
        fingerprint_version=2,
        kind=kind,
        severity="error",
        message="m",
        attribution=Attribution.CONFIRMED,
        invocation=None if flags is None else invocation,
        **row,
    )
    return DefectInSuite(RunRow(started_at=utc_now(), remarks=notes), [finding], {"f"})


PAST_FAULTS = "--destroy-on-device-error=kernel"
ORDER = "--track-stream-ordered-races"
#: The kind, the flags that found it, today's stated flags, and what is then stated in Python.
OPTIONS = {
    "our defaults": ("leak", f"--padding=1048576 {ORDER}=all --check-tensor-ops=yes", "", ""),
    "our small padding": ("invalid-access", "--padding=512", "--padding=0", ""),
    "the user's padding": ("invalid-access", "--padding=4194304", "", "--padding=4194304"),
    "a try's conditions": (
        "invalid-access",
        f"{PAST_FAULTS} --force-synchronization-limit=1 {ORDER}=use-after-free",
        "",
        "",
    ),
    "a time-out of ours": ("race", "--racecheck-deadlock-timeout=450000", "", ""),
    "what helps a test to run": ("invalid-access", "", f"{ORDER}=no", f"{ORDER}=no"),
    "the check that found it": ("stream-order", f"{ORDER}=all", f"{ORDER}=no", ""),
    "more than the default": ("leak", "--leak-check=full", "--leak-check=no", "--leak-check=full"),
    "today's filter": ("race", "--kernel-name=kns=a", "--launch-skip=9", "--kernel-name=kns=a"),
    "an import": ("leak", None, "--launch-skip=9 --padding=64", "--padding=64 --leak-check=full"),
}


@pytest.mark.parametrize("case", OPTIONS)
def test_flags_are_repeated_unless_the_default_checks_as_much(case):
    kind, then, now, expected = OPTIONS[case]
    today = Checks("memcheck", python=True, options=parse_options(now.split()))
    assert checks_for_defect(today, stored(then, kind=kind)).options == parse_options(
        expected.split()
    )


@pytest.mark.parametrize(
    ("then", "keeps_pools"),
    [
        ({}, True),
        ({"env": {"CUDASAN_LINE_NUMBERS": "1"}}, True),
        ({"env": {"PYTORCH_CUDA_ALLOC_CONF": "a:b,backend:cudaMallocAsync"}}, False),
        ({"env": {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}}, False),
        ({"argv": ["--rmm_mode=cuda"]}, False),
    ],
)
def test_pools_that_were_off_stay_off_and_every_configuration_is_launched(then, keeps_pools):
    checks = checks_for_defect(Checks("memcheck", keep_pools=True, autotune="2"), stored(**then))
    assert (checks.keep_pools, checks.autotune) == (keeps_pools, "all")


LEFT_OUT = [Note(NoteKind.LIBRARY_KERNELS_LEFT_OUT, names=["racecheck"])]


@pytest.mark.parametrize(
    ("notes", "caller", "checked"),
    [
        (LEFT_OUT, "libmine.so", False),
        (LEFT_OUT, "libcublas.so.12", True),
        ([], "libmine.so", True),
    ],
)
def test_library_kernels_are_checked_if_the_defect_may_be_in_one(notes, caller, checked):
    stacks = {"device_stack": [Frame("kernel")], "host_stack": [Frame(module=caller)]}
    defect = stored(kind="race", tool="racecheck", notes=notes, **stacks)
    assert checks_for_defect(Checks("racecheck", python=True), defect).library_kernels is checked


def torch_test(bench, body):
    """Write a test of a stand-in PyTorch, whose `pooled` tells whether its pool is on."""
    bench.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    pooled = "'Async' not in os.environ.get('PYTORCH_CUDA_ALLOC_CONF', '')"
    bench.write("torch/__init__.py", f"import os\nfrom . import memory\npooled = {pooled}")
    bench.write("torch/memory.py", "")
    cue = "def cue(text): os.write(int(os.environ['STANDIN_FD']), f'{text}\\n'.encode())"
    return bench.write("test_a.py", f"import os, torch\n{cue}\ndef test_a(): {body}")


def test_a_pool_that_hides_a_defect_does_not_fix_it(bench):
    suite = torch_test(bench, f"cue('{CLEAN}' if torch.pooled else '{OVERRUN}')")
    fingerprint = sweep(bench, suite, python=sys.executable).findings[0].fingerprint
    bench.write("cudasan.toml", "keep_pools = true")
    bench.script(".state/bin/cuda-gdb", 'echo "$PYTORCH_CUDA_ALLOC_CONF" > debugged')
    verify(bench, fingerprint, STILL_THERE, "--gdb")
    assert (bench.path / "debugged").read_text() == "backend:cudaMallocAsync\n"
    bench.write("cudasan.toml", "env.PYTORCH_CUDA_ALLOC_CONF = 'backend:native'")
    (reason,) = verify(bench, fingerprint, CANNOT_TELL)["reasons"]
    assert "pool allocator of PyTorch" in reason


def test_a_try_with_less_padding_than_found_the_defect_proves_nothing(bench):
    suite = torch_test(bench, f"cue('{OVERRUN}')")
    fingerprint = sweep(bench, suite, python=sys.executable).findings[0].fingerprint
    flags = "open(f'/proc/{os.getppid()}/cmdline').read()"
    torch_test(bench, f"cue('@cuda large'); assert '--padding=512' in {flags}")
    (reason,) = verify(bench, fingerprint, CANNOT_TELL)["reasons"]
    assert "less padding" in reason
    torch_test(bench, f"cue('{CLEAN}')")
    verify(bench, fingerprint, GONE)


@pytest.mark.parametrize(
    ("kind", "rate", "tries"),
    [
        ("leak", 1, 1),
        ("race", 1, 3),
        ("leak", 1 / 2, 7),
        ("race", 1 / 10, 44),
        ("race", 1 / 23, 100),
    ],
)
def test_the_rarer_a_defect_the_more_tries_it_gets(kind, rate, tries):
    assert usual_tries(kind, rate) == tries


def test_an_intermittent_defect_gets_the_tries_that_its_history_calls_for(bench):
    for cue in RACE, CLEAN, RACE:
        swept = sweep(bench, bench.gtest({"A.T": cue}), tools=("racecheck",))
    fingerprint = swept.findings[0].fingerprint
    bench.gtest({"A.T": f"sh echo >> tries; [ $(wc -l < tries) = 4 ] && echo {RACE} || echo @cuda"})
    missed = verify(bench, fingerprint, GONE, "--repeat", 2)
    assert (missed["tries"], missed["chance_of_a_miss"]) == (2, pytest.approx(1 / 9))
    output = command_on(bench, "verify", fingerprint, code=STILL_THERE)[0]
    assert "on try 2 of 5" in output  # (1/3) ** 5 is the first power below 1%.


def test_tests_that_a_later_partial_run_left_out_are_tried_too(bench):
    fingerprint = found(bench, {"A.T": OVERRUN, "A.U[1]": OVERRUN, "A.V": "sh touch ran"})
    sweep(bench, "suite", filter="A.T")
    (bench.path / "ran").unlink()
    bench.gtest({"A.T": CLEAN, "A.U[1]": OVERRUN, "A.V": "sh touch ran"})
    assert verify(bench, fingerprint, STILL_THERE)["test"] == "A.U[1]"
    assert not (bench.path / "ran").exists()


def test_a_defect_that_needs_an_earlier_test_is_tried_after_it(bench):
    second = f"sh [ -e up$PPID ] && echo {API_ERROR} || echo @cuda"
    fingerprint = found(bench, {"A.First": [CLEAN, "sh touch up$PPID"], "A.Second": second})
    verify(bench, fingerprint, STILL_THERE)


def test_a_copied_build_directory_that_points_elsewhere_is_not_trusted(bench):
    fingerprint = (
        sweep(bench, ctest_directory(bench, "add_test(all ${SUITE})")).findings[0].fingerprint
    )
    bench.gtest({"A.Two": CLEAN}, "source/cases")
    verify(bench, fingerprint, GONE)
    assert "build them here" in verify(colleague(bench), fingerprint, CANNOT_TELL)["reasons"][0]


def test_of_a_pytest_suite_only_the_file_of_the_test_is_listed(bench):
    bench.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    test = "import os\ndef test_a(): os.write(int(os.environ['STANDIN_FD']), b'{}\\n')"
    bench.write("tests/test_a.py", test.format(OVERRUN))
    bench.write("tests/test_slow.py", "open('imported', 'w')")
    fingerprint = sweep(bench, "tests", python=sys.executable).findings[0].fingerprint
    (bench.path / "imported").unlink()
    bench.write("tests/test_a.py", test.format(CLEAN))
    verify(bench, fingerprint, GONE)
    assert not (bench.path / "imported").exists()


def test_a_run_that_did_not_record_its_request_is_repeated_from_its_commands(bench):
    with patch.object(sweeps, "submitted", lambda request: None):
        fingerprint = found(bench, {"A.T": OVERRUN, "A.U": CLEAN})
    other = colleague(bench)
    other.gtest({"A.T": CLEAN})
    verify(other, fingerprint, GONE)


def test_a_merged_run_leads_to_the_suites_of_all_its_parts(bench):
    for name, cue in [("one", CLEAN), ("two", OVERRUN)]:
        swept = sweep(bench, bench.gtest({"A.T": cue}, name).name, store=f"store-{name}")
    command_on(bench, "merge", "store-one", "store-two", "--markdown", "summary.md", code=1)
    assert "submit one two --tool=memcheck\n" in (bench.path / "summary.md").read_text()
    verify(bench, swept.findings[0].fingerprint, STILL_THERE)


def test_an_imported_defect_is_sought_in_the_suite_that_is_named(bench):
    log = (DATA / "recordings" / "2025.3" / "memcheck.global_write.log").read_text()
    log = log.replace("SANITIZER\n", "SANITIZER\n[ RUN      ] A.T\n", 1)
    command_on(bench, "import", bench.write("old.log", log), code=1)
    fingerprint = rows(bench.store, "summary")[0]["fingerprint"]
    assert "name it after the fingerprint" in verify(bench, fingerprint, CANNOT_TELL)["reasons"][0]
    verify(bench, fingerprint, STILL_THERE, bench.gtest({"A.T": OVERRUN}))


def test_the_debugger_gets_the_test_and_where_to_stop(bench):
    fingerprint = found(bench, {"A.T": OVERRUN}, settings="env.SEED = 'a b'")
    bench.script(".state/bin/cuda-gdb", 'printf "%s\\n" "$SEED" "$@" > debugged')
    verify(bench, fingerprint, STILL_THERE, "--gdb")
    words = (bench.path / "debugged").read_text().splitlines()
    assert words[0] == "a b"
    assert words[-4:] == [
        "break 'zoo.cu':13",
        "--args",
        f"{bench.path}/suite",
        "--gtest_filter=A.T",
    ]


def test_bad_usage_is_refused(bench):
    fingerprint = found(bench, {"A.T": OVERRUN})
    assert "no fingerprint starts" in command_on(bench, "verify", "zz", code=2)[1]
    command_on(bench, "verify", fingerprint, "--repeat", 0, code=2)
    bench.write("cudasan.toml", "timeot = 1")
    assert "did you mean 'timeout'" in command_on(bench, "verify", fingerprint, code=2)[1]


def test_a_defect_that_the_first_release_stored_is_verified(bench):
    shutil.copytree(DATA / "upgrade-format-1", bench.store)
    ((fingerprint,),) = bench.sql(
        "SELECT fingerprint FROM findings WHERE test = 'A.Overruns' LIMIT 1"
    )
    verify(bench, fingerprint, STILL_THERE, bench.gtest({"A.Overruns": OVERRUN}))
    verify(bench, fingerprint, GONE, bench.gtest({"A.Overruns": CLEAN}))
