"""The tasks that wait for one stream's work, and the syncs that release them.

Every wait is for the stream's `completed` to reach a number. A *sync* is such a number that the
background task is watching for. The `Coalescer` chooses it for tasks that call `synchronize`.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Protocol

from .._core.coalescer import QUIET_TICKS, Coalescer
from .._core.commands import Submission
from .._core.poller import Watch
from .._core.stream_state import Status, StreamState
from . import parking
from .enqueuer import Enqueuer
from .resources import Resources

#: How often a task that waits alone polls before it parks. This covers about 0.2 ms. In a longer
#: wait, the two rounds that polling saves matter little.
_POLLS_ALONE = 32
#: The same, while worker threads are running. Each poll takes the GIL from them, so we poll only
#: long enough to see a small kernel end.
_POLLS_BESIDE_WORKERS = 4
#: After this many seconds of waiting, we queue a host function to wake us. That stalls the stream
#: for a moment, so it does not pay for shorter waits.
WORTH_A_NOTIFICATION = 10e-3


class Owner(Protocol):
    """What `Waits` asks of its stream."""

    name: str

    @property
    def schedule(self) -> Callable[[], None]: ...

    def poll(self, submission: Submission) -> bool: ...

    def expect(self, tasks: int) -> None: ...

    def refusal(self) -> Exception: ...


class _Sync:
    __slots__ = ("coalesced", "notifies", "since", "waiters")

    def __init__(self) -> None:
        self.waiters: parking.Group = {}
        #: The coalescer's tasks, if this is its sync.
        self.coalesced: parking.Group | None = None
        self.since = perf_counter()
        #: Whether a host function will wake the poller as soon as this sync is reached.
        self.notifies = False

    def groups(self) -> list[parking.Group]:
        return [self.waiters] if self.coalesced is None else [self.waiters, self.coalesced]


class Waits:
    def __init__(
        self,
        owner: Owner,
        enqueuer: Enqueuer,
        state: StreamState,
        resources: Resources,
        wake: Callable[[], None],
    ) -> None:
        """`wake` has the stream stepped, from any thread."""
        self._owner, self._state, self._resources, self._wake = owner, state, resources, wake
        self._enqueuer, self._counters = enqueuer, resources.counters
        self.coalescer: Coalescer[parking.Sleeper] = Coalescer()
        self._syncs: dict[int, _Sync] = {}
        #: Their numbers, as a heap.
        self.numbers: list[int] = []
        #: The number of the coalescer's sync, or 0 if it has none in flight.
        self._coalesced = 0
        #: When the latest sync began, and how long the coalescer's last one took.
        self._since = self._usual_wait = 0.0
        #: Whether a task is waiting alone, and whether it may still move to a later sync.
        self.alone = self._alone_may_join = False
        #: The enqueuer's `calls` at the coalescer's last tick, and at the last lone wait.
        self._calls_at_tick, self._calls_at_release = 0, -2

    def count(self) -> int:
        at_syncs = sum(
            len(group) for sync in self._syncs.copy().values() for group in sync.groups()
        )
        return at_syncs + self.alone + len(self.coalescer.waiters)

    def has_waiters(self) -> bool:
        """Whether any task is waiting.

        If none is, the next `synchronize` seals the buffer at once.
        """
        return bool(self.coalescer.waiters or self.alone or self._syncs)

    def awaits(self, number: int) -> bool:
        return number in self._syncs

    # The tasks' side.

    def synchronize(self) -> Awaitable[None]:
        """Wait for all that is queued, sharing the sync with other tasks."""
        self._counters.checkpoints += 1
        coalescer = self.coalescer
        if coalescer.waiters and not coalescer.number:
            return parking.park(coalescer.waiters)  # joining would change nothing
        if coalescer.waiters or self.alone or self._syncs:
            return self._join()
        return self._wait_alone()

    def count_needless_wait(self) -> None:
        """Count a wait and a sync in the statistics, for a task that found the stream idle."""
        self._counters.checkpoints += 1
        self._counters.syncs += 1
        self._note_sync(perf_counter(), 1)

    def _join(self) -> Awaitable[None]:
        group = self.coalescer.join()
        if not group:  # or else the stream is being stepped every round already
            self._owner.schedule()
        return parking.park(group)

    async def _wait_alone(self) -> None:
        """Wait as the only waiter, doing the background task's work in this task.

        That saves one round to wake the background task and one to be woken by it, which together
        are half of what such a wait costs.
        """
        owner, enqueuer, bridge = self._owner, self._enqueuer, self._resources.bridge
        submission, calls = enqueuer.record(), enqueuer.calls
        self.alone = self._alone_may_join = True
        try:
            # Wait two rounds for other tasks to join this sync. One round is enough if nobody else
            # has called since our previous wait: a task on its way here would have made a call by
            # then.
            quiet_rounds = 1 if calls == self._calls_at_release + 1 else QUIET_TICKS
            while quiet_rounds and enqueuer.calls == calls:
                quiet_rounds -= 1
                await bridge.yield_now()
            joined = enqueuer.calls != calls
            if not joined:
                polls = _POLLS_BESIDE_WORKERS if self._resources.workers.running else _POLLS_ALONE
                while not owner.poll(submission) and polls:
                    polls -= 1
                    await bridge.checkpoint()
        finally:
            self.alone = False
        if joined and self._alone_may_join and self._state.status is Status.OPEN:
            self._calls_at_tick = -1  # a task has just arrived
            await self._join()
        elif submission.done:
            self._counters.syncs += 1
            self._calls_at_release = calls
            owner.expect(1)
        else:
            self._refuse_if_abandoned()
            await parking.park(self._begin(submission.number, {}))

    def traced(self, waiting: Awaitable[None]) -> Awaitable[None]:
        """Show a wait in the timeline, if there is one. `synchronize` does so by itself."""
        return waiting

    async def reach(self, submission: Submission) -> None:
        """Wait for one submission, and for no later work."""
        if not submission.done:
            self._refuse_if_abandoned()
            await parking.park(self.sync_at(submission.number).waiters)

    def _refuse_if_abandoned(self) -> None:
        if self._state.status in (Status.ABANDONED, Status.CLOSED):
            raise self._owner.refusal()

    # The background task's side.

    def sync_at(self, number: int, *, counted: bool = True) -> _Sync:
        if (sync := self._syncs.get(number)) is None:
            sync = self._syncs[number] = _Sync()
            heapq.heappush(self.numbers, number)
            self._since = sync.since
            self._counters.syncs += counted
            self._owner.schedule()
        return sync

    def _begin(self, number: int, waiters: parking.Group) -> parking.Group:
        sync = self.sync_at(number)
        if sync.coalesced is not None:
            return sync.coalesced
        sync.coalesced, self._coalesced = waiters, number
        return waiters

    def gather(self) -> bool:
        """Tell the coalescer that a round has passed. Returns whether to wait for more tasks."""
        active, self._calls_at_tick = (
            self._enqueuer.calls != self._calls_at_tick,
            self._enqueuer.calls,
        )
        more = not self.coalescer.tick(active)
        if not self._coalesced:
            if not more:
                self._begin_coalesced()
            elif not self.coalescer.number:
                self.coalescer.choose(self._enqueuer.record().number)
        return more

    def _begin_coalesced(self) -> None:
        if not self.coalescer.number:
            self.coalescer.choose(self._enqueuer.record().number)
        self._begin(self.coalescer.number, self.coalescer.begin_sync())
        self.release()

    def commit(self) -> None:
        """Start the sync of the present waiters now, so that it covers no later work."""
        self._alone_may_join = False
        if self.coalescer.waiters:
            self._begin_coalesced()

    def release(self) -> None:
        """Wake the tasks of every sync that the stream has reached."""
        while self.numbers and self.numbers[0] <= self._state.completed:
            number = heapq.heappop(self.numbers)
            sync = self._syncs.pop(number)
            tasks = sum(map(len, sync.groups()))
            for group in sync.groups():
                parking.wake_all(group)
            if number == self._coalesced:
                self._coalesced, self._usual_wait = 0, perf_counter() - sync.since
                self._owner.expect(tasks)
            self._note_sync(sync.since, tasks)
            self._resources.device.poller.forget(self._wake)

    def _note_sync(self, since: float, tasks: int) -> None:
        """`TracedWaits` shows the sync in its timeline."""

    def poll_or_watch(self) -> bool:
        """Return True to poll the oldest sync again next round, or else leave it to the poller.

        We poll at the start of a wait, and again around the time that the previous wait took.
        """
        device, since = self._resources.device, self._since
        submission, sync = self._state.pending(self.numbers[0]), self._syncs[self.numbers[0]]
        if not submission.submitted:
            return False  # the stream is stepped again when its obstacle clears
        # Do not poll while worker threads run. The loop would take the GIL back each time before
        # they had woken up to get it.
        window = 0 if self._resources.workers.running else device.backend.poll_time
        now, due = perf_counter(), since + self._usual_wait - window / 2
        if now < since + window or due <= now < due + window:
            return True
        alarm = due if now < due and window else math.inf
        if not sync.notifies and self._state.could_notify(submission):
            if now < since + WORTH_A_NOTIFICATION:
                alarm = min(alarm, since + WORTH_A_NOTIFICATION)
            else:
                sync.notifies = self._state.notify(device.poller.wakeup_fd)
        device.poller.watch(self._wake, Watch(submission, since, alarm, sync.notifies))
        return False

    def refuse_all(self) -> None:
        parking.fail_all(self.coalescer.waiters, self._owner.refusal)
        for sync in self._syncs.values():
            for group in sync.groups():
                parking.fail_all(group, self._owner.refusal)
        self._syncs.clear()
        self.numbers.clear()
        self._resources.device.poller.forget(self._wake)


class TracedWaits(Waits):
    """The same, with each wait and each sync shown in a timeline."""

    def synchronize(self) -> Awaitable[None]:
        return self.traced(super().synchronize())

    def traced(self, waiting: Awaitable[None]) -> Awaitable[None]:
        assert self._resources.tracer is not None
        return self._resources.tracer.wait(self._owner.name, waiting)

    async def _wait_alone(self) -> None:
        since, before = perf_counter(), self._calls_at_release
        await super()._wait_alone()
        if self._calls_at_release != before:  # it was the only task of its sync
            self._note_sync(since, 1)

    def _note_sync(self, since: float, tasks: int) -> None:
        assert self._resources.tracer is not None
        self._resources.tracer.sync(self._owner.name, since, tasks)
