"""Small calls that share a launch, as they share a sync.

Theory of operation
-------------------

A shared kernel gives one warp to each entry of a `CallTable`. The first call queues the launch.
Later ones only add an entry, for as long as the driver does not have that launch. Their host data
goes into the buffer's arenas, and so they share their copies too.

Sharing moves a call, which must not show in the context's order:

- A call that uses only ordinary host memory has no place in that order, since its data is copied
  when it is made. Its launch goes at the very end of the buffer, so that it stays open to others
  whatever else is queued.
- A call that uses device or pinned memory is *ordered*. It joins a *group* of launches that are the
  last work in the buffer, provided that no call in the group writes what it uses, or uses what it
  writes. Otherwise it begins a new group.

A call that finds nobody else waiting gets a table for one, and its launch goes at once.
"""

from __future__ import annotations

import contextlib
from typing import Any, NamedTuple

import trio
from numpy import ndarray

from .._arrays.device_array import DeviceArray
from .._arrays.host import pinned_block
from .._core.blocks import ALIGNMENT, Account, Block
from .._core.commands import Arena, CommandBuffer
from .._core.ranges import Ranges
from .._runtime.errors import NotReady
from .._runtime.stream import Stream
from . import launch
from .binding import add_launch, bind
from .call_table import MEMORY, CallTable, table_bytes

#: A longer message is better off with more than one warp.
MOST_BYTES = 64 << 10
#: Calls in one launch.
CAPACITY = 256
#: Each arena is two copies, which the limits on a stream's depth do not see until they are queued.
_MOST_ARENAS = 32

#: Flat bytes: `bytes`, or a `uint8` array on the host or the device. A target may be just a size.
Bytes = Any


class SharedKernel(NamedTuple):
    """One of our kernels, which takes the address of a table, and then `arguments`."""

    kernel: Any
    warps_per_block: int
    shared_bytes: int = 0
    arguments: tuple[Any, ...] = ()


class _Located(NamedTuple):
    """Memory that the device reaches where it is, and so only in the context's order."""

    start: int
    stop: int
    owner: object
    on_device: bool


_NOWHERE = _Located(0, 0, None, False)

#: For a call that had to wait for memory: staging for its data and a table for one, and a mirror.
_Spare = tuple[Block, Block | None]
#: The kernel; where the source and the target are, if it is ordered; the bytes of arena that it
#: needs; any spare memory; the bytes of output that come back through the arena; the parameters;
#: the extra input; the source; and the size. A named tuple would take as long to make as to queue.
Call = tuple[
    SharedKernel,
    tuple[_Located, _Located] | None,
    int,
    _Spare | None,
    int,
    bytes,
    bytes,
    Bytes,
    int,
]
#: The table and the entry's offset in it; its staging; and the output's index in `MEMORY` and size.
Place = tuple[CallTable, int, Block | None, int, int]
#: The kernel's reply; and the output, if the call had only its size for a target.
Answer = tuple[bytes, bytes]


class _Group:
    """Launches of ordered calls, which are the records from `start` to `stop` of their buffer."""

    def __init__(self, start: int) -> None:
        self.start = self.stop = start
        self.tables: dict[SharedKernel, CallTable] = {}
        self._used, self._written = Ranges(), Ranges()

    def admits(self, buffer: CommandBuffer, source: _Located, target: _Located) -> bool:
        if buffer.taken > self.start or len(buffer.records) != self.stop:
            return False
        return not (self._written.overlaps(*source[:2]) or self._used.overlaps(*target[:2]))

    def note(self, source: _Located, target: _Located) -> None:
        self._used.add(*source[:2])
        self._used.add(*target[:2])
        self._written.add(*target[:2])


class _Open:
    """The launches of one buffer that calls may still join."""

    def __init__(self) -> None:
        self.unordered: dict[SharedKernel, CallTable] = {}
        self.group: _Group | None = None


def _locate(stream: Stream, data: Bytes) -> _Located:
    if type(data) is DeviceArray:
        return _Located(data._address, data._address + data.nbytes, data._block, True)
    if type(data) is ndarray and (block := pinned_block(stream.device, data)) is not None:
        return _Located(data.ctypes.data, data.ctypes.data + data.nbytes, block, False)
    return _NOWHERE


def describe(
    stream: Stream,
    kernel: SharedKernel,
    parameters: bytes,
    source: Bytes,
    size: int,
    target: Bytes,
    extra: bytes,
) -> Call | None:
    """None means that it is not of a kind that can share a launch."""
    if size > MOST_BYTES:
        return None
    located, staged = None, len(source)
    output = returned = target if type(target) is int else len(target)
    if type(source) is not bytes or type(target) is not int:
        reads, writes = _locate(stream, source), _locate(stream, target)
        if reads is not _NOWHERE or writes is not _NOWHERE:
            located = reads, writes
            staged, output = 0 if reads.on_device else staged, 0 if writes.on_device else output
            returned = output if writes is _NOWHERE else 0
    room = (len(extra) + (staged if staged > output else output) + ALIGNMENT - 1) & -ALIGNMENT
    if room > stream.staging.most_mirrored:
        return None
    return kernel, located, room, None, returned, parameters, extra, source, size


def is_ordered(call: Call) -> bool:
    return call[1] is not None


def room_for(call: Call) -> int:
    """The device memory that it needs."""
    return call[2]


def collect(place: Place, target: Bytes) -> Answer:
    """After the wait: copy any output to ordinary memory."""
    table, offset, _, at, returned = place
    output = b""
    if returned and type(target) is int:
        output = MEMORY[at : at + returned].tobytes()
    elif returned:
        target.data[:] = MEMORY[at : at + returned]
    return table.reply(offset), output


async def wait_and_join(stream: Stream, account: Account, call: Call) -> Place:
    """For when `join` would block: for a cold kernel, a full stream, or a lack of memory."""
    kernel, located, room = call[:3]
    await launch.prepare(stream, kernel.kernel, (0, *kernel.arguments))
    with contextlib.suppress(NotReady):
        return await stream.enqueue(join, call, True)
    # All of its staging is one block, since it must not wait for more while it has some.
    mirror = await stream.resources.memory.take(room, account) if room else None
    spare = await stream.stage(room + table_bytes(1)), mirror
    return await stream.enqueue(join, (kernel, located, room, spare, *call[4:]), True)


def join(stream: Stream, buffer: CommandBuffer, call: Call) -> Place:
    """The op. The caller goes straight on to `synchronize`."""
    kernel, located = call[0], call[1]
    launches: _Open = buffer.joinable or buffer.open_launches(_Open)
    if located is None:
        if (table := launches.unordered.get(kernel)) is None:
            return _begin(stream, buffer, call, launches.unordered)
        place = _add(stream, buffer, table, call)
    else:
        # An export on another thread could otherwise submit the launch while it is being joined.
        safe = stream.state.try_to_hold_back()
        try:
            group = launches.group
            if not (safe and group is not None and group.admits(buffer, *located)):
                group = launches.group = _Group(len(buffer.records))
            group.note(*located)
            if (table := group.tables.get(kernel)) is not None:
                place = _add(stream, buffer, table, call)
        finally:
            if safe:
                stream.state.let_through()
        if table is None:
            place = _begin(stream, buffer, call, group.tables)
            group.stop = len(buffer.records)
            return place
    if table.count == table.capacity or len(buffer.mirrored) >= _MOST_ARENAS:
        stream.enqueuer.record()
    return place


def _begin(
    stream: Stream, buffer: CommandBuffer, call: Call, tables: dict[SharedKernel, CallTable]
) -> Place:
    """Queue a new launch for the call, and put its table in `tables` if others may join it."""
    kernel, located, room, spare = call[:4]
    # Ordered work cannot wait for company if work that is queued by hand may come next.
    company = stream.waits.has_waiters() and (
        located is None or not stream.external.others_may_enqueue()
    )
    capacity = CAPACITY if company else 1
    try:
        table = CallTable(stream.staging.take_nowait(table_bytes(capacity)), 0, capacity)
    except trio.WouldBlock:
        if spare is None:
            raise
        table = CallTable(spare[0], room, 1)
    warps, arguments = kernel.warps_per_block, (table.address, *kernel.arguments)
    shape = -(-table.capacity // warps), 32 * warps, None, kernel.shared_bytes
    bound = bind(stream, kernel.kernel, arguments, *shape, False)
    if bound.plan is None:
        raise NotReady  # the kernel is cold
    place = _add(stream, buffer, table, call)
    buffer.retained.add(table)
    # A kernel's very first launch goes to the driver by itself, in case it is refused.
    if table.capacity > 1 and bound.plan.routine:
        tables[kernel] = table
        if located is None:
            buffer = buffer.ending()
    add_launch(stream, buffer, bound)
    return place


def _add(stream: Stream, buffer: CommandBuffer, table: CallTable, call: Call) -> Place:
    """Copy the call's host data into an arena, and give the call an entry."""
    _, located, room, spare, returned, parameters, extra, data, size = call
    arena, mirror, at = None, 0, 0
    if room:
        arena = buffer.run_arena
        if arena is None or arena.used + room > arena.size:
            arena = _new_arena(stream, buffer, room, spare)
        offset = arena.take(room, returned and room)
        mirror, at = arena.mirror + offset, arena.address + offset - 1
        assert arena.mirror_block is not None
        arena.mirror_block.mark_secret()
        if extra:
            MEMORY[at : at + len(extra)] = extra
            at += len(extra)
        if located is None or located[0] is _NOWHERE:
            MEMORY[at : at + len(data)] = data
    # Unless it is told otherwise, the kernel works in place in the mirror.
    origin = source = target = destination = mirror + len(extra)
    if located is not None:
        reads, writes = located
        buffer.retained.update(each.owner for each in located if each is not _NOWHERE)
        if reads is not _NOWHERE:
            origin, source = reads.start, reads.start if reads.on_device else source
        if writes is not _NOWHERE:
            destination, target = writes.start, writes.start if writes.on_device else target
    offset = table.add((parameters, mirror, origin, source, target, destination, size))
    return table, offset, arena and arena.block, at, returned


def _new_arena(stream: Stream, buffer: CommandBuffer, room: int, spare: _Spare | None) -> Arena:
    if spare is None:
        return stream.staging.new_run_arena(buffer, room, False)
    return buffer.add_arena(*spare, for_kernels=True)
