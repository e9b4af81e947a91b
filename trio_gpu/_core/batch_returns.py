"""Whether a batch's submitters come straight back, and how long the next batch should wait.

A decoding stream submits its next step a moment after its answer. If the next batch starts within
that moment, the streams fall into groups that take turns, and each step takes two batches' time.

A stream may use a new task for each step, so we do not ask who comes back. We ask whether most of
as many items as were answered arrive just after the batch has ended, and whether some of them come
too late for a batch that starts at once. Independent requests do that only by chance, and so not
batch after batch. Until it has happened several times, nobody waits.
"""

from __future__ import annotations

import math
from collections import deque

#: Submitters have come straight back if it took them less than this share of a batch's time.
WINDOW = 0.4
#: A return within this share of the window counts in full. A slower one is likelier to be chance,
#: and counts for less.
PROMPT = 0.05
#: We wait once our confidence is this high. A prompt return adds 1 to it.
CONVINCED, MOST_CONFIDENCE = 3.0, 6.0
#: What a batch whose submitters stay away takes from the confidence.
DISAPPOINTMENT = 2.0


class Returns:
    def __init__(self) -> None:
        self._confidence = 0.0
        #: How many were answered, and how many items have arrived since, within the window.
        self._expected = self._back = 0
        self._start = self._end = -math.inf
        #: Whether the next batch could have started by now, and whether anyone came after that.
        self._could_start = self._has_stragglers = False
        #: How long it took most submitters to come back, the last few times.
        self._delays: deque[float] = deque(maxlen=4)
        self._patience = 0.0
        #: Until when the next batch should wait, if nobody else comes.
        self.wait_until = -math.inf

    @property
    def away(self) -> int:
        return self._expected - self._back

    def expect(self, count: int, now: float, batch_seconds: float) -> None:
        """A batch has answered `count` submitters. One ends about every `batch_seconds`."""
        # The submitters of batches that end together are judged together.
        if self.away < self._back or now > self._end:
            self._judge()
            self._expected, self._back = self.away if now < self.wait_until else 0, 0
            self._start, self._end = now, now + WINDOW * batch_seconds
            self._could_start = self._has_stragglers = False
        self._expected += count
        self.wait_until = -math.inf
        if self._confidence >= CONVINCED:
            # On a simulated clock a return may take no time, and yet many rounds of the loop.
            self._patience = max(*self._delays, batch_seconds / 1000)
            self.wait_until = min(now + 2 * self._patience, self._end)

    def note_could_start(self) -> None:
        self._could_start = True

    def arrive(self, now: float) -> None:
        if now > self._end or not self.away:
            return
        self._back += 1
        self._has_stragglers = self._could_start
        if self._back == self._expected // 2 + 1:
            self._delays.append(now - self._start)
        if not self.away:
            self.wait_until = -math.inf
        elif now <= self.wait_until:
            # Some streams may have ended, so we wait only while the others keep coming.
            self.wait_until = min(max(self.wait_until, now + self._patience), self._end)

    def _judge(self) -> None:
        if self.away >= self._back:
            self._confidence = max(self._confidence - DISAPPOINTMENT, 0.0)
        elif self._has_stragglers:
            delay, window = self._delays[-1], self._end - self._start
            evidence = 1.0 if delay <= PROMPT * window else math.log(delay / window, PROMPT)
            self._confidence = min(self._confidence + evidence, MOST_CONFIDENCE)
