"""The bytes of a record that belong to none of its fields.

They may be padding. But a view of some fields, such as `table[["score"]]`, has the same item size
as its table, and the other fields lie in its gaps. So we never write the gaps of a caller's array.
We do read them, and we fill those of an array that we make, so that none is left uninitialized.
"""

from __future__ import annotations

from collections.abc import Iterator
from operator import itemgetter
from typing import Any

import numpy as np
import numpy.typing as npt

from .dtypes import DType


def has_gaps(dtype: DType) -> bool:
    record = dtype.base
    if not record.fields or not issubclass(record.type, np.void):
        return False
    end = 0
    for field, offset, *_ in sorted(record.fields.values(), key=itemgetter(1)):
        if offset > end or has_gaps(field):
            return True
        end = max(end, offset + field.itemsize)
    return end < record.itemsize


def field_ranges(dtype: DType, offset: int = 0) -> tuple[tuple[int, int], ...]:
    """The start and the stop of each run of bytes in an item that its fields have."""
    if not has_gaps(dtype):
        return ((offset, offset + dtype.itemsize),)
    record = dtype.base
    assert record.names is not None and record.fields is not None
    fields = [record.fields[name][:2] for name in record.names]
    return tuple(
        each
        for item in range(offset, offset + dtype.itemsize, record.itemsize)
        for field, start in fields
        for each in field_ranges(field, item + start)
    )


def without_gaps(array: npt.NDArray[Any]) -> Iterator[npt.NDArray[Any]]:
    """Views that together have just the bytes of its fields."""
    if not has_gaps(array.dtype):
        yield array
        return
    for name in array.dtype.names or ():
        yield from without_gaps(array[name])


def may_hide_fields(dtype: DType, whole: DType) -> bool:
    """Whether a view's gaps may hold data. `whole` is the dtype of the array that it was cut from.

    Unless that is a record too, gaps count as padding if they are just those of a C struct.
    """
    if not has_gaps(dtype):
        return False
    if whole.names:
        return dtype != whole
    return not dtype.isalignedstruct or dtype != _as_struct(dtype)


def _as_struct(dtype: DType) -> DType:
    if not dtype.base.names:
        return dtype
    fields = [(name, _as_struct(dtype.base[name])) for name in dtype.base.names]
    return np.dtype((np.dtype(fields, align=True), dtype.shape))


def hidden_fields_error() -> ValueError:
    """For a call that writes plain bytes, and so cannot leave the gaps alone."""
    return ValueError(
        "`out` has gaps between its fields, as a view of some fields of a table does, and this "
        "call would overwrite what lies there: give it an array of its own, and copy that into the "
        "view. If the gaps are only padding, pass `out.view(np.uint8)`"
    )
