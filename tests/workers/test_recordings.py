import json
import re

import pytest

from cudasan_batch.workers.model.names import base_name
from standins.bench import DATA
from standins.logs import findings, occurrences, places, verdict

RECORDINGS, WILD = DATA / "recordings", DATA / "wild-logs"
VERSIONS = ["2025.3", "2026.4"]
TABLE = {
    line.split()[0]: line.split(" | ")
    for line in (RECORDINGS / "expected.txt").read_text().splitlines()
    if not line.startswith("#")
}
WILD_ANSWERS = json.loads((WILD / "expected.json").read_text())
WRAPPINGS = {
    "bare": "{}\n",
    "crlf": "{}\r\n",
    "github": "2026-03-01T02:03:04.5678901Z {}\n",
    "jenkins": "[2026-03-01T02:03:04.567Z] {}\n",
    "ctest": "12: {}\n",
    "ctest in ci": "2026-03-01T02:03:04.5678901Z 12: {}\r\n",
    "open mpi": "[1,0]<stdout>:{}\n",
    "mpich": "[3] {}\n",
    "colour": "\x1b[1;31m{}\x1b[0m\n",
    "quoted": "> > {}\n",
    "indented and padded": "    {}   \n",
}


def recording(name, version="2025.3", suffix="log"):
    return (RECORDINGS / version / f"{name}.{suffix}").read_text()


def fingerprints(name, version="2025.3"):
    return [finding.fingerprint for finding in findings(recording(name, version))]


@pytest.mark.parametrize("version", VERSIONS)
def test_the_table_covers_every_recording(version):
    assert {path.stem for path in (RECORDINGS / version).glob("*.log")} == TABLE.keys()


@pytest.mark.parametrize("name", TABLE)
def test_a_recording_gives_its_defects_in_both_versions(name):
    for version in VERSIONS:
        text = recording(name, version)
        found = [
            f"{f.record.kind} {f.function} {f.file and base_name(f.file)}:{f.line}"
            for f in findings(text)
        ]
        assert [f"{name} {verdict(text)}", *found] == TABLE[name]
    assert fingerprints(name, VERSIONS[0]) == fingerprints(name, VERSIONS[1])


@pytest.mark.parametrize(
    "xml", sorted(RECORDINGS.glob("*/*.xml")), ids=lambda p: f"{p.parent.name}/{p.stem}"
)
def test_xml_gives_the_places_of_its_text(xml):
    assert places(xml.read_bytes()) == places(xml.with_suffix(".log").read_bytes())


@pytest.mark.parametrize("wrapping", WRAPPINGS)
@pytest.mark.parametrize("name", WILD_ANSWERS)
def test_a_wild_log_gives_its_answer_however_it_is_wrapped(name, wrapping):
    bare = (WILD / name).read_text()
    text = "".join(map(WRAPPINGS[wrapping].format, bare.splitlines()))
    assert verdict(text) == WILD_ANSWERS[name]["verdict"]
    assert places(text) == {tuple(each.values()) for each in WILD_ANSWERS[name]["locations"]}
    assert [(s.finding, s.test, s.count) for s in occurrences(text)] == [
        (s.finding, s.test, s.count) for s in occurrences(bare)
    ]


@pytest.mark.parametrize(
    "names",
    [
        (
            "memcheck.global_write",
            "memcheck.global_write_float",
            "memcheck.mangled",
            "memcheck.two_bugs",
        ),
        ("memcheck.global_read", "memcheck.full_paths"),
        ("racecheck.race_read_write", "racecheck.hazards"),
    ],
)
def test_one_defect_keeps_its_fingerprint(names):
    assert len({each for name in names for each in fingerprints(name)}) == 1


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("memcheck.global_write", "zoo::", "park::"),
        ("memcheck.global_write", "__ write", "__ read"),
        ("memcheck.global_write", "out of bounds", "misaligned"),
        ("memcheck.global_read", "Frame: zoo::read_past_end", "Frame: zoo::other_kernel"),
        ("memcheck.api_error", "call to cuda", "call to cudaOther"),
        ("memcheck.leak", "leak_", "lost_"),
    ],
)
def test_another_defect_gets_another_fingerprint(name, old, new):
    changed = {finding.fingerprint for finding in findings(recording(name).replace(old, new))}
    assert changed and changed.isdisjoint(fingerprints(name))


def test_a_race_is_the_same_from_either_side():
    text = recording("racecheck.race_read_write")
    swapped = re.sub(r"between (.*)\n(.*and )(.*)( \[)", r"between \3\n\2\1\4", text)
    assert swapped != text
    assert findings(swapped) == findings(text)


def test_a_log_copied_from_a_web_page():
    text = recording("racecheck.gtest")
    assert findings(text.replace(" ", "\xa0")) == findings(text)


def test_a_cut_off_log_is_never_clean():
    text = recording("memcheck.gtest_no_padding")
    cuts = range(text.index("\n") + 1, text.index("========= ERROR SUMMARY") + 20)
    assert {verdict(text[:cut]) for cut in cuts} <= {"unchecked", "findings"}


def test_a_cut_off_report_keeps_its_whole_records():
    text = recording("memcheck.leak", suffix="xml")
    assert len(findings(text[: text.rindex("<record>") + 40])) == 1
    assert verdict(text[: text.index("<record>") + 40]) == "unchecked"


def test_interleaved_ctest_entries_stay_apart():
    logs = [recording(name).splitlines() for name in ("initcheck.gtest", "racecheck.gtest")]
    lines = sorted(
        (i, f"{n}: {line}\n") for n, log in enumerate(logs, 1) for i, line in enumerate(log)
    )
    found = occurrences("".join(line for _, line in lines))
    assert {(each.test, each.finding.line) for each in found} == {
        ("Buffers.Uninitialized", 6),
        ("Buffers.Race", 9),
    }


def test_verbose_pytest_output_gives_attribution():
    race = "".join(recording("racecheck.race_read_write").splitlines(True)[1:])
    text = f"t.py::test_a PASSED [ 50%]\nt.py::test_b[x y] {race}PASSED [100%]\n"
    text += "FAILED t.py::test_c - no\n"
    assert [each.test for each in occurrences(text)] == ["t.py::test_b[x y]"]
