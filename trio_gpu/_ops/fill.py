"""Filling an array on the device with one value."""

from __future__ import annotations

from typing import Any

import numpy as np
import numpy.typing as npt

from .._arrays.device_array import DeviceArray
from .._arrays.dtypes import NARROW_FLOAT_TYPES
from .._backends import records
from .._runtime.queueing import OpQueue, add_records

#: The most records in one op, which must fit in a stream that is nearly full.
_AT_ONCE = 48


async def fill(queue: OpQueue, array: DeviceArray, item: bytes) -> None:
    commands = _fill_records(array._address, array.nbytes, item) if array.nbytes else []
    for first in range(0, len(commands), _AT_ONCE):
        await queue.enqueue(add_records, (commands[first : first + _AT_ONCE], (array._block,)))


def _fill_records(address: int, nbytes: int, item: bytes) -> list[bytes]:
    for width in (1, 2, 4):
        if item == item[:width] * (len(item) // width) and not address % width:
            return [records.fill(address, item[:width], nbytes // width)]
    # No driver call repeats a longer pattern: write one item, and double it until all is full.
    width = 1 if (address | len(item)) % 4 else 4
    offsets = range(0, len(item), width)
    commands = [records.fill(address + at, item[at : at + width], 1) for at in offsets]
    filled = len(item)
    while filled < nbytes:
        more = min(filled, nbytes - filled)
        commands.append(records.command(records.COPY, address + filled, address, more))
        filled *= 2
    return commands


def item_bytes(value: Any, dtype: np.dtype[Any]) -> bytes:
    """An array of floats rounds a number to its precision. No other change is allowed."""
    item, is_narrow = np.zeros((), dtype), type(value) in NARROW_FLOAT_TYPES
    try:
        if dtype.kind in "biu":
            if value != int(value) or (dtype.kind == "b" and value not in (0, 1)):
                raise ValueError
            item[...] = int(value)
        elif dtype.type in NARROW_FLOAT_TYPES:
            # Which casts count as the same kind differs between the versions of ml_dtypes.
            item[...] = wide = np.frombuffer(item_bytes(value, np.dtype(np.float64)))[0]
            # Those that have no infinity, no zero or no sign give NaN for what they cannot hold.
            if np.isnan(item) != np.isnan(wide):
                raise ValueError
        else:
            np.copyto(item, float(value) if is_narrow else value, casting="same_kind")
            if not _is_kept(np.asarray(value), item):
                raise ValueError
    except (TypeError, ValueError, OverflowError):
        raise ValueError(f"{value!r} is not a {dtype} value, so it cannot fill `out`") from None
    return item.tobytes()


def _is_kept(given: npt.NDArray[Any], item: npt.NDArray[Any]) -> bool:
    """Within one kind, NumPy cuts times and text short and wraps the integers of a record."""
    if given.dtype == item.dtype or item.dtype.kind in "fc":
        return True
    if given.dtype.names and item.dtype.names:
        fields = zip(given.dtype.names, item.dtype.names, strict=True)
        return all(_is_kept(given[theirs], item[ours]) for theirs, ours in fields)
    if item.dtype.kind in "SU":
        return bool((given.astype(item.dtype.kind) == item).all())
    return item.astype(given.dtype).tobytes() == np.broadcast_to(given, item.shape).tobytes()
