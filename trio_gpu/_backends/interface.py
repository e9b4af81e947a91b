"""What the runtime asks of a device. CUDA and the CPU device both implement exactly this.

Addresses, events, functions and graphs are plain integers, so that they fit in `records`. Each
method says how long it may take:

- *quick*: returns in microseconds, provided that the stream is not full and no exclusive call is
  running. The event loop calls these.
- *slow*: may take long, and disturbs nobody. Called in a worker thread.
- *exclusive*: may wait for every running kernel, and quick calls block meanwhile. Called in a
  worker thread, under the `DriverLock`.

Any method may raise `DeviceFault`, unless it says otherwise. One that makes something raises
`GpuMemoryError` if the device has no room for it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, NoReturn, Protocol

from .._native.queues import Queue
from .records import WAIT_STREAM, LaunchConfig, command

#: Calls a function in another thread, which has the given name.
StartThread = Callable[[Callable[[], None], str], None]


class DeviceFault(Exception):
    """The device has failed and will run no more work. A kernel's exception is the cause."""


class Refusal(Exception):
    """The driver would not take a record, nor those after it. The device is unharmed."""

    def __init__(self, reason: str, *, out_of_memory: bool = False) -> None:
        super().__init__(reason)
        self.out_of_memory = out_of_memory


@dataclass(frozen=True)
class DeviceInfo:
    """Which device an executor runs on."""

    kind: Literal["cuda", "cpu"]
    index: int
    name: str

    def __str__(self) -> str:
        """Its name as PyTorch and `open_gpu_executor` take it."""
        return "cpu" if self.kind == "cpu" else f"cuda:{self.index}"


class Function:
    """A kernel's machine code, loaded and ready to launch."""

    #: Whether its blocks wait for each other, so that all must be on the device at once.
    cooperative = False

    def __init__(self, handle: int, max_threads: int, max_shared_bytes: int) -> None:
        self.handle, self.max_threads, self.max_shared_bytes = handle, max_threads, max_shared_bytes

    def fits(self, config: LaunchConfig) -> bool:
        """Whether the device can run a launch of that shape. Quick."""
        return True


class BuiltGraph(Protocol):
    """`handle` is valid for as long as this object lives."""

    @property
    def handle(self) -> int: ...


class BackendStream(Queue, ABC):
    """An ordered stream of work. Every method is quick. Any thread may ask about its progress."""

    #: The stream as DLPack and the CUDA Array Interface name it; None where there are no streams.
    handle: int | None = None

    @abstractmethod
    def explain(self, result: int, *, is_refusal: bool) -> NoReturn:
        """Raise the exception for a driver's error: `Refusal` if `is_refusal`, or else a fault."""

    def block_until_room(self) -> None:
        """Block until the stream has room. A backend whose driver blocks by itself need not."""

    def wait_record(self) -> bytes:
        """Return a record that makes another of our streams wait for this one, with no event."""
        assert self.handle is not None
        return command(WAIT_STREAM, self.handle)

    @abstractmethod
    def precede(self, stream: int | None) -> None:
        """Make another library's stream, or the caller if there are no streams, wait for us."""

    @abstractmethod
    def numba_stream(self) -> Any:
        """The stream as a numba stream. Call `become_blocking` first."""

    def become_blocking(self) -> None:
        """From now on, it and the default stream wait for each other, as numba's streams do.

        That changes its `handle`. It counts as a call of `submit`.
        """


class StreamPool(ABC):
    """The streams of one executor. A fault in any of them is a fault in all."""

    @abstractmethod
    def take(self, priority: int) -> BackendStream | None:
        """An idle stream, or None if `grow` is needed first. Quick."""

    def grow(self, priority: int) -> None:
        """Make more streams. Exclusive."""
        raise NotImplementedError

    @abstractmethod
    def give_back(self, stream: BackendStream) -> None:
        """Quick. Never raises."""

    @abstractmethod
    def check(self) -> None:
        """Raise `DeviceFault` if there has been one. Quick."""

    @abstractmethod
    def new_hold(self) -> tuple[bytes, Callable[[], None]]:
        """For tests: a record that stops a stream, and what any thread calls to let it go on."""

    @abstractmethod
    def inject_fault(self) -> None:
        """For tests."""


class Memory(ABC):
    """A source of large allocations, aligned to 256 bytes at least."""

    capacity: int
    #: Whether `allocate` is exclusive, rather than slow.
    exclusive: bool

    @abstractmethod
    def allocate(self, nbytes: int) -> int | None:
        """The address, or None if there is no room."""

    @abstractmethod
    def free(self, address: int) -> None:
        """Exclusive."""

    @abstractmethod
    def wipe(self, ranges: list[tuple[int, int]]) -> None:
        """Zero each range, given as an address and a size, and return when that is done. Slow."""

    @abstractmethod
    def available(self) -> int:
        """About how many more bytes could be allocated now. Slow."""


class Backend(ABC):
    """One device, opened once in a process and shared by its executors. Opening is slow."""

    info: DeviceInfo
    memory: Memory
    pinned: Memory
    multiprocessors: int
    #: How many of the host's cores this process may use.
    cores: int
    #: The priorities that its streams can have. Lower runs first, and 0 is the default.
    priorities: range
    #: For how many seconds polling an event is better than sleeping.
    poll_time: float
    #: A stream with no work of its own, for exports that must follow several streams.
    export_stream: int | None = None
    #: Where other libraries queue their work unless they are told otherwise, if there are streams.
    default_stream: int | None = None
    #: Whether freeing memory waits for every running kernel.
    freeing_waits = False

    def attached(self, *, for_our_calls: bool = False) -> AbstractContextManager[object]:
        """Make the device current in this thread for a block, and then restore the thread. Quick.

        With `for_our_calls`, driver calls in the block also cannot spoil a graph that another
        thread is capturing.
        """
        return nullcontext()

    def make_current(self) -> None:  # noqa: B027
        """Make the device current and leave it so, in a thread of our own.

        Quicker than `attached`.
        """

    def device_of(self, address: int) -> int | None:
        """The index of the GPU that owns this address. Quick.

        It is None if there is only one GPU, or if the memory is not one GPU's own.
        """
        return None

    @abstractmethod
    def stream_pool(self) -> StreamPool: ...

    @abstractmethod
    def new_event(self, timing: bool) -> int:
        """An event that can be recorded again and again. It is never 0, and never freed. Quick."""

    def record_on(self, event: int, stream: int, *, only_if_busy: bool = False) -> bool:
        """Record an event on any library's stream, and return whether it was recorded. Quick.

        A stream that is being captured gets none. Never raises: after a fault, it returns False.
        """
        raise NotImplementedError

    def has_reached(self, event: int) -> bool:
        """For an event that `record_on` has recorded. Quick. Never raises."""
        raise NotImplementedError

    @abstractmethod
    def seconds_between(self, earlier: int, later: int) -> float:
        """For timing events that have been reached. Quick."""

    @abstractmethod
    def read_clock(self, event: int) -> tuple[float, int]:
        """When a timing event was reached, as `time.perf_counter` would have told it. Quick.

        The backend may keep the event to measure from, so it also returns one to reuse.
        """

    @abstractmethod
    def build_graph(self, work: bytes) -> BuiltGraph:
        """From records of launches, copies and fills. Slow."""

    def discard(self, foreign: list[object]) -> bool:
        """Empty a list of other libraries' arrays. Quick; says whether `tidy` is now due."""
        foreign.clear()
        return False

    def has_garbage(self) -> bool:
        """Whether `tidy` would free anything. Quick."""
        return False

    def tidy(self) -> None:  # noqa: B027
        """Free what was dropped at a time when freeing might have blocked. Exclusive."""
