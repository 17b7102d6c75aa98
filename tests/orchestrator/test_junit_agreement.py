"""JUnit has a failure or an error exactly when the exit code is not 0."""

import itertools
import json
from dataclasses import replace
from xml.etree import ElementTree

import pytest

from cudasan_batch.orchestrator.judge.gate import Tally, concluded
from cudasan_batch.orchestrator.reports import junit
from cudasan_batch.orchestrator.reports.report import Report
from cudasan_batch.queries.store.reader import Store
from standins.nights import begin, finding, finish, result

LEAK = {"kind": "leak", "severity": "warning"}


def stored(path, results, findings=(), failing=(), **run):
    """With the exit code that the real gate gives."""
    writer, tally = begin(path, **run), Tally()
    writer.add(results, findings)
    tally.add(results, findings)
    ended = concluded(writer.run, tally, [], failing)
    writer.publish(replace(ended, status="finished"))


def as_the_first_release_wrote_it(store):
    (path,) = store.glob("runs/*/manifest.json")
    manifest = json.loads(path.read_text())
    del manifest["columns"], manifest["run"]["remarks"], manifest["run"]["failing"]
    path.write_text(json.dumps(manifest))


def cases(path):
    """The exit code, and what each test case holds."""
    store = Store(path, print)
    run = store.run("latest")
    document = ElementTree.fromstring(junit.render(Report(store, run)))
    found = {case.get("name"): [each.tag for each in case] for case in document.iter("testcase")}
    return run.exit_code, found


@pytest.mark.parametrize(
    ("row", "spec", "failing", "code", "tags"),
    [
        (result("t", "a"), "a", ["a"], 1, ["failure"]),
        (result("t", "a"), "a", [], 0, ["system-out"]),
        (result("t", "a"), "-a", [], 0, []),
        (result("t", "a?"), "a", [], 3, ["error", "system-out"]),
        (result("t", "a?"), "a", ["a"], 1, ["failure", "error"]),
        (result("t", "a", outcome="failed"), "a", [], 4, ["failure", "system-out"]),
        (result("t", "a!", outcome="failed"), "a", [], 0, ["system-out"]),
        (result("t", "failed", complete=False), None, [], 4, ["failure"]),
        (result("t", "xfail"), None, [], 0, []),
    ],
)
def test_one_result(tmp_path, row, spec, failing, code, tags):
    stored(tmp_path, [row], [finding("t", spec)] if spec else [], failing)
    assert cases(tmp_path) == (code, {"t": tags})


@pytest.mark.parametrize(("strict", "code"), [(True, 4), (False, 0)])
def test_a_flaky_test_fails_only_if_the_run_says_so(tmp_path, strict, code):
    stored(tmp_path, [result("t", "flaky")], fail_on_flaky=strict)
    assert cases(tmp_path) == (code, {"t": ["failure"] * strict + ["system-out"]})


@pytest.mark.parametrize(("failing", "code", "tag"), [(["a"], 1, "failure"), ([], 0, "system-out")])
def test_a_process_leak_fails_only_if_it_failed_the_gate(tmp_path, failing, code, tag):
    stored(tmp_path, [result("t")], [finding(None, "a", **LEAK)], failing)
    assert cases(tmp_path) == (code, {"t": [], "(no single test)": [tag]})


def test_pairs_of_results_agree_with_the_gate(tmp_path):
    endings = ["clean", "failed", "timeout", "skipped", "flaky", "a", "a!", "a?"]
    for index, pair in enumerate(itertools.combinations(endings, 2)):
        tests = dict(zip("tu", pair, strict=True))
        findings = [finding(test, "a") for test, ending in tests.items() if ending[0] == "a"]
        results = [result(test, ending) for test, ending in tests.items()]
        failing = ["a"] if findings and index % 2 else []
        stored(tmp_path / str(index), results, findings, failing, fail_on_flaky=index % 3 == 0)
        code, found = cases(tmp_path / str(index))
        assert "run" not in found
        assert bool({"failure", "error"} & {*found["t"], *found["u"]}) == bool(code), pair


@pytest.mark.parametrize(
    ("code", "findings", "expected"),
    [
        (0, [finding("t", "a")], {"t": ["system-out"]}),
        (1, [finding("t", "a")], {"t": ["failure"]}),
        (1, [finding(None, "b", **LEAK)], {"(no single test)": ["failure"]}),
        (1, [finding("t", "a"), finding(None, "b", **LEAK)], {"(no single test)": ["system-out"]}),
    ],
)
def test_an_earlier_releases_run_follows_its_exit_code(tmp_path, code, findings, expected):
    absent = dict.fromkeys(["checked", "faulted", "flaky", "ended_early", "fails_run"])
    writer = begin(tmp_path)
    row = result("t", "a", outcome="failed", **absent)
    row.fails_run = None
    writer.add([row], findings)
    finish(writer, exit_code=code)
    as_the_first_release_wrote_it(tmp_path)
    assert expected.items() <= cases(tmp_path)[1].items()


def test_an_exit_code_that_no_row_explains_is_still_an_error(tmp_path):
    finish(begin(tmp_path), exit_code=3)
    assert cases(tmp_path) == (3, {"run": ["error"]})


def test_a_dead_run_shows_the_finding_of_a_test_that_never_ended(tmp_path):
    writer = begin(tmp_path)
    writer.add([], [finding("t", "a")], final=False)
    writer.close()
    assert cases(tmp_path) == (None, {"t": ["failure"], "run": ["error"]})
