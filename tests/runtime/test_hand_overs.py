"""Moments at which work or memory passes between parts of the runtime, forced on the CPU device."""

import threading

import numpy as np
import pytest
import trio
from support.kernels import add, copy

import trio_gpu
from trio_gpu._api import library
from trio_gpu._backends.interface import DeviceFault
from trio_gpu._ops.binding import add_launch, bind
from trio_gpu.testing import hold


async def test_the_arguments_of_a_failed_run_sync_are_released_under_pressure():
    async with trio_gpu.open_gpu_executor("cpu", memory_limit=1024) as gpu:
        x = await gpu.empty(1024, np.uint8)
        with pytest.raises(KeyError):
            await gpu.run_sync(lambda x: {}["absent"], x)
        del x
        assert (await gpu.empty(1024, np.uint8)).nbytes == gpu.statistics().device_bytes


async def test_an_export_follows_a_run_that_the_driver_lock_kept_back():
    async with trio_gpu.open_gpu_executor("cpu") as gpu:
        x, ones = await gpu.zeros(4, np.int64), np.ones(4, np.int64)
        await gpu.run(copy, x, ones * 0, grid=1, block=4)
        stream, finish = gpu._stream, threading.Event()

        # The lock is taken between the op and the wait that would have submitted it.
        call = bind(stream, copy, (x, ones), 1, 4, None, 0, True)
        stream.enqueue_nowait(add_launch, call, True)
        stream.resources.workers.start(finish.wait, exclusive=True)
        try:
            assert stream.state.buffer.taken < len(stream.state.buffer.records)
            assert np.from_dlpack(x).tolist() == [1] * 4
        finally:
            finish.set()
            call.finish(False)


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
                library.follow(gpu, fork)
                gpu._stream.state.buffer.checks.append(raised)
                submission = gpu._stream.enqueuer.record()
            with trio.CancelScope(shield=True):
                try:
                    await gpu._stream.waits.reach(submission)
                    outcomes.append("success")
                except trio_gpu.BrokenGpuError:
                    outcomes.append("broken")
    assert outcomes == ["broken"]
