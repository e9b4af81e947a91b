"""`Marker`: a way to tell when work has ended that we did not queue, and so have no event for."""

from __future__ import annotations

from collections.abc import Iterable

from .._backends.interface import Backend
from .events import EventPool


class Marker:
    """The work that some streams have at this moment. They may be any library's. Quick."""

    def __init__(self, backend: Backend, events: EventPool, streams: Iterable[int]) -> None:
        self._backend, self._events = backend, events
        self._pending: list[int] = []
        for stream in streams:
            self._pending.append(events.take())
            if not backend.record_if_busy(self._pending[-1], stream):
                events.give_back(self._pending.pop())

    def reached(self) -> bool:
        while self._pending and self._backend.has_reached(self._pending[-1]):
            self._events.give_back(self._pending.pop())
        return not self._pending

    def __del__(self) -> None:
        for event in self._pending:
            self._events.give_back(event)
