"""A kernel's arguments, flattened as numba would pass them."""

from __future__ import annotations

import enum
import inspect
import operator
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
from numpy import ndarray

from .._arrays import foreign, on_host
from .._arrays.device_array import DeviceArray
from .._arrays.layout import Layout, layout_of
from .._devices import signatures
from .._devices.interface import Kernel, Shape
from .._devices.signatures import ArrayKind, RecordKind, TupleKind
from .._runtime.host import KernelKey
from .._runtime.lane import Lane

_NUMPY_SCALARS = {np.dtype(code).type for code in "?bBhHiIlLqQefdFD"}
#: Passed as they are, and described by their class.
_PLAIN = frozenset({bool, float, complex, *_NUMPY_SCALARS})
_INT64 = 1 << 63

#: Where its address goes among the words; the array; its layout; whether to write it back.
HostArgument = tuple[int, on_host.HostArray, Layout, bool]


#: The kernel's key; the words to pack; what must stay alive until the kernel has ended; the
#: arrays on the host; and the rarer needs. A plain tuple, since every launch makes one.
Arguments = tuple[KernelKey, list[Any], list[object], list[HostArgument], "Extras | None"]


def flatten(lane: Lane, kernel: Any, args: Iterable[Any], allow_host: bool) -> Arguments:
    """For a lane that is ready. The commonest kinds are handled here, and the rest by `Extras`."""
    if not callable(kernel):
        signatures.check_kernel(kernel)  # it may not even be hashable
    key = [kernel]
    words: list[Any] = []
    used: list[object] = []
    hosts: list[HostArgument] = []
    extras = None
    for value in args:
        cls: Any = type(value)
        if cls is DeviceArray and value._host is lane.host:
            layout = value._layout
            key.append(layout.kind)
            words += layout.head
            words.append(value._address)
            words += layout.tail
            used.append(value._block)
        elif cls is ndarray and allow_host and value.flags.carray:
            layout = layout_of(value.shape, value.dtype)
            key.append(layout.kind)
            hosts.append((len(words) + 2, value, layout, True))
            words += layout.words
        elif cls in _PLAIN or (cls is int and -_INT64 <= value < _INT64):
            key.append(cls)
            words.append(value)
        elif foreign.library_of(cls) and foreign.lives_on(lane.host, value):
            key.append(_borrow(lane, value, words, used))
        else:
            extras = extras or Extras(lane, kernel, words, used, hosts)
            key.append(extras.add(value, allow_host))
    return tuple(key), words, used, hosts, extras


class Extras:
    """Flattens the rarer arguments into the same lists, and notes what more they need."""

    __slots__ = ("_kernel", "_lane", "afterwards", "hosts", "used", "words")

    def __init__(
        self,
        lane: Lane,
        kernel: Any,
        words: list[Any],
        used: list[object],
        hosts: list[HostArgument],
    ) -> None:
        self._lane, self._kernel = lane, kernel
        self.words, self.used, self.hosts = words, used, hosts
        #: What the kernel's extensions want called after the launch.
        self.afterwards: list[Callable[[], object]] = []

    def add(self, value: Any, allow_host: bool) -> Any:
        """Flatten one argument, and return its kind."""
        cls: Any = type(value)
        if cls is DeviceArray:
            if value._host is not self._lane.host:
                raise wrong_device(self._lane, value)
            layout = value._layout
            self.words += (*layout.head, value._address, *layout.tail)
            self.used.append(value._block)
            return layout.kind
        if cls in _PLAIN or (cls is int and -_INT64 <= value < _INT64):
            self.words.append(value)
            return cls
        signatures.check_kernel(self._kernel)
        if signatures.has_extensions(self._kernel):
            lane = self._lane
            stream = 0 if lane.queue.handle is None else lane.queue.numba_stream()
            extended = signatures.apply_extensions(self._kernel, value, stream, self.afterwards)
            if extended is not None:
                self.used.append(foreign.Keepsake(value))
                self.add(extended[1], allow_host)
                return extended[0]
        return self._add_other(value, allow_host)

    def _add_other(self, value: Any, allow_host: bool) -> Any:
        if isinstance(value, tuple):
            kinds: tuple[Hashable, ...] = tuple(map(type, value))
            if _PLAIN.issuperset(kinds):
                self.words += value
            else:
                kinds = tuple([self.add(item, allow_host) for item in value])
            return TupleKind(type(value), kinds)
        if foreign.lives_on(self._lane.host, value):
            return _borrow(self._lane, value, self.words, self.used)
        if isinstance(value, enum.Enum):
            self.add(value.value, allow_host)
            return type(value)
        if isinstance(value, np.datetime64 | np.timedelta64):
            self.words.append(value)
            return value.dtype
        if isinstance(value, int):
            if not -_INT64 <= value < 2 * _INT64:
                raise ValueError(f"{value} does not fit the 64 bits of a kernel's integers")
            return self.add(np.uint64(value) if value >= _INT64 else int(value), allow_host)
        if isinstance(value, np.void) and value.dtype.names:
            record = np.asarray(value)
            write_back = allow_host and record.flags.writeable
            self.hosts.append((len(self.words), record, layout_of((), value.dtype), write_back))
            self.words.append(0)
            return RecordKind(value.dtype)
        value, write_back = signatures.unwrap_hint(value) or (value, True)
        if isinstance(value, DeviceArray) or foreign.lives_on(self._lane.host, value):
            return self.add(value, allow_host)
        if isinstance(value, np.ndarray) or foreign.is_tensor(value):
            if not allow_host:
                raise TypeError(
                    "launch takes arrays on the device, and this one is on the host: use "
                    "`gpu.run`, which copies it up and back, or `gpu.to_device` first"
                )
            return self._add_host(on_host.as_array(value), write_back)
        if inspect.iscoroutine(value):
            raise TypeError(f"this argument is a call of {value.__qualname__}: `await` it first")
        raise TypeError(
            f"a kernel cannot take a {type(value).__name__}: pass arrays, numbers, records, "
            "enums, or tuples of those"
        )

    def _add_host(self, array: on_host.HostArray, write_back: bool) -> Hashable:
        flags = array.flags
        writeable = flags.writeable
        layout = layout_of(array.shape, array.dtype)
        kind, tail = layout.kind, layout.tail
        if not flags.c_contiguous and flags.f_contiguous:
            kind, tail = kind._replace(order="F"), array.shape + array.strides
            array = array.T
            layout = layout_of(array.shape, array.dtype)
        if not writeable:
            kind = ArrayKind(kind.dtype, kind.ndim, kind.order, True)
        self.hosts.append((len(self.words) + 2, array, layout, write_back and writeable))
        self.words += (*layout.head, 0, *tail)
        return kind


def _borrow(lane: Lane, value: Any, words: list[Any], used: list[object]) -> Hashable:
    """Flatten another library's array, and order the lane after its producer."""
    borrowed = foreign.borrow(lane.host, value, lane.queue.handle)
    dtype, geometry = borrowed.dtype(), borrowed.geometry
    used.append(borrowed)
    if borrowed.stream is not None:
        lane.follow_stream(borrowed.stream)
    if dtype.names and signatures.is_device_record(value):
        words.append(borrowed.address)
        return RecordKind(dtype)
    words += geometry.head
    words.append(borrowed.address)
    words += geometry.tail
    return geometry.kind


def wrong_device(lane: Lane, array: DeviceArray) -> ValueError:
    theirs, ours = array._host.device.info, lane.host.device.info
    return ValueError(
        f"this array was made on {theirs.kind}:{theirs.index}, by another device than this "
        f"executor's {ours.kind}:{ours.index}: move it with to_host and to_device"
    )


_MOST_BLOCKS = (2**31 - 1, 65535, 65535)
_MOST_THREADS = (1024, 1024, 64)


def launch_shape(kernel: Kernel, grid: Any, block: Any, shared_bytes: Any) -> Shape | None:
    """None if the grid is empty."""
    if (
        type(grid) is type(block) is type(shared_bytes) is int
        and 0 < grid < 2**31
        and 0 < block <= kernel.max_threads
        and 0 <= shared_bytes <= kernel.max_shared_bytes
    ):
        return grid, 1, 1, block, 1, 1, shared_bytes
    gx, gy, gz = _extent("grid", grid, 0, _MOST_BLOCKS)
    bx, by, bz = _extent("block", block, 1, _MOST_THREADS)
    if bx * by * bz > kernel.max_threads:
        raise ValueError(
            f"{kernel.name} can run at most {kernel.max_threads} threads a block, not "
            f"{bx * by * bz}: use a smaller block and a larger grid"
        )
    try:
        shared = operator.index(shared_bytes)
    except TypeError:
        raise TypeError(f"shared_bytes is an int, not {shared_bytes!r}") from None
    if not 0 <= shared <= kernel.max_shared_bytes:
        raise ValueError(
            f"shared_bytes for {kernel.name} is from 0 to {kernel.max_shared_bytes}, not {shared}"
        )
    return (gx, gy, gz, bx, by, bz, shared) if gx and gy and gz else None


def _extent(name: str, value: Any, least: int, most: tuple[int, ...]) -> tuple[int, ...]:
    try:
        lengths = tuple(map(operator.index, value if isinstance(value, tuple | list) else (value,)))
    except TypeError:
        raise TypeError(f"{name} is an int or a tuple of up to three, not {value!r}") from None
    if not 1 <= len(lengths) <= 3:
        raise ValueError(f"{name} has one to three dimensions, not {value!r}")
    for axis, length, limit in zip("xyz", lengths, most, strict=False):
        if not least <= length <= limit:
            raise ValueError(f"{name} {axis} must be from {least} to {limit}, not {length}")
    return (*lengths, 1, 1)[:3]
