"""What the submitters that leave tell us of timeouts that we cannot see.

An `asyncio.timeout`, or a client that hangs up, shows only when it ends a wait. So we remember how
long the latest leavers had waited. An item that has waited well beyond those times has shown that
its submitter is patient. Any other may be about to leave.
"""

from __future__ import annotations

import math
from collections import deque
from itertools import chain
from typing import NamedTuple

from .batch_times import REMEMBERED

#: Some clients hang up at any load, and a few wait very long first. So we disregard the longest
#: waits: a few, and this share of the count of items served. That bounds the work that they waste.
FEW, DISREGARDED = 2, 0.05
#: A submitter is patient once it has waited this many times as long as the leavers did.
MARGIN = 1.25
#: An overload is over when the queue is empty, and nobody has left for this many timeouts.
CALM = 4
#: The most waits that we keep from the time of one batch, which may be very long.
MOST_WAITS = 4096


class _Period(NamedTuple):
    served: int
    waits: list[float]


class Departures:
    def __init__(self) -> None:
        self._periods: deque[_Period] = deque(maxlen=REMEMBERED)
        self._waits: deque[float] = deque(maxlen=MOST_WAITS)
        self._last = -math.inf
        #: The longest that submitters wait before they leave, or 0 if too few do to matter.
        self.timeout = 0.0

    def add(self, waited: float, now: float) -> None:
        self._waits.append(waited)
        self._last = now

    def end_period(self, served: int) -> None:
        """A batch of `served` items has ended."""
        if not (self._waits or self._periods):
            return
        self._periods.append(_Period(served, sorted(self._waits)))
        self._waits.clear()
        waits = sorted(chain.from_iterable(period.waits for period in self._periods))
        disregarded = FEW + int(DISREGARDED * sum(period.served for period in self._periods))
        self.timeout = waits[-1 - disregarded] if len(waits) > disregarded else 0.0
        if not waits:
            self._periods.clear()

    def note_idle(self, now: float) -> None:
        if self.timeout and now - self._last > CALM * self.timeout:
            self._periods.clear()
            self._waits.clear()
            self.timeout = 0.0

    def may_leave(self, waited: float) -> bool:
        return waited < MARGIN * self.timeout
