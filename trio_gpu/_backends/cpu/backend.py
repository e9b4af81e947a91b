"""The host's processor, standing in for a GPU."""

from __future__ import annotations

import ctypes
import math
import platform
import threading

from .. import machine
from ..interface import Backend, BuiltGraph, DeviceInfo, Function, Memory, StartThread, StreamPool
from ..records import LaunchConfig
from . import native
from .stream import CpuGraph, CpuStreamPool, Handles


class _HostMemory(Memory):
    """Memory from the C library, since a stream may still use it while Python shuts down."""

    exclusive = False

    def __init__(self) -> None:
        self.capacity = machine.memory_capacity()
        self._lock = threading.Lock()
        self._sizes: dict[int, int] = {}
        self._libc = libc = ctypes.CDLL(None)
        libc.aligned_alloc.argtypes = ctypes.c_size_t, ctypes.c_size_t
        libc.aligned_alloc.restype = ctypes.c_void_p
        libc.free.argtypes = (ctypes.c_void_p,)

    def allocate(self, nbytes: int) -> int | None:
        with self._lock:
            if nbytes > self.available():
                return None
            address: int | None = self._libc.aligned_alloc(256, nbytes)
            if address is not None:
                self._sizes[address] = nbytes
            return address

    def free(self, address: int) -> None:
        with self._lock:
            del self._sizes[address]
        self._libc.free(address)

    def wipe(self, ranges: list[tuple[int, int]]) -> None:
        for address, nbytes in ranges:
            ctypes.memset(address, 0, nbytes)

    def available(self) -> int:
        return self.capacity - sum(self._sizes.copy().values())


class _CpuFunction(Function):
    def __init__(self, handle: int, code: native.NativeKernel) -> None:
        shared_bytes = native.MAX_SHARED_BYTES - code.static_shared_bytes
        super().__init__(handle, code.max_threads, shared_bytes)
        self._code, self.cooperative = code, code.cooperative

    def fits(self, config: LaunchConfig) -> bool:
        return self._code.fits(math.prod(config.grid), math.prod(config.block), config.shared_bytes)


class CpuBackend(Backend):
    multiprocessors = 2
    # Every stream has a thread of its own, and the operating system shares the cores among them.
    priorities = range(1)

    def __init__(self, start_thread: StartThread) -> None:
        self.info = DeviceInfo("cpu", 0, f"CPU ({platform.machine()})")
        self.cores = machine.cores()
        self.memory = _HostMemory()
        self.pinned = _HostMemory()
        # Polling on the only core would keep the stream's thread from running.
        self.poll_time = 2e-4 if self.cores > 1 else 0.0
        self._start_thread = start_thread
        self._handles = Handles(self.cores)

    def load(self, code: native.NativeKernel) -> Function:
        return _CpuFunction(self._handles.add_function(code), code)

    def stream_pool(self) -> StreamPool:
        return CpuStreamPool(self._handles, self._start_thread)

    def new_event(self, timing: bool) -> int:
        return self._handles.new()

    def seconds_between(self, earlier: int, later: int) -> float:
        return self._handles.events[later].time - self._handles.events[earlier].time

    def read_clock(self, event: int) -> tuple[float, int]:
        return self._handles.events[event].time, event

    def build_graph(self, work: bytes) -> BuiltGraph:
        return CpuGraph(self._handles, work)
