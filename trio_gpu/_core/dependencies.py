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
        """Return the records that make a stream wait for it, or b"" if none are needed.

        None means that the stream cannot wait for it yet, so the work must stay in our buffers.
        `wake` is called, from any thread, when it is time to ask again.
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
    """Times each record of a buffer, for a timeline."""

    def bracket(self, record: bytes, callbacks: list[Callback], *, by_caller: bool) -> list[bytes]:
        """Return the record between two timing events, and add a callback that reads them.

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
        """Release the hold, from any thread. Returns False if it had been released already."""
        try:
            self._open_holds.remove(self)
        except KeyError:
            return False
        self._release()
        return True


def is_held(buffers: list[CommandBuffer], streams: set[StreamState]) -> bool:
    """Whether any buffer waits for an open hold, directly or through work on one of `streams`."""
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
