"""What all the executors of one device share, for the life of the process."""

from __future__ import annotations

import os
import threading
import warnings
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import trio

from .._devices import discovery
from .._devices.interface import Device, Kernel
from .gate import Gate
from .pool import Block, Pool
from .watcher import Watcher

if TYPE_CHECKING:
    from .lane import Lane

#: A `@cuda.jit` kernel, then the kind of each argument.
KernelKey = tuple[Any, ...]


class Host:
    """Used by every thread that runs a loop. Collections are copied before they are walked."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.gate = Gate()
        self.watcher: Watcher[Lane] = Watcher(
            device.attach, lambda lane: lane.scheduler.attend_from_thread(lane)
        )
        self.memory = Pool(device.memory)
        self.pinned = Pool(device.pinned)
        self.loaded: dict[KernelKey, Kernel] = {}
        self.compiled: dict[KernelKey, Kernel] = {}
        self._compiling: dict[Hashable, threading.Lock] = {}
        self._loading = threading.Lock()
        #: Every lane that may have work, and those among them whose streams users have been given.
        self.lanes: set[Lane] = set()
        self.exposed: set[Lane] = set()
        #: The thread of each hold that is open.
        self.holds: list[int] = []
        #: Other libraries' arrays that we are done with, and whose destructors may block.
        self.dropped: list[object] = []
        for pool in (self.memory, self.pinned):
            pool.grow(1)

    def compile(self, key: KernelKey) -> None:
        """Slow."""
        with self._compiling.setdefault(key, threading.Lock()):
            if key not in self.compiled:
                self.compiled[key] = self.device.compile(key[0], key[1:])

    def load(self, key: KernelKey) -> None:
        """Exclusive."""
        with self._loading:
            if key not in self.loaded:
                self.compiled[key].load()
                self.loaded[key] = self.compiled[key]

    def held(self) -> bool:
        """Whether an exclusive call could wait for a hold that only this thread can end."""
        return threading.get_ident() in self.holds

    def quarantine(self, block: Block) -> None:
        """Keep dropped memory for as long as work queued by hand may be using it."""
        for lane in self.exposed.copy():
            lane.limbo.append(block)


_lock = threading.Lock()
_hosts: dict[discovery.Choice, Host] = {}
_auto: discovery.Choice | None = None
_warned = False


def _open(choice: discovery.Choice) -> Host:
    global _auto
    with _lock:
        if choice.kind == "auto":
            _auto = _auto or discovery.Choice("cuda" if discovery.has_nvidia_gpu() else "cpu")
            choice = _auto
        if choice not in _hosts:
            _hosts[choice] = Host(discovery.open_device(choice))
        host = _hosts[choice]
    for pool in (host.memory, host.pinned):
        pool.merge()
    return host


async def open_host(choice: discovery.Choice, *, abandon: bool) -> Host:
    global _warned
    host = await trio.to_thread.run_sync(
        _open, choice, abandon_on_cancel=abandon, limiter=trio.CapacityLimiter(1)
    )
    if choice.kind == "auto" and host.device.info.kind == "cpu" and not _warned:
        _warned = True
        warnings.warn(
            "no NVIDIA GPU was found, so kernels will run on the CPU device. To choose it without "
            "this warning, pass device='cpu' or set TRIO_GPU_DEVICE=cpu.",
            RuntimeWarning,
            stacklevel=5,
        )
    return host


def _start_afresh() -> None:
    """A forked child has none of the threads, so it must not inherit their locks or their work."""
    global _lock, _hosts
    _lock, _hosts = threading.Lock(), {}


os.register_at_fork(after_in_child=_start_afresh)
