"""Renews the pictures of the page in docs/: `python tests/screenshots.py`."""

import tempfile
from pathlib import Path

from standins.browser import browser
from standins.story import Story, recorded

DOCS = Path(__file__).parents[1] / "docs"

with tempfile.TemporaryDirectory() as scratch, browser() as chromium:
    story = Story(Path(scratch), recorded(Path(scratch, "imported")))
    address = story.report("html", story.last).as_uri()
    pictures = [("light", f"defect={story.ids['triton']}", 1700), ("dark", "view=troubles", 990)]
    for theme, choice, height in pictures:
        page = chromium.new_page(color_scheme=theme, viewport={"width": 1180, "height": height})
        page.goto(f"{address}#{choice}")
        page.evaluate("document.activeElement.blur(), scrollTo(0, 0)")
        page.screenshot(path=DOCS / f"report-{theme}.png")
