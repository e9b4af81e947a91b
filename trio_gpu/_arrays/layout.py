"""A shape and a dtype, with all that follows from them worked out once."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

import numpy as np

from .._devices.signatures import ArrayKind
from .._runtime.pool import ALIGNMENT


class Layout:
    """Of a C-contiguous array."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        check_dtype(dtype)
        self.shape, self.dtype = shape, dtype
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.strides = c_strides(shape, dtype.itemsize)
        self.raw = raw_dtype(dtype) if dtype.names else None
        self.kind = ArrayKind(dtype, len(shape), "C", False)
        #: As a kernel argument, what comes before its address and what comes after.
        self.head = self.size, dtype.itemsize
        self.tail = shape + self.strides
        self.words = *self.head, 0, *self.tail
        #: The room that it takes among other arrays.
        self.padded = -(-self.nbytes // ALIGNMENT) * ALIGNMENT


layout_of = functools.lru_cache(maxsize=4096)(Layout)


def raw_dtype(record: np.dtype[Any]) -> np.dtype[Any]:
    """NumPy copies records field by field, which would leave their padding as it found it."""
    return np.dtype((np.void, record.itemsize))


def c_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def check_dtype(dtype: np.dtype[Any]) -> None:
    if dtype.hasobject:
        raise TypeError(
            f"dtype {dtype} holds Python objects, which a device cannot use: convert the array "
            "to a numeric dtype"
        )
    if not _is_native(dtype):
        raise TypeError(
            f"dtype {dtype} is not in this machine's byte order: convert the array with "
            "`a.astype(a.dtype.newbyteorder('='))`"
        )
    if not dtype.itemsize:
        raise TypeError(f"dtype {dtype} has no size: give it one")


def _is_native(dtype: np.dtype[Any]) -> bool:
    fields = dtype.base.fields
    if fields is None:
        return dtype.base.isnative
    return all(_is_native(field[0]) for field in fields.values())


def dimensions(shape: Any) -> tuple[int, ...]:
    try:
        lengths = shape if hasattr(shape, "__len__") else (shape,)
        return tuple(map(operator.index, lengths))
    except TypeError:
        raise TypeError(f"a shape is an int or a tuple of ints, not {shape!r}") from None


def parse_layout(shape: Any, dtype: Any) -> Layout:
    lengths, dtype = dimensions(shape), np.dtype(dtype)
    if lengths and min(lengths) < 0:
        raise ValueError(f"a shape has no negative lengths, but got {shape!r}")
    return layout_of(lengths + dtype.shape, dtype.base)
