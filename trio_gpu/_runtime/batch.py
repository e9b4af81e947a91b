"""Small `run` calls that share one copy up and one copy down."""

from __future__ import annotations

from collections.abc import Callable

from .._devices.interface import Kernel, Queue, Shape
from .pool import Block

MOST_BYTES = 128 << 10
MOST_LAUNCHES = 32
#: Fewer launches than this are queued sooner than another thread could wake up.
_WORTH_A_THREAD = 16


class Batch:
    """Callers lay their arrays out in `memory`; their kernels see them at the same offsets from
    `address`. Nothing reaches the device until `start`, and nothing else may until `finish`.
    """

    def __init__(self, staging: Block, address: int) -> None:
        self.staging, self.address = staging, address
        self.memory = staging.span.view
        self.used, self.room = 0, staging.nbytes
        self.launches: list[tuple[Kernel, Shape, bytes]] = []
        self.results_start = self.results_end = 0
        #: Why the device refused a launch, by its index.
        self.errors: dict[int, ValueError] = {}
        self._progress: int | Callable[[], int] = 0

    def _copies(self) -> tuple[int, int, int, int, int, int]:
        host, device, start = self.staging.address, self.address, self.results_start
        return device, host, self.used, host + start, device + start, self.results_end - start

    def start(self, queue: Queue, background: bool) -> bool:
        """Says whether it is still being queued, by another thread."""
        background = background and len(self.launches) >= _WORTH_A_THREAD
        self._progress = queue.submit(self._copies(), self.launches, background)
        return not isinstance(self._progress, int)

    def settle(self) -> int:
        """Wait until the device has stopped queueing steps, and return how many it queued."""
        if not isinstance(self._progress, int):
            self._progress = self._progress()
        return self._progress

    def finish(self, queue: Queue) -> None:
        done = self.settle()
        if done == len(self.launches) + 2:
            return
        copies = self._copies()
        if not done:
            queue.upload(*copies[:3])
        for index in range(max(done - 1, 0), len(self.launches)):
            try:
                queue.launch(*self.launches[index])
            except ValueError as error:
                self.errors[index] = error
        if self.results_end:
            queue.download(*copies[3:])
