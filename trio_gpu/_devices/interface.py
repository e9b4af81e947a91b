"""What the runtime asks of a device. CUDA and the CPU device both implement exactly this.

Addresses are plain integers. Each method says how long it may take:

- *quick*: returns in microseconds, provided that the queue is not full and no exclusive call is
  running. The event loop calls these.
- *slow*: may take long, and disturbs nobody. Called in a worker thread.
- *exclusive*: may wait for every running kernel, and quick calls block meanwhile. Called in a
  worker thread, behind the gate.

Any method may raise `DeviceFault`, unless it says otherwise.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

#: Grid x, y, z; block x, y, z; bytes of dynamic shared memory.
Shape = tuple[int, int, int, int, int, int, int]


class DeviceFault(Exception):
    """The device has failed and will run no more work. A kernel's exception is the cause."""


@dataclass(frozen=True)
class DeviceInfo:
    """Which device an executor runs on."""

    kind: Literal["cuda", "cpu"]
    index: int
    name: str


class Kernel(ABC):
    """A kernel compiled for one signature."""

    name: str
    #: Turns the flattened arguments into parameters: a little-endian 8-byte slot for each scalar.
    pack: Callable[..., bytes]
    #: The two limits are known once it is loaded.
    max_threads: int
    max_shared_bytes: int
    #: Bytes of pinned memory in which each launch reports an exception; 0 if it never does.
    report_size = 0
    #: At most how often a thread reads or writes its arrays, if that is known.
    most_accesses: int | None = None

    @abstractmethod
    def load(self) -> None:
        """Make it ready to launch. Exclusive."""

    def read_report(self, report: bytes) -> BaseException | None:
        """The exception that a finished launch raised, if any."""
        return None


class Launch(NamedTuple):
    kernel: Kernel
    shape: Shape
    parameters: bytes


class Copy(NamedTuple):
    target: int
    source: int
    nbytes: int


class Fill(NamedTuple):
    target: int
    pattern: bytes
    repeats: int


Step = Launch | Copy | Fill


class Queue(ABC):
    """An ordered stream of work. Every method is quick, and takes one place in the queue."""

    #: The stream as DLPack and the CUDA Array Interface name it; None where there are no streams.
    handle: int | None = None

    @abstractmethod
    def launch(self, kernel: Kernel, shape: Shape, parameters: bytes) -> None:
        """Raises ValueError, with nothing queued, if the device refuses the launch."""

    def launch_at_once(self, launches: Sequence[tuple[Kernel, Shape, bytes]]) -> bool:
        """A cheaper way to queue many launches, where none can be refused. Says whether it did."""
        return False

    def launch_reporting(
        self, kernel: Kernel, shape: Shape, parameters: bytes, report: int
    ) -> None:
        """Launch a kernel that has a `report_size`. Takes up to 12 places."""
        raise NotImplementedError

    def start_buffering(self) -> bool:
        """Much small work is coming. Says whether the queue will collect it, to pass on in bulk.

        That changes no order, but work may not start until `send` or the next marker.
        """
        return False

    def lend(self) -> None:  # noqa: B027
        """Others will queue work on the stream itself, so buffer no more. Any thread may."""

    def send(self, wait: bool) -> bool:
        """Pass on what is collected, or begin to. Says whether there was any. Any thread may."""
        return False

    def stop_buffering(self) -> None:  # noqa: B027
        """Sends, and waits."""

    @abstractmethod
    def upload(self, target: int, pinned: int, nbytes: int) -> None: ...

    @abstractmethod
    def download(self, pinned: int, source: int, nbytes: int) -> None: ...

    @abstractmethod
    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Copy between ranges, of device or pinned memory, that do not overlap."""

    @abstractmethod
    def fill(self, target: int, pattern: bytes, repeats: int) -> None:
        """Repeat a pattern of 1, 2 or 4 bytes. `target` is a multiple of its length."""

    @abstractmethod
    def replay(self, graph: object) -> None:
        """Queue what `Device.build_graph` returned."""

    @abstractmethod
    def mark(self) -> object:
        """A marker at the present end of the queue."""

    @abstractmethod
    def passed(self, marker: object) -> bool:
        """Whether all work before the marker is done. Any thread may ask."""

    @abstractmethod
    def recycle(self, marker: object) -> None:
        """The marker has been passed and is of no more interest."""

    @abstractmethod
    def follow(self, marker: object) -> None:
        """Hold later work back until another queue has passed its marker."""

    @abstractmethod
    def ring(self, eventfd: int) -> None:
        """Add 1 to it when the queue gets here. After a fault, that never happens."""

    @abstractmethod
    def stamp(self) -> Callable[[], float]:
        """Note when the queue gets here. Call the result once, afterwards, for `perf_counter`."""

    @abstractmethod
    def latch(self) -> Callable[[], None]:
        """Hold later work back until the result is called, from any thread."""

    @abstractmethod
    def idle(self) -> bool:
        """Whether nothing is running or will run, be it done or lost in a fault. Never raises."""

    def follow_stream(self, stream: int) -> bool:
        """Hold later work back until another library's stream has done what it has now.

        Says whether that took a place: it does not if the stream is idle.
        """
        raise NotImplementedError

    @abstractmethod
    def lead_stream(self, stream: int | None) -> None:
        """Make another library's stream, or the caller if there are no streams, wait for us."""

    @abstractmethod
    def numba_stream(self) -> Any: ...


class QueueGroup(ABC):
    """The queues of one executor. A fault in any of them is a fault in all."""

    @abstractmethod
    def take(self) -> Queue | None:
        """An idle queue, or None if `grow` is needed first. Quick."""

    def grow(self) -> None:
        """Make more queues. Exclusive."""
        raise NotImplementedError

    @abstractmethod
    def give_back(self, queue: Queue) -> None:
        """Quick. Never raises."""

    @abstractmethod
    def check(self) -> None:
        """Raise `DeviceFault` if there has been one. Quick."""

    @abstractmethod
    def inject_fault(self) -> None: ...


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


class Device(ABC):
    """One device, opened once in a process and shared by its executors. Opening is slow."""

    info: DeviceInfo
    memory: Memory
    pinned: Memory
    multiprocessors: int
    #: For how many seconds polling a marker is better than sleeping.
    poll_time: float
    #: A stream with no work of its own, for exports that must follow several queues.
    export_stream: int | None = None

    def attach(self) -> None:  # noqa: B027
        """Let the calling thread use the device. Quick."""

    @abstractmethod
    def queues(self) -> QueueGroup: ...

    @abstractmethod
    def compile(self, kernel: Any, kinds: Sequence[Hashable]) -> Kernel:
        """Compile a `@cuda.jit` kernel for such arguments (see `signatures`). Slow."""

    @abstractmethod
    def build_graph(self, steps: Sequence[Step]) -> object:
        """Slow."""

    def discard(self, foreign: list[object]) -> bool:
        """Empty a list of other libraries' arrays. Quick; says whether `tidy` is now due."""
        foreign.clear()
        return False

    def tidy(self) -> None:  # noqa: B027
        """Free what was dropped at a time when freeing might have blocked. Exclusive."""
