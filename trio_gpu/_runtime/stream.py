"""`Stream`: one context's work, from the moment that it is enqueued until it has ended.

The background task calls `step` while anything about the stream is unsettled.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import trio

from .._backends.interface import BackendStream, DeviceFault
from .._core.blocks import Account, Block
from .._core.commands import CommandBuffer, Submission
from .._core.dependencies import is_held
from .._core.stream_state import Obstacle, Status, StreamState
from .enqueuer import Enqueuer
from .errors import BrokenGpuError, NoRoom, other_thread
from .external import ExternalWork
from .queueing import Op, Operand, OpQueue, Result
from .resources import Resources
from .scheduler import WAKE_BATCH
from .staging import Staging
from .tracer import StreamTimer
from .waits import TracedWaits, Waits

#: Looking up a member of an enum is slow.
_OPEN = Status.OPEN


class Stream(OpQueue):
    def __init__(
        self,
        resources: Resources,
        backend_stream: BackendStream,
        name: str,
        priority: int,
        account: Account,
        on_close: Callable[[Stream], None],
        for_libraries: bool,
    ) -> None:
        super().__init__(resources, name, resources.counters)
        device, tracer, self._scheduler = resources.device, resources.tracer, resources.scheduler
        self.priority, self._on_close = priority, on_close
        self.schedule = partial(self._scheduler.schedule, self)
        wake = partial(self._scheduler.from_thread, self.schedule)
        timer = None if tracer is None else StreamTimer(tracer, device, name)
        self.state = state = StreamState(
            backend_stream, device.events, device.lock, resources.limits, wake, timer
        )
        self.enqueuer = enqueuer = Enqueuer(self, state, resources, timer)
        self._use(enqueuer)
        self._staging = Staging(resources, state, account, wake)
        self.waits = (Waits if tracer is None else TracedWaits)(
            self, enqueuer, state, resources, wake
        )
        self.external = ExternalWork(
            state, enqueuer, self.waits, resources, self.schedule, for_libraries
        )
        self._hand_work_sealed = False
        self.finished = trio.Event()
        self.was_abandoned = False

    # As an `OpQueue`.

    @property
    def handle(self) -> int | None:
        return self.state.stream.handle

    @property
    def staging(self) -> Staging:
        return self._staging

    def refusal(self) -> Exception:
        return other_thread() if self.state.status is _OPEN else self.resources.health.closed()

    async def enqueue(
        self, op: Op[Operand, Result], operand: Operand, awaited: bool = False
    ) -> Result:
        try:
            return self.enqueuer.enqueue_nowait(op, operand, awaited)
        except NoRoom:
            pass
        result = await self.enqueuer.join_line(op, operand, awaited)
        if awaited:
            # The op was queued a round ago. If the stream has closed since, it takes no more waits.
            self.enqueuer.check()
        return result

    async def wait_until_unlocked(self) -> None:
        while self.lock.locked:
            await self.enqueuer.join_line(lambda *op: None, None, False)

    async def stage(self, nbytes: int) -> Block:
        staging = self._staging
        block = await self.enqueue(lambda *op: staging.take_or_promise(nbytes), None)
        block = block or await staging.take_promised(nbytes)
        self.check()
        return block

    def synchronize(self) -> Awaitable[None]:
        return self.waits.synchronize()

    def add_stream_wait(self, buffer: CommandBuffer, stream: int | None) -> None:
        if stream is not None and stream != self.state.stream.handle:
            buffer.add_stream_wait(stream)

    def numba_stream(self) -> Any:
        return 0 if self.handle is None else self.external.hand_out()

    # Learning of progress.

    def expect(self, tasks: int) -> None:
        self.enqueuer.expect(tasks)
        self._staging.expect(tasks)

    def poll(self, submission: Submission) -> bool:
        """Return whether a submission is done. If it has just ended, retire all work up to it."""
        state, enqueuer, waits = self.state, self.enqueuer, self.waits
        if submission.done or self.was_abandoned:
            return submission.done
        try:
            if not submission.reached():
                return False
            for callback in state.retire(submission.number):
                callback()
        except DeviceFault as fault:
            raise self.resources.health.fail(fault) from fault.__cause__
        if self.device.exports.unmarked:
            self.device.exports.release()
        if waits.numbers:
            waits.release()
        if (
            waits.numbers
            or waits.coalescer.waiters
            or enqueuer.obstacle
            or enqueuer.line
            or enqueuer.staging_line
            or state.status is not _OPEN
            or (self._scheduler.reclaiming and state.has_work())
        ):
            self.schedule()
        elif not state.has_work():
            self._scheduler.mark_idle(self)
        self._scheduler.notify_progress()
        return True

    def retire_ended(self) -> None:
        submissions = self.state.submissions
        while submissions and self.poll(submissions[0]):
            pass

    def reap(self) -> None:
        if self.finished.is_set():
            return
        self.retire_ended()
        if self.enqueuer.obstacle:
            self.enqueuer.submit()
        elif self.state.has_work() and not self.state.submissions:
            self.enqueuer.record()

    def is_running(self) -> bool:
        """Whether it has work that will end by itself, and that nobody has yet seen end."""
        state, streams = self.state, self.device.streams.copy()
        with self.resources.health.noticing_faults():
            for submission in state.submissions:
                assert submission.commands is not None
                if not submission.submitted or is_held([submission.commands], streams):
                    return False
                if self.waits.awaits(submission.number) or not submission.reached():
                    return True
            return not is_held([state.buffer], streams) and not state.stream.idle()

    def tasks_waiting(self) -> int:
        return self.waits.count() + len(self.enqueuer.line) + len(self.enqueuer.staging_line)

    # The background task's side.

    def step(self) -> bool:
        state, enqueuer, waits, scheduler = self.state, self.enqueuer, self.waits, self._scheduler
        if self.finished.is_set():
            return False
        while waits.numbers and self.poll(state.pending(waits.numbers[0])):
            pass
        again = bool(waits.coalescer.waiters) and waits.gather()
        enqueuer.submit()

        # Read once: if the lock ends meanwhile, the stream must still be stepped again.
        was_locked, short = bool(self.lock.locked), False
        if enqueuer.line or enqueuer.staging_line:
            self._staging.watch_releases()
            short = not enqueuer.serve(WAKE_BATCH)
            enqueuer.submit()
        if short or enqueuer.obstacle:
            scheduler.stall(self, was_locked or enqueuer.obstacle is Obstacle.LOCKED)
            again |= enqueuer.obstacle is Obstacle.BUSY
        if ((short or enqueuer.obstacle) and not was_locked) or scheduler.reclaiming:
            self._wait_for_oldest()
        if state.status is Status.DRAINING:
            self._wind_down()
        if waits.numbers:
            again |= waits.poll_or_watch()
        elif not (waits.coalescer.waiters or state.has_work()):
            scheduler.mark_idle(self)
        elif self not in scheduler.busy and state.has_work():  # from an export
            scheduler.mark_busy(self)
        if scheduler.reclaiming:
            scheduler.notify_progress()
        return again

    def _wait_for_oldest(self) -> None:
        """Sync on the oldest submission, as others need its memory or its room in the driver."""
        state, obstacle = self.state, self.enqueuer.obstacle
        if state.has_work() and not state.submissions and not obstacle:
            self.enqueuer.record()
        if state.submissions and (obstacle or not self.waits.numbers):
            self.waits.sync_at(state.completed + 1)

    # The end.

    def close(self) -> None:
        """Take no more work. `finished` is set when the queued work is done."""
        if self.state.status is _OPEN:
            self.state.drain()
            self.enqueuer.refuse_all()
            try:  # noqa: SIM105, since every fork comes here and `suppress` is slow
                self._wind_down()
            except BrokenGpuError:
                pass  # the exit reports that

    def _wind_down(self) -> None:
        state, waits = self.state, self.waits
        if self.external.calls or waits.coalescer.waiters:
            return
        if not state.buffer.is_empty() or (state.shared and not self._hand_work_sealed):
            self._hand_work_sealed, ours = True, not state.buffer.is_empty()
            waits.sync_at(self.enqueuer.record().number, counted=ours)
        elif state.submissions:
            waits.sync_at(state.sealed)
        else:
            self._scheduler.forget(self)
            self.finished.set()
            self._on_close(self)

    def abandon(self) -> None:
        """The executor is broken or has been left: its loop looks after this stream no more."""
        self.state.abandon()
        self.was_abandoned = True
        self.enqueuer.refuse_all()
        self.waits.refuse_all()
        self._scheduler.forget(self)
        self.finished.set()
