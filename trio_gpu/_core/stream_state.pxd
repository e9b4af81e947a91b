from .commands cimport CommandBuffer, Submission
from .limits cimport Limits


cdef class StreamState:
    cdef readonly object stream, status, submissions, thread
    cdef readonly CommandBuffer buffer
    cdef readonly Py_ssize_t sealed, completed, in_flight, backlog
    cdef readonly bint shared
    cdef Limits limits
    cdef object events, lock, wake, timer, unsubmitted, submitting, fault, failure
    cdef dict numbered
    cdef Py_ssize_t verified

    cpdef Py_ssize_t queued(self) except -1
    cpdef bint has_work(self) except -1
    cpdef begin_backlog(self)
    cpdef count_backlog(self)
    cpdef Submission seal(self, Submission submission=*)
    cpdef submit(self, bint background=*, bint force=*, bint refusable=*)
    cdef submit_buffer(
        self, CommandBuffer buffer, Submission submission, bint background, bint force
    )
    cpdef verify(self, list pending)
    cdef fail_from(self, Py_ssize_t number, fault)
    cpdef list retire(self, Py_ssize_t number)
    cdef become(self, status)
