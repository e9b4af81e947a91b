"""What crosses a portal with a call: results, errors, cancellation and context variables."""

import asyncio
import contextlib
import contextvars
import gc

import numpy as np
import pytest
import sniffio
import trio
from support.common import ONE, bump, counter, small_job, warm_counter
from support.portals import SlowToStop, nothing, on_both_loops, settle, until
from support.timelines import thread_names, trace

from trio_gpu import Timeline, open_batcher, open_gpu_executor
from trio_gpu.aio import Portal, open_portal
from trio_gpu.testing import hold

request = contextvars.ContextVar("request", default=None)


async def echo(value):
    await trio.lowlevel.checkpoint()
    return value


async def throw(error):
    raise error


@on_both_loops
async def test_tasks_get_their_own_results_and_share_their_syncs(loop_kind, gpu_device):
    async with open_portal(open_gpu_executor(gpu_device)) as portal:
        assert isinstance(portal, Portal)
        gpu = portal.value

        async def job(array):
            await gpu.run(bump, array, 0, **ONE)

        async def jobs(start):
            array = counter() + start
            for _ in range(5):
                await portal.call(job, array)
            return array[0]

        await asyncio.gather(*map(jobs, range(64)))  # this compiles, and grows the pools
        before = gpu.statistics().syncs
        assert await asyncio.gather(*map(jobs, range(64))) == list(range(5, 69))
        assert gpu.statistics().syncs - before <= 20


@on_both_loops
async def test_a_manager_may_hold_an_executor_and_a_batcher(loop_kind, gpu_device):
    sizes = []

    @contextlib.asynccontextmanager
    async def service():
        async with open_gpu_executor(gpu_device) as gpu:

            async def there_and_back(items):
                sizes.append(len(items))
                return (await gpu.to_host(await gpu.to_device(np.array(items)))).tolist()

            async with open_batcher(there_and_back, max_size=8) as batcher:
                yield batcher

    async with open_portal(service()) as portal:
        calls = [portal.call(portal.value.submit, item) for item in range(32)]
        assert await asyncio.gather(*calls) == list(range(32))
    assert max(sizes) == 8


@on_both_loops
async def test_an_error_is_its_callers_alone(loop_kind):
    errors = [KeyError(), ExceptionGroup("two", [OSError(), ValueError()])]
    async with open_portal(nothing()) as portal:
        calls = [portal.call(throw, error) for error in errors]
        key, group, value = await asyncio.gather(
            *calls, portal.call(echo, 3), return_exceptions=True
        )
    assert (key, group.exceptions, value) == (errors[0], errors[1].exceptions, 3)


@on_both_loops
async def test_what_is_no_trio_function_is_refused(loop_kind):
    async with open_portal(nothing()) as portal:
        coroutine = echo(1)
        with pytest.raises(TypeError, match="an async function and its arguments"):
            await portal.call(coroutine)
        coroutine.close()
        with pytest.raises(TypeError, match="is not one: it returned int"):
            await portal.call(len, [])
        with pytest.raises(TypeError, match="missing 1 required"):
            await portal.call(echo)
        with pytest.raises(TypeError, match="like asyncio"):
            await portal.call(asyncio.sleep, 0)
        with pytest.raises(RuntimeError, match="StopIteration"):
            await portal.call(next, iter([]))
        with pytest.raises(RuntimeError, match="a Trio task needs no portal"):
            await portal.call(portal.call, echo, 1)
        assert await portal.call(echo, 1) == 1


@on_both_loops
async def test_a_failed_call_keeps_no_array_alive(loop_kind, gpu_device):
    async def fail(array):
        raise KeyError

    async with open_portal(open_gpu_executor(gpu_device)) as portal:
        gpu = portal.value
        gc.disable()
        try:
            with contextlib.suppress(KeyError):
                await portal.call(fail, await portal.call(gpu.empty, 256, np.uint8))
            await portal.call(echo, await portal.call(gpu.empty, 256, np.uint8))
            await asyncio.sleep(0)  # asyncio holds a result during the step that receives it
            assert gpu.statistics().device_bytes == 0
        finally:
            gc.enable()


@on_both_loops
async def test_cancelling_waits_for_the_clean_up_however_often_it_is_done(loop_kind):
    work = SlowToStop()
    async with open_portal(nothing()) as portal:
        task = asyncio.create_task(portal.call(work.run))
        await work.started.wait()
        for _ in range(3):
            task.cancel("enough")
            await work.stopping.wait()
            await settle()
            assert not task.done()
        work.release.set()
        with pytest.raises(asyncio.CancelledError, match="enough"):
            await task
        assert work.stopped and task.cancelled()


@on_both_loops
async def test_a_timeout_leaves_a_wait_and_disturbs_nobody(loop_kind, gpu_device):
    async with open_portal(open_gpu_executor(gpu_device)) as portal:
        gpu = portal.value
        array = await portal.call(warm_counter, gpu)
        with hold(gpu):
            await portal.call(lambda: gpu.launch(bump, array, 0, **ONE))
            patient = asyncio.create_task(portal.call(gpu.to_host, array))
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.01):
                    await portal.call(gpu.synchronize)
            assert asyncio.current_task().cancelling() == 0
            assert not patient.done()
        assert await patient == 1
        await portal.call(small_job, gpu)


@on_both_loops
async def test_a_task_group_cancels_its_calls(loop_kind):
    work = SlowToStop()
    work.release.set()
    async with open_portal(nothing()) as portal:
        with pytest.RaisesGroup(KeyError):
            async with asyncio.TaskGroup() as group:
                group.create_task(portal.call(work.run))
                await work.started.wait()
                group.create_task(portal.call(throw, KeyError()))
        assert work.stopped


@pytest.mark.parametrize("fails", [False, True])
@on_both_loops
async def test_a_cancellation_at_any_moment_is_neither_lost_nor_passed_on(loop_kind, fails):
    async def finish():
        await trio.lowlevel.cancel_shielded_checkpoint()
        if fails:
            raise KeyError

    async def keep_trio_awake():
        while len(cancelled) < 12:  # so that each of its rounds follows one of ours
            await trio.lowlevel.checkpoint()

    cancelled = []
    async with open_portal(nothing()) as portal:
        awake = asyncio.create_task(portal.call(keep_trio_awake))
        for steps in range(12):
            await portal.call(echo, 0)
            task = asyncio.create_task(portal.call(finish))
            for _ in range(steps):
                await asyncio.sleep(0)
            cancelled.append(task.cancel())
            assert await portal.call(echo, steps) == steps
            await asyncio.gather(task, return_exceptions=True)
            assert task.cancelled() == cancelled[-1]
        await awake
        assert cancelled[2] and not cancelled[-1]


@pytest.mark.parametrize("in_nursery", [False, True])
@on_both_loops
async def test_an_error_in_the_clean_up_takes_the_cancellations_place(loop_kind, in_nursery):
    async def clean_up_badly():
        try:
            await trio.sleep_forever()
        finally:
            raise KeyError

    async def parent():
        async with trio.open_nursery() as nursery:
            nursery.start_soon(clean_up_badly)
            nursery.start_soon(trio.sleep_forever)

    async with open_portal(nothing()) as portal:
        with pytest.RaisesGroup(KeyError) if in_nursery else pytest.raises(KeyError):
            async with asyncio.timeout(0):
                await portal.call(parent if in_nursery else clean_up_badly)


@on_both_loops
async def test_a_deadline_inside_the_call_is_trios_own(loop_kind):
    async def wait_briefly():
        with trio.fail_after(0.001) as scope:
            assert trio.current_effective_deadline() == scope.deadline
            await trio.sleep_forever()

    async with open_portal(nothing()) as portal:
        with pytest.raises(trio.TooSlowError):
            await portal.call(wait_briefly)
        assert await portal.call(echo, 1) == 1


@on_both_loops
async def test_each_call_has_a_copy_of_its_callers_variables_and_its_name(loop_kind, gpu_device):
    @contextlib.asynccontextmanager
    async def service():
        assert request.get() == "opener"
        request.set("manager")
        async with open_gpu_executor(gpu_device) as gpu:
            yield gpu

    async def look():
        seen = request.get(), await portal.value.run_sync(request.get)
        request.set("callee")
        return *seen, trio.lowlevel.current_task().name

    async def caller(name):
        request.set(name)
        for _ in range(3):
            assert await portal.call(look) == (name, name, name)
        assert request.get() == name

    request.set("opener")
    async with open_portal(service()) as portal:
        for names in ("abc", "defgh"):
            await asyncio.gather(*[asyncio.create_task(caller(name), name=name) for name in names])
        assert request.get() == "opener"


@on_both_loops
async def test_each_side_is_taken_for_the_library_that_it_is(loop_kind):
    anyio = pytest.importorskip("anyio")
    work = SlowToStop()
    work.release.set()

    async def library():
        await anyio.sleep(0.001)
        return sniffio.current_async_library()

    async with open_portal(nothing()) as portal:
        assert (await library(), await portal.call(library)) == ("asyncio", "trio")
        assert await anyio.to_thread.run_sync(int) == 0
        with anyio.move_on_after(0.001) as scope:
            await portal.call(work.run)
        assert scope.cancelled_caught and work.stopped


@on_both_loops
async def test_a_burst_of_calls_leaves_no_tasks_behind(loop_kind):
    release = trio.Event()
    async with open_portal(nothing()) as portal:
        calls = asyncio.gather(*[portal.call(release.wait) for _ in range(3000)])
        await until(lambda: release.statistics().tasks_waiting == 3000)
        release.set()
        await calls
        await settle()
        assert trio.lowlevel.current_statistics().tasks_living < 10


@on_both_loops
async def test_a_timeline_shows_a_launch_from_the_asyncio_side(loop_kind, gpu_device, tmp_path):
    timeline = Timeline()
    async with open_portal(open_gpu_executor(gpu_device, timeline=timeline)) as portal:
        array = await portal.call(warm_counter, portal.value)
        portal.value.launch_nowait(bump, array, 0, **ONE)
    assert asyncio.current_task().get_name() in thread_names(trace(timeline, tmp_path))
