cimport numpy as np

from .._arrays.layout cimport Foreign


cdef class Arguments:
    cdef object queue, device
    cdef readonly object kernel
    cdef list values, layouts, owners, producers, in_place
    cdef readonly list hosts
    cdef bint has_host_arrays
    cdef object _afterwards

    cdef tuple split(self, queue, kernel, tuple args)
    cdef add(self, value)
    cdef add_scalar(self, value, description)
    cdef add_rare(self, value)
    cdef add_host(self, np.ndarray array, bint is_one_record)
    cdef add_foreign(self, value, Foreign borrowed)
