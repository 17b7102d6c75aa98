import re
from datetime import date

import pytest

from cudasan_batch.orchestrator import events
from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.orchestrator.settings.loading import SettingsFile, find_settings
from cudasan_batch.orchestrator.settings.resolved import ResolvedSettings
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
        ("timeout = '5 minutes'", """such as 90, "15m" or "6h", not '5 minutes'"""),
        ("timeout = nan", "timeout must be a duration above 0"),
        ("gpu_wait = '0m'", "gpu_wait must be a duration above 0"),
        ("cache_gb = -1.5", "cache_gb must be a number above 0, not -1.5"),
        ("tools = 'all'", 'tools must be a list, such as ["racecheck"] or ["all"]'),
        ("procs_per_gpu = true", "must be a whole number above 0 or 'auto'"),
        ("tools = ['racechek']", "tools[1] must be 'memcheck' or"),
        ("env = {A = true}", "env.A must be a string or a number, not true"),
        ("[suite]\npath = 'a'", "[suite] needs two brackets"),
        ("[suite]\npath = 'a'\n[suite]\npath = 'b'", "write [[suite]]"),
        ("[[expect]]\n[expect]", "write [[expect]]"),
        ("[suppress]\nreason = 'r'", "write [[suppress]]"),
        ("[[racecheck]]", "racecheck is one table, so its heading takes single brackets"),
        (
            "[[suite]]\npath = 'a'\nfail_on = 'new'",
            "fail_on is in suite[1], but belongs at the top",
        ),
        ("[[suite]]\npath = 'a'\nfail-on = 'new'", "did you mean 'fail_on'?"),
        ("[[override]]\ntools = ['all']", "next heading; or did you mean 'tool'?"),
        ("[racecheck]\nkeep_pools = true", "keep_pools is in racecheck, but belongs at the top"),
        ("[env]\nA = 1\nfail_on = 'new'", "fail_on is in env, but belongs at the top"),
        ("[env]\ntimeout = 600", "timeout is in env, but belongs at the top"),
        ("[memcheck.env]\ncoverage = true", "coverage is in memcheck.env, but belongs at the top"),
        ("path = 'build'", "path is at the top of the settings, but belongs under [[suite]]"),
        ("[[suite]]\npath = 'a'\nskip = 'slow'", "belongs under [[override]]"),
        ("[tool.cudasan]\nlabel = 'a'", "only pyproject.toml has [tool.cudasan]"),
        ("[[suppress]]\nreason = 'r'\nkind = 'memcheck'", "kind 'memcheck', which is none of"),
        ("[[triage]]\nowner = 'o'\nkind = 'races*'", "triage[1] has the kind 'races*'"),
        ("[[suppress]]\nreason = 'r'\nfingerprint = '9e9eca5f'", "give all 16 characters"),
        ("[[triage]]\nowner = 'o'\nfingerprint = '9E9ECA5F751BA288'", "matches no defect"),
        ("[[expect]]\nreason = 'r'\ntest = 'A'\nfingerprint = '9e'", "expect[1] has the finger"),
        ("[[suite]]\nname = 'a'", "suite[1] needs either path or command"),
        ("[[suppress]]\nkind = 'leak'", "suppress[1] needs reason"),
        ("[[suppress]]\nreason = 'all of them'", "suppress[1] needs fingerprint"),
        ("[[silence]]", "silence[1] needs call"),
        ("label = “nightly”", "line 1, column 9): retype the left double quotation mark"),
        ("\nlabel =\N{NO-BREAK SPACE}'a'", "line 2, column 8): retype the no-break space"),
        ("timeout = 15m", 'text needs quotes, as in "15m"'),
        ("coverage = True", "true and false are in lower case"),
        ("tools = [", "at end of document"),
    ],
)
def test_a_mistake_is_named(text, message):
    with pytest.raises(UsageError, match=re.escape(message)):
        parse(text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[tool.cudasan-batch]\nlabel = 'a'", "must be named [tool.cudasan]"),
        ("[tool.cudasan]\n[[suite]]\npath = 'a'", "[[suite]] must be [[tool.cudasan.suite]]"),
        ("[[tool.cudasan]]", "must be one table"),
        ("[tool.cudasan.suite]\n[tool.cudasan.suite]", "write [[tool.cudasan.suite]]"),
    ],
)
def test_a_misnamed_table_in_pyproject_is_not_passed_over(tmp_path, text, message):
    (tmp_path / "pyproject.toml").write_text(text)
    with pytest.raises(UsageError, match=re.escape(message)):
        find_settings(None, tmp_path).parse()


ALL_TOOLS = "['memcheck', 'racecheck', 'initcheck', 'synccheck']"


@pytest.mark.parametrize(
    ("as_in_a_flag", "plain"),
    [
        ("timeout = '10m'\ngpu_wait = '1.5h'", "timeout = 600\ngpu_wait = 5400"),
        (
            "node_timeout = '90'\nracecheck.timeout = '1d'",
            "node_timeout = 90\nracecheck.timeout = 86400",
        ),
        ("override = [{timeout = '30s', tool = 'all'}]", "override = [{timeout = 30.0}]"),
        ("tools = ['all']", f"tools = {ALL_TOOLS}"),
        (
            "suite = [{path = 'a', tools = ['all']}]",
            f"suite = [{{path = 'a', tools = {ALL_TOOLS}}}]",
        ),
        ("env = {A = 1, B = 1.10, C = -2}", "env = {A = '1', B = '1.10', C = '-2'}"),
    ],
)
def test_a_setting_may_be_written_as_its_flag_is(as_in_a_flag, plain):
    assert parse(as_in_a_flag) == parse(plain) != parse("")


@pytest.mark.parametrize("holds_a_secret", [False, True])
def test_a_run_that_began_with_an_idle_rule_still_resumes(tmp_path, holds_a_secret):
    text = "[[suite]]\npath = 'a'\n[[suppress]]\nreason = 'r'\nfingerprint = '9e9e'"
    path = tmp_path / "cudasan.toml"
    path.write_text(text)
    stored = {"flags": {"cwd": str(tmp_path)}, "file": {"path": str(path), "text": text}}
    if holds_a_secret:
        stored |= {"file": {"path": str(path)}, "digest": find_settings(path).digest}
    assert ResolvedSettings.from_json(stored).settings.suppress[0].fingerprint == "9e9e"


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
