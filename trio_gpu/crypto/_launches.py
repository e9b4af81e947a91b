"""The shapes of launches."""

from __future__ import annotations

from typing import Any, NamedTuple

from .. import GpuContext
from .._api import library
from .._api.library import Call
from ._kernels import ctr, tables

#: One warp for each of a multiprocessor's schedulers, so that small batches spread out evenly.
THREADS = 128


def launch_over(count: int, kernel: Any, *args: object) -> Call:
    """A launch with one thread for each of `count` things."""
    return Call(kernel, args, -(-count // THREADS), THREADS)


def table_layout(gpu: GpuContext) -> tables.Layout:
    """The faster one, if the card has room for it."""
    fits = library.max_shared_bytes(gpu) >= tables.FULL.shared_bytes
    return tables.FULL if fits else tables.COMPACT


def table_call(
    gpu: GpuContext, kernel: Any, warps: int, *args: object, most_per_block: int = 32
) -> Call:
    """A launch of a kernel that fills shared memory with tables, and has work for `warps`.

    Every block builds its own tables, so a multiprocessor gets one block at most, unless a warp's
    share would then be too long. A small job gets smaller blocks, to use more multiprocessors.
    """
    multiprocessors = library.multiprocessors(gpu)
    per_block = 8 if warps <= 8 * multiprocessors else most_per_block
    blocks = min(multiprocessors, -(-warps // per_block))
    blocks = max(blocks, -(-warps // (per_block * ctr.MOST_GROUPS)))
    layout = table_layout(gpu)
    return Call(kernel, (*args, layout.argument), blocks, 32 * per_block, layout.shared_bytes)


class Tiling(NamedTuple):
    """How a kernel numbers the tiles of a batch. `_kernels/tiles.py` explains it."""

    bits: int
    each: int
    #: How many tile numbers there are, unused ones included.
    numbers: int

    @property
    def argument(self) -> tuple[int, int]:
        return self.bits, self.each


def tiling_of(count: int, longest: int, total: int, bits: int) -> Tiling:
    """For `count` messages of `total` bytes: whichever way of numbering has the fewest numbers."""
    each, by_offset = (max(longest - 1, 0) >> bits) + 1, (total >> bits) + count
    return (
        Tiling(bits, each, count * each)
        if count * each <= by_offset
        else Tiling(bits, 0, by_offset)
    )
