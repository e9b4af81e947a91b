"""A context's calls, awaited by asyncio tasks with no portal."""

import asyncio
import contextvars
import gc
import hashlib
import threading
import weakref

import anyio
import numpy as np
import pytest
import sniffio
import trio
from support.common import AT_ONCE, INLINE, ONE, bump, counter, small_job, warm_counter
from support.kernels import add
from support.portals import nothing, on_both_loops, settle, until
from support.timelines import thread_names, trace

from trio_gpu import GpuMemoryError, Timeline, crypto, open_gpu_executor
from trio_gpu.aio import open_portal
from trio_gpu.testing import hold

request = contextvars.ContextVar("request", default=None)


async def until_waiting(gpu, tasks):
    await until(lambda: gpu.statistics().tasks_waiting == tasks)


@on_both_loops
async def test_tasks_get_their_own_results_and_share_their_syncs(loop_kind, gpu_device):
    async with open_gpu_executor(gpu_device) as gpu:
        await small_job(gpu)
        before = gpu.statistics()
        await asyncio.gather(*[small_job(gpu, start) for start in range(200)])
        after = gpu.statistics()
    assert after.checkpoints - before.checkpoints == 400
    assert after.syncs - before.syncs < 40


@on_both_loops
async def test_tasks_of_both_libraries_share_one_sync(loop_kind, gpu_device):
    async with open_portal(open_gpu_executor(gpu_device)) as portal:
        gpu = portal.value
        array = await warm_counter(gpu)
        with hold(gpu):
            await gpu.launch(bump, array, 0, **ONE)
            before = gpu.statistics().syncs
            first = asyncio.create_task(gpu.synchronize())
            await until(lambda: gpu.statistics().syncs > before)  # the next waits for this one
            reads = asyncio.gather(gpu.to_host(array), portal.call(gpu.to_host, array))
            await until_waiting(gpu, 3)
        await first
        assert [read[0] for read in await reads] == [1, 1]
        assert gpu.statistics().syncs - before == 2


@pytest.mark.parametrize("nbytes", [8, INLINE + 8, AT_ONCE + 8])
@on_both_loops
async def test_copies_of_every_size_and_kind(loop_kind, gpu_device, nbytes):
    data = np.arange(nbytes // 8)
    async with open_gpu_executor(gpu_device) as gpu:
        pinned = await gpu.pinned_empty(data.shape, data.dtype)
        pinned[:] = data
        for source in (data, pinned, data[::-1], pinned[::-1]):
            array = await gpu.to_device(source)
            assert np.array_equal(await gpu.to_host(array), source)
        out = bytearray(nbytes)
        await gpu.to_host(await gpu.to_device(data.tobytes()), out=out)
        assert out == data.tobytes()
        await gpu.to_device(7, out=array)
        assert (await gpu.to_host(array, out=pinned[::-1]) == 7).all()
        await gpu.run(add, data, 1, threads=data.size)
        assert np.array_equal(data, np.arange(1, data.size + 1))


@on_both_loops
async def test_the_other_calls(loop_kind, gpu_device, tmp_path):
    async with open_gpu_executor(gpu_device) as gpu:
        array = await gpu.zeros(1, np.int64)
        await gpu.prepare(bump, array, 0)
        gpu.launch_nowait(bump, array, 0, **ONE)
        await gpu.record().wait()
        await gpu.write_file(tmp_path / "count", array)
        again = await gpu.read_file(tmp_path / "count", out=await gpu.empty(1, np.int64))
        await gpu.trim()
        assert await gpu.to_host(again) == 1
        assert await gpu.run_sync(divmod, 7, 2) == (3, 1)
        assert await crypto.sha256(gpu, b"abc") == hashlib.sha256(b"abc").digest()
        assert await crypto.sha256(data=b"", gpu=gpu) == hashlib.sha256().digest()
        cipher = crypto.AESGCM(bytes(16))
        sealed = await cipher.encrypt(gpu, bytes(12), b"secret", None)
        assert await cipher.decrypt(gpu, bytes(12), sealed, None) == b"secret"
        with pytest.raises(crypto.InvalidTag):
            await cipher.decrypt(gpu, bytes(12), sealed[::-1], None)


@on_both_loops
async def test_more_launches_than_the_stream_has_room_for(loop_kind, gpu_device):
    async with open_gpu_executor(gpu_device) as gpu:
        array = await warm_counter(gpu)
        hosts = [counter() for _ in range(1000)]
        await gpu.run(bump, counter(), 0, **ONE)
        with hold(gpu):
            calls = asyncio.gather(
                *[gpu.launch(bump, array, 0, **ONE) for _ in range(2000)],
                *[gpu.run(bump, host, 0, **ONE) for host in hosts],
                *[gpu.to_device(host) for host in np.arange(1000).reshape(-1, 1)],
            )
            await until(lambda: gpu.statistics().tasks_waiting > 2000)
        uploads = (await calls)[3000:]
        assert await gpu.to_host(array) == 2000
        assert all(host == 1 for host in hosts)
        assert np.array_equal(
            np.concatenate(await asyncio.gather(*map(gpu.to_host, uploads))), np.arange(1000)
        )


@on_both_loops
async def test_a_timeout_leaves_a_wait_and_writes_nothing_back(loop_kind, gpu_device):
    async with open_gpu_executor(gpu_device) as gpu:
        mine, theirs = counter(), counter()
        await gpu.run(bump, counter(), 0, **ONE)
        with hold(gpu):
            other = asyncio.create_task(gpu.run(bump, theirs, 0, **ONE))
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(0.01):
                    await gpu.run(bump, mine, 0, **ONE)
            await until_waiting(gpu, 1)
        await other
        await gpu.synchronize()
        assert (mine[0], theirs[0]) == (0, 1)


@on_both_loops
async def test_a_cancellation_at_any_moment_leaks_nothing(loop_kind, gpu_device):
    async def job(gpu):
        async with gpu.fork(reserve=600_000) as fork:
            await small_job(fork)
            await fork.gather(small_job, small_job, overlap=True)

    async with open_gpu_executor(gpu_device, memory_limit=1 << 20) as gpu:
        await job(gpu)
        for rounds in range(10_000):
            task = asyncio.create_task(job(gpu))
            for _ in range(rounds):
                await asyncio.sleep(0)
            if not task.cancel():
                break
            with pytest.raises(asyncio.CancelledError):
                await task
        await task
        await gpu.synchronize()
        gc.collect()
        assert (gpu.statistics().device_bytes, gpu.statistics().tasks_waiting) == (0, 0)


async def failing(gpu):
    raise ValueError


async def in_a_portal(gpu):
    async with open_portal(nothing()) as portal:
        await portal.call(failing, gpu)


async def in_another_executor(gpu):
    async with open_gpu_executor(str(gpu.device)) as other:
        await failing(other)


@pytest.mark.parametrize("is_cancelled", [False, True])
@pytest.mark.parametrize(
    "call", [lambda gpu: gpu.gather(failing), in_a_portal, in_another_executor]
)
@on_both_loops
async def test_a_task_that_ends_in_a_call_keeps_nothing(loop_kind, gpu_device, call, is_cancelled):
    """A task holds on to its error. So none of that error's frames may hold on to the task."""

    async def job(array):
        await call(gpu)

    async with open_gpu_executor(gpu_device) as gpu:
        gc.disable()
        try:
            task = asyncio.create_task(job(array := np.zeros(1)))
            left = weakref.ref(array)
            await asyncio.sleep(0)
            if is_cancelled:
                task.cancel()
            await asyncio.wait([task])
            assert task.cancelled() if is_cancelled else task.exception()
            del task, array
            await settle()
            assert left() is None
        finally:
            gc.enable()


@on_both_loops
async def test_a_cancelled_fork_waits_for_its_work_unless_it_may_abandon_it(loop_kind, gpu_device):
    async def job(abandon):
        async with gpu.fork(abandon_on_cancel=abandon) as fork:
            await fork.run(bump, array, 0, **ONE)

    async with open_gpu_executor(gpu_device) as gpu:
        array = await warm_counter(gpu)
        await gpu.gather(small_job, small_job, overlap=True)
        with hold(gpu):
            waits, abandons = (asyncio.create_task(job(each)) for each in (False, True))
            await until_waiting(gpu, 2)
            waits.cancel(), abandons.cancel()
            await asyncio.wait([abandons])
            waits.cancel()
            await settle()
            assert not waits.done()
        await asyncio.wait([waits])
        assert waits.cancelled() and abandons.cancelled()


@on_both_loops
async def test_memory_that_only_the_enclosing_fork_could_free_is_refused(loop_kind, gpu_device):
    async with open_gpu_executor(gpu_device, memory_limit=1 << 20) as gpu:
        async with gpu.fork(reserve=600_000):
            with pytest.raises(GpuMemoryError):
                await gpu.zeros(600_000, np.uint8)
            with pytest.raises(GpuMemoryError):
                await asyncio.create_task(gpu.zeros(600_000, np.uint8))
        await gpu.zeros(600_000, np.uint8)


@on_both_loops
async def test_tasks_take_turns_with_their_reservations(loop_kind, gpu_device):
    async def client():
        async with gpu.fork(reserve=600_000) as fork:
            await small_job(fork)
            await settle()

    async with open_gpu_executor(gpu_device, memory_limit=1 << 20) as gpu:
        await asyncio.gather(client(), client(), client())


@on_both_loops
async def test_a_function_runs_under_the_library_that_passed_it(loop_kind, gpu_device):
    async def where(gpu):
        await gpu.launch(bump, array, 0, **ONE)
        seen.append((sniffio.current_async_library(), request.get()))
        return len(seen)

    seen = []
    async with open_portal(open_gpu_executor(gpu_device)) as portal:
        gpu = portal.value
        array = await warm_counter(gpu)
        request.set("mine")
        assert await gpu.gather(where, overlap=True) == (1,)
        await gpu.replay(await gpu.capture(where))
        await portal.call(gpu.gather, where)
        await portal.call(gpu.capture, where)
        assert await gpu.to_host(array) == 3
    assert seen == [("asyncio", "mine")] * 2 + [("trio", "mine")] * 2


@on_both_loops
async def test_gather_cancels_the_other_functions_and_waits_for_them(loop_kind, gpu_device):
    async def fails(gpu):
        await started.wait()
        raise KeyError

    async def lingers(gpu):
        try:
            started.set()
            await asyncio.Future()
        finally:
            await settle()
            ended.append(True)

    started, ended = asyncio.Event(), []
    async with open_gpu_executor(gpu_device) as gpu:
        with pytest.RaisesGroup(KeyError):
            await gpu.gather(fails, lingers)
        assert ended


@on_both_loops
async def test_a_function_of_the_wrong_kind_is_named_as_such(loop_kind, gpu_device):
    async def uses_trio(gpu):
        await trio.sleep(1)

    async def cancels_itself(gpu):
        raise asyncio.CancelledError

    async with open_gpu_executor(gpu_device) as gpu:
        with pytest.raises(RuntimeError, match=r"uses Trio, but it was passed from .* asyncio"):
            await gpu.capture(uses_trio)
        with pytest.raises(TypeError, match="expected an async function"):
            await gpu.capture(id)
        with pytest.raises(RuntimeError, match="was cancelled"):
            await gpu.capture(cancels_itself)
        await small_job(gpu)


async def test_an_asyncio_function_under_trio_is_named_as_such(gpu):
    async def uses_asyncio(gpu):
        await asyncio.sleep(1)

    with pytest.raises(RuntimeError, match=r"uses asyncio, but it was passed from .* Trio"):
        await gpu.capture(uses_asyncio)


def every_kind_of_call(gpu, array, event):
    return [
        gpu.synchronize,
        lambda: gpu.zeros(1, np.uint8),
        lambda: gpu.to_device(counter()),
        lambda: gpu.to_host(array),
        lambda: gpu.launch(bump, array, 0, **ONE),
        lambda: gpu.run(bump, array, 0, **ONE),
        lambda: gpu.run_sync(int),
        lambda: gpu.capture(small_job),
        lambda: gpu.gather(small_job),
        lambda: gpu.fork().__aenter__(),
        event.wait,
        lambda: crypto.sha256(gpu, b"abc"),
    ]


async def refuses_all(calls, error, words):
    for call in calls:
        with pytest.raises(error, match=words):
            await call()


@on_both_loops
async def test_another_loop_or_thread_is_refused_and_harms_nobody(loop_kind, gpu_device):
    async with open_gpu_executor(gpu_device) as gpu:
        array = await warm_counter(gpu)
        with hold(gpu):
            calls = every_kind_of_call(gpu, array, gpu.record())
            refusing = refuses_all(calls, RuntimeError, "another asyncio loop")
            await asyncio.to_thread(asyncio.run, refusing)
            await asyncio.to_thread(trio.run, refuses_all, calls, RuntimeError, "another thread")
        assert await gpu.to_host(array) == 0


async def test_asyncio_is_refused_what_a_trio_program_opened(gpu):
    calls = every_kind_of_call(gpu, await warm_counter(gpu), gpu.record())
    refusing = refuses_all(calls, RuntimeError, "opened in a Trio run")
    await trio.to_thread.run_sync(asyncio.run, refusing)


@on_both_loops
async def test_a_call_after_the_block_is_refused(loop_kind, gpu_device):
    async with open_gpu_executor(gpu_device) as gpu:
        event = gpu.record()
        *calls, wait, hashing = every_kind_of_call(gpu, await warm_counter(gpu), event)
    await refuses_all([*calls, hashing], trio.ClosedResourceError, "closed")
    await wait()
    assert event.is_set()


@pytest.mark.parametrize("stays", ["in a call", "at the exit"])
@on_both_loops
async def test_the_loop_rests_while_what_anyio_cancelled_ends(loop_kind, gpu_device, stays):
    """AnyIO cancels a task again in each iteration of the loop, which `cancelling` counts."""

    def work():
        loop.call_soon_threadsafe(scope.cancel)
        release.wait()

    async def watch():
        await until(lambda: scope.cancel_called)
        await settle()
        before = caller.cancelling()
        await settle()
        release.set()
        return caller.cancelling() - before

    loop, caller, release = asyncio.get_running_loop(), asyncio.current_task(), threading.Event()
    with anyio.CancelScope() as scope:
        watcher = asyncio.create_task(watch())
        async with open_gpu_executor(gpu_device) as gpu:
            other = None if stays == "in a call" else asyncio.create_task(gpu.run_sync(work))
            await (asyncio.Future() if other else gpu.run_sync(work))
    assert scope.cancelled_caught
    assert await watcher == 0
    if other:
        await asyncio.gather(other, return_exceptions=True)


@on_both_loops
async def test_a_timeline_has_one_row_for_an_asyncio_task(loop_kind, gpu_device, tmp_path):
    timeline = Timeline()
    asyncio.current_task().set_name("client")
    async with open_gpu_executor(gpu_device, timeline=timeline) as gpu:
        await gpu.zeros(1, np.uint8)
        await small_job(gpu)
    assert thread_names(trace(timeline, tmp_path)).count("client") == 1
