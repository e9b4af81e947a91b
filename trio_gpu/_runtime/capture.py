"""Capturing a graph: ops go into a buffer as they would on a stream, but it is never submitted."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NoReturn

import trio

from .._core.commands import CommandBuffer
from .queueing import Op, Operand, OpQueue, Result
from .resources import Counters
from .stream import Stream

_NEEDS_STAGING = "a copy from ordinary host memory, or a debug=True kernel on a GPU,"


def refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"{what} cannot be captured: a graph holds launches, allocations, fills and copies "
        "between device or pinned memory. Do it before the capture, or after the replay."
    )


def as_stream(queue: OpQueue) -> Stream:
    """Return the queue as a `Stream`, for a copy through staging. A capture refuses those."""
    if not isinstance(queue, Stream):
        refuse(_NEEDS_STAGING)
    return queue


class _CapturingCalls:
    """A capture's `NowaitCalls`. Nothing goes to the driver, so there is always room."""

    def __init__(self, capture: Capture, parent: OpQueue) -> None:
        self._capture, self._parent = capture, parent

    def check(self) -> None:
        self._parent.check()
        if self._capture.closed:
            raise trio.ClosedResourceError("this recorder was closed when its capture ended")

    def announce(self) -> None:
        pass

    def enqueue_nowait(
        self, op: Op[Operand, Result], operand: Operand, _: bool = False, /
    ) -> Result:
        self.check()
        return op(self._capture, self._capture.buffer, operand)

    enqueue_now = enqueue_nowait

    def add_first_launch(self, buffer: CommandBuffer, record: bytes, /) -> bool:
        buffer.add(record)
        return False


class Capture(OpQueue):
    def __init__(self, parent: OpQueue) -> None:
        # A capture has counters of its own, because its launches do not run yet.
        super().__init__(parent.resources, parent.name, Counters())
        self._use(_CapturingCalls(self, parent))
        self._parent = parent
        self.buffer = CommandBuffer()
        #: The streams that made the other libraries' arrays among its arguments.
        self.producers: set[int] = set()
        self.closed = False

    @property
    def handle(self) -> None:
        return None

    @property
    def staging(self) -> NoReturn:
        refuse(_NEEDS_STAGING)

    async def stage(self, nbytes: int) -> NoReturn:
        refuse(_NEEDS_STAGING)

    def synchronize(self) -> NoReturn:
        refuse("a call that waits")

    async def enqueue(
        self, op: Op[Operand, Result], operand: Operand, awaited: bool = False
    ) -> Result:
        return self.enqueue_nowait(op, operand)

    async def wait_until_unlocked(self) -> None:
        await self._parent.wait_until_unlocked()

    def add_stream_wait(self, buffer: CommandBuffer, stream: int | None) -> None:
        if stream is not None:
            self.producers.add(stream)

    def numba_stream(self) -> int:
        return 0

    def retained_on_device(self) -> Iterator[object]:
        yield from self.buffer.retained
        yield from super().retained_on_device()

    def close(self) -> CommandBuffer:
        """Hands over what was captured."""
        self.closed = True
        buffer, self.buffer = self.buffer, CommandBuffer()
        return buffer
