"""Splitting a launch's arguments into descriptions and values. See `_compilers.interface`."""

cimport numpy as np
from cpython.long cimport PyLong_AsLongLongAndOverflow, PyLong_AsUnsignedLongLongMask

from .._arrays.layout cimport Layout, packed_layout
from .._arrays.libraries cimport borrow_from_library
from .staged cimport HostEnd, host_end

import enum
import inspect

import numpy

from .._arrays import host, imports
from .._arrays.device_array import DeviceArray as _DeviceArray
from .._arrays.dtypes import NARROW_FLOAT_TYPES, check_dtype
from .._compilers.interface import Adapted, EnumOf, RecordOf, TupleOf


cdef extern from "Python.h":
    int Py_EnterRecursiveCall(const char* where) except *
    void Py_LeaveRecursiveCall()


np.import_array()

cdef object DeviceArray = _DeviceArray, ndarray = numpy.ndarray, new_tuple = tuple.__new__
#: Passed as they are, and described by their class.
cdef frozenset PLAIN = frozenset(
    {bool, float, complex, *NARROW_FLOAT_TYPES, *[numpy.dtype(c).type for c in "?bBhHiIlLqQefdFD"]}
)


class Afterwards(list):
    """What a kernel's `adapt` wants called after the launch."""

    __hash__ = object.__hash__

    def __init__(self, args):
        #: The arguments as they were given, which may own the memory of their replacements.
        self.args = args


cdef class Arguments:
    """The arguments of one launch. Each value has a layout, which for a scalar is None.

    Until a host array has a place on the device, its value is its host address. Code that is
    compiled for that address's alignment stays valid, because the copy is at least as well aligned.
    """

    cdef tuple split(self, queue, kernel, tuple args):
        """Note the arguments' values, and return their descriptions."""
        self.queue, self.device, self.kernel = queue, kernel.device, kernel
        #: `owners` keep the arrays on the device valid.
        self.values, self.layouts, self.owners = [], [], []
        adapt = kernel.adapt
        if adapt is not None:
            self._afterwards = Afterwards(args)
            self.owners.append(self._afterwards)
            args = tuple(adapt(args, self))
        return tuple([self.add(value) for value in args])

    # What `adapt` may ask.

    def numba_stream(self):
        return self.queue.numba_stream()

    def describe(self, argument):
        cdef Arguments other = Arguments()
        other.queue, other.device, other.kernel = self.queue, self.device, self.kernel
        other.values, other.layouts, other.owners = [], [], []
        return other.add(argument)

    def afterwards(self):
        return self._afterwards

    # Each of these notes an argument's values, and returns its description.

    cdef add(self, value):
        cdef int overflow = 0
        cdef Layout layout
        cls = type(value)
        if cls is DeviceArray:
            if value._device is not self.device:
                raise wrong_device(self.device, value)
            layout = <Layout?>value._layout
            self.values.append(value._address)
            self.layouts.append(layout)
            self.owners.append(value._block)
            if self.device.gpu < 0:
                self.in_place = (self.in_place or []) + [len(self.values) - 1]
            return layout.array_type()
        if cls is ndarray:
            return self.add_host(value, False)
        if cls is int:
            PyLong_AsLongLongAndOverflow(value, &overflow)
            if not overflow:
                return self.add_scalar(value, cls)
        elif cls in PLAIN:
            return self.add_scalar(value, cls)
        elif (value is None or cls is str) and self.kernel.takes_objects:
            return self.add_scalar(value, cls)
        elif not isinstance(value, tuple):
            borrowed = borrow_from_library(self.device.gpu, value)
            if borrowed is not None:
                return self.add_foreign(value, borrowed)
        Py_EnterRecursiveCall(" in a kernel's argument")
        try:
            return self.add_rare(value)
        finally:
            Py_LeaveRecursiveCall()

    cdef add_scalar(self, value, description):
        self.values.append(value)
        self.layouts.append(None)
        return description

    cdef add_rare(self, value):
        cdef Py_ssize_t before = len(self.hosts or ())
        if type(value) is Adapted:
            return Adapted(value.how, self.add(value.inner))
        if isinstance(value, tuple):
            return new_tuple(TupleOf, (type(value), tuple([self.add(item) for item in value])))
        if imports.lives_on(self.device, value):
            return self.add_foreign(value, imports.borrow(self.device, value, self.queue.handle))
        if isinstance(value, enum.Enum):
            return EnumOf(type(value), self.add(value.value))
        if isinstance(value, (numpy.datetime64, numpy.timedelta64)):
            return self.add_scalar(value, value.dtype)
        if isinstance(value, int):
            if not -(2**63) <= value < 2**64:
                raise ValueError(f"{value} does not fit the 64 bits of a kernel's integers")
            return self.add(numpy.uint64(value) if value >= 2**63 else int.__index__(value))
        if isinstance(value, numpy.void) and self.kernel.records_by_value:
            check_dtype(value.dtype)
            return self.add_scalar(value.tobytes(), value.dtype)
        if isinstance(value, numpy.void) and value.dtype.names:
            return self.add_host(numpy.asarray(value), True)
        hinted = self.kernel.unwrap(value)
        if hinted is not None:
            description = self.add(hinted.array)
            for end in (self.hosts or [])[before:]:
                (<HostEnd>end).is_wanted &= hinted.write_back
            return description
        if isinstance(value, ndarray) or imports.is_tensor(value):
            return self.add_host(host.as_argument(value), False)
        if imports.is_jax_array(value):
            return self.add_host(numpy.asarray(value), False)
        if inspect.iscoroutine(value):
            raise TypeError(f"this argument is a call of {value.__qualname__}: `await` it first")
        if self.kernel.takes_objects:
            return self.add_scalar(value, type(value))
        raise TypeError(
            f"a kernel cannot take a {type(value).__name__}: pass arrays, numbers, records, "
            "enums, or tuples of those"
        )

    cdef add_host(self, np.ndarray array, bint is_one_record):
        """An array in Fortran's order stays so. Any other is packed in C's."""
        cdef bint in_c_order = np.PyArray_IS_C_CONTIGUOUS(array)
        cdef bint fortran = np.PyArray_IS_F_CONTIGUOUS(array) and not in_c_order
        cdef Layout layout = packed_layout(array, fortran, not np.PyArray_ISWRITEABLE(array))
        cdef HostEnd end = host_end(self.device, array, fortran, layout.item.fields)
        end.index, end.is_wanted = len(self.values), not layout.readonly
        if self.hosts is None:
            self.hosts = []
        self.hosts.append(end)
        self.values.append(<size_t>end.view.view.data)
        self.layouts.append(layout)
        self.has_host_arrays |= not is_one_record
        return RecordOf(layout.dtype, layout.item) if is_one_record else layout.array_type()

    cdef add_foreign(self, value, Foreign borrowed):
        cdef Layout layout = borrowed.layout
        cdef size_t alignment = layout.item.alignment
        cdef bint is_aligned = PyLong_AsUnsignedLongLongMask(borrowed.address) % alignment == 0
        if not layout.contiguous:
            for stride in layout.strides:
                is_aligned &= stride % alignment == 0
        if not is_aligned and layout.size:
            raise ValueError(
                f"this array's items do not lie at multiples of {alignment} bytes, so a GPU would "
                f"fault reading them as {layout.dtype}: copy it first with gpu.to_device"
            )
        # numba's mapped and managed arrays are NumPy's too.
        if self.device.gpu < 0 or np.PyArray_Check(value):
            self.in_place = (self.in_place or []) + [len(self.values)]
        self.values.append(borrowed.address)
        self.layouts.append(layout)
        self.owners.append(borrowed)
        if self.producers is None:
            self.producers = []
        if borrowed.stream not in self.producers:
            self.producers.append(borrowed.stream)
        if layout.item.is_record and self.kernel.is_device_record(value):
            return RecordOf(layout.dtype, layout.item)
        return layout.array_type()


def wrong_device(device, array):
    return ValueError(
        f"this array was made on {array._device.info}, by another device than this executor's "
        f"{device.info}: move it with to_host and to_device"
    )
