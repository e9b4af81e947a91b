"""The allocator, with a driver whose memory the test controls."""

import contextlib
import sys
import threading
from functools import partial

import numpy as np
import pytest
import trio
from support.cards import H100, on_cards
from support.common import AT_ONCE, HANG, ONE, bump, small_job, until, until_waiting, warm_counter
from support.kernels import add, add_to, cold_add
from trio.testing import wait_all_tasks_blocked

import trio_gpu
from trio_gpu import GpuMemoryError, open_gpu_executor
from trio_gpu._runtime import requests
from trio_gpu.testing import hold

KIB, MIB = 1 << 10, 1 << 20
#: The `card` has room for one array of this size, and not for two.
MOST = 200 * MIB


class Card:
    """A device with little memory left, of which `others` bytes are another library's."""

    def __init__(self, memory):
        self._allocate, self._free = memory.allocate, memory.free
        self.ours, self.others, self.refusals = {}, 0, 0

    def available(self):
        return 300 * MIB - self.others - sum(self.ours.copy().values())

    def allocate(self, nbytes):
        if nbytes > self.available():
            self.refusals += 1
            return None
        address = self._allocate(nbytes)
        self.ours[address] = nbytes
        return address

    def free(self, address):
        self.ours.pop(address, None)
        self._free(address)


@pytest.fixture
async def card(gpu, monkeypatch):
    pool = gpu._stream.device.memory
    pool.shrink(keep=1)
    card = Card(pool.memory)
    for method in ("available", "allocate", "free"):
        monkeypatch.setattr(pool.memory, method, getattr(card, method))
    return card


@pytest.fixture
def little_patience(monkeypatch):
    monkeypatch.setattr(requests, "PATIENCE", 0.1)


async def keep_busy(gpu, task_status):
    """There is never a moment without queued work."""
    counter = await warm_counter(gpu)
    async with gpu.fork() as fork:
        task_status.started()
        while True:
            with hold(fork):
                await fork.launch(bump, counter, 0, **ONE)
                for _ in range(3):
                    await trio.lowlevel.checkpoint()
                event = fork.record()
            with hold(fork):
                await event.wait()


async def refused(call, *args):
    with pytest.raises(GpuMemoryError):
        await call(*args)


@on_cards(H100._replace(memory_bytes=3000 * MIB))
async def test_the_pool_gives_back_what_a_larger_array_needs(gpu, driver):
    await gpu.empty(900 << 20, np.uint8)
    large = await gpu.empty(2500 << 20, np.uint8)
    assert driver.calls("cuMemAlloc")[-1].nbytes == large.nbytes
    assert len(driver.calls("cuMemFree")) == len(driver.calls("cuMemAlloc")) - 1
    with pytest.raises(trio_gpu.GpuMemoryError, match="in all"):
        await gpu.empty(900 << 20, np.uint8)
    with pytest.raises(trio_gpu.GpuMemoryError):
        await gpu.empty(1 << 60, np.uint8)


# Whether waiting can help.


@pytest.mark.parametrize("kind", ["an array", "a reservation"])
async def test_what_can_never_fit_fails_though_work_goes_on(small, little_patience, kind):
    async def reserve(nbytes):
        async with small.fork(reserve=nbytes):
            pass

    kept = await small.empty(3 * KIB, np.uint8)
    async with trio.open_nursery() as nursery:
        await nursery.start(keep_busy, small)
        with trio.fail_after(30):
            await refused(
                partial(small.empty, dtype=np.uint8) if kind == "an array" else reserve, 2 * KIB
            )
        nursery.cancel_scope.cancel()
    del kept


async def test_what_can_never_fit_lets_small_requests_pass(small, monkeypatch):
    monkeypatch.setattr(requests, "PATIENCE", 1e6)
    kept = await small.empty(3 * KIB, np.uint8)
    async with trio.open_nursery() as nursery:
        with hold(small):
            await small.zeros(16, np.uint8)
            nursery.start_soon(refused, small.empty, 2 * KIB, np.uint8)
            await until_waiting(small, 1)
            passed = [await small.empty(16, np.uint8) for _ in range(20)]
            assert small.statistics().tasks_waiting == 1
    del kept, passed


async def test_a_request_outwaits_a_job_of_many_syncs(small, monkeypatch):
    async def job(task_status):
        array = await small.zeros(3 * KIB // 8, np.int64)
        task_status.started()
        for _ in range(200):
            await small.run(add, array, 1, **ONE)

    monkeypatch.setattr(requests, "PATIENCE", 1e6)  # however slow the machine is
    async with trio.open_nursery() as nursery:
        await nursery.start(job)
        await small.empty(2 * KIB, np.uint8)
        assert small.statistics().launches == 200


@pytest.mark.parametrize("holder", ["queued work", "a task that waits for it", "a reservation"])
async def test_a_request_outwaits_one_long_kernel(small, monkeypatch, holder):
    async def job(task_status):
        async with small.fork(reserve=3 * KIB * (holder == "a reservation")) as fork:
            arrays = [await fork.zeros(3 * KIB, np.uint8)]
            if holder == "queued work":
                arrays.clear()
            task_status.started()
            await fork.synchronize()
            arrays.clear()

    now = [0.0]
    monkeypatch.setattr(requests, "perf_counter", lambda: now[0])
    async with trio.open_nursery() as nursery:
        with hold(small):
            await nursery.start(job)
            nursery.start_soon(small.empty, 2 * KIB, np.uint8)
            for _ in range(4):
                await wait_all_tasks_blocked()
                now[0] += requests.PATIENCE
                small._stream.resources.scheduler.notify_progress()
            assert small.statistics().tasks_waiting == 2


@pytest.mark.parametrize("delay", ["a compile", "run_sync"])
@pytest.mark.parametrize("looks", [0, 8])
async def test_a_request_outwaits_a_holder_that_waits_for_a_thread(
    small, monkeypatch, delay, looks
):
    started, may_finish, now = threading.Event(), threading.Event(), [0.0]

    def dawdle():
        started.set()
        may_finish.wait(HANG)

    async def holder():
        array = await small.empty(3 * KIB // 8, np.int64)
        if delay == "run_sync":
            await small.run_sync(dawdle)
        await small.run(cold_add(dawdle) if delay == "a compile" else add, array, 1, **ONE)

    monkeypatch.setattr(requests, "perf_counter", lambda: now[0])
    async with trio.open_nursery() as nursery:
        nursery.start_soon(holder)
        await until(started.is_set)
        nursery.start_soon(small.empty, 2 * KIB, np.uint8)
        await until_waiting(small, 1)
        for look in range(looks + 1):
            if look:  # as when another task's job ends
                small._stream.resources.scheduler.notify_progress()
            for _ in range(3):
                await trio.lowlevel.checkpoint()
            now[0] += 2 * requests.PATIENCE
        may_finish.set()
    assert small.statistics().launches == 1


# Asking the driver again.


@pytest.mark.parametrize("kind", ["an array", "a reservation"])
async def test_memory_that_another_library_gives_back_meanwhile_is_found(gpu, card, kind):
    async def ask():
        async with gpu.fork(reserve=MOST * (kind == "a reservation")) as fork:
            await fork.empty(MOST, np.uint8)

    card.others = MOST
    await refused(gpu.empty, MOST, np.uint8)
    async with trio.open_nursery() as nursery:
        with hold(gpu):
            await gpu.zeros(1, np.uint8)
            nursery.start_soon(ask)
            await wait_all_tasks_blocked()
            assert gpu.statistics().tasks_waiting == 1
            card.others = 0


async def test_an_earlier_executors_dropped_array_is_found(gpu, gpu_device, card):
    async with open_gpu_executor(gpu_device) as earlier:
        array = await earlier.empty(MOST, np.uint8)
    await refused(gpu.empty, MOST + 80 * MIB, np.uint8)
    del array
    await gpu.empty(MOST + 80 * MIB, np.uint8)


@pytest.mark.parametrize("other_is", ["open", "abandoned"])
async def test_memory_that_another_executors_work_holds_is_waited_for(
    gpu, gpu_device, card, other_is
):
    async with trio.open_nursery() as nursery:
        with contextlib.ExitStack() as held, trio.CancelScope() as scope:
            async with open_gpu_executor(gpu_device, abandon_on_cancel=True) as other:
                array = await other.empty(MOST // 8, np.int64)
                await other.prepare(add, array, 1)
                held.enter_context(hold(other))
                await add_to(other, array[:1])
                del array
                nursery.start_soon(gpu.empty, MOST, np.uint8)
                await until(lambda: card.refusals)
                if other_is == "open":
                    held.close()
                    await until_waiting(gpu, 0)  # and nobody waits on the other executor
                scope.cancel()


async def test_a_reservation_keeps_others_from_the_last_of_the_card(gpu, card):
    async with gpu.fork(reserve=MOST) as fork:
        await refused(gpu.empty, MOST, np.uint8)
        await fork.empty(MOST, np.uint8)


async def test_jobs_take_turns_on_a_full_card_without_a_limit(gpu, card):
    async def job(gpu):
        async with gpu.fork(reserve=MOST) as fork:
            first = await fork.empty(MOST // 2, np.uint8)
            await fork.synchronize()
            return len(first) + len(await fork.empty(MOST // 2, np.uint8))

    assert await gpu.gather(*[job] * 6) == (MOST,) * 6


# Other things that take device memory.


def no_room(*args):
    raise GpuMemoryError("the test has left no room")


async def test_no_room_for_a_stream(small, monkeypatch):
    pool = small._stream.resources.stream_pool
    with monkeypatch.context() as patch:
        patch.setattr(pool, "take", lambda priority: None)
        patch.setattr(pool, "grow", no_room)
        await refused(small.fork(reserve=4 * KIB).__aenter__)
    async with small.fork(reserve=4 * KIB) as fork:
        await small_job(fork)


async def test_a_large_copy_needs_no_stream_of_its_own(gpu, monkeypatch):
    pool = gpu._stream.resources.stream_pool
    monkeypatch.setattr(pool, "take", lambda priority: None)
    monkeypatch.setattr(pool, "grow", no_room)
    assert (await gpu.to_host(await gpu.to_device(np.ones(AT_ONCE + 1, np.uint8)))).all()
    assert (gpu.statistics().device_bytes, gpu.statistics().pinned_bytes) == (0, 0)


async def test_no_room_for_an_event(gpu, monkeypatch):
    """Waits make do without one."""
    device = gpu._stream.device
    with monkeypatch.context() as patch:
        for events in (device.events, device.timing_events):
            patch.setattr(events, "take", no_room)
        for timing in (False, True):
            with pytest.raises(GpuMemoryError):
                gpu.record(timing=timing)
        await small_job(gpu)
    await gpu.record().wait()


async def test_a_fork_follows_its_parent_with_no_room_for_an_event(gpu, monkeypatch):
    counter = await warm_counter(gpu)
    monkeypatch.setattr(gpu._stream.device.events, "take", no_room)
    with contextlib.ExitStack() as held:
        held.enter_context(hold(gpu))
        await gpu.launch(bump, counter, 0, **ONE)
        async with gpu.fork() as fork:
            held.close()
            assert (await fork.to_host(counter))[0] == 1


async def test_the_pool_gives_back_what_a_graph_needs(gpu, card, monkeypatch):
    backend = gpu._stream.device.backend
    build = backend.build_graph
    monkeypatch.setattr(
        backend, "build_graph", lambda work: (no_room if card.available() < MOST else build)(work)
    )
    await gpu.empty(MOST, np.uint8)
    await gpu.replay(await gpu.capture(lambda recorder: recorder.zeros(1, np.uint8)))


# The cost of waiting.


@pytest.mark.parametrize("reserve", [0, KIB])
async def test_a_job_costs_no_more_when_many_forks_wait(small, reserve):
    async def job(gpu):
        async with gpu.fork(reserve=reserve) as fork:
            await add_to(fork, await fork.empty(KIB // 8, np.int64))
            await fork.synchronize()

    async def calls_per_job(jobs):
        def count(frame, event, arg):
            nonlocal calls
            calls += event == "call" and "trio_gpu" in frame.f_code.co_filename

        calls = 0
        sys.setprofile(count)
        try:
            await small.gather(*[job] * jobs)
        finally:
            sys.setprofile(None)
        return calls / jobs

    # The margin is for polling, of which there is more while the device is slow.
    many = await calls_per_job(1000)
    few = sorted([await calls_per_job(100) for _ in range(5)])
    assert many < 3 * few[2]  # the median, since a short run varies more
