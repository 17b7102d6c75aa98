"""Which words of a command are its launcher's."""

import os
import shlex

import pytest

from cudasan_batch.workers.frameworks.launchers import (
    ONE_FOR_EACH_GPU,
    stated_ranks,
    with_launcher_apart,
)
from cudasan_batch.workers.model.errors import NotFound
from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.process.rank_commands import launched
from cudasan_batch.workers.suites.model import Source
from standins import projects
from standins.bench import CLEAN
from standins.suites import groups, listed


@pytest.mark.parametrize(
    ("words", "launcher", "command", "ranks"),
    [
        ("mpiexec -n 2 ./t -n 5", "mpiexec -n 2", "t -n 5", 2),
        ("mpirun.openmpi --oversubscribe -np 4 t", "mpirun.openmpi --oversubscribe -np 4", "t", 4),
        ("mpirun --mca btl t -x t -n 3 t a", "mpirun --mca btl t -x t -n 3", "t a", 3),
        ("mpiexec -new value t", "mpiexec -new value", "t", 1),
        ("srun -n8 -p t --mpi=pmix t", "srun -n8 -p t --mpi=pmix", "t", 8),
        ("srun --ntasks=2 t", "srun --ntasks=2", "t", 2),
        ("./torchrun --nproc_per_node 2 a.py", "./torchrun --nproc_per_node 2", "python a.py", 2),
        (
            "./torchrun --standalone -m pytest -m a",
            "./torchrun --standalone",
            "python -m pytest -m a",
            1,
        ),
        ("./torchrun --no-python t", "./torchrun --no-python", "t", 1),
        (
            "python -m torch.distributed.run --nproc-per-node=gpu a.py",
            "python -m torch.distributed.run --nproc-per-node=gpu",
            "python a.py",
            ONE_FOR_EACH_GPU,
        ),
    ],
)
def test_a_launcher_is_told_from_its_program(bench, words, launcher, command, ranks):
    for name in ("t", "python"):
        bench.script(name, "")
    here = str(bench.path)
    program = with_launcher_apart(Program("command", tuple(words.split()), here), here)
    executable, *arguments = program.argv
    assert shlex.join(program.launcher) == launcher
    assert shlex.join([os.path.relpath(executable, here), *arguments]) == command
    assert stated_ranks(program.launcher) == ranks


@pytest.mark.parametrize(
    "words", ["sh -n 2 true", "mpiexec -n 1 true : -n 1 false", "mpiexec -n 2 ./missing"]
)
def test_other_commands_stay_whole(words):
    assert with_launcher_apart(Program("command", tuple(words.split()), "/"), None) is None


def test_a_ctest_entry_stays_whole_if_it_is_judged_by_all_its_ranks_together(bench):
    bench.gtest({"A.T": CLEAN}, "source/unit")
    bench.script("source/mpiexec", 'shift 2; exec "$@"')
    listfile = """
        set(MPI ../source/mpiexec -n 2)
        add_test(NAME cases COMMAND env A=1 ${MPI} ../source/unit)
        add_test(NAME plain COMMAND ${MPI} true)
        add_test(NAME skips COMMAND ${MPI} true)
        add_test(NAME matches COMMAND ${MPI} ../source/unit)
        set_tests_properties(cases skips PROPERTIES SKIP_REGULAR_EXPRESSION SKIPPED)
        set_tests_properties(matches PROPERTIES PASS_REGULAR_EXPRESSION PASSED)
    """
    found = groups(bench, projects.configure(bench, listfile))
    options = {group.tests[0].name: group.program.launcher[1:] for group in found}
    assert options == {"A.T": ("-n", "2"), "plain": ("-n", "2"), "skips": (), "matches": ()}


@pytest.mark.parametrize(
    ("stated", "message"),
    [({"path": "build"}, "takes no launcher"), ({"command": ("./srun", "true")}, "has a launcher")],
)
def test_a_launcher_is_refused_where_it_would_start_another(bench, stated, message):
    bench.write("build/CTestTestfile.cmake", "")
    bench.script("srun", "")
    with pytest.raises(NotFound, match=message):
        groups(bench, Source(root=str(bench.path), launcher=("./srun",), **stated))


@pytest.mark.parametrize(("options", "is_ours"), [((), True), (("--standalone",), False)])
def test_torchrun_gets_a_port_of_its_own_on_loopback(options, is_ours):
    argv = launched(Program("command", ("t",), "/", launcher=("torchrun", *options))).argv
    assert "--no-python" in argv
    assert ("--master-addr=127.0.0.1" in argv) == is_ours


def test_a_binary_that_a_directory_reaches_twice_is_listed_once(bench):
    binary = bench.gtest({"A.T": CLEAN}, "out/bin/pkg/unit")
    runfiles = bench.path / "out/bin/pkg/unit.runfiles/_main/pkg"
    runfiles.mkdir(parents=True)
    (runfiles / "unit").symlink_to(binary)
    (bench.path / "bazel-bin").symlink_to("out/bin")
    assert listed(bench, "bazel-bin") == {"unit": ["A.T"]}
