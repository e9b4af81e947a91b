"""Wakes the tasks that wait for native threads to finish their copies."""

from __future__ import annotations

import os
from time import perf_counter

from trio.lowlevel import checkpoint, enable_ki_protection, spawn_system_task, wait_readable

from .._native.copies import HostCopy
from . import parking

#: A thread may write to one after its watcher has ended, so they are reused and never closed.
_spare_eventfds: list[int] = []
os.register_at_fork(after_in_child=_spare_eventfds.clear)


class CopyWatcher:
    """An executor's. Its task is a system task, since a call may outlast the executor's block."""

    def __init__(self, poll_time: float) -> None:
        #: For so many seconds after a wait begins, polling is quicker than being woken.
        self._poll_time, self._poll_until = poll_time, 0.0
        self._waiting: dict[HostCopy, parking.Group] = {}
        self._idle: parking.Group = {}
        #: It has one for as long as its task runs.
        self._eventfd: int | None = None
        self._closed = False

    async def wait(self, copy: HostCopy) -> None:
        if self._eventfd is None:
            self._eventfd = _take_eventfd()
            spawn_system_task(self._serve, self._eventfd, name="trio_gpu copies")
        copy.notify(self._eventfd)
        if copy.done:
            return
        self._poll_until = perf_counter() + self._poll_time
        parking.wake_all(self._idle)
        try:
            await parking.park(self._waiting.setdefault(copy, {}))
        finally:
            if self._waiting.pop(copy, None) is not None and not self._waiting:
                os.eventfd_write(self._eventfd, 1)  # so that the task does not wait for nothing

    def has_news(self) -> bool:
        return any(copy.done for copy in self._waiting)

    def close(self) -> None:
        """From now on, its task ends whenever nobody is waiting."""
        self._closed = True
        parking.wake_all(self._idle)

    def _wake_those_done(self) -> None:
        for copy in [copy for copy in self._waiting if copy.done]:
            parking.wake_all(self._waiting.pop(copy))

    @enable_ki_protection
    async def _serve(self, eventfd: int) -> None:
        try:
            while self._waiting or not self._closed:
                if not self._waiting:
                    await parking.park(self._idle)
                elif perf_counter() < self._poll_until:
                    await checkpoint()
                else:
                    await wait_readable(eventfd)
                    os.eventfd_read(eventfd)
                self._wake_those_done()
        finally:
            self._eventfd = None
            _spare_eventfds.append(eventfd)


def _take_eventfd() -> int:
    try:
        return _spare_eventfds.pop()
    except IndexError:
        return os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
