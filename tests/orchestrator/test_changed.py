"""`--changed`, in real repositories. test_coverage.py has it with real machine code."""

import json

import pytest

from cudasan_batch.orchestrator.plan.cuda_source import read_source
from standins.bench import CLEAN, OVERRUN
from standins.commands import command, command_on, rows
from standins.in_process import sweep
from standins.launches import covered, launch
from standins.repository import Repository
from standins.suites import CATCH2_VERDICTS, PYTEST_SUITE, catch2_suite

KERNELS = """
__device__ int twice(int x) { return 2 * x; }
template <int N> __global__ void __launch_bounds__(32) scan(int* p) { *p = twice(1); }
__global__ void sort(int* p) { *p = 2; }
__global__ void prepare(int* p) { *p = 3; }
__host__ __device__ int size_of(int n) { return n; }
void run() { each([] __device__ (int i) { touch(i); }, size_of(4)); }
"""
TESTS = "int helper() { return 1; }\nTEST(A, Scans) { go(1); }\nTEST(A, Host) { go(2); }\n"
CASES = {"A.Scans": launch("scan"), "A.Sorts": launch("sort"), "A.Host": CLEAN}
OTHER = {"B.SetUp": launch("prepare"), "B.One": CLEAN}
SUITE = set(CASES)
ALL = {*CASES, "B.One"}


@pytest.fixture
def repository(bench):
    repository = Repository(bench)
    files = {"kernels.cu": KERNELS, "a_test.cc": TESTS, "README.md": "", "data.csv": ""}
    for name, text in {**files, "cudasan.toml": 'unrelated_files = ["*.csv"]'}.items():
        repository.git("add", bench.write(name, text))
    repository.commit(CASES)
    covered(bench, "suite", bench.gtest(OTHER, "other"))
    repository.switch("-b", "topic")
    return repository


def edit(bench, name, before, after):
    bench.write(name, (bench.path / name).read_text().replace(before, after))


def reasons(bench, *flags):
    output, errors = command_on(bench, "submit", *flags, "--dry-run", "--format=json")
    return {row["test"]: row["reason"] for row in json.loads(output)}, errors


def test_each_kind_of_change_runs_its_own_tests_and_says_why(repository, bench):
    changes = [
        ("README.md", "", "words", set(), ""),
        ("data.csv", "", "1", set(), ""),
        ("kernels.cu", "\n", " // a remark\r\n", set(), ""),
        ("kernels.cu", "twice(1)", "twice(5)", {"A.Scans"}, "the source of scan"),
        ("kernels.cu", "*p = 3", "*p = 4", {"B.One"}, "the source of prepare"),
        ("kernels.cu", "2 * x", "3 * x", ALL - {"A.Host"}, "device code changed"),
        ("kernels.cu", "return n", "return n - 1", ALL, "nothing tells which tests kernels.cu"),
        ("a_test.cc", "go(1)", "go(3)", {"A.Scans", "A.Host"}, "in a changed file: a_test.cc"),
        ("a_test.cc", "return 1", "return 0", SUITE, "a_test.cc"),
        ("cudasan.toml", "unrelated", "timeout = 9\nunrelated", ALL, "cudasan.toml can touch"),
    ]
    for name, before, after, tests, why in changes:
        edit(bench, name, before, after)
        chosen, _ = reasons(bench, "suite", "other", "--changed")
        assert set(chosen) == tests and all(why in each for each in chosen.values()), (name, after)
        repository.git("checkout", "--", ".")


def test_a_source_file_in_a_new_directory_is_a_change_unless_a_build_made_it(repository, bench):
    bench.write("build/generated.py", "")
    assert reasons(bench, "suite", "other", "--changed")[0] == {}
    bench.write("plugins/new/op.pyx", "")
    assert set(reasons(bench, "suite", "other", "--changed")[0]) == ALL


@pytest.mark.parametrize(("test", "code"), [("A.Host", 0), ("A.Sorts", 3)])
def test_a_chosen_test_must_call_cuda_only_if_it_used_to_launch(repository, bench, test, code):
    repository.git("update-index", "--assume-unchanged", "suite.tests")
    bench.gtest(CASES | {test: "true"})
    repository.git("add", bench.write("new_test.cc", f"TEST({test.replace('.', ', ')}) {{}}"))
    swept = sweep(bench, "suite", changed=True)
    assert (swept.code, swept.verdicts) == (code, {test: ("passed", "no-cuda")})


def test_a_part_says_so_and_closes_no_defect_of_the_tests_left_out(bench):
    repository = Repository(bench)
    repository.git("add", bench.write("kernels.cu", KERNELS))
    cases = {**CASES, "A.Sorts": [launch("_ZN3zoo14write_past_endEv"), OVERRUN]}
    repository.commit(cases)
    covered(bench, "suite")
    # A fault cut the record of A.Sorts short, so it runs too.
    assert reasons(bench, "--changed", "suite")[0] == {"A.Sorts": "with no record of launches"}
    edit(bench, "kernels.cu", "twice(1)", "twice(5)")
    repository.git("add", "kernels.cu")
    since = repository.git("rev-parse", "HEAD")
    repository.commit()
    swept = sweep(bench, "suite", changed=True, exclude=("A.Sorts",))
    assert (swept.code, list(swept.results), swept.run.on_main) == (0, ["A.Scans"], True)
    assert (swept.run.planned, swept.run.left_out, swept.run.whole_suites) == (1, 1, [])
    assert repository.defects() == {"invalid-access": "open"}
    files = [f"--{kind}={bench.path / kind}" for kind in ("html", "junit", "sarif", "markdown")]
    command(bench.store, "report", *files)
    reports = [(bench.path / each.partition("=")[2]).read_text() for each in files]
    for report in (repository.summary(), *reports):
        assert f"This run has 1 of 2 tests, going by the changes since {since[:12]}" in report
    assert "Passed under memcheck, but only a part of the tests ran (" in repository.summary()


def test_shards_of_a_change_are_disjoint_and_complete_whatever_history_each_has(repository, bench):
    edit(bench, "kernels.cu", "*p = 2", "*p = 5")
    flags = {"changed": "main", "against": "main", "budget": 600}
    one, two = (sweep(bench, "suite", "other", shard=f"{n}/2", **flags) for n in (1, 2))
    assert (one.code, two.code, sorted([*one.results, *two.results])) == (0, 0, ["A.Sorts"])
    merged = bench.path / "merged"
    assert (
        "(--changed main --budget 10m, 3 results left" in command(merged, "merge", bench.store)[0]
    )
    assert rows(merged, "sql", "SELECT chosen FROM runs") == [
        {"chosen": [{"reason": "with a changed kernel", "results": 1}]}
    ]
    bare = [sweep(bench, "suite", "other", shard=f"{n}/2", store=f"s{n}", **flags) for n in (1, 2)]
    assert sorted(test for each in bare for test in each.results) == sorted(ALL)
    assert set(one.results) <= set(bare[0].results) and set(two.results) <= set(bare[1].results)


def test_no_change_passes_an_unknown_commit_is_refused_and_without_git_all_runs(repository, bench):
    swept = sweep(bench, "suite", changed=True)
    assert (swept.code, swept.results, swept.run.left_out) == (0, {}, 3)
    errors = command_on(bench, "submit", "suite", "--changed", "mian", code=2)[1]
    assert "--changed mian: git knows no such branch or commit" in errors
    bench.write(".git/index", "damaged")
    assert "Every test runs: git cannot compare" in reasons(bench, "suite", "--changed")[1]
    (bench.path / ".git").rename(bench.path / "moved")
    chosen, errors = reasons(bench, "suite", "--changed", "main")
    assert set(chosen) == SUITE and "Every test runs: git does not have main." in errors


def test_a_changed_python_test_file_runs_alone_unless_another_imports_it(bench):
    repository = Repository(bench)
    helper = PYTEST_SUITE.partition("@pytest")[0]
    for name in "ab":
        repository.git(
            "add", bench.write(f"tests/test_{name}.py", f"{helper}def test_it(): cuda()")
        )
    edit(bench, "tests/test_a.py", "import os", "import test_b, os")
    repository.git("commit", "-qam.")
    covered(bench, "tests")
    edit(bench, "tests/test_a.py", "cuda()", "cuda(); cuda()")
    assert list(reasons(bench, "tests", "--changed")[0]) == ["tests/test_a.py::test_it"]
    repository.git("checkout", "--", ".")
    edit(bench, "tests/test_b.py", "cuda()", "cuda(); cuda()")
    assert len(reasons(bench, "tests", "--changed")[0]) == 2


def test_a_changed_catch2_test_runs_only_the_tests_of_its_file(bench):
    repository = Repository(bench)
    source = 'TEST_CASE("plain") { go(1); }\n'
    repository.git("add", bench.write("plain_test.cc", source))
    repository.git("commit", "-qam.")
    suite = catch2_suite(bench, 3)
    covered(bench, suite)
    without_record = set(reasons(bench, suite, "--changed")[0])
    edit(bench, "plain_test.cc", "go(1)", "go(2)")
    chosen, errors = reasons(bench, suite, "--changed")
    assert "Every test runs" not in errors
    assert set(chosen) == without_record | {"plain"} != set(CATCH2_VERDICTS)
    assert chosen["plain"] == "in a changed file: plain_test.cc"


@pytest.mark.parametrize(
    "text",
    [
        "__global__ void k() {\n#define SIZE 1\n}",
        "__global__ void k() {\n#if A\n{\n#else\n{\n#endif\n} } int size() { return 1; } }",
        'const char* s = "__global__ void k() {"; int size() { return 1; }',
        'auto s = R"x(__device__ f() {)x"; int size() { return 1; }',
        "/* __device__ */ int size() { return 1; }",
        "MY_HOST __device__ int size() { return 1; }",
        "__device__ int table[2] = {1};",
        "#define KERNEL __global__ void k()\nint size() { return 1; }",
        "void f() { go([] __device__ () { touch(); }, [] { return 1; }); }",
        "__global__ void k(int size = 1) { touch(); }",
    ],
)
def test_what_the_host_may_use_is_never_taken_for_device_code(text):
    assert read_source(text).rest != read_source(text.replace("1", "2")).rest


def test_tests_are_known_by_their_frameworks_names():
    text = '\ufeffTYPED_TEST(A, B) {}\r\nTEST_CASE("a \\"b\\"", "[t]") { {} }\nSCENARIO("c") {}'
    assert list(read_source(text).tests) == ["A_B", 'a "b"', "Scenario: c"]
