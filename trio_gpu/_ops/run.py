"""The slow path of `launch` and `run`: waiting for a compile, for room, for memory or a claim.

Host arrays that cannot go in an arena get device memory of their own.
"""

from __future__ import annotations

from collections.abc import Awaitable, Sequence
from operator import attrgetter

import numpy as np

from .._arrays.dtypes import has_gaps
from .._arrays.host import share_memory
from .._core.blocks import ALIGNMENT, Account, padded
from .._core.device_state import DeviceState
from .._runtime.capture import as_stream
from .._runtime.errors import NotReady
from .._runtime.queueing import OpQueue
from . import staged, transfer
from .binding import Call, add_launch, add_launch_with_copies
from .launch import warm
from .staged import Copies, HostEnd


def finish(queue: OpQueue, account: Account, call: Call) -> Awaitable[None]:
    """Carry out a launch for which `enqueue_nowait` would have blocked. A `run` is waited for."""
    plan, hosts = call.plan, call.hosts
    if plan and plan.routine and hosts and call.host_bytes > staged.INLINE and not call.is_empty:
        return _copy_and_launch(queue, account, call, hosts)  # an asyncio task can do this itself
    return queue.bridge.call(_finish, queue, account, call)


async def _finish(queue: OpQueue, account: Account, call: Call) -> None:
    if call.plan is None:
        await warm(queue, call)
    if call.hosts is None or call.is_empty:
        await _enqueue(queue, call, call.awaited)
    elif call.host_bytes > staged.INLINE or not await _enqueue_with_arena(queue, call):
        return await _copy_and_launch(queue, account, call, call.hosts)
    if call.awaited:
        await queue.synchronize()


async def _enqueue(queue: OpQueue, call: Call, awaited: bool) -> None:
    """For a launch whose arrays are all on the device."""
    while True:
        try:
            return await queue.enqueue(add_launch, call, awaited)
        except NotReady:
            pass
        await queue.stage(1)  # its report needs pinned memory, and this makes the pool grow


async def _enqueue_with_arena(queue: OpQueue, call: Call) -> bool:
    try:
        await queue.enqueue(add_launch, call, call.awaited)
    except NotReady:
        return False
    return True


async def _copy_and_launch(
    queue: OpQueue, account: Account, call: Call, hosts: list[HostEnd]
) -> None:
    stream, plan, awaited = as_stream(queue), call.plan, call.awaited
    assert plan is not None
    nbytes, up, down = call.host_bytes, hosts, [end for end in hosts if end.is_written]
    if call.has_aliases:
        nbytes = _place(plan.name, hosts)
        up, down = _distinct(up), _without_overlaps(stream.device, _distinct(down))
    read = [end.view for end in hosts if awaited and not end.is_written]
    claim = stream.claims.join([end.view for end in hosts if end.is_written], read)
    try:
        if claim.ahead:
            await transfer.wait_for_turn(stream, claim)
        await transfer.follow_copies_to(stream, hosts)
        if plan.routine:
            copies = Copies(up, down, awaited, None, 0, nbytes, account)
            return await transfer.carry_out(stream, copies, add_launch_with_copies, (call, copies))
        # The driver may refuse a first launch, and a kernel may report an exception. Either must be
        # known before anything is written back.
        memory = await stream.resources.memory.take(nbytes, account)
        await transfer.carry_out(stream, Copies(up, [], False, memory, memory.address))
        call.place(memory.address, memory)
        await _enqueue(stream, call, False)
        if awaited and plan.report is not None:
            stream.check()
            await stream.waits.reach(stream.enqueuer.record())
        if awaited:
            await transfer.carry_out(stream, Copies([], down, True, memory, memory.address))
    finally:
        stream.claims.release(claim)


def _distinct(hosts: Sequence[HostEnd]) -> list[HostEnd]:
    """An array that is passed twice is copied once. Views of different fields are two arrays."""
    return list({(e.offset, e.view.nbytes, e.view.array.dtype): e for e in hosts}.values())


def _without_overlaps(device: DeviceState, hosts: Sequence[HostEnd]) -> list[HostEnd]:
    """Cut contiguous arrays short, so that no two threads write the same bytes at once."""
    ends, covered = [], 0
    for end in sorted(hosts, key=attrgetter("view.start")):
        array, overlap = end.view.array, covered - end.view.start
        if array.flags.forc and not has_gaps(array.dtype):
            covered = max(covered, end.view.stop)
            if overlap > 0:
                offset = end.offset + overlap
                end = staged.host_end_of(device, array.ravel("K").view(np.uint8)[overlap:])
                end.place(offset)
        ends.append(end)
    return ends


def _place(kernel: str, hosts: Sequence[HostEnd]) -> int:
    """Give each an offset in device memory, and return how much they take in all.

    Arrays that share memory on the host share it in the same way there.
    """
    size = 0
    for group in _sharing_groups(hosts):
        if all(_is_same_view(group[0], end) for end in group):
            for end in group:
                end.place(size)
            size += padded(group[0].view.nbytes)
            continue
        start = min(end.view.start for end in group) // ALIGNMENT * ALIGNMENT
        for end in group:
            flags = end.view.array.flags
            if not (flags.forc and flags.aligned):
                raise ValueError(
                    f"two of {kernel}'s arrays share memory, one of them is written, and one is "
                    "strided or unaligned, so they cannot share it on the device too: pass a "
                    "`.copy()`, or pass the whole array and index it in the kernel"
                )
            end.place(size + end.view.start - start)
        size += padded(max(end.view.stop for end in group) - start)
    return size


def _is_same_view(first: HostEnd, second: HostEnd) -> bool:
    if (first.view.start, first.view.stop) != (second.view.start, second.view.stop):
        return False
    a, b = first.view.array, second.view.array
    if a.flags.forc and b.flags.forc:
        return True
    return (a.shape, a.strides, a.itemsize) == (b.shape, b.strides, b.itemsize)


def _sharing_groups(hosts: Sequence[HostEnd]) -> list[list[HostEnd]]:
    """Group the arrays that share memory. Sharing matters only if one of them is written."""
    groups: list[list[HostEnd]] = []
    for end in hosts:
        linked = [group for group in groups if any(_share(end, other) for other in group)]
        groups = [group for group in groups if not any(group is each for each in linked)]
        groups.append([*(other for group in linked for other in group), end])
    return groups


def _share(first: HostEnd, second: HostEnd) -> bool:
    is_written = first.is_written or second.is_written
    return is_written and share_memory(first.view.array, second.view.array)
