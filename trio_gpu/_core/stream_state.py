"""The state of one stream: what has been asked for, what the driver has, and what has ended.

Theory of operation
-------------------

Work is appended to the open `buffer`. Three things then happen to it:

- `submit` gives the backend all the records that it does not have yet, unless an `Obstacle` is in
  the way. A buffer can be submitted a few records at a time, while it is still open.
- `seal` ends the buffer with an event, numbers it, and opens a new one. It never calls the driver.
- `retire` lets go of the submissions whose events have been reached, and so of their memory.

Progress is therefore two numbers, `completed <= sealed`, and every wait is for `completed` to reach
some number.

    status      takes work   looked after by       becomes
    ---------   ----------   -------------------   -----------------------------------------
    OPEN        yes          its executor's loop   DRAINING by `drain`, ABANDONED by `abandon`
    DRAINING    no           its executor's loop   CLOSED by `close`, ABANDONED by `abandon`
    ABANDONED   no           a worker thread       CLOSED by `close`
    CLOSED      no           nobody

Only whoever looks after it changes it, except that any thread may `submit`, `retain` and `share`,
since an array may be exported anywhere.
"""

from __future__ import annotations

import contextlib
import enum
import threading
from collections import deque
from collections.abc import Iterator

from .._backends.interface import BackendStream, DeviceFault, Refusal
from .._backends.records import NOTIFY, WAIT_STREAM, command
from .commands import Callback, CommandBuffer, Dependency, Timer
from .driver_lock import DriverLock
from .events import EventPool
from .limits import SHALLOW, Limits
from .submission import Submission


class Status(enum.IntEnum):
    OPEN = enum.auto()
    DRAINING = enum.auto()
    ABANDONED = enum.auto()
    CLOSED = enum.auto()


_TRANSITIONS = {
    Status.OPEN: {Status.DRAINING, Status.ABANDONED},
    Status.DRAINING: {Status.CLOSED, Status.ABANDONED},
    Status.ABANDONED: {Status.CLOSED},
    Status.CLOSED: set(),
}
_LOST = "it waited for an event whose own executor failed"


class Obstacle(enum.Enum):
    """Why work is still in our buffers."""

    #: An exclusive call is running.
    LOCKED = enum.auto()
    #: The driver has as much as it may, of this stream or of the executor.
    FULL = enum.auto()
    #: The work follows an event that has not been submitted. `wake` is called when it has.
    EVENT = enum.auto()
    #: Another thread is submitting at this moment.
    BUSY = enum.auto()


class StreamState:
    def __init__(
        self,
        stream: BackendStream,
        events: EventPool,
        lock: DriverLock,
        limits: Limits,
        wake: Callback,
        timer: Timer | None = None,
    ) -> None:
        self.stream, self._events, self._lock, self._limits = stream, events, lock, limits
        self._wake, self._timer = wake, timer
        self.thread = threading.get_ident()
        self.status = Status.OPEN
        self.buffer = CommandBuffer(timer)
        #: Sealed and not retired, and those among them that the backend does not have in full.
        self.submissions: deque[Submission] = deque()
        self._unsubmitted: deque[Submission] = deque()
        self.sealed = self.completed = 0
        #: Operations that the backend has, and operations that were let in without room.
        self.in_flight = self.overflow = 0
        #: Whether others have the stream itself, and so may queue work that we know nothing of.
        self.shared = False
        self._submitting = threading.Lock()
        #: Once records have been lost, no later ones go in, so that no wait can succeed.
        self._fault: DeviceFault | None = None
        #: The work up to one number is known to have gone well, and from another to have failed.
        self._verified = 0
        self._failure: tuple[int, DeviceFault] | None = None

    # Adding work.

    def queued(self) -> int:
        """Operations that count against its depth, if there is no obstacle."""
        buffer = self.buffer
        return self.in_flight + len(buffer.records) - buffer.taken

    def has_work(self) -> bool:
        buffer = self.buffer
        in_buffer = buffer.records or buffer.retained or buffer.dependencies
        return bool(in_buffer or self.submissions)

    def add_dependency(self, dependency: Dependency) -> None:
        """Later work starts after it."""
        buffer = self.buffer
        if buffer.records or buffer.submitted or len(buffer.dependencies) >= SHALLOW:
            self.seal()
        self.buffer.dependencies.append(dependency)

    def add_overflow(self, operations: int = 1) -> None:
        """The next operation is to wait in a buffer until the driver has room; -1 takes it back."""
        buffer = self.buffer
        if operations > 0 and (buffer.submitted or (buffer.records and not buffer.overflow)):
            self.seal()  # what was let in earlier need not wait
        self.buffer.count_overflow(operations)
        self.overflow += operations

    def seal(self, submission: Submission | None = None) -> Submission:
        commands = self.buffer
        if commands.mirrored or commands.joinable:
            commands.finish()
        submission = submission or Submission(self.stream, self._events)
        self.sealed += 1
        submission.seal(self.sealed, commands)
        self.submissions.append(submission)
        self._unsubmitted.append(submission)
        self.buffer = CommandBuffer(self._timer)
        return submission

    # Giving it to the backend.

    def submit(
        self, background: bool = False, force: bool = False, refusable: bool = False
    ) -> Obstacle | None:
        """With `force`, only an event is an obstacle, and the driver may block the caller.

        With `refusable`, the caller can take a `Refusal` back to whoever asked for the work.
        """
        if not self._submitting.acquire(force):
            return Obstacle.BUSY
        try:
            if self._fault is not None:
                raise DeviceFault(*self._fault.args) from self._fault.__cause__
            # In this order, since if it is sealed meanwhile, those before it are in the deque.
            buffer, unsubmitted = self.buffer, self._unsubmitted
            while unsubmitted:
                submission = unsubmitted[0]
                assert submission.commands is not None
                if obstacle := self._submit(submission.commands, submission, background, force):
                    return obstacle
                unsubmitted.popleft()
            if len(buffer.records) > buffer.taken or (buffer.dependencies and not buffer.submitted):
                return self._submit(buffer, None, background, force)
            return None
        except Refusal as refusal:
            if refusable:
                raise
            self._fault = DeviceFault(f"queued work was refused with {refusal}")
            raise DeviceFault(*self._fault.args) from None
        finally:
            self._submitting.release()

    def _submit(
        self, buffer: CommandBuffer, submission: Submission | None, background: bool, force: bool
    ) -> Obstacle | None:
        if self._lock.locked and not force:
            return Obstacle.LOCKED
        records: list[bytes] = []
        # A buffer that has begun is always finished. So all that the driver has when there is an
        # obstacle ends in an event, by which we can tell when it has room again.
        if not buffer.submitted:
            if buffer.overflow and self._limits.room(self.in_flight) <= 0:
                if not force:
                    return Obstacle.FULL
                self.stream.block_until_room()
            for dependency in buffer.dependencies:
                if (wait := dependency.wait_record(self._wake)) is None:
                    return Obstacle.EVENT
                records.append(wait)
        records = buffer.take(records)
        count = len(records)
        if submission is not None:
            records += submission.event_records()
            count += 1
        self.in_flight += count
        self._limits.add(count)
        receipt = self.stream.submit(b"".join(records), background and not self.shared)
        if self.shared:
            self.stream.flush()
        if submission is not None:
            submission.mark_submitted(receipt)
        return None

    @contextlib.contextmanager
    def not_submitting(self) -> Iterator[bool]:
        """Keep other threads from submitting meanwhile. Yields False if one is already at it."""
        held = self._submitting.acquire(False)
        try:
            yield held
        finally:
            if held:
                self._submitting.release()

    def flush(self) -> bool:
        """Get all that has been queued into the stream itself, where other libraries look for it.

        Says whether that could be done. It blocks wherever their own calls would.
        """
        obstacle = self.submit(force=True)
        self.stream.flush()
        return obstacle is None or not any(
            len(buffer.records) > buffer.taken for buffer in self.buffers()
        )

    def could_notify(self, submission: Submission) -> bool:
        """Whether `notify` may be called now, and would come straight after that submission."""
        if submission.number != self.sealed or not self.buffer.is_empty() or self.shared:
            return False
        # The record is not counted, so it must not be what fills the stream.
        return not (self._lock.locked or self._limits.is_crowded())

    def notify(self, eventfd: int) -> bool:
        """Have 1 added to it when the work so far has ended. Says whether that was arranged."""
        with self._submitting, contextlib.suppress(Refusal):
            self.stream.submit(command(NOTIFY, eventfd), False)
            return True
        return False

    def wait_for_stream(self, other: int) -> bool:
        """Later work starts after another library's stream. Says whether that could be done now.

        Only while no buffer has work. The record is not counted, so no event need follow it.
        """
        if not self._submitting.acquire(False):
            return False
        try:
            if self._lock.locked:
                return False
            self.stream.submit(command(WAIT_STREAM, other), False)
        except (Refusal, DeviceFault):
            return False  # it is met again, and reported, when the wait is put in a buffer
        finally:
            self._submitting.release()
        return True

    def quiesce(self) -> None:
        """Return when no thread is inside the driver for it. The driver lock keeps it so."""
        with self._submitting:
            self.stream.flush()

    # Learning that it has ended.

    def pending(self, number: int) -> Submission:
        return self.submissions[number - self.completed - 1]

    def has_ended(self, submission: Submission) -> bool:
        """For other threads, which may look but not `retire`."""
        if submission.done or submission.commands is None or not submission.reached():
            return submission.done
        self._verify(submission.number)
        return True

    def _verify(self, number: int) -> None:
        """Raise if the work up to there, which has ended, or any that it came after, failed."""
        pending, seen = [(self, number)], dict[StreamState, int]()
        while pending:
            state, number = pending.pop()
            if state._failure is not None and number >= state._failure[0]:
                raise DeviceFault(*state._failure[1].args) from state._failure[1].__cause__
            if number > (verified := seen.get(state, state._verified)):
                seen[state] = number
                for submission in state.submissions.copy():
                    if verified < submission.number <= number and (commands := submission.commands):
                        for check in commands.checks:
                            check()
                        pending += commands.leaders
        for state, number in seen.items():
            state._verified = max(state._verified, number)

    def _fail_from(self, number: int, fault: DeviceFault) -> None:
        if self._failure is None or number < self._failure[0]:
            self._failure = number, fault

    def retire(self, number: int) -> list[Callback]:
        """The device has reached that submission. Returns the callbacks, for the caller to call."""
        callbacks: list[Callback] = []
        while self.completed < number:
            submission = self.submissions[0]
            commands = submission.commands
            assert commands is not None
            if commands.checks or commands.leaders:
                try:
                    self._verify(submission.number)
                except DeviceFault as fault:
                    self._fail_from(submission.number, fault)
                    raise
            self.submissions.popleft()
            self.completed += 1
            count = commands.submitted + 1
            self.in_flight -= count
            self.overflow -= commands.overflow
            self._limits.add(-count)
            callbacks += commands.callbacks
            submission.mark_done()
        return callbacks

    # What it uses.

    def buffers(self) -> Iterator[CommandBuffer]:
        """All that may not have ended, latest first. Any thread may ask."""
        yield self.buffer
        for submission in reversed(self.submissions.copy()):
            if (commands := submission.commands) is not None:
                yield commands

    def uses(self, block: object) -> bool:
        return any(block in buffer.retained for buffer in self.buffers())

    def retained(self) -> Iterator[object]:
        for buffer in self.buffers():
            yield from buffer.retained.copy()

    def retain(self, block: object) -> None:
        self.buffer.retained.add(block)

    def share(self) -> None:
        self.shared = True

    def become_blocking(self) -> None:
        with self._submitting:
            self.stream.become_blocking()

    # The end.

    def _become(self, status: Status) -> None:
        if status not in _TRANSITIONS[self.status]:
            raise RuntimeError(f"a stream that is {self.status.name} cannot become {status.name}")
        self.status = status

    def drain(self) -> None:
        self._become(Status.DRAINING)

    def abandon(self) -> None:
        self._become(Status.ABANDONED)

    def lose_unsubmitted(self) -> None:
        """After a fault: what the backend does not have will never run."""
        with self._submitting:
            self._fault = self._fault or DeviceFault("its executor has failed")
            while self._unsubmitted:
                submission = self._unsubmitted.popleft()
                self._fail_from(submission.number, DeviceFault(_LOST))
                submission.mark_lost()

    def close(self) -> None:
        """The backend's stream is idle for good."""
        self._become(Status.CLOSED)
        while self.submissions:
            self.submissions.pop().let_go()
        if not self.buffer.is_empty():
            self.buffer = CommandBuffer()
        if self.in_flight:
            self._limits.add(-self.in_flight)
            self.in_flight = 0
