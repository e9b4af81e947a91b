from libc.stdint cimport uint64_t

from .records cimport Command


# Results are CUDA's.
cdef enum:
    OUT_OF_MEMORY = 2
    NOT_READY = 600


cdef struct Target:
    # A stream as its driver knows it.
    Table* table
    uint64_t context, handle
    # For waiting on other libraries' streams.
    uint64_t event


cdef struct Table:
    # The other functions are called between these two, which leave the thread as it was.
    int (*enter)(Target*) noexcept nogil
    void (*leave)(Target*, int entered) noexcept nogil
    int (*submit)(Target*, Command* record) noexcept nogil
    # Event 0 stands for the end of the stream.
    int (*query)(Target*, uint64_t event) noexcept nogil
    # The end of any library's stream. One that cannot be asked counts as busy.
    int (*query_other)(Target*, uint64_t other) noexcept nogil
    int (*new_event)(Target*, uint64_t* event) noexcept nogil


cdef class Driver:
    cdef Table* table
    cdef uint64_t context
