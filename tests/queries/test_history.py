import pytest

from cudasan_batch.queries.history import changes
from cudasan_batch.queries.history.launches import DefectKernel, KernelChecks
from cudasan_batch.queries.read.defect_history import defect_detail
from cudasan_batch.queries.read.saved_queries import saved_queries
from cudasan_batch.queries.read.user_sql import open_views
from cudasan_batch.queries.store.reader import Reader, Store
from cudasan_batch.queries.store.records import KernelRow, LaunchListRow
from standins.nights import PLACE, begin, finish, night

pytestmark = pytest.mark.usefixtures("all_optimizers")

FILTERED = {"filter": "other*"}
STORIES = {
    "no history": ([{"t": "a"}], {"a": "new"}),
    "seen again": ([{"t": "a"}, {"t": "a b"}], {"a": "persisting", "b": "new"}),
    "gone": ([{"t": "a"}, {"t": "clean"}], {"a": "fixed"}),
    "fixed long ago": ([{"t": "a"}, {"t": "clean"}, {"t": "clean"}], {}),
    "it returns": ([{"t": "a"}, {"t": "clean"}, {"t": "a"}], {"a": "reopened"}),
    "it returns in another test": ([{"t": "a"}, {"t": "clean"}, {"u": "a"}], {"a": "reopened"}),
    "moved lines": ([{"t": "a@1 a@5"}, {"t": "a@11 a@15"}], {"a": "persisting"}),
    "one more line": ([{"t": "a@1"}, {"t": "a@1 a@5"}], {"a": "new"}),
    "fewer lines, then more": ([{"t": "a@1 a@2"}, {"t": "a@1"}, {"t": "a@1 a@2"}], {"a": "new"}),
    "one line goes, and another comes in another test": (
        [{"t": "a@1", "u": "clean"}, {"t": "clean", "u": "a@5"}],
        {"a": "new"},
    ),
    "its line shows in a further test": (
        [{"t": "a@1"}, {"t": "a@1", "u": "a@1"}],
        {"a": "persisting"},
    ),
    "a time-out": ([{"t": "a"}, {"t": "timeout"}], {"a": "not-checked"}),
    "a skip": ([{"t": "a"}, {"t": "skipped"}], {"a": "not-checked"}),
    "a failure": ([{"t": "a"}, {"t": "failed"}], {"a": "not-checked"}),
    "an expected failure": ([{"t": "a"}, {"t": "xfail"}], {"a": "not-checked"}),
    "a failure between": ([{"t": "a"}, {"t": "xfail"}, {"t": "a"}], {"a": "persisting"}),
    "behind a fault": ([{"t": "a"}, {"t": "b!"}], {"a": "not-checked", "b": "new"}),
    "one of its tests is left": (
        [{"t": "a", "u": "a"}, {"t": "clean", "u": "timeout"}],
        {"a": "not-checked"},
    ),
    "fixed after a time-out": ([{"t": "a"}, {"t": "timeout"}, {"t": "clean"}], {"a": "fixed"}),
    "a filtered run": ([{"t": "a"}, ({"u": "clean"}, FILTERED)], {"a": "not-checked"}),
    "a filtered run between": (
        [{"t": "a"}, ({"u": "clean"}, FILTERED), {"t": "a"}],
        {"a": "persisting"},
    ),
    "a filtered run saw one line": (
        [{"t": "a@1", "u": "a@2"}, ({"u": "a@2"}, FILTERED), {"t": "a@1", "u": "a@2"}],
        {"a": "persisting"},
    ),
    "a broken run between": ([{"t": "a"}, {}, {"t": "timeout"}, {"t": "a"}], {"a": "persisting"}),
    "its test was renamed": ([{"old": "a"}, {"new": "a"}, {"new": "clean"}], {"a": "fixed"}),
    "a batch finding goes": ([{None: "a", "t": "clean"}, {"t": "clean"}], {"a": "fixed"}),
    "a batch is cut short": (
        [{None: "a", "t": "clean"}, {"t": "clean", "u": "timeout"}],
        {"a": "not-checked"},
    ),
    "its suppression expires": ([{"t": "-a"}, {"t": "a"}], {"a": "reopened"}),
    "another label": ([({"t": "a"}, {"label": "x"}), {"t": "a"}], {"a": "new"}),
    "a retry of one commit": ([({"t": "a"}, {"git_commit": "c1"})] * 2, {"a": "new"}),
    "a new branch": ([({"t": "a"}, {"git_branch": "main"}), {"t": "a"}], {"a": "persisting"}),
    "a new branch with a broken run": (
        [({"t": "a"}, {"git_branch": "main"}), ({}, {"problems": ["no GPU"]}), {"t": "a"}],
        {"a": "persisting"},
    ),
    "only another branch had it": (
        [{"t": "clean"}, ({"t": "a"}, {"git_branch": "x"}), {"t": "a"}],
        {"a": "new"},
    ),
}


def write(path, nights):
    return [
        night(path, each[0], **each[1]) if isinstance(each, tuple) else night(path, each)
        for each in nights
    ]


def statuses(path, base=None):
    store = Store(path, print)
    return {row.fingerprint: row.status for row in changes.diff(store, store.run("latest"), base)}


@pytest.mark.parametrize("story", STORIES)
def test_diff(tmp_path, story):
    write(tmp_path, STORIES[story][0])
    assert statuses(tmp_path) == STORIES[story][1]


def test_a_stated_base_stands_alone(tmp_path):
    first, *_ = write(tmp_path, [{"t": "a"}, {"t": "b"}, {"t": "b"}])
    assert statuses(tmp_path, first) == {"a": "fixed", "b": "new"}


def test_a_damaged_run_cannot_make_a_returning_defect_look_old(tmp_path):
    _, fixed, _ = write(tmp_path, [{"t": "a"}, {"t": "clean"}, {"t": "a"}])
    (tmp_path / "runs" / fixed / "results.parquet").write_bytes(b"PAR1")
    assert statuses(tmp_path) == {"a": "new"}


@pytest.mark.parametrize(("ending", "evidence"), [("clean", True), ("xfail", False)])
def test_a_test_that_ended_early_is_no_evidence_that_a_defect_is_absent(tmp_path, ending, evidence):
    for commit, what in enumerate(["clean", ending, "a", ending, "a", ending]):
        gpu = "A100" if commit % 2 else "H100"
        night(tmp_path, {"t": what}, gpu, git_commit=f"c{commit}")
    write(tmp_path / "short", [{"t": "a"}, {"t": ending}])
    short = Reader(open_views(Store(tmp_path / "short", print)))
    assert short.values("SELECT status FROM defects") == ["fixed" if evidence else "open"]
    store = Store(tmp_path, print)
    assert defect_detail(store, "a").introduced_in == ("c1..c2" if evidence else "c0..c2")
    for name in ("intermittent", "platform-specific"):
        saved = saved_queries([])[name]
        assert len(Reader(open_views(store)).table(saved.sql, **saved.defaults)[1]) == evidence


@pytest.fixture(scope="module")
def week(tmp_path_factory):
    path = tmp_path_factory.mktemp("week")
    rule = {"name": "a rule", "reason": "known", "expires": None, "expired": False, "uses": 1}
    usual = {"t": "a", "uu": "a", "vvv": "-s", "wwww": "timeout", "z": "flaky"}
    for day, (gpu, more) in enumerate(
        [
            ("H100", {"x": "rare", "y": "gone"}),
            ("H100", {"x": "clean", "y": "clean"}),
            ("H100", {"x": "rare"}),
            ("A100", {"x": "clean"}),
        ],
        1,
    ):
        night(path, usual | more, gpu, started_at=f"2026-01-0{day}T02:00:00", suppressions=[rule])
    return Store(path, print)


def test_the_defects_view(week):
    _, rows = Reader(open_views(week)).table(
        "SELECT fingerprint, status, day(first_seen), day(last_seen) FROM defects ORDER BY 1"
    )
    assert [tuple(row.values()) for row in rows] == [
        ("a", "open", 1, 4),
        ("gone", "fixed", 1, 1),
        ("rare", "open", 1, 3),
        ("s", "suppressed", 1, 4),
    ]


FIRST_ROWS = {
    "top-defects": (3, {"fingerprint": "a", "tests": 2, "runs": 4}),
    "hot-files": (1, {"file": "/repo/src/a.cu", "defects": 3}),
    "hot-kernels": (3, {"kernel": "kernel_a", "tests": 2}),
    "trend": (4, {"defects": 3, "first_seen": 3, "suppressed": 1}),
    "open-defects": (2, {"fingerprint": "a", "age_days": 3}),
    "intermittent": (1, {"fingerprint": "rare", "test": "x", "seen_in": 2, "missed_in": 1}),
    "slowest-tests": (7, {"test": "wwww", "mean_s": 4}),
    "unchecked-tests": (1, {"test": "wwww", "runs": 4, "reason": "timeout"}),
    "flaky-tests": (1, {"test": "z", "runs": 4, "reason": "another try: crashed"}),
    "suppressions": (1, {"name": "a rule", "uses": 1}),
    "platform-specific": (1, {"fingerprint": "rare", "only_on": "H100", "not_on": ["A100"]}),
    # These runs have no coverage. test_coverage.py checks the rows of runs that do.
    "kernel-coverage": (0, {}),
    "kernel-tests": (0, {}),
    "tests-without-kernels": (0, {}),
    "unlaunched-kernels": (0, {}),
}


@pytest.mark.parametrize("name", saved_queries([]))
def test_saved_queries(week, name):
    saved, (count, first) = saved_queries([])[name], FIRST_ROWS[name]
    _, rows = Reader(open_views(week)).table(saved.sql, **saved.defaults)
    assert (len(rows), {column: rows[0][column] for column in first}) == (count, first)
    assert (
        len(open_views(week, sandbox=True).execute(saved.sql, saved.defaults).fetchall()) == count
    )
    assert saved.description


@pytest.mark.parametrize(
    ("had_the_defect", "launched", "same"),
    [
        ("triton_matmul_128", "triton_matmul_128", True),
        ("triton_matmul_128", "triton_matmul_256", False),
        ("triton_poi_fused_add_0", "triton_poi_fused_add_3", True),
    ],
)
def test_only_a_number_that_a_compiler_made_up_leaves_a_kernel_the_same(
    tmp_path, had_the_defect, launched, same
):
    writer = begin(tmp_path, coverage=True)
    lists = {"kernel_keys": [1], "counts": [1], "shapes": [1]}
    launches = LaunchListRow(**PLACE, test="t", checked=True, complete=True, **lists)
    kernel = KernelRow(kernel_key=1, kernel=launched, function=launched, symbol=launched)
    writer.add_rows({"launch_lists": [launches], "kernels": [kernel]})
    finish(writer)
    store = Store(tmp_path, pytest.fail)
    sought = DefectKernel(had_the_defect, certain=True, **PLACE, test_key=launches.test_key)
    checks = KernelChecks(store, [launches.test_key])
    assert checks.was_checked(sought, store.run("latest")) == same
