"""Feeds a `Timeline`. Without one, none of this is on any path."""

from __future__ import annotations

import contextlib
from collections.abc import Awaitable, Iterator
from time import perf_counter
from typing import Literal

from trio.lowlevel import RunVar, Task

from .._backends import records
from .._core.dependencies import Callback
from .._core.device_state import DeviceState
from .._errors import GpuMemoryError
from .._timeline.spans import Recording, Span
from .bridge import Bridge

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


class StreamTimer:
    """Puts a timing event before and after each piece of one stream's work."""

    def __init__(self, tracer: Tracer, device: DeviceState, context: str) -> None:
        self._add, self._device, self._context = tracer.recording.add, device, context
        self._bridge = tracer.bridge
        #: The task that last asked for work. A copy that tasks share is shown as that one's.
        self._task = "", 0
        self._waiting_task: Task | None = None

    def attribute_to(self, task: Task | None) -> None:
        """Until this is called with None, work is queued on behalf of a task that waits."""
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
                Span(kind, label, self._context, *owner, *map(self._read, (start, end)))
            )
        )
        stamp = records.RECORD_EVENT
        return [records.command(stamp, start), record, records.command(stamp, end)]

    def _read(self, event: int) -> float:
        moment, spare = self._device.backend.read_clock(event)
        self._device.timing_events.give_back(spare)
        return moment

    def _describe(self, record: bytes) -> tuple[Literal["kernel", "copy"], str]:
        (work,) = records.decode(record)
        if isinstance(work, records.Launch):
            return "kernel", self._device.function_names[work.function]
        if work.kind == records.GRAPH:
            return "kernel", "graph"
        if work.kind == records.FILL:
            return "copy", f"fill {work.operands[2] * work.operands[3]:,} B"
        return "copy", f"{_COPIES[work.kind]} {work.operands[2]:,} B"
