"""Finds a defect's suite in a checkout, from what the store knows of how it was run."""

import os
from dataclasses import replace

from cudasan_batch.orchestrator.runs.command_line import split_env
from cudasan_batch.orchestrator.settings.loading import SettingsFile
from cudasan_batch.orchestrator.settings.request import SweepRequest
from cudasan_batch.orchestrator.settings.resolved import program_from
from cudasan_batch.orchestrator.settings.schema import Suite
from cudasan_batch.orchestrator.settings.suite_choice import Rooted
from cudasan_batch.queries.read.reruns import DefectInSuite
from cudasan_batch.queries.store.records import Attribution, FindingRow, Submitted
from cudasan_batch.workers.frameworks.capabilities import Trait
from cudasan_batch.workers.frameworks.registry import program_of_repeat, traits
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.model.invocation import Invocation
from cudasan_batch.workers.model.secrets import Secrets
from cudasan_batch.workers.python.programs import is_python
from cudasan_batch.workers.suites.model import Candidate
from cudasan_batch.workers.suites.search import find

from .checkout import Checkout
from .request import DefectSettings

#: Matching more names than this against a listing takes longer than running the other tests too.
_MAX_NAMED = 1_000

#: Only a process of its own shows that a test made no CUDA call, but each takes time to start.
_MAX_ISOLATED = 16

_MAX_MISSING_NAMED = 3


def requests_for(
    defect: DefectInSuite, checkout: Checkout, stated: SweepRequest
) -> list[DefectSettings]:
    """Return the sweeps that together run the defect's tests of one suite.

    `stated` is what the user gave now, and wins over what the run was given.
    Raises NotFound if the suite or a secret that it needs is not here, and UsageError for bad
    settings.
    """
    file = checkout.settings(defect.run, stated.cwd, stated.config)
    settings = file.parse()
    secrets = Secrets(os.environ, *settings.environments)
    has_tables = bool(settings.suite)
    submitted = defect.run.submitted or Submitted(cwd=stated.cwd, config=file.path)

    def request_as(submitted: Submitted) -> DefectSettings:
        submitted = secrets.unmasked(replace(submitted, options=()))
        flags = _flags(defect, checkout, submitted, stated, file)
        moved_file = SettingsFile(checkout.moved(file.path), checkout.moved(file.text))
        return DefectSettings(flags, moved_file, defect, checkout)

    if stated.suites:
        request = request_as(replace(submitted, cwd=stated.cwd, suites=stated.suites))
        _require_built(request)
        return [request]
    if defect.first.invocation and not defect.run.submitted:
        # A request needs some suite to begin with, though the invocations then replace it.
        placeholder = () if has_tables else (checkout.root,)
        return _from_invocations(request_as(replace(submitted, suites=placeholder)))
    if submitted.suites or has_tables:
        return [_narrowed_to_suite(request_as(submitted))]
    raise NotFound(f"nothing tells how {defect.first.suite} is run")


def _needs_whole_suite(defect: DefectInSuite) -> bool:
    """Tell whether no test has shown the defect alone, so that it may need the earlier tests."""
    shown_alone = any(row.attribution == Attribution.CONFIRMED for row in defect.findings)
    return not shown_alone or any(row.test is None for row in defect.findings)


def _flags(
    defect: DefectInSuite,
    checkout: Checkout,
    submitted: Submitted,
    stated: SweepRequest,
    file: SettingsFile,
) -> SweepRequest:
    python = program_from(submitted.cwd, submitted.python)
    if python and "/" in python:
        python = checkout.interpreter(python)
    # The sanitizer is not part of a commit, so its path does not move to a bisection's worktree.
    sanitizer = program_from(file.root, file.parse().sanitizer)
    flags = SweepRequest(
        cwd=checkout.moved(submitted.cwd),
        suites=tuple(map(checkout.moved, submitted.suites)),
        args=tuple(map(checkout.moved, submitted.args or ())),
        tools=(defect.first.tool,),
        kind=submitted.kind,
        python=program_from(stated.cwd, stated.python) or python,
        timeout=stated.timeout or submitted.timeout,
        sanitizer=program_from(stated.cwd, stated.sanitizer) or sanitizer,
        fail_on="never",
        vary=defect.run.vary,
    )
    if _needs_whole_suite(defect):
        # Side by side, the tests that a defect depends on might run in different processes.
        return flags if defect.first.is_process_leak else replace(flags, procs_per_gpu=1)
    tests = tuple(row.test for row in defect.findings if row.test)
    if len(tests) > _MAX_NAMED:
        return flags
    return replace(flags, filter=tests, isolate=len(tests) <= _MAX_ISOLATED)


def _require_built(request: DefectSettings) -> None:
    find(request.sources(), os.environ)


def _built_tables(request: DefectSettings) -> tuple[list[Rooted], list[str]]:
    """Return the tables whose suites have been built, and what each of the others lacks."""
    tables = []
    missing = []
    for table, source in zip(request.suites, request.sources(), strict=True):
        try:
            find([replace(source, only=())], os.environ)
        except NotFound as error:
            missing.append(str(error))
        else:
            tables.append(table)
    return tables, missing


def _listed_name(request: DefectSettings) -> str:
    return request.secrets.unmasked_where_set(request.defect.first.suite)


def _candidates(request: DefectSettings, tables: list[Rooted]) -> list[Candidate]:
    """Return what the tables lead to that is the defect's suite, or may hold it."""
    name = _listed_name(request)
    found = find(request.with_tables(tables, only=name).sources(), os.environ)
    return [
        each
        for each in found
        if each.name == name or Trait.NAMES_SUITES in traits(each.program.kind)
    ]


def _narrowed_to_suite(request: DefectSettings) -> DefectSettings:
    name = _listed_name(request)
    tables, missing = _built_tables(request)
    candidates = _candidates(request, tables)
    if not candidates:
        lacking = "; ".join(missing[:_MAX_MISSING_NAMED])
        raise NotFound(lacking or f"there is no suite {name} here")
    whole = request.with_tables(tables, only=name)
    if len(candidates) > 1 or _needs_whole_suite(request.defect):
        return whole
    return _narrowed_to_files(whole, candidates[0]) or whole


def _narrowed_to_files(request: DefectSettings, found: Candidate) -> DefectSettings | None:
    """Return a request that lists only the files of the defect's tests, if those are known.

    Listing a large Python suite takes minutes, and listing one of its files takes seconds.
    """
    program = found.program
    if Trait.TAKES_NODE_IDS not in traits(program.kind) or not program.targets:
        return None
    files = []
    for row in request.defect.findings:
        if not (row.invocation and row.invocation.test_file):
            return None
        file = request.checkout.moved(row.invocation.test_file)
        if not os.path.isfile(file):
            return None
        files.append(os.path.relpath(file, program.cwd))
    command = (*program.without_targets(), *dict.fromkeys(files))
    root, table = request.suites[found.source]
    table = replace(
        table,
        path=None,
        command=command,
        args=(),
        name=found.name,
        kind=program.kind,
        launcher=program.launcher,
    )
    narrowed = request.with_tables([(root, table)], only=found.name)
    narrowed.flags = replace(request.flags, args=())  # The command has them already.
    narrowed.fallback = request
    return narrowed


def _from_invocations(request: DefectSettings) -> list[DefectSettings]:
    """Make up the tables of a run that did not record what it was asked for."""
    # An invocation does not tell its suite's time-out or GPUs.
    configured = _table_in_settings(request) or Suite(path=".")
    tables: list[Suite] = []
    tests_of_table: list[list[str | None]] = []
    for row in request.defect.findings:
        if not row.invocation:
            raise NotFound(f"nothing tells how {row.suite} is run")
        invocation = request.secrets.unmasked(row.invocation)
        table = replace(
            _table_of(row, invocation, request),
            env={**configured.env, **_stated_variables(invocation, request.checkout)},
            gpus=configured.gpus,
            timeout=configured.timeout,
        )
        if table not in tables:
            tables.append(table)
            tests_of_table.append([])
        tests_of_table[tables.index(table)].append(row.test)
    requests = []
    for table, tests in zip(tables, tests_of_table, strict=True):
        narrowed = request.with_tables([(request.checkout.root, table)])
        narrowed.tests = tests
        _require_built(narrowed)
        requests.append(narrowed)
    return requests


def _table_in_settings(request: DefectSettings) -> Suite | None:
    if not request.settings.suite:
        return None
    tables, _ = _built_tables(request)
    candidates = _candidates(request, tables)
    if not candidates:
        return None
    _, table = tables[candidates[0].source]
    return table


def _stated_variables(invocation: Invocation, checkout: Checkout) -> dict[str, str]:
    stated = (each for each in invocation.variables if not each.is_switch)
    return {each.name: checkout.moved(each.value) for each in stated}


def _table_of(row: FindingRow, invocation: Invocation, request: DefectSettings) -> Suite:
    """Return the suite that an invocation runs, or runs one test of."""
    checkout = request.checkout
    directory = checkout.moved(invocation.directory)
    _, (program, *arguments) = split_env(invocation.arguments)
    if is_python([program]):
        program = request.flags.python or checkout.interpreter(program) or "python3"
    else:
        program = checkout.moved(program)
    command = (program, *map(checkout.moved, arguments))
    of_whole_suite = program_of_repeat(command, directory)
    if of_whole_suite is None:  # The directory itself lists its tests.
        return Suite(path=directory)
    if not row.test:
        return Suite(command=command, name=row.suite, cwd=directory)
    # A command that selects no test is one test, which has the name of its suite.
    name = row.test if of_whole_suite == command else row.suite
    return Suite(command=of_whole_suite, name=name, cwd=directory)
