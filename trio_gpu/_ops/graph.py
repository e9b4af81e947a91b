"""Building what was captured into a graph, and replaying that."""

from __future__ import annotations

from functools import partial

from .._arrays.libraries import DEFAULT_STREAM
from .._arrays.mistakes import check_awaited
from .._backends import records
from .._backends.interface import BuiltGraph
from .._core.commands import CommandBuffer
from .._runtime import growth
from .._runtime.executor import KernelName
from .._runtime.stream import Stream
from .copy import follow_producer


class Graph:
    """Work recorded by `GpuContext.capture`. It keeps its arrays alive."""

    def __init__(
        self, stream: Stream, captured: CommandBuffer, built: BuiltGraph, follows_default: bool
    ) -> None:
        self._device, self._built, self._follows_default = stream.device, built, follows_default
        names = {
            KernelName(self._device.function_names[work.function])
            for work in records.decode(b"".join(captured.records))
            if isinstance(work, records.Launch)
        }
        self._retained = frozenset({*captured.retained, *names, built})
        self._steps = len(captured.records)

    def __repr__(self) -> str:
        return f"<Graph of {self._steps} steps on {self._device.info.name}>"


def _add_replay(stream: Stream, buffer: CommandBuffer, graph: Graph) -> None:
    if graph._follows_default:
        stream.add_stream_wait(buffer, DEFAULT_STREAM)
    buffer.add(records.command(records.GRAPH, graph._built.handle))
    buffer.retained.update(graph._retained)
    stream.counters.launches += 1


async def build(stream: Stream, captured: CommandBuffer, producers: set[int]) -> Graph:
    if not captured.records:
        raise ValueError(
            "the capture recorded no work, so replaying it would do nothing: call `launch` and the "
            "rest on the recorder, the function's first argument, and not on the outer context"
        )
    # Any other producer's stream may be gone by the time of a replay, so it is waited for now.
    if others := producers - {DEFAULT_STREAM}:
        for producer in others:
            await stream.enqueue(follow_producer, (producer, frozenset(captured.retained)))
        await stream.waits.reach(stream.enqueuer.record())
    stream.check()
    device, workers, work = stream.device, stream.resources.workers, b"".join(captured.records)
    built = await growth.make(device, workers, partial(device.backend.build_graph, work))
    return Graph(stream, captured, built, DEFAULT_STREAM in producers)


async def replay(stream: Stream, graph: object) -> None:
    if not isinstance(graph, Graph):
        check_awaited(graph, "the graph")
        raise TypeError(f"replay takes what `await gpu.capture(...)` returned, not {graph!r}")
    if graph._device is not stream.device:
        raise ValueError("this graph was captured on another device: capture it on this one")
    await stream.enqueue(_add_replay, graph)
