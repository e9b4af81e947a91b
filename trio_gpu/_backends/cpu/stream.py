"""Streams served by threads. A stream has a thread only while it has work."""

from __future__ import annotations

import ctypes
import itertools
import os
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import numpy as np

from ..._native.drivers import python_driver
from ..._native.queues import Submitter
from .. import records
from ..interface import BackendStream, DeviceFault, StartThread, StreamPool
from ..records import Command, Launch
from .native import NativeKernel

#: About as many operations as a CUDA stream holds. Beyond it the driver would block, but we raise
#: instead, so that tests notice.
_DEPTH = 1020
#: As CUDA numbers them.
_NOT_READY, _ILLEGAL_ADDRESS = 600, 700
_LOST = "it waited for an event of another executor, which has failed"


class _Point:
    """A place in a stream. As in CUDA, recording an event again makes it stand for a new one."""

    __slots__ = ("__weakref__", "lost", "reached", "time")

    def __init__(self) -> None:
        self.reached = False
        #: Whether a fault has kept the stream from ever getting here.
        self.lost = False
        self.time = 0.0


class Handles:
    """The CPU device's driver: it maps the handles in records to streams, functions and events."""

    def __init__(self, cores: int) -> None:
        self.submitter = Submitter(python_driver(self), cores)
        #: Every stream, and those that no context has.
        self.streams: dict[int, CpuStream] = {}
        self.idle_streams: list[CpuStream] = []
        self.new = itertools.count(1).__next__
        self.functions: dict[int, NativeKernel] = {}
        self.events: dict[int, _Point] = {}
        self.graphs = weakref.WeakValueDictionary[int, "CpuGraph"]()
        self.holds = weakref.WeakValueDictionary[int, _Point]()
        #: Notified when any point is reached or lost, and at any fault.
        self.changed = threading.Condition()

    def add_function(self, code: NativeKernel) -> int:
        handle = self.new()
        self.functions[handle] = code
        return handle

    def submit(self, stream: int, record: bytes) -> int:
        return self.streams[stream].execute(record)

    def query(self, stream: int, event: int) -> int:
        return self.streams[stream].progress(event)

    def new_event(self) -> int:
        return self.new()


class CpuGraph:
    def __init__(self, handles: Handles, work: bytes) -> None:
        self.handle = handles.new()
        self.records = tuple(records.decode(work))
        handles.graphs[self.handle] = self


class CpuStreamPool(StreamPool):
    """A fault here ends one executor, not the process, so that tests can go on after it."""

    def __init__(self, handles: Handles, start_thread: StartThread) -> None:
        self.handles, self.start_thread = handles, start_thread
        #: Running kernels look at this, and end early after a fault.
        self.stop = ctypes.c_int(0)
        self._fault: tuple[str, BaseException | None] | None = None

    def take(self, priority: int) -> BackendStream:
        try:
            stream = self.handles.idle_streams.pop()
        except IndexError:
            return CpuStream(self)
        stream.move_to(self)
        return stream

    def give_back(self, stream: Any) -> None:
        self.handles.idle_streams.append(stream)

    def new_hold(self) -> tuple[bytes, Callable[[], None]]:
        handle, point = self.handles.new(), _Point()
        self.handles.holds[handle] = point
        return records.command(records.WAIT_VALUE, handle), partial(self.reach, point)

    def inject_fault(self) -> None:
        self.fail("an illegal address, injected by a test", None)

    def fail(self, message: str, cause: BaseException | None) -> None:
        with self.handles.changed:
            self._fault = self._fault or (message, cause)
            self.stop.value = 1
            self.handles.changed.notify_all()

    def check(self) -> None:
        if self._fault is not None:
            raise DeviceFault(self._fault[0]) from self._fault[1]

    def reach(self, point: _Point) -> None:
        with self.handles.changed:
            point.time = time.perf_counter()
            point.lost, point.reached = self._fault is not None, True
            self.handles.changed.notify_all()

    def wait_for(self, point: _Point) -> None:
        with self.handles.changed:
            self.handles.changed.wait_for(lambda: point.reached or self._fault)
        if point.lost:
            self.fail(_LOST, None)


def _fill(target: int, value: int, repeats: int, width: int) -> None:
    memory = (ctypes.c_char * (width * repeats)).from_address(target)
    np.frombuffer(memoryview(memory), f"<u{width}")[:] = value


class CpuStream(BackendStream):
    def __init__(self, pool: CpuStreamPool) -> None:
        self._pool, self._handles = pool, pool.handles
        self._lock = threading.Lock()
        self._work: deque[Callable[[], object]] = deque()
        self._served = False
        self._number = self._handles.new()
        self._handles.streams[self._number] = self
        super().__init__(self._handles.submitter, self._number, 0)

    def move_to(self, pool: CpuStreamPool) -> None:
        """Give this idle stream to another executor.

        We reuse streams because their native queues are never freed.
        """
        self._pool = pool
        self._renew(self._number)

    def submit(self, work: bytes, background: bool) -> int:
        self._pool.check()
        return super().submit(work, background)

    def execute(self, record: bytes) -> int:
        """Queue one record, even after a fault, so that streams waiting on our events wake up."""
        try:
            self._put(self._action(*records.decode(record)))
        except Exception as error:
            self._pool.fail(str(error), error)
            return _ILLEGAL_ADDRESS
        return 0

    def progress(self, event: int) -> int:
        ended = self._handles.events[event].reached if event else not self._served
        if self._pool.stop.value and (event or ended):
            return _ILLEGAL_ADDRESS
        return 0 if ended else _NOT_READY

    def explain(self, result: int, *, is_refusal: bool) -> NoReturn:
        self._pool.check()
        raise DeviceFault(_LOST)

    def block_until_room(self) -> None:
        self.flush()
        while len(self._work) > _DEPTH // 2:
            time.sleep(1e-4)

    def _action(self, record: Launch | Command) -> Callable[[], object]:
        """Handles are looked up now, as the driver would, and the work is done later."""
        pool, handles = self._pool, self._handles
        if isinstance(record, Launch):
            grid, block, shared_bytes = record.config
            run, shape = handles.functions[record.function].run, (*grid, *block, shared_bytes)
            return partial(self._unless_failed, run, shape, record.parameters, pool.stop)
        handle = record.operands[0]
        match record.kind:
            case records.UPLOAD | records.DOWNLOAD | records.COPY:
                return partial(self._unless_failed, ctypes.memmove, *record.operands[:3])
            case records.FILL:
                return partial(self._unless_failed, _fill, *record.operands)
            case records.GRAPH:
                return partial(self._replay, handles.graphs[handle])
            case records.RECORD_EVENT:
                point = handles.events[handle] = _Point()
                return partial(pool.reach, point)
            case records.WAIT_EVENT:
                return partial(pool.wait_for, handles.events[handle])
            case records.WAIT_VALUE:
                hold = handles.holds.get(handle)  # gone, if it has been released and dropped
                return (lambda: None) if hold is None else partial(pool.wait_for, hold)
            case records.NOTIFY:
                return partial(self._unless_failed, os.eventfd_write, handle, 1)
        raise NotImplementedError(f"the CPU device has no record of kind {record.kind}")

    def _unless_failed(self, work: Callable[..., object], *args: object) -> None:
        try:
            if not self._pool.stop.value:
                work(*args)
        except Exception as error:
            self._pool.fail(str(error), error.__cause__)

    def _replay(self, graph: CpuGraph) -> None:
        for record in graph.records:
            self._action(record)()

    def _put(self, action: Callable[[], object]) -> None:
        with self._lock:
            if len(self._work) >= _DEPTH:
                raise RuntimeError("the stream is full: a GPU would block the event loop here")
            self._work.append(action)
            start, self._served = not self._served, True
        if start:
            self._pool.start_thread(self._serve, "trio_gpu CPU stream")

    def _serve(self) -> None:
        while True:
            with self._lock:
                if not self._work:
                    self._served = False
                    return
                action = self._work.popleft()
            action()

    def wait_record(self) -> bytes:
        event = self._handles.new()
        receipt = self.post(records.command(records.RECORD_EVENT, event))
        return self.wait_until_submitted(receipt) + records.command(records.WAIT_EVENT, event)

    def precede(self, stream: int | None) -> None:
        point = _Point()
        self.flush()
        self._put(partial(self._pool.reach, point))
        self._pool.wait_for(point)
        self._pool.check()

    def numba_stream(self) -> Any:
        raise RuntimeError(
            "the CPU device has no CUDA stream: use `await gpu.launch(kernel, ...)`, which works "
            "on every device"
        )
