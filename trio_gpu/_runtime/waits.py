"""The tasks that wait on one lane, and the syncs that release them.

`Coalescer` decides when a sync begins. This carries it out: a sync is a fence that has `waiters`.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable
from functools import partial
from time import perf_counter
from typing import TYPE_CHECKING

import outcome
import trio
from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled

from .admission import EASY
from .coalescer import QUIET_TICKS
from .fence import Fence
from .watcher import Watch

if TYPE_CHECKING:
    from .lane import Lane

_ROUNDS_ALONE = 8
#: Ringing a bell stalls the queue for a moment, which only a wait this long makes up for.
_WORTH_A_BELL = 10e-3


def _leave(waiters: dict[Task, None], task: Task, _: object) -> Abort:
    del waiters[task]
    return Abort.SUCCEEDED


class Waits:
    def __init__(self, lane: Lane) -> None:
        self._lane, self._scheduler, self._coalescer = lane, lane.scheduler, lane.coalescer
        #: How many fences are syncs, and when the latest became one.
        self.in_flight = 0
        self._since = 0.0
        #: The fence placed for the tasks that are gathering, and that of the last to have gathered.
        self._candidate: Fence | None = None
        self._sync: Fence | None = None
        self._usual_wait = 0.0
        self._alone = False

    def count(self) -> int:
        at_fences = sum(len(fence.waiters or ()) for fence in self._lane.fences.copy())
        return at_fences + self._alone + len(self._coalescer.waiters)

    # The tasks' side.

    def checkpoint(self) -> Awaitable[object]:
        """Wait for all that is queued, sharing the sync with other tasks."""
        scheduler = self._scheduler
        scheduler.checkpoints += 1
        if scheduler.tracer is not None:
            return scheduler.tracer.wait(self._lane.name, self._join())
        if self._coalescer.waiters or self._alone or self.in_flight or self._lane.gate.closed:
            return self._join()
        return self._wait_alone()

    def _join(self) -> Awaitable[object]:
        task = current_task()
        group = self._coalescer.join(task)
        if self._lane not in self._scheduler.attention:
            self._scheduler.attend(self._lane)
        return wait_task_rescheduled(partial(_leave, group, task))

    async def _wait_alone(self) -> None:
        """Be the background task for a few rounds. That saves the two rounds of waking it and of
        being woken, which are half of what a lone wait costs.
        """
        lane, coalescer, holds = self._lane, self._coalescer, self._lane.holds
        fence = lane.mark()
        coalescer.stirred, self._alone = False, True
        try:
            for rounds in range(1, _ROUNDS_ALONE):
                await trio.lowlevel.checkpoint()
                if rounds <= QUIET_TICKS and (coalescer.stirred or coalescer.waiters):
                    break
                if rounds >= QUIET_TICKS:
                    lane.poll()
                    if fence.done:
                        self._scheduler.syncs += 1
                        lane.crowd.taken = 0
                        return
        finally:
            self._alone = False
        if lane.stranded:
            raise lane.refusal()
        # Others have come. Share their sync, unless it would lie behind a hold that came later.
        if rounds <= QUIET_TICKS and lane.holds == holds and not lane.closed:
            await self._join()
        elif not fence.done:
            self._sync = fence
            await self._wait_at(fence)

    async def reach(self, fence: Fence) -> None:
        """Wait for one fence, with no coalescing: for the pieces of a large copy."""
        self._lane.check()
        if not fence.done:
            await self._wait_at(fence)

    def _wait_at(self, fence: Fence) -> Awaitable[object]:
        task, waiters = current_task(), self.sync_at(fence)
        waiters[task] = None
        self._scheduler.attend(self._lane)
        return wait_task_rescheduled(partial(_leave, waiters, task))

    # The background task's side.

    def sync_at(self, fence: Fence, *, counted: bool = True) -> dict[Task, None]:
        if fence.waiters is None:
            fence.waiters = {}
            fence.since = self._since = perf_counter()
            self.in_flight += 1
            self._scheduler.syncs += counted
        return fence.waiters

    def gather(self) -> bool:
        """A round has passed for the tasks at a checkpoint. Says whether to wait for more."""
        more = not self._coalescer.tick()
        if self._sync is None:
            if not more:
                self.begin_sync()
                self._lane.poll()
            elif self._coalescer.unmarked:
                self._place_candidate()
        return more

    def _place_candidate(self) -> None:
        self._candidate = self._lane.mark()
        self._coalescer.unmarked = False

    def begin_sync(self) -> None:
        if self._coalescer.unmarked:
            self._place_candidate()
        fence, self._candidate = self._candidate, None
        assert fence is not None
        self.sync_at(fence)
        fence.waiters = waiters = self._coalescer.begin_sync()
        self._sync = fence
        if fence.done:
            self.release(fence, waiters)
            self._scheduler.nudge()

    def poll_or_watch(self) -> bool:
        """Says whether to poll: at first, and again after as long as the last wait took."""
        scheduler, lane, since = self._scheduler, self._lane, self._since
        # A loop that polls takes the GIL back before a worker thread has woken up to get it.
        window = 0 if scheduler.jobs.running else scheduler.poll_time
        now, due = perf_counter(), since + self._usual_wait - window / 2
        if now < since + window or due <= now < due + window:
            return True
        alarm = due if now < due and window else math.inf
        fence, watcher = lane.fences[0], lane.host.watcher
        if not fence.has_bell and self._could_ring():
            if now < since + _WORTH_A_BELL:
                alarm = min(alarm, since + _WORTH_A_BELL)
            else:
                lane.queue.ring(watcher.bell)
                fence.has_bell = True
        watcher.watch(lane, Watch(lane.queue, fence.marker, since, alarm, fence.has_bell))
        return False

    def _could_ring(self) -> bool:
        """Whether a bell could be queued now, and would come straight after the first fence."""
        lane = self._lane
        if len(lane.fences) > 1 or lane.unfenced or lane in lane.host.exposed:
            return False
        return not lane.gate.closed and self._scheduler.load < EASY  # its places are not counted

    def release(self, fence: Fence, waiters: dict[Task, None]) -> None:
        lane = self._lane
        fence.waiters = None
        self.in_flight -= 1
        for task in waiters:
            reschedule(task)
        if not lane.closed:
            lane.crowd.expect(len(waiters))
        if fence is self._sync:
            self._sync, lane.crowd.taken = None, 0
            self._usual_wait = perf_counter() - fence.since
        if self._scheduler.tracer is not None:
            self._scheduler.tracer.sync(lane.name, fence.since, len(waiters))

    def refuse_all(self) -> None:
        lane = self._lane
        for waiters in (self._coalescer.waiters, *(fence.waiters or {} for fence in lane.fences)):
            while waiters:
                reschedule(waiters.popitem()[0], outcome.Error(lane.refusal()))
