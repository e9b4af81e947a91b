from collections.abc import Hashable
from typing import final

from .._compilers.interface import Kernel
from .._compilers.plan import LaunchPlan
from .._core.commands import CommandBuffer
from .._runtime.queueing import OpQueue
from .arguments import Arguments
from .config import Config
from .staged import Copies

@final
class Form:
    def __init__(self, kernel: Kernel, descriptions: tuple[Hashable, ...]) -> None: ...

@final
class Call(Arguments):
    def __init__(
        self, queue: OpQueue, kernel: object, args: tuple[object, ...], awaited: bool
    ) -> None: ...
    @property
    def config(self) -> Config: ...
    @property
    def plan(self) -> LaunchPlan | None: ...
    @property
    def signature(self) -> Hashable: ...
    @property
    def awaited(self) -> bool: ...
    @property
    def host_bytes(self) -> int: ...
    @property
    def has_aliases(self) -> bool: ...
    @property
    def is_empty(self) -> bool: ...
    def configure(self, grid: object, block: object, shared_bytes: object) -> None: ...
    def find_plan(self) -> None: ...
    def place(self, address: int, owner: object) -> None: ...
    def encode(self, queue: OpQueue, buffer: CommandBuffer) -> None:
        """Add its launch, and the copies of any host arrays that have not been placed."""
    def finish(self, succeeded: bool) -> None: ...

def bind(
    queue: OpQueue,
    kernel: object,
    args: tuple[object, ...],
    grid: object,
    block: object,
    threads: object,
    shared_bytes: object,
    awaited: bool,
) -> Call: ...
def add_launch(queue: OpQueue, buffer: CommandBuffer, call: Call) -> None: ...
def add_launch_with_copies(
    queue: OpQueue, buffer: CommandBuffer, operand: tuple[Call, Copies]
) -> None: ...
