"""Small `run` calls that share one copy up and one copy down."""

from __future__ import annotations

from .._devices.interface import Kernel, Queue, Shape
from .pool import Block

MOST_BYTES = 256 << 10
MOST_LAUNCHES = 62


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
        host, launch = self.staging.address, queue.launch
        queue.upload(self.address, host, self.used)
        for index, (kernel, shape, parameters) in enumerate(self.launches):
            try:
                launch(kernel, shape, parameters)
            except ValueError as error:
                self.errors[index] = error
        start, end = self.results_start, self.results_end
        if end:
            queue.download(host + start, self.address + start, end - start)
