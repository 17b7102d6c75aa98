"""Prints the UUID of the first GPU that CUDA sees. It is run by path, and makes no context."""

import ctypes
import sys
import uuid


def main() -> int:
    driver = ctypes.CDLL("libcuda.so.1")
    identifier = ctypes.create_string_buffer(16)
    status = driver.cuInit(0) or driver.cuDeviceGetUuid(identifier, 0)
    if not status:
        print(f"GPU-{uuid.UUID(bytes=identifier.raw)}")
    return int(bool(status))


if __name__ == "__main__":
    sys.exit(main())
