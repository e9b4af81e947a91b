"""`record`, `wait_event` and `GpuEvent`."""

import contextlib
import itertools
import sys

import numpy as np
import pytest
import trio
from numba import cuda
from support.common import AT_ONCE, ONE, bump, small_job, until, until_waiting, warm_counter
from support.kernels import slow_fill
from trio.testing import assert_checkpoints, assert_no_checkpoints, wait_all_tasks_blocked

from trio_gpu import BrokenGpuError, GpuEvent, open_gpu_executor
from trio_gpu.testing import hold, inject_fault


@cuda.jit(debug=True, opt=False)
def complain(array):
    if array[0] >= 0:
        raise ValueError("a complaint")


@pytest.fixture
async def x(gpu):
    return await warm_counter(gpu)


async def value(gpu, array):
    return (await gpu.to_host(array))[0]


async def test_an_event_covers_earlier_work_and_no_later_work(gpu, x):
    async with gpu.fork() as observer:
        with hold(gpu):
            await gpu.launch(bump, x, 0, **ONE)
            with assert_no_checkpoints():
                event = gpu.record()
            await wait_all_tasks_blocked()
            assert isinstance(event, GpuEvent) and not event.is_set()
        with hold(gpu):
            await gpu.launch(bump, x, 0, **ONE)
            later = gpu.record()
            await event.wait()
            assert (event.is_set(), later.is_set()) == (True, False)
            assert await value(observer, x) == 1


async def test_a_wait_for_an_event_is_not_held_up_by_a_wait_for_later_work(gpu, x):
    async with trio.open_nursery() as nursery:
        with hold(gpu):
            event = gpu.record()
        with hold(gpu):
            nursery.start_soon(gpu.synchronize)
            nursery.start_soon(gpu.record().wait)
            await until_waiting(gpu, 2)
            await event.wait()
            assert gpu.statistics().tasks_waiting == 2


async def test_waiting_for_a_set_event_is_still_a_checkpoint(gpu):
    event = gpu.record()
    await event.wait()
    with assert_checkpoints():
        await event.wait()
    with trio.CancelScope() as scope:
        scope.cancel()
        await event.wait()
    assert scope.cancelled_caught


async def test_one_waiter_is_cancelled_and_the_others_share_a_sync(gpu, x):
    syncs = gpu.statistics().syncs
    async with trio.open_nursery() as patient:
        with hold(gpu):
            event = gpu.record()
            async with trio.open_nursery() as impatient:
                for nursery in (impatient, patient, patient):
                    nursery.start_soon(event.wait)
                await until_waiting(gpu, 3)
                impatient.cancel_scope.cancel()
            assert (gpu.statistics().tasks_waiting, event.is_set()) == (2, False)
    assert (gpu.statistics().syncs - syncs, event.is_set()) == (1, True)


@pytest.mark.parametrize("launches", [0, 1, 3000])
@pytest.mark.parametrize("asked_from", ["the loop", "a thread"])
async def test_it_becomes_set_though_nobody_waits(gpu, x, launches, asked_from):
    with hold(gpu):
        for _ in range(launches):
            gpu.launch_nowait(bump, x, 0, **ONE)
        event = gpu.record()
        assert not await trio.to_thread.run_sync(event.is_set)
    if asked_from == "the loop":
        await until(event.is_set)
    else:
        with trio.fail_after(30):
            while not await trio.to_thread.run_sync(event.is_set):
                pass


async def test_a_wait_lets_go_of_the_memory_of_the_work_before_it(gpu):
    with hold(gpu):
        await gpu.zeros(100, np.uint8)
        event = gpu.record()
    with hold(gpu):
        await gpu.zeros(7, np.uint8)
        await event.wait()
        assert gpu.statistics().device_bytes == 7


@pytest.mark.parametrize("follower", ["a fork", "another executor"])
async def test_wait_event_orders_later_work_and_not_the_host(gpu, gpu_device, x, follower):
    opening = gpu.fork() if follower == "a fork" else open_gpu_executor(gpu_device)
    async with opening as other:
        with hold(gpu):
            await gpu.to_device(10, out=x)
            earlier = other.record()
            with assert_no_checkpoints():
                other.wait_event(gpu.record())
            await other.launch(bump, x, 0, **ONE)
            later = other.record()
            await earlier.wait()
            await wait_all_tasks_blocked()
            assert not later.is_set()
        with hold(gpu):  # it does not follow what comes after the event
            assert await value(other, x) == 11


@pytest.mark.parametrize("launches", [1, 3000])
async def test_wait_event_in_another_threads_run(gpu, gpu_device, x, launches):
    async def follow(event):
        async with open_gpu_executor(gpu_device) as other:
            with pytest.raises(RuntimeError, match="another thread"):
                await event.wait()
            other.wait_event(event)
            other.launch_nowait(bump, x, 0, **ONE)
            assert not other.record().is_set()
            token.run_sync_soon(queued.set)
            assert await value(other, x) == launches + 1

    token, queued = trio.lowlevel.current_trio_token(), trio.Event()
    async with trio.open_nursery() as nursery:
        with hold(gpu):
            for _ in range(launches):
                gpu.launch_nowait(bump, x, 0, **ONE)
            nursery.start_soon(trio.to_thread.run_sync, trio.run, follow, gpu.record())
            await queued.wait()


async def test_a_context_may_wait_for_its_own_event(gpu, x):
    with hold(gpu):
        for _ in range(300):
            gpu.launch_nowait(bump, x, 0, **ONE)
            gpu.wait_event(gpu.record())
    assert await value(gpu, x) == 300


async def test_a_hand_over_costs_no_more_for_there_being_many_before_it(gpu, x):
    def calls_for(hand_overs):
        calls = itertools.count()
        sys.setprofile(lambda *event: next(calls))
        try:
            for _ in range(hand_overs):
                fork.wait_event(gpu.record())
                gpu.wait_event(fork.record())
        finally:
            sys.setprofile(None)
        return next(calls)

    async with gpu.fork() as fork:
        with hold(gpu):
            first, _, last = calls_for(10), calls_for(200), calls_for(10)
    assert last < 2 * first


async def test_an_event_covers_a_large_copy_that_is_under_way(gpu):
    host = np.ones(AT_ONCE + 1000, np.uint8)
    array = await gpu.to_device(0 * host)
    await gpu.synchronize()
    async with gpu.fork() as fork, trio.open_nursery() as nursery:
        with hold(gpu):
            nursery.start_soon(lambda: gpu.to_device(host, out=array))
            await wait_all_tasks_blocked()
            fork.wait_event(gpu.record())
        assert await value(fork, array[-1:]) == 1


async def test_thousands_of_events_under_a_hold(gpu, x):
    async with gpu.fork() as fork:
        with hold(gpu):
            events = [gpu.record(timing=True) for _ in range(3000)]
            for event in events:
                fork.wait_event(event)
            end = fork.record()
            assert not any(event.is_set() for event in (*events, end))
        await end.wait()
    assert all(event.is_set() for event in events)
    assert all(b.seconds_since(a) >= 0 for a, b in itertools.pairwise(events))


async def test_seconds_since_is_the_time_between_the_two(gpu, x):
    await gpu.prepare(slow_fill, x, 1, 1)
    start = gpu.record(timing=True)
    await gpu.launch(slow_fill, x, 1, 100_000, **ONE)
    middle = gpu.record(timing=True)
    async with gpu.fork() as fork:
        await fork.launch(slow_fill, x, 1, 100_000, **ONE)
        end = fork.record(timing=True)
    first, second = middle.seconds_since(start), end.seconds_since(middle)
    assert first > 0 and second > 0
    assert end.seconds_since(start) == pytest.approx(first + second, abs=1e-5)
    assert start.seconds_since(start) == 0
    assert start.seconds_since(middle) == pytest.approx(-first, abs=1e-5)
    for _ in range(200):  # the device's own events are reused, but never these
        await gpu.record(timing=True).wait()
    assert middle.seconds_since(start) == first


async def test_seconds_since_needs_two_timed_events_that_are_set(gpu):
    timed, untimed = gpu.record(timing=True), gpu.record()
    await untimed.wait()
    with hold(gpu):
        pending = gpu.record(timing=True)
        for other, words in ((untimed, "timing=True"), (pending, "not set")):
            for later, earlier in itertools.permutations((timed, other)):
                with pytest.raises(RuntimeError, match=words):
                    later.seconds_since(earlier)
    with pytest.raises(TypeError, match="record"):
        timed.seconds_since(0.0)


async def test_an_event_outlives_its_fork(gpu, x):
    async with gpu.fork() as fork:
        await fork.launch(bump, x, 0, **ONE)
        event = fork.record()
    async with gpu.fork() as successor:
        with hold(successor):  # which may well have the same stream
            assert event.is_set()
            await event.wait()
            gpu.wait_event(event)
            assert await value(gpu, x) == 1
    for call in (fork.record, lambda: fork.wait_event(event)):
        with pytest.raises(trio.ClosedResourceError):
            call()


def test_an_event_outlives_its_executor_and_its_run(gpu_device):
    async def make():
        async with open_gpu_executor(gpu_device) as gpu:
            return gpu.record(timing=True)

    async def use(event):
        await event.wait()
        async with open_gpu_executor(gpu_device) as gpu:
            gpu.wait_event(event)
            now = gpu.record(timing=True)
        return now.seconds_since(event)

    event = trio.run(make)
    assert event.is_set()
    assert trio.run(use, event) > 0


@pytest.mark.parametrize("block", ["fork", "executor"])
@pytest.mark.parametrize("launches", [1, 3000])
async def test_an_abandoned_blocks_event_can_be_followed(gpu, gpu_device, x, block, launches):
    opener = gpu.fork if block == "fork" else lambda **o: open_gpu_executor(gpu_device, **o)
    with contextlib.ExitStack() as outlasting:
        with trio.CancelScope() as scope:
            async with opener(abandon_on_cancel=True) as abandoned:
                outlasting.enter_context(hold(abandoned))
                for _ in range(launches):
                    abandoned.launch_nowait(bump, x, 0, **ONE)
                event = abandoned.record()
                scope.cancel()
        gpu.wait_event(event)
        assert not event.is_set()
    assert await value(gpu, x) == launches
    await until(event.is_set)
    await event.wait()


@pytest.mark.parametrize("waiting_already", [False, True])
async def test_a_fault_reaches_a_waiter_and_never_sets_the_event(waiting_already):
    async def wait():
        with trio.CancelScope(shield=True), pytest.raises(BrokenGpuError, match="illegal"):
            await event.wait()

    with pytest.raises(BrokenGpuError):
        async with open_gpu_executor("cpu") as gpu, trio.open_nursery() as nursery:
            with hold(gpu):
                event = gpu.record()
                nursery.start_soon(wait)
                await until_waiting(gpu, int(waiting_already))
                inject_fault(gpu)
    assert not event.is_set()
    assert not await trio.to_thread.run_sync(event.is_set)
    async with open_gpu_executor("cpu") as other:
        with pytest.raises(BrokenGpuError):
            other.wait_event(event)


async def test_an_event_after_a_kernel_that_raised_is_never_set(gpu_device):
    with pytest.raises(BrokenGpuError, match="complain"):
        async with open_gpu_executor(gpu_device) as gpu:
            array = await gpu.zeros(1, np.int64)
            await gpu.prepare(complain, array)
            with hold(gpu):  # or else the launch itself may be the one to learn of the failure
                await gpu.launch(complain, array, **ONE)
                event = gpu.record()
            await event.wait()
            pytest.fail("the wait succeeded")
    assert not event.is_set()


@pytest.mark.parametrize("launches", [0, 3000])
@pytest.mark.parametrize("cause", ["a fault", "an exception"])
async def test_a_failure_before_the_event_breaks_the_executor_that_follows_it(
    gpu_device, cause, launches
):
    device = "cpu" if cause == "a fault" else gpu_device
    events, recorded, followed = [], trio.Event(), trio.Event()

    async def lead():
        with pytest.raises(BrokenGpuError):
            async with open_gpu_executor(device) as gpu:
                array = await warm_counter(gpu)
                await gpu.prepare(complain, array)
                with hold(gpu):
                    await gpu.launch(complain, array, **ONE)
                    for _ in range(launches):
                        gpu.launch_nowait(bump, array, 0, **ONE)
                    events.append(gpu.record())
                    recorded.set()
                    await followed.wait()
                    if cause == "a fault":
                        inject_fault(gpu)

    async with trio.open_nursery() as nursery:
        with pytest.raises(BrokenGpuError):
            async with open_gpu_executor(device) as follower:
                nursery.start_soon(lead)
                await recorded.wait()
                follower.wait_event(events[0])
                followed.set()
                await follower.synchronize()
                pytest.fail("the wait succeeded")


async def test_only_events_are_taken_and_only_on_the_contexts_own_thread(gpu):
    for wrong in (None, trio.Event(), gpu):
        with pytest.raises(TypeError, match="record"):
            gpu.wait_event(wrong)
    for call in ((gpu.record,), (gpu.wait_event, gpu.record())):
        with pytest.raises(RuntimeError, match="another thread"):
            await trio.to_thread.run_sync(*call)
    await small_job(gpu)


@pytest.mark.cuda
async def test_an_event_of_another_device_is_refused(gpu):
    async with open_gpu_executor("cpu") as cpu:
        for here, there in ((gpu, cpu), (cpu, gpu)):
            ours, theirs = here.record(timing=True), there.record(timing=True)
            await ours.wait()
            await theirs.wait()
            with pytest.raises(ValueError, match="another device"):
                here.wait_event(theirs)
            with pytest.raises(ValueError, match="another device"):
                ours.seconds_since(theirs)
            await small_job(here)


async def test_a_capture_refuses_events_and_goes_on(gpu, x):
    async def steps(recorder):
        for call in (recorder.record, lambda: recorder.wait_event(gpu.record())):
            with pytest.raises(RuntimeError, match="event cannot be captured"):
                call()
        await recorder.launch(bump, x, 0, **ONE)

    await gpu.replay(await gpu.capture(steps))
    assert await value(gpu, x) == 1
