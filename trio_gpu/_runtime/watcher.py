"""Tells executors when a long-awaited marker is passed.

A thread blocked in the driver can watch only one marker, and cannot be called off. This one thread
looks at every marker instead, ever more rarely, so that the delay stays a small share of the wait.

A queue can also ring the `bell` just behind a marker, which wakes the thread at once. That marker
then needs looking at only in case of a fault, after which no bell rings.
"""

from __future__ import annotations

import os
import select
import threading
import time
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from trio.lowlevel import start_thread_soon

from .._devices.interface import Queue

K = TypeVar("K")

_SHARE_OF_WAIT = 1 / 20
_SHORTEST_PAUSE = 5e-5
_LONGEST_PAUSE = 5e-3
_PAUSE_WITH_BELL = 50e-3


class Watch(NamedTuple):
    queue: Queue
    marker: object
    #: When the wait began, and when to report even if it is not over.
    since: float
    alarm: float
    has_bell: bool

    def is_over(self, now: float) -> bool:
        try:
            return now >= self.alarm or self.queue.passed(self.marker)
        except Exception:
            return True  # the background task will meet the same error

    def pause(self, now: float) -> float:
        if self.has_bell:
            return min(_PAUSE_WITH_BELL, self.alarm - now)
        return min((now - self.since) * _SHARE_OF_WAIT, _LONGEST_PAUSE, self.alarm - now)


class Watcher(Generic[K]):
    def __init__(self, attach: Callable[[], None], report: Callable[[K], None]) -> None:
        self._attach, self._report = attach, report
        #: Never closed: a queue may ring it after its executor has gone.
        self.bell = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._listener = select.poll()
        self._listener.register(self.bell, select.POLLIN)
        self._lock = threading.Lock()
        self._watched: dict[K, Watch] = {}
        self._running = False

    def watch(self, key: K, watch: Watch) -> None:
        """Report the key once, from another thread, when the watch is over."""
        with self._lock:
            if self._watched.get(key) == watch:
                return
            self._watched[key] = watch
            if not self._running:
                start_thread_soon(self._run, lambda result: None, "trio_gpu watcher")
                self._running = True
                return
        os.eventfd_write(self.bell, 1)

    def forget(self, key: K) -> None:
        if key in self._watched:
            with self._lock:
                self._watched.pop(key, None)
            if not self._watched:
                os.eventfd_write(self.bell, 1)  # so that the thread ends

    def _run(self) -> None:
        self._attach()
        while True:
            started = time.perf_counter()
            for key, watch in self._watched.copy().items():
                if watch.is_over(started):
                    with self._lock:
                        if self._watched.get(key) is watch:
                            del self._watched[key]
                    self._report(key)
            with self._lock:
                watches = list(self._watched.values())
                if not watches:
                    self._running = False
                    return
            now = time.perf_counter()
            pause = min(watch.pause(now) for watch in watches)
            # With thousands of markers, leave the loop most of the interpreter.
            rest = min(4 * (time.perf_counter() - started), 0.02)
            self._sleep(max(pause, rest, _SHORTEST_PAUSE))

    def _sleep(self, seconds: float) -> None:
        milliseconds = int(seconds * 1e3)  # `poll` knows nothing finer
        if not milliseconds:
            time.sleep(seconds)
        elif self._listener.poll(milliseconds):
            os.eventfd_read(self.bell)
