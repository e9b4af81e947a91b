"""The launches that make up GCM for one batch. `_kernels/gcm.py` explains the scheme."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from .._api import library
from .._api.library import Call
from ._aes import Key, table_call
from ._kernels import gcm
from ._kernels.ctr import GROUP_BYTES
from ._launches import launch_over
from ._messages import Messages
from ._pipeline import on_device

if TYPE_CHECKING:
    from .. import DeviceArray, GpuContext

#: So many strings, none of them over so many bytes, are hashed with a thread each.
MANY_STRINGS, SHORT_STRING = 4096, 2048


class Extents(NamedTuple):
    """Where a batch's strings are."""

    offsets: DeviceArray
    width: int
    total: int
    longest: int

    @property
    def argument(self) -> tuple[DeviceArray, int]:
        return self.offsets, self.width


class Launches:
    """Describes launches, and queues none. Whoever queues `begin` must see that `wipe` follows."""

    def __init__(self, gpu: GpuContext, key: Key, count: int, secrets: DeviceArray) -> None:
        self._gpu = gpu
        self._key = key
        self._count = count
        self._secrets = secrets
        self._none_forged = secrets[:0]
        self._no_offsets = self._none_forged.view(np.int64)

    @classmethod
    async def allocate(cls, gpu: GpuContext, key: Key, count: int) -> Launches:
        return cls(gpu, key, count, await library.empty(gpu, gcm.secrets_size(count)))

    def each(self, width: int) -> Extents:
        """The extents of strings that all have one size."""
        return Extents(self._no_offsets, width, width * self._count, width)

    async def extents(self, strings: Messages, less: int = 0) -> Extents:
        """The extents that the strings would have if each were `less` bytes shorter."""
        if strings.offsets is None or strings.longest * strings.count == strings.data.nbytes:
            return self.each(strings.longest - less)
        offsets = strings.offsets
        if less:
            offsets = offsets - np.arange(0, less * offsets.size, less)
        return Extents(
            await library.upload(self._gpu, offsets), 0, int(offsets[-1]), strings.longest
        )

    async def begin(self, nonces: Messages, associated: Extents, extents: Extents) -> Call:
        """Unlike the others, this first uploads something: the nonces."""
        return table_call(
            self._gpu,
            gcm.begin,
            (gcm.FIRST_MESSAGE_TASK + self._count + 31) // 32,
            *self._key.arguments,
            self._secrets,
            self._count,
            await on_device(self._gpu, nonces.data),
            (await self.extents(nonces)).argument,
            associated.argument,
            extents.argument,
            most_per_block=gcm.MULTIPLYING_WARPS,
        )

    def gctr(
        self,
        extents: Extents,
        source: DeviceArray,
        target: DeviceArray,
        *,
        source_gap: int = 0,
        target_gap: int = 0,
        bytes_before: int = 0,
        forged: DeviceArray | None = None,
    ) -> Call:
        return table_call(
            self._gpu,
            gcm.gctr,
            extents.total // GROUP_BYTES + self._count,
            *self._key.arguments,
            self._secrets,
            self._count,
            extents.argument,
            bytes_before // 16,
            source,
            source_gap,
            target,
            target_gap,
            self._none_forged if forged is None else forged,
        )

    def ghash(
        self, data: DeviceArray, extents: Extents, following: Extents, *, gap: int = 0
    ) -> Call:
        kernel, warps = gcm.ghash, extents.total // 16 // gcm.GHASH_ROOM + self._count
        if self._count >= MANY_STRINGS and extents.longest <= SHORT_STRING:
            kernel, warps = gcm.ghash_short, -(-self._count // 32)
        return table_call(
            self._gpu,
            kernel,
            warps,
            self._secrets,
            self._count,
            data,
            extents.argument,
            gap,
            following.argument,
            most_per_block=gcm.MULTIPLYING_WARPS,
        )

    def write_tags(self, sealed: DeviceArray, extents: Extents) -> Call:
        args = self._secrets, self._count, sealed, extents.argument
        return launch_over(self._count, gcm.write_tags, *args)

    def compare_tags(self, sealed: DeviceArray, extents: Extents, forged: DeviceArray) -> Call:
        args = self._secrets, self._count, sealed, extents.argument, forged
        return launch_over(self._count, gcm.compare_tags, *args)

    def wipe(self) -> Call:
        return launch_over(self._secrets.size // 16, gcm.wipe, self._secrets)
