"""What a batcher learns from its latest batches, in order to plan the next one."""

from __future__ import annotations

import math
from collections import deque
from itertools import chain
from statistics import median_low
from typing import NamedTuple

#: How many of the latest batches we learn from. About one batch in that many will be slower than
#: all of them.
REMEMBERED = 32
#: Every estimate is multiplied by this, so that no answer is planned for the last instant.
MARGIN = 1.1
#: Between weights that differ by less than this factor, a slope would be mostly noise.
SPREAD = 1.5
#: One slow batch does not stop us from trying batches up to this many times as heavy as those that
#: went well.
GROWTH = 2

#: A batch's weight, and the seconds that it took.
_Batch = tuple[float, float]

#: Some clients hang up at any load, and a few of them wait very long first. So we ignore the
#: longest waits: `FEW` of them, plus `DISREGARDED` times the number of items served. That also
#: bounds the share of work that such clients can waste.
FEW, DISREGARDED = 2, 0.05
#: A submitter is patient once it has waited this many times as long as the leavers did.
OUTLASTED = 1.25
#: An overload is over when the queue is empty, and nobody has left for this many timeouts.
CALM = 4
#: The most departures that we record during one batch, which may run for very long.
MOST_WAITS = 4096

#: Submitters have come straight back if it took them less than this share of a batch's time.
WINDOW = 0.4
#: A return within this share of the window counts in full. A slower one is likelier to be chance,
#: and counts for less.
PROMPT = 0.05
#: We wait once our confidence is this high. A prompt return adds 1 to it.
CONVINCED, MOST_CONFIDENCE = 3.0, 6.0
#: Subtracted from the confidence after a batch whose submitters did not come back.
DISAPPOINTMENT = 2.0


class Estimate(NamedTuple):
    """The default is for a batcher that knows nothing yet, and so expects no item to be late."""

    #: A point on the line.
    weight: float = 0.0
    seconds: float = 0.0
    #: Seconds for a unit of weight, below that point and above it.
    slope_below: float = 0.0
    slope_above: float = 0.0
    #: How much longer than the line the remembered batches took, as a factor. Nine in ten stayed
    #: within `usual_overrun`, and all within `worst_overrun`.
    usual_overrun: float = 1.0
    worst_overrun: float = 1.0

    def on_line(self, weight: float) -> float:
        slope = self.slope_below if weight < self.weight else self.slope_above
        return self.seconds + slope * (weight - self.weight)

    def usual(self, weight: float) -> float:
        return MARGIN * self.usual_overrun * self.on_line(weight)

    def longest(self, weight: float) -> float:
        return MARGIN * self.worst_overrun * self.on_line(weight)


class BatchTimes:
    """Learns how long a batch of some weight will take.

    A batch costs a fixed time, plus a time for each unit of weight, and either may be zero. So we
    draw a line through two points: the medians of the lighter batches, and of the heavier. Unlike a
    least-squares fit, that is not bent by one batch that met a garbage collection.
    """

    def __init__(self) -> None:
        self._latest: deque[_Batch] = deque(maxlen=REMEMBERED)
        self.count = 0
        self._estimate, self._is_stale = Estimate(), False

    def add(self, weight: float, seconds: float) -> None:
        if self.count == 1:
            self._latest.clear()  # a first batch often compiles and loads, which no later one does
        self._latest.append((weight, seconds))
        self.count += 1
        self._is_stale = True

    def estimate(self) -> Estimate:
        if self._is_stale:
            self._estimate = _fit(list(self._latest), self._estimate.slope_above)
            self._is_stale = False
        return self._estimate


def _medians(batches: list[_Batch]) -> _Batch:
    weights, seconds = zip(*batches, strict=True)
    return median_low(weights), median_low(seconds)


def _halves(batches: list[_Batch]) -> tuple[list[_Batch], list[_Batch]]:
    lightest, heaviest = min(batches)[0], max(batches)[0]
    middle = min(lightest + (heaviest - lightest) / 2, heaviest / SPREAD)
    light = [batch for batch in batches if batch[0] < middle]
    return light, [batch for batch in batches if batch[0] >= middle]


def _line(light: list[_Batch], heavy: list[_Batch], earlier_slope: float) -> Estimate:
    weight, seconds = _medians(heavy)
    steepest = seconds / weight if weight else 0.0
    if light:
        light_weight, light_seconds = _medians(light)
        slope = min(max((seconds - light_seconds) / (weight - light_weight), 0.0), steepest)
        return Estimate(weight, seconds, slope, slope)
    # All the batches weighed about the same, so they show no slope. We assume that smaller batches
    # are quicker in proportion, because a size that is thought too slow would never be tried. For
    # larger ones we keep the earlier slope, because a wrong guess there is costly.
    return Estimate(weight, seconds, steepest, min(earlier_slope, steepest))


def _doubting(lone: _Batch, light: list[_Batch], earlier_slope: float) -> Estimate:
    """Fit the line when only one batch is heavy, so that a median cannot filter out its noise.

    The first batch of a new size is often slow for reasons that pass, such as compiling. So its
    time affects only the estimates for weights above `GROWTH` times the next heaviest batch.
    Batches then grow back in steps, and a step that proves too large costs little.
    """
    line, trusted = _line(*_halves(light), earlier_slope), GROWTH * max(light)[0]
    if trusted >= lone[0]:
        return line
    seconds = line.on_line(trusted)
    slope = max((lone[1] - seconds) / (lone[0] - trusted), line.slope_above)
    return Estimate(trusted, seconds, line.slope_above, slope)


def _fit(batches: list[_Batch], earlier_slope: float) -> Estimate:
    light, heavy = _halves(batches)
    if len(heavy) == 1 and len(light) > 1:
        line = _doubting(heavy[0], light, earlier_slope)
    else:
        line = _line(light, heavy, earlier_slope)
    overruns = sorted(
        took / expected if 0 < (expected := line.on_line(size)) < took else 1.0
        for size, took in batches
    )
    usual = overruns[9 * (len(overruns) - 1) // 10]
    return line._replace(usual_overrun=usual, worst_overrun=overruns[-1])


class _Period(NamedTuple):
    served: int
    waits: list[float]


class Departures:
    """Learns of timeouts that we cannot see, from the submitters that leave.

    An `asyncio.timeout`, or a client that hangs up, shows only when it ends a wait. So we remember
    how long the latest of those waits were. An item that has waited well beyond them has shown that
    its submitter is patient. Any other may be about to leave.
    """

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
        return waited < OUTLASTED * self.timeout


class Returns:
    """Learns whether a batch's submitters come straight back, so the next should wait for them.

    A decoding stream submits its next step a moment after its answer. If the next batch starts
    within that moment, the streams fall into groups that take turns, and each step takes two
    batches' time.

    A stream may use a new task for each step, so we cannot ask who comes back. Instead we count the
    items that arrive just after a batch has ended. If they are more than half as many as it
    answered, and some came too late for a batch that starts at once, then waiting would have
    helped. Independent requests do that only by chance, so we wait only after seeing it repeatedly.
    """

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
