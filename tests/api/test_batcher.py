"""`open_batcher`."""

import dataclasses
import math
import random
import sys
import weakref
from collections import UserDict

import numpy as np
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from benchmarks import overload
from trio_gpu import BatcherStatistics, OverloadedError, open_batcher


class Doubler:
    def __init__(self):
        self.batches, self.results = [], {}

    async def __call__(self, items):
        self.batches.append((trio.current_time(), sorted(items)))
        await trio.sleep(1)
        if 13 in items:
            raise KeyError("unlucky")
        return [ValueError(item) if item < 0 else 2 * item for item in items if item != 99]

    async def submit(self, batcher, item, at=0, deadline=math.inf):
        await trio.sleep_until(at)
        try:
            with trio.move_on_at(deadline):
                self.results[item] = await batcher.submit(item)
        except Exception as error:
            self.results[item] = error


async def drive(arrivals, deadlines=(), **options):
    doubler = Doubler()
    async with open_batcher(doubler, **options) as batcher, trio.open_nursery() as nursery:
        for item, at in arrivals.items():
            nursery.start_soon(
                doubler.submit, batcher, item, at, dict(deadlines).get(item, math.inf)
            )
    return doubler


async def test_items_gather_while_a_batch_runs(autojump_clock):
    doubler = await drive({1: 0, 2: 0, 3: 0.1, 4: 0.2, 5: 0.3, 6: 0.4}, max_size=3)
    assert doubler.batches == [(0, [1, 2]), (1, [3, 4, 5]), (2, [6])]
    assert doubler.results == {item: 2 * item for item in range(1, 7)}


async def test_an_idle_batcher_waits_for_max_delay_or_a_full_batch(autojump_clock):
    doubler = await drive({1: 0, 2: 4, 3: 10, 4: 11, 5: 12}, max_size=3, max_delay=5)
    assert doubler.batches == [(5, [1, 2]), (12, [3, 4, 5])]


async def test_failures_reach_only_their_own_submitters(autojump_clock):
    results = (await drive({-1: 0, 1: 0, 13: 5, 14: 5, 99: 9, 2: 9, 3: 20}, max_size=9)).results
    assert (type(results[-1]), results[1], results[3]) == (ValueError, 2, 6)
    assert {type(results[item]) for item in (13, 14, 99, 2)} == {RuntimeError}
    assert results[13] is not results[14]
    assert isinstance(results[14].__cause__, KeyError)
    assert "1 results for 2 items" in str(results[2])


async def test_cancelled_items(autojump_clock):
    doubler = Doubler()
    async with open_batcher(doubler, max_size=9) as batcher:
        for item in (1, 2):  # the first is in its batch by then, and the second is not
            with trio.move_on_after(0.25):
                await batcher.submit(item)
        assert trio.current_time() == 0.5
        assert await batcher.submit(3) == 6
    assert doubler.batches == [(0, [1]), (1, [3])]


@pytest.mark.parametrize("error", [None, KeyError()])
async def test_leaving_finishes_what_was_submitted(autojump_clock, error):
    doubler, raised = Doubler(), None
    async with trio.open_nursery() as nursery:
        try:
            async with open_batcher(doubler, max_size=2, max_delay=99) as batcher:
                for item in range(5):
                    nursery.start_soon(doubler.submit, batcher, item)
                await wait_all_tasks_blocked()
                if error:
                    raise error
        except KeyError as caught:
            raised = caught
    assert (raised, trio.current_time()) == (error, 3)
    assert doubler.results == {item: 2 * item for item in range(5)}
    with pytest.raises(trio.ClosedResourceError):
        await batcher.submit(1)


@pytest.mark.parametrize("concurrency", [1, 2])
async def test_a_cancelled_block_fails_its_submitters(autojump_clock, concurrency):
    doubler = Doubler()
    async with trio.open_nursery() as nursery:
        with trio.move_on_after(0.5):
            async with open_batcher(doubler, max_size=1, concurrency=concurrency) as batcher:
                for item in range(3):
                    nursery.start_soon(doubler.submit, batcher, item)
                await wait_all_tasks_blocked()
    assert [type(result) for result in doubler.results.values()] == [trio.ClosedResourceError] * 3
    assert batcher.statistics() == BatcherStatistics(0, 0, concurrency, 0, 3, 0)


@pytest.mark.parametrize(
    ("error", "name", "value"),
    [
        (ValueError, "max_size", 0),
        (TypeError, "max_size", 1.5),
        (ValueError, "max_delay", -1),
        (ValueError, "max_delay", math.nan),
        (ValueError, "max_pending", 0),
        (TypeError, "max_pending", 2.5),
        (ValueError, "concurrency", 0),
        (TypeError, "concurrency", None),
        (TypeError, "weight", 3),
        (TypeError, "on_batch", 3),
        (TypeError, "on_batch", trio.sleep),
    ],
)
def test_bad_options(error, name, value):
    with pytest.raises(error, match=name):
        open_batcher(Doubler(), **{"max_size": 1, name: value})


async def echo(items):
    return items


async def answer_with(results):
    async def model(items):
        return results

    async with open_batcher(model, max_size=1) as batcher:
        return await batcher.submit(0)


@pytest.mark.parametrize(
    "results",
    [{"a": 1}, UserDict(a=1), "a", {"a"}, frozenset("a"), b"a", bytearray(1), memoryview(b"a")],
)
async def test_what_only_has_the_right_length_is_no_list_of_results(results):
    with pytest.raises(RuntimeError, match=f"returned a {type(results).__name__}: return a list"):
        await answer_with(results)


@pytest.mark.parametrize("result", [None, 7, 0.5, np.float32(0.5)])
async def test_nor_is_one_result_by_itself(result):
    with pytest.raises(RuntimeError, match="return a list with a result for each item"):
        await answer_with(result)


async def test_nor_is_a_table():
    with pytest.raises(RuntimeError, match="DataFrame"):
        await answer_with(pytest.importorskip("pandas").DataFrame({"score": [7]}))


async def test_results_may_be_anything_that_gives_them_in_order():
    for results in (7,), np.array([7]), iter([7]), {0: 7}.values(), {7: 0}.keys(), range(7, 8):
        assert await answer_with(results) == 7


async def test_another_threads_loop_is_refused():
    async with open_batcher(echo, max_size=1) as batcher:
        with pytest.raises(RuntimeError, match="another thread"):
            await trio.to_thread.run_sync(trio.run, batcher.submit, 1)
        assert await trio.to_thread.run_sync(trio.from_thread.run, batcher.submit, 2) == 2


async def test_an_item_that_would_be_late_gives_way(autojump_clock):
    doubler = await drive({1: 0, 2: 0.1, 3: 0.2, 4: 0.3}, {2: 1.9, 3: 2.5, 4: 9}, max_size=1)
    assert doubler.batches == [(0, [1]), (1, [3]), (2, [4])]


async def test_items_that_have_the_time_go_in_order_of_arrival(autojump_clock):
    doubler = await drive({1: 0, 2: 0.1, 3: 0.2, 4: 0.3}, {2: 99, 4: 5}, max_size=1)
    assert [items for _, items in doubler.batches] == [[1], [2], [3], [4]]


async def test_an_item_that_seems_late_still_gets_room_that_is_left(autojump_clock):
    doubler = await drive({1: 0, 2: 0.1, 3: 0.2, 4: 0.3}, {2: 1.9, 3: 2.01}, max_size=2)
    assert doubler.batches[1] == (1, [3, 4])
    assert doubler.results[3] == 6


async def test_one_slow_batch_does_not_stop_the_later_ones(autojump_clock):
    async def model(items):
        await trio.sleep(items[0])
        return items

    async with open_batcher(model, max_size=1) as batcher:
        for seconds in 60, 0.1, 0.1, 60, 0.1:
            with trio.fail_after(seconds + 0.01):
                await batcher.submit(seconds)


async def test_a_deadline_that_is_put_off_starves_no_one(autojump_clock):
    async def patient():
        await trio.sleep(0.5)
        with scope:
            assert await batcher.submit(0) == 0
        assert trio.current_time() <= 5

    doubler, scope = Doubler(), trio.CancelScope(deadline=1.5)
    async with open_batcher(doubler, max_size=1) as batcher, trio.open_nursery() as nursery:
        nursery.start_soon(patient)
        for item in range(20, 40):
            nursery.start_soon(doubler.submit, batcher, item, 0 if item == 20 else 0.6)
        await trio.sleep(1.2)
        scope.deadline = math.inf


async def test_gathering_leaves_an_item_time_for_its_batch(autojump_clock):
    doubler = await drive({1: 0, 2: 20, 3: 21}, {3: 24}, max_size=9, max_delay=10)
    assert doubler.results == {1: 2, 2: 4, 3: 6}
    assert doubler.batches[1][1] == [2, 3]


@pytest.mark.parametrize("name", overload.SCENES)
def test_overload_does_not_stop_the_answers(name):
    # The clock is simulated, so this depends on no machine's speed.
    for load, seconds in (1.2, 10), (4, 2):
        outcome = overload.play(overload.SCENES[name], load, seconds)
        assert outcome.share >= 0.9
        assert outcome.longest_wait < 1.5


async def test_max_pending_counts_only_those_that_wait(autojump_clock):
    arrivals = {1: 0, 2: 0.1, 3: 0.2, 4: 0.3, 5: 0.6, 6: 0.7, 7: 1.1}
    doubler = await drive(arrivals, {3: 0.5}, max_size=9, max_pending=2)
    assert doubler.batches == [(0, [1]), (1, [2, 5]), (2, [7])]
    assert [type(doubler.results[item]) for item in (4, 6)] == [OverloadedError] * 2


async def test_a_batch_does_not_wait_for_items_that_would_be_refused(autojump_clock):
    doubler = await drive({1: 0, 2: 1}, max_size=9, max_delay=99, max_pending=2)
    assert doubler.batches == [(1, [1, 2])]


async def test_a_caller_that_retries_at_once_lets_the_batches_run():
    async def insist():
        for _ in range(100):
            try:
                return await batcher.submit(0)
            except OverloadedError:
                pass
        pytest.fail("no batch ran in between")

    async with (
        open_batcher(echo, max_size=1, max_pending=1) as batcher,
        trio.open_nursery() as nursery,
    ):
        for _ in range(3):
            nursery.start_soon(insist)
    assert batcher.statistics().refused > 0


async def test_concurrency(autojump_clock):
    arrivals = {1: 0, 2: 0.25, 3: 0.5, 4: 0.6, 5: 0.7, 6: 9}
    doubler = await drive(arrivals, max_size=2, concurrency=2)
    assert doubler.batches == [(0, [1]), (0.25, [2]), (1, [3, 4]), (1.25, [5]), (9, [6])]


async def test_a_second_batch_gathers_for_max_delay_too(autojump_clock):
    arrivals = {1: 0, 2: 0.375, 3: 0.5}
    doubler = await drive(arrivals, max_size=9, max_delay=0.25, concurrency=2)
    assert doubler.batches == [(0.25, [1]), (0.625, [2, 3])]


async def test_each_burst_uses_all_the_concurrency_that_it_can(autojump_clock):
    arrivals = {item: item // 100 for item in (*range(5), *range(900, 905))}
    doubler = await drive(arrivals, max_size=1, concurrency=10**9)
    assert [time for time, _ in doubler.batches] == [0] * 5 + [9] * 5


@pytest.mark.parametrize("weight", [abs, np.uint8, float])
async def test_weights(autojump_clock, weight):
    arrivals = {item: place / 10 for place, item in enumerate((1, 150, 50, 140, 130, 255, 0, 5))}
    doubler = await drive(arrivals, max_size=200, weight=weight)
    assert [items for _, items in doubler.batches] == [[1], [50, 150], [140], [130], [255], [0, 5]]


async def test_enough_weight_ends_the_gathering(autojump_clock):
    doubler = await drive({4: 0, 6: 1, 10**30: 5}, max_size=10, max_delay=99, weight=abs)
    assert doubler.batches == [(1, [4, 6]), (5, [10**30])]


async def test_a_bad_weight_is_its_submitters_error_alone(autojump_clock):
    weights = {1: lambda: 1, 2: lambda: -1, 3: lambda: math.nan, 4: lambda: math.inf}
    weights |= {5: lambda: "1", 6: lambda: None, 7: lambda: echo([]), 8: lambda: 1 / 0}
    doubler = await drive(dict.fromkeys(weights, 0), max_size=9, weight=lambda i: weights[i]())
    kinds = [type(doubler.results[item]) for item in weights]
    assert kinds == [int, *[ValueError] * 3, *[TypeError] * 3, ZeroDivisionError]
    assert all("weight" in str(doubler.results[item]) for item in range(2, 8))
    assert doubler.batches == [(0, [1])]


async def test_statistics(autojump_clock):
    doubler = Doubler()
    async with (
        open_batcher(doubler, max_size=9, max_pending=3) as batcher,
        trio.open_nursery() as nursery,
    ):
        for request in (-1, 0), (2, 0, 0.5), (3, 0.1, 0.5), (4, 0.1), (5, 0.1), (6, 0.2):
            nursery.start_soon(doubler.submit, batcher, *request)
        await trio.sleep(0.25)
        assert batcher.statistics() == BatcherStatistics(
            pending=3, running=2, batches=1, answered=0, abandoned=0, refused=1
        )
    assert batcher.statistics() == BatcherStatistics(
        pending=0, running=0, batches=2, answered=3, abandoned=2, refused=1, failed=1
    )
    with pytest.raises(dataclasses.FrozenInstanceError):
        batcher.statistics().pending = 1


async def test_an_item_is_not_kept_after_its_submitter_has_left(autojump_clock):
    async def model(items):
        await trio.sleep(1)
        return [0] * len(items)

    async def request(at, deadline):
        await trio.sleep_until(at)
        items.append(weakref.ref(item := np.zeros(1)))
        with trio.move_on_at(deadline):
            await batcher.submit(item)

    items = []
    async with open_batcher(model, max_size=1) as batcher:
        async with trio.open_nursery() as nursery:
            for times in (0, 9), (0.1, 1.5), (0.2, 1.6), (0.3, 9):
                nursery.start_soon(request, *times)
        await wait_all_tasks_blocked()
        assert [item() for item in items] == [None] * 4


@pytest.mark.parametrize("deadline", [math.inf, 5])
async def test_the_cost_of_an_item_does_not_grow_with_the_queue(autojump_clock, deadline):
    async def lines_for_each(count):
        def trace(frame, event, argument):
            nonlocal lines
            lines += 1
            return trace if "batch" in frame.f_code.co_filename else None

        lines, before, now = 0, sys.gettrace(), trio.current_time()
        items = range(100, 100 + count)
        sys.settrace(trace)
        try:
            deadlines = dict.fromkeys(items, now + deadline)
            await drive(dict.fromkeys(items, now), deadlines, max_size=8, weight=bool)
        finally:
            sys.settrace(before)
        return lines / count

    assert await lines_for_each(1000) < 1.2 * await lines_for_each(100)


@pytest.mark.parametrize("seed", range(20))
async def test_random_traffic(autojump_clock, seed):
    rng, seen, ends = random.Random(seed), [], []
    max_size, concurrency = rng.choice((1, 4, 20)), rng.choice((1, 2, 5))
    places = trio.Semaphore(concurrency)

    async def model(items):
        assert len(items) == 1 or (items and sum(weight for _, weight in items) <= max_size)
        seen.extend(items)
        places.acquire_nowait()
        await trio.sleep(rng.choice((0, 0.01, 0.1, 0.1 * len(items))))
        places.release()
        return items

    async def request(item):
        await trio.sleep(rng.randrange(30) / 10)
        try:
            with trio.move_on_after(rng.choice((0.05, 0.3, 1, math.inf))) as scope:
                assert await batcher.submit(item) is item
            ends.append("abandoned" if scope.cancelled_caught else "answered")
        except OverloadedError:
            ends.append("refused")

    options = {"max_delay": rng.choice((0, 0.2)), "max_pending": rng.choice((None, 3, 30))}
    async with (
        open_batcher(
            model, max_size=max_size, concurrency=concurrency, weight=lambda i: i[1], **options
        ) as batcher,
        trio.open_nursery() as nursery,
    ):
        for number in range(150):
            nursery.start_soon(request, (number, rng.choice((0, 0.5, 1, 3, 25))))
    statistics = batcher.statistics()
    assert len(seen) == len(set(seen))
    assert (statistics.pending, statistics.running) == (0, 0)
    assert all(getattr(statistics, end) == ends.count(end) for end in ends)
