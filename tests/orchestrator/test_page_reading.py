"""How a reader finds a way through a page with a long list of defects."""

import http.server
import threading

import pytest
from playwright.sync_api import expect

from standins.browser import column, facts, go, listed, small_page, texts
from standins.busy_project import ASSERTION, GROUP, KNOWN, BusyProject
from standins.commands import command
from standins.nights import night

pytestmark = pytest.mark.xdist_group("browser")
#: What Jenkins sends with every file of a job.
JENKINS = "sandbox allow-same-origin; default-src 'none'; img-src 'self'; style-src 'self';"
COVERED = """() => {
    const toolbar = document.getElementById("toolbar").getBoundingClientRect();
    const top = document.activeElement.getBoundingClientRect().top;
    return top < Math.max(0, toolbar.bottom) - 1 || top > innerHeight;
}"""


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    directory = tmp_path_factory.mktemp("busy")
    command(BusyProject(directory).store, "report", "--html", directory / "page.html")
    return directory / "page.html"


@pytest.fixture
def show(page, written):
    return lambda choices="": go(page, written.as_uri(), choices)


def test_a_row_tells_the_access_and_the_rows_are_in_order(page, show):
    show()
    assert listed(page)[:10] == ["write", "behind", *GROUP, "read", "back", "earlier"]
    assert texts(page, "#defect-write > summary > *") == [
        "new",
        "4-byte write 32 bytes past the end of a buffer of 400 bytes"
        " kernel_write at src/a.cu:3 · invalid-access · @Sorting",
        "write",
        "32 B past",
        "2",
        "2026-03-04",
    ]
    assert texts(page, "#defect-back > summary > *")[3:] == ["8 B before", "1", "2026-03-01"]
    assert page.locator(".behind").get_attribute("id") == "defect-behind"
    (group,) = texts(page, ".group")
    assert group.startswith("5 invalid-access defects have store_tile")


def test_defects_are_sorted_by_a_column(page, show):
    show("status=new")
    for name, first in [("distance", ["read", "write", "back"]), ("first", ["back"])]:
        page.locator(f"[data-sorts={name}]").click()
        assert listed(page)[: len(first)] == first
    assert texts(page, ".group, .behind") == []
    show("sort=tests")
    assert listed(page)[8] == "write"


def test_each_line_of_a_defect_has_its_own_record(page, show):
    show("defect=write")
    other = page.locator(".other-line")
    other.locator("> summary").click()
    for fold in (other.locator(".record"), page.locator(".row > div > .record")):
        fold.locator("summary").click()
    expect(page.locator(".record pre")).to_have_text([f"the record of line {n}" for n in (3, 4)])
    assert texts(other, "mark") == ["out[i + 4] = 0;"]
    assert texts(other, ".command pre") == ["compute-sanitizer --tool=memcheck ./unit Fill/2"]
    assert "64 bytes past the end" in texts(other, "> summary")[0]


@pytest.mark.parametrize(("name", "night"), [("back", 4), ("earlier", 3)])
def test_a_defect_that_came_back_tells_when_and_with_which_commits(page, show, name, night):
    show(f"defect={name}")
    came_back = facts(page.locator(".row[open]"))["Came back"]
    assert came_back.startswith(f"2026-03-0{night} 01:30 UTC")
    assert came_back.endswith(f"{str(night - 1) * 12}..{str(night) * 12}")


def test_the_filter_new_has_a_defect_that_came_back(page, show):
    show()
    page.select_option("#status", "new")
    assert listed(page) == ["write", "behind", *GROUP, "read", "back"]


@pytest.mark.parametrize(
    ("kind", "number", "reasons"),
    [
        ("unchecked", 11, ["Unchecked: timed out"]),
        ("flaky", 1, ["Flaky: another try: crashed"]),
        ("skipped", 2, ["Skipped: needs sm_90"]),
        (
            "failed",
            3,
            [
                "Failed: float16 is not float32 (passes without the sanitizer)",
                f"Failed: {ASSERTION.format(0)} (or the same with other numbers)",
            ],
        ),
    ],
)
def test_tests_are_filtered_by_how_they_ended(page, show, kind, number, reasons):
    show("view=troubles")
    page.select_option("#verdict", kind)
    assert texts(page, ".row > summary > :nth-child(2)") == reasons
    show(f"view=results&verdict={kind}")
    assert len(column(page, "test")) == number


def test_a_failure_in_a_group_has_its_own_assertion(page, show):
    show("view=troubles&search=Sum/")
    assert texts(page, ".test > p") == [ASSERTION.format(1)]


def test_a_search_finds_labels_and_says_on_which_tab(page, show):
    show("search=came back")
    assert listed(page) == ["back", "earlier"]
    page.fill("#search", "unchecked")
    assert texts(page, "main p") == [
        "Nothing on this tab matches.",
        "11 found in Tests to look at",
        "11 found in All results",
    ]
    page.get_by_role("link", name="11 found in All results").click()
    expect(page.locator("td[data-column=test]")).to_have_count(11)


def test_the_link_of_a_test_lists_only_its_own_defects(page, show):
    show("view=results")
    page.get_by_role("link", name="Fill/1", exact=True).click()
    expect(page.locator(".only-test")).to_contain_text("Fill/1")
    assert listed(page) == ["write", "behind"]
    page.click("#clear")
    assert "read" in listed(page)


@pytest.mark.parametrize("width", [390, 770, 1200])
def test_the_toolbar_covers_neither_a_linked_defect_nor_the_focused_row(page, show, width):
    page.set_viewport_size({"width": width, "height": 600})
    show(f"defect={KNOWN[30]}&tool=memcheck")
    for _ in range(3):
        assert page.evaluate("scrollY") > 1000
        assert not page.evaluate(COVERED)
        page.keyboard.press("Shift+Tab")


def test_back_keeps_the_readers_place(page, show):
    show()
    page.locator(".more:visible").click()
    row = page.locator(f"#defect-{KNOWN[110]}")
    row.locator("> summary").click()
    page.evaluate("scrollBy(0, 150)")
    place = row.bounding_box()
    page.dispatch_event("#tab-results", "click")  # Playwright's own click may scroll first.
    expect(page.locator("tbody")).to_be_visible()
    page.evaluate("history.back()")
    expect(row.locator("dl")).to_be_visible()
    assert row.bounding_box() == place


def test_the_theme_outlasts_a_reload_and_the_bar_has_a_legend(page, show):
    show()
    colour = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(colour)
    page.click("#theme")
    page.reload()
    assert page.evaluate(colour) != light
    assert texts(page, ".legend a") == ["clean", "findings", "unchecked", "skipped"]
    colours = "(links) => links.map((link) => getComputedStyle(link, PART).backgroundColor)"
    bar = page.locator(".bar a").evaluate_all(colours.replace("PART", "null"))
    assert page.locator(".legend a").evaluate_all(colours.replace("PART", "'::before'")) == bar
    assert len(set(bar)) == 4


def test_a_run_in_which_nothing_ran_says_so(page, tmp_path):
    night(tmp_path, {}, problems=["no GPU"])
    small_page(page, tmp_path)
    for view in ("troubles", "defects"):
        go(page, page.url.partition("#")[0], f"view={view}")
        assert page.inner_text("main").startswith("No test ran")


def test_the_verdict_and_the_defects_show_where_a_server_blocks_scripts(window, written):
    page = window  # Firefox reports all that it blocks as errors, which are expected here.

    class Jenkins(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.send_header("Content-Security-Policy", JENKINS)
            self.end_headers()
            self.wfile.write(written.read_bytes())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Jenkins) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        page.goto(f"http://127.0.0.1:{server.server_port}/")
        server.shutdown()
    shown = page.inner_text("body")
    assert shown.startswith("Failed: findings under memcheck") and "Theme" not in shown
    assert "4-byte write 32 bytes past the end" in shown and ASSERTION.format(0) in shown
    assert page.locator("#search").is_hidden()
