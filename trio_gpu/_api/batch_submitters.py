"""A task that waits for its item's result, under Trio or under asyncio.

An asyncio task waits by itself. To have a Trio task wait for it would cost more than all the rest
of `submit`, and a decoding stream pays that for every token.
"""

from __future__ import annotations

import abc
import asyncio
import contextlib
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

import outcome
import trio
from trio.lowlevel import Abort, RaiseCancelT, enable_ki_protection

from .._asyncio.calls import shielded_from_anyio
from .._asyncio.guest import GuestBridge

Item = TypeVar("Item")


class Submitter(abc.ABC, Generic[Item]):
    item: Item
    #: Whether it has been cancelled, and only stays until its batch has ended.
    is_cancelled = False
    wants_answer = True

    @abc.abstractmethod
    async def wait(self, leave: Callable[[], bool]) -> Any:
        """Return the answer. If it is cancelled first, it calls `leave`, which may refuse."""

    @abc.abstractmethod
    def answer(self, answer: outcome.Outcome[Any]) -> None: ...

    def dismiss(self) -> None:
        """It will get no answer."""
        self.answer(outcome.capture(self._raise_why))

    def _raise_why(self) -> NoReturn:
        raise trio.ClosedResourceError("the batcher was cancelled before this item ended")


class TrioSubmitter(Submitter[Item]):
    """One that has stayed gets its answer, and is cancelled at its next checkpoint."""

    def __init__(self, item: Item) -> None:
        self.item, self._task = item, trio.lowlevel.current_task()

    @enable_ki_protection
    async def wait(self, leave: Callable[[], bool]) -> Any:
        def abort(raise_cancel: RaiseCancelT) -> Abort:
            if leave():
                return Abort.SUCCEEDED
            self.is_cancelled, self._raise_cancel = True, raise_cancel
            return Abort.FAILED

        return await trio.lowlevel.wait_task_rescheduled(abort)

    def answer(self, answer: outcome.Outcome[Any]) -> None:
        trio.lowlevel.reschedule(self._task, answer)

    def _raise_why(self) -> NoReturn:
        if self.is_cancelled:
            self._raise_cancel()
        super()._raise_why()


class AsyncioSubmitter(Submitter[Item]):
    """asyncio cancels a task only once, so one that has stayed must still raise that."""

    def __init__(self, item: Item, bridge: GuestBridge) -> None:
        self.item, self._bridge = item, bridge
        self._woken: asyncio.Future[None] = bridge.loop.create_future()
        #: It is popped, or else an error would form a cycle with the frame of `wait`.
        self._answers: list[outcome.Outcome[Any]] = []

    async def wait(self, leave: Callable[[], bool]) -> Any:
        try:
            await self._woken
        except asyncio.CancelledError:
            if not (self._answers or leave()):
                self.is_cancelled, self.wants_answer = True, False
                with shielded_from_anyio():
                    while not self._answers:
                        self._woken = self._bridge.loop.create_future()
                        with contextlib.suppress(asyncio.CancelledError):
                            await self._woken
            raise
        return self._answers.pop().unwrap()

    def answer(self, answer: outcome.Outcome[Any]) -> None:
        self._answers.append(answer)
        if not self._woken.done():
            self._woken.set_result(None)
        self._bridge.linger()
