"""What one process is given on behalf of GPU libraries, and what its start-up hook reports."""

import functools
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from cudasan_batch.workers import cgroups
from cudasan_batch.workers.frameworks.command import COMMAND
from cudasan_batch.workers.frameworks.scripts import SCRIPT
from cudasan_batch.workers.model.attempt import Condition, Doubt, LibraryUse, Pools
from cudasan_batch.workers.model.finding import Finding
from cudasan_batch.workers.model.library_filters import EXCLUSIONS
from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.python.hook.cudasan_autotune_room import CGROUPS_VARIABLE, CORES_VARIABLE
from cudasan_batch.workers.python.hook.cudasan_libraries import AUTOTUNE_VARIABLE
from cudasan_batch.workers.python.library_kernels import hides_own_kernels
from cudasan_batch.workers.python.overheads import Overhead, OverheadCounter
from cudasan_batch.workers.python.programs import is_python
from cudasan_batch.workers.python.report import REPORT_VARIABLE, HookReport, ReportReader
from cudasan_batch.workers.python.switches import switches_for
from cudasan_batch.workers.sanitizer.checks import Checks
from cudasan_batch.workers.sanitizer.flags import Sanitizer
from cudasan_batch.workers.suites.files import LoadedFile

from .batch import ProcessResult

#: The patches for autotuners read the name of the tool from this variable.
_TOOL_VARIABLE = "CUDASAN_TOOL"


@functools.cache
def _limits_for_compiling() -> dict[str, str]:
    directories = map(str, cgroups.directories("memory"))
    return {
        CORES_VARIABLE: str(cgroups.usable_cores()),
        CGROUPS_VARIABLE: os.pathsep.join(directories),
    }


def _pools(checks: Checks, sanitizer: Sanitizer) -> Pools:
    if not checks.turns_pools_off:
        return Pools.KEPT
    wants_other = Condition.OTHER_ALLOCATOR in checks.conditions
    if sanitizer.leaks_stream_ordered_memory(checks):
        return Pools.OFF if wants_other else Pools.UNCACHED
    return Pools.UNCACHED if wants_other else Pools.OFF


class ProcessLibraries:
    def __init__(
        self,
        program: Program,
        checks: Checks,
        sanitizer: Sanitizer,
        inherited: Mapping[str, str],
        scratch: Path,
    ) -> None:
        self._program = program
        self._checks = checks
        self._inherited = inherited
        self._report_file = scratch / "report"
        self._reader = ReportReader(self._report_file, program)
        self._overhead_counter = OverheadCounter()
        self._switches = switches_for(
            program, inherited, _pools(checks, sanitizer), checks.autotune
        )
        skips = checks.skips_library_kernels and sanitizer.excludes_by_regex
        #: The sanitizer's filters that leave out the kernels of libraries.
        self.kernel_exclusions = EXCLUSIONS if skips else ()

    @property
    def program(self) -> Program:
        """The suite's program, with our variables and arguments."""
        env = {
            **_limits_for_compiling(),
            **self._program.env,
            **self._switches.variables,
            _TOOL_VARIABLE: self._checks.tool,
            REPORT_VARIABLE: str(self._report_file),
        }
        argv = (*self._program.argv, *self._switches.arguments)
        return replace(self._program, argv=argv, env=env)

    def _report(self, findings: Iterable[Finding]) -> HookReport:
        frames = (frame for finding in findings for frame in finding.record.host_stack)
        modules = {frame.module for frame in frames if frame.module}
        return self._reader.read(modules)

    def compiling_since(self, moment: float) -> float:
        return self._reader.compiling_since(moment)

    def uses_our_stream_order(self, finding: Finding) -> bool:
        """Tell whether the running process allocates in stream order because of our switches."""
        return bool(self._switches.stream_ordered(self._report([finding]).libraries))

    def add_to(self, result: ProcessResult) -> None:
        """Complete a result of the process. A process may give several, one after another.

        Each result gets the time that has been noted since the one before it. It gets all else
        that has been noted since the process started.
        """
        result.overheads += self._overheads(result)
        report = self._report(each.finding for each in result.occurrences)
        result.libraries = self._use(report)
        result.loaded = [LoadedFile(*each) for each in report.code_files.items()]
        result.skipped_own_kernels = bool(self.kernel_exclusions) and self._hides_own(report)
        for doubt, tests in [
            (Doubt.POOL_PICKED, report.pool_picked),
            (Doubt.CONFIGS_LEFT_OUT, report.configs_left_out),
        ]:
            # What happened outside any test may bear on all of them.
            affected = result.tests.keys() if None in tests else result.tests.keys() & tests
            for test in affected:
                result.tests[test].doubts += (doubt,)
        for parent, signal_name in sorted(report.killed_children, key=str):
            # Only pytest tells the start-up hook which test is running.
            test = parent or (next(iter(result.tests)) if len(result.tests) == 1 else "")
            if test in result.tests:
                result.tests[test].child_signals += (signal_name,)

    def _overheads(self, result: ProcessResult) -> list[Overhead]:
        spans = self._reader.take_spans()
        if self._program.kind not in (COMMAND, SCRIPT):
            return self._overhead_counter.count(spans)
        # The whole command is one test, whose name the start-up hook is not told.
        spans = [replace(span, in_test=True) for span in spans]
        seconds = sum(test.seconds for test in result.tests.values())
        is_script = is_python(self._program.argv)
        return self._overhead_counter.count(spans, script_seconds=seconds if is_script else None)

    def _use(self, report: HookReport) -> LibraryUse:
        used = report.libraries
        variables = self._switches.variables_for(used)
        if AUTOTUNE_VARIABLE in variables:
            variables[_TOOL_VARIABLE] = self._checks.tool
        usual = switches_for(self._program, self._inherited, Pools.OFF, autotune=None)
        return LibraryUse(
            variables=variables,
            arguments=self._switches.arguments,
            needs_hook=self._switches.needs_hook(used),
            pools_off=self._switches.turned_off(used),
            has_other_allocator=usual.has_uncached_way(used),
            unrecognised=tuple(sorted(report.unrecognised)),
        )

    def _hides_own(self, report: HookReport) -> bool:
        if not report.is_python:  # Without our hook, nothing tells what the process loaded.
            return True
        library_path = self._program.environment(self._inherited).get("LD_LIBRARY_PATH", "")
        return hides_own_kernels(report.native_files, self._program.cwd, library_path)
