"""What a buffer's work can be made to wait for: a submission, a `Gate` or a test's `Hold`."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Protocol

from .commands import CommandBuffer, Submission
from .stream_state import StreamState

Callback = Callable[[], None]


class Dependency(Protocol):
    """Another stream's submission, a `Gate`, or a test's hold."""

    def wait_record(self, wake: Callback) -> bytes | None:
        """Records that wait for it, or b"" if none is needed.

        None means that there cannot be any yet. `wake` is then called, from any thread, once there
        can.
        """


class Gate:
    """Keeps a stream's later work in our own buffers until the host opens it."""

    def __init__(self) -> None:
        self._is_open = False
        self._wake: Callback | None = None

    def wait_record(self, wake: Callback) -> bytes | None:
        self._wake = wake
        return b"" if self._is_open else None

    def open(self) -> None:
        was_open, self._is_open = self._is_open, True
        if self._wake is not None and not was_open:
            self._wake()


class Timer(Protocol):
    """Feeds a timeline."""

    def bracket(self, record: bytes, callbacks: list[Callback], *, by_caller: bool) -> list[bytes]:
        """The record between two timestamps, which one more callback will read.

        `by_caller` is false for a shared copy, which no one task has asked for.
        """


class Hold:
    """A dependency that the test itself ends."""

    def __init__(self, record: bytes, release: Callback, open_holds: set[Hold]) -> None:
        self._record, self._release, self._open_holds = record, release, open_holds
        self.thread = threading.get_ident()
        open_holds.add(self)

    @property
    def active(self) -> bool:
        return self in self._open_holds

    def wait_record(self, wake: Callback) -> bytes:
        return self._record

    def end(self) -> bool:
        """Any thread may call this. Says whether it was the first to."""
        try:
            self._open_holds.remove(self)
        except KeyError:
            return False
        self._release()
        return True


def is_held(buffers: list[CommandBuffer], streams: set[StreamState]) -> bool:
    """Whether any of the buffers waits for an open hold, by way of any of the streams."""
    pending: list[Dependency] = [first for buffer in buffers for first in buffer.dependencies]
    seen: set[Dependency] = set()
    while pending:
        if (dependency := pending.pop()) in seen:
            continue
        seen.add(dependency)
        if isinstance(dependency, Hold) and dependency.active:
            return True
        if isinstance(dependency, Submission):
            for submissions in (list(stream.submissions) for stream in streams):
                if dependency in submissions:
                    earlier = (s.commands for s in submissions if s.number <= dependency.number)
                    pending += [first for b in earlier if b is not None for first in b.dependencies]
    return False
