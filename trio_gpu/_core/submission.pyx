"""`Submission`: a finished buffer, and the event that will tell when its work has ended."""

from .._native cimport records
from .._native.records cimport as_bytes, command

from .._errors import GpuMemoryError

#: Cython 3.3.0 writes invalid C for a module whose only bytes literal is the empty one.
cdef bytes NO_RECORD = bytes(0)


cdef class Submission:
    """It is made, sealed, submitted and done, in that order. Other streams may wait for it from
    the start, and any thread may look at it.

    Once it is sealed it has its `commands`, and its `number`: its place in its stream, from 1. It
    is `lost` if a fault kept it from ever being submitted.
    """

    def __init__(self, stream, events):
        self.stream, self.events, self.event, self.followers = stream, events, 0, []

    def __del__(self):
        # Only now can nobody else be about to wait for the event, or to ask about it.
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
        """With no memory for an event it goes without, and ends when its stream is next idle."""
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
        """Its stream is idle for good, and nobody has seen whether this work ended well."""
        self.commands = None

    cpdef bint reached(self) except -1:
        """Ask the device. Quick."""
        return self.receipt is not None and self.stream.query(self.event, self.receipt)

    def wait_record(self, wake):
        if self.receipt is None:
            # First, and then look again: its own thread may be submitting it at this moment.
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
