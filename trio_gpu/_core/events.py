"""The driver's events: a pool for reusing them, and markers of other libraries' work."""

from __future__ import annotations

from collections.abc import Iterable

from .._backends.interface import Backend


class EventPool:
    """Events of one kind, with timing or without. Any thread may use the pool."""

    def __init__(self, backend: Backend, *, timing: bool) -> None:
        self._backend, self.timing = backend, timing
        self._idle = [backend.new_event(timing) for _ in range(64)]
        self.give_back = self._idle.append

    def take(self) -> int:
        try:
            return self._idle.pop()
        except IndexError:
            return self._backend.new_event(self.timing)


class Marker:
    """Tells when the present work of some streams has ended, whichever library queued it. Quick.

    An event on the default stream makes every blocking stream wait for all the others. So that
    stream gets its event last, once the other streams' work has ended, and only if it is busy then.
    """

    def __init__(self, backend: Backend, events: EventPool, streams: Iterable[int]) -> None:
        self._backend, self._events = backend, events
        self._pending: list[int] = []
        self._last: int | None = None
        for stream in streams:
            if stream == backend.default_stream:
                self._last = stream
            else:
                self._mark(stream)

    def _mark(self, stream: int) -> None:
        self._pending.append(self._events.take())
        if not self._backend.record_on(self._pending[-1], stream, only_if_busy=True):
            self._events.give_back(self._pending.pop())

    def events_reached(self) -> bool:
        """Whether the events recorded so far are reached. Unlike `reached`, it records no more."""
        while self._pending and self._backend.has_reached(self._pending[-1]):
            self._events.give_back(self._pending.pop())
        return not self._pending

    def reached(self) -> bool:
        if not self.events_reached():
            return False
        if self._last is not None:
            self._mark(self._last)
            self._last = None
        return not self._pending

    def __del__(self) -> None:
        for event in self._pending:
            self._events.give_back(event)
