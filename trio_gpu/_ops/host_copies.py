"""Copying between the caller's ordinary memory and pinned staging, on the host."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import numpy as np

from .._arrays.gaps import has_gaps
from .._arrays.host import HostArray, array_at, as_raw, as_written
from .._core.pool import Block
from .._runtime.scopes import plain_nursery
from .._runtime.workers import Workers

#: Up to so many bytes, a task copies them itself.
INLINE = 1 << 20
#: More are cut into pieces of about this size, for threads.
PIECE = 4 << 20
#: Calling a thread costs about as much as copying 2 MiB, so more threads gain nothing.
_THREADS_AT_ONCE = 4


def put(staging: Block, offset: int, source: HostArray) -> None:
    source = as_raw(source)
    array_at(staging.address + offset, source.shape, source.dtype)[...] = source


def get(staging: Block, offset: int, target: HostArray) -> None:
    target = as_written(target)
    target[...] = array_at(staging.address + offset, target.shape, target.dtype)


def pieces_of(array: HostArray, most: int, offset: int = 0) -> Iterator[tuple[int, HostArray]]:
    """Views that cover it, of up to `most` bytes, each with its offset in C order.

    Records with gaps are not cut into plain bytes, so writing the pieces leaves the gaps alone.
    """
    if array.nbytes <= most:
        yield offset, array
    elif array.flags.c_contiguous and not has_gaps(array.dtype):
        flat = array.reshape(-1).view(np.uint8)
        for start in range(0, flat.size, most):
            yield offset + start, flat[start : start + most]
    elif not array.ndim:
        for name in array.dtype.names or ():
            field = array[name]
            yield from pieces_of(field, most, offset + field.ctypes.data - array.ctypes.data)
    else:
        row = array.nbytes // len(array)
        if row > most:
            for index in range(len(array)):
                yield from pieces_of(array[index, ...], most, offset + index * row)
        else:
            for start in range(0, len(array), most // row):
                yield offset + start * row, array[start : start + most // row]


async def move(
    workers: Workers,
    direction: Callable[[Block, int, HostArray], None],
    staging: Block,
    offset: int,
    array: HostArray,
) -> None:
    """`put` or `get`, without holding up the loop."""
    if array.nbytes <= INLINE:
        direction(staging, offset, array)
        return
    most = max(PIECE, -(-array.nbytes // _THREADS_AT_ONCE))
    async with plain_nursery() as nursery:
        for start, piece in pieces_of(array, most, offset):
            nursery.start_soon(
                workers.in_thread, workers.copy_limiter, direction, staging, start, piece
            )
