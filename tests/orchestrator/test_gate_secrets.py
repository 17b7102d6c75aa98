"""No byte that we store or print holds a secret, and `verify` sees a kernel go unlaunched."""

import gzip
import json
import pickle
import shutil
import subprocess
import zlib

import pyarrow.parquet as pq
import pytest

from cudasan_batch.orchestrator import events
from cudasan_batch.workers.model import test as model
from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.suites.masking import as_listed, masked_groups
from standins.bench import CLEAN, OVERRUN
from standins.built_project import git
from standins.commands import command, command_on, rows
from standins.in_process import sweep
from standins.launches import launch

#: Every made-up secret of these tests starts with this.
STEM = "zq7madeup"
TOKEN = f"{STEM}-first+token"
NAMED = "login[%secret_API_TOKEN%]"
REPORTS = [f"--{kind}=out/{kind}" for kind in ("html", "junit", "sarif", "markdown")]


def unpacked(path):
    data = path.read_bytes()
    if path.suffix == ".gz":
        return gzip.decompress(data)
    if path.suffix == ".parquet":
        return data + repr(pq.ParquetFile(path).read(use_threads=False).to_pylist()).encode()
    if path.name in ("journal", "provisional"):
        entries = []
        while data:
            end = 4 + int.from_bytes(data[:4])
            entries.append(zlib.decompress(data[4:end]))
            data = data[end:]
        return b"".join(entries)
    return data


def assert_no_secret(bench, *printed):
    """Returns the names of the files that were searched."""
    files = [
        path for path in [*bench.store.rglob("*"), *bench.path.glob("out/*")] if path.is_file()
    ]
    assert [path.name for path in files if STEM.encode() in unpacked(path)] == []
    assert STEM not in str(printed)
    return {path.name for path in files}


def logins(bench, arguments=""):
    """A suite whose first case is named after a secret, and overruns only under that name."""
    cases = f'"login[$API_TOKEN]" "login[other]" "pg://me:{STEM}A@db" "pg://me:{STEM}B@db"'
    bench.script("list", f"printf '%s\\n' {cases}")
    bench.script(
        "run", f'echo "$@"; [ "$1" = "login[$API_TOKEN]" ] && echo {OVERRUN} || echo @cuda'
    )
    table = f'name = "unit"\ncommand = ["./run", "{{case}}"{arguments}]\nlist_command = ["./list"]'
    bench.write("cudasan.toml", f"[[suite]]\n{table}")


def shell(bench, text):
    env = bench.env | {"CUDA_VISIBLE_DEVICES": "GPU-00-standin"}
    return subprocess.run(["sh", "-c", text], env=env, capture_output=True, text=True)


def test_a_test_named_after_a_secret_runs_and_keeps_its_history(bench):
    logins(bench)
    bench.env["API_TOKEN"] = TOKEN
    first = sweep(bench)
    bench.env["API_TOKEN"] = f"{STEM} it's rotated"
    printed = command_on(bench, "submit", *REPORTS, code=1)
    url = "pg://me:%secret_URL_PASSWORD%@db"
    assert bench.results() == first.verdicts
    assert first.verdicts.keys() == {NAMED, "login[other]", url, f"{url} #2"}
    assert first.not_clean.keys() == {NAMED}
    (finding,) = first.findings
    assert bench.sql("SELECT DISTINCT test_key FROM findings") == [(finding.test_key,)]

    shown = command(bench.store, "show", finding.fingerprint)
    answer = command_on(bench, "verify", finding.fingerprint, code=1)
    assert {"html", "findings.parquet"} <= assert_no_secret(bench, printed, shown, answer)
    assert "Invalid __global__ write" in shell(bench, finding.command).stdout

    del bench.env["API_TOKEN"]
    assert "API_TOKEN" in shell(bench, finding.command).stderr
    unset = command_on(bench, "verify", finding.fingerprint, code=3)[0]
    assert "set the variable API_TOKEN" in unset


def test_a_secret_in_an_argument_is_taken_from_its_variable_again(bench):
    url = f"https://me:{STEM}pw@db/x"
    bench.env |= {"API_TOKEN": TOKEN, "DB_URL": url}
    is_given_both = '[ "$*" = "--token=$API_TOKEN $DB_URL" ]'
    bench.script("run", f'echo "$@" {STEM}pw; {is_given_both} && echo {OVERRUN}; exit 1')
    settings = 'record_env = ["DB_URL"]'
    seen = lambda event: isinstance(event, events.FindingSeen)  # noqa: E731
    stopped = sweep(bench, f"./run --token={TOKEN} {url}", settings=settings, until=seen)
    assert {"journal", "provisional", "plan.json"} <= assert_no_secret(bench)
    fingerprint = stopped.findings[0].fingerprint

    del bench.env["DB_URL"]
    assert "set the variable DB_URL" in command_on(bench, "resume", code=2)[1]
    assert "set the variable DB_URL" in command_on(bench, "verify", fingerprint, code=3)[0]
    bench.env["DB_URL"] = url
    resumed = command_on(bench, "resume", *REPORTS, code=1)
    answer = command_on(bench, "verify", fingerprint, code=1)
    refused = command_on(bench, "submit", f"./absent {TOKEN}", code=2)
    assert_no_secret(bench, resumed, answer, refused, rows(bench.store, "summary"))


def test_rules_and_filters_match_a_name_that_holds_a_stated_secret(bench):
    name = f"A.{STEM}_stated"
    bench.gtest({name: OVERRUN, "A.Other": "segv"})
    settings = f"""env = {{DB_PASSWORD = "{STEM}_stated"}}
        suppress = [{{test = "{name}", reason = "known"}}]"""
    swept = sweep(bench, "suite", settings=settings, filter=name)
    assert (swept.code, [row.test for row in swept.findings]) == (0, ["A.%secret_DB_PASSWORD%"])
    assert_no_secret(bench)


def test_a_parameter_that_pytest_escapes_is_masked(bench):
    bench.env["API_TOKEN"] = f"{STEM}\\é"
    source = f"""import os, pytest
@pytest.mark.parametrize("token", [os.environ["API_TOKEN"], "other"])
def test_it(token):
    os.write(int(os.environ["STANDIN_FD"]), b"{CLEAN}\\n")
    assert token == "other", token
"""
    bench.write("test_it.py", source)
    printed = command_on(bench, "submit", "test_it.py", "--procs-per-gpu=1", *REPORTS, code=4)
    assert bench.results() == {
        "test_it.py::test_it[%secret_API_TOKEN%]": ("failed", "clean"),
        "test_it.py::test_it[other]": ("passed", "clean"),
    }
    assert_no_secret(bench, printed)


def test_a_word_that_is_also_a_secret_leaves_paths_alone(bench):
    bench.env |= {"CACHE_KEY": "kernels", "DB_PASSWORD": "kernels", "MY_SECRET": "memcheck"}
    bench.gtest({"A.T": OVERRUN}, name="kernels/unit")
    swept = sweep(bench, "kernels/unit")
    (finding,) = swept.findings
    assert (swept.run.submitted.suites, finding.tool) == (["kernels/unit"], "memcheck")
    assert f"{bench.path}/kernels/unit" in finding.command
    del bench.env["CACHE_KEY"], bench.env["DB_PASSWORD"]
    command_on(bench, "verify", finding.fingerprint, code=1)


VARIABLES = {
    "A_TOKEN": "made-up/1",
    "B_TOKEN": "made-up/1",
    "DB_PASSWORD": "walrus",
    "DB_URL": "pg://me:made%40up2@db",
    "SSH_KEY": "first line\nsecond line\n",
    "SHORT_TOKEN": "12345",
    "CACHE_KEY": "linux-x64",
}


@pytest.mark.parametrize(
    ("text", "masked"),
    [
        ("xmade-up/1x", "x%secret_A_TOKEN%x"),
        ("?t=made-up%2F1", "?t=%secret_A_TOKEN_URL_ENCODED%"),
        (r"made\-up/1 made?up/1", "%secret_A_TOKEN% %secret_A_TOKEN%"),
        ("--password=walrus", "--password=%secret_DB_PASSWORD%"),
        ("src/walrus/walrus.cu walrus::f test_walrus", None),
        ("pg://me:made%40up2@db/x", "%secret_DB_URL%/x"),
        ("made@up2 is wrong", "%secret_DB_URL_PASSWORD% is wrong"),
        ("ftp://me:p@ss@host/a@b", "ftp://me:%secret_URL_PASSWORD%@host/a@b"),
        ("http://host:80/a@b ssh://git@host pg://me:${PW}@db", None),
        ("second line", "%secret_SSH_KEY_LINE_2%"),
        ("12345 linux-x64", None),
    ],
)
def test_what_is_masked(text, masked):
    secrets = Secrets(VARIABLES)
    assert secrets.masked([text]) == [masked or text]
    assert secrets.mask(masked or text) == (masked or text)


def test_a_masked_name_never_takes_that_of_another_test():
    tests = (model.Test("t[made-up/1]"), model.Test("t[%secret_A_TOKEN%]"))
    groups = [model.Group("suite", model.Program("command", (), "/"), (test,)) for test in tests]
    masked = [group.tests[0] for group in masked_groups(groups, Secrets(VARIABLES))]
    assert [test.name for test in masked] == ["t[%secret_A_TOKEN%] #2", "t[%secret_A_TOKEN%]"]
    assert tuple(map(as_listed, pickle.loads(pickle.dumps(masked)))) == tests


LAUNCH = launch("_ZN3zoo14write_past_endEPii")


def verified(bench, fingerprint):
    (row,) = json.loads(command_on(bench, "verify", fingerprint, "--format", "json")[0])
    return row


def test_a_kernel_that_is_not_launched_is_not_gone_but_good_in_a_bisection(bench):
    (bench.state / "2026.4").touch()
    bench.env["API_TOKEN"] = TOKEN
    bench.write(".gitignore", "/.state\n/.cudasan\n")
    git(bench.path, "init", "-qb", "main")

    def commit(*cues):
        bench.script("run", "\n".join(f"echo {cue}" for cue in cues))
        git(bench.path, "add", "-A")
        git(bench.path, "commit", "-qm", "Change")
        return git(bench.path, "rev-parse", "HEAD")

    before_the_kernel = commit(CLEAN, launch("other"))
    culprit = commit(LAUNCH, OVERRUN)
    fingerprint = sweep(bench, "./run").findings[0].fingerprint
    commit(CLEAN, launch("other"))
    output = command_on(bench, "verify", fingerprint, code=3)[0]
    assert "run ran, but zoo::write_past_end was not launched" in output
    commit(CLEAN, LAUNCH)
    assert not verified(bench, fingerprint)["launches_unknown"]

    build = f"echo $API_TOKEN https://me:{STEM}pw@mirror"
    flags = "--good", before_the_kernel, "--build", build, "--format", "json"
    printed = command_on(bench, "bisect", fingerprint, *flags)
    (answer,) = json.loads(printed[0])
    assert [each["commit"] for each in answer["suspects"]] == [culprit]
    assert "launch its kernel from this commit on" in answer["remark"]
    assert f"{fingerprint}.log" in assert_no_secret(bench, printed)


def test_gone_says_so_if_the_sanitizer_cannot_record_launches(bench):
    fingerprint = sweep(bench, bench.gtest({"A.T": OVERRUN})).findings[0].fingerprint
    bench.gtest({"A.T": CLEAN})
    assert verified(bench, fingerprint)["launches_unknown"]


def test_an_early_use_that_only_our_allocator_causes_is_not_still_there(bench):
    (bench.state / "2026.4").touch()
    bench.write("torch/__init__.py", "from . import memory\n")
    bench.write("torch/memory.py", "")
    bench.write("run.py", f"import torch\nprint('{LAUNCH}')\nprint('@cuda early')\n")
    # Stating this flag keeps the sweep from putting the record down to its allocator.
    stated = ("--track-stream-ordered-races=all",)
    swept = sweep(bench, "python run.py", sanitizer_args=stated)
    (finding,) = swept.findings
    assert finding.kind == "stream-order"
    command_on(bench, "verify", finding.fingerprint, code=0)

    # An imported log tells no flags, so `verify` chooses them all.
    log = bench.write(f"{finding.test}.log", swept.read_log(bench.store / finding.log))
    shutil.rmtree(bench.store)
    bench.write("cudasan.toml", 'fail_on = "never"')
    command_on(bench, "import", log)
    command_on(bench, "verify", finding.fingerprint, "python run.py", code=0)
