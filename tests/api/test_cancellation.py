"""Nothing outlives the block, however it is left: by its end, an error, cancellation or Ctrl-C."""

import signal
import sys

import numpy as np
import pytest
import trio
import trio.testing
from support.common import (
    ONE,
    bump,
    busy_threads,
    counter,
    run_program,
    small_job,
    until,
    until_waiting,
    use_once,
    warm_counter,
)
from support.exits import both_blocks, opener

from trio_gpu import open_gpu_executor


@both_blocks
@pytest.mark.parametrize(
    ("ending", "abandon"),
    [("return", False), ("error", False), ("cancel", False), ("return", True), ("error", True)],
)
async def test_leaving_waits_for_queued_work(gpu_device, nursery, overdue, block, ending, abandon):
    error, caught = KeyError("the body's own"), None
    async with opener(gpu_device, block, abandon) as opening:
        try:
            with trio.CancelScope() as scope:
                async with opening as gpu:
                    await overdue.queue(gpu)
                    nursery.start_soon(overdue.release_when_all_wait)
                    if ending == "error":
                        raise error
                    if ending == "cancel":
                        scope.cancel()
                        await trio.sleep_forever()
        except KeyError as raised:
            caught = raised
        assert not overdue.pending
    assert caught is (error if ending == "error" else None)
    assert scope.cancelled_caught == (ending == "cancel")
    assert await overdue.value(gpu_device) == 1


@both_blocks
@pytest.mark.parametrize("abandon", [False, True])
async def test_cancellation_does_not_replace_the_bodys_error(gpu_device, block, abandon):
    async with opener(gpu_device, block, abandon) as opening:
        with pytest.raises(KeyError), trio.CancelScope() as scope:
            async with opening as gpu:
                await gpu.zeros(1, np.int64)
                scope.cancel()
                raise KeyError


async def test_a_group_from_the_body_keeps_its_shape(gpu_device):
    group = ExceptionGroup("the body's own", [KeyError()])
    with pytest.raises(ExceptionGroup) as caught:
        async with open_gpu_executor(gpu_device):
            raise group
    assert caught.value.message == group.message
    assert caught.value.exceptions == group.exceptions


async def test_the_executor_waits_for_an_abandoned_fork(gpu_device, nursery, overdue):
    async with open_gpu_executor(gpu_device) as gpu:
        with trio.CancelScope() as scope:
            async with gpu.fork(abandon_on_cancel=True) as fork:
                await overdue.queue(fork)
                scope.cancel()
        nursery.start_soon(overdue.release_when_all_wait)
    assert not overdue.pending


@both_blocks
@pytest.mark.parametrize("abandon", [False, True])
async def test_clean_up_code_can_use_the_gpu_after_cancellation(gpu_device, block, abandon):
    async with opener(gpu_device, block, abandon) as opening:
        with trio.CancelScope() as scope:
            async with opening as gpu:
                try:
                    scope.cancel()
                    await gpu.synchronize()
                finally:
                    with trio.CancelScope(shield=True):
                        await small_job(gpu)
    assert scope.cancelled_caught
    assert gpu.statistics().launches == 2


@both_blocks
async def test_later_calls_are_refused(gpu_device, block):
    async def fork():
        async with gpu.fork():
            pass

    async with opener(gpu_device, block, False) as opening:
        async with opening as gpu:
            array = await warm_counter(gpu)
        for call in (
            gpu.synchronize,
            lambda: gpu.empty(1, np.int64),
            lambda: gpu.zeros(1, np.int64),
            lambda: gpu.pinned_empty(1, np.int64),
            lambda: gpu.to_device(b"x"),
            lambda: gpu.to_host(array),
            lambda: gpu.prepare(bump, array, 0),
            lambda: gpu.launch(bump, array, 0, **ONE),
            lambda: gpu.run(bump, counter(), 0, **ONE),
            lambda: gpu.run_sync(int),
            lambda: gpu.gather(small_job),
            lambda: gpu.capture(small_job),
            fork,
        ):
            with pytest.raises(trio.ClosedResourceError):
                await call()


@both_blocks
@pytest.mark.parametrize("abandon", [False, True])
async def test_a_task_that_outlives_the_block_is_not_left_waiting(
    gpu_device, overdue, block, abandon
):
    """It gets its result, unless the executor that would have fetched it was abandoned."""
    endings = []

    async def straggle():
        try:
            endings.append((await gpu.to_host(overdue.array))[0])
        except trio.ClosedResourceError:
            endings.append("closed")

    async with opener(gpu_device, block, abandon) as opening, trio.open_nursery() as nursery:
        with trio.CancelScope() as scope:
            async with opening as gpu:
                await overdue.queue(gpu)
                nursery.start_soon(straggle)
                await until_waiting(gpu, 1)
                nursery.start_soon(overdue.release_when_all_wait)
                scope.cancel()
    assert endings == ["closed" if abandon and block == "executor" else 1]


@pytest.mark.parametrize("abandon", [False, True])
async def test_cancelling_at_any_round_leaves_nothing_behind(gpu_device, abandon):
    async def cancel_after(rounds, scope):
        await opened.wait()
        for _ in range(rounds):
            await trio.lowlevel.checkpoint()
        scope.cancel()

    await use_once(gpu_device)
    tasks = trio.lowlevel.current_statistics().tasks_living
    for rounds in range(30):
        opened = trio.Event()
        async with trio.open_nursery() as nursery:
            nursery.start_soon(cancel_after, rounds, nursery.cancel_scope)
            async with open_gpu_executor(gpu_device, abandon_on_cancel=abandon) as gpu:
                opened.set()
                await gpu.gather(small_job, small_job, overlap=True)
        assert trio.lowlevel.current_statistics().tasks_living == tasks
        if abandon:
            await until(lambda: not busy_threads())
        statistics = gpu.statistics()
        assert (statistics.device_bytes, statistics.pinned_bytes) == (0, 0)
    await until(lambda: not busy_threads())


async def test_opening_is_a_checkpoint(gpu_device):
    with trio.CancelScope() as scope:
        scope.cancel()
        async with open_gpu_executor(gpu_device):
            pytest.fail("a cancelled task opened an executor")
    assert scope.cancelled_caught


@pytest.mark.quick_starts
def test_a_kernel_runs_far_past_its_deadline(gpu_device):
    run_program("runaway.py", gpu_device)


# Ctrl-C. These tests call trio.run themselves, since Trio gives the interrupt to its main task.


@pytest.mark.parametrize("method", ["__aenter__", "__aexit__"])
def test_ctrl_c_inside_contextlib_skips_no_clean_up(gpu_device, ctrl_c, method):
    def press(frame, event, arg):
        ours = getattr(frame.f_locals.get("self"), "gen", None)
        if frame.f_code.co_name == method and getattr(ours, "__name__", "") == "_executor":
            sys.setprofile(None)
            signal.raise_signal(signal.SIGINT)

    async def main():
        tasks = trio.lowlevel.current_statistics().tasks_living
        with pytest.raises(KeyboardInterrupt):
            sys.setprofile(press)
            async with open_gpu_executor(gpu_device) as gpu:
                await gpu.zeros(1, np.int64)
            await trio.lowlevel.checkpoint()
        assert trio.lowlevel.current_statistics().tasks_living == tasks

    try:
        trio.run(main)
    finally:
        sys.setprofile(None)
