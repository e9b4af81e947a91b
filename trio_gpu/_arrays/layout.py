"""The shape, strides and dtype of an array, with all that follows from them worked out once."""

from __future__ import annotations

import copy
import functools
import math
import operator
from collections.abc import Hashable
from typing import Any

import numpy as np

from .._core.pool import ALIGNMENT
from .dtypes import DType, check_dtype, particulars, unshared
from .gaps import has_gaps
from .mistakes import check_awaited

#: As in NumPy.
MOST_DIMENSIONS = 64


class Layout:
    """Of a C-contiguous array."""

    order = "C"
    readonly = False

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        check_dtype(dtype)
        self.shape, self.dtype, self.itemsize = shape, dtype, dtype.itemsize
        self.size = math.prod(shape)
        self.nbytes = self.size * dtype.itemsize
        self.strides = c_strides(shape, dtype.itemsize)
        #: The room that it takes among other arrays.
        self.padded = padded(self.nbytes)
        self.is_record, self.has_gaps = bool(dtype.names), has_gaps(dtype)


def layout_of(shape: tuple[int, ...], dtype: DType) -> Layout:
    """Arrays that are alike share one. The lengths must be Python's own ints, since 2 == 2.0."""
    return _layout_of(shape, dtype, dtype.char if dtype.isbuiltin == 1 else particulars(dtype))


@functools.lru_cache(maxsize=4096)
def _layout_of(shape: tuple[int, ...], dtype: DType, particulars: Hashable) -> Layout:
    return Layout(shape, unshared(dtype))


class StridedLayout:
    """Of any other array. Its dtype may be a `stand_in`."""

    #: Whether the array is known to be in memory that the host can address too.
    mapped = False

    def __init__(
        self,
        shape: tuple[int, ...],
        strides: tuple[int, ...] | None,
        dtype: np.dtype[Any],
        itemsize: int,
        readonly: bool,
    ) -> None:
        check_dtype(dtype)
        self.shape, self.dtype, self.itemsize, self.readonly = shape, dtype, itemsize, readonly
        self.size = math.prod(shape)
        self.nbytes = self.size * itemsize
        self.is_record, self.has_gaps = bool(dtype.names), has_gaps(dtype)
        packed = c_strides(shape, itemsize)
        given = strides or packed

        def matches(expected: tuple[int, ...]) -> bool:
            axes = zip(shape, given, expected, strict=True)
            return not self.size or all(length == 1 or a == b for length, a, b in axes)

        self.contiguous = matches(packed)
        self.strides = packed if self.contiguous else given
        self.order = "C" if self.contiguous else "F" if matches(f_strides(shape, itemsize)) else "A"


def strided_layout_of(
    shape: tuple[int, ...], strides: tuple[int, ...] | None, dtype: DType, readonly: bool
) -> StridedLayout:
    """As `layout_of`."""
    key = dtype.char if dtype.isbuiltin == 1 else particulars(dtype)
    return _strided_layout_of(shape, strides, dtype, readonly, key)


@functools.lru_cache(maxsize=4096)
def _strided_layout_of(
    shape: tuple[int, ...],
    strides: tuple[int, ...] | None,
    dtype: DType,
    readonly: bool,
    particulars: Hashable,
) -> StridedLayout:
    return StridedLayout(shape, strides, unshared(dtype), dtype.itemsize, readonly)


@functools.lru_cache(maxsize=4096)
def as_mapped(layout: StridedLayout) -> StridedLayout:
    layout = copy.copy(layout)
    layout.mapped = True
    return layout


def padded(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def raw_dtype(record: np.dtype[Any]) -> np.dtype[Any]:
    """NumPy copies records field by field, which is slow and leaves out their gaps."""
    return np.dtype((np.void, record.itemsize))


def c_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def f_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return c_strides(shape[::-1], itemsize)[::-1]


def dimensions(shape: Any) -> tuple[int, ...]:
    try:
        lengths = shape if hasattr(shape, "__len__") else (shape,)
        if len(lengths) > MOST_DIMENSIONS:
            raise ValueError(
                f"a shape has at most {MOST_DIMENSIONS} dimensions, not {len(lengths):,}: for an "
                "array like another, pass that one's `.shape`"
            )
        return tuple(map(operator.index, lengths))
    except TypeError:
        check_awaited(shape, "shape")
        raise TypeError(f"a shape is an int or a tuple of ints, not {shape!r}") from None


def parse_dtype(dtype: Any) -> np.dtype[Any]:
    try:
        parsed: np.dtype[Any] = np.dtype(dtype)
    except TypeError:
        check_awaited(dtype, "dtype")
        raise
    return parsed


def parse_layout(shape: Any, dtype: Any) -> Layout:
    lengths, dtype = dimensions(shape), parse_dtype(dtype)
    if lengths and min(lengths) < 0:
        raise ValueError(f"a shape has no negative lengths, but got {shape!r}")
    return layout_of(lengths + dtype.shape, dtype.base)
