"""NumPy's basic indexing, for arrays that are C-contiguous and whose views must be so too."""

from __future__ import annotations

import operator
from typing import Any

from .layout import Layout, strided_layout_of
from .mistakes import check_awaited


class MalformedIndexError(IndexError, TypeError):
    """NumPy's users expect an `IndexError`, and earlier releases raised `TypeError`."""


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
    """Integers and slices, with a None wherever an axis is to be added."""
    items = [_parse(item) for item in (index if isinstance(index, tuple) else (index,))]
    if Ellipsis not in items:
        items.append(Ellipsis)
    if items.count(Ellipsis) > 1:
        raise MalformedIndexError("an index can have only one `...`")
    named = len(items) - items.count(None) - 1
    if named > ndim:
        raise MalformedIndexError(f"a {ndim}-d DeviceArray cannot be indexed by {named} indices")
    place = items.index(Ellipsis)
    items[place : place + 1] = [slice(None)] * (ndim - named)
    return items


def _parse(item: Any) -> Any:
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
