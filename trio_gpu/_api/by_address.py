"""For `crypto`'s kernels that find their arrays in a table of addresses.

A launch keeps its arguments alive, and follows their producers. For an array that is only named in
a table, these two calls do that.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from .._arrays import imports
from .._arrays.device_array import DeviceArray
from .._arrays.layout import layout_of
from .._ops import copy, launch
from .._ops.arguments import wrong_device
from .._runtime.queueing import OpQueue, add_records
from .context import GpuContext

_BYTE = np.dtype(np.uint8)
#: Items looked at between two checkpoints. Another library's array takes some microseconds.
_AT_ONCE = 512


async def borrow_each(gpu: GpuContext, items: Sequence[Any]) -> list[Any]:
    """The items, with a `DeviceArray` of its bytes for each contiguous array of another library.

    The context's later work follows their producers. Nothing is copied. All of the arrays are
    marked as secret, as in `library.py`.
    """
    borrowed: list[Any] = []
    for first in range(0, len(items), _AT_ONCE):
        group, device = items[first : first + _AT_ONCE], gpu._queue.device
        if first or not all(type(a) is DeviceArray and a._device is device for a in group):
            group = await gpu._call(_borrow, group)
        for item in group:
            if type(item) is DeviceArray:
                device.mark_secret(item._block)
        borrowed += group
    return borrowed


async def _borrow(queue: OpQueue, items: Sequence[Any]) -> list[Any]:
    device, borrowed = queue.device, list(items)
    producers: dict[int | None, imports.Foreign] = {}
    for index, item in enumerate(items):
        if type(item) is DeviceArray:
            if item._device is not device:
                raise wrong_device(device, item)
            continue
        foreign = imports.borrow_from_library(device.gpu, item)
        if foreign is None and copy.is_on_device(queue, item):
            await queue.wait_until_unlocked()
            foreign = imports.borrow(device, item, queue.handle)
        if foreign is not None and foreign.layout.contiguous:
            layout = layout_of((foreign.layout.nbytes,), _BYTE)
            borrowed[index] = DeviceArray(device, foreign, foreign.address, layout)
            producers[foreign.stream] = foreign
    for stream, foreign in producers.items():
        if stream is not None:
            await queue.enqueue(copy.follow_producer, (stream, foreign))
    return borrowed


async def launch_reading(
    gpu: GpuContext, arrays: Iterable[DeviceArray], *calls: launch.Call
) -> None:
    """As `launch_together`, and `arrays` stay in use until the launches have ended."""
    await gpu._call(_launch_reading, [array._block for array in arrays], calls)


async def _launch_reading(queue: OpQueue, blocks: list[Any], calls: Sequence[launch.Call]) -> None:
    await launch.launch_together(queue, calls)
    if blocks:
        queue.enqueue_now(add_records, ((), blocks))
