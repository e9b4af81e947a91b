"""All that `crypto` needs from the runtime beyond the public API.

All device memory that `crypto` touches is marked as secret, so that `gpu.empty` never shows what it
held. That happens here, as soon as `crypto` gets hold of it and so before any cancellation: the
caller's arrays come through `device_bytes` or `borrow_each`, and its own from `empty`.
"""

from __future__ import annotations

import contextlib
import functools
import traceback
from collections.abc import Awaitable, Callable, Sequence
from operator import attrgetter
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike
from trio import CancelScope, ClosedResourceError, WouldBlock
from trio.lowlevel import checkpoint, checkpoint_if_cancelled, enable_ki_protection

from .._arrays import exports, host, imports
from .._arrays.device_array import DeviceArray
from .._arrays.host import is_bytes_like, needs_converting
from .._arrays.layout import layout_of
from .._arrays.mistakes import check_awaited, whole_number
from .._backends import records
from .._backends.cpu import native
from .._compilers import cache
from .._core.blocks import Account
from .._core.stream_state import Status
from .._errors import GpuMemoryError
from .._ops import copy, events, joining, launch, transfer
from .._ops.arguments import wrong_device
from .._ops.joining import OpenBuffer
from .._ops.launch import Call
from .._ops.staged import Copies, host_end_of
from .._runtime.errors import BrokenGpuError, leaving
from .._runtime.queueing import OpQueue, add_records
from .._runtime.stream import Stream
from .context import GpuContext

__all__ = [
    "Call",
    "OpenBuffer",
    "Reserving",
    "WipedOnError",
    "address",
    "borrow_each",
    "cached",
    "call_in_trio",
    "check_awaited",
    "describe",
    "device_bytes",
    "empty",
    "follow",
    "host_array",
    "host_target",
    "in_thread",
    "is_bytes_like",
    "is_on_device",
    "is_ordinary",
    "join_and_wait",
    "launch_together",
    "max_shared_bytes",
    "memory_limit",
    "multiprocessors",
    "nbytes",
    "needs_converting",
    "no_items",
    "pinned_empty",
    "upload",
    "whole_number",
]

T = TypeVar("T")

#: A fork that reserves less has no room for any pieces, and is taken to have no reservation.
_LEAST_RESERVATION = 4096
#: The accounts that `Reserving` has open.
_turns: set[Account] = set()
#: Items looked at between two checkpoints. Another library's array takes some microseconds.
_AT_ONCE = 512
_BYTE = np.dtype(np.uint8)

#: Of one of our arrays. They are mapped over long lists, where a Python function would be slow.
address: Callable[[DeviceArray], int] = attrgetter("_address")
nbytes: Callable[[DeviceArray], int] = attrgetter("_layout.nbytes")
_block = attrgetter("_block")


def call_in_trio(gpu: GpuContext, async_fn: Callable[[], Awaitable[T]]) -> Awaitable[T]:
    """Make an asyncio task's call in a Trio task."""
    return gpu._queue.bridge.call(async_fn)


def is_on_device(gpu: GpuContext, value: object) -> bool:
    return type(value) is DeviceArray or copy.is_on_device(gpu._queue, value)


def is_ordinary(gpu: GpuContext, buffer: Any) -> bool:
    """Whether bytes are in host memory that no queued work can be using."""
    if type(buffer) is bytes:
        return True
    on_host = type(buffer) is not DeviceArray
    return on_host and host.pinned_owner(gpu._queue.device, buffer) is None


async def device_bytes(gpu: GpuContext, value: object, *, writable: bool = False) -> DeviceArray:
    """The bytes of an array on the device, in C order. A strided one is copied, or refused."""
    device = gpu._queue.device
    if type(value) is not DeviceArray:
        device.mark_secret(value)  # what comes back may be only a copy of it
        value = await gpu._call(copy.borrow, gpu._account, value, True, writable)
    elif value._layout.dtype is not _BYTE or value.ndim != 1 or value._device is not device:
        value = await copy.borrow(gpu._queue, gpu._account, value, True, writable)
    device.mark_secret(value._block)
    return value


async def borrow_each(gpu: GpuContext, items: Sequence[Any]) -> list[Any]:
    """The items, with a `DeviceArray` in place of each contiguous array of another library.

    The context's later work follows their producers. Nothing is copied.
    """
    return await gpu._call(_borrow_each, items)


async def _borrow_each(queue: OpQueue, items: Sequence[Any]) -> list[Any]:
    borrowed, device, mark_secret = list(items), queue.device, queue.device.mark_secret
    producers: dict[int | None, imports.Foreign] = {}
    for index, item in enumerate(items):
        if index and not index % _AT_ONCE:
            await checkpoint()
        if type(item) is DeviceArray:
            if item._device is not device:
                raise wrong_device(device, item)
            mark_secret(item._block)
            continue
        foreign = imports.borrow_from_library(device.gpu, item)
        if foreign is None and copy.is_on_device(queue, item):
            await queue.wait_until_unlocked()
            foreign = imports.borrow(device, item, queue.handle)
        if foreign is not None and (layout := foreign.layout).contiguous:
            layout = layout_of((layout.nbytes,), _BYTE)
            borrowed[index] = DeviceArray(device, foreign, foreign.address, layout)
            producers[foreign.stream] = foreign
    for stream, foreign in producers.items():
        mark_secret(foreign)
        if stream is not None:
            await queue.enqueue(copy.follow_producer, (stream, foreign))
    return borrowed


@enable_ki_protection
async def empty(gpu: GpuContext, count: int, dtype: DTypeLike = _BYTE) -> DeviceArray:
    """A flat array. It may still hold another call's secret, so write all that a caller gets.

    It is a checkpoint only if it has to wait for memory.
    """
    queue, layout = gpu._queue, layout_of((int(count),), np.dtype(dtype))
    queue.check()
    memory = queue.resources.memory
    if isinstance(queue, Stream) and (block := memory.take_nowait(layout.nbytes, gpu._account)):
        array = DeviceArray(queue.device, block, block.address, layout)
    else:
        array = await gpu._call(copy.uninitialized, gpu._account, layout)
    queue.device.mark_secret(array._block)
    return array


@enable_ki_protection
async def upload(gpu: GpuContext, data: host.HostArray, out: DeviceArray) -> None:
    """As `gpu.to_device`, for a flat host array and an `out` of its size. It need not yield."""
    queue = gpu._queue
    try:
        await checkpoint_if_cancelled()
        end = host_end_of(queue.device, data)
        await transfer.carry_out(queue, Copies([end], [], False, out._block, out._address))
    except BaseException as error:
        await leaving(error, queue.bridge)
        raise


async def pinned_empty(gpu: GpuContext, count: int, dtype: DTypeLike) -> host.HostArray:
    """As `empty`, in pinned memory. It is not zeroed either."""
    return await gpu._call(_pinned_empty, count, np.dtype(dtype))


async def _pinned_empty(stream: OpQueue, count: int, dtype: np.dtype[Any]) -> host.HostArray:
    pinned, layout = stream.resources.pinned, layout_of((count,), dtype)
    block = await pinned.take(layout.nbytes, pinned.account)
    array = host.pinned_array(stream.device, block, layout)
    block.defer_free_by(None)  # no user gets it, so only our own work can be using it
    return array


def describe(gpu: GpuContext, value: object) -> tuple[tuple[int, ...], int]:
    """The shape and item size of an array on the device."""
    if isinstance(value, DeviceArray):
        return value.shape, value.dtype.itemsize
    stream = None if gpu.device.kind == "cpu" else exports.NO_ORDERING
    layout = imports.borrow(gpu._queue.device, value, stream).layout
    return layout.shape, layout.itemsize


def no_items(array: DeviceArray, dtype: DTypeLike) -> DeviceArray:
    """An empty view, for a parameter that a kernel is not to use."""
    return array._view(0, (0,), np.dtype(dtype))


def host_array(value: object, name: str) -> host.HostArray:
    """An array of any dtype but objects, or a bytes-like's bytes. Errors call it `name`."""
    return host.as_array(value, name, any_dtype=True)


def host_target(out: object) -> host.HostArray:
    """As `host_array`, but sure to be a writable view of the object's own memory."""
    return host.as_target(out, any_dtype=True)


def multiprocessors(gpu: GpuContext) -> int:
    return gpu._queue.device.backend.multiprocessors


def max_shared_bytes(gpu: GpuContext) -> int:
    """The most shared memory that a block can have."""
    return _max_shared_bytes(gpu._queue.device.backend)


@functools.cache
def _max_shared_bytes(backend: Any) -> int:
    if backend.info.kind == "cpu":
        return native.MAX_SHARED_BYTES
    return int(backend.context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))


def memory_limit(gpu: GpuContext) -> int | None:
    """What calls have to fit: the reservation of the nearest fork with one, or else the limit."""
    for account in gpu._account.lineage():
        if account.reserved >= _LEAST_RESERVATION and account not in _turns:
            return account.reserved
    return gpu._queue.resources.memory_limit


class Reserving:
    """As `fork(reserve=)`, but on the same stream, so that its waits are shared with other tasks'.

    `nbytes` is an upper bound. If that much can never be had, the work may still fit, and so it
    goes ahead with no reservation.
    """

    def __init__(self, gpu: GpuContext, nbytes: int) -> None:
        self._gpu, self._nbytes, self._reserved = gpu, nbytes, gpu

    @enable_ki_protection
    async def __aenter__(self) -> GpuContext:
        gpu, stream = self._gpu, self._gpu._queue
        stream.check()
        with contextlib.suppress(GpuMemoryError):
            account = await stream.resources.memory.reserve(
                self._nbytes, gpu._account, strict=False
            )
            _turns.add(account)
            self._reserved = type(gpu)(gpu._executor, stream, account)
        return self._reserved

    @enable_ki_protection
    async def __aexit__(self, *error: object) -> None:
        if self._reserved is not self._gpu:
            _turns.discard(self._reserved._account)
            self._gpu._queue.resources.memory.release(self._reserved._account)


@enable_ki_protection
async def launch_together(
    gpu: GpuContext, *calls: Call, reading: Sequence[DeviceArray] = ()
) -> None:
    """Queue launches with no cancellation point between them. The caller goes on to a wait.

    A launch keeps its arguments in use until it has ended. Arrays that it finds only through a
    table of addresses must be named in `reading`.
    """
    queue = gpu._queue
    try:
        await checkpoint_if_cancelled()
        queue.check()
        await launch.launch_together(queue, calls)
        if reading:
            queue.enqueue_now(add_records, ((), list(map(_block, reading))))
    except BaseException as error:
        await leaving(error, queue.bridge)
        raise


class WipedOnError:
    """If its block is cancelled or raises, zeros follow the work that the context has queued.

    The exit does not wait for the device. A context that has been closed takes no more work.
    """

    def __init__(self, gpu: GpuContext, secret: DeviceArray) -> None:
        self._queue, self._secret = gpu._queue, secret

    async def __aenter__(self) -> None:
        pass

    @enable_ki_protection
    async def __aexit__(self, kind: type[BaseException] | None, *error: object) -> None:
        stream, secret = self._queue, self._secret
        if kind is None or not isinstance(stream, Stream) or stream.state.status is not Status.OPEN:
            return
        zeros = [records.fill(secret._address, b"\0", secret.nbytes)], (secret._block,)
        with contextlib.suppress(BrokenGpuError, ClosedResourceError):
            try:
                stream.enqueue_now(add_records, zeros)
            except WouldBlock:  # even the backlog of `launch_nowait` is full
                with CancelScope(shield=True):
                    await stream.enqueue(add_records, zeros)


def join_and_wait(
    gpu: GpuContext, kind: type[OpenBuffer], call: joining.Joiner[T]
) -> Awaitable[T] | None:
    """Make a call in a launch that it shares with others. None if it needs too much room."""
    stream, account = gpu._queue, gpu._account
    if not isinstance(stream, Stream) or call.room > stream.staging.most_mirrored:
        return None
    if account.parent is not None and (limit := memory_limit(gpu)) and call.room > limit // 8:
        return None
    return _join_and_wait(stream, account, kind, call)


@enable_ki_protection
async def _join_and_wait(
    stream: Stream, account: Account, kind: type[OpenBuffer], call: joining.Joiner[T]
) -> T:
    try:
        if call.is_ordered:
            # Let other tasks first queue what their calls depend on. Queued between those calls,
            # it would keep them from sharing a launch.
            stream.announce()
            await checkpoint()
        else:
            await checkpoint_if_cancelled()
        try:
            stream.enqueue_nowait(joining.join, (kind, call, None), True)
            blocked = False
        except WouldBlock:
            blocked = True
        if blocked:
            await joining.wait_and_join(stream, account, kind, call)
        await stream.waits.synchronize()
        return call.collect()
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # those of the subclass hold memory too
        await leaving(error, stream.bridge)
        raise
    finally:
        call.forget()


@enable_ki_protection
def follow(gpu: GpuContext, fork: GpuContext) -> None:
    """Order the context's later work and waits after what a fork has queued. Never raises."""
    if gpu._stream.state.status is Status.OPEN:
        with contextlib.suppress(BrokenGpuError):
            events.follow(gpu._stream, fork._stream)


async def in_thread(gpu: GpuContext, fn: Callable[..., T], *args: object) -> T:
    """For host work that is too long for the loop. Cancellation waits for it.

    Clean-up may need it after the context has been closed.
    """
    resources = gpu._queue.resources
    resources.health.check_thread()
    return await resources.workers.in_thread(resources.workers.copy_limiter, fn, *args)


def cached(name: str) -> Callable[[Any], Any]:
    """Keep a kernel's machine code on disk, for as long as nothing changes that it depends on."""

    def register(kernel: Any) -> Any:
        cache.register(kernel, name)
        return kernel

    return register
