import html
import re

import junitparser
import pytest

from cudasan_batch.orchestrator.reports.report import Report
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.workers.model.note import Note, NoteKind
from standins.commands import command, rows
from standins.nights import begin, finding, finish, night, result
from standins.story import repeated_by

HOSTILE = "=cmd</script><img src=x onerror=\"document.title='run'\">&'\x01|{{7*7}}"
SHOWN = HOSTILE.replace("\x01", "\\x01")
TONIGHT = {
    "old": "kept?",
    "shaky": "flaky",
    HOSTILE: "fresh@7",
    "mended": "clean",
    "slow": "timeout",
    "off": "skipped",
    "ok": "-quiet",
    None: "stray",
}


@pytest.fixture
def written(bench):
    night(bench.store, {"old": "kept", "mended": "gone"})
    night(bench.store, TONIGHT)

    def write(kind):
        path = bench.path / "out" / f"report.{kind}"
        command(bench.store, "report", f"--{kind}", path)
        return path

    return write


def test_junit(written):
    document = junitparser.JUnitXml.fromfile(str(written("junit")))
    cases = {
        case.name: [type(each).__name__ for each in case.result]
        for suite in document
        for case in suite
    }
    assert cases == {
        "old": ["Failure", "Error"],
        "shaky": [],
        SHOWN: ["Failure"],
        "(no single test)": ["Failure"],
        "slow": ["Error"],
        "off": ["Skipped"],
        "mended": [],
        "ok": [],
    }
    assert (document.tests, document.failures, document.errors) == (8, 3, 2)


def test_a_run_that_checked_nothing_is_not_green_in_junit(bench):
    night(bench.store, {}, problems=["no GPU"])
    command(bench.store, "report", "--junit", bench.path / "a.xml")
    assert junitparser.JUnitXml.fromfile(str(bench.path / "a.xml")).errors == 1


def test_markdown(written):
    from markdown_it import MarkdownIt

    page = MarkdownIt("commonmark").enable("table").render(written("markdown").read_text())
    assert page.startswith("<h2>cudasan-batch: Failed: findings under memcheck</h2>")
    assert f"{SHOWN} (unit)" in map(html.unescape, re.findall(r"<td>([^<]*)</td>", page))
    assert "<td>fixed</td>" in page


def test_unchecked_and_flaky_tests_are_listed_and_counted_alike_everywhere(bench, written):
    totals = [
        "7 results: 2 clean, 2 with findings, 2 unchecked (1 with findings), 1 skipped",
        "1 flaky",
    ]
    summary, markdown = command(bench.store, "summary")[0], written("markdown").read_text()
    for text in (summary, markdown, written("html").read_text()):
        assert all(line in text for line in totals)
    for text in (summary, markdown):
        unchecked, flaky = text.split("Unchecked tests")[1].split("Flaky tests")
        assert re.findall(r"\b(old|slow|shaky) [(|]", unchecked) == ["old", "slow"]
        assert re.search("shaky.*another try: crashed", flaky)
    latest = rows(bench.store, "runs")[0]
    assert (latest["unchecked"], latest["flaky"]) == (2, 1)
    assert [row["test"] for row in rows(bench.store, "query", "unchecked-tests")] == ["old", "slow"]


def test_the_summary_groups_suites_by_their_processes_per_gpu(tmp_path):
    def tuned(suite, procs, speedup=(), **more):
        place = {"suite": suite, "tool": "memcheck", "gpu_name": "H100"}
        return {**place, "procs": procs, "speedup": speedup, **more}

    tuning = [tuned(name, [14]) for name in "abcd"]
    tuning += [tuned("slow", [1, 14], [1.0, 0.8]), tuned("big", [3], memory_limit=3)]
    night(tmp_path, {"t": "clean"}, tuning=tuning)
    assert (
        "Processes per GPU: 14 for a (memcheck), b (memcheck) and 2 more; 3 for big (memcheck);"
        " 1 for slow (memcheck). GPU memory allowed at most 3 for big (memcheck).\n"
    ) in command(tmp_path, "summary", "-v")[0]


def test_an_unchecked_result_is_not_also_called_incomplete(tmp_path):
    night(tmp_path, {"slow": "timeout", "ok": "clean"})
    summary = command(tmp_path, "summary")[0]
    assert summary.startswith("Failed: not everything was checked under memcheck\n")
    assert "1 unchecked" in summary
    assert "incomplete" not in summary.lower()


def test_a_misspelt_name_in_the_template_is_an_error(tmp_path, monkeypatch):
    night(tmp_path, {"t": "clean"})
    monkeypatch.delattr(Report, "defect_totals")
    errors = command(tmp_path, "report", "--html", tmp_path / "a", code=3)[1]
    assert "UndefinedError" in errors


def test_top_notes_are_in_every_report_and_fail_none(tmp_path):
    night(tmp_path, {"t": "clean"}, missing_suites=["python"])
    reports = {kind: tmp_path / kind for kind in ("html", "junit", "sarif", "markdown")}
    command(tmp_path, "report", *(f"--{kind}={path}" for kind, path in reports.items()))
    assert [kind for kind, path in reports.items() if "lacks 1 suite" not in path.read_text()] == []
    document = junitparser.JUnitXml.fromfile(str(reports["junit"]))
    assert (document.failures, document.errors, document.skipped) == (0, 0, 1)


def test_junit_marks_nvidias_libraries_and_has_commands_for_any_checkout(tmp_path):
    stored = repeated_by(["/repo/build/unit"])
    writer = begin(tmp_path)
    writer.add(
        [result("t", "a?", **stored)],
        [finding("t", "a", nvidia_library="libcublas", **stored)],
    )
    finish(writer, exit_code=1, failing=["a"])
    command(tmp_path, "report", "--junit", tmp_path / "a.xml")
    ((case,),) = junitparser.JUnitXml.fromfile(str(tmp_path / "a.xml"))
    assert case.result[0].message.endswith("(inside NVIDIA's libcublas)")
    commands = [each.text.splitlines()[-1] for each in case.result]
    assert commands == ["compute-sanitizer --tool=memcheck build/unit"] * 2


@pytest.mark.parametrize(
    ("findings", "run", "headline"),
    [
        ([], {}, "Passed under memcheck"),
        ([finding("t", "-a")], {}, "Passed under memcheck"),
        ([], {"filter": "A*"}, "Passed under memcheck, but only a part of the tests ran (A*)"),
        (
            [],
            {"shard": "2/3"},
            "Passed under memcheck, but only a part of the tests ran (shard 2/3)",
        ),
        (
            [],
            {"left_out": 7},
            "Passed under memcheck, but only a part of the tests ran (7 results left out)",
        ),
        ([finding("t", "old")], {}, "Passed under memcheck, but 1 known defect was passed over"),
        (
            [finding("t", "a"), finding("t", "old")],
            {},
            "Passed under memcheck, but 2 defects were passed over",
        ),
        (
            [finding(None, "a", kind="leak", severity="warning")],
            {},
            "Passed under memcheck, but 1 per-process leak was passed over",
        ),
    ],
)
def test_a_pass_never_stands_without_its_conditions(tmp_path, findings, run, headline):
    night(tmp_path, {"t": "old"})
    writer = begin(tmp_path, **run)
    writer.add([result("t", gpu_name="H100")], findings)
    finish(writer, exit_code=0, failing=[])
    store = Store(tmp_path, print)
    assert Report(store, store.run("latest")).headline == headline


def test_a_pass_says_that_autotune_configurations_were_left_out(tmp_path):
    writer = begin(tmp_path)
    writer.add([result("t")], [])
    note = Note(NoteKind.CONFIGS_LEFT_OUT, names=["python"])
    finish(writer, exit_code=0, failing=[], remarks=[note])
    lines = command(tmp_path, "summary")[0].splitlines()
    assert lines[0] == "Passed under memcheck, but only some autotune configurations were launched"
    assert note.sentence in lines


@pytest.mark.parametrize(
    ("ending", "failing"),
    [
        ({"exit_code": 1, "failing": ["a"]}, {"a"}),
        ({"exit_code": 1, "failing": ["leak"]}, {"leak"}),
        ({"exit_code": 0, "failing": []}, set()),
        (None, {"a", "b"}),
    ],
)
def test_only_a_run_with_no_verdict_is_failed_by_every_defect(tmp_path, ending, failing):
    leak = finding(None, "leak", kind="leak", severity="warning")
    writer = begin(tmp_path)
    writer.add([result("t", "a")], [*(finding("t", each) for each in ("a", "b", "-c")), leak])
    if ending:
        finish(writer, **ending)
    else:
        writer.close()
    store = Store(tmp_path, print)
    defects = Report(store, store.run("latest")).defects
    assert {defect.fingerprint for defect in defects if defect.fails_run} == failing
