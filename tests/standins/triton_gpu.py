"""Lets real Triton compile for an H100 without one. A launch is recorded, and runs nothing."""

import threading
from types import SimpleNamespace

from triton.backends.compiler import GPUTarget


class Pointer:
    """Triton takes this for a tensor."""

    def __init__(self, dtype):
        self.dtype = dtype

    def data_ptr(self):
        return 0


class Driver:
    """Takes the place of Triton's driver, through which it makes all of its CUDA calls."""

    def __init__(self):
        #: The binary of each kernel that was launched.
        self.launches = []
        self.calling_threads = set()
        self.utils = SimpleNamespace(
            get_device_properties=lambda device: {"max_shared_mem": 232_448},
            load_binary=lambda name, binary, shared, device: (None, binary, 0, 0, 1024),
        )

    def get_current_device(self):
        self.calling_threads.add(threading.current_thread())
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        self.get_current_device()
        return GPUTarget("cuda", 90, 32)

    def launcher_cls(self, source, metadata):
        return lambda x, y, z, stream, binary, *rest: self.launches.append(binary)


class Tensor:
    """A contiguous tensor of PyTorch's, as far as Triton and the start-up hook look at one."""

    dtype = "torch.float32"

    def __init__(self, address, length):
        self.shape = (length,)
        self.data_ptr = lambda: address
        self.element_size = lambda: 4
        self.stride = lambda: (1,)
        storage = SimpleNamespace(data_ptr=self.data_ptr, nbytes=lambda: 4 * length)
        self.untyped_storage = lambda: storage


def use_real_launcher(on_launch):
    """Have this process launch through Triton's own launcher, down to its call into C."""
    import triton
    from triton.backends.nvidia import driver as nvidia

    driver = Driver()
    driver.launcher_cls = nvidia.CudaLauncher
    driver.utils.launch = lambda *arguments: on_launch()
    driver.utils.unload_module = lambda module: None
    nvidia.annotate_arguments = nvidia.make_kernel_signature = list
    triton.runtime.driver.set_active(driver)
    # The real key reads all of Triton's files.
    triton.runtime.cache.triton_key = lambda: "release"
