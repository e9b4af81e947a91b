"""`LaunchPlan`: a loaded kernel, and how a call's values become its launch record."""

cimport cython
from cpython.bytes cimport PyBytes_FromStringAndSize
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.number cimport PyNumber_Index
from libc.stdint cimport int64_t, uint64_t
from libc.string cimport memcpy

from .._arrays.layout cimport Layout
from .._native cimport records
from .._native.records cimport Launch

import struct
import threading

# As in `Part`.
cdef enum:
    VALUE, SIZE, ITEMSIZE, LENGTH, STRIDE


cdef int as_bits(axes):
    return sum([1 << "xyz".index(axis) for axis in axes])


@cython.final
cdef class LaunchPlan:
    """A kernel compiled for one signature. It says nothing of which compiler made it.

    A call has *values*: its scalars and the addresses of its arrays, in order. Each array has a
    layout too. Nothing here depends on any of those, nor on the grid.
    """

    def __init__(
        self, str name, function, parameters, *, written=None, most_accesses=None, axes=None,
        items_per_block=None, report=None, configure=None, bint is_configured_once=False,
    ):
        self.name, self.function, self.parameters = name, function, parameters
        self.max_threads, self.max_shared_bytes = function.max_threads, function.max_shared_bytes
        self.cooperative = function.cooperative
        #: The indices of the values whose arrays the kernel may write. None means any of them.
        self.written = None if written is None else frozenset(written)
        #: At most how often a thread reads or writes its arrays, if that is known.
        self.most_accesses = most_accesses
        #: The `Axes` that it indexes along, or None if we cannot read its code.
        self.axes = axes
        if axes is not None:
            self.indexed_axes, self.seen_axes = as_bits(axes.indexed), as_bits(axes.seen)
            self.thread_axes, self.block_axes = as_bits(axes.by_thread), as_bits(axes.by_block)
        #: For code that is written for a block and not a thread: how many items it takes at once.
        self.items_per_block = items_per_block
        #: An optional function that completes a launch's configuration, or refuses it. With
        #: `is_configured_once`, its first block and shared bytes are reused for every launch.
        self.configure, self.is_configured_once = configure, is_configured_once
        #: Where a `debug=True` kernel reports its exceptions. All its launches share that place, so
        #: they run one at a time, on whichever streams they are.
        self.report, self.report_lock = report, threading.Lock()

        cdef Py_ssize_t nbytes = max([each.offset + each.size for each in parameters], default=0)
        cdef Launch header = Launch(
            kind=records.COOPERATIVE_LAUNCH if self.cooperative else records.LAUNCH,
            size=sizeof(Launch) + (nbytes + 7) // 8 * 8,
            function=function.handle,
            grid=[0, 0, 0], block=[0, 0, 0], shared_bytes=0,
            parameter_bytes=nbytes,
        )
        template = bytearray((<char*>&header)[: sizeof(Launch)]).ljust(header.size, b"\0")
        self.slots, self.converters = <Slot*>PyMem_Malloc(len(parameters) * sizeof(Slot) + 1), []
        if not self.slots:
            raise MemoryError
        for each in parameters:
            offset = sizeof(Launch) + each.offset
            if each.source is not None:
                self.slots[len(self.converters)] = Slot(
                    offset, each.size, each.source, each.axis, each.unit, each.part,
                    ord(each.format[-1]),
                )
                self.converters.append(each.convert)
            elif each.constant is not None:
                struct.pack_into(f"<{each.format}", template, offset, each.constant)
        self.template = bytes(template)

    def __dealloc__(self):
        PyMem_Free(self.slots)

    def mark_accepted(self):
        """Note that the driver has accepted a launch.

        Later ones are then `routine`, and need only their record, unless there is a report to
        fetch.
        """
        self.routine = self.report is None

    def take_turn(self, submission):
        self.last_reporter = submission

    cdef apply_configure(self, config):
        """Call `configure`, or reuse its result. Only the block and the shared bytes are used."""
        if self.fixed_config is not None:
            return self.fixed_config
        configured = self.configure(config.as_tuple())
        if self.is_configured_once:
            self.fixed_config = configured
        return configured

    cdef bytes encode(self, Shape* shape, list values, list layouts):
        cdef bytes record = PyBytes_FromStringAndSize(<char*>self.template, len(self.template))
        cdef Launch* header = <Launch*><char*>record
        header.grid, header.block, header.shared_bytes = shape.grid, shape.block, shape.shared_bytes
        cdef Py_ssize_t index
        cdef Slot* slot
        for index in range(len(self.converters)):
            slot = &self.slots[index]
            if slot.part == VALUE:
                value = values[slot.source]
            else:
                value = part_of(<Layout?>layouts[slot.source], slot)
            convert = self.converters[index]
            store(<char*>record + slot.offset, slot, value if convert is None else convert(value))
        return record


cdef part_of(Layout layout, Slot* slot):
    if slot.part == SIZE:
        return layout.size
    if slot.part == ITEMSIZE:
        return layout.item.itemsize
    if slot.part == LENGTH:
        return layout.shape[slot.axis]
    return layout.strides[slot.axis] if slot.unit == 1 else layout.strides[slot.axis] // slot.unit


cdef int store(char* place, Slot* slot, value) except -1:
    """As `struct` would pack it, on a little-endian machine."""
    cdef bytes raw
    cdef float single
    cdef double wide
    cdef int64_t signed_bits
    cdef uint64_t bits
    cdef int spare = 64 - 8 * slot.size
    if slot.format == c"f":
        single = value
        memcpy(place, &single, 4)
    elif slot.format == c"d":
        wide = value
        memcpy(place, &wide, 8)
    elif slot.format == c"?":
        place[0] = bool(value)
    elif slot.format == c"s":
        raw = value
        memcpy(place, <char*>raw, min(len(raw), slot.size))
    elif slot.format >= c"a":
        signed_bits = PyNumber_Index(value)
        if <int64_t>(<uint64_t>signed_bits << spare) >> spare != signed_bits:
            raise OverflowError(f"{value} does not fit a parameter of {slot.size} byte(s)")
        memcpy(place, &signed_bits, slot.size)
    else:
        bits = PyNumber_Index(value)
        if bits << spare >> spare != bits:
            raise OverflowError(f"{value} does not fit a parameter of {slot.size} byte(s)")
        memcpy(place, &bits, slot.size)
    return 0
