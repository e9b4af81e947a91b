"""A batch of messages, and how it gets to where a kernel can read it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .. import DeviceArray, GpuContext
from .._api import library
from ._inputs import (
    INLINE_BYTES,
    OBJECT_COST,
    Buffer,
    HostBytes,
    address,
    copy_on_device,
    flatten,
    host_work,
    on_device,
    overlap,
    read_data,
)
from ._kernels.gather import LANES, TILE_BITS, gather
from ._launches import launch_over, tiling_of

#: The most Python objects that we give to one built-in call, since that holds the GIL throughout.
OBJECTS_AT_ONCE = 4096
#: The most arrays in one table of addresses, so that making it does not hold up the loop.
ARRAYS_AT_ONCE = 1 << 13
#: From this size on, uploading a host item by itself is quicker than joining it to its neighbours.
ALONE_BYTES = 1 << 20
#: For this few device arrays, a copy for each is quicker than a table and a launch.
_FEW_COPIES = 4
#: Larger arrays have segments of their own in the pool, so rounding them up would gain nothing.
_MOST_ROUNDED = 32 << 20
_HOST_TYPES = frozenset((bytes, np.ndarray))


@dataclass(eq=False, repr=False, slots=True)
class Batch:
    """`count` messages, of `nbytes` in all."""

    #: A `Buffer` in which they lie end to end; or None, if only their sizes matter; or a list with
    #: an item for each: `bytes`, an array on either side, or another library's strided one.
    data: Any
    count: int
    nbytes: int
    #: No message is longer than this.
    longest: int
    #: Where each would start if they lay end to end, and then `nbytes`. This is our own checked
    #: copy. None means that each has `longest` bytes, except that the last may be short.
    offsets: Any = None
    #: Whether all of the data is on the host.
    on_host: bool = False

    @classmethod
    def of(cls, data: Buffer, count: int = 1, longest: int = 0, offsets: Any = None) -> Batch:
        """The messages that fill a buffer. Unless told otherwise, they are of one size."""
        longest = longest or data.size // max(count, 1)
        return cls(data, count, data.size, longest, offsets, isinstance(data, np.ndarray))

    @classmethod
    def chunks(cls, data: Buffer, size: int) -> Batch:
        return cls.of(data, -(-data.size // size), min(size, data.size))

    @classmethod
    def sizes(cls, count: int, width: int) -> Batch:
        return cls(None, count, count * width, width)

    @property
    def is_list(self) -> bool:
        return type(self.data) is list

    @property
    def is_ragged(self) -> bool:
        """Whether a kernel needs the offsets."""
        return self.offsets is not None and self.longest * self.count != self.nbytes

    @property
    def needs_copying(self) -> bool:
        """Whether the messages must be copied before a kernel finds them end to end."""
        return type(self.data) is not DeviceArray

    def start(self, index: int) -> int:
        """Where a message starts; for `count`, where the last one ends."""
        if self.offsets is None:
            return min(index * self.longest, self.nbytes)
        return int(self.offsets[index])

    def bytes_in(self, span: slice) -> int:
        return self.start(span.stop) - self.start(span.start)

    def part(self, span: slice) -> Batch:
        """Some neighbouring messages."""
        if (count := span.stop - span.start) == self.count:
            return self
        start, stop, on_host = self.start(span.start), self.start(span.stop), self.on_host
        if self.is_list:
            data = self.data[span]
            on_host = on_host or _HOST_TYPES.issuperset(map(type, data))
        else:
            data = None if self.data is None else self.data[start:stop]
        offsets = None if self.offsets is None else self.offsets[span.start : span.stop + 1] - start
        return Batch(data, count, stop - start, min(self.longest, stop - start), offsets, on_host)

    def reach(self, first: int, nbytes: int) -> int:
        """The end of the longest run of messages from `first` that has at most `nbytes`."""
        if (end := self.start(first) + nbytes) >= self.nbytes:
            return self.count
        if self.offsets is None:
            return end // self.longest
        return int(self.offsets.searchsorted(end, "right")) - 1

    def shortened(self, less: int) -> Batch:
        """The sizes that the messages would have if each were `less` bytes shorter."""
        offsets = self.offsets if self.is_ragged else None
        if less and offsets is not None:
            offsets = offsets - np.arange(0, less * offsets.size, less)
        nbytes = self.nbytes - less * self.count
        return Batch(None, self.count, nbytes, self.longest - less, offsets)


def cut(count: int, most: int, limits: Sequence[tuple[Batch, int]]) -> Iterator[slice]:
    """Cut `count` messages into runs of at most `most`.

    `limits` gives the most bytes that a run may have of each batch. A longer message goes alone.
    """
    first = 0
    while first < count:
        last = min(count, first + most)
        for batch, nbytes in limits:
            last = min(last, batch.reach(first, nbytes))
        yield slice(first, last := max(last, first + 1))
        first = last


async def only_message(gpu: GpuContext, batch: Batch) -> Buffer:
    data = batch.data[0] if batch.is_list else batch.data
    return await read_data(gpu, b"" if data is None else data)


async def keep_apart(gpu: GpuContext, batch: Batch, target: Buffer, name: str) -> None:
    """Make sure that the results of one piece cannot change the messages of a later one."""
    if batch.is_list:
        clash = await host_work(gpu, batch.count * OBJECT_COST, _any_overlaps, batch.data, target)
    else:
        clash = batch.data is not None and overlap(batch.data, target)
    if clash:
        raise ValueError(f"out overlaps {name}: give it memory of its own")
    known = {DeviceArray, *_HOST_TYPES}
    if batch.is_list and not (batch.on_host or known.issuperset(map(type, batch.data))):
        # We cannot tell which bytes another library's strided array covers, so it is copied now.
        for index, item in enumerate(batch.data):
            if type(item) not in known:
                batch.data[index] = await read_data(gpu, item)


def _any_overlaps(items: list[Any], target: Buffer) -> bool:
    if isinstance(target, np.ndarray):
        on_host = (item for item in items if type(item) is np.ndarray)
        if any(np.may_share_memory(a, target) and np.shares_memory(a, target) for a in on_host):
            return True
    arrays = [item for item in items if type(item) is DeviceArray]
    starts, first = _addresses(arrays), address(target)
    ends = starts + np.fromiter(map(library.nbytes, arrays), np.int64, len(arrays))
    return bool((np.maximum(starts, first) < np.minimum(ends, first + target.size)).any())


def _addresses(arrays: Sequence[DeviceArray]) -> NDArray[np.int64]:
    return np.fromiter(map(library.address, arrays), np.int64, len(arrays))


async def upload_table(
    gpu: GpuContext, arrays: Sequence[DeviceArray], offsets: Any, origin: DeviceArray
) -> tuple[DeviceArray, DeviceArray]:
    """Upload, in one copy, the arrays' addresses relative to `origin`, and their offsets."""
    starts = _addresses(arrays) - library.address(origin)
    table = await copy_on_device(gpu, np.concatenate([starts, offsets]))
    return table[: len(arrays)], table[len(arrays) :]


async def device_data(gpu: GpuContext, batch: Batch) -> DeviceArray:
    """The messages end to end on the device."""
    return await (_join_on_device(gpu, batch) if batch.is_list else on_device(gpu, batch.data))


async def uploaded(gpu: GpuContext, batch: Batch) -> Batch:
    """The batch as kernels take it: with its data and any offsets on the device."""
    data = None if batch.data is None else await device_data(gpu, batch)
    offsets = await copy_on_device(gpu, batch.offsets) if batch.is_ragged else None
    return Batch(data, batch.count, batch.nbytes, batch.longest, offsets)


async def joined(gpu: GpuContext, batch: Batch) -> Batch:
    """The batch with its messages end to end: on the host if they are all there."""
    if not batch.is_list:
        return batch
    join = _join_on_host if batch.on_host else _join_on_device
    return replace(batch, data=await join(gpu, batch))


async def _join_on_host(gpu: GpuContext, batch: Batch) -> HostBytes:
    def any_pinned() -> bool:
        return not all(type(m) is bytes or library.is_ordinary(gpu, m) for m in batch.data)

    def join() -> HostBytes:
        data = np.empty(batch.nbytes, np.uint8)
        for span in cut(batch.count, OBJECTS_AT_ONCE, [(batch, INLINE_BYTES)]):
            group: list[Any] = [m if type(m) is bytes else flatten(m) for m in batch.data[span]]
            # A long message comes alone, and NumPy copies it without the GIL.
            run = np.frombuffer(group[0] if len(group) == 1 else b"".join(group), np.uint8)
            data[batch.start(span.start) : batch.start(span.stop)] = run
        return data

    if await host_work(gpu, batch.count * OBJECT_COST // 16, any_pinned):
        await gpu.synchronize()  # a copy that is queued may have yet to fill it
    return await host_work(gpu, max(batch.count * OBJECT_COST, batch.nbytes), join)


async def _join_on_device(gpu: GpuContext, batch: Batch) -> DeviceArray:
    # The pieces of a list vary in size. The pool reuses secret memory at once for an array of the
    # same size, but must zero it first for any other, which would hold up every lane. So we round.
    room = batch.nbytes
    if ALONE_BYTES < room < _MOST_ROUNDED and library.memory_limit(gpu) is None:
        room = 1 << (room - 1).bit_length()
    data = (await library.empty(gpu, room))[: batch.nbytes]
    for span in cut(batch.count, batch.count if batch.on_host else ARRAYS_AT_ONCE, ()):
        if (target := data[batch.start(span.start) : batch.start(span.stop)]).size:
            part = batch.part(span)
            await (_upload_items if part.on_host else _gather_items)(gpu, part, target)
    return data


async def _upload_items(gpu: GpuContext, batch: Batch, target: DeviceArray) -> None:
    """Each large item is a copy of its own, and so is each run of small ones between those."""
    large = []
    if batch.longest >= ALONE_BYTES:
        large = np.flatnonzero(np.diff(batch.offsets) >= ALONE_BYTES).tolist()
    for start, stop in pairwise(sorted({0, batch.count, *large, *(n + 1 for n in large)})):
        if (run := batch.part(slice(start, stop))).nbytes:
            source: Any = await (only_message if run.count == 1 else _join_on_host)(gpu, run)
            await library.upload(gpu, source, target[batch.start(start) : batch.start(stop)])


async def _gather_items(gpu: GpuContext, batch: Batch, target: DeviceArray) -> None:
    """One launch takes the contiguous device arrays. Each of the others is a copy of its own."""
    items, offsets = batch.data, batch.offsets
    copied: Sequence[int] = [n for n, item in enumerate(items) if type(item) is not DeviceArray]
    if len(items) - len(copied) <= _FEW_COPIES:
        copied = range(len(items))
    else:
        arrays = [item if type(item) is DeviceArray else target for item in items]
        starts, bounds = await upload_table(gpu, arrays, offsets, target)
        tiling = tiling_of(len(items), batch.longest, target.size, TILE_BITS)
        args = target, starts, (bounds, 0), tiling.argument
        call = launch_over(tiling.numbers * LANES, gather, *args)
        await library.launch_together(gpu, call, reading=arrays)
    for index in copied:
        if (place := target[offsets[index] : offsets[index + 1]]).size:
            await gpu.to_device(await read_data(gpu, items[index]), out=place)
