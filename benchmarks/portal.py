"""Small jobs from asyncio tasks through a portal, beside the same under Trio, and PyTorch."""

import asyncio
import importlib.util
import statistics
import time

import trio

import trio_gpu
from trio_gpu.aio import open_portal

from .harness import check, device_name, peer
from .small_jobs import SQUARES, VALUES, blocking, in_tasks, ours

TORCH = "PyTorch, blocking"


async def in_asyncio_tasks(portal, job, tasks, each):
    """Jobs a second."""

    async def task():
        for _ in range(each):
            check((await portal.call(job)).tobytes() == SQUARES, "a small job")

    start = time.perf_counter()
    async with asyncio.TaskGroup() as group:
        for _ in range(tasks):
            group.create_task(task())
    return tasks * each / (time.perf_counter() - start)


async def through_a_portal(device, many, lone):
    squares = VALUES * VALUES

    async def no_job():
        return squares

    async with open_portal(trio_gpu.open_gpu_executor(device)) as portal:
        with_run, _ = ours(portal.value)
        await in_asyncio_tasks(portal, with_run, 256, 2)
        return {
            "run, 256 tasks": await in_asyncio_tasks(portal, with_run, 256, many),
            "run, 1 task": await in_asyncio_tasks(portal, with_run, 1, lone),
            "an empty call, 256 tasks": await in_asyncio_tasks(portal, no_job, 256, many),
        }


def run_loop(new_loop, *args):
    with asyncio.Runner(loop_factory=new_loop) as runner:
        return runner.run(through_a_portal(*args))


async def measure(gpu, report, quick):
    many, lone = (2, 50) if quick else (50, 2000)
    loops = {"asyncio": asyncio.new_event_loop}
    if importlib.util.find_spec("uvloop"):
        loops["uvloop"] = importlib.import_module("uvloop").new_event_loop
    else:
        report.skip("uvloop", "not installed")
    torch, (with_run, _) = peer(gpu, report, "torch"), ours(gpu)

    def with_torch():
        x = torch.from_numpy(VALUES).cuda()
        x *= x
        return x.cpu().numpy()

    # The ways take turns, so that a change in the machine's speed falls on all of them.
    turns = []
    for _ in range(2 if quick else 6):
        rates = {
            "run, 256 tasks, Trio": await in_tasks(with_run, 256, many),
            "run, 1 task, Trio": await in_tasks(with_run, 1, lone),
        }
        for kind, new_loop in loops.items():
            # A thread has only one Trio run, and this thread's is the one that measures.
            found = await trio.to_thread.run_sync(run_loop, new_loop, device_name(gpu), many, lone)
            rates |= {f"{name}, a portal under {kind}": rate for name, rate in found.items()}
        if torch:
            rates[TORCH] = await blocking(with_torch, 2000)
        turns.append(rates)
    rates = {
        name: report.add(name, statistics.median(turn[name] for turn in turns[1:]), "jobs/s")
        for name in turns[0]
    }
    for kind in loops if torch else ():
        name = f"run, 256 tasks, a portal under {kind}"
        report.add(f"{name} / PyTorch", rates[name] / rates[TORCH], "x", 1)
