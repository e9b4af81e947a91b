"""The Trio run that a thread's blocks share. It begins with the first, and ends with the last.

In guest mode, each of Trio's rounds is a callback of the asyncio loop. So both sides run on one
thread, and either may wake the other's tasks directly. Only while Trio has nothing to do does
another thread wait for its I/O and its timers.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import sys
import threading
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn, TypeVar, TypeVarTuple

import outcome
import trio
from trio.lowlevel import Abort, Task, current_task, in_trio_task

from .._runtime import bridge
from .calls import Calls, shielded_from_anyio
from .signals import DeferredSignals

T = TypeVar("T")
Args = TypeVarTuple("Args")

#: Told what a task raised, if anything.
Report = Callable[[BaseException | None], None]


class _Thread(threading.local):
    guest: Guest | None = None


_thread = _Thread()


async def start_task(async_fn: Callable[[], Awaitable[None]], report: Report) -> None:
    """Start a Trio task in this loop. If this call is cancelled, nothing was started.

    The last task to end is reported only once the run has ended, since the loop may then be closed.
    """
    loop = asyncio.get_running_loop()
    while (guest := _thread.guest) is not None and guest.loop is loop and guest.is_ending():
        await guest.ended.wait()
    if guest is None and not trio.lowlevel.in_trio_run():
        guest = _thread.guest = Guest(loop)
    if guest is None or guest.loop is not loop:
        raise RuntimeError(
            "a thread has only one Trio run, and this thread's is in use: by a block of trio_gpu "
            "that another loop left open, or by a Trio program"
        )
    guest.start_task(async_fn, report)


class _Sleeper:
    """An asyncio task's one wait. If it `lingers`, Trio gets ready for that task's next call."""

    __slots__ = ("_bridge", "_is_woken", "_lingers", "future")

    def __init__(self, bridge: GuestBridge, lingers: bool) -> None:
        self._bridge, self.future = bridge, bridge.loop.create_future()
        self._lingers, self._is_woken = lingers, False

    def wake(self, error: BaseException | None = None) -> None:
        self._is_woken = True
        if self.future.done():
            return
        if error is None:
            self.future.set_result(None)
        else:
            self.future.set_exception(error)
        if self._lingers:
            self._bridge.linger()

    async def wait(self, abort: Callable[[Callable[[], NoReturn]], Abort]) -> None:
        """Wait to be woken.

        If the task is cancelled and `abort` fails, we go on waiting and then raise the
        cancellation, because asyncio delivers it only once.
        """
        try:
            await self.future
        except asyncio.CancelledError:
            if not self._is_woken and abort(_raise_cancelled) is Abort.FAILED:
                with shielded_from_anyio():
                    while not self._is_woken:
                        self.future = self._bridge.loop.create_future()
                        with contextlib.suppress(asyncio.CancelledError):
                            await self.future
            raise


def _raise_cancelled() -> NoReturn:
    raise asyncio.CancelledError


class GuestBridge(bridge.Bridge):
    """For the tasks of the guest, and those of the loop that is its host."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.calls = loop, Calls()
        self.linger = self.calls.linger
        self.has_ended = False
        self.checkpoint, self.yield_now = self._checkpoint, self._yield_now
        self.checkpoint_if_cancelled = self._checkpoint_if_cancelled

    def check(self) -> None:
        if not in_trio_task():
            self._asyncio_task()

    def _asyncio_task(self) -> asyncio.Task[Any]:
        if asyncio._get_running_loop() is self.loop and (task := asyncio.current_task(self.loop)):
            return task
        if self.has_ended:
            raise closed()
        raise RuntimeError(
            "this belongs to another asyncio loop: open one in this loop, or use "
            "asyncio.run_coroutine_threadsafe"
        )

    def call(self, async_fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> Awaitable[T]:
        if in_trio_task():
            return async_fn(*args)
        if self.has_ended:
            raise closed()
        return self.calls.call(self._asyncio_task(), async_fn, args)

    def _checkpoint(self) -> Awaitable[None]:
        if in_trio_task():
            return trio.lowlevel.checkpoint()
        self._asyncio_task()
        return asyncio.sleep(0)

    def _yield_now(self) -> Awaitable[None]:
        return trio.lowlevel.cancel_shielded_checkpoint() if in_trio_task() else asyncio.sleep(0)

    async def _checkpoint_if_cancelled(self) -> None:
        if in_trio_task():
            await trio.lowlevel.checkpoint_if_cancelled()
        elif self._asyncio_task().cancelling():  # asyncio delivers it only where the task yields
            await asyncio.sleep(0)

    async def park(self, group: dict[Any, None]) -> None:
        sleeper = _Sleeper(self, lingers=True)
        group[sleeper] = None
        try:
            await sleeper.future
        finally:
            group.pop(sleeper, None)
            del sleeper  # or an error, its traceback and the arrays in it would form a cycle

    def sleeper(self, *, lingers: bool = False) -> _Sleeper:
        return _Sleeper(self, lingers)

    def from_threads(self) -> Callable[[Callable[[], None]], object]:
        """Use asyncio's `call_soon_threadsafe`.

        Trio's own way would pass through one more thread, and would stop working when the guest
        ends.
        """
        loop, context = self.loop, contextvars.Context()

        def call_soon(fn: Callable[[], None]) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has been closed
                loop.call_soon_threadsafe(fn, context=context)

        return call_soon

    def caller(self, task: Task | None = None) -> tuple[str, int]:
        if task is None and not in_trio_task():
            caller = asyncio.current_task(self.loop)
        else:
            caller = self.calls.callers.get(task or current_task())
        return super().caller(task) if caller is None else (caller.get_name(), id(caller))

    def acts_for_asyncio(self) -> bool:
        """Whether the current Trio task is carrying out one of our own calls for such a task."""
        return current_task() in self.calls.callers


def closed() -> Exception:
    return trio.ClosedResourceError("this was closed when its `async with` ended")


class Guest:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop, self.bridge = loop, GuestBridge(loop)
        self.ended = asyncio.Event()
        self._reports: set[Report] = set()
        self._last_report: Callable[[], None] | None = None
        # The run may outlive the task that began it, and must not hold on to its variables.
        context = contextvars.Context()
        # This comes first, because Trio takes over SIGINT if it finds Python's own handler.
        self._signals = DeferredSignals(loop)
        try:
            context.run(
                trio.lowlevel.start_guest_run,
                self._serve_calls,
                run_sync_soon_threadsafe=lambda step: loop.call_soon_threadsafe(
                    self._round, step, context=context
                ),
                run_sync_soon_not_threadsafe=lambda step: loop.call_soon(
                    self._round, step, context=context
                ),
                done_callback=self._done,
                # asyncio may not be using the wakeup fd yet, but `loop.add_signal_handler` may be
                # called at any time.
                host_uses_signal_set_wakeup_fd=True,
            )
        except BaseException:
            self._signals.close()
            raise
        self._asyncgen_hooks = sys.get_asyncgen_hooks()
        bridge.of_this_run.set(self.bridge)

    async def _serve_calls(self) -> None:
        async with trio.open_nursery() as nursery:
            await self.bridge.calls.serve(nursery)
            nursery.cancel_scope.cancel()

    def is_ending(self) -> bool:
        return self.bridge.calls.closed

    def start_task(self, async_fn: Callable[[], Awaitable[None]], report: Report) -> None:
        self._reports.add(report)
        trio.lowlevel.spawn_system_task(
            self._run, async_fn, report, name="trio_gpu block", context=contextvars.copy_context()
        )

    async def _run(self, async_fn: Callable[[], Awaitable[None]], report: Report) -> None:
        try:
            await async_fn()
        except GeneratorExit:
            raise  # the loop was abandoned, and nobody is left to tell
        except BaseException as error:
            self._task_ended(report, error)
        else:
            self._task_ended(report, None)

    def _task_ended(self, report: Report, error: BaseException | None) -> None:
        self._reports.remove(report)
        if self._reports:
            report(error)
        else:
            self._last_report = partial(report, error)
            self.bridge.calls.close()

    def _round(self, step: Callable[[], object]) -> None:
        # Each time that the loop is started, asyncio puts in its own hooks and signal handler.
        if sys.get_asyncgen_hooks() != self._asyncgen_hooks:
            sys.set_asyncgen_hooks(*self._asyncgen_hooks)
            self._signals.take_over()
        try:
            step()
        except BaseException as error:
            # A signal handler raised before Trio had asked for its next round, so none will come.
            self._done(outcome.Error(error))
            raise

    def _done(self, result: outcome.Outcome[None]) -> None:
        if self.ended.is_set():
            return
        _thread.guest = None
        self._signals.close()
        self.ended.set()
        self.bridge.has_ended = True
        self.bridge.calls.fail_unanswered(closed)
        if (report := self._last_report) is not None:
            self._last_report = None
            report()
        if isinstance(result, outcome.Error):
            # Trio calls it an error of its own if a signal handler raises `SystemExit` inside it.
            cause = result.error.__cause__
            error = cause if isinstance(cause, SystemExit | KeyboardInterrupt) else result.error
            while self._reports:
                self._reports.pop()(error)
