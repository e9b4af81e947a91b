"""The half of `launch` and `run` that waits: for a cold kernel, for room, for memory or for a turn.

Host arrays that cannot go in an arena get device memory of their own, and are copied one by one.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import byte_bounds

from .._arrays.device_array import DeviceArray
from .._arrays.host import HostArray, share_memory
from .._arrays.layout import layout_of, padded
from .._core.accounts import Account
from .._core.pool import ALIGNMENT
from .._runtime.errors import NotReady
from .._runtime.queueing import OpQueue
from .._runtime.stream import Stream
from . import host_copies, transfer
from .binding import Binding, Operand
from .launch import Bound, warm

#: A binding knows its arrays' layouts, and takes only their addresses and their memory.
_ANY_LAYOUT = layout_of((), np.dtype(np.uint8))


class _Host(NamedTuple):
    #: Which of the launch's values it is, and the array in the order that it has on the device.
    index_: int
    array: HostArray
    written: bool
    start: int
    stop: int


async def finish(queue: OpQueue, account: Account, unready: Bound, operand: Operand) -> None:
    """Carry out a launch for which `enqueue_nowait` would have blocked.

    A `run` is waited for, and any results that are left in the operand are then ready.
    """
    values, results = operand
    queue.claims.give_back(results, False)
    binding = await warm(queue, unready, values)
    if not binding.hosts:
        await _enqueue(queue, binding, values, binding.awaited)
    elif not await _enqueue_with_arena(queue, binding, operand):
        assert isinstance(queue, Stream)  # a capture has no staging, and has said so by now
        return await _copy_and_launch(queue, account, binding, list(values))
    if binding.awaited:
        assert isinstance(queue, Stream)
        await queue.waits.synchronize()


async def _enqueue(queue: OpQueue, binding: Binding, values: Sequence[Any], awaited: bool) -> None:
    """For a launch whose arrays are all on the device."""
    while True:
        with contextlib.suppress(NotReady):
            return await queue.enqueue(binding.encode, (values, []), awaited)
        await queue.stage(1)  # its report needs pinned memory, and this makes the pool grow


async def _enqueue_with_arena(queue: OpQueue, binding: Binding, operand: Operand) -> bool:
    """Says whether it could. A lack of staging is waited out, since that comes back by itself."""
    while True:
        was_short = queue.staging.is_short()  # afterwards, that could be this call's own doing
        try:
            await queue.enqueue(binding.encode, operand, binding.awaited)
            return True
        except NotReady:
            queue.claims.give_back(operand[1], False)
        if not (was_short and isinstance(queue, Stream)):
            return False
        await queue.wait_for_staging()


async def _copy_and_launch(
    stream: Stream, account: Account, binding: Binding, values: list[Any]
) -> None:
    hosts, awaited = [], binding.awaited
    for index, layout, written in binding.hosts:
        array = values[index].T if layout.order == "F" else values[index]
        hosts.append(_Host(index, array, written, *byte_bounds(array)))
    offsets, nbytes = _place(binding.plan.name, hosts)

    claims = stream.claims
    claim = claims.join(
        [host.array for host in hosts if host.written],
        [host.array for host in hosts if awaited and not host.written],
    )
    # A smaller array is copied in one step, so it is seen wholly before or after any write.
    large = (host for host in hosts if host.array.nbytes > host_copies.INLINE)
    reading = claims.read(host.array for host in large if not host.written)
    try:
        await transfer.wait_for_turn(stream, claim)
        memory = await stream.resources.memory.take(nbytes, account)
        addresses = {index: memory.address + offset for index, offset in offsets.items()}
        for host in _distinct(hosts, addresses):
            await transfer.upload(stream, memory, addresses[host.index_], host.array)
        claims.release(reading)
        for index, address in addresses.items():
            values[index] = DeviceArray(stream.device, memory, address, _ANY_LAYOUT)
        await _enqueue(stream, binding.placed(), values, False)
        if awaited:
            results = _distinct([host for host in hosts if host.written], addresses)
            downloads = [transfer.Download(memory, addresses[h.index_], h.array) for h in results]
            await transfer.download(stream, downloads)
    finally:
        claims.release(reading)
        claims.release(claim)


def _distinct(hosts: Sequence[_Host], addresses: dict[int, int]) -> Iterator[_Host]:
    """An array that is passed twice is copied once. Views of different fields are two arrays."""
    yield from {(addresses[h.index_], h.array.nbytes, h.array.dtype): h for h in hosts}.values()


def _place(kernel: str, hosts: Sequence[_Host]) -> tuple[dict[int, int], int]:
    """An offset in device memory for each, and how much they take in all.

    Arrays that share memory on the host share it in the same way there.
    """
    offsets: dict[int, int] = {}
    size = 0
    for group in _sharing_groups(hosts):
        first = group[0]
        if all(_is_same_view(first, host) for host in group):
            offsets |= {host.index_: size for host in group}
            size += padded(first.array.nbytes)
            continue
        start = min(host.start for host in group) // ALIGNMENT * ALIGNMENT
        for host in group:
            if not (host.array.flags.c_contiguous and host.array.flags.aligned):
                raise ValueError(
                    f"two of {kernel}'s arrays share memory, one of them is written, and one is "
                    "strided or unaligned, so they cannot share it on the device too: pass a "
                    "`.copy()`, or pass the whole array and index it in the kernel"
                )
            offsets[host.index_] = size + host.start - start
        size += padded(max(host.stop for host in group) - start)
    return offsets, size


def _is_same_view(first: _Host, second: _Host) -> bool:
    a, b = first.array, second.array
    if (first.start, first.stop) != (second.start, second.stop):
        return False
    if a.flags.c_contiguous and b.flags.c_contiguous:
        return True
    return (a.shape, a.strides, a.itemsize) == (b.shape, b.strides, b.itemsize)


def _sharing_groups(hosts: Sequence[_Host]) -> list[list[_Host]]:
    """Arrays that are only read may as well be apart."""
    groups: list[list[_Host]] = []
    for host in hosts:
        linked = [group for group in groups if any(_share(host, other) for other in group)]
        groups = [group for group in groups if not any(group is each for each in linked)]
        groups.append([*(other for group in linked for other in group), host])
    return groups


def _share(first: _Host, second: _Host) -> bool:
    return (first.written or second.written) and share_memory(first.array, second.array)
