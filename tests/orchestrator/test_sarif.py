"""SARIF that GitHub's code scanning accepts."""

import gzip
import json
from pathlib import Path

import pytest

from cudasan_batch.orchestrator.reports import sarif
from cudasan_batch.queries import connect
from cudasan_batch.queries.store.conversion import from_plain
from cudasan_batch.queries.store.records import FindingRow
from cudasan_batch.workers.model.finding import Frame, Kind
from standins.commands import command
from standins.github_rules import accepted
from standins.nights import begin, finding, finish, night, result

DATA = Path(__file__).parents[1] / "data"
FORMATS = ("log", "xml")


def written(store):
    command(store, "report", "--sarif", store / "a.sarif")
    return accepted((store / "a.sarif").read_text())


def by_fingerprint(run):
    return {each["partialFingerprints"]["cudasan/v2"]: each for each in run["results"]}


def notifications(run):
    found = run["invocations"][0]["toolExecutionNotifications"]
    return [(each["level"], each["message"]["text"]) for each in found]


def of_findings(store, *findings, **run):
    writer = begin(store, **run)
    writer.add([result("t", "a")], findings)
    finish(writer, exit_code=1)
    return written(store)["results"]


@pytest.mark.parametrize(
    "patterns",
    [
        *([f"recordings/{each}/*.{kind}"] for each in ("2025.3", "2026.4") for kind in FORMATS),
        ["recordings/more/*.log", "traps/*.log", "wild-logs/**/*.log"],
    ],
    ids=lambda patterns: patterns[-1],
)
def test_every_recording_and_wild_log_meets_githubs_rules(tmp_path, patterns):
    command(
        tmp_path, "import", *(path for each in patterns for path in sorted(DATA.glob(each))), code=1
    )
    found = by_fingerprint(written(tmp_path))
    stored = connect(tmp_path).sql("FROM findings").to_arrow_table().to_pylist()
    assert found.keys() == {row["fingerprint"] for row in stored} != set()
    for fingerprint, each in found.items():
        assert each["partialFingerprints"] == {
            "cudasan/v2": fingerprint,
            "primaryLocationLineHash": f"{fingerprint}:1",
        }
    # A result is made from one finding of its defect. Any other could have been that one.
    apart = [from_plain(FindingRow, row | {"fingerprint": str(n)}) for n, row in enumerate(stored)]
    assert len(of_findings(tmp_path / "apart", *apart, root=str(DATA))) == len(stored)


def test_statuses_suppressions_and_unchecked_tests(tmp_path):
    night(tmp_path, {"old": "kept", "mended": "gone", "slow": "unknown", "off": "-accepted"})
    tonight = {"old": "kept", "a[b](c)": "fresh@7", "mended": "clean", "slow": "timeout"}
    night(tmp_path, tonight | {"ok": "-quiet"})
    found = by_fingerprint(run := written(tmp_path))
    assert {id: (r["baselineState"], *r["properties"].values()) for id, r in found.items()} == {
        "fresh": ("new", "new", True),
        "kept": ("unchanged", "persisting", True),
        "unknown": ("unchanged", "not-checked", False),
    }
    assert found["fresh"]["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "src/a.cu", "uriBaseId": "%SRCROOT%"},
        "region": {"startLine": 7},
    }
    assert r"a\[b\](c)" in found["fresh"]["message"]["text"]
    assert notifications(run) == [
        ("error", "1 result went unchecked"),
        ("warning", "Unchecked: timeout: slow (unit, memcheck)"),
        ("note", "Left out: 1 suppressed defect"),
    ]


@pytest.mark.parametrize(
    ("tests", "code", "errors"),
    [
        ({"t": "clean"}, 0, 0),
        ({"t": "a"}, 1, 0),
        ({"t": "a?"}, 1, 1),
        ({"t": "timeout"}, 3, 1),
        ({"t": "failed"}, 4, 1),
    ],
)
def test_the_invocation_agrees_with_the_exit_code(tmp_path, tests, code, errors):
    night(tmp_path, tests)
    run = written(tmp_path)
    assert run["invocations"][0]["exitCode"] == code
    assert [level for level, _ in notifications(run)].count("error") == errors


@pytest.mark.parametrize(
    ("file", "uri"),
    [
        ("/repo/src/a b#ü.cu", "src/a%20b%23%C3%BC.cu"),
        ("/repo/build/../src/a.cu", "src/a.cu"),
        ("../other/a.cu", "file:///other/a.cu"),
        ("/opt/a.cu", "file:///opt/a.cu"),
        ("C:\\src\\a.cu", "file:///C:/src/a.cu"),
        ("https://host/a.cu", "https%3A/host/a.cu"),
        ("<string>", "%3Cstring%3E"),
        (None, "unit"),
    ],
)
def test_any_path_becomes_a_uri_that_github_takes(tmp_path, file, uri):
    (found,) = of_findings(tmp_path, finding("t", "a", file=file, line=0, device_stack=[]))
    assert found["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == uri


def test_a_defect_in_a_library_points_at_the_repositorys_own_call_and_is_marked(tmp_path):
    stack = [
        Frame(function="cublasSgemm", module="libcublas.so.13"),
        Frame(function="linear", file="/venv/site-packages/torch/nn.py", line=9),
        Frame(function="test_gemm", file="/repo/test_gemm.py", line=4),
    ]
    inside = {"file": None, "line": None, "device_stack": [], "nvidia_library": "libcublas"}
    (found,) = of_findings(tmp_path, finding("t", "a", host_stack=stack, **inside))
    assert found["locations"][0]["physicalLocation"]["artifactLocation"]["uri"] == "test_gemm.py"
    assert found["properties"]["nvidiaLibrary"] == "libcublas"
    assert "inside NVIDIA's libcublas" in found["message"]["text"]


def test_past_githubs_limits_the_new_defects_stay_and_the_file_says_so(tmp_path):
    night(tmp_path, {"t": "a"})
    new = [finding("t", f"d{n}", kind="leak", device_stack=[]) for n in range(5000)]
    lines = [finding("t", f"d0@{line}", kind="leak") for line in range(2, 200)]
    found = of_findings(tmp_path, finding("t", "a"), *new, *lines)
    assert [each["baselineState"] for each in found] == ["new"] * 5000
    run = json.loads((tmp_path / "a.sarif").read_text())["runs"][0]
    assert notifications(run) == [("warning", "1 defect did not fit within GitHub's limits")]


def test_a_file_that_would_be_too_large_holds_fewer_defects(tmp_path, monkeypatch):
    monkeypatch.setattr(sarif, "MAX_GZIP_BYTES", 2000)
    night(tmp_path, {"t": " ".join(f"d{n}" for n in range(300))})
    run = written(tmp_path)
    assert len(gzip.compress((tmp_path / "a.sarif").read_bytes())) <= 2000
    assert notifications(run)[0][1].startswith(f"{300 - len(run['results'])} defects did not fit")
    assert run["results"]


def test_each_kind_has_a_rule_of_its_own():
    assert len({sarif.rule(kind)["fullDescription"]["text"] for kind in Kind}) == len(Kind)
