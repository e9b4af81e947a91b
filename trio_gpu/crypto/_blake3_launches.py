"""The launches that make up BLAKE3 for one piece. `_kernels/blake3.py` explains the scheme."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from .._api import library
from .._api.by_address import launch_reading
from .._api.library import Call, launch_together
from .._api.wiping import WipedOnError
from ._kernels.blake3 import LEVELS, hash_chunks, hash_parents
from ._kernels.blake3_nodes import CHUNK_BYTES, IV, NODE_BYTES, ROOT
from ._launches import launch_over
from ._messages import Messages
from ._pipeline import on_device
from ._tiles import Scattered, Tiling, tiling_of, upload_table

if TYPE_CHECKING:
    from .. import DeviceArray, GpuContext

Batch: TypeAlias = Messages | Scattered

_CHUNK_BITS = CHUNK_BYTES.bit_length() - 1


@dataclass(frozen=True, repr=False)
class Mode:
    """What the kernels need beside the bytes. As parameters, it never lies in pooled memory."""

    key: tuple[np.uint32, ...] = tuple(map(np.uint32, IV))
    flags: int = ROOT
    first_chunk: int = 0

    def subtree(self, start: int) -> Mode:
        """For the part of a message that begins `start` bytes further on."""
        first_chunk = self.first_chunk + start // CHUNK_BYTES
        return replace(self, flags=self.flags & ~ROOT, first_chunk=first_chunk)


def _tilings(count: int, longest: int, total: int, bits: int) -> list[Tiling]:
    """One for each launch, up to tiles that hold whole messages."""
    tilings = [tiling_of(count, longest, total, bits)]
    while longest > 1 << bits:
        bits += LEVELS
        tilings.append(tiling_of(count, longest, total, bits))
    return tilings


def _climb(
    tilings: list[Tiling],
    extents: tuple[DeviceArray, int],
    mode: Mode,
    below: DeviceArray,
    spare: DeviceArray,
    digests: DeviceArray,
) -> list[Call]:
    """The launches above the nodes of the first tiling. The two arrays of nodes take turns."""
    calls = []
    for lower, tiling in pairwise(tilings):
        args = below, lower.argument, extents, tiling.argument, mode.key, mode.flags, spare, digests
        calls.append(launch_over(tiling.numbers, hash_parents, *args))
        below, spare = spare, below
    return calls


def _room(tilings: list[Tiling], level: int) -> int:
    """The bytes for a launch's nodes. The last launch makes only digests."""
    return tilings[level].numbers * NODE_BYTES if level < len(tilings) - 1 else 0


async def queue_batch(gpu: GpuContext, batch: Batch, digests: DeviceArray, mode: Mode) -> None:
    """Queue what fills `digests`. No cancellation leaves a keyed hash's nodes behind."""
    total = batch.start(batch.count)
    longest = min(batch.longest, total)
    arrays: Sequence[DeviceArray] = ()
    if isinstance(batch, Scattered):
        # The kernel counts from an array, and any will do.
        data, arrays = digests, batch.arrays
        starts, offsets = await upload_table(gpu, arrays, batch.offsets, data)
    else:
        data = await on_device(gpu, batch.data)
        if longest * batch.count == total:
            starts = offsets = digests[:0].view(np.int64)
        else:
            starts = offsets = await library.upload(gpu, batch.offsets)
    tilings, extents = _tilings(batch.count, longest, total, _CHUNK_BITS), (offsets, longest)
    lowest = _room(tilings, 0)
    scratch = await library.empty(gpu, lowest + _room(tilings, 1)) if lowest else digests[:0]
    nodes, spare = scratch[:lowest], scratch[lowest:]
    args = data, starts, mode.first_chunk, extents, tilings[0].argument, mode.key, mode.flags
    chunks = launch_over(tilings[0].numbers, hash_chunks, *args, nodes, digests)
    await launch_reading(gpu, arrays, chunks)
    # The chunks are nearly all of the work, so the device has them while we prepare the rest.
    if lowest:
        async with WipedOnError(gpu, nodes):
            await launch_together(gpu, *_climb(tilings, extents, mode, nodes, spare, digests))


async def queue_join(gpu: GpuContext, nodes: DeviceArray, value: DeviceArray, mode: Mode) -> None:
    """Queue the launches that make one `value` of two or more subtrees' `nodes`."""
    count = nodes.size // NODE_BYTES
    # To the kernel this is a message with a tile for each byte.
    tilings, extents = _tilings(1, count, count, 0), (nodes[:0].view(np.int64), count)
    spare = await library.empty(gpu, _room(tilings, 1))
    await launch_together(gpu, *_climb(tilings, extents, mode, nodes, spare, value))
