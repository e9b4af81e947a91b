"""What a batcher learns from its submitters: who comes back, and who leaves.

The clock is simulated, so nothing here depends on a machine's speed.
"""

import math
import random

import pytest
import trio

from benchmarks import overload
from trio_gpu import open_batcher


class Model:
    """Takes a second for a batch of any size."""

    def __init__(self):
        self.starts, self.batches = [], []

    async def __call__(self, items):
        self.starts.append(trio.current_time())
        self.batches.append(items)
        await trio.sleep(1)
        return items


async def after_some_rounds(rng):
    for _ in range(rng.randint(2, 6)):
        await trio.lowlevel.checkpoint()


async def after_a_moment(rng):
    await trio.sleep(rng.uniform(0.005, 0.03))


async def decode(batcher, lengths, pause=after_some_rounds):
    rng = random.Random(0)

    async def stream(length):
        await trio.sleep(rng.uniform(0, 2))
        for _ in range(length):
            await batcher.submit(0)
            await pause(rng)

    async with trio.open_nursery() as nursery:
        for length in lengths:
            nursery.start_soon(stream, length)


@pytest.mark.parametrize("pause", [after_some_rounds, after_a_moment])
@pytest.mark.parametrize(
    ("streams", "max_size", "concurrency"), [(2, 8, 1), (16, 64, 1), (20, 16, 1), (16, 64, 2)]
)
async def test_streams_do_not_take_turns(autojump_clock, pause, streams, max_size, concurrency):
    async with open_batcher(Model(), max_size=max_size, concurrency=concurrency) as batcher:
        await decode(batcher, [40] * streams, pause)
    # Taking turns would take 80 s. Who is left out of a full batch depends on Trio's random order.
    slack = 12 if streams > max_size else 7
    assert trio.current_time() < 1.03 * 40 * max(streams / max_size, 1) + slack


async def test_streams_that_end_are_not_awaited_for_long(autojump_clock):
    async with open_batcher(Model(), max_size=64) as batcher:
        await decode(batcher, range(20, 41), after_a_moment)
    assert trio.current_time() < 1.06 * 40 + 7


async def test_a_stream_may_use_a_new_task_for_each_step(autojump_clock):
    async def stream(start):
        await trio.sleep(start)
        for _ in range(40):
            async with trio.open_nursery() as step:
                step.start_soon(batcher.submit, 0)

    async with open_batcher(Model(), max_size=8) as batcher, trio.open_nursery() as nursery:
        for start in 0, 0.3, 1.5:
            nursery.start_soon(stream, start)
    assert batcher.statistics().batches <= 46


async def test_streams_still_keep_each_of_two_batches_busy(autojump_clock):
    async with open_batcher(model := Model(), max_size=64, concurrency=2) as batcher:
        await decode(batcher, [30] * 16, after_a_moment)
    assert max(map(len, model.batches[20:])) <= 10


async def test_a_lone_item_waits_for_no_company_even_after_streams(autojump_clock):
    async with open_batcher(Model(), max_size=64) as batcher:
        await decode(batcher, [20] * 8, after_a_moment)
        await trio.sleep(0.1)
        for _ in range(10):
            start = trio.current_time()
            await batcher.submit(0)
            assert trio.current_time() == start + 1


async def test_waiting_for_streams_risks_no_deadline(autojump_clock):
    model = Model()
    async with open_batcher(model, max_size=64) as batcher, trio.open_nursery() as nursery:
        nursery.start_soon(decode, batcher, [50] * 4, lambda rng: trio.sleep(0.2))
        await trio.sleep(40)
        await batcher.submit(1)
        await trio.sleep(0.5)
        with trio.fail_at(model.starts[-1] + 2.15):
            await batcher.submit(2)
    assert [0, 0, 0, 0, 1] in map(sorted, model.batches)


@pytest.mark.parametrize("concurrency", [1, 2])
@pytest.mark.parametrize(
    "gap",
    [lambda rng: rng.expovariate(1), lambda rng: rng.expovariate(5), lambda rng: 1.05],
    ids=["random", "frequent", "in step with the batches"],
)
async def test_independent_requests_are_not_delayed(autojump_clock, gap, concurrency):
    rng, model = random.Random(0), Model()
    async with (
        open_batcher(model, max_size=64, concurrency=concurrency) as batcher,
        trio.open_nursery() as nursery,
    ):
        for _ in range(150):
            await trio.sleep(gap(rng))
            for _ in range(rng.randint(1, 4)):
                nursery.start_soon(batcher.submit, trio.current_time())
    free = [0] * concurrency + [start + 1 for start in model.starts]
    assert model.starts == [max(min(b), at) for b, at in zip(model.batches, free, strict=False)]


@pytest.mark.parametrize(
    ("name", "load"),
    [
        ("equal deadlines", 1.2),
        ("mixed deadlines", 4),
        ("one in 20 with no deadline", 10),
        ("deadlines shorter than a full batch", 2),
        ("one in 10 hangs up at random", 2),
    ],
)
def test_timeouts_that_cannot_be_seen_do_not_stop_the_answers(name, load):
    outcome = overload.play(overload.UNSEEN[name], load, 6 / load)
    assert outcome.share >= 0.85
    assert outcome.longest_wait < 1.5


@pytest.mark.parametrize("seen", [True, False])
def test_small_batches_are_not_blamed_for_their_wait_behind_a_full_one(seen):
    """Only small ones can be on time here, and their fixed cost takes much of the capacity."""
    scene = overload.Scene(lambda rng: 0.04, 0.05, 63, jitter=0.1, sent_ahead=1, seen=seen)
    assert overload.play(scene, 2, 2).share >= 0.45


async def offer(batcher, items, gap, patience):
    async def request(item):
        with trio.CancelScope() as scope:
            if patience(item) < math.inf:
                nursery.start_soon(overload.cancel_after, patience(item), scope)
            await batcher.submit(item)

    async with trio.open_nursery() as nursery:
        for item in items:
            nursery.start_soon(request, item)
            await trio.sleep(gap)


@pytest.mark.parametrize(("count", "gap"), [(1, 30), (40, 1)], ids=["idle", "lightly loaded"])
async def test_the_order_of_arrival_comes_back_after_an_overload(autojump_clock, count, gap):
    async with open_batcher(model := Model(), max_size=1) as batcher:
        await offer(batcher, range(60), 1 / 3, lambda item: 5)
        assert batcher.statistics().answered >= 18
        await offer(batcher, range(count), gap, lambda item: 5)
        await offer(batcher, range(4), 0.1, lambda item: 5)
    assert model.batches[-4:] == [[0], [1], [2], [3]]


async def test_a_few_who_hang_up_do_not_change_the_order(autojump_clock):
    async with open_batcher(model := Model(), max_size=8) as batcher:
        await offer(batcher, range(300), 0.1, lambda item: math.inf if item % 30 else 3)
    served = [item for batch in model.batches for item in batch]
    assert served == sorted(served)
    assert batcher.statistics().abandoned > 4
