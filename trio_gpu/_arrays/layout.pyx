"""What is known of an array apart from its values.

A `Layout` has an array's lengths and strides, and is made afresh for each array. An `ArrayType` has
only what a kernel is compiled for. Equal `ArrayType`s are the same object, so they compare quickly.
"""

cimport cython
cimport numpy as np

import numpy

from .dtypes import check_dtype, field_ranges, has_gaps, particulars, stands_for, unshared


cdef extern from "numpy/arrayobject.h":
    tuple PyArray_IntTupleFromIntp(int count, np.npy_intp* numbers)


np.import_array()

cdef Py_ssize_t MOST_ITEMS = 4096
#: Caches of `Item`s. `usual_items` has NumPy's standard dtype of each scalar type, keyed by that
#: type, and `other_items` has all other dtypes.
cdef dict usual_items = {}, other_items = {}


@cython.final
cdef class Item:
    """A dtype that a device can hold. `fields` has the start and stop of each field if there are
    gaps between them, and is otherwise empty.
    """

    def __init__(self, dtype):
        check_dtype(dtype)
        self.dtype, self.array_types = unshared(dtype), {}
        self.itemsize, self.alignment = dtype.itemsize, dtype.alignment
        self.is_record = bool(dtype.names)
        self.fields = field_ranges(dtype) if has_gaps(dtype) else ()


cpdef Item item_of(np.dtype dtype):
    cdef Item item = usual_items.get(<object>dtype.typeobj)
    return item if item is not None and item.dtype is dtype else find_item(dtype)


cdef Item find_item(dtype):
    if dtype.isbuiltin and dtype.type not in usual_items and dtype is numpy.dtype(dtype.type):
        return usual_items.setdefault(dtype.type, Item(dtype))
    is_plain = dtype.metadata is None and dtype.names is None and dtype.subdtype is None
    usual = usual_items.get(dtype.type)
    if is_plain and usual is not None and usual.dtype == dtype:  # as after unpickling
        return usual
    details = dtype.type if is_plain else particulars(dtype)
    item = other_items.get((dtype, details))
    if item is None:
        if len(other_items) >= MOST_ITEMS:
            other_items.clear()
        item = Item(dtype)
        other_items[item.dtype, details] = item
    return item


@cython.final
cdef class ArrayType:
    """`order` is "C", "F" or "A" for any. Every stride is a multiple of `stride_alignment`."""

    def __repr__(self):
        return f"<{self.ndim}-d array of {self.dtype} in order {self.order}>"


@cython.final
@cython.no_gc
cdef class Layout:
    """Its dtype may be a `stand_in`, if it is another library's array."""

    def __init__(self):
        raise TypeError("use layout_of")

    @property
    def dtype(self):
        return self.item.dtype

    @property
    def itemsize(self):
        return self.item.itemsize

    @property
    def is_record(self):
        return self.item.is_record

    @property
    def has_gaps(self):
        return len(self.item.fields) > 0

    cpdef ArrayType array_type(self):
        cdef Py_ssize_t ndim = len(self.shape), multiples = 16
        if ndim:
            multiples |= self.item.itemsize
        if not (self.contiguous or self.fortran):
            for stride in self.strides:
                multiples |= stride & 15
        cdef int alignment = multiples & -multiples
        key = ndim << 8 | alignment << 3 | self.contiguous << 2 | self.fortran << 1 | self.readonly
        cdef ArrayType kind = self.item.array_types.get(key)
        if kind is None:
            kind = ArrayType()
            kind.dtype, kind.is_record = self.item.dtype, self.item.is_record
            kind.ndim, kind.stride_alignment, kind.readonly = ndim, alignment, self.readonly
            kind.order = "C" if self.contiguous else "F" if self.fortran else "A"
            self.item.array_types[key] = kind
        return kind


cdef tuple packed_strides(tuple shape, itemsize, bint fortran):
    cdef Py_ssize_t ndim = len(shape), place, axis
    if ndim == 1:
        return (itemsize,)
    cdef list strides = [itemsize] * ndim
    step = itemsize
    for place in range(ndim):
        axis = place if fortran else ndim - 1 - place
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


cdef bint agree(tuple shape, tuple strides, tuple others) except -1:
    """Whether two sets of strides are alike. Axes of length 1 are ignored, as they never step."""
    cdef Py_ssize_t axis
    for axis in range(len(shape)):
        if strides[axis] != others[axis] and shape[axis] != 1:
            return False
    return True


cdef Layout new_layout(tuple shape, tuple strides, Item item, bint readonly):
    """With no strides it is C-contiguous. The numbers are Python's, which cannot overflow."""
    cdef Layout layout = Layout.__new__(Layout)
    size, itemsize = 1, item.itemsize
    for length in shape:
        size *= length
    layout.item, layout.shape, layout.readonly = item, shape, readonly
    layout.size, layout.nbytes = size, size * itemsize
    layout.strides, layout.contiguous = packed_strides(shape, itemsize, False), True
    if strides is not None and len(strides) != len(shape):
        raise ValueError(f"an array of shape {shape} cannot have the strides {strides}")
    if strides is not None and size and not agree(shape, strides, layout.strides):
        layout.strides, layout.contiguous = strides, False
        layout.fortran = agree(shape, strides, packed_strides(shape, itemsize, True))
    return layout


cdef Layout packed_layout(np.ndarray array, bint fortran, bint readonly):
    """The layout that a host array's copy has on the device."""
    cdef Item item = item_of(<np.dtype>np.PyArray_DESCR(array))
    cdef tuple shape = PyArray_IntTupleFromIntp(np.PyArray_NDIM(array), np.PyArray_DIMS(array))
    strides = packed_strides(shape, item.itemsize, True) if fortran else None
    return new_layout(shape, strides, item, readonly)


def layout_of(tuple shape not None, np.dtype dtype not None):
    """The layout of a C-contiguous array."""
    return new_layout(shape, None, item_of(dtype), False)


def strided_layout_of(tuple shape not None, tuple strides, np.dtype dtype not None, bint readonly):
    if any(length < 0 for length in shape):
        raise ValueError(f"a shape has no negative lengths, but this array's is {shape}")
    return new_layout(shape, strides or None, item_of(dtype), readonly)


cdef class Foreign:
    """Another library's array on our device. Queued work refers to this, and this to its owner.

    `stream` is the producer's, if our work has yet to be ordered after that.
    """

    def __init__(self, owner, address, Layout layout not None, stream):
        self.owner, self.address, self.layout, self.stream = owner, address, layout, stream

    def dtype(self):
        """Return its dtype for an array of ours or NumPy's, or raise if it is a `stand_in`."""
        if name := stands_for(self.layout.dtype):
            bits = 8 * self.layout.itemsize
            raise TypeError(
                f"this array's dtype, {name}, is neither NumPy's nor a bfloat16 or a float8: "
                f"convert it with its own library, or pass its bits with `.view(torch.int{bits})`"
            )
        return self.layout.dtype


cdef Foreign new_foreign(owner, address, Layout layout, stream):
    cdef Foreign foreign = Foreign.__new__(Foreign)
    foreign.owner, foreign.address, foreign.layout, foreign.stream = owner, address, layout, stream
    return foreign
