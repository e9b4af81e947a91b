"""Waits that outlast the polling: the poller's thread, and the notification that wakes it."""

import threading

import pytest
import trio
from support.common import HANG, ONE, bump, busy_threads, run_program, until, warm_counter

from trio_gpu import BrokenGpuError, open_gpu_executor
from trio_gpu._core import poller
from trio_gpu.testing import hold, inject_fault


async def until_watched(gpu, notifies):
    def watched():
        watch = gpu._stream.device.poller._watched.get(gpu._stream.waits._wake)
        return watch is not None and watch.notifies == notifies

    await until(watched)


@pytest.fixture
def only_the_notification(monkeypatch):
    """The thread then never looks at an event that will notify it, unless it is woken."""
    monkeypatch.setattr(poller, "_PAUSE_IF_NOTIFIED", 10 * HANG)


async def count_to(gpu, array, expected):
    await gpu.launch(bump, array, 0, **ONE)
    assert (await gpu.to_host(array))[0] == expected


async def test_the_notification_ends_a_long_wait(gpu_device, only_the_notification):
    with trio.fail_after(HANG):
        async with open_gpu_executor(gpu_device) as gpu:
            array = await warm_counter(gpu)
            for expected in (1, 2):
                before = gpu.statistics().syncs
                async with trio.open_nursery() as nursery:
                    with hold(gpu):
                        nursery.start_soon(count_to, gpu, array, expected)
                        await until_watched(gpu, notifies=True)
                assert gpu.statistics().syncs == before + 1
    await until(lambda: not busy_threads())


async def test_each_executor_hears_its_own_notification(gpu_device, only_the_notification):
    async with open_gpu_executor(gpu_device) as slow, open_gpu_executor(gpu_device) as quick:
        first, second = await warm_counter(slow), await warm_counter(quick)
        with trio.fail_after(HANG):
            async with trio.open_nursery() as outer:
                with hold(slow):
                    outer.start_soon(count_to, slow, first, 1)
                    await until_watched(slow, notifies=True)
                    async with trio.open_nursery() as inner:
                        with hold(quick):
                            inner.start_soon(count_to, quick, second, 1)
                            await until_watched(quick, notifies=True)
                    assert slow.statistics().tasks_waiting == 1


async def test_no_notification_is_put_behind_later_work(
    gpu_device, only_the_notification, monkeypatch
):
    """It would come only when that work ends, which the wait does not cover."""
    monkeypatch.setattr("trio_gpu._runtime.waits.WORTH_A_NOTIFICATION", HANG)
    async with open_gpu_executor(gpu_device) as gpu:
        array, first = await warm_counter(gpu), hold(gpu)
        with trio.fail_after(HANG):
            async with trio.open_nursery() as nursery:
                first.__enter__()
                nursery.start_soon(count_to, gpu, array, 1)
                await until_watched(gpu, notifies=False)
                with hold(gpu):
                    monkeypatch.setattr("trio_gpu._runtime.waits.WORTH_A_NOTIFICATION", 0)
                    gpu._stream.step()
                    first.__exit__(None, None, None)
                    await until(lambda: not nursery.child_tasks)


async def test_a_fault_ends_a_wait_whose_notification_never_comes(monkeypatch):
    sleep, asleep = poller.EventPoller._sleep, threading.Event()

    def noting_sleep(self, seconds):
        if seconds == poller._PAUSE_IF_NOTIFIED and not self._listener.poll(0):
            asleep.set()
        sleep(self, seconds)

    monkeypatch.setattr(poller.EventPoller, "_sleep", noting_sleep)
    with pytest.raises(BrokenGpuError), trio.fail_after(HANG):
        async with open_gpu_executor("cpu") as gpu, trio.open_nursery() as nursery:
            with hold(gpu):
                nursery.start_soon(gpu.synchronize)
                await until(asleep.is_set)
                inject_fault(gpu)


@pytest.mark.quick_starts
def test_a_pending_notification_deadlocks_no_load_no_free_and_no_exit(gpu_device):
    run_program("pending_notification.py", gpu_device)
