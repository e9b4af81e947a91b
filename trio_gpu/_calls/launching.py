"""`launch` and `run` in full generality. See `quick` for the small, warm cases."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

from .._devices import signatures
from .._devices.interface import DeviceFault, Kernel, Shape
from .._runtime.host import KernelKey
from .._runtime.lane import Lane
from .._runtime.pool import Block
from . import transfer
from .arguments import Arguments, flatten, launch_shape


class Call(NamedTuple):
    kernel: Any
    args: tuple[Any, ...]
    grid: Any
    block: Any
    shared_bytes: int = 0


async def load(lane: Lane, key: KernelKey) -> Kernel:
    """However many tasks want a cold kernel, it is compiled once and loaded once."""
    host, jobs = lane.host, lane.scheduler.jobs
    if key in host.loaded:
        return host.loaded[key]
    signatures.check_kernel(key[0])
    for stage, done, exclusive in (
        (host.compile, host.compiled, False),
        (host.load, host.loaded, True),
    ):
        if key in done:
            continue
        if host.held():
            raise RuntimeError(
                f"{key[0].__name__} is not loaded yet for such arguments, and loading it would "
                "wait for the hold for ever: `await gpu.prepare(kernel, *args)` before the hold"
            )
        await jobs.start(partial(stage, key), exclusive=exclusive, key=(stage, key)).result()
        lane.check()
    return host.loaded[key]


async def prepare(lane: Lane, kernel: Any, args: Sequence[Any]) -> None:
    await lane.admission.admit()
    await load(lane, flatten(lane, kernel, args, True)[0])


async def launch(
    lane: Lane,
    arguments: Arguments,
    grid: Any,
    block: Any,
    shared_bytes: Any,
    *,
    wait: bool = False,
) -> None:
    """With `wait`, this is `run`."""
    key, words, used, hosts, extras = arguments
    kernel = await load(lane, key)
    shape = launch_shape(kernel, grid, block, shared_bytes)
    downloads = []
    if shape is not None:
        if hosts:
            memory = await transfer.allocate(lane, sum(host[2].padded for host in hosts))
            used.append(memory)
            address = memory.address
            for index, array, layout, write_back in hosts:
                await transfer.upload(lane, memory, address, array)
                words[index] = address
                if write_back:
                    downloads.append(transfer.Download(memory, address, array))
                address += layout.padded
        report = await lane.admission.stage(kernel.report_size) if kernel.report_size else None
        await lane.admission.admit()
        _queue(lane, kernel, shape, arguments, report)
        del report  # or it would count against the staging that the downloads need
    if wait:
        await transfer.download(lane, downloads)
    for action in extras.afterwards if extras else ():
        action()


async def launch_together(lane: Lane, calls: Sequence[Call]) -> None:
    """All are queued, or none. For our own kernels: they take our arrays, and raise nothing."""
    launches = []
    for call in calls:
        arguments = flatten(lane, call.kernel, call.args, False)
        kernel = await load(lane, arguments[0])
        if shape := launch_shape(kernel, call.grid, call.block, call.shared_bytes):
            launches.append((kernel, shape, arguments))
    await lane.admission.admit()
    for ready in launches:
        _queue(lane, *ready)


def _queue(
    lane: Lane, kernel: Kernel, shape: Shape, arguments: Arguments, report: Block | None = None
) -> None:
    _, words, used, _, _ = arguments
    used.append(kernel)  # so that a fault can name it
    if report is None:
        lane.queue.launch(kernel, shape, kernel.pack(*words))
        lane.add(1, used)
    else:
        lane.queue.launch_reporting(kernel, shape, kernel.pack(*words), report.address)
        lane.add(12, (*used, report))
        lane.after.append(lambda: _read_report(kernel, report))
    lane.counters.launches += 1


def _read_report(kernel: Kernel, report: Block) -> None:
    error = kernel.read_report(ctypes.string_at(report.address, kernel.report_size))
    if error is not None:
        raise DeviceFault(f"{kernel.name} raised {error!r}") from error
