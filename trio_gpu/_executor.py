"""Opening an executor, and leaving it."""

from __future__ import annotations

import operator
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager

import trio

from ._context import GpuContext
from ._devices import discovery
from ._devices.interface import DeviceFault
from ._errors import BrokenGpuError
from ._runtime.host import open_host
from ._runtime.scheduler import Scheduler
from ._runtime.tracer import Tracer
from ._scopes import Uninterrupted, plain_nursery, wait_at_exit
from ._timeline import Timeline


def open_gpu_executor(
    device: str | int | None = None,
    *,
    memory_limit: int | None = None,
    abandon_on_cancel: bool = False,
    timeline: Timeline | None = None,
) -> AbstractAsyncContextManager[GpuContext]:
    """Open a device, and start the background task that serves its contexts.

    `device` is "cuda", "cuda:N", an index, "cpu" or "auto"; None reads TRIO_GPU_DEVICE, and else
    is "auto". `memory_limit` bounds the bytes of device memory in use: allocations wait for room.
    Leaving the block waits for queued work, unless it is cancelled and `abandon_on_cancel`.
    """
    choice = discovery.parse(device)
    if memory_limit is not None:
        if isinstance(memory_limit, bool) or not hasattr(memory_limit, "__index__"):
            raise TypeError(f"memory_limit is a whole number of bytes, not {memory_limit!r}")
        memory_limit = operator.index(memory_limit)
        if memory_limit < 1:
            raise ValueError(f"memory_limit must be positive, or None, not {memory_limit}")
    if timeline is not None and not isinstance(timeline, Timeline):
        raise TypeError(f"timeline is a trio_gpu.Timeline(), not {timeline!r}")
    tracer = None if timeline is None else Tracer(timeline._recording)
    return Uninterrupted(_executor(choice, memory_limit, abandon_on_cancel, tracer))


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def _executor(
    choice: discovery.Choice, memory_limit: int | None, abandon: bool, tracer: Tracer | None
) -> AsyncIterator[GpuContext]:
    try:
        host = await open_host(choice, abandon=abandon)
        scheduler = Scheduler(host, memory_limit, tracer)
        lane = await scheduler.open_lane()
    except DeviceFault as fault:
        raise BrokenGpuError(f"the device has already failed: {fault}") from None

    async def finish() -> None:
        await scheduler.drain()
        await scheduler.give_memory_back()

    try:
        async with plain_nursery() as nursery:
            nursery.start_soon(scheduler.serve, name="trio_gpu executor")
            try:
                with scheduler.body:
                    yield GpuContext(lane)
            except BaseException as error:
                await wait_at_exit(scheduler.drain, error, abandon=abandon)
                raise
            else:
                await wait_at_exit(finish, None, abandon=abandon)
                await trio.lowlevel.checkpoint_if_cancelled()
            finally:
                scheduler.stop()
    except BaseException as error:
        if scheduler.fault is None:
            raise
        others = BaseExceptionGroup("", [error]).split((BrokenGpuError, trio.Cancelled))[1]
        if others is not None:
            errors = [scheduler.broken(), *others.exceptions]
            raise BaseExceptionGroup("the GPU broke, and the block failed too", errors) from None
    if scheduler.fault is not None:
        raise scheduler.broken()
