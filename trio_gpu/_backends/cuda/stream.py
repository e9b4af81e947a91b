"""CUDA's streams, and the process's pool of them."""

from __future__ import annotations

import ctypes
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from cuda.bindings import driver as cu
from numba import cuda

from ..._errors import GpuMemoryError
from ..._native.queues import Submitter
from .. import records
from ..interface import BackendStream, DeviceFault, Refusal, StreamPool
from .driver import OUT_OF_MEMORY, Context

_MOST_HOLDS = 4096
#: How many streams are made at a time, of the default priority and of each other. Each takes
#: about half a MiB of device memory.
_ORDINARY_STREAMS, _URGENT_STREAMS = 256, 16
#: This many contexts can give out `gpu.stream` without waiting for running kernels.
_BLOCKING_STREAMS = 64


class CudaStream(BackendStream):
    handle: int

    def __init__(self, context: Context, submitter: Submitter, priority: int) -> None:
        self._context, self.priority = context, priority
        event, self._export_event = context.new_event(False), context.new_event(False)
        #: CUDA cannot change a stream's kind, so `become_blocking` moves the work to a second one.
        self.handle = self._non_blocking = context.new_stream(priority)
        self._blocking = 0
        super().__init__(submitter, self.handle, event)
        self._exporting = threading.Lock()
        self._numba_stream = None

    def explain(self, result: int, *, is_refusal: bool) -> NoReturn:
        self._context.check()
        reason = cu.CUresult(result).name
        if is_refusal:
            raise Refusal(reason, out_of_memory=result == OUT_OF_MEMORY)
        if self.has_lost_records:
            raise DeviceFault(f"queued work was refused with {reason}")
        raise DeviceFault(f"the driver will not say whether work has ended: {reason}")

    def precede(self, stream: int | None) -> None:
        self.flush()
        with self._exporting:  # the wait takes its own copy of the event's state
            self._context.call(cu.cuEventRecord, self._export_event, self.handle)
            self._context.call(cu.cuStreamWaitEvent, stream, self._export_event, 0)

    def become_blocking(self) -> None:
        if not self._blocking:
            self._blocking = self._context.new_blocking_stream(self.priority)
            with self._context.attached():
                self._numba_stream = cuda.external_stream(self._blocking)
        if self.handle != self._blocking:
            # Make the new stream wait now for what the driver already has, so that a launch by hand
            # follows it. Our own records move over after any large copy that is still being sent.
            self.precede(self._blocking)
            self._move(self.handle, self._blocking)
            self.handle = self._blocking

    def numba_stream(self) -> Any:
        return self._numba_stream

    def reset(self) -> None:
        """Prepare this idle stream for the next context that takes it."""
        self.handle = self._non_blocking
        self._renew(self.handle)


class CudaStreamPool(StreamPool):
    """The process's streams. A real fault reaches them all, so executors need no separate pools.

    Creating a stream now and then waits for every running kernel, so they are made in bulk.
    """

    def __init__(self, context: Context, submitter: Submitter, priorities: range) -> None:
        self._context, self._submitter = context, submitter
        self._idle: dict[int, list[CudaStream]] = {priority: [] for priority in priorities}
        for priority in reversed(priorities):
            self.grow(priority)
        context.keep_room_for_streams(_BLOCKING_STREAMS)
        flags = int(context.call(cu.cuMemHostAlloc, 4 * _MOST_HOLDS, cu.CU_MEMHOSTALLOC_DEVICEMAP))
        ctypes.memset(flags, 0, 4 * _MOST_HOLDS)
        self._flags = [ctypes.c_uint32.from_address(flags + 4 * i) for i in range(_MOST_HOLDS)]

    def take(self, priority: int) -> BackendStream | None:
        try:
            return self._idle[priority].pop()
        except IndexError:
            return None

    def grow(self, priority: int) -> None:
        for made in range(_URGENT_STREAMS if priority else _ORDINARY_STREAMS):
            try:
                self._idle[priority].append(CudaStream(self._context, self._submitter, priority))
            except GpuMemoryError:
                if not made:
                    raise
                return

    def give_back(self, stream: Any) -> None:
        stream.reset()
        self._idle[stream.priority].append(stream)

    def check(self) -> None:
        self._context.check()

    def new_hold(self) -> tuple[bytes, Callable[[], None]]:
        # The stream itself waits for a word of pinned memory, so no kernel has to be loaded.
        try:
            flag = self._flags.pop()
        except IndexError:
            raise RuntimeError(f"at most {_MOST_HOLDS} holds can be open at once") from None
        expected = (flag.value + 1) % 2**32

        def release() -> None:
            flag.value = expected  # flags only count up, so the next user cannot undo this
            self._flags.append(flag)

        return records.command(records.WAIT_VALUE, ctypes.addressof(flag), expected), release

    def inject_fault(self) -> None:
        raise RuntimeError(
            "inject_fault needs the CPU device, because a real fault ends CUDA for the whole "
            "process: use open_gpu_executor('cpu')"
        )
