cdef class Limits:
    cdef readonly Py_ssize_t in_flight

    cpdef add(self, Py_ssize_t operations)
    cpdef Py_ssize_t room(self, Py_ssize_t queued) except? -1
