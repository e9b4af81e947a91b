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


async def grow(
    device: DeviceState, workers: Workers, pool: Pool, nbytes: int, most_idle: int
) -> bool:
    """Make room in the pool for `nbytes`, and return whether that succeeded.

    If more than `most_idle` bytes of the pool are idle, they go back to the driver first.
    """
    await workers.start(pool.merge).result()
    if pool.fits(nbytes):
        return True
    # Other libraries and processes cannot use our idle segments, so we limit how many we keep.
    if pool.idle_bytes() > most_idle and not device.would_deadlock():
        await workers.start(pool.shrink, exclusive=True).result()

    async def ask() -> bool:
        exclusive = pool.memory.exclusive
        job = workers.start(partial(pool.grow, nbytes), exclusive=exclusive, key=(pool, nbytes))
        return await job.result()

    return await ask() or (await _give_back(device, workers, pool) and await ask())


async def _give_back(device: DeviceState, workers: Workers, pool: Pool) -> bool:
    """Give idle memory back to the driver, and return whether there was any."""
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
    """Call `fn` in a thread, to make streams, a graph or a module.

    Those take device memory from outside our pool. So if `fn` runs out of memory, we shrink the
    pool and try once more.
    """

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
