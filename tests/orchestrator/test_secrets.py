"""Values that look like secrets reach neither the terminal, the reports nor the store."""

import gzip

import pytest

from cudasan_batch.orchestrator import events
from cudasan_batch.orchestrator.errors import UsageError
from cudasan_batch.workers.model.secrets import is_secret
from cudasan_batch.workers.process.logs import CappedLog
from standins.bench import CLEAN, DATA, OVERRUN
from standins.commands import command, command_on
from standins.in_process import resume, sweep

SETTINGS = """
record_env = ["HF_TOKEN"]
env = {DB_PASSWORD = "hunter2-stated", COLOUR = "visible"}
"""
PRINTS = "echo $HF_TOKEN $DB_PASSWORD"


def everything(bench):
    reports = [
        f"--{kind}={bench.path}/out/{kind}" for kind in ("html", "junit", "sarif", "markdown")
    ]
    command(bench.store, "report", *reports)
    texts = [command(bench.store, "summary")[0]]
    texts += [str(bench.sql(f"FROM {view}")) for view in ("runs", "results", "findings")]
    texts += [gzip.decompress(log.read_bytes()).decode() for log in bench.store.rglob("*.gz")]
    texts += [
        path.read_text() for path in [*bench.path.glob("out/*"), *bench.store.rglob("*.json")]
    ]
    return "\n".join(texts)


def test_stated_and_inherited_secrets_are_masked(bench):
    bench.env["HF_TOKEN"] = "hunter2-inherited"
    bench.gtest(
        {"A.T": [f"sh {PRINTS}", OVERRUN], "B.SetUp": [f"sh {PRINTS}", "exit"], "B.T": CLEAN}
    )
    bench.write("test_a.py", "import os\nraise ValueError(os.environ['HF_TOKEN'])")
    bench.script("absent", f"{PRINTS}; exit 127")
    swept = sweep(bench, "suite", "test_a.py", "./absent", settings=SETTINGS)
    assert all(
        "%secret_HF_TOKEN%" in swept.results[test].reason for test in ("B.T", "test_a.py", "absent")
    )
    text = everything(bench)
    assert "hunter2" not in text and "COLOUR=visible" in text


def test_a_secret_of_one_suite_is_masked_in_the_stored_flags(bench):
    bench.gtest({"A.T": CLEAN})
    settings = '[[suite]]\npath = "suite"\nenv = {DB_PASSWORD = "hunter2"}'
    swept = sweep(bench, settings=settings, exclude=("hunter2",))
    assert swept.run.submitted.options == ["--exclude=%secret_DB_PASSWORD%"]


def test_an_imported_log_is_stored_without_them(bench):
    bench.env["HF_TOKEN"] = "hunter2-inherited"
    bench.write("cudasan.toml", SETTINGS + 'racecheck.env = {API_KEY = "hunter2-of-a-tool"}')
    log = (DATA / "recordings" / "2025.3" / "racecheck.gtest.log").read_text()
    bench.write("job.log", f"visible hunter2-inherited hunter2-stated hunter2-of-a-tool\n{log}")
    command_on(bench, "import", "job.log", code=1)
    text = everything(bench)
    assert "hunter2" not in text and f"visible *** *** ***\n{log}" in text


def test_an_unfinished_run_keeps_no_secret_and_still_resumes_with_it(bench):
    bench.gtest({"A.T": [CLEAN, "sh test ${#DB_PASSWORD} = 14"]})
    sweep(
        bench, "suite", settings=SETTINGS, until=lambda event: isinstance(event, events.RunStarted)
    )
    assert "hunter2" not in everything(bench)
    bench.write("cudasan.toml", "")
    with pytest.raises(UsageError, match=r"cudasan\.toml has changed"):
        resume(bench)
    bench.write("cudasan.toml", SETTINGS)
    assert resume(bench).verdicts == {"A.T": ("passed", "clean")}


def test_a_secret_that_comes_in_two_reads_is_masked():
    text = b"before hunter2 after"
    for cut in range(len(text)):
        log = CappedLog(["hunter2"])
        log.write(text[:cut])
        log.write(text[cut:])
        assert gzip.decompress(log.gzipped()) == b"before *** after"


def test_which_names_look_like_secrets():
    secret = "GITHUB_TOKEN AWS_SECRET_ACCESS_KEY PGPASSWORD api_key NPM_AUTH MYSQL_PWD"
    plain = "PWD OLDPWD TOKENIZERS_PARALLELISM RAY_AUTH_MODE SSH_AUTH_SOCK KEYBOARD PATH AUTHOR"
    plain += " CACHE_KEY GIT_CONFIG_KEY_0 SSH_PUBLIC_KEY"
    assert [name for name in f"{secret} {plain}".split() if is_secret(name)] == secret.split()
