"""How a batch's results and errors reach the tasks that submitted its items.

An asyncio task waits by itself. To have a Trio task wait for it would cost more than all the rest
of `submit`, and a decoding stream would pay that for every token.

The text of a batch's error may quote any of its items, and a server may send an error's text to
its client. So that text is shown only to a submitter whose item was alone in the batch.
"""

from __future__ import annotations

import abc
import contextlib
import gc
import traceback
from collections.abc import Callable, Iterable, Mapping, MappingView, Sequence, Set
from numbers import Number
from types import CoroutineType
from typing import Any, Generic, NoReturn, TypeVar

import outcome
import trio
from trio.lowlevel import Abort, RaiseCancelT, enable_ki_protection

from .._arrays.mistakes import check_awaited
from .._asyncio.guest import GuestBridge

Item = TypeVar("Item")

#: These end the batcher. Any other error fails only its batch, even a Rust panic, which is not an
#: `Exception`.
_STOPPING = (trio.Cancelled, KeyboardInterrupt, SystemExit, GeneratorExit)
#: How many characters of the cause a submitter's message repeats.
_LONGEST_QUOTE = 500


class Submitter(abc.ABC, Generic[Item]):
    item: Item
    #: Whether it has been cancelled, and is only waiting for its batch to end.
    is_cancelled = False
    wants_answer = True

    @abc.abstractmethod
    async def wait(self, leave: Callable[[], bool]) -> Any:
        """Wait for the answer. On cancellation, call `leave`, and keep waiting if that is False."""

    @abc.abstractmethod
    def answer(self, answer: outcome.Outcome[Any]) -> None: ...

    def dismiss(self) -> None:
        """Wake it without an answer: it raises its cancellation, or `ClosedResourceError`."""
        self.answer(outcome.capture(self._raise_why))

    def _raise_why(self) -> NoReturn:
        raise trio.ClosedResourceError("the batcher was cancelled before this item ended")


class TrioSubmitter(Submitter[Item]):
    """A Trio task. If it stays after a cancellation, it still gets its answer.

    Trio then cancels it at its next checkpoint.
    """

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
    """An asyncio task. If it stays after a cancellation, it gets no answer.

    It must raise that cancellation in the end, because asyncio cancels a task only once.
    """

    def __init__(self, item: Item, bridge: GuestBridge) -> None:
        self.item, self._sleeper = item, bridge.sleeper(lingers=True)
        #: A list, so that the answer can be popped. An error kept here would form a reference cycle
        #: with the frame of `wait`.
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


class BadResults(ValueError):
    """The batch function did not return a result for each item. The text quotes no item."""


def checked_results(results: Any, count: int) -> list[Any]:
    """Return the batch function's results as a list, with one for each item.

    We refuse iterables that are surely mistakes: a mapping, a string, bytes, a table or a set would
    yield keys, characters, numbers, columns or an arbitrary order.
    """
    if isinstance(results, CoroutineType):
        try:
            check_awaited(results, "what the batch function returned")
        except TypeError as error:
            raise BadResults(*error.args) from None
    if (
        isinstance(results, Mapping | str | bytes | bytearray | memoryview | Number | None)
        or (isinstance(results, Set) and not isinstance(results, MappingView | Sequence))
        or hasattr(type(results), "columns")
    ):
        raise BadResults(
            f"the batch function returned a {type(results).__name__}: return a list with a result "
            "for each item, in the items' order"
        )
    listed = list(results)
    if len(listed) != count:
        raise BadResults(f"the batch function returned {len(listed)} results for {count} items")
    return listed


def stops_the_batcher(error: BaseException) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return error.subgroup(_STOPPING) is not None
    return isinstance(error, _STOPPING)


def failures(cause: BaseException, count: int) -> list[RuntimeError]:
    """An error for each of a batch's submitters. They share one message."""
    message = f"this item's batch failed with {type(cause).__name__}"
    if count == 1 or isinstance(cause, BadResults):
        with contextlib.suppress(Exception):  # `str` runs the user's code
            message += f": {str(cause)[:_LONGEST_QUOTE]}"
    else:
        message += f", which is this error's __cause__. Any of its {count} items may be to blame"
    errors = [RuntimeError(message) for _ in range(count)]
    for error in errors:
        error.__cause__ = cause
    return errors


def without_text(error: BaseException) -> str:
    """An error's type, and where it was raised."""
    return "".join([f"{type(error).__name__}\n", *traceback.format_tb(error.__traceback__)]).strip()


def clear_locals(errors: Iterable[BaseException]) -> None:
    """Let go of the arrays in these errors' frames, whose memory the next batch may need."""
    seen: set[int] = set()
    unseen: list[BaseException | None] = list(errors)
    while unseen:
        if (error := unseen.pop()) is None or id(error) in seen:
            continue
        seen.add(id(error))
        unseen += error.__cause__, error.__context__
        if isinstance(error, BaseExceptionGroup):
            unseen += error.exceptions
        for frame, _ in traceback.walk_tb(error.__traceback__):
            # Clear only frames that have ended, which are those that the collector tracks. Before
            # Python 3.13, clearing any other would close the coroutine of a task that caught the
            # error and is still running.
            if gc.is_tracked(frame):
                with contextlib.suppress(RuntimeError):
                    frame.clear()
