"""A kernel's parameters, laid out as the driver wants them: like the fields of a C struct."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Callable
from typing import Any

import numpy as np

from .._core.parameters import Parameter, Part

Convert = Callable[[Any], Any]


class Parameters(list[Parameter]):
    def add(
        self,
        format: str,
        source: int | None,
        convert: Convert | None = None,
        alignment: int = 0,
        **details: Any,
    ) -> None:
        """With no `alignment`, it lies at a multiple of its own size."""
        end = self[-1].offset + self[-1].size if self else 0
        offset = end + -end % (alignment or struct.calcsize(f"<{format}"))
        self.append(Parameter(offset, format, source, convert, **details))

    def add_axes(self, source: int, ndim: int, unit: int = 1) -> None:
        """An array's lengths, and then its strides in so many bytes."""
        for part in Part.LENGTH, Part.STRIDE:
            for axis in range(ndim):
                self.add("q", source, part=part, axis=axis, unit=unit)

    def places(self) -> list[tuple[int, int]]:
        return [(parameter.offset, parameter.size) for parameter in self]


def single(value: Any) -> float:
    """As C rounds it. `struct` would raise for a number that is too large for 32 bits."""
    return ctypes.c_float(value).value


def half_bits(value: Any) -> Any:
    return np.float16(value).view(np.uint16)
