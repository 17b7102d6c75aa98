"""The reference names all that the product has, each in its own section, and nothing else."""

import dataclasses
import re
from typing import get_args, get_type_hints

import pytest
from typer.main import get_command

from cudasan_batch import queries
from cudasan_batch.orchestrator import api, events
from cudasan_batch.orchestrator.cli.app import app
from cudasan_batch.orchestrator.errors import Exit
from cudasan_batch.orchestrator.settings import schema
from cudasan_batch.queries.read.saved_queries import saved_queries
from cudasan_batch.queries.read.user_sql import open_views
from cudasan_batch.queries.store.connection import VIEWS
from cudasan_batch.queries.store.layout import COLUMNS
from cudasan_batch.queries.store.reader import Store
from cudasan_batch.queries.store.records import Verdict
from cudasan_batch.workers.frameworks import Framework, capabilities, parts
from cudasan_batch.workers.model.attempt import Condition, Pools
from cudasan_batch.workers.model.finding import Kind
from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.python.switches import switches_for
from cudasan_batch.workers.sanitizer.checks import TOOLS
from standins.commands import rows
from standins.manual import ROOT, page, sources
from standins.nights import night

PROGRAM = get_command(app)
COMMANDS = page("docs/reference/commands.md")
SETTINGS = page("docs/reference/settings.md")
FORMATS = page("docs/reference/formats.md")
DEVELOPMENT = page("docs/development.md")
PYTHON = COMMANDS.section("python-api")
ENVIRONMENT = COMMANDS.section("environment-variables")


def flags_of(command):
    names = (name for each in command.params for name in (*each.opts, *each.secondary_opts))
    return {name for name in names if name.startswith("-")}


def flags_in(spans):
    return {re.split("[ =]", span)[0] for span in spans if re.match(r"--?\w", span)}


def fields(record_type):
    return {field.name for field in dataclasses.fields(record_type)}


def test_every_command_is_listed():
    linked = {link.removeprefix("#") for link in COMMANDS.links}
    assert linked & set(COMMANDS.code) == set(PROGRAM.commands)


def test_the_flags_that_go_before_a_command():
    common = flags_in(COMMANDS.section("flags-of-every-command").keys)
    assert common == flags_of(PROGRAM) | {"--store", "--format", "--help"}


#: A command's section may mention these options of the sanitizer or of another command.
FLAGS_OF_OTHERS = {
    "submit": {"--log-file"},
    "import": {"--save", "--prefix"},
    "upload": {"--no-upload"},
}


@pytest.mark.parametrize("name", PROGRAM.commands)
def test_a_commands_flags(name):
    section, flags = COMMANDS.section(name), flags_of(PROGRAM.commands[name])
    assert flags - {"--store", "--format"} - flags_in(section.code) == set()
    assert flags_in(section.code) - flags - FLAGS_OF_OTHERS.get(name, set()) == set()


@pytest.mark.parametrize("command", ["runs", "summary", "diff", "show a"])
def test_the_columns_that_a_command_prints(tmp_path, command):
    night(tmp_path, {"t": "a"})
    arguments = command.split()
    assert set(COMMANDS.section(arguments[0]).keys) == set(rows(tmp_path, *arguments)[0])


def test_every_exit_code():
    cells = {token.content for token in COMMANDS.section("exit-codes").tokens}
    assert {int(cell) for cell in cells if cell.isdecimal()} == set(Exit)
    assert set(Exit.__members__) <= set(PYTHON.code)


#: The tables of the settings that may come many times, such as [[suite]].
ARRAYS = {
    key: get_args(kind)[0]
    for key, kind in get_type_hints(schema.Settings).items()
    if get_args(kind) and dataclasses.is_dataclass(get_args(kind)[0])
}


def keys_in(*sections):
    return {key for anchor in sections for key in SETTINGS.section(anchor).keys}


def test_the_settings_of_the_top_level_and_of_a_tool():
    top = keys_in("anywhere", "at-the-top-level-or-in-a-suite", "at-the-top-level-only")
    assert top == fields(schema.Settings) - {*TOOLS, *ARRAYS}
    assert keys_in("anywhere", "in-a-tools-table-only") == fields(schema.ToolTable)


@pytest.mark.parametrize("name", ARRAYS)
def test_the_settings_of_a_table(name):
    shared = ("anywhere", "at-the-top-level-or-in-a-suite") if name == "suite" else ()
    assert keys_in(name, *shared) == fields(ARRAYS[name]) - set(TOOLS)


def test_every_environment_variable():
    # A name is read from a mapping called env, environ or environment, or has our prefix.
    read = r"""(?:\benv(?:iron|ironment)?(?:\.get\(|\.setdefault\(|\[)|envvar=)"([A-Z_]+)"[,)\]]"""
    text = "\n".join(sources())
    switches = switches_for(Program("command", ("true",), "/"), {}, Pools.OFF, "all").variables
    names = {*re.findall(read, text), *re.findall(r'"(CUDASAN_\w+)"', text), *switches}
    # Ray tells its workers the first, and is told the second. The third is only a prefix.
    internal = {"RAY_RAYLET_PID", "PYTHONUSERBASE", "CUDASAN_NO_CUPY"}
    assert names - internal - set(ENVIRONMENT.code) == set()
    assert [name for name in ENVIRONMENT.keys if "CUDASAN" in name and name not in names] == []


def test_every_view_with_its_columns(tmp_path):
    connection = open_views(Store(tmp_path, print))
    assert {name for (name,) in connection.sql("SHOW TABLES").fetchall()} == set(VIEWS)
    assert connection.table("main_runs").columns == connection.table("runs").columns
    assert "main_runs" in FORMATS.anchors
    for view in set(VIEWS) - {"main_runs"}:
        columns = set(connection.table(view).columns)
        documented = set(FORMATS.section(view).keys)
        if view == "results":  # A second table gives the values of `verdict`.
            documented -= set(Verdict) - columns
        assert documented == columns, view


def test_every_field_of_a_struct():
    paths = {path.partition(".")[2] for path in COLUMNS}
    assert set(FORMATS.section("structs").keys) == {path for path in paths if "." in path}


def test_every_condition_of_an_attempt():
    assert set(Condition) <= set(FORMATS.section("attempts").code)


def test_every_verdict_and_kind_of_finding():
    assert set(Verdict) <= set(FORMATS.section("results").keys)
    assert set(Kind) <= set(FORMATS.section("findings").code)


def test_every_saved_query_with_its_parameters():
    saved, section = saved_queries([]), FORMATS.section("saved-queries")
    assert set(section.keys) == set(saved)
    cells = [token.content for token in section.tokens if token.type == "inline"]
    for name, query in saved.items():
        parameters = cells[cells.index(f"`{name}`") + 2]
        stated = dict(re.findall(r"`(\w+)` \((.*?)\)", parameters))
        assert stated.keys() == query.defaults.keys(), name
        assert all(default in stated[key] for key, default in query.defaults.items()), name


def test_every_name_of_the_python_api():
    kinds = [kind.__name__ for kind in get_args(events.Event)]
    names = {*api.__all__, *queries.__all__, *kinds, *fields(api.SweepRequest)}
    assert {key.partition("(")[0] for key in PYTHON.keys} == names


def test_the_layout_names_every_package():
    packages = {str(path.parent.relative_to(ROOT)) for path in ROOT.glob("[oqw]*/*/__init__.py")}
    assert set(DEVELOPMENT.section("layout").keys) == packages


def test_the_files_that_development_names_exist():
    paths = [span for span in DEVELOPMENT.code if re.fullmatch(r"[\w.]+/[\w/.*]*", span)]
    assert paths
    assert [path for path in paths if not any(ROOT.glob(path))] == []


def test_the_optional_members_of_a_framework_exist():
    classes = [Framework, *vars(capabilities).values(), *vars(parts).values()]
    methods = {name for each in classes if isinstance(each, type) for name in vars(each)}
    documented = set(DEVELOPMENT.section("add-a-framework").keys)
    assert documented - methods - set(capabilities.Trait) == set()
