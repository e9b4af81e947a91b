"""Turns each way of passing a batch into one: flat bytes, and where each message starts."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .._api import library
from ._columns import is_column, read_column
from ._inputs import Buffer, check_context, converted, is_sequence, layout, read_data
from ._offsets import Offsets, read_offsets, spans_within
from ._sequences import Items, join, read_items

if TYPE_CHECKING:
    from .. import GpuContext


@dataclass(frozen=True, eq=False, repr=False)
class Messages:
    """Messages that lie end to end and fill `data`.

    `offsets` is our own checked copy, and starts at 0. If it is None, every message has `longest`
    bytes, except that the last one stops where `data` does.
    """

    data: Buffer
    count: int
    longest: int
    offsets: Offsets | None = None

    @classmethod
    def chunks(cls, data: Buffer, size: int) -> Messages:
        return cls(data, -(-data.nbytes // size), min(size, data.nbytes))

    def start(self, index: int) -> int:
        """Where a message starts in `data`; for `count`, where the last one ends."""
        if self.offsets is None:
            return min(index * self.longest, self.data.nbytes)
        return int(self.offsets[index])

    def part(self, span: slice) -> Messages:
        """Some neighbouring messages. `longest` is then only an upper bound."""
        if span.stop - span.start == self.count:
            return self
        start, stop = self.start(span.start), self.start(span.stop)
        offsets = None if self.offsets is None else self.offsets[span.start : span.stop + 1] - start
        return Messages(self.data[start:stop], span.stop - span.start, self.longest, offsets)

    def spans(self, max_bytes: int, max_count: int) -> Iterator[slice]:
        """Cut the batch into runs within both limits. A message over `max_bytes` goes alone."""
        if self.offsets is not None:
            return spans_within(self.offsets, max_bytes, max_count)
        if self.data.nbytes > max_bytes:
            max_count = min(max_count, max_bytes // self.longest)
        step = max(max_count, 1)
        return (slice(n, min(n + step, self.count)) for n in range(0, self.count, step))


async def read_chunks(gpu: GpuContext, data: object, chunk_size: int) -> Messages:
    """Read `data` as messages of `chunk_size` bytes. The last may be short."""
    try:
        size = operator.index(chunk_size)
    except TypeError:
        library.check_awaited(chunk_size, "chunk_size")
        raise TypeError(f"chunk_size must be an int, not {type(chunk_size).__name__}") from None
    if size < 1:
        raise ValueError(f"chunk_size is {size}, but must be at least 1")
    return Messages.chunks(await read_data(gpu, data), size)


async def read_messages(
    gpu: GpuContext, messages: Any, offsets: object = None, name: str = "messages"
) -> Messages:
    """Read a sequence, an Arrow column, an array of rows, or a flat buffer with `offsets`.

    A sequence is joined: on the device if any of it is there, else on the host.
    """
    check_context(gpu)
    if is_sequence(messages):
        if offsets is not None:
            raise TypeError(f"offsets go with one flat buffer, but {name} is a sequence")
        return await joined(gpu, await read_items(gpu, messages, name))
    if is_column(messages):
        if offsets is not None:
            raise TypeError(f"{name} is an Arrow array, which has its own offsets: pass no others")
        messages, offsets = await read_column(gpu, messages, name)
    messages = await converted(gpu, messages, name)
    if offsets is not None:
        return await _read_ragged(gpu, messages, offsets, name)
    shape, _ = layout(gpu, messages, name)
    if len(shape) != 2:
        raise ValueError(
            f"{name} is {len(shape)}-D: pass a sequence, or a 2-D array with one per row "
            "(or, to the hash functions, a flat buffer with offsets)"
        )
    data = await read_data(gpu, messages, name)
    return Messages(data, shape[0], data.nbytes // max(shape[0], 1))


async def joined(gpu: GpuContext, items: Items) -> Messages:
    return Messages(await join(gpu, items), items.count, items.longest, items.offsets)


async def _read_ragged(gpu: GpuContext, buffer: object, offsets: object, name: str) -> Messages:
    shape, itemsize = layout(gpu, buffer, name)
    if itemsize > 1:
        raise _ambiguous(name, "item", itemsize)
    own, start, longest = await read_offsets(gpu, offsets, math.prod(shape))
    stop, row_bytes = start + int(own[-1]), math.prod(shape[1:])
    if row_bytes > 1 and 0 < stop <= shape[0]:
        raise _ambiguous(name, "row", row_bytes)
    data = await read_data(gpu, buffer, name)
    return Messages(data[start:stop], own.size - 1, longest, own)


def _ambiguous(name: str, unit: str, width: int) -> TypeError:
    return TypeError(
        f"each {unit} of {name} has {width} bytes, so offsets could count either bytes or {unit}s. "
        f"Pass {name} as a flat uint8 array, with offsets in bytes: if yours count {unit}s, that "
        f"is `np.asarray(offsets, np.int64) * {width}`"
    )
