"""Very many tasks, and very many jobs. Each is run in a new process, to see its memory alone."""

import gc
import json
import math
import random
import resource
import sys
import time
from functools import partial

import numpy as np
import trio

import trio_gpu

from .harness import check, device_name, take_turns, together
from .kernels import increment


def resident_bytes():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize()


def check_job(values, number):
    check(values.tobytes() == np.int32(number + 1).tobytes() * 1024, f"job {number}")


async def job(gpu, number):
    values = np.full(1024, number, np.int32)
    if number % 4:
        await gpu.run(increment, values, grid=4, block=256)
    else:
        x = await gpu.to_device(values)
        await gpu.launch(increment, x, grid=4, block=256)
        values = await gpu.to_host(x)
    check_job(values, number)


async def job_without_gpu(gpu, number):
    """What so many tasks and arrays cost Trio and Python alone."""
    values = np.full(1024, number, np.int32)
    await trio.lowlevel.checkpoint()
    values += 1
    await trio.lowlevel.checkpoint()
    check_job(values, number)


async def crowd(gpu, tasks, job=job):
    before, start = resident_bytes(), time.perf_counter()
    peak = before

    async def task(number):
        nonlocal peak
        await job(gpu, number)
        if not number % 200:
            peak = max(peak, resident_bytes())

    await together(task, tasks)
    return {"us": (time.perf_counter() - start) / tasks * 1e6, "bytes": (peak - before) / tasks}


async def soak(gpu, jobs):
    """A tenth of the jobs are cancelled, a random number of scheduler rounds after they start."""
    numbers, dice = iter(range(jobs)), random.Random(1)
    doomed, memory, cancelled = [], [], 0

    async def executioner():
        while True:
            await trio.lowlevel.checkpoint()
            victims, doomed[:] = doomed[:], []
            for scope in victims:
                if dice.random() < 0.7:
                    scope.cancel()
                else:
                    doomed.append(scope)

    async def worker():
        nonlocal cancelled
        for number in numbers:
            if not (number + 1) % (jobs // 10):
                memory.append(resident_bytes())
            if dice.random() >= 0.1:
                await job(gpu, number)
                continue
            with trio.CancelScope() as scope:
                doomed.append(scope)
                await job(gpu, number)
            cancelled += scope.cancelled_caught

    async with trio.open_nursery() as outer:
        outer.start_soon(executioner)
        async with trio.open_nursery() as nursery:
            for _ in range(256):
                nursery.start_soon(worker)
        outer.cancel_scope.cancel()
    await gpu.synchronize()
    left = gpu.statistics()
    check(left.device_bytes == left.pinned_bytes == 0, f"memory left in use: {left}")
    return {"cancelled": cancelled, "growth": max(memory) - memory[0], "resident": memory[0]}


async def forks(gpu, most):
    """CPU time for a job, with a fork for each, where the memory has room for only a few."""

    async def on_a_fork(number):
        async with gpu.fork() as fork:
            await job(fork, number)

    async def each_costs(count):
        start = time.process_time()
        await together(on_a_fork, count)
        gc.collect()  # or the next turn would pay for the garbage of this one
        return (time.process_time() - start) / count * 1e6

    ways = {"few": partial(each_costs, most // 10), "many": partial(each_costs, most)}
    return list((await take_turns(ways, 5)).values())


async def child(device, name, count):
    limit = 16 * 4096 if name == "forks" else None
    async with trio_gpu.open_gpu_executor(device, memory_limit=limit) as gpu:
        await job(gpu, 0)
        plain = partial(crowd, job=job_without_gpu)
        loads = {"crowd": crowd, "plain": plain, "forks": forks, "soak": soak}
        print(json.dumps(await loads[name](gpu, int(count))))


async def in_child(gpu, name, count):
    device = device_name(gpu)
    command = [sys.executable, "-m", __name__, device, name, str(count)]
    return json.loads((await trio.run_process(command, capture_stdout=True)).stdout)


async def measure(gpu, report, quick):
    few, many = (200, 2000) if quick else (10_000, 100_000)
    results = [await in_child(gpu, "crowd", tasks) for tasks in (few, many)]
    for tasks, result in zip((few, many), results, strict=True):
        report.add(f"{tasks:,} tasks at once, time per task", result["us"], "us")
        report.add(f"{tasks:,} tasks at once, memory per task", result["bytes"] / 1024, "KiB")
    for what, key, bound in (("time", "us", 1.25), ("memory", "bytes", 1.5)):
        ratio = results[1][key] / results[0][key] if results[0][key] else math.inf
        report.add(f"{what} per task, {many:,} tasks / {few:,}", ratio, "x", at_most=bound)
    plain = [(await in_child(gpu, "plain", tasks))["us"] for tasks in (few, many)]
    report.add(f"time per task, {many:,} tasks / {few:,}, Trio alone", plain[1] / plain[0], "x")

    most = 100 if quick else 4000
    costs = await in_child(gpu, "forks", most)
    for count, cost in zip((most // 10, most), costs, strict=True):
        report.add(f"{count:,} forks under a memory_limit, CPU per job", cost, "us")
    name = f"CPU per job, {most:,} forks / {most // 10:,}"
    report.add(name, costs[1] / costs[0], "x", at_most=1.5)

    jobs = 2000 if quick else 1_000_000
    result = await in_child(gpu, "soak", jobs)
    report.add(f"{jobs:,} jobs, each result checked: cancelled", result["cancelled"], "jobs")
    report.add("resident memory after the first tenth", result["resident"] / 2**20, "MiB")
    report.add("its growth over the other nine", result["growth"] / 2**20, "MiB", at_most=8)


if __name__ == "__main__":
    trio.run(child, *sys.argv[1:])
