"""What the summary and the JSON say of a long list of defects, and what all reports share."""

import json
import re

import junitparser
import pytest

from cudasan_batch.queries.store.records import TimeSpent
from cudasan_batch.workers.model.note import Note, NoteKind
from standins.bench import CLEAN
from standins.busy_project import ASSERTION, GROUP, KNOWN, BusyProject, commit
from standins.commands import command, command_on, rows
from standins.manual import page
from standins.nights import begin, finding, finish, night, result

NEW = ["write", "behind", *GROUP, "read", "back"]
ORDER = [*NEW, "earlier", *KNOWN]
HEADLINE = "4-byte write 32 bytes past the end of a buffer of 400 bytes"
SOURCE_LINE = "out[i + 3] = 0;"


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return BusyProject(tmp_path_factory.mktemp("busy"))


@pytest.fixture(scope="module")
def reports(project):
    paths = {kind: project.root.parent / kind for kind in ("json", "markdown", "junit", "sarif")}
    command(project.store, "report", *(f"--{kind}={path}" for kind, path in paths.items()))
    texts = {kind: path.read_text() for kind, path in paths.items()}
    return texts | {"summary": command(project.store, "summary")[0]}


def entries(summary):
    return re.findall(r"^ *(\w+)  [\w-]+  memcheck", summary, re.MULTILINE)


def test_an_entry_explains_its_defect_and_has_what_came_behind_it(reports):
    assert f"""
write  new  memcheck invalid-access (error)
  {HEADLINE}
  in kernel_write at src/a.cu:3
    3 | {SOURCE_LINE}
  also at line 4
  tests   Fill/1, Fill/2 (unit)
  owner   @Sorting
  repeat  compute-sanitizer --tool=memcheck ./unit Fill/1

    behind  new  memcheck invalid-access (error)
""" in reports["summary"]


def test_a_long_list_shows_its_top_and_says_how_to_see_the_rest(project, reports):
    summary = reports["summary"]
    assert entries(summary) == ["write", "behind", *GROUP[:3], "read", "back"]
    assert summary.count("5 invalid-access defects have store_tile (src/a.cu) on their") == 1
    assert re.findall(r"and (\d+) more defects, which `summary --all` lists", summary) == [
        "2",
        "116",
    ]
    assert entries(command(project.store, "summary", "--all")[0]) == ORDER


def test_a_green_night_with_many_known_defects_is_short(project):
    lines = command(project.store, "summary", project.runs[1])[0].splitlines()
    assert lines[0].startswith("Passed") and len(lines) < 20
    assert "  and 115 more defects, which `summary --all` lists" in lines


def test_every_report_has_the_same_order(project, reports):
    sarif = json.loads(reports["sarif"])["runs"][0]["results"]
    assert [each["message"]["text"].split()[-1].strip(".") for each in sarif] == ORDER
    assert [each["fingerprint"] for each in json.loads(reports["json"])["defects"]] == ORDER
    assert [each["fingerprint"] for each in rows(project.store, "summary")] == ORDER
    assert re.findall(r"\| kernel_(\w+) at", reports["markdown"])[:100] == ORDER[:100]


def test_every_report_has_the_explanation_and_the_source_line(project, reports):
    shown = {
        f"show {format}": command(project.store, "show", "write", f"--format={format}")[0]
        for format in ("table", "markdown", "json")
    }
    for name, text in (reports | shown).items():
        assert HEADLINE in text and SOURCE_LINE in text, name
    assert [name for name in ("summary", "markdown", "sarif") if "0x7f00" in reports[name]] == []
    assert "4-byte write 64 bytes past the end" in shown["show table"]


def test_junit_gives_the_headline_the_assertion_and_the_reason_for_a_skip(reports):
    (suite,) = junitparser.JUnitXml.fromstring(reports["junit"].encode())
    messages = {case.name: case.result[0].message for case in suite if case.result}
    assert messages["Fill/1"] == HEADLINE
    assert (messages["Sum/1"], messages["Fp8/0"]) == (ASSERTION.format(1), "needs sm_90")
    assert messages["Sum.Half"] == "float16 is not float32 (passes without the sanitizer)"


def test_failures_and_skips_are_grouped_by_their_reason(reports):
    assert f"""
Failed tests:
  Sum.Half (unit) under memcheck: float16 is not float32 (passes without the sanitizer)
  Sum/0 (unit), Sum/1 (unit) under memcheck: {ASSERTION.format(0)} (or the same with other numbers)
""" in reports["summary"]
    assert "  Fp8/0 (unit), Fp8/1 (unit) under memcheck: needs sm_90\n" in reports["summary"]
    assert "| Fp8/0 (unit), Fp8/1 (unit) | memcheck | needs sm_90 |" in reports["markdown"]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--status=new", NEW),
        ("--status=reopened --status=fixed", ["back", "gone"]),
        ("--owner=sorting", ["write"]),
        ("--owner=@all --status=new", NEW[1:]),
        ("--owner=@kernel", []),
    ],
)
def test_the_summary_is_filtered_by_status_and_owner(project, flags, expected):
    summary = command(project.store, "summary", "--all", *flags.split())[0]
    assert entries(summary) == expected
    assert re.search(rf"^{len(expected)} defects? with the (status|owner) ", summary, re.MULTILINE)


def test_the_filters_apply_to_rows_and_to_rules(project):
    (row,) = rows(project.store, "summary", "--owner=sorting")
    assert (row["headline"], row["access"], row["distance_bytes"]) == (HEADLINE, "write", 32)
    rules = command(project.store, "summary", "--owner=sorting", "--suppressions")[0]
    assert re.findall(r"\[\[(\w+)", rules) == ["suppress"] and 'fingerprint = "write"' in rules
    assert "'old' is not one of" in command(project.store, "summary", "--status=old", code=2)[1]


@pytest.mark.parametrize(
    ("ending", "findings", "flags", "expected"),
    [
        ("clean", [], [], []),
        ("clean", [], ["-v"], ["Pool", "leaks", "Time"]),
        ("failed", [], [], ["Pool"]),
        ("timeout", [], [], ["Time"]),
        ("found", [finding("t", "a", kind="leak")], [], ["leaks"]),
    ],
)
def test_routine_notes_appear_only_where_they_matter(tmp_path, ending, findings, flags, expected):
    writer = begin(tmp_path)
    writer.add([result("t", ending)], findings)
    notes = [Note(NoteKind.POOLS_OFF, names=["PyTorch"]), Note(NoteKind.NO_LEAK_CHECK)]
    finish(writer, exit_code=0, remarks=notes, timing=[TimeSpent(part="sweep", seconds=2)])
    summary = command(tmp_path, "summary", *flags)[0]
    assert re.findall("Pool|leaks|Time", summary) == expected


# The JSON.


def test_the_json_has_the_verdict_the_defects_and_the_tests(project, reports):
    document = json.loads(reports["json"])
    assert document["verdict"]["reasons"] == [
        "9 defects fail the run",
        "11 results were unchecked",
        "3 results failed with no device fault to explain it",
    ]
    defects = {each["fingerprint"]: each for each in document["defects"]}
    write = defects["write"]
    assert (write["file"], write["line"], write["source"].strip()) == ("src/a.cu", 3, SOURCE_LINE)
    assert write["repeat"].endswith(" Fill/1") and write["verify"] == "cudasan-batch verify write"
    assert [(each["line"], each["distance_bytes"]) for each in write["other_lines"]] == [(4, 64)]
    assert (defects["behind"]["after_fault"], defects["group4"]["helper"]) == (
        "write",
        "store_tile",
    )
    returns = {name: each["came_back"] for name, each in defects.items() if each["came_back"]}
    assert {name: (each["run_id"], each["commits"]) for name, each in returns.items()} == {
        "earlier": (project.runs[2], f"{commit(2)}..{commit(3)}"),
        "back": (project.runs[3], f"{commit(3)}..{commit(4)}"),
    }
    assert [(each["fingerprint"], each["status"]) for each in document["unseen_defects"]] == [
        ("gone", "fixed")
    ]
    failed = document["failed_tests"][-1]
    assert (failed["reason"], failed["repeat"].split()[-1]) == (ASSERTION.format(1), "Sum/1")
    assert (len(document["unchecked_tests"]), len(document["flaky_tests"])) == (11, 1)


def test_the_manual_has_every_key_of_the_json(reports):
    document, manual = json.loads(reports["json"]), page("docs/reference/formats.md")
    objects = {
        "the-verdict-in-json": document["verdict"],
        "a-defect-in-json": document["defects"][0],
        "a-test-in-json": document["failed_tests"][0],
    }
    for anchor, value in objects.items():
        assert set(manual.section(anchor).keys) == set(value)
    section = manual.section("json")
    assert set(section.keys) == set(document).union(*objects.values())
    assert {*document["run"], *document["skipped_tests"][0]} <= set(section.code)


@pytest.mark.parametrize(
    ("tests", "run", "reasons"),
    [
        ({"t": "clean"}, {}, []),
        ({"t": "flaky"}, {}, []),
        ({"t": "flaky"}, {"fail_on_flaky": True}, ["1 result was flaky, and fail_on_flaky is set"]),
        ({}, {"problems": ["no GPU"]}, ["no GPU"]),
    ],
)
def test_the_json_has_reasons_exactly_if_the_run_did_not_pass(tmp_path, tests, run, reasons):
    night(tmp_path, tests, **run)
    verdict = json.loads(command(tmp_path, "report", "--json", "-")[0])["verdict"]
    assert (verdict["passed"], verdict["reasons"]) == (not reasons, reasons)


def test_a_sweep_can_print_nothing_but_the_json(bench):
    suite = bench.gtest({"A.Fails": [CLEAN, "fail"]})
    output, errors = command_on(bench, "submit", suite, "--json", "-", code=4)
    assert [each["test"] for each in json.loads(output)["failed_tests"]] == ["A.Fails"]
    assert errors.endswith("Failed: tests failed under memcheck\n")
    assert "--json FILE also has the tests" in command(bench.store, "summary", "--format=json")[1]


def test_a_defect_is_still_reported_if_the_run_that_last_saw_it_is_damaged(tmp_path):
    runs = [night(tmp_path, {"t": "a"}) for _ in range(4)]
    night(tmp_path, {"t": "skipped"})
    command(tmp_path, "diff")  # It saves a checkpoint, which stands for those runs.
    findings = tmp_path / "runs" / runs[-1] / "findings.parquet"
    findings.write_bytes(bytes(findings.stat().st_size))
    html = tmp_path / "page.html"
    output, errors = command(tmp_path, "report", "--json", "-", "--html", html)
    (defect,) = json.loads(output)["unseen_defects"]
    assert (defect["function"], defect["message"]) == ("kernel_a", "its record cannot be read")
    assert runs[-1] in errors and "kernel_a" in html.read_text()


def test_two_reports_cannot_share_a_file(tmp_path):
    errors = command(tmp_path, "report", "--json", "-", "--junit", "-", code=2)[1]
    assert "--junit and --json cannot both write -" in errors
