from libc.stdint cimport uint64_t

from .threads cimport ThreadPool
from .views cimport HostView, View


cdef enum:
    MOST_PIECES = 256  # in staging at once


cdef struct Copiers:
    ThreadPool pool
    # The copies that have a piece for a thread, in order of arrival.
    Copy* first
    Copy* last


cdef struct Copy:
    bint is_upload
    # Its end on the host is a view, or else a file from some position on.
    View* view
    int descriptor
    uint64_t position
    char* staging
    uint64_t device, nbytes, staging_bytes, piece, chunk
    # Four marks of progress, in bytes from the start: what threads have claimed, what they have
    # copied, what the driver has been asked to move, and what has arrived. Everything before a mark
    # has reached that stage.
    uint64_t claimed, copied, sent, arrived
    bint ended_early[MOST_PIECES]
    int in_hand
    # Whether it was cancelled or has failed, and any error of the driver's or of the file's.
    bint stopped
    int device_error, file_error
    uint64_t done
    int eventfd
    Copiers* copiers
    ThreadPool* submitter
    bint listed
    Copy* next
    int references


cdef void offer(Copy* copy) noexcept nogil
cdef void stop(Copy* copy) noexcept nogil
cdef void release(Copy* copy) noexcept nogil


cdef class HostCopy:
    cdef Copy* copy
    cdef uint64_t forks
    cdef HostView host
    cdef readonly object staging
