"""The entries of a CTest build directory, and their properties."""

import contextlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from cudasan_batch.workers.model.test import Constraints, Expectation, Program, with_fixtures

from .base import LISTING_THREADS, ListRequest, listing_failed
from .command import COMMAND
from .ctest_wrappers import Detect, Unwrapper, without_sanitizer
from .expectations import compile_regex

#: RAPIDS has a fixture that describes one node's GPUs, for CTest to share them out.
_RESOURCE_SPEC_FIXTURE = "resource_spec"
_RESOURCE_SPEC_ENTRY = "generate_resource_spec"
_RESOURCE_SPEC_SKIP = "it describes GPUs for CTest to share out, which the sweep does itself"

#: The operations of ENVIRONMENT_MODIFICATION that keep a variable's old value.
_JOINS = {
    "string_append": "{old}{new}",
    "string_prepend": "{new}{old}",
    "path_list_append": "{old}:{new}",
    "path_list_prepend": "{new}:{old}",
    "cmake_list_append": "{old};{new}",
    "cmake_list_prepend": "{new};{old}",
}

_Json = Mapping[str, Any]


@dataclass(frozen=True, kw_only=True)
class Entry:
    name: str
    program: Program
    labels: tuple[str, ...]
    is_disabled: bool
    #: Why the sweep has no use for it.
    skip: str | None = None
    #: Why CTest would refuse to run it.
    broken: str | None = None
    timeout: float | None
    constraints: Constraints
    #: Whether its properties change the environment.
    has_variables: bool

    @property
    def is_plain_command(self) -> bool:
        return self.program.kind == COMMAND


def read_entries(request: ListRequest, detect: Detect) -> list[Entry]:
    """Return the entries that have the wanted labels, each without its wrapper if that is known."""
    entries = [_entry_from(test, request, detect) for test in _ask_ctest(request)]
    entries = _without_resource_spec(entries)
    entries = _with_labels(entries, request.labels, request.exclude_labels)
    unwrapper = Unwrapper(detect, request.capture, request.environment)
    with ThreadPoolExecutor(LISTING_THREADS) as pool:
        jobs = {
            index: pool.submit(_unwrapped, entry, unwrapper)
            for index, entry in enumerate(entries)
            if entry.is_plain_command
        }
    for index, job in jobs.items():
        entries[index] = job.result()
    return entries


def must_run_whole(expected: Expectation, constraints: Constraints) -> bool:
    """Tell whether an entry is a fixture, or is judged by the output or status of its process."""
    is_judged_whole = expected.will_fail or expected.pass_patterns or expected.fail_patterns
    return bool(is_judged_whole or constraints.sets_up or constraints.cleans_up)


def _ask_ctest(request: ListRequest) -> list[_Json]:
    status, output, errors = request.capture(request.program.with_arguments("--show-only=json-v1"))
    if status == 0:
        with contextlib.suppress(ValueError, KeyError):
            document = output[output.index("{\n") :]  # CTest may print other lines first.
            return list(json.loads(document)["tests"])
    raise listing_failed(status, output + errors)


def _entry_from(test: _Json, request: ListRequest, detect: Detect) -> Entry:
    suite = request.program
    properties = {each["name"]: each["value"] for each in test.get("properties", [])}
    expectation = _expectation(properties)
    constraints = _constraints(properties)
    argv = tuple(test.get("command", ()))
    can_be_split = argv and not must_run_whole(expectation, constraints)
    cwd = os.path.join(suite.cwd, properties.get("WORKING_DIRECTORY", suite.cwd))
    required = properties.get("REQUIRED_FILES", ())
    program = Program(
        kind=detect(argv) if can_be_split else COMMAND,
        argv=argv,
        cwd=cwd,
        env={**suite.env, **_variables(properties, suite.environment(request.environment))},
        expectation=expectation,
        # A fixture may yet make them.
        awaited_files=tuple(each for each in required if not os.path.exists(Path(cwd, each))),
    )
    return Entry(
        name=test["name"],
        program=program,
        labels=tuple(properties.get("LABELS", ())),
        is_disabled=bool(properties.get("DISABLED")),
        broken=_mistake_in(properties, expectation),
        timeout=properties.get("TIMEOUT") or None,
        constraints=constraints,
        has_variables=program.env != suite.env,
    )


def _mistake_in(properties: _Json, expected: Expectation) -> str | None:
    for modification in properties.get("ENVIRONMENT_MODIFICATION", ()):
        name, _, rest = modification.partition("=")
        operation, has_value, _ = rest.partition(":")
        if not has_value or operation not in ("set", "unset", "reset", *_JOINS):
            return f"its ENVIRONMENT_MODIFICATION of {name} is not valid"
    for pattern in expected.patterns:
        try:
            compile_regex(pattern)
        except re.error as error:
            return f"its regular expression {pattern!r} is not valid: {error.msg}"
    return None


def _expectation(properties: _Json) -> Expectation:
    return Expectation(
        will_fail=properties.get("WILL_FAIL", False),
        skip_code=properties.get("SKIP_RETURN_CODE"),
        skip_patterns=tuple(properties.get("SKIP_REGULAR_EXPRESSION", ())),
        pass_patterns=tuple(properties.get("PASS_REGULAR_EXPRESSION", ())),
        fail_patterns=tuple(properties.get("FAIL_REGULAR_EXPRESSION", ())),
    )


def _constraints(properties: _Json) -> Constraints:
    gpu_requirements = [
        requirement
        for group in properties.get("RESOURCE_GROUPS", ())
        for requirement in group["requirements"]
        if "gpu" in requirement[".type"]
    ]
    return Constraints(
        serial=properties.get("RUN_SERIAL", False),
        locks=tuple(properties.get("RESOURCE_LOCK", ())),
        sets_up=tuple(properties.get("FIXTURES_SETUP", ())),
        requires=tuple(properties.get("FIXTURES_REQUIRED", ())),
        cleans_up=tuple(properties.get("FIXTURES_CLEANUP", ())),
        depends=tuple(properties.get("DEPENDS", ())),
        gpus=max(1, len(gpu_requirements)),
    )


def _variables(properties: _Json, inherited: Mapping[str, str]) -> dict[str, str | None]:
    """Return the changes that an entry's properties make to the environment."""
    stated: dict[str, str | None] = {}
    for assignment in properties.get("ENVIRONMENT", ()):
        name, _, value = assignment.partition("=")
        stated[name] = value
    changes = dict(stated)
    for modification in properties.get("ENVIRONMENT_MODIFICATION", ()):
        name, _, rest = modification.partition("=")
        operation, _, new = rest.partition(":")
        old = changes.get(name, inherited.get(name))
        if operation == "reset":
            changes[name] = stated.get(name, inherited.get(name))
        elif operation == "unset":
            changes[name] = None
        elif old and operation in _JOINS:
            changes[name] = _JOINS[operation].format(old=old, new=new)
        else:
            changes[name] = new
    return changes


def _with_labels(
    entries: Sequence[Entry], wanted: Sequence[str], unwanted: Sequence[str]
) -> list[Entry]:
    """Keep the entries that these patterns choose by label, and the fixtures that those need."""

    def has_label(entry: Entry, patterns: Sequence[str]) -> bool:
        return any(re.search(pattern, label) for pattern in patterns for label in entry.labels)

    chosen = {
        index
        for index, entry in enumerate(entries)
        if (not wanted or has_label(entry, wanted)) and not has_label(entry, unwanted)
    }
    needed = with_fixtures([entry.constraints for entry in entries], chosen)
    return [entries[index] for index in sorted(needed)]


def _without_resource_spec(entries: list[Entry]) -> list[Entry]:
    """Take out RAPIDS' fixture, which would keep every test that uses a GPU on one node."""

    def is_the_fixture(entry: Entry) -> bool:
        sets_up = entry.constraints.sets_up
        return entry.name == _RESOURCE_SPEC_ENTRY and sets_up == (_RESOURCE_SPEC_FIXTURE,)

    def without_the_fixture(entry: Entry) -> Entry:
        if is_the_fixture(entry):
            return replace(entry, skip=_RESOURCE_SPEC_SKIP, constraints=Constraints())
        own = entry.constraints
        requires = tuple(name for name in own.requires if name != _RESOURCE_SPEC_FIXTURE)
        # CTest lists a fixture's setup among the dependencies of the entries that require it.
        depends = tuple(name for name in own.depends if name != _RESOURCE_SPEC_ENTRY)
        return replace(entry, constraints=replace(own, requires=requires, depends=depends))

    if not any(is_the_fixture(entry) for entry in entries):
        return entries
    return [without_the_fixture(entry) for entry in entries]


def _unwrapped(entry: Entry, unwrapper: Unwrapper) -> Entry:
    program = without_sanitizer(entry.program)
    if program.argv and not must_run_whole(program.expectation, entry.constraints):
        inner = unwrapper.unwrapped(program)
        # A plain command's properties are for the status and the output of all ranks together.
        if not inner and program.expectation == Expectation():
            inner = unwrapper.behind_launcher(program)
        if inner:
            return replace(entry, program=inner)
    return replace(entry, program=program)
