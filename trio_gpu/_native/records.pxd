# Records as C sees them. `_backends/records.py` says what each kind means.

from libc.stdint cimport uint32_t, uint64_t


cdef enum:
    LAUNCH, COOPERATIVE_LAUNCH, UPLOAD, DOWNLOAD, COPY, FILL, GRAPH, RECORD_EVENT, WAIT_EVENT
    WAIT_STREAM, WAIT_VALUE, NOTIFY, HOST_UPLOAD, HOST_DOWNLOAD, WAIT_QUEUE, MOVE


cdef struct Command:
    uint32_t kind, size
    uint64_t first, second, third, fourth


cdef struct Launch:
    uint32_t kind, size
    uint64_t function
    uint32_t grid[3]
    uint32_t block[3]
    uint32_t shared_bytes, parameter_bytes


cdef inline Command command(
    uint32_t kind, uint64_t first, uint64_t second, uint64_t third
) noexcept nogil:
    return Command(kind, sizeof(Command), first, second, third, 0)


cdef inline bytes as_bytes(Command record):
    return (<char*>&record)[: sizeof(Command)]
