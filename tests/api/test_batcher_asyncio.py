"""The batcher from asyncio tasks."""

import asyncio
import contextlib
import gc
import weakref

import numpy as np
import pytest
import trio
from support.portals import nothing, on_both_loops, settle, until
from support.timelines import spans_of, trace

from trio_gpu import OverloadedError, Timeline, open_batcher, open_gpu_executor
from trio_gpu.aio import open_portal


class Gated:
    """Each batch waits for `gate`, and fails if it has a negative item."""

    def __init__(self):
        self.gate, self.batches, self.ended = asyncio.Event(), [], 0

    async def __call__(self, items):
        self.batches.append(items)
        try:
            await self.gate.wait()
        finally:
            self.ended += 1
        if min(items) < 0:
            raise KeyError
        return items


async def echo(items):
    await asyncio.sleep(0)
    return items


@on_both_loops
async def test_batches_on_the_device_and_in_its_timeline(loop_kind, gpu_device, tmp_path):
    async def there_and_back(items):
        assert asyncio.current_task()
        return await gpu.to_host(await gpu.to_device(np.array(items)))

    async with (
        open_gpu_executor(gpu_device, timeline=(timeline := Timeline())) as gpu,
        open_batcher(there_and_back, max_size=8) as batcher,
    ):
        assert await asyncio.gather(*map(batcher.submit, range(20))) == list(range(20))
    names = [span["name"] for span in spans_of(trace(timeline, tmp_path), "batch")]
    assert names == ["there_and_back of 8", "there_and_back of 8", "there_and_back of 4"]


@on_both_loops
async def test_errors_reach_their_own_submitters(loop_kind, caplog):
    (model := Gated()).gate.set()
    async with open_batcher(
        model, max_size=4, max_pending=4, split_on_error=True, on_batch=lambda report: 1 / 0
    ) as batcher:
        calls = map(batcher.submit, (1, -2, 3, 4, 5))
        one, bad, *good, refused = await asyncio.gather(*calls, return_exceptions=True)
    assert (one, good, type(bad.__cause__), type(refused)) == (1, [3, 4], KeyError, OverloadedError)
    assert "ZeroDivisionError" in caplog.text
    with pytest.raises(trio.ClosedResourceError):
        await batcher.submit(1)


@on_both_loops
async def test_a_cancelled_submitter_leaves_at_once(loop_kind):
    async with open_batcher(model := Gated(), max_size=1) as batcher:
        tasks = [asyncio.create_task(batcher.submit(item)) for item in range(3)]
        await until(lambda: model.batches)
        tasks[0].cancel()
        tasks[1].cancel()
        await asyncio.wait(tasks[:2])
        model.gate.set()
        assert await tasks[2] == 2
    assert (model.batches, batcher.statistics().abandoned) == ([[0], [2]], 2)


@pytest.mark.parametrize("item", [1, -1])
@pytest.mark.parametrize("how", ["timeout", "again and again", "AnyIO"])
@on_both_loops
async def test_a_submitter_may_stay_for_its_batch(loop_kind, how, item, caplog):
    scope = pytest.importorskip("anyio").CancelScope if how == "AnyIO" else contextlib.nullcontext

    async def stay():
        with contextlib.suppress(TimeoutError), scope() as scopes["AnyIO"]:
            async with asyncio.timeout(None) as scopes["timeout"]:
                await batcher.submit(item, abandon_on_cancel=False)
                pytest.fail("the cancellation was lost")

    scopes = {}
    async with open_batcher(model := Gated(), max_size=1) as batcher:
        task = asyncio.create_task(stay())
        await until(lambda: model.batches)
        if how == "timeout":
            scopes[how].reschedule(0)
        elif how == "AnyIO":
            scopes[how].cancel()
        for _ in range(3):
            if how == "again and again":
                task.cancel()
            await settle()
        assert not task.done()
        assert task.cancelling() <= 3  # AnyIO is not cancelling it in each iteration
        model.gate.set()
        await asyncio.wait([task])
        assert task.cancelled() if how == "again and again" else task.result() is None
    assert (batcher.statistics().abandoned, "KeyError" in caplog.text) == (1, item < 0)


@on_both_loops
async def test_a_cancellation_that_meets_the_answer_is_raised(loop_kind):
    async with open_batcher(echo, max_size=1, on_batch=lambda report: task.cancel()) as batcher:
        task = asyncio.create_task(batcher.submit(1, abandon_on_cancel=False))
        await asyncio.wait([task])
    assert task.cancelled()


@on_both_loops
async def test_a_cancelled_block_stops_its_batch_and_fails_its_submitters(loop_kind):
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(None) as timeout:
            async with open_batcher(model := Gated(), max_size=1) as batcher:
                calls = asyncio.gather(*map(batcher.submit, (1, 2)), return_exceptions=True)
                await until(lambda: model.batches)
                timeout.reschedule(0)
                await asyncio.Event().wait()
    assert model.ended == 1
    assert [type(error) for error in await calls] == [trio.ClosedResourceError] * 2


@on_both_loops
async def test_leaving_finishes_what_was_submitted(loop_kind):
    async with open_batcher(echo, max_size=2, max_delay=99) as batcher:
        calls = asyncio.gather(*map(batcher.submit, range(5)))
        await asyncio.sleep(0)
    assert await calls == list(range(5))


@on_both_loops
async def test_a_cancellation_inside_the_function_fails_only_its_batch(loop_kind):
    async def model(items):
        if items == [0]:
            raise asyncio.CancelledError
        return items

    async with open_batcher(model, max_size=1) as batcher:
        with pytest.raises(RuntimeError, match="cancelled"):
            await batcher.submit(0)
        assert await batcher.submit(1) == 1


@on_both_loops
async def test_a_failed_batch_keeps_nothing_alive(loop_kind):
    async def model(items):
        arrays.append(weakref.ref(scratch := np.zeros(1)))
        raise KeyError(scratch)

    arrays = []
    gc.disable()
    try:
        async with open_batcher(model, max_size=1) as batcher:
            with contextlib.suppress(RuntimeError):
                await batcher.submit(0)
            await settle()
            assert arrays[0]() is None
    finally:
        gc.enable()


@on_both_loops
async def test_other_loops_are_refused_and_trio_tasks_behind_a_portal_are_not(loop_kind):
    async with open_batcher(echo, max_size=1) as batcher, open_portal(nothing()) as portal:
        with pytest.raises(RuntimeError, match="another asyncio loop"):
            await asyncio.to_thread(asyncio.run, batcher.submit(1))
        with pytest.raises(RuntimeError, match="another thread"):
            await asyncio.to_thread(trio.run, batcher.submit, 1)
        assert await portal.call(batcher.submit, 2) == 2


@on_both_loops
async def test_a_trio_function_under_asyncio_is_named(loop_kind):
    async with open_batcher(lambda items: trio.sleep(1), max_size=1) as batcher:
        with pytest.raises(RuntimeError, match=r"uses Trio.*runs under asyncio"):
            await batcher.submit(1)


async def test_an_asyncio_function_or_task_under_trio_is_named():
    async with open_batcher(lambda items: asyncio.sleep(1), max_size=1) as batcher:
        with pytest.raises(RuntimeError, match=r"uses asyncio.*runs under Trio"):
            await batcher.submit(1)
        with pytest.raises(RuntimeError, match="opened in a Trio run"):
            await trio.to_thread.run_sync(asyncio.run, batcher.submit(1))
