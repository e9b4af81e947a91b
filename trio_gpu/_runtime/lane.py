"""The runtime's side of one context: a queue, what its work still uses, and who waits for it.

To queue work, a task first gets all the memory that it needs. Then, with no other `await`:

    if not lane.ready():
        await lane.admission.admit()
    lane.queue.copy(...)
    lane.add(1, blocks)

`add` puts the blocks in `keep`. The next `Fence` takes them over, and lets go once the device has
passed it. That reference is all that stops memory from being reused too early.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from functools import partial
from threading import get_ident
from time import perf_counter
from typing import TYPE_CHECKING, Protocol

import outcome
import trio
from trio.lowlevel import Abort, Task, checkpoint, current_task, reschedule, wait_task_rescheduled

from .._devices.interface import Queue
from .admission import EASY, Admission
from .batch import Batch
from .coalescer import QUIET_TICKS, Coalescer
from .pool import Block

if TYPE_CHECKING:
    from .scheduler import Scheduler

_ROUNDS_ALONE = 8
#: After a sync for so many tasks, their next calls are buffered, until rounds pass without any.
_CROWD = 16
_IDLE_ROUNDS = 3


class Hold(Protocol):
    active: bool


class Counters:
    launches = 0


class Fence:
    """A marker in the queue, with whatever is waiting for the work before it."""

    __slots__ = ("after", "done", "holds", "keep", "marker", "places", "since", "waiters")

    def __init__(self, lane: Lane) -> None:
        self.marker = lane.queue.mark()
        self.keep, self.after, self.places = lane.keep, lane.after, lane.unfenced + 1
        self.holds = lane.holds
        #: Not None while the background task is waiting for it, which is what makes it a sync.
        self.waiters: dict[Task, None] | None = None
        self.since = 0.0
        self.done = False


def _leave(waiters: dict[Task, None], task: Task, _: object) -> Abort:
    del waiters[task]
    return Abort.SUCCEEDED


class Lane:
    def __init__(self, scheduler: Scheduler, queue: Queue, name: str) -> None:
        self.scheduler, self.queue, self.name = scheduler, queue, name
        self.host, self.gate = scheduler.host, scheduler.host.gate
        self._thread, self.counters = scheduler.thread, scheduler.counters
        self.coalescer: Coalescer[Task] = Coalescer()
        self.admission = Admission(self)
        #: Whether tasks may be parked in `admission`.
        self.crowded = False
        #: Whether a copy in many pieces has the queue to itself.
        self.reserved = False

        self.fences: deque[Fence] = deque()
        #: Of the work since the last fence: what it uses, what to do after it, and its places.
        self.keep: set[object] = set()
        self.after: list[Callable[[], None]] = []
        self.unfenced = 0
        self.load = 0
        #: Dropped memory that work queued by hand may use. Any thread may add to it.
        self.limbo: list[Block] = []

        #: Whether there is a batch or a leader, which must be queued before anything else.
        self.deferred = False
        self.batch: Batch | None = None
        self._buffered_rounds = 0
        self._leaders: list[Lane] = []

        #: Staging that small copies share until the next fence, and how much of it is taken.
        self.tray: Block | None = None
        self.tray_used = 0
        #: How much has been taken for trays and batches since the last sync.
        self.shared_bytes = 0

        self._alone = False
        self._awaited = 0
        self._awaited_since = 0.0
        #: How long the last sync took.
        self._usual_wait = 0.0
        self._candidate: Fence | None = None
        self._sync: Fence | None = None

        self.holds: tuple[Hold, ...] = ()
        #: How many `run_sync` calls have the stream.
        self.guests = 0
        self.closed = self.stranded = False
        self._hand_work_fenced = False
        self.finished = trio.Event()

    # Queueing and waiting.

    def check(self) -> None:
        """Every call starts here, and comes back here after anything that it waited for."""
        if self.closed or get_ident() != self._thread:
            raise self.refusal()
        self.coalescer.stirred = True

    def refusal(self) -> Exception:
        if not self.closed:
            return RuntimeError(
                "this GpuContext belongs to a Trio run in another thread: open an executor in "
                "this one. Arrays can be shared between the two."
            )
        if self.scheduler.fault is not None and not self.scheduler.left:
            return self.scheduler.broken()
        return trio.ClosedResourceError("this GpuContext was closed when its `async with` ended")

    def ready(self, flush: bool = True) -> bool:
        """Whether work can surely be queued now, or without `flush` be added to a batch."""
        if self.scheduler.load >= EASY or self.gate.closed or self.reserved:
            return False
        if self.closed or get_ident() != self._thread:
            return False
        self.coalescer.stirred = True
        if self.deferred:
            self.make_way(flush)
        return True

    def ready_to_flush(self) -> bool:
        return self.deferred and not self.gate.closed and get_ident() == self._thread

    def make_way(self, flush: bool) -> None:
        if self.deferred and (flush or self._leaders):
            self.flush()

    def add(self, places: int, used: Iterable[object] = ()) -> None:
        self.unfenced += places
        self.load += places
        self.scheduler.load += places
        self.keep.update(used)
        if self.crowded or self.scheduler.short_of_memory:
            self.scheduler.attend(self)  # somebody may be waiting for what this work holds

    def checkpoint(self) -> Awaitable[object]:
        """Wait for all that is queued, sharing the sync with other tasks."""
        scheduler = self.scheduler
        scheduler.checkpoints += 1
        if scheduler.tracer is not None:
            return scheduler.tracer.wait(self.name, self._join())
        if self.coalescer.waiters or self._alone or self._awaited or self.gate.closed:
            return self._join()
        return self._wait_alone()

    def _join(self) -> Awaitable[object]:
        task = current_task()
        group = self.coalescer.join(task)
        if self not in self.scheduler.attention:
            self.scheduler.attend(self)
        return wait_task_rescheduled(partial(_leave, group, task))

    async def _wait_alone(self) -> None:
        """Be the background task for a few rounds: that saves the two rounds of waking it and of
        being woken, which are half of what a lone small job costs.
        """
        coalescer, holds = self.coalescer, self.holds
        fence = self.mark()
        coalescer.stirred, self._alone = False, True
        try:
            for rounds in range(1, _ROUNDS_ALONE):
                await checkpoint()
                if rounds <= QUIET_TICKS and (coalescer.stirred or coalescer.waiters):
                    break
                if rounds >= QUIET_TICKS:
                    self.poll()
                    if fence.done:
                        self.scheduler.syncs += 1
                        self.shared_bytes = 0
                        return
        finally:
            self._alone = False
        if self.stranded:
            raise self.refusal()
        if rounds <= QUIET_TICKS and self.holds == holds and not self.closed:
            await self._join()
        elif not fence.done:
            self._sync = fence
            await self._wait_at(fence)

    async def reach(self, fence: Fence) -> None:
        """Wait for one fence, at once and alone: for the pieces of a large copy."""
        self.check()
        if not fence.done:
            await self._wait_at(fence)

    def _wait_at(self, fence: Fence) -> Awaitable[object]:
        task, waiters = current_task(), self._await(fence)
        waiters[task] = None
        self.scheduler.attend(self)
        return wait_task_rescheduled(partial(_leave, waiters, task))

    def follow(self, leader: Lane) -> None:
        """Order later work after the leader's. If the gate is closed, that is deferred."""
        if leader.load or leader in self.host.exposed:
            self._leaders.append(leader)
            if leader.holds:
                self.holds = tuple(hold for hold in {*self.holds, *leader.holds} if hold.active)
            self.deferred = True
            self.add(1)
            if not self.gate.closed:
                self.flush()

    def follow_stream(self, stream: int) -> None:
        if stream != self.queue.handle:
            self.queue.follow_stream(stream)
            self.add(1)

    def expose(self) -> None:
        """Work that we know nothing of may be queued from now on."""
        self.host.exposed.add(self)
        self.publish()

    def publish(self) -> None:
        """Get all that has been queued into the stream, where other libraries will look for it."""
        if self.deferred and get_ident() == self._thread:
            self.flush()
        self.queue.send(True)

    def uses(self, block: object) -> bool:
        """Whether unfinished work may touch the block. Any thread may ask."""
        return block in self.keep or any(block in fence.keep for fence in self.fences.copy())

    def in_use(self) -> set[object]:
        """All that unfinished work may touch."""
        return self.keep.union(*(fence.keep for fence in self.fences.copy()))

    # Fences. Placing one needs the gate open; polling does not.

    def flush(self) -> None:
        self.deferred = False
        if self.batch is not None:
            batch, self.batch = self.batch, None
            if len(batch.launches) >= _CROWD:
                self._expect_crowd()
            batch.send(self.queue)
        while self._leaders:
            leader = self._leaders.pop()
            leader.poll()
            if leader.unfenced or leader in self.host.exposed:
                leader.mark()
            if leader.fences:
                self.queue.follow(leader.fences[-1].marker)
                self.after.append(leader.poll)  # if one of its kernels raised, so do our waits

    def _expect_crowd(self) -> None:
        if self.queue.start_buffering():
            self._buffered_rounds = _IDLE_ROUNDS
            self.scheduler.attend(self)

    def _send_buffered(self) -> bool:
        """Each round's work is sent at its end. Says whether the queue is still buffering."""
        self._buffered_rounds = (
            _IDLE_ROUNDS if self.queue.send(False) else self._buffered_rounds - 1
        )
        if not self._buffered_rounds:
            self.queue.stop_buffering()
        return bool(self._buffered_rounds)

    def mark(self) -> Fence:
        if self.deferred:
            self.flush()
        # Limbo is emptied first. Whatever any thread queued before it dropped those blocks is
        # then sure to lie before the marker.
        if self.limbo:
            self.keep.update(self._empty_limbo())
        fence = Fence(self)
        self.fences.append(fence)
        self.keep, self.after, self.unfenced, self.tray = set(), [], 0, None
        self.load += 1
        self.scheduler.load += 1
        return fence

    def _empty_limbo(self) -> list[Block]:
        blocks = []
        try:
            while True:
                blocks.append(self.limbo.pop())
        except IndexError:
            return blocks

    def release_limbo(self) -> None:
        """Any thread may call this."""
        blocks = self._empty_limbo()
        if blocks and not self.queue.idle():
            self.limbo.extend(blocks)

    def _await(self, fence: Fence, *, counted: bool = True) -> dict[Task, None]:
        if fence.waiters is None:
            fence.waiters = {}
            fence.since = self._awaited_since = perf_counter()
            self._awaited += 1
            self.scheduler.syncs += counted
        return fence.waiters

    def poll(self) -> None:
        fences, queue, scheduler = self.fences, self.queue, self.scheduler
        while fences and not self.stranded and queue.passed(fences[0].marker):
            fence = fences[0]
            # One of these may find that a kernel raised. The waiters must then still be here.
            while fence.after:
                fence.after.pop(0)()
            if fence.done:
                continue  # an action polled a lane that polled this one
            fences.popleft()
            queue.recycle(fence.marker)
            self.load -= fence.places
            scheduler.load -= fence.places
            fence.done = True
            fence.keep.clear()
            if fence.waiters is not None:
                self._release(fence, fence.waiters)
            scheduler.retired(self)
            if self._awaited or self.closed or self.crowded or self.coalescer.waiters:
                scheduler.attend(self)

    def _release(self, fence: Fence, waiters: dict[Task, None]) -> None:
        fence.waiters = None
        self._awaited -= 1
        for task in waiters:
            reschedule(task)
        if len(waiters) >= _CROWD and not self.closed:
            self._expect_crowd()
        if fence is self._sync:
            self._sync, self.shared_bytes = None, 0
            self._usual_wait = perf_counter() - fence.since
        if self.scheduler.tracer is not None:
            self.scheduler.tracer.sync(self.name, fence.since, len(waiters))

    def reap(self, least: int = 0) -> None:
        """Let go of finished work without waiting, and make it possible to do so again."""
        by_hand = self.limbo or (self.keep and not self.unfenced)
        if not self.gate.closed and (self.unfenced > least or by_hand):
            self.mark()
        self.poll()

    def hurry(self) -> bool:
        """Somebody needs what this lane's work holds. Says whether there is any such work."""
        if not (self.load or self.limbo or self.keep):
            return bool(self.coalescer.waiters)
        if not self._awaited and not self.gate.closed:
            self._await(self.fences[0] if self.fences else self.mark())
            self.scheduler.attend(self)
        return True

    def _place_candidate(self) -> None:
        self._candidate = self.mark()
        self.coalescer.unmarked = False

    def begin_sync(self) -> None:
        if self.coalescer.unmarked:
            self._place_candidate()
        fence, self._candidate = self._candidate, None
        assert fence is not None
        self._await(fence)
        fence.waiters = waiters = self.coalescer.begin_sync()
        self._sync = fence
        if fence.done:
            self._release(fence, waiters)
            self.scheduler.nudge()

    # The background task's side.

    def step(self) -> bool:
        """One round's work. Says whether it needs the next round too."""
        if self._awaited:
            self.poll()
        again = False
        if self.gate.closed:
            self.scheduler.gated.add(self)
        else:
            if self.deferred:
                self.flush()
            coalescer = self.coalescer
            if coalescer.waiters:
                again = not coalescer.tick()
                if self._sync is None:
                    if not again:
                        self.begin_sync()
                        self.poll()
                    elif coalescer.unmarked:
                        self._place_candidate()
            elif self.scheduler.short_of_memory and not self.hurry():
                self.scheduler.nudge()  # the allocator may have counted on waiters who have left
            if self._buffered_rounds:
                again |= self._send_buffered()
            if self.crowded:
                again |= self.admission.step()
            if self.closed:
                self._wind_down()
        if self._awaited:
            again |= self._poll_or_watch()
        return again

    def _poll_or_watch(self) -> bool:
        """Poll at first, and again around when the last wait ended: work tends to repeat."""
        # A loop that polls takes the GIL back before a worker thread has woken up to get it.
        since, window = (
            self._awaited_since,
            0 if self.scheduler.jobs.running else self.scheduler.poll_time,
        )
        now, due = perf_counter(), since + self._usual_wait - window / 2
        if now < since + window or due <= now < due + window:
            return True
        alarm = due if now < due and window else math.inf
        self.scheduler.watcher.watch(self, self.queue, self.fences[0].marker, since, alarm)
        return False

    def waiting(self) -> int:
        at_fences = sum(len(fence.waiters or ()) for fence in self.fences.copy())
        return at_fences + self._alone + len(self.coalescer.waiters) + self.admission.waiting()

    def running(self) -> bool:
        """Whether it has work that will end by itself, and that nobody has yet seen end."""
        for fence in self.fences:
            if any(hold.active for hold in fence.holds):
                return False
            if fence.waiters is not None:
                return True
            if not self.queue.passed(fence.marker):
                return True
        return not any(hold.active for hold in self.holds) and not self.queue.idle()

    # The end.

    def close(self) -> None:
        """Take no more work. `finished` is set when the queued work is done."""
        self.closed = True
        if self.crowded:
            self.admission.wake_all()
        if not self.gate.closed:
            self._wind_down()
        if not self.finished.is_set():
            self.scheduler.attend(self)

    def _wind_down(self) -> None:
        if self.guests or self.coalescer.waiters or self.finished.is_set():
            return
        ours = bool(self.unfenced)
        if ours or (self in self.host.exposed and not self._hand_work_fenced):
            self._hand_work_fenced = True
            self._await(self.mark(), counted=ours)
        elif self.fences:
            self._await(self.fences[-1])
        else:
            self.scheduler.lanes.discard(self)
            self.let_go()
            self.finished.set()
            self.scheduler.nudge()

    def strand(self) -> None:
        """The executor is broken or abandoned: nobody will look after this lane any more."""
        self.closed = self.stranded = True
        self.deferred, self.batch, self.tray = False, None, None
        for waiters in (self.coalescer.waiters, *(fence.waiters or {} for fence in self.fences)):
            while waiters:
                reschedule(waiters.popitem()[0], outcome.Error(self.refusal()))
        self.admission.wake_all()
        self.finished.set()

    def let_go(self) -> None:
        """Once the queue is idle for good. Any thread may call this."""
        self.host.lanes.discard(self)
        self._buffered_rounds = 0
        self.host.exposed.discard(self)
        for fence in self.fences:
            fence.keep.clear()
            fence.after.clear()
        self.fences.clear()
        self.keep.clear()
        self.after.clear()
        self.limbo.clear()
        self.scheduler.give_back(self.queue)
