"""Keeps event loops out of the driver while a worker thread makes an exclusive call.

Loading a module, pinning memory or freeing it holds a lock in the driver, often until every
running kernel has ended. A launch made meanwhile would freeze its loop for as long. So tasks look
at `closed` just before they queue anything, and wait in Trio instead.
"""

from __future__ import annotations

import threading
from collections.abc import Callable

import trio

from .loops import call_soon

#: A loop that does not answer by then is not running tasks, so it is not about to launch.
_ANSWER_TIME = 0.05


class Gate:
    def __init__(self) -> None:
        self.closed = 0
        self._lock = threading.Lock()
        #: For each executor: what to call, from any thread, when the gate opens; and its loop.
        self.listeners: dict[Callable[[], None], trio.lowlevel.TrioToken] = {}

    def close(self) -> None:
        with self._lock:
            self.closed += 1

    def wait_until_seen(self, closer: trio.lowlevel.TrioToken) -> None:
        """A task on another loop may have looked just before it closed: let it finish its step."""
        for token in set(self.listeners.copy().values()) - {closer}:
            seen = threading.Event()
            if call_soon(token, seen.set):
                seen.wait(_ANSWER_TIME)

    def open(self) -> None:
        with self._lock:
            self.closed -= 1
        for notify in self.listeners.copy():
            notify()
