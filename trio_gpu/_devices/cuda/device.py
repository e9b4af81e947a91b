"""One GPU."""

from __future__ import annotations

import ctypes
from collections.abc import Hashable, Sequence
from typing import Any

from cuda.bindings import driver as cu
from numba import cuda

from ..._errors import NoGpuError
from .. import host_memory
from ..interface import Device, DeviceInfo, Kernel, Memory, QueueGroup, Step
from . import driver, toolkit
from .clock import Clock
from .driver import Context, DriverError
from .graphs import CudaGraph
from .kernels import ReportTurns, compile_kernel
from .queue import CudaQueues
from .submitter import Submitter

_FLAGS = 4096
_NUMBA_BATCH = 10
_OUT_OF_MEMORY = cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY


class _DriverMemory(Memory):
    def __init__(self, context: Context, *, pinned: bool) -> None:
        self._context = context
        self.exclusive = self._pinned = pinned
        self.capacity = host_memory.capacity() if pinned else context.call(cu.cuMemGetInfo)[1]

    def allocate(self, nbytes: int) -> int | None:
        try:
            if self._pinned:
                flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
                return int(self._context.call(cu.cuMemHostAlloc, nbytes, flags))
            return int(self._context.call(cu.cuMemAlloc, nbytes))
        except DriverError as error:
            if error.result == _OUT_OF_MEMORY:
                return None
            raise

    def free(self, address: int) -> None:
        self._context.call(cu.cuMemFreeHost if self._pinned else cu.cuMemFree, address)


class CudaDevice(Device):
    # Waking from sleep takes some 0.3 ms.
    poll_time = 1.5e-3

    def __init__(self, index: int) -> None:
        names = driver.device_names()
        if index >= len(names):
            raise NoGpuError(
                f"there is no cuda:{index}: this process sees {len(names)} GPU(s), counted from 0"
            )
        toolkit_version = toolkit.version(driver.version()[0])
        self.info = DeviceInfo("cuda", index, names[index])
        try:
            self.context = context = Context(index)
            self._numba_context = cuda.current_context()
            self.memory = _DriverMemory(context, pinned=False)
            self.pinned = _DriverMemory(context, pinned=True)
            self.clock = Clock(context)
            self.submitter = Submitter(context)
            # The driver sets host functions up at the first of them, which should not be on a loop.
            self.submitter.ring(context.spare_stream, -1)
            self._queues = CudaQueues(self)
            flags = int(context.call(cu.cuMemHostAlloc, 4 * _FLAGS, cu.CU_MEMHOSTALLOC_DEVICEMAP))
        except DriverError as error:
            raise NoGpuError(
                f"{names[index]} cannot be opened: {error}. See with nvidia-smi whether another "
                "process holds it or has filled its memory. If a dozen or more share it, they may "
                "have used up its channels: set CUDA_DEVICE_MAX_CONNECTIONS=8 for them."
            ) from error
        ctypes.memset(flags, 0, 4 * _FLAGS)
        self.flags = [ctypes.c_uint32.from_address(flags + 4 * i) for i in range(_FLAGS)]
        self.multiprocessors = context.attribute("MULTIPROCESSOR_COUNT")
        self.export_stream = int(context.new_stream())
        self.report_turns = ReportTurns()
        self._dropped_graphs: list[Any] = []
        self._target = f"{self._numba_context.device.compute_capability} {toolkit_version}"

    def attach(self) -> None:
        self.context.attach()

    def queues(self) -> QueueGroup:
        return self._queues

    def take_flag(self) -> ctypes.c_uint32:
        try:
            return self.flags.pop()
        except IndexError:
            raise RuntimeError(f"at most {_FLAGS} holds can be open at once") from None

    def compile(self, kernel: Any, kinds: Sequence[Hashable]) -> Kernel:
        return compile_kernel(self.context, kernel, kinds, self._target)

    def build_graph(self, steps: Sequence[Step]) -> object:
        self._destroy_dropped_graphs()
        return CudaGraph(self.context, steps, self._dropped_graphs)

    def _destroy_dropped_graphs(self) -> None:
        while True:
            try:
                executable = self._dropped_graphs.pop()
            except IndexError:
                return
            self.context.call(cu.cuGraphExecDestroy, executable)

    def discard(self, foreign: list[object]) -> bool:
        # numba frees its arrays in batches, inside whichever destructor fills the batch.
        pending = self._numba_context.memory_manager
        with pending.defer_cleanup():
            foreign.clear()
        return len(getattr(pending, "deallocations", ())) > _NUMBA_BATCH

    def tidy(self) -> None:
        self._destroy_dropped_graphs()
        self.context.check()
        if pending := getattr(self._numba_context.memory_manager, "deallocations", None):
            pending.clear()
