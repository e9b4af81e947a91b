from collections.abc import Callable, Hashable
from typing import Any

from typing_extensions import disjoint_base

from .._arrays.device_array import DeviceArray
from .._compilers.interface import Kernel
from .._core.device_state import DeviceState
from .staged import HostEnd

class Afterwards(list[Callable[[], object]]):
    args: tuple[object, ...]
    def __init__(self, args: tuple[object, ...]) -> None: ...
    def __hash__(self) -> int: ...  # type: ignore[override]

@disjoint_base
class Arguments:
    @property
    def kernel(self) -> Kernel: ...
    @property
    def hosts(self) -> list[HostEnd] | None: ...
    def numba_stream(self) -> Any: ...
    def describe(self, argument: object) -> Hashable: ...
    def afterwards(self) -> Afterwards: ...

def wrong_device(device: DeviceState, array: DeviceArray) -> ValueError: ...
