"""Which dtypes a device can hold, how the protocols name them, and what `==` overlooks in them."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, cast

import ml_dtypes
import numpy as np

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
    """For an array interface, which has no code for bfloat16 and its like.

    Their own `str` says that they are plain bytes. A consumer that asks NumPy, as CuPy and numba
    do, understands their names instead, and any other finds a name invalid.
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
    """For another library's dtype that has no equal here, such as a pair of 4-bit floats.

    It is a record that holds an item's bits, so it is copied and aligned as the real one would be.
    """
    bits = f"u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}"
    return np.dtype([(_STANDS_FOR + name, bits)], align=True)


def stands_for(dtype: DType) -> str | None:
    """The name that it was given, if it is a `stand_in`."""
    field = dtype.names[0] if dtype.names else ""
    return field.removeprefix(_STANDS_FOR) if field.startswith(_STANDS_FOR) else None


def particulars(dtype: DType) -> Hashable:
    """What tells it from dtypes that are equal to it. A cache's key needs both.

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
    """The same dtype, which stays as it is if somebody renames the fields of the one given."""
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
        raise TypeError(f"dtype {dtype} has no size: give it one")


def _is_native(dtype: DType) -> bool:
    fields = dtype.base.fields
    if fields is None:
        return dtype.base.isnative
    return all(_is_native(field[0]) for field in fields.values())
