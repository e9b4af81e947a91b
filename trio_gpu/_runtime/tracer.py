"""Feeds a `Timeline`. Without one, none of this is on any path."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any, cast

from trio.lowlevel import current_task

from .._devices.interface import Kernel, Queue, Shape
from .._timeline.spans import Recording, Span

if TYPE_CHECKING:
    from .lane import Lane


class Tracer:
    def __init__(self, recording: Recording) -> None:
        self.recording = recording

    def timed(self, lane: Lane) -> Queue:
        return cast(Queue, _TimedQueue(lane, self.recording))

    def untimed(self, queue: Queue) -> Queue:
        return cast(_TimedQueue, queue).inner

    async def wait(self, context: str, waiting: Awaitable[object]) -> None:
        start, task = perf_counter(), current_task()
        try:
            await waiting
        finally:
            span = Span("wait", "wait", context, task.name, id(task), start, perf_counter())
            self.recording.add(span)

    def sync(self, context: str, start: float, waiters: int) -> None:
        label = f"sync for {waiters} task{'s' * (waiters != 1)}"
        self.recording.add(Span("sync", label, context, "", 0, start, perf_counter()))


class _TimedQueue:
    """Stamps the queue before and after each piece of work, and passes all else through."""

    def __init__(self, lane: Lane, recording: Recording) -> None:
        self.inner, self._lane, self._recording = lane.queue, lane, recording

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def _time(self, kind: Any, label: str, put: Callable[..., None], *args: object) -> None:
        lane, task, queued = self._lane, current_task(), perf_counter()
        name, number = task.name, id(task)
        start = self.inner.stamp()
        put(*args)
        end = self.inner.stamp()
        lane.add(2)
        add = self._recording.add
        add(Span("call", label, lane.name, name, number, queued, perf_counter()))
        lane.after.append(lambda: add(Span(kind, label, lane.name, name, number, start(), end())))

    def launch(self, kernel: Kernel, shape: Shape, parameters: bytes) -> None:
        self._time("kernel", kernel.name, self.inner.launch, kernel, shape, parameters)

    def launch_at_once(self, launches: object) -> bool:
        return False  # each is to be timed

    def launch_reporting(self, kernel: Kernel, *args: object) -> None:
        self._time("kernel", kernel.name, self.inner.launch_reporting, kernel, *args)

    def replay(self, graph: object) -> None:
        self._time("kernel", "graph", self.inner.replay, graph)

    def upload(self, target: int, source: int, nbytes: int) -> None:
        self._time("copy", f"upload {nbytes:,} B", self.inner.upload, target, source, nbytes)

    def download(self, target: int, source: int, nbytes: int) -> None:
        self._time("copy", f"download {nbytes:,} B", self.inner.download, target, source, nbytes)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self._time("copy", f"copy {nbytes:,} B", self.inner.copy, target, source, nbytes)

    def fill(self, target: int, pattern: bytes, repeats: int) -> None:
        label = f"fill {len(pattern) * repeats:,} B"
        self._time("copy", label, self.inner.fill, target, pattern, repeats)
