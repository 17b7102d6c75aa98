import os

import cupy  # noqa: F401


def test_reads_badly():
    os.write(int(os.environ["STANDIN_FD"]), b"@cuda now memcheck.global_read\n")
