"""The caller's data on the host: ordinary memory, and the pinned memory that we hand out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import numpy.typing as npt

from .._runtime.pool import Block
from . import foreign
from .export import Lender
from .layout import Layout, check_dtype

if TYPE_CHECKING:
    from .._runtime.host import Host

HostArray = npt.NDArray[Any]


class _Pinned(Lender):
    host: Host


def pinned_array(host: Host, block: Block, layout: Layout) -> HostArray:
    block.on_drop = host.quarantine  # it can be given to copies made by hand
    lender = _Pinned(block, block.address, (layout.nbytes,), "|u1")
    lender.host = host
    return np.ndarray(layout.shape, layout.dtype, np.asarray(lender))


def pinned_block(host: Host, array: HostArray) -> object | None:
    """The block behind an array, if the device can copy that array directly."""
    base: Any = array.base
    while base is not None:
        if type(base) is _Pinned:
            return base.owner if base.host is host and array.flags.c_contiguous else None
        base = base.obj if type(base) is memoryview else getattr(base, "base", None)
    return None


def as_array(data: Any, *, any_dtype: bool = False) -> HostArray:
    """A view of an array, or of a bytes-like as uint8. `any_dtype` allows bfloat16, as integers."""
    if isinstance(data, np.ma.MaskedArray):
        raise TypeError("a device has no masked arrays: pass `a.filled(value)`")
    if isinstance(data, str):
        raise TypeError("a str is text, not bytes: encode it first, as in `text.encode()`")
    if isinstance(data, np.ndarray) or (
        isinstance(data, np.generic) and not isinstance(data, bytes)
    ):
        array = np.asarray(data)
    elif foreign.is_tensor(data):
        array = _tensor_view(data, any_dtype)
    else:
        array = _other_view(data)
    if array.dtype.hasobject or not any_dtype:
        check_dtype(array.dtype)
    return array


def _tensor_view(tensor: Any, any_dtype: bool) -> HostArray:
    if tensor.device.type != "cpu":
        raise TypeError(f"this tensor is on {tensor.device}, where host memory is needed")
    borrowed = foreign.from_tensor(tensor)
    geometry = borrowed.geometry
    unknown = any_dtype and geometry.dtype is None
    typestr = f"<u{geometry.itemsize}" if unknown else borrowed.dtype().str
    if not geometry.size:
        return np.empty(geometry.shape, typestr)
    return np.asarray(Lender(borrowed, borrowed.address, geometry.shape, typestr, geometry.strides))


def _other_view(data: Any) -> HostArray:
    try:
        view = memoryview(data)
    except TypeError:
        if hasattr(data, "__array__") or hasattr(data, "__array_interface__"):
            return np.asarray(data)
        if hasattr(data, "__dlpack__"):
            return np.from_dlpack(data)
        raise TypeError(
            f"expected an array or a bytes-like object, not {type(data).__name__}: convert it "
            "with np.asarray"
        ) from None
    if view.format == "O":
        raise TypeError("this buffer holds Python objects, which a device cannot use")
    if view.c_contiguous:
        return np.frombuffer(view, np.uint8)
    if view.ndim == 1 and view.itemsize == 1:
        return np.asarray(view).view(np.uint8)
    return np.frombuffer(view.tobytes(), np.uint8)


def is_bytes_like(data: object) -> bool:
    if isinstance(data, np.ndarray):
        return False
    try:
        memoryview(data)  # type: ignore[arg-type]
    except TypeError:
        return False
    return True
