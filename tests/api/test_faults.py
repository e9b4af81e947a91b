"""A device fault is never reported as success, and never hangs."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trio
from numba import cuda
from programs.illegal_address import crowd
from support.common import (
    FAR,
    ONE,
    bump,
    counter,
    run_program,
    small_job,
    until,
    until_waiting,
    use_once,
    warm_counter,
)

from trio_gpu import BrokenGpuError, open_gpu_executor
from trio_gpu.testing import hold, inject_fault


@cuda.jit(debug=True, opt=False)
def insist(array, wanted):
    if array[0] != wanted:
        raise ValueError("not what was wanted")


async def enter_a_fork(gpu, array):
    async with gpu.fork() as fork:
        await fork.synchronize()


async def leave_a_fork(gpu, array):
    async with gpu.fork():
        pass


CALLS = {
    "synchronize": lambda gpu, array: gpu.synchronize(),
    "to_host": lambda gpu, array: gpu.to_host(array),
    "to_device": lambda gpu, array: gpu.to_device(counter()),
    "to_device in pieces": lambda gpu, array: gpu.to_device(np.zeros(40 << 20, np.uint8)),
    "zeros": lambda gpu, array: gpu.zeros(1, np.int64),
    "launch": lambda gpu, array: gpu.launch(bump, array, 0, **ONE),
    "run": lambda gpu, array: gpu.run(bump, counter(), 0, **ONE),
    "run_sync": lambda gpu, array: gpu.run_sync(int),
    "gather": lambda gpu, array: gpu.gather(small_job, small_job, overlap=True),
    "a wait on a fork": enter_a_fork,
    "leaving a fork": leave_a_fork,
}


@pytest.mark.parametrize("shield", [False, True], ids=["cancelled", "shielded"])
@pytest.mark.parametrize("call", CALLS)
async def test_whichever_call_notices_a_fault_cancels_the_body(call, shield):
    with pytest.raises(BrokenGpuError, match="illegal address"):
        async with open_gpu_executor("cpu") as gpu:
            array = await warm_counter(gpu)
            inject_fault(gpu)
            endings = []
            try:
                with trio.CancelScope(shield=shield):
                    await CALLS[call](gpu, array)
            except* (BrokenGpuError, trio.Cancelled) as group:
                endings += map(type, group.exceptions)
            await trio.sleep_forever()
    assert set(endings) == {BrokenGpuError if shield else trio.Cancelled}


@pytest.mark.parametrize("abandon", [False, True])
async def test_the_exit_notices_a_fault_that_nobody_waited_for(abandon):
    with pytest.raises(BrokenGpuError):
        async with open_gpu_executor("cpu", abandon_on_cancel=abandon) as gpu:
            inject_fault(gpu)


async def test_a_cancelled_exit_still_reports_a_fault():
    with pytest.raises(BrokenGpuError), trio.CancelScope() as scope:
        async with open_gpu_executor("cpu") as gpu:
            inject_fault(gpu)
            scope.cancel()
            await trio.sleep_forever()


async def test_catching_the_error_does_not_mend_the_executor():
    refused = 0
    with pytest.raises(BrokenGpuError):
        async with open_gpu_executor("cpu") as gpu:
            inject_fault(gpu)
            with trio.CancelScope(shield=True):
                for call in (gpu.synchronize, gpu.synchronize, lambda: gpu.empty(1, np.uint8)):
                    try:
                        await call()
                    except BrokenGpuError:
                        refused += 1
    assert refused == 3
    with pytest.raises(trio.ClosedResourceError):
        await gpu.synchronize()


async def test_only_other_errors_of_the_body_make_a_group():
    async def clean_up_badly():
        try:
            await trio.sleep_forever()
        finally:
            raise KeyError("clean-up")

    with pytest.raises(ExceptionGroup) as caught:
        async with open_gpu_executor("cpu") as gpu, trio.open_nursery() as nursery:
            nursery.start_soon(clean_up_badly)
            inject_fault(gpu)
            with trio.CancelScope(shield=True):
                await gpu.synchronize()
    broken, others = caught.value.split(BrokenGpuError)
    assert [type(error) for error in broken.exceptions] == [BrokenGpuError]
    assert others.split(KeyError)[1] is None


async def test_a_fault_wakes_every_kind_of_waiter_outside_the_block():
    """Tasks of an enclosing nursery are not cancelled with the body, so each gets the error."""
    failed = []

    async def flood():
        while True:
            await gpu.launch(bump, array, 0, **ONE)

    async def fail(name, call):
        with pytest.raises(BrokenGpuError):
            await call()
        failed.append(name)

    calls = {
        "a checkpoint": lambda: gpu.synchronize(),
        "memory": lambda: gpu.empty(1024, np.uint8),
        "memory, second in line": lambda: gpu.empty(1024, np.uint8),
        "a place in the queue": flood,
    }
    async with trio.open_nursery() as nursery:
        with pytest.raises(BrokenGpuError):
            async with open_gpu_executor("cpu", memory_limit=1500) as gpu:
                array = await warm_counter(gpu)
                with hold(gpu):
                    await gpu.zeros(1024, np.uint8)
                    for name, call in calls.items():
                        nursery.start_soon(fail, name, call)
                    await until_waiting(gpu, len(calls))
                    inject_fault(gpu)
                    with trio.CancelScope(shield=True):  # once the block ends, it is "closed"
                        await until(lambda: len(failed) == len(calls))
    assert sorted(failed) == sorted(calls)


async def test_a_fault_leaves_no_memory_in_use_and_spares_other_cpu_executors():
    async with open_gpu_executor("cpu") as other:
        with pytest.raises(BrokenGpuError):
            async with open_gpu_executor("cpu") as gpu:
                with hold(gpu):
                    await gpu.to_device(counter())
                    inject_fault(gpu)
        assert gpu.statistics().device_bytes == gpu.statistics().pinned_bytes == 0
        await small_job(other)
    await use_once("cpu")


@pytest.mark.parametrize("index", [1, -2, FAR])
async def test_an_index_out_of_bounds_is_a_fault_that_names_the_kernel(index):
    host = np.array([5])
    with pytest.raises(BrokenGpuError, match="in flight: bump"):
        async with open_gpu_executor("cpu") as gpu:
            await gpu.run(bump, host, index, **ONE)
            host[0] = -1
    assert host[0] == 5


async def test_finished_kernels_are_not_blamed():
    with pytest.raises(BrokenGpuError, match="in flight: none"):
        async with open_gpu_executor("cpu") as gpu:
            await small_job(gpu)
            inject_fault(gpu)


def test_an_index_out_of_bounds_while_100_tasks_wait_on_several_forks():
    trio.run(crowd, "cpu")


# debug=True kernels, which harm no GPU.


async def test_a_debug_kernel_that_raises_nothing_is_an_ordinary_kernel(gpu):
    array = await gpu.to_device(counter())
    await gpu.gather(*[lambda gpu: gpu.run(insist, array, 0, **ONE)] * 3, overlap=True)
    assert gpu.statistics().launches == 3


@pytest.mark.parametrize("noticed_by", ["run", "synchronize", "a fork", "the exit"])
async def test_an_exception_in_a_debug_kernel_is_the_cause(gpu_device, noticed_by):
    succeeded = False
    with pytest.raises(BrokenGpuError, match="insist") as caught:
        async with open_gpu_executor(gpu_device) as gpu:
            array = await gpu.to_device(counter())
            if noticed_by == "run":
                await gpu.run(insist, counter(), 1, **ONE)
            else:
                await gpu.launch(insist, array, 1, **ONE)
            if noticed_by == "synchronize":
                await gpu.launch(insist, array, 0, **ONE)  # must not wipe the report
                await gpu.synchronize()
            elif noticed_by == "a fork":
                async with gpu.fork() as fork, fork.fork() as nested:
                    await nested.synchronize()
                    succeeded = True
            succeeded = noticed_by != "the exit"
    assert not succeeded
    assert type(caught.value.__cause__) is ValueError
    assert "not what was wanted" in str(caught.value.__cause__)


async def test_an_exception_in_a_debug_kernel_breaks_only_its_own_executor(gpu_device):
    async with open_gpu_executor(gpu_device) as other:
        with pytest.raises(BrokenGpuError):
            async with open_gpu_executor(gpu_device) as gpu:
                await gpu.run(insist, counter(), 1, **ONE)
        await other.run(insist, counter(), 0, **ONE)
        await small_job(other)
    assert gpu.statistics().tasks_waiting == 0


async def test_an_abandoned_forks_exception_still_breaks_the_executor(gpu_device):
    with pytest.raises(BrokenGpuError, match="insist"):
        async with open_gpu_executor(gpu_device) as gpu:
            array = await gpu.to_device(counter())
            await gpu.prepare(insist, array, 1)
            with contextlib.ExitStack() as outlasting, trio.CancelScope() as scope:
                async with gpu.fork(abandon_on_cancel=True) as fork:
                    outlasting.enter_context(hold(fork))
                    await fork.launch(insist, array, 1, **ONE)
                    scope.cancel()
            await trio.sleep_forever()


# Real faults, each of which ends CUDA for its process.

SCENES = ["crowd", "no_waiter", "long_wait", "by_hand"]


@pytest.fixture(scope="module")
def scenes(gpu_device):
    """They run side by side, because starting a process takes seconds."""
    with ThreadPoolExecutor(len(SCENES)) as threads:
        return {
            scene: threads.submit(run_program, "illegal_address.py", gpu_device, scene)
            for scene in SCENES
        }


@pytest.mark.cuda
@pytest.mark.parametrize("scene", SCENES)
def test_an_illegal_address_on_a_gpu(scenes, scene):
    scenes[scene].result()


@pytest.mark.cuda
async def test_inject_fault_refuses_a_gpu(gpu):
    with pytest.raises(RuntimeError, match="needs the CPU device"):
        inject_fault(gpu)
    await small_job(gpu)


async def test_statistics_say_that_the_executor_is_broken_before_any_call_has():
    with pytest.raises(BrokenGpuError):
        async with open_gpu_executor("cpu") as gpu:
            before = gpu.statistics().broken
            inject_fault(gpu)
            during = gpu.statistics().broken
            await gpu.synchronize()
    assert (before, during, gpu.statistics().broken) == (False, True, True)


async def test_an_executor_that_has_ended_well_is_not_broken(gpu_device):
    async with open_gpu_executor(gpu_device) as gpu:
        assert str(gpu.device) == ("cpu" if gpu.device.kind == "cpu" else "cuda:0")
        async with open_gpu_executor(str(gpu.device)) as other:
            assert other.device == gpu.device
    assert not gpu.statistics().broken
