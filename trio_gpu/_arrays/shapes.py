"""The shapes and dtypes that callers give for new arrays and views."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from .layout import Layout, layout_of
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
