"""When memory returns to the pools and to the driver, on a card whose streams a test can stall."""

import numpy as np
import trio
from support.cards import T4, on_cards
from support.common import ONE, bump, until, until_waiting, warm_counter

import trio_gpu
from trio_gpu._core import trimmer
from trio_gpu.testing import hold

pytestmark = on_cards(T4)
MIB = 1 << 20


async def test_a_dropped_export_waits_for_the_default_stream(gpu, driver):
    x = await gpu.empty(1000, np.uint8)
    assert x.__cuda_array_interface__["shape"] == (1000,)
    with driver.stall():
        del x
        await gpu.synchronize()
        assert gpu.statistics().device_bytes == 1000
    await until(lambda: gpu.statistics().device_bytes == 0)


async def test_an_allocation_waits_for_a_dropped_export_rather_than_fail(driver):
    async with trio_gpu.open_gpu_executor("cuda", memory_limit=1024) as gpu:
        x = await gpu.empty(1024, np.uint8)
        assert x.__cuda_array_interface__["shape"] == (1024,)
        async with trio.open_nursery() as nursery:
            with driver.stall():
                del x
                nursery.start_soon(gpu.empty, 1024, np.uint8)
                await until_waiting(gpu, 1)
                for _ in range(200):  # far more rounds than a hopeless request is given
                    await trio.lowlevel.checkpoint()
                assert gpu.statistics().tasks_waiting == 1


async def test_run_sync_waits_for_the_default_stream_and_other_calls_do_not(gpu, driver):
    async with gpu.fork() as fork, trio.open_nursery() as nursery:
        with driver.stall():
            nursery.start_soon(fork.run_sync, int)
            await until_waiting(gpu, 1)
            assert not (await gpu.to_host(await gpu.zeros(4, np.uint8))).any()
            assert gpu.statistics().tasks_waiting == 1


async def test_nothing_is_freed_while_that_would_wait_for_a_long_kernel(gpu, driver):
    await gpu.trim()
    looks = gpu._stream.device.trimmer
    with looks._trimming:  # so that only this test looks
        await gpu.empty(100 * MIB, np.uint8)
        driver.clear()
        with driver.stall():
            for _ in range(2 * trimmer.AGE):
                await trio.to_thread.run_sync(looks.look)
                assert not (await gpu.to_host(await gpu.zeros(4, np.uint8))).any()
        assert not driver.calls("cuMemFree")
    await until(lambda: [each.nbytes for each in driver.calls("cuMemFree")] == [100 * MIB])


async def test_giving_back_makes_no_handed_out_stream_wait_for_another(gpu, driver):
    """Any operation on the default stream would, even an event."""
    await gpu.trim()
    looks = gpu._stream.device.trimmer
    async with gpu.fork() as slow, gpu.fork() as quick:
        assert slow.stream.handle != quick.stream.handle
        with looks._trimming, hold(slow):
            x = await quick.empty(1000, np.uint8)
            assert x.__cuda_array_interface__["shape"] == (1000,)
            await quick.empty(100 * MIB, np.uint8)
            del x
            for _ in range(2 * trimmer.AGE):
                await trio.to_thread.run_sync(looks.look)
                assert not (await quick.to_host(await quick.zeros(4, np.uint8))).any()
            assert gpu.statistics().device_bytes == 1000
    await until(lambda: gpu.statistics().device_bytes == 0)


async def test_a_dropped_export_waits_for_a_forks_stream_and_the_default_one_too(gpu, driver):
    async with gpu.fork(library_stream=True) as fork:
        await fork.run_sync(int)
        x = await gpu.empty(1000, np.uint8)
        assert x.__cuda_array_interface__["shape"] == (1000,)
        with driver.stall():
            with hold(fork):
                del x
                assert gpu.statistics().device_bytes == 1000
            await fork.synchronize()
            assert gpu.statistics().device_bytes == 1000
        await until(lambda: gpu.statistics().device_bytes == 0)


async def test_trimming_does_not_make_launch_nowait_refuse_a_stream_that_has_room(gpu, driver):
    x, lock = await warm_counter(gpu), gpu._stream.lock
    await gpu.launch(bump, x, 0, **ONE)
    assert gpu.stream.handle
    lock.acquire()
    try:
        gpu.launch_nowait(bump, x, 0, **ONE)
        assert len(driver.launches) == 2
    finally:
        lock.release()
