"""Makes calls that write to the same host memory take turns: `run`, and `to_host` with an `out`.

`run` copies an array up, and later copies it back whole. If two calls overlapped, the second to end
would undo the first. So a call *claims* what it will write back. Later calls that read or write any
of it wait, in order of arrival. A call that takes long to copy an array up claims that too, which
keeps later writers waiting.

Arrays are given as `HostView`s, and count with all the addresses from their first to their last.
"""

cimport cython

from .._native.views cimport HostView

from bisect import bisect_left, insort

import trio

from . import parking


@cython.final
cdef class Range:
    cdef size_t start, stop
    cdef Claim claim


cdef Range new_range(size_t start, size_t stop, Claim claim):
    cdef Range new = Range.__new__(Range)
    new.start, new.stop, new.claim = start, stop, claim
    return new


@cython.final
cdef class Claim:
    """One call's claim on host memory.

    It has its turn once the `ahead` earlier claims have ended.
    """

    @property
    def waiter(self):
        """The parking group in which its task waits for its turn."""
        if self._waiter is None:
            self._waiter = {}
        return self._waiter


cdef class Claims:
    """All the claims of one Trio run, since calls on different executors can share an array too."""

    def __init__(self):
        #: Disjoint ranges of addresses, in order, each with the latest claim to write it.
        self.latest = []
        #: The claims to read each range, by its start and stop. These may overlap.
        self.readers = {}
        #: The keys of `readers` in order, and an upper bound on the length of those ranges.
        self.read_ranges, self.longest_read = [], 0

    cpdef bint are_free(self, list written, list read) except -1:
        """Whether a claim on them would have its turn at once."""
        cdef HostView view
        for view in written:
            if self.writers_of(view.start, view.stop) or self.readers_of(view.start, view.stop):
                return False
        for view in read:
            if self.writers_of(view.start, view.stop):
                return False
        return True

    cpdef Claim join(self, list written, list read):
        """Make a claim. The caller waits until none is `ahead`, and must always `release` it."""
        cdef Claim claim = Claim.__new__(Claim), other
        cdef HostView view
        if not self.are_free(written, read):
            earlier = set()
            for view in written + read:
                earlier.update(self.writers_of(view.start, view.stop) or ())
            for view in written:
                earlier.update(self.readers_of(view.start, view.stop) or ())
            for other in earlier:
                other.behind = other.behind or []
                other.behind.append(claim)
            claim.ahead = len(earlier)
        claim.written, claim.read = written, read
        for view in written:
            self.add(claim, view.start, view.stop)
        for view in read:
            key = view.start, view.stop
            if key not in self.readers:
                self.readers[key] = set()
                insort(self.read_ranges, key)
                self.longest_read = max(self.longest_read, view.stop - view.start)
            self.readers[key].add(claim)
        return claim

    cpdef release(self, Claim claim):
        """End a claim.

        If its call was cancelled before its turn, it stays in line until then. Later claims wait
        for the earlier ones only through it.
        """
        cdef HostView view
        cdef Claim later
        if claim.released:
            return
        claim.released = True
        for view in claim.read:
            key = view.start, view.stop
            if key in self.readers:
                self.readers[key].discard(claim)
                if not self.readers[key]:
                    del self.readers[key], self.read_ranges[bisect_left(self.read_ranges, key)]
                if not self.readers:
                    self.longest_read = 0
        claim.read = None
        cdef list ended = [] if claim.ahead else [claim]
        while ended:
            claim = ended.pop()
            for view in claim.written:
                self.remove(claim, view.start, view.stop)
            for later in claim.behind or ():
                later.ahead -= 1
                if not later.ahead:
                    parking.wake_all(later.waiter)
                    if later.released:
                        ended.append(later)
            claim.written = claim.behind = None

    cdef Py_ssize_t first_after(self, size_t address) noexcept:
        """The place in `latest` of the first range that stops after it."""
        cdef Py_ssize_t low = 0, high = len(self.latest), middle
        while low < high:
            middle = (low + high) // 2
            if (<Range>self.latest[middle]).stop <= address:
                low = middle + 1
            else:
                high = middle
        return low

    cdef list writers_of(self, size_t start, size_t stop):
        """The claims to write any of these addresses, or None. `readers_of` is alike."""
        cdef Py_ssize_t place = self.first_after(start)
        cdef list found = None
        if start >= stop:
            return None
        while place < len(self.latest) and (<Range>self.latest[place]).start < stop:
            found = found or []
            found.append((<Range>self.latest[place]).claim)
            place += 1
        return found

    cdef list readers_of(self, size_t start, size_t stop):
        cdef size_t first, last
        cdef list found = None
        if not self.readers:
            return None
        cdef list ranges = self.read_ranges
        cdef Py_ssize_t place = bisect_left(ranges, (start - min(start, self.longest_read),))
        for place in range(place, len(ranges)):
            first, last = ranges[place]
            if first >= stop:
                break
            if max(start, first) < min(stop, last):
                found = (found or []) + list(self.readers[first, last])
        return found

    cdef add(self, Claim claim, size_t start, size_t stop):
        if start >= stop:
            return
        cdef Py_ssize_t first = self.first_after(start), last = first
        cdef list ranges = [new_range(start, stop, claim)]
        cdef Range covered
        while last < len(self.latest) and (<Range>self.latest[last]).start < stop:
            covered = self.latest[last]
            if covered.start < start:
                ranges.insert(0, new_range(covered.start, start, covered.claim))
            if covered.stop > stop:
                ranges.append(new_range(stop, covered.stop, covered.claim))
            last += 1
        self.latest[first:last] = ranges

    cdef remove(self, Claim claim, size_t start, size_t stop):
        cdef Py_ssize_t place = self.first_after(start)
        while place < len(self.latest) and (<Range>self.latest[place]).start < stop:
            if (<Range>self.latest[place]).claim is claim:
                del self.latest[place]
            else:
                place += 1


_of_this_run = trio.lowlevel.RunVar("trio_gpu claims")


def of_this_run():
    try:
        return _of_this_run.get()
    except LookupError:
        _of_this_run.set(claims := Claims())
        return claims
