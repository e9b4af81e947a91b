"""Copies on the device that are not contiguous, and so need a kernel."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numba import cuda

from .._arrays.device_array import DeviceArray
from .._arrays.dtypes import without_gaps
from .._arrays.host import HostArray, array_at
from .._arrays.imports import Foreign
from .._arrays.layout import Layout, layout_of
from .._runtime.queueing import OpQueue
from .launch import Call, launch_together

_THREADS = 256


@cuda.jit(device=True)
def _place(i: int, first: int, lengths: Any, steps: Any) -> int:
    """The position in a strided array of its `i`th word, counting in C order."""
    at = first
    for axis in range(len(lengths) - 1, -1, -1):
        at += i % lengths[axis] * steps[axis]
        i //= lengths[axis]
    return at


@cuda.jit
def pack_strided(target: Any, source: Any, first: int, lengths: Any, steps: Any) -> None:
    for i in range(cuda.grid(1), target.size, cuda.gridsize(1)):
        target[i] = source[_place(i, first, lengths, steps)]


@cuda.jit
def copy_field(target: Any, source: Any, count: int, first: int, lengths: Any, steps: Any) -> None:
    for i in range(cuda.grid(1), count, cuda.gridsize(1)):
        at = _place(i, first, lengths, steps)
        target[at] = source[at]


def _axes(array: Layout | HostArray, word: int) -> list[tuple[int, int]]:
    """The length and stride of each axis, in words. The words within an item form a last axis."""
    axes = zip((*array.shape, array.itemsize // word), (*array.strides, word), strict=True)
    longer = [(length, stride // word) for length, stride in axes if length > 1]
    # Pad to a multiple of four axes, so that few versions of the kernel are compiled.
    return [(1, 0)] * (-len(longer) % 4 if longer else 4) + longer


def _blocks(queue: OpQueue, words: int) -> int:
    return min(-(-words // _THREADS), 32 * queue.device.backend.multiprocessors)


async def copy_fields(queue: OpQueue, source: DeviceArray, target: DeviceArray) -> None:
    """Copy the fields between two arrays of the same records, leaving the target's gaps alone."""
    calls = []
    places = array_at(target._address, (target.size,), target.dtype)  # it is never read
    for field in without_gaps(places):
        offset = field.ctypes.data - target._address
        sizes = field.itemsize, *field.strides
        word = math.gcd(8, offset, source._address, target._address, *sizes)
        count, dtype = field.nbytes // word, np.dtype(f"u{word}")
        words = [array._view(0, (array.nbytes // word,), dtype) for array in (target, source)]
        args = *words, count, offset // word, *zip(*_axes(field, word), strict=True)
        calls.append(Call(copy_field, args, _blocks(queue, count), _THREADS))
    await launch_together(queue, calls)


async def pack(queue: OpQueue, source: Foreign, target: DeviceArray) -> None:
    """Copy another library's strided array into one of ours, in the widest words that fit."""
    layout = source.layout
    word = math.gcd(8, layout.itemsize, source.address, target._address, *layout.strides)
    axes = _axes(layout, word)
    lengths, steps = zip(*axes, strict=True)
    reaches = [(length - 1) * step for length, step in axes]
    before = -sum(reach for reach in reaches if reach < 0)
    dtype = np.dtype(f"u{word}")
    extent = layout_of((sum(map(abs, reaches)) + 1,), dtype)
    words = DeviceArray(queue.device, source, source.address - before * word, extent)
    flat = target._view(0, (target.nbytes // word,), dtype)
    args = flat, words, before, lengths, steps
    await launch_together(queue, [Call(pack_strided, args, _blocks(queue, flat.size), _THREADS)])
