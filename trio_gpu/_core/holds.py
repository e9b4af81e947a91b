"""What `testing.hold` puts in a stream, and which work is stopped by it."""

from __future__ import annotations

import threading

from .commands import CommandBuffer
from .dependencies import Callback, Dependency
from .stream_state import StreamState
from .submission import Submission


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
