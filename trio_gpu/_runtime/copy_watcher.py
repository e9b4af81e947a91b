"""Wakes the tasks that wait for native threads to finish their copies."""

from __future__ import annotations

import os
from time import perf_counter

import trio
from trio.lowlevel import RunVar, checkpoint, enable_ki_protection, wait_readable

from .._native.copies import HostCopy
from . import parking

#: A thread may write to one just after its Trio run has ended, so they are reused and never closed.
_spare_eventfds: list[int] = []
os.register_at_fork(after_in_child=_spare_eventfds.clear)


class CopyWatcher:
    """One for each Trio run. It is a system task, since a call may outlast its executor's."""

    def __init__(self) -> None:
        try:
            self._eventfd = _spare_eventfds.pop()
        except IndexError:
            self._eventfd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        self._waiting: dict[HostCopy, parking.Group] = {}
        self._idle: parking.Group = {}
        self._poll_until = 0.0
        trio.lowlevel.spawn_system_task(self._serve, name="trio_gpu copies")

    async def wait(self, copy: HostCopy, poll_time: float) -> None:
        """For so many seconds, polling is quicker than being woken."""
        copy.notify(self._eventfd)
        if copy.done:
            return
        self._poll_until = perf_counter() + poll_time
        parking.wake_all(self._idle)
        try:
            await parking.park(self._waiting.setdefault(copy, {}))
        finally:
            self._waiting.pop(copy, None)

    def _wake_those_done(self) -> None:
        for copy in [copy for copy in self._waiting if copy.done]:
            parking.wake_all(self._waiting.pop(copy))

    @enable_ki_protection
    async def _serve(self) -> None:
        try:
            while True:
                self._wake_those_done()
                if not self._waiting:
                    await parking.park(self._idle)
                elif perf_counter() < self._poll_until:
                    await checkpoint()
                else:
                    await wait_readable(self._eventfd)
                    os.eventfd_read(self._eventfd)
        finally:
            _spare_eventfds.append(self._eventfd)


_of_this_run = RunVar[CopyWatcher]("trio_gpu copies")


def of_this_run() -> CopyWatcher:
    try:
        return _of_this_run.get()
    except LookupError:
        _of_this_run.set(watcher := CopyWatcher())
        return watcher
