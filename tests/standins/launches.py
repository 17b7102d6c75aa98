"""Suites that launch kernels, under a stand-in that has `--dump-kernel-launches`."""

from .in_process import sweep

#: The symbol of the kernel that the step `OVERRUN` reports.
ZOO = "_ZN3zoo14write_past_endIiLi1EEEvPT_i"


def symbol(name):
    """Of `void NAME(int*)`."""
    return f"_Z{len(name)}{name}Pi"


def launch(name, blocks=2, times=1):
    return f"@cuda launch {name if name.startswith('_Z') else symbol(name)} {blocks} {times}"


def covered(bench, *names, **flags):
    (bench.state / "2026.4").touch()
    return sweep(bench, *names, **{"coverage": True, **flags})
