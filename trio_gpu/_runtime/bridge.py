"""How calls reach a Trio run: from the tasks of an asyncio loop, and from other threads.

See `trio_gpu._asyncio` for the whole picture of the first.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NoReturn, Protocol, TypeVar, TypeVarTuple

import trio
from trio.lowlevel import Abort, RunVar, Task, current_task, in_trio_task

T = TypeVar("T")
Args = TypeVarTuple("Args")


class AsyncioSleeper(Protocol):
    """One wait of an asyncio task.

    These methods mirror `wait_task_rescheduled` and `reschedule`.
    """

    def wait(self, abort: Callable[[Callable[[], NoReturn]], Abort]) -> Awaitable[None]: ...

    def wake(self, error: BaseException | None = None) -> None: ...


class Bridge:
    """Checkpoints and calls for a plain Trio run. `GuestBridge` extends them to asyncio tasks."""

    def __init__(self) -> None:
        self.checkpoint: Callable[[], Awaitable[None]] = trio.lowlevel.checkpoint
        self.checkpoint_if_cancelled: Callable[[], Awaitable[None]]
        self.checkpoint_if_cancelled = trio.lowlevel.checkpoint_if_cancelled
        #: A checkpoint that shields a Trio task from cancellation. It cannot shield an asyncio
        #: task.
        self.yield_now: Callable[[], Awaitable[None]] = trio.lowlevel.cancel_shielded_checkpoint

    @staticmethod
    def current() -> Bridge:
        return of_this_run.get()

    def call(self, async_fn: Callable[[*Args], Awaitable[T]], *args: *Args) -> Awaitable[T]:
        """`async_fn(*args)`, in a Trio task: the caller's own, if it is one."""
        self.check()
        return async_fn(*args)

    def check(self) -> None:
        """Raise unless the current task may make calls."""
        if not in_trio_task():
            raise RuntimeError(
                "this was opened in a Trio run, and only that run's tasks can await it. For "
                "asyncio tasks, open it in an asyncio task of their loop."
            ) from None

    def caller(self, task: Task | None = None) -> tuple[str, int]:
        """The name and id of the task that made a call, which a Trio task may be running for it."""
        if task is None and not in_trio_task():
            return "no task", 0
        task = task or current_task()
        return task.name, id(task)

    def park(self, group: dict[Any, None]) -> Awaitable[None]:
        """`parking.park`, for an asyncio task."""
        self.check()
        raise NotImplementedError

    def sleeper(self) -> AsyncioSleeper:
        """For the current asyncio task."""
        raise NotImplementedError

    def from_threads(self) -> Callable[[Callable[[], None]], object]:
        """The loop's `call_soon`, for any thread. It does nothing once the loop has gone."""
        return partial(call_soon, trio.lowlevel.current_trio_token())


of_this_run = RunVar("trio_gpu bridge", Bridge())


def call_soon(token: trio.lowlevel.TrioToken, fn: Callable[..., object], *args: object) -> bool:
    """Have the run call `fn(*args)` soon, from any thread. Returns False if the run has ended."""
    try:
        token.run_sync_soon(fn, *args)
    except (trio.RunFinishedError, OSError):
        # A run that a signal handler's exception ended has just closed its wake-up socket.
        return False
    return True


def start_thread(fn: Callable[[], None], name: str) -> None:
    """Run `fn` in one of Trio's cached threads, for the layers that may not import Trio."""
    trio.lowlevel.start_thread_soon(fn, lambda result: None, name)
