"""Small and image-sized jobs from asyncio tasks, beside the same under Trio, and PyTorch."""

import asyncio
import importlib.util
import statistics
from functools import partial

import trio

import trio_gpu

from . import sizes
from .harness import KIB, device_name, label, peer
from .small_jobs import BLOCKING, ONE_SYNC, in_tasks, ours, torch_ways

#: An image of 224 x 224 x 3 floats, and the seconds for which each way is timed on it.
IMAGE, IMAGE_SECONDS = 588 * KIB, 0.03


async def on_images(name, way, pairs):
    await sizes.check_in_full(name, way, pairs)
    return {f"{label(IMAGE)}, {name}": await way(pairs, IMAGE_SECONDS)}


async def rates_of(gpu, many, lone, images):
    with_run, with_three_calls = ours(gpu)
    await in_tasks(with_run, 256, 2)
    rates = {
        "run, 256 tasks": await in_tasks(with_run, 256, many),
        "run, 1 task": await in_tasks(with_run, 1, lone),
        "three calls, 256 tasks": await in_tasks(with_three_calls, 256, many // 2),
        "three calls, 1 task": await in_tasks(with_three_calls, 1, lone // 2),
    }
    job = sizes.our_jobs(gpu)[sizes.THREE_CALLS]
    for crowd in "16 tasks", "1 task":
        way = partial(sizes.in_tasks, job, sizes.CROWDS[crowd])
        rates |= await on_images(f"three calls, {crowd}", way, images)
    return rates


def in_a_loop(new_loop, device, *args):
    async def main():
        async with trio_gpu.open_gpu_executor(device) as gpu:
            return await rates_of(gpu, *args)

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
    loops = {"Trio": partial(rates_of, gpu)} | {
        kind: partial(trio.to_thread.run_sync, in_a_loop, new_loop, device_name(gpu))
        for kind, new_loop in new_loops.items()
    }
    torch = peer(gpu, report, "torch")
    theirs = await torch_ways(torch) if torch else {}
    images = sizes.make_pairs(IMAGE // 4, sizes.FEWEST)
    theirs_on_images = sizes.torch_ways(torch, IMAGE // 4) if torch else {}

    # The ways take turns, so that a change in the machine's speed falls on all of them.
    turns = []
    for _ in range(2 if quick else 6):
        rates = {}
        for kind, loop in loops.items():
            found = await loop(many, lone, images)
            rates |= {f"{name}, {kind}": rate for name, rate in found.items()}
        for name in (sizes.PIPELINED, BLOCKING) if torch else ():
            rates |= await on_images(name, theirs_on_images[name], images)
        turns.append(rates | {name: await theirs[name]() for name in (BLOCKING, ONE_SYNC) if torch})
    rates = {
        name: report.add(name, statistics.median(turn[name] for turn in turns[1:]), "jobs/s")
        for name in turns[0]
    }
    for kind in new_loops if torch else ():
        for way, other, target in (("run, 256 tasks", ONE_SYNC, 1.3), ("run, 1 task", BLOCKING, 1)):
            ratio = rates[f"{way}, {kind}"] / rates[other]
            report.add(f"{way}, {kind} / {other}", ratio, "x", target)
