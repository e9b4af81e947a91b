"""Hands an executor blocks from a pool, and makes tasks wait, in order, when there is no room.

While any task waits, one task of ours looks for room on behalf of all: it grows the pool, or waits
for queued work to let go of memory. It looks only at the first request in each line, so its cost
does not depend on how many wait. `requests.py` says when a request may be overtaken, and when it
fails.
"""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any

import trio
from trio.lowlevel import Task, current_task, enable_ki_protection

from .._core.blocks import Account, Block, Span
from .._core.device_state import DeviceState
from .._core.pool import SEGMENT, Pool
from .._core.stream_state import StreamState
from .._errors import GpuMemoryError
from . import growth, parking
from .errors import Health
from .requests import GRACE_ROUNDS, Line, Request
from .reservations import Reservations
from .scheduler import Scheduler
from .workers import Workers

#: Starts one of the executor's own tasks.
Spawn = Callable[[Callable[[], Awaitable[None]]], None]

#: Seconds between polls of other executors' and other libraries' work, which cannot wake us.
_PAUSE = 2e-3
#: For this many seconds we trust what the driver last said about free memory.
_ANSWER_LASTS = 0.05


class Allocator:
    def __init__(
        self,
        name: str,
        pool: Pool,
        limit: int | None,
        *,
        device: DeviceState,
        scheduler: Scheduler,
        workers: Workers,
        health: Health,
        spawn: Spawn,
    ) -> None:
        self._name, self._pool, self._spares = name, pool, pool.spares
        self._device, self._scheduler, self._workers = device, scheduler, workers
        self._health, self._spawn = health, spawn
        self._limited = limit is not None and limit < pool.memory.capacity
        self._limit = limit if limit is not None and self._limited else pool.memory.capacity
        self.account = Account()
        self._allocations, self._reservers = Line(), Line()
        self.waiting = 0
        self._reservations = Reservations()
        #: The most that this executor could have if it took all free memory, and when we asked.
        #: While there are reservations this acts as a limit, or other allocations could use up the
        #: memory that was promised to them.
        self._ceiling, self._ceiling_at = SEGMENT, -_ANSWER_LASTS
        self._bound = self._limit
        self._serving: trio.CancelScope | None = None

    def in_use(self) -> int:
        return self.account.used - self._reservations.undrawn()

    # The tasks' side.

    def take_nowait(self, nbytes: int, account: Account) -> Block | None:
        """Return a block, or None if that takes a wait. `account` is ours or a descendant of it."""
        if self.waiting or self.account.used + nbytes > self._bound:
            cost = account.cost(nbytes)
            if cost and (self.waiting or self.account.used + cost > self._bound):
                return None
        try:
            span: Span | None = self._spares(nbytes).pop()
        except IndexError:
            span = self._pool.take(nbytes)
        return None if span is None else Block(span, nbytes, account)

    async def take(self, nbytes: int, account: Account) -> Block:
        block = self.take_nowait(nbytes, account) or await self._wait(Request(nbytes, account))
        assert isinstance(block, Block)
        return block

    async def reserve(self, nbytes: int, parent: Account, *, strict: bool) -> Account:
        """Return an account with `nbytes` set aside until `release`. See `Request` for `strict`."""
        request = Request(nbytes, parent, reserves=True, strict=strict)
        if self._fits(request) and not (self.waiting and parent.cost(nbytes)):
            return self._open_reservation(nbytes, parent, current_task())
        account: Account = await self._wait(request)
        return account

    def release(self, account: Account) -> None:
        self._reservations.close(account)
        self._set_bound()
        self._scheduler.notify_progress()

    async def _wait(self, request: Request) -> Any:
        if request.nbytes > self._limit:
            raise self._no_room(request)
        if self._health.fault is not None or self._health.left:
            raise self._health.closed()
        blocked = self._reservations.block(request.account)
        if blocked:
            request.jump_the_line()
        self._line_of(request).join(request)
        self.waiting += 1
        if self._serving is None:
            self._serving = trio.CancelScope(shield=True)
            self._spawn(self._serve)
        self._scheduler.notify_progress()
        try:
            await parking.park(request.waiter)
            return request.collect()
        finally:
            self._reservations.unblock(blocked)
            self._leave(request)
            self._scheduler.notify_progress()

    def _line_of(self, request: Request) -> Line:
        return self._reservers if request.strict else self._allocations

    def _leave(self, request: Request) -> None:
        self._line_of(request).leave(request)
        self.waiting = len(self._allocations) + len(self._reservers)

    def _fail(self, request: Request, make_error: Callable[[], BaseException]) -> None:
        self._leave(request)
        parking.fail_all(request.waiter, make_error)

    def refuse_all(self) -> None:
        """The executor is broken, or has been left."""
        while self.waiting:
            self._fail(self._heads()[0], self._health.closed)
        if self._serving is not None:
            self._serving.cancel()

    # Granting.

    def _set_bound(self) -> None:
        self._bound = min(self._limit, self._ceiling) if self._reservations else self._limit

    def _excess(self, request: Request) -> int:
        """By how much it would go over the limit, or with reservations, over the ceiling."""
        bound = min(self._limit, self._ceiling) if request.reserves else self._bound
        cost = request.account.cost(request.nbytes)
        return self.account.used + cost - bound if cost else 0

    def _fits(self, request: Request) -> bool:
        if request.reserves and self.account.used + request.nbytes > SEGMENT:
            fresh = time.perf_counter() < self._ceiling_at + _ANSWER_LASTS
            return fresh and self._excess(request) <= 0
        return self._excess(request) <= 0

    def _open_reservation(self, nbytes: int, parent: Account, task: Task) -> Account:
        account = Account(parent)
        self._reservations.open(account, nbytes, task)
        self._set_bound()
        return account

    def _grant(self, request: Request, passing: list[Request]) -> bool:
        """Grant the request if it fits. Returns whether it has left its line."""
        if not request.waiter:  # its task was cancelled, and has not run since
            self._leave(request)
            return True
        if not self._fits(request):
            return False
        span = None if request.reserves else self._pool.take(request.nbytes)
        if span is None and not request.reserves:
            return False
        account = request.account
        for passed in passing:
            account = passed.let_pass(account)
        self._leave(request)
        if span is None:
            (task,) = request.waiter
            assert isinstance(task, Task)
            request.grant(self._open_reservation(request.nbytes, account, task))
        else:
            request.grant(Block(span, request.nbytes, account))
        return True

    async def _ask_driver(self, request: Request, *, last_chance: bool) -> bool:
        """Ask the driver for the memory that a request lacks.

        Returns whether it asked. If so, other tasks have run, and anything may have changed.
        """
        used, pool = self.account.used, self._pool
        if used + request.account.cost(request.nbytes) > self._limit:
            request.note_answer(-1, 0)
            return False
        recent = time.perf_counter() < request.asked_at + _ANSWER_LASTS
        if recent and request.asked_with == used and not last_chance:
            return False
        if request.reserves or self._excess(request) > 0:
            free = await self._workers.start(pool.obtainable_bytes).result()
            self._ceiling, self._ceiling_at = self.in_use() + free, time.perf_counter()
            self._set_bound()
            if (lacks := self._excess(request)) <= 0:
                used = -1
        else:
            most_idle = max(self._limit if self._limited else self._limit // 4, 1 << 30)
            if await growth.grow(self._device, self._workers, pool, request.nbytes, most_idle):
                used, lacks = -1, 0
            else:
                lacks = request.nbytes - await self._workers.start(pool.memory.available).result()
                lacks = max(lacks, 1)
        request.note_answer(used, lacks)
        return True

    # The serving task.

    def _heads(self) -> list[Request]:
        heads = [line.first() for line in (self._allocations, self._reservers) if line]
        return sorted(heads, key=lambda request: request.arrival)

    def _candidates(self, *, idle: bool) -> Iterator[tuple[Request, list[Request]]]:
        """Those that may be served now, each with the requests that it would pass."""
        heads = self._heads()
        for place, head in enumerate(heads):
            yield head, heads[:place]
            if not (idle or head.is_stuck()):
                return
        if self._allocations and (smallest := self._allocations.smallest()) not in heads:
            yield smallest, heads

    @enable_ki_protection
    async def _serve(self) -> None:
        assert self._serving is not None
        self._scheduler.start_reclaiming()
        try:
            with self._serving:
                self._scheduler.reap()
                idle_rounds = 0
                while self.waiting:
                    if await self._serve_one(idle=idle_rounds >= GRACE_ROUNDS, last_chance=False):
                        idle_rounds = 0
                    else:
                        idle_rounds = await self._wait_or_give_up(idle_rounds)
        except Exception as error:
            self._health.fail(error)
        finally:
            self._serving = None
            self._scheduler.stop_reclaiming()

    async def _serve_one(self, *, idle: bool, last_chance: bool) -> bool:
        """Try to serve one request, and return whether that made progress.

        If it returns False, no other task has run since it last looked at the requests.
        """
        self.account.when_released(self._scheduler.notify_from_thread)
        self._device.exports.release()
        for request, passing in self._candidates(idle=idle):
            if self._grant(request, passing):
                return True
            if await self._ask_driver(request, last_chance=last_chance):
                if self._grant(request, passing) or request.asked_with < 0:
                    return True
                return await self._serve_one(idle=idle, last_chance=False)
        return False

    async def _wait_or_give_up(self, idle_rounds: int) -> int:
        """When no request can be served, wait for a change, or fail one that is hopeless.

        Returns the new count of rounds in a row in which no work was under way.
        """
        heads = self._heads()
        others = self._other_streams(heads)
        # Nobody tells us when other executors' work ends, or other libraries'.
        must_poll = bool(others) or any(map(self._pool.owns, self._device.exports.blocks()))
        idle_rounds = 0 if self._is_busy() or must_poll else idle_rounds + 1
        can_fail = False
        for request in heads:
            shortfall = max(self._excess(request), request.driver_lacks)
            shortfall -= request.held_by_passers()
            from_work = self._held_by_work(shortfall, others if request.driver_lacks else None)
            # A fork that is blocked on an urgent request will end once that is answered. So other
            # requests may count on its reservation, but an urgent request may not.
            forks = self._reservations
            from_forks = forks.expected if request.urgent else forks.total
            request.judge(shortfall, from_work, from_forks, self._workers.preparing > 0)
            if request.strict and from_forks and from_work + from_forks >= shortfall:
                continue  # it takes its turn after those forks, however long they last
            can_fail = True
            if idle_rounds > GRACE_ROUNDS or request.is_hopeless(self._mark_work):
                await self._give_up(request)
                return 0
        in_doubt = self.waiting > 1 and any(request.is_in_doubt() for request in heads)
        if in_doubt or (0 < idle_rounds <= GRACE_ROUNDS and (can_fail or self._allocations)):
            await trio.lowlevel.checkpoint()
        elif must_poll:
            for reclaim in self._device.reclaimers.copy():
                reclaim()
            await self._workers.start(partial(time.sleep, _PAUSE)).result()
        else:
            await self._scheduler.wait_for_progress()
        return idle_rounds

    def _is_busy(self) -> bool:
        workers, locked = self._workers, self._device.lock.locked
        return bool(self._scheduler.busy or workers.running or workers.copying or locked)

    async def _give_up(self, request: Request) -> None:
        """Fail a request, after one last try: others may have freed memory while we waited."""
        if await self._ask_driver(request, last_chance=True) and request.asked_with < 0:
            return
        if not self._grant(request, []):
            self._fail(request, partial(self._no_room, request))

    def _other_streams(self, heads: list[Request]) -> list[StreamState]:
        """Other executors' streams that have work, if it is the driver that lacks room."""
        if not any(request.driver_lacks for request in heads):
            return []
        ours = {stream.state for stream in self._scheduler.busy}
        others = [s for s in self._device.streams.copy() if s not in ours and s.has_work()]
        # Only a stream's own loop can retire its finished work, and that loop may have stopped for
        # good. So after a long wait, count only on streams that are still running.
        if any(request.has_waited_long() for request in heads):
            return [stream for stream in others if not stream.stream.idle()]
        return others

    def _held_by_work(self, enough: int, others: list[StreamState] | None) -> int:
        """Count the bytes that queued work will give back, stopping once there are `enough`.

        With `others`, those streams are included, and any executor's memory counts.
        """
        blocks: set[Block] = set()
        total = 0
        streams = chain((stream.state for stream in self._scheduler.busy), others or ())
        retained = (used for stream in streams for used in stream.retained())
        for block in chain(self._device.exports.blocks(), retained):
            if total >= enough:
                break
            if type(block) is Block and block not in blocks and self._pool.owns(block):
                blocks.add(block)
                if others is not None or self.account in block.account.lineage():
                    total += block.nbytes
        return total

    def _mark_work(self) -> Callable[[], bool]:
        marks = [(stream.state, stream.state.sealed) for stream in self._scheduler.busy]
        calls = self._workers.running.copy()
        return lambda: (
            all(state.completed >= number for state, number in marks)
            and calls.isdisjoint(self._workers.running)
        )

    def _no_room(self, request: Request) -> GpuMemoryError:
        used, reserved = self.in_use(), self._reservations.undrawn()
        if self._limited and self.account.used + request.nbytes > self._limit:
            bound = f"the limit is {self._limit:,}"
        else:
            bound = f"there are {self._pool.memory.capacity:,} in all, shared with other users"
        return GpuMemoryError(
            f"no room {'to reserve' if request.reserves else 'for'} {request.nbytes:,} bytes of "
            f"{self._name}: this executor's live arrays hold {used:,}, "
            + (f"its forks have reserved {reserved:,} more, " if reserved else "")
            + f"and {bound}. Drop arrays sooner, or work in smaller pieces."
        )
