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
    r"|h[0-9a-f]{16}"  # Rust ends a symbol with a hash.
)

_BUILD_HASH = re.compile(
    r"_?tmpxft_\w+"
    r"|_(?=[0-9]*[a-f])(?=[a-f]*[0-9])[0-9a-f]{8,}(?![0-9A-Za-z])"
    r"|_0x[0-9a-f]{16}(?:_ss_\d+)?$"  # OptiX appends a hash of each program's module.
    r"|_0[dec]+1[0-9dec]*$"  # Triton appends how each argument was specialised.
)

#: Catch2 and doctest number the bodies of a file's tests.
_TEST_BODY = r"(?:CATCH2_INTERNAL|C_A_T_C_H|DOCTEST_ANON)_[A-Z_]*"

#: Those bodies and TorchInductor's kernels get new numbers when others are added.
_NUMBERED = re.compile(rf"({_TEST_BODY}|^triton_[a-z]{{3}}_fused\w*_)\d+\b")

#: What code generators add to a name: nvFuser counts its fusions and their variants, ptxas counts
#: its own functions, and FlagGems writes a kernel once for each number of dimensions.
_FUSION_NUMBERS = r"_f\d+_c\d+_r\d+(?=_g\d+\b)"
_GENERATED_PART = re.compile(
    rf"{_FUSION_NUMBERS}|(?<=^\$__internal_)\d+_|(?:(?<=_kernel)|(?<=_wrapper))_rank_\d+$"
)

#: The type in Rust's `<module::Type as Trait>::method` or `<module::Type>::method`.
_RUST_TYPE = re.compile(r"<(?:&mut |&)?(\w+(?:::\w+)+)")

_GENERATED_FILE = re.compile(
    r"tmp(?:xft_.*|\w{8}(?=\.|$))|(?<![a-z0-9])(?=[a-z]*\d)(?:[0-9a-f]{8,}|[a-z0-9]{26,})"
    r"|^\d+(?=\.py$)|(?<=^<ipython-input-).*"
    # FlagGems names a file after the ranks or shapes of its tensors, and after its process.
    rf"|_(?:rank|shape|pid)_\d.*(?=\.py$)|{_FUSION_NUMBERS}"
)

# While a name is shortened, characters that no name holds stand in for parts of its operators.
_OPERATOR_MARK = "\0"
_MARKED_OPERATOR = re.compile(r"\0(\d+)\0")
_OPERATOR_SPACE = "\1"
_WORD_OPERATOR = re.compile(r"\boperator ")

_LIBRARY_SUFFIX = re.compile(r"\.(?:cpython-|abi3|so\b|dll$|exe$).*")

_TEMPORARY_MODULE = re.compile(r"tmp\w{6,}")

#: A wheel gives each library that it bundles a hash.
_WHEEL_HASH = re.compile(r"-[0-9a-f]{8,}$")

_MAX_FILE_NAME_CHARS = 255


def without_static_prefix(name: str) -> str:
    """Drop `__nv_static_N_<N chars>_`, which separate compilation puts before a static function."""
    prefix = _STATIC_PREFIX.match(name)
    if not prefix:
        return name
    rest = name[prefix.end() + int(prefix[1]) :]
    return rest[1:] if rest.startswith("_") and len(rest) > 1 else name


def bracketed(name: str) -> Iterator[tuple[int, int]]:
    """Yield the start and end of each outermost bracketed part. An unclosed one runs to the end."""
    closers: list[str] = []
    start = 0
    for match in _BRACKET.finditer(name):
        bracket = match.group()
        awaited = closers[-1] if closers else None
        if bracket == awaited:
            closers.pop()
            if not closers:
                yield start, match.end()
        # Between parentheses, "<" may be a comparison.
        elif bracket in _CLOSER and not (bracket == "<" and awaited == ")"):
            if not closers:
                start = match.start()
            closers.append(_CLOSER[bracket])
    if closers:
        yield start, len(name)


def _without_brackets(name: str) -> str:
    kept = []
    position = 0
    for start, end in bracketed(name):
        kept.append(name[position:start])
        position = end
    kept.append(name[position:])
    return "".join(kept)


def _mark_operators(signature: str) -> tuple[str, list[str]]:
    """Replace the symbols of operators, which look like brackets, by their index in a list."""
    operators: list[str] = []

    def mark(match: re.Match[str]) -> str:
        operators.append(match[1])
        return f"operator{_OPERATOR_MARK}{len(operators) - 1}{_OPERATOR_MARK}"

    marked = _OPERATOR.sub(mark, signature.replace(_OPERATOR_MARK, ""))
    return marked, operators


def _with_plain_rust_type(name: str) -> str:
    """Turn `<mill::Sack as Drop>::drop` into `mill::Sack::drop`, or its type would be dropped."""
    if not name.startswith("<"):
        return name
    _, end = next(bracketed(name))
    self_type = _RUST_TYPE.match(name)
    return self_type[1] + name[end:] if self_type and name.startswith("::", end) else name


def _without_return_type(name: str) -> str:
    name = _WORD_OPERATOR.sub(f"operator{_OPERATOR_SPACE}", name)
    _, _, last_word = name.rpartition(" ")
    return last_word.lstrip("*&")


def _without_build_details(name: str) -> str:
    """Drop the suffixes, scopes and hashes that differ between two builds of one function."""
    scopes = _COMPILER_SUFFIX.sub("", name).split("::")
    stable = (scope for scope in scopes if not _UNSTABLE_SCOPE.fullmatch(scope))
    return "::".join(_BUILD_HASH.sub("", scope) for scope in stable)


@lru_cache(maxsize=4096)
def bare_name(signature: str) -> str:
    """Shorten `void zoo::f<int>(T1 *) [clone .isra.0]` to `zoo::f`."""
    signature = without_static_prefix(signature)
    name, operators = _mark_operators(signature)
    name = _with_plain_rust_type(_ANONYMOUS.sub("", name))
    # The word moves out of its brackets, so that it outlasts them.
    name = _LAMBDA.sub(lambda match: "lambda" + match.group()[0], name)
    name = _without_brackets(name).strip()
    name = _QUALIFIER.sub("", name)
    name = _without_return_type(name)
    name = _without_build_details(name)
    name = _MARKED_OPERATOR.sub(lambda match: operators[int(match[1])], name)
    return name.replace(_OPERATOR_SPACE, " ") or signature


def stable_name(name: str) -> str:
    """Drop from a bare name the numbers that its place in a file or a code generator gave it."""
    name = _NUMBERED.sub(r"\1", name.replace("_NV_ANON_NAMESPACE::", ""))
    return _GENERATED_PART.sub("", name)


def is_ambiguous(name: str) -> bool:
    """Tell whether many files have a function of this stable name."""
    return name == "<module>" or re.search(_TEST_BODY, name) is not None


def stable_file(path: str) -> str:
    """Return a file's base name, without what a JIT compiler made up."""
    return _GENERATED_FILE.sub("", base_name(path)[-_MAX_FILE_NAME_CHARS:])


def base_name(path: str) -> str:
    return path.replace("\\", "/").rpartition("/")[2]


def library_name(module: str) -> str:
    """Shorten `/usr/lib/libfoo.so.12` to `libfoo`, and every temporary module to `tmp`."""
    name = _LIBRARY_SUFFIX.sub("", base_name(module))
    if _TEMPORARY_MODULE.fullmatch(name):
        return "tmp"
    return _WHEEL_HASH.sub("", name)


def matches(name: str, glob: str) -> bool:
    """Match a name against a glob. A name matches itself, even if it has brackets in it."""
    return name == glob or fnmatchcase(name, glob)
