"""An import passes only if every log was read, and shows that its tests were checked."""

import bz2
import gzip
import io
import lzma
import os
import tarfile
import zipfile
from pathlib import Path

import pytest

from cudasan_batch.orchestrator.runs.log_files import name_of
from cudasan_batch.workers.model.errors import NotALog, Unreadable
from standins.bench import DATA
from standins.built_project import git
from standins.commands import command_on
from standins.logs import findings, prefixed, sessions, verdict

RECORDINGS = DATA / "recordings/2025.3"
CLEAN = (RECORDINGS / "memcheck.clean.log").read_text()
OVERRUN = (RECORDINGS / "memcheck.global_write.log").read_text()
LEAK = (RECORDINGS / "memcheck.leak.log").read_text()
REPORT = (RECORDINGS / "memcheck.global_write.xml").read_text()
BANNER = prefixed("COMPUTE-SANITIZER")
ERROR_EXIT = prefixed("Target application returned an error", "ERROR SUMMARY: 0 errors")
PASSING_TEST = "[ RUN      ] A.T\n[       OK ] A.T (0 ms)\n"
NOT_FOUND = "run.sh: line 3: compute-sanitizer: command not found\n"


def imported(bench, *arguments, code):
    """Returns standard output and standard error."""
    return command_on(bench, "import", *arguments, code=code)


def statuses(bench):
    return [status for (status,) in bench.sql("SELECT status FROM defects")]


def tar_of(text):
    archive = io.BytesIO()
    member = tarfile.TarInfo("a.log")
    member.size = len(text)
    with tarfile.open(fileobj=archive, mode="w:gz") as tar:
        tar.addfile(member, io.BytesIO(text.encode()))
    return archive.getvalue()


def zip_of(text):
    archive = io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr("a.log", text)
    return archive.getvalue()


def test_a_directory_does_not_pass_with_a_log_that_cannot_be_read(bench):
    bench.write("logs/good.log", CLEAN)
    unreadable = {
        "empty.log": b"",
        "killed.xml": b"",
        "denied.out": b"sh: ./unit: Permission denied\n",
        "native.txt": PASSING_TEST.encode(),
        "wide.txt": OVERRUN.encode("utf-16"),
        "more.tar.gz": tar_of(OVERRUN),
    }
    for name, content in unreadable.items():
        (bench.path / "logs" / name).write_bytes(content)
    (bench.path / "logs/gone").symlink_to("nowhere")
    output, errors = imported(bench, "logs", code=3)
    for name in [*unreadable, "gone"]:
        assert f"logs/{name} could not be read" in output + errors


def test_files_that_are_no_logs_are_named_and_fail_nothing(bench):
    bench.write("logs/good.log", CLEAN)
    others = {
        "README.md": OVERRUN + NOT_FOUND,
        "notes.txt": "Ask the GPU team.",
        ".gitkeep": "",
        "run.sh": "#!/bin/sh\ndie 'compute-sanitizer not found'\n",
        "junit.xml": '<?xml version="1.0"?><testsuites/>',
        "times.json": '{"seconds": 3}',
        "index.html": "<!DOCTYPE html><p>Logs",
    }
    for name, text in others.items():
        bench.write(f"logs/{name}", text)
    os.mkfifo(bench.path / "logs/pipe")
    (bench.path / "logs/latest").symlink_to(".")
    _, errors = imported(bench, "logs", code=0)
    for name in [*others, "pipe"]:
        assert f"skipped logs/{name}: " in errors


def test_logs_in_a_linked_directory_are_read(bench):
    bench.write("logs/good.log", CLEAN)
    bench.write("elsewhere/bad.log", OVERRUN)
    (bench.path / "logs/more").symlink_to("../elsewhere")
    imported(bench, "logs", code=1)


def test_a_log_that_says_that_the_sanitizer_was_not_found_does_not_pass(bench):
    bench.write("logs/good.log", CLEAN)
    bench.write("logs/second", NOT_FOUND)
    imported(bench, "logs", code=3)
    reason = "the sanitizer did not start: compute-sanitizer: command not found"
    assert bench.latest("test, reason", "results") == [("good", None), ("second", reason)]


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        (NOT_FOUND, "unchecked"),
        ("sh: 1: compute-sanitizer: not found", "unchecked"),
        ("zsh: command not found: compute-sanitizer", "unchecked"),
        ("env: 'compute-sanitizer': No such file or directory", "unchecked"),
        ("bash: /opt/bin/cuda-memcheck: Permission denied", "unchecked"),
        ("FileNotFoundError: No such file or directory: 'compute-sanitizer'", "unchecked"),
        ('exec: "compute-sanitizer": executable file not found in $PATH', "unchecked"),
        ("Could not find executable /opt/bin/compute-sanitizer", "unchecked"),
        ("compute-sanitizer not found, skipping", "unchecked"),
        ('which compute-sanitizer || echo "compute-sanitizer not found"', "clean"),
        ("+ compute-sanitizer ./unit", "clean"),
        ("rm: compute-sanitizer.log: No such file or directory", "clean"),
    ],
)
def test_a_missing_sanitizer_counts_beside_a_clean_run(line, expected):
    assert verdict(f"{CLEAN}{line}\n") == verdict(f"{line}\n{CLEAN}") == expected


def test_a_program_that_died_with_no_test_marks_does_not_pass(bench):
    imported(bench, DATA / "wild-logs/more/rank-crash.log", "--fail-on", "never", code=3)


@pytest.mark.parametrize(
    ("output", "expected"),
    [
        ("", "unchecked"),
        (PASSING_TEST, "unchecked"),
        (PASSING_TEST + "[==========] 1 test from 1 test suite ran.\n", "clean"),
        (PASSING_TEST + "[ RUN      ] A.U\n[  FAILED  ] A.U (0 ms)\n", "clean"),
    ],
)
def test_an_error_exit_needs_a_test_that_accounts_for_it(output, expected):
    assert verdict(BANNER + output + ERROR_EXIT) == expected


def test_an_archive_is_refused_and_nothing_is_stored(bench):
    (bench.path / "logs.tar.gz").write_bytes(tar_of(OVERRUN))
    _, errors = command_on(bench, "import", "logs.tar.gz", code=2)
    assert "logs.tar.gz: it is a tar archive: unpack it" in errors
    assert not bench.store.exists()


REFUSALS = {
    "a zip archive: unpack": zip_of(OVERRUN),
    "xz: decompress": lzma.compress(OVERRUN.encode()),
    "bzip2: decompress": bz2.compress(OVERRUN.encode()),
    "twice with gzip": gzip.compress(gzip.compress(OVERRUN.encode())),
    "UTF-16 text: convert": OVERRUN.encode("utf-16"),
    "UTF-16 text": REPORT.encode("utf-16-be"),
    "--save file.*--read": bytes(range(64)),
    "JSON: import the log as plain text": b'{"log": "========= ERROR SUMMARY: 0 errors\\n"}\n',
    "XML report with other text before it": f"Last night\n{REPORT}",
    "default prefix": OVERRUN.replace("=========", "#"),
}


@pytest.mark.parametrize("message", REFUSALS)
def test_a_refusal_names_the_format(message):
    with pytest.raises(Unreadable, match=message) as refusal:
        sessions(REFUSALS[message])
    assert not isinstance(refusal.value, NotALog)


def test_a_log_may_begin_with_a_line_of_json():
    assert verdict('{"level": "info"}\n' + OVERRUN) == "findings"


def test_a_nul_in_a_log_changes_no_defect():
    padded = OVERRUN.replace("\n", "\0\n")
    assert findings(padded)[0].fingerprint == findings(OVERRUN)[0].fingerprint


def test_a_defect_closes_although_the_process_id_has_changed(bench):
    for commit, process_id, text in [("c1", 4711, OVERRUN), ("c2", 90210, CLEAN)]:
        log = bench.write(f"{commit}/unit.{process_id}.log", text)
        flags = ["--commit", commit, "--branch", "main", "--fail-on", "never"]
        imported(bench, log, *flags, code=0)
    assert statuses(bench) == ["fixed"]


def test_a_log_with_the_programs_output_keeps_the_number_in_its_name(bench):
    imported(bench, bench.write("gemm_1024.log", f"multiplying\n{CLEAN}"), code=0)
    assert bench.latest("suite, test", "results") == [("gemm_1024", "gemm_1024")]


@pytest.mark.parametrize(
    ("file", "name"),
    [
        ("4711.log", "%p"),
        ("unit4711.xml", "unit%p"),
        ("node001_4711_rank0.log", "node001_%p_rank0"),
        ("unit.log.4711", "unit.log.%p"),
        ("sm_90.log", "sm_90"),
        ("unit-2026-03-01.log", "unit-2026-03-01"),
        ("report.XML", "report"),
        ("Unit.Log.GZ", "Unit"),
    ],
)
def test_a_name_has_no_process_id_and_no_ending(file, name):
    assert name_of(Path(file), sanitizer_only=True) == name


def test_the_gate_follows_the_settings_and_then_the_flag(bench):
    bench.write("cudasan.toml", 'fail_on = "never"')
    log = bench.write("unit.log", OVERRUN)
    imported(bench, log, code=0)
    imported(bench, log, "--fail-on", "any", code=1)


def test_a_suite_without_cuda_passes_only_if_the_settings_allow_it(bench):
    imported(bench, RECORDINGS / "memcheck.no_cuda.log", code=3)
    bench.write("cudasan.toml", "allow_unexercised = true")
    imported(bench, RECORDINGS / "memcheck.no_cuda.log", code=0)


def test_a_log_that_has_gone_from_its_directory_does_not_pass(bench):
    bench.write("cudasan.toml", "fail_on_missing_suites = true")
    bench.write("logs/a.log", CLEAN)
    gone = bench.write("logs/b.log", CLEAN)
    imported(bench, "logs", code=0)
    gone.unlink()
    imported(bench, "logs", code=3)
    bench.write("cudasan.toml", 'fail_on_missing_suites = true\nremoved_suites = ["b"]')
    imported(bench, "logs", code=0)


def commit(bench):
    git(bench.path, "commit", "--allow-empty", "-m", "Change")


def test_only_a_defect_that_main_lacks_is_new(bench):
    git(bench.path, "init", "-b", "main")
    commit(bench)
    log = bench.write("unit.log", OVERRUN)
    imported(bench, log, "--commit", "HEAD", "--branch", "main", code=1)
    git(bench.path, "switch", "-c", "feature")
    commit(bench)
    flags = ["--commit", "HEAD", "--branch", "feature", "--fail-on", "new"]
    imported(bench, log, *flags, code=0)
    imported(bench, bench.write("unit.log", OVERRUN + LEAK), *flags, code=1)


@pytest.mark.parametrize("flags", [[], ["--commit", "HEAD"]])
def test_an_import_on_a_feature_branch_closes_nothing_of_a_main_without_a_name(bench, flags):
    git(bench.path, "init", "-b", "main")
    commit(bench)
    imported(bench, bench.write("unit.log", OVERRUN), *flags, code=1)
    git(bench.path, "switch", "-c", "feature")
    commit(bench)
    imported(bench, bench.write("unit.log", CLEAN), *flags, code=0)
    assert "fixed" not in statuses(bench)
    assert bench.latest("git_branch", "runs") == [(None,)]


def test_no_break_spaces_in_a_report_change_no_defect():
    declaration, _, records = REPORT.partition("\n")
    copied = declaration + records.replace(" ", "\xa0")
    assert findings(copied)[0].fingerprint == findings(REPORT)[0].fingerprint
