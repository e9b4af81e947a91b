"""Feeds a `Timeline`. Without one, none of this is on any path."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from time import perf_counter
from typing import Literal, TypeVar

from trio.lowlevel import RunVar, Task

from .._backends import records
from .._backends.interface import DeviceFault
from .._core.dependencies import Callback
from .._core.device_state import DeviceState
from .._errors import GpuMemoryError
from .._timeline.spans import Recording, Span
from .bridge import Bridge

T = TypeVar("T")
_COPIES = {
    records.UPLOAD: "upload",
    records.HOST_UPLOAD: "upload",
    records.DOWNLOAD: "download",
    records.HOST_DOWNLOAD: "download",
    records.COPY: "copy",
}


#: The recordings of this run's open executors.
_recordings = RunVar[tuple[Recording, ...]]("trio_gpu timelines", ())


def note_batch(label: str, start: float, end: float) -> None:
    """A batcher has no executor, so its batches are shown in every timeline that is recording."""
    for recording in dict.fromkeys(_recordings.get()):
        recording.add(Span("batch", label, "batches", "", 0, start, end))


class Tracer:
    def __init__(self, recording: Recording) -> None:
        self.recording, self.bridge = recording, Bridge.current()

    @contextlib.contextmanager
    def showing_batches(self) -> Iterator[None]:
        _recordings.set((*_recordings.get(), self.recording))
        try:
            yield
        finally:
            others = list(_recordings.get())
            others.remove(self.recording)
            _recordings.set(tuple(others))

    async def wait(self, context: str, waiting: Awaitable[None]) -> None:
        start, task = perf_counter(), self.bridge.caller()
        try:
            await waiting
        finally:
            span = Span("wait", "wait", context, *task, start, perf_counter())
            self.recording.add(span)

    def sync(self, context: str, start: float, waiters: int) -> None:
        label = f"sync for {waiters} task{'s' * (waiters != 1)}"
        self.recording.add(Span("sync", label, context, "", 0, start, perf_counter()))


def _read(device: DeviceState, start: int, end: int) -> tuple[float, float]:
    """Return the times of two events that have been reached, and give the events back for reuse."""
    (first, spare), (second, another) = map(device.backend.read_clock, (start, end))
    device.timing_events.give_back(spare)
    device.timing_events.give_back(another)
    return first, second


class FunctionTimer:
    """Times the function of one `run_sync`, and the work that it queues on its library's stream."""

    def __init__(self, tracer: Tracer, device: DeviceState, context: str, name: str) -> None:
        self._add, self._device = tracer.recording.add, device
        self._what = name, context, *tracer.bridge.caller()
        self._times: list[float] = []
        self._events: list[int] = []

    def timing(self, fn: Callable[..., T], stream: int | None) -> Callable[..., T]:
        """Wrap `fn` so that it is timed on its own thread.

        A `stream` of None is the default one.
        """

        def timed(*args: object) -> T:
            self._stamp(stream)
            try:
                return fn(*args)
            finally:
                self._stamp(stream)

        return timed

    def _stamp(self, stream: int | None) -> None:
        backend, events = self._device.backend, self._device.timing_events
        if (stream := stream or backend.default_stream) is not None:
            with contextlib.suppress(GpuMemoryError, DeviceFault):
                if backend.record_on(event := events.take(), stream):
                    self._events.append(event)
                else:
                    events.give_back(event)
        self._times.append(perf_counter())

    def finish(self, callbacks: list[Callback] | None) -> None:
        """Add the spans. If the device may still be at work, its span is left to `callbacks`."""
        if len(self._times) == 2:
            self._add(Span("function", *self._what, self._times[0], self._times[1]))
            if self._device.backend.default_stream is None:  # the host is the device
                self._add(Span("kernel", *self._what, self._times[0], self._times[1]))
        if len(self._events) == 2:
            if callbacks is None:
                self._add_device_span()
            else:
                callbacks.append(self._add_device_span)

    def _add_device_span(self) -> None:
        # The event may still be pending, because we do not wait for a stream that is being
        # captured.
        if self._device.backend.has_reached(self._events[1]):
            with contextlib.suppress(DeviceFault):
                self._add(Span("kernel", *self._what, *_read(self._device, *self._events)))


class StreamTimer:
    """Puts a timing event before and after each piece of one stream's work."""

    def __init__(self, tracer: Tracer, device: DeviceState, context: str) -> None:
        self._add, self._device, self._context = tracer.recording.add, device, context
        self._bridge = tracer.bridge
        #: The task that last asked for work. A copy that tasks share is shown as that one's.
        self._task = "", 0
        self._waiting_task: Task | None = None

    def attribute_to(self, task: Task | None) -> None:
        """Credit new work to `task`, whose op is being run from the line. None ends that."""
        self._waiting_task = task

    def bracket(self, record: bytes, callbacks: list[Callback], *, by_caller: bool) -> list[bytes]:
        asked, events = perf_counter(), self._device.timing_events
        try:
            start, end = events.take(), events.take()
        except GpuMemoryError:
            return [record]
        kind, label = self._describe(record)
        if by_caller:
            self._task = self._bridge.caller(self._waiting_task)
            self._add(Span("call", label, self._context, *self._task, asked, perf_counter()))
        owner = self._task
        callbacks.append(
            lambda: self._add(
                Span(kind, label, self._context, *owner, *_read(self._device, start, end))
            )
        )
        stamp = records.RECORD_EVENT
        return [records.command(stamp, start), record, records.command(stamp, end)]

    def _describe(self, record: bytes) -> tuple[Literal["kernel", "copy"], str]:
        (work,) = records.decode(record)
        if isinstance(work, records.Launch):
            return "kernel", self._device.function_names[work.function]
        if work.kind == records.GRAPH:
            return "kernel", "graph"
        if work.kind == records.FILL:
            return "copy", f"fill {work.operands[2] * work.operands[3]:,} B"
        return "copy", f"{_COPIES[work.kind]} {work.operands[2]:,} B"
