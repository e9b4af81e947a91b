"""Coalescing users' work as the executor coalesces their waits.

`_core/batch_queue.py` decides what goes into a batch. This file has the runners: up to
`concurrency` Trio tasks, each of which takes one batch after another.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
import math
import operator
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial
from threading import get_ident
from time import perf_counter
from types import CoroutineType
from typing import Any, Generic, TypeVar

import outcome
import trio
from trio.lowlevel import enable_ki_protection, in_trio_task

from .._arrays.mistakes import check_awaited, note_unawaited
from .._asyncio import Bridge, as_trio_function, either_library
from .._asyncio.guest import GuestBridge
from .._core.batch_queue import Batch, BatchQueue, Entry
from .._errors import OverloadedError, logger
from .._runtime.scopes import plain_nursery
from .._runtime.tracer import note_batch
from . import batch_answers
from .batch_answers import AsyncioSubmitter, Submitter, TrioSubmitter

Item = TypeVar("Item")
Result = TypeVar("Result")

_BatchFn = Callable[[list[Item]], Awaitable[Sequence[Result | BaseException]]]

#: The loop's timers count whole milliseconds, so we spend a shorter wait going round the loop.
_SHORTEST_SLEEP = 1e-3


@dataclasses.dataclass(frozen=True)
class BatcherStatistics:
    """An item counts in just one of these at a time, `batches` and `failed` aside."""

    #: Items that are waiting for a batch now.
    pending: int
    #: Items that are in a batch now, and whose submitters still wait.
    running: int
    #: Calls of the batch function begun.
    batches: int
    #: Items whose submitters got a result, or an error, from their batch.
    answered: int
    #: Items whose submitters were cancelled first, or whose batcher was.
    abandoned: int
    #: Items that met `max_pending`.
    refused: int
    #: Of the items answered, those that got an error.
    failed: int = 0


@dataclasses.dataclass(frozen=True)
class BatchReport:
    """One call of the batch function, as `on_batch` is told of it."""

    #: Its items, and the sum of their weights.
    size: int
    weight: float
    #: From the `submit` of its oldest item until the call began.
    queued_seconds: float
    run_seconds: float
    #: What the call raised. An exception among its results does not count.
    error: BaseException | None


class Batcher(Generic[Item, Result]):
    """Made by `open_batcher`."""

    def __init__(
        self,
        async_fn: _BatchFn[Item, Result],
        queue: BatchQueue[Submitter[Item]],
        weight: Callable[[Item], float] | None,
        split_on_error: bool,
        on_batch: Callable[[BatchReport], object] | None,
    ) -> None:
        self._async_fn, self._queue, self._weight = as_trio_function(async_fn), queue, weight
        self._name = getattr(getattr(async_fn, "func", async_fn), "__name__", "batch")
        self._split_on_error, self._on_batch = split_on_error, on_batch
        #: The entries that have left the queue and whose submitters still wait, and for each,
        #: whether the batch function has its item at the moment.
        self._running: dict[Entry[Submitter[Item]], bool] = {}
        #: Halves of failed batches, to be run again before the queue. They run in order, so that a
        #: good half does not wait while the other is split further.
        self._halves: deque[list[Entry[Submitter[Item]]]] = deque()
        #: Runners are started as they are needed. Those with no batch wait in the lot.
        self._runners = 1
        self._idle = trio.lowlevel.ParkingLot()
        self._batches = self._answered = self._abandoned = self._refused = self._failed = 0
        self._thread, self._bridge = get_ident(), Bridge.current()
        self._closed = False

    @enable_ki_protection
    async def submit(self, item: Item, *, abandon_on_cancel: bool = True) -> Result:
        """Add an item to the next batch that has room for it, and return its result.

        Under Trio, the deadline of the cancel scopes around this call is the item's deadline. A
        cancelled call returns at once. With `abandon_on_cancel=False` it first waits for a batch
        that has started with its item, so that you may then reuse what the item refers to.
        """
        submitter: Submitter[Item]
        if in_trio_task():
            await trio.lowlevel.checkpoint_if_cancelled()
            submitter, deadline = TrioSubmitter(item), trio.current_effective_deadline()
        else:
            self._bridge.check()
            assert isinstance(self._bridge, GuestBridge)
            submitter, deadline = AsyncioSubmitter(item, self._bridge), math.inf
        if self._closed:
            raise trio.ClosedResourceError("this batcher was closed when its `async with` ended")
        if get_ident() != self._thread:
            raise RuntimeError(
                "this batcher belongs to an event loop in another thread: open one in this thread, "
                "or have that loop submit the item, with `trio.from_thread.run` or "
                "`asyncio.run_coroutine_threadsafe`"
            )
        queue = self._queue
        if not queue.has_room():
            self._refused += 1
            message = f"{queue.count} items are waiting for a batch already, which is max_pending"
            # A caller that tries again at once must not keep the batches from running.
            await self._bridge.yield_now()
            raise OverloadedError(message)
        weight = 1.0 if self._weight is None else _checked_weight(self._weight(item))
        entry: Entry[Submitter[Item]] = Entry(submitter, weight, deadline)
        if queue.add(entry, trio.current_time):
            self._idle.unpark()

        def leave() -> bool:
            queue.note_departure(entry, trio.current_time())
            if not abandon_on_cancel and self._running.get(entry):
                return False
            self._abandon(entry)
            return True

        result: Result = await submitter.wait(leave)
        return result

    def statistics(self) -> BatcherStatistics:
        """How many items are waiting and running, and what has become of the earlier ones."""
        return BatcherStatistics(
            pending=self._queue.count,
            running=len(self._running),
            batches=self._batches,
            answered=self._answered,
            abandoned=self._abandoned,
            refused=self._refused,
            failed=self._failed,
        )

    def _abandon(self, entry: Entry[Submitter[Item]]) -> None:
        if entry in self._running:
            del self._running[entry]
        else:
            self._queue.remove(entry)
        del entry.value  # the queue may keep the entry for a while, and an item can be large
        self._abandoned += 1

    def _dismiss(self, entry: Entry[Submitter[Item]]) -> None:
        entry.value.dismiss()
        self._abandon(entry)

    def _close(self) -> None:
        self._closed = True
        self._idle.unpark_all()

    @enable_ki_protection
    async def _serve(self) -> None:
        try:
            async with plain_nursery() as nursery:
                await self._run_batches(nursery)
        finally:
            self._closed = True
            for entry in (*self._running, *self._queue.entries()):
                self._dismiss(entry)

    @enable_ki_protection
    async def _run_batches(self, nursery: trio.Nursery) -> None:
        queue = self._queue
        while queue.count or self._halves or not self._closed:
            await self._gather()
            while batch := await self._take():
                if len(queue.running) == self._runners < queue.concurrency:
                    self._runners += 1
                    nursery.start_soon(self._run_batches, nursery, name="trio_gpu batcher")
                if queue.count or self._halves:
                    self._idle.unpark()
                self._finish(batch, await self._call(batch))
                await trio.lowlevel.checkpoint_if_cancelled()
                if queue.count or self._halves:
                    # Those who have just been answered may want to be in the next one too.
                    await trio.lowlevel.checkpoint()

    async def _gather(self) -> None:
        queue = self._queue
        while not (self._closed or self._halves):
            if not queue.count:
                await self._idle.park()
            elif trio.current_time() < queue.start_by:
                with trio.move_on_at(queue.start_by):
                    await self._idle.park()
            else:
                break
        await trio.lowlevel.checkpoint_if_cancelled()

    async def _take(self) -> Batch[Submitter[Item]] | None:
        queue, before = self._queue, -math.inf
        while True:
            now = trio.current_time()
            while self._halves:
                if half := [entry for entry in self._halves.popleft() if entry in self._running]:
                    return queue.retake(half, now)
            if not queue.count:
                return None
            until = queue.ask_to_start()
            if now >= until or self._closed:
                return queue.take(now)
            # A simulated clock moves only when every task sleeps.
            if until - now < _SHORTEST_SLEEP and now > before:
                await trio.lowlevel.checkpoint()
            else:
                with trio.move_on_at(until):
                    await self._idle.park()
            before = now

    async def _call(self, batch: Batch[Submitter[Item]]) -> list[Any] | BaseException:
        """Call the batch function, and return its results or its error.

        No long-lived frame may hold either, since they can keep device memory in use.
        """
        self._running.update(dict.fromkeys(batch.entries, True))
        self._batches += 1
        items = [entry.value.item for entry in batch.entries]
        start = perf_counter()
        try:
            return await self._call_unprotected(items)
        except BaseException as error:
            if batch_answers.stops_the_batcher(error):
                raise
            if isinstance(error, Exception):
                note_unawaited(error, items, "an item")
            return error
        finally:
            note_batch(f"{self._name} of {len(batch.entries)}", start, perf_counter())

    @trio.lowlevel.disable_ki_protection
    async def _call_unprotected(self, items: list[Item]) -> list[Any]:
        count = len(items)  # the function may change its list
        return batch_answers.checked_results(await self._async_fn(items), count)

    def _finish(self, batch: Batch[Submitter[Item]], results: list[Any] | BaseException) -> None:
        now, size = trio.current_time(), len(batch.entries)
        error = results if isinstance(results, BaseException) else None
        self._queue.finish(batch, now, error is None)
        for entry in batch.entries:
            if entry in self._running and not entry.value.wants_answer:
                self._dismiss(entry)
        answered_before = self._answered
        if isinstance(results, BaseException):
            self._fail(batch, results)
        else:
            batch_answers.clear_locals(each for each in results if isinstance(each, BaseException))
            self._answer(batch, results)
        if count := self._answered - answered_before:
            self._queue.expect_back(batch, count, now)
        if self._on_batch is not None:
            queued = batch.start - min(entry.arrival for entry in batch.entries)
            try:
                self._on_batch(BatchReport(size, batch.weight, queued, now - batch.start, error))
            except BaseException as mishap:
                if batch_answers.stops_the_batcher(mishap):
                    raise
                logger.exception("on_batch raised an error, and the batcher goes on")

    def _fail(self, batch: Batch[Submitter[Item]], error: BaseException) -> None:
        batch_answers.clear_locals([error])
        size = len(batch.entries)
        waiting = [entry for entry in batch.entries if entry in self._running]
        if not waiting:
            logger.error(
                "a batch of %d failed after all of its submitters had left, with %s",
                size,
                batch_answers.without_text(error),
            )
        elif self._split_on_error and size > 1:
            kind = type(error).__name__
            logger.warning("a batch of %d failed with %s, and is run again in halves", size, kind)
            for entry in waiting:
                self._running[entry] = False
                if entry.value.is_cancelled:
                    self._dismiss(entry)
            middle = len(waiting) // 2
            self._halves += waiting[:middle], waiting[middle:]
        else:
            self._answer(batch, batch_answers.failures(error, size))

    def _answer(self, batch: Batch[Submitter[Item]], results: Sequence[Any]) -> None:
        for entry, result in zip(batch.entries, results, strict=True):
            if self._running.pop(entry, False):
                failed = isinstance(result, BaseException)
                self._answered += 1
                self._failed += failed
                answer = outcome.Error(result) if failed else outcome.Value(result)
                entry.value.answer(answer)
                del entry.value


def _checked_weight(weight: Any) -> float:
    if not hasattr(weight, "__float__"):
        if isinstance(weight, CoroutineType):
            weight.close()
            raise TypeError("weight must be a plain function, not an async one")
        raise TypeError(f"weight(item) must be a number, not {type(weight).__name__}")
    number = float(weight)  # a sum of NumPy's small integers would wrap around
    if not 0 <= number < math.inf:
        raise ValueError(f"weight(item) must be finite, and 0 or more, not {weight}")
    return number


def _checked_count(value: int, name: str) -> int:
    check_awaited(value, name)
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} is a whole number, not {value!r}")
    if value < 1:
        raise ValueError(f"{name} must be at least 1, not {value}")
    return operator.index(value)


def open_batcher(
    async_fn: _BatchFn[Item, Result],
    *,
    max_size: int,
    max_delay: float = 0.0,
    max_pending: int | None = None,
    concurrency: int = 1,
    weight: Callable[[Item], float] | None = None,
    split_on_error: bool = False,
    on_batch: Callable[[BatchReport], object] | None = None,
) -> AbstractAsyncContextManager[Batcher[Item, Result]]:
    """Gather submitted items into calls of `async_fn(items)`, which returns a result for each.

    Items gather while `concurrency` batches are running, and for at most `max_delay` seconds when
    fewer are. Each counts for `weight(item)`, or else 1, against `max_size`. They go in order of
    arrival, except that those which would miss their deadlines give way to those which would not.
    With `max_pending` items waiting, `submit` raises `OverloadedError`. An exception among the
    results is raised in that item's submitter alone. With `split_on_error`, a batch that raises is
    run again in halves, until only the items that fail alone have failed. `on_batch` is given a
    `BatchReport` after each call.
    """
    if not callable(async_fn):
        raise TypeError(f"open_batcher takes an async function of a list, not {async_fn!r}")
    check_awaited(max_delay, "max_delay")
    if math.isnan(max_delay) or max_delay < 0:
        raise ValueError(f"max_delay is a number of seconds, 0 or more, not {max_delay}")
    if weight is not None and not callable(weight):
        raise TypeError(f"weight is a function of an item, such as len, not {weight!r}")
    if on_batch is not None and (not callable(on_batch) or inspect.iscoroutinefunction(on_batch)):
        raise TypeError(f"on_batch is a plain function of a BatchReport, not {on_batch!r}")
    queue: BatchQueue[Submitter[Item]] = BatchQueue(
        _checked_count(max_size, "max_size"),
        float(max_delay),
        math.inf if max_pending is None else _checked_count(max_pending, "max_pending"),
        _checked_count(concurrency, "concurrency"),
    )
    make = partial(Batcher[Item, Result], async_fn, queue, weight, split_on_error, on_batch)
    return either_library(_open(make), "open_batcher")


@asynccontextmanager
@enable_ki_protection
async def _open(make: Callable[[], Batcher[Item, Result]]) -> AsyncIterator[Batcher[Item, Result]]:
    await trio.lowlevel.checkpoint()
    batcher = make()  # only here is it known which run, and which library, has entered the block
    served = trio.Event()

    @enable_ki_protection
    async def serve() -> None:
        try:
            await batcher._serve()
        finally:
            served.set()

    async with plain_nursery() as nursery:
        nursery.start_soon(serve, name="trio_gpu batcher")
        try:
            yield batcher
        except Exception:
            batcher._close()
            # An error in the body is no reason to fail other tasks' items.
            with contextlib.suppress(trio.Cancelled):
                await served.wait()
            raise
        finally:
            batcher._close()
