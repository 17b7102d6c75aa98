import re
from datetime import date

import pytest

from cudasan_batch.orchestrator import events
from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.settings.loading import SettingsFile, find_settings
from cudasan_batch.orchestrator.settings.rules import Suppressions
from standins.bench import CLEAN, DATA
from standins.in_process import sweep
from standins.logs import findings


def parse(text):
    return SettingsFile("cudasan.toml", text).parse()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("timout = 5", "unknown key 'timout'; did you mean 'timeout'?"),
        (
            "[[suite]]\npath = 'a'\n[suite.racecheck]\nkernel = []",
            "in suite[1].racecheck; did you mean 'kernels'?",
        ),
        ("timeout = '5'", "timeout must be a number, not '5'"),
        ("timeout = nan", "timeout must be a number above 0"),
        ("procs_per_gpu = true", "must be a whole number above 0 or 'auto'"),
        ("tools = ['racechek']", "tools[1] must be 'memcheck' or"),
        ("env = {A = 1}", "env.A must be a string"),
        ("[suite]\npath = 'a'", "suite must be a list"),
        ("[[suite]]\nname = 'a'", "suite[1] needs either path or command"),
        ("[[suppress]]\nkind = 'leak'", "suppress[1] needs reason"),
        ("[[suppress]]\nreason = 'all of them'", "suppress[1] needs fingerprint"),
        ("[[silence]]", "silence[1] needs call"),
        ("label = “nightly”", "line 1"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        parse(text)


def test_settings_are_read_as_people_save_them(tmp_path, monkeypatch):
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    (tmp_path / "pyproject.toml").write_text(
        "[tool.cudasan]\nlabel = 'nuit étoilée'\n", encoding="utf-8"
    )
    expected = find_settings(None).parse()
    assert expected.label == "nuit étoilée"
    (tmp_path / "pyproject.toml").write_text("# See cudasan.toml, and not [tool.cudasan].")
    (own := tmp_path / "cudasan.toml").write_text(
        "label = 'nuit étoilée'\n", encoding="utf-8-sig", newline="\r\n"
    )
    assert (find_settings(None).path, find_settings(None).parse()) == (str(own), expected)
    own.write_text("label = 'é'", encoding="utf-16")
    with pytest.raises(UsageError, match="not UTF-8"):
        find_settings(None)


SETTINGS = """
timeout = 100
env = {A = "top", B = "top"}

[racecheck]
timeout = 200
env = {C = "tool"}
kernels = ["gemm"]
nvidia_suppressions = "known.xml"

[[suite]]
path = "suite"
name = "unit"
env = {B = "suite"}

[[override]]
test = "A.Slow"
timeout = 300

[[override]]
test = "A.S*"
timeout = 400
isolate = true

[[override]]
test = "A.Off"
tool = "racecheck"
skip = "too slow"
"""


def test_each_setting_resolves_alone(bench):
    bench.write("known.xml", "<ComputeSanitizerOutput/>")
    env = [CLEAN, "sh test $A$B$C = topsuitetool"]
    bench.gtest({"A.Env": env, "A.Slow": CLEAN, "A.Solo": CLEAN, "A.Off": "fail"})
    swept = sweep(bench, settings=SETTINGS, tools=["racecheck"])
    started = swept.of(events.BatchStarted)
    planned = {t: (b.work.checks.timeout, b.work.isolate) for b in started for t in b.tests}
    assert planned == {"A.Env": (200, False), "A.Slow": (300, True), "A.Solo": (400, True)}
    assert (swept.verdicts["A.Env"], swept.results["A.Off"].reason) == (
        ("passed", "clean"),
        "too slow",
    )
    flags = swept.results["A.Env"].sanitizer_args
    assert "--kernel-name=kns=gemm" in flags
    assert f"--suppressions={bench.path}/known.xml" in flags
    named = sweep(bench, "unit", settings=SETTINGS, timeout=7, filter="A.S*").of(
        events.BatchStarted
    )
    assert {(each.work.suite, each.work.checks.timeout) for each in named} == {("unit", 7)}


@pytest.mark.parametrize(
    ("condition", "applies"),
    [
        ("fingerprint = '9ab3e*'", True),
        ("kind = 'invalid-access'", True),
        ("function = 'zoo::read_*'", True),
        ("file = 'src/zoo.cu'", True),
        ("library = 'zoo'", True),
        ("test = 'A.[1]'", True),
        ("kind = 'leak'", False),
        ("file = 'oo.cu'", False),
        ("kind = '*'\ntest = 'B.*'", False),
        ("kind = '*'\nexpires = 2026-06-01", True),
        ("kind = '*'\nexpires = 2026-05-31", False),
    ],
)
def test_suppressions(condition, applies):
    (finding,) = findings((DATA / "recordings/2025.3/memcheck.full_paths.log").read_bytes())
    rules = parse(f"[[suppress]]\nname = 'it'\nreason = 'known'\n{condition}").suppress
    assert Suppressions(rules, date(2026, 6, 1)).rule_for(finding, "unit", "A.[1]") == (
        "it" if applies else None
    )
