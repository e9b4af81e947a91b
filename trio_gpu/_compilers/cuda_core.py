"""cuda.core's `Kernel`: CUDA C++, PTX or a cubin, which the user has compiled."""

from __future__ import annotations

from typing import Any

from cuda import core

from .._backends.cuda.driver import DriverError
from .._core.device_state import DeviceState
from .c_abi import CKernel
from .interface import Kernel
from .releases import ReleaseCheck


def kernel_for(device: DeviceState, kernel: object) -> Kernel:
    if not isinstance(kernel, core.Kernel):
        raise TypeError(
            f"cuda.core's {type(kernel).__name__} is not a kernel: pass what "
            '`program.compile("cubin").get_kernel(name)` returns'
        )
    return CoreKernel(device, kernel)


class CoreKernel(CKernel):
    release_check = ReleaseCheck("cuda.core")

    def __init__(self, device: DeviceState, kernel: Any) -> None:
        # Only the driver knows its name, and is asked when the kernel is loaded.
        super().__init__(device, "this cuda.core kernel", "cuda.core")
        self._kernel = kernel

    def _load_function(self) -> Any:
        backend: Any = self.device.backend
        try:
            return backend.load_kernel(int(self._kernel.handle))
        except DriverError as error:
            if error.result.name != "CUDA_ERROR_NO_BINARY_FOR_GPU":
                raise
            arch = "sm_{}{}".format(*backend.compute_capability)
            raise ValueError(
                f"{self.name} was compiled for another card than {backend.info.name}: compile it "
                f'again with `ProgramOptions(arch="{arch}")`'
            ) from error
