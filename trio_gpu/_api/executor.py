"""Opening an executor, and leaving it."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext

import trio

from .._arrays.mistakes import check_awaited, whole_number
from .._asyncio import either_library
from .._backends import discovery
from .._backends.interface import DeviceFault
from .._runtime.errors import BrokenGpuError
from .._runtime.executor import Executor, open_device_state
from .._runtime.scopes import plain_nursery, wait_at_exit
from .._runtime.tracer import Tracer
from .._timeline import Timeline
from .context import GpuContext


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
    check_awaited(device, "device")
    choice = discovery.parse(device)
    if memory_limit is not None:
        memory_limit = whole_number(memory_limit, "memory_limit is a whole number of bytes")
        if memory_limit < 1:
            raise ValueError(f"memory_limit must be positive, or None, not {memory_limit}")
    if timeline is not None and not isinstance(timeline, Timeline):
        check_awaited(timeline, "timeline")
        raise TypeError(f"timeline is a trio_gpu.Timeline(), not {timeline!r}")
    manager = _executor(choice, memory_limit, abandon_on_cancel, timeline)
    return either_library(manager, "open_gpu_executor")


@asynccontextmanager
@trio.lowlevel.enable_ki_protection
async def _executor(
    choice: discovery.Choice, memory_limit: int | None, abandon: bool, timeline: Timeline | None
) -> AsyncIterator[GpuContext]:
    tracer = None if timeline is None else Tracer(timeline._recording)
    try:
        executor = Executor(await open_device_state(choice, abandon=abandon), memory_limit, tracer)
    except DeviceFault as fault:
        raise BrokenGpuError(f"the device has already failed: {fault}") from None
    health, account = executor.health, executor.resources.memory.account
    stream = await executor.open_stream(0, account, "main")

    async def finish() -> None:
        await executor.drain()
        await executor.give_memory_back()

    try:
        async with plain_nursery() as nursery:
            executor.start(nursery)
            try:
                with executor.body, tracer.showing_batches() if tracer else nullcontext():
                    yield GpuContext(executor, stream, account)
            except BaseException as error:
                await wait_at_exit(executor.drain, error, abandon=abandon)
                raise
            else:
                await wait_at_exit(finish, None, abandon=abandon)
                await trio.lowlevel.checkpoint_if_cancelled()
            finally:
                executor.stop()
    except BaseException as error:
        if health.fault is None:
            raise
        others = BaseExceptionGroup("", [error]).split((BrokenGpuError, trio.Cancelled))[1]
        if others is not None:
            errors = [health.broken(), *others.exceptions]
            raise BaseExceptionGroup("the GPU broke, and the block failed too", errors) from None
    if health.fault is not None:
        raise health.broken()
