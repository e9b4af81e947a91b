cdef class Account:
    cdef readonly Account parent
    cdef readonly Py_ssize_t used, reserved
    cdef object on_release

    cpdef add(self, Py_ssize_t nbytes)


cdef class Segment:
    cdef readonly size_t address, size, used, age
    cdef readonly bint for_small_spans


cdef class Span:
    cdef readonly size_t address, size
    cdef readonly Segment segment
    cdef readonly list spares
    cdef readonly bint secret


cdef class Block:
    cdef readonly Span span
    cdef readonly Account account
    cdef readonly size_t address, nbytes
    cdef object on_drop


cdef inline size_t round_up(size_t nbytes) noexcept:
    """The room that an array takes among others."""
    return (nbytes + 255) & ~<size_t>255
