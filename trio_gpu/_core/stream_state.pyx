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
_LOST = "it waited for an event of another executor, which has failed"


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
        #: The submissions that are sealed but not retired, in order and by number. `unsubmitted`
        #: has those that the backend has not yet been given in full.
        self.submissions, self.numbered, self.unsubmitted = deque(), {}, deque()
        #: Operations that the backend has, and launches that wait in our buffers for room there.
        self.in_flight = self.backlog = 0
        #: Whether the user or another library has the CUDA stream, and so may queue work unseen.
        self.shared = False
        self.submitting = threading.Lock()
        #: Once records have been lost, no later ones go in, so that no wait can succeed.
        self.fault = None
        #: Submissions up to `verified` are known to have succeeded. `failure` is the number of the
        #: first that failed, and its error.
        self.verified, self.failure = 0, None

    # Adding work.

    cpdef Py_ssize_t queued(self) except -1:
        """How many operations are in the driver or about to be, when nothing holds them back."""
        return self.in_flight + len(self.buffer.records) - self.buffer.taken

    cpdef bint has_work(self) except -1:
        return len(self.numbered) > 0 or not self.buffer.is_empty()

    def add_dependency(self, dependency):
        """Make later work start after the dependency."""
        cdef CommandBuffer buffer = self.buffer
        if buffer.records or buffer.submitted or len(buffer.dependencies) >= SHALLOW:
            self.seal()
        self.buffer.dependencies.append(dependency)

    cpdef begin_backlog(self):
        """What is added next is to wait in a buffer until the driver has room."""
        cdef CommandBuffer buffer = self.buffer
        if buffer.submitted or (buffer.records and not buffer.needs_room):
            # Earlier records had room, so keep them out of the buffer that has to wait.
            self.seal()
        self.buffer.wait_for_room(0)

    cpdef count_backlog(self):
        """Count one launch that was added after `begin_backlog`."""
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
        """Give the backend all that it lacks. Returns the `Obstacle` that stopped this, or None.

        With `force`, only a dependency can stop it, and the driver may block.

        With `refusable`, a `Refusal` by the driver is raised as it is, for the caller to pass on to
        the task that asked for the work. Otherwise it becomes a fault.
        """
        cdef CommandBuffer buffer
        cdef Submission submission
        if not self.submitting.acquire(force):
            return Obstacle.BUSY
        try:
            if self.fault is not None:
                raise DeviceFault(*self.fault.args) from self.fault.__cause__
            # Read the open buffer before the deque. If another thread seals it meanwhile, we still
            # submit every earlier buffer before it.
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
        # Room and dependencies are checked only before a buffer's first record. So when one of them
        # stops us, the work in the driver ends in an event, which tells us when there is room
        # again.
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
        """Keep other threads from submitting until `let_through`. Returns False if one is at it."""
        return self.submitting.acquire(False)

    def let_through(self):
        self.submitting.release()

    def flush(self):
        """Get all queued work into the CUDA stream, where other libraries can wait for it.

        Returns False if some work is still behind a dependency. This may block in the driver, but
        only where those libraries' own calls would.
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
        # A notification is not counted against the limits, so add one only with room to spare.
        return not (self.lock.locked or self.limits.is_congested())

    def notify(self, eventfd):
        """Have 1 added to `eventfd` when the work so far has ended. Returns False if refused."""
        with self.submitting:
            try:
                self.stream.submit(command(NOTIFY, eventfd), False)
            except Refusal:
                return False
        return True

    def wait_for_stream(self, other):
        """Make later work follow another library's stream, or return False if we cannot now.

        The wait goes straight to the backend, so call this only while no buffer has work. It is not
        counted against the limits, and so needs no event after it.
        """
        if not self.submitting.acquire(False):
            return False
        try:
            if self.lock.locked:
                return False
            self.stream.submit(command(WAIT_STREAM, other), False)
        except (Refusal, DeviceFault):
            # The caller will put the wait in a buffer instead, which reports the error.
            return False
        finally:
            self.submitting.release()
        return True

    def quiesce(self):
        """Wait for any `submit` under way. The caller's driver lock keeps new ones out."""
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
        """List the work that comes before the open buffer, in the form that `verify` takes.

        Verify it only once the device has done some record of that buffer.
        """
        return [(self, self.sealed), *self.buffer.leaders]

    cpdef verify(self, list pending):
        """Raise `DeviceFault` if some work that has ended, or any work that it followed, failed.

        `pending` has pairs of a `StreamState` and the number of a submission that it has reached.
        The list is emptied.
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
        """Let go of the submissions up to `number`, and return their callbacks for the caller."""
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
        """The buffers whose work may not have ended, latest first. Any thread may ask."""
        sealed = [submission.commands for submission in reversed(self.submissions.copy())]
        return [self.buffer] + [commands for commands in sealed if commands is not None]

    def uses(self, block):
        return any(block in buffer.retained for buffer in self.buffers())

    def retained(self):
        for buffer in self.buffers():
            yield from buffer.retained.copy()

    def retain(self, block):
        """Keep a block alive for work that the user queues by hand. Any thread may call this."""
        cdef CommandBuffer buffer = self.buffer
        cdef bint was_empty = buffer.is_empty()
        buffer.retained.add(block)
        if was_empty:
            # Have the executor list this stream as busy, so that it can reclaim the block.
            self.wake()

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
        """After a fault, mark as lost the submissions that never reached the backend."""
        with self.submitting:
            self.fault = self.fault or DeviceFault("its executor has failed")
            while self.unsubmitted:
                submission = self.unsubmitted.popleft()
                self.fail_from(submission.number, DeviceFault(_LOST))
                submission.mark_lost()

    def close(self):
        """Let go of everything. The backend's stream must be idle, and will get no more work."""
        self.become(Status.CLOSED)
        self.numbered.clear()
        while self.submissions:
            self.submissions.pop().let_go()
        if not self.buffer.is_empty():
            self.buffer = CommandBuffer()
        self.limits.add(-self.in_flight)
        self.in_flight = 0
