"""Hands an executor blocks from a pool, and makes tasks wait, in order, when there is no room.

The first task in line looks for room on behalf of all: it grows the pool, or waits for queued
work to let go of memory. When it leaves, it serves as many of the others as it can.
"""

from __future__ import annotations

from collections import OrderedDict
from functools import partial
from typing import TYPE_CHECKING

import trio

from .._errors import GpuMemoryError
from .pool import Account, Block, Pool, Span

if TYPE_CHECKING:
    from .lane import Lane
    from .scheduler import Scheduler

#: With no work queued, tasks that were just woken get this many rounds to drop what they hold.
_GRACE_ROUNDS = 16


class _Request:
    __slots__ = ("account", "block", "called", "nbytes")

    def __init__(self, nbytes: int, account: Account) -> None:
        self.nbytes, self.account = nbytes, account
        self.block: Block | None = None
        self.called = trio.Event()


class Allocator:
    def __init__(self, scheduler: Scheduler, pool: Pool, name: str, limit: int | None) -> None:
        self._scheduler, self._pool, self._name = scheduler, pool, name
        self._limited = limit is not None and limit < pool.memory.capacity
        self._limit = (
            min(limit, pool.memory.capacity) if limit is not None else pool.memory.capacity
        )
        self._spares = pool.spares
        self.account = Account()
        self.line: OrderedDict[_Request, None] = OrderedDict()

    def take_now(self, nbytes: int, account: Account, first_in_line: bool = False) -> Block | None:
        """`account` is this allocator's own, or a child of it."""
        if (self.line and not first_in_line) or self.account.used + nbytes > self._limit:
            return None
        try:
            span: Span | None = self._spares(nbytes).pop()
        except IndexError:
            span = self._pool.take(nbytes)
        return None if span is None else Block(span, nbytes, account)

    async def take(self, lane: Lane, nbytes: int, account: Account) -> Block:
        block = self.take_now(nbytes, account)
        if block is not None:
            return block
        if nbytes > self._limit:
            raise self._no_room(nbytes)
        request = _Request(nbytes, account)
        self.line[request] = None
        try:
            if len(self.line) > 1:
                await request.called.wait()
            request.called.set()
            return request.block or await self._find_room(lane, nbytes, account)
        finally:
            request.block = None
            self.line.pop(request, None)
            self._serve()

    def _serve(self) -> None:
        while self.line:
            request = next(iter(self.line))
            if request.called.is_set():
                return
            request.called.set()
            request.block = self.take_now(request.nbytes, request.account, first_in_line=True)
            if request.block is None:
                return  # it wakes up as the first in line
            del self.line[request]

    async def _find_room(self, lane: Lane, nbytes: int, account: Account) -> Block:
        scheduler = self._scheduler
        idle_rounds = 0
        refused_at = None
        while True:
            lane.check()
            scheduler.reap()
            self.account.on_release = scheduler.nudge_from_thread
            if (block := self.take_now(nbytes, account, first_in_line=True)) is not None:
                return block
            used = self.account.used
            if used + nbytes <= self._limit and refused_at != (used, len(scheduler.host.lanes)):
                if not await self._grow(nbytes):
                    refused_at = used, len(scheduler.host.lanes)
            elif scheduler.hurry():
                idle_rounds = 0
                await scheduler.wait_for_memory()
            elif refused_at and scheduler.others_have_work():
                await scheduler.pause()
            elif idle_rounds < _GRACE_ROUNDS:
                idle_rounds += 1
                await trio.lowlevel.checkpoint()
            else:
                raise self._no_room(nbytes)

    async def _grow(self, nbytes: int) -> bool:
        pool, jobs, host = self._pool, self._scheduler.jobs, self._scheduler.host
        await jobs.start(pool.merge).result()
        if pool.fits(nbytes):
            return True
        # Idle segments are lost to other libraries and processes, so only so many are kept.
        hoard = self._limit if self._limited else self._limit // 4
        if pool.idle_bytes() > max(hoard, 1 << 30) and not host.held():
            await jobs.start(pool.shrink, exclusive=True).result()
        grow = partial(pool.grow, nbytes)
        key = pool, nbytes
        if await jobs.start(grow, exclusive=pool.memory.exclusive, key=key).result():
            return True
        if pool.idle_bytes() or not host.held():
            await jobs.start(self._give_back, exclusive=True).result()
            return await jobs.start(grow, exclusive=pool.memory.exclusive, key=key).result()
        return False

    def _give_back(self) -> None:
        self._scheduler.host.device.tidy()
        self._pool.shrink()

    def _no_room(self, nbytes: int) -> GpuMemoryError:
        if self._limited and self.account.used + nbytes > self._limit:
            bound = f"the limit is {self._limit:,}"
        else:
            bound = f"there are {self._pool.memory.capacity:,} in all, shared with other users"
        return GpuMemoryError(
            f"no room for {nbytes:,} bytes of {self._name}: this executor's live arrays hold "
            f"{self.account.used:,}, and {bound}. Drop arrays sooner, or work in smaller pieces."
        )
