"""Makes the invocation that repeats a result or a finding."""

import os
from functools import lru_cache

from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.workers.frameworks.ctest import ctest_repeat
from cudasan_batch.workers.frameworks.launchers import for_any_program
from cudasan_batch.workers.frameworks.registry import framework
from cudasan_batch.workers.model.attempt import ProcessInfo
from cudasan_batch.workers.model.invocation import Invocation, Variable
from cudasan_batch.workers.model.library_filters import EXCLUSIONS
from cudasan_batch.workers.model.secrets import Secrets, is_secret, reference_to
from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.model.variation import Variation
from cudasan_batch.workers.node.canary import PROBE_COMMAND
from cudasan_batch.workers.node.masking import secrets_of
from cudasan_batch.workers.suites.masking import as_listed
from cudasan_batch.workers.vary.modes import repeat_arguments

#: CTest goes back through CUB's wrapper, which this variable would have start a second sanitizer.
_ONE_SANITIZER = ("CCCL_TEST_MODE",)
_MAX_CTEST_ENTRIES = 50
#: These flags are long, and only save time.
_LIBRARY_FILTERS = frozenset(f"--kernel-name-exclude={each}" for each in EXCLUSIONS)


def left_out_library_kernels(process: ProcessInfo) -> bool:
    return not _LIBRARY_FILTERS.isdisjoint(process.flags)


def _ctest_can_repeat(listed: Program, program: Program) -> bool:
    """CTest passes on no arguments, and an entry's variables win over those that it is given."""
    return program.argv == listed.argv and program.env.items() >= listed.env.items()


@lru_cache(maxsize=1)  # The results of one piece of work come together.
def _secrets_of(work: Work) -> Secrets:
    return secrets_of([work.program], os.environ)


def _ctest_command(work: Work, test: str | None) -> list[str]:
    entries = work.group.entries
    chosen = [entries[test]] if test else sorted(set(entries.values()))[:_MAX_CTEST_ENTRIES]
    return ctest_repeat(_secrets_of(work).masked(chosen))


def invocation_of(
    work: Work, test: str | None, process: ProcessInfo, variation: Variation | None = None
) -> Invocation | None:
    """Return what repeats one test, or its whole suite, as that process ran it."""
    if not (process.worker and process.flags):
        return None
    if work.program.argv == PROBE_COMMAND:  # The demo's suite is in no checkout.
        return None
    secrets = _secrets_of(work)
    switches = process.libraries
    program = work.program.with_arguments(*switches.arguments, *repeat_arguments(variation))
    program = program.with_variables(switches.variables)
    directory = program.cwd
    variables = program.environment({})
    arguments = list(program.argv)
    if test:
        # The name is masked first, since its framework may escape it beyond recognition.
        listed = secrets.masked(as_listed(work.tests[test]))
        arguments = framework(program.kind).repeat(program, listed)
    arguments = [*for_any_program(program.launcher), *arguments]
    unset: tuple[str, ...] = ()
    left_to_ctest: list[str] = []

    if work.group.ctest_directory:
        # An entry's variables are CTest's to give, and not ours to store.
        ours = work.stated_env | switches.variables.keys()
        variables = {name: value for name, value in variables.items() if name in ours}
        if _ctest_can_repeat(work.group.program, program):
            directory = work.group.ctest_directory
            arguments = _ctest_command(work, test)
            unset = _ONE_SANITIZER
        else:
            left_to_ctest = [*sorted(program.env.keys() - ours), *work.constraints.requires]

    invocation = Invocation(
        directory=directory,
        unset=unset,
        variables=[
            Variable(
                name=name,
                value=reference_to(name) if value and is_secret(name) else value,
                is_switch=name in switches.variables,
            )
            for name, value in variables.items()
        ],
        needs_hook=switches.needs_hook or work.checks.vary is not None,
        sanitizer=process.worker.sanitizer,
        flags=[flag for flag in process.flags if flag not in _LIBRARY_FILTERS],
        arguments=arguments,
        test_file=(work.tests[test].file or None) if test else None,
        left_to_ctest=left_to_ctest,
    )
    # Its shell text is stored too, and must have the shell fill in each reference.
    return secrets.masked(invocation)
