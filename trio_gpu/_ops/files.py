"""`read_file` and `write_file`: copies whose end on the host is a file.

Native threads read into pinned staging and write from it, so the host copies each byte only once.
A file that fits its staging is read before its upload is queued, and written after its download has
ended, so a slow disk holds up no other work. A larger one goes through its staging as a ring.

Any number of calls may be waiting, so a call opens its file only once it has its memory. A small
one then closes it without waiting for the device. A large one cannot, but it holds a ring, and an
executor has staging for only a few of those.
"""

from __future__ import annotations

import os
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
import trio
from trio.lowlevel import RunVar, enable_ki_protection

from .._arrays.device_array import DeviceArray
from .._arrays.layout import layout_of
from .._arrays.mistakes import check_awaited, whole_number
from .._backends import records
from .._core.blocks import Account, Block
from .._core.commands import CommandBuffer, Submission
from .._core.dependencies import Gate
from .._native.copies import HostCopy
from .._runtime.queueing import add_records
from .._runtime.scopes import Uninterrupted, wait_at_exit
from .._runtime.stream import Stream
from .._runtime.workers import new_limiter
from . import copy, disk, staged, transfer

T = TypeVar("T")

_BYTE = np.dtype(np.uint8)


class _Limiters:
    """One Trio run's limiters for files.

    Copies of memory use others, so no slow disk delays them.
    """

    def __init__(self) -> None:
        self.threads = new_limiter(32)
        #: Unlimited, so that a cancelled call never queues to close its file. The limit on open
        #: files bounds these threads anyway.
        self.closing_threads = new_limiter(sys.maxsize)
        #: For files that fit their staging, and for those that stay open while waiting for memory.
        self.open_files, self.kept_open = trio.CapacityLimiter(64), trio.CapacityLimiter(64)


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
            target = await copy.uninitialized(stream, account, layout_of((nbytes,), _BYTE))
        elif target.nbytes != nbytes:
            raise ValueError(
                f"`out` has {target.nbytes:,} bytes, but {nbytes:,} are to be read from "
                f"{file.path!r}: to read just what fits, pass `nbytes=out.nbytes`"
            )
        if nbytes:
            await _upload(stream, file, offset, target)
    return target


async def write_file(stream: Stream, account: Account, path: Any, data: Any) -> None:
    file = disk.Draft(_parse_path(path))
    source = await copy.borrow(stream, account, data, as_bytes=True)
    await _in_thread(stream, file.check)
    nbytes = source.nbytes
    staging = await stream.stage(min(nbytes, staged.RING))
    if nbytes > staged.RING:
        async with Uninterrupted(_closing(stream, file), "write_file"):
            host = await _in_thread(stream, file.begin), 0, nbytes
            await _move(stream, file, _host_copy(stream, False, host, source, staging), source)
            del staging  # other copies may have it during the slow sync
            return await _in_thread(stream, file.publish, trio.from_thread.check_cancelled)
    # Sync even if there are no bytes, so that no file appears after work that has failed.
    download = [records.download(staging.address, source._address, nbytes)] * bool(nbytes)
    await stream.enqueue(add_records, (download, (source._block, staging)), True)
    await stream.waits.synchronize()
    async with _open_for_a_moment(stream, file):
        host = await _in_thread(stream, file.begin), 0, nbytes
        if nbytes:
            await _move(stream, file, _host_copy(stream, False, host, source, staging), source)
        del staging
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


@asynccontextmanager
@enable_ki_protection
async def _admitted(stream: Stream, file: disk.File) -> AsyncIterator[None]:
    async with _limiters().open_files, _closing(stream, file):
        yield


def _open_for_a_moment(stream: Stream, file: disk.File) -> Uninterrupted[None]:
    """Take one of the limited slots for an open file, and close the file afterwards.

    The block must not wait for the device, or stalled calls could keep all the slots for ever.
    """
    return Uninterrupted(_admitted(stream, file), "a file call")


# The copies.


async def _upload(stream: Stream, file: disk.Source, first: int, target: DeviceArray) -> None:
    nbytes = target.nbytes
    staging = await stream.stage(min(nbytes, staged.RING))
    if nbytes > staged.RING:
        return await _read_range(stream, file, first, target, staging)
    async with _open_for_a_moment(stream, file):
        await _read_range(stream, file, first, target, staging)
    record = records.upload(target._address, staging.address, nbytes)
    await stream.enqueue(add_records, ([record], (target._block, staging)))


async def _read_range(
    stream: Stream, file: disk.Source, first: int, target: DeviceArray, staging: Block
) -> None:
    host = await _in_thread(stream, file.begin, first, target.nbytes), first, target.nbytes
    await _move(stream, file, _host_copy(stream, True, host, target, staging), target)
    await _in_thread(stream, file.end)


def _host_copy(
    stream: Stream, is_upload: bool, host: tuple[int, int, int], array: DeviceArray, staging: Block
) -> HostCopy:
    submitter = stream.state.stream.submitter
    return HostCopy(is_upload, host, array._address, staging, 0, staging.nbytes, submitter)


def _add_ring(
    stream: Stream, buffer: CommandBuffer, operand: tuple[HostCopy, DeviceArray]
) -> tuple[Gate, Submission]:
    host_copy, array = operand
    buffer.retained.update((host_copy, host_copy.staging, array._block))
    buffer.add(host_copy.record(False), host_copy.operations)
    return staged.close_gate(stream)


async def _move(stream: Stream, file: disk.File, host_copy: HostCopy, array: DeviceArray) -> None:
    """Copy between the file and the staging. A ring also copies between that and the device."""
    gate = None
    try:
        if host_copy.is_ring:
            gate, end = await stream.enqueue(_add_ring, (host_copy, array))
            host_copy.start()
            await transfer.through_gate(stream, [host_copy], gate, end, not host_copy.is_upload)
        else:
            (host_copy.start if host_copy.is_upload else host_copy.start_from_staging)()
            await stream.resources.workers.wait_for_copies([host_copy])
    except BaseException:
        host_copy.stop()
        await transfer.settle(stream, [host_copy])
        raise
    finally:
        if gate is not None:
            gate.open()
    if error := transfer.check(stream, [host_copy]):
        raise file.error(error)
    if stream.state.shared and gate is not None:
        stream.state.stream.flush()  # a launch by hand may come next
