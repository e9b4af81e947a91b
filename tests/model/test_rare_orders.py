"""Orders of events that random programs reach only once in many runs."""

import numpy as np
import pytest
import trio
from model_programs import HANG
from model_world import mix
from support.common import limit_staging, until

from trio_gpu import BrokenGpuError, GpuMemoryError, open_gpu_executor
from trio_gpu._core import limits
from trio_gpu.testing import hold, inject_fault


async def test_an_upload_gets_staging_from_uploads_that_nobody_waits_for(gpu, monkeypatch):
    """When the third begins to wait, the first two have all the staging but have queued nothing."""
    limit_staging(monkeypatch, 2 << 20)
    data = np.zeros(1 << 20, np.uint8)
    target = await gpu.empty(data.shape, data.dtype)
    with trio.fail_after(HANG):
        await gpu.gather(*[lambda gpu: gpu.to_device(data, out=target)] * 3)


@pytest.mark.parametrize("rounds", range(6))
async def test_an_allocation_does_not_wait_for_a_sync_that_is_over(gpu_device, rounds):
    async with open_gpu_executor(gpu_device, memory_limit=8) as gpu:
        full = await gpu.empty(8, np.uint8)
        for _ in range(20):
            with trio.fail_after(HANG):
                async with trio.open_nursery() as nursery:
                    nursery.start_soon(gpu.synchronize)
                    nursery.start_soon(gpu.synchronize)
                    for _ in range(rounds):
                        await trio.lowlevel.checkpoint()
                    with pytest.raises(GpuMemoryError):
                        await gpu.empty(full.shape, full.dtype)


async def test_a_copy_that_lacks_staging_under_the_driver_lock_goes_on_after_it(gpu, monkeypatch):
    limit_staging(monkeypatch, 256)
    lock = gpu._stream.device.lock
    with trio.fail_after(HANG):
        async with trio.open_nursery() as nursery:
            with hold(gpu):
                array = await gpu.to_device(np.zeros(256, np.uint8))
                gpu.record()  # all is submitted, and nobody waits for it
                lock.acquire()
                try:
                    nursery.start_soon(gpu.to_host, array)
                    for _ in range(20):
                        await trio.lowlevel.checkpoint()
                finally:
                    lock.release()


async def test_a_run_does_not_wait_for_the_staging_that_it_has_just_taken(gpu, monkeypatch):
    """The arena uses up the share, and only then does the same array turn up a second time."""
    limit_staging(monkeypatch, 256)
    host = np.ones(4, np.int64)
    with trio.fail_after(HANG):
        await gpu.run(mix, host, host, 0, grid=1, block=4)
    assert host.tolist() == [4] * 4


async def allocate_in_vain(gpu, meanwhile):
    """Calls `meanwhile` when the allocator has looked at the streams, and has yet to give up."""

    async def allocate():
        with pytest.raises(GpuMemoryError):
            await gpu.empty(full.shape, full.dtype)

    full = await gpu.empty(8, np.uint8)
    with trio.fail_after(HANG):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(allocate)
            for _ in range(8):
                await trio.lowlevel.checkpoint()
            assert gpu.statistics().tasks_waiting == 1
            meanwhile()


async def test_an_allocation_that_waits_notices_an_injected_fault():
    with pytest.raises(BrokenGpuError):
        async with open_gpu_executor("cpu", memory_limit=8) as gpu:
            await allocate_in_vain(gpu, lambda: inject_fault(gpu))


async def test_an_allocation_does_not_wait_for_a_stream_that_refused_its_op(gpu_device):
    def be_refused():
        with pytest.MonkeyPatch.context() as patch, pytest.raises(trio.WouldBlock):
            patch.setattr(limits, "DEEP", 0)
            gpu._stream.enqueue_nowait(pytest.fail, None)

    async with open_gpu_executor(gpu_device, memory_limit=8) as gpu:
        await allocate_in_vain(gpu, be_refused)


async def test_an_allocation_waits_for_an_op_that_had_to_make_room(gpu_device, monkeypatch):
    """The room comes from letting go of all earlier work, so for a moment the stream has none."""
    async with open_gpu_executor(gpu_device, memory_limit=8) as gpu:
        full = await gpu.zeros(1, np.int64)
        await gpu.run(mix, full, full, 0, grid=1, block=1)
        gpu.launch_nowait(mix, full, full, 0, grid=1, block=1)
        gpu.record()
        await until(gpu._stream.state.stream.idle)
        with monkeypatch.context() as patch:
            patch.setattr(limits, "DEEP", 1)
            gpu.launch_nowait(mix, full, full, 0, grid=1, block=1)
        del full
        with trio.fail_after(HANG):
            assert (await gpu.empty(8, np.uint8)).nbytes == 8


async def test_a_launch_is_not_kept_back_for_a_wait_that_never_comes(gpu):
    """An op that is to be awaited begins a batch, which its wait submits. But this op fails."""

    def lack_something(*args):
        raise trio.WouldBlock

    array = await gpu.zeros(1, np.int64)
    await gpu.run(mix, array, array, 0, grid=1, block=1)
    with pytest.raises(trio.WouldBlock):
        gpu._stream.enqueue_nowait(lack_something, None, True)
    await gpu.launch(mix, array, array, 0, grid=1, block=1)
    assert gpu._stream.state.in_flight == 1
