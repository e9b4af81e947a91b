"""One GPU."""

from __future__ import annotations

import threading
import time
from contextlib import AbstractContextManager
from functools import cached_property, partial

from cuda.bindings import driver as cu
from numba import cuda

from ..._errors import GpuMemoryError, NoGpuError
from ..._native.drivers import cuda_driver, make_current
from ..._native.queues import Submitter
from .. import machine, records
from ..interface import Backend, BuiltGraph, DeviceInfo, StreamPool
from . import driver, toolkit
from .driver import NOT_READY, Context, DriverError
from .functions import CudaFunction, of_cubin, of_kernel
from .graphs import CudaGraph
from .memory import DeviceMemory, PinnedMemory
from .stream import CudaStream, CudaStreamPool

_NUMBA_BATCH = 10
_DEVICE_MEMORY = int(cu.CUmemorytype.CU_MEMORYTYPE_DEVICE)
_NO_EVENTFD = 2**32 - 1


class Clock:
    """Tells the time of the GPU's events as `time.perf_counter` would.

    It measures from an *anchor*: an event whose time on the host's clock is known.
    """

    def __init__(self, context: Context) -> None:
        """Slow."""
        self._context = context
        self._lock = threading.Lock()
        self._anchor = context.new_event(timing=True)
        context.call(cu.cuEventRecord, self._anchor, context.spare_stream)
        context.call(cu.cuEventSynchronize, self._anchor)
        self._anchor_time = time.perf_counter()

    def seconds_between(self, earlier: int, later: int) -> float:
        return float(self._context.call(cu.cuEventElapsedTime, earlier, later)) / 1e3

    def read(self, event: int) -> tuple[float, int]:
        with self._lock:
            elapsed = self.seconds_between(self._anchor, event)
            moment = self._anchor_time + elapsed
            # Elapsed times are float32, so move the anchor up before they lose precision.
            if elapsed > 1:
                self._anchor, self._anchor_time, event = event, moment, self._anchor
            return moment, event


def _compute_capability(index: int) -> tuple[int, int]:
    """Needs no context, so a card that is refused costs no memory."""
    which = cu.CUdevice_attribute
    major = which.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
    minor = which.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
    return (
        driver.plain(cu.cuDeviceGetAttribute, major, index),
        driver.plain(cu.cuDeviceGetAttribute, minor, index),
    )


class CudaBackend(Backend):
    # Waking from sleep takes about 0.3 ms, so we poll through waits of a few times that.
    poll_time = 1.5e-3
    default_stream = int(cu.CU_STREAM_LEGACY)
    freeing_waits = True

    def __init__(self, index: int) -> None:
        names = driver.device_names()
        if index >= len(names):
            raise NoGpuError(
                f"there is no cuda:{index}: this process sees {len(names)} GPU(s), counted from 0"
            )
        toolkit.check_driver(driver.version())
        toolkit_version = toolkit.version(driver.version()[0])
        self.compute_capability = _compute_capability(index)
        toolkit.check_card(names[index], self.compute_capability)
        self.info = DeviceInfo("cuda", index, names[index])
        self._is_only_gpu, self.cores = len(names) == 1, machine.cores()
        try:
            self._open(index)
        except (DriverError, GpuMemoryError) as error:
            raise NoGpuError(
                f"{names[index]} cannot be opened: {error}. See with nvidia-smi whether another "
                "process holds it or has filled its memory. If a dozen or more share it, they may "
                "have used up its channels: set CUDA_DEVICE_MAX_CONNECTIONS=8 for them."
            ) from error
        self._dropped_graphs: list[int] = []
        self._toolkit_version = toolkit_version

    @cached_property
    def target(self) -> str:
        """All that its machine code depends on, besides the kernel. Slow."""
        return f"{self.compute_capability} {self._toolkit_version} {toolkit.code_generators()}"

    def _open(self, index: int) -> None:
        self.context = context = Context(index)
        with context.attached():
            self._numba_context = cuda.current_context()
        self.multiprocessors = context.attribute("MULTIPROCESSOR_COUNT")
        self._clock = Clock(context)
        lowest, highest = context.call(cu.cuCtxGetStreamPriorityRange)
        self.priorities = range(highest, lowest + 1)
        self.memory, self.pinned = DeviceMemory(context, highest), PinnedMemory(context)
        self._context_handle = int(context.handle)
        submitter = Submitter(cuda_driver(self._context_handle), self.cores)
        self._streams = CudaStreamPool(context, submitter, self.priorities)
        exports = CudaStream(context, submitter, 0)
        self.export_stream = exports.handle
        # The first host function makes the driver do a slow set-up. Trigger that here, off the
        # loop.
        exports.submit(records.command(records.NOTIFY, _NO_EVENTFD), False)

    def attached(self, *, for_our_calls: bool = False) -> AbstractContextManager[object]:
        return self.context.attached(relaxed=for_our_calls)

    def make_current(self) -> None:
        make_current(self._context_handle)

    def device_of(self, address: int) -> int | None:
        if self._is_only_gpu:
            return None
        ask, which = partial(self.context.call, cu.cuPointerGetAttribute), cu.CUpointer_attribute
        try:
            if ask(which.CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address) != _DEVICE_MEMORY:
                return None
            if ask(which.CU_POINTER_ATTRIBUTE_IS_MANAGED, address):
                return None
            return int(ask(which.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address))
        except DriverError:  # the driver has never heard of this memory
            return None

    def load_cubin(
        self, name: str, cubin: bytes, entry: str, cooperative: bool = False
    ) -> CudaFunction:
        """Exclusive."""
        return of_cubin(self.context, name, cubin, entry, cooperative)

    def load_function(self, name: str, handle: int, cooperative: bool) -> CudaFunction:
        """Another library's `CUfunction`, which the caller keeps alive. Exclusive."""
        return CudaFunction(self.context, name, cu.CUfunction(handle), cooperative)

    def load_kernel(self, handle: int) -> CudaFunction:
        """Likewise, a `CUkernel`."""
        kernel = cu.CUkernel(handle)
        name = self.context.call(cu.cuKernelGetName, kernel).decode()
        return of_kernel(self.context, name, kernel, False)

    def stream_pool(self) -> StreamPool:
        return self._streams

    def new_event(self, timing: bool) -> int:
        return self.context.new_event(timing)

    def record_on(self, event: int, stream: int, *, only_if_busy: bool = False) -> bool:
        with self.context.attached():
            # Even asking about a stream that is being captured would spoil the capture.
            if any(cu.cuStreamIsCapturing(stream)):
                return False
            if only_if_busy and cu.cuStreamQuery(stream)[0] != NOT_READY:
                return False
            return not cu.cuEventRecord(event, stream)[0]

    def has_reached(self, event: int) -> bool:
        with self.context.attached():
            return bool(cu.cuEventQuery(event)[0] != NOT_READY)

    def seconds_between(self, earlier: int, later: int) -> float:
        return self._clock.seconds_between(earlier, later)

    def read_clock(self, event: int) -> tuple[float, int]:
        return self._clock.read(event)

    def build_graph(self, work: bytes) -> BuiltGraph:
        self._destroy_dropped_graphs()
        return CudaGraph(self.context, work, self._dropped_graphs)

    def _destroy_dropped_graphs(self) -> None:
        while True:
            try:
                executable = self._dropped_graphs.pop()
            except IndexError:
                return
            self.context.call(cu.cuGraphExecDestroy, executable)

    def _numba_garbage(self) -> int:
        return len(getattr(self._numba_context.memory_manager, "deallocations", ()))

    def discard(self, foreign: list[object]) -> bool:
        # numba frees its arrays in batches, inside whichever destructor fills the batch.
        with self._numba_context.memory_manager.defer_cleanup():
            foreign.clear()
        return self._numba_garbage() > _NUMBA_BATCH

    def has_garbage(self) -> bool:
        return bool(self._dropped_graphs or self._numba_garbage())

    def tidy(self) -> None:
        self._destroy_dropped_graphs()
        self.context.check()
        if self._numba_garbage():
            self._numba_context.memory_manager.deallocations.clear()
