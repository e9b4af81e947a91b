"""Making, filling and moving arrays: what may be given as `data` and as `out`."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from .._arrays import foreign, on_host
from .._arrays.device_array import DeviceArray
from .._arrays.layout import Layout, layout_of
from .._arrays.on_host import HostArray
from .._runtime.lane import Lane
from .._runtime.pool import Block
from . import strided, transfer
from .arguments import wrong_device

_BYTE = np.dtype(np.uint8)


async def empty(lane: Lane, layout: Layout) -> DeviceArray:
    memory = lane.scheduler.memory
    block = memory.take_now(layout.nbytes, memory.account) or await transfer.allocate(
        lane, layout.nbytes
    )
    return DeviceArray(lane.host, block, block.address, layout)


async def zeros(lane: Lane, layout: Layout) -> DeviceArray:
    array = await empty(lane, layout)
    await fill(lane, array, b"\0")
    return array


async def pinned_empty(lane: Lane, layout: Layout) -> HostArray:
    pinned = lane.scheduler.pinned
    block = await pinned.take(lane, layout.nbytes, pinned.account)
    return on_host.pinned_array(lane.host, block, layout)


async def fill(lane: Lane, array: DeviceArray, item: bytes) -> None:
    address, nbytes = array._address, array.nbytes
    if not nbytes:
        return
    if not lane.ready():
        await lane.admission.admit()
    queue = lane.queue
    lane.keep.add(array._block)
    for width in (1, 2, 4):
        if item == item[:width] * (len(item) // width) and not address % width:
            queue.fill(address, item[:width], nbytes // width)
            lane.add(1)
            return
    # No driver call repeats a longer pattern: write one item, and double it until all is full.
    width = 1 if (address | len(item)) % 4 else 4
    for offset in range(0, len(item), width):
        if offset and not offset % 32:
            await lane.admission.admit()
        queue.fill(address + offset, item[offset : offset + width], 1)
        lane.add(1, (array._block,))
    filled = len(item)
    while filled < nbytes:
        queue.copy(address + filled, address, min(filled, nbytes - filled))
        lane.add(1)
        filled *= 2


def _item(value: Any, dtype: np.dtype[Any]) -> bytes:
    """A float is rounded to the array's precision. No other change of value is allowed."""
    item = np.zeros((), dtype)
    try:
        if dtype.kind in "biu":
            if value != int(value) or (dtype.kind == "b" and value not in (0, 1)):
                raise ValueError
            item[...] = int(value)
        else:
            np.copyto(item, value, casting="same_kind")
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{value!r} is not a {dtype} value, so it cannot fill `out`") from None
    return item.tobytes()


async def borrow(
    lane: Lane, value: Any, as_bytes: bool = False, writable: bool = False
) -> DeviceArray:
    """Anything on the device as one of ours, after its producer's work. Strided ones are copied."""
    if type(value) is DeviceArray:
        if value._host is not lane.host:
            raise wrong_device(lane, value)
        return value._view(0, (value.nbytes,), _BYTE) if as_bytes else value
    if not foreign.lives_on(lane.host, value):
        raise TypeError(
            f"expected an array on the device, not {type(value).__name__}: see gpu.to_device"
        )
    await lane.admission.admit()
    borrowed = foreign.borrow(lane.host, value, lane.queue.handle)
    geometry = borrowed.geometry
    if as_bytes:
        layout = layout_of((geometry.nbytes,), _BYTE)
    else:
        layout = layout_of(geometry.shape, borrowed.dtype())
    if writable and (geometry.readonly or not geometry.contiguous):
        raise ValueError("an `out` on the device must be writable and C-contiguous")
    if borrowed.stream is not None:
        lane.follow_stream(borrowed.stream)
    if geometry.contiguous:
        return DeviceArray(lane.host, borrowed, borrowed.address, layout)
    packed = await empty(lane, layout)
    await strided.pack(lane, borrowed, packed)
    return packed


def is_on_device(lane: Lane, value: object) -> bool:
    cls = type(value)
    if cls is np.ndarray or cls is bytes:
        return False
    return cls is DeviceArray or foreign.lives_on(lane.host, value)


def _is_idle_cpu_tensor(lane: Lane, value: Any) -> bool:
    """On the CPU device a tensor is both: the caller's own memory, unless our work may write it."""
    if lane.host.device.info.kind != "cpu" or not foreign.is_tensor(value):
        return False
    address = value.data_ptr() if value.layout == sys.modules["torch"].strided else 0
    return not any(
        isinstance(used, foreign.Foreign)
        or (isinstance(used, Block) and used.address <= address < used.address + used.nbytes)
        for other in (lane, *lane.host.lanes.copy())
        for used in other.in_use()
    )


def _check_match(source: Any, out: Any) -> None:
    if out.shape != source.shape or out.dtype != source.dtype:
        raise ValueError(
            f"`out` must have the data's shape and dtype, {source.shape} {source.dtype}, but has "
            f"{out.shape} {out.dtype}"
        )


def _check_size(source: Any, out: Any) -> None:
    if out.nbytes != source.nbytes:
        raise ValueError(f"`out` must have the data's {source.nbytes} bytes, but has {out.nbytes}")


async def to_device(lane: Lane, data: Any, out: Any) -> DeviceArray:
    target = None if out is None else await borrow(lane, out, writable=True)
    if type(data) is np.ndarray:
        source = data
    elif is_on_device(lane, data) and not _is_idle_cpu_tensor(lane, data):
        return await _copy(lane, await borrow(lane, data), target)
    elif isinstance(data, int | float | complex | np.generic) and not isinstance(data, str | bytes):
        if target is not None:
            await fill(lane, target, _item(data, target.dtype))
            return target
        source = np.asarray(data)
    else:
        source = on_host.as_array(data)
    if target is None:
        target = await empty(lane, layout_of(source.shape, source.dtype))
    elif on_host.is_bytes_like(data):
        _check_size(source, target)
    else:
        layout_of(source.shape, source.dtype)  # an object array is a TypeError, as without `out`
        _check_match(source, target)
    await transfer.upload(lane, target._block, target._address, source)
    return target


async def _copy(lane: Lane, source: DeviceArray, target: DeviceArray | None) -> DeviceArray:
    if target is None:
        target = await empty(lane, source._layout)
    _check_match(source, target)
    distance = abs(source._address - target._address)
    if not distance or not source.nbytes:
        return target
    if distance < source.nbytes:
        source = await _copy(lane, source, None)
    if not lane.ready():
        await lane.admission.admit()
    lane.queue.copy(target._address, source._address, source.nbytes)
    lane.add(1, (source._block, target._block))
    return target


async def to_host(lane: Lane, array: Any, out: Any) -> HostArray:
    array = await borrow(lane, array)
    layout = array._layout
    if out is None:
        result = target = np.empty(layout.shape, layout.dtype)
    else:
        if type(out) is DeviceArray:
            raise TypeError("to_host's `out` is on the host: copy on the device with to_device")
        target = on_host.as_array(out)
        if not target.flags.writeable or isinstance(out, np.generic):
            raise ValueError("`out` must be writable: pass a NumPy array or a bytearray")
        (_check_size if on_host.is_bytes_like(out) else _check_match)(array, target)
        result = out if isinstance(out, np.ndarray) else target
    await transfer.download(lane, [transfer.Download(array._block, array._address, target)])
    return result
