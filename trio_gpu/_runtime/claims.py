"""Makes calls that write to the same host memory take turns: `run`, and `to_host` with an `out`.

`run` copies an array up, and later copies it back whole. If two calls overlapped, the second to end
would undo the first. So a call *claims* what it will write back. Later calls that read or write any
of it wait, in order of arrival. A call that takes long to copy an array up also keeps later writers
waiting until it has.

Most arrays own their memory, and two such arrays cannot overlap: their identity is claim enough.
Only while a view is involved are addresses worked out, which takes longer than a small job.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable
from operator import itemgetter
from typing import Any

import numpy.typing as npt
import trio
from numpy.lib.array_utils import byte_bounds

from . import parking
from .errors import NotReady

_Array = npt.NDArray[Any]
#: Arrays taken to be written, each with its new values and whatever keeps those valid.
Results = list[tuple[_Array, _Array, object]]
_start, _stop = itemgetter(0), itemgetter(1)


class Claim:
    __slots__ = ("ahead", "behind", "ranges", "released", "waiter")

    def __init__(self) -> None:
        self.ranges: list[tuple[int, int]] = []
        #: How many claims must end before its turn, and the claims that wait for its end.
        self.ahead = 0
        self.behind: list[Claim] = []
        self.released = False
        self.waiter: parking.Group = {}


class Claims:
    """Those of one Trio run, whichever executors its calls are on."""

    def __init__(self) -> None:
        #: Arrays that own their memory, by `id`. It is used only while no claim is by address.
        self._whole: dict[int, _Array] = {}
        #: Ranges of addresses, apart and in order, each with the latest claim on it.
        self._latest: list[tuple[int, int, Claim]] = []
        #: The claims of those who are reading. They may overlap, and there are few.
        self._readers: set[Claim] = set()
        #: Whether there is any claim by address.
        self._by_address = False
        #: The claims that `take_nowait` made, or that were made for it, by `id` of the array.
        self._taken: dict[int, Claim] = {}

    def take_nowait(self, array: _Array, written: bool) -> None:
        """For a call that copies the array at once. If it is `written`, `give_back` follows."""
        if self._by_address or array.base is not None:
            self._take_by_address(array, written)
        elif id(array) in self._whole:
            raise NotReady
        elif written:
            self._whole[id(array)] = array

    def give_back(self, results: Results, write: bool) -> None:
        """Empty the list, and with `write`, copy each array's new values into it."""
        while results:
            array, values, _ = results.pop()
            if self._whole.pop(id(array), None) is None:
                self.release(self._taken.pop(id(array)))
            if write:
                array[...] = values

    def _take_by_address(self, array: _Array, written: bool) -> None:
        if not (written or self._whole or self._latest):
            return
        self._index_whole()
        start, stop = byte_bounds(array)
        if self._overlapping(start, stop) or id(array) in self._taken:
            raise NotReady
        if written:
            if self._readers_of(start, stop):
                raise NotReady
            self._taken[id(array)] = self._add(Claim(), start, stop)

    def _index_whole(self) -> None:
        while self._whole:
            key, array = self._whole.popitem()
            self._taken[key] = self._add(Claim(), *byte_bounds(array))

    def join(self, written: Iterable[_Array], read: Iterable[_Array]) -> Claim:
        """Take a place in line. Then `wait_for_turn`, and whatever happens, `release` it."""
        self._index_whole()
        claim, to_write = Claim(), [byte_bounds(array) for array in written]
        wanted = (*to_write, *map(byte_bounds, read))
        writers = {self._latest[i][2] for each in wanted for i in self._overlapping(*each)}
        for earlier in writers.union(*(self._readers_of(*each) for each in to_write)):
            earlier.behind.append(claim)
            claim.ahead += 1
        for start, stop in to_write:
            self._add(claim, start, stop)
        return claim

    def read(self, arrays: Iterable[_Array]) -> Claim:
        """Keep later writers from the arrays, until `release`."""
        claim = Claim()
        claim.ranges += map(byte_bounds, arrays)
        if claim.ranges:
            self._index_whole()
            self._readers.add(claim)
            self._by_address = True
        return claim

    def _readers_of(self, start: int, stop: int) -> list[Claim]:
        return [
            claim
            for claim in self._readers
            if any(max(start, first) < min(stop, last) for first, last in claim.ranges)
        ]

    async def wait_for_turn(self, claim: Claim) -> None:
        if claim.ahead:
            await parking.park(claim.waiter)

    def release(self, claim: Claim) -> None:
        """One that was cancelled keeps its place until its turn, for the sake of those behind."""
        if claim.released:
            return
        claim.released = True
        self._readers.discard(claim)
        ended = [] if claim.ahead else [claim]
        while ended:
            claim = ended.pop()
            for start, stop in claim.ranges:
                span = self._overlapping(start, stop)
                part = slice(span.start, span.stop)
                self._latest[part] = [
                    entry for entry in self._latest[part] if entry[2] is not claim
                ]
            for later in claim.behind:
                later.ahead -= 1
                if not later.ahead:
                    parking.wake_all(later.waiter)
                    if later.released:
                        ended.append(later)
        self._by_address = bool(self._latest or self._readers)

    def _overlapping(self, start: int, stop: int) -> range:
        """Places in `_latest`."""
        first = bisect.bisect_right(self._latest, start, key=_stop)
        last = bisect.bisect_left(self._latest, stop, key=_start) if start < stop else first
        return range(first, max(first, last))

    def _add(self, claim: Claim, start: int, stop: int) -> Claim:
        if start < stop:
            span, latest = self._overlapping(start, stop), self._latest
            entries = [(start, stop, claim)]
            if span and (left := latest[span[0]])[0] < start:
                entries.insert(0, (left[0], start, left[2]))
            if span and (right := latest[span[-1]])[1] > stop:
                entries.append((stop, right[1], right[2]))
            latest[span.start : span.stop] = entries
            claim.ranges.append((start, stop))
            self._by_address = True
        return claim


_of_this_run = trio.lowlevel.RunVar[Claims]("trio_gpu claims")


def of_this_run() -> Claims:
    try:
        return _of_this_run.get()
    except LookupError:
        _of_this_run.set(claims := Claims())
        return claims
