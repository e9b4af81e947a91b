"""What an executor leaves behind: streams, threads, memory and listeners."""

import threading

import numpy as np
import pytest
import trio
import trio.testing
from support.common import HANG, ONE, bump, busy_threads, counter, small_job, until, warm_counter
from support.exits import both_blocks, in_background, opener
from support.kernels import cold_add

from trio_gpu import open_gpu_executor


def is_open(gpu):
    return gpu._stream.state in gpu._stream.device.streams


@both_blocks
@pytest.mark.parametrize("during", ["the body", "the exit"])
async def test_abandoning_returns_at_once_and_keeps_the_memory_out_of_use(
    gpu_device, nursery, overdue, block, during
):
    async def cancel_when_all_wait():
        await trio.testing.wait_all_tasks_blocked()
        scope.cancel()

    async with opener(gpu_device, block, True) as opening:
        with trio.CancelScope() as scope:
            async with opening as gpu:
                await overdue.queue(gpu)
                nursery.start_soon(cancel_when_all_wait)
                if during == "the body":
                    await gpu.synchronize()
        assert scope.cancelled_caught
        address = overdue.array._address
        del overdue.array
        assert gpu.statistics().device_bytes == 8
        async with open_gpu_executor(gpu_device) as other:
            assert address not in [(await other.empty(1, np.int64))._address for _ in range(3)]
        overdue.release()
        await until(lambda: gpu.statistics().device_bytes == 0)
    await until(lambda: not busy_threads())


@both_blocks
@pytest.mark.parametrize("abandon", [False, True])
@pytest.mark.parametrize("during", ["a wait", "the exit"])
def test_ctrl_c(gpu_device, ctrl_c, overdue, block, abandon, during):
    async def user():
        await ctrl_c()
        if not abandon:
            await ctrl_c()  # impatience changes nothing
            overdue.release()

    async def main():
        async with opener(gpu_device, block, abandon) as opening:
            with pytest.raises(KeyboardInterrupt):
                async with opening as gpu:
                    await overdue.queue(gpu)
                    in_background(user)
                    if during == "a wait":
                        await gpu.synchronize()
            assert overdue.pending == abandon
            overdue.release()
        await until(lambda: not is_open(gpu) and not busy_threads())
        assert await overdue.value(gpu_device) == 1

    trio.run(main)


@pytest.mark.parametrize("abandon", [False, True])
def test_ctrl_c_during_a_compile(gpu_device, ctrl_c, abandon):
    may_finish = threading.Event()
    cold = cold_add(lambda: may_finish.wait(HANG))

    async def user():
        await ctrl_c()
        if not abandon:
            may_finish.set()

    async def interrupted():
        async with open_gpu_executor(gpu_device, abandon_on_cancel=abandon) as gpu:
            in_background(user)
            await gpu.run(cold, counter(), 1, **ONE)

    async def again():
        host = counter()
        async with open_gpu_executor(gpu_device) as gpu:
            await gpu.run(cold, host, 1, **ONE)
        await until(lambda: not busy_threads())
        return host[0]

    with pytest.raises(KeyboardInterrupt):
        trio.run(interrupted)
    assert may_finish.is_set() != abandon
    may_finish.set()
    assert trio.run(again) == 1


async def test_an_idle_forks_memory_is_released_beside_abandoned_work(gpu_device, overdue):
    with trio.CancelScope() as scope:
        async with (
            open_gpu_executor(gpu_device, abandon_on_cancel=True) as gpu,
            gpu.fork(abandon_on_cancel=True) as stalled,
            gpu.fork(abandon_on_cancel=True) as idle,
        ):
            await overdue.queue(stalled)
            await idle.zeros(1000, np.uint8)
            scope.cancel()
            await trio.sleep_forever()
    await until(lambda: gpu.statistics().device_bytes == 8)
    assert is_open(stalled)
    overdue.release()
    await until(lambda: not busy_threads())


def test_an_array_passes_through_many_runs_and_nothing_piles_up(gpu_device):
    async def step(array):
        async with open_gpu_executor(gpu_device) as gpu:
            if array is None:
                array = await warm_counter(gpu)
            await gpu.launch(bump, array, 0, **ONE)
            await gpu.gather(small_job, small_job, overlap=True)
            return array, (await gpu.to_host(array))[0]

    def footprint(device):
        pools = device.memory.reserved_bytes(), device.pinned.reserved_bytes()
        sets = device.streams, device.shared_streams, device.lock.listeners, device.reclaimers
        return *pools, *map(len, sets)

    array, _ = trio.run(step, None)
    before = footprint(array._device)
    for runs in range(2, 50):
        array, value = trio.run(step, array)
        assert value == runs
    assert all(now <= then for now, then in zip(footprint(array._device), before, strict=True))
    trio.run(until, lambda: not busy_threads())
