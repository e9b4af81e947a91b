"""`Enqueuer`: puts all work into a stream's buffer, and decides when to submit it.

An op that cannot be queued yet waits in the *line*, and is run from there on its task's behalf. So
ops are served in the order of their arrival, however Trio shuffles their tasks. One that lacks
staging steps aside into a second line, since the ops behind it may need none.

`launch_nowait` cannot wait. When there is no room it adds to the *backlog*: work that stays in our
own buffers until the driver has room. It first lets the head of the line in, so it starves nobody.

An op is submitted at once, unless we know that more work is coming: the op's own wait, the rest of
a chain of `launch_nowait`, or the ops of many other tasks. Such work is submitted every `BATCH`
records, and at the end of the round. We never hold work back while the user may launch on the
stream by hand, because that launch has to come after ours.
"""

from cpython.pythread cimport PyThread_get_thread_ident

from .._core.commands cimport CommandBuffer, Submission
from .._core.stream_state cimport StreamState

from collections import OrderedDict

import outcome
import trio
from trio.lowlevel import current_task, reschedule

from .._backends.interface import DeviceFault, Refusal
from .._core import limits
from .._core.stream_state import Obstacle, Status
from . import parking
from .errors import NoRoom, NoStaging

cdef enum:
    #: With fewer operations in flight, calling the driver is quicker than waking a thread.
    FEW_OPERATIONS = 8
    #: If this many tasks are woken together or wait in line, we submit their ops in batches.
    MANY_TASKS = 16
    BATCH = 32
    #: A buffer is sealed at this many records, so that its memory can be reused before a sync.
    BUFFER_RECORDS = 128

cdef object OPEN = Status.OPEN


cdef class Enqueuer:
    cdef StreamState state
    cdef object stream, scheduler, health, lock, timer
    cdef set busy
    cdef unsigned long thread
    #: Counts the calls on the context. While it rises, a sync waits for more tasks to join it.
    cdef readonly unsigned long long calls
    #: Why work is still in the buffers, as the last attempt to submit found.
    cdef readonly object obstacle
    #: The tasks that wait for room, and those that wait for staging. Each task maps to its op, the
    #: operand, and whether the op is awaited.
    cdef readonly object line, staging_line
    #: Whether many tasks are using it, so that each op is likely to have others behind it.
    cdef bint has_many_callers

    def __init__(self, stream, StreamState state not None, resources, timer):
        self.stream, self.state, self.timer = stream, state, timer
        self.scheduler, self.health, self.lock = resources.scheduler, resources.health, stream.lock
        self.busy, self.thread = self.scheduler.busy, state.thread
        self.line, self.staging_line = OrderedDict(), OrderedDict()

    cpdef check(self):
        """Raise if the stream is closed, or belongs to another thread. Otherwise count the call."""
        cdef unsigned long thread = PyThread_get_thread_ident()
        if self.state.status is not OPEN or thread != self.thread:
            raise self.stream.refusal()
        self.calls += 1

    def announce(self):
        """Count a call before its checkpoint, so that a sync waits for it to join."""
        self.calls += 1

    def expect(self, Py_ssize_t tasks):
        """Note how many tasks a sync has just woken, since they will probably all call again."""
        self.has_many_callers = tasks >= MANY_TASKS

    cpdef Py_ssize_t room(self) except? -1:
        if self.obstacle is not None or self.lock.locked:
            return 0
        return self.state.limits.room(self.state.queued())

    cdef inline bint has_line(self) except -1:
        return len(<dict>self.line) or len(<dict>self.staging_line)

    cdef inline bint others_may_enqueue(self) except -1:
        return self.state.shared and self.stream.external.others_may_enqueue()

    cdef bint could_force(self) except -1:
        """Whether only the driver lock is in the way.

        Blocking on that is acceptable, because the user's launch by hand would block there too.
        """
        has_room = self.state.limits.room(self.state.queued()) > 0
        return has_room and self.obstacle is not Obstacle.DEPENDENCY

    cdef inline mark_busy(self):
        if self.stream not in self.busy:
            self.scheduler.mark_busy(self.stream)

    # Queueing.

    def enqueue_nowait(self, op, operand, bint awaited=False):
        self.check()
        if self.has_line():
            raise NoRoom
        if self.room() <= 0:
            self.stream.reap()
            if self.room() <= 0:
                raise NoRoom
        return self.add(op, operand, awaited, False)

    def enqueue_now(self, op, operand, bint may_block=True):
        self.check()
        if self.room() <= 0 and self.obstacle is None:
            self.stream.reap()  # once there is an obstacle, the background task looks for room
        cdef bint handed_out = self.state.shared and self.stream.external.handed_out
        if self.has_line():
            self.serve(BATCH, not handed_out)
            self.check()
        if self.room() > 0:
            return self.add(op, operand, False, True)
        self.stream.schedule()
        if handed_out and not may_block and not self.could_force():
            raise NoRoom(
                "the stream has no room now, and a launch by hand on `gpu.stream` could overtake "
                "one that was left waiting: use `await gpu.launch(...)`, which waits for room"
            )
        if self.state.backlog >= limits.BACKLOG:
            raise trio.WouldBlock(
                f"{self.state.backlog:,} operations are waiting in this context's buffer for room "
                "in its stream: use `await gpu.launch(...)`, which waits for that"
            )
        return self.add_to_backlog(op, operand, True)

    cdef add(self, op, operand, bint awaited, bint in_chain):
        cdef StreamState state = self.state
        cdef Py_ssize_t queued = state.queued()
        result = op(self.stream, state.buffer, operand)
        self.mark_busy()
        cdef CommandBuffer buffer = state.buffer
        cdef bint others_follow = (
            queued > 0 and self.has_many_callers or in_chain and queued >= FEW_OPERATIONS
        )
        cdef bint shared = self.others_may_enqueue()
        if (awaited or others_follow) and len(buffer.records) - buffer.taken < BATCH and not shared:
            if not awaited and self.stream not in <dict?>self.scheduler.due:
                self.stream.schedule()
            return result
        if len(buffer.records) >= BUFFER_RECORDS:
            state.seal()
        self.submit(shared)
        # A launch by hand may come as soon as this call returns.
        if shared and not awaited:
            state.stream.flush()
        return result

    cdef add_to_backlog(self, op, operand, bint counted):
        cdef StreamState state = self.state
        state.begin_backlog()
        cdef CommandBuffer buffer = state.buffer
        cdef Py_ssize_t before = len(buffer.records)
        result = op(self.stream, buffer, operand)
        if counted and buffer is state.buffer and len(buffer.records) > before:
            state.count_backlog()
        self.mark_busy()
        if self.state.shared and self.stream.external.handed_out:
            self.submit(True)
            state.stream.flush()
        elif self.obstacle is None:
            self.submit()
        elif len(state.buffer.records) >= limits.SHALLOW:
            state.seal()
            self.stream.reap()  # a long chain of launch_nowait gives the background task no turn
        return result

    def join_line(self, op, operand, bint awaited):
        """Park until the op has been run in its turn. Await this at once, for the op's result."""
        self.check()
        if not self.line:
            self.stream.schedule()
        waiting = parking.park(self.line)
        self.line[current_task()] = op, operand, awaited
        return waiting

    cpdef bint serve(self, Py_ssize_t most, bint into_backlog=False) except -1:
        """Run up to `most` of the waiting ops, and return whether any ran."""
        cdef Py_ssize_t served = 0
        self.has_many_callers |= len(self.line) + len(self.staging_line) >= MANY_TASKS
        while served < most and (into_backlog or self.room() > 0):
            if self.staging_line and not self.stream.staging.is_short():
                line = self.staging_line
            elif self.line:
                line = self.line
            else:
                break
            served += 1
            task, entry = line.popitem(last=False)
            result = self.run_for(task, entry)
            if result is None:
                self.staging_line[task], task.custom_sleep_data = entry, self.staging_line
                self.staging_line.move_to_end(task, last=line is self.line)
            else:
                reschedule(task, result)
        if served:
            self.stream.schedule()
        return served > 0

    cdef run_for(self, task, tuple entry):
        """Run a waiting task's op. Returns its outcome, or None if it has to wait for staging."""
        op, operand, awaited = entry
        if self.timer is not None:
            self.timer.attribute_to(task)
        staging = self.stream.staging
        staging.begin_op()
        try:
            if self.room() > 0:
                return outcome.Value(self.add(op, operand, awaited, False))
            return outcome.Value(self.add_to_backlog(op, operand, False))
        except NoStaging:
            return None
        except BaseException as error:
            return outcome.Error(error)
        finally:
            staging.end_op()
            if self.timer is not None:
                self.timer.attribute_to(None)

    def refuse_all(self):
        if self.has_line():
            parking.fail_all(self.staging_line, self.stream.refusal)
            parking.fail_all(self.line, self.stream.refusal)

    # Submitting. Whichever call meets a `DeviceFault`, it becomes the executor's failure here.

    cpdef submit(self, bint force=False):
        cdef bint background = self.state.in_flight >= FEW_OPERATIONS or self.has_many_callers
        try:
            obstacle = self.state.submit(background, force)
        except DeviceFault as fault:
            raise self.health.fail(fault) from fault.__cause__
        if obstacle is not self.obstacle:
            self.obstacle = obstacle
            self.stream.schedule()

    def add_first_launch(self, CommandBuffer buffer not None, bytes record not None):
        """Add a kernel's first launch, and return whether the driver has accepted it.

        If possible we submit it at once and alone, so that a refusal is raised in its own caller.
        """
        if self.obstacle is None:
            self.submit()
        cdef bint is_next = self.obstacle is None and self.state.stream.flush(False)
        cdef Py_ssize_t callbacks = len(buffer.callbacks)
        buffer.add(record)
        try:
            return is_next and self.state.submit(False, False, True) is None
        except Refusal:
            buffer.untake(callbacks)
            raise
        except DeviceFault as fault:
            raise self.health.fail(fault) from fault.__cause__

    def record(self, Submission submission=None):
        """Record an event after the work so far, submit if possible, and return the submission."""
        cdef CommandBuffer buffer = self.state.buffer
        if not (buffer.records or buffer.submitted) and self.room() <= 0:
            self.state.begin_backlog()  # an event takes room in the driver too
        submission = self.state.seal(submission)
        self.mark_busy()
        self.submit()
        return submission

    def wait_for(self, dependency):
        """Make later work start after the dependency. The host does not wait."""
        self.state.add_dependency(dependency)
        if self.room() <= 0:
            self.state.begin_backlog()
        self.mark_busy()
        self.submit(self.state.shared and self.stream.external.handed_out)

    def retain(self, objects, other_streams=()):
        """Keep `objects` alive until the present work on this stream and the others has ended."""
        if other_streams and self.room() <= 0:
            # Hundreds of these waits may be added while the stream is stalled, and they must not
            # fill it.
            self.state.begin_backlog()
        for other in other_streams:
            self.state.buffer.add_stream_wait(other)
        self.state.buffer.retained.update(objects)
        self.mark_busy()
