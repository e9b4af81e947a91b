cimport numpy as np


cdef class Item:
    cdef readonly object dtype
    cdef readonly Py_ssize_t itemsize, alignment
    cdef readonly bint is_record
    cdef readonly tuple fields
    cdef dict array_types


cdef class ArrayType:
    cdef readonly object dtype
    cdef readonly int ndim, stride_alignment
    cdef readonly str order
    cdef readonly bint readonly, is_record


cdef class Layout:
    cdef readonly Item item
    cdef readonly tuple shape, strides
    cdef readonly object size, nbytes
    cdef readonly bint readonly, contiguous, fortran

    cpdef ArrayType array_type(self)


cdef class Foreign:
    cdef readonly object owner, address, stream
    cdef readonly Layout layout


cpdef Item item_of(np.dtype dtype)
cdef Layout new_layout(tuple shape, tuple strides, Item item, bint readonly)
cdef Layout packed_layout(np.ndarray array, bint fortran, bint readonly)
cdef Foreign new_foreign(owner, address, Layout layout, stream)
