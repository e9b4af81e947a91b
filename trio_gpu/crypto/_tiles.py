"""The host's side of `_kernels/tiles.py`, and batches whose messages lie all over the device."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .._api import library
from ._offsets import Offsets, spans_within

if TYPE_CHECKING:
    from .. import DeviceArray, GpuContext


class Tiling(NamedTuple):
    bits: int
    each: int
    #: How many numbers there are, unused ones included.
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


@dataclass(frozen=True, eq=False, repr=False)
class Scattered:
    """As `Messages`, but each is an array of its own. `offsets` are as if they were joined."""

    arrays: Sequence[DeviceArray]
    longest: int
    offsets: Offsets

    @property
    def count(self) -> int:
        return len(self.arrays)

    def start(self, index: int) -> int:
        return int(self.offsets[index])

    def part(self, span: slice) -> Scattered:
        if span.stop - span.start == self.count:
            return self
        offsets = self.offsets[span.start : span.stop + 1] - self.offsets[span.start]
        return Scattered(self.arrays[span], self.longest, offsets)

    def spans(self, max_bytes: int, max_count: int) -> Iterator[slice]:
        return spans_within(self.offsets, max_bytes, max_count)


def addresses(arrays: Sequence[DeviceArray]) -> NDArray[np.int64]:
    return np.fromiter(map(library.address, arrays), np.int64, len(arrays))


async def upload_table(
    gpu: GpuContext, arrays: Sequence[DeviceArray], offsets: Offsets, origin: DeviceArray
) -> tuple[DeviceArray, DeviceArray]:
    """Where the arrays start, counted from `origin`, and their offsets. One copy takes both up."""
    starts = addresses(arrays) - library.address(origin)
    table = await library.upload(gpu, np.concatenate([starts, offsets]))
    return table[: len(arrays)], table[len(arrays) :]
