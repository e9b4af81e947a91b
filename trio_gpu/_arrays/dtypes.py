"""Which dtypes a device can hold, how other libraries name them, and the gaps in records.

A record's *gaps* are the bytes that belong to none of its fields. They may be padding. But a view
of some fields, such as `table[["score"]]`, has the same item size as its table, and the other
fields lie in its gaps. So we never write the gaps of a caller's array. We do read them, and we fill
those of an array that we make, so that none is left uninitialized.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from operator import itemgetter
from typing import Any, cast

import ml_dtypes
import numpy as np
import numpy.typing as npt

DType = np.dtype[Any]

#: The floats that NumPy lacks and other libraries share, by their type codes in DLPack.
NARROW_FLOATS: dict[int, DType] = {
    4: np.dtype(ml_dtypes.bfloat16),
    7: np.dtype(ml_dtypes.float8_e3m4),
    8: np.dtype(ml_dtypes.float8_e4m3),
    9: np.dtype(ml_dtypes.float8_e4m3b11fnuz),
    10: np.dtype(ml_dtypes.float8_e4m3fn),
    11: np.dtype(ml_dtypes.float8_e4m3fnuz),
    12: np.dtype(ml_dtypes.float8_e5m2),
    13: np.dtype(ml_dtypes.float8_e5m2fnuz),
    14: np.dtype(ml_dtypes.float8_e8m0fnu),
}
NARROW_FLOAT_TYPES = frozenset(dtype.type for dtype in NARROW_FLOATS.values())
_STANDS_FOR = "stands for "


def is_extension(dtype: DType) -> bool:
    """Whether a package has added it to NumPy. Its `kind` and its `str` then mean nothing."""
    return dtype.num >= 256


def typestr(dtype: DType) -> str:
    """The `typestr` for an array interface, which has no code for bfloat16 and similar types.

    The `str` of such a dtype would call it plain bytes, so we give its name instead. A consumer
    that passes that to NumPy, as CuPy and numba do, understands it. Any other refuses it, and so
    never misreads the data.
    """
    return dtype.name if is_extension(dtype) else dtype.str


def descr(record: DType) -> list[Any]:
    """A record's fields for an array interface, each named as by `typestr`."""
    fields: list[Any] = []
    for name, code, *shape in record.descr:
        described: Any = code
        if name:  # padding has none
            field = record[name[-1] if isinstance(name, tuple) else name].base
            described = descr(field) if field.names else typestr(field)
        fields.append((name, described, *shape))
    return fields


def stand_in(name: str, itemsize: int) -> DType:
    """Make a dtype to represent one that NumPy lacks, such as PyTorch's pair of 4-bit floats.

    It is a record that holds an item's bits, so it is copied and aligned as the real one would be.
    """
    bits = f"u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}"
    return np.dtype([(_STANDS_FOR + name, bits)], align=True)


def stands_for(dtype: DType) -> str | None:
    """The name that it was given, if it is a `stand_in`."""
    field = dtype.names[0] if dtype.names else ""
    return field.removeprefix(_STANDS_FOR) if field.startswith(_STANDS_FOR) else None


def particulars(dtype: DType) -> Hashable:
    """Return what `==` ignores in a dtype. A cache must key on this as well as on the dtype.

    NumPy's `==` ignores `align=True`, metadata, and the class of an item, such as `np.record`. And
    `dtype.names` can be assigned to, which would change a key that is already in a cache.
    """
    # Metadata need not be hashable. The dtype in the same key keeps its values alive.
    metadata = tuple([(key, id(value)) for key, value in (dtype.metadata or {}).items()])
    if dtype.subdtype is not None:
        return particulars(dtype.base), metadata
    fields = tuple([(name, particulars(dtype[name])) for name in dtype.names or ()])
    return cast(Hashable, dtype.type), dtype.str, dtype.isalignedstruct, fields, metadata


def unshared(dtype: DType) -> DType:
    """Return an equal dtype that is unaffected if somebody later renames the fields of this one."""
    return dtype.newbyteorder("|") if dtype.base.names else dtype


def check_no_objects(dtype: DType, name: str = "this array") -> None:
    if dtype.hasobject:
        raise TypeError(
            f"{name} holds Python objects, which a device cannot use: give numbers a dtype that "
            "holds them exactly, pass a table's columns one at a time, and pass text as bytes"
        )


def check_dtype(dtype: DType) -> None:
    check_no_objects(dtype)
    if not _is_native(dtype):
        raise TypeError(
            f"dtype {dtype} is not in this machine's byte order: convert the array with "
            "`a.astype(a.dtype.newbyteorder('='))`"
        )
    if not dtype.itemsize:
        raise TypeError(f"dtype {dtype} has no size: give it one, as in 'S16' or 'V16'")


def _is_native(dtype: DType) -> bool:
    fields = dtype.base.fields
    if fields is None:
        return dtype.base.isnative
    return all(_is_native(field[0]) for field in fields.values())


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
    """The start and stop of each range of bytes in an item that belongs to a field."""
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
    """The error for a call that would write over the gaps of its `out`."""
    return ValueError(
        "`out` has gaps between its fields, as a view of some fields of a table does, and this "
        "call would overwrite what lies there: give it an array of its own, and copy that into the "
        "view. If the gaps are only padding, pass `out.view(np.uint8)`"
    )
