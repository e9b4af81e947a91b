"""An executor's work in other threads. It never competes for Trio's default thread limiter."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Hashable, Iterator, Sequence
from copy import copy as shallow_copy
from functools import partial
from operator import attrgetter
from time import perf_counter
from typing import Any, Generic, TypeVar, cast

import outcome
import trio
from trio.lowlevel import checkpoint, enable_ki_protection, spawn_system_task, wait_readable

from .._backends.interface import DeviceFault
from .._core.device_state import DeviceState
from .._errors import logger
from .._native.copies import HostCopy
from . import parking
from .bridge import Bridge, call_soon
from .call_threads import CallLines
from .errors import Health

#: A native thread may write to an eventfd after its watcher has ended, so we reuse them and never
#: close them.
_spare_eventfds: list[int] = []
os.register_at_fork(after_in_child=_spare_eventfds.clear)

T = TypeVar("T")


class CopyWatcher:
    """Wakes an executor's tasks when native threads have finished their copies.

    It runs in a system task, because a call may outlast the executor's block.
    """

    def __init__(self) -> None:
        self._poll_until = 0.0
        self._waiting: dict[HostCopy, parking.Group] = {}
        self._idle: parking.Group = {}
        #: The eventfd that finished copies write to. It is None while the task is not running.
        self._eventfd: int | None = None
        self.closed = False

    async def wait(self, copy: HostCopy, poll_until: float) -> None:
        """Until that time we poll, which is quicker than being woken."""
        if self._eventfd is None:
            self._eventfd = _take_eventfd()
            spawn_system_task(self._serve, self._eventfd, name="trio_gpu copies")
        copy.notify(self._eventfd)
        if copy.done:
            return
        self._poll_until = max(self._poll_until, poll_until)
        parking.wake_all(self._idle)
        try:
            await parking.park(self._waiting.setdefault(copy, {}))
        finally:
            if self._waiting.pop(copy, None) is not None and not self._waiting:
                # Wake the task, which has no copy left to wait for.
                os.eventfd_write(self._eventfd, 1)

    def has_news(self) -> bool:
        return any(copy.done for copy in self._waiting)

    def close(self) -> None:
        """From now on, its task ends whenever nobody is waiting."""
        self.closed = True
        parking.wake_all(self._idle)

    def _wake_those_done(self) -> None:
        for copy in [copy for copy in self._waiting if copy.done]:
            parking.wake_all(self._waiting.pop(copy))

    @enable_ki_protection
    async def _serve(self, eventfd: int) -> None:
        try:
            while True:
                # The end of the run would not cancel an asyncio task that waits here.
                with trio.CancelScope(shield=True):
                    while self._waiting:
                        if perf_counter() < self._poll_until:
                            await checkpoint()
                        else:
                            await wait_readable(eventfd)
                            os.eventfd_read(eventfd)
                        self._wake_those_done()
                if self.closed:
                    return
                await parking.park(self._idle)
                self._wake_those_done()
        finally:
            self._eventfd = None
            _spare_eventfds.append(eventfd)


def _take_eventfd() -> int:
    try:
        return _spare_eventfds.pop()
    except IndexError:
        return os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)


class Job(Generic[T]):
    """A call in a thread, which runs to its end whether or not anybody still waits for it."""

    def __init__(self, health: Health) -> None:
        self._health = health
        self._done = trio.Event()
        self._outcome: outcome.Outcome[T]

    def finish(self, result: outcome.Outcome[T]) -> None:
        self._outcome = result
        if isinstance(result, outcome.Error) and not self._done.statistics().tasks_waiting:
            error = result.error
            if not isinstance(error, DeviceFault):  # which the executor meets, and logs, itself
                logger.error("work that no task was waiting for has failed", exc_info=error)
        self._done.set()

    async def result(self) -> T:
        await self._done.wait()
        if isinstance(self._outcome, outcome.Value):
            value: T = self._outcome.value
            return value
        assert isinstance(self._outcome, outcome.Error)
        error = self._outcome.error
        raise self._health.fail(error) if isinstance(error, DeviceFault) else _own_copy(error)


def _own_copy(error: BaseException) -> BaseException:
    """Copy an error for one task. Raised in many, one object would collect all their tracebacks."""
    try:
        twin = shallow_copy(error)
    except Exception:
        return error
    twin.args, twin.__cause__ = error.args, error.__cause__
    return twin.with_traceback(error.__traceback__)


class _PromptLimiter:
    """A limiter that takes no round of the scheduler if it has room.

    A call in a thread needs no such round to be a checkpoint, since its task sleeps until it
    returns.
    """

    def __init__(self, tokens: int) -> None:
        self._limiter = trio.CapacityLimiter(tokens)
        self.release_on_behalf_of = self._limiter.release_on_behalf_of

    async def acquire_on_behalf_of(self, borrower: object) -> None:
        try:
            return self._limiter.acquire_on_behalf_of_nowait(borrower)
        except trio.WouldBlock:
            pass
        await self._limiter.acquire_on_behalf_of(borrower)


def new_limiter(tokens: int) -> trio.CapacityLimiter:
    """For `in_thread`. Trio documents that any object with those two methods will do."""
    return cast(trio.CapacityLimiter, _PromptLimiter(tokens))


class Workers:
    def __init__(self, device: DeviceState, health: Health, on_done: Callable[[], None]) -> None:
        self._device, self._health, self._on_done = device, health, on_done
        #: An object for each call that has not ended.
        self.running: set[object] = set()
        #: How many tasks are waiting for something that is made only once: a kernel, or streams.
        self.preparing = 0
        #: The copies that tasks are waiting for native threads to finish.
        self.copying: set[HostCopy] = set()
        self._watcher = CopyWatcher()
        self._bridge = Bridge.current()
        self._token = trio.lowlevel.current_trio_token()
        self._shared: dict[Hashable, Job[Any]] = {}
        self.copy_limiter = new_limiter(min(device.backend.cores + 1, 16))
        self.call_lines = CallLines()

    def start(
        self, fn: Callable[[], T], *, exclusive: bool = False, key: Hashable | None = None
    ) -> Job[T]:
        """Start `fn` in a thread. If a job with the same `key` is running, return that instead."""
        if key in self._shared:
            return self._shared[key]
        job: Job[T] = Job(self._health)
        device = self._device

        def work() -> T:
            try:
                if exclusive:
                    device.quiesce()
                with device.backend.attached(for_our_calls=True):
                    return fn()
            finally:
                if exclusive:
                    device.lock.release()

        def deliver(result: outcome.Outcome[T]) -> None:
            call_soon(self._token, self._finish, job, key, result)

        if exclusive:
            device.lock.acquire()
        try:
            trio.lowlevel.start_thread_soon(work, deliver, "trio_gpu worker")
        except BaseException:
            if exclusive:
                device.lock.release()
            raise
        self.running.add(job)
        if key is not None:
            self._shared[key] = job
        return job

    def _finish(self, job: Job[T], key: Hashable | None, result: outcome.Outcome[T]) -> None:
        self._shared.pop(key, None)
        job.finish(result)
        self.running.remove(job)
        self._on_done()

    @contextlib.contextmanager
    def counting_as_preparing(self) -> Iterator[None]:
        self.preparing += 1
        try:
            yield
        finally:
            self.preparing -= 1

    async def wait_for_copies(self, copies: Sequence[HostCopy]) -> None:
        if not (unfinished := [each for each in copies if not each.done]):
            return
        self.copying.update(unfinished)
        watcher, until = self._watcher, perf_counter() + self._device.backend.poll_time
        try:
            for each in reversed(unfinished):  # the last to be queued is likely the last to end
                # A task that waits alone polls for itself, which spares it the watcher's rounds.
                while not each.done and len(self.copying) == len(unfinished):
                    if perf_counter() >= until:
                        break
                    await self._bridge.checkpoint()
                if each.done:
                    continue
                if watcher.closed:  # the run may be ending, and only a Trio task would delay that
                    await self._bridge.call(watcher.wait, each, until)
                else:
                    await watcher.wait(each, until)
        finally:
            self.copying.difference_update(unfinished)
            self._on_done()

    def copies_are_moving(self) -> bool:
        """Whether any copy can advance without the device, or is done and has a task to wake."""
        return any(each.is_moving for each in self.copying) or self._watcher.has_news()

    def stop_copies(self) -> None:
        """Stop all copies, as the executor has ended.

        Downloads are stopped first. Otherwise one that follows a stopped upload could write stale
        data to the caller's array.
        """
        for each in sorted(self.copying, key=attrgetter("is_upload")):
            each.stop()
        self._watcher.close()

    @enable_ki_protection
    async def in_thread(
        self, limiter: trio.CapacityLimiter, fn: Callable[..., T], *args: object
    ) -> T:
        """Call `fn` in a thread. It may touch the caller's memory, so cancellation waits for it."""
        # Trio's frames and its thread can outlive this call. So they see only a list, which is
        # emptied, and hold neither the arguments nor the result nor an exception's frames.
        box: list[Any] = [partial(fn, *args)]
        ticket = object()
        self.running.add(ticket)
        try:
            await trio.to_thread.run_sync(_call_in_box, box, limiter=limiter)
            result: T = box.pop().unwrap()
            return result
        finally:
            box.clear()
            self.running.remove(ticket)
            self._on_done()


def _call_in_box(box: list[Any]) -> None:
    box.append(outcome.capture(box.pop()))
