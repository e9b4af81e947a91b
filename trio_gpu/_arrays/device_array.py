"""An array in device memory."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Sequence
from types import EllipsisType
from typing import TYPE_CHECKING, Any, NoReturn, SupportsIndex

import numpy as np
import numpy.typing as npt

from .._core.device_state import DeviceState
from . import exports
from .dtypes import may_hide_fields, unshared
from .layout import Layout, layout_of
from .shapes import dimensions, parse_dtype, places, select

_Index = SupportsIndex | slice | EllipsisType | None


def _download_instead(name: str) -> property:
    """Stand in for a method of other arrays, such as `.cpu()`, that would block the loop.

    It raises AttributeError with advice, so `hasattr` still says that we lack it. One `__getattr__`
    could do this for every name, but would slow down all other attributes.
    """

    def refuse(self: object) -> NoReturn:
        raise AttributeError(
            f"a DeviceArray has no .{name}(): `await gpu.to_host(a)` returns it as a NumPy array"
        )

    return property(refuse)


def _has_values(other: object) -> bool:
    if isinstance(other, DeviceArray | str | type):
        return False
    protocols = ("__array__", "__array_interface__", "__cuda_array_interface__", "__dlpack__")
    return isinstance(other, numbers.Number | Sequence) or any(
        hasattr(type(other), protocol) for protocol in protocols
    )


class DeviceArray:
    """A C-contiguous array on a device. Make one with `gpu.empty`, `zeros` or `to_device`.

    Its memory is released when it, its views and the work queued on it are all gone.
    """

    __slots__ = ("__weakref__", "_address", "_block", "_device", "_layout", "_whole")
    #: Keeps NumPy's operators from treating it as a sequence.
    __array_ufunc__ = None

    def __init__(
        self,
        device: DeviceState,
        block: Any,
        address: int,
        layout: Layout,
        whole: Layout | None = None,
    ) -> None:
        self._device, self._block, self._address, self._layout = device, block, address, layout
        #: For a view: the layout of the array that it was cut from.
        self._whole = whole

    @property
    def shape(self) -> tuple[int, ...]:
        return self._layout.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        layout = self._layout
        return unshared(layout.dtype) if layout.is_record else layout.dtype

    @property
    def ndim(self) -> int:
        return len(self._layout.shape)

    @property
    def size(self) -> int:
        return self._layout.size

    @property
    def nbytes(self) -> int:
        return self._layout.nbytes

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a 0-d DeviceArray has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[DeviceArray]:
        return (self[i] for i in range(len(self)))

    def __repr__(self) -> str:
        return f"<DeviceArray {self.shape} {self.dtype} on {self._device.info.name}>"

    def _view(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> DeviceArray:
        layout, whole = layout_of(shape, dtype), self._whole or self._layout
        return DeviceArray(self._device, self._block, self._address + offset, layout, whole)

    def _may_hide_fields(self) -> bool:
        layout, whole = self._layout, self._whole
        return layout.has_gaps and whole is not None and may_hide_fields(layout.dtype, whole.dtype)

    def __getitem__(self, index: _Index | tuple[_Index, ...]) -> DeviceArray:
        """A view, as NumPy would give it, if that is contiguous: `a[i:j]` or `a[i, j:k]`, say."""
        layout = self._layout
        if type(index) is slice and index.step is None and layout.shape:
            # A run of rows is always contiguous, and is by far the commonest view.
            rows = places(index, layout.shape[0])
            offset, shape = rows.start * layout.strides[0], (len(rows), *layout.shape[1:])
        else:
            offset, shape = select(layout, index)
        return self._view(offset, shape, layout.dtype)

    def reshape(self, *shape: Any) -> DeviceArray:
        """A view with another shape. One length may be -1."""
        lengths = dimensions(shape[0] if len(shape) == 1 else shape)
        known = math.prod(length for length in lengths if length != -1)
        fitted = lengths
        if lengths.count(-1) == 1 and known > 0:
            fitted = tuple(self.size // known if length == -1 else length for length in lengths)
        if math.prod(fitted) != self.size or any(length < 0 for length in fitted):
            raise ValueError(f"cannot reshape {self.shape} into {lengths}")
        return self._view(0, fitted, self._layout.dtype)

    def view(self, dtype: npt.DTypeLike) -> DeviceArray:
        """A view of the same bytes as another dtype. The last axis changes length to fit."""
        item = layout_of((), parse_dtype(dtype))
        if item.dtype.shape:
            raise TypeError(
                f"a view's dtype cannot have a shape: view it as {item.dtype.base}, and then "
                "reshape it"
            )
        shape = self.shape
        if item.nbytes != self.dtype.itemsize:
            row = shape[-1] * self.dtype.itemsize if shape else None
            if row is None or row % item.nbytes:
                raise ValueError(
                    f"the last axis of {shape} {self.dtype} is no whole number of {item.dtype} "
                    f"items: reshape or slice it to a multiple of {item.nbytes} bytes"
                )
            shape = (*shape[:-1], row // item.nbytes)
        if self._address % item.dtype.alignment and self.size:
            raise ValueError(
                f"this view does not start at a multiple of {item.dtype.alignment} bytes, so a "
                f"GPU would fault reading it as {item.dtype}: copy it first with gpu.to_device"
            )
        view = self._view(0, shape, item.dtype)
        if self._layout.is_record and not self._may_hide_fields():
            # Treat these records as the whole array. They say more about their gaps than any plain
            # bytes that they were cut from.
            view._whole = self._layout
        return view

    def _refuse(self) -> NoReturn:
        raise TypeError("a DeviceArray's values are on the device: use `await gpu.to_host(a)`")

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        self._refuse()

    def __bool__(self) -> NoReturn:
        self._refuse()

    def __float__(self) -> NoReturn:
        self._refuse()

    def __int__(self) -> NoReturn:
        self._refuse()

    def __eq__(self, other: object) -> bool:
        """Compare by identity, so that lists and dicts of arrays work. Comparing values raises."""
        if _has_values(other):
            self._refuse()
        return True if other is self else NotImplemented

    __hash__ = object.__hash__

    if not TYPE_CHECKING:  # so that a type checker goes on reporting these as missing
        copy_to_host = _download_instead("copy_to_host")
        cpu = _download_instead("cpu")
        get = _download_instead("get")
        item = _download_instead("item")
        numpy = _download_instead("numpy")
        tobytes = _download_instead("tobytes")
        tolist = _download_instead("tolist")

    def __setitem__(self, index: object, value: object) -> NoReturn:
        raise TypeError("a DeviceArray is written by `await gpu.to_device(value, out=a[index])`")

    def __reduce__(self) -> NoReturn:
        self._refuse()

    @property
    def _numba_type_(self) -> Any:
        return exports.numba_array_type(self.dtype, self.ndim, "C", False)

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return exports.cuda_array_interface(self._device, self._block, self._address, self._layout)

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DeviceArray is only exported in place: copy it with gpu.to_host")
        return exports.to_dlpack(
            self._device, self._block, self._address, self._layout, stream, max_version
        )

    def __dlpack_device__(self) -> tuple[int, int]:
        return exports.dlpack_device(self._device)
