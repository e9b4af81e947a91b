"""Small `run` calls that share one copy up and one copy down."""

from __future__ import annotations

from .._devices.interface import Kernel, Queue, Shape
from .pool import Block

MOST_BYTES = 256 << 10
MOST_LAUNCHES = 64


class Batch:
    """Callers lay their arrays out in `memory`; their kernels see them at the same offsets from
    `address`. Nothing reaches the queue until `send`.
    """

    def __init__(self, staging: Block, address: int) -> None:
        self.staging, self.address = staging, address
        self.memory = staging.span.view
        self.used, self.room = 0, staging.nbytes
        self.launches: list[tuple[Kernel, Shape, bytes]] = []
        self.results_start = self.results_end = 0
        #: Why the device refused a launch, by its index.
        self.errors: dict[int, ValueError] = {}

    def send(self, queue: Queue) -> None:
        host = self.staging.address
        queue.upload(self.address, host, self.used)
        if not queue.launch_at_once(self.launches):
            for index, launch in enumerate(self.launches):
                try:
                    queue.launch(*launch)
                except ValueError as error:
                    self.errors[index] = error
        start, end = self.results_start, self.results_end
        if end:
            queue.download(host + start, self.address + start, end - start)
