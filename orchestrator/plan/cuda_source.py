"""Cuts a C++ or CUDA file into its kernels, its device functions, its tests and all the rest.

It reads tokens, and expands no macro. Whatever it does not understand counts as the rest, where a
change may touch anything.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

_TOKEN = re.compile(
    r"""(?P<comment>//(?:\\\n|.)*|/\*[\s\S]*?\*/)
      | ^[ \t]*\#(?:\\\n|/\*[\s\S]*?\*/|.)*
      | (?:u8|[uUL])?R"(?P<end>[^(\s]{0,16})\([\s\S]*?\)(?P=end)"
      | "(?:\\[\s\S]|[^"\\\n])*"
      | \d[\w'.]* | '(?:\\.|[^'\\\n])*' | \w+
      | [-+*/%&|^<>=!]+?(?=/[/*]|[^-+*/%&|^<>=!]|\Z) | \S""",
    re.MULTILINE | re.VERBOSE,
)

_DIRECTIVE = re.compile(r"\s*#\s*(\w*)")

_GOOGLE_TEST = re.compile(r"(?:TYPED_)?TEST(?:_F|_P)?")

_CATCH2_TEST = re.compile(r"(?:TEMPLATE_\w*)?TEST_CASE\w*|SCENARIO\w*")

#: Each may stand, with brackets of its own, before the name of a function.
_ATTRIBUTE = re.compile(r"__\w+__|alignas|decltype|requires")


@dataclass
class SourceParts:
    #: The tokens of the bodies of each name.
    kernels: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    device_code: list[str] = field(default_factory=list)
    #: The tokens of each test, by GoogleTest's `Suite_Case` or by Catch2's name for it.
    tests: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    rest: list[str] = field(default_factory=list)


def _directive(token: str) -> str | None:
    return match[1] if "#" in token and (match := _DIRECTIVE.match(token)) else None


def _end_of_body(tokens: Sequence[str], start: int) -> int | None:
    """None if its braces do not pair up in every branch, or if it defines what others may use."""
    depth, branches = 0, list[int]()
    for index in range(start, len(tokens)):
        depth += (tokens[index] == "{") - (tokens[index] == "}")
        if not depth:
            return None if branches else index + 1
        directive = _directive(tokens[index])
        if directive in ("define", "undef", "include"):
            return None
        if directive and directive.startswith("if"):
            branches.append(depth)
        elif directive and directive.startswith(("el", "endif")):
            if branches[-1:] != [depth]:
                return None
            del branches[len(branches) - (directive == "endif") :]
    return None


def _kernel_name(head: Sequence[str]) -> str | None:
    depth = 0
    for index in range(head.index("__global__") + 1, len(head)):
        if head[index] == "(" and not depth and not _ATTRIBUTE.fullmatch(head[index - 1]):
            return head[index - 1] if head[index - 1].isidentifier() else None
        depth += (head[index] == "(") - (head[index] == ")")
    return None


def _test_name(head: Sequence[str]) -> str | None:
    if len(head) == 6 and _GOOGLE_TEST.fullmatch(head[0]):
        return f"{head[2]}_{head[4]}"
    named = next((token for token in head if token.startswith('"')), None)
    if named and _CATCH2_TEST.fullmatch(head[0]):
        return "Scenario: " * head[0].startswith("SCENARIO") + re.sub(r"\\(.)", r"\1", named[1:-1])
    return None


def _is_device_only(head: Sequence[str]) -> bool:
    """A function that the host may also call could size a buffer."""
    on_host = any(re.search("(?:^|_)(?:HOST|HD|host_)", token) for token in head)
    return ("__global__" in head or "__device__" in head) and "(" in head and not on_host


def read_source(text: str) -> SourceParts:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    tokens = [match[0].strip() for match in _TOKEN.finditer(text) if not match["comment"]]
    source, head, at = SourceParts(), list[str](), 0
    while at < len(tokens):
        token = tokens[at]
        test = _test_name(head) if token == "{" else None
        known = token == "{" and (test or _is_device_only(head))
        if known and (end := _end_of_body(tokens, at)):
            body, at = tokens[at:end], end
            if test:
                source.tests[test] += [*head, *body]
            elif name := "__global__" in head and _kernel_name(head):
                source.kernels[name] += body
            else:
                source.device_code += body
            source.rest += [] if test else [*head, "{}"]
            head = []
        elif token in ("{", "}", ";") or (_directive(token) is not None and not head):
            source.rest += [*head, token]
            head, at = [], at + 1
        else:
            head.append(token)
            at += 1
    source.rest += head
    return source
