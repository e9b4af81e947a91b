"""Keeps memory that other libraries have had out of the pools until their work on it has ended.

Once an array is exported, we cannot see which kernels use it. They may run on the default stream,
or on a stream of ours that the user has been given. So after the array is dropped, we reuse its
memory only when those streams have finished the work that they had by then.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Callable

from .._backends.interface import DeviceFault
from .._errors import GpuMemoryError
from .blocks import Block
from .driver_lock import DriverLock
from .events import Marker

#: Each marker adds an event to streams that may be stalled, so too many would fill their queues.
_MOST_MARKERS = 16


class DroppedExports:
    """Any thread may use it."""

    def __init__(self, mark: Callable[[], Marker], lock: DriverLock) -> None:
        self._mark, self._driver_lock = mark, lock
        self._releasing = threading.Lock()
        #: A destructor must not call the driver, so it only leaves its block here.
        self.unmarked: list[Block] = []
        self._marked: deque[tuple[Marker, list[Block]]] = deque()

    def blocks(self) -> list[Block]:
        # Read these first. Another thread may move a block from here to `_marked`, and we would
        # miss it in the other order.
        unmarked = self.unmarked.copy()
        return unmarked + [block for _, blocks in self._marked.copy() for block in blocks]

    def release(self) -> None:
        """Return to the pools every block that can no longer be in use. Quick."""
        if (self.unmarked or self._marked) and self._releasing.acquire(False):
            try:
                if not self._driver_lock.locked:
                    # Making an event can fail. The next call tries again, or meets the fault.
                    with contextlib.suppress(GpuMemoryError, DeviceFault):
                        self._release()
            finally:
                self._releasing.release()

    def _release(self) -> None:
        marked = self._marked
        while marked and marked[0][0].reached():
            marked.popleft()
        if self.unmarked and len(marked) < _MOST_MARKERS:
            blocks = self.unmarked.copy()
            if not (marker := self._mark()).reached():
                marked.append((marker, blocks))
            del self.unmarked[: len(blocks)]

    def quiesce(self) -> None:
        """Wait for any `release` under way. The caller's driver lock keeps new ones out."""
        with self._releasing:
            pass
