"""Other libraries' columns, tables and images as NumPy arrays, if that loses nothing.

`np.asarray` never refuses. It turns a column with nulls, or a table of integers and floats, into
floats, in which 2**60 and 2**60 + 1 are the same number. So we first ask the object what it holds.

None of these libraries is imported here. If we are given one's object, it is loaded already.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np
import numpy.typing as npt

_FILL_NULLS = (
    "fill them with a value that the data never has (`.fillna(value)` in pandas, "
    "`.fill_null(value)` in Arrow and Polars), or pass the values and a mask separately"
)
#: Any of these marks a column or a table, which may hold more than an array can.
_TABULAR = ("__arrow_c_array__", "__arrow_c_stream__", "__dataframe__", "dtypes")


def convert(data: Any, name: str) -> npt.NDArray[Any]:
    """For an object with `__array__` or `__array_interface__`. It may copy, or read a file."""
    if _is(data, "PIL.Image", "Image"):
        return _pixels(data, name)
    if _is(data, "xarray", "DataArray", "Variable") and not isinstance(data.dtype, np.dtype):
        data = data.data  # which is one of pandas's arrays
    if _is(data, "dask.dataframe", "DataFrame", "Series"):
        data = data.compute()
    columns = list(_columns(data))
    if any(map(_has_nulls, columns)):
        raise TypeError(f"{name} has nulls, which an array cannot hold: {_FILL_NULLS}")
    if any(map(_ends_in_zeros, columns)):
        raise TypeError(
            f"{name} has strings that end in a zero character, which NumPy would drop: pass them "
            "as bytes, one for each string"
        )
    # Dask drops the mask as it converts, and others return it for `np.asarray` to drop.
    if _is(data, "dask.array", "Array") and isinstance(data._meta, np.ma.MaskedArray):
        data = data.compute()
    converted = np.asanyarray(data)
    if np.ma.is_masked(converted):
        raise masked(name)
    array = np.asarray(converted)
    if array.dtype.hasobject:
        return array  # the caller refuses it, with a better message
    if len(columns) > 1:
        _check_columns_fit(columns, array.dtype, name)
    elif array.size and not columns and not _keeps_its_type(data, array.dtype):
        raise TypeError(
            f"{name} is a {type(data).__name__} that NumPy would turn into {array.dtype}, which "
            "may round its integers or hide its nulls: pass each column as a NumPy array of the "
            "column's own dtype"
        )
    return array


def masked(name: str) -> TypeError:
    return TypeError(
        f"{name} is a masked array, and a device has no masks: pass `a.filled(value)` with a "
        "value that the data never has, or `a.data` and `a.mask` separately"
    )


def check_no_mask(data: Any, name: str) -> None:
    """NumPy ignores the mask in an array interface, and a buffer or DLPack cannot carry one."""
    # Skip Pillow's images, which would copy their pixels to answer. Asking the class first is
    # quicker than `_is`.
    if hasattr(type(data), "__array_interface__") and _is(data, "PIL.Image", "Image"):
        return
    interface = getattr(data, "__array_interface__", None)
    if isinstance(interface, dict) and interface.get("mask") is not None:
        raise TypeError(
            f"{name} has a mask, and a device has no masks: fill in a value that the data never "
            "has, or pass the values and the mask separately"
        )


def is_beyond_dlpack(data: Any) -> bool:
    """Every Arrow array offers DLPack, but only plain numbers with no nulls can go that way."""
    if not _is(data, "pyarrow", "Array"):
        return False
    if _is(data, "pyarrow", "FixedShapeTensorArray") and not data.null_count:
        data = data.storage.flatten()
    types = sys.modules["pyarrow"].types
    return bool(data.null_count) or not (
        types.is_integer(data.type) or types.is_floating(data.type)
    )


def _is(data: object, module: str, *classes: str) -> bool:
    library = sys.modules.get(module)
    return any(isinstance(data, getattr(library, name, ())) for name in classes)


def _pixels(image: Any, name: str) -> npt.NDArray[Any]:
    if image.mode in ("P", "PA"):
        raise TypeError(
            f"{name} is an image whose pixels are indices into a palette: pass "
            '`image.convert("RGBA")` for its colours, or `np.asarray(image)` for the indices alone'
        )
    return np.asarray(image)


def _columns(data: Any) -> Iterator[Any]:
    """The flat columns that make up an object of a library that we know. Others have none."""
    if _is(data, "pandas", "DataFrame"):
        # A column of a NumPy dtype has no nulls, so we check only one column of each such dtype.
        # Integer columns are the exception, because the values of each may have to fit a float.
        seen = set()
        for place, dtype in enumerate(data.dtypes):
            if dtype not in seen or not isinstance(dtype, np.dtype) or dtype.kind in "iu":
                seen.add(dtype)
                yield data.iloc[:, place].array
    elif _is(data, "pandas", "Series") or (
        _is(data, "pandas", "Index") and not _is(data, "pandas", "MultiIndex")
    ):
        yield data.array
    elif _is(data, "pyarrow", "Table", "RecordBatch"):
        yield from data.columns
    elif _is(data, "polars", "DataFrame"):
        for column in data.get_columns():
            yield from _columns(column)
    elif _is(data, "polars", "Series") and _is(data.dtype, "polars", "Struct"):
        yield from _columns(data.struct.unnest())
    elif _is(data, "polars", "Series") and _is(data.dtype, "polars", "Array") and len(data):
        yield from _columns(data.explode())
    elif (
        _is(data, "pandas.api.extensions", "ExtensionArray")
        or _is(data, "pyarrow", "Array", "ChunkedArray")
        or _is(data, "polars", "Series")
    ):
        yield data


def _has_nulls(column: Any) -> bool:
    if _is(column, "polars", "Series"):
        return bool(column.null_count())
    if _is(column, "pyarrow", "ChunkedArray"):
        return any(map(_has_nulls, column.chunks))
    if _is(column, "pyarrow", "ExtensionArray"):
        return _has_nulls(column.storage)
    # Arrow's encoded arrays do not count the nulls among the values that they refer to.
    if _is(column, "pyarrow", "DictionaryArray"):
        return bool(column.null_count) or _has_nulls(column.dictionary)
    if _is(column, "pyarrow", "RunEndEncodedArray"):
        start, length = column.find_physical_offset(), column.find_physical_length()
        return _has_nulls(column.values.slice(start, length))
    if _is(column, "pyarrow", "Array"):
        return bool(column.null_count)
    if _is(column.dtype, "pandas", "ArrowDtype"):
        return _has_nulls(column.__arrow_array__())
    # pandas calls NaN and NaT missing too, but in a column of NumPy's dtypes they are values.
    if _is(column, "pandas.arrays", "NumpyExtensionArray", "DatetimeArray", "TimedeltaArray"):
        return False
    if _is(column, "pandas.arrays", "SparseArray") and column.dtype.subtype.kind in "fcmM":
        return False
    return bool(column.isna().any())


def _ends_in_zeros(column: Any) -> bool:
    """Only Polars turns text into NumPy's padded strings. The others give Python objects."""
    is_text = _is(column, "polars", "Series") and _is(column.dtype, "polars", "String")
    return is_text and bool(column.str.ends_with("\0").any())


def _check_columns_fit(columns: list[Any], common: np.dtype[Any], name: str) -> None:
    for column in columns:
        own = np.asarray(column[:0]).dtype
        if not _holds_exactly(common, own) and not _is_small_enough(column, own, common):
            raise TypeError(
                f"{name} is a table of mixed types, and as one {common} array it could not hold "
                f"every value of its {own} column: pass the columns one at a time"
            )


def _is_small_enough(column: Any, own: np.dtype[Any], common: np.dtype[Any]) -> bool:
    """Whether the column has only integers that the float dtype `common` holds exactly."""
    if own.kind not in "iu" or common.kind not in "fc":
        return False
    values, limit = np.asarray(column), 2 ** (np.finfo(common).nmant + 1)
    return bool(-limit <= int(values.min(initial=0)) and int(values.max(initial=0)) <= limit)


def _holds_exactly(wide: np.dtype[Any], narrow: np.dtype[Any]) -> bool:
    if narrow.kind in "iu" and wide.kind in "fc":
        # NumPy calls the cast from int64 to float64 safe, though it rounds.
        return bool(8 * narrow.itemsize <= np.finfo(wide).nmant + 1)
    numbers = narrow.kind in "biufc" and wide.kind in "biufc"
    return narrow == wide or (numbers and np.can_cast(narrow, wide))


def _keeps_its_type(data: Any, result: np.dtype[Any]) -> bool:
    """Whether converting to `result` lost nothing, judged by what an unknown object declares."""
    declared = getattr(data, "dtype", None)
    if isinstance(declared, np.dtype) and declared.kind in "biufc":
        return _holds_exactly(result, declared)
    # Nulls and mixed numbers both end up as floats, so any other result has lost neither.
    if result.kind not in "fc":
        return True
    if declared is not None and re.search(r"\b(u?int\d*|bool)", str(declared), re.IGNORECASE):
        return False
    if not any(hasattr(type(data), mark) for mark in _TABULAR):
        return True
    names = getattr(data, "dtypes", [declared]) if declared is None else [declared]
    return all(re.search("float|double|complex", str(name), re.IGNORECASE) for name in names)
