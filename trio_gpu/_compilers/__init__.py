"""From a user's kernel to a `LaunchPlan`. Each library of kernels has a `Kernel` class here."""

from __future__ import annotations

from importlib import import_module
from typing import NamedTuple

from .._core.device_state import DeviceState
from .interface import Kernel
from .numba_cuda import NumbaKernel
from .releases import ReleaseCheck


class _Library(NamedTuple):
    #: Our module for this library, which has its own `kernel_for`. It is imported on first use,
    #: because it imports the library.
    module: str
    #: The first release whose launches we know. See `releases` for later ones.
    oldest: tuple[int, int]


#: Keyed by the package that defines the class of the library's kernels.
_LIBRARIES = {
    "numba_cuda_mlir": _Library(".numba_mlir", (0, 6)),
    "triton": _Library(".triton_jit", (3, 5)),
    "cupy": _Library(".cupy_raw", (14, 0)),
    "cuda.core": _Library(".cuda_core", (1, 0)),
}


def kernel_for(device: DeviceState, kernel: object) -> Kernel:
    """The device's record of a user's kernel, made at first sight. Anything else is a TypeError."""
    try:
        known: Kernel = device.kernels[kernel]
    except (KeyError, TypeError):
        new = _new_kernel(device, kernel)
        known = device.kernels.setdefault(kernel, new) or new
    return known


def _new_kernel(device: DeviceState, kernel: object) -> Kernel:
    for package, library in _LIBRARIES.items():
        if any(f"{base.__module__}.".startswith(f"{package}.") for base in type(kernel).__mro__):
            with ReleaseCheck(package) as release:
                release.require(library.oldest)
                new: Kernel = import_module(library.module, __name__).kernel_for(device, kernel)
                return new
    return NumbaKernel(device, kernel)
