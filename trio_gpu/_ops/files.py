"""`read_file` and `write_file`: copies whose end on the host is a file.

Threads read into pinned staging and write from it, so the host copies each byte only once. Beyond
that they are like the copies of `transfer`: staged at once if they can be, else in `large_copies`.

Any number of calls may be waiting, so a call opens its file only once it has its memory and a
thread. A small one then closes it without waiting for the device. A large one cannot, but it holds
a ring, and an executor has staging for only a few of those.
"""

from __future__ import annotations

import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
import trio
from trio.lowlevel import RunVar, enable_ki_protection

from .._arrays.device_array import DeviceArray
from .._arrays.host import array_at
from .._arrays.layout import layout_of
from .._arrays.mistakes import check_awaited, whole_number
from .._backends import records
from .._core.accounts import Account
from .._core.pool import Block
from .._runtime.queueing import add_records
from .._runtime.scopes import Uninterrupted, plain_nursery, wait_at_exit
from .._runtime.stream import Stream
from .._runtime.workers import new_limiter
from . import copy, disk, host_copies, large_copies
from .large_copies import Piece, Ring

T = TypeVar("T")
#: A file's `read` or `write`.
_Direction = Callable[[memoryview, int], None]

#: One thread reads the page cache at about a tenth of the link's speed. The slots are large so that
#: the loop, which calls a thread and queues an upload for each piece, keeps up with them all.
WIDE_RING = Ring(tasks=11, slots=13, slot_bytes=16 << 20)
_BYTE = np.dtype(np.uint8)


class _Limiters:
    """Those of one Trio run. They are the files' own, so a slow disk holds up no copy of memory."""

    def __init__(self) -> None:
        self.threads = new_limiter(32)
        #: A cancelled call must not queue behind the others. Few files are open, so few close.
        self.closing_threads = new_limiter(sys.maxsize)
        #: For reads that keep their file open while they wait for memory.
        self.kept_open = trio.CapacityLimiter(64)


_limiters_of_run = RunVar[_Limiters | None]("trio_gpu files", None)


async def read_file(
    stream: Stream, account: Account, path: Any, offset: Any, nbytes: Any, out: Any
) -> DeviceArray:
    path = _parse_path(path)
    offset = _parse_count(offset, "offset")
    nbytes = None if nbytes is None else _parse_count(nbytes, "nbytes")
    if out is not None:
        out = await copy.borrow(stream, account, out, writable=True, any_dtype=True)
    read = partial(_read, stream, account, path, offset, nbytes, out)
    with suppress(disk.Resized):
        return await read(keep_open=False)
    # The file changed while we waited. It may keep changing, so this time it stays open.
    async with _limiters().kept_open:
        return await read(keep_open=True)


async def _read(
    stream: Stream,
    account: Account,
    path: str,
    offset: int,
    nbytes: int | None,
    target: DeviceArray | None,
    *,
    keep_open: bool,
) -> DeviceArray:
    file = disk.Source(path)
    async with Uninterrupted(_closing(stream, file), "read_file"):
        size = await _in_thread(stream, file.measure, keep_open)
        nbytes = _length_of_range(file, size, offset, nbytes)
        if target is None:
            target = await copy.empty(stream, account, layout_of((nbytes,), _BYTE))
        elif target.nbytes != nbytes:
            raise ValueError(
                f"`out` has {target.nbytes:,} bytes, but {nbytes:,} are to be read from "
                f"{file.path!r}: to read just what fits, pass `nbytes=out.nbytes`"
            )
        file.expect(offset, nbytes)
        await _upload(stream, file, offset, target)
    return target


async def write_file(stream: Stream, account: Account, path: Any, data: Any) -> None:
    file = disk.Draft(_parse_path(path))
    source = await copy.borrow(stream, account, data, as_bytes=True)
    await _in_thread(stream, file.check)
    if source.nbytes <= large_copies.AT_ONCE:
        await _in_thread(stream, _write_whole, file, await _download(stream, source), source.nbytes)
        return
    async with Uninterrupted(_closing(stream, file), "write_file"):
        stream.counters.checkpoints += 1  # its pieces do the waiting
        ring = large_copies.usual_ring()
        pieces = _pieces(stream, file.write, 0, source.nbytes, ring.slot_bytes)
        await large_copies.download(stream, source._block, source._address, pieces, ring)
        await _in_thread(stream, file.publish, trio.from_thread.check_cancelled)


# The arguments.


def _parse_path(path: Any) -> str:
    if not isinstance(path, str | bytes | os.PathLike):
        check_awaited(path, "path")
        raise TypeError(
            f"the first argument is the file's path, as a str or a Path, not {type(path).__name__}"
        )
    return os.fsdecode(path)


def _parse_count(value: Any, name: str) -> int:
    if (count := whole_number(value, f"{name} is a whole number of bytes")) < 0:
        raise ValueError(f"{name} is a number of bytes, 0 or more, not {count}")
    return count


def _length_of_range(file: disk.Source, size: int, offset: int, nbytes: int | None) -> int:
    if offset + (nbytes or 0) > size:
        wanted = "" if nbytes is None else f" plus nbytes {nbytes:,}"
        raise ValueError(
            f"offset {offset:,}{wanted} is past the end of {file.path!r}, which has {size:,} bytes"
        )
    return size - offset if nbytes is None else nbytes


# The threads.


def _limiters() -> _Limiters:
    if (limiters := _limiters_of_run.get()) is None:
        _limiters_of_run.set(limiters := _Limiters())
    return limiters


def _in_thread(stream: Stream, fn: Callable[..., T], *args: object) -> Awaitable[T]:
    return stream.resources.workers.in_thread(_limiters().threads, fn, *args)


@asynccontextmanager
@enable_ki_protection
async def _closing(stream: Stream, file: disk.File) -> AsyncIterator[None]:
    try:
        yield
    finally:
        if file.needs_closing:
            # Closing can take long: it frees a deleted file's blocks, or asks a server.
            in_thread, limiter = stream.resources.workers.in_thread, _limiters().closing_threads
            await wait_at_exit(partial(in_thread, limiter, file.close), None, abandon=False)


def _write_whole(file: disk.Draft, staged: list[Block], nbytes: int) -> None:
    """One thread does it all, so that no file is open while its call waits for another thread."""
    try:
        file.write(_view(staged[0], 0, nbytes) if staged else memoryview(b""), 0)
        staged.clear()  # other copies may have the staging during the slow sync
        file.publish(trio.from_thread.check_cancelled)
    finally:
        file.close()


def _view(staging: Block, start: int, nbytes: int) -> memoryview:
    return array_at(staging.address + start, (nbytes,), _BYTE).data


def _pieces(
    stream: Stream, direction: _Direction, first: int, nbytes: int, most: int
) -> Iterator[Piece]:
    """Cut up the `nbytes` that start at `first` in the file."""

    @enable_ki_protection
    async def move(position: int, size: int, staging: Block, start: int) -> None:
        await _in_thread(stream, direction, _view(staging, start, size), position)

    for offset in range(0, nbytes, most):
        size = min(most, nbytes - offset)
        yield Piece(offset, size, partial(move, first + offset, size))


# The copies.


def _ring_for_reading(stream: Stream, nbytes: int) -> Ring:
    """The wide ring is most of the executor's staging, so no second copy gets one."""
    staging = stream.resources.staging
    plentiful = not staging.waiting and staging.in_use() <= large_copies.AT_ONCE
    return WIDE_RING if plentiful and nbytes >= WIDE_RING.nbytes else large_copies.usual_ring()


async def _upload(stream: Stream, file: disk.Source, first: int, target: DeviceArray) -> None:
    owner, address, nbytes = target._block, target._address, target.nbytes
    if nbytes > large_copies.AT_ONCE:
        ring = _ring_for_reading(stream, nbytes)
        pieces = _pieces(stream, file.read, first, nbytes, ring.slot_bytes)
        await large_copies.upload(stream, owner, address, pieces, ring)
    elif nbytes:
        staging = await stream.stage(nbytes)
        async with plain_nursery() as nursery:
            for piece in _pieces(stream, file.read, first, nbytes, host_copies.PIECE):
                nursery.start_soon(piece.move, staging, piece.offset)
        record = records.upload(address, staging.address, nbytes)
        await stream.enqueue(add_records, ([record], (owner, staging)))


async def _download(stream: Stream, source: DeviceArray) -> list[Block]:
    """Returns the staging with its bytes, if it has any, in a list that a thread can empty.

    It waits even for no bytes, so that no file appears after work that has failed.
    """
    staged = []
    if source.nbytes:
        staged.append(staging := await stream.stage(source.nbytes))
        record = records.download(staging.address, source._address, source.nbytes)
        await stream.enqueue(add_records, ([record], (source._block, staging)))
    else:
        stream.check()
    await stream.waits.synchronize()
    return staged
