"""`Stream`: decides whether work may be queued on a context, and when it goes to the backend.

When to submit is a policy:

- An op is submitted at once, unless more is known to be coming: its own wait, the rest of a chain
  of `launch_nowait`, or the ops of a crowd of tasks.
- Those are submitted every `_BATCH` records, and at the end of each round. Not while others
  may queue work by hand, which must come after them.
- Once a stream has a few operations in flight, the backend may submit in the background.
- Work that the driver cannot have yet stays in its buffer, and the background task tries again.

Whichever call meets a `DeviceFault`, it is turned into the executor's failure here.
"""

from __future__ import annotations

import contextlib
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from functools import partial
from threading import get_ident
from typing import Any

import trio
from trio.lowlevel import Task, enable_ki_protection

from .._arrays import exports
from .._backends.interface import BackendStream, DeviceFault, Refusal
from .._core import limits
from .._core.accounts import Account
from .._core.commands import CommandBuffer, Dependency
from .._core.holds import is_held
from .._core.pool import Block
from .._core.stream_state import Obstacle, Status, StreamState
from .._core.submission import Submission
from . import parking
from .errors import BrokenGpuError, NoRoom, other_thread
from .queueing import Op, Operand, OpQueue, Result
from .resources import Resources
from .roster import WAKE_BATCH
from .staging import Staging
from .tracer import StreamTimer
from .waits import TracedWaits, Waits

#: With fewer operations in flight, it is sooner done to call the driver than to wake a thread.
_FEW_OPERATIONS = 8
#: So many tasks that are woken together make a crowd.
_MANY_TASKS = 16
_BATCH = 32
#: A buffer is sealed once it has so many records, so that its memory can come back.
_BUFFER_RECORDS = 128
_NO_ROOM = (
    "the stream has no room now, and a launch by hand on `gpu.stream` could overtake one that was "
    "left waiting: use `await gpu.launch(...)`, which waits for room"
)
#: Looking up a member of an enum is slow.
_OPEN = Status.OPEN

# An export submits from whichever task asks for it, and that layer knows nothing of Trio.
enable_ki_protection(exports.flush)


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
        device, tracer, self._roster = resources.device, resources.tracer, resources.roster
        self.handle, self.priority, self._on_close = backend_stream.handle, priority, on_close
        self._thread, self._limits = get_ident(), resources.limits
        wake = partial(self._roster.from_thread, self.attend)
        timer = None if tracer is None else StreamTimer(tracer, device, name)
        self.state = StreamState(
            backend_stream, device.events, device.lock, resources.limits, wake, timer
        )
        self.waits = (Waits if tracer is None else TracedWaits)(self, self.state, resources, wake)
        self.staging = Staging(resources, account, wake)
        self.congested: OrderedDict[Task, None] = OrderedDict()
        #: Until the open buffer has so many records, an op needs no look at anything else.
        #: With 0, the next one does.
        self._quota = 0
        #: Whether many tasks are using it, so that each op is likely to have others behind it.
        self._crowd = False
        self._obstacle: Obstacle | None = None
        #: Whether PyTorch and CuPy use it in `run_sync`, rather than their default stream.
        self.for_libraries = for_libraries
        #: How many `run_sync` calls are under way, and whether there has ever been one.
        self.loans, self.was_lent = 0, False
        self.handed_out = self._hand_work_sealed = False
        #: Whether a `run_sync` call has ended without waiting for the work of its function.
        self.has_orphaned_work = False
        self.finished = trio.Event()
        self.was_abandoned = False

    # Whether it takes calls.

    def check(self) -> None:
        if self.state.status is not _OPEN or get_ident() != self._thread:
            raise self.refusal()
        self.calls += 1

    def refusal(self) -> Exception:
        return (
            other_thread() if self.state.status is Status.OPEN else self.resources.health.closed()
        )

    def expect(self, tasks: int) -> None:
        self._crowd = tasks >= _MANY_TASKS
        self.staging.expect(tasks)

    # Queueing.

    def enqueue_nowait(
        self,
        op: Op[Operand, Result],
        operand: Operand,
        awaited: bool = False,
        overflow: bool = False,
    ) -> Result:
        self.calls += 1
        if not self._quota or get_ident() != self._thread:
            self._admit(awaited, overflow)
        buffer = self.state.buffer
        try:
            result = op(self, buffer, operand)
        except BaseException:
            self._quota = 0  # the wait that was to submit the batch may never come
            if overflow and self._obstacle:
                self.state.add_overflow(-1)
            raise
        if len(buffer.records) >= self._quota:
            self._submit_by_policy()
        return result

    def _admit(self, awaited: bool, overflow: bool) -> None:
        """Raise unless an op may be queued. If it is to begin a batch, set the quota for that."""
        state = self.state
        if state.status is not _OPEN or get_ident() != self._thread:
            raise self.refusal()
        queued = state.queued()
        room = 0 if self._obstacle or self.lock.locked else self._limits.room(queued)
        if room <= 0:
            # While operations overflow, it is the background task that looks for room.
            if not (self.congested or (overflow and self._obstacle)):
                self.reap()
            if (room := self._room()) <= 0:
                return self._overflow(overflow)
        self._roster.mark_busy(self)  # only now, since a reap that leaves no work undoes it
        more_to_come = queued and (self._crowd or (overflow and queued >= _FEW_OPERATIONS))
        if (awaited or more_to_come) and not (state.shared and self.is_in_other_hands()):
            self._quota = len(state.buffer.records) + min(room, _BATCH)
        if more_to_come or self.staging.waiting:
            self.attend()

    def may_overflow(self) -> bool:
        """Once handed out, only if the op can be forced into the driver, ahead of work by hand."""
        return not self.handed_out or (
            self._obstacle is not Obstacle.EVENT and self._limits.room(self.state.queued()) > 0
        )

    def _room(self) -> int:
        return 0 if self._obstacle or self.lock.locked else self._limits.room(self.state.queued())

    def _overflow(self, allowed: bool) -> None:
        if not allowed:
            raise NoRoom(_NO_ROOM)
        self._roster.mark_busy(self)
        self.attend()
        if self.state.overflow >= limits.BACKLOG:
            raise trio.WouldBlock(
                f"{self.state.overflow:,} operations are waiting in this context's buffer for room "
                "in its stream: use `await gpu.launch(...)`, which waits for that"
            )
        self.state.add_overflow()
        self._obstacle = self._obstacle or Obstacle.FULL

    def _submit_by_policy(self) -> None:
        state, self._quota = self.state, 0
        if self._obstacle and not self.handed_out:
            if len(state.buffer.records) >= limits.SHALLOW:
                state.seal()
                self.reap()  # a long chain of launch_nowait gives the background task no turn
            return
        if len(state.buffer.records) >= _BUFFER_RECORDS:
            state.seal()
        self.submit(state.shared and self.is_in_other_hands())  # a launch by hand may come next

    def submit(self, force: bool = False) -> None:
        state = self.state
        try:
            obstacle = state.submit(state.in_flight >= _FEW_OPERATIONS or self._crowd, force)
        except DeviceFault as fault:
            raise self.resources.health.fail(fault) from fault.__cause__
        if obstacle is not self._obstacle:
            self._obstacle, self._quota = obstacle, 0
            self.attend()

    def wait_for_room(self) -> Awaitable[None]:
        self.check()
        if not self.congested:
            self.attend()
        return parking.park(self.congested)

    def wait_for_staging(self) -> Awaitable[None]:
        self.check()
        if not self.staging.waiting:
            self.attend()
        return parking.park(self.staging.waiting)

    def wait_in_line(self) -> Awaitable[None]:
        """For a new call that needs both room and staging, while others wait for either."""
        return self.wait_for_staging() if self.staging.waiting else self.wait_for_room()

    async def stage(self, nbytes: int) -> Block:
        while self.staging.is_short():
            await self.wait_for_staging()
        self.check()
        block = await self.staging.take(nbytes)
        self.check()
        return block

    def is_idle(self) -> bool:
        state = self.state
        return not (state.submissions or state.buffer.records or state.in_flight)

    def add_stream_wait(self, buffer: CommandBuffer, stream: int | None) -> None:
        if stream is not None and stream != self.handle:
            buffer.add_stream_wait(stream)
            self._quota = 0  # soon, or it would wait for work that the producer queues later

    def add_first_launch(self, buffer: CommandBuffer, record: bytes) -> bool:
        """It is submitted at once and by itself, so that a refusal reaches its caller."""
        state = self.state
        if not self._obstacle:
            self.submit()
            state.stream.flush()
        callbacks = len(buffer.callbacks)
        buffer.add(record)
        try:
            return not self._obstacle and state.submit(refusable=True) is None
        except Refusal:
            buffer.untake(callbacks)
            raise
        except DeviceFault as fault:
            raise self.resources.health.fail(fault) from fault.__cause__

    # Events.

    def record(self, submission: Submission | None = None) -> Submission:
        """Mark the present end of the work, and submit up to there if that can be done now."""
        state, self._quota = self.state, 0
        if not (state.buffer.records or state.buffer.submitted) and self._room() <= 0:
            state.add_overflow()  # an event takes room in the driver too
        submission = state.seal(submission)
        self._roster.mark_busy(self)
        self.submit()
        return submission

    def wait_for(self, dependency: Dependency) -> None:
        """Later work starts after it. The host does not wait."""
        self._quota = 0
        self.state.add_dependency(dependency)
        if self._room() <= 0:
            self.state.add_overflow()
        self._roster.mark_busy(self)
        self.submit(self.handed_out)  # a launch by hand may come next

    # Learning of progress.

    @contextlib.contextmanager
    def noticing_faults(self) -> Iterator[None]:
        try:
            yield
        except DeviceFault as fault:
            raise self.resources.health.fail(fault) from fault.__cause__

    def poll(self, submission: Submission) -> bool:
        """Says whether it is done, and if it has just ended, lets go of all up to it."""
        state = self.state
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
        waits = self.waits
        if waits.numbers:
            waits.release()
        if (
            waits.numbers
            or waits.coalescer.waiters
            or self._obstacle
            or self.congested
            or self.staging.waiting
            or state.status is not _OPEN
            or (self._roster.reclaiming and state.has_work())
        ):
            self.attend()
        elif not state.has_work():
            self._roster.busy.discard(self)
        self._roster.notify_progress()
        return True

    def retire_ended(self) -> None:
        submissions = self.state.submissions
        while submissions and self.poll(submissions[0]):
            pass

    def reap(self) -> None:
        if self.finished.is_set():
            return
        self.retire_ended()
        if self._obstacle:
            self.submit()
        elif self.state.has_work() and not self.state.submissions:
            self.record()

    def is_running(self) -> bool:
        """Whether it has work that will end by itself, and that nobody has yet seen end."""
        state, streams = self.state, self.device.streams.copy()
        with self.noticing_faults():
            for submission in state.submissions:
                assert submission.commands is not None
                if not submission.submitted or is_held([submission.commands], streams):
                    return False
                if self.waits.awaits(submission.number) or not submission.reached():
                    return True
            return not is_held([state.buffer], streams) and not state.stream.idle()

    def tasks_waiting(self) -> int:
        return self.waits.count() + len(self.congested) + len(self.staging.waiting)

    # Sharing it with other libraries.

    def share(self) -> None:
        """Work that we know nothing of may be queued from now on. Any thread may call this."""
        self.state.share()
        self._quota = 0
        self.device.shared_streams.add(self.state)
        with self.noticing_faults():
            exports.flush(self.state)

    def numba_stream(self) -> Any:
        return 0 if self.handle is None else self.hand_out()

    def check_device(self) -> None:
        with self.noticing_faults():
            self.resources.stream_pool.check()

    def hand_out(self) -> Any:
        """The stream as numba has it, for work that is queued by hand."""
        state = self.state
        if not self.handed_out:
            with self.noticing_faults():
                state.become_blocking()
        numba_stream = state.stream.numba_stream()
        self.handle, self.handed_out = state.stream.handle, True
        self.share()
        return numba_stream

    def is_in_other_hands(self) -> bool:
        """Whether others may queue work at any moment. A later `run_sync` waits for ours first."""
        return self.handed_out or (self.for_libraries and self.loans > 0)

    def may_have_unfinished_ops(self) -> bool:
        """Other than those of `run_sync` calls that are still under way."""
        if (self.handed_out or self.has_orphaned_work) and not self.state.stream.idle():
            return True
        self.has_orphaned_work = False
        return any(buffer.has_ops() for buffer in self.state.buffers())

    def follow_if_unused(self, *other_streams: int) -> bool:
        """If nothing else is using the stream, its later work follows other libraries'.

        That takes no buffer, and so no event and no sync to let go of one. Says whether it did.
        """
        state = self.state
        if self.loans or state.has_work() or self.waits.coalescer.waiters or self.lock.locked:
            return False
        return all(map(state.wait_for_stream, other_streams))

    def lend(self) -> None:
        self.loans, self.was_lent = self.loans + 1, True

    def end_loan(self, retained: Iterable[object], other_streams: Sequence[int]) -> bool:
        """The work that the borrower queued, here or on the other streams, may be using these.

        Says whether all work has ended already, as it often has when the loop has woken up.
        """
        self.loans -= 1
        if self.was_abandoned:
            return False
        try:
            if (
                self.state.status is _OPEN
                and self.follow_if_unused(*other_streams)
                and self.state.stream.query(0, 0)
            ):
                return True
        except DeviceFault:
            pass  # the caller's wait meets it again
        if other_streams and self._room() <= 0:
            self.state.add_overflow()  # hundreds of calls may end while the stream stands still
        for other in other_streams:
            self.add_stream_wait(self.state.buffer, other)
        self.retain(retained)
        self.attend()
        return False

    def retain(self, objects: Iterable[object]) -> None:
        """Keep them until work that we cannot see, and that has been queued by now, has ended."""
        self.state.buffer.retained.update(objects)
        self._quota = 0
        self._roster.mark_busy(self)

    # The background task's side.

    def attend(self) -> None:
        self._roster.attend(self)

    def step(self) -> bool:
        state, waits, roster = self.state, self.waits, self._roster
        if self.finished.is_set():
            return False
        self._quota = 0  # so that the next op has this called again
        while waits.numbers and self.poll(state.pending(waits.numbers[0])):
            pass
        again = bool(waits.coalescer.waiters) and waits.gather()
        self.submit()

        # Read once: if the lock ends meanwhile, the stream must still be stepped again.
        was_locked, short = bool(self.lock.locked), self._obstacle is not None
        if self.congested:
            if not was_locked and (room := self._room()) > 0:
                self._crowd |= len(self.congested) >= _MANY_TASKS
                parking.wake_first(self.congested, min(room, WAKE_BATCH))
                again = True
            else:
                short = True
        if self.staging.waiting:
            self._crowd |= len(self.staging.waiting) >= _MANY_TASKS
            woke = self.staging.step()
            again, short = again or woke, short or not woke
        if short:
            roster.stall(self, was_locked or self._obstacle is Obstacle.LOCKED)
            again |= self._obstacle is Obstacle.BUSY
        if (short and not was_locked) or roster.reclaiming:
            self._wait_for_oldest()
        if state.status is Status.DRAINING:
            self._wind_down()
        if waits.numbers:
            again |= waits.poll_or_watch()
        elif not (waits.coalescer.waiters or state.has_work()):
            roster.busy.discard(self)
        if roster.reclaiming:
            roster.notify_progress()
        return again

    def _wait_for_oldest(self) -> None:
        """Somebody needs what this stream's work holds."""
        state = self.state
        if state.has_work() and not state.submissions and not self._obstacle:
            self.record()
        if state.submissions and (self._obstacle or not self.waits.numbers):
            self.waits.sync_at(state.completed + 1)

    # The end.

    def close(self) -> None:
        """Take no more work. `finished` is set when the queued work is done."""
        if self.state.status is Status.OPEN:
            self.state.drain()
            self._refuse_calls()
            try:  # noqa: SIM105, since every fork comes here and `suppress` is slow
                self._wind_down()
            except BrokenGpuError:
                pass  # the exit reports that

    def _refuse_calls(self) -> None:
        self._quota = 0
        if self.congested or self.staging.waiting:
            parking.fail_all(self.congested, self.refusal)
            parking.fail_all(self.staging.waiting, self.refusal)

    def _wind_down(self) -> None:
        state, waits = self.state, self.waits
        if self.loans or waits.coalescer.waiters:
            return
        if not state.buffer.is_empty() or (state.shared and not self._hand_work_sealed):
            self._hand_work_sealed, ours = True, not state.buffer.is_empty()
            waits.sync_at(self.record().number, counted=ours)
        elif state.submissions:
            waits.sync_at(state.sealed)
        else:
            self._roster.forget(self)
            self.finished.set()
            self._on_close(self)

    def abandon(self) -> None:
        """The executor is broken or has been left: its loop looks after this stream no more."""
        self.state.abandon()
        self.was_abandoned = True
        self._refuse_calls()
        self.waits.refuse_all()
        self._roster.forget(self)
        self.finished.set()
