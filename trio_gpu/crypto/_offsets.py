"""Checks the `offsets` that say where each message of a flat buffer starts."""

from __future__ import annotations

import array
import ctypes
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .._api import library
from ._inputs import INLINE_BYTES, converted, host_view, host_work, is_sequence

if TYPE_CHECKING:
    from .. import GpuContext

Offsets: TypeAlias = NDArray[np.int64]

#: Offsets checked in one step, so that the passes over them hit the cache.
_OFFSETS_AT_ONCE = 1 << 15
_INTEGER_FORMATS = frozenset("bBhHiIlLqQnN")
_INTEGERS = "offsets must be an array or a sequence of integers"


async def read_offsets(gpu: GpuContext, offsets: Any, size: int) -> tuple[Offsets, int, int]:
    """Offsets into `size` bytes, rebased to 0, with the base and the longest step."""
    given = await _as_integers(gpu, offsets)
    if given.dtype == np.uint8 and await host_work(gpu, given.size, _could_be_wider, given, size):
        raise TypeError(
            "offsets is uint8, and could as well be the raw bytes of fewer, wider offsets. If it "
            "is, pass `offsets.view(dtype)` with their own dtype. If each byte is an offset, "
            "convert them to int64"
        )
    # The kernels trust these, so they get a copy that the caller cannot change. A large one is
    # pinned, which spares it both page faults and staging.
    nbytes = given.size * 8
    if nbytes > INLINE_BYTES:
        own = await library.pinned_empty(gpu, given.size, np.int64)
    else:
        own = np.empty(given.size, np.int64)
    return own, *await host_work(gpu, nbytes, _copy_offsets, given, own, size)


def spans_within(offsets: Offsets, max_bytes: int, max_count: int) -> Iterator[slice]:
    """Cut the messages into runs within both limits. One over `max_bytes` goes alone."""
    first, count, total = 0, offsets.size - 1, int(offsets[-1])
    while first < count:
        end = int(offsets[first]) + max_bytes
        last = count if end >= total else int(offsets.searchsorted(end, "right")) - 1
        last = max(first + 1, min(last, first + max_count))
        yield slice(first, last)
        first = last


async def _as_integers(gpu: GpuContext, offsets: Any) -> NDArray[Any]:
    if isinstance(offsets, str):
        raise TypeError(f"{_INTEGERS}, not a str")
    if library.is_on_device(gpu, offsets):
        given = await gpu.to_host(offsets)
    elif is_sequence(offsets):
        given = await host_work(gpu, len(offsets) * 64, np.array, offsets)
        if given.dtype.hasobject:
            library.check_awaited(offsets, "offsets")
    elif library.is_bytes_like(offsets) and not _holds_integers(memoryview(offsets)):
        raise TypeError(
            f"{_INTEGERS}, and this {type(offsets).__name__} does not say that it holds any: "
            "pass `np.frombuffer(offsets, dtype)` with the offsets' own dtype. For an Arrow "
            "array `a` that is int32, or int64 if its type is large, and its own offsets are "
            "those at `[a.offset : a.offset + len(a) + 1]`. A binary or string array can itself "
            "be passed as the messages, with no offsets"
        )
    else:
        given = host_view(await converted(gpu, offsets, "offsets"), "offsets")
    if given.ndim != 1 or given.size == 0:
        raise ValueError(f"offsets has shape {given.shape}: pass n + 1 integers for n messages")
    if given.dtype.kind not in "iu":
        raise TypeError(_INTEGERS)
    return given


def _could_be_wider(given: NDArray[np.uint8], size: int) -> bool:
    """`to_device` makes uint8 of a raw buffer. Wider offsets that are read so mostly seem to fall,
    and are refused for that. These are the others: zeros, and such as 0 and 2**24.
    """
    if given.size > 1 and not given.any():
        return True
    return not given.size % 4 and int.from_bytes(given[-4:].tobytes(), "little") <= size


def _holds_integers(view: memoryview) -> bool:
    """Raw memory calls its bytes 8-bit integers too, so only a typed array is believed in that."""
    if view.format.lstrip("@=<>!") not in _INTEGER_FORMATS:
        return False
    if view.itemsize > 1:
        return True
    owner = view.obj
    typed = isinstance(owner, np.ndarray | array.array | ctypes.Array)
    return typed and memoryview(owner).format.lstrip("@=<>!") in ("b", "B")


def _copy_offsets(given: NDArray[Any], own: Offsets, size: int) -> tuple[int, int]:
    """Check offsets into `size` bytes, and rebase them to 0. Returns the base and longest step."""
    base, longest = int(given[0]), 0
    outside = f"offsets must lie between 0 and the buffer's {size} bytes"
    if not 0 <= base <= size:
        raise ValueError(outside)
    own[0] = 0
    room = np.empty(min(given.size, _OFFSETS_AT_ONCE), np.int64)
    for first in range(1, given.size, _OFFSETS_AT_ONCE):
        last = first + _OFFSETS_AT_ONCE
        np.subtract(given[first:last], base, out=own[first:last], dtype=np.int64, casting="unsafe")
        run = own[first - 1 : last]
        # Read as unsigned, a fall is a step longer than any buffer. So one pass finds both.
        steps = np.subtract(run[1:], run[:-1], out=room[: run.size - 1]).view(np.uint64)
        longest = max(longest, int(steps.max()))
        if longest > size or run[-1] > size - base:
            if (falls := run[1:] < run[:-1]).any():
                index = first + int(falls.argmax())
                raise ValueError(f"offsets must never fall, but offsets[{index}] does")
            raise ValueError(outside)
    return base, longest
