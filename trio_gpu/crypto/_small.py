"""Small calls share a launch, as they share a sync.

A shared kernel gives one warp to each entry of a `CallTable`. The first call queues the launch.
Later ones only add an entry, for as long as the driver does not have that launch. Their host data
goes into the command buffer's arenas, and so they share their copies too.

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

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Awaitable
from dataclasses import dataclass
from typing import Any, NamedTuple

from .. import DeviceArray, GpuContext
from .._api import library
from ._call_table import ENTRY_BYTES, FIRST_ENTRY, CallTable, SmallCall
from ._inputs import Buffer, address
from ._kernels import shared, tables

#: A longer message is better off with more than one warp.
MOST_BYTES = 64 << 10
#: Calls in one launch.
CAPACITY = 256

#: Packs a key, four words of options, and a counter.
parameters = struct.Struct("<32s4I16s").pack


@dataclass(eq=False)
class SharedKernel:
    """One of our kernels, which takes the address of a table, and then `arguments`."""

    kernel: Any
    warps_per_block: int = shared.WARPS
    shared_bytes: int = 0
    arguments: tuple[Any, ...] = ()

    def launch(self, table: int, calls: int) -> library.Call:
        warps, args = self.warps_per_block, (table, *self.arguments)
        return library.Call(self.kernel, args, -(-calls // warps), 32 * warps, self.shared_bytes)


def for_each_layout(kernel: Any) -> dict[tables.Layout, SharedKernel]:
    """For a kernel that keeps AES's tables in shared memory."""
    return {
        layout: SharedKernel(kernel, shared.WARPS, layout.shared_bytes, (layout.argument,))
        for layout in (tables.FULL, tables.COMPACT)
    }


def share(
    gpu: GpuContext,
    kernel: SharedKernel,
    parameters: bytes,
    source: Buffer | bytes,
    size: int,
    target: Buffer | int = 0,
    extra: bytes = b"",
) -> Awaitable[tuple[bytes, bytes]] | None:
    """None if the call needs launches of its own. Otherwise, await this for its reply and output.

    The usual small call is from `bytes` to `bytes`, and wrapping those in arrays would double its
    cost. So `target` may be just the size of the output. `extra` is a multiple of 16 bytes long.
    """
    if size > MOST_BYTES:
        return None
    reads = None if isinstance(source, bytes) else _place_of(gpu, source)
    writes = None if isinstance(target, int) else _place_of(gpu, target)
    call = SmallCall(kernel, parameters, source, size, target, extra, reads, writes)
    return library.join_and_wait(gpu, _Launches, call)


class Place(NamedTuple):
    """Memory that the device reaches where it is, and so only in the context's order."""

    start: int
    stop: int
    on_device: bool
    array: Buffer


def _place_of(gpu: GpuContext, array: Buffer) -> Place | None:
    if library.is_ordinary(gpu, array):
        return None
    start = address(array)
    return Place(start, start + array.nbytes, type(array) is DeviceArray, array)


class Ranges:
    """A set of addresses."""

    def __init__(self) -> None:
        #: The starts and stops of its runs, in order. So an odd index in it lies inside a run.
        self._bounds: list[int] = []

    def add(self, start: int, stop: int) -> None:
        if start < stop:
            first, last = bisect_left(self._bounds, start), bisect_right(self._bounds, stop)
            self._bounds[first:last] = (start, stop)[first % 2 : 2 - last % 2]

    def overlaps(self, start: int, stop: int) -> bool:
        index = bisect_right(self._bounds, start)
        return start < stop and (index % 2 == 1 or bisect_left(self._bounds, stop) > index)


class _Group:
    """Launches of ordered calls, which are the records from `start` to `stop` of their buffer."""

    def __init__(self, start: int) -> None:
        self.start = self.stop = start
        self.tables: dict[SharedKernel, CallTable] = {}
        self._used, self._written = Ranges(), Ranges()

    def admits(self, call: SmallCall, unsubmitted: range) -> bool:
        return not (
            unsubmitted.start > self.start
            or unsubmitted.stop != self.stop
            or (call.reads and self._written.overlaps(*call.reads[:2]))
            or (call.writes and self._used.overlaps(*call.writes[:2]))
        )

    def note(self, call: SmallCall) -> None:
        if call.reads:
            self._used.add(*call.reads[:2])
        if call.writes:
            self._used.add(*call.writes[:2])
            self._written.add(*call.writes[:2])


class _Launches(library.OpenBuffer):
    """The launches of one command buffer that calls may still join."""

    least_pinned = FIRST_ENTRY + ENTRY_BYTES

    def __init__(self, stream: Any) -> None:
        super().__init__(stream)
        self._unordered: dict[SharedKernel, CallTable] = {}
        self._group: _Group | None = None

    @staticmethod
    def first_launch(call: SmallCall) -> library.Call:
        kernel: SharedKernel = call.kernel
        return kernel.launch(0, 1)

    def join(self, call: SmallCall) -> bool:
        if not call.is_ordered:
            table = self._unordered.get(call.kernel)
            return self._add(table, call) if table else self._begin(call, self._unordered)
        if group := self._group:
            with self.holding_back() as unsubmitted:
                if not group.admits(call, unsubmitted):
                    group = None
                elif table := group.tables.get(call.kernel):
                    group.note(call)
                    return self._add(table, call)
        group = self._group = group or _Group(self.length)
        group.note(call)
        self._begin(call, group.tables)
        group.stop = self.length
        return False

    def _begin(self, call: SmallCall, open_tables: dict[SharedKernel, CallTable]) -> bool:
        """Queue a new launch for the call, and note its table if others may join it."""
        capacity = CAPACITY if self.has_company(call.is_ordered) else 1
        table = CallTable(*self.take_pinned(FIRST_ENTRY + capacity * ENTRY_BYTES))
        launch = self.bind(call.kernel.launch(table.address, table.capacity))
        has_room = not self._add(table, call)
        if self.add_launch(launch, table, last=has_room and not call.is_ordered) and has_room:
            open_tables[call.kernel] = table
        return False

    def _add(self, table: CallTable, call: SmallCall) -> bool:
        """Returns whether the table is now full."""
        room = self.take_room(call.room, call.comes_back) if call.room else (None, 0, 0)
        table.add(call, *room)
        if call.is_ordered:
            for place in filter(None, (call.reads, call.writes)):
                self.retain(place.array)
        return table.count == table.capacity
