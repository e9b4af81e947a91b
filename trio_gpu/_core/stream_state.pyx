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

import enum
import threading
from collections import deque

from .._backends.interface import DeviceFault, Refusal
from .._backends.records import NOTIFY, WAIT_STREAM, command
from .limits import SHALLOW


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
    #: The work follows an event that has not been submitted, or a gate. `wake` will be called.
    DEPENDENCY = enum.auto()
    #: Another thread is submitting at this moment.
    BUSY = enum.auto()


cdef class StreamState:
    def __init__(self, stream, events, lock, Limits limits not None, wake, timer=None):
        self.stream, self.events, self.lock, self.limits = stream, events, lock, limits
        self.wake, self.timer = wake, timer
        self.thread, self.status = threading.get_ident(), Status.OPEN
        self.buffer = CommandBuffer(timer)
        #: Sealed and not retired, in order and by number; and those that the backend lacks in part.
        self.submissions, self.numbered, self.unsubmitted = deque(), {}, deque()
        #: Operations that the backend has, and launches that wait in our buffers for room there.
        self.in_flight = self.backlog = 0
        #: Whether others have the stream itself, and so may queue work that we know nothing of.
        self.shared = False
        self.submitting = threading.Lock()
        #: Once records have been lost, no later ones go in, so that no wait can succeed.
        self.fault = None
        #: The work up to one number is known to have gone well, and from another to have failed.
        self.verified, self.failure = 0, None

    # Adding work.

    cpdef Py_ssize_t queued(self) except -1:
        """Operations that count against its depth, if there is no obstacle."""
        return self.in_flight + len(self.buffer.records) - self.buffer.taken

    cpdef bint has_work(self) except -1:
        return len(self.numbered) > 0 or not self.buffer.is_empty()

    def add_dependency(self, dependency):
        """Later work starts after it."""
        cdef CommandBuffer buffer = self.buffer
        if buffer.records or buffer.submitted or len(buffer.dependencies) >= SHALLOW:
            self.seal()
        self.buffer.dependencies.append(dependency)

    cpdef begin_backlog(self):
        """What is added next is to wait in a buffer until the driver has room."""
        cdef CommandBuffer buffer = self.buffer
        if buffer.submitted or (buffer.records and not buffer.needs_room):
            self.seal()  # what was let in earlier need not wait
        self.buffer.wait_for_room(0)

    cpdef count_backlog(self):
        """One more launch has been added so."""
        self.buffer.wait_for_room(1)
        self.backlog += 1

    cpdef Submission seal(self, Submission submission=None):
        cdef CommandBuffer commands = self.buffer
        commands.finish()
        if submission is None:
            submission = Submission(self.stream, self.events)
        self.sealed += 1
        submission.seal(self.sealed, commands)
        self.numbered[self.sealed] = submission
        self.submissions.append(submission)
        self.unsubmitted.append(submission)
        self.buffer = CommandBuffer(self.timer)
        return submission

    # Giving it to the backend.

    cpdef submit(self, bint background=False, bint force=False, bint refusable=False):
        """Returns any obstacle. With `force` only a dependency is one, and the driver may block.

        With `refusable`, the caller can take a `Refusal` back to whoever asked for the work.
        """
        cdef CommandBuffer buffer
        cdef Submission submission
        if not self.submitting.acquire(force):
            return Obstacle.BUSY
        try:
            if self.fault is not None:
                raise DeviceFault(*self.fault.args) from self.fault.__cause__
            # In this order, since if it is sealed meanwhile, those before it are in the deque.
            buffer = self.buffer
            while self.unsubmitted:
                submission = self.unsubmitted[0]
                obstacle = self.submit_buffer(submission.commands, submission, background, force)
                if obstacle is not None:
                    return obstacle
                self.unsubmitted.popleft()
            if len(buffer.records) > buffer.taken or (buffer.dependencies and not buffer.submitted):
                return self.submit_buffer(buffer, None, background, force)
            return None
        except Refusal as refusal:
            if refusable:
                raise
            self.fault = DeviceFault(f"queued work was refused with {refusal}")
            raise DeviceFault(*self.fault.args) from None
        finally:
            self.submitting.release()

    cdef submit_buffer(
        self, CommandBuffer buffer, Submission submission, bint background, bint force
    ):
        if self.lock.locked and not force:
            return Obstacle.LOCKED
        cdef list work = []
        # A buffer that has begun is always finished. So all that the driver has when there is an
        # obstacle ends in an event, by which we can tell when it has room again.
        if not buffer.submitted:
            if buffer.needs_room and self.limits.room(self.in_flight) <= 0:
                if not force:
                    return Obstacle.FULL
                self.stream.block_until_room()
            for dependency in buffer.dependencies:
                wait = dependency.wait_record(self.wake)
                if wait is None:
                    return Obstacle.DEPENDENCY
                work.append(wait)
        work = buffer.take(work)
        self.backlog -= buffer.leave_backlog()
        if submission is not None:
            work.append(submission.event_record())
        self.in_flight += len(work)
        self.limits.add(len(work))
        receipt = self.stream.submit(b"".join(work), background and not self.shared)
        if submission is not None:
            submission.mark_submitted(receipt)
        return None

    def try_to_hold_back(self):
        """Keep other threads from submitting, until `let_through`. Says whether that could be."""
        return self.submitting.acquire(False)

    def let_through(self):
        self.submitting.release()

    def flush(self):
        """Get all that has been queued into the stream itself, where other libraries look for it.

        Says whether that could be done. It blocks wherever their own calls would.
        """
        obstacle = self.submit(False, True)
        self.stream.flush()
        return obstacle is None or not any(
            len(buffer.records) > buffer.taken for buffer in self.buffers()
        )

    def could_notify(self, Submission submission):
        """Whether `notify` may be called now, and would come straight after that submission."""
        if submission.number != self.sealed or not self.buffer.is_empty() or self.shared:
            return False
        # The record is not counted, so it must not be what fills the stream.
        return not (self.lock.locked or self.limits.is_congested())

    def notify(self, eventfd):
        """Have 1 added to it when the work so far has ended. Says whether that was arranged."""
        with self.submitting:
            try:
                self.stream.submit(command(NOTIFY, eventfd), False)
            except Refusal:
                return False
        return True

    def wait_for_stream(self, other):
        """Later work starts after another library's stream. Says whether that could be done now.

        Only while no buffer has work. The record is not counted, so no event need follow it.
        """
        if not self.submitting.acquire(False):
            return False
        try:
            if self.lock.locked:
                return False
            self.stream.submit(command(WAIT_STREAM, other), False)
        except (Refusal, DeviceFault):
            return False  # it is met again, and reported, when the wait is put in a buffer
        finally:
            self.submitting.release()
        return True

    def quiesce(self):
        """Return when no loop is inside the driver for it. The driver lock keeps it so."""
        with self.submitting:
            self.stream.flush()

    # Learning that it has ended.

    def pending(self, number):
        return self.numbered[number]

    def has_ended(self, Submission submission):
        """For other threads, which may look but not `retire`."""
        if submission.done or submission.commands is None or not submission.reached():
            return submission.done
        self.verify([(self, submission.number)])
        return True

    def work_before_buffer(self):
        """For `verify`, once the device has done any record of the buffer that is open now."""
        return [(self, self.sealed), *self.buffer.leaders]

    cpdef verify(self, list pending):
        """Given states, each with a number up to which its work has ended: raise if that work, or
        any that it came after, failed. It empties the list.
        """
        cdef dict seen = {}
        cdef StreamState state
        cdef Submission submission
        cdef CommandBuffer commands
        cdef Py_ssize_t first, number
        while pending:
            state, number = pending.pop()
            if state.failure is not None and number >= state.failure[0]:
                raise DeviceFault(*state.failure[1].args) from state.failure[1].__cause__
            first = max(<Py_ssize_t>seen.get(state, 0), state.verified, state.completed) + 1
            if number >= first:
                seen[state] = number
            for each in range(first, number + 1):
                submission = state.numbered.get(each)
                commands = None if submission is None else submission.commands
                if commands is not None:
                    for check in commands.checks:
                        check()
                    pending += commands.leaders
        for state, number in seen.items():
            state.verified = max(state.verified, number)

    cdef fail_from(self, Py_ssize_t number, fault):
        if self.failure is None or number < self.failure[0]:
            self.failure = number, fault

    cpdef list retire(self, Py_ssize_t number):
        """The device has reached that submission. Returns the callbacks, for the caller to call."""
        cdef list callbacks = []
        cdef Submission submission
        cdef CommandBuffer commands
        while self.completed < number:
            submission = self.submissions[0]
            commands = submission.commands
            if commands.checks or commands.leaders:
                try:
                    self.verify([(self, submission.number)])
                except DeviceFault as fault:
                    self.fail_from(submission.number, fault)
                    raise
            self.submissions.popleft()
            self.completed += 1
            del self.numbered[self.completed]
            self.in_flight -= commands.submitted + 1
            self.limits.add(-commands.submitted - 1)
            callbacks += commands.callbacks
            submission.mark_done()
        return callbacks

    # What it uses.

    def buffers(self):
        """All that may not have ended, latest first. Any thread may ask."""
        sealed = [submission.commands for submission in reversed(self.submissions.copy())]
        return [self.buffer] + [commands for commands in sealed if commands is not None]

    def uses(self, block):
        return any(block in buffer.retained for buffer in self.buffers())

    def retained(self):
        for buffer in self.buffers():
            yield from buffer.retained.copy()

    def retain(self, block):
        """For work that is queued by hand. Any thread may call this."""
        cdef CommandBuffer buffer = self.buffer
        cdef bint was_empty = buffer.is_empty()
        buffer.retained.add(block)
        if was_empty:
            self.wake()  # or its executor would not know whom to ask for that memory

    def share(self):
        self.shared = True

    def become_blocking(self):
        with self.submitting:
            self.stream.become_blocking()

    # The end.

    cdef become(self, status):
        if status not in _TRANSITIONS[self.status]:
            raise RuntimeError(f"a stream that is {self.status.name} cannot become {status.name}")
        self.status = status

    def drain(self):
        self.become(Status.DRAINING)

    def abandon(self):
        self.become(Status.ABANDONED)

    def lose_unsubmitted(self):
        """After a fault: what the backend does not have will never run."""
        with self.submitting:
            self.fault = self.fault or DeviceFault("its executor has failed")
            while self.unsubmitted:
                submission = self.unsubmitted.popleft()
                self.fail_from(submission.number, DeviceFault(_LOST))
                submission.mark_lost()

    def close(self):
        """The backend's stream is idle for good."""
        self.become(Status.CLOSED)
        self.numbered.clear()
        while self.submissions:
            self.submissions.pop().let_go()
        if not self.buffer.is_empty():
            self.buffer = CommandBuffer()
        self.limits.add(-self.in_flight)
        self.in_flight = 0
