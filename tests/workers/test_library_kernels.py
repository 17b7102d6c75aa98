"""Which kernels racecheck and synccheck skip, and which libraries make that unsafe."""

import json
import re
import shutil
import subprocess

import pytest

from cudasan_batch.workers.model.library_filters import EXCLUSIONS
from cudasan_batch.workers.python.library_kernels import hides_own_kernels

ELEMENTWISE = (
    "_ZN2at6native29vectorized_elementwise_kernelILi2ENS0_10AbsFunctorIaEESt5arrayIPcLm2EELb0EEEv"
    "iT0_T1_"
)
#: Names in PyTorch 2.14 and in NVIDIA's libraries for CUDA 13. The longest are cut short.
LIBRARY_KERNELS = [
    ELEMENTWISE,
    "_ZN2at4cuda6philox12unpack_cudnnENS_15PhiloxCudaStateEPlS3_",
    "_ZN14at_cuda_detail3cub6detail11EmptyKernelIvEEvv",
    "_ZN13pytorch_flash27flash_bwd_convert_dq_kernelI23Flash_bwd_kernel_traitsILi128E",
    "_Z39fmha_cutlassF_f32_aligned_64x64_rf_sm50N22PyTorchMemEffAttention15AttentionKernelIf",
    "_ZN43_GLOBAL__N__f71e7945_10_SoftMax_cu_9f978f6320softmax_warp_forwardIdddLi0ELb0E",
    "_ZN8cublasLt8epilogue4impl22globalKernelBgradAB_v1ILi8ELi64EaffEEviiiPKT1_iPT2_ll",
    "_ZN8internal5gemvx6kernelIiiddddLb1ELb0ELb0ELb0ELi5ELb0E18cublasGemvParamsExIi",
    "_Z10dot_kernelIdLi128ELi0E15cublasDotParamsI30cublasGemvTensorStridedBatchedIKdES1_IdEEEvT2_",
    "_ZN7cutlass7Kernel2I48cutlass_80_simt_sgemm_grouped_128x128_8x4_align1EEvNT_6ParamsE",
    "sm90_xmma_gemm_i8i8_i8i32_f32_tn_n_tilesize64x64x64_warpgroupsize1x1x1_execute_split_k_kernel",
    "ampere_h16816gemm_64x64_ldg8_nn",
    # cuBLAS makes such names from a format string.
    "nvjet_sm90_tst_128x256_64x4_2x1_v_bz_coopA_TNT",
    "_ZN5cudnn6fusion13simple_memsetIfEEvPvT_m",
    "_ZN17cutlass__5x_cudnn6KernelI59cutlass_tensorop_h884wgrad_optimized_64x64_32x2_nhwc_align8E",
    "_Z20nchwAddPaddingKernelIaafLb0EL21cudnnKernelDataType_t0EEviiiiiiiiPKT_PT0_iiiiiT1_S6_",
    "_ZN8cusparse12empty_kernelEv",
    "_ZN8cusolver8internal9set_valueIdLl256EEEvT_llPS2_ll",
    "_Z11getrf_pivotI13getrf_params_IdLi32ELi1ELi32ELi32ELi1EEEviiiPviPliPNT_9data_typeEPjS7_S6_",
    "_Z13gen_sequencedI17curandStateXORWOWjdXadL_Z14curand_poissonPS0_dEE10rng_configIS0_L14curandO"
    "rdering101EEEvPT_PT0_mmT1_",
    "_Z11regular_fftILj416E3EPTIJLj8ELj13EEE",
    "_Z21ncclDevKernel_Generic24ncclDevKernelArgsStorageILm4096EE",
]
USERS_KERNELS = [
    # Triton, TorchInductor, CuPy, Warp and CuTe DSL do not mangle.
    "softmax",
    "gemm_kernel",
    "cutlass_matmul",
    "cudnn_like",
    "cublas_gemm",
    "nvjet_like_128x128",
    "sm90_xmma_gemm",
    "ampere_sgemm_128x64_nn",
    "vectorized_elementwise_kernel",
    "triton_poi_fused_native_layer_norm_0",
    "cupy_add__float32_float32_float32",
    "cusparse_spmv_1a2b3c4d_cuda_kernel_forward",
    "kernel_cutlass_gemm_kernel_0",
    # C++ kernels that share a name with a library's, or take its public types.
    "_Z10dot_kernelIfLi128EEvPKT_S2_PS0_",
    "_Z10cudnn_likePf21cudnnNanPropagation_t",
    "_Z4gemmIfEv17cublasOperation_tPT_",
    "_Z13gen_sequencedI17curandStateXORWOWEvPT_Pf",
    "_Z10vector_fftILj64EEvP6float2",
    "_Z20softmax_warp_forwardIfLi6EEvPT_",
    "_ZN10cudnn_like4convEPf",
    "_ZN8internal6kernelIfEEvPT_",
    "_ZN4mine2at6native6kernelEPf",
    "_Z6kernelIN2at6native10AbsFunctorIfEEEvT_",
    # Open templates that NVRTC can instantiate.
    "_ZN3cub17CUB_200800_SM_90018DeviceReduceKernelIPfEEvT_",
    "_ZN6thrust8cuda_cub4core13_kernel_agentIiEEvT_",
    "_ZN7cutlass6KernelINS_4gemm6kernel4GemmIfEEEEvNT_6ParamsE",
    "_ZN7cutlass7Kernel2I55cutlass_tensorop_f16_s16816gemm_f16_128x128_32x3_tt_align8EEvNT_6ParamsE",
    "_ZN7cutlass13device_kernelI40cutlass3x_sm90_tensorop_gemm_f16_f16_f32EEvNT_6ParamsE",
    # Numba's, from the modules __main__, cusparse and cudnn.ops.
    "_ZN8__main__7softmaxB2v1B14cw51cXTLSUwv1sE5ArrayIfLi1E1C7mutable7alignedE",
    "_ZN8cusparse4spmvB2v1B14cw51cXTLSUwv1sE5ArrayIfLi1E1C7mutable7alignedE",
    "_ZN5cudnn3ops4convB3v12B14cw51cXTLSUwv1sE5ArrayIfLi1E1C7mutable7alignedE",
]

#: Passes a kernel's name on, as the host code that nvcc generates does.
REGISTERS_KERNEL = f'extern "C" const char* kernel_name() {{ return "{ELEMENTWISE}"; }}'
USES_HOST_FUNCTIONS = """
#include <typeinfo>
namespace at::native { void add(float*); void defined_here() {} }
template <void (*function)(float*)> struct Operator {};
const char* run(float* data) {
  at::native::add(data);
  return typeid(Operator<&at::native::add>).name();
}
"""
CUDA_EXTENSION = """
namespace at::native {
template <int width> __global__ void vectorized_elementwise_kernel(float* p) { *p = width; }
__device__ __noinline__ float twice(float x) { return 2 * x; }
void add(float*);
}
__global__ void own_kernel(float* p) { *p = at::native::twice(*p); }
void run(float* p) {
  at::native::add(p);
  KERNEL<<<1, 1>>>(p);
}
"""


def is_skipped(symbol):
    return any(re.search(each.removeprefix("regex="), symbol) for each in EXCLUSIONS)


def build(path, source="int unused;", *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-xc++", "-", "-xnone", "-o", path, *flags]
    subprocess.run(command, input=source, text=True, check=True)
    return str(path)


def linking_to(library):
    return "-Wl,--no-as-needed", f"-L{library.parent}", f"-l:{library.name}"


@pytest.fixture(scope="module")
def with_kernel(tmp_path_factory):
    """Copies a library that holds one of PyTorch's kernels to a given path."""
    built = build(tmp_path_factory.mktemp("built") / "library.so", REGISTERS_KERNEL, "-s")

    def copy_to(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        return str(shutil.copy(built, path))

    return copy_to


def record_wheel(site, name, files, origin=None):
    metadata = site / f"{name}-1.0.dist-info"
    metadata.mkdir()
    (metadata / "RECORD").write_text("".join(f"{file},sha256=0,1\n" for file in files))
    if origin:
        (metadata / "direct_url.json").write_text(json.dumps({"url": "file:///x", origin: {}}))


@pytest.mark.parametrize("symbol", LIBRARY_KERNELS)
def test_a_librarys_kernel_is_skipped(symbol):
    assert is_skipped(symbol)


@pytest.mark.parametrize("symbol", USERS_KERNELS)
def test_a_users_kernel_is_checked(symbol):
    assert not is_skipped(symbol)
    assert not is_skipped(f"my_{symbol}")


def test_each_exclusion_is_an_anchored_regex_that_some_library_needs():
    for exclusion in EXCLUSIONS:
        assert exclusion.startswith("regex=^")
        assert any(re.search(exclusion.removeprefix("regex="), each) for each in LIBRARY_KERNELS)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize(
    ("kernel", "flags", "is_hidden"),
    [
        ("at::native::vectorized_elementwise_kernel<4>", ["-Xfatbin=-compress-all"], True),
        ("own_kernel", ["--no-compress"], False),
    ],
)
def test_a_stripped_cuda_extension_counts_if_it_instantiates_pytorchs_kernel(
    tmp_path, kernel, flags, is_hidden
):
    source = tmp_path / "extension.cu"
    source.write_text(CUDA_EXTENSION.replace("KERNEL", kernel))
    library = tmp_path / "extension.so"
    options = ["-shared", "-Xcompiler=-fPIC", "-Xlinker=-s", "-cudart=none", *flags]
    subprocess.run(["nvcc", *options, source, "-o", library], check=True)
    assert b"_ZN2at6native" in library.read_bytes()
    assert hides_own_kernels([str(library)], str(tmp_path)) is is_hidden


def test_pytorchs_host_functions_do_not_count(tmp_path):
    library = build(tmp_path / "extension.so", USES_HOST_FUNCTIONS, "-g")
    assert not hides_own_kernels([library], str(tmp_path))


def test_a_rebuilt_library_is_read_again(tmp_path, with_kernel):
    library = build(tmp_path / "extension.so")
    assert not hides_own_kernels([library], str(tmp_path))
    with_kernel(tmp_path / "extension.so")
    assert hides_own_kernels([library], str(tmp_path))


def test_a_library_that_an_extension_links_to_counts(tmp_path, with_kernel):
    kernels = tmp_path / "lib/libkernels.so"
    build(kernels)
    extension = build(tmp_path / "extension.so", "", *linking_to(kernels), "-Wl,-rpath,$ORIGIN/lib")
    assert not hides_own_kernels([extension], str(tmp_path))
    with_kernel(kernels)
    assert hides_own_kernels([extension], str(tmp_path))


def test_a_needed_library_is_in_doubt_until_it_is_found(tmp_path):
    helper = tmp_path / "lib/libhelper.so"
    build(helper)
    extension = build(tmp_path / "extension.so", "", *linking_to(helper))
    assert hides_own_kernels([extension], str(tmp_path))
    assert not hides_own_kernels([extension, str(helper)], str(tmp_path))
    assert not hides_own_kernels(["./extension.so"], str(tmp_path), library_path="lib")


@pytest.mark.parametrize(
    ("name", "is_hidden"),
    [("libcuda.so", False), ("libnvidia-ml.so.1", False), ("libmine.so", True)],
)
def test_a_bare_name_is_in_doubt_unless_it_is_nvidias(tmp_path, name, is_hidden):
    assert hides_own_kernels([name], str(tmp_path)) is is_hidden


@pytest.mark.parametrize("content", [None, b"", b"text", b"\x7fELF\x02\x01" + bytes(100)])
def test_a_file_that_cannot_be_read_is_in_doubt(tmp_path, content):
    library = tmp_path / "extension.so"
    if content is not None:
        library.write_bytes(content)
    assert hides_own_kernels([str(library)], str(tmp_path))


@pytest.mark.parametrize(
    ("name", "is_hidden"),
    [
        ("libcublasLt.so.13", False),
        ("libcudnn_ops.so.9", False),
        ("libcusparse-0a1b2c3d.so.12.6", False),
        ("libcudnn_helpers.so", True),
        ("cusparse.cpython-311-x86_64-linux-gnu.so", True),
        ("libnccl.so.2", True),
        ("libtorch_cuda.so", True),
    ],
)
def test_only_a_closed_library_is_known_by_its_name(tmp_path, with_kernel, name, is_hidden):
    assert hides_own_kernels([with_kernel(tmp_path / name)], str(tmp_path)) is is_hidden


@pytest.mark.parametrize(
    ("wheel", "file", "origin", "is_hidden"),
    [
        ("torch", "torch/lib/libtorch_cuda.so", None, False),
        ("torch", "torch/lib/libtorch_cuda.so", "archive_info", False),
        ("torch", "torch/lib/libtorch_cuda.so", "dir_info", True),
        ("torch", "torch/lib/libtorch_cuda.so", "vcs_info", True),
        ("torch_scatter", "torch_scatter/libtorch_scatter.so", None, True),
        ("nvidia_nccl_cu13", "nvidia/nccl/lib/libnccl.so.2", None, False),
    ],
)
def test_pytorch_and_nccl_count_unless_a_ready_made_wheel_installed_them(
    tmp_path, with_kernel, wheel, file, origin, is_hidden
):
    site = tmp_path / ".venv/lib/python3.11/site-packages"
    library = with_kernel(site / file)
    record_wheel(site, wheel, [file], origin)
    assert hides_own_kernels([library], str(tmp_path)) is is_hidden


def test_a_library_that_was_put_beside_pytorchs_counts(tmp_path, with_kernel):
    library = with_kernel(tmp_path / "torch/lib/libtorch_mine.so")
    record_wheel(tmp_path, "torch", ["torch/lib/libtorch_cuda.so"])
    assert hides_own_kernels([library], str(tmp_path))


def test_an_installed_pytorch_counts_in_pytorchs_own_repository(tmp_path, with_kernel):
    library = with_kernel(tmp_path / "site/torch/lib/libtorch_cuda.so")
    record_wheel(tmp_path / "site", "torch", ["torch/lib/libtorch_cuda.so"])
    (tmp_path / "pytorch/aten/src/ATen").mkdir(parents=True)
    assert hides_own_kernels([library], str(tmp_path / "pytorch/test"))
    assert not hides_own_kernels([library], str(tmp_path / "another"))
