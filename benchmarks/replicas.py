"""What a process boundary costs, and how quickly it ends a kernel or gets over a fault."""

import contextlib
import gc
import importlib.util
import logging
import multiprocessing
import os
import random
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import trio

from trio_gpu import LostReplicaError, open_batcher, open_replicas

from .harness import MIB, check, peer, take_turns

now = time.perf_counter
BATCH, TOKENS, CLIENTS, PYTHON_SECONDS = 128, 32, 384, 20e-6
KILL_AFTER = 0.1


def echo(value):
    return value


def echoing(device):
    return echo


async def beside_a_process_pool(device, report, quick):
    """Each has one worker. The pool is used from a plain thread, which spares it an event loop."""

    def is_right(result, value):
        return np.array_equal(result[::4099], value[::4099]) if value is large else result == value

    async def ours(value, count, at_once):
        async def client():
            for _ in range(count // at_once):
                check(is_right(await replicas.call(value), value), "a replica's echo")

        start = now()
        async with trio.open_nursery() as nursery:
            for _ in range(at_once):
                nursery.start_soon(client)
        return count / (now() - start)

    async def theirs(value, count, at_once):
        start = now()
        futures = [pool.submit(echo, value) for _ in range(at_once)]
        for number in range(count):
            check(is_right(futures.pop(0).result(), value), "a pool's echo")
            if number + at_once < count:
                futures.append(pool.submit(echo, value))
        return count / (now() - start)

    large = np.random.default_rng(0).random(MIB)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        async with open_replicas(echoing, devices=[device]) as replicas:
            check(np.array_equal(await replicas.call(large), large), "a replica's echo")
            for kind, value, count, target in (
                ("a trivial call", 7, 40 if quick else 2000, 1.5),
                ("8 MiB each way", large, 4 if quick else 24, 2),
            ):
                for at_once in (1, 4):
                    ways = {"replicas": ours, "ProcessPoolExecutor": theirs}
                    ways = {way: partial(fn, value, count, at_once) for way, fn in ways.items()}
                    rates = await take_turns(ways, 1 if quick else 5)
                    name = f"{kind}, {at_once} at once"
                    for way, rate in rates.items():
                        report.add(f"{name}, {way}", rate, "calls/s")
                    ratio = rates["replicas"] / rates["ProcessPoolExecutor"]
                    report.add(f"{name}, replicas / ProcessPoolExecutor", ratio, "x", target)


async def eager_minilm(gpu, report, models, quick):
    from . import minilm

    size, clients, each = (4, 12, 2) if quick else (BATCH, CLIENTS, 40)
    items = list(np.random.default_rng(0).integers(5, 30000, (clients, TOKENS)))

    async def blocking():
        start = now()
        for _ in range(each):
            answers = [embed(batch) for batch in batches]
        took = now() - start
        check(np.allclose(np.concatenate(answers), expected, atol=1e-3), "a blocking loop")
        return clients * each / took

    async def batched(async_fn, concurrency):
        answers = [None] * clients

        async def client(place):
            for _ in range(each):
                answers[place] = await batcher.submit(items[place])
                end = now() + PYTHON_SECONDS
                while now() < end:
                    pass

        async with open_batcher(async_fn, max_size=size, concurrency=concurrency) as batcher:
            start = now()
            async with trio.open_nursery() as nursery:
                for place in range(clients):
                    nursery.start_soon(client, place)
            took = now() - start
        check(np.allclose(answers, expected, atol=1e-3), "embeddings from the batcher")
        return clients * each / took

    with tempfile.TemporaryDirectory() as folder:
        minilm.save(folder, tiny=quick)
        embed = models.minilm(gpu.device, folder)
        batches = [items[start : start + size] for start in range(0, clients, size)]
        expected = np.concatenate([embed(batch) for batch in batches])
        async with open_replicas(models.minilm, folder, devices=[str(gpu.device)]) as replicas:
            ways = {
                "blocking loop": blocking,
                "run_sync": partial(batched, partial(gpu.run_sync, embed), 1),
                "one replica": partial(batched, replicas.call, replicas.capacity),
            }
            gc.freeze()
            try:
                rates = await take_turns(ways, 1 if quick else 3)
            finally:
                gc.unfreeze()
    for way, rate in rates.items():
        report.add(f"eager MiniLM, {way}", rate, "texts/s")
    for way, target in (("run_sync", None), ("one replica", 0.9)):
        ratio = rates[way] / rates["blocking loop"]
        report.add(f"eager MiniLM, {way} / blocking loop", ratio, "x", target)


async def until_the_next_answer(replicas, models):
    """From before the faulting call is made, so the time to notice the fault is included."""
    start = now()
    with contextlib.suppress(LostReplicaError):
        await replicas.call([models.ROWS])
        check(False, "a fault went unnoticed")
    check(await replicas.call([21]) == [42], "the answer after a fault")
    return now() - start


async def until_the_kernel_stops(replicas):
    """The kernel has stopped, at the latest, when its process is gone."""
    pid, _ = await replicas.call("who")
    with trio.move_on_after(0.2) as scope:
        await replicas.call("spin")
    start = now() + KILL_AFTER
    check(scope.cancelled_caught, "a kernel that was not to end")
    while os.path.exists(f"/proc/{pid}"):
        await trio.sleep(0.001)
    return now() - start


async def recovery(device, report, models, quick):
    async def median(measure_once):
        times = []
        for _ in range(1 if quick else 3):
            # A start has then had time to import, so the spare is ready.
            await trio.sleep(0 if quick else start_seconds)
            while replicas.statistics().starting:
                await trio.sleep(0.01)
            times.append(await measure_once())
        return 1e3 * statistics.median(times)

    async def beyond_setup():
        seconds = await until_the_next_answer(replicas, models)
        return seconds - (await replicas.call("who"))[1]

    start = now()
    async with open_replicas(models.lookup, devices=[device], kill_after=KILL_AFTER) as replicas:
        start_seconds = now() - start
        report.add("opening one replica that imports PyTorch", start_seconds, "s")
        name = "a fault to the next answer, one replica, beyond its setup"
        report.add(name, await median(beyond_setup), "ms", at_most=500)
        name = "kill_after running out until the kernel has stopped"
        report.add(name, await median(partial(until_the_kernel_stops, replicas)), "ms", at_most=300)
    async with open_replicas(models.lookup, devices=[device], per_device=2) as replicas:
        start_seconds = 0  # the other replica answers, so no spare is needed
        took = await median(partial(until_the_next_answer, replicas, models))
        report.add("a fault to the next answer, two replicas", took, "ms", at_most=250)


async def poisoned_requests(device, report, models, quick):
    """Each halving of a poisoned batch costs a replica, so this has small batches and many."""
    count, poisons, size, per_device = (200, 1, 2, 1) if quick else (100_000, 20, 8, 8)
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
    device = str(gpu.device)
    await beside_a_process_pool(device, report, quick)
    if missing := [
        name for name in ("torch", "transformers") if not importlib.util.find_spec(name)
    ]:
        report.skip("MiniLM and faults", f"needs {', '.join(missing)}")
        return
    if gpu.device.kind == "cuda" and not peer(gpu, report, "torch"):
        return
    from . import replica_models as models

    logging.getLogger("trio_gpu").setLevel(logging.ERROR)  # or each restart would be printed
    await eager_minilm(gpu, report, models, quick)
    await recovery(device, report, models, quick)
    await poisoned_requests(device, report, models, quick)
