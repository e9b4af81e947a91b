"""Kernels written in CUDA C++ or PTX, which are compiled once whatever their arguments.

An array is its address, a NumPy scalar or record is its bytes, and None is a null pointer. The
driver knows the size of each parameter but not its type, so sizes are all that can be checked.
"""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Hashable, Sequence
from functools import partial
from types import NoneType
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from .._arrays.dtypes import NARROW_FLOAT_TYPES
from .._arrays.layout import ArrayType
from .._backends.records import LaunchConfig
from .._core.device_state import DeviceState
from .interface import Kernel, Load, RecordOf, TupleOf, require_gpu
from .parameters import Axes, Parameter
from .plan import LaunchPlan

if TYPE_CHECKING:
    from .._backends.cuda.functions import CudaFunction

_ARRAY = "an array"
#: What to pass in place of Python's numbers, which have no size.
_SIZED = {
    int: "np.int32(x) for an int, and np.int64(x) or np.uint64(x) for a long or a size_t",
    float: "np.float32(x) for a float, and np.float64(x) for a double",
    complex: "np.complex64(x) or np.complex128(x)",
}


class _Loaded(NamedTuple):
    function: CudaFunction
    #: The offset and the size of each parameter.
    places: list[tuple[int, int]]
    #: The blocks in a cluster, along each axis. They are 0 unless the source demands clusters.
    cluster: tuple[int, ...]


class CKernel(Kernel):
    records_by_value = takes_objects = True

    def __init__(self, device: DeviceState, name: str, library: str) -> None:
        require_gpu(device, name, library)
        super().__init__(device, name)
        self._loaded: _Loaded | None = None
        #: Set by `_compile_source`, if the library lets us see the code.
        self._axes: Axes | None = None

    def _compile_source(self) -> None:
        """Slow. Does as much as can be done without loading anything."""

    @abstractmethod
    def _load_function(self) -> CudaFunction:
        """Exclusive."""

    def signature(self, descriptions: Sequence[Hashable]) -> Hashable:
        return tuple([self._kind(index, each) for index, each in enumerate(descriptions)])

    def _kind(self, index: int, description: Any) -> Hashable:
        if type(description) in (ArrayType, RecordOf):
            return _ARRAY
        if description is NoneType:
            return None
        if isinstance(description, np.dtype):
            return description
        cls = description if isinstance(description, type) else description.cls
        is_sized = cls is bool or cls in NARROW_FLOAT_TYPES or issubclass(cls, np.number | np.bool_)
        if description is cls and is_sized:
            dtype: np.dtype[Any] = np.dtype(cls)
            return dtype
        advice = "an array, a NumPy scalar, or None for a null pointer"
        if type(description) is TupleOf:
            advice = "a struct as a NumPy record, and the arguments one by one, not in a tuple"
        advice = next((sized for kind, sized in _SIZED.items() if issubclass(cls, kind)), advice)
        raise TypeError(
            f"argument {index} of {self.name} is a Python {cls.__name__}, which has no size in C: "
            f"pass {advice}"
        )

    def find(self, signature: Hashable, config: LaunchConfig | None) -> LaunchPlan | None:
        """Once the kernel is loaded, make a plan for any signature at once, or refuse it."""
        plan = super().find(signature, config)
        if plan is None and self._loaded is not None:
            plan = self._keep(self.key(signature, config), self._plan(self._loaded, signature))
        return plan

    def _compile(self, signature: Any, config: LaunchConfig | None) -> tuple[Load, bool]:
        self._compile_source()
        return partial(self._load, signature), False

    def _load(self, signature: Any) -> LaunchPlan:
        if self._loaded is None:
            function = self._load_function()
            self.name = function.name
            self._loaded = _Loaded(function, function.parameters(), function.required_cluster())
        return self._plan(self._loaded, signature)

    def _plan(self, loaded: _Loaded, kinds: Any) -> LaunchPlan:
        if len(kinds) != len(loaded.places):
            raise TypeError(
                f"{self.name} takes {len(loaded.places)} argument(s), but got {len(kinds)}"
            )
        parameters = []
        for index, (kind, (offset, size)) in enumerate(zip(kinds, loaded.places, strict=True)):
            parameters.append(parameter := _parameter(offset, index, kind))
            if parameter.size != size:
                raise TypeError(
                    f"parameter {index} of {self.name} has {size} byte(s), but got {kind}, which "
                    f"has {parameter.size}: pass the NumPy scalar of its C type, an array for a "
                    "pointer, or for a struct a record whose dtype has `align=True`"
                )
        configure = partial(self._check_grid, loaded.cluster) if any(loaded.cluster) else None
        return LaunchPlan(
            self.name, loaded.function, parameters, axes=self._axes, configure=configure
        )

    def _check_grid(self, cluster: tuple[int, ...], config: LaunchConfig) -> LaunchConfig:
        if any(blocks % (each or 1) for blocks, each in zip(config.grid, cluster, strict=True)):
            raise ValueError(
                f"{self.name} runs in clusters of {cluster} blocks, so its grid must be a multiple "
                f"of that, not {config.grid}"
            )
        return config


def _parameter(offset: int, index: int, kind: Any) -> Parameter:
    if not isinstance(kind, np.dtype):
        return Parameter(offset, "Q", None if kind is None else index)
    if kind.char in "?bBhHiIfd":
        return Parameter(offset, kind.char, index)
    if kind.kind in "iu":
        return Parameter(offset, "q" if kind.kind == "i" else "Q", index)
    # A record's value is its bytes already.
    convert = None if issubclass(kind.type, np.void) else _bytes_of
    return Parameter(offset, f"{kind.itemsize}s", index, convert)


def _bytes_of(scalar: np.generic) -> bytes:
    return scalar.tobytes()
