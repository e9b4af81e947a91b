"""Reads each way of passing many messages as a `Batch`. Nothing is joined or uploaded yet.

This file never imports pyarrow. If we are given one of its arrays, it is loaded already.
"""

from __future__ import annotations

import array
import ctypes
import math
import operator
import sys
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .. import DeviceArray, GpuContext
from .._api import library
from ._batch import OBJECTS_AT_ONCE, Batch, keep_apart
from ._inputs import (
    INLINE_BYTES,
    OBJECT_COST,
    Buffer,
    HostBytes,
    check_rows,
    checked_out,
    converted,
    host_scratch,
    host_view,
    host_work,
    is_sequence,
    layout,
    read_data,
    read_out,
    refuse_text,
    size_of,
    wait_if_pinned,
)
from ._kernels.sha256 import DIGEST_BYTES

Offsets: TypeAlias = NDArray[np.int64]

#: Offsets checked in one step, so that the passes over them hit the cache.
_OFFSETS_AT_ONCE = 1 << 15
_INTEGER_FORMATS = frozenset("bBhHiIlLqQnN")
_INTEGERS = "offsets must be an array or a sequence of integers"
#: Arrow's types that already are one buffer and offsets, each with the dtype of those.
_FLAT = {"binary": np.int32, "string": np.int32, "large_binary": np.int64, "large_string": np.int64}
#: Its other types that hold bytes. These are prefixes, since a name may end with a width.
_INDIRECT = ("binary_view", "string_view", "fixed_size_binary")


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
    # If the first is on the device, the rest probably are too. Borrowing them first turns them into
    # our own arrays, which are quick to measure.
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
    """Returns the messages, the target for their digests, and the call's result."""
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


async def read_offsets(gpu: GpuContext, offsets: Any, size: int) -> tuple[Offsets, int, int]:
    """Offsets into `size` bytes, rebased to 0, with the base and the longest step."""
    given = await _as_integers(gpu, offsets)
    if given.dtype == np.uint8 and await host_work(gpu, given.size, _could_be_wider, given, size):
        raise TypeError(
            "offsets is uint8, and could as well be the raw bytes of fewer, wider offsets. If it "
            "is, pass `offsets.view(dtype)` with their own dtype. If each byte is an offset, "
            "convert them to int64"
        )
    # The kernels trust these, so they get a copy that the caller cannot change.
    own = await host_scratch(gpu, given.size, np.int64)
    return own, *await host_work(gpu, own.nbytes, _copy_offsets, given, own, size)


async def _as_integers(gpu: GpuContext, offsets: Any) -> NDArray[Any]:
    if isinstance(offsets, str):
        raise TypeError(f"{_INTEGERS}, not a str")
    if library.is_on_device(gpu, offsets):
        given = await gpu.to_host(offsets)
    elif is_sequence(offsets):
        given = await host_work(gpu, len(offsets) * 64, np.array, offsets)
        if given.dtype.hasobject:
            library.check_awaited(offsets, "offsets")
    elif library.is_bytes_like(offsets) and not _holds_integers(memoryview(offsets)):
        raise TypeError(
            f"{_INTEGERS}, and this {type(offsets).__name__} does not say that it holds any: "
            "pass `np.frombuffer(offsets, dtype)` with the offsets' own dtype. For an Arrow "
            "array `a` that is int32, or int64 if its type is large, and its own offsets are "
            "those at `[a.offset : a.offset + len(a) + 1]`. A binary or string array can itself "
            "be passed as the messages, with no offsets"
        )
    else:
        given = host_view(await converted(gpu, offsets, "offsets"), "offsets")
        await wait_if_pinned(gpu, given)
    if given.ndim != 1 or given.size == 0:
        raise ValueError(f"offsets has shape {given.shape}: pass n + 1 integers for n messages")
    if given.dtype.kind not in "iu":
        raise TypeError(_INTEGERS)
    return given


def _could_be_wider(given: NDArray[np.uint8], size: int) -> bool:
    """Whether uint8 offsets could be the raw bytes of wider ones, as from `to_device(buffer)`.

    Read byte by byte, most wider offsets seem to fall, and are refused for that. This catches the
    rest: those that are all zeros, and those such as 0 and 2**24.
    """
    if given.size > 1 and not given.any():
        return True
    return not given.size % 4 and int.from_bytes(given[-4:].tobytes(), "little") <= size


def _holds_integers(view: memoryview) -> bool:
    """Raw memory also claims to hold 8-bit integers, so we believe that only of a typed array."""
    if view.format.lstrip("@=<>!") not in _INTEGER_FORMATS:
        return False
    if view.itemsize > 1:
        return True
    owner = view.obj
    typed = isinstance(owner, np.ndarray | array.array | ctypes.Array)
    return typed and memoryview(owner).format.lstrip("@=<>!") in ("b", "B")


def _copy_offsets(given: NDArray[Any], own: Offsets, size: int) -> tuple[int, int]:
    """Check offsets into `size` bytes, and rebase them to 0. Returns the base and longest step."""
    base, longest = int(given[0]), 0
    outside = f"offsets must lie between 0 and the buffer's {size} bytes"
    if not 0 <= base <= size:
        raise ValueError(outside)
    own[0] = 0
    room = np.empty(min(given.size, _OFFSETS_AT_ONCE), np.int64)
    for first in range(1, given.size, _OFFSETS_AT_ONCE):
        last = first + _OFFSETS_AT_ONCE
        np.subtract(given[first:last], base, out=own[first:last], dtype=np.int64, casting="unsafe")
        run = own[first - 1 : last]
        # Read as unsigned, a fall is a step longer than any buffer. So one pass finds both.
        steps = np.subtract(run[1:], run[:-1], out=room[: run.size - 1]).view(np.uint64)
        longest = max(longest, int(steps.max()))
        if longest > size or run[-1] > size - base:
            if (falls := run[1:] < run[:-1]).any():
                index = first + int(falls.argmax())
                raise ValueError(f"offsets must never fall, but offsets[{index}] does")
            raise ValueError(outside)
    return base, longest


def is_column(obj: Any) -> bool:
    """Whether it is an Arrow array, chunked or not, with a string of bytes in each place."""
    arrow = sys.modules.get("pyarrow")
    if not any(isinstance(obj, getattr(arrow, cls, ())) for cls in ("Array", "ChunkedArray")):
        return False
    return _item_type(obj) in _FLAT or _item_type(obj).startswith(_INDIRECT)


def is_text_column(obj: Any) -> bool:
    return is_column(obj) and "string" in _item_type(obj)


def _item_type(array: Any) -> str:
    kind = getattr(array.type, "storage_type", array.type)
    return str(kind.value_type if isinstance(kind, sys.modules["pyarrow"].DictionaryType) else kind)


async def read_column(gpu: GpuContext, column: Any, name: str) -> tuple[HostBytes, NDArray[Any]]:
    """A buffer, and offsets into it that have yet to be checked. A flat array is not copied."""
    if not len(column):
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    if not getattr(column, "is_cpu", True):
        raise TypeError(
            f"{name} is an Arrow array that is not on the host: pass its data buffer as a device "
            "array, with `offsets`"
        )
    if getattr(column, "num_chunks", None) == 1:
        column = column.chunk(0)
    if hasattr(column, "chunks") or str(column.type) not in _FLAT or column.null_count:
        column = await library.in_thread(gpu, _flattened, column, name)
    _, offsets, data = column.buffers()
    own = np.frombuffer(offsets, _FLAT[str(column.type)], column.offset + len(column) + 1)
    return np.frombuffer(b"" if data is None else data, np.uint8), own[column.offset :]


def _flattened(column: Any, name: str) -> Any:
    arrow = sys.modules["pyarrow"]
    # With 32-bit offsets, the chunks together could not pass 2 GiB.
    flat = arrow.large_binary()
    if isinstance(column.type, arrow.DictionaryType):  # Arrow cannot expand one of views
        column = column.cast(arrow.dictionary(column.type.index_type, flat))
    column = column.cast(flat)
    if column.null_count:
        first = int(np.asarray(column.is_null()).argmax())
        raise ValueError(
            f"{name} has nulls, the first at {name}[{first}], and a null is not an empty message: "
            "leave them out with `.drop_null()`, or pass `.fill_null(value)` with a value that "
            "the data never has"
        )
    return column.combine_chunks() if hasattr(column, "chunks") else column
