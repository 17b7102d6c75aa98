"""What `show` and the summaries give to the person who takes a defect on."""

import html
import re

import pytest
from markdown_it import MarkdownIt

from cudasan_batch.orchestrator.settings.codeowners import CodeOwners
from standins.commands import command, rows
from standins.nights import begin, finding, finish, night, result
from standins.story import repeated_by

ISSUE = "https://example.invalid/issues/7?a=b|c"


@pytest.fixture
def store(bench, monkeypatch):
    monkeypatch.chdir(bench.path)
    return bench.store


def run_with(store, *findings, **run):
    writer = begin(store, **run)
    writer.add([result(each.test, "a") for each in findings], list(findings))
    finish(writer, exit_code=1, failing=run.get("failing"))


def rendered(text):
    return MarkdownIt("commonmark").enable("table").render(text)


def markdown_summary(store):
    command(store, "report", "--markdown", "summary.md")
    return (store.parent / "summary.md").read_text()


@pytest.mark.parametrize(
    ("pattern", "covered", "not_covered"),
    [
        ("*.cu", "a.cu src/x/a.cu", "a.cuh"),
        ("/src/", "src/a src/x/a", "lib/src/a src"),
        ("src/", "src/a lib/src/x/a", "srcs/a"),
        ("src/*", "src/a", "src/x/a lib/src/a"),
        ("src/x", "src/x src/x/a", "lib/src/x src/xy"),
        ("**/gen", "gen/a src/x/gen/a", "generated/a"),
        ("src/**/a?.cu", "src/a1.cu src/x/y/a2.cu", "src/a.cu"),
        ("src/**", "src/a src/x/a", "src"),
        ("*", "a x/y/a", ""),
        ("!a", "", "a b"),
        ("a[z-a]", "", "a az"),
    ],
)
def test_codeowners_patterns(pattern, covered, not_covered):
    owners = CodeOwners(f"{pattern} @team")
    assert [
        path for path in f"{covered} {not_covered}".split() if owners.of(path)
    ] == covered.split()


def test_the_last_rule_of_each_section_names_the_owners():
    owners = CodeOwners(
        "* @all\n# /src/ @nobody\n/src/ @a b@example.invalid # ask @c\n/src/free/\nmy\\ file @d\n"
        "^[Kernels][2] @gpu\n*.cu\nold.cu @e"
    )
    assert {path: owners.of(path) for path in ["x", "src/k.cu", "src/free/old.cu", "my file"]} == {
        "x": ["@all"],
        "src/k.cu": ["@a", "b@example.invalid", "@gpu"],
        "src/free/old.cu": ["@e"],
        "my file": ["@d"],
    }


def test_owners_and_issues_come_from_todays_settings_and_codeowners(bench, store):
    in_library = finding("v", "c", file="/usr/include/thrust/copy.h")
    run_with(store, finding("t", "a"), finding("u", "b"), in_library)
    assert {row["owner"] for row in rows(store, "summary")} == {None}
    bench.write(".github/CODEOWNERS", "\ufeff/src/ @kernels\r\n")
    bench.write(
        "cudasan.toml",
        f"[[triage]]\nfingerprint = '[a]'\nissue = '{ISSUE}'\n"
        "[[triage]]\ntest = 'u'\nfile = 'src/*.cu'\nowner = '@tests'\n"
        "[[triage]]\ntest = 't'\nsuite = 'another'\nowner = '@nobody'",
    )
    assert {r["fingerprint"]: (r["owner"], r["issue"]) for r in rows(store, "summary")} == {
        "a": ("@kernels", ISSUE),
        "b": ("@tests", None),
        "c": ("@kernels", None),
    }
    assert rows(store, "show", "a")[0]["issue"] == ISSUE
    for text in command(store, "summary")[0], command(store, "show", "a")[0]:
        assert re.search(rf"owner +@kernels\n *issue +{re.escape(ISSUE)}\n", text)
    for text in markdown_summary(store), command(store, "show", "a", "--format", "markdown")[0]:
        assert f'<a href="{ISSUE.replace("|", "%7C")}">' in rendered(text)


def test_a_mistake_in_the_settings_is_named_and_stops_no_report(bench, store):
    run_with(store, finding("t", "a"))
    bench.write("cudasan.toml", "[[triage]]\nkind = 'race'\nissue = 'PROJECT-7'")
    assert "needs an http or https address" in command(store, "summary")[0]
    assert "needs an http or https address" in command(store, "show", "a")[1]


def test_answers_of_bisect_that_cannot_be_read_stop_no_report(bench, store):
    run_with(store, finding("t", "a"))
    answer = bench.write(".cudasan/bisections/a.json", "{")
    assert rows(store, "show", "a")[0]["bisection"] is None
    answer.unlink()
    answer.parent.rmdir()
    answer.parent.touch()
    assert "The answers of `bisect` are missing: cannot list" in command(store, "summary")[0]


def test_show_as_markdown_is_an_issue_in_which_names_stay_text(store):
    name, raw = "T<b>|*x*", "========= Invalid\n```\n<script>"
    repeat = repeated_by(["/repo/build/unit"])
    run_with(store, finding(name, "a@7", raw=raw, **repeat))
    page = rendered(command(store, "show", "a", "--format", "markdown")[0])
    assert page.startswith("<h2>invalid-access in kernel_a at src/a.cu:7</h2>")
    assert f"<li>{html.escape(name)} (unit, confirmed)</li>" in page
    assert [html.unescape(each) for each in re.findall(r"<code[^>]*>([^<]*)\n</code>", page)] == [
        "Invalid __global__ write of size 4 bytes\nin kernel_a at src/a.cu:7",
        "kernel_a at src/a.cu:7",
        raw,
        "compute-sanitizer --tool=memcheck build/unit",
        "cudasan-batch verify a",
    ]


def test_show_says_why_a_defect_was_not_checked_and_when_it_was_fixed(store):
    night(store, {"t": "a"}, git_commit="c1")
    skipped = night(store, {"t": "skipped"}, git_commit="c2")
    reason = f"in run {skipped}, a test that showed it had no result that can show a fix on H100"
    assert f"status open\nopen because {reason}" in command(store, "show", "a")[0]
    fixed = night(store, {"t": "clean"}, git_commit="c3")
    text = command(store, "show", "a")[0]
    assert "status fixed" in text and "open because" not in text
    assert f"UTC, run {fixed}\n  fixed in c1..c3" in text


def test_a_triage_rule_must_match_one_finding_in_all_of_its_keys(bench, store):
    run_with(store, finding("t", "a", suite="one"), finding("u", "a", suite="two"))
    rule = "[[triage]]\nsuite = '{}'\ntest = 'u'\nowner = '@{}'\n"
    bench.write("cudasan.toml", rule.format("one", "wrong") + rule.format("two", "right"))
    assert [row["owner"] for row in rows(store, "summary")] == ["@right"]


def test_the_view_of_defects_has_the_owner_of_an_open_and_of_a_fixed_defect(bench, store):
    night(store, {"t": "a", "u": "b", "v": "c"})
    night(store, {"t": "a", "u": "clean", "v": "c"})
    sql = "SELECT status, owner FROM Defects ORDER BY fingerprint"
    assert [row["owner"] for row in rows(store, "sql", sql)] == [None] * 3
    bench.write("CODEOWNERS", "/src/ @kernels")
    bench.write("cudasan.toml", "[[triage]]\ntest = 'u'\nowner = '@sorting'")
    assert [tuple(row.values()) for row in rows(store, "sql", sql)] == [
        ("open", "@kernels"),
        ("fixed", "@sorting"),
        ("open", "@kernels"),
    ]


def test_show_and_the_summary_agree_on_a_defect_that_is_suppressed_in_one_test(store):
    run_with(store, finding("t", "-a"), finding("u", "a"))
    for arguments in (["summary"], ["show", "a"]):
        assert [row["suppressed_by"] for row in rows(store, *arguments)] == [None]


def test_the_verdict_leads_and_then_what_is_most_severe(store):
    kinds = {"a": "leak", "b": "race", "c": "invalid-access", "d": "api-error"}
    findings = [finding(f"t{name}", name, kind=kind) for name, kind in kinds.items()]
    for failing, order in [("abcd", "cbda"), ("a", "acbd")]:
        run_with(store, *findings, failing=list(failing), missing_suites=["lost"])
        for text in command(store, "summary")[0], markdown_summary(store):
            first, second = [line for line in text.splitlines() if line][:2]
            assert first.endswith("Failed: findings under memcheck") and second.endswith(
                "run had: lost"
            )
            assert "".join(dict.fromkeys(re.findall(r"kernel_(\w)", text))) == order


def test_a_pass_stands_with_its_condition(store):
    night(store, {"t": "clean"}, filter="t*")
    for text in command(store, "summary")[0], markdown_summary(store):
        assert "Passed under memcheck, but only a part of the tests ran" in text.splitlines()[0]


def test_the_markdown_summary_gives_the_commits_since_the_run_before(store):
    night(store, {"t": "clean"}, git_commit="1" * 40, git_branch="main")
    assert f"- Commit {'1' * 12} on main\n" in markdown_summary(store)
    night(store, {"t": "a"}, git_commit="2" * 40, git_branch="topic", git_dirty=True)
    line = f"- Commits {'1' * 12}..{'2' * 12} on topic, with uncommitted changes\n"
    assert line in markdown_summary(store)
