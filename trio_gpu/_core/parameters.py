"""What a compiler tells a `LaunchPlan` about a kernel's machine code."""

from __future__ import annotations

import enum
import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple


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
    #: Which of the call's values it comes from. With None, it is always `constant`, or zeros.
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
    #: From the fields' bytes.
    read: Callable[[bytes], BaseException | None]


class Axes(NamedTuple):
    """Which of "x", "y" and "z" a kernel's code deals with. See `_compilers.axes`."""

    #: Those along which it gives different threads different work.
    indexed: frozenset[str]
    #: Those whose position or size it may read at all.
    seen: frozenset[str]
