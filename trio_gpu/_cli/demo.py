"""`trio-gpu`: run the main job each way, and show how it went."""

from __future__ import annotations

import itertools
import statistics
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter

import trio

from .. import GpuContext, Timeline, _timeline, open_gpu_executor
from .._backends import discovery
from .._runtime.scopes import plain_nursery
from .._timeline import text
from .._timeline.layout import seconds
from .._timeline.spans import Section
from .job import MESSAGE_BYTES, TASKS, WAYS, Job, SmallCalls, Way

_RUNS = 15


@dataclass(frozen=True)
class _Figures:
    checkpoints: int
    syncs: int
    launches: int
    seconds: float


async def show(device: str | None, timeline_path: Path | None) -> None:
    if discovery.parse(device).kind == "auto" and not discovery.has_nvidia_gpu():
        print("No NVIDIA GPU was found, so this uses the CPU device. `trio-gpu info` says more.")
        device = "cpu"

    async with open_gpu_executor(device, abandon_on_cancel=True) as gpu:
        print(f"Device: {gpu.device.name}")
        job, small_calls = await Job.create(gpu), SmallCalls()
        print(
            f"Job:    AES-128-CTR of {_size(job.plaintext.nbytes)} on the device, and SHA-256 of "
            f"{_size(len(job.message))} from the host",
            flush=True,
        )
        async with working("Compiling the kernels, unless they are cached"):
            await job.aes_task(gpu)
            await job.sha256_task(gpu)
            await small_calls.run(gpu)
        figures = {name: await _measure(gpu, job, way) for name, way in WAYS.items()}
        shared = await _medians(gpu, partial(small_calls.run, gpu))
        small_calls.check()

    # Recording slows each call, so the lanes come from runs of their own.
    timeline = Timeline()
    async with open_gpu_executor(device, timeline=timeline) as gpu:
        sections = [
            (await _record(gpu, job, way, timeline))._replace(
                title=name, subtitle=f"{_counts(figures[name])} · {gpu.device.name}"
            )
            for name, way in WAYS.items()
        ]

    print(f"\n{'':40}{'checkpoints':>12}{'real syncs':>12}{'time':>11}")
    for name, row in figures.items():
        print(f"{name:40}{row.checkpoints:12}{row.syncs:12}{seconds(row.seconds):>11}")
    print(
        f"\nSmall calls: {TASKS} tasks that each encrypt or hash {_size(MESSAGE_BYTES)}.\n"
        f"{_counts(shared)} and {shared.launches} launches, in {seconds(shared.seconds)}."
    )
    print(
        f"\nEach is the median of {_RUNS} warm runs. The results are correct: SHA-256 by hashlib,"
    )
    print("and sampled AES blocks by NIST SP 800-38A and a reference in Python.")
    print("\nThe two tasks again with a Timeline, each from its first queued work:\n")
    print(text.draw(sections))
    if timeline_path is not None:
        _timeline.save(timeline_path, sections)
        print(f"\nSaved the timeline to {timeline_path}")


async def _measure(gpu: GpuContext, job: Job, way: Way) -> _Figures:
    await job.forget(gpu)
    await way(gpu, job)
    await job.check(gpu)
    figures = await _medians(gpu, partial(way, gpu, job))
    await job.check(gpu)
    return figures


async def _medians(gpu: GpuContext, run: Callable[[], Awaitable[None]]) -> _Figures:
    checkpoints, syncs, launches, times = [], [], [], []
    for _ in range(_RUNS):
        before, start = gpu.statistics(), perf_counter()
        await run()
        times.append(perf_counter() - start)
        after = gpu.statistics()
        checkpoints.append(after.checkpoints - before.checkpoints)
        syncs.append(after.syncs - before.syncs)
        launches.append(after.launches - before.launches)
    middle = statistics.median_high
    return _Figures(middle(checkpoints), middle(syncs), middle(launches), middle(times))


async def _record(gpu: GpuContext, job: Job, way: Way, timeline: Timeline) -> Section:
    """The run of median length."""
    runs = []
    for _ in range(_RUNS):
        await way(gpu, job)
        runs.append(timeline._recording.take())
    run = sorted(runs, key=lambda run: run.duration)[_RUNS // 2]
    # Forks are numbered through all the runs, but the reader sees only this one.
    tasks = sorted({(span.task_name, span.context) for span in run.spans if span.kind == "wait"})
    names = {old: f"fork {i}" for i, (_, old) in enumerate(tasks, 1) if old.startswith("fork")}
    spans = (span._replace(context=names.get(span.context, span.context)) for span in run.spans)
    return run._replace(spans=tuple(spans))


def _counts(figures: _Figures) -> str:
    plural = "s" * (figures.syncs != 1)
    return f"{figures.checkpoints} checkpoints, {figures.syncs} real sync{plural}"


def _size(nbytes: int) -> str:
    return f"{nbytes >> 20} MiB" if nbytes >= 1 << 20 else f"{nbytes >> 10} KiB"


@asynccontextmanager
async def working(what: str) -> AsyncIterator[None]:
    """A spinner on a terminal, and a dot a second in a log. Both need the loop to be free."""
    terminal, start = sys.stderr.isatty(), trio.current_time()

    async def animate() -> None:
        for frame in itertools.cycle("|/-\\"):
            await trio.sleep(0.1 if terminal else 1)
            _say(f"{frame}\b" if terminal else ".")

    _say(f"{what} ... " if terminal else f"{what} ...")
    try:
        async with plain_nursery() as nursery:
            nursery.start_soon(animate)
            yield
            nursery.cancel_scope.cancel()
        _say(f"{'' if terminal else ' '}{trio.current_time() - start:.1f} s")
    finally:
        _say(" \n" if terminal else "\n")


def _say(text: str) -> None:
    print(text, end="", file=sys.stderr, flush=True)
