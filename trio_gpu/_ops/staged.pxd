cimport numpy as np

from .._core.blocks cimport Block
from .._core.commands cimport CommandBuffer
from .._native.views cimport HostView


cdef class HostEnd:
    cdef readonly HostView view
    cdef readonly object pinned
    cdef readonly bint is_direct, is_written
    cdef readonly size_t offset
    # For an argument of a launch: which of its values it is, and whether its caller wants it back.
    cdef Py_ssize_t index
    cdef bint is_wanted
    # Its part of the staging, and whether threads copy it.
    cdef size_t staged_at, staging_bytes
    cdef bint is_threaded

    cdef add_plain_copy(self, CommandBuffer buffer, bint up, size_t device, size_t staging)


cdef HostEnd host_end(device, np.ndarray array, bint fortran, tuple fields)


cdef class Copies:
    cdef list up, down
    cdef readonly object owner, account, gate, end
    cdef readonly size_t address, memory_bytes, staging_bytes
    cdef readonly Block staging
    cdef size_t staging_offset
    cdef readonly list uploads, downloads, earlier_work
    cdef readonly bint awaited, uses_threads, is_queued
    cdef bint has_ring

    cdef prepare(self, queue, CommandBuffer buffer)
    cdef add_uploads(self, CommandBuffer buffer, bint guards_launch)
    cdef add_downloads(self, queue, CommandBuffer buffer)
    cdef list threaded_copies(self, queue, list ends, bint is_upload)


cdef size_t inline_bytes() noexcept
