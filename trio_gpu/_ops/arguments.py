"""Splitting a launch's arguments into descriptions and values. See `_compilers.interface`.

Here the value of an array is still the array itself: a `DeviceArray`, a `Foreign` or a NumPy array.
The last is described by a plain tuple that begins with its shape, dtype and flags.
"""

from __future__ import annotations

import enum
import inspect
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import numpy as np

from .._arrays import host, imports
from .._arrays.device_array import DeviceArray
from .._arrays.dtypes import NARROW_FLOAT_TYPES, check_dtype, particulars, unshared
from .._arrays.layout import as_mapped, layout_of
from .._compilers.interface import Adapted, EnumOf, Kernel, RecordOf, TupleOf
from .._core.device_state import DeviceState
from .._runtime.queueing import OpQueue

_NUMPY_SCALARS = {np.dtype(code).type for code in "?bBhHiIlLqQefdFD"}
#: Passed as they are, and described by their class.
PLAIN = frozenset({bool, float, complex, *_NUMPY_SCALARS, *NARROW_FLOAT_TYPES})
INT64 = 1 << 63

#: NumPy's flags, and two of our own.
C_CONTIGUOUS, F_CONTIGUOUS, OWNDATA, WRITEABLE = 0x1, 0x2, 0x4, 0x400
NOT_WRITTEN_BACK, ONE_RECORD = 1 << 40, 1 << 41


class Afterwards(list[Callable[[], object]]):
    """What a kernel's `adapt` wants called after the launch. It follows the call's values."""

    __hash__ = object.__hash__  # type: ignore[assignment]

    def __init__(self, args: object) -> None:
        #: The arguments as they were given, which may own the memory of their replacements.
        self.args = args

    def call(self) -> None:
        for action in self:
            action()


class Splitter:
    """For any arguments. Calls that have only the commonest kinds need one just the first time."""

    def __init__(self, queue: OpQueue, kernel: Kernel) -> None:
        self._queue, self._kernel = queue, kernel
        self.values: list[Any] = []
        self._afterwards: Afterwards

    def split(self, args: Sequence[Any]) -> tuple[Hashable, ...]:
        """Returns the descriptions, and leaves the values in `values`."""
        if self._kernel.adapt is None:
            return tuple(map(self.add, args))
        self._afterwards = Afterwards(args)
        descriptions = tuple(map(self.add, self._kernel.adapt(args, self)))
        self.values.append(self._afterwards)
        return descriptions

    def numba_stream(self) -> Any:
        return self._queue.numba_stream()

    def describe(self, argument: object) -> Hashable:
        description = Splitter(self._queue, self._kernel).add(argument)
        if type(description) is tuple:  # on the host
            return layout_of(*description[:2])
        return description

    def afterwards(self) -> Afterwards:
        return self._afterwards

    def add(self, value: Any) -> Hashable:
        """Note any argument's values, and return its description."""
        cls: Any = type(value)
        device = self._queue.device
        if cls is DeviceArray:
            if value._device is not device:
                raise wrong_device(device, value)
            self.values.append(value)
            layout: Hashable = value._layout
            return layout
        if cls in PLAIN or (cls is int and -INT64 <= value < INT64):
            self.values.append(value)
            plain: Hashable = cls
            return plain
        if cls is Adapted:
            return Adapted(value.how, self.add(value.inner))
        if isinstance(value, tuple):
            items: tuple[Hashable, ...] = tuple(map(type, value))
            if PLAIN.issuperset(items):
                self.values += value
                return TupleOf(cls, items)
            return TupleOf(cls, tuple([self.add(item) for item in value]))
        if imports.lives_on(device, value):
            return self._add_foreign(value)
        return self._add_rare(value)

    def _add_rare(self, value: Any) -> Hashable:
        if isinstance(value, enum.Enum):
            return EnumOf(type(value), self.add(value.value))
        if isinstance(value, np.datetime64 | np.timedelta64):
            self.values.append(value)
            return value.dtype
        if isinstance(value, int):
            if not -INT64 <= value < 2 * INT64:
                raise ValueError(f"{value} does not fit the 64 bits of a kernel's integers")
            return self.add(np.uint64(value) if value >= INT64 else int(value))
        if isinstance(value, np.void) and self._kernel.records_by_value:
            check_dtype(value.dtype)
            self.values.append(value.tobytes())
            return value.dtype
        if isinstance(value, np.void) and value.dtype.names:
            return self._add_host(np.asarray(value), ONE_RECORD)
        if (hinted := self._kernel.unwrap(value)) is not None:
            description = self.add(hinted.array)
            if type(description) is tuple and not hinted.write_back:
                shape, dtype, flags, *rest = description
                return shape, dtype, flags | NOT_WRITTEN_BACK, *rest
            return description
        if isinstance(value, np.ndarray) or imports.is_tensor(value):
            return self._add_host(host.as_argument(value), 0)
        if imports.is_jax_array(value):
            return self._add_host(np.asarray(value), 0)
        if inspect.iscoroutine(value):
            raise TypeError(f"this argument is a call of {value.__qualname__}: `await` it first")
        if self._kernel.takes_objects:
            self.values.append(value)
            return cast(Hashable, type(value))
        raise TypeError(
            f"a kernel cannot take a {type(value).__name__}: pass arrays, numbers, records, "
            "enums, or tuples of those"
        )

    def _add_host(self, array: host.HostArray, flags: int) -> Hashable:
        self.values.append(array)
        # NumPy uses the sign bit, which would otherwise set all of ours.
        shape, dtype, flags = array.shape, array.dtype, array.flags.num & 0xFFFF_FFFF | flags
        if dtype.names:
            # Equal record dtypes can need different code. `bind` does not look so closely, so its
            # shorter description finds nothing, and records come this way every time.
            return shape, unshared(dtype), flags, particulars(dtype)
        return shape, dtype, flags

    def _add_foreign(self, value: Any) -> Hashable:
        borrowed = imports.borrow(self._queue.device, value, self._queue.handle)
        layout, dtype = borrowed.layout, borrowed.layout.dtype
        if layout.size and math.gcd(borrowed.address, *layout.strides) % dtype.alignment:
            raise ValueError(
                f"this array's items do not lie at multiples of {dtype.alignment} bytes, so a GPU "
                f"would fault reading them as {dtype}: copy it first with gpu.to_device"
            )
        self.values.append(borrowed)
        if dtype.names and self._kernel.is_device_record(value):
            return RecordOf(dtype)
        # numba's mapped and managed arrays are NumPy's too.
        return as_mapped(layout) if isinstance(value, np.ndarray) else layout


def wrong_device(device: DeviceState, array: DeviceArray) -> ValueError:
    theirs, ours = array._device.info, device.info
    return ValueError(
        f"this array was made on {theirs.kind}:{theirs.index}, by another device than this "
        f"executor's {ours.kind}:{ours.index}: move it with to_host and to_device"
    )
