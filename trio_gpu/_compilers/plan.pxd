from libc.stdint cimport uint32_t


cdef struct Slot:
    Py_ssize_t offset, size, source, axis, unit
    int part
    char format


cdef struct Shape:
    uint32_t grid[3]
    uint32_t block[3]
    long long shared_bytes


cdef class LaunchPlan:
    cdef readonly str name
    cdef readonly object function, parameters, written, most_accesses, axes, items_per_block
    cdef readonly object report, configure, report_lock, last_reporter
    cdef readonly bint routine
    cdef long long max_threads, max_shared_bytes
    cdef bint cooperative, is_configured_once
    # The fields of `axes`, as bits.
    cdef int indexed_axes, seen_axes, thread_axes, block_axes
    cdef object fixed_config
    cdef bytes template
    cdef Slot* slots
    cdef list converters

    cdef bytes encode(self, Shape* shape, list values, list layouts)
    cdef apply_configure(self, config)
