"""Gives the driver back the memory that a device's pools have not used for a few seconds.

Until then it is lost to other libraries and processes. A timer's thread does this, so it needs no
event loop and no open executor. The timer is set only while a pool has grown.

Freeing memory waits for every running kernel, and no work can be queued meanwhile. So it is put off
for as long as the device has work that does not end soon.
"""

from __future__ import annotations

import atexit
import contextlib
import threading
import time
from typing import Protocol

from .._backends.interface import Backend
from .._errors import GpuMemoryError, logger
from .driver_lock import DriverLock
from .dropped_exports import DroppedExports
from .events import Marker
from .pool import SEGMENT, Pool

#: We look at the pools every `PERIOD` seconds, and free a segment that was unused `AGE` times in a
#: row.
PERIOD, AGE = 0.5, 4
#: We wait this many seconds for the device to fall idle, and otherwise try again at the next look.
_SOON = 0.1


class Device(Protocol):
    backend: Backend
    lock: DriverLock
    exports: DroppedExports
    memory: Pool
    pinned: Pool

    def mark_all_work(self) -> Marker: ...

    def quiesce(self) -> None: ...

    def reclaim_ended_work(self) -> None: ...


class Trimmer:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock, self._trimming = threading.Lock(), threading.Lock()
        self._is_set = False
        #: The latest work that did not end soon.
        self._late: Marker | None = None
        # The driver shuts down after Python's exit handlers, and no trim may be under way by then.
        atexit.register(self._trimming.acquire, timeout=1)

    def _kept(self) -> dict[Pool, int]:
        """How many small segments each pool keeps.

        Pinning more memory would hold the driver lock, so we keep enough for all the staging.
        """
        return {self._device.memory: 1, self._device.pinned: 4}

    def _has_grown(self) -> bool:
        return any(pool.reserved_bytes() > keep * SEGMENT for pool, keep in self._kept().items())

    def set_timer(self) -> None:
        with self._lock:
            if not self._is_set and self._has_grown():
                timer = threading.Timer(PERIOD, self._run)
                timer.name, timer.daemon = "trio_gpu trimmer", True
                with contextlib.suppress(RuntimeError):  # no thread starts once Python is exiting
                    timer.start()
                    self._is_set = True

    def _run(self) -> None:
        try:
            with self._trimming, contextlib.suppress(GpuMemoryError):
                self.look()
        except Exception:
            # If it is a fault, an executor meets it at its own next call.
            logger.exception("idle memory can no longer be given back to the driver")
            return
        self._is_set = False
        self.set_timer()

    def look(self) -> None:
        device = self._device
        device.exports.release()
        device.reclaim_ended_work()
        for pool, keep in self._kept().items():
            pool.age()
            if not pool.surplus(keep, AGE):
                continue
            if not device.backend.freeing_waits:
                pool.shrink(keep, AGE)
            elif not device.lock.locked and self._work_ends_soon():
                device.lock.acquire()
                try:
                    device.quiesce()
                    if self._work_ends_soon():  # a long kernel may have been queued meanwhile
                        pool.shrink(keep, AGE)
                finally:
                    device.lock.release()

    def _work_ends_soon(self) -> bool:
        """Wait briefly for the device's present work, and return whether it ended.

        Each marker adds an event to the streams. So that a stalled stream does not fill up with
        them, we make no new one until the last has been reached.
        """
        if self._late is not None and not self._late.events_reached():
            return False
        marker, deadline = self._device.mark_all_work(), time.perf_counter() + _SOON
        while not marker.reached():
            if time.perf_counter() > deadline:
                self._late = marker
                return False
            time.sleep(5e-4)
        return True
