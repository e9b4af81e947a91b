"""A CUDA stream as a queue.

The calls that every small job makes go straight to the driver. A call that fails has queued
nothing, so it is then repeated through `Context.call`, which finds out why.

While the queue is buffering, those calls go into an `Outbox` instead. Everything else that uses the
stream gets at it through `_stream()`, which sends the outbox first.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from cuda.bindings import driver as cu
from numba import cuda

from ..interface import Queue, QueueGroup, Shape
from .driver import NOT_READY, DriverError
from .submitter import DOWNLOAD, UPLOAD, Outbox, copy_record, launch_header

if TYPE_CHECKING:
    from .device import CudaDevice

#: Fewer records than this are queued in little more time than it takes to wake the thread.
_WORTH_A_THREAD = 32
_MEMSETS = {1: cu.cuMemsetD8Async, 2: cu.cuMemsetD16Async, 4: cu.cuMemsetD32Async}


class Parameters:
    """Room for a launch's parameters, and the table of pointers to them that the driver reads."""

    def __init__(self, nbytes: int) -> None:
        self.nbytes = nbytes
        self._slots = ctypes.create_string_buffer(nbytes + 8)
        first = ctypes.addressof(self._slots)
        self._table = (ctypes.c_uint64 * (nbytes // 8 + 1))(*range(first, first + nbytes + 8, 8))
        self.data = memoryview(self._slots).cast("B")
        self.table = ctypes.addressof(self._table)

    def wipe(self) -> None:
        ctypes.memset(self._slots, 0, self.nbytes)


class CudaQueue(Queue):
    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._context = device.context
        self._raw = device.context.new_stream()
        self._parameters = Parameters(0)
        self._numba_stream = None
        self.handle = int(self._raw)
        self._outbox = Outbox(device.submitter, self.handle)
        self._buffering = self._lent = False

    def _stream(self) -> Any:
        if self._buffering:
            self._outbox.send(wait=True)
        return self._raw

    def start_buffering(self) -> bool:
        self._buffering |= not self._lent
        return not self._lent

    def send(self, wait: bool) -> bool:
        if self._outbox.empty():
            return False
        self._outbox.send(wait)
        return True

    def stop_buffering(self) -> None:
        try:
            self._stream()
        finally:
            self._buffering = False

    def _note(self, record: bytes) -> None:
        records = self._outbox.records
        records.append(record)
        if self._lent or not len(records) % _WORTH_A_THREAD:
            self._outbox.send(wait=self._lent)

    def launch(self, kernel: Any, shape: Shape, parameters: bytes) -> None:
        nbytes = len(parameters)
        if self._buffering and kernel.proven:
            self._note(launch_header(kernel.proven, *shape, nbytes >> 3) + parameters)
            return
        room = self._parameters
        if nbytes > room.nbytes:
            room.wipe()
            room = self._parameters = Parameters(2 * nbytes)
        room.data[:nbytes] = parameters
        gx, gy, gz, bx, by, bz, shared = shape
        if (
            kernel.cooperative
            or cu.cuLaunchKernel(
                kernel.function, gx, gy, gz, bx, by, bz, shared, self._stream(), room.table, 0
            )[0]
        ):
            self._launch_checked(kernel, shape)
        elif not kernel.proven:
            kernel.proven = int(kernel.function)

    def launch_at_once(self, launches: Sequence[Any]) -> bool:
        if not self._buffering or self._lent:
            return False
        parts: list[bytes] = []
        for kernel, (gx, gy, gz, bx, by, bz, shared), parameters in launches:
            if not kernel.proven:
                return False
            slots = len(parameters) >> 3
            parts += launch_header(kernel.proven, gx, gy, gz, bx, by, bz, shared, slots), parameters
        self._outbox.records.append(b"".join(parts))
        return True

    def _launch_checked(self, kernel: Any, shape: Shape) -> None:
        args = kernel.function, *shape, self._stream(), self._parameters.table
        try:
            if kernel.cooperative:
                self._context.call(cu.cuLaunchCooperativeKernel, *args)
            else:
                self._context.call(cu.cuLaunchKernel, *args, 0)
        except DriverError as error:
            raise ValueError(
                f"the GPU cannot run {kernel.name} with grid {shape[:3]} and block {shape[3:6]} "
                f"({error.result.name}): use fewer blocks or threads"
            ) from None

    def launch_reporting(self, kernel: Any, shape: Shape, parameters: bytes, report: int) -> None:
        turns, status = self._device.report_turns, kernel.report_fields[0]
        with turns.lock:
            if (previous := turns.last_event.get(status)) is not None:
                self.follow(previous)
            self.fill(status, bytes(4), 1)
            self.launch(kernel, shape, parameters)
            for i, field in enumerate(kernel.report_fields):
                self.download(report + 4 * i, field, 4)
            turns.last_event[status] = self.mark()
            if previous is not None:
                self.recycle(previous)

    def upload(self, target: int, pinned: int, nbytes: int) -> None:
        if self._buffering:
            self._note(copy_record(UPLOAD, 3, target, pinned, nbytes))
        elif cu.cuMemcpyHtoDAsync(target, pinned, nbytes, self._raw)[0]:
            self._context.call(cu.cuMemcpyHtoDAsync, target, pinned, nbytes, self._stream())

    def download(self, pinned: int, source: int, nbytes: int) -> None:
        if self._buffering:
            self._note(copy_record(DOWNLOAD, 3, pinned, source, nbytes))
        elif cu.cuMemcpyDtoHAsync(pinned, source, nbytes, self._raw)[0]:
            self._context.call(cu.cuMemcpyDtoHAsync, pinned, source, nbytes, self._stream())

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self._context.call(cu.cuMemcpyAsync, target, source, nbytes, self._stream())

    def fill(self, target: int, pattern: bytes, repeats: int) -> None:
        value = int.from_bytes(pattern, "little")
        self._context.call(_MEMSETS[len(pattern)], target, value, repeats, self._stream())

    def replay(self, graph: Any) -> None:
        self._context.call(cu.cuGraphLaunch, graph.executable, self._stream())

    def mark(self) -> object:
        return self._context.record(self._stream())

    def passed(self, marker: object) -> bool:
        (result,) = cu.cuEventQuery(marker)
        if not result:
            return True
        if result != NOT_READY:
            self._context.check()
            raise DriverError("cuEventQuery", result)
        return False

    def recycle(self, marker: object) -> None:
        self._context.recycle(marker)

    def follow(self, marker: object) -> None:
        self._context.call(cu.cuStreamWaitEvent, self._stream(), marker, 0)

    def ring(self, eventfd: int) -> None:
        self._device.submitter.ring(self._stream(), eventfd)

    def stamp(self) -> Callable[[], float]:
        return self._device.clock.stamp(self._stream())

    def latch(self) -> Callable[[], None]:
        # The stream itself waits for a word of pinned memory, so no kernel has to be loaded.
        flag = self._device.take_flag()
        expected = (flag.value + 1) % 2**32
        at_least = cu.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_GEQ
        address = ctypes.addressof(flag)
        self._context.call(cu.cuStreamWaitValue32, self._stream(), address, expected, at_least)

        def release() -> None:
            flag.value = expected  # flags only count up, so the next user cannot undo this
            self._device.flags.append(flag)

        return release

    def idle(self) -> bool:
        return self._outbox.empty() and cu.cuStreamQuery(self._raw)[0] != NOT_READY

    def follow_stream(self, stream: int) -> bool:
        busy = bool(cu.cuStreamQuery(stream)[0])
        if busy:
            self._context.order(stream, self._stream())
        return busy

    def lead_stream(self, stream: int | None) -> None:
        self._context.order(self._stream(), stream)

    def lend(self) -> None:
        self._lent = True
        self._stream()

    def numba_stream(self) -> Any:
        self.lend()
        if self._numba_stream is None:
            self._numba_stream = cuda.external_stream(self.handle)
        return self._numba_stream

    def reset(self) -> None:
        self._buffering = self._lent = False
        self._outbox.fault = None
        self._parameters.wipe()  # they can be keys


class CudaQueues(QueueGroup):
    """The process's streams. A real fault reaches them all, so executors need no separate groups.

    Creating a stream now and then waits for every running kernel, so they are made in bulk.
    """

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._idle: list[CudaQueue] = []
        self.grow()

    def take(self) -> Queue | None:
        try:
            return self._idle.pop()
        except IndexError:
            return None

    def grow(self) -> None:
        try:
            self._idle += [CudaQueue(self._device) for _ in range(256)]
        except DriverError:
            self._device.context.check()
            raise

    def give_back(self, queue: Any) -> None:
        queue.reset()
        self._idle.append(queue)

    def check(self) -> None:
        self._device.context.check()

    def inject_fault(self) -> None:
        raise RuntimeError(
            "inject_fault needs the CPU device, because a real fault ends CUDA for the whole "
            "process: use open_gpu_executor('cpu')"
        )
