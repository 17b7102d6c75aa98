"""From what the user named to listed tests, and the files that they depend on."""

import hashlib
import os
import threading
from contextlib import closing

import pytest

from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.process.launcher import Processes
from cudasan_batch.workers.suites.files import FileState, file_state, files_of
from cudasan_batch.workers.suites.listing import list_suites
from cudasan_batch.workers.suites.model import Source
from standins import suites
from standins.bench import CLEAN
from standins.in_process import sweep


def sources(bench, *paths):
    return [Source(root=str(bench.path), path=path) for path in paths]


@pytest.fixture
def capture(bench, monkeypatch):
    monkeypatch.setattr("cudasan_batch.workers.suites.listing.LISTING_THREADS", 4)
    with closing(Processes(bench.env)) as processes:
        yield processes.capture


def test_a_suites_name_is_text_even_if_its_files_name_is_not_utf_8(bench, capture):
    program = bench.script(os.fsdecode(b"caf\xe9"), "true")
    (listing,) = list_suites(sources(bench, str(program)), bench.env, capture)
    assert [group.suite for group in listing.groups] == ["caf\ufffd"]


def test_a_listing_does_not_wait_for_a_slower_one(bench, capture):
    for name in ("slow", "quick"):
        bench.gtest({"A.One": CLEAN}, name)
    released = threading.Event()

    def held(program):
        assert program.argv[0].endswith("quick") or released.wait(20)
        return capture(program)

    listings = list_suites(sources(bench, "slow", "quick"), bench.env, held)
    first = next(listings)
    released.set()
    assert (first.index, first.total, first.source, first.unlisted) == (1, 2, 1, False)
    assert first.files == {str(bench.path / "quick"): file_state(str(bench.path / "quick"))}
    assert [listing.groups[0].suite for listing in listings] == ["slow"]


@pytest.mark.parametrize("slow", ["ctest", "other/cases"])
@pytest.mark.parametrize(
    ("paths", "expected"),
    [
        (("build", "other/cases"), ["cases", "cases/cases"]),
        (("other/cases", "build"), ["cases", "build/cases"]),
    ],
)
def test_suite_names_do_not_depend_on_which_is_listed_first(bench, capture, slow, paths, expected):
    suites.ctest_directory(bench, 'add_test(NAME all COMMAND "${SUITE}")')
    bench.gtest({"A.One": CLEAN}, "other/cases")
    other_has_answered = threading.Event()

    def delayed(program):
        if program.argv[0].endswith(slow):
            assert other_has_answered.wait(60)
            return capture(program)
        answer = capture(program)
        if program.argv[0].endswith("/cases"):  # ctest itself answers before its binary does.
            other_has_answered.set()
        return answer

    listings = list_suites(sources(bench, *paths), bench.env, delayed)
    names = {each.index: group.suite for each in listings for group in each.groups}
    assert names == dict(enumerate(expected))


def test_a_missing_suite_is_refused_before_anything_is_listed(bench, capture):
    with pytest.raises(NotFound, match="absent: no such"):
        list_suites(sources(bench, "absent"), bench.env, capture)


def test_a_file_is_read_again_only_when_it_has_been_touched(bench):
    path = str(bench.write("file", "one"))
    state = file_state(path)
    assert state.digest == hashlib.sha256(b"one").hexdigest()
    stale = FileState("not read", state.signature)
    assert file_state(path, stale) is stale
    bench.write("file", "other")
    assert file_state(path, stale).digest == hashlib.sha256(b"other").hexdigest()
    os.remove(path)
    assert file_state(path, state).digest is None


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("python3 check.py out.txt", ["check.py"]),
        ("mpirun -n 2 python3.12 -X dev -u check.py out.txt", ["check.py"]),
        ("bash -eo pipefail run.sh out.txt", ["run.sh"]),
        ("cmake -DA=1 -P run.sh out.txt", ["run.sh"]),
        ("python3 -m module out.txt", []),
        ("python3 -mmodule out.txt", []),
        ("sh -ec out.txt", []),
        ("program --log out.txt check.py", ["program"]),
    ],
)
def test_a_command_depends_on_its_script_and_never_on_its_outputs(bench, command, expected):
    for name in ("check.py", "run.sh", "out.txt"):
        bench.write(name, "")
    bench.script("program", "")
    program = Program("command", tuple(command.split()), str(bench.path))
    assert files_of(program, []) == {str(bench.path / name) for name in expected}


ONE = "def test_one(): pass\n"
COUNTS = "open('collections', 'a').write('.')\n"


def project(bench, files):
    bench.env["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    for name, text in {"pytest.ini": "", "conftest.py": COUNTS, **files}.items():
        bench.write(name, text)


def collections(bench):
    return len((bench.path / "collections").read_text())


def test_files_node_ids_and_directories_of_one_project_are_collected_once(bench):
    two = ONE + "def test_two(): pass\n"
    fixtures = "import pytest\n@pytest.fixture\ndef own(): pass\n"
    files = {"a/test_a.py": two, "a/test_b.py": two, "c/test_c.py": ONE, "c/conftest.py": fixtures}
    project(bench, files)
    listings = suites.listings(bench, "a/test_a.py", "a/test_b.py::test_two", "c")
    assert {g.suite: [t.name for t in g.tests] for each in listings for g in each.groups} == {
        "test_a.py": ["a/test_a.py::test_one", "a/test_a.py::test_two"],
        "test_b.py": ["a/test_b.py::test_two"],
        "c": ["c/test_c.py::test_one"],
    }
    assert list(listings[2].files) == [str(bench.path / "c/test_c.py")]
    assert collections(bench) == 1


@pytest.mark.parametrize(
    "breaks",
    [
        "import absent",
        "import os; os.abort()",
        "raise SystemExit(0)",
        "import pytest; pytest.exit('no', 0)",
    ],
)
def test_a_file_that_breaks_the_collection_costs_only_its_own_suite(bench, breaks):
    project(bench, {f"test_{n}.py": breaks if n == 1 else ONE for n in range(5)})
    tests = [each.groups[0].tests for each in suites.listings(bench, "test_*.py")]
    assert [bool(test.broken) for [test] in tests] == [False, True, False, False, False]
    assert collections(bench) <= 3


SIZED = "import pytest, sizes\n@pytest.mark.parametrize('n', sizes.ALL)\ndef test_n(n): pass\n"
DESELECTS = "def pytest_collection_modifyitems(items): del items[1:]\n"


@pytest.mark.parametrize(
    ("files", "paths"),
    [
        ({"a/test_x.py": ONE, "b/test_x.py": ONE}, ["a/test_x.py", "b/test_x.py"]),
        ({"a/pytest.ini": "", "a/test_a.py": ONE, "test_b.py": ONE}, ["a/test_a.py", "test_b.py"]),
        ({"a/test_a.py": ONE, "a/check.py": ONE}, ["a", "a/check.py"]),
        ({"a/conftest.py": DESELECTS, "a/test_a.py": ONE, "b/test_b.py": ONE}, ["a", "b"]),
        (
            {
                "a/sizes.py": "ALL = [1]",
                "a/test_a.py": SIZED,
                "b/sizes.py": "ALL = [2, 3]",
                "b/test_b.py": SIZED,
            },
            ["a/test_a.py", "b/test_b.py"],
        ),
    ],
    ids=["base names", "rootdirs", "overlap", "hooks", "helper modules"],
)
def test_suites_that_would_affect_each_other_list_what_they_do_alone(bench, files, paths):
    project(bench, files)
    alone = [names for path in paths for names in suites.listed(bench, path).values()]
    assert all("::" in name for names in alone for name in names)
    assert list(suites.listed(bench, *paths).values()) == alone


def test_directories_and_globs_give_suites_with_lasting_names(bench):
    for name in ("out/a/unit", "out/b/unit", "out/b/other"):
        bench.gtest({f"A.{name.replace('/', '_')}": CLEAN}, name)
    bench.script("out/deploy.sh", "touch deployed")
    for given in ("out", "out/*/*"):
        assert set(suites.listed(bench, given)) == {
            "a/unit",
            "b/unit",
            "other",
        }
    assert not (bench.path / "deployed").exists()


def test_what_does_not_exist_or_holds_nothing_is_named(bench):
    with pytest.raises(UsageError, match="absent: no such"):
        sweep(bench, "absent")
    (bench.path / "empty").mkdir()
    assert sweep(bench, "empty").run.problems == ["empty cannot be listed: it holds no tests"]
