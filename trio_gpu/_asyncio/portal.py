"""A block under asyncio, which has two halves: the body, and a Trio task inside the manager.

Whichever half stops first stops the other.

- The body ends. Its exception is raised inside the manager, and its cancellation cancels the Trio
  task. What comes out of the manager comes out of `async with`.
- The manager cancels its own body, as an executor does at a fault. The asyncio task is cancelled in
  turn, in the way that a `TaskGroup` does it. In a portal, the manager's exit does not wait for
  that task, whose clean-up may be waiting for calls that need to know how the manager ended.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Generic, TypeVar, TypeVarTuple

import trio

from .._runtime.bridge import Bridge
from .._runtime.errors import BrokenGpuError
from .._runtime.scopes import Uninterrupted
from . import guest
from .calls import Calls, shielded_from_anyio

T = TypeVar("T")
R = TypeVar("R")
Args = TypeVarTuple("Args")


def open_portal(manager: AbstractAsyncContextManager[T]) -> AbstractAsyncContextManager[Portal[T]]:
    """Run Trio as a guest of the running asyncio loop, and enter `manager` there.

    If `manager` fails, the block's body is cancelled, and `async with` raises that error.
    """
    if not isinstance(manager, AbstractAsyncContextManager):
        raise TypeError(
            "open_portal takes an async context manager that has not been entered, as in "
            f"open_portal(trio_gpu.open_gpu_executor()), not {manager!r}"
        )
    return Uninterrupted(_Block(manager), "open_portal")


def either_library(
    manager: AbstractAsyncContextManager[T], opener: str
) -> AbstractAsyncContextManager[T]:
    """Trio's `manager`, for a task of either library. `opener` is the function that made it."""
    return Uninterrupted(_EitherLibrary(manager, opener), opener)


class _EitherLibrary(AbstractAsyncContextManager[T]):
    def __init__(self, manager: AbstractAsyncContextManager[T], opener: str) -> None:
        self._manager, self._opener = manager, opener
        self._entered: AbstractAsyncContextManager[Any] | None = None

    @trio.lowlevel.enable_ki_protection
    async def __aenter__(self) -> T:
        if self._entered is not None:
            raise RuntimeError(f"this is entered only once: call {self._opener} again")
        if trio.lowlevel.in_trio_task():
            self._entered = self._manager
            return await self._manager.__aenter__()
        if asyncio._get_running_loop() is None:
            raise RuntimeError(f"{self._opener} needs a task of Trio or of asyncio")
        self._entered = block = _Block(self._for_caller(_asyncio_task(self._opener)))
        return (await block.__aenter__()).value

    @asynccontextmanager
    async def _for_caller(self, caller: asyncio.Task[Any]) -> AsyncIterator[T]:
        bridge, task = Bridge.current(), trio.lowlevel.current_task()
        assert isinstance(bridge, guest.GuestBridge)
        bridge.calls.callers[task] = caller
        del caller  # it may end with an error whose traceback has this frame
        try:
            async with self._manager as value:
                try:
                    yield value
                finally:
                    # As in Trio, a manager that has cancelled its body is left after that body.
                    assert isinstance(self._entered, _Block)
                    with trio.CancelScope(shield=True):
                        await self._entered.body_ended.wait()
                        # This second round lets calls that the body has already made reach their
                        # Trio tasks before the manager closes.
                        await trio.lowlevel.checkpoint()
        finally:
            del bridge.calls.callers[task]

    @trio.lowlevel.enable_ki_protection
    async def __aexit__(self, *error: Any) -> bool | None:
        assert self._entered is not None
        return await self._entered.__aexit__(*error)


class Portal(Generic[T]):
    """The way from asyncio tasks to Trio's functions, shared by any number of tasks of one loop."""

    def __init__(self, value: T, block: _Block[T]) -> None:
        #: What the manager yielded.
        self.value = value
        self._block = block

    async def call(self, async_fn: Callable[[*Args], Awaitable[R]], *args: *Args) -> R:
        """Run `async_fn(*args)` as a Trio task, with a copy of the caller's context variables.

        Cancelling the caller cancels that task, and waits for its clean-up.
        """
        block = self._block
        if block.refuses:
            raise block.refusal()
        if not callable(async_fn):
            raise TypeError(
                "portal.call takes an async function and its arguments, as in "
                f"portal.call(gpu.to_host, array), not {async_fn!r}"
            )
        task = _asyncio_task("portal.call")
        if task.get_loop() is not block.loop:
            raise RuntimeError(
                "this portal belongs to another asyncio loop: open one in this loop, or use "
                "asyncio.run_coroutine_threadsafe"
            )
        try:
            result: R = await block.calls.call(task, async_fn, args)
            return result
        finally:
            del task  # or an error, its traceback and the arrays in it would form a cycle


def _asyncio_task(what: str) -> asyncio.Task[Any]:
    try:
        task = asyncio.current_task()
    except RuntimeError:
        task = None
    if task is None:
        raise RuntimeError(f"{what} is for asyncio tasks: a Trio task needs no portal")
    return task


def _leaves(error: BaseException) -> list[BaseException]:
    if isinstance(error, BaseExceptionGroup):
        return [leaf for inner in error.exceptions for leaf in _leaves(inner)]
    return [error]


class _Block(AbstractAsyncContextManager[Portal[T]]):
    def __init__(self, manager: AbstractAsyncContextManager[T]) -> None:
        self._manager = manager
        self.calls = Calls()
        self.loop: asyncio.AbstractEventLoop | None = None
        #: Whether one half has ended, so that it is known what a call should raise.
        self.refuses = False
        self._scope, self.body_ended = trio.CancelScope(), trio.Event()
        #: `_entered` is also set if entering fails.
        self._entered, self._ended = asyncio.Event(), asyncio.Event()
        self._portal: Portal[T] | None = None
        #: The asyncio task, while it is in the body.
        self._host: asyncio.Task[Any] | None = None
        self._cancelled_host = self._left = False
        #: What the body raised, until the manager has been given it.
        self._body_error: BaseException | None = None
        #: What came out of the manager, and whether the manager ended before the body.
        self._failure: BaseException | None = None
        self._ended_first = False

    # The Trio half.

    async def _run(self) -> None:
        with self._scope:
            async with self._manager as value:
                async with trio.open_nursery() as nursery:
                    self._portal = Portal(value, self)
                    self._entered.set()
                    try:
                        await self.calls.serve(nursery)
                    finally:
                        self._cancel_body()
                    if self._body_error is not None:
                        nursery.cancel_scope.cancel()
                if self._body_error is not None:
                    raise self._take_body_error()

    def _take_body_error(self) -> BaseException:
        error, self._body_error = self._body_error, None
        assert error is not None
        return error

    def _cancel_body(self) -> None:
        self._ended_first |= not self._left
        if self._host is not None and not self._cancelled_host:
            self._cancelled_host = self._host.cancel()

    def _end(self, failure: BaseException | None) -> None:
        self._failure, self.refuses = failure, True
        self._cancel_body()
        self.calls.fail_unanswered(self._reason)
        self._entered.set()
        self._ended.set()

    # What the callers of a portal that has ended are told.

    def refusal(self) -> Exception:
        return _closed() if self._left else self._reason()

    def _reason(self) -> Exception:
        if (failure := self._failure) is None:
            return _closed()
        error: Exception
        if faults := [leaf for leaf in _leaves(failure) if isinstance(leaf, BrokenGpuError)]:
            error = BrokenGpuError(*faults[0].args)
        elif self._ended_first:
            error = trio.BrokenResourceError(f"this portal's manager has failed: {failure!r}")
        else:
            return _closed()
        error.__cause__ = failure
        return error

    def _repeats_failure(self, error: BaseException) -> bool:
        if self._failure is None:
            return False
        if isinstance(error, BrokenGpuError):
            return isinstance(self._reason(), BrokenGpuError)
        return isinstance(error, trio.BrokenResourceError) and error.__cause__ is self._failure

    # The asyncio half.

    async def __aenter__(self) -> Portal[T]:
        # Keep the task in no local variable. It may end with an error whose traceback has this
        # frame, and that would form a cycle.
        loop = _asyncio_task("open_portal").get_loop()
        if self.loop is not None:
            raise RuntimeError("a portal is entered only once: call open_portal again")
        self.loop = loop
        await guest.start_task(self._run, self._end)
        try:
            await self._entered.wait()
            if self._ended_first and not self._ended.is_set():
                self.body_ended.set()
                await self._ended.wait()
        except BaseException as error:
            await self._leave(error)
            raise
        if self._portal is None or self._ended_first:
            await self._leave(None)
            raise RuntimeError("the manager cancelled its block before the block had begun")
        portal, self._portal = self._portal, None
        self._host = _asyncio_task("open_portal")
        self._cancels_before = self._host.cancelling()
        return portal

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        assert self._host is not None
        only_ours = self._cancelled_host and self._host.uncancel() <= self._cancels_before
        self._host = None
        if only_ours and isinstance(error, asyncio.CancelledError):
            await self._leave(None)
            return True
        return await self._leave(error)

    async def _leave(self, error: BaseException | None) -> bool:
        """Wait for the Trio half, and raise any new error.

        Returns whether it suppressed `error`.
        """
        self._left = self.refuses = True
        cancelled = error if isinstance(error, asyncio.CancelledError | GeneratorExit) else None
        if cancelled is None:
            self._body_error = error
        if not self._ended.is_set():
            self.body_ended.set()
            if cancelled is not None:
                self._scope.cancel()
        self.calls.close()
        while not self._ended.is_set():
            try:
                with contextlib.nullcontext() if cancelled is None else shielded_from_anyio():
                    await self._ended.wait()
            except asyncio.CancelledError as another:
                cancelled = cancelled or another
                if not self._ended.is_set():
                    self._scope.cancel()
        try:
            if (raised := self._outcome()) is None:
                raised = cancelled
            if raised is None or raised is error:
                return raised is None
            context = raised.__context__
            try:
                raise raised
            finally:
                raised.__context__ = context  # and not the cancellation that we sent the body
        finally:
            # Otherwise an error would be part of a cycle, along with the arrays in its frames.
            raised = context = error = cancelled = self._failure = self._body_error = None

    def _outcome(self) -> BaseException | None:
        """The manager's error, and the body's if the manager ended without having seen that."""
        failure, unseen = self._failure, self._body_error
        if failure is None or unseen is None:
            return unseen if failure is None else failure
        others = BaseExceptionGroup("", [unseen]).split(lambda e: self._repeats_failure(e))[1]
        if others is None:
            return failure
        return BaseExceptionGroup(
            "the portal's manager failed, and the block failed too", [failure, *others.exceptions]
        )


def _closed() -> Exception:
    return trio.ClosedResourceError("this portal was closed when its `async with` ended")
