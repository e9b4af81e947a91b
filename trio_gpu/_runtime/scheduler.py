"""`Scheduler`: which of an executor's streams the background task has to step, and when.

A stream that is idle, or whose tasks wait for something else, is on no list here. So a round costs
no more when there are thousands of such streams.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Awaitable, Callable
from typing import Protocol

import trio
from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled

from .._core.device_state import DeviceState
from .._core.limits import Limits
from .._core.stream_state import StreamState
from . import parking
from .bridge import call_soon

#: Stalled streams, and tasks that wait for room, are woken at most this many a round.
WAKE_BATCH = 256


class Scheduled(Protocol):
    @property
    def state(self) -> StreamState: ...

    def step(self) -> bool:
        """Do one round's work, and return whether it needs the next round too."""

    def retire_ended(self) -> None:
        """Let go of work that has ended."""

    def reap(self) -> None:
        """As `retire_ended`, and also record an event after the rest, to retire it by later."""


def _never(_: object) -> Abort:
    return Abort.FAILED


class Scheduler:
    def __init__(self, device: DeviceState, limits: Limits) -> None:
        self._device, self._limits = device, limits
        self._token = trio.lowlevel.current_trio_token()
        #: Streams that may have work or waiting tasks.
        self.busy: set[Scheduled] = set()
        #: To be stepped in the next round.
        self.due: dict[Scheduled, None] = {}
        #: To be stepped when the driver is unlocked, and the executor has room again.
        self._stalled: OrderedDict[Scheduled, None] = OrderedDict()
        #: While this is not 0, somebody needs what queued work holds: memory, or room in the
        #: driver. Every stream then waits for its work, even if none of its tasks does.
        self.reclaiming = 0
        self._reclaiming_room = False
        self._retiring: list[Scheduled] = []
        self._for_progress: parking.Group = {}
        self._sleeper: Task | None = None

    # The background task.

    def step(self) -> bool:
        """Step the streams that are due, and return whether any is due again."""
        streams, self.due = self.due, {}
        for stream in streams:
            if stream.step():
                self.due[stream] = None
        if self._reclaiming_room and not self._limits.is_congested():
            self._reclaiming_room = False
            self.stop_reclaiming()
        if self._stalled and not (self._device.lock.locked or self._limits.is_full()):
            for _ in range(min(WAKE_BATCH, len(self._stalled))):
                self.due[self._stalled.popitem(last=False)[0]] = None
        return bool(self.due)

    def sleep(self) -> Awaitable[None]:
        self._sleeper = current_task()
        return wait_task_rescheduled(_never)

    def wake(self) -> None:
        if self._sleeper is not None:
            task, self._sleeper = self._sleeper, None
            reschedule(task)

    # The streams.

    def mark_busy(self, stream: Scheduled) -> None:
        """Note that a stream has work.

        A waiting allocator counts on every busy stream, and only a step notices that one has
        finished. So while we are reclaiming, the stream is also scheduled.
        """
        self.busy.add(stream)
        if self.reclaiming:
            self.schedule(stream)

    def mark_idle(self, stream: Scheduled) -> None:
        self.busy.discard(stream)

    def schedule(self, stream: Scheduled) -> None:
        self.due[stream] = None
        self.wake()

    def stall(self, stream: Scheduled, was_locked: bool) -> None:
        """Note that a stream cannot submit.

        If the cause is the driver lock or the executor's limit, it is stepped again when that has
        passed. If the cause is its own work, the end of that work has it stepped.
        """
        if was_locked or self._device.lock.locked or self._limits.is_full():
            self._stalled[stream] = None
        if self._limits.is_congested() and not self._reclaiming_room:
            self._reclaiming_room = True
            self.start_reclaiming()

    def forget(self, stream: Scheduled) -> None:
        self.busy.discard(stream)
        self.due.pop(stream, None)
        self._stalled.pop(stream, None)

    def start_reclaiming(self) -> None:
        self.reclaiming += 1
        if self.reclaiming == 1:  # streams that become busy later are scheduled by `mark_busy`
            for stream in self.busy:
                self.schedule(stream)

    def stop_reclaiming(self) -> None:
        self.reclaiming -= 1

    def retire_ended(self, stream: Scheduled) -> None:
        """Retire a stream's finished work, without recursion.

        That may ask for another stream's work to be retired, and so on through thousands of forks.
        """
        self._retiring.append(stream)
        if len(self._retiring) == 1:
            try:
                for each in self._retiring:
                    each.retire_ended()
            finally:
                self._retiring.clear()

    def reap(self) -> None:
        for stream in self.busy.copy():
            stream.reap()

    # The allocators, and the executor's exit, wait here for any work to end or any array to go.

    def wait_for_progress(self) -> Awaitable[None]:
        return parking.park(self._for_progress)

    def notify_progress(self) -> None:
        if self._for_progress:
            parking.wake_all(self._for_progress)
        if self._stalled or self._reclaiming_room or self._device.dropped:
            self.wake()

    def from_thread(self, fn: Callable[..., object], *args: object) -> None:
        call_soon(self._token, fn, *args)

    def notify_from_thread(self) -> None:
        self.from_thread(self.notify_progress)
