"""Recording work once, to queue it many times."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial
from typing import Any, NoReturn, cast

from ._arrays.export import DEFAULT_STREAM
from ._devices.interface import Copy, Fill, Kernel, Launch, Queue, Shape, Step
from ._runtime.admission import Admission
from ._runtime.lane import Counters, Lane


class Graph:
    """Work recorded by `GpuContext.capture`. It keeps its arrays alive."""

    def __init__(self, recording: RecordingLane, built: object) -> None:
        self._host, self._built = recording.host, built
        self._used = frozenset(recording.keep)
        self._follows_default = DEFAULT_STREAM in recording.streams
        self._steps = len(recording.steps)

    def __repr__(self) -> str:
        return f"<Graph of {self._steps} steps on {self._host.device.info.name}>"


def refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"{what} cannot be captured: a graph holds launches, allocations, fills and copies "
        "between device or pinned memory. Do it before the capture, or after the replay."
    )


class _RecordingQueue:
    handle = None

    def __init__(self, steps: list[Step]) -> None:
        self._steps = steps

    def launch(self, kernel: Kernel, shape: Shape, parameters: bytes) -> None:
        self._steps.append(Launch(kernel, shape, parameters))

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self._steps.append(Copy(target, source, nbytes))

    upload = copy

    def fill(self, target: int, pattern: bytes, repeats: int) -> None:
        self._steps.append(Fill(target, pattern, repeats))


class _NoStaging(Admission):
    async def admit(self, *, reserver: bool = False, for_batch: bool = False) -> None:
        self._lane.check()

    def stage_now(self, nbytes: int) -> None:
        return None

    async def stage(self, nbytes: int) -> NoReturn:
        refuse("a copy from ordinary host memory, or a debug=True kernel on a GPU,")


class RecordingLane(Lane):
    """Takes work as any lane does, but notes it in a list. The scheduler never hears of it."""

    def __init__(self, parent: Lane) -> None:
        self.steps: list[Step] = []
        self.streams: set[int] = set()
        super().__init__(parent.scheduler, cast(Queue, _RecordingQueue(self.steps)), parent.name)
        self.admission, self.counters = _NoStaging(self), Counters()
        self._parent = parent

    def check(self) -> None:
        self._parent.check()
        super().check()

    def ready(self, for_batch: bool = False) -> bool:
        return False

    def add(self, places: int, used: Iterable[object] = ()) -> None:
        self.keep.update(used)

    def follow_stream(self, stream: int) -> None:
        self.streams.add(stream)

    def follow(self, leader: Lane) -> NoReturn:
        refuse("a fork")


async def build(lane: Lane, recording: RecordingLane) -> Graph:
    # Any other producer's stream may be gone by the time of a replay, so it is waited for now.
    if streams := recording.streams - {DEFAULT_STREAM}:
        await lane.admission.admit()
        for stream in streams:
            lane.follow_stream(stream)
        await lane.waits.reach(lane.mark())
    lane.check()
    job = lane.scheduler.jobs.start(partial(lane.host.device.build_graph, recording.steps))
    return Graph(recording, await job.result())


async def replay(lane: Lane, graph: Any) -> None:
    if not isinstance(graph, Graph):
        raise TypeError(f"replay takes what `await gpu.capture(...)` returned, not {graph!r}")
    if graph._host is not lane.host:
        raise ValueError("this graph was captured on another device: capture it on this one")
    if not lane.ready():
        await lane.admission.admit()
    if graph._follows_default:
        lane.follow_stream(DEFAULT_STREAM)
    lane.queue.replay(graph._built)
    lane.add(1, graph._used)
    lane.keep.add(graph)
    lane.counters.launches += 1
