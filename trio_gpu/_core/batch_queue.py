"""Which of a batcher's items make the next batch, and when. Only rules: no I/O and no Trio.

Theory of operation
-------------------

Items go in order of arrival. Under overload that alone would answer no one, since the oldest items
are those about to expire. So an item that might not last until the end of the batch is *passed
over*. That is judged by the longest that the batch may take, because in a long queue a whole batch
is equally near its deadline, and would be lost together.

This caution costs little, because an item that is passed over is not refused. Any room left in the
batch goes to those items, latest deadline first, as long as the larger batch makes none of its
items late. So a wrong estimate changes the order, but never leaves the model idle. Where deadlines
are too short for a full batch, the same rule makes a smaller one.

An item with less than half the time that it needs is the exception: it joins only if that makes the
batch no slower. A long batch of such items would fail anyway, and would use up the time of the
items that arrive meanwhile.

An item with no deadline is never passed over. A deadline is read once, but may be put off later. An
item that is still here after its deadline therefore counts as having none.

Some timeouts cannot be seen, and are learnt from those who leave (`Departures`). While
many do, the newest items go first, since they are the likeliest to last. But an item that has
outlasted those timeouts goes before them, so one that really has no deadline is not starved.

A batch that is not full may also wait a moment for the submitters that have just been answered, if
they have been coming straight back (`Returns`).

Adding or removing an item takes constant time, and passing it over takes logarithmic time, once.
"""

from __future__ import annotations

import heapq
import math
from collections import OrderedDict
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

from .batch_estimates import SPREAD, BatchTimes, Departures, Estimate, Returns

T = TypeVar("T")

_AT_ONCE = -math.inf


class Entry(Generic[T]):
    __slots__ = ("arrival", "deadline", "share", "value", "weight")
    arrival: float
    #: What it adds to the weight of the queue.
    share: float

    def __init__(self, value: T, weight: float, deadline: float) -> None:
        self.value, self.weight, self.deadline = value, weight, deadline

    def __lt__(self, other: Entry[T]) -> bool:
        """A heap gives the latest deadline first."""
        return self.deadline > other.deadline


class Batch(Generic[T]):
    def __init__(self, start: float, max_size: int) -> None:
        self.start, self._max_size = start, max_size
        self.entries: list[Entry[T]] = []
        self.weight = 0.0
        #: Whether a much heavier batch began before this one and ended while it ran. This one may
        #: then have spent its time waiting for that batch.
        self.was_behind_heavier = False

    def admit(self, entry: Entry[T]) -> bool:
        """Add an entry if it fits. The first always does, so one that is too heavy goes alone."""
        weight = self.weight + entry.weight
        if weight > self._max_size and self.entries:
            return False
        self.entries.append(entry)
        self.weight = weight
        return True


class BatchQueue(Generic[T]):
    def __init__(
        self, max_size: int, max_delay: float, max_pending: float, concurrency: int = 1
    ) -> None:
        self._max_size, self._max_delay, self._max_pending = max_size, max_delay, max_pending
        self.concurrency = concurrency
        #: Those that have been taken, and have not finished.
        self.running: set[Batch[T]] = set()
        self._in_line: OrderedDict[Entry[T], None] = OrderedDict()
        self._passed_over: OrderedDict[Entry[T], None] = OrderedDict()
        #: The same entries as a heap, among some that have left since.
        self._by_deadline: list[Entry[T]] = []
        #: How many entries wait, and their weight.
        self.count = 0
        self._weight = 0.0
        self._times, self._departures, self._returns = BatchTimes(), Departures(), Returns()
        #: Waiting any longer than this for submitters to come back would risk an entry's deadline.
        self._wait_limit = _AT_ONCE
        #: We also stop waiting once this many entries are here, to leave some for the other batches
        #: that may run at the same time.
        self._fair_share = math.inf
        #: Every entry that expired before this time has been removed. So one that is still here
        #: with an earlier deadline has had its deadline put off.
        self._expired_until = -math.inf
        #: When a batcher that has room for another batch should stop gathering.
        self.start_by = math.inf

    def has_room(self) -> bool:
        return self.count < self._max_pending

    def _is_full(self) -> bool:
        return self._weight >= self._max_size or not self.has_room()

    def add(self, entry: Entry[T], clock: Callable[[], float]) -> bool:
        """Queue an entry, and return whether the next batch is now due sooner than it was."""
        entry.arrival = now = clock()
        if not self.count:
            self._departures.note_idle(now)
        held_until = self._held_until()
        self._in_line[entry] = None
        self.count += 1
        # The share is capped, or adding a huge float to the sum would round the others away.
        entry.share = entry.weight if entry.weight < self._max_size else self._max_size
        self._weight += entry.share
        self._returns.arrive(now)
        is_released = False
        if now < held_until:
            self._wait_limit = min(self._wait_limit, self._latest_start(entry.deadline, now))
            is_released = self._held_until() < held_until
        before = self.start_by
        if before == _AT_ONCE:
            return is_released
        if not self._max_delay or self._is_full():
            self.start_by = _AT_ONCE
        else:
            latest = self._latest_start(entry.deadline, now)
            self.start_by = min(before, now + self._max_delay, latest)
        return self.count == 1 or self.start_by < before or is_released

    def _latest_start(self, deadline: float, now: float) -> float:
        """When to stop waiting for more items: once half of this item's spare time has gone."""
        if deadline == math.inf or not self._times.count:
            return math.inf
        return now + (deadline - now - self._times.estimate().longest(self._max_size)) / 2

    def expect_back(self, batch: Batch[T], count: int, now: float) -> None:
        """This batch has finished, and has answered `count` submitters."""
        self._returns.expect(count, now, (now - batch.start) / (len(self.running) + 1))
        if now < self._returns.wait_until and not self._is_full():
            elsewhere = self._returns.away + sum(len(other.entries) for other in self.running)
            self._fair_share = (self.count + elsewhere) / self.concurrency
            deadline = min((entry.deadline for entry in self.entries()), default=math.inf)
            self._wait_limit = self._latest_start(deadline, now)
        else:
            self._wait_limit = _AT_ONCE

    def ask_to_start(self) -> float:
        """A batch could start now. Says until when it should wait for those just answered."""
        self._returns.note_could_start()
        return self._held_until()

    def _held_until(self) -> float:
        if self._wait_limit == _AT_ONCE or self.count >= self._fair_share or self._is_full():
            return _AT_ONCE
        return min(self._returns.wait_until, self._wait_limit)

    def note_departure(self, entry: Entry[T], now: float) -> None:
        """A submitter has been cancelled, in the queue or in a batch."""
        if now < entry.deadline:
            self._departures.add(now - entry.arrival, now)

    def remove(self, entry: Entry[T]) -> None:
        del (self._in_line if entry in self._in_line else self._passed_over)[entry]
        self.count -= 1
        self._weight -= entry.share
        if not self.count:
            self._weight, self.start_by = 0.0, math.inf

    def entries(self) -> list[Entry[T]]:
        return [*self._passed_over, *self._in_line]

    def take(self, now: float) -> Batch[T]:
        """The next batch. If any entry waits, it is not empty."""
        batch: Batch[T] = Batch(now, self._max_size)
        for entry in self._on_time(now):
            if self._is_too_long(batch, entry) or not batch.admit(entry):
                break
            self.remove(entry)
        else:
            if self._passed_over:
                self._fill(batch, self._times.estimate())
        if len(self._by_deadline) > 2 * len(self._passed_over):
            self._by_deadline = list(self._passed_over)
            heapq.heapify(self._by_deadline)
        self.running.add(batch)
        return batch

    def _is_too_long(self, batch: Batch[T], entry: Entry[T]) -> bool:
        """Whether this entry would lengthen the batch beyond its own unseen timeout."""
        waited = batch.start - entry.arrival
        if not (self._departures.may_leave(waited) and batch.entries):
            return False
        usual, timeout = self._times.estimate().usual, self._departures.timeout
        seconds = usual(batch.weight + entry.weight)
        # A timeout that no batch could meet is no reason to make a small one.
        return usual(entry.weight) <= timeout < waited + seconds and seconds > usual(batch.weight)

    def retake(self, entries: list[Entry[T]], now: float) -> Batch[T]:
        """A batch of some entries of one that has failed."""
        batch: Batch[T] = Batch(now, self._max_size)
        batch.entries, batch.weight = entries, sum(entry.weight for entry in entries)
        self.running.add(batch)
        return batch

    def finish(self, batch: Batch[T], now: float, succeeded: bool) -> None:
        self.running.remove(batch)
        # A submitter is cancelled a little after its deadline, so the present time proves nothing.
        # But if the deadline had passed when this batch began, the cancellation has come by now.
        self._expired_until = max(self._expired_until, batch.start)
        self._departures.end_period(len(batch.entries))
        # A batch that is sent ahead to a replica waits there for the one before it. If small ones
        # were blamed for that wait, they would seem no quicker than full ones, and not be made.
        for other in self.running:
            if other.start >= batch.start and SPREAD * other.weight < batch.weight:
                other.was_behind_heavier = True
        # A failure can be quick, and says nothing of the next batch.
        if succeeded and not batch.was_behind_heavier:
            self._times.add(batch.weight, now - batch.start)

    def _on_time(self, now: float) -> Iterator[Entry[T]]:
        """Yield the entries that can be answered in time. The caller must remove each in turn."""
        weight = min(self._weight, self._max_size)

        def is_on_time(entry: Entry[T]) -> bool:
            if not self._expired_until <= entry.deadline < math.inf:
                return True
            return now + self._times.estimate().longest(max(weight, entry.weight)) <= entry.deadline

        # Entries that were passed over arrived before all that are in line. One may be on time
        # again, because its deadline was put off or batches have become quicker.
        while self._passed_over and is_on_time(entry := next(iter(self._passed_over))):
            yield entry
        while self._passed_over and is_on_time(entry := self._latest_passed_over()):
            yield entry
        while self._in_line:
            entry = next(iter(self._in_line))
            if self._departures.may_leave(now - entry.arrival):
                entry = next(reversed(self._in_line))
            if is_on_time(entry):
                yield entry
            else:
                del self._in_line[entry]
                self._passed_over[entry] = None
                heapq.heappush(self._by_deadline, entry)

    def _latest_passed_over(self) -> Entry[T]:
        while self._by_deadline[0] not in self._passed_over:
            heapq.heappop(self._by_deadline)
        return self._by_deadline[0]

    def _fill(self, batch: Batch[T], estimate: Estimate) -> None:
        """Give the room that is left to those that were passed over."""
        # Those in the batch so far will be on time, however much of the room is used.
        end_by = math.inf
        while self._passed_over:
            entry = self._latest_passed_over()
            seconds = estimate.usual(batch.weight + entry.weight)
            is_hopeless = entry.deadline < batch.start + seconds / 2
            is_free = seconds <= estimate.usual(batch.weight)
            if batch.start + seconds > end_by or (is_hopeless and not is_free and batch.entries):
                break
            if not batch.admit(entry):
                break
            self.remove(entry)
            if batch.start + seconds <= entry.deadline:
                end_by = entry.deadline
