"""What keeps two defects apart, and what must not split one."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from cudasan_batch.workers.sanitizer.launchers import launched_code
from cudasan_batch.workers.sanitizer.rules import Pattern
from standins.bench import DATA
from standins.logs import findings, prefixed

ASSERT = (DATA / "recordings/more/memcheck.py_torch_assert_in_child.log").read_text()
TORCH = "/venv/lib/python3.12/site-packages/torch"
STRIPPED_BINDING = [f"[0x1] in /x/{each}.cpython-312.so" for each in ("cydriver", "driver")]
FUSION = "nvfuser_pointwise_f1_c1_r0_g0(int)+0x1"
#: Each takes a functor and a type of data.
LAUNCHERS = {
    "cub": "void cub::CUB_200802_SM_900::detail::for_each::static_kernel<cub::detail::for_each::"
    "policy_hub_t::policy_500_t, long, cub::detail::for_each::op_wrapper_t<long, farm::{0}<{1}>,"
    " thrust::device_ptr<{1}>>>(T2, T3)",
    "thrust": "void thrust::cuda_cub::core::_kernel_agent<thrust::cuda_cub::__parallel_for::"
    "ParallelForAgent<thrust::cuda_cub::for_each_f<{1} *, thrust::detail::wrapped_function<"
    "<unnamed>::{0}, void>>, long>, long>(T2)",
    "thrust's own": "void cub::detail::for_each::static_kernel<cub::policy_350_t, unsigned long,"
    " thrust::cuda_cub::__{0}::functor<thrust::device_ptr<{1}>, {1}>>(T2, T3)",
    "a lambda": "void cub::transform_kernel<long, void farm::{0}<{1}>(T1 *)::[lambda(T1)"
    " (instance 1)], {1} *>(T1, T2, T3)",
    "a lambda, by c++filt": "void cub::transform_kernel<long, farm::{0}<{1}>({1}*)::"
    "{{lambda({1})#1}}, {1}*>(long, {1}*)",
    "aten": "void at::native::vectorized_elementwise_kernel<(int)4, at::native::BinaryFunctor<{1},"
    " {1}, at::native::internal::{0}Functor<{1}>>, std::array<char *, (unsigned long)3>>"
    "(int, T2, T3)",
    "aten's lambda": "void at::native::elementwise_kernel<(int)128, (int)2, void at::native::"
    "gpu_kernel_impl<at::native::{0}_cuda(at::TensorIteratorBase &)::[lambda() (instance 2)]::"
    "operator ()() const::[lambda({1}) (instance 1)]>(at::TensorIteratorBase &, const T1 &)::"
    "[lambda(int) (instance 1)]>(int, T3)",
    "kokkos": "void Kokkos::Impl::cuda_parallel_launch_local_memory<Kokkos::Impl::ParallelReduce<"
    "Kokkos::Impl::CombinedFunctorReducer<{0}<{1}>, Kokkos::Sum<{1}>>, Kokkos::RangePolicy<"
    "Kokkos::Cuda>, Kokkos::Cuda>>(T1)",
    "cutlass": "void cutlass::Kernel<cutlass::gemm::kernel::{0}<cutlass::gemm::threadblock::Mma<"
    "cutlass::gemm::GemmShape<(int)128, (int)64>, {1} *>, (bool)0>>(T1::Params)",
    "one's own": "void farm::apply<{1}, farm::{0}<{1}>>(T1 *, T2, T1)",
    "one's own, by c++filt": "void apply<{1}, {0}>({1}*, {0}, {1})",
    "a function": "void apply<&{0}, {1}>(const T2 *)",
    "a stateless functor": "void apply<{0}_op, {1}>(const T2 *)",
}


def overrun(at, *frames):
    stack = (f"    Device Frame: {each}" for each in frames)
    return prefixed("Invalid __global__ read of size 4 bytes", f"    at {at}", *stack)


def race(at):
    return prefixed(f"Race reported between Write access at {at}", f"    and Read access at {at}")


def leak(*frames):
    return prefixed("Leaked 4 bytes at 0x1", *(f"    Host Frame: {each}" for each in frames))


def count(*logs):
    return len({findings(each)[0].fingerprint for each in logs})


def test_fingerprints_never_change():
    logs = [overrun(LAUNCHERS["cub"].format("shear", "int")), race("k+0x1 in a.cu:1"), ASSERT]
    logs.append(leak("main in a.cu:1 [0x1] in app"))
    assert (
        " ".join(findings(each)[0].fingerprint[:6] for each in logs)
        == "8eca3e 9c79e7 457260 b43dd6"
    )


@pytest.mark.parametrize("record", [overrun, race])
@pytest.mark.parametrize("name", LAUNCHERS)
def test_a_launcher_is_split_by_its_functor_and_not_by_its_data(name, record):
    def log(functor, data):
        return record(LAUNCHERS[name].format(functor, data) + "+0x10")

    types = ["int", "unsigned long long", "__half", "c10::BFloat16", "cudf::string_view"]
    types += ["farm::Sheep"] * (not name.startswith("aten") and name != "kokkos")
    assert count(*(log("shear", each) for each in types)) == 1
    assert count(log("shear", "int"), log("milk", "int")) == 2


@pytest.mark.parametrize(
    "logs",
    [
        [overrun("kernel+0x1 in norm.py:7"), overrun("kernel+0x1 in rope.py:7")],
        [race(f"sumKernel(int *, int *)+0x1 in {n}_error.cu:9") for n in ("block", "warp")],
        [leak(f"main [0x1] in {program}") for program in ("one", "other")],
        [leak("get() [0x1] in lib.so", f"main in main.cu:5 [0x1] in {n}") for n in ("a", "b")],
        [leak(f"main in {file}:5 [0x1] in a.out") for file in ("one.cu", "other.cu")],
        [leak(f"CATCH2_INTERNAL_TEST_0() in {file}:5 [0x1] in t") for file in ("a.cu", "b.cu")],
        [leak(f"CATCH2_INTERNAL_TEST_0() [0x1] in {program}") for program in ("a", "b")],
        [
            overrun("thrust::store()+0x1 in store.h:3", LAUNCHERS["cub"].format(each, "int"))
            for each in ("shear", "milk")
        ],
        [leak(*STRIPPED_BINDING, f"{caller} in a.py:3") for caller in ("load", "save")],
        [leak("cudarc::driver::alloc [0x1] in t", "cust::f [0x1] in t", each) for each in "ab"],
        [leak(f"<mill::{each}<T> as mill::Fill<u8>>::fill [0x1] in t") for each in ("Bag", "Box")],
        [overrun(FUSION) + prefixed(f"    Host Frame: {each} in a.py:1") for each in "ab"],
        [overrun(f"k+0x1 in conv_{each}d.py:7") for each in (2, 3)],
        [overrun(f"k+0x1 in {each}_rank_2.py:7") for each in ("gather", "scatter")],
    ],
)
def test_two_defects_are_apart(logs):
    assert count(*logs) == 2


@pytest.mark.parametrize(
    ("log", "variants"),
    [
        (overrun("k+0x1 in {}"), ["a.cu:7", "/ci/7/src/a.cu:90", "C:\\src\\a.cu:7"]),
        (overrun("void k<my::{}>(T1)+0x1 in a.cu:7"), ["SumOp", "MaxOp"]),
        (overrun("void k<my::{}, (my::Mode)1>(int *)+0x1"), ["RowMajor", "ColumnMajor"]),
        (leak("main in {0}a.cu:5 [0x1] in {0}app"), ["", "/ci/7/"]),
        (leak("open() [0x1] in {0}", "load() [0x1] in {0}"), ["one_test", "other_test"]),
        (leak("CATCH2_INTERNAL_TEST_{0}() in a.cu:{0} [0x1] in t"), [54, 56]),
        (leak("get() [0x1] in t", "CATCH2_INTERNAL_TEMPLATE_TEST_{}<int>() [0x1] in t"), [3, 12]),
        (leak("____C_A_T_C_H____T_E_S_T____{}() [0x1] in t"), [0, 2]),
        (leak("DOCTEST_ANON_FUNC_{}() [0x1] in t"), [14, 16]),
        (race("void cub::k<CATCH2_INTERNAL_TEST_{0}()::[lambda(int) (instance 1)]>(T1)"), [4, 6]),
        (
            overrun("triton_poi_fused_add_{0}+0x1 in /tmp/x/c{0}" + "xq7" * 17 + ".py:9"),
            [0, 2],
        ),
        (overrun("k+0x1 in /tmp/{}.cubin.cu:9"), ["0a1b" * 10, "9f8e" * 10]),
        (overrun("k+0x1 in /tmp/{}.py:9"), ["tmpab_d9xyz", "tmp0qwertyu"]),
        (
            overrun("k+0x1 in index_linearized_inp_shape_{}_start_dim_1_dtype_torch_int8.py:9"),
            ["32_32", "4_8_16"],
        ),
        (overrun("k+0x1 in index_add_rank_{0}_pid_{0}.py:9"), [2, 31]),
        (overrun("add_kernel_rank_{0}+0x1 in pointwise_add_kernel_rank_{0}_t512.py:9"), [1, 3]),
        (leak("mill::grind::h{} [0x1] in t"), ["0a1b" * 4, "9f8e" * 4]),
    ],
)
def test_one_defect_stays_one(log, variants):
    assert count(*map(log.format, variants)) == 1


def asserted_from(*frames):
    lines = "".join(f"=========         Host Frame: {each}\n" for each in frames)
    return findings(re.sub(r".*<module> in <string>:1\n", lines, ASSERT))[0]


def test_a_pytorch_assert_is_placed_at_its_operator_and_the_users_line():
    inside = [f"embedding in {TORCH}/nn/functional.py:2", f"forward in {TORCH}/nn/sparse.py:3"]
    callers = ["look_up in /src/model.py:12", "test_a in /src/test_model.py:5"]
    found = asserted_from(*inside, *callers)
    place = found.function, found.file, found.line
    assert place == ("at::_ops::index_Tensor", "/src/model.py", 12)
    stripped = (re.sub(r"/.*/", "", each) for each in [*inside, callers[0], "test_b in b.py:9"])
    assert asserted_from(*stripped).fingerprint == found.fingerprint
    assert asserted_from("gather in /src/model.py:30").fingerprint != found.fingerprint
    assert Pattern(function="__assertfail").matches(found)


def test_an_assert_in_ones_own_kernel_is_placed_there():
    frames = "__assertfail+0x1", "check(int)+0x1"
    (found,) = findings(overrun(*frames).replace("Invalid __global__ read", "Warp assert"))
    assert (found.function, found.kernel) == ("check", "check")


def test_a_rule_on_a_fingerprint_matches_one_use_of_a_launcher_only():
    one, other = findings((DATA / "wild-logs/more/launcher-merge.log").read_text())
    assert list(map(Pattern(fingerprint=one.fingerprint).matches, [one, other])) == [True, False]


def test_a_mangled_name_needs_no_program_to_get_the_fingerprint_of_its_plain_name(monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert count(overrun("_ZN3zoo4fillIiEEvPT_+0x1"), overrun("void zoo::fill<int>(T1 *)+0x1")) == 1


def test_symbols_too_long_to_demangle_stay_apart():
    symbols = [f"_ZN3cub6reduceI{argument * 2000}EEvv" for argument in "if"]
    assert count(*(overrun(f"{each}+0x1") for each in symbols)) == 2


def test_symbols_are_demangled_under_a_preloaded_allocator():
    jemalloc = Path(find_spec("ray").origin).with_name("core") / "libjemalloc.so"
    program = (
        "from cudasan_batch.workers.sanitizer.demangle import name_of_kernel\n"
        "print(name_of_kernel('_Z4fillIfEvPT_').kernel)"
    )
    env = os.environ | {"LD_PRELOAD": str(jemalloc.resolve(strict=True))}
    output = subprocess.check_output([sys.executable, "-c", program], env=env, text=True)
    assert output == "void fill<float>(float*)\n"


def test_endless_nesting_is_cut_off():
    assert launched_code("void cub::k<" + "cub::a<" * 4000 + "my::f") == ()
