"""What a timeline is made of."""

from __future__ import annotations

from collections import deque
from typing import Literal, NamedTuple

MOST_SPANS = 100_000


class Span(NamedTuple):
    #: On the device: a kernel or a copy. On the host: a task queueing work, a task waiting, the
    #: function of a `run_sync`, a real sync, or a batcher's batch.
    kind: Literal["call", "wait", "function", "sync", "batch", "kernel", "copy"]
    label: str
    context: str
    task_name: str
    #: Tells tasks of one name apart. A sync or a batch has no task.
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

    def take(self) -> Section:
        """Hand over what has been recorded, and start afresh."""
        section = self.section()
        self.spans.clear()
        self.total = 0
        return section

    def section(self) -> Section:
        spans = tuple(self.spans)
        return Section(spans, dropped=self.total - len(spans))


class Section(NamedTuple):
    """A stretch of time, drawn from its own zero. The sections of one picture share a scale."""

    spans: tuple[Span, ...]
    #: How many earlier spans the recording had no room for.
    dropped: int = 0
    title: str = ""
    subtitle: str = ""

    @property
    def start(self) -> float:
        return min((span.start for span in self.spans), default=0.0)

    @property
    def duration(self) -> float:
        return max((span.end for span in self.spans), default=0.0) - self.start
