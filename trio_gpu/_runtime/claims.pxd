cdef class Claim:
    cdef list written, read, behind
    cdef readonly Py_ssize_t ahead
    cdef bint released
    cdef object _waiter


cdef class Claims:
    cdef list latest, read_ranges
    cdef size_t longest_read
    cdef dict readers

    cpdef bint are_free(self, list written, list read) except -1
    cpdef Claim join(self, list written, list read)
    cpdef release(self, Claim claim)
    cdef Py_ssize_t first_after(self, size_t address) noexcept
    cdef list writers_of(self, size_t start, size_t stop)
    cdef list readers_of(self, size_t start, size_t stop)
    cdef add(self, Claim claim, size_t start, size_t stop)
    cdef remove(self, Claim claim, size_t start, size_t stop)
