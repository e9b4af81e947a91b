"""Starting the driver, and checking what it returns."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver as cu

from ..._errors import NoGpuError
from ..interface import DeviceFault

NOT_READY = cu.CUresult.CUDA_ERROR_NOT_READY
_WRONG_CONTEXT = (cu.CUresult.CUDA_ERROR_INVALID_CONTEXT, cu.CUresult.CUDA_ERROR_INVALID_HANDLE)
_NO_DEVICE = (cu.CUresult.CUDA_ERROR_NO_DEVICE, cu.CUresult.CUDA_ERROR_STUB_LIBRARY)


class DriverError(RuntimeError):
    """The driver refused a call. The device is unharmed."""

    def __init__(self, call: str, result: Any) -> None:
        super().__init__(f"{call} failed with {result.name}")
        self.result = result


@contextlib.contextmanager
def _many_channels() -> Iterator[None]:
    """Streams that share a hardware channel wait for each other. By default, four can block all."""
    name = "CUDA_DEVICE_MAX_CONNECTIONS"
    ours = name not in os.environ
    os.environ.setdefault(name, "32")
    try:
        yield
    finally:
        if ours:
            os.environ.pop(name, None)


def _start() -> Any | None:
    """cuInit's result, or None if there is no driver."""
    try:
        with _many_channels():
            return cu.cuInit(0)[0]
    except (RuntimeError, OSError):
        return None


def sees_a_gpu() -> bool:
    result = _start()
    return result is not None and result not in _NO_DEVICE


def device_names() -> list[str]:
    result = _start()
    if result is None:
        raise NoGpuError(
            "the NVIDIA driver (libcuda.so.1) was not found. Install it, start the container with "
            "--gpus all, or use device='cpu'."
        )
    if result in _NO_DEVICE:
        raise NoGpuError(
            "the NVIDIA driver sees no GPU. Check nvidia-smi and CUDA_VISIBLE_DEVICES, or use "
            "device='cpu'."
        )
    if result == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise NoGpuError(
            "this process was forked from one that had opened the GPU, and CUDA does not survive "
            "a fork. Start it with multiprocessing's 'spawn' or 'forkserver' method."
        )
    if result:
        raise NoGpuError(f"the NVIDIA driver failed to start ({result.name}). Check nvidia-smi.")
    names = (plain(cu.cuDeviceGetName, 128, i) for i in range(plain(cu.cuDeviceGetCount)))
    return [name.partition(b"\0")[0].decode() for name in names]


def version() -> tuple[int, int]:
    """The newest CUDA that the driver supports."""
    number = plain(cu.cuDriverGetVersion)
    return number // 1000, number % 1000 // 10


def plain(function: Callable[..., Any], *args: Any) -> Any:
    """Make a call that no fault can affect."""
    result, *values = function(*args)
    if result:
        raise DriverError(function.__name__, result)
    return values[0] if values else None


class Context:
    """A GPU's primary context, which numba, PyTorch and CuPy use too."""

    def __init__(self, index: int) -> None:
        self.index = index
        with _many_channels():
            self.handle = plain(cu.cuDevicePrimaryCtxRetain, index)
        self.attach()
        #: Stays free of kernels, so asking about it tells a fault from a refusal.
        self.spare_stream = self.new_stream()
        self._events: list[Any] = []

    def attach(self) -> None:
        plain(cu.cuCtxSetCurrent, self.handle)

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        result, *values = function(*args)
        if result in _WRONG_CONTEXT:
            # A new thread has no context, and other code may have made another one current.
            self.attach()
            result, *values = function(*args)
        if result:
            self.check()
            raise DriverError(function.__name__, result)
        return values[0] if len(values) == 1 else values

    def check(self) -> None:
        """Raise if the GPU has faulted, whoever caused it."""
        self.attach()
        (result,) = cu.cuStreamQuery(self.spare_stream)
        if result and result != NOT_READY:
            raise DeviceFault(f"{result.name}; CUDA cannot be used again in this process")

    def attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(plain(cu.cuDeviceGetAttribute, attribute, self.index))

    def new_stream(self) -> Any:
        return plain(cu.cuStreamCreate, cu.CUstream_flags.CU_STREAM_NON_BLOCKING)

    def record(self, stream: Any) -> Any:
        """A pooled event, recorded on the stream."""
        try:
            event = self._events.pop()
        except IndexError:
            self.attach()
            event = self.call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
        if cu.cuEventRecord(event, stream)[0]:
            self.call(cu.cuEventRecord, event, stream)
        return event

    def recycle(self, event: Any) -> None:
        self._events.append(event)

    def order(self, earlier: Any, later: Any) -> None:
        """Make one stream wait for what another has now."""
        event = self.record(earlier)
        if cu.cuStreamWaitEvent(later, event, 0)[0]:
            self.call(cu.cuStreamWaitEvent, later, event, 0)
        self._events.append(event)  # the wait has taken its own copy of the event's state
