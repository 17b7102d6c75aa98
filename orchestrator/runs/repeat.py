"""The shell command that repeats a result."""

import re
from dataclasses import replace

from cudasan_batch.orchestrator.plan.work import Work
from cudasan_batch.orchestrator.schedule.queue import BatchResult
from cudasan_batch.orchestrator.settings.request import POOLS_OFF
from cudasan_batch.workers.frameworks.registry import framework
from cudasan_batch.workers.model.invocation import Invocation, Variable
from cudasan_batch.workers.model.secrets import Secrets, is_secret
from cudasan_batch.workers.model.test import Program

#: CTest goes back through CUB's wrapper, which this variable would have start a second sanitizer.
_ONE_SANITIZER = ("CCCL_TEST_MODE",)


def _variables(program: Program, idle: tuple[str, ...]) -> dict[str, str]:
    """Secrets are left to the reader's own environment, and so are idle switches for pools."""
    return {
        name: value
        for name, value in program.env.items()
        if value is not None
        and not is_secret(name)
        and not (POOLS_OFF.get(name) == value and name.startswith(idle))
    }


def _ctest_can_repeat(work: Work) -> bool:
    """It passes on no arguments, and an entry's variables win over those that it is given."""
    listed, program = work.group.program, work.program
    return program.argv == listed.argv and program.env.items() >= listed.env.items()


def _ctest_command(work: Work, test: str | None) -> list[str]:
    entries = work.group.entries
    chosen = sorted({entries[test]} if test else set(entries.values()))[:50]
    names = "|".join(re.sub(r"[][\\.*+?^$()|]", r"\\\g<0>", entry) for entry in chosen)
    return ["ctest", "-V", "-R", f"^({names})$"]


def invocation_of(work: Work, test: str | None, batch: BatchResult | None) -> Invocation | None:
    """For one test, or for its whole suite."""
    if not batch or not batch.process.flags:
        return None
    if batch.with_pools and work.with_pools:
        work = replace(work, program=work.with_pools)
    program, directory = work.program, work.group.ctest_directory
    argv, needs = list(program.argv), []
    unset: tuple[str, ...] = ()
    if test:
        argv = framework(program.kind).repeat(program, work.tests[test])
    if directory:  # Its variables are CTest's to give, and not ours to store.
        ours = {k: v for k, v in program.env.items() if k in POOLS_OFF or k in work.stated_env}
        if _ctest_can_repeat(work):
            argv, unset = _ctest_command(work, test), _ONE_SANITIZER
            program = replace(program, cwd=directory)
        else:
            needs = sorted(program.env.keys() - ours.keys()) + list(work.constraints.requires)
        program = replace(program, env=ours)
    env = _variables(program, batch.process.idle_variables)
    mask = Secrets(work.program.env).mask
    return Invocation(
        directory=mask(program.cwd),
        unset=unset,
        variables=[
            Variable(name=name, value=mask(value), is_switch=name in POOLS_OFF)
            for name, value in env.items()
        ],
        needs_hook=env.get("CUDASAN_NO_CUPY_POOL") == "1",
        sanitizer=batch.worker.sanitizer,
        flags=[mask(flag) for flag in batch.process.flags],
        arguments=[mask(word) for word in argv],
        test_file=work.tests[test].file or None if test else None,
        left_to_ctest=needs,
    )
