from .commands cimport CommandBuffer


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
