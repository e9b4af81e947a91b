"""Waits that outlast the polling: the watcher thread, and the bell that wakes it."""

import threading

import pytest
import trio
from programs.common import HANG, ONE, bump, busy_threads, run_program, until, warm_counter

from trio_gpu import BrokenGpuError, open_gpu_executor
from trio_gpu._runtime import watcher
from trio_gpu.testing import hold, inject_fault


async def until_watched(gpu, has_bell):
    def watched():
        watch = gpu._lane.host.watcher._watched.get(gpu._lane)
        return watch is not None and watch.has_bell == has_bell

    await until(watched)


@pytest.fixture
def only_the_bell(monkeypatch):
    """The thread then never looks at a marker that has a bell, unless it is woken."""
    monkeypatch.setattr(watcher, "_PAUSE_WITH_BELL", 10 * HANG)


async def count_to(gpu, array, expected):
    await gpu.launch(bump, array, 0, **ONE)
    assert (await gpu.to_host(array))[0] == expected


async def test_the_bell_ends_a_long_wait(gpu_device, only_the_bell):
    with trio.fail_after(HANG):
        async with open_gpu_executor(gpu_device) as gpu:
            array = await warm_counter(gpu)
            for expected in (1, 2):
                before = gpu.statistics().syncs
                async with trio.open_nursery() as nursery:
                    with hold(gpu):
                        nursery.start_soon(count_to, gpu, array, expected)
                        await until_watched(gpu, has_bell=True)
                assert gpu.statistics().syncs == before + 1
    await until(lambda: not busy_threads())


async def test_each_executor_hears_its_own_bell(gpu_device, only_the_bell):
    async with open_gpu_executor(gpu_device) as slow, open_gpu_executor(gpu_device) as quick:
        first, second = await warm_counter(slow), await warm_counter(quick)
        with trio.fail_after(HANG):
            async with trio.open_nursery() as outer:
                with hold(slow):
                    outer.start_soon(count_to, slow, first, 1)
                    await until_watched(slow, has_bell=True)
                    async with trio.open_nursery() as inner:
                        with hold(quick):
                            inner.start_soon(count_to, quick, second, 1)
                            await until_watched(quick, has_bell=True)
                    assert slow.statistics().tasks_waiting == 1


async def test_no_bell_is_put_behind_later_work(gpu_device, only_the_bell, monkeypatch):
    """It would ring only when that work ends, which the wait does not cover."""
    monkeypatch.setattr("trio_gpu._runtime.waits._WORTH_A_BELL", HANG)
    async with open_gpu_executor(gpu_device) as gpu:
        array, first = await warm_counter(gpu), hold(gpu)
        with trio.fail_after(HANG):
            async with trio.open_nursery() as nursery:
                first.__enter__()
                nursery.start_soon(count_to, gpu, array, 1)
                await until_watched(gpu, has_bell=False)
                with hold(gpu):
                    monkeypatch.setattr("trio_gpu._runtime.waits._WORTH_A_BELL", 0)
                    gpu._lane.step()
                    first.__exit__(None, None, None)
                    await until(lambda: not nursery.child_tasks)


async def test_a_fault_ends_a_wait_whose_bell_never_rings(monkeypatch):
    sleep, asleep = watcher.Watcher._sleep, threading.Event()

    def noting_sleep(self, seconds):
        if seconds == watcher._PAUSE_WITH_BELL and not self._listener.poll(0):
            asleep.set()
        sleep(self, seconds)

    monkeypatch.setattr(watcher.Watcher, "_sleep", noting_sleep)
    with pytest.raises(BrokenGpuError), trio.fail_after(HANG):
        async with open_gpu_executor("cpu") as gpu, trio.open_nursery() as nursery:
            with hold(gpu):
                nursery.start_soon(gpu.synchronize)
                await until(asleep.is_set)
                inject_fault(gpu)


def test_a_pending_bell_deadlocks_no_load_no_free_and_no_exit(gpu_device):
    run_program("pending_bell.py", gpu_device)
