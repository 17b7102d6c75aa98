"""Plain commands, another package's framework, and what holds for every kind of suite."""

import re

import pytest

from cudasan_batch.workers.frameworks.ctest import ctest_repeat
from cudasan_batch.workers.frameworks.registry import framework, program_of_repeat, runs_python
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.model.test import Test as Case
from cudasan_batch.workers.suites.model import Source
from standins import suites
from standins.bench import CLEAN, DATA, OVERRUN
from standins.in_process import sweep
from standins.manual import page

PASSED = ("passed", "clean")
FOUND = ("passed", "findings")


def test_an_unknown_program_only_ever_runs_under_the_sanitizer(bench):
    bench.script("check.sh", 'echo "${STANDIN_FD:+sanitized} $*" >>calls; echo @cuda')
    assert sweep(bench, "./check.sh 'a b' '$(c)'").verdicts == {"check.sh a b $(c)": PASSED}
    assert (bench.path / "calls").read_text() == "sanitized a b $(c)\n"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("exit 0", ("passed", "no-cuda")),
        ("exit 3", ("failed", "no-cuda")),
        ("echo @cuda; kill -SEGV $$", ("crashed", "unchecked")),
        (f"echo {OVERRUN}", ("passed", "findings")),
        ("exec ./absent", ("crashed", "unchecked")),
    ],
)
def test_a_plain_command_is_one_test(bench, body, expected):
    assert sweep(bench, bench.script("check", body)).verdicts == {"check": expected}


def test_a_stated_kind_gets_through_a_wrapper(bench):
    bench.gtest({"A.One": CLEAN, "A.Two": CLEAN})
    swept = sweep(bench, bench.script("wrapper", 'exec ./suite "$@"'), kind="gtest")
    assert swept.batches == [["A.One", "A.Two"]]


def test_deliberate_api_errors_are_silenced_and_others_are_not(bench):
    probe = f"@cuda now {DATA}/traps/memcheck.cuda_python_lookup"
    suite = bench.gtest({"A.Probe": probe, "A.Errs": ["@cuda now memcheck.api_error", "fail"]})

    def calls(settings):
        findings = sweep(bench, suite, settings=settings).findings
        return {re.search(r"call to (\w+?)(_v2)?\.", row.message)[1] for row in findings}

    assert calls("") == {"cudaMalloc", "cudaFree"}
    own = "silence_presets = []\n"
    own += 'silence = [{call = "cudaF*", error = 1, library = "zoo"}, {library = "libx*"}]'
    assert calls(own) == {"cudaMalloc", "cuGetProcAddress"}


TINY_SUITE = """
[ "$1" = --list ] && exec printf 'clean\\noverruns\\nfails\\n'
for name; do
  echo "start $name"
  [ $name = overruns ] && echo "@cuda now memcheck.global_write" || echo @cuda
  [ $name = fails ] && echo "not ok $name" || echo "ok $name"
done
"""


def install(bench, module, entry="tiny = tiny:Tiny"):
    bench.write("site/tiny.py", module)
    bench.write("site/tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
    bench.write("site/tiny-1.dist-info/entry_points.txt", f"[cudasan_batch.frameworks]\n{entry}\n")
    bench.env["PYTHONPATH"] += f":{bench.path / 'site'}"
    bench.write("checks.tiny", TINY_SUITE)


def manuals_module():
    (module,) = page("docs/development.md").section("add-a-framework").blocks("python")
    return module


def test_the_manuals_framework_is_detected_and_run_by_submit(bench):
    install(bench, manuals_module())
    bench.run("submit", "checks.tiny", code=1)
    assert bench.results() == {"clean": PASSED, "overruns": FOUND, "fails": ("failed", "clean")}
    [(command,)] = bench.sql("SELECT command FROM results WHERE test = 'overruns'")
    assert command.endswith("checks.tiny' overruns")


def submitted(bench, *arguments, code=0):
    """Run a sweep, and return the suite and the test of each result."""
    bench.run("submit", *arguments, code=code)
    return set(bench.sql("SELECT suite, test FROM results"))


def test_a_framework_that_claims_no_path_opens_one_when_its_kind_is_stated(bench):
    install(bench, manuals_module() + "del Tiny.claims")
    assert ("checks.tiny", "clean") in submitted(bench, "checks.tiny", "--kind", "tiny", code=1)


SPLITS_ENTRIES = """
class Splitting(Tiny):
    def detects(self, argv):
        return any(word.endswith(".tiny") for word in argv)

    def split_entry(self, program, cases_of):
        whole = replace(program, argv=program.argv[:2])
        return whole, cases_of(whole)[program.argv[2]]

    def suite_of_entry(self, program, entry):
        return "small"
"""


def test_another_packages_framework_can_split_ctest_entries(bench):
    install(bench, manuals_module() + SPLITS_ENTRIES, "tiny = tiny:Splitting")
    entries = """
        add_test(NAME a COMMAND sh ../checks.tiny clean)
        add_test(NAME b COMMAND sh ../checks.tiny overruns)
    """
    build = suites.ctest_directory(bench, entries)
    assert submitted(bench, build, code=1) == {("small", "clean"), ("small", "overruns")}


LISTS_TOGETHER = """
class Together(Tiny):
    def bundles(self, programs):
        return [list(range(len(programs)))]

    def list_together(self, programs, capture):
        return [[Test("together")], None]
"""


def test_another_packages_framework_can_list_suites_together(bench):
    install(bench, manuals_module() + LISTS_TOGETHER, "tiny = tiny:Together")
    bench.write("more.tiny", TINY_SUITE.replace(r"clean\noverruns\nfails", "alone"))
    assert submitted(bench, "checks.tiny", "more.tiny") == {
        ("checks.tiny", "together"),
        ("more.tiny", "alone"),
    }


@pytest.mark.parametrize(
    ("module", "entry", "cause"),
    [
        ("import absent", "tiny = tiny:Tiny", "No module named 'absent'"),
        ("class Tiny: pass", "tiny = tiny:Tiny", "not a subclass of Framework"),
        ("", "gtest = tiny:Tiny", "a built-in one has that name"),
    ],
)
def test_a_framework_that_cannot_be_loaded_is_named(bench, module, entry, cause):
    install(bench, module, entry)
    errors = " ".join(bench.run("submit", "checks.tiny", code=2)[1].split())
    assert "(tiny:Tiny) cannot be loaded" in errors
    assert cause in errors


def test_an_unknown_kind_is_refused_with_the_known_ones(bench):
    bench.script("check", "true")
    with pytest.raises(
        NotFound,
        match=r"gtset: no such kind .* gtest, catch2, script, pytest, ctest, lit, cases, command",
    ):
        suites.listings(bench, Source(root=str(bench.path), path="check", kind="gtset"))


@pytest.mark.parametrize(
    ("kind", "argv", "first_line", "expected"),
    [
        ("command", ["/venv/bin/python3.12", "check.py"], "", True),
        ("pytest", ["./script"], "#!/bin/sh", True),
        ("lit", ["./script", "tests"], "#!/usr/bin/python3", False),
        ("command", ["./script"], "#!/usr/bin/env python3", True),
        ("command", ["./script"], "#! /venv/bin/python -u", True),
        ("command", ["./script"], "#!/bin/sh", False),
        ("command", ["./script"], "# python3", False),
        ("gtest", ["./absent"], "", False),
        ("command", [], "", False),
    ],
)
def test_programs_that_run_python_are_told_from_others(tmp_path, kind, argv, first_line, expected):
    (tmp_path / "script").write_text(f"{first_line}\npython3\n")
    assert runs_python(Program(kind, tuple(argv), str(tmp_path))) is expected


@pytest.mark.parametrize(
    ("kind", "argv", "test"),
    [
        ("gtest", ("./gtest", "--size=2"), Case("A.One")),
        ("gtest", ("./gtest",), Case("A.-1", occurrence=1, among=2)),
        ("catch2-v2", ("./catch2-v2", "--rng-seed", "1"), Case("-a, b")),
        ("catch2-v3", ("./catch2-v3", "-s"), Case("twin", occurrence=1, among=2)),
        ("lit", ("/venv/bin/lit", "tests"), Case("suite :: a.cu")),
        ("command", ("./check", "--filter=a::b"), Case("check")),
    ],
)
def test_a_repeat_command_leads_back_to_its_program(tmp_path, kind, argv, test):
    (tmp_path / "gtest").write_bytes(b"\x7fELF This program contains tests written using")
    (tmp_path / "catch2-v2").write_bytes(b"\x7fELF --list-test-names-only")
    (tmp_path / "catch2-v3").write_bytes(b"\x7fELF --allow-running-no-tests")
    repeat = framework(kind).repeat(Program(kind, argv, str(tmp_path)), test)
    assert program_of_repeat(repeat, str(tmp_path)) == argv


def test_a_repeated_node_id_leads_to_its_file_and_a_ctest_command_to_no_program():
    pytest_command = ("python3", "-m", "pytest")
    repeat = [*pytest_command, "test_a.py::test_it[a::b]"]
    assert program_of_repeat(repeat, "/") == (*pytest_command, "test_a.py")
    assert program_of_repeat(ctest_repeat(["entry"]), "/") is None
