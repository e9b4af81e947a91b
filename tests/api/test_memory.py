"""Nothing is reused too early, and pressure waits."""

import threading

import numpy as np
import pytest
import trio
from numba import cuda
from support.cards import H100, on_cards
from support.kernels import add, add_to
from trio.testing import wait_all_tasks_blocked

import trio_gpu
from trio_gpu import crypto
from trio_gpu.testing import hold

KIB = 1024


async def test_an_array_is_freed_with_its_last_view(gpu):
    x = await gpu.empty(1000, np.uint8)
    view = x[3:5]
    del x
    assert gpu.statistics().device_bytes == 1000
    del view
    assert gpu.statistics().device_bytes == 0


async def test_an_array_dropped_while_another_fork_uses_it(gpu):
    x = await gpu.zeros(100, np.int64)
    await gpu.run(add, x, 0, grid=1, block=1)
    async with gpu.fork() as fork:
        with hold(fork):
            await add_to(fork, x)
            del x
            others = [await gpu.zeros(100, np.int64) for _ in range(20)]
            await gpu.synchronize()
            assert gpu.statistics().device_bytes == 21 * 800
    assert gpu.statistics().device_bytes == 20 * 800
    for other in others:
        assert not (await gpu.to_host(other)).any()


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore:.*Grid size")
async def test_an_array_dropped_after_a_launch_by_hand(gpu):
    x = await gpu.zeros(100, np.int64)
    await gpu.run(add, x, 0, grid=1, block=1)
    async with gpu.fork() as fork:
        from numba import cuda

        view = cuda.as_cuda_array(x, sync=False)
        with hold(fork):
            add[1, 100, fork.stream](view, 1)
            del x, view
            await gpu.synchronize()
            assert gpu.statistics().device_bytes == 800
    assert gpu.statistics().device_bytes == 0


@pytest.mark.parametrize(
    "driver_kind",
    [pytest.param("real", marks=pytest.mark.cuda), pytest.param("stand-in", marks=on_cards(H100))],
)
@pytest.mark.filterwarnings("ignore:.*Grid size")
async def test_memory_launched_on_by_hand_comes_back_under_pressure(small, driver_kind):
    add[1, 1](cuda.device_array(1, np.int64), 1)  # compiling leaves the arguments in a cycle
    for _ in range(3):
        x = await small.empty(4 * KIB // 8, np.int64)
        add[1, 1, small.stream](x, 1)
        del x
    assert (await small.empty(4 * KIB, np.uint8)).nbytes == small.statistics().device_bytes


def test_arrays_outlive_their_executor(gpu_device):
    async def make():
        async with trio_gpu.open_gpu_executor(gpu_device) as gpu:
            return await gpu.to_device(np.arange(5))

    async def read(x):
        async with trio_gpu.open_gpu_executor(gpu_device) as gpu:
            await gpu.zeros(5, np.int64)
            return await gpu.to_host(x)

    assert trio.run(read, trio.run(make)).tolist() == [0, 1, 2, 3, 4]


async def test_allocations_wait_in_arrival_order(small):
    order = []

    async def allocate(nbytes):
        array = await small.empty(nbytes, np.uint8)
        order.append(array.nbytes)

    async with trio.open_nursery() as nursery:
        with hold(small):
            await small.zeros(3 * KIB, np.uint8)
            for nbytes in (4 * KIB, 1, 4 * KIB - 1):  # the second would fit now
                nursery.start_soon(allocate, nbytes)
                await wait_all_tasks_blocked()
            assert (order, small.statistics().tasks_waiting) == ([], 3)
    assert order[0] == 4 * KIB
    assert len(order) == 3


async def test_cancelling_the_first_in_line_lets_the_next_through(small):
    with hold(small):
        await small.zeros(3 * KIB, np.uint8)
        async with trio.open_nursery() as outer, trio.open_nursery() as first:
            first.start_soon(small.empty, 4 * KIB, np.uint8)
            await wait_all_tasks_blocked()
            outer.start_soon(small.empty, KIB, np.uint8)
            await wait_all_tasks_blocked()
            assert small.statistics().tasks_waiting == 2
            first.cancel_scope.cancel()
        assert small.statistics().tasks_waiting == 0


async def test_a_drop_in_any_thread_ends_the_wait(small):
    arrays = [await small.empty(4 * KIB, np.uint8)]
    with hold(small):
        async with trio.open_nursery() as nursery:
            nursery.start_soon(small.empty, KIB, np.uint8)
            await wait_all_tasks_blocked()
            assert small.statistics().tasks_waiting == 1
            threading.Thread(target=arrays.clear).start()


async def test_many_jobs_pass_through_little_memory(small):
    async def job(number):
        values = np.full(KIB // 8, number)
        if number % 2:
            await small.run(add, values, 1, grid=1, block=256)
        else:
            x = await small.to_device(values)
            await add_to(small, x)
            values = await small.to_host(x)
        assert (values == number + 1).all()
        assert small.statistics().device_bytes <= 4 * KIB

    async with trio.open_nursery() as nursery:
        for number in range(200):
            nursery.start_soon(job, number)


async def test_no_room_is_an_error_of_that_call_alone(small):
    x = await small.zeros(3 * KIB, np.uint8)
    for nbytes in (2 * KIB, 5 * KIB):
        with pytest.raises(trio_gpu.GpuMemoryError, match=r"hold 3,072.*limit is 4,096"):
            await small.empty(nbytes, np.uint8)
    del x
    assert not (await small.to_host(await small.zeros(4 * KIB, np.uint8))).any()


@pytest.mark.parametrize("forks", [1, 12])
async def test_launch_queues_are_bounded(gpu, forks):
    cells = await gpu.zeros((forks, 1), np.int64)
    await gpu.prepare(add, cells[0], 1)

    async def flood(index):
        async with gpu.fork() as fork:
            for _ in range(1200):
                await add_to(fork, cells[index])

    async with trio.open_nursery() as nursery:
        with hold(gpu):
            for index in range(forks):
                nursery.start_soon(flood, index)
            await wait_all_tasks_blocked()
            assert gpu.statistics().launches < 1020
            assert gpu.statistics().tasks_waiting == forks
    assert (await gpu.to_host(cells) == 1200).all()


@pytest.mark.parametrize(
    ("size", "totals"), [(8, (128, 176, 224)), (4, (64, 128, 176)), (2, (48, 96, 144))]
)
async def test_staging_is_bounded_and_stalled_forks_leave_some(gpu, size, totals):
    data = np.ones(size << 20, np.uint8)
    x = await gpu.empty(data.shape, data.dtype)
    # Pinned memory cannot be had from the driver under a hold.
    staging = [await gpu.pinned_empty(data.shape, data.dtype) for _ in range(240 // size)]
    del staging
    async with gpu.fork() as a, gpu.fork() as b, gpu.fork() as c, trio.open_nursery() as nursery:
        with hold(a), hold(b), hold(c):
            for fork, mebibytes in zip((a, b, c), totals, strict=True):
                for _ in range(30):
                    nursery.start_soon(lambda fork: fork.to_device(data, out=x), fork)
                await wait_all_tasks_blocked()
                assert gpu.statistics().pinned_bytes == mebibytes << 20
            assert (await gpu.to_host(await gpu.to_device(data))).all()
    assert gpu.statistics().pinned_bytes == 0


@pytest.mark.parametrize("size", [16, 1 << 19, 5 << 20])
async def test_an_error_that_is_kept_holds_none_of_our_memory(gpu, size):
    values, errors = np.zeros(size, np.int64), []
    x = await gpu.to_device(values)
    await gpu.prepare(add, x, 1)

    async def keep_the_error(call):
        try:
            await call()
        except trio.Cancelled as error:
            errors.append(error)
            raise

    for call in (lambda: gpu.to_host(x), lambda: gpu.run(add, values, 1, grid=1, block=1)):
        with hold(gpu):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(keep_the_error, call)
                await wait_all_tasks_blocked()
                nursery.cancel_scope.cancel()
        await gpu.synchronize()
        left = gpu.statistics()
        assert (left.device_bytes, left.pinned_bytes) == (x.nbytes, 0)
    assert len(errors) == 2


async def test_pinned_memory_never_shows_what_an_earlier_copy_staged(gpu):
    for nbytes in 7 * KIB, 3000 * KIB:
        await gpu.to_host(await gpu.to_device(np.ones(nbytes, np.uint8)))
        arrays = [await gpu.pinned_empty(nbytes, np.uint8) for _ in range(4)]
        assert not any(array.any() for array in arrays)


@pytest.mark.parametrize("nbytes", [4 * KIB, 40 << 20])
async def test_a_new_array_shows_no_secret_be_it_cut_afresh_or_zeroed(gpu, nbytes):
    secret = await gpu.to_device(167, out=await gpu.empty(nbytes, np.uint8))
    await crypto.sha256(gpu, secret[:16])
    del secret
    await gpu.synchronize()
    assert not (await gpu.to_host(await gpu.empty(nbytes, np.uint8)) == 167).all()
