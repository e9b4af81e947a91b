"""The runtime's side of one context: a queue, and what the work in it still uses.

To queue work, a task first gets all the memory that it needs. Then, with no other `await`:

    if not lane.ready():
        await lane.admission.admit()
    lane.queue.copy(...)
    lane.add(1, blocks)

`add` puts the blocks in `keep`. The next `Fence` takes them over, and lets go once the device has
passed it. That reference is all that stops memory from being reused too early.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable
from threading import get_ident
from typing import TYPE_CHECKING

import trio
from trio.lowlevel import Task

from .._devices.interface import Queue
from .admission import EASY, Admission
from .coalescer import Coalescer
from .crowd import Crowd
from .fence import Fence, Hold
from .pool import Block
from .waits import Waits

if TYPE_CHECKING:
    from .scheduler import Scheduler


class Counters:
    launches = 0


class Lane:
    def __init__(self, scheduler: Scheduler, queue: Queue, name: str) -> None:
        self.scheduler, self.queue, self.name = scheduler, queue, name
        self.host, self.gate = scheduler.host, scheduler.host.gate
        self._thread, self.counters = scheduler.thread, scheduler.counters
        self.coalescer: Coalescer[Task] = Coalescer()
        self.waits = Waits(self)
        self.admission = Admission(self)
        self.crowd = Crowd(self)
        #: Whether tasks may be parked in `admission`.
        self.backed_up = False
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
        self._leaders: list[Lane] = []

        self.holds: tuple[Hold, ...] = ()
        #: How many `run_sync` calls have the stream.
        self.guests = 0
        self.closed = self.stranded = False
        self._hand_work_fenced = False
        self.finished = trio.Event()

    # Queueing.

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

    def ready(self, for_batch: bool = False) -> bool:
        """Whether work can surely be queued now. If so, this makes way for it."""
        if self.scheduler.load >= EASY or self.gate.closed or self.reserved:
            return False
        if self.closed or get_ident() != self._thread:
            return False
        self.coalescer.stirred = True
        if self.deferred and (self._leaders or not for_batch):  # `make_way`, less the call
            self.flush()
        return True

    def make_way(self, for_batch: bool) -> None:
        """Queue what was deferred, unless it is just the batch that the caller wants to join."""
        if self.deferred and (self._leaders or not for_batch):
            self.flush()

    def flush_if_able(self) -> None:
        if self.deferred and not self.gate.closed and get_ident() == self._thread:
            self.flush()

    def add(self, places: int, used: Iterable[object] = ()) -> None:
        self.unfenced += places
        self.load += places
        self.scheduler.load += places
        self.keep.update(used)
        if self.backed_up or self.scheduler.short_of_memory:
            self.scheduler.attend(self)  # somebody may be waiting for what this work holds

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
        if stream != self.queue.handle and self.queue.follow_stream(stream):
            self.add(1)

    def expose(self) -> None:
        """Work that we know nothing of may be queued from now on."""
        self.host.exposed.add(self)
        self.queue.lend()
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
        self.crowd.flush()
        while self._leaders:
            leader = self._leaders.pop()
            leader.poll()
            if leader.unfenced or leader in self.host.exposed:
                leader.mark()
            if leader.fences:
                self.queue.follow(leader.fences[-1].marker)
                self.after.append(leader.poll)  # if one of its kernels raised, so do our waits

    def mark(self) -> Fence:
        if self.deferred:
            self.flush()
        # Limbo is emptied first. Whatever any thread queued before it dropped those blocks is
        # then sure to lie before the marker.
        if self.limbo:
            self.keep.update(self._empty_limbo())
        fence = Fence(self)
        self.fences.append(fence)
        self.keep, self.after, self.unfenced, self.crowd.tray = set(), [], 0, None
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
                self.waits.release(fence, fence.waiters)
            scheduler.retired(self)
            if self.waits.in_flight or self.closed or self.backed_up or self.coalescer.waiters:
                scheduler.attend(self)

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
        if not self.waits.in_flight and not self.gate.closed:
            self.waits.sync_at(self.fences[0] if self.fences else self.mark())
            self.scheduler.attend(self)
        return True

    # The background task's side.

    def step(self) -> bool:
        """One round's work. Says whether it needs the next round too."""
        if self.closed and self.finished.is_set():
            return False
        waits = self.waits
        if waits.in_flight:
            self.poll()
        again = False
        if self.gate.closed:
            self.scheduler.gated.add(self)
        else:
            if self.deferred:
                self.flush()
            if self.coalescer.waiters:
                again = waits.gather()
            elif self.scheduler.short_of_memory and not self.hurry():
                self.scheduler.nudge()  # the allocator may have counted on waiters who have left
            again |= self.crowd.step()
            if self.backed_up:
                again |= self.admission.step()
            if self.closed:
                self._wind_down()
        if waits.in_flight:
            again |= waits.poll_or_watch()
        return again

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
        if self.backed_up:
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
            self.waits.sync_at(self.mark(), counted=ours)
        elif self.fences:
            self.waits.sync_at(self.fences[-1])
        else:
            self.scheduler.lanes.discard(self)
            self.let_go()
            self.finished.set()
            self.scheduler.nudge()

    def strand(self) -> None:
        """The executor is broken or abandoned: nobody will look after this lane any more."""
        self.closed = self.stranded = True
        self.deferred, self.crowd.batch, self.crowd.tray = False, None, None
        self.waits.refuse_all()
        self.admission.wake_all()
        self.finished.set()

    def let_go(self) -> None:
        """Once the queue is idle for good. Any thread may call this."""
        self.host.lanes.discard(self)
        self.host.exposed.discard(self)
        for fence in self.fences:
            fence.keep.clear()
            fence.after.clear()
        self.fences.clear()
        self.keep.clear()
        self.after.clear()
        self.limbo.clear()
        self.scheduler.give_back(self.queue)
