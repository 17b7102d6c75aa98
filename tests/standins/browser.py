"""The machine's own Chromium or Firefox, cut off from the network, and ways to read the page."""

import contextlib
import shutil

from playwright.sync_api import expect, sync_playwright

from .commands import command

PROGRAMS = {
    "chromium": shutil.which("chromium") or shutil.which("chromium-browser"),
    "firefox": shutil.which("firefox-esr") or shutil.which("firefox"),
}
CHROMIUM_FLAGS = [
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-proxy-server",
    "--disable-gpu",
]
FIREFOX_PREFERENCES = {"network.dns.disabled": True, "network.proxy.type": 0}
expect.set_options(timeout=60_000)
NARROW = {"width": 390, "height": 800}
FOLLOW = """(choices) => {
    history.pushState(null, "", `#${choices}`);
    scrollTo(0, 0);
    dispatchEvent(new HashChangeEvent("hashchange"));
}"""


@contextlib.contextmanager
def browser(name="chromium"):
    with sync_playwright() as playwright:
        if name == "chromium":
            yield playwright.chromium.launch(executable_path=PROGRAMS[name], args=CHROMIUM_FLAGS)
        else:
            # This channel drives an ordinary Firefox, and not Playwright's own build of it.
            yield playwright.firefox.launch(
                channel="moz-firefox",
                executable_path=PROGRAMS[name],
                firefox_user_prefs=FIREFOX_PREFERENCES,
            )


def texts(within, selector):
    return [" ".join(each.split()) for each in within.locator(selector).all_inner_texts()]


def go(page, address, choices=""):
    """The page is loaded only if it is not the one in the window."""
    if page.url.partition("#")[0] == address:
        page.evaluate(FOLLOW, choices)
    else:
        page.goto(f"{address}#{choices}")


def facts(row):
    return dict(zip(texts(row, "dt"), texts(row, "dd"), strict=True))


def listed(page):
    return page.locator(".row").evaluate_all("(rows) => rows.map((row) => row.id.slice(7))")


def column(page, name):
    return texts(page, f"td[data-column={name}]")


def small_page(page, store):
    command(store, "report", "--html", store / "page.html")
    page.goto((store / "page.html").as_uri())
