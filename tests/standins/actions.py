"""Runs a job of a GitHub workflow on a bench, with stand-ins for the actions that it uses.

A script runs under bash. Its `cudasan-batch`, which must be its last command, only notes its
arguments, and the command then runs in the test's own process.
"""

import contextlib
import fnmatch
import io
import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import unquote

import yaml

from cudasan_batch.orchestrator.cli.app import run_command

from .commands import without_ray
from .gh import TOKEN
from .in_process import standing_in

DEPLOY = Path(__file__).parents[2] / "deploy"
ACTION = DEPLOY / "check/action.yml"
OUR_ACTION = "OWNER/cudasan-batch/deploy/check@main"

_EXPRESSION = re.compile(r"\$\{\{(.*?)\}\}")
_PART = re.compile(r"'[^']*'|&&|!(?!=)|\w+(?:\.[\w-]+)+")
_NOTE_ARGUMENTS = r'''printf '%s\0' "$@" >"$RUNNER_TEMP/called"'''


def load(text):
    """Every value stays text, as it does for an action's inputs."""
    return yaml.load(text, yaml.BaseLoader)


class Job:
    """`context` has the values that expressions may name, such as `vars.AWS_REGION`."""

    def __init__(self, bench, context, artifacts=None):
        self.bench = bench
        self.temp = Path(tempfile.mkdtemp(dir=bench.state))
        #: The directory of each artifact. The jobs of a workflow share them.
        self.artifacts = {} if artifacts is None else artifacts
        self.context = {
            "github.workspace": str(bench.path),
            "github.repository": "owner/repo",
            "github.run_attempt": "1",
            "runner.temp": str(self.temp),
            **context,
        }
        self.failed = False
        #: The arguments and the exit code of each `cudasan-batch`.
        self.commands, self.codes = [], []
        self.roles, self.sarif_warnings, self.log = [], None, ""
        self._permissions = {}
        bench.script(".state/bin/cudasan-batch", _NOTE_ARGUMENTS)
        bench.script(".state/bin/cmake", "true")

    @property
    def summary(self):
        return (self.temp / "summary").read_text()

    def run(self, workflow, name):
        job = workflow["jobs"][name]
        self._permissions = job.get("permissions", workflow["permissions"])
        may_change_issues = self._permissions.get("issues") == "write"
        self.context["github.token"] = TOKEN if may_change_issues else "ghs_readOnly"
        env = {
            "GITHUB_SHA": self.context.get("github.sha", ""),
            "GITHUB_RUN_ID": "1",
            "GITHUB_STEP_SUMMARY": str(self.temp / "summary"),
            "RUNNER_TEMP": str(self.temp),
            "XDG_CACHE_HOME": str(self.temp / "cache"),
            **self._filled(workflow.get("env", {}) | job.get("env", {})),
        }
        self._steps(job["steps"], env)
        return self

    def _value(self, expression):
        def in_python(part):
            words = {"&&": " and ", "!": " not "}
            return words.get(part[0]) or (part[0] if "'" in part[0] else f"context[{part[0]!r}]")

        functions = {
            "cancelled": lambda: False,
            "hashFiles": lambda glob: "hash" if any(self.bench.path.glob(glob)) else "",
        }
        return eval(_PART.sub(in_python, expression).strip(), functions, {"context": self.context})

    def _text(self, text):
        return _EXPRESSION.sub(lambda found: self._value(found[1]), text)

    def _filled(self, mapping):
        return {name: self._text(value) for name, value in mapping.items()}

    def _is_due(self, step):
        condition = _EXPRESSION.fullmatch(step.get("if", "${{ True }}"))[1]
        # Without a function of the status, a step runs only while all is well.
        return ("cancelled()" in condition or not self.failed) and self._value(condition)

    def _steps(self, steps, env):
        for step in steps:
            outcome = "skipped"
            if self._is_due(step):
                passed = self._step(step, env | self._filled(step.get("env", {})))
                outcome = "success" if passed else "failure"
                self.failed |= not passed and step.get("continue-on-error") != "true"
            self.context[f"steps.{step.get('id')}.outcome"] = outcome

    def _step(self, step, env):
        if "run" in step:
            return self._script(self._text(step["run"]), self.bench.env | env)
        inputs = self._filled(step.get("with", {}))
        if step["uses"] == OUR_ACTION:
            return self._our_action(inputs, env)
        # The earlier major versions of some of these run on Node 20, which GitHub has deprecated.
        action = {
            "actions/checkout@v7": lambda inputs: True,
            "actions/upload-artifact@v7": self._upload_artifact,
            "actions/download-artifact@v8": self._download_artifact,
            "aws-actions/configure-aws-credentials@v6": self._assume_role,
            "github/codeql-action/upload-sarif@v4": self._upload_sarif,
        }[step["uses"]]
        return action(inputs)

    def _script(self, script, env):
        bash = ["bash", "--noprofile", "--norc", "-eo", "pipefail", "-c", script]
        done = subprocess.run(bash, cwd=self.bench.path, env=env, capture_output=True, text=True)
        self.log += done.stdout + done.stderr
        called = self.temp / "called"
        if done.returncode or not called.exists():
            return not done.returncode
        self.commands.append(os.fsdecode(called.read_bytes()).split("\0")[:-1])
        called.unlink()
        self.codes.append(self.call(self.commands[-1], env))
        return not self.codes[-1]

    def call(self, arguments, env):
        printed = io.StringIO()
        with (
            contextlib.chdir(self.bench.path),
            contextlib.redirect_stdout(printed),
            contextlib.redirect_stderr(printed),
            standing_in(SimpleNamespace(env=env)),
            without_ray(),
        ):
            code = run_command(arguments)
        self.log += printed.getvalue()
        return code

    def _our_action(self, given, env):
        action = load(ACTION.read_text())
        assert given.keys() <= action["inputs"].keys()
        for name, described in action["inputs"].items():
            self.context[f"inputs.{name}"] = given[name] if name in given else described["default"]
        self._steps(action["runs"]["steps"], env)
        return True

    def _upload_artifact(self, inputs):
        source = self.bench.path / inputs["path"]
        if source.exists():
            assert inputs["name"] not in self.artifacts
            copy = self.temp / "artifacts" / inputs["name"]
            without_hidden = shutil.ignore_patterns(".*")
            self.artifacts[inputs["name"]] = shutil.copytree(source, copy, ignore=without_hidden)
        return True

    def _download_artifact(self, inputs):
        for name in fnmatch.filter(self.artifacts, inputs["pattern"]):
            inner = "" if inputs.get("merge-multiple") == "true" else name
            target = self.bench.path / inputs["path"] / inner
            shutil.copytree(self.artifacts[name], target, dirs_exist_ok=True)
        return True

    def _assume_role(self, inputs):
        self.roles.append((inputs["role-to-assume"], inputs.get("role-duration-seconds", "3600")))
        return self._permissions.get("id-token") == "write"

    def _upload_sarif(self, inputs):
        """The action warns of a fingerprint that it did not make, if it finds the result's file.

        The upload is then refused, as in a private repository without code scanning.
        """
        assert self._permissions["security-events"] == "write"
        assert self._permissions["actions"] == "read"
        root = Path(inputs.get("checkout_path", self.bench.path))
        assert root.is_dir()
        (run,) = json.loads((self.bench.path / inputs["sarif_file"]).read_text())["runs"]
        self.sarif_warnings = []
        for result in run["results"]:
            file = unquote(result["locations"][0]["physicalLocation"]["artifactLocation"]["uri"])
            if result["partialFingerprints"]["primaryLocationLineHash"] and (root / file).is_file():
                self.sarif_warnings.append(file)
        return False
