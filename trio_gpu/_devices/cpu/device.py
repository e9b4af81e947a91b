"""The host's processor, standing in for a GPU."""

from __future__ import annotations

import ctypes
import os
import platform
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from .. import host_memory, kernel_cache, signatures
from ..interface import Device, DeviceInfo, Kernel, Memory, QueueGroup, Step
from . import native
from .queue import CpuQueues


class _HostMemory(Memory):
    """Straight from the C library: a queue may still be using it while the interpreter ends."""

    exclusive = False

    def __init__(self) -> None:
        self.capacity = host_memory.capacity()
        self._lock = threading.Lock()
        self._sizes: dict[int, int] = {}
        self._libc = libc = ctypes.CDLL(None)
        libc.aligned_alloc.argtypes = ctypes.c_size_t, ctypes.c_size_t
        libc.aligned_alloc.restype = ctypes.c_void_p
        libc.free.argtypes = (ctypes.c_void_p,)

    def allocate(self, nbytes: int) -> int | None:
        with self._lock:
            if sum(self._sizes.values()) + nbytes > self.capacity:
                return None
            address: int | None = self._libc.aligned_alloc(256, nbytes)
            if address is not None:
                self._sizes[address] = nbytes
            return address

    def free(self, address: int) -> None:
        with self._lock:
            del self._sizes[address]
        self._libc.free(address)


class _CpuKernel(Kernel):
    def __init__(self, name: str, pack: Callable[..., bytes], code: native.NativeKernel) -> None:
        self.name, self.pack, self.native = name, pack, code
        self.max_threads = code.max_threads
        self.max_shared_bytes = native.MAX_SHARED_BYTES - code.static_shared_bytes

    def load(self) -> None:
        pass


class CpuDevice(Device):
    multiprocessors = 2

    def __init__(self) -> None:
        self.info = DeviceInfo("cpu", 0, f"CPU ({platform.machine()})")
        self.memory = _HostMemory()
        self.pinned = _HostMemory()
        # Polling on the only core would keep the queue's thread from running.
        self.poll_time = 2e-4 if len(os.sched_getaffinity(0)) > 1 else 0.0

    def queues(self) -> QueueGroup:
        return CpuQueues()

    def compile(self, kernel: Any, kinds: Sequence[Hashable]) -> Kernel:
        argtypes, pack = signatures.resolve(kernel, kinds)
        entry = kernel_cache.entry(kernel, argtypes, native.target_id())
        if entry is not None and (saved := entry.read()) is not None:
            code = native.NativeKernel.from_bytes(saved)
        else:
            code = native.compile_kernel(kernel, argtypes)
            if entry is not None:
                entry.write(code.to_bytes())
        return _CpuKernel(kernel.__name__, pack, code)

    def build_graph(self, steps: Sequence[Step]) -> object:
        return tuple(steps)
