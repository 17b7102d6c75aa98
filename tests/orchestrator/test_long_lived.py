"""pytest processes that run batch after batch, and wait for the GPU at the end of each test."""

import shutil

import pytest

from cudasan_batch.orchestrator import events
from cudasan_batch.orchestrator.schedule import batching
from cudasan_batch.workers.process import parts, stalls
from standins.bench import DATA
from standins.in_process import resume, sweep
from standins.launches import covered, launch
from standins.suites import CUDA_IN_PYTHON, with_driver

PASSED = ("passed", "clean")
OVERRUN = 'cuda("now memcheck.global_write")'


@pytest.fixture(autouse=True)
def one_function_at_a_time(bench, monkeypatch):
    bench.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # They take time to load.
    monkeypatch.setattr(batching, "_PART_SECONDS", 0)
    monkeypatch.setattr(batching, "_PART_SECONDS_ALONE", 0)


def suite(bench, *, driver=True, **bodies):
    """Write a file with a test for each body. Each test notes its process."""
    if driver:
        with_driver(bench, "tests")
    lines = [f"def test_{name}(): ran({name!r}); {body}" for name, body in bodies.items()]
    bench.write("tests/test_a.py", CUDA_IN_PYTHON + "\n".join(lines))
    return "tests"


def processes(bench):
    """Return the names of the tests that each process ran, as one word."""
    by_process = {}
    for line in (bench.path / "ran").read_text().splitlines():
        process, name = line.split()
        by_process[process] = by_process.get(process, "") + name
    return list(by_process.values())


def short(by_test):
    return {test.rpartition("test_")[2]: value for test, value in by_test.items()}


def owners(swept):
    return sorted((row.test and row.test[-1], row.attribution) for row in swept.findings)


def test_one_process_imports_each_file_when_it_needs_it_and_keeps_its_fixtures(bench):
    fixtures = """
@pytest.fixture(scope="session", autouse=True)
def whole(): ran("["); yield; ran("]")
@pytest.fixture(scope="module")
def module(): ran("("); yield; ran(")")
"""
    with_driver(bench, "tests/deep", fixtures)
    bench.write("pytest.ini", "")
    for names in ("ab", "cd"):
        tests = "".join(f"def test_{name}(module): ran({name!r})\n" for name in names)
        bench.write(f"tests/deep/test_{names}.py", f"{CUDA_IN_PYTHON}ran('.')\n{tests}")
    swept = sweep(bench, "tests")
    assert (swept.code, swept.not_clean) == (0, {})
    listing, *sanitized = processes(bench)
    assert (listing, sanitized) == ("..", [".[(ab).(cd)]"])
    assert len({row.log for row in swept.rows}) == 4
    assert "test_c" in swept.log("tests/deep/test_cd.py::test_c")


def test_a_fault_costs_one_test_although_its_test_never_waits_for_the_kernel(bench):
    late = 'cuda("late memcheck.global_write")'
    swept = sweep(bench, suite(bench, a="pass", b="pass", c=late, d="pass", e="pass"))
    assert short(swept.not_clean) == {"c": ("passed", "findings")}
    assert owners(swept) == [("c", "confirmed")]
    assert processes(bench) == ["abcde", "c"]


@pytest.mark.parametrize(
    ("fault", "settings"),
    [
        ('cuda("now memcheck.trap")', ""),
        (OVERRUN, "sanitizer_args = ['--destroy-on-device-error=context']"),
    ],
    ids=["a trap", "turned off"],
)
def test_a_fault_that_kills_the_context_ends_its_process(bench, fault, settings):
    swept = sweep(bench, suite(bench, a=fault, b="pass", c="pass"), settings=settings)
    assert (list(short(swept.not_clean)), processes(bench)[0]) == (["a"], "a")


def test_the_defects_behind_a_fault_come_in_the_same_try_and_a_known_one_needs_no_other(bench):
    both = f'{OVERRUN}; cuda("now memcheck.global_write:behind")'
    swept = sweep(bench, suite(bench, a=both, b=both, c="pass"))
    assert {(row.test[-1], row.function, bool(row.after_fault)) for row in swept.findings} == {
        (test, *defect)
        for test in "ab"
        for defect in [("zoo::write_past_end", False), ("behind", True)]
    }
    assert processes(bench) == ["abc", "a"]


@pytest.mark.parametrize(
    "consequence",
    [
        'cuda("now memcheck.global_write:other")',
        "pytest.fail()",
        "os.kill(os.getpid(), 11)",
        "pytest.skip()",
    ],
    ids=["a defect", "a failure", "a crash", "a skip"],
)
def test_what_a_killed_kernel_does_to_a_later_test_is_not_reported(bench, consequence):
    spoils = f"{OVERRUN}; os.environ['SPOILED'] = '1'"
    tests = suite(bench, a=spoils, b=f"'SPOILED' in os.environ and {consequence}", c="pass")
    swept = sweep(bench, tests)
    assert (list(short(swept.not_clean)), owners(swept)) == (["a"], [("a", "confirmed")])
    assert not any(row.flaky for row in swept.rows)
    assert [each.occurrence.test[-1] for each in swept.of(events.FindingSeen)] == ["a", "a"]


GARBAGE = "now memcheck.global_write:garbage"


def test_a_defect_that_has_only_come_behind_a_fault_is_not_blamed_on_a_later_test(bench):
    spoils = f"{OVERRUN}; cuda({GARBAGE!r}); os.environ['SPOILED'] = '1'"
    swept = sweep(bench, suite(bench, a=spoils, b=f"'SPOILED' in os.environ and cuda({GARBAGE!r})"))
    assert list(short(swept.not_clean)) == ["a"]


def test_a_defect_outside_the_tests_names_the_fault_that_its_process_went_past(bench):
    spoils = f"{OVERRUN}; os.environ['SPOILED'] = '1'"
    at_exit = f"'SPOILED' in os.environ and atexit.register(cuda, {GARBAGE!r})"
    swept = sweep(bench, suite(bench, a=spoils, b=at_exit))
    found = {row.function: row for row in swept.findings}
    assert found["garbage"].after_fault == found["zoo::write_past_end"].fingerprint


def test_a_defect_that_first_comes_after_another_tests_fault_is_confirmed_in_a_clean_process(bench):
    swept = sweep(bench, suite(bench, a=OVERRUN, b='cuda("now memcheck.global_write:other")'))
    assert owners(swept) == [("a", "confirmed"), ("b", "confirmed")]
    assert not any(row.after_fault for row in swept.findings)
    assert processes(bench) == ["ab", "a", "b"]


def test_a_faulting_test_with_other_settings_precedes_a_failed_test_only_once(bench):
    settings = "[[override]]\ntest = '*b'\ntimeout = 99"
    swept = sweep(bench, suite(bench, a=OVERRUN, b="pytest.fail()"), settings=settings)
    assert swept.results["tests/test_a.py::test_b"].outcome == "failed"
    assert processes(bench).count("ab") == 1


def test_without_a_wait_for_the_gpu_the_results_come_at_exit(bench):
    swept = sweep(bench, suite(bench, driver=False, a="pass", b="pass", c="pass"))
    assert (swept.code, set(swept.verdicts.values())) == (3, {("passed", "no-cuda")})
    assert processes(bench) == ["abc"]


def test_a_process_whose_results_cannot_come_early_is_replaced_in_time(bench, monkeypatch):
    monkeypatch.setattr(parts, "LONGEST_UNSPLIT_SECONDS", 0)
    assert sweep(bench, suite(bench, driver=False, a="cuda()", b="cuda()")).code == 0
    assert processes(bench) == ["a", "b"]


@pytest.mark.parametrize(
    ("status", "verdict", "first_process"), [(0, "clean", "abc"), (700, "unchecked", "ab")]
)
def test_a_failure_ends_its_process_only_if_the_context_is_dead(
    bench, status, verdict, first_process
):
    fails = f"cuda(); os.environ['STANDIN_WAIT'] = '{status}'; assert False"
    swept = sweep(bench, suite(bench, a="pass", b=fails, c="cuda()"), tools=("racecheck",))
    assert short(swept.not_clean) == {"b": ("failed", verdict)}
    assert processes(bench)[0] == first_process
    assert not any(row.flaky for row in swept.rows)


@pytest.mark.parametrize(("call", "code"), [("cuCtxSynchronize", 0), ("cudaMalloc", 1)])
def test_an_error_is_no_defect_if_it_is_of_our_own_wait(bench, call, code):
    recorded = (DATA / "recordings/2025.3/memcheck.api_error.log").read_text()
    record = recorded.partition("========= \n")[0].replace("cudaMalloc", call)
    record = record.replace("cudaErrorMemoryAllocation (error 2)", "CAPTURE (error 900)")
    log = bench.write("memcheck.wait.log", f"{record}========= \n")
    cue = f"@cuda now {log.with_suffix('')}"
    capturing = f"os.environ.update(STANDIN_WAIT='900', STANDIN_WAIT_CUE={cue!r})"
    assert sweep(bench, suite(bench, a=capturing, b="pass")).code == code


def test_a_fault_that_only_our_wait_tells_of_leaves_its_test_unchecked(bench):
    swept = sweep(bench, suite(bench, a="os.environ['STANDIN_WAIT'] = '700'", b="pass"))
    assert short(swept.not_clean) == {"a": ("passed", "unchecked")}


def test_a_test_that_leaves_an_endless_kernel_is_not_timed_out_by_our_wait(bench):
    endless = "cuda(); os.environ['STANDIN_WAIT'] = 'hangs'"
    swept = sweep(bench, suite(bench, a="cuda()", b=endless, c="cuda()"), timeout=1)
    assert (swept.code, swept.not_clean) == (0, {})
    assert not any(row.flaky for row in swept.rows)


@pytest.mark.parametrize(
    ("body", "outcome"), [("time.sleep(600)", "timeout"), ("os.kill(os.getpid(), 9)", "crashed")]
)
def test_a_hang_or_a_kill_costs_no_other_test_a_rerun(bench, body, outcome):
    swept = sweep(bench, suite(bench, a="pass", b=f"cuda(); {body}", c="cuda()"), timeout=1)
    assert short(swept.not_clean) == {"b": (outcome, "unchecked")}
    assert processes(bench)[0] == "ab" and "".join(processes(bench)).count("c") == 1
    assert swept.results["tests/test_a.py::test_a"].tries is None


def test_a_finding_in_a_later_part_is_confirmed_in_a_new_process(bench):
    race = 'cuda("now racecheck.race_read_write")'
    swept = sweep(bench, suite(bench, a="pass", b=race, c="pass"), tools=("racecheck",))
    assert (owners(swept), processes(bench)) == ([("b", "confirmed")], ["abc", "b"])


def test_a_leak_check_keeps_all_results_until_the_exit(bench):
    tests = suite(bench, a='cuda("leak lost")', b="pass", c="pass")
    swept = sweep(bench, tests, settings="leak_check = true")
    assert short(swept.not_clean) == {"a": ("passed", "findings")}
    assert processes(bench)[0] == "abc"


def test_each_part_has_the_launches_of_its_own_tests(bench):
    bodies = {name: f"cuda({launch(name).removeprefix('@cuda ')!r})" for name in "abc"}
    assert covered(bench, suite(bench, **bodies)).code == 0
    launched = bench.sql("SELECT right(test, 1), function FROM launches ORDER BY ALL")
    assert (launched, processes(bench)) == ([(name, name) for name in "abc"], ["abc"])


@pytest.mark.parametrize("is_killed", [False, True], ids=["stopped", "killed"])
def test_resume_repeats_no_test_of_a_process_that_was_still_running(bench, is_killed):
    waits = "[time.sleep(600) for _ in [1] if not os.path.exists('go')]"
    left = bench.path / "left"
    decided = []

    def two_are_stored(event):
        if isinstance(event, events.TestsDecided):
            decided.extend(event.tests)
        if len(decided) == 2 and isinstance(event, events.Progress) and not left.exists():
            shutil.copytree(bench.store, left)
        return left.exists()

    tests = suite(bench, a="pass", b="pass", c=waits, d="pass")
    assert sweep(bench, tests, until=two_are_stored).code == 130
    if is_killed:
        shutil.rmtree(bench.store)
        left.rename(bench.store)
    bench.write("go", "")
    swept = resume(bench)
    assert (swept.code, swept.not_clean, processes(bench)) == (0, {}, ["abc", "cd"])
    assert not bench.test_processes()


def test_a_loss_that_the_sanitizer_admits_at_exit_keeps_the_earlier_parts_from_passing(bench):
    admits = "say 7 errors were skipped (error buffer overflow)."
    once = f"os.path.exists('said') or (open('said', 'w'), atexit.register(cuda, {admits!r}))"
    swept = sweep(bench, suite(bench, a=once, b="cuda()", c="cuda()"))
    assert (swept.code, swept.not_clean) == (3, {})
    assert "7 errors were skipped" in swept.run.problems[0]


@pytest.mark.parametrize(
    ("leak", "import_time", "expected"),
    [
        ("os.environ['CPU'] = '1'", "skips = 'CPU' in os.environ", ["ab", "b"]),
        ("os.cpu = True", "skips = hasattr(os, 'cpu')", ["a", "b"]),
        ("os.cpu = True", "skips = False; assert not hasattr(os, 'cpu')", ["a", "b"]),
    ],
    ids=["a variable", "a skip", "an error"],
)
def test_what_a_test_leaves_behind_does_not_change_how_a_later_file_is_imported(
    bench, leak, import_time, expected
):
    suite(bench, a=leak)
    marked = f"@pytest.mark.skipif(skips, reason='')\ndef test_b(): ran('b'); {OVERRUN}"
    bench.write("tests/test_b.py", f"{CUDA_IN_PYTHON}{import_time}\n{marked}")
    swept = sweep(bench, "tests")
    assert (short(swept.not_clean), processes(bench)) == ({"b": ("passed", "findings")}, expected)


def test_a_test_that_removes_its_working_directory_is_not_flaky(bench):
    suite(bench, a="os.mkdir('gone'); os.chdir('gone'); os.rmdir('../gone')")
    bench.write("tests/test_b.py", f"{CUDA_IN_PYTHON}def test_b(): ran('b')")
    swept = sweep(bench, "tests", settings="fail_on_flaky = true")
    assert (swept.code, processes(bench)) == (0, ["a", "b"])


@pytest.mark.parametrize("later_file", [True, False])
def test_a_fixture_that_fails_in_its_teardown_fails_its_test(bench, later_file):
    with_driver(bench, "tests", "@pytest.fixture(scope='module')\ndef bad(): yield; assert False")
    tests = "def test_a(): pass\ndef test_b(bad): cuda()"
    bench.write("tests/test_a.py", CUDA_IN_PYTHON + tests)
    if later_file:
        bench.write("tests/test_c.py", "def test_c(): pass")
    swept = sweep(bench, "tests")
    assert (swept.code, short(swept.not_clean)) == (4, {"b": ("failed", "clean")})


def test_a_hook_may_read_any_attribute_of_the_next_item(bench):
    tests = suite(bench, a="pass", b="pass")
    with_driver(
        bench, tests, "def pytest_runtest_teardown(nextitem): nextitem and nextitem.function"
    )
    assert (sweep(bench, tests).code, processes(bench)) == (0, ["ab"])


def test_a_process_in_which_every_test_has_come_to_fail_is_replaced(bench):
    bodies = dict.fromkeys("bcdef", "cuda(); assert not hasattr(os, 'spoiled')")
    sweep(bench, suite(bench, a="os.spoiled = True", **bodies))
    assert processes(bench)[0] == "abcd" and "ef" in processes(bench)


def test_a_gpu_in_exclusive_process_mode_takes_a_long_lived_process(bench):
    (bench.state / "GPU-00-standin.exclusive").touch()
    swept = sweep(bench, suite(bench, a="pytest.skip()", b="pass", c="pass"))
    assert (swept.code, processes(bench)) == (0, ["abc"])


def test_a_test_that_cannot_be_collected_again_ends_only_one_process(bench):
    tests = suite(bench, a="pass", b="pass", c="pass", d="pass", e="pass")
    file = bench.path / "tests/test_a.py"
    unstable = "@pytest.mark.parametrize('_', [os.getpid()])\ndef test_b(_)"
    file.write_text(file.read_text().replace("def test_b()", unstable))
    swept = sweep(bench, tests)
    assert list(swept.not_clean.values()) == [("not-run", "unchecked")]
    assert processes(bench) == ["a", "cde"]


def test_a_file_that_changes_during_its_tests_ends_their_process(bench):
    suite(bench, a="open('tests/test_a.py', 'a').write('# changed')")
    for name in "bcde":
        bench.write(f"tests/test_{name}.py", CUDA_IN_PYTHON + f"def test_{name}(): cuda()\n")
    verdicts = short(sweep(bench, "tests").verdicts)
    # The process may be given b and c before the driver hears of the change.
    assert [verdicts[name] for name in "ade"] == [("not-run", "unchecked"), PASSED, PASSED]


def test_a_test_with_a_secret_in_its_name_can_be_a_later_one(bench):
    bench.env["HF_TOKEN"] = secret = "hf_Zk81mQp0aLw93xYt"
    suite(bench, a="pass")
    named = f"@pytest.mark.parametrize('_', [os.environ['HF_TOKEN']])\ndef test_b(_): {OVERRUN}"
    bench.write("tests/test_b.py", CUDA_IN_PYTHON + named)
    swept = sweep(bench, "tests")
    assert short(swept.not_clean) == {"b[%secret_HF_TOKEN%]": ("passed", "findings")}
    assert secret not in repr([swept.rows, swept.findings, *map(swept.log, swept.results)])


#: With host stacks, one thread keeps Python's lock for ever, and another waits for that lock.
DEADLOCKS = """
import ctypes, psutil, threading

def deadlock_under_the_sanitizer():
    if not any("--show-backtrace=device" in each.cmdline() for each in psutil.Process().parents()):
        threading.Timer(0.05, print).start()
        ctypes.PyDLL(None).pause()
"""


def test_threads_that_the_sanitizers_host_stacks_deadlock_run_again_without_those(
    bench, monkeypatch
):
    monkeypatch.setattr(stalls, "_INTERVAL_SECONDS", 0.2)
    bench.write("tests/threads.py", DEADLOCKS)
    deadlocks = "import threads; threads.deadlock_under_the_sanitizer()"
    swept = sweep(bench, suite(bench, a="time.sleep(1.2)", b=f"{deadlocks}; {OVERRUN}", c="pass"))
    assert short(swept.not_clean) == {"b": ("passed", "findings")}
    assert "--show-backtrace=device" in swept.findings[0].command
    assert "".join(processes(bench)).count("a") == 1


@pytest.mark.parametrize(
    ("compilations", "reason"),
    [(6, None), (600, "timed out after 1 s, and 1 s more for compiling")],
)
def test_compiling_may_take_as_long_again_as_the_time_out(bench, compilations, reason):
    bench.write("tests/triton/__init__.py", "")
    bench.write("tests/triton/runtime/__init__.py", "")
    bench.write("tests/triton/runtime/build.py", "import time\ndef _build(): time.sleep(0.2)")
    body = f"from triton.runtime import build; [build._build() for _ in range({compilations})]"
    swept = sweep(bench, suite(bench, a=body), timeout=1)
    assert [row.reason for row in swept.rows] == [reason]


def test_a_skip_after_all_earlier_tests_of_its_process_needs_no_other_try(bench):
    sweep(bench, suite(bench, a="pass", b="pass", c="pytest.skip()"))
    assert processes(bench) == ["abc"]
