"""Batches that fail, submitters that are cancelled in one, and `on_batch`."""

import dataclasses
import gc
import math
import random
import weakref

import numpy as np
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from trio_gpu import BatchReport, open_batcher


class Panic(BaseException):
    """As PyO3 raises."""


class Model:
    """Takes a second, and fails if it is given a negative number."""

    def __init__(self, error=KeyError):
        self.error, self.batches, self.answers, self.times = error, [], {}, {}

    async def __call__(self, items):
        self.batches.append(sorted(items))
        await trio.sleep(1)
        if min(items) < 0:
            raise self.error(f"cannot take {items}")
        return items

    async def ask(self, batcher, item, deadline=math.inf, **options):
        try:
            with trio.move_on_at(deadline):
                self.answers[item] = await batcher.submit(item, **options)
        except Exception as error:
            self.answers[item] = error
        self.times[item] = trio.current_time()

    async def serve(self, items, deadlines=(), abandon_on_cancel=True, **options):
        """The items arrive in order, and the first batch has them all."""
        options = {"max_size": len(items), "max_delay": math.inf, **options}
        async with open_batcher(self, **options) as batcher, trio.open_nursery() as nursery:

            async def ask(item):
                deadline = dict(deadlines).get(item, math.inf)
                await self.ask(batcher, item, deadline, abandon_on_cancel=abandon_on_cancel)

            for item in items:
                nursery.start_soon(ask, item)
                await wait_all_tasks_blocked()
        return batcher.statistics()


@pytest.fixture
def no_collector():
    gc.disable()
    yield
    gc.enable()


async def test_halves_find_the_bad_item_and_the_sound_half_goes_first(autojump_clock):
    model = Model()
    statistics = await model.serve([-1, 2, 3, 4], split_on_error=True)
    assert model.batches == [[-1, 2, 3, 4], [-1, 2], [3, 4], [-1], [2]]
    assert model.times == {3: 3, 4: 3, -1: 4, 2: 5}
    error = model.answers.pop(-1)
    assert (type(error), type(error.__cause__)) == (RuntimeError, KeyError)
    assert "cannot take [-1]" in str(error)
    assert model.answers == {2: 2, 3: 3, 4: 4}
    assert (statistics.batches, statistics.answered, statistics.failed) == (5, 4, 1)


async def test_halves_use_the_concurrency(autojump_clock):
    model = Model()
    await model.serve([-1, 2, 3, 4], split_on_error=True, concurrency=2)
    assert model.times == {3: 2, 4: 2, -1: 3, 2: 3}


@pytest.mark.parametrize("abandon", [True, False])
async def test_an_item_whose_submitter_has_left_is_not_run_again(autojump_clock, abandon):
    model = Model()
    await model.serve([-1, 2, 3, 4], {-1: 0.5, 4: 1.5}, abandon, split_on_error=True)
    assert model.answers[2] == 2
    assert (model.times[-1], model.times[4]) == (0.5 if abandon else 1, 1.5)
    assert model.batches[1:] == [[2], [3]]


@pytest.mark.parametrize("seed", range(10))
async def test_only_bad_items_fail_in_random_traffic(autojump_clock, seed):
    rng, model = random.Random(seed), Model(Panic)
    concurrency = rng.choice((1, 2, 4))
    places = trio.Semaphore(concurrency)

    async def limited(items):
        places.acquire_nowait()
        try:
            return await model(items)
        finally:
            places.release()

    async def request(item):
        await trio.sleep(rng.uniform(0, 10))
        deadline = trio.current_time() + rng.choice((2, math.inf, math.inf))
        await model.ask(batcher, item, deadline, abandon_on_cancel=rng.random() < 0.5)
        assert item in model.answers or deadline < math.inf

    async with (
        open_batcher(limited, max_size=16, concurrency=concurrency, split_on_error=True) as batcher,
        trio.open_nursery() as nursery,
    ):
        for number in range(1, 100):
            nursery.start_soon(request, -number if rng.random() < 0.1 else number)
    for item, answer in model.answers.items():
        assert answer == item if item > 0 else isinstance(answer.__cause__, Panic)
    statistics = batcher.statistics()
    assert statistics.failed == sum(item < 0 for item in model.answers)
    assert (statistics.answered, statistics.abandoned) == (n := len(model.answers), 99 - n)


@pytest.mark.parametrize("error", [Panic, lambda text: BaseExceptionGroup(text, [Panic()])])
async def test_a_panic_fails_only_its_batch(autojump_clock, error):
    model = Model(error)
    await model.serve([-1, 2], max_size=1)
    assert (type(model.answers[-1]), model.answers[2]) == (RuntimeError, 2)


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit])
async def test_a_request_to_stop_is_no_failure_of_a_batch(autojump_clock, error):
    with pytest.raises(error):
        await Model(error).serve([-1], split_on_error=True)


async def test_a_message_quotes_no_other_item(autojump_clock, caplog):
    model = Model()
    await model.serve([-12345, 2])
    assert "KeyError" in str(model.answers[2])
    assert "12345" not in repr(model.answers[2])
    assert not caplog.records
    await model.serve([-12345, 2], split_on_error=True)
    assert "KeyError" in caplog.text
    assert "12345" not in caplog.text


async def test_an_error_that_cannot_be_printed_is_still_delivered(autojump_clock):
    class Mute(Exception):
        __str__ = __repr__ = None

    model = Model(Mute)
    await model.serve([-1])
    assert "Mute" in str(model.answers[-1])


async def test_a_failure_that_nobody_hears_of_is_logged(autojump_clock, caplog):
    await Model().serve([-12345, 2], {-12345: 0.5, 2: 0.5})
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("trio_gpu", "ERROR")
    assert "KeyError" in caplog.text
    assert "in __call__" in caplog.text
    assert "12345" not in caplog.text


@pytest.mark.parametrize("keep", [True, False])
@pytest.mark.parametrize("how", ["raised", "chained", "grouped", "returned"])
async def test_an_error_keeps_no_array_of_its_batch(no_collector, how, keep):
    class Failure(Exception):
        def __init__(self):
            errors.append(weakref.ref(self))

    async def fail():
        arrays.append(weakref.ref(scratch := np.zeros(1)))
        raise Failure from scratch.base

    async def model(items):
        arrays.append(weakref.ref(scratch := np.zeros(1)))
        results = [scratch.size]
        if how == "grouped":
            async with trio.open_nursery() as nursery:
                nursery.start_soon(fail)
        try:
            await fail()
        except Failure as error:
            if how == "raised":
                raise
            if how == "chained":
                raise KeyError from error
            results[0] = error
        return results

    arrays, errors, kept = [], [], []
    async with open_batcher(model, max_size=1) as batcher:
        try:
            await batcher.submit(0)
        except (RuntimeError, Failure) as error:
            kept += [error] * keep
        await wait_all_tasks_blocked()
        assert [array() for array in arrays] == [None, None]
        assert keep or how == "grouped" or errors[0]() is None


async def test_a_task_that_caught_the_error_first_lives_on(nursery):
    async def worker():
        async for _ in requests:
            try:
                raise KeyError
            except KeyError as error:
                await reply.send(error)

    async def model(items):
        await request.send(items)
        raise await replies.receive()

    (request, requests), (reply, replies) = trio.open_memory_channel(0), trio.open_memory_channel(1)
    nursery.start_soon(worker)
    async with open_batcher(model, max_size=1) as batcher:
        for _ in range(2):
            with pytest.raises(RuntimeError, match="KeyError"):
                await batcher.submit(0)


async def test_a_submitter_may_stay_for_its_batch_but_not_for_the_queue(autojump_clock):
    model = Model()
    statistics = await model.serve([1, 2], {1: 0.5, 2: 0.5}, False, max_size=1)
    assert (model.answers, model.times) == ({1: 1}, {1: 1, 2: 0.5})
    assert (statistics.answered, statistics.abandoned) == (1, 1)


async def test_a_submitter_that_stays_outlasts_the_clean_up_of_a_cancelled_batch(autojump_clock):
    async def model(items):
        try:
            await trio.sleep_forever()
        finally:
            with trio.CancelScope(shield=True):
                await trio.sleep(1)

    with trio.move_on_after(1) as scope:
        async with open_batcher(model, max_size=1) as batcher:
            with pytest.raises(trio.Cancelled):
                await batcher.submit(0, abandon_on_cancel=False)
            assert trio.current_time() == 2
    assert scope.cancelled_caught


async def test_each_call_is_reported(autojump_clock):
    reports = []
    await Model().serve(
        [-1, 2], max_size=3, weight=abs, split_on_error=True, on_batch=reports.append
    )
    assert [type(report.error) for report in reports[:2]] == [KeyError, KeyError]
    assert dataclasses.replace(reports[0], error=None) == BatchReport(2, 3, 0, 1, None)
    assert reports[2:] == [BatchReport(1, 2, 2, 1, None)]
    with pytest.raises(dataclasses.FrozenInstanceError):
        reports[0].size = 0


@pytest.mark.parametrize("error", [ZeroDivisionError, Panic])
async def test_an_on_batch_that_raises_is_logged(autojump_clock, caplog, error):
    def on_batch(report):
        raise error

    model = Model()
    await model.serve([-12345, 2], max_size=1, on_batch=on_batch)
    assert model.answers[2] == 2
    assert [(r.name, r.exc_info[0]) for r in caplog.records] == [("trio_gpu", error)] * 2
    assert "12345" not in caplog.text
