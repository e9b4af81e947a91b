"""Making, filling and moving arrays: what may be given as `data` and as `out`.

New arrays are counted in `account`, so that they draw on a fork's reservation.
"""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable
from typing import Any

import numpy as np
import numpy.typing as npt

from .._arrays import conversion, host, imports
from .._arrays.device_array import DeviceArray
from .._arrays.dtypes import NARROW_FLOAT_TYPES, hidden_fields_error, may_hide_fields, stands_for
from .._arrays.host import HostArray
from .._arrays.layout import Layout, layout_of
from .._arrays.mistakes import check_awaited
from .._backends import records
from .._backends.records import COPY, command
from .._core.blocks import Account, Block
from .._core.commands import CommandBuffer
from .._core.pool import Pool
from .._runtime.queueing import OpQueue, add_records
from .._runtime.stream import Stream
from . import strided, transfer
from .arguments import wrong_device
from .staged import INLINE, Copies, host_end_of

_BYTE = np.dtype(np.uint8)
#: We cannot tell what another library's array was cut from, so we treat it as a view of bytes.
_UNKNOWN = layout_of((), _BYTE)

#: The most records in one op of a fill. An op is never split, so it must fit even in a stream that
#: is nearly full.
_MOST_FILL_RECORDS = 48


async def uninitialized(queue: OpQueue, account: Account, layout: Layout) -> DeviceArray:
    """A new array that may hold an old secret. Overwrite all of it before a user gets it."""
    block = await queue.resources.memory.take(layout.nbytes, account)
    queue.check()
    if block.span.secret and not isinstance(queue, Stream):  # a graph writes it only when replayed
        await _wipe(queue, queue.device.memory, block)
    return DeviceArray(queue.device, block, block.address, layout)


async def empty(queue: OpQueue, account: Account, layout: Layout) -> DeviceArray:
    array = await uninitialized(queue, account, layout)
    block, pool = array._block, queue.device.memory
    if not (block.span.secret and block.nbytes):
        return array
    if (span := pool.take_clean(block.nbytes)) is not None:
        clean = Block(span, block.nbytes, block.account)
        return DeviceArray(queue.device, clean, clean.address, layout)
    # A queued fill would not do: any context may write a new array at once, and could be first.
    await _wipe(queue, pool, block)
    return array


async def zeros(queue: OpQueue, account: Account, layout: Layout) -> DeviceArray:
    array = await uninitialized(queue, account, layout)
    await fill(queue, array, b"\0")
    return array


async def pinned_empty(queue: OpQueue, layout: Layout) -> HostArray:
    """A new pinned array. It is zeroed, because the same pool stages copies of secrets."""
    pinned, pool = queue.resources.pinned, queue.device.pinned
    block = await pinned.take(layout.nbytes, pinned.account)
    queue.check()
    if block.nbytes <= INLINE:
        pool.wipe([block.span])
    else:
        await _wipe(queue, pool, block)
    return host.pinned_array(queue.device, block, layout)


async def _wipe(queue: OpQueue, pool: Pool, block: Block) -> None:
    """Zero a block in a thread.

    The thread holds the block, so a cancelled call can leave at once.
    """
    kept = [block]

    def wipe() -> None:
        pool.wipe([kept[0].span])
        kept.clear()

    await queue.resources.workers.start(wipe).result()
    queue.check()


def follow_producer(queue: OpQueue, buffer: CommandBuffer, operand: tuple[int, object]) -> None:
    """An op that makes later work wait for another library's stream.

    The operand is that stream, and an object that keeps it alive.
    """
    queue.add_stream_wait(buffer, operand[0])
    buffer.retained.add(operand[1])


async def borrow(
    queue: OpQueue,
    account: Account,
    value: Any,
    as_bytes: bool = False,
    writable: bool = False,
    any_dtype: bool = False,
) -> DeviceArray:
    """Return any array on the device as a `DeviceArray`, and order our work after its producer's.

    The result is a view, unless the array is strided and has to be copied.

    With `as_bytes`, the result is flat bytes. With `any_dtype`, so is that of an array whose dtype
    is a `stand_in`, which would otherwise be refused. In both cases a `writable` array will be
    overwritten whole, so we refuse one that may have other fields in its gaps.
    """
    device, writes_bytes = queue.device, writable and (as_bytes or any_dtype)
    if type(value) is DeviceArray:
        if value._device is not device:
            raise wrong_device(device, value)
        if writes_bytes and value._may_hide_fields():
            raise hidden_fields_error()
        return value._view(0, (value.nbytes,), _BYTE) if as_bytes else value
    if not imports.lives_on(device, value):
        check_awaited(value, "out" if writable else "the array")
        raise TypeError(
            f"expected an array on the device, not {type(value).__name__}: see gpu.to_device"
        )
    await queue.wait_until_unlocked()
    borrowed = imports.borrow(device, value, queue.handle)
    theirs = borrowed.layout
    if any_dtype and stands_for(theirs.dtype):
        as_bytes = True
    ours = layout_of(*(((theirs.nbytes,), _BYTE) if as_bytes else (theirs.shape, borrowed.dtype())))
    if writable and (theirs.readonly or not theirs.contiguous):
        raise ValueError("an `out` on the device must be writable and C-contiguous")
    if writes_bytes and may_hide_fields(theirs.dtype, _BYTE):
        raise hidden_fields_error()
    if borrowed.stream is not None:
        await queue.enqueue(follow_producer, (borrowed.stream, borrowed))
    if theirs.contiguous:
        return DeviceArray(device, borrowed, borrowed.address, ours, _UNKNOWN)
    packed = await uninitialized(queue, account, ours)
    _pass_on_secrecy(queue, borrowed, packed)
    await strided.pack(queue, borrowed, packed)
    return packed


def is_on_device(queue: OpQueue, value: object) -> bool:
    cls = type(value)
    if cls is np.ndarray or cls is bytes:
        return False
    if cls is DeviceArray:
        return True
    return not conversion.is_beyond_dlpack(value) and imports.lives_on(queue.device, value)


async def on_host(queue: OpQueue, read: Callable[[Any], HostArray], value: object) -> HostArray:
    """Returns `read(value)`, from a thread if another library has to convert the value."""
    if not host.needs_converting(value):
        return read(value)
    workers = queue.resources.workers
    queue.check()
    array = await queue.bridge.call(workers.in_thread, workers.copy_limiter, read, value)
    queue.check()
    return array


def _is_idle_cpu_tensor(queue: OpQueue, value: Any) -> bool:
    """Whether a value is a tensor that the CPU device may read at once, as host memory.

    On that device a tensor also counts as device memory, and queued work may still write it.
    """
    if queue.device.info.kind != "cpu" or not imports.is_tensor(value):
        return False
    address = value.data_ptr() if value.layout == sys.modules["torch"].strided else 0
    return not any(
        isinstance(used, imports.Foreign)
        or (isinstance(used, Block) and used.address <= address < used.address + used.nbytes)
        for used in queue.retained_on_device()
    )


def _check_match(source: Any, out: Any) -> None:
    if out.shape != source.shape or out.dtype != source.dtype:
        raise ValueError(
            f"`out` must have the data's shape and dtype, {source.shape} {source.dtype}, but has "
            f"{out.shape} {out.dtype}"
        )


def _check_size(source: Any, out: Any) -> None:
    if out.nbytes != source.nbytes:
        raise ValueError(f"`out` must have the data's {source.nbytes} bytes, but has {out.nbytes}")


def to_device(queue: OpQueue, account: Account, data: Any, out: Any) -> Awaitable[DeviceArray]:
    if type(data) is np.ndarray and out is None:
        return _upload(queue, account, data, layout_of(data.shape, data.dtype))
    return queue.bridge.call(_convert_to_device, queue, account, data, out)


async def _convert_to_device(queue: OpQueue, account: Account, data: Any, out: Any) -> DeviceArray:
    target = None if out is None else await borrow(queue, account, out, writable=True)
    if target is None or not (target._may_hide_fields() and target.size):
        return await _to_device(queue, account, data, target)
    whole = await uninitialized(queue, account, target._layout)
    await _to_device(queue, account, data, whole)
    _pass_on_secrecy(queue, whole._block, target)
    await strided.copy_fields(queue, whole, target)
    return target


async def _to_device(
    queue: OpQueue, account: Account, data: Any, target: DeviceArray | None
) -> DeviceArray:
    """Copy `data` to a new array, or over every byte of `target`, gaps included."""
    if type(data) is np.ndarray:
        source = data
    elif is_on_device(queue, data) and not _is_idle_cpu_tensor(queue, data):
        return await _copy(queue, account, await borrow(queue, account, data), target)
    elif isinstance(data, int | float | complex | np.generic) and not isinstance(data, str | bytes):
        if target is not None:
            await fill(queue, target, item_bytes(data, target.dtype))
            return target
        source = np.asarray(data)
    else:
        source = await on_host(queue, host.as_array, data)
    layout, is_scalar = layout_of(source.shape, source.dtype), isinstance(data, np.generic)
    as_bytes = isinstance(data, bytes) or (not is_scalar and host.is_bytes_like(data))
    if target is None:
        flat = as_bytes and not is_scalar
        return await _upload(
            queue, account, source, layout_of((source.nbytes,), _BYTE) if flat else layout
        )
    (_check_size if as_bytes else _check_match)(source, target)
    await _upload(queue, account, source, layout, target)
    return target


async def _upload(
    queue: OpQueue,
    account: Account,
    source: HostArray,
    layout: Layout,
    out: DeviceArray | None = None,
) -> DeviceArray:
    end = host_end_of(queue.device, source)
    if end.pinned is not None:
        await transfer.follow_copies_to(queue, [end])
        if out is None:
            out = await queue.bridge.call(uninitialized, queue, account, layout)
    if out is not None:
        await transfer.carry_out(queue, Copies([end], [], False, out._block, out._address))
        return out
    copies = Copies([end], [], False, None, 0, layout.nbytes, account)
    await transfer.carry_out(queue, copies)
    return DeviceArray(queue.device, copies.owner, copies.address, layout)


async def _copy(
    queue: OpQueue, account: Account, source: DeviceArray, target: DeviceArray | None
) -> DeviceArray:
    if target is None:
        target = await uninitialized(queue, account, source._layout)
    _check_match(source, target)
    distance = abs(source._address - target._address)
    if not distance or not source.nbytes:
        return target
    if distance < source.nbytes:
        source = await _copy(queue, account, source, None)
    _pass_on_secrecy(queue, source._block, target)
    record = command(COPY, target._address, source._address, source.nbytes)
    await queue.enqueue(add_records, ([record], (source._block, target._block)))
    return target


def _pass_on_secrecy(queue: OpQueue, source: object, target: DeviceArray) -> None:
    """`source` owns the memory. Another library's array may be a view of any secret of ours."""
    if source.span.secret if type(source) is Block else queue.device.has_had_secrets:
        queue.device.mark_secret(target._block)


async def to_host(stream: Stream, account: Account, array: Any, out: Any) -> HostArray:
    if type(out) is DeviceArray:
        raise TypeError("to_host's `out` is on the host: copy on the device with to_device")
    target = out if out is None else await on_host(stream, host.as_target, out)
    if type(array) is not DeviceArray or array._device is not stream.device:
        array = await stream.bridge.call(borrow, stream, account, array)
    if target is None:
        target = np.empty(array._layout.shape, array.dtype)
        end = host_end_of(stream.device, target)
        await transfer.carry_out(stream, Copies([], [end], True, array._block, array._address))
        return target
    (_check_size if host.is_bytes_like(out) else _check_match)(array, target)
    end = host_end_of(stream.device, target, True)
    # A `run` that has copied the target up would otherwise copy its old values back over these.
    claim = stream.claims.join([end.view], [])
    try:
        if claim.ahead:
            await transfer.wait_for_turn(stream, claim)
        if end.pinned is not None:
            await transfer.follow_copies_to(stream, [end])
        await transfer.carry_out(stream, Copies([], [end], True, array._block, array._address))
    finally:
        stream.claims.release(claim)
    return out if isinstance(out, np.ndarray) else target


async def fill(queue: OpQueue, array: DeviceArray, item: bytes) -> None:
    commands = _fill_records(array._address, array.nbytes, item) if array.nbytes else []
    for first in range(0, len(commands), _MOST_FILL_RECORDS):
        await queue.enqueue(
            add_records, (commands[first : first + _MOST_FILL_RECORDS], (array._block,))
        )


def _fill_records(address: int, nbytes: int, item: bytes) -> list[bytes]:
    for width in (1, 2, 4):
        if item == item[:width] * (len(item) // width) and not address % width:
            return [records.fill(address, item[:width], nbytes // width)]
    # No driver call repeats a longer pattern: write one item, and double it until all is full.
    width = 1 if (address | len(item)) % 4 else 4
    offsets = range(0, len(item), width)
    commands = [records.fill(address + at, item[at : at + width], 1) for at in offsets]
    filled = len(item)
    while filled < nbytes:
        more = min(filled, nbytes - filled)
        commands.append(records.command(records.COPY, address + filled, address, more))
        filled *= 2
    return commands


def item_bytes(value: Any, dtype: np.dtype[Any]) -> bytes:
    """The bytes of `value` as one item of `dtype`.

    It may be rounded to a float, but not changed.
    """
    item, is_narrow = np.zeros((), dtype), type(value) in NARROW_FLOAT_TYPES
    try:
        if dtype.kind in "biu":
            if value != int(value) or (dtype.kind == "b" and value not in (0, 1)):
                raise ValueError
            item[...] = int(value)
        elif dtype.type in NARROW_FLOAT_TYPES:
            # Which casts count as the same kind differs between the versions of ml_dtypes.
            item[...] = wide = np.frombuffer(item_bytes(value, np.dtype(np.float64)))[0]
            # Those that have no infinity, no zero or no sign give NaN for what they cannot hold.
            if np.isnan(item) != np.isnan(wide):
                raise ValueError
        else:
            np.copyto(item, float(value) if is_narrow else value, casting="same_kind")
            if not _is_kept(np.asarray(value), item):
                raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{value!r} is not a {dtype} value, so it cannot fill `out`") from None
    return item.tobytes()


def _is_kept(given: npt.NDArray[Any], item: npt.NDArray[Any]) -> bool:
    """Whether `item` still equals `given`.

    Even a cast within one kind can truncate times and text, and wrap the integers of a record.
    """
    if given.dtype == item.dtype or item.dtype.kind in "fc":
        return True
    if given.dtype.names and item.dtype.names:
        fields = zip(given.dtype.names, item.dtype.names, strict=True)
        return all(_is_kept(given[theirs], item[ours]) for theirs, ours in fields)
    if item.dtype.kind in "SU":
        return bool((given.astype(item.dtype.kind) == item).all())
    return item.astype(given.dtype).tobytes() == np.broadcast_to(given, item.shape).tobytes()
