"""Queues served by threads. A queue has a thread only while it has work."""

from __future__ import annotations

import ctypes
import os
import threading
import time
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from trio.lowlevel import start_thread_soon

from ..interface import Copy, DeviceFault, Launch, Queue, QueueGroup, Shape

#: As deep as a CUDA stream. Where the driver would block, this fails, so that tests notice.
_DEPTH = 1020


class _Marker:
    __slots__ = ("passed", "time")

    def __init__(self) -> None:
        self.passed = False
        self.time = 0.0


class CpuQueues(QueueGroup):
    """A fault here ends one executor, not the process, so that tests can go on after it."""

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.stop = ctypes.c_int(0)
        self._fault: tuple[str, BaseException | None] | None = None

    def take(self) -> Queue:
        return CpuQueue(self)

    def give_back(self, queue: Queue) -> None:
        pass

    def inject_fault(self) -> None:
        self.fail("an illegal address, injected by a test", None)

    def fail(self, message: str, cause: BaseException | None) -> None:
        with self.changed:
            self._fault = self._fault or (message, cause)
            self.stop.value = 1
            self.changed.notify_all()

    def check(self) -> None:
        if self._fault is not None:
            raise DeviceFault(self._fault[0]) from self._fault[1]

    def pass_marker(self, marker: _Marker) -> None:
        with self.changed:
            marker.time, marker.passed = time.perf_counter(), True
            self.changed.notify_all()

    def wait_for(self, marker: _Marker) -> None:
        with self.changed:
            self.changed.wait_for(lambda: marker.passed or self._fault)


def _fill(target: int, pattern: bytes, repeats: int) -> None:
    memory = (ctypes.c_char * (len(pattern) * repeats)).from_address(target)
    np.frombuffer(memoryview(memory), f"<u{len(pattern)}")[:] = int.from_bytes(pattern, "little")


class CpuQueue(Queue):
    def __init__(self, group: CpuQueues) -> None:
        self._group = group
        self._lock = threading.Lock()
        self._work: deque[tuple[Callable[[], object], int]] = deque()
        self._depth = 0
        self._served = False

    def _put(self, work: Callable[[], object], places: int = 1) -> None:
        self._group.check()
        with self._lock:
            if self._depth + places > _DEPTH:
                raise RuntimeError("the queue is full: a GPU would block the event loop here")
            self._depth += places
            self._work.append((work, places))
            start, self._served = not self._served, True
        if start:
            start_thread_soon(self._serve, lambda result: None, "trio_gpu CPU queue")

    def _serve(self) -> None:
        group = self._group
        while True:
            with self._lock:
                if not self._work:
                    self._served = False
                    return
                work, places = self._work.popleft()
                self._depth -= places
            try:
                if not group.stop.value:
                    work()
            except Exception as error:
                group.fail(str(error), error.__cause__)

    def launch(self, kernel: Any, shape: Shape, parameters: bytes) -> None:
        self._put(partial(kernel.native.run, shape, parameters, self._group.stop))

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self._put(partial(ctypes.memmove, target, source, nbytes))

    def upload(self, target: int, pinned: int, nbytes: int) -> None:
        self.copy(target, pinned, nbytes)

    def download(self, pinned: int, source: int, nbytes: int) -> None:
        self.copy(pinned, source, nbytes)

    def fill(self, target: int, pattern: bytes, repeats: int) -> None:
        self._put(partial(_fill, target, pattern, repeats))

    def replay(self, graph: Any) -> None:
        self._put(partial(self._run_steps, graph))

    def _run_steps(self, steps: Any) -> None:
        stop = self._group.stop
        for step in steps:
            if stop.value:
                return
            if isinstance(step, Launch):
                kernel: Any = step.kernel
                kernel.native.run(step.shape, step.parameters, stop)
            elif isinstance(step, Copy):
                ctypes.memmove(*step)
            else:
                _fill(*step)

    def mark(self) -> _Marker:
        marker = _Marker()
        self._put(partial(self._group.pass_marker, marker), places=0)
        return marker

    def passed(self, marker: Any) -> bool:
        passed: bool = marker.passed
        self._group.check()
        return passed

    def recycle(self, marker: object) -> None:
        pass

    def follow(self, marker: Any) -> None:
        self._put(partial(self._group.wait_for, marker))

    def ring(self, eventfd: int) -> None:
        self._put(partial(os.eventfd_write, eventfd, 1))

    def stamp(self) -> Callable[[], float]:
        marker = self.mark()
        return lambda: marker.time

    def latch(self) -> Callable[[], None]:
        marker = _Marker()
        self.follow(marker)
        return partial(self._group.pass_marker, marker)

    def idle(self) -> bool:
        return not self._served

    def lead_stream(self, stream: int | None) -> None:
        self._group.wait_for(self.mark())
        self._group.check()

    def numba_stream(self) -> Any:
        raise RuntimeError(
            "the CPU device has no CUDA stream: use `await gpu.launch(kernel, ...)`, which works "
            "on every device"
        )
