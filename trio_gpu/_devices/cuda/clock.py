"""The GPU's time, as `time.perf_counter` would tell it."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from typing import Any

from cuda.bindings import driver as cu

from .driver import Context


class Clock:
    def __init__(self, context: Context) -> None:
        """Slow."""
        self._context = context
        self._events: list[Any] = []
        self._lock = threading.Lock()
        self._anchor = self._record(context.spare_stream)
        context.call(cu.cuEventSynchronize, self._anchor)
        self._anchor_time = time.perf_counter()

    def _record(self, stream: Any) -> Any:
        call = self._context.call
        try:
            event = self._events.pop()
        except IndexError:
            event = call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DEFAULT)
        call(cu.cuEventRecord, event, stream)
        return event

    def stamp(self, stream: Any) -> Callable[[], float]:
        event = self._record(stream)
        return lambda: self._read(event)

    def _read(self, event: Any) -> float:
        with self._lock:
            elapsed = self._context.call(cu.cuEventElapsedTime, self._anchor, event) / 1e3
            moment: float = self._anchor_time + elapsed
            if elapsed > 1:  # the driver answers in float32, so keep the anchor near
                self._anchor, self._anchor_time, event = event, moment, self._anchor
            self._events.append(event)
            return moment
