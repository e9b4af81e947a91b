"""An executor's work in other threads. It never competes for Trio's default thread limiter."""

from __future__ import annotations

import copy
import os
from collections.abc import Callable, Hashable
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import trio

from .loops import call_soon

if TYPE_CHECKING:
    from .host import Host

T = TypeVar("T")


class Job(Generic[T]):
    """A call in a thread, which runs to its end whether or not anybody still waits for it."""

    def __init__(self) -> None:
        self.done = trio.Event()
        self.value: T
        self.error: BaseException | None = None

    async def result(self) -> T:
        await self.done.wait()
        if self.error is not None:
            raise _own_copy(self.error)
        return self.value


def _own_copy(error: BaseException) -> BaseException:
    """An exception raised in many tasks would collect all their tracebacks."""
    try:
        twin = copy.copy(error)
    except Exception:
        return error
    twin.args, twin.__cause__ = error.args, error.__cause__
    return twin.with_traceback(error.__traceback__)


class Jobs:
    def __init__(self, host: Host, on_done: Callable[[], None]) -> None:
        self.running = 0
        self._host, self._on_done = host, on_done
        self._token = trio.lowlevel.current_trio_token()
        self._shared: dict[Hashable, Job[Any]] = {}
        self.copiers = trio.CapacityLimiter(min(len(os.sched_getaffinity(0)) + 1, 16))
        self.guests = trio.CapacityLimiter(64)

    def start(
        self, fn: Callable[[], T], *, exclusive: bool = False, key: Hashable | None = None
    ) -> Job[T]:
        """If a job with the same key is running, that one is returned instead."""
        if key in self._shared:
            return self._shared[key]
        job: Job[T] = Job()
        gate = self._host.gate

        def work() -> None:
            try:
                self._host.device.attach()
                if exclusive:
                    gate.wait_until_seen(self._token)
                job.value = fn()
            except BaseException as error:
                job.error = error
            finally:
                if exclusive:
                    gate.open()

        def deliver(_: object) -> None:
            call_soon(self._token, self._finish, job, key)

        if exclusive:
            gate.close()
        try:
            trio.lowlevel.start_thread_soon(work, deliver, "trio_gpu worker")
        except BaseException:
            if exclusive:
                gate.open()
            raise
        self.running += 1
        if key is not None:
            self._shared[key] = job
        return job

    def _finish(self, job: Job[Any], key: Hashable | None) -> None:
        self._shared.pop(key, None)
        job.done.set()
        self.running -= 1
        self._on_done()

    async def in_thread(
        self, limiter: trio.CapacityLimiter, fn: Callable[..., T], *args: object
    ) -> T:
        """For calls that touch the caller's memory: cancellation waits until they return."""
        call = [partial(fn, *args)]
        self.running += 1
        try:
            return await trio.to_thread.run_sync(lambda: call[0](), limiter=limiter)
        finally:
            call.clear()  # Trio's frames and its thread can outlive this, and must not keep `args`
            self.running -= 1
            self._on_done()
