"""The driver's two kinds of memory."""

from __future__ import annotations

import ctypes

from cuda.bindings import driver as cu

from ..._errors import GpuMemoryError
from .. import machine
from ..interface import Memory
from .driver import Context

#: We sync after this many fills. A full stream would block other threads' driver calls too.
_FILLS_AT_ONCE = 64


class DeviceMemory(Memory):
    exclusive = False

    def __init__(self, context: Context, highest_priority: int) -> None:
        self._context = context
        self.capacity = context.call(cu.cuMemGetInfo)[1]
        self._stream = context.new_stream(highest_priority)

    def allocate(self, nbytes: int) -> int | None:
        try:
            return int(self._context.call(cu.cuMemAlloc, nbytes))
        except GpuMemoryError:
            return None

    def free(self, address: int) -> None:
        self._context.call(cu.cuMemFree, address)

    def wipe(self, ranges: list[tuple[int, int]]) -> None:
        for first in range(0, len(ranges), _FILLS_AT_ONCE):
            for address, nbytes in ranges[first : first + _FILLS_AT_ONCE]:
                self._context.call(cu.cuMemsetD8Async, address, 0, nbytes, self._stream)
            self._context.call(cu.cuStreamSynchronize, self._stream)

    def available(self) -> int:
        return int(self._context.call(cu.cuMemGetInfo)[0])


class PinnedMemory(Memory):
    exclusive = True

    def __init__(self, context: Context) -> None:
        self._context = context
        self.capacity = machine.memory_capacity()

    def allocate(self, nbytes: int) -> int | None:
        flags = cu.CU_MEMHOSTALLOC_PORTABLE | cu.CU_MEMHOSTALLOC_DEVICEMAP
        try:
            return int(self._context.call(cu.cuMemHostAlloc, nbytes, flags))
        except GpuMemoryError:
            return None

    def free(self, address: int) -> None:
        self._context.call(cu.cuMemFreeHost, address)

    def wipe(self, ranges: list[tuple[int, int]]) -> None:
        for address, nbytes in ranges:
            ctypes.memset(address, 0, nbytes)

    def available(self) -> int:
        return 0  # the driver does not say how much more it would pin
