"""Takes host data through the device in pieces, so that copies and kernels overlap.

Each of a few lanes is a fork that takes the next piece, uploads it, works on it, and waits. While
one lane uploads, another computes and a third downloads; and only one piece per lane is ever on
the device, however large the input is.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from functools import partial
from itertools import chain, islice
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import trio

from .._api import library
from ._inputs import Buffer, host_work

if TYPE_CHECKING:
    from .. import DeviceArray, GpuContext

T = TypeVar("T")

LANES = 4
#: Long enough on the link to hide a piece's Python, short enough for the lanes to fill quickly.
PIECE_BYTES = 16 << 20
_GRAIN = 256


def piece_size(gpu: GpuContext, buffers: int = 1, preferred: int | None = None) -> int:
    """Bytes in a piece that needs `buffers` device arrays of its size: a multiple of 256.

    All lanes together take at most half of `memory_limit`, leaving the rest to the caller.
    """
    size = PIECE_BYTES if preferred is None else preferred
    limit = library.memory_limit(gpu)
    if limit is not None:
        size = min(size, limit // (2 * LANES * buffers))
    return max(size - size % _GRAIN, _GRAIN)


def spans(total: int, size: int) -> Iterator[slice]:
    """Cut `range(total)` into slices of `size`. A total of 0 gives one empty slice."""
    for start in range(0, max(total, 1), size):
        yield slice(start, min(start + size, total))


async def on_device(gpu: GpuContext, buffer: Buffer) -> DeviceArray:
    """The buffer itself if it is on the device, else an upload of it."""
    return await library.upload(gpu, buffer) if isinstance(buffer, np.ndarray) else buffer


async def output_for(gpu: GpuContext, target: Buffer) -> DeviceArray:
    """The target itself if it is on the device, else room there from which to `deliver` to it."""
    return await library.empty(gpu, target.size) if isinstance(target, np.ndarray) else target


async def deliver(gpu: GpuContext, result: DeviceArray, target: Buffer) -> None:
    """Wait, in one checkpoint, until `target` holds `result`. They may be the same object."""
    if isinstance(target, np.ndarray):
        await gpu.to_host(result, out=target)
        return
    if target is not result:
        await gpu.to_device(result, out=target)
    await gpu.synchronize()


async def _wait_if_pinned(gpu: GpuContext, buffer: Buffer) -> None:
    """The host is about to touch it, and must not overtake the copies that are queued."""
    if not library.is_ordinary(gpu, buffer):
        await gpu.synchronize()


async def fetch(gpu: GpuContext, buffer: Buffer) -> bytes:
    """What a short buffer holds after the work that is queued so far."""
    if not isinstance(buffer, np.ndarray):
        return (await gpu.to_host(buffer)).tobytes()
    await _wait_if_pinned(gpu, buffer)
    return buffer.tobytes()


async def clear(gpu: GpuContext, target: Buffer) -> None:
    """Wait until `target` holds only zeros."""
    if isinstance(target, np.ndarray):
        await _wait_if_pinned(gpu, target)
        await host_work(gpu, target.size, target.fill, 0)
    else:
        await gpu.to_device(0, out=target)
        await gpu.synchronize()


def host_bytes(*buffers: Buffer) -> int:
    """The device memory that it takes to stand in for those of the buffers that are on the host."""
    return sum(buffer.nbytes for buffer in buffers if isinstance(buffer, np.ndarray))


def taking_turns(
    gpu: GpuContext, cost: Callable[[], int]
) -> AbstractAsyncContextManager[GpuContext]:
    """Under a `memory_limit`, a context with `cost()` bytes reserved, or half the limit at most.

    Left alone, many calls would each get their first array, together reach the limit, and all fail
    for want of a second. So whatever allocates more than once does it inside this.
    """
    limit = library.memory_limit(gpu)
    return nullcontext(gpu) if limit is None else library.Reserving(gpu, min(cost(), limit // 2))


async def each_piece(
    gpu: GpuContext,
    pieces: Iterable[T],
    work: Callable[[GpuContext, T], Awaitable[None]],
    cost: Callable[[T], int] = lambda piece: 0,
) -> None:
    """Call `work(context, piece)` for every piece, several at a time and in no fixed order.

    `work` must end with a wait, such as `deliver`. A lone piece runs on `gpu` itself, and so shares
    its sync with other tasks; no pieces at all is one wait too. `cost` says how many bytes of
    device memory the work on a piece needs.
    """

    async def in_turn(context: GpuContext, piece: T) -> None:
        async with taking_turns(context, partial(cost, piece)) as reserved:
            await work(reserved, piece)

    pieces = iter(pieces)
    first = list(islice(pieces, LANES))
    if len(first) <= 1:
        await (in_turn(gpu, first[0]) if first else gpu.synchronize())
        return

    remaining = chain(first, pieces)
    errors: list[Exception] = []

    async def lane() -> None:
        try:
            async with gpu.fork(abandon_on_cancel=True) as fork:
                try:
                    for piece in remaining:
                        await in_turn(fork, piece)
                except BaseException:
                    # Leave at once, but let the caller's next wait cover what is still queued.
                    library.follow(gpu, fork)
                    raise
        except Exception as error:
            # Lanes fail alike, and the caller expects one bare error rather than a group.
            errors.append(error)
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for _ in first:
            nursery.start_soon(lane)
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()  # or the error, its frames and their arrays would form a cycle
