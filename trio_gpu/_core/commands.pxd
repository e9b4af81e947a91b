from .blocks cimport Block


cdef class Arena:
    cdef readonly Block block, mirror_block
    cdef readonly size_t address, mirror, size, used
    cdef size_t uploaded, results_end

    cpdef size_t take(self, size_t nbytes, size_t result_bytes=*) except? 0


cdef class CommandBuffer:
    cdef readonly list records, checks, callbacks, dependencies, mirrored
    cdef readonly set retained
    cdef readonly tuple leaders
    cdef readonly Arena staging, run_arena
    cdef readonly Py_ssize_t taken, submitted, backlog
    cdef readonly bint needs_room
    cdef readonly object joinable
    cdef object timer, last_wait
    cdef CommandBuffer _ending

    cpdef add(self, bytes record, Py_ssize_t operations=*)
    cpdef bint is_empty(self) except -1
    cpdef add_stream_wait(self, stream)
    cpdef list take(self, list waits)
    cpdef finish(self)
    cdef list shared_copy(self, bytes record)
    cdef void wait_for_room(self, Py_ssize_t operations) noexcept
    cdef Py_ssize_t leave_backlog(self) noexcept


cdef class Submission:
    cdef readonly CommandBuffer commands
    cdef readonly object event
    cdef readonly Py_ssize_t number
    cdef readonly bint done, lost
    cdef object stream, events, receipt
    cdef list followers

    cpdef seal(self, Py_ssize_t number, CommandBuffer commands)
    cpdef bytes event_record(self)
    cpdef mark_submitted(self, receipt)
    cpdef mark_done(self)
    cpdef bint reached(self) except -1
