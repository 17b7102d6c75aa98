"""The links and the examples on every page."""

import ast
import re

import pytest
from typer.main import get_command

from cudasan_batch.orchestrator.cli.app import app
from cudasan_batch.orchestrator.settings.loading import SettingsFile
from cudasan_batch.queries.read.user_sql import open_views
from cudasan_batch.queries.store.reader import Store
from standins.bench import DATA
from standins.manual import PAGES, ROOT, page, sources

COMMANDS = get_command(app).commands


def settings(text):
    return SettingsFile("cudasan.toml", text).parse()


@pytest.mark.parametrize("name", PAGES)
def test_its_settings_load(name):
    for example in page(name).blocks("toml"):
        if not example.startswith("[project"):
            assert settings(example) != settings("")


def test_the_worked_queries_answer():
    connection = open_views(Store(DATA / "store-format-1", print), sandbox=True)
    examples = page("docs/triage.md").blocks("sql")
    assert examples
    for sql in examples:
        assert connection.execute(sql, {"limit": "5"} if "$limit" in sql else {}).fetchall(), sql


@pytest.mark.parametrize("name", PAGES)
def test_its_links_lead_somewhere(name):
    for link in page(name).links:
        if "://" in link:
            continue
        path, _, anchor = link.partition("#")
        target = (ROOT / name).parent / path if path else ROOT / name
        assert target.exists(), link
        assert not anchor or anchor in page(target.resolve()).anchors, link


def test_the_readme_lists_every_page():
    assert set(PAGES) - set(page("README.md").links) == {"README.md"}


def test_the_readmes_figures_are_those_of_the_performance_page():
    def numbers(text):
        words = " ".join(token.content for token in text.tokens)
        return set(re.findall(r"\d+(?:[.,]\d+)*", words))

    stated = numbers(page("README.md").section("defects-found-and-time"))
    assert stated
    assert stated - numbers(page("docs/performance.md")) == set()


def flags_of(command):
    return {name for each in command.params for name in (*each.opts, *each.secondary_opts)}


@pytest.mark.parametrize("name", PAGES)
def test_its_commands_and_their_flags_exist(name):
    text = "\n".join([*page(name).code, *page(name).blocks("sh"), *page(name).blocks("console")])
    start = r"(?:^|\$ |/|=\S+ )cudasan-batch ([a-z]+)(.*)"
    for command, rest in re.findall(start, text, re.MULTILINE):
        own = re.split(r" (?:[|#&]|--) ", re.sub(r"\"[^\"]*\"|'[^']*'", "", rest))[0]
        assert set(re.findall(r" (--?[a-z][\w-]*)", own)) <= flags_of(COMMANDS[command]), rest


def texts_in(source):
    """Its strings, with … for each value that is put into one."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.JoinedStr):
            yield "".join(s.value if isinstance(s, ast.Constant) else "…" for s in node.values)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def test_the_product_has_every_message_that_troubleshooting_quotes():
    texts = "\n".join(text for source in sources() for text in texts_in(source))
    quoted = page("docs/troubleshooting.md").keys
    patterns = {each: ".*".join(re.escape(s.strip()) for s in each.split("…")) for each in quoted}
    assert quoted
    assert [each for each in quoted if not re.search(patterns[each], texts)] == []
