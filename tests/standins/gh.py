"""A stand-in for `gh api`, and for the part of GitHub's REST API that has issues and labels.

It refuses what GitHub refuses, and any use of `gh` that it does not know. The program on PATH only
passes its arguments and its input through two named pipes to a thread of the test's process.
"""

import argparse
import json
import os
import re
import threading
from datetime import UTC, datetime
from urllib.parse import parse_qsl

from markdown_it import MarkdownIt

_PROGRAM = r"""cd "$STANDIN_STATE/gh" || exit 9
printf '%s\0' "$GH_TOKEN" "$CLICOLOR_FORCE" "$@" >arguments
cat >input
echo >asked
read -r status <answered
cat output
cat errors >&2
exit "$status"
"""
_PAGE_SIZE = 100
TOKEN = "ghs_aTokenOfTheStandIn"

_ARGUMENTS = argparse.ArgumentParser(exit_on_error=False, allow_abbrev=False)
_ARGUMENTS.add_argument("command", choices=["api"])
_ARGUMENTS.add_argument("path")
_ARGUMENTS.add_argument("--method", default="GET")
_ARGUMENTS.add_argument("--input", choices=["-"])
_ARGUMENTS.add_argument("--jq", choices=[".[]"])
_ARGUMENTS.add_argument("--paginate", action="store_true")


class Refusal(Exception):
    pass


def mentions_and_references(markdown):
    """GitHub looks for them in the rendered text, outside code."""
    blocks = MarkdownIt().parse(markdown)
    texts = [each.content for b in blocks for each in b.children or () if each.type == "text"]
    return re.findall(r"(?<!\w)(?:@[\w/-]+|#\d+)", " ".join(texts))


class GitHub:
    def __init__(self, bench):
        self.issues, self.labels = [], []
        #: The method and the path of each request.
        self.requests = []
        #: Given a request's method and path after it has had its effect. If true, `gh` fails.
        self.loses_answer = lambda method, path: False
        self.may_set_labels = True
        self._directory = bench.state / "gh"
        self._directory.mkdir()
        for name in ("asked", "answered"):
            os.mkfifo(self._directory / name)
        bench.script(".state/bin/gh", _PROGRAM)
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self):
        (self._directory / "asked").write_text("")

    def _serve(self):
        while (self._directory / "asked").read_text():
            output, errors = "", ""
            try:
                output = self._run()
            except (Exception, SystemExit) as error:
                errors = f"gh: {error}\n"
            (self._directory / "output").write_text(output)
            (self._directory / "errors").write_text(errors)
            (self._directory / "answered").write_text(f"{int(bool(errors))}\n")

    def _run(self):
        token, colours, *words, _ = (self._directory / "arguments").read_text().split("\0")
        if token != TOKEN:
            raise Refusal(f"Bad credentials {token} (HTTP 401)")
        flags = _ARGUMENTS.parse_args(words)
        path, _, query = flags.path.removeprefix("repos/{owner}/{repo}/").partition("?")
        fields = json.loads((self._directory / "input").read_text()) if flags.input else {}
        self.requests.append((flags.method, path))
        answer = self._answer(flags.method, path.split("/"), dict(parse_qsl(query)), fields)
        if self.loses_answer(flags.method, path):
            raise Refusal("HTTP 502")
        if isinstance(answer, list) and not flags.paginate:
            answer = answer[:_PAGE_SIZE]
        items = answer if flags.jq else [answer]
        colour = "\x1b[1;38m" if colours else ""
        return "".join(f"{colour}{json.dumps(each, ensure_ascii=False)}\n" for each in items)

    def _answer(self, method, path, query, fields):
        if len(fields.get("title", "")) > 256 or len(fields.get("body", "")) > 65536:
            raise Refusal("Validation Failed (HTTP 422)")
        match method, path:
            case "GET", ["labels"]:
                return [{"name": name} for name in self.labels]
            case "POST", ["labels"] if fields["name"].lower() not in map(str.lower, self.labels):
                self.labels.append(fields["name"])
                return fields
            case "GET", ["issues"]:
                return self._listed(**query)
            case "POST", ["issues"]:
                return self.add(**fields if self.may_set_labels else fields | {"labels": []})
            case "PATCH", ["issues", number]:
                return self.edit(int(number), **fields)
            case "POST", ["issues", number, "comments"] if not self[int(number)]["locked"]:
                self[int(number)]["said"].append(fields["body"])
                return fields
        raise Refusal(f"{method} {path} is refused (HTTP 422)")

    def _listed(self, labels, state="open", direction="desc"):
        wanted = {name.lower() for name in labels.split(",")}
        found = [
            each
            for each in self.issues
            if wanted <= {label["name"].lower() for label in each["labels"]}
            and state in ("all", each["state"])
        ]
        return found if direction == "asc" else found[::-1]

    def __getitem__(self, number):
        return self.issues[number - 1]

    def add(self, title, body, labels, **others):
        number = len(self.issues) + 1
        issue = {
            "number": number,
            "html_url": f"https://github.invalid/owner/repo/issues/{number}",
            "title": title,
            "body": body,
            "labels": [{"name": n} for n in self.labels if n.lower() in map(str.lower, labels)],
            "state": "open",
            "state_reason": None,
            "closed_at": None,
            "locked": False,
            "said": [],
        }
        self.issues.append(issue | others)
        return self[number]

    def edit(self, number, **fields):
        now = datetime.now(UTC).isoformat().replace("+00:00", "Z")
        self[number].update(fields)
        if "state" in fields:
            self[number]["closed_at"] = now if fields["state"] == "closed" else None
        return self[number]

    @property
    def states(self):
        return [each["state"] for each in self.issues]
