"""Tells executors when a long-awaited event is reached.

A thread blocked in the driver can watch only one event, and cannot be called off. This one thread
looks at every event instead, ever more rarely, so that the delay stays a small share of the wait.

A stream can also notify `wakeup_fd` just behind an event, which wakes the thread at once. That
event then needs looking at only in case of a fault, after which no notification comes.
"""

from __future__ import annotations

import os
import select
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

from .._backends.interface import StartThread
from .commands import Submission

#: Called from the poller's thread. Each stream has its own, so it also serves as the watch's key.
Report = Callable[[], None]

_SHARE_OF_WAIT = 1 / 20
_SHORTEST_PAUSE = 5e-5
_LONGEST_PAUSE = 5e-3
_PAUSE_IF_NOTIFIED = 50e-3


class Watch(NamedTuple):
    submission: Submission
    #: When the wait began, and when to report even if it is not over.
    since: float
    alarm: float
    notifies: bool

    def is_over(self, now: float) -> bool:
        try:
            return now >= self.alarm or self.submission.reached()
        except Exception:
            return True  # the background task will meet the same error

    def pause(self, now: float) -> float:
        if self.notifies:
            return min(_PAUSE_IF_NOTIFIED, self.alarm - now)
        return min((now - self.since) * _SHARE_OF_WAIT, _LONGEST_PAUSE, self.alarm - now)


class EventPoller:
    def __init__(self, start_thread: StartThread) -> None:
        self._start_thread = start_thread
        #: Never closed: a stream may notify it after its executor has gone.
        self.wakeup_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._listener = select.poll()
        self._listener.register(self.wakeup_fd, select.POLLIN)
        self._lock = threading.Lock()
        self._watched: dict[Report, Watch] = {}
        self._running = False

    def watch(self, report: Report, watch: Watch) -> None:
        """Call `report` once, from another thread, when the watch is over."""
        with self._lock:
            if self._watched.get(report) == watch:
                return
            self._watched[report] = watch
            if not self._running:
                self._start_thread(self._run, "trio_gpu poller")
                self._running = True
                return
        os.eventfd_write(self.wakeup_fd, 1)

    def forget(self, report: Report) -> None:
        if report in self._watched:
            with self._lock:
                self._watched.pop(report, None)
            if not self._watched:
                os.eventfd_write(self.wakeup_fd, 1)  # so that the thread ends

    def _run(self) -> None:
        while True:
            started = time.perf_counter()
            for report, watch in self._watched.copy().items():
                if watch.is_over(started):
                    with self._lock:
                        if self._watched.get(report) is watch:
                            del self._watched[report]
                    report()
            with self._lock:
                watches = list(self._watched.values())
                if not watches:
                    self._running = False
                    return
            now = time.perf_counter()
            pause = min(watch.pause(now) for watch in watches)
            # Polling thousands of events holds the GIL for long, so then rest in proportion.
            rest = min(4 * (time.perf_counter() - started), 0.02)
            self._sleep(max(pause, rest, _SHORTEST_PAUSE))

    def _sleep(self, seconds: float) -> None:
        milliseconds = int(seconds * 1e3)  # `poll` knows nothing finer
        if not milliseconds:
            time.sleep(seconds)
        elif self._listener.poll(milliseconds):
            os.eventfd_read(self.wakeup_fd)
