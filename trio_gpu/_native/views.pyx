"""The caller's host arrays, in a form that any thread can copy without the GIL.

An array is copied to or from *packed* memory, where its items lie in order with no space between.
"""

cimport cython
cimport numpy as np
from cpython.buffer cimport PyObject_CheckBuffer
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.weakref cimport PyWeakref_NewRef
from libc.string cimport memcpy

np.import_array()

cdef enum:
    MOST_AXES = 64  # as in NumPy


cdef inline void move_runs(
    char* target, Py_ssize_t target_step, char* source, Py_ssize_t source_step,
    Py_ssize_t count, Py_ssize_t run,
) noexcept nogil:
    cdef Py_ssize_t i
    for i in range(count):
        memcpy(target + i * target_step, source + i * source_step, run)


cdef void move_row(
    char* target, Py_ssize_t target_step, char* source, Py_ssize_t source_step,
    Py_ssize_t count, Py_ssize_t run,
) noexcept nogil:
    """Copy a row of runs. Given a constant size, the compiler turns each `memcpy` into one move."""
    if run == 1:
        move_runs(target, target_step, source, source_step, count, 1)
    elif run == 2:
        move_runs(target, target_step, source, source_step, count, 2)
    elif run == 4:
        move_runs(target, target_step, source, source_step, count, 4)
    elif run == 8:
        move_runs(target, target_step, source, source_step, count, 8)
    else:
        move_runs(target, target_step, source, source_step, count, run)


cdef void move_part(
    View* view, char* run, Py_ssize_t start, Py_ssize_t stop, char* packed, bint into_view
) noexcept nogil:
    """Copy the bytes of one run from `start` to `stop`, writing only the fields of a record."""
    cdef int index
    cdef Py_ssize_t first, last
    if not into_view:
        memcpy(packed, run + start, stop - start)
    elif not view.field_count:
        memcpy(run + start, packed, stop - start)
    else:
        for index in range(view.field_count):
            first, last = max(start, view.fields[index].start), min(stop, view.fields[index].stop)
            if first < last:
                memcpy(run + first, packed + first - start, last - first)


@cython.cdivision(True)
cdef void move(
    View* view, Py_ssize_t offset, Py_ssize_t nbytes, char* packed, bint into_view
) noexcept nogil:
    """Copy `nbytes` between the view and `packed`, from `offset` bytes into the packed array."""
    if nbytes <= 0:
        return
    if not view.ndim:
        move_part(view, view.data, offset, offset + nbytes, packed, into_view)
        return
    cdef Py_ssize_t[MOST_AXES] index
    cdef Py_ssize_t run = view.run, start = offset % run, rest = offset // run, at = 0, count, moved
    cdef int axis, last = view.ndim - 1
    cdef Axis row = view.axes[last]
    for axis in range(last, -1, -1):
        index[axis], rest = rest % view.axes[axis].length, rest // view.axes[axis].length
        at += index[axis] * view.axes[axis].stride
    while True:
        if start or nbytes < run or (into_view and view.field_count):
            count, moved = 1, min(run - start, nbytes)
            move_part(view, view.data + at, start, start + moved, packed, into_view)
        else:
            count = row.length - index[last]
            if count * run > nbytes:
                count = nbytes // run
            moved = count * run
            if into_view:
                move_row(view.data + at, row.stride, packed, run, count, run)
            else:
                move_row(packed, run, view.data + at, row.stride, count, run)
        packed, nbytes, start = packed + moved, nbytes - moved, 0
        if not nbytes:
            return
        axis = last
        index[axis], at = index[axis] + count, at + count * row.stride
        while index[axis] == view.axes[axis].length:
            index[axis], at = 0, at - index[axis] * view.axes[axis].stride
            axis -= 1
            index[axis], at = index[axis] + 1, at + view.axes[axis].stride


@cython.final
@cython.no_gc
cdef class HostView:
    """While this exists, its array cannot be resized. `start` and `stop` bound its addresses."""

    def __init__(self):
        raise TypeError("use host_view")

    def __dealloc__(self):
        PyMem_Free(self.view.axes)

    @property
    def nbytes(self):
        return self.view.nbytes

    cdef void pack(self, size_t address) noexcept:
        move(&self.view, 0, self.view.nbytes, <char*>address, False)

    def pack_into(self, size_t address):
        self.pack(address)

    cpdef unpack(self, size_t address):
        move(&self.view, 0, self.view.nbytes, <char*>address, True)


cdef HostView view_of(np.ndarray array, bint fortran, tuple fields):
    """Make the view of an array, to be packed in Fortran's order or in C's.

    For records with gaps, `fields` has the start and stop of each field. Otherwise it is empty.
    """
    cdef HostView host = HostView.__new__(HostView)
    cdef View* view = &host.view
    host.array = array
    # NumPy refuses to resize an array that has a weak reference, even with `refcheck=False`.
    cdef np.ndarray owner = array
    while np.PyArray_BASE(owner) and np.PyArray_Check(<object>np.PyArray_BASE(owner)):
        owner = <np.ndarray>np.PyArray_BASE(owner)
    host.pin, host.owns_memory = PyWeakref_NewRef(owner, None), not np.PyArray_BASE(owner)
    if not host.owns_memory:
        host.pin = pin_bases(<object>np.PyArray_BASE(owner), host.pin)
    view.data, view.nbytes = np.PyArray_BYTES(array), np.PyArray_NBYTES(array)
    view.run = view.nbytes
    host.start, host.stop = <size_t>view.data, <size_t>view.data + view.nbytes
    cdef int packed = np.NPY_ARRAY_F_CONTIGUOUS if fortran else np.NPY_ARRAY_C_CONTIGUOUS
    if view.nbytes and (fields or not np.PyArray_CHKFLAGS(array, packed)):
        find_axes(host, fortran, fields)
    return host


cdef pin_bases(base, pin):
    """Add to `pin` whatever keeps an array's base, and those behind it, from being resized."""
    while base is not None:
        if np.PyArray_Check(base):  # behind a memoryview, or the base that `as_strided` makes
            pin = pin, PyWeakref_NewRef(base, None)
        elif PyObject_CheckBuffer(base):
            # NumPy may have let go of the buffer, so a bytearray could shrink or a map be closed.
            pin = pin, memoryview(base)
        base = base.obj if isinstance(base, memoryview) else getattr(base, "base", None)
    return pin


cdef int find_axes(HostView host, bint fortran, tuple fields) except -1:
    """Describe a strided array by as few axes as possible, with the longest contiguous runs."""
    cdef View* view = &host.view
    cdef int ndim = np.PyArray_NDIM(host.array), place, axis
    cdef Axis each
    view.axes = <Axis*>PyMem_Malloc(ndim * sizeof(Axis) + len(fields) * sizeof(Field) + 1)
    if not view.axes:
        raise MemoryError
    view.fields, view.field_count = <Field*>(view.axes + ndim), len(fields)
    for place in range(view.field_count):
        view.fields[place].start, view.fields[place].stop = fields[place]
    view.run = np.PyArray_ITEMSIZE(host.array)
    host.stop = host.start + view.run
    for place in range(ndim):
        axis = ndim - 1 - place if fortran else place
        each = Axis(np.PyArray_DIM(host.array, axis), np.PyArray_STRIDE(host.array, axis))
        if each.length == 1:
            continue
        if each.stride < 0:
            host.start += (each.length - 1) * each.stride
        else:
            host.stop += (each.length - 1) * each.stride
        if view.ndim and view.axes[view.ndim - 1].stride == each.length * each.stride:
            view.ndim -= 1
            each.length *= view.axes[view.ndim].length
        view.axes[view.ndim] = each
        view.ndim += 1
    if view.ndim and not fields and view.axes[view.ndim - 1].stride == view.run:
        view.ndim -= 1
        view.run *= view.axes[view.ndim].length
    return 0


def host_view(np.ndarray array not None, tuple fields not None = (), bint fortran=False):
    return view_of(array, fortran, fields)
