"""Reads a sequence of messages, each on the host or the device, and joins them if need be."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import DeviceArray, GpuContext
from .._api import library
from .._api.by_address import borrow_each, launch_reading
from ._inputs import (
    INLINE_BYTES,
    OBJECT_COST,
    Buffer,
    HostBytes,
    flatten,
    host_view,
    host_work,
    read_data,
    refuse_text,
    size_of,
)
from ._kernels.gather import LANES, TILE_BITS, gather
from ._launches import launch_over
from ._offsets import Offsets, spans_within
from ._tiles import tiling_of, upload_table

#: Python objects handled in one call, which holds the GIL throughout.
_OBJECTS_AT_ONCE = 4096
#: Up to so many, a copy for each item is sooner queued than a table and a launch.
_FEW_COPIES = 4
#: The most arrays in one table, so that making it does not hold up the loop.
ARRAYS_AT_ONCE = 1 << 13


@dataclass(frozen=True, eq=False, repr=False)
class Items:
    """A sequence that has been checked and measured. Nothing of it has been copied."""

    #: `bytes`, arrays on the host, `DeviceArray`s, and other libraries' strided device arrays.
    parts: list[Any]
    offsets: Offsets
    longest: int
    #: Whether any of them is.
    on_device: bool

    @property
    def count(self) -> int:
        return len(self.parts)

    def part(self, start: int, stop: int) -> Items:
        if stop - start == self.count:
            return self
        parts, offsets = (
            self.parts[start:stop],
            self.offsets[start : stop + 1] - self.offsets[start],
        )
        on_device = self.on_device and not {bytes, np.ndarray}.issuperset(map(type, parts))
        return Items(parts, offsets, int(np.diff(offsets).max()), on_device)


async def read_items(gpu: GpuContext, messages: Sequence[Any], name: str) -> Items:
    items: Sequence[Any] = tuple(messages)
    # If the first is on the device, the rest probably are. Borrowed, they are quick to measure.
    borrowed = bool(items) and library.is_on_device(gpu, items[0])
    if borrowed:
        items = await borrow_each(gpu, items)
    # Even a few items may take long, if they are images or tables that have to be converted.
    slow = len(items) * OBJECT_COST > INLINE_BYTES or _any_needs_converting(gpu, items)
    parts, sizes, on_device = (
        await library.in_thread(gpu, _measure, gpu, items, name)
        if slow
        else _measure(gpu, items, name)
    )
    if on_device and not borrowed:
        parts = await borrow_each(gpu, parts)
    return Items(parts, *sizes, on_device)


def _any_needs_converting(gpu: GpuContext, items: Sequence[Any]) -> bool:
    one_of_each = dict(zip(map(type, items), items, strict=True))
    return any(
        library.needs_converting(item) and not library.is_on_device(gpu, item)
        for item in one_of_each.values()
    )


def _measure(
    gpu: GpuContext, items: Sequence[Any], name: str
) -> tuple[list[Any], tuple[Offsets, int], bool]:
    """The items as `bytes` or arrays, their offsets and longest, and if any is on the device."""
    parts: list[Any] = []
    sizes = np.zeros(len(items) + 1, np.int64)
    on_device = False
    for first in range(0, len(items), _OBJECTS_AT_ONCE):
        group = items[first : first + _OBJECTS_AT_ONCE]
        kinds, places = set(map(type, group)), slice(first + 1, first + 1 + len(group))
        if kinds == {bytes}:
            parts += group
            sizes[places] = list(map(len, group))
            continue
        if kinds == {DeviceArray}:
            on_device = True
            parts += group
            sizes[places] = [array.nbytes for array in group]
            continue
        for index, item in enumerate(group, first):
            if library.is_on_device(gpu, item):
                on_device = True
                parts.append(item)
                sizes[index + 1] = size_of(gpu, item, name)
            else:
                if name == "nonces":
                    refuse_text(item, f"nonces[{index}]")
                parts.append(host_view(item, f"{name}[{index}]"))
                sizes[index + 1] = parts[-1].nbytes
    return parts, (sizes.cumsum(), int(sizes.max())), on_device


async def join(gpu: GpuContext, items: Items) -> Buffer:
    """Their bytes end to end: on the device if any of them is there, else on the host."""
    count, total = items.count, int(items.offsets[-1])
    if not items.on_device:
        cost = max(count * OBJECT_COST, total)
        return await host_work(gpu, cost, _join_on_host, items.parts, items.offsets)
    data = await library.empty(gpu, total)
    for start in range(0, count, ARRAYS_AT_ONCE):
        stop = min(start + ARRAYS_AT_ONCE, count)
        if (target := data[items.offsets[start] : items.offsets[stop]]).size:
            await _join_on_device(gpu, items.part(start, stop), target)
    return data


def _join_on_host(parts: list[Any], offsets: Offsets) -> HostBytes:
    def contiguous(part: Any) -> Any:
        return part if type(part) is bytes else flatten(part)

    data = np.empty(offsets[-1], np.uint8)
    for span in spans_within(offsets, INLINE_BYTES, _OBJECTS_AT_ONCE):
        group = [contiguous(part) for part in parts[span]]
        # A long message comes alone, and NumPy copies it without the GIL.
        joined = group[0] if len(group) == 1 else b"".join(group)
        data[offsets[span.start] : offsets[span.stop]] = np.frombuffer(joined, np.uint8)
    return data


async def _join_on_device(gpu: GpuContext, items: Items, target: DeviceArray) -> None:
    """One launch takes the contiguous device arrays. Each of the others is a copy of its own."""
    parts, offsets = items.parts, items.offsets
    copied: Sequence[int] = [n for n, part in enumerate(parts) if type(part) is not DeviceArray]
    if len(parts) - len(copied) <= _FEW_COPIES:
        copied = range(len(parts))
    else:
        arrays = [part if type(part) is DeviceArray else target for part in parts]
        starts, bounds = await upload_table(gpu, arrays, offsets, target)
        tiling = tiling_of(len(parts), items.longest, target.size, TILE_BITS)
        args = target, starts, (bounds, 0), tiling.argument
        await launch_reading(gpu, arrays, launch_over(tiling.numbers * LANES, gather, *args))
    for index in copied:
        if (place := target[offsets[index] : offsets[index + 1]]).size:
            await gpu.to_device(await read_data(gpu, parts[index]), out=place)
