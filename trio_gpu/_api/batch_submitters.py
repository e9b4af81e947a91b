"""A task that waits for its item's result, under Trio or under asyncio.

An asyncio task waits by itself. To have a Trio task wait for it would cost more than all the rest
of `submit`, and a decoding stream pays that for every token.
"""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import Any, Generic, NoReturn, TypeVar

import outcome
import trio
from trio.lowlevel import Abort, RaiseCancelT, enable_ki_protection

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
        self.item, self._sleeper = item, bridge.sleeper(lingers=True)
        #: It is popped, or else an error would form a cycle with the frame of `wait`.
        self._answers: list[outcome.Outcome[Any]] = []

    async def wait(self, leave: Callable[[], bool]) -> Any:
        def abort(_: object) -> Abort:
            if leave():
                return Abort.SUCCEEDED
            self.is_cancelled, self.wants_answer = True, False
            return Abort.FAILED

        await self._sleeper.wait(abort)
        return self._answers.pop().unwrap()

    def answer(self, answer: outcome.Outcome[Any]) -> None:
        self._answers.append(answer)
        self._sleeper.wake()
