"""Trio scopes that keep our own tasks and waits out of the caller's sight."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Generic, NoReturn, TypeVar

import trio
from trio.lowlevel import enable_ki_protection

T = TypeVar("T")


@asynccontextmanager
@enable_ki_protection
async def plain_nursery() -> AsyncIterator[trio.Nursery]:
    """A nursery for our own tasks. An exception comes out of it as itself, not in a group."""
    try:
        async with trio.open_nursery() as nursery:
            yield nursery
        return
    except BaseExceptionGroup as group:
        error = max(group.exceptions, key=_urgency)
    try:
        raise error
    finally:
        del error  # or this frame, its traceback and the arrays in it would form a cycle


class Uninterrupted(Generic[T]):
    """Keeps Ctrl-C out of contextlib's own frames, where it would skip the clean-up."""

    def __init__(self, manager: AbstractAsyncContextManager[T], opener: str) -> None:
        #: `opener` is the name of the function that the user called.
        self._manager, self._opener = manager, opener

    def __enter__(self) -> NoReturn:
        raise TypeError(f"use `async with {self._opener}(...)`, not `with`")

    def __exit__(self, *error: object) -> None:
        """Python looks for this before it calls `__enter__`."""

    @enable_ki_protection
    async def __aenter__(self) -> T:
        return await self._manager.__aenter__()

    @enable_ki_protection
    async def __aexit__(self, *error: Any) -> bool | None:
        return await self._manager.__aexit__(*error)


def _urgency(error: BaseException) -> int:
    return 0 if isinstance(error, trio.Cancelled) else 1 if isinstance(error, Exception) else 2


def _interrupted(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(KeyboardInterrupt) is not None
    # After a Trio cancellation the wait is cancelled by itself. asyncio cancels a task only once,
    # so we must skip the wait for it.
    return isinstance(error, KeyboardInterrupt | asyncio.CancelledError)


async def wait_at_exit(
    wait: Callable[[], Awaitable[object]], error: BaseException | None, *, abandon: bool
) -> None:
    """Do the final wait of an `async with` block, whose body raised `error` or nothing.

    With `abandon`, cancellation ends the wait, but never replaces `error`. Without it, the wait is
    shielded, and Ctrl-C is raised only after it.
    """
    if abandon:
        try:
            if not _interrupted(error):
                await wait()
        except trio.Cancelled:
            if error is None:
                raise
        return
    interrupted = False
    with trio.CancelScope(shield=True):
        while True:
            try:
                await wait()
                break
            except KeyboardInterrupt:
                interrupted = True
    if interrupted:
        raise KeyboardInterrupt
