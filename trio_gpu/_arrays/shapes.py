"""The shapes, dtypes and indices that callers give for new arrays and views.

Indexing is NumPy's basic indexing, limited to the views that are C-contiguous.
"""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from .layout import Layout, layout_of, strided_layout_of
from .mistakes import check_awaited

#: As in NumPy.
MOST_DIMENSIONS = 64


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


def select(layout: Layout, index: object) -> tuple[int, tuple[int, ...]]:
    """The offset of the view in bytes, and its shape."""
    offset, shape, strides = 0, [], []
    axes = enumerate(zip(layout.shape, layout.strides, strict=True))
    for item in _one_for_each_axis(index, len(layout.shape)):
        if item is None:
            shape.append(1)
            strides.append(0)
            continue
        axis, (length, stride) = next(axes)
        if isinstance(item, slice):
            chosen = places(item, length)
            offset += chosen.start * stride
            shape.append(len(chosen))
            strides.append(chosen.step * stride)
        elif -length <= item < length:
            offset += item % length * stride
        else:
            raise IndexError(f"index {item} is out of range for axis {axis}, of length {length}")
    view = strided_layout_of(tuple(shape), tuple(strides), layout.dtype, False)
    if not view.contiguous:
        raise ValueError(
            f"a DeviceArray is contiguous, and this view of a {layout.shape} array would not be: "
            "slices take no step, and the axes after one with several items must be whole. Pass "
            "the whole array to a kernel, and index it there"
        )
    return offset if view.size else 0, view.shape


def _one_for_each_axis(index: object, ndim: int) -> list[Any]:
    """Expand an index to an integer or a slice for each axis, with None for each new axis."""
    items = [_parse_index(item) for item in (index if isinstance(index, tuple) else (index,))]
    if Ellipsis not in items:
        items.append(Ellipsis)
    if items.count(Ellipsis) > 1:
        raise IndexError("an index can have only one `...`")
    named = len(items) - items.count(None) - 1
    if named > ndim:
        raise IndexError(f"a {ndim}-d DeviceArray cannot be indexed by {named} indices")
    place = items.index(Ellipsis)
    items[place : place + 1] = [slice(None)] * (ndim - named)
    return items


def _parse_index(item: Any) -> Any:
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    # NumPy takes a bool as a mask, and an array of integers as a list of places.
    is_integer = hasattr(item, "__index__") and getattr(item, "ndim", 0) == 0
    if isinstance(item, bool) or not is_integer:
        check_awaited(item, "the index")
        raise TypeError(
            f"a DeviceArray is indexed by integers, slices, `...` and None, not by {item!r}"
        )
    return operator.index(item)


def places(item: slice, length: int) -> range:
    try:
        return range(length)[item]
    except TypeError:
        check_awaited((item.start, item.stop, item.step), "the slice")
        raise
