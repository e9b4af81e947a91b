"""A task's request for memory, and the judgement of whether more waiting can help it.

Nobody can know whether a task will ever drop an array. So a request that does not fit is judged by
what can be seen: its *shortfall*, against the bytes that queued work and open forks will give back.

- While queued work holds enough, the request keeps its place, and all behind it wait.
- If that has not been so for `GRACE_ROUNDS`, or after `PATIENCE`, it is *stuck*: requests that fit
  may pass it. If those who passed come to be all that is in its way, it stops the line again.
- It fails once nothing at all is under way. On a busy executor, it fails once nothing has given it
  hope for `PATIENCE`, not counting the wait for the work that was under way halfway through.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable
from time import perf_counter
from typing import Any

from .._core.blocks import Account, Block
from . import parking

#: Tasks that were just woken get this many rounds to drop what they hold, or to queue work on it.
GRACE_ROUNDS = 16
#: Seconds.
PATIENCE = 2.0

_arrivals = itertools.count(1)


class Request:
    """A task's wait for a block from `account`, or if it `reserves`, for a reservation within it.

    A fork's request is `strict`: it waits for other forks however long they last, and never
    overtakes another fork's.
    """

    def __init__(
        self, nbytes: int, account: Account, *, reserves: bool = False, strict: bool = False
    ) -> None:
        self.nbytes, self.account, self.reserves, self.strict = nbytes, account, reserves, strict
        self.arrival = next(_arrivals)
        #: Whether its task is inside a fork that has a reservation. It then goes first, because the
        #: requests ahead of it may be waiting for that fork to end.
        self.urgent = False
        self.waiter: parking.Group = {}
        self._granted: Block | Account | None = None
        #: When the driver was last asked, with how many bytes in use, and how many it lacked.
        self.asked_at, self.asked_with, self.driver_lacks = -math.inf, -1, 0
        self._passers: list[Account] = []
        self._doubts = 0
        self._first_judged = self._last_judged = math.inf
        self._hopeless_for = 0.0
        self._least_shortfall = math.inf
        self._has_ended: Callable[[], bool] | None = None

    def grant(self, granted: Block | Account) -> None:
        self._granted = granted
        parking.wake_all(self.waiter)

    def collect(self) -> Any:
        granted, self._granted = self._granted, None
        return granted

    def jump_the_line(self) -> None:
        self.urgent, self.arrival = True, -self.arrival

    def note_answer(self, used: int, lacks: int) -> None:
        self.asked_at, self.asked_with, self.driver_lacks = perf_counter(), used, lacks

    def let_pass(self, account: Account) -> Account:
        """Return an account for a request that overtakes this one, to track what it holds."""
        self._passers.append(Account(account))
        return self._passers[-1]

    def held_by_passers(self) -> int:
        self._passers = [account for account in self._passers if account.used]
        return sum(account.used for account in self._passers)

    def judge(self, shortfall: int, from_work: int, from_forks: int, held_up: bool) -> None:
        """Update whether this request is stuck or hopeless. Call it at most once a round.

        `shortfall` is how many bytes it lacks, not counting those held by requests that overtook
        it. `from_work` and `from_forks` are the bytes that queued work and open forks will give
        back.

        `held_up` says that tasks are waiting for a compile, a load or streams, and so cannot queue
        the work after which they would drop their arrays.
        """
        now = perf_counter()
        # Count only part of a long gap between calls. Something has just ended it, and the tasks
        # that were woken have not yet had a chance to free memory.
        self._hopeless_for += min(max(now - self._last_judged, 0), PATIENCE / 4)
        self._last_judged = now
        self._first_judged = min(self._first_judged, now)
        if shortfall <= 0 or (from_work >= shortfall and not self.has_waited_long()):
            self._doubts = 0
        else:
            self._doubts += 1
        if held_up or from_work + from_forks >= shortfall or shortfall < self._least_shortfall:
            self._hopeless_for, self._has_ended = 0, None
        self._least_shortfall = min(self._least_shortfall, shortfall)

    def has_waited_long(self) -> bool:
        return perf_counter() > self._first_judged + PATIENCE

    def is_in_doubt(self) -> bool:
        return 0 < self._doubts <= GRACE_ROUNDS

    def is_stuck(self) -> bool:
        return self._doubts > GRACE_ROUNDS

    def is_hopeless(self, mark_work: Callable[[], Callable[[], bool]]) -> bool:
        """Whether the request should fail, although the executor is busy.

        `mark_work()` returns a function that tells when the work under way at that moment has
        ended.
        """
        if self._has_ended is None:
            if self._hopeless_for < PATIENCE / 2:
                return False
            self._has_ended = mark_work()
        if not self._has_ended():
            # Stop the clock until that work ends, so that its tasks get the other half of the time
            # to free their memory.
            self._hopeless_for = PATIENCE / 2
        return self._hopeless_for >= PATIENCE


class Line:
    """Requests in order of arrival, with quick access to the smallest."""

    def __init__(self) -> None:
        self._requests: OrderedDict[Request, None] = OrderedDict()
        #: A heap, which may still hold requests that have left the line.
        self._by_size: list[tuple[int, int, Request]] = []

    def __len__(self) -> int:
        return len(self._requests)

    def __contains__(self, request: Request) -> bool:
        return request in self._requests

    def join(self, request: Request) -> None:
        self._requests[request] = None
        if request.urgent:
            self._requests.move_to_end(request, last=False)
        if len(self._by_size) > 2 * len(self._requests):
            self._by_size = [entry for entry in self._by_size if entry[2] in self._requests]
            heapq.heapify(self._by_size)
        heapq.heappush(self._by_size, (request.nbytes, request.arrival, request))

    def leave(self, request: Request) -> None:
        self._requests.pop(request, None)

    def first(self) -> Request:
        return next(iter(self._requests))

    def smallest(self) -> Request:
        while self._by_size[0][2] not in self._requests:
            heapq.heappop(self._by_size)
        return self._by_size[0][2]
