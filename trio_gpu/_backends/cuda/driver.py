"""Starting the driver, and checking what it returns."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import Any

from cuda.bindings import driver as cu

from ..._errors import GpuMemoryError, NoGpuError
from ..interface import DeviceFault

NOT_READY = cu.CUresult.CUDA_ERROR_NOT_READY
OUT_OF_MEMORY = cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY
_NON_BLOCKING = cu.CUstream_flags.CU_STREAM_NON_BLOCKING
_RELAXED = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
_NO_DEVICE = (cu.CUresult.CUDA_ERROR_NO_DEVICE, cu.CUresult.CUDA_ERROR_STUB_LIBRARY)
#: Where the driver looks for MPS, unless the environment names another folder.
_MPS_CONTROL = "/tmp/nvidia-mps/control"
#: The errors after which, as `cuda.h` says, all further work in the context fails.
STICKY = frozenset(
    {
        "ASSERT",
        "CONTAINED",
        "EXTERNAL_DEVICE",
        "HARDWARE_STACK_ERROR",
        "ILLEGAL_ADDRESS",
        "ILLEGAL_INSTRUCTION",
        "INVALID_ADDRESS_SPACE",
        "INVALID_PC",
        "LAUNCH_FAILED",
        "LAUNCH_TIMEOUT",
        "MISALIGNED_ADDRESS",
        "MPS_CLIENT_TERMINATED",
        "TENSOR_MEMORY_LEAK",
        # It does not say so of these, but they too mean that the GPU or the context is gone.
        "CONTEXT_IS_DESTROYED",
        "DEINITIALIZED",
        "ECC_UNCORRECTABLE",
        "NVLINK_UNCORRECTABLE",
        "UNKNOWN",
    }
)


class DriverError(RuntimeError):
    """The driver refused a call. The device is unharmed."""

    def __init__(self, call: str, result: Any) -> None:
        super().__init__(f"{call} failed with {result.name}")
        self.result = result


def _is_under_mps() -> bool:
    """Whether CUDA's Multi-Process Service is in use.

    Its clients share one set of channels, so asking for more would take them from other processes.
    """
    return any(name.startswith("CUDA_MPS_") for name in os.environ) or os.path.exists(_MPS_CONTROL)


@contextlib.contextmanager
def _many_channels() -> Iterator[None]:
    """Ask CUDA for 32 hardware channels while it starts, unless the user has chosen a number.

    Streams that share a channel wait for each other. With the default number, four stalled streams
    can block all the rest.
    """
    name = "CUDA_DEVICE_MAX_CONNECTIONS"
    ours = name not in os.environ and not _is_under_mps()
    if ours:
        os.environ[name] = "32"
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
    """Make a driver call that does not depend on a context, and raise if it fails."""
    result, *values = function(*args)
    if result:
        raise DriverError(function.__name__, result)
    return values[0] if values else None


def no_memory(what: str) -> GpuMemoryError:
    return GpuMemoryError(
        f"the GPU has no memory left for {what}: drop some arrays, or have other libraries give "
        "back what they cache, as `torch.cuda.empty_cache()` does"
    )


class Context:
    """A GPU's primary context, which numba, PyTorch and CuPy use too."""

    def __init__(self, index: int) -> None:
        self.index = index
        with _many_channels():
            self.handle = plain(cu.cuDevicePrimaryCtxRetain, index)
        #: No kernel runs on this stream. So if querying it fails, the device has faulted, and has
        #: not merely refused a call.
        with self.attached():
            self.spare_stream = plain(cu.cuStreamCreate, _NON_BLOCKING)
        self._placeholders: list[int] = []

    @contextlib.contextmanager
    def attached(self, *, relaxed: bool = True) -> Iterator[None]:
        """Make it current, and afterwards leave the thread as it was.

        While another thread captures a graph in CUDA's global mode, many calls fail and spoil the
        capture, unless their own thread's mode is `relaxed`.
        """
        (not_pushed,) = cu.cuCtxPushCurrent(self.handle)  # on failure, later calls report it
        mode = cu.cuThreadExchangeStreamCaptureMode(_RELAXED)[1] if relaxed else None
        try:
            yield
        finally:
            if mode is not None:
                cu.cuThreadExchangeStreamCaptureMode(mode)
            if not not_pushed:
                cu.cuCtxPopCurrent()

    def call(self, function: Callable[..., Any], *args: Any, making: str = "this") -> Any:
        """`making` says what the call needs memory for."""
        with self.attached():
            result, *values = function(*args)
        if result:
            self.check()
            if result == OUT_OF_MEMORY:
                raise no_memory(making)
            raise DriverError(function.__name__, result)
        return values[0] if len(values) == 1 else values

    def check(self) -> None:
        """Raise if the GPU has faulted, whoever caused it."""
        with self.attached():
            (result,) = cu.cuStreamQuery(self.spare_stream)
        if result.name.removeprefix("CUDA_ERROR_") in STICKY:
            raise DeviceFault(f"{result.name}; CUDA cannot be used again in this process")

    def attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(plain(cu.cuDeviceGetAttribute, attribute, self.index))

    def new_stream(self, priority: int = 0, kind: Any = _NON_BLOCKING) -> int:
        return int(self.call(cu.cuStreamCreateWithPriority, kind, priority, making="a stream"))

    def keep_room_for_streams(self, count: int) -> None:
        """Create spare streams, which `new_blocking_stream` destroys to make room for its own.

        Creating a stream may wait for every running kernel, but not just after one was destroyed.
        """
        with contextlib.suppress(GpuMemoryError):
            self._placeholders.extend(self.new_stream() for _ in range(count))

    def new_blocking_stream(self, priority: int) -> int:
        """Create a stream that synchronizes with the default stream.

        The two then wait for each other, so we make none before it is needed.
        """
        with contextlib.suppress(IndexError):
            self.call(cu.cuStreamDestroy, self._placeholders.pop())
        return self.new_stream(priority, cu.CUstream_flags.CU_STREAM_DEFAULT)

    def new_event(self, timing: bool) -> int:
        flags = cu.CUevent_flags
        chosen = flags.CU_EVENT_DEFAULT if timing else flags.CU_EVENT_DISABLE_TIMING
        return int(self.call(cu.cuEventCreate, chosen, making="an event"))
