"""What the streams of one executor share."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from .._backends.interface import StreamPool
from .._core.device_state import DeviceState
from .._core.limits import Limits
from .allocator import Allocator
from .bridge import Bridge
from .claims import Claims
from .errors import Health
from .scheduler import Scheduler
from .tracer import Tracer
from .workers import Workers


@dataclass(slots=True)
class Counters:
    """The counts behind `gpu.statistics()`."""

    checkpoints: int = 0
    syncs: int = 0
    launches: int = 0
    #: Tasks that wait for their turn with a host array, or for the device during a large copy.
    other_waits: int = 0

    async def count_wait(self, waiting: Awaitable[None]) -> None:
        self.other_waits += 1
        try:
            await waiting
        finally:
            self.other_waits -= 1


@dataclass(frozen=True, slots=True, eq=False)
class Resources:
    device: DeviceState
    stream_pool: StreamPool
    health: Health
    limits: Limits
    scheduler: Scheduler
    workers: Workers
    memory: Allocator
    memory_limit: int | None
    staging: Allocator
    pinned: Allocator
    claims: Claims
    bridge: Bridge
    counters: Counters
    tracer: Tracer | None
    #: Gives another `Stream`, as `Executor.open_stream` does.
    open_stream: Callable[..., Awaitable[Any]]
