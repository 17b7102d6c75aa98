"""The kernels of NVIDIA's libraries and of PyTorch, which racecheck and synccheck can skip.

The sanitizer skips a kernel by its mangled name alone. A library kernel that stays checked only
costs time, but a skipped kernel of the project's hides defects. So a pattern needs a library's own
namespace, one of its private types, or a whole generated name, and never just a telling word.
"""

import re

#: Each namespace as it is mangled: every part of it follows its own length.
_NAMESPACES = (
    "2at6native",
    "2at4cuda",
    "14at_cuda_detail",  # PyTorch's own copy of CUB.
    "13pytorch_flash",
    "8cublasLt",
    "8internal5gemvx",
    "5cudnn",
    r"\d+(?:cutlass|xmma)__5x_cudnn",  # cuDNN's own copies of these libraries.
    "8cusparse",
    "8cusolver",
)
#: Many library kernels are global templates with common names, such as `dot_kernel`.
#: These types of their parameters are in no public header.
_PRIVATE_TYPES = (
    r"cublas(?:Gemv|Gemmk1|GemmSmallN|Trsm|TrsmBatch|Trmm2?|Syherk|Syhemm|Geam|Transpose|Dot"
    r"|Nrm2|T[rpb][ms]v(?:Tile)?)Params(?:Ex)?I",
    r"cudnn(?:KernelDataType|GenericOp)_t",
    r"persist_[fb]p_argsI",
    r"(?:kernel_conv|conv_kernel_common)_paramsy",
    r"(?:getrf|getrf_wo_pivot|stedc)_params_I",
    r"rng_configI\w+curandOrdering",
    r"PyTorchMemEffAttention",
)
#: Numba mangles a Python module as a namespace, and tags each function with a version.
_NOT_FROM_NUMBA = r"(?!\w*B\dv\d)"

#: How the names start. Python's `re` and the sanitizer's Boost.Regex must read these alike.
PATTERNS = {
    "namespaces": f"_ZN(?:{'|'.join(_NAMESPACES)}){_NOT_FROM_NUMBA}",
    "private types": rf"_Z\d\w{{1,300}}\d(?:{'|'.join(_PRIVATE_TYPES)})",
    "PyTorch's softmax": r"_ZN\d+_GLOBAL__N__\w+_10_SoftMax_cu_\w+softmax_warp_(?:for|back)wardI",
    "cuBLAS's CUTLASS": r"_ZN7cutlass7Kernel2I\d+cutlass_\d\d_(?:simt|tensorop|wmma)_\w+_align\d",
    "cuBLAS's and cuDNN's XMMA": r"sm\d+_xmma_\w+_tilesize\d\w+_execute_\w*kernel",
    "cuBLAS's nvjet": r"nvjet_(?:sm\d+_)?[a-z]+_\d+x\d+_\d+x\d+_\d+x\d+_",
    "cuBLAS on Ampere": r"ampere_\w*[hs]168(?:8|16)gemm_\w+_ldg8_",
    "cuFFT": r"_Z\d+(?:regular|vector|prime)_fft(?:_r2c|_c2r|_factor)?ILj\d+E\w*3EPTI",
    "NCCL": r"_Z\d+nccl(?:Symk)?DevKernel_\w+nccl(?:Symk)?Dev",
}

#: Each is the value of one `--kernel-name-exclude`.
EXCLUSIONS: tuple[str, ...] = tuple(f"regex=^{pattern}" for pattern in PATTERNS.values())

#: A part of the demangled name of every kernel that a pattern matches. A record has only that name.
_DEMANGLED = re.compile(
    r"^(?:void )?(?:at::native|at::cuda|at_cuda_detail|pytorch_flash|cublasLt|internal::gemvx"
    r"|cudnn|\w+__5x_cudnn|cusparse|cusolver)::"
    r"|\bcublas\w+Params|\bcudnn(?:KernelDataType|GenericOp)_t\b|\bpersist_[fb]p_args<"
    r"|\b(?:kernel_conv|conv_kernel_common)_params\b"
    r"|\b(?:getrf|stedc)\w*_params_<|\brng_config<|\bPyTorchMemEffAttention\b"
    r"|::softmax_warp_(?:for|back)ward<|\bcutlass_\d\d_"
    r"|^sm\d+_xmma_\w+_tilesize|^nvjet_\w+x\d+_\d+x|^ampere_\w+_ldg8_"
    r"|\b(?:regular|vector|prime)_fft\w*<|^nccl(?:Symk)?DevKernel_"
)


def may_skip(function: str) -> bool:
    """Tell whether `EXCLUSIONS` may skip the kernel that a record's frame names so."""
    if function.startswith("_Z"):
        return any(re.match(pattern, function) for pattern in PATTERNS.values())
    return bool(_DEMANGLED.search(function))
