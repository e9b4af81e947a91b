"""Getting more memory from the driver, and giving back what stands in the way of that."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from functools import partial
from typing import TypeVar

from .._core.device_state import DeviceState
from .._core.pool import Pool
from .._errors import GpuMemoryError
from .workers import Workers

T = TypeVar("T")


async def grow(device: DeviceState, workers: Workers, pool: Pool, nbytes: int, hoard: int) -> bool:
    """Give the pool room for a request. It may keep `hoard` bytes that nothing uses."""
    await workers.start(pool.merge).result()
    if pool.fits(nbytes):
        return True
    # Idle segments are lost to other libraries and processes, so only so many are kept.
    if pool.idle_bytes() > hoard and not device.would_deadlock():
        await workers.start(pool.shrink, exclusive=True).result()

    async def ask() -> bool:
        exclusive = pool.memory.exclusive
        job = workers.start(partial(pool.grow, nbytes), exclusive=exclusive, key=(pool, nbytes))
        return await job.result()

    return await ask() or (await _give_back(device, workers, pool) and await ask())


async def _give_back(device: DeviceState, workers: Workers, pool: Pool) -> bool:
    """Says whether there was anything to give."""
    if not pool.idle_bytes() and (not device.backend.has_garbage() or device.would_deadlock()):
        return False

    def give_back() -> None:
        device.backend.tidy()
        pool.shrink()

    await workers.start(give_back, exclusive=True).result()
    return True


async def make(
    device: DeviceState,
    workers: Workers,
    fn: Callable[[], T],
    *,
    exclusive: bool = False,
    key: Hashable | None = None,
) -> T:
    """Make streams, a graph or a module in a thread. They take device memory outside our pool."""

    async def attempt() -> T:
        with contextlib.nullcontext() if key is None else workers.counting_as_preparing():
            return await workers.start(fn, exclusive=exclusive, key=key).result()

    try:
        return await attempt()
    except GpuMemoryError:
        await workers.start(device.memory.merge).result()
        if not await _give_back(device, workers, device.memory):
            raise
    return await attempt()
