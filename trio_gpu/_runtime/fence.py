"""A marker in a lane's queue, with whatever is waiting for the work before it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Protocol

from trio.lowlevel import Task

if TYPE_CHECKING:
    from .lane import Lane


class Hold(Protocol):
    active: bool


class Fence:
    __slots__ = (
        "after",
        "done",
        "has_bell",
        "holds",
        "keep",
        "marker",
        "places",
        "since",
        "waiters",
    )

    def __init__(self, lane: Lane) -> None:
        self.marker = lane.queue.mark()
        self.keep, self.after, self.places = lane.keep, lane.after, lane.unfenced + 1
        self.holds = lane.holds
        #: Not None while the background task is waiting for it, which is what makes it a sync.
        self.waiters: dict[Task, None] | None = None
        self.since = 0.0
        #: Whether the queue rings the watcher's bell just behind it.
        self.has_bell = False
        self.done = False
