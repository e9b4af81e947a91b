"""Messages in one flat buffer: checks their `offsets`, and finds those of an Arrow column.

pyarrow is not imported here. If we are given one of its arrays, it is loaded already.
"""

from __future__ import annotations

import array
import ctypes
import sys
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from .. import GpuContext
from .._api import library
from ._inputs import HostBytes, converted, host_scratch, host_view, host_work, is_sequence

Offsets: TypeAlias = NDArray[np.int64]

#: Offsets checked in one step, so that the passes over them hit the cache.
_OFFSETS_AT_ONCE = 1 << 15
_INTEGER_FORMATS = frozenset("bBhHiIlLqQnN")
_INTEGERS = "offsets must be an array or a sequence of integers"
#: Arrow's types that already are one buffer and offsets, each with the dtype of those.
_FLAT = {"binary": np.int32, "string": np.int32, "large_binary": np.int64, "large_string": np.int64}
#: The others that hold bytes. Their names may go on with a width.
_INDIRECT = ("binary_view", "string_view", "fixed_size_binary")


async def read_offsets(gpu: GpuContext, offsets: Any, size: int) -> tuple[Offsets, int, int]:
    """Offsets into `size` bytes, rebased to 0, with the base and the longest step."""
    given = await _as_integers(gpu, offsets)
    if given.dtype == np.uint8 and await host_work(gpu, given.size, _could_be_wider, given, size):
        raise TypeError(
            "offsets is uint8, and could as well be the raw bytes of fewer, wider offsets. If it "
            "is, pass `offsets.view(dtype)` with their own dtype. If each byte is an offset, "
            "convert them to int64"
        )
    # The kernels trust these, so they get a copy that the caller cannot change.
    own = await host_scratch(gpu, given.size, np.int64)
    return own, *await host_work(gpu, own.nbytes, _copy_offsets, given, own, size)


async def _as_integers(gpu: GpuContext, offsets: Any) -> NDArray[Any]:
    if isinstance(offsets, str):
        raise TypeError(f"{_INTEGERS}, not a str")
    if library.is_on_device(gpu, offsets):
        given = await gpu.to_host(offsets)
    elif is_sequence(offsets):
        given = await host_work(gpu, len(offsets) * 64, np.array, offsets)
        if given.dtype.hasobject:
            library.check_awaited(offsets, "offsets")
    elif library.is_bytes_like(offsets) and not _holds_integers(memoryview(offsets)):
        raise TypeError(
            f"{_INTEGERS}, and this {type(offsets).__name__} does not say that it holds any: "
            "pass `np.frombuffer(offsets, dtype)` with the offsets' own dtype. For an Arrow "
            "array `a` that is int32, or int64 if its type is large, and its own offsets are "
            "those at `[a.offset : a.offset + len(a) + 1]`. A binary or string array can itself "
            "be passed as the messages, with no offsets"
        )
    else:
        given = host_view(await converted(gpu, offsets, "offsets"), "offsets")
    if given.ndim != 1 or given.size == 0:
        raise ValueError(f"offsets has shape {given.shape}: pass n + 1 integers for n messages")
    if given.dtype.kind not in "iu":
        raise TypeError(_INTEGERS)
    return given


def _could_be_wider(given: NDArray[np.uint8], size: int) -> bool:
    """`to_device` makes uint8 of a raw buffer. Wider offsets that are read so mostly seem to fall,
    and are refused for that. These are the others: zeros, and such as 0 and 2**24.
    """
    if given.size > 1 and not given.any():
        return True
    return not given.size % 4 and int.from_bytes(given[-4:].tobytes(), "little") <= size


def _holds_integers(view: memoryview) -> bool:
    """Raw memory calls its bytes 8-bit integers too, so only a typed array is believed in that."""
    if view.format.lstrip("@=<>!") not in _INTEGER_FORMATS:
        return False
    if view.itemsize > 1:
        return True
    owner = view.obj
    typed = isinstance(owner, np.ndarray | array.array | ctypes.Array)
    return typed and memoryview(owner).format.lstrip("@=<>!") in ("b", "B")


def _copy_offsets(given: NDArray[Any], own: Offsets, size: int) -> tuple[int, int]:
    """Check offsets into `size` bytes, and rebase them to 0. Returns the base and longest step."""
    base, longest = int(given[0]), 0
    outside = f"offsets must lie between 0 and the buffer's {size} bytes"
    if not 0 <= base <= size:
        raise ValueError(outside)
    own[0] = 0
    room = np.empty(min(given.size, _OFFSETS_AT_ONCE), np.int64)
    for first in range(1, given.size, _OFFSETS_AT_ONCE):
        last = first + _OFFSETS_AT_ONCE
        np.subtract(given[first:last], base, out=own[first:last], dtype=np.int64, casting="unsafe")
        run = own[first - 1 : last]
        # Read as unsigned, a fall is a step longer than any buffer. So one pass finds both.
        steps = np.subtract(run[1:], run[:-1], out=room[: run.size - 1]).view(np.uint64)
        longest = max(longest, int(steps.max()))
        if longest > size or run[-1] > size - base:
            if (falls := run[1:] < run[:-1]).any():
                index = first + int(falls.argmax())
                raise ValueError(f"offsets must never fall, but offsets[{index}] does")
            raise ValueError(outside)
    return base, longest


def is_column(obj: Any) -> bool:
    """Whether it is an Arrow array, chunked or not, with a string of bytes in each place."""
    arrow = sys.modules.get("pyarrow")
    if not any(isinstance(obj, getattr(arrow, cls, ())) for cls in ("Array", "ChunkedArray")):
        return False
    return _item_type(obj) in _FLAT or _item_type(obj).startswith(_INDIRECT)


def is_text_column(obj: Any) -> bool:
    return is_column(obj) and "string" in _item_type(obj)


def _item_type(array: Any) -> str:
    kind = getattr(array.type, "storage_type", array.type)
    return str(kind.value_type if isinstance(kind, sys.modules["pyarrow"].DictionaryType) else kind)


async def read_column(gpu: GpuContext, column: Any, name: str) -> tuple[HostBytes, NDArray[Any]]:
    """A buffer, and offsets into it that have yet to be checked. A flat array is not copied."""
    if not len(column):
        return np.empty(0, np.uint8), np.zeros(1, np.int64)
    if not getattr(column, "is_cpu", True):
        raise TypeError(
            f"{name} is an Arrow array that is not on the host: pass its data buffer as a device "
            "array, with `offsets`"
        )
    if getattr(column, "num_chunks", None) == 1:
        column = column.chunk(0)
    if hasattr(column, "chunks") or str(column.type) not in _FLAT or column.null_count:
        column = await library.in_thread(gpu, _flattened, column, name)
    _, offsets, data = column.buffers()
    own = np.frombuffer(offsets, _FLAT[str(column.type)], column.offset + len(column) + 1)
    return np.frombuffer(b"" if data is None else data, np.uint8), own[column.offset :]


def _flattened(column: Any, name: str) -> Any:
    arrow = sys.modules["pyarrow"]
    # With 32-bit offsets, the chunks together could not pass 2 GiB.
    flat = arrow.large_binary()
    if isinstance(column.type, arrow.DictionaryType):  # Arrow cannot expand one of views
        column = column.cast(arrow.dictionary(column.type.index_type, flat))
    column = column.cast(flat)
    if column.null_count:
        first = int(np.asarray(column.is_null()).argmax())
        raise ValueError(
            f"{name} has nulls, the first at {name}[{first}], and a null is not an empty message: "
            "leave them out with `.drop_null()`, or pass `.fill_null(value)` with a value that "
            "the data never has"
        )
    return column.combine_chunks() if hasattr(column, "chunks") else column
