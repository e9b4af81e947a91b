"""What a timeline is made of."""

from __future__ import annotations

from collections import deque
from typing import Literal, NamedTuple

MOST_SPANS = 100_000


class Span(NamedTuple):
    #: On the host: a task queueing work, a task waiting, a real sync. On the device: the rest.
    kind: Literal["call", "wait", "sync", "kernel", "copy"]
    label: str
    context: str
    task_name: str
    #: Tells tasks of one name apart. A sync has no task.
    task_id: int
    #: Seconds, by `time.perf_counter`.
    start: float
    end: float


class Recording:
    """The latest `MOST_SPANS` spans."""

    def __init__(self) -> None:
        self.spans: deque[Span] = deque(maxlen=MOST_SPANS)
        self.total = 0

    def add(self, span: Span) -> None:
        self.total += 1
        self.spans.append(span)
