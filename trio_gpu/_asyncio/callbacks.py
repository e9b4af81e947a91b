"""A user's async function, which Trio awaits, run under the library that it came from."""

from __future__ import annotations

import asyncio
import inspect
from collections.abc import Awaitable, Callable
from functools import partial
from traceback import walk_tb
from typing import Any, NoReturn, TypeVar

import outcome
from trio.lowlevel import Abort, current_task, reschedule, wait_task_rescheduled

from .._runtime.bridge import Bridge
from .guest import GuestBridge

T = TypeVar("T")


def as_trio_function(async_fn: Callable[..., Awaitable[T]]) -> Callable[..., Awaitable[T]]:
    """Call this in the Trio task that has been given `async_fn`."""
    bridge = Bridge.current()
    if isinstance(bridge, GuestBridge) and bridge.acts_for_asyncio():
        return partial(_in_asyncio_task, bridge, async_fn)
    return partial(_in_this_task, async_fn)


async def _in_this_task(async_fn: Callable[..., Awaitable[T]], *args: object) -> T:
    try:
        return await async_fn(*args)
    except RuntimeError as error:
        _note_wrong_library(error, "asyncio", "Trio")
        raise


def _note_wrong_library(error: BaseException, used: str, running: str) -> None:
    """Each library has its own obscure words for being called outside its tasks."""
    *_, (frame, _) = walk_tb(error.__traceback__)
    symptom = "no running event loop" if used == "asyncio" else "must be called from async context"
    if error.args == (symptom,) and frame.f_globals.get("__name__", "").startswith(used.lower()):
        error.args = (
            f"this function uses {used}, but it was passed from a task of {running}, and so runs "
            f"under {running}",
        )


async def _answer(async_fn: Callable[..., Awaitable[T]], args: tuple[object, ...]) -> T:
    try:
        if not inspect.isawaitable(waiting := async_fn(*args)):
            raise TypeError(
                f"expected an async function, but this one returned {type(waiting).__name__}"
            )
        return await waiting
    except RuntimeError as error:
        _note_wrong_library(error, "Trio", "asyncio")
        raise


async def _in_asyncio_task(
    bridge: GuestBridge, async_fn: Callable[..., Awaitable[T]], *args: object
) -> T:
    """Cancellation cancels the asyncio task, and waits for it."""
    waiter = current_task()
    cancellations: list[Callable[[], NoReturn]] = []
    # Not `create_task`: an eager task factory would run the function inside this Trio task.
    task = asyncio.Task(_answer(async_fn, args), loop=bridge.loop, name=waiter.name)

    def wake(_: object) -> None:
        if not bridge.has_ended:
            reschedule(waiter, outcome.Value(None))

    def cancel(raise_cancel: Callable[[], NoReturn], task: asyncio.Task[Any] = task) -> Abort:
        cancellations.append(raise_cancel)
        task.cancel()
        return Abort.FAILED

    task.add_done_callback(wake)
    bridge.linger()
    try:
        await wait_task_rescheduled(cancel)
        if not task.cancelled():
            return task.result()
    finally:
        del task, cancel  # or an error, its traceback and the arrays in it would form a cycle
    if cancellations:
        cancellations[0]()
    raise RuntimeError("the asyncio task that ran this function was cancelled")
