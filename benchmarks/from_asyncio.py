"""Small jobs from asyncio tasks, beside the same under Trio, and PyTorch."""

import asyncio
import importlib.util
import statistics
import time
from functools import partial

import trio

import trio_gpu

from .harness import check, device_name, peer
from .small_jobs import BLOCKING, ONE_SYNC, SQUARES, in_tasks, ours, torch_ways


async def in_asyncio_tasks(job, tasks, each):
    """Jobs a second."""

    async def task():
        for _ in range(each):
            check((await job()).tobytes() == SQUARES, "a small job")

    start = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for _ in range(tasks):
            group.create_task(task())
    return tasks * each / (time.perf_counter() - start)


async def rates_of(gpu, in_tasks, many, lone):
    with_run, with_three_calls = ours(gpu)
    await in_tasks(with_run, 256, 2)
    return {
        "run, 256 tasks": await in_tasks(with_run, 256, many),
        "run, 1 task": await in_tasks(with_run, 1, lone),
        "three calls, 256 tasks": await in_tasks(with_three_calls, 256, many // 2),
        "three calls, 1 task": await in_tasks(with_three_calls, 1, lone // 2),
    }


def in_a_loop(new_loop, device, many, lone):
    async def main():
        async with trio_gpu.open_gpu_executor(device) as gpu:
            return await rates_of(gpu, in_asyncio_tasks, many, lone)

    with asyncio.Runner(loop_factory=new_loop) as runner:
        return runner.run(main())


async def measure(gpu, report, quick):
    many, lone = (2, 50) if quick else (50, 2000)
    new_loops = {"asyncio": asyncio.new_event_loop}
    if importlib.util.find_spec("uvloop"):
        new_loops["uvloop"] = importlib.import_module("uvloop").new_event_loop
    else:
        report.skip("uvloop", "not installed")
    # A thread has only one Trio run, and this thread's is the one that measures.
    loops = {"Trio": partial(rates_of, gpu, in_tasks)} | {
        kind: partial(trio.to_thread.run_sync, in_a_loop, new_loop, device_name(gpu))
        for kind, new_loop in new_loops.items()
    }
    torch = peer(gpu, report, "torch")
    theirs = await torch_ways(torch) if torch else {}

    # The ways take turns, so that a change in the machine's speed falls on all of them.
    turns = []
    for _ in range(2 if quick else 6):
        rates = {}
        for kind, loop in loops.items():
            rates |= {f"{name}, {kind}": rate for name, rate in (await loop(many, lone)).items()}
        turns.append(rates | {name: await theirs[name]() for name in (BLOCKING, ONE_SYNC) if torch})
    rates = {
        name: report.add(name, statistics.median(turn[name] for turn in turns[1:]), "jobs/s")
        for name in turns[0]
    }
    for kind in new_loops if torch else ():
        for way, other, target in (("run, 256 tasks", ONE_SYNC, 1.3), ("run, 1 task", BLOCKING, 1)):
            ratio = rates[f"{way}, {kind}"] / rates[other]
            report.add(f"{way}, {kind} / {other}", ratio, "x", target)
