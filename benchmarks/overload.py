"""A batcher under more load than its model can take, on a simulated clock.

The model only sleeps, so the figures do not depend on the machine's speed, and need no GPU.
`python -m benchmarks.overload` prints them.
"""

import itertools
import math
import multiprocessing
import os
import random
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

import trio
import trio.testing

import trio_gpu

from .harness import Report, check

#: A full batch takes this many seconds, and holds this many items of the mean weight.
FULL, ITEMS = 0.1, 16
LOADS, UNSEEN_LOADS = (1.2, 3, 10), (2, 4, 10)


class Scene(NamedTuple):
    #: Draws a request's patience, in seconds.
    patience: Callable[[random.Random], float] = lambda rng: 1.0
    #: The share of a full batch's time that even an empty one takes.
    fixed: float = 1.0
    #: Items weigh from 1 to this.
    heaviest: int = 1
    #: Requests come in clumps of this many, at random times.
    clump: int = 1
    #: The standard deviation of the logarithm of a batch's time.
    jitter: float = 0.0
    first_batch: float = 0.0
    #: How many batches the model runs at once, and how many more wait there, as at a replica.
    concurrency: int = 1
    sent_ahead: int = 0
    #: `max_size` is this many times what a full batch holds.
    excess: int = 1
    #: Whether the timeouts are Trio's, or hidden from the batcher, as `asyncio.timeout` is.
    seen: bool = True


def mixed(rng):
    return rng.choice((0.25, 1.0, 3.0))


SCENES = {
    "equal deadlines": Scene(),
    "mixed deadlines": Scene(mixed),
    "deadlines from 0.05 to 2 s": Scene(lambda rng: rng.uniform(0.05, 2)),
    "one in 20 with no deadline": Scene(lambda rng: 1.0 if rng.random() < 0.95 else math.inf),
    "bursts of 32": Scene(clump=32),
    "time grows with size": Scene(mixed, fixed=0.2),
    "time grows with weight": Scene(mixed, fixed=0.2, heaviest=63),
    "deadlines shorter than a full batch": Scene(lambda rng: 0.08, fixed=0.0),
    "a max_size far too large": Scene(
        lambda rng: 0.3, fixed=0.0, heaviest=63, jitter=0.05, excess=32
    ),
    "uneven batch times": Scene(jitter=0.3),
    "a first batch of 3 s": Scene(mixed, first_batch=3.0),
    "two batches at once": Scene(mixed, concurrency=2),
    "short deadlines, and a batch sent ahead": Scene(
        lambda rng: 0.08, fixed=0.0, heaviest=63, jitter=0.05, sent_ahead=1
    ),
}
UNSEEN = {name: scene._replace(seen=False) for name, scene in SCENES.items()} | {
    "one in 10 hangs up at random": Scene(
        lambda rng: 1.0 if rng.random() < 0.9 else rng.expovariate(2), seen=False
    ),
}


class Outcome(NamedTuple):
    #: The weight that was answered on time, as a share of what full batches would have held.
    share: float
    #: The longest wait of an item with no deadline.
    longest_wait: float


async def cancel_after(seconds, scope):
    await trio.sleep(seconds)
    scope.cancel()


async def _play(scene, load, seconds, seed):
    rng, model_rng = random.Random(seed), random.Random(seed + 1)
    full_weight = ITEMS * (1 + scene.heaviest) // 2
    # The count begins once the model is up, and the queue has had time to fill.
    begin = scene.first_batch + 3
    end, batches = begin + seconds, itertools.count()
    answered, waits, slowness = [], [0.0], []
    places = trio.Semaphore(scene.concurrency)

    async def model(items):
        fill = sum(weight for _, weight in items) / full_weight
        factor = model_rng.lognormvariate(0, scene.jitter)
        took = FULL * (scene.fixed + (1 - scene.fixed) * fill) * factor
        async with places:
            await trio.sleep(max(took, 0 if next(batches) else scene.first_batch))
        if begin < trio.current_time() <= end:
            slowness.append(factor)
        return [number for number, _ in items]

    async def request(number, weight, patience):
        start = trio.current_time()
        with trio.move_on_after(patience if scene.seen else math.inf) as scope:
            if not scene.seen and patience < math.inf:
                nursery.start_soon(cancel_after, patience, scope)
            check(await batcher.submit((number, weight)) == number, "an item's own answer")
            if begin < trio.current_time() <= end:
                answered.append(weight)
            if patience == math.inf:
                waits.append(trio.current_time() - start)

    rate = load * scene.concurrency * ITEMS / FULL
    async with (
        trio_gpu.open_batcher(
            model,
            max_size=full_weight * scene.excess,
            concurrency=scene.concurrency + scene.sent_ahead,
            weight=lambda item: item[1],
        ) as batcher,
        trio.open_nursery() as nursery,
    ):
        # Given their number, random arrivals are uniform. So the load is exactly as stated.
        times = sorted(rng.uniform(0, end) for _ in range(round(rate * end / scene.clump)))
        numbers = itertools.count()
        for time in times:
            await trio.sleep_until(time)
            for number in itertools.islice(numbers, scene.clump):
                weight = rng.randint(1, scene.heaviest)
                nursery.start_soon(request, number, weight, scene.patience(rng))
    full_batches = scene.concurrency * seconds / (FULL * sum(slowness) / len(slowness))
    return Outcome(sum(answered) / (full_batches * full_weight), max(waits))


def play(scene, load, seconds, seed=0):
    """This is a Trio run of its own, so call it from a thread that has none."""
    clock = trio.testing.MockClock(autojump_threshold=0)
    return trio.run(_play, scene, load, seconds, seed, clock=clock)


def percent_on_time(name, seen, load, quick):
    return 100 * play((SCENES if seen else UNSEEN)[name], load, 1 if quick else 24 / load).share


async def measure(gpu, report, quick):
    # Since the clock is simulated, plays that run at once cannot disturb each other.
    cores, spawn = len(os.sched_getaffinity(0)), multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1 if quick else cores, spawn) as pool:
        plays = {
            (name, seen): {
                load: pool.submit(percent_on_time, name, seen, load, quick) for load in loads
            }
            for scenes, seen, loads in ((SCENES, True, LOADS), (UNSEEN, False, UNSEEN_LOADS))
            for name in list(scenes)[: 1 if quick else None]
        }
    for (name, seen), futures in plays.items():
        shares = {load: future.result() for load, future in futures.items()}
        note = ", ".join(f"{share:.0f}% at {load}x" for load, share in shares.items())
        label = name if seen else f"unseen: {name}"
        report.add(label, min(shares.values()), "%", 90 if seen else 80, note)


if __name__ == "__main__":
    trio.run(measure, None, Report(), False)
