"""A finding is explained by its facts, and those name no buffer that may be unrelated."""

import pytest

from cudasan_batch.orchestrator.reports.explanation import explain
from cudasan_batch.queries import connect
from cudasan_batch.workers.sanitizer.identity import identify
from cudasan_batch.workers.sanitizer.records import read_record
from standins.bench import DATA
from standins.commands import command
from standins.logs import findings, occurrences, prefixed

START = 0x7F00_0020_0000
MIB = 2**20


def bad_access(offset, size=400, what="write of size 4 bytes", start=START):
    """Return the lines of a record for an address that is `offset` bytes from a buffer's start."""
    if offset < 0:
        where = f"{-offset:,} bytes before"
    else:
        where = "inside" if offset < size else f"{offset - size + 1:,} bytes after"
    return [
        f"Invalid __global__ {what}",
        "    at fill+0x80 in /src/fill.cu:13",
        "    by thread (5,0,0) in block (7,1,0)",
        f"    Access to {start + offset:#x} is out of bounds",
        f"    and is {where} the nearest allocation at {start:#x} of size {size:,} bytes",
    ]


@pytest.mark.parametrize(
    ("lines", "padding", "distance", "headline"),
    [
        (bad_access(400), 512, 0, "4-byte write just past the end of a buffer of 400 bytes"),
        (bad_access(432), 512, 32, "4-byte write 32 bytes past the end of a buffer of 400 bytes"),
        (bad_access(-8), 512, -8, "4-byte write 8 bytes before the start of a buffer of 400 bytes"),
        (
            bad_access(0, size=4, what="read of size 16 bytes"),
            512,
            0,
            "16-byte read across the end of a buffer of 4 bytes",
        ),
        # Another buffer may have been there, and an overrun of the one before may reach here.
        (bad_access(4400), 512, None, "4-byte write outside every buffer"),
        (bad_access(-200), 512, None, "4-byte write outside every buffer"),
        (
            bad_access(4400),
            MIB,
            4000,
            "4-byte write 4,000 bytes past the end of a buffer of 400 bytes",
        ),
        (bad_access(-400_000), MIB, None, "4-byte write outside every buffer"),
        (bad_access(64 - START), MIB, None, "4-byte write through a null pointer"),
        (bad_access(2**64 - 4 - START), MIB, None, "4-byte write through a null pointer"),
        (
            bad_access(2**33, what="atomic of size 8 bytes"),
            MIB,
            None,
            "8-byte atomic through a wild pointer",
        ),
    ],
)
def test_an_access_is_measured_only_from_a_buffer_that_is_close(lines, padding, distance, headline):
    (record,) = read_record(lines, padding)
    explanation = explain(identify(record), "/src")
    assert (explanation.headline, explanation.place) == (headline, "in fill at fill.cu:13")
    assert record.access.distance == distance
    assert (record.access.buffer_size is None) == (distance is None)


def test_the_thread_that_was_nearest_to_a_buffer_describes_a_flood():
    next_buffer = bad_access(-4, size=64, start=START + 1024)
    log = prefixed(*bad_access(600), *next_buffer, *bad_access(400), *bad_access(404))
    (occurrence,) = occurrences(log)
    record = occurrence.finding.record
    assert (occurrence.count, record.access.distance, record.access.buffer_size) == (4, 0, 400)
    assert "1 bytes after" in record.raw


def test_each_test_of_a_process_has_its_own_access():
    log = ""
    for name, size in (("A.Small", 4), ("A.Large", 400)):
        record = prefixed(*bad_access(size + 8, size))
        log += f"[ RUN      ] {name}\n{record}[       OK ] {name} (1 ms)\n"
    assert [each.record.access.buffer_size for each in findings(log)] == [4, 400]


@pytest.mark.parametrize(
    ("name", "headline"),
    [
        ("memcheck.global_atomic.log", "4-byte atomic just past the end of a buffer of 512 bytes"),
        ("memcheck.global_atomic.xml", "4-byte atomic out of bounds in global memory"),
        ("memcheck.shared_write.log", "4-byte write out of bounds in shared memory"),
        ("memcheck.misaligned.log", "misaligned 4-byte write in a buffer of 512 bytes"),
        (
            "memcheck.stream_order.log",
            "4-byte write to a buffer that its stream may not have allocated yet",
        ),
        ("memcheck.leak.log", "leak of 1,200 bytes"),
        ("memcheck.trap.log", "Trace/breakpoint trap"),
        ("memcheck.api_error.log", "cudaMalloc failed with cudaErrorMemoryAllocation (error 2)"),
        ("initcheck.uninit_read.xml", "4-byte read of uninitialized global memory"),
        (
            "initcheck.uninit_memcpy.log",
            "copy of 128 bytes that reads uninitialized memory",
        ),
        (
            "initcheck.uninit_memcpy.xml",
            "copy of 128 bytes that reads uninitialized memory",
        ),
        ("initcheck.unused_memory.xml", "a buffer of 1,024 bytes has bytes that are never written"),
        ("racecheck.race_write_write.log", "race between a write and another write"),
    ],
)
def test_the_headline_of_a_recording(name, headline):
    first, *_ = findings((DATA / "recordings/2026.4" / name).read_bytes())
    assert explain(first).headline == headline


def test_a_race_gives_both_accesses():
    (race,) = findings((DATA / "recordings/2026.4/racecheck.race_three_sites.log").read_text())
    explanation = explain(race)
    assert [(site.label, site.frame.line) for site in explanation.sites] == [
        ("write", 55),
        ("read", 56),
    ]
    assert explanation.place == (
        "write in zoo::race_three_sites at zoo.cu:55, read in zoo::race_three_sites at zoo.cu:56"
    )


def test_no_headline_has_an_address():
    logs = [*DATA.glob("wild-logs/*.log"), *DATA.glob("recordings/2026.4/*.log")]
    found = [each for log in logs if "flood" not in log.name for each in _findings_in(log)]
    assert sum("0x" in each.record.message for each in found) > 20
    assert [each for each in found if "0x" in explain(each).headline] == []


def _findings_in(log):
    text = log.read_text()
    return findings(text) if " at " in text else []


FACTS = "SELECT DISTINCT access, access_bytes, miss, distance_bytes, allocation_bytes FROM findings"


def test_an_import_stores_the_facts(tmp_path):
    log = DATA / "recordings/2026.4/memcheck.py_triton_no_pool_print_3.log"
    command(tmp_path, "import", log, code=1)
    stored = connect(tmp_path).sql(f"{FACTS} WHERE kind = 'invalid-access'").fetchall()
    assert stored == [("read", 4, "past-end", 0, 400)]


@pytest.mark.parametrize("store", ["upgrade-format-1", "release-6108659/finished"])
def test_an_old_run_has_the_facts(store):
    overruns = f"{FACTS} WHERE kind = 'invalid-access' AND access = 'write'"
    stored = connect(DATA / store).sql(overruns).fetchall()
    assert stored == [("write", 4, "past-end", 0, 512)]
