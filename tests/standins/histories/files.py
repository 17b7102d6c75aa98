"""The sources and the programs that a set of facts stands for."""

from ..bench import CLEAN
from ..launches import launch
from .steps import DEFECTS, NO_LEAK_CHECK, SUITES, Fact, Trait, function_of, subjects

_SUITE_TABLE = "[[suite]]\npath = 'build/*_test'\nkind = 'gtest'\n"


def source_of(test):
    """A defect is in a file of its own, which exists only while the defect does."""
    return f"src/{function_of(test)}.cu"


def faulty_code(test):
    qualifier = "__host__" if DEFECTS[test] == "leak" else "__global__"
    return f"{qualifier} void {function_of(test)}(int* data) {{ {DEFECTS[test]}(data); }}\n"


def _tests_in(suite, facts):
    return [test for test in SUITES[suite] if Fact(test, Trait.DELETED) not in facts]


def _code_of_test(test, facts):
    statements = []
    if Fact(test, Trait.SKIPS) in facts:
        statements.append("GTEST_SKIP();")
    if Fact(test, Trait.IDLE) not in facts:
        statements.append(f"{function_of(test)}<<<2, 32>>>(data);")
    return f"TEST({test.replace('.', ', ')}) {{ {' '.join(statements)} }}\n"


def tracked_files(facts):
    settings = "leak_check = false\n" if NO_LEAK_CHECK in facts else ""
    built = sorted(SUITES.keys() - subjects(facts, Trait.NOT_BUILT))
    files = {
        ".gitignore": "build/\n",
        "cudasan.toml": settings + _SUITE_TABLE,
        "CMakeLists.txt": "".join(f"add_executable({suite}_test)\n" for suite in built),
    }
    for suite in SUITES:
        tests = _tests_in(suite, facts)
        files[f"src/{suite}_test.cu"] = "".join(_code_of_test(test, facts) for test in tests)
    for test in subjects(facts, Trait.FAULTY):
        files[source_of(test)] = faulty_code(test)
    return files


def _steps_of_test(test, facts, recordings):
    if Fact(test, Trait.SKIPS) in facts:
        return ["skip"]
    if Fact(test, Trait.IDLE) in facts:
        return [CLEAN]
    steps = [launch(function_of(test))]
    if Fact(test, Trait.FAULTY) in facts:
        verb = "leak" if DEFECTS[test] == "leak" else "now"
        steps.append(f"@cuda {verb} {recordings[test]}")
    return steps


def program(suite, facts, build, recordings):
    """Return a program for the instant GPU. No two builds are the same, byte for byte."""
    lines = [f"#!/build/{build}"]
    for test in _tests_in(suite, facts):
        lines.append("\t".join([test, *_steps_of_test(test, facts, recordings)]))
    return "\n".join(lines)
