"""When the checkpoints of one context become a sync. Only rules: no I/O and no clock.

Theory of operation
-------------------

Trio runs in rounds: each runnable task takes one step, in shuffled order. The background task
takes one step a round too, and calls `tick`.

Tasks at a checkpoint gather in `waiters`. Every call on the context sets `stirred`. A task that
is still on its way to its checkpoint makes a call each round, but the shuffle can put two of the
background task's steps between two of those calls, though never three. So after two quiet ticks
in a row nobody else is coming, and the sync begins. After `PATIENCE` ticks it begins anyway, so
that a task which never pauses starves no one.

A sync is a marker in the queue, and must lie behind the work of all its waiters. It is placed on
the tick after the latest of them arrived, rather than when the sync begins: the device then
reaches it during the quiet ticks, and work that is queued meanwhile is not waited for.

A context has one sync in flight. Those who arrive meanwhile share the next.
"""

from __future__ import annotations

from typing import Generic, TypeVar

W = TypeVar("W")

QUIET_TICKS = 2
PATIENCE = 20


class Coalescer(Generic[W]):
    __slots__ = ("_quiet", "_ticks", "stirred", "unmarked", "waiters")

    def __init__(self) -> None:
        self.waiters: dict[W, None] = {}
        self.stirred = False
        #: Whether somebody has arrived since a marker was last placed.
        self.unmarked = False
        self._quiet = self._ticks = 0

    def join(self, waiter: W) -> dict[W, None]:
        """Returns the group that it is now in. To leave, it removes itself from that."""
        waiters = self.waiters
        if not waiters:
            self._ticks = 0
        waiters[waiter] = None
        self.stirred = self.unmarked = True
        return waiters

    def tick(self) -> bool:
        """A round has passed. Says whether the waiters have been held back for long enough."""
        self._quiet = 0 if self.stirred else self._quiet + 1
        self.stirred = False
        self._ticks += 1
        return self._quiet >= QUIET_TICKS or self._ticks >= PATIENCE

    def begin_sync(self) -> dict[W, None]:
        """The waiters that this sync will release. Whoever comes later needs a later one."""
        assert not self.unmarked
        waiters, self.waiters = self.waiters, {}
        return waiters
