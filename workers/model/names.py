"""How the names of functions, files, suites and tests are shortened and compared."""

import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import lru_cache

_STATIC_PREFIX = re.compile(r"__nv_static_(\d{1,4})_")

_OPERATOR = re.compile(r"\boperator\s*(\(\)|\[\]|->\*?|[-+*/%^&|~!=<>,]{1,3}(?= ?[(<]))")

_ANONYMOUS = re.compile(r"<unnamed>::|\(anonymous namespace\)::")

_LAMBDA = re.compile(r"[\[{]lambda(?=[(<])")

_BRACKET = re.compile(r"->|[<>()\[\]{}]")

_CLOSER = {"<": ">", "(": ")", "[": "]", "{": "}"}

_QUALIFIER = re.compile(r"(?<!\s)(?:\s++(?:const|volatile|noexcept|&&?)){1,4}(?=::|$)")

_COMPILER_SUFFIX = re.compile(r"\.(?:isra|part|constprop|cold|lto_priv|llvm)\b.*|\$\d+$")

_UNSTABLE_SCOPE = re.compile(
    r"_GLOBAL__N_\w*|_INTERNAL_?\w*|(?:CUB|THRUST)_\d\w*|_V_\d\w*|__v?\d+|__cxx11"
)

_BUILD_HASH = re.compile(
    r"_?tmpxft_\w+"
    r"|_(?=[0-9]*[a-f])(?=[a-f]*[0-9])[0-9a-f]{8,}(?![0-9A-Za-z])"
    r"|_0[dec]+1[0-9dec]*$"  # Triton appends how each argument was specialised.
)

#: Catch2 and doctest number the bodies of a file's tests.
_TEST_BODY = r"(?:CATCH2_INTERNAL|C_A_T_C_H|DOCTEST_ANON)_[A-Z_]*"

#: Those, and the kernels that TorchInductor generates, get new numbers when others are added.
_NUMBERED = re.compile(rf"({_TEST_BODY}|^triton_[a-z]{{3}}_fused\w*_)\d+\b")

_GENERATED_FILE = re.compile(
    r"tmp(?:xft_.*|\w{8}(?=\.|$))|(?<![a-z0-9])(?=[a-z]*\d)(?:[0-9a-f]{8,}|[a-z0-9]{26,})"
    r"|^\d+(?=\.py$)|(?<=^<ipython-input-).*"
)


def without_static_prefix(name: str) -> str:
    """With separate compilation, nvcc names a static function `__nv_static_N_<N chars>_NAME`."""
    if match := _STATIC_PREFIX.match(name):
        rest = name[match.end() + int(match[1]) :]
        if rest.startswith("_") and len(rest) > 1:
            return rest[1:]
    return name


def bracketed(name: str) -> Iterator[tuple[int, int]]:
    """The start and end of each outermost bracketed part. One that is never closed ends last."""
    expected: list[str] = []
    start = 0
    for match in _BRACKET.finditer(name):
        bracket = match.group()
        if expected and bracket == expected[-1]:
            expected.pop()
            if not expected:
                yield start, match.end()
        # Between parentheses, "<" may be a comparison.
        elif bracket in _CLOSER and (bracket != "<" or expected[-1:] != [")"]):
            start = start if expected else match.start()
            expected.append(_CLOSER[bracket])
    if expected:
        yield start, len(name)


def _drop_brackets(name: str) -> str:
    edges = [0, *(edge for part in bracketed(name) for edge in part), len(name)]
    return "".join(name[start:end] for start, end in zip(edges[::2], edges[1::2], strict=True))


@lru_cache(maxsize=4096)
def bare_name(signature: str) -> str:
    """`void zoo::f<int>(T1 *) [clone .isra.0]` becomes `zoo::f`."""
    signature = without_static_prefix(signature)
    operators = _OPERATOR.findall(signature)
    numbers = iter(range(len(operators)))
    name = _OPERATOR.sub(lambda _: f"operator\0{next(numbers)}\0", signature.replace("\0", ""))
    name = _LAMBDA.sub(lambda match: "lambda" + match.group()[0], _ANONYMOUS.sub("", name))
    name = _QUALIFIER.sub("", _drop_brackets(name).strip())
    name = re.sub(r"\boperator ", "operator\1", name).rpartition(" ")[2].lstrip("*&")
    scopes = _COMPILER_SUFFIX.sub("", name).split("::")
    name = "::".join(
        _BUILD_HASH.sub("", scope) for scope in scopes if not _UNSTABLE_SCOPE.fullmatch(scope)
    )
    name = re.sub(r"\0(\d+)\0", lambda match: operators[int(match[1])], name)
    return name.replace("\1", " ") or signature


def stable_name(name: str) -> str:
    """A bare name without the number that its place in a file gave it."""
    return _NUMBERED.sub(r"\1", name.replace("_NV_ANON_NAMESPACE::", ""))


def is_ambiguous(name: str) -> bool:
    """Whether many files have a function of this stable name."""
    return name == "<module>" or re.search(_TEST_BODY, name) is not None


def stable_file(path: str) -> str:
    """Its base name, without what a JIT compiler made up."""
    return _GENERATED_FILE.sub("", base_name(path)[-255:])


def base_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def library_name(module: str) -> str:
    """`/usr/lib/libfoo.so.12` becomes `libfoo`, and every temporary module becomes `tmp`."""
    name = re.sub(r"\.(?:cpython-|abi3|so\b|dll$|exe$).*", "", base_name(module))
    return "tmp" if re.fullmatch(r"tmp\w{6,}", name) else re.sub(r"-[0-9a-f]{8,}$", "", name)


def matches(name: str, glob: str) -> bool:
    """A name matches itself, even if it has brackets in it."""
    return name == glob or fnmatchcase(name, glob)
