"""The entries of a CTest build directory, and their properties."""

import contextlib
import json
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from typing import Any

from cudasan_batch.workers.model.test import Constraints, Expectation, Program, with_fixtures

from .base import LISTING_THREADS, Capture, ListRequest, listing_failed
from .command import COMMAND
from .ctest_wrappers import Detect, Unwrapper, without_sanitizer

DISABLED = "disabled"
#: RAPIDS' fixture. It describes one node's GPUs, for CTest to share them out.
_RESOURCE_SPEC = "resource_spec"
_NO_RESOURCE_SPEC = "it describes GPUs for CTest to share out, which the sweep does itself"
_JOINS = {
    "string_append": "{old}{new}",
    "string_prepend": "{new}{old}",
    "path_list_append": "{old}:{new}",
    "path_list_prepend": "{new}:{old}",
    "cmake_list_append": "{old};{new}",
    "cmake_list_prepend": "{new};{old}",
}


@dataclass(frozen=True)
class Entry:
    name: str
    program: Program
    labels: tuple[str, ...]
    #: Why it is not meant to run.
    skip: str | None
    timeout: float | None
    constraints: Constraints
    #: Whether its properties change the environment.
    has_variables: bool
    was_wrapped: bool = False


def is_one_test(expected: Expectation, constraints: Constraints) -> bool:
    """Whether the whole entry's output or status matters, which a shared process does not have."""
    judged = expected.will_fail or expected.pass_patterns or expected.fail_patterns
    return bool(judged or constraints.sets_up or constraints.cleans_up)


def _gpus(resource_groups: Sequence[dict[str, Any]]) -> int:
    types = (each[".type"] for group in resource_groups for each in group["requirements"])
    return max(1, sum("gpu" in name for name in types))


def _environment(properties: dict[str, Any], base: Mapping[str, str]) -> dict[str, str | None]:
    stated = dict(each.partition("=")[::2] for each in properties.get("ENVIRONMENT", []))
    changes: dict[str, str | None] = dict(stated)
    for modification in properties.get("ENVIRONMENT_MODIFICATION", []):
        name, _, rest = modification.partition("=")
        operation, _, new = rest.partition(":")
        old = changes.get(name, base.get(name))
        if operation == "reset":
            changes[name] = stated.get(name, base.get(name))
        elif operation == "unset":
            changes[name] = None
        elif old and operation in _JOINS:
            changes[name] = _JOINS[operation].format(old=old, new=new)
        else:
            changes[name] = new
    return changes


def _entry(test: dict[str, Any], suite: Program, base: Mapping[str, str], detect: Detect) -> Entry:
    properties = {each["name"]: each["value"] for each in test.get("properties", [])}

    def listed(name: str) -> tuple[str, ...]:
        return tuple(properties.get(name, ()))

    expectation = Expectation(
        will_fail=properties.get("WILL_FAIL", False),
        skip_code=properties.get("SKIP_RETURN_CODE"),
        skip_patterns=listed("SKIP_REGULAR_EXPRESSION"),
        pass_patterns=listed("PASS_REGULAR_EXPRESSION"),
        fail_patterns=listed("FAIL_REGULAR_EXPRESSION"),
    )
    argv = tuple(test.get("command", ()))
    constraints = Constraints(
        serial=properties.get("RUN_SERIAL", False),
        locks=listed("RESOURCE_LOCK"),
        sets_up=listed("FIXTURES_SETUP"),
        requires=listed("FIXTURES_REQUIRED"),
        cleans_up=listed("FIXTURES_CLEANUP"),
        depends=listed("DEPENDS"),
        gpus=_gpus(properties.get("RESOURCE_GROUPS", ())),
    )
    program = Program(
        COMMAND if is_one_test(expectation, constraints) or not argv else detect(argv),
        argv,
        properties.get("WORKING_DIRECTORY", suite.cwd),
        {**suite.env, **_environment(properties, base)},
        expectation,
    )
    return Entry(
        test["name"],
        program,
        listed("LABELS"),
        DISABLED if properties.get("DISABLED") else None,
        properties.get("TIMEOUT") or None,
        constraints,
        has_variables=program.env != suite.env,
    )


def _by_label(entries: list[Entry], wanted: Sequence[str], unwanted: Sequence[str]) -> list[Entry]:
    def labelled(entry: Entry, patterns: Sequence[str]) -> bool:
        return any(re.search(pattern, label) for pattern in patterns for label in entry.labels)

    chosen = {
        index
        for index, entry in enumerate(entries)
        if (not wanted or labelled(entry, wanted)) and not labelled(entry, unwanted)
    }
    return [
        entries[i] for i in sorted(with_fixtures([each.constraints for each in entries], chosen))
    ]


def _read_tests(suite: Program, capture: Capture) -> list[dict[str, Any]]:
    status, output, errors = capture(replace(suite, argv=(*suite.argv, "--show-only=json-v1")))
    if status == 0:
        with contextlib.suppress(ValueError, KeyError):
            return list(json.loads(output[output.index("{\n") :])["tests"])
    raise listing_failed(status, output + errors)


def _without_resource_spec(entries: list[Entry]) -> list[Entry]:
    """As a fixture, it would keep every test that uses a GPU on one node."""

    def generates(entry: Entry) -> bool:
        sets_up = entry.constraints.sets_up
        return entry.name == "generate_resource_spec" and sets_up == (_RESOURCE_SPEC,)

    def freed(entry: Entry) -> Entry:
        if generates(entry):
            return replace(entry, skip=_NO_RESOURCE_SPEC, constraints=Constraints())
        own = entry.constraints
        requires = tuple(name for name in own.requires if name != _RESOURCE_SPEC)
        # CTest lists a fixture's setup among the dependencies of the entries that require it.
        depends = tuple(name for name in own.depends if name != "generate_resource_spec")
        return replace(entry, constraints=replace(own, requires=requires, depends=depends))

    return list(map(freed, entries)) if any(map(generates, entries)) else entries


def read_entries(request: ListRequest, detect: Detect) -> list[Entry]:
    """Those with the labels that were asked for, each without its wrapper if that is known."""
    suite, unwrapper = request.program, Unwrapper(detect, request.capture, request.environment)
    tests = _read_tests(suite, request.capture)
    entries = _without_resource_spec([_entry(t, suite, request.environment, detect) for t in tests])
    entries = _by_label(entries, request.labels, request.exclude_labels)

    def unwrapped(entry: Entry) -> Entry:
        program = without_sanitizer(entry.program)
        batchable = program.argv and not is_one_test(program.expectation, entry.constraints)
        inner = unwrapper.unwrapped(program) if batchable else None
        return replace(entry, program=inner or program, was_wrapped=bool(inner))

    with ThreadPoolExecutor(LISTING_THREADS) as pool:
        commands = pool.map(unwrapped, [e for e in entries if e.program.kind == COMMAND])
        return [next(commands) if e.program.kind == COMMAND else e for e in entries]
