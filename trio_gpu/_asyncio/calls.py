"""A call from asyncio: the future that its task awaits, and the Trio task that answers it.

Each asyncio task that makes calls has a Trio task of its own, for as long as it lives. Starting one
costs as much as a whole small job on the GPU. And Trio's locks, like our reservations, belong to a
task, so one that served several callers would carry them from one to the next.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import sys
from collections.abc import Awaitable, Callable
from contextvars import Context, copy_context
from types import CoroutineType
from typing import Any, NoReturn

import trio
from trio.lowlevel import Abort, Task, current_task, reschedule, wait_task_rescheduled

from .._runtime import parking
from .._runtime.errors import clear_frames

#: After waking an asyncio task, Trio keeps running for this many rounds. That task often makes its
#: next call by then, and waking an idle guest would cost two hand-overs between threads.
_LINGER = 2


def shielded_from_anyio() -> contextlib.AbstractContextManager[object]:
    """Shield a wait from AnyIO, which cancels a task again on every iteration of the loop."""
    if "anyio._backends._asyncio" not in sys.modules:
        return contextlib.nullcontext()
    scope: contextlib.AbstractContextManager[object] = sys.modules["anyio"].CancelScope(shield=True)
    return scope


class Call(asyncio.Future[Any]):
    """The future of one call. Cancelling the task that awaits it cancels the Trio task too."""

    #: The scope of its Trio task, while that is at work on it.
    scope: trio.CancelScope | None = None
    #: If it was cancelled meanwhile, this is done once that task has cleaned up.
    cleaned_up: asyncio.Event | None = None
    #: What the Trio task raised after that.
    late_error: BaseException | None = None

    def cancel(self, msg: object = None) -> bool:
        if self.scope is not None and not self.done():
            self.cleaned_up = asyncio.Event()
            self.scope.cancel()
        return super().cancel(msg)

    def succeed(self, result: object) -> None:
        if not self.done():
            self.set_result(result)

    def fail(self, error: BaseException) -> None:
        if isinstance(error, StopIteration):
            error, error.__cause__ = RuntimeError("the function raised StopIteration"), error
        if self.done():
            self.late_error = error
        else:
            self.set_exception(error)

    def detach(self) -> None:
        """Note that the Trio task has finished with this call, including any clean-up."""
        self.scope = None
        if self.cleaned_up is not None:
            self.cleaned_up.set()

    async def clean_up(self, cancelled: asyncio.CancelledError) -> NoReturn:
        """Wait for the Trio task, however often the caller is cancelled."""
        with shielded_from_anyio():
            while self.cleaned_up is not None and not self.cleaned_up.is_set():
                with contextlib.suppress(asyncio.CancelledError):
                    await self.cleaned_up.wait()
        error, self.late_error = self.late_error, None
        if error is not None:
            clear_frames(error)
        try:
            # asyncio cancels a task only once, so an error that merely came at the same time must
            # not take the cancellation's place. An error in the clean-up does, as in asyncio.
            if error is not None and _follows_cancellation(error):
                raise error
            raise cancelled from error
        finally:
            del error, cancelled


def _follows_cancellation(error: BaseException | None) -> bool:
    while error is not None and not isinstance(error, trio.Cancelled):
        if isinstance(error, BaseExceptionGroup):
            return any(map(_follows_cancellation, (*error.exceptions, error.__context__)))
        error = error.__context__
    return error is not None


def _check_awaitable(result: object, async_fn: object) -> None:
    if not inspect.isawaitable(result):
        raise TypeError(
            f"portal.call takes an async function, and {async_fn!r} is not one: it returned "
            f"{type(result).__name__}. For blocking code, use portal.call(gpu.run_sync, fn)."
        )


class _Worker:
    """The Trio task that runs one asyncio task's calls."""

    __slots__ = ("_calls", "args", "async_fn", "call", "caller", "is_idle", "scope", "task")
    async_fn: Callable[..., Awaitable[object]]
    args: tuple[object, ...]

    def __init__(self, calls: Calls, caller: asyncio.Task[Any]) -> None:
        self._calls, self.caller = calls, caller
        self.scope = trio.CancelScope()
        self.call: Call | None = None
        self.is_idle = False

    async def serve(self) -> None:
        calls, nobody = self._calls, Context()
        self.task = task = current_task()
        calls.callers[task] = self.caller
        try:
            while self.call is not None:
                with self.scope:
                    while self.call is not None:
                        await self._answer()
                        if self.call.cleaned_up is not None:
                            break
                        await self._wait_for_next(nobody)
                # The call was cancelled, and a cancelled scope cannot be reused.
                if self.call is not None:
                    self.scope = trio.CancelScope()
                    await self._wait_for_next(nobody)
        finally:
            calls.retire(self)

    async def _answer(self) -> None:
        """Run the call and answer it.

        If it raises only `trio.Cancelled`, that propagates instead.
        """
        assert self.call is not None
        try:
            coroutine = self.async_fn(*self.args)
            if type(coroutine) is not CoroutineType:
                _check_awaitable(coroutine, self.async_fn)
            self.call.succeed(await coroutine)
        except (trio.Cancelled, GeneratorExit):
            raise
        except BaseExceptionGroup as group:
            if (errors := group.split(trio.Cancelled)[1]) is None:
                raise
            self.call.fail(errors)
            del errors  # or its traceback and this frame would form a cycle
        except BaseException as error:
            self.call.fail(error)
        finally:
            del self.async_fn, self.args

    async def _wait_for_next(self, nobody: Context) -> None:
        assert self.call is not None
        self.call.detach()
        self.call, self.task.context = None, nobody
        self._calls.linger()
        if not self._calls.closed:
            self.is_idle = True
            await wait_task_rescheduled(self._abort)

    def _abort(self, raise_cancel: object) -> Abort:
        self.is_idle = False
        return Abort.SUCCEEDED

    def wake(self, _: object = None) -> None:
        """Wake the idle worker.

        It runs the call that it has been given, or ends if there is none.
        """
        if self.is_idle:
            self.is_idle = False
            reschedule(self.task)


class Calls:
    def __init__(self) -> None:
        #: Whether new calls are refused.
        self.closed = False
        self._workers: dict[asyncio.Task[Any], _Worker] = {}
        #: For each Trio task here, the asyncio task that it acts for.
        self.callers: dict[Task, asyncio.Task[Any]] = {}
        #: Calls that were cut off by the block's end. They are failed once we know why it ended.
        self._unanswered: list[Call] = []
        #: The task in `serve`, and how many more rounds it is to cause.
        self._sleeper: parking.Group = {}
        self._rounds = 0

    async def serve(self, nursery: trio.Nursery) -> None:
        """Returns after `close`, while the calls that are under way go on in the nursery."""
        self._nursery = nursery
        try:
            while not self.closed:
                await parking.park(self._sleeper)
                while self._rounds > 1:
                    self._rounds -= 1
                    await trio.lowlevel.cancel_shielded_checkpoint()
        finally:
            self.closed = True
            for worker in self._workers.values():
                worker.wake()

    def linger(self) -> None:
        self._rounds = _LINGER
        if self._sleeper:
            parking.wake_all(self._sleeper)

    def close(self) -> None:
        self.closed = True
        parking.wake_all(self._sleeper)

    async def call(
        self, caller: asyncio.Task[Any], async_fn: Callable[..., Awaitable[Any]], args: Any
    ) -> Any:
        """The Trio task takes on the caller's name, and a copy of its context variables."""
        call = Call(loop=caller.get_loop())
        if self.closed or not (worker := self._worker_of(caller)):
            self._unanswered.append(call)
        else:
            worker.call, worker.async_fn, worker.args = call, async_fn, args
            call.scope = worker.scope
        try:
            return await call
        except asyncio.CancelledError as cancelled:
            await call.clean_up(cancelled)
        finally:
            # Or the caller's error would keep the call's memory, and in a cycle with its traceback.
            call = caller = worker = async_fn = args = None  # type: ignore[assignment]

    def _worker_of(self, caller: asyncio.Task[Any]) -> _Worker | None:
        """Return the caller's worker, starting one if need be.

        Returns None if the nursery has been cancelled and that worker is about to end.
        """
        if (worker := self._workers.get(caller)) is None:
            worker = self._workers[caller] = _Worker(self, caller)
            self._nursery.start_soon(worker.serve, name=caller.get_name())
            caller.add_done_callback(worker.wake, context=Context())
        elif worker.is_idle:
            worker.task.name, worker.task.context = caller.get_name(), copy_context()
            worker.wake()
        else:
            return None
        return worker

    def retire(self, worker: _Worker) -> None:
        if not hasattr(worker, "caller"):
            return
        del self._workers[worker.caller]
        worker.caller.remove_done_callback(worker.wake)
        del worker.caller  # which may have ended with an error whose traceback has the worker
        self.callers.pop(getattr(worker, "task", None), None)  # type: ignore[arg-type]
        call, worker.call, worker.is_idle = worker.call, None, False
        if call is not None:
            call.detach()
            if not call.done():
                self._unanswered.append(call)

    def fail_unanswered(self, make_error: Callable[[], Exception]) -> None:
        """Fail every call that the block's end cut off.

        Workers remain at this point only if a signal handler tore Trio's run down.
        """
        self.closed = True
        self._sleeper.clear()
        for worker in list(self._workers.values()):
            self.retire(worker)
        while self._unanswered:
            if not (call := self._unanswered.pop()).done():
                call.set_exception(make_error())
