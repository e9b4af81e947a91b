"""The planner: takes a batch through the device in pieces, within the memory that a call may use.

An algorithm says what its messages cost, and what to do with a piece. Each of a few *lanes* is a
fork that takes the next piece, uploads it, works on it, and waits. While one lane uploads, another
computes and a third downloads; and only one piece for each lane is ever on the device.

Under a `memory_limit` or a reservation, the lanes together take at most half of it, and each piece
reserves its memory first. Otherwise many calls would each get their first array, together reach the
limit, and all fail for want of a second.
"""

from __future__ import annotations

import sys
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import AbstractAsyncContextManager, nullcontext
from itertools import chain, islice
from typing import NamedTuple, TypeAlias

import trio

from .. import GpuContext
from .._api import library
from ._batch import Batch, cut

#: Does one piece, and waits for it. The slice counts messages, or the bytes of one long message.
Work: TypeAlias = Callable[[GpuContext, slice], Awaitable[None]]

LANES = 4
#: Copying this much takes longer than a piece's Python does. With more, the later lanes would wait
#: too long for their first piece.
PIECE_BYTES = 16 << 20
UNLIMITED = sys.maxsize
_GRAIN = 256


class Cost(NamedTuple):
    """Each byte of `batch` takes `per_byte` of device memory, while its piece is there."""

    batch: Batch
    per_byte: float
    #: The most of those bytes in a piece. None means `PIECE_BYTES`.
    most_bytes: int | None = None


def spans(total: int, size: int, *, backwards: bool = False) -> Iterator[slice]:
    """Cut `range(total)` into slices of `size`."""
    starts = range(0, total, size)[:: -1 if backwards else 1]
    return (slice(start, min(start + size, total)) for start in starts)


class Plan:
    """Cuts `count` messages into pieces.

    A piece takes device memory for the bytes in `costs`, and `per_message` and `per_piece` besides.
    """

    def __init__(
        self,
        gpu: GpuContext,
        count: int,
        *costs: Cost,
        per_message: int = 0,
        per_piece: int = 0,
        most_messages: int = UNLIMITED,
    ) -> None:
        self._count, self._per_message, self._per_piece = count, per_message, per_piece
        self._costs = [cost for cost in costs if cost.per_byte and cost.batch.nbytes]
        self._limit, most_bytes = library.memory_limit(gpu), UNLIMITED
        if self._limit is not None:
            # A lane's part of half the limit. If both bytes and messages cost, each gets half that.
            shares = 2 * LANES * (2 if self._costs and per_message else 1)
            room = max(self._limit // shares, _GRAIN)
            if per_message:
                most_messages = min(most_messages, room // per_message)
            if self._costs:
                most_bytes = int(room / sum(cost.per_byte for cost in self._costs))
        self._sizes = []
        for cost in self._costs:
            size = min(most_bytes, cost.most_bytes or PIECE_BYTES)
            self._sizes.append((cost.batch, max(size - size % _GRAIN, _GRAIN)))
        #: The most messages in a piece.
        self.most_messages = max(most_messages, 1)
        #: The most bytes in a piece of one long message. If it has to be cut, a multiple of 256.
        self.size = min([size for _, size in self._sizes], default=UNLIMITED)

    def pieces(self) -> Iterator[slice]:
        return cut(self._count, self.most_messages, self._sizes)

    def is_long(self, span: slice) -> bool:
        """Whether this piece is one message that is too long to go at once."""
        alone = span.stop - span.start == 1
        return alone and any(batch.bytes_in(span) > size for batch, size in self._sizes)

    def _memory(self, span: slice) -> int:
        memory = self._per_piece + self._per_message * (span.stop - span.start)
        for cost, (batch, size) in zip(self._costs, self._sizes, strict=True):
            memory += int(cost.per_byte * min(batch.bytes_in(span), size))
        return int(memory)

    def memory_for_bytes(self, nbytes: int) -> int:
        """The device memory for so many bytes of one message."""
        copies = sum(cost.per_byte * min(nbytes, cost.batch.longest) for cost in self._costs)
        return self._per_piece + self._per_message + int(copies)

    def taking_turns(
        self, gpu: GpuContext, pieces: int = LANES + 2
    ) -> AbstractAsyncContextManager[GpuContext]:
        """Reserve memory for all of a long message's work, since it keeps arrays between pieces.

        By default that is a piece for every lane, and two more for the arrays that it keeps.
        """
        if self._limit is None:
            return nullcontext(gpu)
        memory = pieces * self.memory_for_bytes(self.size)
        return library.Reserving(gpu, min(memory, self._limit // 2))

    async def run(self, gpu: GpuContext, work: Work, work_on_long: Work | None = None) -> None:
        """Do all the pieces. Long messages come last and one at a time, as each uses every lane."""
        fits = all(batch.nbytes <= size for batch, size in self._sizes)
        if fits and self._limit is None and 0 < self._count <= self.most_messages:
            return await work(gpu, slice(0, self._count))
        if work_on_long is None or fits:
            return await self.each(gpu, self.pieces(), work)
        long: list[slice] = []

        def short() -> Iterator[slice]:
            for span in self.pieces():
                if self.is_long(span):
                    long.append(span)
                else:
                    yield span

        if first := next(others := short(), None):
            await self.each(gpu, chain([first], others), work)
        for span in long:
            await work_on_long(gpu, span)

    def each(
        self, gpu: GpuContext, pieces: Iterable[slice], work: Work, *, in_order: bool = False
    ) -> Awaitable[None]:
        """Do these runs of messages: several at a time, unless they have to go `in_order`."""
        return self._through_lanes(gpu, pieces, work, self._memory, in_order)

    def each_span(
        self, gpu: GpuContext, nbytes: int, work: Work, size: int | None = None
    ) -> Awaitable[None]:
        """Do the `nbytes` of one message, in spans of `size` or as long as may be."""

        def memory(span: slice) -> int:
            return self.memory_for_bytes(span.stop - span.start)

        return self._through_lanes(gpu, spans(nbytes, size or self.size), work, memory, False)

    async def _through_lanes(
        self,
        gpu: GpuContext,
        pieces: Iterable[slice],
        work: Work,
        memory: Callable[[slice], int],
        in_order: bool,
    ) -> None:
        async def in_turn(context: GpuContext, piece: slice) -> None:
            async with library.Reserving(context, memory(piece)) as reserved:
                await work(reserved, piece)

        step, pieces = work if self._limit is None else in_turn, iter(pieces)
        if not (first := list(islice(pieces, LANES))):
            return await gpu.synchronize()  # a call with nothing to do is a checkpoint too
        # Under a small limit, even the smallest piece may leave no room for a second lane.
        no_room = self._limit is not None and memory(first[0]) > self._limit // 2
        if len(first) > 1 and not (in_order or no_room):
            return await _on_forks(gpu, len(first), chain(first, pieces), step)
        for piece in chain(first, pieces):  # with no fork, so that it shares the context's syncs
            await step(gpu, piece)


async def _on_forks(gpu: GpuContext, lanes: int, pieces: Iterator[slice], work: Work) -> None:
    errors: list[Exception] = []

    async def lane() -> None:
        try:
            async with gpu.fork(abandon_on_cancel=True) as fork:
                try:
                    for piece in pieces:
                        await work(fork, piece)
                except BaseException:
                    # Leave at once, but let the caller's next wait cover what is still queued.
                    library.follow(gpu, fork)
                    raise
        except Exception as error:
            # Lanes fail alike, and the caller expects one bare error rather than a group.
            errors.append(error)
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for _ in range(lanes):
            nursery.start_soon(lane)
    if errors:
        try:
            raise errors[0]
        finally:
            errors.clear()  # or the error, its frames and their arrays would form a cycle
