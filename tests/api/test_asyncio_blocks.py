"""An executor's block under asyncio: faults, the exit, and loops that start and stop."""

import asyncio
import contextlib
import gc
import signal
import sys

import numpy as np
import pytest
import sniffio
import trio
from support.common import ONE, bump, counter, small_job, warm_counter
from support.portals import LOOPS, new_loop, on_both_loops, settle, until

from trio_gpu import BrokenGpuError, open_gpu_executor
from trio_gpu.aio import open_portal
from trio_gpu.testing import hold, inject_fault


@on_both_loops
async def test_a_fault_ends_the_body_and_reaches_the_other_tasks(loop_kind):
    async def client():
        async with gpu.fork() as fork:
            while True:
                await small_job(fork)

    with pytest.raises(BrokenGpuError):
        async with open_gpu_executor("cpu") as gpu:
            await small_job(gpu)
            clients = [asyncio.create_task(client()) for _ in range(8)]
            await settle()
            inject_fault(gpu)
            try:
                await asyncio.Future()
            finally:
                errors = await asyncio.gather(*clients, return_exceptions=True)
    assert {type(error) for error in errors} == {BrokenGpuError}
    assert not asyncio.current_task().cancelling()


@on_both_loops
async def test_a_body_that_ignores_a_fault_is_still_ended(loop_kind):
    with pytest.raises(BrokenGpuError):
        async with open_gpu_executor("cpu") as gpu:
            inject_fault(gpu)
            while True:
                with contextlib.suppress(BrokenGpuError):
                    await gpu.synchronize()


@on_both_loops
async def test_the_bodys_error_comes_out_as_itself(loop_kind, gpu_device):
    with pytest.raises(KeyError):
        async with open_gpu_executor(gpu_device) as gpu, gpu.fork() as fork:
            await small_job(fork)
            raise KeyError


@on_both_loops
async def test_leaving_answers_the_calls_that_have_been_made(loop_kind, gpu_device):
    host = counter()
    async with open_gpu_executor(gpu_device) as gpu:
        await small_job(gpu)
        calls = asyncio.gather(gpu.run(bump, host, 0, **ONE), gpu.zeros(3, np.uint8))
        await asyncio.sleep(0)
    assert (await calls)[1].size == 3 and host[0] == 1


@on_both_loops
async def test_a_cancelled_block_waits_for_its_work(loop_kind, gpu_device):
    async def body():
        async with open_gpu_executor(gpu_device) as gpu:
            array = await warm_counter(gpu)
            holding.enter_context(hold(gpu))
            await gpu.launch(bump, array, 0, **ONE)
            queued.set()
            await asyncio.Future()

    queued = asyncio.Event()
    with contextlib.ExitStack() as holding:
        task = asyncio.create_task(body())
        await queued.wait()
        task.cancel()
        await settle()
        assert not task.done()
    await asyncio.wait([task])
    assert task.cancelled()


@on_both_loops
async def test_executors_come_and_go_in_any_order(loop_kind, gpu_device):
    async def use():
        for _ in range(3):
            async with open_gpu_executor(gpu_device) as gpu:
                await small_job(gpu)

    await asyncio.gather(use(), use(), use())


@on_both_loops
async def test_a_callers_trio_task_is_its_own(loop_kind):
    """Trio's locks belong to tasks. A task that had served another caller would hold its lock."""

    async def client():
        await portal.call(lock.acquire)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(0):
                await portal.call(trio.sleep_forever)
        await until(lambda: lock.statistics().tasks_waiting or order)
        order.append(asyncio.current_task())
        await portal.call(release)

    async def release():
        lock.release()

    lock, order = trio.Lock(), []
    async with open_portal(contextlib.nullcontext()) as portal:
        first = asyncio.create_task(client())
        await until(lock.locked)
        await settle()
        second = asyncio.create_task(client())
        await asyncio.gather(first, second)
    assert order == [first, second]


@pytest.mark.parametrize("loop_kind", LOOPS)
def test_an_executor_may_span_several_runs_of_a_runner(loop_kind, gpu_device):
    async def numbers():
        try:
            yield
        finally:
            finalized.append(sniffio.current_async_library())

    async def drop_a_generator():
        await anext(numbers())
        gc.collect()

    async def use():
        await small_job(gpu)
        await drop_a_generator()
        await until(lambda: len(finalized) == 1)
        await portal.call(drop_a_generator)
        await until(lambda: len(finalized) == 2)

    async def interrupt():
        await small_job(gpu)
        signal.raise_signal(signal.SIGINT)
        try:
            await asyncio.Future()
        except asyncio.CancelledError:
            finalized.append("cancelled")
            raise

    finalized, hooks, stack = [], sys.get_asyncgen_hooks(), contextlib.AsyncExitStack()
    with asyncio.Runner(loop_factory=lambda: new_loop(loop_kind)) as runner:
        gpu = runner.run(stack.enter_async_context(open_gpu_executor(gpu_device)))
        portal = runner.run(stack.enter_async_context(open_portal(contextlib.nullcontext())))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        runner.run(use())
        with pytest.raises(KeyboardInterrupt):
            runner.run(interrupt())
        runner.run(stack.aclose())
    assert finalized == ["asyncio", "trio", "cancelled"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    assert sys.get_asyncgen_hooks() == hooks


def test_a_second_loop_on_the_thread_is_refused(gpu_device):
    stack = contextlib.AsyncExitStack()
    with asyncio.Runner() as runner:
        gpu = runner.run(stack.enter_async_context(open_gpu_executor(gpu_device)))
        with pytest.raises(RuntimeError, match="another asyncio loop"):
            asyncio.run(gpu.synchronize())
        with pytest.raises(RuntimeError, match="another loop left open"):
            asyncio.run(open_gpu_executor(gpu_device).__aenter__())
        runner.run(small_job(gpu))
        runner.run(stack.aclose())
