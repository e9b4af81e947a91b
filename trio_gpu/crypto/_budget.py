"""Makes concurrent calls take turns with the memory that a `memory_limit` leaves them.

A piece of work allocates several arrays, one after another. Left alone, many calls would each get
their first, together reach the limit, and fail for want of a second. So a piece first reserves all
that it will need.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary

import trio

from .. import _library

if TYPE_CHECKING:
    from .. import GpuContext


class Budget:
    """A semaphore for bytes. It serves in order of arrival, and yields only if it must wait."""

    def __init__(self, total: int) -> None:
        self.total = self._free = total
        self._waiting: deque[tuple[int, trio.Event]] = deque()

    async def reserve(self, nbytes: int) -> None:
        """`nbytes` is at most `total`."""
        granted = trio.Event()
        self._waiting.append((nbytes, granted))
        self.release(0)
        try:
            if not granted.is_set():
                await granted.wait()
        except BaseException:
            if granted.is_set():
                self.release(nbytes)
            else:
                granted.set()  # Taking it out of the middle of the queue would be slow.
                self.release(0)
            raise

    def release(self, nbytes: int) -> None:
        self._free += nbytes
        while self._waiting:
            wanted, granted = self._waiting[0]
            if not granted.is_set():
                if wanted > self._free:
                    return
                self._free -= wanted
                granted.set()
            self._waiting.popleft()


_budgets = WeakKeyDictionary[object, Budget]()


def budget_of(gpu: GpuContext) -> Budget | None:
    """Half of the executor's limit, if it has one. The rest is the caller's."""
    limit = _library.memory_limit(gpu)
    if limit is None:
        return None
    return _budgets.setdefault(_library.executor_of(gpu), Budget(limit // 2))
