"""A small call, and the table in pinned memory from which a shared kernel reads its calls.

The table starts with the number of calls, as 4 bytes. From `FIRST_ENTRY` on, each has an `Entry`.
This is compiled because in Python it would be a third of a small call's cost.
"""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport uint32_t, uint64_t
from libc.string cimport memcpy, memset

cdef enum:
    PARAMETERS = 64
    REPLY = 32
    HEADER = 16
    ALIGNMENT = 256

cdef struct Entry:
    #: The kernel replaces the first 32 bytes with its reply.
    char parameters[PARAMETERS]
    #: The address of a second input, on the device.
    uint64_t extra
    #: The input is at `origin`, and the kernel works on it at `source`. It puts the output at
    #: `target`, and that belongs at `destination`. Where two of these differ, the kernel copies.
    #: That is for the caller's pinned memory, which is slow to work on, and which the host could
    #: change while the kernel goes over it twice.
    uint64_t origin, source, target, destination
    #: Of the message.
    uint64_t size

PARAMETER_BYTES, FIRST_ENTRY, ENTRY_BYTES = PARAMETERS, HEADER, sizeof(Entry)


cdef int copy_bytes(buffer, char* staging, size_t nbytes, bint into_buffer) except -1:
    cdef Py_buffer view
    PyObject_GetBuffer(buffer, &view, PyBUF_WRITABLE if into_buffer else PyBUF_SIMPLE)
    try:
        assert <size_t>view.len == nbytes
        if into_buffer:
            memcpy(view.buf, staging, nbytes)
        else:
            memcpy(staging, view.buf, nbytes)
    finally:
        PyBuffer_Release(&view)
    return 0


@cython.final
cdef class SmallCall:
    """`reads` and `writes` say where its source and target are: None for ordinary memory.

    Whatever is not on the device needs `room` in an arena: first the extra input, and then the
    source, which the output overwrites.
    """

    cdef readonly object kernel, reads, writes
    cdef readonly size_t room
    cdef readonly bint is_ordered, comes_back
    cdef bytes parameters, extra
    cdef object source, target
    cdef size_t size, source_bytes, target_bytes
    # Once it has joined a launch.
    cdef CallTable table
    cdef size_t index
    cdef object staging
    cdef char* data

    def __init__(
        self, kernel, bytes parameters not None, source, size_t size, target,
        bytes extra not None, reads, writes,
    ):
        assert len(parameters) <= PARAMETERS
        self.kernel, self.parameters, self.extra, self.size = kernel, parameters, extra, size
        self.source, self.target, self.reads, self.writes = source, target, reads, writes
        self.source_bytes = len(source)
        self.target_bytes = target if type(target) is int else len(target)
        self.is_ordered = reads is not None or writes is not None
        self.comes_back = writes is None and self.target_bytes > 0
        cdef size_t staged = 0 if reads is not None and reads.on_device else self.source_bytes
        if writes is None or not writes.on_device:
            staged = max(staged, self.target_bytes)
        self.room = (len(extra) + staged + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT

    def collect(self):
        """The reply; and the output, if the target was only its size."""
        assert self.table is not None
        cdef size_t nbytes = self.target_bytes if type(self.target) is int else 0
        if self.comes_back and not nbytes:
            copy_bytes(self.target, self.data, self.target_bytes, True)
        return self.table.reply(self.index), self.data[:nbytes]

    def forget(self):
        self.table = self.staging = None


cdef class CallTable:
    """The `nbytes` at `address`, which `owner` keeps valid."""

    cdef object owner
    cdef readonly size_t address, capacity, count

    def __init__(self, owner, size_t address, size_t nbytes):
        self.owner, self.address = owner, address
        self.capacity = (nbytes - HEADER) // sizeof(Entry)

    cdef Entry* entry(self, size_t index) noexcept:
        return <Entry*>(self.address + HEADER) + index

    def add(self, SmallCall call not None, staging, size_t address, size_t mirror):
        """The call's room is at `address` in the `staging`, and at `mirror` for the kernel."""
        assert self.count < self.capacity
        cdef size_t skip = len(call.extra)
        call.data = <char*>address + skip
        if call.room:
            memcpy(<char*>address, <char*>call.extra, skip)
            if call.reads is None:
                copy_bytes(call.source, call.data, call.source_bytes, False)
        cdef Entry* entry = self.entry(self.count)
        memset(entry.parameters, 0, PARAMETERS)
        memcpy(entry.parameters, <char*>call.parameters, len(call.parameters))
        entry.extra, entry.size = mirror, call.size
        entry.origin = entry.source = entry.target = entry.destination = mirror + skip
        if call.reads is not None:
            entry.origin = call.reads.start
            entry.source = entry.origin if call.reads.on_device else entry.source
        if call.writes is not None:
            entry.destination = call.writes.start
            entry.target = entry.destination if call.writes.on_device else entry.target
        call.table, call.index, call.staging = self, self.count, staging
        self.count += 1
        (<uint32_t*>self.address)[0] = self.count

    cpdef bytes reply(self, size_t index):
        return self.entry(index).parameters[:REPLY]

    def __del__(self):
        """Parameters may be keys, so they are zeroed before the memory returns to its pool."""
        if self.count:
            memset(<char*>self.address, 0, HEADER + self.count * sizeof(Entry))
