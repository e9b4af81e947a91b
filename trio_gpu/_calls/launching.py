"""`launch` and `run`."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy import ndarray

from .._devices import signatures
from .._devices.interface import DeviceFault, Kernel, Shape
from .._runtime.batch import MOST_BYTES, MOST_LAUNCHES, Batch
from .._runtime.lane import Lane
from .._runtime.pool import ALIGNMENT, Block
from . import transfer
from .arguments import Arguments, launch_shape

_PAD = ALIGNMENT - 1


class Call(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    grid: Any
    block: Any
    shared_bytes: int = 0


async def load(lane: Lane, arguments: Arguments) -> Kernel:
    signatures.check_kernel(arguments.key[0])
    return await lane.scheduler.load_kernel(lane, arguments.key)


async def prepare(lane: Lane, kernel: Any, args: Sequence[Any]) -> None:
    await lane.admission.admit()
    await load(lane, Arguments(lane, kernel, args, True))


async def launch(
    lane: Lane, kernel: Any, args: Sequence[Any], grid: Any, block: Any, shared_bytes: Any
) -> None:
    if not lane.ready():
        await lane.admission.admit()
    arguments = Arguments(lane, kernel, args, False)
    compiled = lane.host.loaded.get(arguments.key)
    if compiled is None:
        compiled = await load(lane, arguments)
        await lane.admission.admit()
    shape = launch_shape(compiled, grid, block, shared_bytes)
    if shape is None:
        return
    if arguments.hosts or compiled.report_size:
        await _launch_with_copies(lane, compiled, shape, arguments)
    else:
        _queue(lane, compiled, shape, arguments)
    if arguments.afterwards:
        _finish_extensions(arguments)


async def launch_together(lane: Lane, calls: Sequence[Call]) -> None:
    """All are queued, or none. For our own kernels, which take no records and raise nothing."""
    launches = []
    for call in calls:
        arguments = Arguments(lane, call.kernel, call.args, False)
        compiled = lane.host.loaded.get(arguments.key) or await load(lane, arguments)
        if shape := launch_shape(compiled, call.grid, call.block, call.shared_bytes):
            launches.append((compiled, shape, arguments))
    if not lane.ready():
        await lane.admission.admit()
    for ready in launches:
        _queue(lane, *ready)


def _queue(
    lane: Lane, kernel: Kernel, shape: Shape, arguments: Arguments, report: Block | None = None
) -> None:
    for stream in arguments.streams:
        lane.follow_stream(stream)
    parameters = kernel.pack(*arguments.words)
    arguments.used.append(kernel)
    if report is None:
        lane.queue.launch(kernel, shape, parameters)
        lane.add(1, arguments.used)
    else:
        lane.queue.launch_reporting(kernel, shape, parameters, report.address)
        lane.add(12, arguments.used)
        lane.keep.add(report)
        lane.after.append(lambda: _read_report(kernel, report))
    lane.counters.launches += 1


def _read_report(kernel: Kernel, report: Block) -> None:
    error = kernel.read_report(ctypes.string_at(report.address, kernel.report_size))
    if error is not None:
        raise DeviceFault(f"{kernel.name} raised {error!r}") from error


def _finish_extensions(arguments: Arguments) -> None:
    for action in arguments.afterwards or ():
        action()


async def _launch_with_copies(
    lane: Lane, kernel: Kernel, shape: Shape, arguments: Arguments
) -> list[transfer.Download]:
    """The general way. Returns what is to be copied back."""
    downloads = []
    if arguments.hosts:
        block = await transfer.allocate(lane, _size(arguments))
        arguments.used.append(block)
        address = block.address
        for index, array, layout, write_back in arguments.hosts:
            await transfer.upload(lane, block, address, array)
            arguments.words[index] = address
            if write_back:
                downloads.append(transfer.Download(block, address, array))
            address += (layout.nbytes + _PAD) & ~_PAD
    report = await lane.admission.stage(kernel.report_size) if kernel.report_size else None
    await lane.admission.admit()
    _queue(lane, kernel, shape, arguments, report)
    return downloads


def _size(arguments: Arguments) -> int:
    return sum((layout.nbytes + _PAD) & ~_PAD for _, _, layout, _ in arguments.hosts)


async def run(
    lane: Lane, kernel: Any, args: Sequence[Any], grid: Any, block: Any, shared_bytes: Any
) -> None:
    """Small host arrays travel in a `Batch`. They are in device memory while the kernel runs, so
    no way of using them is slower than with `to_device`.
    """
    if not lane.ready(False):
        await lane.admission.admit(flush=False)
    arguments = Arguments(lane, kernel, args, True)
    compiled = lane.host.loaded.get(arguments.key)
    if compiled is None:
        compiled = await load(lane, arguments)
        await lane.admission.admit(flush=False)
    shape = launch_shape(compiled, grid, block, shared_bytes)
    hosts, size = arguments.hosts, 0
    for host in hosts:
        size += (host[2].nbytes + _PAD) & ~_PAD
    if shape is None or not 0 < size <= transfer.INLINE or compiled.report_size:
        downloads = await _launch_with_copies(lane, compiled, shape, arguments) if shape else []
        await transfer.download(lane, downloads)
        _finish_extensions(arguments)
        return

    batch = lane.batch
    if batch is None or batch.used + size > batch.staging.nbytes:
        batch = _open_batch(lane, size) or await _wait_for_batch(lane, size)
    words, memory, results = arguments.words, batch.staging.span.view, []
    offset = batch.used
    for index, array, layout, write_back in hosts:
        if layout.raw is not None:
            array = array.view(layout.raw)
        staged = ndarray(layout.shape, array.dtype, memory, offset)
        staged[...] = array
        words[index] = batch.address + offset
        if write_back:
            results.append((array, staged))
            if not batch.results_end:
                batch.results_start = offset
            batch.results_end = offset + layout.nbytes
        offset += (layout.nbytes + _PAD) & ~_PAD
    for stream in arguments.streams:
        lane.follow_stream(stream)
    turn = len(batch.launches)
    batch.launches.append((compiled, shape, compiled.pack(*words)))
    lane.batched_bytes += size
    batch.used = offset
    arguments.used.append(compiled)
    lane.add(1, arguments.used)
    lane.counters.launches += 1
    if offset == batch.staging.nbytes or turn + 1 == MOST_LAUNCHES:
        lane.flush()

    try:
        await lane.checkpoint()
    except BaseException:
        # What the caller does next, even by hand on the stream, must come after this launch.
        if lane.batch is batch and not lane.gate.closed:
            lane.flush()
        raise
    if turn in batch.errors:
        raise batch.errors[turn]
    for array, staged in results:
        array[...] = staged
    if arguments.afterwards:
        _finish_extensions(arguments)


def _open_batch(lane: Lane, size: int) -> Batch | None:
    """Batches grow as callers come. The first fits just one, so a lone job is sent at once."""
    if lane.deferred:
        lane.flush()
    scheduler = lane.scheduler
    if scheduler.tracer is None:  # a timeline wants each task's own copies
        size = max(size, min(4 * lane.batched_bytes, MOST_BYTES))
    memory = scheduler.memory.take_now(size, scheduler.memory.account)
    staging = memory and lane.admission.stage_now(size)
    return _start(lane, memory, staging) if memory and staging else None


async def _wait_for_batch(lane: Lane, size: int) -> Batch:
    admission = lane.admission
    while admission.staging_is_short():
        await admission.wait_for_staging()
        await admission.admit(flush=False)
        batch = lane.batch
        if batch is not None and batch.used + size <= batch.staging.nbytes:
            return batch
        if batch := _open_batch(lane, size):
            return batch
    memory = await transfer.allocate(lane, size)
    staging = await admission.stage(size)
    await admission.admit()
    return _start(lane, memory, staging)


def _start(lane: Lane, memory: Block, staging: Block) -> Batch:
    lane.batch = batch = Batch(staging, memory.address)
    lane.deferred = True
    lane.add(2, (memory, staging))
    return batch
