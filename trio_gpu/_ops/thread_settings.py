"""What PyTorch and CuPy keep for each thread, set up for one `run_sync` call and then put back.

Later calls use the same thread, and each is to start from the libraries' defaults.

This is on the path of every call, which should cost little more than its thread does. So it is made
of plain functions: a stack of context managers took as long as all that they did.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from .._runtime.stream import Stream

T = TypeVar("T")


def _imported(name: str) -> Any:
    """Return a module if it is fully imported. Another thread may be importing it for seconds."""
    module = sys.modules.get(name)
    return None if getattr(getattr(module, "__spec__", None), "_initializing", False) else module


def _default_device_mode(torch: Any) -> Any:
    # `get_default_device` cannot tell "cpu" from no choice at all, and may start CUDA.
    return torch._GLOBAL_DEVICE_CONTEXT.__dict__.get("device_context")


def _has_defaults(torch: Any) -> bool:
    dtype = torch.get_autocast_dtype
    torch.autocast_increment_nesting()  # the depth can be read only by changing it
    return bool(
        torch.autocast_decrement_nesting() == 0
        and not (torch._C._is_any_autocast_enabled() or torch._C._len_torch_function_stack())
        and dtype("cpu") is torch.bfloat16
        and dtype("cuda") is torch.float16
        and torch.is_autocast_cache_enabled()
        and torch.is_grad_enabled()
        and _default_device_mode(torch) is None
    )


def _close_modes(torch: Any) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()


def _restore_defaults(torch: Any) -> None:
    torch.set_grad_enabled(True)
    for device_type, dtype in (("cpu", torch.bfloat16), ("cuda", torch.float16)):
        torch.set_autocast_enabled(device_type, False)
        torch.set_autocast_dtype(device_type, dtype)
    torch.set_autocast_cache_enabled(True)
    # Only leaving the last `with autocast` block clears its cache.
    while torch.autocast_increment_nesting() < 1:
        pass
    while torch.autocast_decrement_nesting() > 0:
        pass
    torch.clear_autocast_cache()  # it holds cast copies of weights, which may since have changed
    _close_modes(torch)
    if (chosen := _default_device_mode(torch)) is not None:
        # `set_default_device(None)` expects that mode to be on the stack, and puts back any modes
        # that it had displaced.
        torch._C._push_on_torch_function_stack(chosen)
        torch.set_default_device(None)
        _close_modes(torch)


# Our streams last as long as the process, so each library's object for one is made only once.
# In place of a handle, None stands for the library's default stream.


@functools.cache
def _torch_stream(torch: Any, handle: int | None, index: int) -> tuple[int, int, int]:
    """As `torch._C` names streams."""
    cuda = torch.cuda
    made = cuda.default_stream(index) if handle is None else cuda.ExternalStream(handle, index)
    return made.stream_id, made.device_index, made.device_type


@functools.cache
def _starts_cuda(torch: Any) -> bool:
    if available := bool(torch.cuda.is_available()):
        torch.cuda.init()
    return available


class _Exported(NamedTuple):
    """A stream, in the protocol by which libraries take each other's."""

    handle: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


@functools.cache
def _cupy_stream(cupy: Any, handle: int | None, index: int) -> Any:
    if handle is None:
        return cupy.cuda.Stream.null
    if hasattr(cupy.cuda.Stream, "from_external"):
        return cupy.cuda.Stream.from_external(_Exported(handle))
    return cupy.cuda.ExternalStream(handle, index)


def move_libraries(stream: Stream, earlier: int | None) -> None:
    """After the stream's handle has changed, move this thread's libraries from the earlier one."""
    torch = _imported("torch")
    cupy = _imported("cupy")
    index = stream.device.info.index
    uses_cuda = torch is not None and torch.cuda.is_initialized()
    if uses_cuda and torch._C._cuda_getCurrentRawStream(index) == earlier:
        torch._C._cuda_setStream(*_torch_stream(torch, stream.handle, index))
    if cupy is not None and cupy.cuda.get_current_stream(index).ptr == earlier:
        _cupy_stream(cupy, stream.handle, index).use()


def _use_stream(stream: Stream, handle: int | None) -> None:
    """Put the libraries that have been imported on the stream's device, and on that handle."""
    stream.device.backend.make_current()
    index = stream.device.info.index
    torch = _imported("torch")
    if (
        torch is not None
        and _starts_cuda(torch)
        and torch._C._cuda_getCurrentRawStream(index) != (handle or 0)
    ):
        torch._C._cuda_setStream(*_torch_stream(torch, handle, index))
    cupy = _imported("cupy")
    if cupy is not None and cupy.cuda.get_current_stream(index).ptr != (handle or 0):
        _cupy_stream(cupy, handle, index).use()


def call_on_stream(stream: Stream, fn: Callable[..., T], args: Sequence[object]) -> T:
    handle, uses_our_stream = stream.handle, stream.external.for_libraries
    if handle is not None:
        _use_stream(stream, handle if uses_our_stream else None)
    torch = _imported("torch")
    try:
        if torch is None:
            return fn(*args)
        # `torch.inference_mode` is a wrapper around this class, and takes several times as long.
        with torch._C._InferenceMode(False):  # which turns grad mode on too
            return fn(*args)
    finally:
        if handle is not None and uses_our_stream:
            _use_stream(stream, None)  # the thread's next call may be for another device
        # The function may have been the first to import it. Before 2.4, it lacks these calls.
        torch = _imported("torch")
        is_recent = hasattr(torch, "get_autocast_dtype")
        if is_recent and hasattr(torch, "set_default_device") and not _has_defaults(torch):
            _restore_defaults(torch)
