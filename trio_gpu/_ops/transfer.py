"""Copies between the host and the device.

The device never touches the caller's ordinary memory. We copy it to or from pinned staging, and
only while the call lasts; that is what makes cancelling safe.

A small copy takes a piece of its buffer's arena. One of up to `AT_ONCE` bytes, or one that finds no
arena at hand, waits for staging of its own. A larger one is left to `large_copies`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from .._arrays.device_array import DeviceArray
from .._arrays.gaps import has_gaps
from .._arrays.host import HostArray, as_raw, pinned_block, staged_array
from .._arrays.layout import Layout, padded
from .._backends import records
from .._core.commands import CommandBuffer
from .._core.pool import Block
from .._runtime.claims import Claim
from .._runtime.queueing import OpQueue, add_records
from .._runtime.stream import Stream
from . import host_copies, large_copies


def small_upload(
    queue: OpQueue, buffer: CommandBuffer, operand: tuple[DeviceArray, Layout, HostArray]
) -> None:
    """The op for a target, and a source with its layout."""
    target, layout, source = operand
    staging = queue.staging.take_small(buffer, layout.padded)
    staged_array(layout, staging)[...] = as_raw(source) if layout.is_record else source
    buffer.add(records.upload(target._address, staging, layout.nbytes))
    buffer.retained.add(target._block)


def small_download(
    queue: OpQueue, buffer: CommandBuffer, source: DeviceArray
) -> tuple[HostArray, object]:
    """The op. Returns where the values will be after a wait, and what keeps them there."""
    layout = source._layout
    staging = queue.staging.take_small(buffer, layout.padded)
    buffer.add(records.download(staging, source._address, layout.nbytes))
    buffer.retained.add(source._block)
    return staged_array(layout, staging), buffer.staging


async def wait_for_turn(stream: Stream, claim: Claim) -> None:
    """Until the calls that came earlier have done with the host memory that is claimed."""
    stream.counters.waiting_for_arrays += 1
    try:
        await stream.claims.wait_for_turn(claim)
    finally:
        stream.counters.waiting_for_arrays -= 1


class Download(NamedTuple):
    #: What keeps the device memory valid.
    owner: object
    address: int
    target: HostArray


def _pieces(
    queue: OpQueue, direction: Callable[[Block, int, HostArray], None], array: HostArray
) -> Iterator[large_copies.Piece]:
    workers = queue.resources.workers

    async def move(piece: HostArray, staging: Block, start: int) -> None:
        await workers.in_thread(workers.copy_limiter, direction, staging, start, piece)

    for offset, piece in host_copies.pieces_of(array, host_copies.PIECE):
        yield large_copies.Piece(offset, piece.nbytes, partial(move, piece))


async def upload(queue: OpQueue, owner: object, address: int, source: HostArray) -> None:
    source, nbytes = as_raw(source), source.nbytes
    if not nbytes:
        return
    held: object = None if source.base is None else pinned_block(queue.device, source)
    if held is not None:
        start = source.ctypes.data
    elif nbytes <= large_copies.AT_ONCE:
        held = staging = await queue.stage(nbytes)
        await host_copies.move(queue.resources.workers, host_copies.put, staging, 0, source)
        start = staging.address
    else:
        pieces = _pieces(queue, host_copies.put, source)
        await large_copies.upload(queue, owner, address, pieces, large_copies.usual_ring())
        return
    await queue.enqueue(add_records, ([records.upload(address, start, nbytes)], (owner, held)))


async def download(stream: Stream, downloads: Sequence[Download]) -> None:
    """Wait for all queued work and for these copies, as one checkpoint."""
    staged, size = [], 0
    large: list[Download] = []
    for owner, address, target in downloads:
        if not target.nbytes:
            continue
        pinned = pinned_block(stream.device, target)
        if pinned is not None and not has_gaps(target.dtype):  # the device would write those too
            record = records.download(target.ctypes.data, address, target.nbytes)
            await stream.enqueue(add_records, ([record], (owner, pinned)))
        elif size + target.nbytes <= large_copies.AT_ONCE and not large:
            staged.append((size, owner, address, target))
            size += padded(target.nbytes)
        else:
            large.append(Download(owner, address, target))
    if staged:
        staging = await stream.stage(size)
        for offset, owner, address, target in staged:
            record = records.download(staging.address + offset, address, target.nbytes)
            await stream.enqueue(add_records, ([record], (owner, staging)))
        await stream.waits.synchronize()
        for offset, _, _, target in staged:
            await host_copies.move(
                stream.resources.workers, host_copies.get, staging, offset, target
            )
        del staging  # the large ones need staging too
    elif large:
        stream.counters.checkpoints += 1  # its pieces do the waiting
    else:
        stream.check()
        await stream.waits.synchronize()
    for owner, address, target in large:
        pieces = _pieces(stream, host_copies.get, target)
        await large_copies.download(stream, owner, address, pieces, large_copies.usual_ring())
