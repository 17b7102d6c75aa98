"""Logs from other runners and with odd messages, through the `import` command."""

import json

import pytest

from cudasan_batch.workers.model.names import base_name
from standins.bench import DATA
from standins.commands import command
from standins.logs import findings, occurrences, prefixed, sessions, verdict

MORE = DATA / "wild-logs/more"
ANSWERS = json.loads((MORE / "expected.json").read_text())
READABLE = [name for name, answer in ANSWERS.items() if not answer.get("refused")]
EXIT_CODES = {"clean": 0, "findings": 1, "unchecked": 3}
FORMATS = {
    "suppressions-as-report.xml": "a suppression file",
    "notebook.ipynb": "a Jupyter notebook",
}


def test_every_log_has_an_answer():
    assert {path.name for path in MORE.iterdir()} == {*ANSWERS, "expected.json"}


@pytest.mark.parametrize("name", READABLE)
def test_a_log_gives_its_answer(bench, name):
    command(bench.store, "import", MORE / name, code=EXIT_CODES[ANSWERS[name]["verdict"]])
    tests, verdicts, complete = zip(
        *bench.latest("test, verdict, complete", "results"), strict=True
    )
    rows = bench.latest("kind, file, line, fingerprint, function, test", "findings")
    answer = dict(ANSWERS[name])
    locations = {tuple(each.values()) for each in answer.pop("locations")}
    assert {(kind, file and base_name(file), line) for kind, file, line, *_ in rows} == locations
    if owners := answer.pop("blamed", None):
        assert {row[5] for row in rows} <= set(owners)
    stored = {
        "verdict": min(verdicts, key=["findings", "unchecked", "clean"].index),
        "complete": all(complete),
        "clean_tests": verdicts.count("clean"),
        "tests": sorted(tests),
        "defects": len({row[3] for row in rows}),
        "functions": sorted(row[4] for row in rows if row[4]),
    }
    assert {key: stored[key] for key in answer} == answer


@pytest.mark.parametrize("name", sorted(ANSWERS.keys() - READABLE))
def test_a_file_of_another_format_is_refused(bench, name):
    assert FORMATS[name] in command(bench.store, "import", MORE / name, code=2)[1]


@pytest.mark.parametrize("wrapping", ["12: {}\r\n", "[1,0]<stdout>:{}\n", "\x1b[31m{}\x1b[0m\n"])
@pytest.mark.parametrize("name", ["xdist.log", "buildkite-stamp.log", "tool-disabled.log"])
def test_a_label_changes_no_test(name, wrapping):
    bare = (MORE / name).read_text()
    text = "".join(map(wrapping.format, bare.splitlines()))
    assert [each.tests for each in sessions(text)] == [each.tests for each in sessions(bare)]
    assert (verdict(text), occurrences(text)) == (verdict(bare), occurrences(bare))


def test_workers_stay_apart_inside_a_ctest_entry():
    bare = (MORE / "worker-interleave.log").read_text()
    assert findings("".join(f"12: {line}" for line in bare.splitlines(True))) == findings(bare)


def test_a_static_kernel_has_the_fingerprint_of_its_plain_name():
    plain = prefixed(
        "Race reported between Write access at 0x1 in mill::grind_wheat(float *, int)",
        "    and Read access at 0x2 in mill::grind_wheat(float *, int)",
    )
    prefixed_name, _ = findings((MORE / "static-prefix.log").read_text())
    assert prefixed_name.fingerprint == findings(plain)[0].fingerprint


def test_an_interpreters_frame_is_no_place():
    (finding,) = findings((MORE / "interpreter-frame.log").read_text())
    assert finding.function is None
