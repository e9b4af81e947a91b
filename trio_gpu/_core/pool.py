"""Memory from the device, cut into spans and kept for reuse.

A span is in exactly one place: in a `Block`, in its list of spares, or merged into a hole. Spares
are returned by destructors, so on any thread and at any moment. They therefore move only by
`list.append` and `list.pop`, which are atomic; the lock guards everything else.

A span that has held a secret stays marked until it has been zeroed. It may be reused as it is by
whoever will overwrite it, but is zeroed before it becomes a hole or goes back to the driver.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import threading
from collections import defaultdict
from collections.abc import Callable

from .._backends.interface import Memory
from .blocks import ALIGNMENT, Block, Segment, Span

SEGMENT = 64 << 20
#: Larger spans get a segment to themselves, so that no small array keeps a large segment alive.
LARGE = SEGMENT // 2
_PAGE = 2 << 20
#: Merging this many spares takes a few milliseconds, which is as long as the loop may pause.
_QUICK_MERGE = 4096


def span_size(nbytes: int) -> int:
    """Four sizes for each power of two, so that a spare often fits the next request."""
    if nbytes > LARGE:
        return -(-nbytes // _PAGE) * _PAGE
    step = 1 << ((nbytes - 1).bit_length() - 3) if nbytes > 4 * ALIGNMENT else ALIGNMENT
    return -(-nbytes // step) * step or ALIGNMENT


class Pool:
    def __init__(self, memory: Memory, on_growth: Callable[[], None] = lambda: None) -> None:
        self.memory, self._on_growth = memory, on_growth
        self._lock = threading.Lock()
        #: Held while segments are being freed. They then count neither in the pool nor as the
        #: driver's free memory, so an allocation could fail for no lasting reason.
        self._shrinking = threading.Lock()
        self._spares: defaultdict[int, list[Span]] = defaultdict(list)
        self._large_spares: list[Span] = []
        #: (size, address, the segment's address), in order.
        self._holes: list[tuple[int, int, int]] = []
        self._segments: dict[int, Segment] = {}
        #: Given a size, returns the list of spares that fit. Callers may pop one instead of calling
        #: `take`, which is slower.
        self.spares = functools.lru_cache(maxsize=4096)(self._spares_for)

    def _spares_for(self, nbytes: int) -> list[Span]:
        return self._spares[span_size(nbytes)] if nbytes <= LARGE else []

    def take(self, nbytes: int) -> Span | None:
        """Return a span for the request, or None if the pool must `grow` first. Quick."""
        size = span_size(nbytes)
        with contextlib.suppress(IndexError):
            return self.spares(nbytes).pop()
        with self._lock:
            if size > LARGE:
                return self._take_large(size)
            span = self._carve(size)
            if span is None and sum(map(len, list(self._spares.values()))) <= _QUICK_MERGE:
                self._holes = _merged(self._drain())
                span = self._carve(size)
            return span

    def take_clean(self, nbytes: int) -> Span | None:
        """Return a span that holds no secret, or None if no hole has room for it. Quick."""
        with self._lock:
            return self._carve(size) if (size := span_size(nbytes)) <= LARGE else None

    def _take_large(self, size: int) -> Span | None:
        fitting = [span for span in self._large_spares[:] if size <= span.size <= size * 1.25]
        if not fitting:
            return None
        span = min(fitting, key=lambda span: span.size)
        self._large_spares.remove(span)
        return span

    def _carve(self, size: int) -> Span | None:
        holes = self._holes
        index = bisect.bisect_left(holes, (size,))
        if index == len(holes):
            return None
        room, address, segment = holes.pop(index)
        if room > size:
            bisect.insort(holes, (room - size, address + size, segment))
        return Span(address, size, self._segments[segment], self._spares[size])

    def _take_spares(self, *, secret: bool) -> list[Span]:
        """Take the small spares that hold secrets out of the pool, or those that hold none."""
        taken: list[Span] = []
        for spares in list(self._spares.values()):
            others: list[Span] = []
            with contextlib.suppress(IndexError):
                while True:
                    span = spares.pop()
                    (taken if span.secret is secret else others).append(span)
            spares += others
        return taken

    def _drain(self) -> list[tuple[int, int, int]]:
        """Take out of the pool all that can be merged."""
        free, self._holes = self._holes, []
        return free + _as_holes(self._take_spares(secret=False))

    def wipe(self, spans: list[Span]) -> None:
        """Zero spans that the caller has to itself. Slow."""
        if spans:
            self.memory.wipe([(address, size) for size, address, _ in _merged(_as_holes(spans))])
        for span in spans:
            span.mark_wiped()

    def merge(self) -> None:
        """Turn spares back into holes. Slow; the lock is not held for the zeroing or sorting."""
        with self._lock:
            secrets = self._take_spares(secret=True)
        self.wipe(secrets)
        with self._lock:
            free = self._drain()
        holes = _merged(free + _as_holes(secrets))
        with self._lock:
            self._holes = sorted(self._holes + holes)

    def fits(self, nbytes: int) -> bool:
        """Whether a hole has room for a small request."""
        size = span_size(nbytes)
        with self._lock:
            return size <= LARGE and bool(self._holes) and self._holes[-1][0] >= size

    def grow(self, nbytes: int) -> bool:
        """Add a segment with room for a request. Slow, or exclusive if `memory.exclusive`."""
        size = span_size(nbytes)
        for length in (size,) if size > LARGE else (SEGMENT, size):
            with self._shrinking:
                address = self.memory.allocate(length)
            if address is None:
                continue
            with self._lock:
                segment = self._segments[address] = Segment(address, length, size <= LARGE)
                if size > LARGE:
                    self._large_spares.append(Span(address, size, segment, self._large_spares))
                else:
                    bisect.insort(self._holes, (length, address, address))
            self._on_growth()
            return True
        return False

    def owns(self, block: Block) -> bool:
        return self._segments.get(block.span.segment.address) is block.span.segment

    def reserved_bytes(self) -> int:
        return sum(segment.size for segment in self._segments.copy().values())

    def free_bytes(self) -> int:
        """All that no block holds."""
        return sum(segment.size - segment.used for segment in self._segments.copy().values())

    def idle_bytes(self) -> int:
        """What `shrink` could give back."""
        return sum(each.size for each in self._segments.copy().values() if not each.used)

    def obtainable_bytes(self) -> int:
        """About how much more could be taken, if the pool grew as far as it can. Slow."""
        with self._shrinking:
            return self.free_bytes() + self.memory.available()

    def age(self) -> None:
        """Count one more period for each unused segment. The trimmer calls this on a timer."""
        for segment in self._segments.copy().values():
            segment.grow_older()

    def surplus(self, keep: int, age: int) -> list[Segment]:
        """The segments unused for `age` periods or more, except the `keep` small ones used last."""
        unused = [each for each in self._segments.copy().values() if not each.used]
        small = [each for each in unused if each.for_small_spans]
        kept = sorted(small, key=lambda segment: segment.age)[:keep]
        return [each for each in unused if each.age >= age and each not in kept]

    def shrink(self, keep: int = 0, age: int = 0) -> None:
        """Give the `surplus` back to the driver. Exclusive."""
        with self._shrinking:
            self.merge()
            with self._lock:
                # A span that has been taken but is not yet in a block leaves its segment looking
                # unused. So free only the segments that we find whole among the holes or the
                # spares.
                wanted = {(each.size, each.address) for each in self.surplus(keep, age)}
                whole = [hole for hole in self._holes if hole[:2] in wanted]
                large = [s for s in self._large_spares[:] if (s.size, s.address) in wanted]
                self._holes = [hole for hole in self._holes if hole[:2] not in wanted]
                for span in large:
                    self._large_spares.remove(span)
                idle = [address for _, address, _ in whole + _as_holes(large)]
                for address in idle:
                    del self._segments[address]
            self.wipe([span for span in large if span.secret])
            for address in idle:
                self.memory.free(address)


def _as_holes(spans: list[Span]) -> list[tuple[int, int, int]]:
    return [(span.size, span.address, span.segment.address) for span in spans]


def _merged(free: list[tuple[int, int, int]]) -> list[tuple[int, int, int]]:
    holes: list[tuple[int, int, int]] = []
    end = None
    for size, address, segment in sorted(free, key=lambda hole: hole[1]):
        if address == end and holes[-1][2] == segment:
            holes[-1] = (holes[-1][0] + size, holes[-1][1], segment)
        else:
            holes.append((size, address, segment))
        end = address + size
    return sorted(holes)
