"""The caller's data on the host: ordinary memory, and the pinned memory that we hand out."""

from __future__ import annotations

import ctypes
import io
import itertools
import os
import re
import sys
from typing import Any

import numpy as np
import numpy.typing as npt

from .._core.blocks import Block
from .._core.device_state import DeviceState
from . import conversion, imports
from .dtypes import (
    check_no_objects,
    hidden_fields_error,
    may_hide_fields,
    typestr,
    unshared,
    without_gaps,
)
from .exports import OwnedMemory
from .layout import Layout, item_of
from .mistakes import not_data

HostArray = npt.NDArray[Any]

#: A buffer over the whole address space, from address 1. NumPy can make an array over a buffer at
#: an offset, but not at a bare address.
ADDRESS_SPACE = memoryview((ctypes.c_char * (1 << 57)).from_address(1))
#: In a buffer's format: Python objects, and ctypes's strings. `Zf`, `Zd` and `Zg` are complex.
_REFERENCES = re.compile("[Oz]|Z(?![fdg])")
_FIELD_NAMES = re.compile(":[^:]*:")
#: How hard NumPy may think about whether strided arrays share a byte.
_MOST_WORK: Any = 10_000


def array_at(
    address: int, shape: tuple[int, ...], dtype: Any, strides: tuple[int, ...] | None = None
) -> HostArray:
    """An array over staging. It keeps nothing alive, so it must never reach a user."""
    return np.ndarray(shape, dtype, ADDRESS_SPACE, address - 1, strides)


def share_memory(first: HostArray, second: HostArray) -> bool:
    """Whether they have a byte in common. If that is too hard to tell, they are taken to.

    Gaps do not count, so views of different fields of one table have none.
    """
    try:
        if not np.may_share_memory(first, second):
            return False
        pairs = itertools.product(without_gaps(first), without_gaps(second))
        return any(np.shares_memory(a, b, max_work=_MOST_WORK) for a, b in pairs)
    except np.exceptions.TooHardError:
        return True


def check_arrays_apart(copied: HostArray, address: int, layout: Layout) -> None:
    """Refuse a host array that overlaps a device array, since copying it back would undo writes."""
    if share_memory(copied, array_at(address, layout.shape, layout.dtype, layout.strides)):
        raise ValueError(
            "a NumPy array, which is copied to the device, shares memory with an array that the "
            "device uses in place, and one of them is written: pass both as the same kind of "
            "array, or pass a `.copy()`"
        )


def check_items_apart(array: HostArray) -> None:
    """Refuse to write an array whose items overlap, since copying each back would undo another."""
    if _items_overlap(array.shape, array.strides, array.itemsize):
        raise ValueError(
            "this array may be written, but its items share memory, as those of a broadcast array "
            "or of sliding windows do: pass a `.copy()`, or a read-only view if it is only read"
        )


def _items_overlap(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> bool:
    """Whether any two items share a byte.

    That depends only on the distance between them, so on each axis we need to compare only the
    first slice with the rest.
    """
    rest = array_at(1, shape, f"V{itemsize}", tuple(map(abs, strides)))  # it is never read
    while rest.ndim and rest.size:
        if share_memory(rest[:1], rest[1:]):
            return True
        rest = rest[0, ...]
    return False


class _Pinned(OwnedMemory):
    device: DeviceState


def pinned_array(device: DeviceState, block: Block, layout: Layout) -> HostArray:
    block.defer_free_by(device.defer_free)  # it can be given to copies made by hand
    memory = _Pinned(block, block.address, (layout.nbytes,), "|u1")
    memory.device = device
    return np.ndarray(layout.shape, unshared(layout.dtype), np.asarray(memory))


def pinned_owner(device: DeviceState, array: HostArray) -> object | None:
    """The block behind an array that lies in this device's pinned memory."""
    base: Any = array.base
    while base is not None:
        if type(base) is _Pinned:
            return base.owner if base.device is device else None
        base = base.obj if type(base) is memoryview else getattr(base, "base", None)
    return None


def needs_converting(data: Any) -> bool:
    """Whether `as_array` has to run another library's code, which may copy or read a file."""
    if isinstance(data, (bytes, np.ndarray, np.generic)) or imports.is_tensor(data):
        return False
    cls = type(data)
    return hasattr(cls, "__array__") or hasattr(cls, "__array_interface__")


def as_array(data: Any, name: str = "data", *, any_dtype: bool = False) -> HostArray:
    """An array's values, or a bytes-like's bytes: a view, unless it `needs_converting`.

    The bytes are uint8, unless they are wider items with gaps between them. `any_dtype` allows
    a `stand_in`, and either byte order. Errors call it `name`, and never show its value.
    """
    if type(data) is np.ndarray:
        array = data
    elif isinstance(data, np.ma.MaskedArray):
        raise conversion.masked(name)
    elif isinstance(data, str):
        raise not_data(data, name)
    elif isinstance(data, np.ndarray) or (
        isinstance(data, np.generic) and not isinstance(data, bytes)
    ):
        array = np.asarray(data)
    elif imports.is_tensor(data):
        array = _tensor_view(data, name, any_dtype)
    else:
        array = _other_view(data, name, any_dtype)
    check_no_objects(array.dtype, name)
    if not any_dtype:
        item_of(array.dtype)  # which checks each dtype once
    return array


def as_target(out: Any, *, any_dtype: bool = False) -> HostArray:
    """As `as_array`, for an `out`: what is written to the array must arrive in the object.

    With `any_dtype` it is to be written as plain bytes.
    """
    if type(out) is not np.ndarray and isinstance(out, (str, os.PathLike, io.IOBase, list, tuple)):
        # The usual advice is to convert the value, but then we would write to a temporary array.
        raise TypeError(f"out must be a NumPy array or a bytearray, not {type(out).__name__}")
    array = as_array(out, "out", any_dtype=any_dtype)
    if not array.flags.writeable or isinstance(out, np.generic):
        raise ValueError("out is read-only: pass a writable NumPy array or a bytearray")
    if not array.flags.forc:
        check_items_apart(array)
    if type(out) is memoryview and out.itemsize > 1:  # which is always written as plain bytes
        _check_no_hidden_fields(out.obj)
    elif any_dtype:
        _check_no_hidden_fields(array)
    # An object that converts by copying gives other memory each time that it is asked.
    if array is not out and array.size and not is_bytes_like(out):
        again = as_array(out, "out", any_dtype=any_dtype)
        if again.ctypes.data != array.ctypes.data:
            raise TypeError(
                f"out is a {type(out).__name__}, which cannot be written in place: pass a NumPy "
                "array, and store that in it afterwards"
            )
    return array


def _check_no_hidden_fields(view: object) -> None:
    if isinstance(view, np.ndarray) and view.dtype.names:
        whole = view
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if may_hide_fields(view.dtype, whole.dtype):
            raise hidden_fields_error()


def as_argument(data: Any) -> HostArray:
    """A NumPy array or a tensor, for a kernel. Only the kernel's library may refuse its dtype."""
    return as_array(data, any_dtype=imports.is_tensor(data))


def _tensor_view(tensor: Any, name: str, any_dtype: bool) -> HostArray:
    if tensor.device.type != "cpu":
        raise TypeError(f"{name} must be on the host, but this tensor is on {tensor.device}")
    borrowed = imports.from_tensor(tensor)
    if (storage := tensor.untyped_storage()).resizable():
        # Resizing the tensor would free its memory while we copy it. PyTorch refuses to resize
        # storage that NumPy has seen, so we show it to NumPy.
        torch = sys.modules["torch"]
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    return _borrowed_view(borrowed, any_dtype)


def _borrowed_view(borrowed: imports.Foreign, any_dtype: bool) -> HostArray:
    layout = borrowed.layout
    dtype = layout.dtype if any_dtype else borrowed.dtype()
    if not layout.size:
        return np.empty(layout.shape, dtype)
    memory = OwnedMemory(
        borrowed, borrowed.address, layout.shape, typestr(dtype), layout.strides, layout.readonly
    )
    return np.asarray(memory).view(dtype) if layout.is_record else np.asarray(memory)


def _other_view(data: Any, name: str, any_dtype: bool) -> HostArray:
    conversion.check_no_mask(data, name)
    view = _bytes_of(data)
    if view is None:
        # The class is asked first, because an image copies its pixels to answer.
        protocols = ("__array__", "__array_interface__")
        if any(hasattr(owner, protocol) for owner in (type(data), data) for protocol in protocols):
            return conversion.convert(data, name)
        if hasattr(data, "__dlpack__"):
            return _dlpack_view(data, any_dtype)
        raise not_data(data, name)
    if view.format != "B" and _REFERENCES.search(_FIELD_NAMES.sub("", view.format)):
        raise TypeError(
            f"{name} holds the addresses of Python objects or of strings, not their contents: "
            "pass the contents, as an array or as bytes"
        )
    if view.c_contiguous:
        return np.frombuffer(view, np.uint8)
    # Return a strided view. Packing it here could block the loop, so the copy does that later.
    items = np.asarray(view)
    check_no_objects(items.dtype)
    return items.view(np.uint8 if view.itemsize == 1 else f"V{items.itemsize}")


def _dlpack_view(data: Any, any_dtype: bool) -> HostArray:
    """View an array that offers DLPack. Its buffer, if any, is better, as it has more dtypes."""
    try:
        return np.asarray(memoryview(data))
    except (TypeError, ValueError, BufferError):
        return _borrowed_view(imports.from_host_dlpack(data), any_dtype)


def _bytes_of(data: Any) -> memoryview | None:
    """The buffer of a bytes-like, or None. An array that has one too, as in JAX, does not count."""
    if hasattr(type(data), "__dlpack__"):
        return None
    try:
        return memoryview(data)
    except TypeError:
        return None


def is_bytes_like(data: object) -> bool:
    return _bytes_of(data) is not None
