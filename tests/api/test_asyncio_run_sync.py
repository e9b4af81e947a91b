"""`run_sync`, awaited by asyncio tasks."""

import asyncio
import contextlib
import threading

import pytest
import trio
from support.common import HANG
from support.portals import on_both_loops, settle, until

from trio_gpu import open_gpu_executor


class Blocked:
    """A function that blocks until `release`, and then calls `then`."""

    def __init__(self, then=int):
        self.started, self.release, self._then = threading.Event(), threading.Event(), then

    def __call__(self):
        self.started.set()
        assert self.release.wait(HANG)
        return self._then()

    async def start(self, gpu):
        task = asyncio.create_task(gpu.run_sync(self))
        await until(self.started.is_set)
        return task


@pytest.mark.parametrize("library_stream", [False, True])
@on_both_loops
async def test_calls_get_their_own_answers(loop_kind, gpu_device, library_stream):
    async with (
        open_gpu_executor(gpu_device) as gpu,
        gpu.fork(library_stream=library_stream) as fork,
    ):
        calls = [fork.run_sync(divmod, 100, number) for number in range(200)]
        error, *results = await asyncio.gather(*calls, return_exceptions=True)
    assert type(error) is ZeroDivisionError
    assert results == [divmod(100, number) for number in range(1, 200)]


@pytest.mark.parametrize(
    ("then", "cause"),
    [
        (int, type(None)),
        ({}.popitem, KeyError),
        (trio.from_thread.check_cancelled, asyncio.CancelledError),
    ],
)
@on_both_loops
async def test_a_cancelled_call_waits_for_its_function(loop_kind, gpu_device, then, cause):
    async def call():
        try:
            await gpu.run_sync(fn)
        except asyncio.CancelledError as cancelled:
            return cancelled

    async with open_gpu_executor(gpu_device) as gpu:
        fn = Blocked(then)
        task = asyncio.create_task(call())
        await until(fn.started.is_set)
        for _ in range(3):
            task.cancel()
            await settle()
        assert not task.done()
        fn.release.set()
        assert type((await task).__cause__) is cause


@on_both_loops
async def test_a_call_that_is_cancelled_in_the_queue_never_runs(loop_kind, gpu_device):
    ran = []
    async with open_gpu_executor(gpu_device) as gpu:
        first = await (fn := Blocked()).start(gpu)
        second = asyncio.create_task(gpu.run_sync(ran.append, "second"))
        await asyncio.sleep(0)
        second.cancel()
        await asyncio.wait([second])
        fn.release.set()
        await asyncio.gather(first, gpu.run_sync(ran.append, "third"))
    assert ran == ["third"] and second.cancelled()


@on_both_loops
async def test_a_function_may_call_back_into_the_loop(loop_kind, gpu_device):
    def through_asyncio():
        return asyncio.run_coroutine_threadsafe(gpu.run_sync(divmod, 7, 2), loop).result(HANG)

    loop = asyncio.get_running_loop()
    async with open_gpu_executor(gpu_device) as gpu:
        assert await gpu.run_sync(through_asyncio) == (3, 1)
        thread = await gpu.run_sync(trio.from_thread.run_sync, threading.get_ident)
    assert thread == threading.get_ident()


@on_both_loops
async def test_a_call_that_outlives_an_abandoned_block_is_told_so(loop_kind, gpu_device):
    with contextlib.suppress(TimeoutError):
        async with (
            asyncio.timeout(None) as timeout,
            open_gpu_executor(gpu_device, abandon_on_cancel=True) as gpu,
        ):
            task = await (fn := Blocked()).start(gpu)
            timeout.reschedule(0)
            await asyncio.Future()
    fn.release.set()
    with pytest.raises(trio.ClosedResourceError):
        await task
