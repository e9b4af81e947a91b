"""`Form`: what follows from a launch's descriptions, before its kernel has been compiled."""

from __future__ import annotations

import copy
from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any

from .._arrays.layout import Layout, StridedLayout, f_strides, layout_of, strided_layout_of
from .._compilers.interface import Adapted, Address, EnumOf, Kernel, RecordOf, TupleOf
from .arguments import C_CONTIGUOUS, F_CONTIGUOUS, ONE_RECORD, WRITEABLE


class Form:
    def __init__(self, kernel: Kernel, descriptions: Sequence[Any]) -> None:
        self.kernel = kernel
        #: For each value: its layout if it is an array, and its flags if that is on the host.
        self.layouts: list[Layout | StridedLayout | None] = []
        self.host_flags: dict[int, int] = {}
        #: The values that are other libraries' arrays.
        self.foreign: set[int] = set()
        self.signature = kernel.signature([self._resolve(each) for each in descriptions])
        self.has_host_arrays = any(not flags & ONE_RECORD for flags in self.host_flags.values())
        addresses = [self._address(index) for index in range(len(self.layouts))]
        #: Unless this is None, the signature is not whole until the form is `specialized`.
        self.variant = kernel.variant(self.signature, addresses)

    def specialized(self, variant: Hashable) -> Form:
        form = copy.copy(self)
        form.signature, form.variant = (self.signature, variant), None
        return form

    def _address(self, index: int) -> Address | None:
        if index in self.host_flags:
            return _host_address
        if index in self.foreign:
            return attrgetter("address")
        return None if self.layouts[index] is None else attrgetter("_address")

    def _resolve(self, description: Any) -> Hashable:
        """The description that the compiler sees: that of a host array once it is on the device."""
        cls = type(description)
        if cls is TupleOf:
            return TupleOf(description.cls, tuple(map(self._resolve, description.items)))
        if cls is Adapted:
            return Adapted(description.how, self._resolve(description.inner))
        if cls is EnumOf:
            return EnumOf(description.cls, self._resolve(description.value))
        if cls is tuple:
            shape, dtype, flags, *_ = description
            self.host_flags[len(self.layouts)] = flags
            self.layouts.append(_layout_on_device(shape, dtype, flags))
            return RecordOf(dtype) if flags & ONE_RECORD else self.layouts[-1]
        if cls is StridedLayout or cls is RecordOf:
            self.foreign.add(len(self.layouts))
        self.layouts.append(description if cls is Layout or cls is StridedLayout else None)
        resolved: Hashable = description
        return resolved


def _host_address(array: Any) -> int:
    """Its copy is at least as well aligned: one that overlaps another keeps its place in that."""
    address: int = array.ctypes.data
    return address


def _layout_on_device(shape: tuple[int, ...], dtype: Any, flags: int) -> Layout | StridedLayout:
    """An array in Fortran's order stays so. Any other is packed in C's."""
    fortran = flags & (C_CONTIGUOUS | F_CONTIGUOUS) == F_CONTIGUOUS
    if flags & WRITEABLE and not fortran:
        return layout_of(shape, dtype)
    strides = f_strides(shape, dtype.itemsize) if fortran else None
    return strided_layout_of(shape, strides, dtype, not flags & WRITEABLE)
