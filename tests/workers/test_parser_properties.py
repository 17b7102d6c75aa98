import gzip
import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cudasan_batch.workers.model.errors import Unreadable
from cudasan_batch.workers.process import logs, saved_logs
from cudasan_batch.workers.sanitizer.text import MAX_LINE_CHARS, TextParser
from standins.bench import DATA
from standins.logs import findings, prefixed, sessions, verdict

LOGS = [text for path in sorted(DATA.rglob("*.log")) if len(text := path.read_text()) < 12_000]
LINES = sorted({line for text in LOGS for line in text.splitlines()})
LOOKALIKES = [
    "[==========] 8 tests ran.",
    "=" * 79,
    "=" * 79 + " ",
    "======= Backtrace: =========",
    "=" * 9 + " 1 passed " + "=" * 9,
]
CHATTER = st.text(st.characters(exclude_characters="=\n\x1b"), max_size=30)


class Collector:
    def __init__(self):
        self.reported = []

    def finding(self, finding, place):
        self.reported.append(finding)

    def notice(self, notice, text, place):
        self.reported.append(notice)

    def launch(self, launch, place):
        self.reported.append(launch)

    def output(self, line):
        pass


def parse(chunks):
    parser = TextParser(collector := Collector())
    for chunk in chunks:
        parser.feed(chunk)
    parser.close()
    return collector.reported


@given(st.sampled_from(LOGS), st.lists(st.integers(0, 12_000)))
def test_chunk_boundaries_change_nothing(text, cuts):
    edges = [0, *sorted(cuts), None]
    assert parse(text[a:b] for a, b in itertools.pairwise(edges)) == parse([text])


@given(
    st.sampled_from(LOGS),
    st.lists(st.tuples(st.integers(0, 200), CHATTER | st.sampled_from(LOOKALIKES), st.booleans())),
)
def test_program_output_changes_nothing(text, insertions):
    lines = text.splitlines(True)
    for index, chatter, finished in insertions:
        ending = "\n" if finished or chatter in LOOKALIKES else ""
        lines[index % len(lines)] = chatter + ending + lines[index % len(lines)]
    assert parse(lines) == parse([text])


@settings(max_examples=400)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(LINES), st.integers(0, 150), st.integers(0, 30), st.text(max_size=8)
        )
    )
)
def test_mangled_text_never_raises_and_loses_no_identity(edits):
    text = prefixed("COMPUTE-SANITIZER") + "\n".join(
        line[:at] + new + line[at + gone :] for line, at, gone, new in edits
    )
    assert all(len(finding.fingerprint) == 16 for finding in findings(text))


@given(st.integers(0, 3000), st.integers(0, 50), st.binary(max_size=8), st.booleans())
def test_a_damaged_report_is_read_or_refused(at, gone, new, zipped):
    data = (DATA / "recordings/2026.4/racecheck.hazards.xml").read_bytes()
    data = gzip.compress(data, mtime=0) if zipped else data
    try:
        assert verdict(data[:at] + new + data[at + gone :]) in ("findings", "unchecked")
    except Unreadable as error:
        assert str(error)


def test_an_endless_line_is_cut_and_hides_nothing_after_it():
    text = "x" * 10**6 + prefixed(
        "Illegal instruction", "    at " + "f" * 10**6, "Leaked an Handle"
    )
    first, *rest = parse(text[start : start + 5000] for start in range(0, len(text), 5000))
    assert len(first.function) < MAX_LINE_CHARS
    assert [first, *rest] == parse([text])


def test_a_line_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(saved_logs, "MAX_UNBROKEN_BYTES", 2**20)
    with pytest.raises(Unreadable, match="line is longer than 1 MiB"):
        sessions(b"\0" * 2**21)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (
            '<?xml version="1.0"?><!DOCTYPE a [<!ENTITY b "c">]><ComputeSanitizerOutput>&b;',
            "entities",
        ),
        ('<!DOCTYPE a [<!ENTITY b SYSTEM "other.txt">]><ComputeSanitizerOutput>&b;', "entities"),
        ("<ComputeSanitizerOutput><record>" + "x" * 2**26, "larger than 16 MiB"),
        (
            "<ComputeSanitizerOutput><record>" + "<a>" * 9000 + "</a>" * 9000 + "</record>",
            "too deeply",
        ),
        ('<?xml version="1.0"?><testsuites/>', "no sanitizer output"),
        ("========= a heading\n[==========] Running\n", "no sanitizer output"),
        ("Usage: compute-sanitizer [options]\n", "no sanitizer output"),
        ("", "no sanitizer output"),
    ],
    ids=range(8),
)
def test_what_is_not_a_sanitizers_is_refused(content, cause):
    with pytest.raises(Unreadable, match=cause):
        sessions(content)


def test_a_long_log_keeps_its_start_and_end(monkeypatch):
    monkeypatch.setattr(logs, "HEAD_BYTES", 4)
    monkeypatch.setattr(logs, "TAIL_BYTES", 3)
    log = logs.CappedLog()
    for part in (b"abc", b"defgh", b"ijkl"):
        log.write(part)
    assert gzip.decompress(log.gzipped()) == b"abcd\n[cudasan-batch left out 5 bytes here]\njkl"
