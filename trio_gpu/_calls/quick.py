"""The small, warm cases of the four calls that small jobs are made of.

A coroutine costs as much as a dozen statements, and a small job has time for about a hundred. So
these are plain functions, for a lane that is ready. Each does the whole call, or declines having
done nothing, and the general code in the other modules then takes over.
"""

from __future__ import annotations

from math import prod
from typing import Any

from numpy import ndarray

from .._arrays.device_array import DeviceArray
from .._arrays.layout import layout_of
from .._arrays.on_host import HostArray, pinned_block
from .._runtime.batch import MOST_LAUNCHES
from .._runtime.lane import Lane
from .arguments import Arguments, HostArgument, launch_shape
from .transfer import INLINE


def to_device(lane: Lane, data: HostArray) -> DeviceArray | None:
    layout = layout_of(data.shape, data.dtype)
    nbytes = layout.nbytes
    if not 0 < nbytes <= INLINE or layout.raw is not None:
        return None
    if data.base is not None and pinned_block(lane.host, data):
        return None
    memory = lane.scheduler.memory
    block = memory.take_now(nbytes, memory.account)
    if block is None or (offset := lane.crowd.stage(layout.padded)) is None:
        return None
    tray: Any = lane.crowd.tray
    ndarray(layout.shape, layout.dtype, tray.span.view, offset)[...] = data
    lane.queue.upload(block.address, tray.address + offset, nbytes)
    lane.add(1, (block,))
    return DeviceArray(lane.host, block, block.address, layout)


def to_host(lane: Lane, array: DeviceArray) -> tuple[HostArray, object] | None:
    """Where the values will be after a wait, and what keeps them there."""
    layout = array._layout
    nbytes = layout.nbytes
    if not 0 < nbytes <= INLINE or layout.raw is not None or array._host is not lane.host:
        return None
    if (offset := lane.crowd.stage(layout.padded)) is None:
        return None
    tray: Any = lane.crowd.tray
    lane.queue.download(tray.address + offset, array._address, nbytes)
    lane.add(1, (array._block,))
    return ndarray(layout.shape, layout.dtype, tray.span.view, offset), tray


def launch(lane: Lane, arguments: Arguments, grid: Any, block: Any, shared_bytes: Any) -> bool:
    key, words, used, hosts, extras = arguments
    kernel = lane.host.loaded.get(key)
    if kernel is None or hosts or kernel.report_size or (extras and extras.afterwards):
        return False
    shape = launch_shape(kernel, grid, block, shared_bytes)
    if shape is not None:
        lane.queue.launch(kernel, shape, kernel.pack(*words))
        used.append(kernel)
        lane.add(1, used)
        lane.counters.launches += 1
    return True


#: Each array to be written back, with its staged twin.
Results = list[tuple[HostArray, HostArray]]
#: What keeps the twins valid; the results; and a batch's errors, with this launch's place in it.
Ticket = tuple[object, Results, dict[int, ValueError], int]
_NO_ERRORS: dict[int, ValueError] = {}
#: So many reads and writes across the link take less time than one copy each way.
_FEW_ACCESSES = 4096


def run(
    lane: Lane, arguments: Arguments, grid: Any, block: Any, shared_bytes: Any
) -> Ticket | None:
    """For a launch with arrays on the host.

    They join a batch, and are in device memory while the kernel runs. Only a kernel that is known
    to touch them very little, and has the queue to itself, works on the staging where it lies.
    """
    key, words, used, hosts, extras = arguments
    kernel = lane.host.loaded.get(key)
    if kernel is None or kernel.report_size or (extras and extras.afterwards):
        return None
    shape = launch_shape(kernel, grid, block, shared_bytes)
    size = 0
    for host in hosts:
        size += host[2].padded
    if shape is None or not 0 < size <= INLINE:
        return None
    used.append(kernel)

    if (
        not lane.load
        and (accesses := kernel.most_accesses) is not None
        and accesses * prod(shape[:6]) <= _FEW_ACCESSES
        and lane.scheduler.memory_limit is None  # which is to count every array of a kernel
    ):
        staging = lane.admission.stage_now(size)
        if staging is None:
            return None
        results = _lay_out(hosts, words, staging.span.view, 0, staging.address)
        lane.queue.launch(kernel, shape, kernel.pack(*words))
        used.append(staging)
        lane.add(1, used)
        lane.counters.launches += 1
        return staging, results, _NO_ERRORS, 0

    batch = lane.crowd.batch
    if (batch is None or size > batch.room) and (batch := lane.crowd.open_batch(size)) is None:
        return None
    results = _lay_out(hosts, words, batch.memory, batch.used, batch.address)
    turn = len(batch.launches)
    batch.launches.append((kernel, shape, kernel.pack(*words)))
    if results:
        if not batch.results_end:
            batch.results_start = batch.used
        batch.results_end = batch.used + size
    batch.used += size
    batch.room -= size
    lane.add(1, used)
    lane.counters.launches += 1
    if not batch.room or turn + 1 == MOST_LAUNCHES:
        lane.crowd.send_batch()
    return batch, results, batch.errors, turn


def raise_refusal(ticket: Ticket) -> None:
    _, _, errors, turn = ticket
    if turn in errors:
        raise errors.pop(turn)


def _lay_out(
    hosts: list[HostArgument], words: list[Any], memory: memoryview, offset: int, address: int
) -> Results:
    """Copy the arrays into `memory`, and pass them to the kernel as if that were at `address`."""
    results = []
    for index, array, layout, write_back in hosts:
        dtype = layout.dtype
        if layout.raw is not None:
            array, dtype = array.view(layout.raw), layout.raw
        staged = ndarray(layout.shape, dtype, memory, offset)
        staged[...] = array
        words[index] = address + offset
        if write_back:
            results.append((array, staged))
        offset += layout.padded
    return results
