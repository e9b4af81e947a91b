"""What all the executors of one device share, for the life of the process."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Any

from .._backends import discovery
from .._backends.interface import Backend, StartThread
from .._native import copies
from .blocks import Block
from .dependencies import Hold
from .driver_lock import DriverLock
from .dropped_exports import DroppedExports
from .events import EventPool, Marker
from .poller import EventPoller
from .pool import Pool
from .stream_state import StreamState
from .trimmer import Trimmer


class DeviceState:
    """Every thread that runs a loop uses this, so copy a collection before iterating over it."""

    def __init__(self, backend: Backend, start_thread: StartThread) -> None:
        self.backend, self.info = backend, backend.info
        #: Its index if it is a GPU, and otherwise -1.
        self.gpu = self.info.index if self.info.kind == "cuda" else -1
        copies.set_up(backend.cores)
        self.lock = DriverLock()
        self.poller = EventPoller(start_thread)
        self.trimmer = Trimmer(self)
        self.memory = Pool(backend.memory, self.trimmer.set_timer)
        self.pinned = Pool(backend.pinned, self.trimmer.set_timer)
        self.events = EventPool(backend, timing=False)
        self.timing_events = EventPool(backend, timing=True)
        #: For each of the users' kernels, its compiler's record of it. See `_compilers`.
        self.kernels: dict[object, Any] = {}
        #: The name of each loaded function, by its handle.
        self.function_names: dict[int, str] = {}
        #: Every stream that may have work, and those among them that are shared.
        self.streams: set[StreamState] = set()
        self.shared_streams: set[StreamState] = set()
        self.exports = DroppedExports(lambda: self._mark_work(self.shared_streams), self.lock)
        #: Whether a secret has ever been put in another library's array. That array may be a view
        #: of one that we exported, so from then on every exported block is treated as secret.
        self._exports_hold_secrets = False
        #: Whether any array has been marked as secret, so that another library may have a secret.
        self.has_had_secrets = False
        self.holds: set[Hold] = set()
        #: A function for each executor, which any thread may call to have it retire finished work.
        self.reclaimers: set[Callable[[], None]] = set()
        #: Other libraries' arrays that we are done with, and whose destructors may block.
        self.dropped: list[object] = []
        for pool in (self.memory, self.pinned):
            pool.grow(1)

    def would_deadlock(self) -> bool:
        """Whether an exclusive call could wait for a hold that only this thread can end."""
        return any(hold.thread == threading.get_ident() for hold in self.holds.copy())

    def quiesce(self) -> None:
        """With the driver lock held: wait for submissions that were already on their way."""
        for stream in self.streams.copy():
            stream.quiesce()
        self.exports.quiesce()

    def _mark_work(self, streams: set[StreamState]) -> Marker:
        """Return a marker of the present work on these streams, and on the default stream."""
        handles = self.backend.default_stream, *(each.stream.handle for each in streams.copy())
        return Marker(self.backend, self.events, filter(None, handles))

    def mark_all_work(self) -> Marker:
        return self._mark_work(self.streams)

    def reclaim_ended_work(self) -> None:
        """Have the executors retire finished work that nobody waited for, to free its memory."""
        streams = () if self.lock.locked else self.streams.copy()
        if any(each.has_work() and each.stream.idle() for each in streams):
            for reclaim in self.reclaimers.copy():
                reclaim()

    def mark_secret(self, owner: object) -> None:
        """Mark an array's memory as secret. `owner` is a `Block`, or another library's object."""
        self.has_had_secrets = True
        if type(owner) is Block:
            owner.mark_secret()
        else:
            self._exports_hold_secrets = True

    def defer_free(self, block: Block) -> None:
        if self._exports_hold_secrets:
            block.mark_secret()
        if self.backend.default_stream is not None:
            self.exports.unmarked.append(block)

    def discard_dropped(self) -> bool:
        """Let go of the `dropped` arrays, and return whether the backend's `tidy` is now due."""
        foreign, self.dropped = self.dropped, []
        return self.backend.discard(foreign) and not self.holds


_lock = threading.Lock()
_devices: dict[discovery.Choice, DeviceState] = {}
_auto: discovery.Choice | None = None


def open_device(choice: discovery.Choice, start_thread: StartThread) -> DeviceState:
    """Slow."""
    global _auto
    with _lock:
        if choice.kind == "auto":
            _auto = _auto or discovery.Choice("cuda" if discovery.has_nvidia_gpu() else "cpu")
            choice = _auto
        if choice not in _devices:
            backend = discovery.open_backend(choice, start_thread)
            _devices[choice] = DeviceState(backend, start_thread)
        device = _devices[choice]
    for pool in (device.memory, device.pinned):
        pool.merge()
    return device


def _start_afresh() -> None:
    """A forked child has none of the threads, so it must not inherit their locks or their work."""
    global _lock, _devices
    _lock, _devices = threading.Lock(), {}


os.register_at_fork(after_in_child=_start_afresh)
