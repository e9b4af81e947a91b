"""The table of functions through which the core reaches a device: CUDA's, or the CPU device's."""

import ctypes

from cpython.pystate cimport PyGILState_STATE
from cpython.ref cimport Py_INCREF
from libc.stdint cimport uint32_t
from libc.string cimport memset

from . cimport records
from .records cimport Launch

from .._errors import NoGpuError


cdef extern from "Python.h" nogil:
    PyGILState_STATE PyGILState_Ensure()
    void PyGILState_Release(PyGILState_STATE)

cdef extern from "<sys/eventfd.h>" nogil:
    int eventfd_write(int descriptor, uint64_t value)


cdef class Driver:
    """One device."""


# CUDA. These declarations stand in for cuda.h, so that building needs nothing of the toolkit.

cdef enum:
    CAPTURE_MODE_RELAXED = 2
    EVENT_DISABLE_TIMING = 2
    LAUNCH_ATTRIBUTE_COOPERATIVE = 2
    PARAM_END = 0
    PARAM_BUFFER_POINTER = 1
    PARAM_BUFFER_SIZE = 2
    STREAM_CAPTURE_IMPLICIT = 906

cdef struct LaunchAttribute:
    uint64_t id
    uint64_t value[8]

cdef struct LaunchConfig:
    uint32_t grid[3]
    uint32_t block[3]
    uint32_t shared_bytes
    uint64_t stream
    LaunchAttribute* attributes
    uint32_t attribute_count

cdef struct Cuda:
    int (*CtxGetCurrent)(uint64_t*) noexcept nogil
    int (*CtxSetCurrent)(uint64_t) noexcept nogil
    int (*CtxPushCurrent)(uint64_t) noexcept nogil
    int (*CtxPopCurrent)(uint64_t*) noexcept nogil
    int (*ThreadExchangeStreamCaptureMode)(int*) noexcept nogil
    int (*LaunchKernelEx)(LaunchConfig*, uint64_t, void*, void*) noexcept nogil
    int (*MemcpyHtoDAsync)(uint64_t, uint64_t, size_t, uint64_t) noexcept nogil
    int (*MemcpyDtoHAsync)(uint64_t, uint64_t, size_t, uint64_t) noexcept nogil
    int (*MemcpyAsync)(uint64_t, uint64_t, size_t, uint64_t) noexcept nogil
    int (*MemsetD8Async)(uint64_t, unsigned char, size_t, uint64_t) noexcept nogil
    int (*MemsetD16Async)(uint64_t, unsigned short, size_t, uint64_t) noexcept nogil
    int (*MemsetD32Async)(uint64_t, uint32_t, size_t, uint64_t) noexcept nogil
    int (*GraphLaunch)(uint64_t, uint64_t) noexcept nogil
    int (*EventCreate)(uint64_t*, uint32_t) noexcept nogil
    int (*EventRecord)(uint64_t, uint64_t) noexcept nogil
    int (*EventQuery)(uint64_t) noexcept nogil
    int (*StreamQuery)(uint64_t) noexcept nogil
    int (*StreamIsCapturing)(uint64_t, int*) noexcept nogil
    int (*StreamWaitEvent)(uint64_t, uint64_t, uint32_t) noexcept nogil
    int (*StreamWaitValue32)(uint64_t, uint64_t, uint32_t, uint32_t) noexcept nogil
    int (*LaunchHostFunc)(uint64_t, void (*)(void*) noexcept nogil, void*) noexcept nogil

#: The driver's names for the fields of `Cuda`, in their order, and the CUDA version of those types.
_NAMES = """
cuCtxGetCurrent cuCtxSetCurrent cuCtxPushCurrent cuCtxPopCurrent cuThreadExchangeStreamCaptureMode
cuLaunchKernelEx cuMemcpyHtoDAsync cuMemcpyDtoHAsync cuMemcpyAsync cuMemsetD8Async
cuMemsetD16Async cuMemsetD32Async cuGraphLaunch cuEventCreate cuEventRecord cuEventQuery
cuStreamQuery cuStreamIsCapturing cuStreamWaitEvent cuStreamWaitValue32 cuLaunchHostFunc
""".split()
cdef int VERSION = 12000

ctypedef int (*GetProcAddress)(const char*, void**, int, uint64_t, int*) noexcept nogil

cdef Cuda cu


cdef int cuda_enter(Target* stream) noexcept nogil:
    """Make our context current. The result has whether it was pushed, and the earlier mode.

    In any other capture mode, our calls would spoil a graph that another thread is capturing.
    """
    cdef uint64_t current = 0
    cdef int mode = CAPTURE_MODE_RELAXED
    cu.CtxGetCurrent(&current)
    cdef bint pushed = current != stream.context and cu.CtxPushCurrent(stream.context) == 0
    cu.ThreadExchangeStreamCaptureMode(&mode)
    return mode << 1 | pushed


cdef void cuda_leave(Target* stream, int entered) noexcept nogil:
    cdef uint64_t popped
    cdef int mode = entered >> 1
    cu.ThreadExchangeStreamCaptureMode(&mode)
    if entered & 1:
        cu.CtxPopCurrent(&popped)


cdef int cuda_launch(uint64_t stream, Launch* launch) noexcept nogil:
    cdef LaunchAttribute cooperative
    memset(&cooperative, 0, sizeof(cooperative))
    cooperative.id, cooperative.value[0] = LAUNCH_ATTRIBUTE_COOPERATIVE, 1
    cdef LaunchConfig config
    config.grid, config.block, config.shared_bytes = launch.grid, launch.block, launch.shared_bytes
    config.stream, config.attributes = stream, &cooperative
    config.attribute_count = launch.kind == records.COOPERATIVE_LAUNCH
    cdef size_t size = launch.parameter_bytes
    cdef size_t[5] extra = [
        PARAM_BUFFER_POINTER, <size_t>(launch + 1), PARAM_BUFFER_SIZE, <size_t>&size, PARAM_END
    ]
    return cu.LaunchKernelEx(&config, launch.function, NULL, <void*>extra if size else NULL)


cdef bint is_captured(uint64_t stream) noexcept nogil:
    """Whether we must leave a stream alone because of a graph capture.

    Querying a stream that is being captured spoils the capture. So does querying the default stream
    while a blocking stream is being captured.
    """
    cdef int capturing = 0
    return cu.StreamIsCapturing(stream, &capturing) == STREAM_CAPTURE_IMPLICIT or capturing


cdef int cuda_query_other(Target* stream, uint64_t other) noexcept nogil:
    return NOT_READY if is_captured(other) else cu.StreamQuery(other)


cdef int cuda_wait_stream(Target* stream, uint64_t other) noexcept nogil:
    """Wait for the other stream's present work, if it has any."""
    if is_captured(other):
        return 0
    cdef int state = cu.StreamQuery(other)
    if state != NOT_READY:
        return state
    return cu.EventRecord(stream.event, other) or cu.StreamWaitEvent(stream.handle, stream.event, 0)


cdef void add_one(void* eventfd) noexcept nogil:
    """The host function that wakes the poller. One written in Python could deadlock on the GIL."""
    eventfd_write(<int><size_t>eventfd, 1)


cdef int cuda_submit(Target* stream, Command* record) noexcept nogil:
    cdef uint64_t handle = stream.handle, kind = record.kind
    cdef uint64_t first = record.first, second = record.second, third = record.third
    if kind == records.UPLOAD:
        return cu.MemcpyHtoDAsync(first, second, third, handle)
    if kind == records.DOWNLOAD:
        return cu.MemcpyDtoHAsync(first, second, third, handle)
    if kind == records.COPY:
        return cu.MemcpyAsync(first, second, third, handle)
    if kind == records.FILL and record.fourth == 1:
        return cu.MemsetD8Async(first, second, third, handle)
    if kind == records.FILL and record.fourth == 2:
        return cu.MemsetD16Async(first, second, third, handle)
    if kind == records.FILL:
        return cu.MemsetD32Async(first, second, third, handle)
    if kind == records.GRAPH:
        return cu.GraphLaunch(first, handle)
    if kind == records.RECORD_EVENT:
        return cu.EventRecord(first, handle)
    if kind == records.WAIT_EVENT:
        return cu.StreamWaitEvent(handle, first, 0)
    if kind == records.WAIT_STREAM:
        return cuda_wait_stream(stream, first)
    if kind == records.WAIT_VALUE:
        return cu.StreamWaitValue32(handle, first, second, 0)
    if kind == records.NOTIFY:
        return cu.LaunchHostFunc(handle, add_one, <void*>first)
    return cuda_launch(handle, <Launch*>record)


cdef int cuda_query(Target* stream, uint64_t event) noexcept nogil:
    return cu.EventQuery(event) if event else cu.StreamQuery(stream.handle)


cdef int cuda_new_event(Target* stream, uint64_t* event) noexcept nogil:
    return cu.EventCreate(event, EVENT_DISABLE_TIMING)


cdef Table cuda_table = Table(
    cuda_enter, cuda_leave, cuda_submit, cuda_query, cuda_query_other, cuda_new_event
)


def cuda_driver(uint64_t context):
    """Return the `Driver` for the GPU of that `CUcontext`."""
    assert len(_NAMES) * sizeof(void*) == sizeof(Cuda)
    if not cu.LaunchHostFunc:
        symbol = ctypes.CDLL("libcuda.so.1").cuGetProcAddress_v2
        look_up = <GetProcAddress><size_t>ctypes.cast(symbol, ctypes.c_void_p).value
        for index, name in enumerate(_NAMES):
            field = &(<void**>&cu)[<int>index]
            if look_up(name.encode(), field, VERSION, 0, NULL) or not field[0]:
                raise NoGpuError(f"this NVIDIA driver lacks {name}: install a newer one")
    cdef Driver driver = Driver()
    driver.table, driver.context = &cuda_table, context
    return driver


def make_current(uint64_t context):
    """Make a `cuda_driver`'s context current. If it already is, this does not release the GIL."""
    cdef uint64_t current = 0
    cu.CtxGetCurrent(&current)
    if current != context:
        with nogil:
            cu.CtxSetCurrent(context)  # if that fails, the thread's later calls will say why


# A device that is written in Python. Its context is an object with the same three functions.


cdef int python_enter(Target* stream) noexcept nogil:
    """Taking the GIL once for many records spares waiting for it at each."""
    return <int>PyGILState_Ensure()


cdef void python_leave(Target* stream, int entered) noexcept nogil:
    PyGILState_Release(<PyGILState_STATE>entered)


cdef int UNKNOWN_ERROR = 999  # CUDA's. An exception that was let through would count as success.


cdef int python_submit(Target* stream, Command* record) noexcept with gil:
    try:
        return (<object><void*>stream.context).submit(stream.handle, (<char*>record)[: record.size])
    except BaseException:
        return UNKNOWN_ERROR


cdef int python_query(Target* stream, uint64_t event) noexcept with gil:
    try:
        return (<object><void*>stream.context).query(stream.handle, event)
    except BaseException:
        return UNKNOWN_ERROR


cdef int python_query_other(Target* stream, uint64_t other) noexcept nogil:
    """A Python device has no other libraries' streams, so 0 stands for this stream."""
    return NOT_READY if other else python_query(stream, 0)


cdef int python_new_event(Target* stream, uint64_t* event) noexcept with gil:
    try:
        event[0] = (<object><void*>stream.context).new_event()
    except BaseException:
        return UNKNOWN_ERROR
    return 0


cdef Table python_table = Table(
    python_enter, python_leave, python_submit, python_query, python_query_other, python_new_event
)


def python_driver(device):
    """Return the `Driver` for a Python device, whose methods return `CUresult`s.

    It is never freed.
    """
    Py_INCREF(device)
    cdef Driver driver = Driver()
    driver.table, driver.context = &python_table, <uint64_t><void*>device
    return driver
