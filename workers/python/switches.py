"""What a process is given on behalf of the GPU libraries that it may use."""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass

from cudasan_batch.workers.model.attempt import Pools
from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.python.hook.cudasan_libraries import (
    AUTOTUNE_VARIABLE,
    LIBRARIES,
    POOLS_VARIABLE,
    Library,
    PoolSwitch,
    format_ways,
    ways_set_in,
)

from .programs import binary_holds

#: Only our start-up hook reads the variables whose names start with this.
_OUR_PREFIX = "CUDASAN_"


@dataclass(frozen=True)
class _LibrarySwitches:
    name: str
    variables: Mapping[str, str]
    arguments: tuple[str, ...]
    pool_off: bool
    stream_ordered: bool
    has_uncached_way: bool


@dataclass(frozen=True)
class Switches:
    """Each method takes the names of the libraries that a process used."""

    #: These go over the program's own. They replace one only to add to PyTorch's options.
    variables: Mapping[str, str]
    #: These go after the program's own.
    arguments: tuple[str, ...]
    _libraries: tuple[_LibrarySwitches, ...]

    def _of(self, libraries: Collection[str]) -> list[_LibrarySwitches]:
        return [each for each in self._libraries if each.name in libraries]

    def variables_for(self, libraries: Collection[str]) -> dict[str, str]:
        """Return the variables that a repeat command needs."""
        used = self._of(libraries)
        return {name: value for each in used for name, value in each.variables.items()}

    def needs_hook(self, libraries: Collection[str]) -> bool:
        """Tell whether a repeat command needs our start-up hook on PYTHONPATH."""
        return any(name.startswith(_OUR_PREFIX) for name in self.variables_for(libraries))

    def turned_off(self, libraries: Collection[str]) -> tuple[str, ...]:
        """Return those whose pool we turned off, in the order of the table."""
        return tuple(each.name for each in self._of(libraries) if each.pool_off)

    def stream_ordered(self, libraries: Collection[str]) -> tuple[str, ...]:
        """Return those that use stream-ordered allocation only because of us."""
        return tuple(each.name for each in self._of(libraries) if each.stream_ordered)

    def has_uncached_way(self, libraries: Collection[str]) -> bool:
        """Tell whether any of them would get another allocator under `Pools.UNCACHED`."""
        return any(each.has_uncached_way for each in self._of(libraries))


def _pool_switch(library: Library, program: Program, pools: Pools) -> PoolSwitch | None:
    if pools is Pools.KEPT:
        return None
    switch = library.pool_switches.get("off")
    if pools is Pools.UNCACHED:
        switch = library.pool_switches.get("uncached", switch)
    return None if switch is None or switch.yields_to(program.env) else switch


def _pool_arguments(library: Library, program: Program, pools: Pools) -> tuple[str, ...]:
    option = library.pool_option
    if option is None or pools is Pools.KEPT or program.kind != "gtest":
        return ()
    if any(word.startswith(f"--{option.name}") for word in program.argv):
        return ()
    binary = os.path.join(program.cwd, program.argv[0])
    takes_option = (
        binary_holds(binary, option.name.encode())
        and binary_holds(binary, *(mark.encode() for mark in library.marks))
        and not binary_holds(binary, option.unless_marked.encode())
    )
    return (f"--{option.name}={option.value}",) if takes_option else ()


def _switches_of(
    library: Library,
    program: Program,
    environment: Mapping[str, str],
    pools: Pools,
    autotune: str | None,
) -> _LibrarySwitches:
    wanted = dict(library.always)
    wanted |= {name: value for name, value in library.defaults.items() if name in environment}
    if library.autotunes and autotune is not None:
        wanted[AUTOTUNE_VARIABLE] = autotune
    variables = {name: value for name, value in wanted.items() if name not in program.env}

    switch = _pool_switch(library, program, pools)
    uncached = _pool_switch(library, program, Pools.UNCACHED)
    arguments = _pool_arguments(library, program, pools)
    stream_ordered = False
    if switch:
        variables = switch.variables(environment) | variables
        # A project whose own environment has the switch uses that allocator in its real runs.
        stream_ordered = switch.stream_ordered and not switch.is_set(environment)
    return _LibrarySwitches(
        name=library.name,
        variables=variables,
        arguments=arguments,
        pool_off=switch is not None or bool(arguments),
        stream_ordered=stream_ordered,
        has_uncached_way=switch is not None and uncached is not None and uncached is not switch,
    )


def switches_for(
    program: Program, inherited: Mapping[str, str], pools: Pools, autotune: str | None
) -> Switches:
    """Choose what a process gets. A choice in `program.env` wins, and an inherited one does not."""
    environment = program.environment(inherited)
    libraries = tuple(
        _switches_of(library, program, environment, pools, autotune) for library in LIBRARIES
    )
    variables = {name: value for each in libraries for name, value in each.variables.items()}
    ways = {} if pools is Pools.KEPT else ways_set_in(environment | variables)
    variables[POOLS_VARIABLE] = format_ways(ways)
    arguments = tuple(word for each in libraries for word in each.arguments)
    return Switches(variables, arguments, libraries)
