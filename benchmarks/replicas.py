"""What a process boundary costs a call, and what it gains a model that is bound by Python."""

import importlib.util
import multiprocessing
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import trio

from trio_gpu import open_batcher, open_replicas

from .harness import MIB, check, peer, take_turns, together

now = time.perf_counter
BATCH, TOKENS, CLIENTS, PYTHON_SECONDS = 128, 32, 384, 20e-6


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
                ("8 MiB each way", large, 4 if quick else 12, 2),
            ):
                for at_once in (1, 4):
                    ways = {"replicas": ours, "ProcessPoolExecutor": theirs}
                    ways = {way: partial(fn, value, count, at_once) for way, fn in ways.items()}
                    rates = await take_turns(ways, 1 if quick else 3)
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
            await together(client, clients)
            took = now() - start
        check(np.allclose(answers, expected, atol=1e-3), "embeddings from the batcher")
        return clients * each / took

    async def look_up(batch):
        """With no model at all, this shows the most that the loop can do."""
        return [known[id(item)] for item in batch]

    with tempfile.TemporaryDirectory() as folder:
        minilm.save(folder, tiny=quick)
        embed = models.minilm(gpu.device, folder)
        batches = [items[start : start + size] for start in range(0, clients, size)]
        expected = np.concatenate([embed(batch) for batch in batches])
        known = dict(zip(map(id, items), expected, strict=True))
        async with open_replicas(models.minilm, folder, devices=[str(gpu.device)]) as replicas:
            ways = {
                "blocking loop": blocking,
                "run_sync": partial(batched, partial(gpu.run_sync, embed), 1),
                "one replica": partial(batched, replicas.call, replicas.capacity),
                "the requests' Python alone": partial(batched, look_up, replicas.capacity),
            }
            rates = await take_turns(ways, 1 if quick else 3)
    for way, rate in rates.items():
        report.add(f"eager MiniLM, {way}", rate, "texts/s")
    for way, target in (("run_sync", None), ("one replica", 0.9)):
        ratio = rates[way] / rates["blocking loop"]
        report.add(f"eager MiniLM, {way} / blocking loop", ratio, "x", target)


def load_models(gpu, report, *needs):
    """Or None, after saying why not."""
    if missing := [name for name in needs if not importlib.util.find_spec(name)]:
        report.skip("models in replicas", f"needs {', '.join(missing)}")
        return None
    if gpu.device.kind == "cuda" and not peer(gpu, report, "torch"):
        return None
    return importlib.import_module(".replica_models", __package__)


async def measure(gpu, report, quick):
    await beside_a_process_pool(str(gpu.device), report, quick)
    if models := load_models(gpu, report, "torch", "transformers"):
        await eager_minilm(gpu, report, models, quick)
