cimport numpy as np


cdef struct Axis:
    Py_ssize_t length, stride


cdef struct Field:
    Py_ssize_t start, stop


cdef struct View:
    # The memory is runs of `run` bytes, which lie along the axes. A contiguous array is one run.
    char* data
    Py_ssize_t nbytes, run
    int ndim
    Axis* axes
    # If there are any, each run is one record, of which only these bytes are to be written.
    int field_count
    Field* fields


cdef void move(
    View* view, Py_ssize_t offset, Py_ssize_t nbytes, char* packed, bint into_view
) noexcept nogil


cdef class HostView:
    cdef View view
    cdef readonly np.ndarray array
    cdef object pin
    cdef readonly size_t start, stop
    cdef bint owns_memory

    cdef void pack(self, size_t address) noexcept
    cpdef unpack(self, size_t address)


cdef HostView view_of(np.ndarray array, bint fortran, tuple fields)
