"""What PyTorch and CuPy keep for each thread, set up for one `run_sync` call and then put back.

Threads are reused, by our later calls and by the user's own `trio.to_thread` calls. So each call
starts from the libraries' defaults, and leaves the thread as it found it.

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


class _TorchSettings(NamedTuple):
    grad: bool
    #: For the CPU and for CUDA: whether autocast is on, and to which dtype.
    autocast: tuple[tuple[bool, Any], ...]
    autocast_cache: bool
    #: How many `with autocast` blocks are open. Only leaving the last clears that cache.
    autocast_depth: int
    #: The argument of `set_default_device`.
    device: Any
    #: The other modes that are open, outermost first. `with torch.device(...)` is one.
    modes: tuple[Any, ...]


def _default_device_mode(torch: Any) -> Any:
    # `get_default_device` cannot tell "cpu" from no choice at all, and may start CUDA.
    return getattr(torch._GLOBAL_DEVICE_CONTEXT, "device_context", None)


def _get(torch: Any) -> _TorchSettings:
    chosen = _default_device_mode(torch)
    modes: tuple[Any, ...] = ()
    if depth := torch._C._len_torch_function_stack():
        stack = map(torch._C._get_function_stack_at, range(depth))
        modes = tuple(mode for mode in stack if mode is not chosen)
    torch.autocast_increment_nesting()  # the depth can be read only by changing it
    enabled, dtype = torch.is_autocast_enabled, torch.get_autocast_dtype
    return _TorchSettings(
        torch.is_grad_enabled(),
        ((enabled("cpu"), dtype("cpu")), (enabled("cuda"), dtype("cuda"))),
        torch.is_autocast_cache_enabled(),
        torch.autocast_decrement_nesting(),
        chosen and chosen.device,
        modes,
    )


def _close_modes(torch: Any) -> None:
    while torch._C._len_torch_function_stack():
        torch._C._pop_torch_function_stack()


def _change(torch: Any, present: _TorchSettings, wanted: _TorchSettings) -> None:
    if present == wanted:
        return
    torch.set_grad_enabled(wanted.grad)
    for device_type, (enabled, dtype) in zip(("cpu", "cuda"), wanted.autocast, strict=True):
        torch.set_autocast_enabled(device_type, enabled)
        torch.set_autocast_dtype(device_type, dtype)
    torch.set_autocast_cache_enabled(wanted.autocast_cache)
    for _ in range(present.autocast_depth - wanted.autocast_depth):
        torch.autocast_decrement_nesting()
    for _ in range(wanted.autocast_depth - present.autocast_depth):
        torch.autocast_increment_nesting()
    torch.clear_autocast_cache()  # it holds cast copies of weights, which may since have changed
    _close_modes(torch)
    if (chosen := _default_device_mode(torch)) is not None:
        # Ending it expects to find it open, and reopens any that it had displaced.
        torch._C._push_on_torch_function_stack(chosen)
        torch.set_default_device(None)
        _close_modes(torch)
    torch.set_default_device(wanted.device)
    for mode in wanted.modes:
        torch._C._push_on_torch_function_stack(mode)


@functools.cache
def _defaults(torch: Any) -> _TorchSettings:
    return _TorchSettings(
        True, ((False, torch.bfloat16), (False, torch.float16)), True, 0, None, ()
    )


def _recent_torch() -> Any:
    """PyTorch, if it has been imported and is 2.4 or later. Earlier ones lack these calls."""
    torch = sys.modules.get("torch")
    return torch if hasattr(torch, "get_autocast_dtype") else None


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


def _handle_for_libraries(stream: Stream) -> int | None:
    return stream.handle if stream.loans.for_libraries else None


def move_libraries(stream: Stream, earlier: int | None) -> None:
    """The stream has a new handle. If this thread's libraries have the earlier one, they follow."""
    torch: Any = sys.modules.get("torch")
    cupy: Any = sys.modules.get("cupy")
    index = stream.device.info.index
    uses_cuda = torch is not None and torch.cuda.is_initialized()
    if uses_cuda and torch._C._cuda_getCurrentRawStream(index) == earlier:
        torch._C._cuda_setStream(*_torch_stream(torch, stream.handle, index))
    if cupy is not None and cupy.cuda.get_current_stream(index).ptr == earlier:
        _cupy_stream(cupy, stream.handle, index).use()


def call_on_stream(stream: Stream, fn: Callable[..., T], args: Sequence[object]) -> T:
    """Call it on the stream that whichever of the two libraries has been imported is to use."""
    with stream.device.backend.attached():
        found = None
        if (torch := _recent_torch()) is not None:
            found = _get(torch)
            _change(torch, found, _defaults(torch))
        try:
            return _call_in_torch(stream, fn, args)
        finally:
            # The function may have been the first to import it.
            if hasattr(torch := _recent_torch(), "set_default_device"):
                _change(torch, _get(torch), found or _defaults(torch))


def _call_in_torch(stream: Stream, fn: Callable[..., T], args: Sequence[object]) -> T:
    """It uses what `inference_mode` and `torch.cuda.stream` do: they take several times as long."""
    torch: Any = sys.modules.get("torch")
    if torch is None:
        return _call_in_cupy(stream, fn, args)
    index, native = stream.device.info.index, torch._C
    with native._InferenceMode(False):  # which turns grad mode on too
        if stream.handle is None or not _starts_cuda(torch):
            return _call_in_cupy(stream, fn, args)
        # Our context is current, and so our device is. Setting a stream makes it so again.
        found = native._cuda_getCurrentStream(index)
        native._cuda_setStream(*_torch_stream(torch, _handle_for_libraries(stream), index))
        try:
            return _call_in_cupy(stream, fn, args)
        finally:
            native._cuda_setStream(*found)


def _call_in_cupy(stream: Stream, fn: Callable[..., T], args: Sequence[object]) -> T:
    cupy: Any = sys.modules.get("cupy")
    if cupy is None or stream.handle is None:
        return fn(*args)
    index = stream.device.info.index
    with cupy.cuda.Device(index), _cupy_stream(cupy, _handle_for_libraries(stream), index):
        return fn(*args)
