"""Moments at which work or memory passes between parts of the runtime, forced on the CPU device."""

import gc
import threading

import numpy as np
import pytest
import trio
from kernels import add, copy

import trio_gpu
from trio_gpu import _library
from trio_gpu._devices.interface import DeviceFault
from trio_gpu.testing import hold


async def test_the_arguments_of_a_failed_run_sync_are_released_under_pressure():
    async with trio_gpu.open_gpu_executor("cpu", memory_limit=1024) as gpu:
        x = await gpu.empty(1024, np.uint8)
        with pytest.raises(KeyError):
            await gpu.run_sync(lambda x: {}["absent"], x)
        # Trio holds a thread's exception for the rest of the step, and then leaves it in a cycle.
        await trio.lowlevel.checkpoint()
        gc.collect()
        del x
        assert (await gpu.empty(1024, np.uint8)).nbytes == gpu.statistics().device_bytes


async def test_an_export_follows_a_batched_run_that_the_gate_kept_back():
    async with trio_gpu.open_gpu_executor("cpu") as gpu:
        x, ones = await gpu.zeros(4, np.int64), np.ones(4, np.int64)
        await gpu.run(copy, ones.copy(), x, grid=1, block=4)
        lane, finish = gpu._lane, threading.Event()
        lane.crowd.taken = 4096  # as in a crowd: the batch has room for more, and stays open

        # Stepped by hand, so that the gate closes before the background task can send the batch.
        call = gpu.run(copy, x, ones, grid=1, block=4)
        lane.waits._alone = True
        call.send(None)
        lane.waits._alone = False
        lane.scheduler.jobs.start(finish.wait, exclusive=True)
        try:
            lane.coalescer.waiters.clear()
            call.close()
            assert lane.deferred
            assert np.from_dlpack(x).tolist() == [1] * 4
        finally:
            finish.set()


async def test_a_kernels_report_is_read_before_its_waiters_go_whoever_polls():
    """A parent and a fork that follow each other also poll each other."""
    outcomes = []

    def raised():
        raise DeviceFault("a kernel raised")

    with pytest.raises(trio_gpu.BrokenGpuError, match="a kernel raised"):
        async with trio_gpu.open_gpu_executor("cpu") as gpu:
            x = await gpu.zeros(1, np.int64)
            await gpu.prepare(add, x, 1)
            with hold(gpu):
                await gpu.launch(add, x, 1, grid=1, block=1)
                fork_block = gpu.fork()
                fork = await fork_block.__aenter__()
                _library.follow(gpu, fork)
                gpu._lane.after.append(raised)
                fence = gpu._lane.mark()
            with trio.CancelScope(shield=True):
                try:
                    await gpu._lane.waits.reach(fence)
                    outcomes.append("success")
                except trio_gpu.BrokenGpuError:
                    outcomes.append("broken")
    assert outcomes == ["broken"]
