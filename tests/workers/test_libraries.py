"""The table of GPU libraries: what a process is given, and what the start-up hook reports."""

import json
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from cudasan_batch.workers.model.attempt import Pools
from cudasan_batch.workers.model.test import Program
from cudasan_batch.workers.python import hook
from cudasan_batch.workers.python.hook.cudasan_libraries import LIBRARIES
from cudasan_batch.workers.python.report import HookReport, ReportReader
from cudasan_batch.workers.python.switches import switches_for
from standins import gpu_libraries

HOOK = os.path.dirname(hook.__file__)
ALL = [library.name for library in LIBRARIES]
CUDA = "PYTORCH_CUDA_ALLOC_CONF"
GENERIC = "PYTORCH_ALLOC_CONF"
NO_CACHING = "PYTORCH_NO_CUDA_MEMORY_CACHING"
JAX = "XLA_PYTHON_CLIENT_ALLOCATOR"
ASYNC = "backend:cudaMallocAsync"
OWN = "roundup_power2_divisions:[64:8,128:2]"


def switches(pools=Pools.OFF, stated=None, inherited=None, autotune=None):
    program = Program("command", ("python", "run.py"), "/", stated or {})
    return switches_for(program, inherited or {}, pools, autotune)


def binary(path, strings):
    path.write_bytes(b"\x7fELF" + strings)
    path.chmod(0o755)
    return str(path)


class Project:
    """A directory with the stand-in libraries, in which Python runs as it does on a worker."""

    def __init__(self, path):
        self.path = path
        self.report_path = path / "report"
        gpu_libraries.install(path / "site")

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(text))

    def start(self, arguments, variables):
        self.program = Program("command", (sys.executable, *arguments), str(self.path))
        environment = {
            "PATH": os.environ["PATH"],
            "PYTHONPATH": f"{HOOK}:{self.path / 'site'}",
            "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
            "CUDASAN_REPORT": str(self.report_path),
            **variables,
        }
        done = subprocess.run(
            self.program.argv, cwd=self.path, env=environment, capture_output=True, text=True
        )
        assert (done.returncode, done.stderr) == (0, ""), done.stdout
        return done.stdout

    def run(self, source, shown="None", variables=None, **choices):
        """Run a script, and return the value of the expression `shown` at its end."""
        ending = f"import json\nprint(json.dumps({shown}))"
        self.write("run.py", f"import os\n{textwrap.dedent(source)}\n{ending}")
        if variables is None:
            variables = {**choices.get("stated", {}), **switches(**choices).variables}
        return json.loads(self.start(["run.py"], variables))

    def run_tests(self, source, names):
        self.write("test_a.py", source)
        selection = [[name, False, str(self.path / "test_a.py"), name, 0] for name in names]
        self.write("selection", json.dumps(selection))
        options = ["-p", "cudasan_pytest", "--cudasan-select=selection"]
        self.start(["-m", "pytest", *options], switches().variables)

    @property
    def report(self):
        return ReportReader(self.report_path, self.program).read(())


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


@pytest.mark.parametrize(
    ("pools", "inherited", "stated", "expected"),
    [
        (Pools.OFF, {}, {}, {CUDA: ASYNC}),
        (Pools.OFF, {CUDA: f"backend:native, {OWN}"}, {}, {CUDA: f"{OWN},{ASYNC}"}),
        (Pools.OFF, {GENERIC: OWN}, {}, dict.fromkeys([CUDA, GENERIC], f"{OWN},{ASYNC}")),
        (Pools.OFF, {CUDA: "max_split_size_mb:64"}, {CUDA: OWN}, {CUDA: f"{OWN},{ASYNC}"}),
        (Pools.OFF, {CUDA: OWN}, {CUDA: None}, {CUDA: ASYNC}),
        (Pools.OFF, {}, {GENERIC: "backend:native"}, {}),
        (Pools.OFF, {}, {CUDA: ASYNC}, {}),
        (Pools.OFF, {}, {NO_CACHING: "0"}, {}),
        (Pools.UNCACHED, {CUDA: OWN}, {}, {NO_CACHING: "1"}),
        (Pools.UNCACHED, {CUDA: ASYNC}, {}, {NO_CACHING: "1", CUDA: "backend:native"}),
        (Pools.UNCACHED, {}, {CUDA: ASYNC}, {}),
        (Pools.UNCACHED, {}, {NO_CACHING: None}, {}),
        (Pools.KEPT, {CUDA: OWN}, {}, {}),
    ],
)
def test_pytorch_keeps_its_other_options_and_a_stated_choice(pools, inherited, stated, expected):
    chosen = switches(pools, stated, inherited)
    assert chosen.variables_for(["PyTorch"]) == expected
    assert bool(chosen.turned_off(["PyTorch"])) == bool(expected)


@pytest.mark.parametrize("pools", Pools)
@pytest.mark.parametrize("value", ["mine", None])
def test_a_stated_variable_is_never_replaced_and_an_inherited_one_is(pools, value):
    inherited = {"TRITON_DISABLE_LINE_INFO": "1"}
    ours = switches(pools, inherited=inherited, autotune="all").variables_for(ALL)
    ours.pop(CUDA, None)
    stated = dict.fromkeys(ours, value)
    assert not switches(pools, stated, inherited, "all").variables.keys() & ours.keys()
    replaced = switches(pools, inherited=dict.fromkeys(ours, "mine"), autotune="all")
    assert replaced.variables.items() >= ours.items()


def test_kept_pools_leave_only_growth_and_line_numbers():
    assert switches(Pools.KEPT).variables_for(ALL) == {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "TF_FORCE_GPU_ALLOW_GROWTH": "true",
        "CUTE_DSL_LINEINFO": "1",
        "CUDASAN_LINE_NUMBERS": "1",
    }


@pytest.mark.parametrize(
    ("pools", "off", "stream_ordered", "has_uncached_way"),
    [
        (Pools.OFF, "PyTorch CuPy JAX TensorFlow cuDF", "PyTorch CuPy JAX TensorFlow", True),
        (Pools.UNCACHED, "PyTorch CuPy JAX TensorFlow cuDF", "JAX", False),
        (Pools.KEPT, "", "", False),
    ],
)
def test_switches_tell_what_we_did_to_the_used_libraries(
    pools, off, stream_ordered, has_uncached_way
):
    used = {"PyTorch", "CuPy", "JAX", "TensorFlow", "cuDF", "cuGraph", "Triton"}
    chosen = switches(pools)
    assert " ".join(chosen.turned_off(used)) == off
    assert " ".join(chosen.stream_ordered(used)) == stream_ordered
    assert chosen.has_uncached_way(used) == has_uncached_way
    assert not chosen.has_uncached_way({"JAX", "cuDF"})


@pytest.mark.parametrize("source", ["stated", "inherited"])
def test_stream_ordered_allocation_that_the_project_chose_is_not_ours(source):
    chosen = switches(**{source: {CUDA: ASYNC}})
    assert chosen.stream_ordered(["PyTorch", "JAX"]) == ("JAX",)


@pytest.mark.parametrize(
    ("used", "autotune", "variables", "needs_hook"),
    [
        ([], "all", set(), False),
        (["PyTorch"], "all", {CUDA}, False),
        (["Triton"], None, set(), False),
        (["PyTorch", "Triton"], "2", {CUDA, "CUDASAN_AUTOTUNE"}, True),
        (["CuPy"], "all", {"CUDASAN_NO_CUPY_POOL", "CUDASAN_LINE_NUMBERS"}, True),
        (["CuTe DSL"], "all", {"CUTE_DSL_LINEINFO"}, False),
    ],
)
def test_a_repeat_command_gets_only_what_its_libraries_need(used, autotune, variables, needs_hook):
    chosen = switches(autotune=autotune)
    assert chosen.variables_for(used).keys() == variables
    assert chosen.needs_hook(used) == needs_hook


@pytest.mark.parametrize(
    ("strings", "own", "pools", "expected"),
    [
        (b"rmm_mode\0cugraph", (), Pools.OFF, ("--rmm_mode=cuda",)),
        (b"rmm_mode\0cugraph", (), Pools.KEPT, ()),
        (b"rmm_mode\0cugraph", ("--rmm_mode=pool",), Pools.OFF, ()),
        (b"rmm_mode\0cugraph\0GTEST_CUDF_RMM_MODE", (), Pools.OFF, ()),
        (b"cugraph", (), Pools.OFF, ()),
        (b"rmm_mode", (), Pools.OFF, ()),
    ],
)
def test_only_cugraphs_tests_get_its_option(tmp_path, strings, own, pools, expected):
    program = Program("gtest", (binary(tmp_path / "suite", strings), *own), str(tmp_path))
    chosen = switches_for(program, {}, pools, None)
    assert chosen.arguments == expected
    assert bool(chosen.turned_off(["cuGraph"])) == bool(expected)


@pytest.mark.parametrize(
    ("pools", "expected"),
    [
        (Pools.OFF, [{CUDA: f"{OWN},{ASYNC}"}, "cuda_async", "cuda_malloc_async", "malloc_async"]),
        (Pools.UNCACHED, [{CUDA: OWN, NO_CACHING: "1"}, "cuda_async", "cuda_malloc", "_malloc"]),
        (Pools.KEPT, [{CUDA: OWN}, "platform", "bfc", "malloc"]),
    ],
)
def test_assigning_a_variable_before_the_import_does_not_bring_a_pool_back(
    project, pools, expected
):
    source = f"""
        os.environ.update({CUDA}="{OWN}", {JAX}="platform", TF_GPU_ALLOCATOR="bfc")
        import cupy, jax, tensorflow, torch
        seen = [torch.seen, jax.seen["{JAX}"], tensorflow.seen["TF_GPU_ALLOCATOR"]]
    """
    shown = "[*seen, cupy.cuda.get_allocator().__name__]"
    assert project.run(source, shown, pools=pools) == expected
    assert not project.report.pool_picked and not project.report.unrecognised


def test_the_hook_leaves_a_stated_allocator_alone(project):
    stated = {CUDA: "backend:native", "CUDASAN_NO_CUPY_POOL": "0"}
    source = "import cupy, torch\ncupy.cuda.set_allocator(cupy.cuda.get_allocator())"
    seen = project.run(source, "[torch.seen, cupy.cuda.get_allocator().__name__]", stated=stated)
    assert seen == [{CUDA: "backend:native"}, "malloc"]
    assert not project.report.pool_picked


def test_a_child_does_not_get_the_pool_that_its_parent_assigned(project):
    source = f"""
        import subprocess, sys
        os.environ["{CUDA}"] = "{OWN}"
        child = [sys.executable, "-c", "import torch; print(torch.seen['{CUDA}'])"]
    """
    assert project.run(source, "subprocess.getoutput(subprocess.list2cmdline(child))") == (
        f"{OWN},{ASYNC}"
    )


def test_the_variables_of_a_stored_repeat_command_are_enough(project):
    variables = {"CUDASAN_NO_CUPY_POOL": "1", CUDA: ASYNC, "CUDASAN_REPORT": ""}
    source = f"os.environ['{CUDA}'] = '{OWN}'\nimport cupy, torch"
    seen = project.run(source, "[torch.seen, cupy.cuda.get_allocator().__name__]", variables)
    assert seen == [{CUDA: f"{OWN},{ASYNC}"}, "malloc_async"]


PICKS = {
    "cupy.cuda.set_allocator(cupy.default_pool.malloc)": True,
    "cupy.cuda.memory.set_allocator(allocator=lambda size: None)": True,
    "with cupy.cuda.using_allocator(cupy.cuda.MemoryPool().malloc): pass": True,
    "with cupy.cuda.using_allocator(None): pass": False,
    "cupy.cuda.set_allocator()": False,
    "cupy.cuda.set_allocator(cupy.cuda.malloc_managed)": False,
    "cupy.cuda.set_allocator(cupy.cuda.MemoryAsyncPool().malloc)": False,
    "cupy.cuda.set_allocator(rmm.allocators.cupy.rmm_cupy_allocator)": False,
    "rmm.reinitialize(pool_allocator=True)": True,
    "rmm.reinitialize(managed_memory=True)": False,
    "rmm.mr.set_current_device_resource(rmm.mr.Adaptor(rmm.mr.PoolMemoryResource()))": True,
    "rmm.mr.set_per_device_resource(1, rmm.mr.ArenaMemoryResource())": True,
    "rmm.mr.set_current_device_resource(rmm.mr.Adaptor(rmm.mr.CudaAsyncMemoryResource()))": False,
    "torch.cuda.change_current_allocator(object())": True,
    "torch.cuda.change_current_allocator(rmm.allocators.torch.rmm_torch_allocator)": False,
    "with torch.cuda.use_mem_pool(object()): pass": True,
    "numba.cuda.set_memory_manager(type('Own', (), {}))": True,
    "numba.cuda.set_memory_manager(type('RMMNumbaManager', (), {}))": False,
    "warp.set_cuda_allocator(object())": True,
    "warp.set_device_allocator('cuda:0', None)": False,
    "with warp.ScopedAllocator('cuda:0', object()): pass": True,
    f"os.environ['{JAX}'] = 'platform'": True,
    "del os.environ['TF_GPU_ALLOCATOR']": True,
    "os.environ['TF_GPU_ALLOCATOR'] = 'cuda_malloc'": False,
    f"os.environ['{CUDA}'] = 'backend:native'": False,
}


@pytest.mark.parametrize(("pick", "is_pool"), PICKS.items())
def test_picking_a_pool_is_noted_and_picking_another_allocator_is_not(project, pick, is_pool):
    project.run(f"import cupy, jax, numba.cuda, rmm.allocators, tensorflow, torch, warp\n{pick}")
    assert project.report.pool_picked == ({None} if is_pool else set())
    assert not project.report.unrecognised


def test_a_pool_counts_for_each_test_during_which_it_is_in_force(project):
    source = """
        import cupy, pytest, rmm, torch
        @pytest.fixture(scope="class")
        def mem_pool():
            with torch.cuda.use_mem_pool(None): yield
        def test_restores():
            previous = cupy.cuda.get_allocator()
            cupy.cuda.set_allocator(cupy.default_pool.malloc)
            cupy.cuda.set_allocator(previous)
        def test_clean(): pass
        class TestPooled:
            def test_1(self, mem_pool): pass
            def test_2(self): pass
        def test_clean_again(): pass
        def test_leaves(): rmm.reinitialize(pool_allocator=True)
        def test_inherits(): pass
        def test_resets(): rmm.mr.set_current_device_resource(rmm.mr.CudaMemoryResource())
        def test_clean_at_last(): pass
        def test_leaves_at_exit(): rmm.reinitialize(True)
    """
    names = ["test_restores", "test_clean", "TestPooled::test_1", "TestPooled::test_2"]
    names += ["test_clean_again", "test_leaves", "test_inherits", "test_resets"]
    names += ["test_clean_at_last", "test_leaves_at_exit"]
    project.run_tests(source, names)
    assert project.report.pool_picked == {name for name in names if "clean" not in name}


@pytest.mark.parametrize("python_files", ["test_*.py", "*.py"])
def test_a_pool_that_conftest_picks_counts_for_every_test(project, python_files):
    project.write("pytest.ini", f"[pytest]\npython_files = {python_files}")
    project.write("conftest.py", "import cupy\ncupy.cuda.set_allocator(cupy.default_pool.malloc)")
    project.run_tests("def test_1(): pass\ndef test_2(): pass", ["test_1", "test_2"])
    assert project.report.pool_picked == {None, "test_1", "test_2"}


def test_pytest_names_the_running_test_once_in_each_note(project):
    note = "cudasan_report.note('configs-left-out', 'Triton')"
    project.write("conftest.py", f"import cudasan_report\ndef pytest_sessionfinish(): {note}")
    source = f"import cudasan_report\ndef test_1(): {note}; {note}\ndef test_2(): pass"
    project.run_tests(source, ["test_1", "test_2"])
    assert project.report.configs_left_out == {"test_1", None}
    assert project.report_path.read_text().count("configs-left-out") == 2


def test_lit_names_the_running_test(project):
    configuration = "import lit.formats\nconfig.name = 'S'\nconfig.suffixes = ['.t']\n"
    project.write("suite/lit.cfg.py", configuration + "config.test_format = lit.formats.ShTest()")
    for name in "ab":
        project.write(f"suite/{name}.t", f"RUN: printenv CUDASAN_TEST > {project.path}/{name}")
    lit = ["-c", "import lit.main; lit.main.main()", "suite"]
    project.start(lit, {"CUDASAN_LIT": '{"variables": []}'})
    assert [(project.path / name).read_text() for name in "ab"] == ["S :: a.t\n", "S :: b.t\n"]


def test_jit_compilers_are_asked_for_line_numbers(project):
    source = """
        import cupy, numba.cuda, warp
        def kernel(): pass
        def numba_options(function, **options):
            return numba.cuda.CUDADispatcher(function, targetoptions=options).targetoptions
        seen = {
            "cupy": cupy.cuda.compiler.compile("code", ("-O3",)),
            "cupy with its own": cupy.cuda.compiler.compile("code", ("-lineinfo",)),
            "warp": warp.lineinfo_of_builtins,
            "numba": numba_options(kernel, lineinfo=False),
            "numba for debugging": numba_options(kernel, debug=True),
            "numba without source": numba_options(eval("lambda: None")),
            "numba's cache": numba.cuda.CUDACache()._index_key("sig", "gpu"),
        }
    """
    assert project.run(source, "seen", pools=Pools.KEPT) == {
        "cupy": ['#line 1 "cupy_kernel.cu"\ncode', ["-O3", "--generate-line-info"]],
        "cupy with its own": ["code", ["-lineinfo"]],
        "warp": True,
        "numba": {"lineinfo": True},
        "numba for debugging": {"debug": True},
        "numba without source": {},
        "numba's cache": ["sig", "gpu", "lineinfo"],
    }
    assert project.run(source, "seen['warp']", stated={"CUDASAN_LINE_NUMBERS": "0"}) is False


def test_a_patch_that_does_not_fit_is_noted_and_harms_no_import(project):
    project.write("site/cupy/cuda/compiler.py", "version = 99")
    shown = "[cupy.cuda.compiler.version, cupy.cuda.get_allocator().__name__]"
    assert project.run("import cupy", shown) == [99, "malloc_async"]
    assert project.report.unrecognised == {"CuPy"}


@pytest.mark.parametrize(("autotune", "expected"), [("all", {"Triton"}), (None, set())])
def test_autotuners_are_patched_only_when_asked(project, autotune, expected):
    project.write("site/triton/runtime/__init__.py", "")
    project.write("site/triton/runtime/autotuner.py", "version = 99")
    source = "from triton.runtime import autotuner"
    assert project.run(source, "autotuner.version", autotune=autotune) == 99
    assert project.report.unrecognised == expected


def test_a_patched_module_keeps_its_own_loader(project):
    shown = "[type(each).__name__ for each in (cupy.__loader__, cupy.__spec__.loader)]"
    assert project.run("import cupy", shown) == ["SourceFileLoader"] * 2


def test_a_finder_that_asks_all_other_finders_does_not_loop(project):
    source = """
        import sys
        class Redirector:
            def find_spec(self, name, path, target=None):
                others = [each for each in sys.meta_path if each is not self]
                specs = (each.find_spec(name, path, target) for each in others)
                return next(filter(None, specs), None)
        sys.meta_path.insert(1, Redirector())
        import numba.cuda
    """
    assert project.run(source, "numba.cuda.CUDACache()._index_key(1, 2)") == [1, 2, "lineinfo"]


def test_only_libraries_that_are_really_imported_count(project):
    (project.path / "cutlass").mkdir()
    source = """
        import contextlib, importlib.util
        import cutlass, numba, torch.cuda, triton
        assert importlib.util.find_spec("jax")
        with contextlib.suppress(ImportError): import cudf
    """
    project.run(source)
    assert project.report.is_python
    assert project.report.libraries == {"PyTorch", "Triton"}


def test_python_without_the_hook_may_have_used_any_python_library(project):
    project.start(["-I", "-c", "pass"], {})
    assert not project.report.is_python
    assert project.report.libraries == set(ALL) - {"cuDF", "cuGraph"}


@pytest.mark.parametrize(
    ("strings", "modules", "expected"),
    [
        (b"", [], set()),
        (b"libc10.so", [], {"PyTorch"}),
        (b"", ["/lib/libcudf.so", "libtensorflow_cc.so.2"], {"cuDF", "TensorFlow"}),
        (b"", ["{wrapped}"], {"JAX"}),
    ],
)
def test_a_binary_uses_the_libraries_whose_marks_it_shows(tmp_path, strings, modules, expected):
    wrapped = binary(tmp_path / "wrapped", b"xla_cuda")
    program = Program("command", (binary(tmp_path / "suite", strings),), str(tmp_path))
    modules = [module.format(wrapped=wrapped) for module in modules]
    assert ReportReader(tmp_path / "none", program).read(modules) == HookReport(libraries=expected)


def test_native_files_are_noted_however_python_loads_them(project):
    (project.path / "empty.c").write_text("")
    subprocess.run(["cc", "-shared", "-o", "by_path.so", "empty.c"], cwd=project.path, check=True)
    shutil.copy(project.path / "by_path.so", project.path / "site/libby_name.so")
    source = """
        import ctypes, importlib.util, shutil, _ctypes
        ctypes.CDLL(None)
        ctypes.CDLL("./by_path.so")
        ctypes.cdll.LoadLibrary("libby_name.so")
        shutil.copy(_ctypes.__file__, "extension.so")
        spec = importlib.util.spec_from_file_location("_ctypes", "./extension.so")
        importlib.util.module_from_spec(spec)
    """
    project.run(source, stated={"LD_LIBRARY_PATH": str(project.path / "site")})
    own = {path for path in map(Path, project.report.native_files) if project.path in path.parents}
    names = ["by_path.so", "site/libby_name.so", "extension.so"]
    assert own == {project.path / name for name in names}


def test_a_torn_last_line_is_ignored(project):
    project.run("import torch")
    with project.report_path.open("a") as file:
        file.write('{"event": "imported", "subject": "JA')
    assert project.report.libraries == {"PyTorch"}


def test_a_report_that_cannot_be_written_harms_nothing(project):
    stated = {"CUDASAN_REPORT": str(project.path / "gone/report")}
    assert project.run("import torch", "torch.seen", stated=stated) == {CUDA: ASYNC}


def test_the_projects_own_sitecustomize_still_runs(project):
    project.write("site/sitecustomize.py", "import os\nos.environ['OWN'] = 'ran'")
    assert project.run("", "os.environ['OWN']") == "ran"
