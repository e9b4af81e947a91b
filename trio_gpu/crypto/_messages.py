"""Reads each way of passing many messages as a `Batch`. Nothing is joined or uploaded yet."""

from __future__ import annotations

import math
import operator
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import numpy as np

from .. import DeviceArray, GpuContext
from .._api import library
from ._batch import OBJECTS_AT_ONCE, Batch, keep_apart
from ._inputs import (
    INLINE_BYTES,
    OBJECT_COST,
    Buffer,
    check_rows,
    checked_out,
    converted,
    host_view,
    is_sequence,
    layout,
    read_data,
    read_out,
    refuse_text,
    size_of,
)
from ._kernels.sha256_rounds import DIGEST_BYTES
from ._offsets import is_column, read_column, read_offsets


async def read_chunks(gpu: GpuContext, data: object, chunk_size: int) -> Batch:
    """Read `data` as messages of `chunk_size` bytes. The last may be short."""
    try:
        size = operator.index(chunk_size)
    except TypeError:
        library.check_awaited(chunk_size, "chunk_size")
        raise TypeError(f"chunk_size must be an int, not {type(chunk_size).__name__}") from None
    if size < 1:
        raise ValueError(f"chunk_size is {size}, but must be at least 1")
    return Batch.chunks(await read_data(gpu, data), size)


async def read_messages(
    gpu: GpuContext, messages: Any, offsets: object = None, name: str = "messages"
) -> Batch:
    """Read a sequence, an Arrow column, an array of rows, or a flat buffer with `offsets`."""
    if is_sequence(messages):
        if offsets is not None:
            raise TypeError(f"offsets go with one flat buffer, but {name} is a sequence")
        return await _read_sequence(gpu, messages, name)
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
    return Batch.of(await read_data(gpu, messages, name), shape[0])


async def _read_ragged(gpu: GpuContext, buffer: object, offsets: object, name: str) -> Batch:
    shape, itemsize = layout(gpu, buffer, name)
    if itemsize > 1:
        raise _ambiguous(name, "item", itemsize)
    own, start, longest = await read_offsets(gpu, offsets, math.prod(shape))
    stop, row_bytes = start + int(own[-1]), math.prod(shape[1:])
    if row_bytes > 1 and 0 < stop <= shape[0]:
        raise _ambiguous(name, "row", row_bytes)
    data = await read_data(gpu, buffer, name)
    return Batch.of(data[start:stop], own.size - 1, longest, own)


def _ambiguous(name: str, unit: str, width: int) -> TypeError:
    return TypeError(
        f"each {unit} of {name} has {width} bytes, so offsets could count either bytes or {unit}s. "
        f"Pass {name} as a flat uint8 array, with offsets in bytes: if yours count {unit}s, that "
        f"is `np.asarray(offsets, np.int64) * {width}`"
    )


async def _read_sequence(gpu: GpuContext, messages: Sequence[Any], name: str) -> Batch:
    items: Sequence[Any] = tuple(messages)
    # If the first is on the device, the rest probably are. Borrowed, they are quick to measure.
    borrowed = bool(items) and library.is_on_device(gpu, items[0])
    if borrowed:
        items = await library.borrow_each(gpu, items)
    # Even a few items may take long, if they are images or tables that have to be converted.
    slow = len(items) * OBJECT_COST > INLINE_BYTES or _any_needs_converting(gpu, items)
    args = gpu, items, name
    batch = await library.in_thread(gpu, _measure, *args) if slow else _measure(*args)
    if not (batch.on_host or borrowed):
        batch.data = await library.borrow_each(gpu, batch.data)
    return batch


def _any_needs_converting(gpu: GpuContext, items: Sequence[Any]) -> bool:
    one_of_each = dict(zip(map(type, items), items, strict=True))
    return any(
        library.needs_converting(item) and not library.is_on_device(gpu, item)
        for item in one_of_each.values()
    )


def _measure(gpu: GpuContext, items: Sequence[Any], name: str) -> Batch:
    parts: list[Any] = []
    sizes = np.zeros(len(items) + 1, np.int64)
    on_device = False
    for first in range(0, len(items), OBJECTS_AT_ONCE):
        group = items[first : first + OBJECTS_AT_ONCE]
        kinds, places = set(map(type, group)), slice(first + 1, first + 1 + len(group))
        if kinds == {bytes}:
            parts += group
            sizes[places] = list(map(len, group))
            continue
        if kinds == {DeviceArray}:
            on_device = True
            parts += group
            sizes[places] = list(map(library.nbytes, group))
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
    offsets = sizes.cumsum()
    return Batch(parts, len(parts), int(offsets[-1]), int(sizes.max()), offsets, not on_device)


async def read_for_digests(
    gpu: GpuContext, read: Callable[[], Awaitable[Batch]], out: object
) -> tuple[Batch, Buffer, Any]:
    """The messages, where their digests go, and what the caller gets once those are there."""
    # Reading the messages may queue copies, so an `out` of the wrong kind is refused before that.
    place = await checked_out(gpu, out)
    batch = await read()
    if out is None:
        digests = np.empty((batch.count, DIGEST_BYTES), np.uint8)
        return batch, digests.reshape(-1), digests
    check_rows(gpu, place, DIGEST_BYTES, "a digest")
    target, result = await read_out(gpu, out, place, batch.count * DIGEST_BYTES)
    await keep_apart(gpu, batch, target, "the data being hashed")
    return batch, target, result
