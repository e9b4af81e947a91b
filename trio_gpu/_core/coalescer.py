"""When the waits on one context become a sync. Only rules: no I/O and no clock.

Theory of operation
-------------------

Trio runs in rounds: each runnable task takes one step, in shuffled order. The background task
takes one step a round too, and calls `tick`.

Tasks that want to synchronize gather in `waiters`. A tick is *active* if there has been a call on
the context since the last. A task that is still on its way to its wait makes a call each round,
but the shuffle can put two of the background task's steps between two of those calls, though never
three. So after two quiet ticks in a row nobody else is coming, and the sync begins. After
`PATIENCE` ticks it begins anyway, so that a task which never pauses starves no one.

A sync waits for one submission, which must come after the work of all its waiters. We choose that
submission on the tick after the latest waiter arrived, and not when the sync begins. The device can
then finish it during the quiet ticks, and the sync does not wait for work that is queued meanwhile.

A context has one such sync in flight. Those who arrive meanwhile share the next.
"""

from __future__ import annotations

from typing import Generic, TypeVar

W = TypeVar("W")

QUIET_TICKS = 2
PATIENCE = 20


class Coalescer(Generic[W]):
    __slots__ = ("_quiet", "_ticks", "number", "waiters")

    def __init__(self) -> None:
        self.waiters: dict[W, None] = {}
        #: The number of a submission that covers all the waiters' work. It is 0 until one is
        #: chosen, and again after each new waiter.
        self.number = 0
        self._quiet = self._ticks = 0

    def join(self) -> dict[W, None]:
        """The group to which a new waiter adds itself. To leave, it removes itself again."""
        waiters = self.waiters
        if not waiters:
            self._ticks = 0
        self.number = 0
        return waiters

    def choose(self, number: int) -> None:
        self.number = number

    def tick(self, active: bool) -> bool:
        """A round has passed. Says whether the waiters have been held back for long enough."""
        self._quiet = 0 if active else self._quiet + 1
        self._ticks += 1
        return self._quiet >= QUIET_TICKS or self._ticks >= PATIENCE

    def begin_sync(self) -> dict[W, None]:
        """Hand over the waiters of the sync that begins now. Later ones wait for the next sync."""
        assert self.number
        waiters, self.waiters = self.waiters, {}
        return waiters
