"""Keeps event loops out of the driver while a worker thread makes an exclusive call.

Loading a module, pinning memory or freeing it holds a lock in the driver, often until every
running kernel has ended. A launch made meanwhile would freeze its loop for as long. So streams look
at `locked` just before they submit anything, and their tasks wait in Trio instead.
"""

from __future__ import annotations

import threading
from collections.abc import Callable


class DriverLock:
    """This is only a count. Several exclusive calls may run at once, and the driver orders them."""

    def __init__(self) -> None:
        self.locked = 0
        self._counting = threading.Lock()
        #: Called, from any thread, whenever an exclusive call ends.
        self.listeners: set[Callable[[], None]] = set()

    def acquire(self) -> None:
        with self._counting:
            self.locked += 1

    def release(self) -> None:
        with self._counting:
            self.locked -= 1
        for notify in self.listeners.copy():
            notify()
