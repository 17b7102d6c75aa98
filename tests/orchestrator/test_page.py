"""The page, in a browser. Most tests run on a small run and on one of over 50,000 results."""

import os
import re
import shutil
import time
from types import SimpleNamespace

import pytest
from playwright.sync_api import expect

from cudasan_batch.orchestrator.reports import page_defects
from cudasan_batch.orchestrator.runs.rows import LaunchRows
from cudasan_batch.queries.store.records import KernelRow
from cudasan_batch.workers.model.launches import Launched
from standins.browser import NARROW, column, facts, go, listed, small_page, texts
from standins.commands import rows
from standins.marks import slow
from standins.nights import begin, finding, finish, night, result
from standins.story import DATA, ISSUE, LOST, MISMATCH, OVERRUNS, TRITON, Story, recorded

pytestmark = pytest.mark.xdist_group("browser")
HOSTILE = "</script><img src=x onerror=\"document.title='run'\">&'\x01{{7*7}}"
CUT_OFF = """() => [...document.querySelectorAll("body *")].filter((node) =>
    node.checkVisibility() && !node.matches(".unseen, select, input") && (
        node.getBoundingClientRect().right > innerWidth || node.scrollWidth > node.clientWidth + 1
        && node.clientWidth)
).map((node) => node.outerHTML.slice(0, 100))"""


@pytest.fixture(scope="module")
def findings(tmp_path_factory):
    return recorded(tmp_path_factory.mktemp("imported"))


@pytest.fixture(scope="module", params=[0, slow(50_000)], ids=["history", "50000"])
def told(request, tmp_path_factory, findings):
    """The pages are written after the source has changed."""
    story = Story(tmp_path_factory.mktemp("story"), findings, request.param)
    source = story.root / "src/zoo.cu"
    source.write_text("// A new first line\n" * 3 + source.read_text())
    story.commit()
    return SimpleNamespace(
        **vars(story),
        failed=story.report("html", story.last).as_uri(),
        passed=story.report("html", story.passing).as_uri(),
    )


def opened(page, told, name):
    go(page, told.failed)
    row = page.locator(f"#defect-{told.ids[name]}")
    row.locator("> summary").click()
    expect(row.locator("dl")).to_be_visible()
    return row


@pytest.mark.parametrize(
    ("name", "status", "first", "last"),
    [
        ("triton", "persisting", 1, 2),
        ("misaligned", "fixed", 0, 1),
        ("uninitialized", "not-checked", 0, 1),
    ],
)
def test_a_defect_tells_when_it_was_first_and_last_seen(page, told, name, status, first, last):
    row = opened(page, told, name)
    shown = facts(row)
    assert texts(row, "> summary .badge") == [status]
    for title, run in [("First seen", told.runs[first]), ("Last seen", told.runs[last])]:
        assert f"{run.started_at:%Y-%m-%d %H:%M} UTC at {run.git_commit[:12]}" in shown[title]
    assert ("Open because" in shown) == (status == "not-checked")
    if status == "not-checked":
        assert "can show a fix" in shown["Open because"]
        assert shown["Last shown by"] == "Scan.Large"


def test_the_address_of_an_open_defect_opens_the_page_at_it(page, told):
    row = opened(page, told, "accepted")
    shared = page.url
    page.goto("about:blank")
    page.goto(shared)
    expect(row.locator("dl")).to_be_in_viewport()
    assert page.locator(".row[open]").count() == 1
    go(page, told.failed, f"defect={told.ids['race'][:8]}")
    expect(page.locator(f"#defect-{told.ids['race']} dl")).to_be_in_viewport()
    go(page, told.failed, "defect=0123")
    assert texts(page, "main .warning") == ["This run has no defect 0123."]


def test_results_sort_by_duration(page, told):
    go(page, told.failed, "view=results")
    page.click("[data-sorts=seconds]")
    assert column(page, "seconds")[:4] == [
        "5.0 min",
        "41.0 s",
        "2.5 s",
        "996 ms" if told.padding else "899 ms",
    ]
    page.click("[data-sorts=seconds]")
    assert column(page, "seconds")[0] == "0 ms"
    assert len(column(page, "test")) == 100


@pytest.mark.parametrize(
    ("name", "own"),
    [
        ("triton", "test_triton_past_end at python/test_frameworks.py:19"),
        ("torch", "test_torch at python/test_frameworks.py:11"),
    ],
)
def test_the_users_python_frame_shows_and_no_frame_is_lost(page, told, name, own):
    stack = opened(page, told, name).locator(".frames").last
    assert texts(stack, "code.own") == [own]
    shown = len(texts(stack, "code"))
    hidden = [int(each.split()[0]) for each in texts(stack, "summary")]
    assert shown < 5 < sum(hidden) == len(told.recorded[name].host_stack) - shown
    stack.locator("summary").first.click()
    expect(stack.locator("code")).to_have_count(shown + hidden[0])


def test_a_defect_that_is_new_for_a_second_line_leads_with_it(page, told):
    row = opened(page, told, "read")
    assert texts(row, "> summary :is(.badge, code)") == [
        "new",
        "zoo::load_inlined at src/zoo.cu:16",
    ]
    assert facts(row)["New because"].endswith("at line 16")
    (marked,) = texts(row, "mark")
    assert "int load_called(" in marked


def test_the_header_adds_up_to_the_lists(page, told):
    go(page, told.failed)
    assert texts(page, "#defect-totals p") == [
        "6 defects (2 new, 4 persisting), and 1 suppressed",
        "1 of the defects inside NVIDIA's libraries",
        "2 earlier defects not seen (1 not-checked, 1 fixed)",
    ]
    statuses = [*["new"] * 2, *["persisting"] * 4, "not-checked", "fixed", "suppressed"]
    assert texts(page, ".row > summary .badge") == statuses
    line = texts(page, "#result-totals p")[0].replace(",", "")
    total, *parts = map(int, re.findall(r"\d+", line))
    assert total == sum(parts) == 1553 + told.padding
    assert texts(page, "#tabs .badge") == ["6", "604", f"{total:,}"]


def test_rare_failures_come_first_and_the_rest_are_grouped(page, told):
    go(page, told.failed)
    page.click("#tab-troubles")
    expect(page.locator(".row")).to_have_count(6)
    assert texts(page, ".row > summary") == [
        "timeout Unchecked: timed out Scan.Large",
        "crashed Unchecked: killed by SIGSEGV Sort.Empty",
        f"failed Failed: {MISMATCH} Transpose.Square",
        "flaky Flaky: another try: crashed Streams.Overlap",
        f"not-run Unchecked: {LOST} 600 results",
        "skipped Skipped: needs sm_89 Fp8.Convert",
    ]
    page.locator(".row > summary").nth(4).click()
    expect(page.locator(".row").nth(4).locator(".more")).to_have_text("Show more (550 left)")
    go(page, told.failed, "view=results")
    first = [each.split()[0] for each in column(page, "test")[:3]]
    assert first == ["Scan.Large", "Sort.Empty", "Transpose.Square"]


def test_the_keyboard_opens_a_defect_and_copies_its_command(page, told):
    go(page, told.failed)
    # Two filters and six headings lie between the search and the first row.
    for key in ["/", *["Tab"] * 9, "Enter"]:
        page.keyboard.press(key)
    command = page.locator(".row[open] .command pre").first.inner_text()
    for key in ["Tab", "Tab", "Enter"]:
        page.keyboard.press(key)
    assert page.locator("#announcement").text_content() == "Copied"
    page.keyboard.press("/")
    page.keyboard.press("ControlOrMeta+v")
    assert page.input_value("#search") == command
    assert command == "compute-sanitizer --tool=memcheck build/unit --gtest_filter=Gather.Strided"


def test_nothing_is_cut_off_at_390_pixels(page, told):
    page.set_viewport_size(NARROW)
    for choices in [f"defect={told.ids['triton']}", "view=troubles", "view=results"]:
        go(page, told.failed, choices)
        assert page.evaluate(CUT_OFF) == []
    assert texts(page, "th") == ["Test", "Suite", "Tool", "Outcome", "Verdict", "Duration"]


def test_filters_are_applied_and_outlast_back_and_reload(page, told):
    go(page, told.failed)
    page.click(".bar .unchecked")
    expect(page.locator("tbody tr").first).to_be_in_viewport()
    assert set(column(page, "verdict")) == {"unchecked"}
    page.select_option("#verdict", "skipped")
    assert column(page, "test") == ["Fp8.Convert needs sm_89"]
    page.reload()
    assert (page.input_value("#verdict"), column(page, "test")) == (
        "skipped",
        ["Fp8.Convert needs sm_89"],
    )
    page.go_back()
    expect(page.locator("#verdict")).to_have_value("unchecked")
    assert set(column(page, "verdict")) == {"unchecked"}


def test_search_finds_tools_functions_in_stacks_and_tests_not_yet_drawn(page, told):
    go(page, told.failed)
    for words, name in [
        ("RACECHECK", "race"),
        ("read_past_end", "read"),
        ("index_kernel", "torch"),
    ]:
        page.fill("#search", words)
        assert listed(page) == [told.ids[name]]
    page.fill("#search", last := f"Fill.Case{899 + told.padding}")
    assert texts(page, "#tabs .badge") == ["0 found", "0 found", "1 found"]
    page.click("#tab-results")
    expect(page.locator("td[data-column=test]")).to_have_text([last])


def test_the_source_is_that_of_the_runs_commit(page, told):
    (marked,) = texts(opened(page, told, "overrun"), "mark")
    assert "void write_past_end(" in marked


def test_the_record_and_a_long_list_of_tests_unfold(page, told):
    row = opened(page, told, "overrun")
    assert len(texts(row, ".names code")) == 5
    row.get_by_text("35 more").click()
    expect(row.locator(".names code")).to_have_text(sorted(OVERRUNS))
    row.get_by_text("The sanitizer's own record").click()
    assert row.locator(".record pre").text_content() == told.recorded["overrun"].raw.rstrip("\n")


def test_a_defect_shows_its_owner_its_issue_and_what_bisect_found(page, told):
    commit = told.runs[1].git_commit[:12]
    assert facts(opened(page, told, "triton"))["Brought by"] == f"{commit} Copy in one block (test)"
    assert facts(opened(page, told, "misaligned"))["Owner"] == "@kernels"
    assert opened(page, told, "race").get_by_role("link").get_attribute("href") == ISSUE
    page.fill("#search", "@bindings")
    assert listed(page) == [told.ids["torch"], told.ids["triton"]]


def test_a_result_leads_to_its_defect(page, told):
    go(page, told.failed, "view=results")
    page.get_by_role("link", name=TRITON).click()
    expect(page.locator(f"#defect-{told.ids['triton']} dl")).to_be_visible()


def test_the_conditions_stand_beside_passed(page, told):
    go(page, told.passed)
    assert texts(page, ".verdict :is(h1, .condition)") == [
        "Passed under memcheck, racecheck, initcheck",
        "only a part of the tests ran (Fill*)",
        "1 known defect was passed over",
        "6 earlier defects were not shown to be fixed",
    ]


def test_a_run_with_no_defect_counts_the_earlier_ones_apart(page, tmp_path):
    night(tmp_path, {"t": "a", "u": "b"})
    night(tmp_path, {"t": "clean", "u": "skipped"}, missing_suites=["python"])
    small_page(page, tmp_path)
    totals = ["0 defects", "2 earlier defects not seen (1 not-checked, 1 fixed)"]
    assert texts(page, "#defect-totals p") == totals
    assert texts(page, "main :is(.empty, h2)") == [
        "This run found no defect.",
        "Not seen in this run 2",
    ]
    assert "lacks 1 suite" in texts(page, "body > :first-child")[0]


def test_source_that_no_commit_holds_and_that_was_edited_gets_a_notice(page, tmp_path):
    (source := tmp_path / "a.cu").write_text("as it ran\n")
    writer = begin(tmp_path, root=str(tmp_path))
    writer.add([result("t", "a")], [finding("t", "a", file=str(source), device_stack=[])])
    finish(writer, exit_code=1)
    source.write_text("edited\n")
    os.utime(source, (time.time() + 60,) * 2)
    small_page(page, tmp_path)
    assert "changed since the run" in texts(page, ".notice")[0]
    assert texts(page, "mark") == []


def test_the_trend_keeps_branches_apart(page, tmp_path):
    for branch, defects in [("main", "a"), ("topic", "a b c"), ("main", "a b")]:
        night(tmp_path, {"t": defects}, git_branch=branch)
    small_page(page, tmp_path)
    assert page.get_attribute("#trend div", "aria-label").endswith(": 1, 2")


def test_a_defect_far_down_a_long_list_can_be_linked_to(page, tmp_path, monkeypatch):
    monkeypatch.setattr(page_defects, "DETAILED_DEFECTS", 10)
    night(tmp_path, {"t": " ".join(f"d{n:03}" for n in range(300))})
    small_page(page, tmp_path)
    go(page, page.url, "defect=d299")
    expect(page.locator("#defect-d299 dl")).to_be_in_viewport()
    assert texts(page, ".row[open] .command pre") == ["cudasan-batch show d299"]
    assert len(listed(page)) == 100


def test_a_run_of_the_first_release_has_a_page(page, tmp_path):
    small_page(page, store := shutil.copytree(DATA / "store-format-1", tmp_path / "store"))
    fingerprints = [row["fingerprint"] for row in rows(store, "summary")]
    assert fingerprints
    for fingerprint in fingerprints:
        go(page, page.url.partition("#")[0], f"defect={fingerprint}")
        assert facts(page.locator(".row[open]"))["Fingerprint"] == fingerprint


def test_names_stay_text_and_the_theme_switches(page, tmp_path):
    night(tmp_path, {HOSTILE: "a?"}, label=HOSTILE, filter=HOSTILE, problems=[HOSTILE])
    small_page(page, tmp_path)
    for view in ("defects", "troubles", "results"):
        go(page, page.url.partition("#")[0], f"view={view}")
        assert HOSTILE.replace("\x01", "\\x01") in page.inner_text("main")
        assert page.locator("img").count() == 0
    colour = "getComputedStyle(document.body).backgroundColor"
    before = page.evaluate(colour)
    page.click("#theme")
    assert page.evaluate(colour) != before


def test_coverage_has_a_tab_that_the_search_and_the_tool_narrow(page, tmp_path):
    writer, launches = begin(tmp_path, coverage=True), LaunchRows()
    results = [result("fills"), result("idle"), result("fills", tool="racecheck")]
    for row in results:
        launches.add_test(row, {"fill": Launched(1, 0, 1)} if row.test == "fills" else {})
    compiled = [
        KernelRow(kernel_key=n, kernel=name, function=name, symbol=name, library="a.so", suites=[])
        for n, name in enumerate(["never", HOSTILE])
    ]
    writer.add_rows({"results": results, **launches.take()})
    writer.add_rows({"kernels": compiled})
    finish(writer, exit_code=0)
    small_page(page, tmp_path)
    page.locator("#tab-coverage").click()
    expect(page.locator("#view")).to_contain_text("memcheck checked 0 of 2 compiled kernels")
    assert (column(page, "kernel")[1], column(page, "test")) == ("never", ["idle"])
    assert column(page, "kernel")[0].startswith("</script><img")
    page.select_option("#tool", "racecheck")
    expect(page.locator("td[data-column=tool]").first).to_have_text("racecheck")
    page.fill("#search", "never")
    expect(page.locator("tbody tr")).to_have_count(1)
