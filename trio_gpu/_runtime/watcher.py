"""Wakes the background task when a long-awaited marker is passed.

A thread blocked in the driver can watch only one marker, cannot be called off, and wakes 0.4 ms
late. A callback from the driver never comes after a fault. This one thread looks at every marker
instead, ever more rarely: the delay stays a small share of the wait, and so does the cost.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

from trio.lowlevel import start_thread_soon

from .._devices.interface import Queue

K = TypeVar("K")

_SHARE_OF_WAIT = 1 / 20
_SHORTEST_PAUSE = 5e-5
_LONGEST_PAUSE = 5e-3


class Watcher(Generic[K]):
    def __init__(self, attach: Callable[[], None], report: Callable[[K], None]) -> None:
        self._attach, self._report = attach, report
        self._changed = threading.Condition()
        self._watched: dict[K, tuple[Queue, object, float]] = {}
        self._newest = 0.0
        self._running = False

    def watch(self, key: K, queue: Queue, marker: object, since: float, alarm: float) -> None:
        """Report the key once, from another thread: when the marker is passed or has failed, or
        at the time `alarm`.
        """
        with self._changed:
            if self._watched.get(key) == (queue, marker, alarm):
                return
            self._watched[key] = queue, marker, alarm
            self._newest = since
            self._changed.notify()
            if not self._running:
                start_thread_soon(self._run, lambda result: None, "trio_gpu watcher")
                self._running = True

    def forget(self, key: K) -> None:
        if key in self._watched:
            with self._changed:
                self._watched.pop(key, None)
                self._changed.notify()

    def _run(self) -> None:
        self._attach()
        while True:
            started = time.perf_counter()
            for key, entry in self._watched.copy().items():
                if started >= entry[2] or _is_over(*entry[:2]):
                    with self._changed:
                        if self._watched.get(key) is entry:
                            del self._watched[key]
                    self._report(key)
            with self._changed:
                if not self._watched:
                    self._running = False
                    return
                now = time.perf_counter()
                alarm = min(entry[2] for entry in self._watched.values())
                pause = min((now - self._newest) * _SHARE_OF_WAIT, _LONGEST_PAUSE, alarm - now)
                # With thousands of markers, leave the loop most of the interpreter.
                self._changed.wait(max(pause, _SHORTEST_PAUSE, min(4 * (now - started), 0.02)))


def _is_over(queue: Queue, marker: object) -> bool:
    try:
        return queue.passed(marker)
    except Exception:
        return True  # the background task will meet the same error
