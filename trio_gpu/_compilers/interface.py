"""What a launch asks of a compiler, and how it describes its arguments to one.

Each argument has a *description*: all that is known of it but its value. It is hashable, and far
cheaper to make and look up than a compiler's own types.

    a scalar       its class, or for a date, a time or a record passed by value, its dtype
    an array       its `ArrayType`
    a record       `RecordOf`
    a tuple        `TupleOf`
    an enum        `EnumOf`
    adapted        `Adapted`, around another description

A kernel gets one *value* for each scalar, and one, the address, for each array or record.

Descriptions decide the *signature*, and that decides the machine code. A compiler that looks at the
values too sums up what it sees there as a *variant*, and its signature is then a pair of the two.
"""

from __future__ import annotations

import enum
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from numba import cuda

from .._backends.records import LaunchConfig
from .._core.device_state import DeviceState
from .plan import LaunchPlan
from .releases import ReleaseCheck


class RecordOf(NamedTuple):
    dtype: np.dtype[Any]
    #: It tells apart dtypes that are equal but need different code, as with `align=True`.
    item: Hashable = None


class TupleOf(NamedTuple):
    cls: type
    items: tuple[Hashable, ...]


class EnumOf(NamedTuple):
    cls: type
    value: Hashable


class Adapted(NamedTuple):
    """An argument that its compiler has replaced with another. Only that compiler reads `how`."""

    how: Hashable
    #: The replacement argument. In a description, this is that argument's description instead.
    inner: Any


class Hinted(NamedTuple):
    """An array whose caller has said whether the kernel's changes to it are wanted."""

    array: Any
    write_back: bool


class Depends(enum.Enum):
    """Which part of a launch's configuration some machine code is compiled for."""

    ON_BLOCK = enum.auto()
    ON_CONFIG = enum.auto()


class LaunchContext(Protocol):
    """What `Kernel.adapt` may ask of the launch."""

    def numba_stream(self) -> Any:
        """The stream that it will be on, for use by hand; 0 if there is none."""

    def describe(self, argument: object) -> Hashable:
        """The description that an array of another library would have."""

    def afterwards(self) -> list[Callable[[], object]]:
        """What is added to this is called once the launch is queued, or for `run`, has ended."""


#: Makes compiled code ready to launch. Exclusive.
Load = Callable[[], LaunchPlan]
#: From a call's values to its variant. Quick.
Variant = Callable[[Sequence[Any]], Hashable]

#: The modules that define `cuda.In`, `cuda.Out` and `cuda.InOut`.
_HINTS = "numba.cuda.args", "numba_cuda_mlir.numba_cuda.args"


def require_gpu(device: DeviceState, name: str, library: str) -> None:
    if device.info.kind != "cuda":
        raise NotImplementedError(
            f"the CPU device cannot run {name}, since {library} makes code only for a GPU: it runs "
            "`@cuda.jit` kernels. Mark a test of this one with `@pytest.mark.cuda`"
        )


class Kernel(ABC):
    """One of a user's kernels, on one device, for the life of the process."""

    #: A context manager for every use of the kernel's library. See `releases`.
    release_check: ReleaseCheck
    #: Called with every call's arguments, by those kernels that replace some of them.
    adapt: Callable[[Sequence[Any], LaunchContext], Sequence[Any]] | None = None
    #: The threads in a block, if the kernel's library lets a launch leave that out.
    default_block: int | None = None
    #: Whether a NumPy record is a scalar, whose value is its bytes, rather than an address.
    records_by_value = False
    #: Whether objects of other types are passed on as scalars, for `signature` to accept or refuse.
    takes_objects = False

    def __init__(self, device: DeviceState, name: str) -> None:
        self.device, self.name = device, name
        #: By `key`: what has been compiled, and what has been loaded too.
        self.compiled: dict[Hashable, Load] = {}
        self.plans: dict[Hashable, LaunchPlan] = {}
        #: The signatures whose machine code depends on the launch's configuration too.
        self.sensitive: set[Hashable] = set()
        #: Those that have passed `check_signature`.
        self.checked: set[Hashable] = set()
        #: Caches a `Form` for each tuple of argument descriptions. See `_ops.binding`.
        self.forms: dict[Hashable, Any] = {}
        self._locks: dict[Hashable, threading.Lock] = {}
        self._loading = threading.Lock()

    @abstractmethod
    def signature(self, descriptions: Sequence[Hashable]) -> Hashable:
        """What decides which machine code runs. Quick."""

    def variant(self, signature: Any) -> Variant | None:
        """If the code depends on the arguments' values, return a function giving the variant."""
        return None

    def check_signature(self, signature: Any) -> None:  # noqa: B027
        """Before compiling, raise for any mistake in the signature that is quick to find."""

    def check_request(self, config: LaunchConfig) -> None:  # noqa: B027
        """Refuse a configuration that it could not even be compiled for."""

    @abstractmethod
    def _compile(self, signature: Any, config: LaunchConfig | None) -> tuple[Load, bool]:
        """Compile, and return a loader and whether the code suits only that configuration. Slow."""

    def depends_on(self, signature: Hashable) -> Depends | None:
        return Depends.ON_CONFIG if signature in self.sensitive else None

    def key(self, signature: Hashable, config: LaunchConfig | None) -> Hashable:
        """The key of `compiled` and `plans`.

        It can change once: compiling a signature may show that its code depends on the
        configuration.
        """
        if config is None or (depends := self.depends_on(signature)) is None:
            return signature, None
        return signature, config.block if depends is Depends.ON_BLOCK else config

    def unwrap(self, argument: Any) -> Hinted | None:
        """Unwrap numba's `cuda.In`, `cuda.Out` or `cuda.InOut`, for any kind of kernel."""
        for hints in filter(None, map(sys.modules.get, _HINTS)):
            if isinstance(argument, hints.In | hints.Out):
                return Hinted(argument.value, isinstance(argument, hints.Out))
        return None

    def is_device_record(self, argument: object) -> bool:
        """Whether an object with a record dtype is one record, rather than a 0-d array."""
        return isinstance(argument, cuda.cudadrv.devicearray.DeviceRecord)

    def find(self, signature: Hashable, config: LaunchConfig | None) -> LaunchPlan | None:
        """The plan, unless the kernel is cold. Quick."""
        return self.plans.get(self.key(signature, config))

    def compile(self, signature: Hashable, config: LaunchConfig | None = None) -> None:
        """Slow. However many threads want it, it is done once."""
        with self._locks.setdefault(signature, threading.Lock()):
            if self.key(signature, config) not in self.compiled:
                with self.release_check:
                    load, sensitive = self._compile(signature, config)
                if sensitive:
                    self.sensitive.add(signature)
                self.compiled[self.key(signature, config)] = load

    def load(self, signature: Hashable, config: LaunchConfig | None = None) -> None:
        """Exclusive."""
        with self._loading, self.release_check:
            if (key := self.key(signature, config)) not in self.plans:
                self._keep(key, self.compiled[key]())

    def _forget_on_recompile(self, dispatcher: Any) -> None:
        """Drop our code on `dispatcher.recompile()`, so that launches see changed globals."""
        recompile = dispatcher.recompile

        def recompile_and_forget() -> None:
            recompile()
            # This function keeps `self`, and so the old code, alive for launches that are queued.
            self.device.kernels.pop(dispatcher, None)

        dispatcher.recompile = recompile_and_forget

    def _keep(self, key: Hashable, plan: LaunchPlan) -> LaunchPlan:
        self.device.function_names[plan.function.handle] = plan.name
        return self.plans.setdefault(key, plan)
