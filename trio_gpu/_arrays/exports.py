"""Exporting our arrays to other libraries, ordered after the work that we have queued on them."""

from __future__ import annotations

import contextlib
import threading
import time
from typing import Any

import numpy as np
from numba import cuda

from .._core.blocks import Block
from .._core.dependencies import is_held
from .._core.device_state import DeviceState
from .._core.stream_state import StreamState
from . import dlpack, dtypes
from .layout import Layout
from .libraries import DEFAULT_STREAM

#: In place of a stream, asks a DLPack producer to order nothing.
NO_ORDERING = -1


class OwnedMemory:
    """Describes memory to NumPy, and holds the object that keeps that memory valid."""

    def __init__(
        self,
        owner: object,
        address: int,
        shape: tuple[int, ...],
        typestr: str,
        strides: tuple[int, ...] | None = None,
        readonly: bool = False,
    ) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, readonly),
            "shape": shape,
            "strides": strides,
            "typestr": typestr,
        }


def flush(stream: StreamState) -> None:
    """Get all queued work into the CUDA stream, so that another library can wait for it."""
    while not stream.flush():
        # The work waits for a large copy, which advances only while the stream's loop runs. So on
        # that loop's thread, sleeping here would deadlock.
        if stream.thread == threading.get_ident():
            raise RuntimeError(
                "work from launch_nowait is waiting in this context's buffer for an event that "
                "has not reached the device, so no other library can follow it yet: "
                "`await gpu.synchronize()` first"
            )
        time.sleep(1e-3)


def _prepare_export(device: DeviceState, block: object) -> list[StreamState]:
    """Prepare a block for export, and return the streams whose work may still touch it.

    From now on, dropping the block frees it only after other libraries' queued work has ended.
    """
    if isinstance(block, Block):
        block.defer_free_by(device.defer_free)
    streams = [stream for stream in device.streams.copy() if stream.uses(block)]
    for stream in streams:
        flush(stream)
    return streams


def cuda_array_interface(
    device: DeviceState, block: object, address: int, layout: Layout
) -> dict[str, Any]:
    handle = device.backend.export_stream
    if handle is None:
        raise AttributeError("an array of the CPU device has no __cuda_array_interface__")
    users = _prepare_export(device, block)
    if len(users) > 1:
        for user in users:
            user.stream.precede(handle)
    else:
        handle = users[0].stream.handle if users else None
    interface = {
        "version": 3,
        "data": (address if layout.size else 0, False),
        "shape": layout.shape,
        "strides": None,
        "typestr": dtypes.typestr(layout.dtype),
        "stream": handle,
    }
    if layout.dtype.names:
        interface["descr"] = dtypes.descr(layout.dtype)
    return interface


def dlpack_device(device: DeviceState) -> tuple[int, int]:
    return dlpack.CUDA if device.info.kind == "cuda" else dlpack.CPU, device.info.index


def to_dlpack(
    device: DeviceState,
    block: object,
    address: int,
    layout: Layout,
    stream: int | None,
    max_version: tuple[int, int] | None,
) -> Any:
    # NumPy never reads through this array. It only builds the capsule, with a deleter that is
    # safe on any thread. We then correct the device in it, and a type that NumPy does not know.
    code = dlpack.code_of_extension(layout.dtype) if dtypes.is_extension(layout.dtype) else None
    typestr = layout.dtype.str if code is None else f"<u{layout.itemsize}"
    unread = np.asarray(OwnedMemory(block, address, layout.shape, typestr))
    capsule = unread.__dlpack__(max_version=max_version)
    tensor, _ = dlpack.open_capsule(capsule)
    if code is not None:
        tensor.code = code
    tensor.device_type, tensor.device_id = dlpack_device(device)
    if not layout.size:
        tensor.data = 0  # as DLPack asks

    on_cpu = device.backend.export_stream is None
    if on_cpu and stream != NO_ORDERING and device.would_deadlock():
        _refuse_if_held(device, block)
    users = _prepare_export(device, block)
    if stream == NO_ORDERING:
        return capsule
    if not on_cpu:
        stream = int(stream or DEFAULT_STREAM)
        for shared in device.shared_streams.copy():
            if shared.stream.handle == stream:
                # The consumer is on one of our own streams. Treat its launch like any other on that
                # context, which is not ordered after other contexts' work.
                shared.retain(block)
                return capsule
    for user in users:
        user.stream.precede(stream)
    return capsule


def _refuse_if_held(device: DeviceState, block: object) -> None:
    streams = device.streams.copy()
    if is_held([b for stream in streams if stream.uses(block) for b in stream.buffers()], streams):
        raise RuntimeError(
            "on the CPU device an export waits for the work queued on the array, which is "
            "held: export it after the hold"
        )


def numba_item_type(dtype: np.dtype[Any]) -> Any:
    from numba.cuda.core.errors import NumbaError
    from numba.cuda.np.numpy_support import from_dtype

    name = dtypes.stands_for(dtype)
    if name is None:
        with contextlib.suppress(NumbaError, NotImplementedError):
            return from_dtype(dtype)
    raise TypeError(f"numba kernels cannot take dtype {name or dtype}: convert it first")


def numba_array_type(dtype: np.dtype[Any], ndim: int, order: str, readonly: bool) -> Any:
    return cuda.types.Array(numba_item_type(dtype), ndim, order, readonly=readonly)
