"""What a compiler tells a `LaunchPlan` about a kernel, above all the layout of its parameters."""

from __future__ import annotations

import ctypes
import enum
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

Convert = Callable[[Any], Any]


class Part(enum.IntEnum):
    """What a parameter takes from an argument."""

    #: A scalar itself, or an array's address.
    VALUE = 0
    SIZE = 1
    ITEMSIZE = 2
    LENGTH = 3
    STRIDE = 4


class Parameter(NamedTuple):
    offset: int
    #: As `struct` spells it, which also gives its size.
    format: str
    #: The index of the call's value that it comes from. With None, it is `constant`, or zeros.
    source: int | None
    convert: Callable[[Any], Any] | None = None
    part: Part = Part.VALUE
    #: For a length or a stride: along which axis, and how many bytes a stride of 1 is.
    axis: int = 0
    unit: int = 1
    constant: Any = None

    @property
    def size(self) -> int:
        return struct.calcsize(f"<{self.format}")


class ExceptionReport(NamedTuple):
    """Where a kernel leaves its first exception, in globals that all its launches share."""

    #: The addresses of 4-byte fields. The first is 0 unless there was an exception.
    fields: Sequence[int]
    #: Turns the fields' bytes into the exception, if there was one.
    read: Callable[[bytes], BaseException | None]


class Axes(NamedTuple):
    """Which of "x", "y" and "z" a kernel's code deals with. See `_compilers.axes`."""

    #: Those along which it gives different threads different work.
    indexed: frozenset[str]
    #: Those whose position or size it may read at all.
    seen: frozenset[str]
    #: Those along which it may read a thread's position in its block, and a block's in the grid.
    by_thread: frozenset[str] = frozenset("xyz")
    by_block: frozenset[str] = frozenset("xyz")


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
        """Add an array's lengths, and then its strides in units of `unit` bytes."""
        for part in Part.LENGTH, Part.STRIDE:
            for axis in range(ndim):
                self.add("q", source, part=part, axis=axis, unit=unit)

    def places(self) -> list[tuple[int, int]]:
        return [(parameter.offset, parameter.size) for parameter in self]


def single(value: Any) -> float:
    """Round to a C float. `struct` would raise for a number that is too large for 32 bits."""
    return ctypes.c_float(value).value


def half_bits(value: Any) -> Any:
    return np.float16(value).view(np.uint16)
