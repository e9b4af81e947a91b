"""Many loops, threads, executors and processes."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import trio
from numba import cuda
from support.common import (
    HANG,
    ONE,
    bump,
    counter,
    run_program,
    small_job,
    use_once,
    warm_counter,
)

from trio_gpu import open_gpu_executor
from trio_gpu.testing import hold


def in_threads(*functions):
    with ThreadPoolExecutor(len(functions)) as threads:
        return [future.result(HANG) for future in [threads.submit(fn) for fn in functions]]


def test_a_run_in_each_of_several_new_threads(gpu_device):
    for _ in range(3):
        in_threads(partial(trio.run, use_once, gpu_device))


def test_two_threads_at_once_share_a_cold_kernel_and_the_pools(gpu_device):
    cold, together = cuda.jit(bump.py_func), threading.Barrier(2)

    async def main(first):
        async with open_gpu_executor(gpu_device) as gpu:
            host = counter()
            await trio.to_thread.run_sync(together.wait, HANG)
            await gpu.run(cold, host, 0, **ONE)
            jobs = [partial(small_job, start=first + number) for number in range(20)]
            for round_ in range(10):
                await gpu.gather(*jobs, overlap=bool(round_ % 2))
        return host[0], gpu.statistics().launches, gpu.statistics().device_bytes

    results = in_threads(partial(trio.run, main, 0), partial(trio.run, main, 1000))
    assert results == [(1, 401, 0)] * 2


async def test_an_array_goes_to_another_threads_executor_and_is_dropped_there(gpu, gpu_device):
    async def borrower(arrays):
        async with open_gpu_executor(gpu_device) as other:
            await other.launch(bump, arrays[0], 0, **ONE)
            return (await other.to_host(arrays.pop()))[0]

    arrays = [await warm_counter(gpu)]
    assert await trio.to_thread.run_sync(trio.run, borrower, arrays) == 1
    assert gpu.statistics().device_bytes == 0


async def test_two_executors_in_one_loop_keep_their_own_books(gpu_device):
    async with open_gpu_executor(gpu_device, memory_limit=8) as first:
        array = await warm_counter(first)
        async with open_gpu_executor(gpu_device) as second:
            await second.run(bump, array, 0, **ONE)
            spare = await second.zeros(100, np.uint8)
            assert first.statistics().device_bytes == array.nbytes
            assert second.statistics().device_bytes == spare.nbytes
        await first.run(bump, array, 0, **ONE)
        assert (await first.to_host(array))[0] == 2
        assert first.statistics().launches == second.statistics().launches == 1


async def test_two_executors_may_close_in_the_order_they_opened(gpu_device, nursery):
    async def own(leave, left, task_status):
        async with open_gpu_executor(gpu_device) as gpu:
            task_status.started(gpu)
            await leave.wait()
        left.set()

    leave, left = trio.Event(), trio.Event()
    first = await nursery.start(own, leave, left)
    async with open_gpu_executor(gpu_device) as second:
        array = await warm_counter(first)
        with hold(second):
            await second.launch(bump, array, 0, **ONE)
        leave.set()
        await left.wait()
        assert (await second.to_host(array))[0] == 1


async def test_a_context_refuses_another_threads_loop_and_goes_on(gpu):
    async def intrude():
        for call in (gpu.synchronize, partial(gpu.zeros, 1, np.int64), gpu.fork().__aenter__):
            with pytest.raises(RuntimeError, match="another thread"):
                await call()

    await trio.to_thread.run_sync(trio.run, intrude)
    await small_job(gpu)


@pytest.mark.quick_starts
def test_a_run_that_is_torn_down_leaves_the_device_usable(gpu_device):
    run_program("torn_run.py", gpu_device)


def test_a_context_of_an_earlier_run_is_closed(gpu_device):
    async def leak():
        async with open_gpu_executor(gpu_device) as gpu:
            return gpu

    with pytest.raises(trio.ClosedResourceError):
        trio.run(trio.run(leak).synchronize)


async def test_a_thread_can_call_in_through_the_loop(gpu):
    await trio.to_thread.run_sync(trio.from_thread.run, small_job, gpu)
    assert gpu.statistics().launches == 2


async def test_a_task_that_launches_without_pause_starves_nobody(gpu):
    array, launched = await warm_counter(gpu), 0

    async def flood():
        nonlocal launched
        while True:
            await gpu.launch(bump, array, 0, **ONE)
            launched += 1

    async with trio.open_nursery() as nursery:
        nursery.start_soon(flood)
        for _ in range(5):
            before = launched
            assert (await gpu.to_host(array))[0] >= before
        nursery.cancel_scope.cancel()
    assert (await gpu.to_host(array))[0] == launched > 0


@pytest.mark.quick_starts
def test_the_process_forks_after_the_device_was_opened(gpu_device):
    run_program("forked.py", gpu_device)


@pytest.mark.quick_starts
def test_the_process_has_one_core(gpu_device):
    run_program("one_core.py", gpu_device)
