"""The example project with planted defects, for the tests on a real GPU."""

import subprocess
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "planted"
#: One of its tests hangs.
SWEEP = ["--tool", "all", "--timeout", "6"]


def build_example(source, build):
    for arguments in [
        ["-S", source, "-B", build, "-DCMAKE_CUDA_ARCHITECTURES=native"],
        ["--build", build, "-j"],
    ]:
        subprocess.run(["cmake", *arguments], check=True)
    return build
