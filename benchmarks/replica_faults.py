"""How quickly replicas end a kernel or get over a fault, and whether other requests survive."""

import contextlib
import logging
import os
import random
import statistics
import time

import trio

from trio_gpu import LostReplicaError, open_batcher, open_replicas

from .harness import check
from .replicas import load_models

now = time.perf_counter
KILL_AFTER = 0.1


async def until_all_are_ready(replicas):
    while replicas.statistics().starting:
        await trio.sleep(0.01)


async def until_the_next_answer(replicas, models):
    """From before the faulting call is made, so the time to notice the fault is included."""
    await until_all_are_ready(replicas)
    start = now()
    with contextlib.suppress(LostReplicaError):
        await replicas.call([models.ROWS])
        check(False, "a fault went unnoticed")
    check(await replicas.call([21]) == [42], "the answer after a fault")
    return now() - start


async def until_the_kernel_stops(replicas, pid):
    """The kernel has stopped, at the latest, when its process is gone."""
    with trio.move_on_after(0.2) as scope:
        await replicas.call("spin")
    start = now() + KILL_AFTER
    check(scope.cancelled_caught, "a kernel that was not to end")
    while os.path.exists(f"/proc/{pid}"):
        await trio.sleep(0.001)
    return now() - start


def milliseconds(times):
    return 1e3 * statistics.median(times)


async def with_one_replica(device, report, models, quick):
    restarts, beyond_setup, stops = [], [], []
    start = now()
    async with open_replicas(models.lookup, devices=[device], kill_after=KILL_AFTER) as replicas:
        opening = report.add("opening one replica that imports PyTorch", now() - start, "s")
        for turn in range(1 if quick else 3):
            # The spare needs time for its imports. The first has had most of it already.
            await trio.sleep(opening if turn else opening / 5)
            restarts.append(await until_the_next_answer(replicas, models))
            pid, setup_seconds = await replicas.call("who")
            beyond_setup.append(restarts[-1] - setup_seconds)
            stops.append(await until_the_kernel_stops(replicas, pid))
    name = "a fault to the next answer, one replica"
    report.add(name, milliseconds(restarts), "ms")
    report.add(f"{name}, beyond its setup", milliseconds(beyond_setup), "ms", at_most=500)
    name = "kill_after running out until the kernel has stopped"
    report.add(name, milliseconds(stops), "ms", at_most=300)


async def with_two_replicas(device, report, models, quick):
    async with open_replicas(models.lookup, devices=[device], per_device=2) as replicas:
        times = [await until_the_next_answer(replicas, models) for _ in range(1 if quick else 3)]
    report.add("a fault to the next answer, two replicas", milliseconds(times), "ms", at_most=250)


async def poisoned_requests(device, report, models, quick):
    """Each halving of a poisoned batch costs a replica, so this has small batches and many."""
    count, poisons, size, per_device = (200, 1, 2, 1) if quick else (100_000, 20, 4, 8)
    poisoned = set(random.Random(0).sample(range(count), poisons))
    numbers, failed = iter(range(count)), set()

    async def client():
        for number in numbers:
            try:
                answer = await batcher.submit(models.ROWS if number in poisoned else number)
            except RuntimeError:
                failed.add(number)
            else:
                check(answer == 2 * number and number not in poisoned, "a request's answer")

    async with (
        open_replicas(models.lookup, devices=[device], per_device=per_device) as replicas,
        open_batcher(
            replicas.call, max_size=size, concurrency=replicas.capacity, split_on_error=True
        ) as batcher,
    ):
        start = now()
        async with trio.open_nursery() as nursery:
            for _ in range(2 * size * replicas.capacity):
                nursery.start_soon(client)
        note = f"{replicas.statistics().restarts} restarts in {now() - start:.0f} s"
    name = f"innocent requests lost in {count:,}, with {poisons} poisoned"
    report.add(name, len(failed - poisoned), "", note=note, at_most=0)


async def measure(gpu, report, quick):
    if not (models := load_models(gpu, report, "torch")):
        return
    logger = logging.getLogger("trio_gpu")
    logger.disabled = True  # or each restart would be printed
    try:
        for part in (with_one_replica, with_two_replicas, poisoned_requests):
            await part(str(gpu.device), report, models, quick)
    finally:
        logger.disabled = False
