"""Divides a C++ or CUDA file into its kernels, its device functions, its tests and the rest.

The file is read as tokens, and no macro is expanded. Whatever is not understood counts as the
rest, where a change may touch anything.
"""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

_TOKEN = re.compile(
    r"""(?P<comment>//(?:\\\n|.)*|/\*[\s\S]*?\*/)
      | ^[ \t]*\#(?:\\\n|/\*[\s\S]*?\*/|.)*                           # a whole directive
      | (?:u8|[uUL])?R"(?P<end>[^(\s]{0,16})\([\s\S]*?\)(?P=end)"     # a raw string
      | "(?:\\[\s\S]|[^"\\\n])*"                                      # a string
      | \d[\w'.]*                                                     # a number
      | '(?:\\.|[^'\\\n])*'                                           # a character
      | \w+                                                           # a name
      | [-+*/%&|^<>=!]+?(?=/[/*]|[^-+*/%&|^<>=!]|\Z)                  # an operator
      | \S""",
    re.MULTILINE | re.VERBOSE,
)
_DIRECTIVE = re.compile(r"\s*#\s*(\w*)")
_GOOGLE_TEST = re.compile(r"(?:TYPED_)?TEST(?:_F|_P)?")
_CATCH2_TEST = re.compile(r"(?:TEMPLATE_\w*)?TEST_CASE\w*|SCENARIO\w*")

#: These words may stand before the name of a function, with parentheses of their own.
_ATTRIBUTE = re.compile(r"__\w+__|alignas|decltype|requires")

#: This matches `__host__`, and the usual names of macros that expand to it.
_HOST_MARK = re.compile(r"(?:^|_)(?:HOST|HD|host_)")


@dataclass
class SourceParts:
    """Each part is a list of tokens, so comments and white space make no difference."""

    #: The bodies of the kernels, by name.
    kernels: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    #: The bodies of the other functions that only the device can run.
    device_code: list[str] = field(default_factory=list)
    #: The tests, by GoogleTest's `Suite_Case` or by Catch2's name.
    tests: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    rest: list[str] = field(default_factory=list)


def _tokens(text: str) -> list[str]:
    text = text.removeprefix("\ufeff").replace("\r\n", "\n")
    return [match[0].strip() for match in _TOKEN.finditer(text) if not match["comment"]]


def _directive(token: str) -> str | None:
    """Return the name of a preprocessor directive, or None for any other token."""
    match = _DIRECTIVE.match(token)
    return match[1] if match else None


def _body_at(tokens: Sequence[str], start: int) -> Sequence[str] | None:
    """Return the tokens from an opening brace to the brace that closes it.

    The result is None if the braces do not pair up in every branch of an `#if`, or if the body
    defines something that other code may use.
    """
    depth = 0
    depths_at_open_ifs: list[int] = []
    for index in range(start, len(tokens)):
        token = tokens[index]
        directive = _directive(token) or ""
        if token == "{":
            depth += 1
        elif token == "}":
            depth -= 1
            if depth == 0:
                return None if depths_at_open_ifs else tokens[start : index + 1]
        elif directive in ("define", "undef", "include"):
            return None
        elif directive.startswith("if"):
            depths_at_open_ifs.append(depth)
        elif directive.startswith(("el", "endif")):
            if not depths_at_open_ifs or depths_at_open_ifs[-1] != depth:
                return None
            if directive == "endif":
                depths_at_open_ifs.pop()
    return None


def _kernel_name(head: Sequence[str]) -> str | None:
    """Return the name before the parameters, if these tokens declare a kernel."""
    if "__global__" not in head:
        return None
    depth = 0
    for previous, token in itertools.pairwise(head[head.index("__global__") :]):
        if token == "(":
            if depth == 0 and not _ATTRIBUTE.fullmatch(previous):
                return previous if previous.isidentifier() else None
            depth += 1
        elif token == ")":
            depth -= 1
    return None


def _test_name(head: Sequence[str]) -> str | None:
    """Return the name of the test that these tokens declare, if they declare one."""
    match head:
        case [macro, "(", suite, ",", case, ")"] if _GOOGLE_TEST.fullmatch(macro):
            return f"{suite}_{case}"
        case [macro, *arguments] if _CATCH2_TEST.fullmatch(macro):
            strings = [token for token in arguments if token.startswith('"')]
            if strings:
                name = re.sub(r"\\(.)", r"\1", strings[0][1:-1])
                return f"Scenario: {name}" if macro.startswith("SCENARIO") else name
    return None


def _is_device_only(head: Sequence[str]) -> bool:
    """Tell whether only the device runs a function. One that the host runs could size a buffer."""
    on_device = "__global__" in head or "__device__" in head
    return on_device and "(" in head and not any(_HOST_MARK.search(token) for token in head)


def _add_function(parts: SourceParts, head: Sequence[str], body: Sequence[str]) -> None:
    test = _test_name(head)
    if test:
        parts.tests[test] += [*head, *body]
        return
    kernel = _kernel_name(head)
    if kernel:
        parts.kernels[kernel] += body
    else:
        parts.device_code += body
    parts.rest += [*head, "{}"]


def read_source(text: str) -> SourceParts:
    tokens = _tokens(text)
    parts = SourceParts()
    head: list[str] = []  # The tokens since the last statement, brace or directive.
    position = 0
    while position < len(tokens):
        token = tokens[position]
        opens_function = token == "{" and (_test_name(head) or _is_device_only(head))
        body = _body_at(tokens, position) if opens_function else None
        if body:
            _add_function(parts, head, body)
            head = []
            position += len(body)
            continue
        is_lone_directive = not head and _directive(token) is not None
        head.append(token)
        position += 1
        if token in ("{", "}", ";") or is_lone_directive:
            parts.rest += head
            head = []
    parts.rest += head
    return parts
