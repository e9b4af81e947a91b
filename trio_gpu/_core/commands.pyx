"""Work on its way to the device.

A `CommandBuffer` collects records, and keeps alive all that they use. Once it is finished, a
`Submission` adds the event that will tell when the work has ended.
"""

cimport cython

from .._native cimport records
from .._native.records cimport as_bytes, command

from .._errors import GpuMemoryError

#: Cython 3.3.0 writes invalid C for a module whose only bytes literal is the empty one.
cdef bytes NO_RECORD = bytes(0)


@cython.final
cdef class Arena:
    """One block of pinned staging, from which small copies take a piece each.

    An arena may have a *mirror*: as many bytes of device memory. The arena is then uploaded and
    downloaded in one piece, so that many small `run` calls share one copy each way. The attribute
    `mirror` is the address that kernels use. With no mirror, that is the staging itself.
    """

    def __init__(self, Block block not None, Block mirror):
        self.block, self.mirror_block, self.address = block, mirror, block.address
        self.mirror = block.address if mirror is None else mirror.address
        self.size = block.nbytes if mirror is None else min(block.nbytes, mirror.nbytes)

    cpdef size_t take(self, size_t nbytes, size_t result_bytes=0) except? 0:
        """Take `nbytes` of the arena, and return their offset.

        They are uploaded before the next record runs. The first `result_bytes` of them are
        downloaded at the end of the buffer.
        """
        cdef size_t offset = self.used
        assert offset + nbytes <= self.size
        if result_bytes:
            self.results_end = offset + result_bytes
        self.used += nbytes
        return offset


cdef class CommandBuffer:
    """One thread appends records and none are removed, so another may `take` them meanwhile."""

    def __init__(self, timer=None):
        self.records = []
        #: The objects that the work uses. Holding them keeps their memory from being reused.
        self.retained = set()
        #: These are called when the work has ended, the checks first. A check raises `DeviceFault`
        #: if a kernel reported an exception, and may be called any number of times.
        self.checks, self.callbacks = [], []
        self.dependencies = []
        #: The other streams that this work follows, each with a submission's number. If their work
        #: up to that number fails, so does this.
        self.leaders = ()
        #: The arenas that have mirrors.
        self.mirrored = []
        self.timer = timer

    cpdef add(self, bytes record, Py_ssize_t operations=1):
        """Append a launch, a copy or a fill.

        If it becomes several `operations` in the driver, we pad it with empty records. The number
        of records is then always the number of operations.
        """
        if self.timer is None:
            self.records.append(record)
        else:
            self.records += self.timer.bracket(record, self.callbacks, by_caller=True)
        if operations > 1:
            self.records += [NO_RECORD] * (operations - 1)

    cpdef bint is_empty(self) except -1:
        return not (self.records or self.retained or self.dependencies)

    cpdef add_stream_wait(self, stream):
        """Make later records wait for the work on another library's stream.

        The wait covers what that stream has when the wait is submitted. So we need no second wait
        for the same stream until the first has been taken.
        """
        if stream != self.last_wait:
            self.records.append(as_bytes(command(records.WAIT_STREAM, stream, 0, 0)))
            self.last_wait = stream

    def has_ops(self):
        """Whether it has anything but waits for other libraries' streams."""
        kinds = {record[0] for record in self.records if record}
        return bool(self.dependencies or kinds - {records.WAIT_STREAM})

    def add_leader(self, state, number):
        self.leaders += ((state, number),)

    def add_arena(self, Block block, Block mirror=None, *, bint for_kernels):
        cdef Arena arena = Arena(block, mirror)
        self.retained.add(block)
        if mirror is not None:
            self.retained.add(mirror)
            self.mirrored.append(arena)
            self.run_arena = arena
        elif not for_kernels:
            self.staging = arena
        return arena

    def open_launches(self, make):
        """Return the shared launches that more calls may join, calling `make` the first time."""
        if self.joinable is None:
            self.joinable = make()
        return self.joinable

    def ending(self):
        """Return a buffer whose records come last in this one. They are held until it is sealed."""
        if self._ending is None:
            self._ending = CommandBuffer(self.timer)
        return self._ending

    cdef list shared_copy(self, bytes record):
        if self.timer is None:
            return [record]
        return self.timer.bracket(record, self.callbacks, by_caller=False)

    cpdef list take(self, list waits):
        """Return the records to submit next: `waits`, the arenas' uploads, and all new records."""
        # Count the records before reading the arenas, as another thread may be adding to both. The
        # uploads then cover all the data that the counted records read.
        cdef Py_ssize_t first = self.taken
        cdef Arena arena
        cdef size_t start
        self.taken, self.last_wait = len(self.records), None
        for arena in self.mirrored:
            start, arena.uploaded = arena.uploaded, arena.used
            if arena.uploaded > start:
                upload = command(
                    records.UPLOAD, arena.mirror + start, arena.address + start, arena.used - start
                )
                waits += self.shared_copy(as_bytes(upload))
        waits += self.records[first : self.taken]
        self.submitted += len(waits)
        return waits

    def untake(self, callbacks):
        """After the driver refused the last record, keep only the first `callbacks` callbacks."""
        del self.callbacks[callbacks:]

    cdef void wait_for_room(self, Py_ssize_t operations) noexcept:
        """Hold this buffer until the stream has room, and add `operations` to its backlog."""
        self.needs_room = True
        self.backlog += operations

    cdef Py_ssize_t leave_backlog(self) noexcept:
        cdef Py_ssize_t operations = self.backlog
        self.backlog = 0
        return operations

    cpdef finish(self):
        """Close the buffer: append its `ending`, and the downloads of the results in its arenas."""
        cdef Arena arena
        if self._ending is not None:
            self.records += self._ending.records
            self.callbacks += self._ending.callbacks
        for arena in self.mirrored:
            if arena.results_end:
                download = command(records.DOWNLOAD, arena.address, arena.mirror, arena.results_end)
                self.records += self.shared_copy(as_bytes(download))


cdef class Submission:
    """A finished buffer, and the event that will tell when its work has ended.

    It is made, sealed, submitted and done, in that order. Other streams may wait for it from the
    start, and any thread may look at it.

    Once it is sealed it has its `commands`, and its `number`: its place in its stream, from 1. It
    is `lost` if a fault kept it from ever being submitted.
    """

    def __init__(self, stream, events):
        self.stream, self.events, self.event, self.followers = stream, events, 0, []

    def __del__(self):
        # The event cannot be reused sooner, as anyone who holds this object may still wait for it.
        if self.event:
            self.events.give_back(self.event)

    @property
    def submitted(self):
        return self.receipt is not None

    @property
    def timing(self):
        return self.events.timing

    cpdef seal(self, Py_ssize_t number, CommandBuffer commands):
        self.number, self.commands = number, commands

    def take_event(self):
        self.event = self.event or self.events.take()

    cpdef bytes event_record(self):
        """Return the record of its event.

        If there is no memory for an event, the record is empty. The submission then counts as
        reached once its whole stream is idle.
        """
        try:
            self.event = self.event or self.events.take()
        except GpuMemoryError:
            return NO_RECORD
        return as_bytes(command(records.RECORD_EVENT, self.event, 0, 0))

    cpdef mark_submitted(self, receipt):
        self.receipt = receipt
        while self.followers:
            self.followers.pop()()

    def mark_lost(self):
        self.lost = True
        while self.followers:
            self.followers.pop()()

    cpdef mark_done(self):
        self.done, self.commands = True, None

    def let_go(self):
        """Drop its references but leave it not done, as its stream closed before we checked."""
        self.commands = None

    cpdef bint reached(self) except -1:
        """Ask the device whether the work has ended. Quick."""
        return self.receipt is not None and self.stream.query(self.event, self.receipt)

    def wait_record(self, wake):
        if self.receipt is None:
            # Register before checking again, because its own thread may be submitting it right now.
            if wake not in self.followers:
                self.followers.append(wake)
            if self.receipt is None and not self.lost:
                return None
        if self.commands is None or self.lost:
            return NO_RECORD
        if not self.event:
            return self.stream.wait_until_submitted(self.receipt) + self.stream.wait_record()
        # The driver must see the event recorded before it is waited for.
        wait = as_bytes(command(records.WAIT_EVENT, self.event, 0, 0))
        return self.stream.wait_until_submitted(self.receipt) + wait
