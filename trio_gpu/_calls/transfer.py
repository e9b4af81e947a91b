"""Copies between the host and the device.

The device never touches the caller's ordinary memory. We copy it to or from pinned staging, and
only while the call lasts; that is what makes cancelling safe.

Up to `INLINE` bytes, the task copies them itself. Up to `AT_ONCE`, threads copy a piece each. More
than that passes through `AT_ONCE` bytes of staging, cut into slots that are used in turn.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import trio

from .._arrays.layout import raw_dtype
from .._arrays.on_host import HostArray, pinned_block
from .._runtime.fence import Fence
from .._runtime.lane import Lane
from .._runtime.pool import ALIGNMENT, Block
from .._scopes import plain_nursery

INLINE = 1 << 20
_PIECE = 4 << 20
_SLOTS = 8
AT_ONCE = _SLOTS * _PIECE
#: Calling a thread costs about as much as copying 2 MiB, so more threads gain nothing.
_THREADS_AT_ONCE = 4


class Download(NamedTuple):
    #: What keeps the device memory valid.
    owner: object
    address: int
    target: HostArray


async def allocate(lane: Lane, nbytes: int) -> Block:
    memory = lane.scheduler.memory
    block = await memory.take(lane, nbytes, memory.account)
    lane.check()
    return block


def _put(staging: Block, offset: int, source: HostArray) -> None:
    if source.dtype.names:
        source = source.view(raw_dtype(source.dtype))
    np.ndarray(source.shape, source.dtype, staging.span.view, offset)[...] = source


def _get(staging: Block, offset: int, target: HostArray) -> None:
    if target.dtype.names:
        target = target.view(raw_dtype(target.dtype))
    target[...] = np.ndarray(target.shape, target.dtype, staging.span.view, offset)


def _pieces(array: HostArray, most: int, offset: int = 0) -> Iterator[tuple[int, HostArray]]:
    """Views that cover it, of up to `most` bytes, each with its offset in C order."""
    if array.nbytes <= most:
        yield offset, array
    elif array.flags.c_contiguous:
        flat = array.reshape(-1).view(np.uint8)
        for start in range(0, flat.size, most):
            yield offset + start, flat[start : start + most]
    else:
        row = array.nbytes // len(array)
        if row > most:
            for index in range(len(array)):
                yield from _pieces(array[index, ...], most, offset + index * row)
        else:
            for start in range(0, len(array), most // row):
                yield offset + start * row, array[start : start + most // row]


async def _copy(
    lane: Lane,
    move: Callable[[Block, int, HostArray], None],
    staging: Block,
    offset: int,
    array: HostArray,
) -> None:
    if array.nbytes <= INLINE:
        move(staging, offset, array)
        return
    jobs = lane.scheduler.jobs
    most = max(_PIECE, -(-array.nbytes // _THREADS_AT_ONCE))
    async with plain_nursery() as nursery:
        for start, piece in _pieces(array, most, offset):
            nursery.start_soon(jobs.in_thread, jobs.copiers, move, staging, start, piece)


async def upload(lane: Lane, owner: object, address: int, source: HostArray) -> None:
    nbytes = source.nbytes
    if not nbytes:
        return
    held: object = None if source.base is None else pinned_block(lane.host, source)
    if held is not None:
        start = source.ctypes.data
    elif nbytes <= AT_ONCE:
        held = staging = await lane.admission.stage(nbytes)
        await _copy(lane, _put, staging, 0, source)
        start = staging.address
    else:
        await _in_slots(lane, _upload_pieces, owner, address, source)
        return
    if not lane.ready():
        await lane.admission.admit()
    lane.queue.upload(address, start, nbytes)
    lane.add(1, (owner, held))


async def download(lane: Lane, downloads: Sequence[Download]) -> None:
    """Wait for all queued work and for these copies, as one checkpoint."""
    staged, size = [], 0
    large: list[tuple[object, int, HostArray]] = []
    for owner, address, target in downloads:
        if not target.nbytes:
            continue
        if (pinned := pinned_block(lane.host, target)) is not None:
            await lane.admission.admit()
            lane.queue.download(target.ctypes.data, address, target.nbytes)
            lane.add(1, (owner, pinned))
        elif size + target.nbytes <= AT_ONCE and not large:
            staged.append((size, owner, address, target))
            size += -(-target.nbytes // ALIGNMENT) * ALIGNMENT
        else:
            large.append((owner, address, target))
    if staged:
        staging = await lane.admission.stage(size)
        for offset, owner, address, target in staged:
            await lane.admission.admit()
            lane.queue.download(staging.address + offset, address, target.nbytes)
            lane.add(1, (owner, staging))
        await lane.waits.checkpoint()
        for offset, _, _, target in staged:
            await _copy(lane, _get, staging, offset, target)
        del staging  # the large ones need staging too
    elif large:
        lane.scheduler.checkpoints += 1  # its pieces do the waiting
    else:
        lane.check()
        await lane.waits.checkpoint()
    for owner, address, target in large:
        await _in_slots(lane, _download_pieces, owner, address, target)


class _Slot(NamedTuple):
    """One task's share of a copy in pieces. All the tasks draw on the same `pieces`."""

    lane: Lane
    owner: object
    address: int
    pieces: Iterator[tuple[int, HostArray]]
    staging: Block
    start: int


async def _in_slots(
    lane: Lane,
    serve: Callable[[_Slot], Awaitable[None]],
    owner: object,
    address: int,
    array: HostArray,
) -> None:
    """Other tasks' work waits meanwhile, so that the pieces act as one copy."""
    staging, pieces = await lane.admission.stage(AT_ONCE), _pieces(array, _PIECE)
    await lane.admission.admit()
    lane.reserved = True
    try:
        async with plain_nursery() as nursery:
            for start in range(0, AT_ONCE, _PIECE):
                nursery.start_soon(serve, _Slot(lane, owner, address, pieces, staging, start))
    finally:
        lane.reserved = False
        lane.scheduler.attend(lane)


@trio.lowlevel.enable_ki_protection
async def _upload_pieces(slot: _Slot) -> None:
    lane, owner, address, pieces, staging, start = slot
    jobs = lane.scheduler.jobs
    sent: Fence | None = None
    for offset, piece in pieces:
        if sent is not None:
            await lane.waits.reach(sent)
        await jobs.in_thread(jobs.copiers, _put, staging, start, piece)
        await lane.admission.admit(reserver=True)
        lane.queue.upload(address + offset, staging.address + start, piece.nbytes)
        lane.add(1, (owner, staging))
        sent = lane.mark()


@trio.lowlevel.enable_ki_protection
async def _download_pieces(slot: _Slot) -> None:
    lane, owner, address, pieces, staging, start = slot
    jobs = lane.scheduler.jobs
    for offset, piece in pieces:
        await lane.admission.admit(reserver=True)
        lane.queue.download(staging.address + start, address + offset, piece.nbytes)
        lane.add(1, (owner, staging))
        await lane.waits.reach(lane.mark())
        await jobs.in_thread(jobs.copiers, _get, staging, start, piece)
